use depute::partitioners::{Cuts, Priced};
use depute::{Backends, Program, split_module};
use depute_tests::{case, cases, hostile, lower};

fn pieces(program: &Program) -> usize {
    program.graph().nodes().filter(|node| node.is("higher_order.invoke_subgraph")).count()
}

#[test]
fn any_cut_gives_pytorchs_answers_also_when_lowered_or_written_as_an_archive() {
    for (case, length) in cases().iter().zip([1, 2, 5, 3].into_iter().cycle()) {
        let split = split_module(&case.program(), |node| node.id().index() / length).unwrap();
        let mut archive = Vec::new();
        depute::pt2::write(&split, &mut archive).unwrap_or_else(|error| panic!("{}: {error}", case.name));
        let read = hostile::read(&archive).unwrap_or_else(|error| panic!("{}: {error}", case.name));
        [lower(&split, &["cpu"]), read, split].iter().for_each(|program| case.check(program));
    }
}

#[test]
fn rules_give_as_many_pieces_as_asked_or_say_why_not() {
    let program = case("linear-sin-linear").program();
    let count = |cuts: Cuts| pieces(&split_module(&program, |node| cuts.piece_of(node)).unwrap());
    let device = Priced::new(Backends::default().get("cpu").unwrap(), depute::device_profile("cpu").unwrap());
    assert_eq!([1, 2, 3, 4].map(|stages| count(Cuts::into_stages(&program, stages, &device).unwrap())), [1, 2, 3, 4]);
    assert_eq!(Cuts::into_stages(&program, 5, &device).unwrap_err(), "5 stages cannot be made of 4 calls");
    assert_eq!([1, 1 << 20].map(|bytes| count(Cuts::into_buckets(&program, bytes))), [2, 1]);
    assert_eq!(count(Cuts::before_modules(&program, &[" b".into()]).unwrap()), 2);
    assert!(Cuts::before_modules(&program, &["head".into()]).unwrap_err().contains("matches nothing"));
}
