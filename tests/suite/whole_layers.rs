//! The tools on a backend that runs only whole layers, however it says what those are.

use std::sync::Arc;

use depute::conformance::Conformance;
use depute::explain::Explanation;
use depute::ir::{Builder, Compiled, DType, Graph, NodeId, NodeView, Options, Origin, TensorType, args, rewrite};
use depute::kit::{FusedLayer, fold_batch_norms};
use depute::lower::{
    Declined, DeviceProfile, GraphView, Matcher, Mode, PluginError, RegionView, Report, Tags, Tolerance, to_backends,
};
use depute::partitioners::{Pattern, PatternPartitioner};
use depute::{Backend, Backends, Partitioner, Plan, Program, Tensor, verify};
use depute_conformance::Simulator;
use depute_tests::{assert_close, run, session};

use crate::plugins::route;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Way {
    Patterns,
    OwnPartitioner,
    /// As in release 1: only the caller's partitioner knows the layers.
    CallersPartitioner,
}

type Pass = fn(&Graph) -> depute::ir::Result<Graph>;

#[derive(Clone)]
struct Layered {
    way: Way,
    simulator: Simulator,
    pass: Option<Pass>,
    tolerance: Tolerance,
    /// It cannot compile the convolution of this name.
    too_large: Option<&'static str>,
    fewest_calls: usize,
}

const WAYS: [Way; 2] = [Way::Patterns, Way::OwnPartitioner];

fn npu(way: Way) -> Layered {
    let simulator = Simulator::new("npu").supporting(&["aten.conv2d", "aten.batch_norm", "aten.relu", "aten.sigmoid"]);
    Layered { way, simulator, pass: None, tolerance: Tolerance::default(), too_large: None, fewest_calls: 0 }
}

fn layer_pattern() -> Pattern {
    let convolution = Pattern::op("aten.conv2d", [Pattern::any(), Pattern::constant()]);
    convolution.optionally_then(["aten.batch_norm"]).optionally_then(["aten.relu", "aten.sigmoid"])
}

impl Layered {
    fn backends(&self) -> Backends {
        Backends::default().with(self.clone(), self.simulator.clone())
    }

    fn lower(&self, targets: &[&str], mode: Mode) -> Result<(Program, Vec<Report>), depute::lower::Error> {
        if self.way != Way::CallersPartitioner {
            return route(&model(), &self.backends(), targets, mode);
        }
        to_backends(&model(), &[&PatternPartitioner::new(Arc::new(self.clone()), [layer_pattern()])], mode)
    }

    fn regions(&self, target: &str) -> Vec<String> {
        let (_, reports) = self.lower(&[target], Mode::default()).unwrap();
        reports[0].regions.iter().map(|region| region.nodes.join(" ")).collect()
    }

    fn mismatches(&self) -> Vec<String> {
        let (planned, reports) = self.lower(&["npu"], Mode::DRY_RUN).unwrap();
        let inputs = verify::generated_inputs(&planned).unwrap();
        let verdicts = verify::delegates(&planned, &reports, &self.backends(), &[inputs[0].as_ref().unwrap()]);
        verdicts.unwrap().into_iter().filter_map(|verdict| verdict.mismatch).collect()
    }
}

impl Backend for Layered {
    fn name(&self) -> &str {
        "npu"
    }

    fn supports(&self, node: NodeView<'_>) -> Result<(), Declined> {
        if self.way == Way::Patterns {
            Err(Declined::because("it is in no layer"))
        } else {
            self.simulator.supports(node)
        }
    }

    fn patterns(&self) -> Vec<Box<dyn Matcher>> {
        if self.way == Way::Patterns { vec![Box::new(layer_pattern())] } else { Vec::new() }
    }

    fn supports_match(&self, graph: &Graph, calls: &[NodeId]) -> Result<(), Declined> {
        if calls.len() < self.fewest_calls {
            return Err(Declined::because("it is too short"));
        }
        let is_layer = FusedLayer::all(graph).iter().any(|layer| calls.iter().all(|id| layer.nodes.contains(id)));
        if is_layer { Ok(()) } else { Err(Declined::because("its weights vary")) }
    }

    fn own_partitioner(&self, _: &Options) -> Option<Box<dyn Partitioner + '_>> {
        (self.way == Way::OwnPartitioner).then(|| Box::new(self.clone()) as Box<dyn Partitioner>)
    }

    fn run_passes(&self, graph: &Graph, _: &Options) -> Result<Option<Graph>, PluginError> {
        Ok(self.pass.map(|pass| pass(graph)).transpose()?)
    }

    fn compile(&self, region: &Program, options: &Options) -> Result<Compiled, PluginError> {
        let graph = region.graph();
        if graph.nodes().any(|node| Some(&*node.name) == self.too_large) {
            return Err("it is too large".into());
        }
        let in_layers: usize = FusedLayer::all(graph).iter().map(|layer| layer.nodes.len()).sum();
        if in_layers != graph.nodes().filter(|node| !node.is_leaf()).count() {
            return Err("an op is in no layer".into());
        }
        self.simulator.compile(region, options)
    }

    fn profile(&self) -> Option<DeviceProfile> {
        Some(DeviceProfile::new("npu", 1e6, 1e6, 0.0))
    }

    fn tolerance(&self, _: &Options) -> Tolerance {
        self.tolerance
    }
}

impl Partitioner for Layered {
    fn backend(&self) -> &dyn Backend {
        self
    }

    fn partition(&self, graph: GraphView<'_>, tags: &mut Tags) -> Result<(), PluginError> {
        let layers = FusedLayer::all(graph.graph()).into_iter().filter(|layer| layer.residual.is_none());
        layers.for_each(|layer| tags.claim_together(layer.nodes));
        Ok(())
    }

    fn review(&self, region: RegionView<'_>) -> Result<(), Declined> {
        if region.calls().count() < self.fewest_calls { Err(Declined::because("it is too short")) } else { Ok(()) }
    }
}

/// Three layers, of which the second ends in a sigmoid, then a sine, a lone relu and a lone convolution.
fn model() -> Program {
    let mut builder = Builder::new();
    let mut value = builder.input("x", TensorType::new(DType::F32, [1, 2, 5, 5]));
    let weight = |builder: &mut Builder, shape: &[usize]| {
        let seed = builder.node_count() as f64;
        let values: Vec<f64> =
            (0..shape.iter().product()).map(|at: usize| 0.6 + 0.5 * (seed + at as f64).sin()).collect();
        builder.constant("weight", Tensor::from_values(DType::F32, shape, &values).unwrap())
    };
    let layer = |activation| ["conv2d", "batch_norm", activation];
    let ops = [layer("relu"), layer("sigmoid"), layer("relu"), ["sin", "relu", "conv2d"]].concat();
    for (line, op) in (1..).zip(ops) {
        let source_fn = depute::ir::SourceFn::new(op.into(), line);
        let trace = format!("File \"net.py\", line {line}");
        builder.set_origin(Some(Arc::new(Origin::new(Some(source_fn), Arc::default(), Some(trace.into())))));
        let args = match op {
            "conv2d" => args![value, weight(&mut builder, &[2, 2, 1, 1])],
            "batch_norm" => {
                let [scale, shift, mean, variance] = [(); 4].map(|()| weight(&mut builder, &[2]));
                args![value, scale, shift, mean, variance, false, 0.1, 1e-5, false]
            }
            _ => args![value],
        };
        value = builder.call(op, args).unwrap();
    }
    Program::new(builder.finish(vec![value])).unwrap()
}

const FIRST: &str = "conv2d batch_norm relu";
const SECOND: &str = "conv2d_1 batch_norm_1 sigmoid";
const THIRD: &str = "conv2d_2 batch_norm_2 relu_1";
const LAST: &str = "conv2d_3";

fn reason(reports: &[Report], node: &str) -> String {
    reports[0].left.iter().find(|left| left.name == node).unwrap().reason.to_string()
}

#[test]
fn targets_and_their_limits_keep_layers_whole() {
    let all = [FIRST, SECOND, THIRD].join(" ");
    for npu in WAYS.map(npu) {
        for target in ["npu", "npu:source_fn=conv2d", "npu:op=aten.conv2d", "auto:backend=npu"] {
            assert_eq!(npu.regions(target), [&all, LAST], "{target} with {:?}", npu.way);
        }
        for target in ["npu:regions=per_match", "npu:max_weight_mb=0.00005"] {
            assert_eq!(npu.regions(target), [FIRST, SECOND, THIRD, LAST], "{target} with {:?}", npu.way);
        }
    }
}

#[test]
fn a_layer_that_cannot_go_whole_is_left_whole_with_a_reason() {
    for npu in WAYS.map(npu) {
        assert_eq!(npu.regions("npu:except_op=aten.sigmoid"), [FIRST, THIRD, LAST]);
        let (_, reports) = npu.lower(&["npu:except_op=aten.sigmoid"], Mode::DRY_RUN).unwrap();
        assert_eq!(
            reason(&reports, "conv2d_1"),
            "claimed together with `sigmoid` (not selected: except_op=aten.sigmoid)"
        );
        let blocker = reports[0].blockers.iter().find(|blocker| blocker.op == "aten.sigmoid").unwrap();
        assert_eq!(blocker.regions_saved, 1);

        let (_, reports) = npu.lower(&["npu:op=aten.relu"], Mode::default()).unwrap();
        assert!(reports[0].regions.is_empty());
        assert_eq!(reason(&reports, "relu"), "claimed together with `conv2d` (not selected: not among the chosen ops)");
    }
}

#[test]
fn the_backend_declines_a_match_or_a_region_in_its_own_words() {
    for npu in WAYS.map(|way| Layered { fewest_calls: 2, ..npu(way) }) {
        let (_, reports) = npu.lower(&["npu"], Mode::default()).unwrap();
        assert!(reason(&reports, LAST).ends_with("it is too short"), "{:?}", npu.way);
    }
}

#[test]
fn a_match_whose_middle_is_read_elsewhere_gives_way_to_a_shorter_one() {
    let program: Program = "%x = input : f32[1, 1, 2, 2]  %w = parameter \"w\" [2.0] : f32[1, 1, 1, 1]
        %product = aten.conv2d.default(%x, %w)  %positive = aten.relu.default(%product)  return (%positive, %product)"
        .parse()
        .unwrap();
    let (_, reports) = route(&program, &npu(Way::Patterns).backends(), &["npu"], Mode::default()).unwrap();
    assert_eq!(reports[0].regions[0].nodes, ["product"]);
}

#[test]
fn passes_run_first_and_plans_replay_them() {
    for npu in WAYS.map(|way| Layered { pass: Some(fold_batch_norms), ..npu(way) }) {
        assert_eq!(npu.regions("npu"), ["conv2d relu conv2d_1 sigmoid conv2d_2 relu_1", LAST]);
        assert_eq!(npu.mismatches(), [""; 0]);
        let (_, reports) = npu.lower(&["npu", "cpu"], Mode::DRY_RUN).unwrap();
        let (replayed, _) = Plan::of(&reports).replay(&model(), &npu.backends(), Mode::default()).unwrap();

        let inputs = verify::generated_inputs(&model()).unwrap();
        let actual = run(&mut npu.backends().runtime().load(&replayed).unwrap().session().unwrap(), &inputs).unwrap();
        let expected = run(&mut session(&model()), &inputs).unwrap();
        assert_close(actual[0].as_ref().unwrap(), expected[0].as_ref().unwrap(), "after the passes");
    }
}

#[test]
fn passes_are_dropped_if_nothing_is_delegated() {
    let npu = Layered { pass: Some(fold_batch_norms), ..npu(Way::Patterns) };
    let (program, _) = npu.lower(&["npu:op=aten.cos"], Mode::default()).unwrap();
    assert!(program.graph().nodes().any(|node| node.is("aten.batch_norm")));
}

#[test]
fn a_wrong_pass_is_found() {
    let forgets_norms: Pass = |graph| {
        rewrite(graph, |rewriter, node| {
            match node.is("aten.batch_norm") {
                true => rewriter.replace(node.id(), rewriter.get(node.operands()[0])?),
                false => _ = rewriter.keep(node)?,
            }
            Ok(())
        })
    };
    let found = Layered { pass: Some(forgets_norms), ..npu(Way::Patterns) }.mismatches();
    assert!(found.len() == 1 && found[0].starts_with("after them, output 0 has"), "{found:?}");

    let gives_nothing: Pass = |_| Ok(Graph::default());
    let error =
        Layered { pass: Some(gives_nothing), ..npu(Way::Patterns) }.lower(&["npu"], Mode::default()).unwrap_err();
    assert_eq!(error.to_string(), "the passes of `npu` failed: they changed the graph's inputs");
}

#[test]
fn a_wrong_result_is_narrowed_to_its_layer() {
    for way in [Way::Patterns, Way::OwnPartitioner, Way::CallersPartitioner] {
        assert_eq!(npu(way).mismatches(), [""; 0]);
        let simulator = npu(way).simulator.with_wrong_kernel("aten.sigmoid");
        let found = Layered { simulator, ..npu(way) }.mismatches();
        let layer =
            "node `conv2d_1` (aten.conv2d.default) at net.py:4 together with `batch_norm_1`, `sigmoid`: result 0";
        assert!(found.len() == 1 && found[0].starts_with(layer), "{way:?}: {found:?}");
    }
}

#[test]
fn a_compile_failure_is_narrowed_to_its_layer_and_keeps_its_first_error() {
    for way in [Way::Patterns, Way::OwnPartitioner, Way::CallersPartitioner] {
        let npu = Layered { too_large: Some("conv2d_2"), ..npu(way) };
        let error = npu.lower(&["npu"], Mode::default()).unwrap_err().to_string();
        for message in [&error, &npu.mismatches()[0]] {
            assert!(message.contains("node `conv2d_2` (aten.conv2d.default) at net.py:7"), "{way:?}: {message}");
            assert!(message.ends_with(": it is too large"), "{way:?}: {message}");
        }
    }
    for npu in WAYS.map(|way| Layered { too_large: Some("conv2d_2"), ..npu(way) }) {
        let mut mode = Mode::default();
        mode.skip_uncompilable = true;
        let (program, reports) = npu.lower(&["npu"], mode).unwrap();
        let left = Explanation::new(&program, &reports).nodes.into_iter().filter(|node| node.delegate.is_none());
        assert_eq!(Vec::from_iter(left.map(|node| node.name)).join(" "), format!("{THIRD} sin relu_2"));
    }
}

#[test]
fn the_backends_tolerance_is_what_it_is_held_to() {
    let simulator = npu(Way::Patterns).simulator.with_wrong_kernel("aten.sigmoid");
    let with = |relative| Layered {
        simulator: simulator.clone(),
        tolerance: Tolerance::default().with_relative(relative),
        ..npu(Way::Patterns)
    };
    assert_eq!(with(0.05).mismatches(), [""; 0]);
    assert_eq!(with(0.001).mismatches().len(), 1);
}

#[test]
fn the_kit_draws_layers_and_finds_a_fault_in_one() {
    for npu in WAYS.map(npu) {
        let coverage = Conformance::new("npu").run(&npu.backends()).unwrap();
        assert!(coverage.passed() && coverage.layers.contains("conv2d + batch_norm + relu"), "{coverage}");
        let faulty = Layered { simulator: npu.simulator.clone().with_wrong_kernel("aten.batch_norm"), ..npu };
        assert!(!Conformance::new("npu").run(&faulty.backends()).unwrap().passed());
    }
}

/// It takes the matches of some patterns and nothing else, and a pass spoils the code that it makes of them.
#[derive(Clone)]
struct Matching(Vec<Pattern>, Pass);

impl Backend for Matching {
    fn name(&self) -> &str {
        "sim"
    }

    fn supports(&self, _: NodeView<'_>) -> Result<(), Declined> {
        Err(Declined::because("it is in no match"))
    }

    fn patterns(&self) -> Vec<Box<dyn Matcher>> {
        self.0.iter().map(|pattern| Box::new(pattern.clone()) as Box<dyn Matcher>).collect()
    }

    fn compile(&self, region: &Program, options: &Options) -> Result<Compiled, PluginError> {
        Simulator::new("sim").compile(&Program::new(self.1(region.graph())?)?, options)
    }
}

impl Matching {
    fn backends(self) -> Backends {
        Backends::default().with(self, Simulator::new("sim"))
    }
}

#[test]
fn the_kit_draws_from_a_backends_own_patterns_and_names_those_that_it_missed() {
    let product = Pattern::op("aten.conv1d", [Pattern::any(), Pattern::constant()]);
    let gated = Pattern::op("aten.mul", [product.clone(), Pattern::op("aten.tanh", [product])]);
    let never = Pattern::op("aten.sin", [Pattern::any()]).when(|_| false);
    let coverage =
        Conformance::new("sim").run(&Matching(vec![gated, never], |graph| Ok(graph.clone())).backends()).unwrap();
    assert!(coverage.passed(), "{coverage}");
    assert_eq!(Vec::from_iter(coverage.layers), ["conv1d + tanh + mul"]);
    assert_eq!(coverage.untested_patterns, ["1 (aten.sin(_))"]);
}

#[test]
fn the_kit_tries_nan_only_when_it_is_asked_to() {
    let loses_nan: Pass = |graph| {
        rewrite(graph, |rewriter, node| {
            let kept = rewriter.keep(node)?;
            if node.is("aten.relu") {
                let lost = rewriter.builder().call("aten.nan_to_num", args![kept, 0.0, f64::INFINITY])?;
                rewriter.replace(node.id(), lost);
            }
            Ok(())
        })
    };
    let backends = Matching(vec![Pattern::op("aten.relu", [Pattern::any()])], loses_nan).backends();
    assert!(Conformance::new("sim").run(&backends).unwrap().passed());
    let failures = Conformance::new("sim").with_extreme_values().run(&backends).unwrap().failures;
    assert!(failures.iter().any(|failure| failure.starts_with("with NaN")), "{failures:?}");
}
