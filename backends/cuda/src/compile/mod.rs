//! From a region to CUDA C and a launch plan.
//!
//! Every tensor is a [`SymbolicTensor`]: symbolic strides over a buffer. A view makes a new one and no work, since a
//! generated kernel reads any strides.

mod attention;
mod backend;
mod convolutions;
mod indexing;
mod kernel;
mod ordered_writes;
mod planner;
mod pointwise;
mod pools;
mod products;
mod rows;
mod scalar;
mod searching;
mod sorting;
mod value;
mod weights;

use depute_fusion::{AttentionOp, FusedOp, KernelSet, LoopOp, NormOp, optimize, overwrites};
use depute_ir::ops::{Args, Indexing, Kind};
use depute_ir::{Compiled, DType, Error, Graph, NodeKind, NodeView, Op, Program, Result};
use depute_runtime::artifact;

use crate::plan::BLOB_VERSION;
use attention::BoundedAttentionOp;
pub use backend::CudaBackend;
use convolutions::ImplicitGemmOp;
use planner::CudaPlanner;
use products::{GemmOp, QuantizedGemmOp};
use value::SymbolicTensor;
use weights::DequantizeOp;

struct CudaKernelSet;

impl KernelSet for CudaKernelSet {
    fn has_fused_kernel(node: NodeView<'_>) -> bool {
        let fits_f32 = node.tensor().is_some_and(|tensor| tensor.dtype.is_float() && tensor.dtype != DType::F64);
        fits_f32 && attention::fits(node)
    }

    fn recognize(&self, graph: Graph) -> Result<Graph> {
        attention::bound_by_prefixes(&graph)
    }

    fn select_products(&self, graph: &Graph) -> Result<Graph> {
        products::select(graph)
    }

    fn ops_with_epilogue() -> Vec<&'static Op> {
        vec![ImplicitGemmOp::op()]
    }
}

fn region(region: &Program, allows_tf32: bool) -> crate::Result<Compiled> {
    let with_small_weights = weights::select(region.graph())?;
    let graph = optimize(with_small_weights.as_ref().unwrap_or(region.graph()), &CudaKernelSet)?;
    let overwrites = overwrites(&graph);
    let mut planner = CudaPlanner::new(&graph, &overwrites, allows_tf32);
    region.graph().nodes().for_each(|node| planner.check_later(node));
    for node in graph.nodes() {
        planner.begin(node);
        let values = match (&node.kind, node.args()) {
            (NodeKind::GetItem { tuple, index }, _) => vec![planner.values[tuple.index()][*index].clone()],
            (_, Some(args)) => call(&mut planner, node, &args).map_err(|error| error.at(node))?,
            _ => vec![planner.leaf(node)?],
        };
        planner.values.push(values);
    }
    let plan = planner.finish()?;
    log::debug!("compiled for CUDA:\n{plan}\n{}", crate::plan::source(&plan)?);
    let mut compiled = artifact::embedded::write(&plan)?;
    compiled.version = BLOB_VERSION;
    compiled.overwrites = overwrites;
    Ok(compiled)
}

type Lowering = fn(&mut CudaPlanner<'_>, NodeView<'_>, &Args<'_>) -> Result<Vec<SymbolicTensor>>;

/// The one list of what has a kernel.
fn lowering(args: &Args<'_>) -> Option<Lowering> {
    Some(match args.op().family() {
        _ if args.op().kind() == Kind::View => pointwise::view,
        _ if args.op().kind() == Kind::Pointwise => pointwise::typed,
        _ if args.op().is(LoopOp::NAME) => pointwise::fused_loop,
        _ if args.op().is(NormOp::NAME) => rows::normalize,
        _ if args.op().is(AttentionOp::NAME) || args.op().is(BoundedAttentionOp::NAME) => attention::attention,
        _ if args.op().is(GemmOp::NAME) => products::matmul,
        _ if args.op().is(ImplicitGemmOp::NAME) => convolutions::convolution,
        _ if args.op().is(QuantizedGemmOp::NAME) => products::quantized_matmul,
        _ if args.op().is(DequantizeOp::NAME) => weights::dequantize,
        "aten.cat" => pointwise::cat,
        "aten.arange" => pointwise::arange,
        "aten._assert_async" | "aten._assert_scalar" => pointwise::assertion,
        "aten.sum" | "aten.prod" | "aten.amax" | "aten.amin" | "aten.argmax" | "aten.argmin" => rows::reduce,
        "aten.cumsum" | "aten.cumprod" => rows::accumulate,
        "aten.sort" | "aten.topk" => sorting::sort,
        "aten.searchsorted" => searching::search,
        "aten.max_pool2d_with_indices"
        | "aten.max_pool3d_with_indices"
        | "aten.adaptive_max_pool2d"
        | "aten.adaptive_max_pool3d" => pools::pool,
        "aten.avg_pool2d" | "aten.avg_pool3d" | "aten._adaptive_avg_pool2d" | "aten._adaptive_avg_pool3d" => {
            pools::pool
        }
        "aten.index_select" | "aten.gather" => indexing::gather,
        "aten.index" => indexing::index,
        "aten.index_put" => indexing::index_put,
        "aten.scatter" | "aten.scatter_add" | "aten.scatter_reduce" => indexing::scatter,
        "aten.slice_scatter" | "aten.diagonal_scatter" | "aten.as_strided_scatter" => indexing::scatter_through_view,
        _ => return None,
    })
}

fn call(planner: &mut CudaPlanner<'_>, node: NodeView<'_>, args: &Args<'_>) -> Result<Vec<SymbolicTensor>> {
    let results = node.val.tensors();
    if !results.is_empty() && results.iter().all(|result| result.numel() == 0) {
        return Ok(if planner.in_place.contains(&node.id()) {
            vec![planner.operand(args, "self")?]
        } else {
            planner.results(node)
        });
    }
    lowering(args).ok_or_else(|| Error::Unsupported("it has no CUDA kernel".into()))?(planner, node, args)
}

/// Why a call that is no composite op cannot be compiled.
fn objection(node: NodeView<'_>) -> Option<String> {
    let args = node.args()?;
    let op = args.op();
    let name = args.op().family();
    Some(match name {
        _ if op.control().is_some() => "control flow runs outside delegates; its bodies are offered".into(),
        _ if op.is_opaque() => op.why_opaque().unwrap_or("unknown op").into(),
        _ if node
            .inputs()
            .chain([node])
            .flat_map(|own| own.node().val.tensors())
            .any(|own| own.dtype.is_wide_unsigned()) =>
        {
            "unsigned integers wider than a byte have no CUDA kernels".into()
        }
        _ if products::SELECTED.contains(&name) => return None,
        _ if lowering(&args).is_none() => format!("{name} has no CUDA kernel"),
        "aten.index" | "aten.index_put" if Indexing::of(&args).ok()?.has_mask => {
            "indexing by a mask has no CUDA kernel".into()
        }
        "aten.scatter_reduce" if args.string("reduce") == Some("mean") || !args.flag("include_self").ok()? => {
            "a scatter that counts what it writes has no CUDA kernel".into()
        }
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::LaunchOp;

    fn kernels_launched(body: &str) -> Vec<std::sync::Arc<str>> {
        let program: Program = format!("%x = input : f32[64, 64]  {body}").parse().unwrap();
        let plan = artifact::embedded::read(&region(&program, false).unwrap()).unwrap();
        plan.graph().nodes().filter_map(|node| LaunchOp::of(node).unwrap()).map(|launch| launch.kernel).collect()
    }

    #[test]
    fn a_view_and_a_loop_are_done_by_the_reduction_that_reads_them() {
        let body = "%t = aten.t.default(%x)  %s = aten.sin.default(%t)  %y = aten.amax.default(%s, [1])  return (%y)";
        assert_eq!(kernels_launched(body).len(), 1);
    }

    #[test]
    fn equal_work_shares_one_kernel() {
        let body = "%a = aten._softmax.default(%x, 1, False)  %b = aten._softmax.default(%a, 1, False)  return (%b)";
        assert!(matches!(&kernels_launched(body)[..], [first, second] if first == second));
    }
}
