//! Generation, with a toy whose next token is the sum of all that it has seen, modulo ten.

use depute::generate::{Options, generate};
use depute::runtime::Session;
use depute::{Backends, Error, Package, Program};
use depute_tests::lower;

/// Its cache holds eight tokens. `length` is that of its input.
fn toy(sizes: &str, length: &str) -> Program {
    let text = format!(
        r#"{sizes}  %tokens = input : i64[1, {length}]  %positions = input : i64[{length}]
        %one = aten.view.default(%tokens, [1, -1, 1])  %new = aten.index_put.default(%cache, [None, %positions], %one)
        %numbers = aten.arange.default(8)  %last = aten.amax.default(%positions)
        %seen = aten.le.Tensor(%numbers, %last)
        %flat = aten.view.default(%new, [8])  %kept = aten.mul.Tensor(%flat, %seen)  %sum = aten.sum.default(%kept)
        %next = aten.remainder.Scalar(%sum, 10)  %all = aten.arange.default(10)  %is_next = aten.eq.Tensor(%all, %next)
        %logits = aten.mul.Tensor(%is_next, 2.0)  write %cache <- %new  return (%logits)"#
    );
    let text = text.replacen("%tokens =", r#"%cache = buffer "cache" : i64[1, 8, 1]  %tokens ="#, 1);
    let parsed: Program = text.parse().unwrap();
    let zeros = depute::ir::Storage::new(depute::ir::Buffer::zeroed(64).unwrap());
    parsed.with_graph(depute::ir::passes::map_storages(parsed.graph(), &mut |_, _| zeros.clone()).unwrap()).unwrap()
}

fn session_of(methods: &[(&str, Program)]) -> Session {
    let package = Package::new(methods.iter().map(|(name, program)| (*name, lower(program, &["cpu"])))).unwrap();
    Backends::default().runtime().load_package(&package).unwrap().session().unwrap()
}

fn any_length() -> Session {
    session_of(&[("forward", toy("size n [1, 8]", "n"))])
}

fn tokens(session: &mut Session, prompt: &[i64], change: impl FnOnce(&mut Options)) -> Result<Vec<i64>, Error> {
    let mut options = Options::default();
    options.max_tokens = 3;
    change(&mut options);
    generate(session, prompt, options)?.collect()
}

#[test]
fn a_prompt_is_cut_to_the_lengths_that_the_methods_take() {
    let sessions = [
        any_length(),
        session_of(&[("forward", toy("size n [1, 2]", "n"))]),
        session_of(&[("forward", toy("", "1"))]),
        session_of(&[("decode", toy("", "1")), ("prefill", toy("", "3"))]),
        session_of(&[("prefill", toy("size n [2, 4]", "n")), ("decode", toy("", "1"))]),
    ];
    for mut session in sessions {
        assert_eq!(tokens(&mut session, &[1, 2, 3, 4, 7], |_| {}).unwrap(), [7, 4, 8]);
    }
    let error = tokens(&mut session_of(&[("forward", toy("", "2"))]), &[1, 2], |_| {}).unwrap_err();
    assert!(error.to_string().contains("no method was exported for a length of 1"), "{error}");
}

#[test]
fn a_stop_token_ends_it_and_the_start_of_a_cache_can_be_kept() {
    let mut session = any_length();
    assert_eq!(tokens(&mut session, &[1, 2], |options| options.stop_tokens = vec![2, 9]).unwrap(), [3, 6]);
    assert_eq!(tokens(&mut session, &[5], |options| options.start = 2).unwrap(), [8, 6, 2]);
}

#[test]
fn a_full_cache_is_an_error_after_the_tokens_that_fit() {
    let mut session = any_length();
    let made: Vec<_> = generate(&mut session, &[1; 7], Options::default()).unwrap().collect();
    assert!(matches!(made[..], [Ok(7), Ok(4), Err(Error::CacheFull { capacity: 8, needed: 9 })]), "{made:?}");
}

#[test]
fn a_seed_fixes_the_draws() {
    let draws = |seed| {
        let sample =
            |options: &mut Options| (options.temperature, options.seed, options.max_tokens) = (5.0, Some(seed), 8);
        tokens(&mut any_length(), &[1], sample).unwrap()
    };
    assert_eq!(draws(1), draws(1));
    assert_ne!(draws(1), draws(2));
}

#[test]
fn a_model_that_cannot_generate_says_why() {
    let uncached = "%tokens = input : i64[1, 1]  %logits = aten.mul.Tensor(%tokens, 2.0)  return (%logits)";
    let masked = "%tokens = input : i64[1, 1]  %mask = input : i64[1, 1]  return (%mask)";
    for (text, why) in [(uncached, "it keeps no cache"), (masked, "its input `mask` is neither tokens nor")] {
        let error = tokens(&mut session_of(&[("forward", text.parse().unwrap())]), &[1], |_| {}).unwrap_err();
        assert!(error.to_string().contains(why), "{error}");
    }
}

#[cfg(feature = "tokenizers")]
#[test]
fn text_goes_through_a_tokenizer() {
    use depute::generate::{generate_text, tokenizers::Tokenizer};

    let words = ["zero", "one", "two", "three", "four", "five", "six"];
    let vocabulary: std::collections::BTreeMap<&str, u32> = words.into_iter().zip(0..).collect();
    let description = serde_json::json!({
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "zero"},
    });
    let tokenizer: Tokenizer = description.to_string().parse().unwrap();
    let mut options = Options::default();
    options.max_tokens = 3;
    let mut session = any_length();
    let pieces = generate_text(&mut session, &tokenizer, "one two", options).unwrap();
    assert_eq!(pieces.collect::<Result<Vec<_>, _>>().unwrap(), [" three", " six", " two"]);
}
