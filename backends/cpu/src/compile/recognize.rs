//! Finds pools, variances, rotary embeddings and special convolutions, and brings fused ops to f32.

use depute_fusion::{AttentionOp, FusedCall, FusedOp, NormOp, ReducedDims, Windows, first_result_of};
use depute_ir::ops::{Args, Window};
use depute_ir::{
    Arg, Builder, DType, Dim, Graph, NodeId, NodeView, Op, Result, Tensor, TensorType, args, passes, rewrite,
};

use super::{attention, call_fused, experts, is_tuned, rotary, row_sums, transposed};
use crate::fused::{PoolMode, PoolOp, VarianceOp};
use crate::options::Arithmetic;

pub fn kernels(graph: &Graph, arithmetic: Arithmetic) -> Result<Graph> {
    let recognized = rewrite(graph, |rewriter, old| {
        let kept = rewriter.keep(old)?;
        let builder = rewriter.builder();
        let Some(result) = old.tensor().filter(|_| is_tuned(old)) else { return Ok(()) };
        let found = match old.op().map(Op::name) {
            Some("aten.convolution.default") => {
                let simpler = transposed::as_direct(builder, kept, arithmetic)?
                    .map_or_else(|| as_depthwise(builder, kept), Ok)?;
                rewriter.replace(old.id(), simpler);
                return Ok(());
            }
            Some("aten.bmm.default") => {
                let grouped = experts::as_grouped(builder, kept)?;
                rewriter.replace(old.id(), grouped);
                return Ok(());
            }
            Some("aten.index_put.default") => {
                let Some(found) = row_sums::find(builder.node(kept)) else { return Ok(()) };
                let fused = call_fused(builder, found.to_call(), result)?;
                rewriter.replace(old.id(), fused);
                return Ok(());
            }
            Some(AttentionOp::NAME) => {
                let Some(found) = AttentionOp::of(builder.node(kept))? else { return Ok(()) };
                let call = attention::select(builder, found, arithmetic)?;
                let fused = call_fused(builder, call, result)?;
                rewriter.replace(old.id(), fused);
                return Ok(());
            }
            _ => find(builder.node(kept)),
        };
        if let Some(mut call) = found {
            for arg in &mut call.args {
                if let Arg::Value(tensor) = arg {
                    *tensor = builder.cast(*tensor, DType::F32)?;
                }
            }
            let fused = call_fused(builder, call, result)?;
            rewriter.replace(old.id(), fused);
        }
        Ok::<_, depute_ir::Error>(())
    })?;
    Ok(passes::remove_dead_nodes(recognized))
}

/// A convolution that makes a few channels from each one is depthwise once its input's channels are repeated.
fn as_depthwise(builder: &mut Builder, call: NodeId) -> Result<NodeId> {
    let Some(args) = builder.node(call).args() else { return Ok(call) };
    let groups = args.int("groups")?;
    let mut values = args.values().to_vec();
    let filter: Vec<Option<i64>> = args.tensor("weight")?.shape.iter().map(Dim::as_const).collect();
    let (&[Some(outputs), Some(1), _] | &[Some(outputs), Some(1), _, _]) = &filter[..] else { return Ok(call) };
    if groups < 2 || !(2..8).contains(&(outputs / groups)) {
        return Ok(call);
    }
    let sources: Vec<i64> = (0..outputs).map(|output| output / (outputs / groups)).collect();
    let sources = builder.constant("sources", Tensor::from_values(DType::I64, &[sources.len()], &sources)?);
    values[0] = builder.call("aten.index_select", args![values[0].clone(), 1, sources])?.into();
    values.pop();
    builder.call("aten.convolution", [values, args![outputs]].concat())
}

/// The fused op that stands for a node. Its tensors are yet to be converted to f32.
fn find(node: NodeView<'_>) -> Option<FusedCall> {
    let args = first_result_of(node)?;
    Some(match args.op().name() {
        "aten.add.Tensor" => rotary::find(node)?.to_call(),
        NormOp::NAME => NormOp::decode(&args).ok()?.to_call(),
        _ if node.is("aten.var") || node.is("aten.std") => variance(node, &args)?.to_call(),
        _ => pool_of(node)?.to_call(),
    })
}

pub fn pool_of(node: NodeView<'_>) -> Option<PoolOp> {
    let args = first_result_of(node)?;
    match args.op().name() {
        "aten.max_pool2d_with_indices.default" => pool(&args, PoolMode::Max),
        "aten.avg_pool2d.default" => pool(&args, PoolMode::Mean),
        "aten._adaptive_avg_pool2d.default" => even_pool(&args, node.tensor()?),
        _ => None,
    }
}

/// That of a constant is left to be folded.
fn variance(node: NodeView<'_>, args: &Args<'_>) -> Option<VarianceOp> {
    let input = node.inputs().next().filter(|input| input.as_constant().is_none())?;
    let axes = args.reduced_axes("dim", input.tensor()?.rank()).ok().filter(|axes| !axes.is_empty())?;
    let dim = ReducedDims(axes.into_iter().map(|axis| axis as i64).collect());
    let correction = match (args.has("correction"), args.has("unbiased")) {
        (true, _) => args.float("correction").ok()?,
        (_, true) => args.flag("unbiased").ok()?.into(),
        _ => 1.0,
    };
    Some(VarianceOp { input: input.id(), dim, correction, takes_root: node.is("aten.std") })
}

fn pool(args: &Args<'_>, mode: PoolMode) -> Option<PoolOp> {
    Some(PoolOp {
        input: args.operand("self").ok()?,
        mode,
        windows: Windows(Window::of_pool(args, 2).ok()?),
        count_include_pad: args.has("count_include_pad").then(|| args.flag("count_include_pad")).transpose().ok()?,
        divisor_override: args.has("divisor_override").then(|| args.int("divisor_override")).transpose().ok()?,
    })
}

/// An adaptive pool whose windows tile the image evenly is an ordinary one.
fn even_pool(args: &Args<'_>, result: &TensorType) -> Option<PoolOp> {
    let image = args.tensor("self").ok()?;
    let window = |from_end: usize| {
        let size = image.shape[image.rank() - from_end].as_const()?;
        let count = result.shape[result.rank() - from_end].as_const()?;
        let kernel = (size.checked_rem(count) == Some(0)).then(|| (size / count) as usize)?;
        Some(Window { kernel, stride: kernel, padding: 0, dilation: 1 })
    };
    Some(PoolOp {
        input: args.operand("self").ok()?,
        mode: PoolMode::Mean,
        windows: Windows(vec![window(2)?, window(1)?]),
        count_include_pad: Some(false),
        divisor_override: None,
    })
}
