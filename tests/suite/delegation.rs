use std::sync::Arc;

use depute::cpu::CpuBackend;
use depute::ir::{Compiled, NodeId, NodeView};
use depute::lower::{Declined, GraphView, PluginError, Reason, Tags};
use depute::partitioners::CapabilityPartitioner;
use depute::{Backend, Backends, Partitioner, Program, Target, to_backend};
use depute_tests::{case, every_export, lower, reloaded};

use crate::snapshot;

const LINEARS: &str = "cpu:source_fn=torch.nn.Linear";

/// A partitioner for the CPU that tags as the closure says.
pub struct Tagging<F>(pub F, pub CpuBackend);

impl<F: Fn(GraphView<'_>, &mut Tags)> Partitioner for Tagging<F> {
    fn backend(&self) -> &dyn Backend {
        &self.1
    }

    fn partition(&self, graph: GraphView<'_>, tags: &mut Tags) -> Result<(), PluginError> {
        (self.0)(graph, tags);
        Ok(())
    }
}

pub fn tagging(tag: impl Fn(GraphView<'_>, &mut Tags)) -> impl Partitioner {
    Tagging(tag, CpuBackend::default())
}

fn target(text: &str) -> Box<dyn Partitioner> {
    Target::parse(text).unwrap().partitioner(&Backends::default()).unwrap()
}

fn count(program: &Program) -> usize {
    program.graph().delegates().len()
}

fn named(graph: GraphView<'_>, names: &[&str]) -> Vec<NodeId> {
    graph.graph().nodes().filter(|node| names.contains(&&*node.name)).map(NodeView::id).collect()
}

#[test]
fn a_later_call_never_takes_an_earlier_delegate() {
    for case in every_export("linear-sin-linear") {
        let once = lower(&case.program(), &[LINEARS]);
        assert_eq!(count(&once), 2);
        for start in [once.clone(), reloaded(&once)] {
            for again in [LINEARS, "cpu:source_fn=linear", "cpu:module=a", "cpu:op=aten.linear,aten.addmm"] {
                assert_eq!(format!("{:#}", lower(&start, &[again])), format!("{once:#}"), "{} {again}", case.name);
            }
            let all = lower(&start, &["cpu"]);
            assert_eq!((count(&all), count(&lower(&all, &["cpu"]))), (4, 4));
            [start, all].iter().for_each(|program| case.check(program));
        }
    }
}

#[test]
fn metadata_at_each_stage() {
    for case in every_export("linear-sin-linear") {
        let (draft, _) = depute::lower::draft(&case.program(), &target(LINEARS)).unwrap();
        snapshot(&format!("{}-1-outlined", case.name), format!("{draft:#}"));
        let exported = draft.export().unwrap();
        snapshot(&format!("{}-2-exported", case.name), format!("{exported:#}"));
        snapshot(&format!("{}-3-second-call", case.name), format!("{:#}", lower(&exported, &["cpu"])));
    }
}

#[test]
fn tagging_a_delegate_or_its_getitem_is_an_error() {
    let once = lower(&case("linear-sin-linear").program(), &[LINEARS]);
    for name in ["call_delegate", "getitem"] {
        let error = to_backend(&once, &tagging(|graph, tags| tags.claim_together(named(graph, &[name])))).unwrap_err();
        assert!(error.to_string().contains("belongs to an earlier delegate"), "{error}");
    }
}

/// It would take a control-flow op whole.
struct Greedy;

impl Backend for Greedy {
    fn name(&self) -> &str {
        "greedy"
    }

    fn supports(&self, _: NodeView<'_>) -> Result<(), Declined> {
        Ok(())
    }

    fn compile(&self, region: &Program, _: &depute::ir::Options) -> Result<Compiled, PluginError> {
        assert!(region.graph().delegates().is_empty());
        Ok(Compiled::default())
    }
}

#[test]
fn a_control_flow_op_cannot_be_taken_once_it_holds_a_delegate() {
    let program = case("cond").program();
    let greedy = CapabilityPartitioner::new(Arc::new(Greedy));
    assert_eq!(count(&to_backend(&program, &greedy).unwrap().program), 1);
    let after = to_backend(&lower(&program, &[LINEARS]), &greedy).unwrap().program;
    assert_eq!(after.graph().delegates().iter().filter(|delegate| delegate.backend == "cpu").count(), 3);
}

#[test]
fn bodies_are_offered_in_every_export() {
    for (name, expected) in [("cond", 3), ("while-loop-counted", 1), ("map-rows", 1)] {
        for case in every_export(name) {
            assert_eq!(count(&lower(&case.program(), &[LINEARS])), expected, "{}", case.name);
        }
    }
}

#[test]
fn source_fn_is_one_instance_for_each_call_and_the_same_in_every_export() {
    for case in every_export("module-called-twice") {
        let program = case.program();
        let sources = program.graph().nodes().filter_map(|node| node.origin.as_ref()?.source_fn.clone());
        let mut calls: Vec<String> = sources.map(|source| format!("{} {}", source.kind, source.instance)).collect();
        calls.dedup();
        assert_eq!(calls, ["torch.nn.Linear 0", "sin 0", "torch.nn.Linear 1"], "{}", case.name);
    }
}

#[test]
fn regions_are_as_few_as_cycles_allow() {
    for (name, expected) in [
        ("cycle-through-foreign-node", 2),
        ("regions-that-need-each-other", 2),
        ("parallel-branches", 2),
        ("identity", 0),
    ] {
        for case in every_export(name) {
            assert_eq!(count(&lower(&case.program(), &["cpu:except_op=aten.sin"])), expected, "{}", case.name);
        }
    }
}

#[test]
fn a_group_around_a_foreign_node_is_left_with_the_cycle() {
    let around = tagging(|graph, tags| tags.claim_together(named(graph, &["linear", "add"])));
    let lowered = to_backend(&case("cycle-through-foreign-node").program(), &around).unwrap();
    let reasons: Vec<String> =
        lowered.report.left.iter().map(|node| format!("{}: {}", node.name, node.reason)).collect();
    let cycle = "would close a cycle: linear -> sin -> add";
    assert_eq!(reasons, [format!("linear: {cycle}"), "sin: not selected".into(), format!("add: {cycle}")]);
}

#[test]
fn a_group_goes_whole_or_not_at_all() {
    let lowered = to_backend(
        &case("linear-sin-linear.core").program(),
        &target("cpu:source_fn=nn.Linear:except_op=aten.permute"),
    )
    .unwrap();
    assert_eq!(count(&lowered.program), 0);
    assert!(
        lowered
            .report
            .left
            .iter()
            .any(|node| node.op.is("aten.addmm") && matches!(node.reason, Reason::GroupBroken { .. }))
    );
}

#[test]
fn nodes_claimed_alone_get_regions_of_their_own() {
    let case = case("parallel-branches");
    let each = tagging(|graph, tags| graph.candidates().for_each(|node| tags.claim_alone([node.id()])));
    let program = to_backend(&case.program(), &each).unwrap().program;
    assert_eq!(count(&program), 8);
    case.check(&program);
}

#[test]
fn restrictions_narrow_and_a_slip_gets_a_near_name() {
    let program = case("parallel-branches").program();
    let ops =
        |text| lower(&program, &[text]).graph().delegates().iter().map(|delegate| delegate.ops.len()).sum::<usize>();
    assert_eq!(
        [ops("cpu:module=q,k"), ops("cpu:except_module=*v"), ops("cpu:op=sin"), ops("cpu:op=sin:min_nodes=4")],
        [2, 7, 3, 0]
    );
    let warnings =
        to_backend(&program, &target("cpu:source_fn=torch.nn.Liner:except_op=aten.sinn")).unwrap().report.warnings;
    assert!(
        warnings[0].starts_with("source_fn=torch.nn.Liner matches nothing; did you mean torch.nn.Linear"),
        "{warnings:?}"
    );
    assert!(warnings[1].starts_with("except_op=aten.sinn matches nothing; did you mean aten.sin"), "{warnings:?}");
}

#[test]
fn a_panicking_plugin_is_an_error() {
    let error = to_backend(&case("identity").program(), &tagging(|_, _| panic!("out of ideas"))).unwrap_err();
    assert_eq!(error.to_string(), "the partitioner for `cpu` failed: it panicked: out of ideas");
}

/// The processor time of this thread, which other tests and a busy machine do not add to.
#[cfg(unix)]
fn thread_seconds() -> f64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the pointer is to a local of the type that is written.
    assert_eq!(unsafe { libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &mut time) }, 0);
    time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
}

#[cfg(unix)]
fn seconds_to_partition_a_chain(length: usize) -> f64 {
    let mut builder = depute::ir::Builder::new();
    let mut value = builder.input("x", depute::ir::TensorType::new(depute::ir::DType::F32, [2]));
    for position in 0..length {
        value = builder.call(if position % 10 == 9 { "aten.sin" } else { "aten.neg" }, vec![value.into()]).unwrap();
    }
    let program = Program::new(builder.finish(vec![value])).unwrap();
    let start = thread_seconds();
    let (_, reports) =
        depute::lower::to_backends(&program, &[&target("cpu:except_op=sin")], depute::lower::Mode::DRY_RUN).unwrap();
    let seconds = thread_seconds() - start;
    assert_eq!(reports[0].regions.len(), length / 10);
    assert_eq!(reports[0].blockers[0].regions_saved as usize, length / 10 - 1);
    seconds
}

/// Fifty times the nodes would take a quadratic step 2,500 times as long, and a recursive one would run out of stack.
#[cfg(unix)]
#[test]
fn a_long_chain_with_one_op_in_ten_left() {
    // The first run also fills the op table and the caches, which would hide growth.
    let short = (0..3).map(|_| seconds_to_partition_a_chain(2_000)).fold(f64::INFINITY, f64::min);
    let long = seconds_to_partition_a_chain(100_000);
    assert!(long < 250.0 * short, "{short} s grew to {long} s");
}
