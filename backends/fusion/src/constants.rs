//! Folds what depends on constants alone, composite ops too.

use std::sync::Arc;

use depute_ir::ops::{KeepWhole, Kind};
use depute_ir::quantization::is_dequantize;
use depute_ir::{Graph, NodeView, Result, rewrite};

use crate::simplify;

/// Computes what depends on constants alone, and keeps one of several equal calls. Other ops stay whole.
///
/// A quantized weight never becomes floats, and a result that is much larger than its operands is not stored. A view
/// of a constant becomes a strided constant. Control-flow bodies are left as they are.
pub fn fold_constants(graph: &Graph) -> Result<Graph> {
    let all_the_way: KeepWhole = Arc::new(|_| false);
    let mut is_fixed: Vec<bool> = Vec::with_capacity(graph.node_count());
    let expanded = rewrite(graph, |rewriter, node| {
        let is_computed = can_fold(node) && node.operands().iter().all(|id| is_fixed[id.index()]);
        is_fixed.push(is_computed || node.as_constant().is_some());
        match node.op() {
            Some(op) if is_computed && op.is_composite() => rewriter.expand_call(node, &all_the_way),
            _ => rewriter.keep(node).map(drop),
        }
    })?;
    simplify(&expanded)
}

fn can_fold(node: NodeView<'_>) -> bool {
    let has_kernel = node.producer().op().is_some_and(|op| !matches!(op.kind(), Kind::Opaque | Kind::Control));
    let mut is_static = true;
    node.for_each_symbol(&mut |_| is_static = false);
    has_kernel && is_static && !node.has_effect() && !node.is_ordered() && !is_dequantize(node)
}
