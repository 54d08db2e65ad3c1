//! Moves a loop into the product that feeds it, so that the product's result is not written out and read back.

use depute_ir::{Arg, Graph, NodeId, NodeKind, NodeView, Op, Result, Rewriter, rewrite};

use crate::LOOP;

/// The last two parameters of each of `products` must be `epilogue` and `extras`. They get the loop's body, whose first
/// input is the product's own result, and its other operands.
pub fn attach_epilogues(graph: &Graph, products: &[&Op]) -> Result<Graph> {
    let use_counts = graph.use_counts();
    rewrite(graph, |rewriter, node| {
        let feeds = |operand: &NodeView<'_>| {
            let is_product = products.iter().any(|op| operand.is(op.name()));
            let same_type = operand
                .tensor()
                .zip(node.tensor())
                .is_some_and(|(from, to)| from.shape == to.shape && from.dtype == to.dtype);
            is_product && same_type && use_counts[operand.id().index()] == 1
        };
        let product = node
            .inputs()
            .filter(|_| node.is(LOOP))
            .enumerate()
            .filter(|(_, operand)| feeds(operand))
            .max_by_key(|(_, operand)| operand.id());
        let Some((position, product)) = product else {
            return rewriter.keep(node).map(drop);
        };
        let Some(body) = node.bodies().next() else {
            return rewriter.keep(node).map(drop);
        };
        let Some(call) = product.node().as_call() else { return rewriter.keep(node).map(drop) };

        // The product that was kept earlier is now dead.
        let extras: Vec<NodeId> = node.operands().into_iter().filter(|operand| *operand != product.id()).collect();
        let mut args =
            call.args[..call.args.len() - 2].iter().map(|arg| rewriter.arg(arg)).collect::<Result<Vec<_>>>()?;
        args.extend([Arg::from(with_input_first(body, position)?), rewriter.arg(&extras.into())?]);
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
