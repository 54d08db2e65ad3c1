use super::creation::diagonal_offsets;
use super::join::interleave;
use super::{CompositeCall, Table, Term};
use crate::ops::axes;
use crate::{DType, args};

pub(super) fn register(table: &mut Table) {
    table
        .composite(
            "aten.scaled_dot_product_attention.default(Tensor query, Tensor key, Tensor value, Tensor? attn_mask=None, float dropout_p=0., bool is_causal=False, *, float? scale=None, bool enable_gqa=False) -> Tensor",
            |c| attend(c, scores(c), c.flag("enable_gqa")),
        )
        .axes(axes::attention);
    table.composite_many(
        "aten._scaled_dot_product_flash_attention_for_cpu.default(Tensor query, Tensor key, Tensor value, float dropout_p=0., bool is_causal=False, *, Tensor? attn_mask=None, float? scale=None) -> (Tensor output, Tensor logsumexp)",
        |c| {
            let scores = scores(c);
            vec![attend(c, scores, true), scores.apply("logsumexp", args![[-1]])]
        },
    );
    // torch.nn's layers call these two when they are in eval mode and no gradient is needed.
    table.composite_many(
        "aten._native_multi_head_attention.default(Tensor query, Tensor key, Tensor value, int embed_dim, int num_head, Tensor qkv_weight, Tensor qkv_bias, Tensor proj_weight, Tensor proj_bias, Tensor? mask=None, bool need_weights=True, bool average_attn_weights=True, int? mask_type=None) -> (Tensor, Tensor)",
        |c| {
            let (result, weights) =
                multi_head(c, ["query", "key", "value"].map(|name| c.tensor(name)), c.int("num_head"));
            match (c.flag("need_weights"), c.flag("average_attn_weights")) {
                (true, true) => vec![result, weights.mean(&[1], false)],
                (true, false) => vec![result, weights],
                _ => vec![result],
            }
        },
    );
    table.composite(
        "aten._transformer_encoder_layer_fwd.default(Tensor src, int embed_dim, int num_heads, Tensor qkv_weight, Tensor qkv_bias, Tensor proj_weight, Tensor proj_bias, bool use_gelu, bool norm_first, float eps, Tensor norm_weight_1, Tensor norm_bias_1, Tensor norm_weight_2, Tensor norm_bias_2, Tensor ffn_weight_1, Tensor ffn_bias_1, Tensor ffn_weight_2, Tensor ffn_bias_2, Tensor? mask=None, int? mask_type=None) -> Tensor",
        encoder_layer,
    );
}

/// The result, and each head's weights.
fn multi_head<'c>(c: CompositeCall<'c>, inputs: [Term<'c>; 3], heads: i64) -> (Term<'c>, Term<'c>) {
    if !c.require(heads > 0 && inputs.iter().all(|input| input.rank() == 3), "it takes heads, and batches of sequences")
    {
        return (c.failed(), c.failed());
    }
    let [weights, biases] = ["qkv_weight", "qkv_bias"].map(|name| c.call_n::<3>("chunk", args![c.tensor(name), 3, 0]));
    let width = inputs[0].size(-1).floor_div(heads);
    let [query, key, value] = [0, 1, 2].map(|at| {
        inputs[at]
            .apply("linear", args![weights[at], biases[at]])
            .unflatten(-1, &[heads.into(), width.clone()])
            .transpose(1, 2)
    });
    let mut scores = query.matmul(key.transpose(-2, -1)) * c.scalar(width, query.dtype()).rsqrt();
    if let Some(mask) = c.optional("mask") {
        // Type 1 has a row for each sequence of the batch.
        let is_padding = mask.rank() == 2 && c.has("mask_type") && c.int("mask_type") == 1;
        scores = if is_padding { mask.unsqueeze(1).unsqueeze(1) } else { mask }
            .to(DType::Bool)
            .pick(f64::NEG_INFINITY, scores);
    }
    let weights = scores.apply("_softmax", args![-1, false]);
    let joined = weights.matmul(value).transpose(1, 2).view(&inputs[0].shape());
    (joined.apply("linear", args![c.tensor("proj_weight"), c.tensor("proj_bias")]), weights)
}

fn encoder_layer<'c>(c: CompositeCall<'c>) -> Term<'c> {
    let pair = |kind: &str, number: u8| ["weight", "bias"].map(|part| c.tensor(&format!("{kind}_{part}_{number}")));
    let residual = |x: Term<'c>, number: u8, block: &dyn Fn(Term<'c>) -> Term<'c>| {
        let [weight, bias] = pair("norm", number);
        let norm = |x: Term<'c>| x.apply("layer_norm", args![[c.int("embed_dim")], weight, bias, c.arg("eps")]);
        if c.flag("norm_first") { x + block(norm(x)) } else { norm(x + block(x)) }
    };
    let linear = |x: Term<'c>, [weight, bias]: [Term<'c>; 2]| x.apply("linear", args![weight, bias]);
    let activation = if c.flag("use_gelu") { "gelu" } else { "relu" };
    let attended = residual(c.input(), 1, &|x| multi_head(c, [x; 3], c.int("num_heads")).0);
    residual(attended, 2, &|x| linear(linear(x, pair("ffn", 1)).apply(activation, args![]), pair("ffn", 2)))
}

/// Keys or values in the arithmetic dtype, with each head repeated for the queries that share it.
fn for_each_query<'c>(c: CompositeCall<'c>, name: &str, grouped: bool) -> Term<'c> {
    let query = c.input();
    let x = c.tensor(name);
    let x = x.to(x.dtype().arithmetic());
    if grouped && x.size(-3) != query.size(-3) { interleave(x, -3, &query.size(-3).floor_div(x.size(-3))) } else { x }
}

fn scores(c: CompositeCall<'_>) -> Term<'_> {
    if c.float("dropout_p") != 0.0 {
        return c.unsupported("attention with dropout, which is random (call `model.eval()` before exporting),");
    }
    let query = c.input().to(c.input().dtype().arithmetic());
    let products =
        query.matmul(for_each_query(c, "key", !c.has("enable_gqa") || c.flag("enable_gqa")).transpose(-2, -1));
    let mut scores = match c.has("scale") {
        true => products * c.arg("scale"),
        false => products * c.scalar(query.size(-1), query.dtype()).rsqrt(),
    };
    if c.flag("is_causal") {
        scores = diagonal_offsets(c, &scores.size(-2), &scores.size(-1)).le(0).pick(scores, f64::NEG_INFINITY);
    }
    match c.optional("attn_mask") {
        Some(mask) if mask.dtype() == DType::Bool => scores + mask.pick(c.scalar(0, scores.dtype()), f64::NEG_INFINITY),
        Some(mask) => scores + mask.to(scores.dtype()),
        None => scores,
    }
}

fn attend<'c>(c: CompositeCall<'c>, scores: Term<'c>, grouped: bool) -> Term<'c> {
    scores.apply("_safe_softmax", args![-1]).matmul(for_each_query(c, "value", grouped)).to(c.input().dtype())
}
