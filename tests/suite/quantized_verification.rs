//! `verify` and the conformance kit on quantized models and lossy options.

use depute::ir::{Arg, Compiled, NodeId, NodeView, Options, Rewriter, args, rewrite};
use depute::lower::{Declined, Mode, PluginError};
use depute::quantization::is_quantize;
use depute::verify::{self, Verdict};
use depute::{Backend, Backends, Program};
use depute_conformance::Simulator;
use depute_tests::{Case, case, quantized, quantized_case};

use crate::plugins::route;

type Change = fn(&mut Rewriter, NodeView<'_>) -> depute::ir::Result<NodeId>;

/// The simulator, with each node changed before it is compiled.
struct Altered {
    simulator: Simulator,
    change: Change,
    promised_db: Option<f64>,
}

impl Backend for Altered {
    fn name(&self) -> &str {
        "sim"
    }

    fn supports(&self, node: NodeView<'_>) -> Result<(), Declined> {
        self.simulator.supports(node)
    }

    fn compile(&self, region: &Program, options: &Options) -> Result<Compiled, PluginError> {
        let changed = rewrite(region.graph(), |rewriter, node| {
            let new = (self.change)(rewriter, node)?;
            rewriter.replace(node.id(), new);
            Ok::<_, depute::ir::Error>(())
        })?;
        self.simulator.compile(&region.with_graph(changed)?, options)
    }

    fn least_snr_db(&self, _: &Options) -> Option<f64> {
        self.promised_db
    }
}

fn altered(change: Change, promised_db: Option<f64>) -> Backends {
    let simulator = Simulator::new("sim");
    Backends::default().with(Altered { simulator: simulator.clone(), change, promised_db }, simulator)
}

fn verdict(case: &Case, backends: &Backends, target: &str) -> Verdict {
    let program = case.program();
    let (planned, reports) = route(&program, backends, &[target], Mode::DRY_RUN).unwrap();
    let inputs = case.inputs(&program).remove(0);
    let inputs: Vec<_> = inputs.iter().map(|input| input.as_ref().unwrap()).collect();
    verify::delegates(&planned, &reports, backends, &inputs).unwrap().remove(0)
}

/// Copies a node. A static quantize first gets `steps` added to its floats.
fn shifted(rewriter: &mut Rewriter, node: NodeView<'_>, steps: f64) -> depute::ir::Result<NodeId> {
    let scale = node.args().filter(|_| is_quantize(node)).and_then(|args| args.get("scale").as_f64());
    let (Some(scale), Some(call)) = (scale, node.as_call()) else { return rewriter.keep(node) };
    let mut args: Vec<Arg> = call.args.iter().map(|arg| rewriter.arg(arg)).collect::<Result<_, _>>()?;
    args[0] = rewriter.builder().call("aten.add.Tensor", args![args[0].clone(), steps * scale])?.into();
    rewriter.builder().call_op(&call.op, args)
}

/// Copies a node, and scales it if it is a linear.
fn scaled(rewriter: &mut Rewriter, node: NodeView<'_>, factor: f64) -> depute::ir::Result<NodeId> {
    let kept = rewriter.keep(node)?;
    if node.is("aten.linear") { rewriter.builder().call("aten.mul.Tensor", args![kept, factor]) } else { Ok(kept) }
}

#[test]
fn the_cpu_backend_raises_no_alarm_on_any_flow() {
    for case in quantized() {
        assert_eq!(verdict(case, &Backends::default(), "cpu").mismatch, None, "{}", case.name);
    }
}

#[test]
fn values_that_are_nearly_halfway_may_round_the_other_way() {
    let backends = altered(|rewriter, node| shifted(rewriter, node, 0.01), None);
    for name in ["tiny-conv", "tiny-linear", "tiny-add", "tiny-x86-conv"] {
        let verdict = verdict(quantized_case(name), &backends, "sim");
        assert_eq!(verdict.mismatch, None, "{name}");
        assert!(verdict.layers.iter().any(|layer| (35.0..70.0).contains(&layer.snr_db)), "{verdict:?}");
    }
}

#[test]
fn a_kernel_that_truncates_or_is_one_percent_off_is_caught() {
    let truncating = altered(|rewriter, node| shifted(rewriter, node, -0.5), None);
    assert!(
        verdict(quantized_case("tiny-conv"), &truncating, "sim:op=conv2d").mismatch.unwrap().contains("aten.conv2d")
    );
    let off = altered(|rewriter, node| scaled(rewriter, node, 1.01), None);
    for name in ["tiny-linear", "tiny-8da4w", "tiny-x86-dynamic", "tiny-int4-weights"] {
        let mismatch = verdict(quantized_case(name), &off, "sim").mismatch;
        assert!(mismatch.is_some_and(|mismatch| mismatch.contains("aten.linear")), "{name}");
    }
}

#[test]
fn a_fault_that_needs_two_ops_together_is_caught() {
    let change: Change = |rewriter, node| {
        let follows_another =
            node.id().index() > 0 && (0..node.id().index()).any(|at| node.sibling(NodeId::new(at)).is("aten.linear"));
        scaled(rewriter, node, if follows_another { 1.2 } else { 1.0 })
    };
    let mismatch = verdict(quantized_case("tiny-linear"), &altered(change, None), "sim").mismatch.unwrap();
    assert!(mismatch.contains("when compiled with the ops before it"), "{mismatch}");
}

#[test]
fn a_lossy_backend_is_held_to_its_promise_layer_by_layer() {
    let with_promise =
        |db| verdict(case("linear-sin-linear"), &altered(|rewriter, node| scaled(rewriter, node, 1.1), db), "sim");
    let kept = with_promise(Some(15.0));
    assert_eq!(kept.mismatch, None);
    assert!(kept.layers.len() == 2 && kept.layers.iter().all(|layer| (layer.snr_db - 20.0).abs() < 0.01), "{kept:?}");
    assert!(with_promise(Some(25.0)).mismatch.unwrap().contains("20.0 dB, and 25.0 dB were promised"));
    assert!(with_promise(None).mismatch.is_some());
}

#[test]
fn the_kit_draws_quantized_ops_and_fails_a_backend_that_truncates() {
    let outcome = depute_conformance::check(&altered(|rewriter, node| shifted(rewriter, node, -0.5), None), "sim");
    assert_eq!(outcome.quantized.len(), 19, "{outcome}");
    for op in ["linear", "conv2d", "add", "max_pool2d", "avg_pool2d"] {
        assert!(outcome.failures.iter().any(|failure| failure.contains(&format!("aten.{op}."))), "{op}");
    }
}

#[test]
fn noise_explains_a_difference_from_pytorch_only_in_a_quantized_model_and_only_so_much() {
    let explains = |case: &Case, factor: f64| {
        let program = case.program();
        let inputs = case.inputs(&program).remove(0);
        let inputs: Vec<_> = inputs.iter().map(|input| input.as_ref().unwrap()).collect();
        let expected = case.expected().remove(0);
        let values: Vec<f64> = expected[0].to_vec::<f64>().unwrap().iter().map(|value| value * factor).collect();
        let actual = depute::Tensor::from_values(expected[0].dtype(), expected[0].shape(), &values).unwrap();
        verify::is_within_noise(&program, &[], &Backends::default(), &inputs, &[actual], &expected).unwrap()
    };
    assert!(explains(quantized_case("tiny-conv"), 1.003));
    assert!(!explains(quantized_case("tiny-conv"), 1.1));
    assert!(!explains(quantized_case("tiny-int4-weights"), 1.003));
}
