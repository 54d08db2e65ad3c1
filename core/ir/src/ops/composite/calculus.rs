//! Finite differences and the trapezoidal rule.

use super::{CompositeCall, Table, Term};
use crate::{Arg, DType, args};

pub(super) fn register(table: &mut Table) {
    table.composite(
        "aten.diff.default(Tensor self, int n=1, int dim=-1, Tensor? prepend=None, Tensor? append=None) -> Tensor",
        |c| {
            let axis = c.int("dim");
            let order = c.count(&c.size("n"), "an order");
            if order == 0 {
                return c.input();
            }
            let joined = c.cat(
                [c.optional("prepend"), Some(c.input()), c.optional("append")].into_iter().flatten().collect(),
                axis,
            );
            (0..order).fold(joined, |x, _| {
                let (earlier, later) = neighbours(x, axis);
                if x.dtype() == DType::Bool { later.ne(earlier) } else { later - earlier }
            })
        },
    );
    table.composites(
        &[
            "aten.trapezoid.x(Tensor y, Tensor x, *, int dim=-1) -> Tensor",
            "aten.trapezoid.dx(Tensor y, *, Scalar dx=1, int dim=-1) -> Tensor",
            "aten.trapz.x(Tensor y, Tensor x, *, int dim=-1) -> Tensor",
            "aten.trapz.dx(Tensor y, *, float dx=1., int dim=-1) -> Tensor",
        ],
        |c| trapezoids(c).sum(&[c.axis("dim", c.input().rank())], false),
    );
    table.composites(
        &[
            "aten.cumulative_trapezoid.x(Tensor y, Tensor x, *, int dim=-1) -> Tensor",
            "aten.cumulative_trapezoid.dx(Tensor y, *, Scalar dx=1, int dim=-1) -> Tensor",
        ],
        |c| trapezoids(c).apply("cumsum", args![c.axis("dim", c.input().rank())]),
    );
    let by_number = [
        "aten.gradient.scalarint(Tensor self, *, Scalar? spacing=None, int? dim=None, int edge_order=1) -> Tensor[]",
        "aten.gradient.scalararray(Tensor self, *, Scalar spacing, int[] dim, int edge_order=1) -> Tensor[]",
        "aten.gradient.array(Tensor self, *, int[] dim, int edge_order=1) -> Tensor[]",
    ];
    let by_list = [
        "aten.gradient.scalarrayint(Tensor self, *, Scalar[] spacing, int? dim=None, int edge_order=1) -> Tensor[]",
        "aten.gradient.scalarrayarray(Tensor self, *, Scalar[] spacing, int[] dim, int edge_order=1) -> Tensor[]",
        "aten.gradient.tensorarrayint(Tensor self, *, Tensor[] spacing, int? dim=None, int edge_order=1) -> Tensor[]",
        "aten.gradient.tensorarray(Tensor self, *, Tensor[] spacing, int[] dim, int edge_order=1) -> Tensor[]",
    ];
    table.composites_many(&[&by_number[..], &by_list].concat(), |c| {
        let axes = if c.has("dim") { c.ints("dim") } else { c.input().all_axes() };
        let spacing = |position: usize| match c.arg_or("spacing", 1) {
            Arg::List(items) => items.get(position).cloned().unwrap_or(Arg::None),
            all => all,
        };
        axes.into_iter().enumerate().map(|(position, axis)| gradient(c, axis, spacing(position))).collect()
    });
}

fn neighbours(x: Term<'_>, axis: i64) -> (Term<'_>, Term<'_>) {
    (x.slice(axis, 0, -1), x.slice(axis, 1, i64::MAX))
}

fn trapezoids(c: CompositeCall<'_>) -> Term<'_> {
    let y = c.input();
    let axis = c.axis("dim", c.input().rank());
    let width = c.optional("x").map_or(c.arg("dx"), |x| {
        let x = if x.rank() == 1 { x.along(axis as usize, y.rank()) } else { x };
        let (left, right) = neighbours(x.with_rank(y.rank()), axis);
        (right - left).into()
    });
    let (left, right) = neighbours(y, axis);
    (left + right) * width / 2.0
}

/// The slope of the parabola through each point and its neighbours.
fn gradient(c: CompositeCall<'_>, axis: i64, spacing: Arg) -> Term<'_> {
    let y = c.input().to(c.input().dtype().or_float());
    let (before, after) = neighbours(y, axis);
    let widths = match spacing {
        Arg::Value(coordinates) => {
            let (left, right) = neighbours(c.term(coordinates), 0);
            right - left
        }
        step => c.full(&[before.size(axis)], step, y.dtype()),
    };
    let widths = widths.along(y.axis(axis), y.rank()).with_rank(y.rank());
    let slopes = (after - before) / widths;
    let (left_slope, right_slope) = neighbours(slopes, axis);
    let (left_width, right_width) = neighbours(widths, axis);
    let curvature = (right_slope - left_slope) / (left_width + right_width);
    let edge = |start: i64, end: i64, sign: i64| match c.int("edge_order") {
        1 => slopes.slice(axis, start, end),
        _ => slopes.slice(axis, start, end) + curvature.slice(axis, start, end) * widths.slice(axis, start, end) * sign,
    };
    c.cat(vec![edge(0, 1, -1), left_slope + curvature * left_width, edge(-1, i64::MAX, 1)], axis)
}
