//! The passes that run ahead of time, in order.

mod affine;
mod epilogues;
mod in_place;
mod pack;
mod products;
mod recognize;
mod transposed;

use depute_fusion::{fuse_loops, simplify};
use depute_ir::{Arg, Builder, Compiled, DType, NodeId, NodeView, Op, Program, Result, TensorType, passes};
use depute_lower::PluginError;
use depute_runtime::artifact;

pub fn region(region: &Program) -> Result<Compiled, PluginError> {
    // Everything that is folded or packed needs values, so this fails early and plainly for a model without them.
    for constant in region.graph().nodes().filter_map(|node| node.node().as_constant()) {
        constant.storage().bytes()?;
    }
    let graph = simplify(&passes::decompose(region.graph(), recognize::wants_whole)?)?;
    let graph = simplify(&passes::decompose(&recognize::kernels(&graph)?, |_| false)?)?;
    let graph = epilogues::attach(&fuse_loops(&products::select(&graph)?)?)?;
    let program = Program::new(passes::remove_dead_nodes(graph))?;
    log::debug!("compiled for the CPU:\n{program}");
    let mut compiled = artifact::embed(&program)?;
    compiled.overwrites = in_place::overwrites(program.graph());
    Ok(compiled)
}

/// Whether the tuned kernels, which compute in f32, serve this tensor.
fn is_tuned(node: NodeView<'_>) -> bool {
    node.val.tensors().first().is_some_and(|tensor| tensor.dtype.is_float() && tensor.dtype.size() <= 4)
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
