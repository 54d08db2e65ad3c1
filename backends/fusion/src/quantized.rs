//! Prepares a quantized region for a target's integer kernels.

use depute_ir::ops::Args;
use depute_ir::quantization::{canonicalize, is_dequantize, is_quantize};
use depute_ir::{Graph, Result, passes};

use crate::recognize::{require_values, wants_whole};
use crate::{fold_constants, simplify};

/// The region with all but its conversions, linears and embeddings decomposed; `None` if nothing in it is quantized.
pub(crate) fn with_whole_conversions(region: &Graph) -> Result<Option<Graph>> {
    let canonical = canonicalize(region)?;
    let graph = canonical.as_ref().unwrap_or(region);
    if !graph.nodes().any(|node| is_dequantize(node) || is_quantize(node)) {
        return Ok(None);
    }
    require_values(graph)?;
    let graph = simplify(&passes::decompose(graph, stays_whole)?)?;
    with_weights_quantized(graph).map(Some)
}

fn stays_whole(args: &Args<'_>) -> bool {
    let op = args.op();
    let is_conversion = op.name().starts_with("quantized_decomposed.") || op.name().starts_with("torchao.");
    is_conversion || op.is("aten.linear") || op.is("aten.embedding") || wants_whole(args)
}

/// Folds each quantize of a float weight, which an export keeps if it was told not to fold them itself.
fn with_weights_quantized(graph: Graph) -> Result<Graph> {
    let quantizes_weight =
        |node: depute_ir::NodeView<'_>| is_quantize(node) && node.inputs().all(|input| input.as_constant().is_some());
    if !graph.nodes().any(quantizes_weight) {
        return Ok(graph);
    }
    fold_constants(&graph)
}
