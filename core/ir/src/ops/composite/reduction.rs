use super::padding::pad_axis;
use super::{CompositeCall, Table, Term};
use crate::{Arg, DType, Dim, args};

pub(super) fn register(table: &mut Table) {
    table.composite("aten.sum.default(Tensor self, *, ScalarType? dtype=None) -> Tensor", |c| {
        c.forward("sum.dim_IntList", vec![("dim", Arg::List(Vec::new()))])[0]
    });
    table.composite(
        "aten.nansum.default(Tensor self, int[1]? dim=None, bool keepdim=False, *, ScalarType? dtype=None) -> Tensor",
        |c| c.forward("sum.dim_IntList", vec![("self", without_nan(c.input()).into())])[0],
    );
    table.composites(
        &[
            "aten.mean.default(Tensor self, *, ScalarType? dtype=None) -> Tensor",
            "aten.mean.dim(Tensor self, int[1]? dim, bool keepdim=False, *, ScalarType? dtype=None) -> Tensor",
        ],
        |c| {
            let x = converted(c);
            let axes = axes(c);
            c.require(x.dtype().is_float(), "the mean takes floats");
            x.widened(|x| x.sum(&axes, keeps(c)) / x.count(&axes))
        },
    );
    table.composite(
        "aten.nanmean.default(Tensor self, int[1]? dim=None, bool keepdim=False, *, ScalarType? dtype=None) -> Tensor",
        |c| converted(c).widened(|x| without_nan(x).sum(&axes(c), keeps(c)) / x.eq(x).sum(&axes(c), keeps(c))),
    );
    table.composites(
        &[
            "aten.count_nonzero.default(Tensor self, int? dim=None) -> Tensor",
            "aten.count_nonzero.dim_IntList(Tensor self, int[] dim) -> Tensor",
        ],
        |c| c.input().ne(0).sum(&axes(c), false),
    );
    table.composites(
        &[
            "aten.any.default(Tensor self) -> Tensor",
            "aten.any.dim(Tensor self, int dim, bool keepdim=False) -> Tensor",
            "aten.any.dims(Tensor self, int[]? dim=None, bool keepdim=False) -> Tensor",
        ],
        |c| as_flags(c, count_where(c, c.input().ne(0)).gt(0)),
    );
    table.composites(
        &[
            "aten.all.default(Tensor self) -> Tensor",
            "aten.all.dim(Tensor self, int dim, bool keepdim=False) -> Tensor",
            "aten.all.dims(Tensor self, int[]? dim=None, bool keepdim=False) -> Tensor",
        ],
        |c| as_flags(c, count_where(c, c.input().eq(0)).eq(0)),
    );
    table.composite("aten.max.default(Tensor self) -> Tensor", |c| c.input().amax(&axes(c), false));
    table.composite("aten.min.default(Tensor self) -> Tensor", |c| c.input().amin(&axes(c), false));
    table.composite_many(
        "aten.max.dim(Tensor self, int dim, bool keepdim=False) -> (Tensor values, Tensor indices)",
        |c| ["amax", "argmax"].map(|op| along_dim(c, op)).into(),
    );
    table.composite_many(
        "aten.min.dim(Tensor self, int dim, bool keepdim=False) -> (Tensor values, Tensor indices)",
        |c| ["amin", "argmin"].map(|op| along_dim(c, op)).into(),
    );
    table.composite_many(
        "aten.aminmax.default(Tensor self, *, int? dim=None, bool keepdim=False) -> (Tensor min, Tensor max)",
        |c| vec![c.input().amin(&axes(c), keeps(c)), c.input().amax(&axes(c), keeps(c))],
    );
    table.composites(
        &[
            "aten.logsumexp.default(Tensor self, int[1] dim, bool keepdim=False) -> Tensor",
            "aten.special_logsumexp.default(Tensor self, int[1] dim, bool keepdim=False) -> Tensor",
        ],
        |c| {
            let axes = axes(c);
            c.floats(["self"])[0].widened(|x| {
                let greatest = greatest(x, &axes);
                let shift = greatest.apply("isinf", args![]).pick(0, greatest);
                let total = (x - shift).exp().sum(&axes, keeps(c));
                total.log() + shift.view(&total.shape())
            })
        },
    );
    table.composite("aten.sum_to_size.default(Tensor self, SymInt[] size) -> Tensor(a?)", |c| {
        let x = c.input();
        let shape = c.sizes("size");
        let added = x.rank().saturating_sub(shape.len());
        let shrinks =
            |axis: &i64| shape.get((*axis as usize).wrapping_sub(added)).is_none_or(|size| *size != x.size(*axis));
        let axes: Vec<i64> = x.all_axes().into_iter().filter(shrinks).collect();
        if axes.is_empty() { x } else { x.sum(&axes, true).view(&shape) }
    });
    table.composite("aten.trace.default(Tensor self) -> Tensor", |c| {
        c.input().apply("diagonal", args![]).sum(&[0], false)
    });
}

pub(super) fn axes(c: CompositeCall<'_>) -> Vec<i64> {
    c.reduced_axes("dim", c.input().rank())
}

pub(super) fn keeps(c: CompositeCall<'_>) -> bool {
    c.flag("keepdim")
}

/// The input in the dtype that was asked for.
pub(super) fn converted(c: CompositeCall<'_>) -> Term<'_> {
    c.input().to(c.dtype().unwrap_or(c.input().dtype()))
}

/// The largest value along `axes`, which are kept. Unlike `amax`, it gives minus infinity where they are empty.
pub(super) fn greatest<'c>(x: Term<'c>, axes: &[i64]) -> Term<'c> {
    let may_be_empty = |axis: &&i64| !Dim::from(1).surely_at_most(x.size(**axis));
    let pad = |x, axis: &i64| pad_axis(x, *axis, &0.into(), &1.into(), &f64::NEG_INFINITY.into());
    axes.iter().filter(may_be_empty).fold(x, pad).amax(axes, true)
}

fn without_nan(x: Term<'_>) -> Term<'_> {
    x.isnan().pick(0, x)
}

/// For `any` and `all`, an empty list of dims means none.
fn count_where<'c>(c: CompositeCall<'c>, condition: Term<'c>) -> Term<'c> {
    let axes = if c.has("dim") && c.ints("dim").is_empty() { Vec::new() } else { axes(c) };
    condition.to(DType::F32).sum(&axes, keeps(c))
}

fn as_flags<'c>(c: CompositeCall<'c>, flags: Term<'c>) -> Term<'c> {
    if c.input().dtype() == DType::U8 { flags.to(DType::U8) } else { flags }
}

fn along_dim<'c>(c: CompositeCall<'c>, op: &str) -> Term<'c> {
    let axis = if op.starts_with("arg") { c.arg("dim") } else { vec![c.arg("dim")].into() };
    c.input().apply(op, args![axis, keeps(c)])
}
