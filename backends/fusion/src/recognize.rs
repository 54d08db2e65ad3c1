//! Finds attention, norms and softmax, which every target has kernels for.

use depute_ir::ops::Args;
use depute_ir::{Builder, DType, Dim, Graph, NodeId, NodeKind, NodeView, Result, TensorType, args, passes, rewrite};

#[cfg(doc)]
use crate::{ATTENTION, NORMALIZE};
use crate::{AttentionOp, FusedOp, NormMode, NormOp, ReducedDims};

const RECOGNIZED: [&str; 6] = [
    "aten.scaled_dot_product_attention",
    "aten.native_layer_norm",
    "aten._softmax",
    "aten.mean.dim",
    "aten.var",
    "aten.std",
];

pub(crate) fn wants_whole(args: &Args<'_>) -> bool {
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

/// Decomposes and simplifies a region, and puts [`ATTENTION`] and [`NORMALIZE`] in place of the nodes that they can
/// stand for and that `accepts`. They keep their operands' dtypes. A few composite ops may be left to decompose.
pub fn with_fused_ops(region: &Graph, accepts: fn(NodeView<'_>) -> bool) -> Result<Graph> {
    require_values(region)?;
    let simplified = crate::simplify(&passes::decompose(region, wants_whole)?)?;
    let recognized = rewrite(&simplified, |rewriter, old| {
        let kept = rewriter.keep(old)?;
        let builder = rewriter.builder();
        let found = match old.is("aten.scaled_dot_product_attention") {
            _ if !accepts(old) => None,
            true => attention(builder, kept)?.map(|attention| attention.to_call()),
            false => norm(builder.node(kept)).map(|norm| norm.to_call()),
        };
        if let Some(call) = found {
            let fused = call.emit(builder, old.val.clone());
            rewriter.replace(old.id(), fused);
        }
        Ok::<_, depute_ir::Error>(())
    })?;
    Ok(passes::remove_dead_nodes(recognized))
}

/// Everything that is folded or packed needs values, so this fails early and plainly for a model without them.
pub(crate) fn require_values(region: &Graph) -> Result<()> {
    let mut constants = region.nodes().filter_map(|node| node.node().as_constant());
    constants.try_for_each(|constant| constant.storage().bytes().map(drop))
}

/// The arguments of the call whose first or only result is `node`. Taking that over leaves the call for its others.
pub fn first_result_of(node: NodeView<'_>) -> Option<Args<'_>> {
    let is_first = matches!(node.kind, NodeKind::Call(_) | NodeKind::GetItem { index: 0, .. });
    node.producer().args().filter(|_| is_first && node.tensor().is_some())
}

fn norm(node: NodeView<'_>) -> Option<NormOp> {
    let args = first_result_of(node)?;
    match args.op().name() {
        "aten.native_layer_norm.default" => layer_norm(&args),
        "aten._softmax.default" if node.tensor()?.rank() > 0 => softmax(&args),
        "aten.mul.Tensor" => either_way(node, rms_norm).or_else(|| either_way(node, scaled_norm)),
        _ => None,
    }
}

fn layer_norm(args: &Args<'_>) -> Option<NormOp> {
    let dim_count = args.list("normalized_shape").len() as i64;
    if dim_count == 0 {
        return None;
    }
    Some(NormOp {
        input: args.operand("input").ok()?,
        mode: NormMode::Layer,
        dim: ReducedDims((-dim_count..0).collect()),
        weight: args.get("weight").as_operand(),
        bias: args.get("bias").as_operand(),
        eps: args.float("eps").ok()?,
    })
}

fn softmax(args: &Args<'_>) -> Option<NormOp> {
    let input = args.operand("self").ok()?;
    let dim = ReducedDims(vec![args.int("dim").ok()?]);
    Some(NormOp { input, mode: NormMode::Softmax, dim, weight: None, bias: None, eps: 0.0 })
}

fn either_way<'a>(node: NodeView<'a>, find: fn(NodeView<'a>, NodeView<'a>) -> Option<NormOp>) -> Option<NormOp> {
    let [a, b] = node.operands()[..] else { return None };
    find(node.sibling(a), node.sibling(b)).or_else(|| find(node.sibling(b), node.sibling(a)))
}

/// The first operand of `node`, if it calls `op`.
fn through<'a>(node: NodeView<'a>, op: &str) -> Option<NodeView<'a>> {
    node.inputs().next().filter(|_| node.is(op))
}

/// `x * rsqrt(mean(x^2, -1) + eps)`, which is how models spell RMS norm out.
fn rms_norm(x: NodeView<'_>, factor: NodeView<'_>) -> Option<NormOp> {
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
    let eps = of_sum.get("other").as_f64()? * of_sum.get("alpha").as_f64()?;
    let is_f32 = tensor.dtype == DType::F32 && !of_mean.has("dtype");
    let norm = NormOp { input: x.id(), mode: NormMode::Rms, dim: ReducedDims(vec![-1]), weight: None, bias: None, eps };
    (is_square && over_rows && is_f32).then_some(norm)
}

/// An RMS norm times a vector along its rows.
fn scaled_norm(normalized: NodeView<'_>, weight: NodeView<'_>) -> Option<NormOp> {
    let norm = NormOp::of(normalized).ok()??;
    let is_plain_rms = norm.mode == NormMode::Rms && norm.weight.is_none();
    let fits = weight.tensor()?.shape[..] == [normalized.tensor()?.shape.last()?.clone()];
    (is_plain_rms && fits).then_some(NormOp { weight: Some(weight.id()), ..norm })
}

fn attention(builder: &mut Builder, call: NodeId) -> Result<Option<AttentionOp>> {
    let Some(args) = builder.node(call).args() else { return Ok(None) };
    let Ok(scale) = args.has("scale").then(|| args.float("scale")).transpose() else { return Ok(None) };
    let query = args.operand("query")?;
    let key = args.operand("key")?;
    let value = args.operand("value")?;
    let mask = args.get("attn_mask").as_operand();
    let is_causal = args.flag("is_causal")?;
    let ranks = [query, key, value, call].map(|id| builder.node(id).tensor().map_or(0, TensorType::rank));
    if ranks.iter().any(|rank| *rank < 2) {
        return Ok(None);
    }
    let key = without_repeated_heads(builder, key)?;
    let value = without_repeated_heads(builder, value)?;
    let mask = mask.map(|mask| additive(builder, mask)).transpose()?;
    Ok(Some(AttentionOp { query, key, value, mask, is_causal, scale }))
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::graph;

    /// The norm that is found in an RMS norm as models spell it, with its mean over `dim`.
    fn norm_with_mean_over(dim: i64) -> Option<NormOp> {
        let spelt_out = graph(&format!(
            "%squares = aten.pow.Tensor_Scalar(%x, 2)  %mean = aten.mean.dim(%squares, [{dim}], True)
            %sum = aten.add.Tensor(%mean, 0.25)  %factor = aten.rsqrt.default(%sum)
            %normal = aten.mul.Tensor(%x, %factor)  %y = aten.mul.Tensor(%row, %normal)  return (%y)"
        ));
        with_fused_ops(&spelt_out, |_| true).unwrap().nodes().find_map(|node| NormOp::of(node).unwrap())
    }

    #[test]
    fn an_rms_norm_is_found_with_its_weight_and_only_along_rows() {
        let norm = norm_with_mean_over(-1).unwrap();
        assert!(norm.mode == NormMode::Rms && norm.eps == 0.25 && norm.weight.is_some(), "{norm:?}");
        assert!(norm_with_mean_over(0).is_none());
    }
}
