//! The passes and plans of `depute::kit`.

use depute::ir::{Builder, DType, Graph, NodeId, NodeView, TensorType, args};
use depute::kit::{self, ChannelOrder, FusedLayer, Layouts};
use depute::{Program, verify};
use depute_tests::{cases, quantized, run, session};
use proptest::prelude::*;

fn count(graph: &Graph, op: &str) -> usize {
    graph.nodes().filter(|node| node.op().is_some_and(|own| own.name().contains(op))).count()
}

#[test]
fn the_passes_keep_pytorchs_answers() {
    let mut folded_norms = 0;
    for case in cases().iter().chain(quantized()) {
        let program = case.program();
        let graph = kit::fold_constants(&kit::remove_identities(program.graph()).unwrap()).unwrap();
        let folded = kit::fold_batch_norms(&graph).unwrap();
        folded_norms += count(&graph, "batch_norm") - count(&folded, "batch_norm");
        case.check(&program.with_graph(folded).unwrap());
    }
    assert!(folded_norms >= 3, "{folded_norms}");
}

#[test]
fn computing_in_other_dtypes_keeps_pytorchs_answers() {
    for case in cases() {
        let program = case.program();
        let graph = kit::convert_dtype(program.graph(), DType::F32, DType::F64).unwrap();
        case.check(&program.with_graph(graph).unwrap_or_else(|error| panic!("{}: {error}", case.name)));
    }
}

#[test]
fn only_the_boundary_is_left_in_the_old_dtype() {
    let program: Program = "%x = input : f32[2]  %w = parameter \"w\" [0.5, 3.0] : f32[2]
        %a = aten.mul.Tensor(%x, %w)  %b = aten.sin.default(%a)  return (%b)"
        .parse()
        .unwrap();
    let halved = program.with_graph(kit::convert_dtype(program.graph(), DType::F32, DType::F16).unwrap()).unwrap();
    let dtypes: Vec<&str> = halved.graph().nodes().map(|node| node.tensor().unwrap().dtype.name()).collect();
    assert_eq!(dtypes, ["f32", "f16", "f16", "f16", "f16", "f32"]);
    run(&mut session(&halved), &verify::generated_inputs(&program).unwrap()).unwrap();

    let wide: Program =
        "%w = parameter \"w\" [5000000000] : i64[1]  %y = aten.neg.default(%w)  return (%y)".parse().unwrap();
    let error = kit::convert_dtype(wide.graph(), DType::I64, DType::I32).unwrap_err();
    assert_eq!(error.to_string(), "`w` holds 5000000000, which does not fit in i32");
}

#[test]
fn constants_are_folded_through_composite_ops_and_the_rest_stays_whole() {
    let program: Program = "%x = input : f32[1, 2]  %w = parameter \"w\" [1.0, 2.0, 3.0, 4.0] : f32[2, 2]
        %soft = aten.softmax.int(%w, 1)  %y = aten.linear.default(%x, %soft)  return (%y)"
        .parse()
        .unwrap();
    let graph = kit::fold_constants(program.graph()).unwrap();
    assert_eq!(Vec::from_iter(graph.nodes().filter_map(|node| Some(node.op()?.family()))), ["aten.linear"]);
}

#[test]
fn of_two_layers_that_feed_a_sum_the_later_takes_it() {
    let program: Program = "%x = input : f32[3, 1]  %w = parameter \"w\" [2.0] : f32[1, 1]
        %b = parameter \"b\" [5.0] : f32[1]
        %early = aten.linear.default(%x, %w)  %late = aten.linear.default(%x, %w, %b)
        %tripled = aten.mul.Tensor(%late, 3)
        %sum = aten.add.Tensor(%early, %tripled)  %y = aten.relu6.default(%sum)  return (%y)"
        .parse()
        .unwrap();
    let [early, late] = &FusedLayer::all(program.graph())[..] else { panic!("there are two") };
    assert_eq!((early.nodes.len(), late.nodes.len()), (1, 4));
    assert_eq!((late.residual, &late.bias), (Some(early.result), &Some(vec![15.0])));
    assert_eq!(late.folded_weight(program.graph()).unwrap().to_vec::<f64>().unwrap(), [6.0]);
    assert_eq!(late.activation.as_ref().unwrap().clamp, Some(0.0..=6.0));
}

/// A product needs channels last, a difference channels first, and a sum works in both.
fn required(node: NodeView<'_>) -> Option<ChannelOrder> {
    node.is("aten.mul").then_some(ChannelOrder::Last).or(node.is("aten.sub").then_some(ChannelOrder::First))
}

fn transposes(graph: &Graph, is_last: impl Fn(NodeId) -> bool) -> usize {
    let is_transposed = |value: &NodeView<'_>| {
        let mut readers = graph.nodes().filter(|node| node.operands().contains(&value.id()));
        readers.any(|reader| is_last(reader.id()) != is_last(value.id()))
            || is_last(value.id()) && graph.outputs().contains(&value.id())
    };
    graph.nodes().filter(is_transposed).count()
}

proptest! {
    #![proptest_config(crate::seeded(200))]

    #[test]
    fn no_layout_has_fewer_transposes(calls in prop::collection::vec((0..4usize, 0..99usize, 0..99usize), 1..9)) {
        let mut builder = Builder::new();
        let mut last = builder.input("x", TensorType::new(DType::F32, [1, 3, 4, 4]));
        for (op, left, right) in calls {
            let [left, right] = [left, right].map(|at| NodeId::new(at % builder.node_count()));
            let name = ["mul.Tensor", "sub.Tensor", "add.Tensor", "add.Tensor"][op];
            last = builder.call(name, args![left, right]).unwrap();
        }
        let graph = builder.finish(vec![last]);
        let obeys = |is_last: &dyn Fn(NodeId) -> bool| {
            let is_kept = |node: NodeView<'_>| {
                required(node).is_none_or(|order| (order == ChannelOrder::Last) == is_last(node.id()))
            };
            !is_last(NodeId::new(0)) && graph.nodes().all(is_kept)
        };
        let choices = (0..1usize << graph.node_count()).map(|bits| move |id: NodeId| bits >> id.index() & 1 == 1);
        let fewest = choices.filter(|is_last| obeys(is_last)).map(|is_last| transposes(&graph, is_last)).min();

        let layouts = Layouts::assign(&graph, required);
        let is_last = |id| layouts.order(id) == ChannelOrder::Last;
        prop_assert!(obeys(&is_last));
        prop_assert_eq!(Some(transposes(&graph, is_last)), fewest);
        prop_assert_eq!(Some(layouts.transposed().len()), fewest);
    }
}
