use depute::Program;
use depute::ir::{Dim, Sizes, Symbol};
use depute_tests::{case, cases, lower};
use proptest::prelude::*;

#[test]
fn every_program_parses_back() {
    for program in cases().iter().flat_map(|case| [case.program(), lower(&case.program(), &["cpu:except_op=aten.sin"])])
    {
        let text = format!("{program:#}");
        assert_eq!(format!("{:#}", text.parse::<Program>().unwrap_or_else(|error| panic!("{error}\n{text}"))), text);
    }
}

#[test]
fn sizes_state_and_bodies_as_text() {
    for name in ["length-is-a-multiple-of-eight", "key-value-cache", "while-loop-counted"] {
        crate::snapshot(name, case(name).program());
    }
}

#[test]
fn mistakes_are_named() {
    let mistakes = [
        ("%x = input : f32[2]\n%y = aten.sin.default(%z)", "line 2: %z is not defined"),
        (
            "%x = input : f32[2]\n%y = aten.sin.default(%x) : f32[3] return (%y)",
            "line 2: the result would be f32[2], but is recorded as f32[3]",
        ),
        ("%x = input : f32[2] %y = input : f32[3] %z = aten.add.Tensor(%x, %y)", "do not broadcast"),
        ("%x = input : f32[2] %t = aten.sort.default(%x) return (%t)", "a result of the graph is not a tensor"),
        ("%x = input : f32[2] %y = input : i64[2] write %x <- %y return ()", "cannot be written back"),
        (
            r#"%d = call_delegate "m" "cpu" []() : (f32[2]) %g = getitem(%d, 0) source_fn("linear", 0) return (%g)"#,
            "belongs to a delegate, yet has an origin",
        ),
    ];
    for (text, message) in mistakes {
        let error = text.parse::<Program>().unwrap_err().to_string();
        assert!(error.contains(message), "{error}");
    }
}

proptest! {
    #![proptest_config(crate::seeded(2000))]

    #[test]
    fn simplifying_a_size_keeps_its_value(
        a in 1..40i64,
        b in -9..9i64,
        steps in prop::collection::vec((0..9, any::<prop::sample::Index>(), -4..7i64), 1..8),
    ) {
        let symbols = [Symbol::new("a", 1, i64::MAX), Symbol::new("b", -9, 9)];
        let mut sizes = Sizes::new();
        symbols.iter().zip([a, b]).for_each(|(symbol, value)| sizes.bind(symbol, value));
        let mut made = vec![(Dim::from(symbols[1].clone()), b), (Dim::from(symbols[0].clone()), a)];
        for (operation, pick, constant) in steps {
            let (x, p) = made[made.len() - 1].clone();
            let number = (Dim::from(constant + 1), constant + 1);
            let (y, q) = if constant % 2 == 0 { pick.get(&made).clone() } else { number };
            let floor = |p: i64| (p as f64 / q as f64).floor() as i64;
            made.push(match operation {
                0 => (x + y, p + q),
                1 => (x - y, p - q),
                2 if (p * q).abs() < 1 << 20 && x.complexity() < 30 => (x * y, p * q),
                3 if q != 0 => (x.floor_div(y), floor(p)),
                4 if q != 0 => (x.ceil_div(y), -floor(-p)),
                5 if q != 0 => (x.modulo(y), p - floor(p) * q),
                6 => (x.at_most(y), p.min(q)),
                7 => (x.at_least(y), p.max(q)),
                _ => (x.less_than(y), i64::from(p < q)),
            });
        }
        for (dim, value) in made.iter().filter(|(dim, _)| dim.complexity() < Dim::MOST_COMPLEX) {
            prop_assert_eq!(sizes.eval(dim).unwrap(), *value, "{}", dim);
            prop_assert_eq!(&Dim::parse(&dim.to_string(), &symbols).unwrap(), dim);
        }
    }
}
