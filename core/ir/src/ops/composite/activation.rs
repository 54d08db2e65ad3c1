use super::reduction::{converted, greatest};
use super::{CompositeCall, Table, Term};
use crate::args;
use crate::ops::axes;

pub(super) fn register(table: &mut Table) {
    table.composite("aten.silu.default(Tensor self) -> Tensor", |c| c.input().widened(|x| x * x.sigmoid()));
    table.composite("aten.mish.default(Tensor self) -> Tensor", |c| c.input().widened(|x| x * x.exp().log1p().tanh()));
    table.composite("aten.relu6.default(Tensor self) -> Tensor", |c| c.input().apply("hardtanh", args![0, 6]));
    table.composite("aten.hardsigmoid.default(Tensor self) -> Tensor", |c| c.input().widened(hard_sigmoid));
    table.composite("aten.hardswish.default(Tensor self) -> Tensor", |c| c.input().widened(|x| x * hard_sigmoid(x)));
    table.composite("aten.selu.default(Tensor self) -> Tensor", |c| {
        c.input().apply("elu", args![1.673_263_242_354_377_2, 1.050_700_987_355_480_5])
    });
    table.composite("aten.celu.default(Tensor self, Scalar alpha=1.) -> Tensor", |c| {
        c.input().apply("elu", args![c.arg("alpha"), 1, 1.0 / c.float("alpha")])
    });
    table.composite("aten.log_sigmoid.default(Tensor self) -> Tensor", |c| c.input().widened(log_sigmoid));
    table.composite("aten.softplus.default(Tensor self, Scalar beta=1, Scalar threshold=20) -> Tensor", |c| {
        c.input().widened(|x| {
            let scaled = x * c.arg("beta");
            scaled.gt(c.arg("threshold")).pick(x, scaled.exp().log1p() / c.arg("beta"))
        })
    });
    table.composite("aten.threshold.default(Tensor self, Scalar threshold, Scalar value) -> Tensor", |c| {
        c.input().le(c.arg("threshold")).pick(c.arg("value"), c.input())
    });
    table.composite("aten.hardshrink.default(Tensor self, Scalar lambd=0.5) -> Tensor", |c| {
        c.input().abs().le(c.arg("lambd")).pick(0, c.input())
    });
    table.composite("aten.softshrink.default(Tensor self, Scalar lambd=0.5) -> Tensor", |c| {
        c.input() - c.input().clamp(-c.float("lambd"), c.float("lambd"))
    });
    table.rounding_once(&["aten.glu.default(Tensor self, int dim=-1) -> Tensor"], |c| {
        let x = c.input();
        let axis = c.int("dim");
        let half = x.size(axis).floor_div(2);
        x.slice(axis, 0, &half) * x.slice(axis, &half, x.size(axis)).sigmoid()
    });
    table.composites(&["aten.prelu.default(Tensor self, Tensor weight) -> Tensor"], |c| {
        let x = c.input();
        let slope = c.tensor("weight");
        x.gt(0).pick(x, x * if x.rank() < 2 { slope.view(&[]) } else { slope.along(1, x.rank()) })
    });
    table.composite(
        "aten.rrelu.default(Tensor self, Scalar lower=0.125, Scalar upper=0.33333333333333331, bool training=False, Generator? generator=None) -> Tensor",
        |c| match c.flag("training") {
            true => c.unsupported("rrelu in training mode, which is random,"),
            false => c.input().apply("leaky_relu", args![c.float("lower").midpoint(c.float("upper"))]),
        },
    );
    softmaxes(table);
}

fn hard_sigmoid(x: Term<'_>) -> Term<'_> {
    (x * (1.0 / 6.0) + 0.5).clamp(0, 1)
}

pub(super) fn log_sigmoid(x: Term<'_>) -> Term<'_> {
    x.at_most(0) - (-x.abs()).exp().log1p()
}

fn softmaxes(table: &mut Table) {
    table
        .composite("aten._softmax.default(Tensor self, int dim, bool half_to_float) -> Tensor", |c| {
            over_lanes(c, |shifted, axes| {
                let powers = shifted.exp();
                powers / powers.sum(axes, true)
            })
        })
        .axes(axes::mixes_along_dim);
    table
        .composite("aten._log_softmax.default(Tensor self, int dim, bool half_to_float) -> Tensor", |c| {
            over_lanes(c, |shifted, axes| shifted - shifted.exp().sum(axes, true).log())
        })
        .axes(axes::mixes_along_dim);
    table.composites(
        &[
            "aten.softmax.int(Tensor self, int dim, ScalarType? dtype=None) -> Tensor",
            "aten.special_softmax.default(Tensor self, int dim, ScalarType? dtype=None) -> Tensor",
        ],
        |c| converted(c).apply("_softmax", args![c.arg("dim"), false]),
    );
    table.composites(
        &[
            "aten.log_softmax.int(Tensor self, int dim, ScalarType? dtype=None) -> Tensor",
            "aten.special_log_softmax.default(Tensor self, int dim, *, ScalarType? dtype=None) -> Tensor",
        ],
        |c| converted(c).apply("_log_softmax", args![c.arg("dim"), false]),
    );
    table.composite("aten._safe_softmax.default(Tensor self, int dim, ScalarType? dtype=None) -> Tensor", |c| {
        let x = converted(c);
        let axis = c.int("dim");
        let has_finite = x.ne(f64::NEG_INFINITY).apply("any.dim", args![axis, true]);
        has_finite.pick(x.apply("_softmax", args![axis, false]), 0)
    });
}

/// Runs `finish` on the input less its maximum along `dim`.
fn over_lanes<'c>(c: CompositeCall<'c>, finish: fn(Term<'c>, &[i64]) -> Term<'c>) -> Term<'c> {
    let x = if c.flag("half_to_float") { c.input().to(c.input().dtype().arithmetic()) } else { c.input() };
    let axes = c.reduced_axes("dim", x.rank());
    c.require(x.dtype().is_float(), "softmax takes floats");
    if x.numel() == 0 { x } else { x.widened(|x| finish(x - greatest(x, &axes), &axes)) }
}
