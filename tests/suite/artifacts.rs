use depute::ir::{NodeKind, Storage};
use depute::runtime::artifact;
use depute_tests::hostile::read;
use depute_tests::{case, cases, lower, reloaded, saved};

#[test]
fn saving_loses_nothing_and_gives_the_same_bytes_every_time() {
    for case in cases() {
        let [program, again] = [(); 2].map(|()| lower(&case.program(), &["cpu:except_op=aten.sin"]));
        assert_eq!(format!("{:#}", reloaded(&program)), format!("{program:#}"), "{}", case.name);
        assert!(saved(&program) == saved(&again) && saved(&program) == saved(&reloaded(&program)), "{}", case.name);
    }
}

#[test]
fn weights_are_views_of_the_file() {
    let case = case("weights-that-are-views");
    let file = case.files["model.pt2"].bytes().unwrap().as_ptr_range();
    let program = case.program();
    let weights: Vec<_> = program.graph().nodes().filter_map(|node| node.node().as_constant()).collect();
    assert!(
        weights.len() == 2 && weights.iter().all(|weight| file.contains(&weight.storage().bytes().unwrap().as_ptr()))
    );
}

#[test]
fn tied_weights_are_stored_once() {
    let program = lower(&case("tied-weights").program(), &["cpu"]);
    assert_eq!(program.graph().delegates()[0].compiled.constants.len(), 1);
    assert!(!program.graph().nodes().any(|node| matches!(node.kind, NodeKind::Constant(_))));
}

#[test]
fn every_truncation_and_changed_byte_is_noticed() {
    let bytes = saved(&lower(&case("linear-sin-linear").program(), &["cpu"]));
    for at in 0..bytes.len() {
        assert!(read(&bytes[..at]).is_err(), "cut at {at}");
        let mut changed = bytes.clone();
        changed[at] ^= 0x10;
        assert!(read(&changed).is_err() || artifact::check_weights(&Storage::new(changed)).is_err(), "changed at {at}");
    }
}

#[test]
fn a_later_format_asks_for_an_upgrade() {
    let mut bytes = saved(&case("identity").program());
    bytes[8] += 1;
    assert!(read(&bytes).unwrap_err().to_string().contains("upgrade depute"));
}

#[test]
fn a_weight_in_two_delegates_is_stored_once() {
    let program = reloaded(&lower(&case("module-called-twice").program(), &["cpu:except_op=aten.sin"]));
    let [first, second] = program.graph().delegates()[..] else { panic!("expected two delegates") };
    let [first, second] = [first, second].map(|own| own.compiled.constants.iter().max_by_key(|stored| stored.size()));
    assert_eq!(first.unwrap().key(), second.unwrap().key());
}
