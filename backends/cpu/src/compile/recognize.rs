//! Finds the work that has a kernel of its own: attention, norms, softmax and pools.

use depute_ir::ops::{Args, Window};
use depute_ir::{
    Arg, Builder, DType, Dim, Graph, NodeId, NodeKind, NodeView, Op, Result, Tensor, TensorType, args, passes, rewrite,
};

use super::{call_fused, is_tuned, single, transposed};
use crate::fused::{ATTENTION, NORMALIZE, POOL};

/// The composite ops that are easier to recognize whole. Those that are not recognized are expanded afterwards.
pub fn wants_whole(args: &Args<'_>) -> bool {
    ["aten.scaled_dot_product_attention", "aten.native_layer_norm", "aten._softmax", "aten.mean.dim"]
        .iter()
        .any(|op| args.op().is(op))
}

/// A fused op and its arguments, whose tensors are yet to be converted to f32.
type Found = (&'static Op, Vec<Arg>);

pub fn kernels(graph: &Graph) -> Result<Graph> {
    let recognized = rewrite(graph, |rewriter, old| {
        let kept = rewriter.keep(old)?;
        let builder = rewriter.builder();
        let Some(result) = old.tensor().filter(|_| is_tuned(old)) else { return Ok(()) };
        let found = match old.op().map(Op::name) {
            Some("aten.scaled_dot_product_attention.default") => attention(builder, kept)?,
            Some("aten.convolution.default") => {
                let simpler = transposed::as_direct(builder, kept)?.map_or_else(|| as_depthwise(builder, kept), Ok)?;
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
    let (groups, mut values) = (args.int("groups")?, args.values().to_vec());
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

/// For a tuple, only the first element is taken over. The op stays if another is needed.
fn find(node: NodeView<'_>) -> Option<Found> {
    let args = node
        .producer()
        .args()
        .filter(|_| matches!(node.kind, NodeKind::Call(_) | NodeKind::GetItem { index: 0, .. }))?;
    let own = |name| args.get(name).clone();
    match args.op().name() {
        "aten.native_layer_norm.default" => {
            let axes: Vec<i64> = (-(args.list("normalized_shape").len() as i64)..0).collect();
            (!axes.is_empty())
                .then(|| (&*NORMALIZE, args![own("input"), "layer", axes, own("weight"), own("bias"), own("eps")]))
                .filter(|_| args.float("eps").is_ok())
        }
        "aten._softmax.default" if node.tensor()?.rank() > 0 => {
            Some((&NORMALIZE, args![own("self"), "softmax", [own("dim")], Arg::None, Arg::None, 0.0]))
        }
        "aten.max_pool2d_with_indices.default" => pool(&args, "max"),
        "aten.avg_pool2d.default" => pool(&args, "mean"),
        "aten._adaptive_avg_pool2d.default" => even_pool(&args, node.tensor()?),
        "aten.mul.Tensor" => either_way(node, rms_norm).or_else(|| either_way(node, scaled_norm)),
        _ => None,
    }
}

fn pool(args: &Args<'_>, mode: &str) -> Option<Found> {
    let geometry = Window::to_args(&Window::of_pool(args, 2).ok()?);
    let averaging = args![args.get("count_include_pad").clone(), args.get("divisor_override").clone()];
    Some((&POOL, [args![args.get("self").clone(), mode], geometry, averaging].concat()))
}

/// An adaptive pool whose windows tile the image evenly is an ordinary one.
fn even_pool(args: &Args<'_>, result: &TensorType) -> Option<Found> {
    let (from, to) = (args.tensor("self").ok()?, result);
    let ratio = |back: usize| {
        let (size, count) = (from.shape[from.rank() - back].as_const()?, to.shape[to.rank() - back].as_const()?);
        (size.checked_rem(count) == Some(0)).then(|| size / count)
    };
    let kernel = [ratio(2)?, ratio(1)?];
    Some((&POOL, args![args.get("self").clone(), "mean", kernel, kernel, [0, 0], [1, 1], false, Arg::None]))
}

fn either_way<'a>(node: NodeView<'a>, find: fn(NodeView<'a>, NodeView<'a>) -> Option<Found>) -> Option<Found> {
    let [a, b] = node.operands()[..] else { return None };
    find(node.sibling(a), node.sibling(b)).or_else(|| find(node.sibling(b), node.sibling(a)))
}

/// The first operand of `node`, if it calls `op`.
fn through<'a>(node: NodeView<'a>, op: &str) -> Option<NodeView<'a>> {
    node.inputs().next().filter(|_| node.is(op))
}

/// `x * rsqrt(mean(x^2, -1) + eps)`, which is how models spell RMS norm out.
fn rms_norm(x: NodeView<'_>, factor: NodeView<'_>) -> Option<Found> {
    let sum = through(factor, "aten.rsqrt")?;
    let mean = through(sum, "aten.add")?;
    let (squares, tensor) = (through(mean, "aten.mean.dim")?, x.tensor()?);
    let is_square = match squares.args()? {
        args if squares.is("aten.pow") => {
            args.get("exponent").as_f64() == Some(2.0) && args.operand("self").ok()? == x.id()
        }
        _ => squares.is("aten.mul") && squares.operands()[..] == [x.id(); 2],
    };
    let (of_sum, of_mean) = (sum.args()?, mean.args()?);
    let over_rows = of_mean.reduced_axes("dim", tensor.rank()).ok()? == [tensor.rank().checked_sub(1)?]
        && of_mean.flag("keepdim").ok()?;
    let epsilon = of_sum.get("other").as_f64()? * of_sum.get("alpha").as_f64()?;
    let is_single = tensor.dtype == DType::F32 && !of_mean.has("dtype");
    (is_square && over_rows && is_single)
        .then(|| (&*NORMALIZE, args![x.id(), "rms", [-1], Arg::None, Arg::None, epsilon]))
}

/// An RMS norm times a vector along its rows.
fn scaled_norm(norm: NodeView<'_>, weight: NodeView<'_>) -> Option<Found> {
    let args = norm
        .args()
        .filter(|args| norm.is(NORMALIZE.name()) && args.string("mode") == Some("rms") && !args.has("weight"))?;
    let fits = weight.tensor()?.shape[..] == [norm.tensor()?.shape.last()?.clone()];
    fits.then(|| {
        (&*NORMALIZE, args![args.get("input").clone(), "rms", [-1], weight.id(), Arg::None, args.get("eps").clone()])
    })
}

fn attention(builder: &mut Builder, call: NodeId) -> Result<Option<Found>> {
    let Some(args) = builder.node(call).args().filter(|args| !args.has("scale") || args.float("scale").is_ok()) else {
        return Ok(None);
    };
    let [query, key, value] = [args.operand("query")?, args.operand("key")?, args.operand("value")?];
    let (mask, settings) =
        (args.get("attn_mask").as_operand(), args![args.flag("is_causal")?, args.get("scale").clone()]);
    let ranks = [query, key, value, call].map(|id| builder.node(id).tensor().map_or(0, TensorType::rank));
    if ranks.iter().any(|rank| *rank < 2) {
        return Ok(None);
    }
    let (key, value) = (without_repeated_heads(builder, key)?, without_repeated_heads(builder, value)?);
    let mask = mask.map(|mask| additive(builder, mask)).transpose()?;
    Ok(Some((&ATTENTION, [args![query, key, value, mask], settings].concat())))
}

/// Undoes `x[:, :, None].expand(...).reshape(...)`, with which models share a key or value among several queries.
fn without_repeated_heads(builder: &mut Builder, heads: NodeId) -> Result<NodeId> {
    let node = builder.node(heads);
    let distinct =
        through(node, "aten.view").and_then(|repeated| Some((through(repeated, "aten.expand")?, repeated.tensor()?)));
    let found = distinct.and_then(|(distinct, repeated)| {
        let ([batch, count, one, rows, columns], times) = (&distinct.tensor()?.shape[..], repeated.shape.get(2)?)
        else {
            return None;
        };
        let shape = |heads: &[Dim]| [std::slice::from_ref(batch), heads, &[rows.clone(), columns.clone()]].concat();
        let only_heads_repeat = *one == 1 && repeated.shape[..] == shape(&[count.clone(), times.clone()])[..];
        (only_heads_repeat && node.tensor()?.shape[..] == shape(&[count * times])[..])
            .then(|| (distinct.id(), shape(std::slice::from_ref(count))))
    });
    found.map_or(Ok(heads), |(distinct, shape)| builder.call("aten.view", args![distinct, shape]))
}

/// The mask as what is added to the scores, before it is broadcast.
fn additive(builder: &mut Builder, mask: NodeId) -> Result<NodeId> {
    let compact = through(builder.node(mask), "aten.expand").unwrap_or(builder.node(mask));
    match (compact.id(), compact.tensor().map(|tensor| tensor.dtype)) {
        (flags, Some(DType::Bool)) => builder.call("aten.where.Scalar", args![flags, 0.0, f64::NEG_INFINITY]),
        (biases, _) => Ok(biases),
    }
}
