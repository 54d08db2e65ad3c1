use super::join::flip;
use super::{CompositeCall, Table, Term};
use crate::{Arg, Dim};

pub(super) fn register(table: &mut Table) {
    table.composite("aten.constant_pad_nd.default(Tensor self, SymInt[] pad, Scalar value=0) -> Tensor", |c| {
        each_axis(c, "pad", |x, axis, before, after| pad_axis(x, axis, before, after, &c.arg("value")))
    });
    for count in 1..=3 {
        let schema =
            |mode| format!("aten.{mode}_pad{count}d.default(Tensor self, SymInt[{}] padding) -> Tensor", 2 * count);
        table.composite(&schema("reflection"), |c| each_axis(c, "padding", reflect));
        table.composite(&schema("replication"), |c| each_axis(c, "padding", replicate));
    }
    table.composite(
        "aten.pad.default(Tensor self, SymInt[] pad, str mode='constant', float? value=None) -> Tensor",
        |c| match c.string("mode").as_str() {
            "constant" => c.input().apply("constant_pad_nd", vec![c.arg("pad"), c.arg_or("value", 0)]),
            "reflect" => pad_by_op(c, "reflection"),
            "replicate" => pad_by_op(c, "replication"),
            "circular" => each_axis(c, "pad", wrap_around),
            _ => c.invalid("unknown padding mode"),
        },
    );
}

fn pad_by_op<'c>(c: CompositeCall<'c>, mode: &str) -> Term<'c> {
    c.input().apply(&format!("{mode}_pad{}d", c.sizes("pad").len() / 2), vec![c.arg("pad")])
}

/// Amounts come in pairs, starting from the last dim. A negative one cuts.
fn each_axis<'c>(c: CompositeCall<'c>, name: &str, pad: impl Fn(Term<'c>, i64, &Dim, &Dim) -> Term<'c>) -> Term<'c> {
    let amounts = c.sizes(name);
    c.require(
        amounts.len().is_multiple_of(2) && amounts.len() <= 2 * c.input().rank(),
        "the padding does not fit the tensor",
    );
    let padded = amounts.chunks_exact(2).zip(1..).filter(|(pair, _)| pair.iter().any(|amount| *amount != 0));
    padded.fold(c.input(), |x, (pair, from_end)| pad(x, -from_end, &pair[0], &pair[1]))
}

/// Adds the margins that `margin(amount, is_before)` makes, then cuts what negative amounts ask for.
fn with_margins<'c>(
    x: Term<'c>,
    axis: i64,
    before: &Dim,
    after: &Dim,
    margin: impl Fn(&Dim, bool) -> Term<'c>,
) -> Term<'c> {
    let side = |amount: &Dim, is_before| (!amount.surely_at_most(0)).then(|| margin(&amount.at_least(0), is_before));
    let whole = x.c.cat([side(before, true), Some(x), side(after, false)].into_iter().flatten().collect(), axis);
    let length = x.size(axis) + before + after;
    let start = (before * -1).at_least(0);
    whole.slice(axis, &start, &start + &length).unflatten(axis, &[length])
}

pub(super) fn pad_axis<'c>(x: Term<'c>, axis: i64, before: &Dim, after: &Dim, value: &Arg) -> Term<'c> {
    let margin =
        |amount: &Dim, _| x.c.full(&x.shape_with(axis, std::slice::from_ref(amount)), value.clone(), x.dtype());
    with_margins(x, axis, before, after, margin)
}

fn reflect<'c>(x: Term<'c>, axis: i64, before: &Dim, after: &Dim) -> Term<'c> {
    let last = x.size(axis) - 1;
    with_margins(x, axis, before, after, |amount, is_before| {
        flip(if is_before { x.slice(axis, 1, amount + 1) } else { x.slice(axis, &last - amount, &last) }, &[axis])
    })
}

fn replicate<'c>(x: Term<'c>, axis: i64, before: &Dim, after: &Dim) -> Term<'c> {
    with_margins(x, axis, before, after, |amount, is_before| {
        let edge = if is_before { x.slice(axis, 0, 1) } else { x.slice(axis, -1, i64::MAX) };
        edge.expand(&x.shape_with(axis, std::slice::from_ref(amount)))
    })
}

/// Unlike the other modes, this one cuts first and wraps what is left.
fn wrap_around<'c>(x: Term<'c>, axis: i64, before: &Dim, after: &Dim) -> Term<'c> {
    let x = x.slice(axis, (before * -1).at_least(0), x.size(axis) + after.at_most(0));
    with_margins(x, axis, &before.at_least(0), &after.at_least(0), |amount, is_before| {
        if is_before { x.slice(axis, x.size(axis) - amount, x.size(axis)) } else { x.slice(axis, 0, amount) }
    })
}
