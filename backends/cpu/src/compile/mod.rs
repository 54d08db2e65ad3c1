//! The passes that run ahead of time, in order.

mod affine;
mod pack;
mod products;
mod recognize;
mod storage;
mod transposed;

use depute_fusion::{attach_epilogues, fuse_loops, overwrites, to_primitives, with_fused_ops};
use depute_ir::{Arg, Builder, Compiled, DType, NodeId, NodeView, Op, Program, Result, Tensor, TensorType, passes};
use depute_lower::PluginError;
use depute_runtime::artifact;

use crate::fused::{CONVOLUTION, DEPTHWISE, MATMUL};
use crate::options::Arithmetic;
pub use pack::packed;
use storage::WeightUses;

pub fn region(region: &Program, arithmetic: Arithmetic) -> Result<Compiled, PluginError> {
    let graph = recognize::kernels(&with_fused_ops(region.graph(), is_tuned)?, arithmetic)?;
    let graph = to_primitives(&graph)?;
    let graph = products::select(&graph, WeightUses::of(region.graph(), &graph), arithmetic)?;
    let graph = attach_epilogues(&fuse_loops(&graph)?, &[&MATMUL, &CONVOLUTION, &DEPTHWISE])?;
    let program = Program::new(passes::remove_dead_nodes(graph))?;
    log::debug!("compiled for the CPU:\n{program}");
    let mut compiled = artifact::embedded::write(&program)?;
    compiled.overwrites = overwrites(program.graph());
    Ok(compiled)
}

/// Whether the tuned kernels, which compute in f32, serve this tensor.
fn is_tuned(node: NodeView<'_>) -> bool {
    node.val.tensors().first().is_some_and(|tensor| tensor.dtype.is_float() && tensor.dtype.size() <= 4)
}

fn is_finite_constant(node: NodeView<'_>) -> bool {
    let Some(Ok(dense)) = node.as_constant().map(Tensor::contiguous) else { return false };
    dense.as_ref().is_ok_and(|values| (0..values.numel()).all(|at| values.get::<f64>(at).is_finite()))
}

/// A tensor argument in f32, and any other as it is.
fn single(builder: &mut Builder, arg: &Arg) -> Result<Arg> {
    if let Arg::Value(value) = arg { builder.cast(*value, DType::F32).map(Arg::Value) } else { Ok(arg.clone()) }
}

/// Calls a fused op that computes in f32, and converts its result to `result`'s dtype.
fn call_fused(builder: &mut Builder, op: &Op, args: Vec<Arg>, result: &TensorType) -> Result<NodeId> {
    let fused = builder.call_as(op, args, result.with_dtype(DType::F32).into(), Vec::new());
    builder.cast(fused, result.dtype)
}
