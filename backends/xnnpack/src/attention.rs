//! Spells attention with a plain softmax.
//!
//! PyTorch gives zeros for a row that is masked whole, and finds such rows among the scores, with ops that XNNPACK
//! lacks. Here they are found in the mask, which all of a model's layers share.

use depute_ir::ops::Args;
use depute_ir::{Arg, Builder, DType, Dim, Error, Graph, NodeId, Result, Rewriter, args, rewrite};

pub fn with_plain_softmax(graph: &Graph) -> Result<Graph> {
    rewrite(graph, |rewriter, node| {
        match node.args().filter(|args| args.op().is("aten.scaled_dot_product_attention") && is_plain(args)) {
            Some(args) => {
                let result = attend(rewriter, &args)?;
                rewriter.replace(node.id(), result);
            }
            None => _ = rewriter.keep(node)?,
        }
        Ok::<_, Error>(())
    })
}

fn is_plain(args: &Args<'_>) -> bool {
    let has_fixed_width = |name| args.tensor(name).is_ok_and(|own| own.shape.last().and_then(Dim::as_const) > Some(0));
    let is_known_float = args.tensor("query").is_ok_and(|query| matches!(query.dtype, DType::F32 | DType::F16));
    let is_scaled = !args.has("scale") || args.get("scale").as_f64().is_some();
    is_known_float && is_scaled && has_fixed_width("query") && args.get("dropout_p").as_f64() == Some(0.0)
}

fn attend(rewriter: &mut Rewriter, args: &Args<'_>) -> Result<NodeId> {
    let [query, key, value] = ["query", "key", "value"].map(|name| rewriter.get(args.operand(name)?));
    let given_mask = args.get("attn_mask").as_operand().map(|mask| rewriter.get(mask)).transpose()?;
    let builder = rewriter.builder();
    let query_type = args.tensor("query")?;
    let from_end = |name, position: usize| Ok::<_, Error>(args.tensor(name)?.shape.iter().nth_back(position).cloned());
    let mut for_each_query = |name, heads: NodeId| {
        let heads = builder.cast(heads, DType::F32)?;
        match (from_end("query", 2)?, from_end(name, 2)?) {
            (Some(all), Some(own)) if args.flag("enable_gqa")? && all != own => {
                builder.call("aten.repeat_interleave.self_int", args![heads, all.floor_div(own), -3])
            }
            _ => Ok(heads),
        }
    };
    let key = for_each_query("key", key?)?;
    let value = for_each_query("value", value?)?;

    let width = query_type.shape.last().map_or(1, Dim::typical) as f64;
    let query = builder.cast(query?, DType::F32)?;
    let scaled =
        builder.call("aten.mul.Tensor", args![query, args.get("scale").as_f64().unwrap_or(width.sqrt().recip())])?;
    let columns = builder.call("aten.transpose.int", args![key, -2, -1])?;
    let mut scores = builder.call("aten.matmul", args![scaled, columns])?;

    let mut mask = given_mask.map(|mask| additive(builder, mask)).transpose()?;
    if args.flag("is_causal")? {
        let causal = causal(builder, [from_end("query", 1)?, from_end("key", 1)?])?;
        mask = Some(mask.map_or(Ok(causal), |given| builder.call("aten.add.Tensor", args![given, causal]))?);
    }
    let mut kept_rows = None;
    // A causal mask alone leaves the first key to every row.
    if let Some(whole) = mask.filter(|_| given_mask.is_some()) {
        let is_seen = builder.call("aten.ne.Scalar", args![whole, f64::NEG_INFINITY])?;
        let has_key = builder.call("aten.any.dim", args![is_seen, -1, true])?;
        mask = Some(builder.call("aten.where.ScalarOther", args![has_key, whole, 0.0])?);
        kept_rows = Some(builder.cast(has_key, DType::F32)?);
    }
    if let Some(mask) = mask {
        scores = builder.call("aten.add.Tensor", args![scores, mask])?;
    }
    let weights = builder.call("aten._softmax", args![scores, -1, false])?;
    let mut result = builder.call("aten.matmul", args![weights, value])?;
    if let Some(kept_rows) = kept_rows {
        result = builder.call("aten.mul.Tensor", args![result, kept_rows])?;
    }
    builder.cast(result, query_type.dtype)
}

/// Zero where a key is seen, and minus infinity elsewhere.
fn additive(builder: &mut Builder, mask: NodeId) -> Result<NodeId> {
    let is_bool = builder.node(mask).tensor().is_some_and(|tensor| tensor.dtype == DType::Bool);
    let floats = if is_bool { builder.call("aten.where.Scalar", args![mask, 0.0, f64::NEG_INFINITY])? } else { mask };
    builder.cast(floats, DType::F32)
}

fn causal(builder: &mut Builder, lengths: [Option<Dim>; 2]) -> Result<NodeId> {
    let [queries, keys] = lengths.map(|length| builder.call("aten.arange.start_step", args![0, Arg::from(length)]));
    let rows = builder.call("aten.unsqueeze", args![queries?, 1])?;
    let is_seen = builder.call("aten.le.Tensor", args![keys?, rows])?;
    additive(builder, is_seen)
}
