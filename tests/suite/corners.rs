//! The corners of PyTorch's arithmetic, from `corpus/corners.py`.

use depute::cpu::{CpuLoader, InstructionSet};
use depute::runtime::Runtime;
use depute::{Backends, Target};
use depute_tests::{Case, corners, lower, reloaded};

use crate::decomposition::through_archive;

const EXACT: &str = "cpu:option=exact=true";

/// The cases that no liberty of a backend may get wrong.
pub fn corners_for_any_arithmetic() -> impl Iterator<Item = &'static Case> {
    corners().iter().filter(|case| !case.name.starts_with("exact"))
}

#[test]
fn undelegated_and_after_decomposing() {
    assert!(corners().len() > 130);
    for case in corners() {
        case.check(&case.program());
        case.check(&through_archive(&case.program()));
    }
}

#[test]
fn with_exact_arithmetic_on_every_instruction_set() {
    for case in corners() {
        let program = reloaded(&lower(&case.program(), &[EXACT]));
        for set in InstructionSet::available() {
            case.check_on(&Runtime::new().with_backend(CpuLoader::with_instructions(set)), 2, &program);
        }
    }
}

#[test]
fn with_the_default_arithmetic_whole_and_cut() {
    for case in corners_for_any_arithmetic() {
        for target in ["cpu", "cpu:except_op=aten.mul,aten.add"] {
            case.check(&reloaded(&lower(&case.program(), &[target])));
        }
    }
}

#[test]
fn a_mistyped_option_is_refused() {
    let program = corners()[0].program();
    for (option, complaint) in [("exact=yes", "`true` or `false`"), ("exakt=true", "there are `exact`, ")] {
        let target = Target::parse(&format!("cpu:option={option}")).unwrap();
        let error = depute::to_backend(&program, &target.partitioner(&Backends::default()).unwrap()).unwrap_err();
        assert!(error.to_string().contains(complaint), "{error}");
    }
}
