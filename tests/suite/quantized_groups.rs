//! A quantized op is one group under every partitioner, selector and limit.

use std::sync::Arc;

use depute::explain::Explanation;
use depute::ir::{Compiled, Graph, NodeView, Options};
use depute::lower::{Declined, DeviceProfile, Link, Mode, PluginError, Report, Work};
use depute::partitioners::{CapabilityPartitioner, CostPartitioner, Pattern, PatternPartitioner, Priced};
use depute::quantization::{QuantizedOp, is_choose, is_dequantize, is_quantize};
use depute::{Backend, Backends, Plan, Program};
use depute_conformance::Simulator;
use depute_tests::{lower, quantized, quantized_case, reloaded};

use crate::plugins::{route, with};
use crate::quantized_form::canonical;
use crate::snapshot;

const LAYERS: &str = "source_fn=torch.nn.Linear,torch.nn.Conv2d";

fn planned(program: &Program, simulator: &Simulator, targets: &[&str]) -> (Program, Vec<Report>) {
    route(program, &with(&[simulator]), targets, Mode::DRY_RUN).unwrap()
}

/// The ops of each region, with `q` and `dq` for the conversions.
fn regions(reports: &[Report]) -> Vec<String> {
    let short = |node: NodeView<'_>| match node.op()?.family().rsplit('.').next()? {
        _ if is_quantize(node) => Some("q".to_owned()),
        _ if is_dequantize(node) => Some("dq".to_owned()),
        _ if is_choose(node) => Some("choose".to_owned()),
        name => Some(name.to_owned()),
    };
    let regions = reports.iter().flat_map(|report| &report.regions);
    regions.map(|region| Vec::from_iter(region.program.graph().nodes().filter_map(short)).join(" ")).collect()
}

fn regions_of(program: &Program, target: &str) -> Vec<String> {
    regions(&planned(program, &Simulator::new("sim"), &[target]).1)
}

/// Each quantized op by what a cut through it would change. Copies of a shared quantize do not.
fn whole_ops<'a>(programs: impl Iterator<Item = &'a Program>) -> Vec<String> {
    let mut ops = Vec::new();
    for graph in programs.map(Program::graph) {
        for op in QuantizedOp::all(graph) {
            let schemes = op.operands.iter().chain(&op.residual).filter_map(|operand| operand.scheme.as_ref());
            let schemes = Vec::from_iter(schemes.chain(&op.output).map(ToString::to_string));
            let weights = op.operands.iter().filter(|operand| graph.node(operand.value).as_constant().is_some());
            ops.push(format!("{} {schemes:?} {}", graph.node(op.op).name, weights.count()));
        }
    }
    ops.sort();
    ops
}

#[test]
fn layers_are_selected_in_every_flow_and_give_pytorchs_answers() {
    for case in quantized() {
        let program = case.program();
        let (rest, _) = planned(&canonical(&program), &Simulator::new("sim"), &[&format!("sim:{LAYERS}")]);
        let is_layer = |node: NodeView<'_>| {
            let is_in_module =
                node.origin.as_ref().is_some_and(|origin| origin.module().is_some_and(|path| !path.is_empty()));
            node.is("aten.linear") && is_in_module || node.is("aten.conv2d")
        };
        assert!(!rest.graph().nodes().any(is_layer), "{}: {rest}", case.name);
        let cut = lower(&program, &[&format!("cpu:{LAYERS}"), "cpu"]);
        assert!(cut.graph().nodes().all(|node| node.op().is_none()), "{}", case.name);
        case.check(&reloaded(&cut));
        assert_eq!(lower(&program, &["cpu"]).graph().delegates().len(), 1, "{}", case.name);
    }
}

#[test]
fn no_selector_or_limit_cuts_through_an_op_and_plans_replay() {
    let simulator = Simulator::new("sim");
    for case in quantized() {
        let program = case.program();
        let expected = whole_ops([canonical(&program)].iter());
        for limit in [
            LAYERS,
            "source_fn=relu",
            "op=aten.linear,aten.conv2d,aten.embedding",
            "except_op=aten.relu",
            "module=layers.0",
            "regions=per_match",
            "regions=per_match:max_regions=1",
            "max_weight_mb=0.002:regions=connected:min_nodes=4",
        ] {
            let (rest, reports) = planned(&program, &simulator, &[&format!("sim:{limit}")]);
            let rest = canonical(&rest);
            let parts = reports[0].regions.iter().map(|region| &region.program).chain([&rest]);
            assert_eq!(whole_ops(parts), expected, "{} with {limit}", case.name);
            let replayed = Plan::of(&reports).replay(&program, &with(&[&simulator]), Mode::DRY_RUN);
            replayed.unwrap_or_else(|error| panic!("{} with {limit}: {error}", case.name));
        }
    }
}

#[test]
fn an_op_takes_its_conversions_and_its_activation_along() {
    let program = quantized_case("tiny-conv").program();
    for target in ["sim:source_fn=Conv2d", "sim:op=aten.conv2d"] {
        assert_eq!(regions_of(&program, target), ["dq dq dq conv2d relu q dq conv2d q"], "{target}");
    }
    assert_eq!(regions_of(&program, "sim:source_fn=relu"), [""; 0]);
    assert_eq!(regions_of(&program, "sim:except_op=aten.relu"), ["dq dq conv2d q dq"]);

    let convolution = Pattern::op("aten.conv2d", []);
    let pattern = PatternPartitioner::new(Arc::new(Simulator::new("sim")), [convolution]);
    let lowered = depute::to_backend(&program, &pattern).unwrap();
    let delegate = lowered.program.graph().delegates()[0];
    assert!(delegate.inputs.iter().chain(&delegate.outputs).all(|tensor| tensor.dtype.is_8_bit()));
}

const STATIC: &str = "0.02, 3, -128, 127, i8";

fn text(body: &str) -> Program {
    let body = body.replace("= dq", "= quantized_decomposed.dequantize_per_tensor");
    body.replace("= q.", "= quantized_decomposed.quantize_per_tensor.").replace("STATIC", STATIC).parse().unwrap()
}

#[test]
fn a_loose_conversion_stays_with_the_float_op_so_that_integers_cross() {
    let program = text(
        "%i = input : i8[4, 4]  %a = dq.default(%i, STATIC)  %b = aten.neg.default(%a)  %c = q.default(%b, STATIC)
        %d = dq.default(%c, STATIC)  %e = aten.sin.default(%d)  %f = aten.cos.default(%e)  %g = q.default(%f, STATIC)
        %h = dq.default(%g, STATIC)  %j = aten.abs.default(%h)  %k = q.default(%j, STATIC)  return (%k)",
    );
    assert_eq!(regions_of(&program, "sim:except_op=sin,cos"), ["dq neg q", "dq abs q"]);
    assert_eq!(regions_of(&program, "sim:op=sin,cos"), ["dq sin cos q"]);
}

#[test]
fn a_quantize_is_not_stranded_before_an_earlier_delegate() {
    let program = text(
        "%x = input : f32[4]  %i = q.default(%x, STATIC)  %d = dq.default(%i, STATIC)  %n = aten.neg.default(%d)
        %j = q.default(%n, STATIC)  return (%j)",
    );
    let (_, reports) = planned(&program, &Simulator::new("sim"), &["sim:op=neg", "cpu"]);
    assert_eq!(regions(&reports), ["dq neg q", "q"]);
}

fn three_dynamic_linears() -> Program {
    let linear = |name: &str| {
        format!(
            "%{name}i = constant \"{name}\" [1, -2, 3, 4] : i8[2, 2]  %{name}w = dq.default(%{name}i, STATIC)
            %{name} = aten.linear.default(%d, %{name}w) module(\"{name}\", \"torch.nn.Linear\", 0)\n"
        )
    };
    text(&format!(
        "%x = input : f32[5, 2]  %p = quantized_decomposed.choose_qparams.tensor(%x, -128, 127, 0.001, i8)
        %s = getitem(%p, 0)  %z = getitem(%p, 1)  %i = q.tensor(%x, %s, %z, -128, 127, i8)
        %d = dq.tensor(%i, %s, %z, -128, 127, i8)  {}  return (%a, %b, %c)",
        ["a", "b", "c"].map(linear).concat()
    ))
}

#[test]
fn a_shared_dynamic_quantize_is_copied_only_across_boundaries() {
    let program = three_dynamic_linears();
    let one = "choose q dq dq linear";
    assert_eq!(regions_of(&program, "sim:source_fn=Linear"), [format!("{one} dq dq linear dq dq linear")]);
    assert_eq!(regions_of(&program, "sim:source_fn=Linear:regions=per_match"), [one; 3]);
    assert_eq!(regions_of(&program, "sim:module=b"), [one]);

    let simulator = Simulator::new("sim");
    let backends = with(&[&simulator]);
    let inputs = depute::verify::generated_inputs(&program).unwrap();
    let outputs = |program: &Program| -> Vec<Vec<f64>> {
        let mut session = backends.runtime().load(program).unwrap().session().unwrap();
        depute_tests::run(&mut session, &inputs).unwrap().iter().map(|output| output.to_vec().unwrap()).collect()
    };
    for target in ["sim:module=b", "sim:source_fn=Linear:regions=per_match"] {
        let (lowered, reports) = route(&program, &backends, &[target], Mode::default()).unwrap();
        assert!(lowered.graph().delegates().iter().all(|own| (own.inputs.len(), own.outputs.len()) == (1, 1)));
        assert_eq!(outputs(&lowered), outputs(&program));
        Plan::of(&reports).replay(&program, &backends, Mode::DRY_RUN).unwrap();
    }
}

#[test]
fn a_static_quantize_is_copied_to_where_its_floats_are_anyway() {
    let with_addend = |addend: &str| {
        text(&format!(
            "%x = input : f32[4]  %y = input : f32[4]  %a = aten.sin.default(%x)  %i = q.default(%a, STATIC)
            %d = dq.default(%i, STATIC)  %b = aten.add.Tensor(%d, %{addend})  return (%b, %i)"
        ))
    };
    assert_eq!(regions_of(&with_addend("a"), "sim:except_op=sin"), ["q dq add"]);
    assert_eq!(regions_of(&with_addend("y"), "sim:except_op=sin"), ["dq add"]);
}

#[test]
fn a_backend_of_floats_leaves_quantized_ops_whole_and_one_of_primitives_takes_their_parts() {
    let floats = ["aten.linear", "aten.mul", "aten.sub", "aten.add", "aten.silu", "aten.relu", "aten.view"];
    let program = quantized_case("tiny-8da4w").program();
    let (rest, reports) = planned(&program, &Simulator::new("sim").supporting(&floats), &["sim"]);
    assert_eq!(regions(&reports), ["silu"]);
    assert_eq!(whole_ops([rest].iter()), whole_ops([program].iter()));
    let linear = reports[0].left.iter().find(|node| node.name == "linear").unwrap();
    assert!(linear.reason.to_string().contains("the simulator does not have this op"), "{}", linear.reason);

    let primitives = [&floats[..], &["aten._to_copy", "aten.to", "aten.round", "aten.clamp", "aten.reshape"]].concat();
    let simulator = Simulator::new("sim").supporting(&primitives);
    let case = quantized_case("tiny-linear");
    let backends = with(&[&simulator]);
    let (lowered, reports) = route(&case.program(), &backends, &["sim:source_fn=Linear"], Mode::default()).unwrap();
    let [delegate] = lowered.graph().delegates()[..] else { panic!("{lowered}") };
    assert!(delegate.inputs.iter().chain(&delegate.outputs).all(|tensor| tensor.dtype.is_8_bit()), "{lowered}");
    case.check_on(backends.runtime(), 1, &lowered);
    Plan::of(&reports).replay(&case.program(), &backends, Mode::DRY_RUN).unwrap();
}

#[test]
fn a_program_of_which_nothing_is_delegated_stays_as_it_is() {
    let program = quantized_case("tiny-8da4w-core").program();
    let (same, reports) = planned(&program, &Simulator::new("sim").supporting(&[]), &["sim"]);
    let calls = |program: &Program| {
        Vec::from_iter(program.graph().nodes().filter_map(|node| node.op().map(|op| op.name().to_owned())))
    };
    assert_eq!(calls(&same), calls(&program));
    assert!(reports[0].left.iter().all(|node| node.reason.to_string().contains("does not have this op")));
}

#[test]
fn explain_says_why_an_op_stayed_in_float() {
    let program = text(
        "%i = input : i8[4, 4]  %w = parameter \"w\" : f32[4, 4]  %a = dq.default(%i, STATIC)
        %b = aten.linear.default(%a, %w)  %c = aten.add.Tensor(%a, %b)  %d = aten.sin.default(%a)
        %e = aten.neg.default(%a)  %f = q.default(%e, STATIC)  return (%c, %d, %f)",
    );
    let (lowered, reports) = planned(&program, &Simulator::new("sim"), &["sim:op=aten.sin", "cpu"]);
    let explanation = Explanation::new(&lowered, &reports);
    snapshot("explain-in-float", &explanation);
    assert!(explanation.to_html("").contains(r#""in_float":"its weight is not quantized""#));
}

#[test]
fn a_quantized_op_costs_its_integers_at_the_integer_rate() {
    let program = text(
        "%i = input : i8[8, 64]  %v = parameter \"v\" : i8[32, 64]  %x = dq.default(%i, STATIC)
        %w = dq.default(%v, 0.5, 0, -8, 7, i8)  %y = aten.linear.default(%x, %w)  %z = q.default(%y, STATIC)
        return (%z)",
    );
    let work = Work::of_quantized(program.graph(), &QuantizedOp::all(program.graph())[0]);
    assert_eq!((work.value_bytes, work.weight_bytes, work.launches), (512.0 + 256.0, 1024.0 + 8.0, 1.0));

    let mut profile = DeviceProfile::new("sim", 1.0, 1e6, 0.0);
    let seconds = |profile: &DeviceProfile| {
        Priced::new(Arc::new(Simulator::new("sim")), profile.clone()).seconds(program.graph())
    };
    assert!((seconds(&profile) / (2.0 * 8.0 * 64.0 * 32.0 * 1e-9) - 1.0).abs() < 1e-9);
    let in_floats = seconds(&profile);
    profile.int8_gops = Some(4.0);
    assert!((in_floats / seconds(&profile) - 4.0).abs() < 1e-9);
}

#[test]
fn placement_by_cost_never_cuts_through_an_op() {
    let cpu = Backends::default().get("cpu").unwrap();
    let host = Priced::new(cpu, DeviceProfile::new("cpu", 1.0, 10.0, 0.1));
    let mut counts = Vec::new();
    for latency_us in [0.1, 1e6] {
        let mut profile = DeviceProfile::new("sim", 1e4, 1e3, 0.1);
        profile.host_link = Some(Link { gbps: 10.0, latency_us });
        let partitioner = CostPartitioner::new(Priced::new(Arc::new(Simulator::new("sim")), profile), host.clone());
        let program = quantized_case("tiny-conv").program();
        let lowered = depute::to_backend(&program, &partitioner).unwrap();
        counts.push(whole_ops(lowered.report.regions.iter().map(|region| &region.program)).len());
        assert!(partitioner.predict(program.graph(), |node| node.is("aten.conv2d")).total().is_infinite());
    }
    assert_eq!(counts, [2, 0]);
}

/// It judges quantized ops as a whole, and supports either every node or none.
struct Wholesale {
    takes_quantized: bool,
}

impl Backend for Wholesale {
    fn name(&self) -> &str {
        "wholesale"
    }

    fn supports(&self, _: NodeView<'_>) -> Result<(), Declined> {
        if self.takes_quantized { Err(Declined::because("no floats")) } else { Ok(()) }
    }

    fn supports_quantized(&self, _: &Graph, _: &QuantizedOp) -> Option<Result<(), Declined>> {
        Some(if self.takes_quantized { Ok(()) } else { Err(Declined::because("no integers")) })
    }

    fn compile(&self, _: &Program, _: &Options) -> Result<Compiled, PluginError> {
        Ok(Compiled::default())
    }
}

#[test]
fn a_backends_word_on_a_whole_op_outweighs_that_on_its_nodes() {
    let report = |program: &Program, takes_quantized| {
        let everything = CapabilityPartitioner::new(Arc::new(Wholesale { takes_quantized }));
        depute::to_backend(program, &everything).unwrap().report
    };
    let program = quantized_case("tiny-8da4w-core").program();
    assert_eq!(regions(&[report(&program, true)]), ["choose q dq dq linear"; 2]);
    let declined = report(&program, false);
    assert!(declined.left.iter().all(|node| node.reason.to_string().contains("no integers")));
    assert_eq!(regions(&[declined]), ["sigmoid mul"]);
    assert_eq!(regions(&[report(&three_dynamic_linears(), true)]), ["choose q dq dq linear dq dq linear dq dq linear"]);
}
