//! Moves a loop into the product that feeds it, so that the product's result is not written out and read back.

use std::sync::Arc;

use depute_ir::{Arg, Graph, NodeId, NodeKind, NodeView, Op, Result, Rewriter, rewrite};

use crate::{EpilogueLoop, Field, FusedOp, LoopOp};

/// The last two parameters of each of `products` must be `epilogue` and `extras`. They get the loop's body, whose first
/// input is the product's own result, and its other operands.
pub fn attach_epilogues(graph: &Graph, products: &[&Op]) -> Result<Graph> {
    attach_converting_epilogues(graph, products, &[])
}

/// As [`attach_epilogues`]. Those of `converting` take a loop whose result has another dtype too.
pub(crate) fn attach_converting_epilogues(graph: &Graph, products: &[&Op], converting: &[&Op]) -> Result<Graph> {
    let use_counts = graph.use_counts();
    rewrite(graph, |rewriter, node| {
        let Some(fused_loop) = LoopOp::of(node)? else { return rewriter.keep(node).map(drop) };
        let can_take_the_loop = |operand: &NodeView<'_>| {
            let is_among = |ops: &[&Op]| ops.iter().any(|op| operand.is(op.name()));
            let Some((from, to)) = operand.tensor().zip(node.tensor()) else { return false };
            let can_store_it = is_among(converting) || is_among(products) && from.dtype == to.dtype;
            can_store_it && from.shape == to.shape && use_counts[operand.id().index()] == 1
        };
        let candidates = node.inputs().enumerate().filter(|(_, operand)| can_take_the_loop(operand));
        let Some((position, product)) = candidates.max_by_key(|(_, operand)| operand.id()) else {
            return rewriter.keep(node).map(drop);
        };
        let Some(call) = product.node().as_call() else { return rewriter.keep(node).map(drop) };

        let body = with_input_first(&fused_loop.body, position)?;
        let extras: Vec<NodeId> = fused_loop.operands.into_iter().filter(|operand| *operand != product.id()).collect();
        let epilogue = EpilogueLoop { body: Some(Arc::new(body)), extras }.encode();
        let own_args = &call.args[..call.args.len() - epilogue.len()];
        let args = own_args.iter().chain(&epilogue).map(|arg| rewriter.arg(arg)).collect::<Result<Vec<Arg>>>()?;
        // The product that was kept earlier is now dead.
        rewriter.builder().set_origin(product.origin.clone());
        let fused = rewriter.builder().call_as(&call.op, args, node.val.clone(), Vec::new());
        rewriter.replace(node.id(), fused);
        Ok(())
    })
}

fn with_input_first(body: &Graph, position: usize) -> Result<Graph> {
    let mut rewriter = Rewriter::new();
    let first = body.inputs().nth(position);
    let others = body.nodes().filter(|node| !matches!(node.kind, NodeKind::Input));
    for node in first.into_iter().chain(body.inputs()).chain(others) {
        if !rewriter.has(node.id()) {
            rewriter.keep(node)?;
        }
    }
    rewriter.finish(body)
}
