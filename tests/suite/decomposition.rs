use std::collections::BTreeSet;

use depute::Program;
use depute::ir::passes::to_core_aten;
use depute::ir::{NodeKind, Storage};
use depute_tests::{case, cases, every_export, lower, run, session};

pub fn through_archive(program: &Program) -> Program {
    let mut bytes = Vec::new();
    depute::pt2::write(&to_core_aten(program).unwrap(), &mut bytes).unwrap();
    depute::from_storage(&Storage::new(bytes)).unwrap()
}

fn targets(program: &Program) -> Vec<&str> {
    let mut names = Vec::new();
    program.graph().walk(&mut |node| names.extend(node.op().map(|op| op.name())));
    names
}

#[test]
fn a_decomposed_archive_gives_the_same_answers_and_decomposes_to_itself() {
    for case in cases() {
        let core = to_core_aten(&case.program()).unwrap();
        assert_eq!(format!("{:#}", to_core_aten(&core).unwrap()), format!("{core:#}"), "{}", case.name);
        let once = through_archive(&case.program());
        assert_eq!(targets(&through_archive(&once)), targets(&once), "{}", case.name);
        case.check(&once);
        case.check(&lower(&once, &["cpu"]));
    }
}

#[test]
fn weights_and_provenance_survive() {
    let facts = |program: &Program| {
        let mut facts = BTreeSet::new();
        program.graph().walk(&mut |node| match (&node.kind, &node.origin) {
            (NodeKind::Constant(weight) | NodeKind::State(weight), _) => {
                _ = facts.insert(format!("{} {:?} {}", weight.name, weight.kind, node.val))
            }
            (_, Some(origin)) => {
                _ = facts.insert(format!("{:?} {:?} {:?}", origin.source_fn, origin.module_stack, origin.stack_trace))
            }
            _ => {}
        });
        facts
    };
    for name in [
        "linear-sin-linear",
        "module-called-twice",
        "batch-norm-training",
        "rolling-window-not-in-state-dict",
        "convolutions",
        "cond",
    ] {
        for program in every_export(name).map(|case| case.program()) {
            assert_eq!(facts(&through_archive(&program)), facts(&program), "{name}");
        }
    }
}

#[test]
fn a_buffer_update_is_a_write_back_and_no_copy_is_left() {
    for name in ["exported-again", "buffer-written-never-returned", "rolling-window-not-in-state-dict"] {
        let program = through_archive(&case(name).program());
        assert_eq!(program.graph().write_backs().len(), 1, "{name}");
        assert!(!targets(&program).iter().any(|op| op.starts_with("aten.copy_")), "{name}");
    }
}

#[test]
fn the_conditions_on_sizes_survive() {
    let program = through_archive(&case("length-is-a-multiple-of-eight").program());
    let zeros = |length| depute::Tensor::filled(depute::ir::DType::F32, &[length], |_| Ok(())).unwrap();
    assert_eq!(
        [8, 12, 16, 80].map(|length| run(&mut session(&program), &[zeros(length)]).is_ok()),
        [false, false, true, false]
    );
}

#[test]
fn a_module_can_still_be_selected_after_decomposing_and_saving() {
    let program = depute_tests::reloaded(&through_archive(&case("linear-sin-linear").program()));
    let lowered = lower(&program, &["cpu:module=b:source_fn=torch.nn.Linear"]);
    let ops: Vec<&str> =
        lowered.graph().delegates().into_iter().flat_map(|delegate| &delegate.ops).map(|op| &*op.target).collect();
    assert_eq!(ops, ["aten.permute.default", "aten.addmm.default"]);
}
