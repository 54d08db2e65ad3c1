use super::creation::diagonal_offsets;
use super::join::interleave;
use super::{Call, Table, Term};
use crate::{DType, args};

pub(super) fn register(table: &mut Table) {
    table.composite("aten.scaled_dot_product_attention.default(Tensor query, Tensor key, Tensor value, Tensor? attn_mask=None, float dropout_p=0., bool is_causal=False, *, float? scale=None, bool enable_gqa=False) -> Tensor", |c| attend(c, scores(c), c.flag("enable_gqa")));
    table.composite_many("aten._scaled_dot_product_flash_attention_for_cpu.default(Tensor query, Tensor key, Tensor value, float dropout_p=0., bool is_causal=False, *, Tensor? attn_mask=None, float? scale=None) -> (Tensor output, Tensor logsumexp)", |c| {
        let scores = scores(c);
        vec![attend(c, scores, true), scores.apply("logsumexp", args![[-1]])]
    });
}

/// Keys or values in the arithmetic dtype, with each head repeated for the queries that share it.
fn for_each_query<'c>(c: Call<'c>, name: &str, grouped: bool) -> Term<'c> {
    let (query, x) = (c.input(), c.tensor(name));
    let x = x.to(x.dtype().arithmetic());
    if grouped && x.size(-3) != query.size(-3) { interleave(x, -3, &query.size(-3).floor_div(x.size(-3))) } else { x }
}

fn scores(c: Call<'_>) -> Term<'_> {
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
        Some(mask) if mask.dtype() == DType::Bool => mask.pick(scores, f64::NEG_INFINITY),
        Some(mask) => scores + mask.to(scores.dtype()),
        None => scores,
    }
}

fn attend<'c>(c: Call<'c>, scores: Term<'c>, grouped: bool) -> Term<'c> {
    scores.apply("_safe_softmax", args![-1]).matmul(for_each_query(c, "value", grouped)).to(c.input().dtype())
}
