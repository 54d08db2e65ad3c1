//! Spread and order statistics.

use super::moments::{centre, safe_scale};
use super::reduction::{axes, keeps};
use super::{CompositeCall, Table, Term};
use crate::{Arg, DType, Dim, args};

pub(super) fn register(table: &mut Table) {
    table.composites(
        &[
            "aten.var.default(Tensor self, bool unbiased=True) -> Tensor",
            "aten.var.dim(Tensor self, int[1]? dim, bool unbiased=True, bool keepdim=False) -> Tensor",
            "aten.var.correction(Tensor self, int[1]? dim=None, *, Scalar? correction=None, bool keepdim=False) -> Tensor",
        ],
        variance,
    );
    table.composites(
        &[
            "aten.std.default(Tensor self, bool unbiased=True) -> Tensor",
            "aten.std.dim(Tensor self, int[1]? dim, bool unbiased=True, bool keepdim=False) -> Tensor",
            "aten.std.correction(Tensor self, int[1]? dim=None, *, Scalar? correction=None, bool keepdim=False) -> Tensor",
        ],
        standard_deviation,
    );
    table.composites_many(
        &[
            "aten.var_mean.default(Tensor self, bool unbiased=True) -> (Tensor, Tensor)",
            "aten.var_mean.dim(Tensor self, int[1]? dim, bool unbiased=True, bool keepdim=False) -> (Tensor, Tensor)",
            "aten.var_mean.correction(Tensor self, int[1]? dim=None, *, Scalar? correction=None, bool keepdim=False) -> (Tensor, Tensor)",
        ],
        |c| vec![as_op(c, "var.correction"), c.input().mean(&axes(c), keeps(c))],
    );
    table.composites_many(
        &[
            "aten.std_mean.default(Tensor self, bool unbiased=True) -> (Tensor, Tensor)",
            "aten.std_mean.dim(Tensor self, int[1]? dim, bool unbiased=True, bool keepdim=False) -> (Tensor, Tensor)",
            "aten.std_mean.correction(Tensor self, int[1]? dim=None, *, Scalar? correction=None, bool keepdim=False) -> (Tensor, Tensor)",
        ],
        |c| vec![as_op(c, "std.correction"), c.input().mean(&axes(c), keeps(c))],
    );
    table.synonym(
        "aten.sort.stable(Tensor self, *, bool? stable, int dim=-1, bool descending=False) -> (Tensor values, Tensor indices)",
        "sort",
    );
    table.composites(
        &[
            "aten.argsort.default(Tensor self, int dim=-1, bool descending=False) -> Tensor",
            "aten.argsort.stable(Tensor self, *, bool stable, int dim=-1, bool descending=False) -> Tensor",
        ],
        |c| sorted(c.input(), c.int("dim"), c.flag("descending"))[1],
    );
    table.composite("aten.msort.default(Tensor self) -> Tensor", |c| sorted(c.input(), 0, false)[0]);
    table.composite_many(
        "aten.kthvalue.default(Tensor self, SymInt k, int dim=-1, bool keepdim=False) -> (Tensor values, Tensor indices)",
        |c| ranked(c, c.input(), c.int("dim"), c.size("k") - 1),
    );
    table.composite_many(
        "aten.median.dim(Tensor self, int dim, bool keepdim=False) -> (Tensor values, Tensor indices)",
        |c| median(c, c.input(), c.int("dim")),
    );
    table.composite("aten.median.default(Tensor self) -> Tensor", |c| median(c, c.input().flat(), 0)[0]);
    table.composites(
        &[
            "aten.quantile.default(Tensor self, Tensor q, int? dim=None, bool keepdim=False, *, str interpolation='linear') -> Tensor",
            "aten.quantile.scalar(Tensor self, float q, int? dim=None, bool keepdim=False, *, str interpolation='linear') -> Tensor",
        ],
        |c| quantile(c, false),
    );
    table.composites(
        &[
            "aten.nanquantile.default(Tensor self, Tensor q, int? dim=None, bool keepdim=False, *, str interpolation='linear') -> Tensor",
            "aten.nanquantile.scalar(Tensor self, float q, int? dim=None, bool keepdim=False, *, str interpolation='linear') -> Tensor",
        ],
        |c| quantile(c, true),
    );
    table.composite(
        "aten.bucketize.Tensor(Tensor self, Tensor boundaries, *, bool out_int32=False, bool right=False) -> Tensor",
        |c| c.forward("searchsorted.Tensor", vec![("sorted_sequence", c.arg("boundaries"))])[0],
    );
}

/// What is taken from the number of values before the squares are divided by it.
fn correction(c: CompositeCall<'_>) -> Arg {
    c.arg_or("correction", i64::from(!c.has("unbiased") || c.flag("unbiased")))
}

fn as_op<'c>(c: CompositeCall<'c>, op: &str) -> Term<'c> {
    c.forward(op, vec![("correction", correction(c))])[0]
}

fn mean_square<'c>(c: CompositeCall<'c>, x: Term<'c>) -> Term<'c> {
    let axes = axes(c);
    let freedom = (c.scalar(x.count(&axes), x.dtype()) - correction(c)).at_least(0);
    centre(x, &axes).deviations.pow(2).sum(&axes, keeps(c)) / freedom
}

/// The variance of f32 values after they have been scaled into a safe range, and that scale.
fn scaled_variance(c: CompositeCall<'_>) -> (Term<'_>, Term<'_>) {
    let scale = safe_scale(c.input(), &axes(c));
    let variance = mean_square(c, c.input() * scale);
    (variance, scale.view(&variance.shape()))
}

fn variance(c: CompositeCall<'_>) -> Term<'_> {
    c.require(c.input().dtype().is_float(), "a variance needs floats");
    if c.input().dtype() != DType::F32 {
        return c.input().widened(|x| mean_square(c, x));
    }
    let (variance, scale) = scaled_variance(c);
    variance / scale / scale
}

fn standard_deviation(c: CompositeCall<'_>) -> Term<'_> {
    c.require(c.input().dtype().is_float(), "a standard deviation needs floats");
    if c.input().dtype() != DType::F32 {
        return c.input().widened(|x| mean_square(c, x).sqrt());
    }
    let (variance, scale) = scaled_variance(c);
    variance.sqrt() / scale
}

fn sorted(x: Term<'_>, axis: i64, descending: bool) -> [Term<'_>; 2] {
    x.c.call_n("sort", args![x, axis, descending])
}

/// The value and index that come `rank`th in ascending order.
fn ranked<'c>(c: CompositeCall<'c>, x: Term<'c>, axis: i64, rank: Dim) -> Vec<Term<'c>> {
    let pick = |all: Term<'c>| match all.rank() {
        0 => all,
        _ if keeps(c) => all.select(axis, &rank).unsqueeze(axis),
        _ => all.select(axis, &rank),
    };
    c.call_n::<2>("topk", args![x, &rank + 1, axis, false]).map(pick).into()
}

/// The lower median, or the first NaN if there is one.
fn median<'c>(c: CompositeCall<'c>, x: Term<'c>, axis: i64) -> Vec<Term<'c>> {
    let extremes = c.call_n::<2>("max.dim", args![x, axis, keeps(c)]);
    let middle = ranked(c, x, axis, (x.size(axis) - 1).floor_div(2));
    extremes.iter().zip(middle).map(|(extreme, middle)| extremes[0].isnan().pick(*extreme, middle)).collect()
}

fn quantile(c: CompositeCall<'_>, skips_nan: bool) -> Term<'_> {
    let x = c.input();
    let axes = axes(c);
    let fractions = c.tensor_as("q", x.dtype());
    let rows = if c.has("dim") && x.rank() > 0 { x.move_axis(c.int("dim"), -1) } else { x.flat() };
    let rows = sorted(rows, -1, false)[0];
    let valid = rows.eq(rows).sum(&[-1], true);
    let last = rows.size(-1) - 1;
    let ranks = match skips_nan {
        true => (fractions.flat() * (valid - 1)).at_least(0),
        false => valid.le(&last).pick(&last, fractions.flat() * &last),
    };
    let at = |rounding: &str| rows.gather(-1, ranks.apply(rounding, args![]).to(DType::I64));
    let between = |weight: Arg| at("floor").apply("lerp.Tensor", args![at("ceil"), weight]);
    let values = match c.string("interpolation").as_str() {
        "linear" => between((ranks - ranks.floor()).into()),
        "midpoint" => between(c.scalar(0.5, x.dtype()).into()),
        "lower" => at("floor"),
        "higher" => at("ceil"),
        "nearest" => at("round"),
        _ => c.invalid("unknown interpolation"),
    };
    values.move_axis(-1, 0).view(&[fractions.shape().to_vec(), x.sum(&axes, keeps(c)).shape().to_vec()].concat())
}
