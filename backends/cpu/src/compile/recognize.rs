//! Finds pools, variances and special convolutions, and brings fused ops to f32.

use depute_fusion::{ATTENTION, NORMALIZE, first_result_of};
use depute_ir::ops::{Args, Window};
use depute_ir::{
    Arg, Builder, DType, Dim, Graph, NodeId, NodeView, Op, Result, Tensor, TensorType, args, passes, rewrite,
};

use super::{call_fused, is_tuned, single, transposed};
use crate::fused::{POOL, VARIANCE};
use crate::options::Arithmetic;

/// A fused op and its arguments, whose tensors are yet to be converted to f32.
type Found = (&'static Op, Vec<Arg>);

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
            _ => find(builder.node(kept)),
        };
        if let Some((op, args)) = found {
            let args = args.iter().map(|arg| single(builder, arg)).collect::<Result<_>>()?;
            let fused = call_fused(builder, op, args, result)?;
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

fn find(node: NodeView<'_>) -> Option<Found> {
    let args = first_result_of(node)?;
    match args.op().name() {
        "aten.max_pool2d_with_indices.default" => pool(&args, "max"),
        "aten.avg_pool2d.default" => pool(&args, "mean"),
        "aten._adaptive_avg_pool2d.default" => even_pool(&args, node.tensor()?),
        _ if node.is("aten.var") || node.is("aten.std") => variance(node, &args),
        name => {
            [&*ATTENTION, &*NORMALIZE].into_iter().find(|op| op.name() == name).map(|op| (op, args.values().to_vec()))
        }
    }
}

/// That of a constant is left to be folded.
fn variance(node: NodeView<'_>, args: &Args<'_>) -> Option<Found> {
    let input = node.inputs().next().filter(|input| input.as_constant().is_none())?;
    let axes = args.reduced_axes("dim", input.tensor()?.rank()).ok().filter(|axes| !axes.is_empty())?;
    let correction = match (args.has("correction"), args.has("unbiased")) {
        (true, _) => args.float("correction").ok()?,
        (_, true) => args.flag("unbiased").ok()?.into(),
        _ => 1.0,
    };
    Some((&VARIANCE, args![input.id(), axes, correction, node.is("aten.std")]))
}

fn pool(args: &Args<'_>, mode: &str) -> Option<Found> {
    let geometry = Window::to_args(&Window::of_pool(args, 2).ok()?);
    let averaging = args![args.get("count_include_pad").clone(), args.get("divisor_override").clone()];
    Some((&POOL, [args![args.get("self").clone(), mode], geometry, averaging].concat()))
}

/// An adaptive pool whose windows tile the image evenly is an ordinary one.
fn even_pool(args: &Args<'_>, result: &TensorType) -> Option<Found> {
    let from = args.tensor("self").ok()?;
    let to = result;
    let ratio = |back: usize| {
        let size = from.shape[from.rank() - back].as_const()?;
        let count = to.shape[to.rank() - back].as_const()?;
        (size.checked_rem(count) == Some(0)).then(|| size / count)
    };
    let kernel = [ratio(2)?, ratio(1)?];
    Some((&POOL, args![args.get("self").clone(), "mean", kernel, kernel, [0, 0], [1, 1], false, Arg::None]))
}
