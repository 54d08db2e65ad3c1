//! The order of the passes, which is the same for every target.

use depute_ir::{Graph, NodeView, Op, Result, passes};

use crate::epilogues::attach_converting_epilogues;
use crate::quantized::with_whole_conversions;
use crate::{fuse_loops, to_primitives, with_fused_ops};

/// What a target contributes to [`optimize`].
pub trait KernelSet {
    /// Whether its kernel for attention or norms serves this node.
    fn has_fused_kernel(node: NodeView<'_>) -> bool;

    /// Puts its own ops in place of quantized ones. Conversions, linears and embeddings are still whole.
    fn select_quantized(&self, graph: Graph) -> Result<Graph> {
        Ok(graph)
    }

    /// Finds what it has kernels of its own for, before the last composite ops are taken apart.
    fn recognize(&self, graph: Graph) -> Result<Graph> {
        Ok(graph)
    }

    /// Puts its own ops in place of matrix products and convolutions.
    fn select_products(&self, graph: &Graph) -> Result<Graph>;

    /// Those of its ops whose last field is an [`EpilogueLoop`](crate::EpilogueLoop).
    fn ops_with_epilogue() -> Vec<&'static Op>;

    /// More such ops, which can store their epilogue's result in any dtype.
    fn ops_with_converting_epilogue() -> Vec<&'static Op> {
        Vec::new()
    }
}

/// Rewrites a region into fused ops and the primitives that are left over.
pub fn optimize<K: KernelSet>(region: &Graph, kernels: &K) -> Result<Graph> {
    let quantized = with_whole_conversions(region)?.map(|graph| kernels.select_quantized(graph)).transpose()?;
    let graph = with_fused_ops(quantized.as_ref().unwrap_or(region), K::has_fused_kernel)?;
    let graph = kernels.recognize(graph)?;
    let graph = to_primitives(&graph)?;
    let graph = kernels.select_products(&graph)?;
    let graph = fuse_loops(&graph)?;
    let graph = attach_converting_epilogues(&graph, &K::ops_with_epilogue(), &K::ops_with_converting_epilogue())?;
    Ok(passes::remove_dead_nodes(graph))
}
