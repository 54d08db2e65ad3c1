//! Finds attention, norms and softmax, which every target has kernels for.

use depute_ir::once::Lazy;
use depute_ir::ops::Args;
use depute_ir::{
    Arg, Builder, DType, Dim, Graph, NodeId, NodeKind, NodeView, Op, Result, TensorType, args, passes, rewrite,
};

/// Attention with an additive `mask`. Keys and values may have fewer heads than queries.
pub static ATTENTION: Lazy<Op> =
    Lazy::new(|| Op::opaque("fused.attention.default", ["query", "key", "value", "mask", "is_causal", "scale"], None));

/// The `mode` "layer", "rms" or "softmax" over the dims `dim`.
pub static NORMALIZE: Lazy<Op> =
    Lazy::new(|| Op::opaque("fused.normalize.default", ["input", "mode", "dim", "weight", "bias", "eps"], None));

const RECOGNIZED: [&str; 6] = [
    "aten.scaled_dot_product_attention",
    "aten.native_layer_norm",
    "aten._softmax",
    "aten.mean.dim",
    "aten.var",
    "aten.std",
];

fn wants_whole(args: &Args<'_>) -> bool {
    RECOGNIZED.iter().any(|op| args.op().is(op)) || is_16_bit_addmm(args)
}

/// Its expansion widens the weights to f32, where a kernel would read them as they are and round once all the same.
fn is_16_bit_addmm(args: &Args<'_>) -> bool {
    let is_16_bit = |name| {
        let is_suitable = |own: &TensorType| own.dtype.arithmetic() != own.dtype && own.rank() > 0 && own.numel() != 0;
        args.tensor(name).is_ok_and(is_suitable)
    };
    let is_one = |name| args.get(name).as_f64() == Some(1.0);
    args.op().is("aten.addmm")
        && ["self", "mat1", "mat2"].into_iter().all(is_16_bit)
        && is_one("alpha")
        && is_one("beta")
}

/// Decomposes and simplifies what [`with_fused_ops`] has left. Only a plain `aten.addmm` of 16-bit floats stays whole.
pub fn to_primitives(graph: &Graph) -> Result<Graph> {
    passes::merge_nested_updates(crate::simplify(&passes::decompose(graph, is_16_bit_addmm)?)?)
}

/// A fused op and its arguments.
type Found = (&'static Op, Vec<Arg>);

/// Decomposes and simplifies a region, and puts [`ATTENTION`] and [`NORMALIZE`] in place of the nodes that they can
/// stand for and that `accepts`. They keep their operands' dtypes. A few composite ops may be left to decompose.
pub fn with_fused_ops(region: &Graph, accepts: fn(NodeView<'_>) -> bool) -> Result<Graph> {
    // Everything that is folded or packed needs values, so this fails early and plainly for a model without them.
    for constant in region.nodes().filter_map(|node| node.node().as_constant()) {
        constant.storage().bytes()?;
    }
    let recognized = rewrite(&crate::simplify(&passes::decompose(region, wants_whole)?)?, |rewriter, old| {
        let kept = rewriter.keep(old)?;
        let builder = rewriter.builder();
        let found = match old.is("aten.scaled_dot_product_attention") {
            _ if !accepts(old) => None,
            true => attention(builder, kept)?,
            false => norm(builder.node(kept)),
        };
        if let Some((op, args)) = found {
            let fused = builder.call_as(op, args, old.val.clone(), Vec::new());
            rewriter.replace(old.id(), fused);
        }
        Ok::<_, depute_ir::Error>(())
    })?;
    Ok(passes::remove_dead_nodes(recognized))
}

/// The arguments of the call whose first or only result is `node`. Taking that over leaves the call for its others.
pub fn first_result_of(node: NodeView<'_>) -> Option<Args<'_>> {
    let is_first = matches!(node.kind, NodeKind::Call(_) | NodeKind::GetItem { index: 0, .. });
    node.producer().args().filter(|_| is_first && node.tensor().is_some())
}

fn norm(node: NodeView<'_>) -> Option<Found> {
    let args = first_result_of(node)?;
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
        "aten.mul.Tensor" => either_way(node, rms_norm).or_else(|| either_way(node, scaled_norm)),
        _ => None,
    }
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
    let squares = through(mean, "aten.mean.dim")?;
    let tensor = x.tensor()?;
    let is_square = match squares.args()? {
        args if squares.is("aten.pow") => {
            args.get("exponent").as_f64() == Some(2.0) && args.operand("self").ok()? == x.id()
        }
        _ => squares.is("aten.mul") && squares.operands()[..] == [x.id(); 2],
    };
    let of_sum = sum.args()?;
    let of_mean = mean.args()?;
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
    let mask = args.get("attn_mask").as_operand();
    let settings = args![args.flag("is_causal")?, args.get("scale").clone()];
    let ranks = [query, key, value, call].map(|id| builder.node(id).tensor().map_or(0, TensorType::rank));
    if ranks.iter().any(|rank| *rank < 2) {
        return Ok(None);
    }
    let key = without_repeated_heads(builder, key)?;
    let value = without_repeated_heads(builder, value)?;
    let mask = mask.map(|mask| additive(builder, mask)).transpose()?;
    Ok(Some((&ATTENTION, [args![query, key, value, mask], settings].concat())))
}

/// Undoes `x[:, :, None].expand(...).reshape(...)`, with which models share a key or value among several queries.
fn without_repeated_heads(builder: &mut Builder, heads: NodeId) -> Result<NodeId> {
    let node = builder.node(heads);
    let distinct =
        through(node, "aten.view").and_then(|repeated| Some((through(repeated, "aten.expand")?, repeated.tensor()?)));
    let found = distinct.and_then(|(distinct, repeated)| {
        let [batch, count, one, rows, columns] = &distinct.tensor()?.shape[..] else {
            return None;
        };
        let times = repeated.shape.get(2)?;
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
