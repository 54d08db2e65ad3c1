//! Every quantized case gives PyTorch's answers, however it is cut.

use std::panic::{AssertUnwindSafe, catch_unwind};

use depute::cpu::{CpuLoader, InstructionSet};
use depute::runtime::Runtime;
use depute::split_module;
use depute_tests::{Case, hostile, lower, quantized, quantized_case, reloaded};

use crate::decomposition::through_archive;

/// Names every case that fails, since which flows fail together points to the cause.
fn check_each(check: impl Fn(&Case)) {
    assert!(quantized().len() > 80);
    let fails = |case: &&Case| catch_unwind(AssertUnwindSafe(|| check(case))).is_err();
    let failed: Vec<&str> = quantized().iter().filter(fails).map(|case| &*case.name).collect();
    assert!(failed.is_empty(), "{} failed: {}", failed.len(), failed.join(" "));
}

#[test]
fn undelegated() {
    check_each(|case| case.check(&reloaded(&case.program())));
}

#[test]
fn whole_on_every_instruction_set_of_this_machine_with_one_thread_and_several() {
    check_each(|case| {
        let program = reloaded(&lower(&case.program(), &["cpu"]));
        assert!(program.graph().nodes().all(|node| node.op().is_none()), "{}: an op was left", case.name);
        for set in InstructionSet::available() {
            let runtime = Runtime::new().with_backend(CpuLoader::with_instructions(set));
            case.check_on(&runtime, 1, &program);
            case.check_on(&runtime, 3, &program);
        }
    });
}

#[test]
fn layers_first_and_then_the_rest() {
    let targets = ["cpu:source_fn=torch.nn.Linear,torch.nn.Conv2d", "cpu"];
    check_each(|case| case.check(&reloaded(&lower(&case.program(), &targets))));
}

#[test]
fn decomposed_and_written_as_an_archive() {
    check_each(|case| case.check(&through_archive(&case.program())));
}

#[test]
fn split_and_written_as_an_archive() {
    check_each(|case| {
        let split = split_module(&case.program(), |node| node.id().index() / 3).unwrap();
        let mut archive = Vec::new();
        depute::pt2::write(&split, &mut archive).unwrap();
        case.check(&hostile::read(&archive).unwrap());
    });
}

/// An engine that `tolerance.py` measures may compute something else, and its error would then excuse any other.
#[test]
fn no_tolerance_is_lax() {
    check_each(|case| assert!(case.least_decibels(0).is_none_or(|least| least >= 25.0), "{}", case.name));
}

#[test]
#[should_panic = "dB above its error, expected 45"]
fn the_same_layers_with_coarser_groups_are_not_close_enough() {
    quantized_case("tiny-8da4w-group-64").check(&quantized_case("tiny-8da4w-group-128").program());
}
