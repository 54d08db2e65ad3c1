//! Tensors here are values, but in PyTorch they are views of memory. This adds the copies that make the two agree.

use std::sync::Arc;

use depute_ir::ops::Kind;
use depute_ir::{Arg, Builder, Dim, Graph, NodeId, NodeKind, NodeView, Result, Rewriter, args};

const CONTIGUOUS: &str = "contiguous_format";

/// Doing it twice adds nothing.
pub(super) fn make_explicit(graph: &Graph) -> Result<Graph> {
    explicit(graph, true)
}

fn explicit(graph: &Graph, inputs_are_dense: bool) -> Result<Graph> {
    let mut dense = Vec::with_capacity(graph.node_count());
    let mut shares_written = vec![false; graph.node_count()];
    graph.write_backs().iter().for_each(|write| shares_written[write.target.index()] = true);
    let mut rewriter = Rewriter::new();
    for node in graph.nodes() {
        let first = node.inputs().next();
        let is_ready = |operand: &NodeView<'_>| {
            if node.is("aten.view") { dense[operand.id().index()] } else { is_fresh(*operand) }
        };
        let copied = first.filter(|operand| reads_memory(node) && !is_ready(operand)).map(NodeView::id);
        let original = copied.map(|operand| rewriter.get(operand).map(|value| (operand, value))).transpose()?;
        if let Some((operand, value)) = original {
            rewriter.builder().set_origin(node.origin.clone());
            let copy = clone(rewriter.builder(), value)?;
            rewriter.replace(operand, copy);
        }
        rewriter.keep_with_bodies(node, |body| explicit(body, false).map(Arc::new))?;
        original.into_iter().for_each(|(operand, value)| rewriter.replace(operand, value));

        dense.push(copied.is_some() && node.is("aten.view") || is_dense(node, &dense, inputs_are_dense));
        let is_view = copied.is_none() && node.producer().op().is_some_and(|op| op.schema().returns_view());
        shares_written[node.id().index()] |= is_view && first.is_some_and(|first| shares_written[first.id().index()]);
    }
    // PyTorch writes its buffers back before it hands results over, so none may still be a view of one.
    rewriter.finish_mapping(graph, |builder, old, new| {
        builder.set_origin(graph.node(old).origin.clone());
        if shares_written[old.index()] { clone(builder, new) } else { Ok(new) }
    })
}

fn clone(builder: &mut Builder, value: NodeId) -> Result<NodeId> {
    builder.call("aten.clone", args![value, CONTIGUOUS])
}

/// Whether the op takes its operand's memory to be in row-major order. Adding or dropping dims of size one does not.
fn reads_memory(node: NodeView<'_>) -> bool {
    let sizes = |node: NodeView<'_>| {
        node.tensor().map(|tensor| tensor.shape.iter().filter(|size| **size != 1).cloned().collect::<Vec<Dim>>())
    };
    node.is("aten.as_strided")
        || node.is("aten.as_strided_scatter")
        || node.is("aten.view") && node.inputs().next().and_then(sizes) != sizes(node)
}

fn is_fresh(node: NodeView<'_>) -> bool {
    node.is("aten.clone") && node.args().is_some_and(|args| args.string("memory_format") == Some(CONTIGUOUS))
}

/// Whether PyTorch is sure to lay the node's result out in row-major order.
fn is_dense(node: NodeView<'_>, dense: &[bool], inputs_are_dense: bool) -> bool {
    let operands_are_dense = || node.operands().iter().all(|operand| dense[operand.index()]);
    match (&node.kind, node.args()) {
        (NodeKind::Input, _) => inputs_are_dense,
        (NodeKind::Constant(weight), _) => weight.tensor.layout().is_contiguous(),
        (_, Some(args)) if !matches!(args.get("memory_format"), Arg::None) => is_fresh(node),
        (_, Some(args)) if args.op().kind() == Kind::Pointwise || node.is("aten.view") => operands_are_dense(),
        _ => ["aten.mm", "aten.addmm", "aten.bmm", "aten.arange", "aten.embedding"].iter().any(|op| node.is(op)),
    }
}
