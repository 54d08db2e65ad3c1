//! The canonical form of quantized models, and what is found in it.

use std::fmt::Write;
use std::time::Instant;

use depute::ir::{Arg, DType, Graph, NodeId, NodeView, Op, rewrite};
use depute::quantization::{Operand, QuantizedOp, canonicalize, is_dequantize};
use depute::{Backends, Program, Tensor};
use depute_tests::{quantized, quantized_case, run};

use crate::snapshot;

pub fn canonical(program: &Program) -> Program {
    canonicalize(program.graph()).unwrap().map_or(program.clone(), |graph| program.with_graph(graph).unwrap())
}

fn describe(graph: &Graph) -> String {
    let family = |id: NodeId| graph.node(id).op().unwrap().family();
    let scheme = |operand: &Operand| operand.scheme.as_ref().map_or("float".into(), ToString::to_string);
    let mut text = String::new();
    for op in QuantizedOp::all(graph) {
        let mut parts: Vec<String> = op.operands.iter().map(scheme).collect();
        parts.extend(op.bias.iter().map(|_| "bias".into()));
        parts.extend(op.residual.iter().map(|residual| format!("residual {}", scheme(residual))));
        parts.extend(op.activation.iter().map(|activation| family(activation.node).into()));
        parts.extend(op.output.iter().map(|output| format!("to {output}")));
        writeln!(text, "  {}: {}", family(op.op), parts.join(" | ")).unwrap();
    }
    for (id, reason) in QuantizedOp::left_in_float(graph) {
        writeln!(text, "  {} in float: {reason}", family(id)).unwrap();
    }
    text
}

#[test]
fn every_flow_gives_pytorchs_answers_in_its_canonical_form() {
    for case in quantized() {
        let program = canonical(&case.program());
        case.check(&program);
        assert!(canonicalize(program.graph()).unwrap().is_none(), "{} changes again", case.name);
        let use_counts = program.graph().use_counts();
        let mut dequantizes = program.graph().nodes().filter(|node| is_dequantize(*node));
        assert!(dequantizes.all(|node| use_counts[node.id().index()] == 1), "{}", case.name);
    }
}

#[test]
fn every_flows_ops_are_found_with_their_schemes() {
    let each =
        quantized().iter().map(|case| format!("{}\n{}", case.name, describe(canonical(&case.program()).graph())));
    snapshot("quantized-ops", each.collect::<String>());
}

#[test]
fn float_programs_are_left_alone() {
    for case in depute_tests::cases() {
        assert!(canonicalize(case.program().graph()).unwrap().is_none(), "{}", case.name);
    }
}

const SIMILAR_OPS: [(&str, &str); 10] = [
    ("aten.add.Tensor", "aten.sub.Tensor"),
    ("aten.sub.Tensor", "aten.add.Tensor"),
    ("aten.mul.Tensor", "aten.div.Tensor"),
    ("aten.div.Tensor", "aten.mul.Tensor"),
    ("aten.amin.default", "aten.amax.default"),
    ("aten.amax.default", "aten.amin.default"),
    ("aten.minimum.default", "aten.maximum.default"),
    ("aten.maximum.default", "aten.minimum.default"),
    ("aten.round.default", "aten.floor.default"),
    ("aten.neg.default", "aten.relu.default"),
];

/// Calls that differ from this one in one thing.
fn near_misses(node: NodeView<'_>) -> Vec<(Op, Vec<Arg>)> {
    let Some(call) = node.as_call() else { return Vec::new() };
    let similar = SIMILAR_OPS.iter().filter(|(op, _)| node.is(op));
    let mut misses: Vec<_> = similar.map(|(_, other)| (Op::find(other).unwrap().clone(), call.args.clone())).collect();
    if let [Arg::Value(left), Arg::Value(right), rest @ ..] = &call.args[..] {
        misses.push((call.op.clone(), [&[Arg::Value(*right), Arg::Value(*left)], rest].concat()));
    }
    for (position, arg) in call.args.iter().enumerate() {
        let others: Vec<Arg> = match arg {
            Arg::Int(number) => vec![(number.clone() - 37).into()],
            Arg::Float(number) => vec![(number * 1.5 + 0.25).into()],
            Arg::DType(_) => vec![DType::I8.into(), DType::U8.into(), DType::Bool.into()],
            Arg::List(items) if items.len() == 1 => vec![[0].into()],
            Arg::List(items) => vec![Arg::List(items.iter().rev().cloned().collect())],
            _ => Vec::new(),
        };
        for other in others {
            let mut args = call.args.clone();
            args[position] = other;
            misses.push((call.op.clone(), args));
        }
    }
    misses
}

/// `None` if the program is then ill-formed.
fn with_call(program: &Program, at: NodeId, op: &Op, args: &[Arg]) -> Option<Program> {
    let graph = rewrite(program.graph(), |rewriter, node| {
        let Some(call) = node.as_call().filter(|_| node.id() >= at) else { return rewriter.keep(node).map(drop) };
        let (op, args) = if node.id() == at { (op, args) } else { (&call.op, &call.args[..]) };
        let args = args.iter().map(|arg| rewriter.arg(arg)).collect::<Result<_, _>>()?;
        let new = rewriter.builder().call_op(op, args)?;
        rewriter.replace(node.id(), new);
        Ok::<_, depute::ir::Error>(())
    });
    program.with_graph(graph.ok()?).ok()
}

fn first_output(program: &Program, inputs: &[Tensor]) -> Option<Vec<f64>> {
    let mut session = Backends::default().runtime().load(program).ok()?.session().ok()?;
    run(&mut session, inputs).ok()?[0].to_vec().ok()
}

#[test]
fn a_near_miss_of_a_pattern_keeps_its_own_meaning() {
    let mut compared = 0;
    for name in
        ["tiny-8da4w-core", "tiny-int8-dynamic", "tiny-int8-dynamic-core", "tiny-int8-weights", "tiny-linear-core"]
    {
        let case = quantized_case(name);
        let program = case.program();
        let inputs = &case.inputs(&program)[0];
        // The last layer has every pattern, and nothing after it that would round its result again.
        for node in program.graph().nodes().skip(program.graph().node_count() / 2) {
            for (op, args) in near_misses(node) {
                let Some(missed) = with_call(&program, node.id(), &op, &args) else { continue };
                let rewritten = canonical(&missed);
                describe(rewritten.graph());
                let Some(expected) = first_output(&missed, inputs) else { continue };
                let actual = first_output(&rewritten, inputs).unwrap();
                let finite = || actual.iter().zip(&expected).filter(|(_, expected)| expected.is_finite());
                let signal: f64 = finite().map(|(_, expected)| expected.powi(2)).sum();
                let noise: f64 = finite().map(|(actual, expected)| (actual - expected).powi(2)).sum();
                assert!(noise <= signal * 1e-6, "{name}, with {op:?}{args:?} for {}", node.name);
                compared += 1;
            }
        }
    }
    assert!(compared > 100, "{compared}");
}

#[test]
fn odd_shapes_are_no_error() {
    for body in [
        "%q = input : i8[0, 4]  %s = input : f32[1, 1]  %f = aten._to_copy.default(%q, f32)
         %m = aten.mul.Tensor(%f, %s)  %y = aten.view.default(%m, [0, 4])",
        "%q = input : i8[]  %s = input : f32[]  %f = aten._to_copy.default(%q, f32)
         %m = aten.mul.Tensor(%f, %s)  %y = aten.view.default(%m, [])",
        "%x = input : f32[2, 0]  %q = input : i8[3, 0]  %s = input : f32[3]  %t = aten.t.default(%q)
         %f = aten._to_copy.default(%t, f32)  %m = aten.mm.default(%x, %f)  %y = aten.mul.Tensor(%m, %s)",
        "%q = input : i8[3, 3]  %x = quantized_decomposed.dequantize_per_tensor.default(%q, 0.5, 0, 5, 5, i8)
         %y = aten.linear.default(%x, %x)",
    ] {
        let program: Program = format!("{body}  return (%y)").parse().unwrap();
        let inputs = depute::verify::generated_inputs(&program).unwrap();
        let rewritten = canonical(&program);
        describe(rewritten.graph());
        assert_eq!(first_output(&rewritten, &inputs).unwrap(), first_output(&program, &inputs).unwrap(), "{body}");
    }
}

#[test]
fn a_long_chain_of_copies_takes_linear_time() {
    let seconds = |length: usize| {
        let copies = (1..=length).map(|at| format!("%v{at} = aten._to_copy.default(%v{}, f32)\n", at - 1));
        let text = format!("%v0 = input : i8[4]\n{}return (%v{length})", copies.collect::<String>());
        let program: Program = text.parse().unwrap();
        let time = |_| {
            let start = Instant::now();
            canonicalize(program.graph()).unwrap();
            start.elapsed().as_secs_f64()
        };
        (0..5).map(time).fold(f64::INFINITY, f64::min)
    };
    crate::meter::alone(|_| {
        let growth = seconds(3200) / seconds(100);
        assert!(growth < 32.0 * 8.0, "{growth}");
    });
}
