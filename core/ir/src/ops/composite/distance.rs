//! Norms and distances.

use super::linear_algebra::singular_values;
use super::reduction::{axes, converted, keeps};
use super::{CompositeCall, Table, Term};
use crate::{Arg, DType, args};

pub(super) fn register(table: &mut Table) {
    table.composite(
        "aten.linalg_vector_norm.default(Tensor self, Scalar ord=2, int[1]? dim=None, bool keepdim=False, *, ScalarType? dtype=None) -> Tensor",
        |c| norm(converted(c), c.float("ord"), &axes(c), keeps(c)),
    );
    table.composites(
        &[
            "aten.norm.Scalar(Tensor self, Scalar p=2) -> Tensor",
            "aten.norm.ScalarOpt_dim(Tensor self, Scalar? p, int[1] dim, bool keepdim=False) -> Tensor",
            "aten.norm.ScalarOpt_dtype(Tensor self, Scalar? p, *, ScalarType dtype) -> Tensor",
            "aten.norm.ScalarOpt_dim_dtype(Tensor self, Scalar? p, int[1] dim, bool keepdim, *, ScalarType dtype) -> Tensor",
        ],
        |c| norm(converted(c), if c.has("p") { c.float("p") } else { 2.0 }, &axes(c), keeps(c)),
    );
    table.composites(
        &[
            "aten.nuclear_norm.default(Tensor self, bool keepdim=False) -> Tensor",
            "aten.nuclear_norm.dim(Tensor self, int[2] dim, bool keepdim=False) -> Tensor",
        ],
        |c| of_singular_values(c, c.input(), &axes(c), "sum.dim_IntList"),
    );
    table.composite("aten.frobenius_norm.dim(Tensor self, int[1] dim, bool keepdim=False) -> Tensor", |c| {
        norm(c.input(), 2.0, &axes(c), keeps(c))
    });
    table.composites(
        &[
            "aten.linalg_matrix_norm.default(Tensor self, Scalar ord, int[] dim=[-2, -1], bool keepdim=False, *, ScalarType? dtype=None) -> Tensor",
            "aten.linalg_matrix_norm.str_ord(Tensor self, str ord='fro', int[] dim=[-2, -1], bool keepdim=False, *, ScalarType? dtype=None) -> Tensor",
        ],
        |c| matrix_norm(c, &c.ints("dim")),
    );
    table.composites(
        &[
            "aten.linalg_norm.default(Tensor self, Scalar? ord=None, int[1]? dim=None, bool keepdim=False, *, ScalarType? dtype=None) -> Tensor",
            "aten.linalg_norm.ord_str(Tensor self, str ord, int[1]? dim=None, bool keepdim=False, *, ScalarType? dtype=None) -> Tensor",
        ],
        |c| {
            let axes = if c.has("dim") { c.ints("dim") } else { c.input().all_axes() };
            match c.has("ord") {
                true if axes.len() == 2 => matrix_norm(c, &axes),
                true => norm(converted(c), c.float("ord"), &axes, keeps(c)),
                false => norm(converted(c), 2.0, &axes, keeps(c)),
            }
        },
    );
    table.composite("aten.dist.default(Tensor self, Tensor other, Scalar p=2) -> Tensor", |c| {
        let difference = c.input() - c.tensor("other");
        norm(difference, c.float("p"), &difference.all_axes(), false)
    });
    table.composite("aten.renorm.default(Tensor self, Scalar p, int dim, Scalar maxnorm) -> Tensor", |c| {
        let x = c.input();
        let limit = c.float("maxnorm");
        let norms = norm(x.to(x.dtype().arithmetic()), c.float("p"), &other_axes(x, c.int("dim")), true);
        x * norms.gt(limit).pick((norms + 1e-7).reciprocal() * limit, 1).to(x.dtype())
    });
    table.composite("aten._weight_norm.default(Tensor v, Tensor g, int dim=0) -> Tensor", |c| weight_norm(c)[0]);
    table.composite_many(
        "aten._weight_norm_interface.default(Tensor v, Tensor g, int dim=0) -> (Tensor, Tensor)",
        |c| weight_norm(c).into(),
    );
    table.composite(
        "aten.pairwise_distance.default(Tensor x1, Tensor x2, float p=2., float eps=9.9999999999999995e-07, bool keepdim=False) -> Tensor",
        |c| distance(c, c.tensor("x1"), c.tensor("x2"), keeps(c)),
    );
    table.composite(
        "aten.cosine_similarity.default(Tensor x1, Tensor x2, int dim=1, float eps=1e-08) -> Tensor",
        |c| {
            let [a, b] = c.floats(["x1", "x2"]);
            let axis = [c.int("dim")];
            let shape = c.broadcast(&a.shape(), &b.shape());
            let [a, b] = [a, b].map(|x| x.expand(&shape)).map(|x| x / norm(x, 2.0, &axis, true).at_least(c.arg("eps")));
            (a * b).sum(&axis, false)
        },
    );
    table.composites(
        &[
            "aten.cdist.default(Tensor x1, Tensor x2, float p=2., int? compute_mode=None) -> Tensor",
            "aten._cdist_forward.default(Tensor x1, Tensor x2, float p, int? compute_mode) -> Tensor",
        ],
        |c| match (c.tensor("x1"), c.tensor("x2")) {
            (a, b) if takes_a_product(c, a, b) => distances_by_product(a, b),
            (a, b) => all_distances(c, a, b),
        },
    );
    table.composites(
        &[
            "aten.pdist.default(Tensor self, float p=2.) -> Tensor",
            "aten._pdist_forward.default(Tensor self, float p=2.) -> Tensor",
        ],
        |c| {
            let x = c.input();
            let count = c.input().size(0);
            let all = all_distances(c, x, x);
            let rows = (0..c.count(&count, "a number of rows").max(1))
                .map(|row| all.slice(0, row, row + 1).slice(1, row + 1, &count).flat());
            c.cat(rows.collect(), 0)
        },
    );
}

pub(super) fn norm<'c>(x: Term<'c>, order: f64, axes: &[i64], keep: bool) -> Term<'c> {
    x.widened(|x| match order {
        0.0 => x.ne(0).to(x.dtype()).sum(axes, keep),
        1.0 => x.abs().sum(axes, keep),
        2.0 => (x * x).sum(axes, keep).sqrt(),
        f64::INFINITY => x.abs().amax(axes, keep),
        f64::NEG_INFINITY => x.abs().amin(axes, keep),
        _ => x.abs().to(DType::F64).pow(order).sum(axes, keep).pow(1.0 / order).to(x.dtype()),
    })
}

/// PyTorch's `pairwise_distance`, with this call's `p` and `eps`.
pub(super) fn distance<'c>(c: CompositeCall<'c>, a: Term<'c>, b: Term<'c>, keep: bool) -> Term<'c> {
    norm(a - b + c.arg("eps"), c.float("p"), &[-1], keep)
}

fn all_distances<'c>(c: CompositeCall<'c>, a: Term<'c>, b: Term<'c>) -> Term<'c> {
    let differences = a.unsqueeze(-2) - b.unsqueeze(-3);
    norm(differences, if differences.size(-1) == 0 { 1.0 } else { c.float("p") }, &[-1], false)
}

/// PyTorch's rule. By default it takes the quicker and less exact way once there are more than 25 points.
fn takes_a_product(c: CompositeCall<'_>, a: Term<'_>, b: Term<'_>) -> bool {
    let are_few = a.size(-2).surely_at_most(25) && b.size(-2).surely_at_most(25);
    let mode = if c.has("compute_mode") { c.int("compute_mode") } else { 0 };
    c.float("p") == 2.0 && a.size(-1) != 0 && (mode == 1 || mode == 0 && !are_few)
}

fn distances_by_product<'c>(a: Term<'c>, b: Term<'c>) -> Term<'c> {
    let [own, other] = [a, b].map(|points| (points * points).sum(&[-1], true));
    (a.matmul(b.transpose(-1, -2)) * -2 + own + other.transpose(-1, -2)).at_least(0).sqrt()
}

fn other_axes(x: Term<'_>, axis: i64) -> Vec<i64> {
    x.all_axes().into_iter().filter(|other| *other != x.axis(axis) as i64).collect()
}

fn weight_norm(c: CompositeCall<'_>) -> [Term<'_>; 2] {
    let direction = c.tensor("v");
    let axes = if c.int("dim") == -1 { direction.all_axes() } else { other_axes(direction, c.int("dim")) };
    let norms = norm(direction.to(direction.dtype().arithmetic()), 2.0, &axes, true);
    [(direction * (c.tensor("g") / norms)).to(direction.dtype()), norms]
}

fn matrix_norm<'c>(c: CompositeCall<'c>, axes: &[i64]) -> Term<'c> {
    let (x, &[rows, columns]) = (converted(c), axes) else { return c.invalid("a matrix has two dims") };
    let order = match c.arg("ord") {
        Arg::Str(name) if &*name == "fro" => return norm(x, 2.0, axes, keeps(c)),
        Arg::Str(_) => return of_singular_values(c, x, axes, "sum.dim_IntList"),
        _ => c.float("ord"),
    };
    if order.abs() == 2.0 {
        return of_singular_values(c, x, axes, if order > 0.0 { "amax" } else { "amin" });
    }
    c.require(order.abs() == 1.0 || order.is_infinite(), "no matrix norm has this order");
    let sums = x.abs().sum(&[if order.is_infinite() { columns } else { rows }], true);
    if sums.numel() == 0 {
        return sums.sum(axes, keeps(c));
    }
    sums.apply(if order > 0.0 { "amax" } else { "amin" }, args![axes, keeps(c)])
}

/// Reduces the singular values of the matrices that lie along `axes`.
fn of_singular_values<'c>(c: CompositeCall<'c>, x: Term<'c>, axes: &[i64], reduction: &str) -> Term<'c> {
    let values = singular_values(x.apply("movedim.intlist", args![axes, [-2, -1]]));
    let norms = values.apply(reduction, args![[-1]]);
    if keeps(c) { norms.unsqueeze(-1).unsqueeze(-1).apply("movedim.intlist", args![[-2, -1], axes]) } else { norms }
}
