//! Every case gives PyTorch's answers, however it is cut.

use depute::cpu::{CpuLoader, InstructionSet};
use depute::runtime::Runtime;
use depute_tests::{cases, lower, reloaded};

fn check_all(targets: &[&str]) {
    assert!(cases().len() > 150);
    cases().iter().for_each(|case| case.check(&reloaded(&lower(&case.program(), targets))));
}

#[test]
fn undelegated() {
    check_all(&[]);
}

#[test]
fn cut_at_every_sine() {
    check_all(&["cpu:except_op=aten.sin"]);
}

#[test]
fn cut_at_every_product_and_view() {
    check_all(&["cpu:except_op=aten.mul,aten.view,aten.permute,aten.transpose"]);
}

#[test]
fn linears_first_and_then_the_rest() {
    check_all(&["cpu:source_fn=torch.nn.Linear", "cpu"]);
}

#[test]
fn on_every_instruction_set_of_this_machine_with_one_thread_and_several() {
    let sets = InstructionSet::available();
    eprintln!("testing {:?}", sets.iter().map(|set| set.name()).collect::<Vec<_>>());
    for case in cases() {
        let program = lower(&case.program(), &["cpu"]);
        for (set, threads) in sets.iter().flat_map(|set| [(set, 1), (set, 3)]) {
            case.check_on(&Runtime::new().with_backend(CpuLoader::with_instructions(*set)), threads, &program);
        }
    }
}
