use std::f64::consts::TAU;

use super::activation::log_sigmoid;
use super::arithmetic::times_log;
use super::distance::distance;
use super::{CompositeCall, Table, Term};
use crate::args;

const NONE: i64 = 0;
const MEAN: i64 = 1;

pub(super) fn register(table: &mut Table) {
    regression(table);
    classification(table);
    margins(table);
}

fn reduced<'c>(c: CompositeCall<'c>, losses: Term<'c>) -> Term<'c> {
    match c.int("reduction") {
        NONE => losses,
        MEAN => losses.mean(&losses.all_axes(), false),
        _ => total(losses),
    }
}

fn total(x: Term<'_>) -> Term<'_> {
    x.sum(&x.all_axes(), false)
}

fn weighted<'c>(c: CompositeCall<'c>, losses: Term<'c>) -> Term<'c> {
    reduced(c, c.optional("weight").map_or(losses, |weight| losses * weight))
}

fn error(c: CompositeCall<'_>) -> Term<'_> {
    c.input() - c.tensor("target")
}

fn regression(table: &mut Table) {
    table.composite("aten.mse_loss.default(Tensor self, Tensor target, int reduction=1) -> Tensor", |c| {
        reduced(c, error(c).pow(2))
    });
    table.composite("aten.l1_loss.default(Tensor self, Tensor target, int reduction=1) -> Tensor", |c| {
        reduced(c, error(c).abs())
    });
    table.rounding_once(
        &["aten.huber_loss.default(Tensor self, Tensor target, int reduction=1, float delta=1.) -> Tensor"],
        |c| {
            let size = error(c).abs();
            let delta = c.float("delta");
            reduced(c, size.lt(delta).pick(size * size * 0.5, (size - 0.5 * delta) * delta))
        },
    );
    table.composite(
        "aten.smooth_l1_loss.default(Tensor self, Tensor target, int reduction=1, float beta=1.) -> Tensor",
        |c| {
            let size = error(c).abs();
            let beta = c.float("beta");
            reduced(c, size.lt(beta).pick(size * size * 0.5 / beta, size - 0.5 * beta))
        },
    );
    table.composite(
        "aten.poisson_nll_loss.default(Tensor input, Tensor target, bool log_input, bool full, float eps, int reduction) -> Tensor",
        |c| {
            let [x, y] = c.floats(["input", "target"]);
            let losses = if c.flag("log_input") { x.exp() - y * x } else { x - y * (x + c.arg("eps")).log() };
            let stirling = || y.le(1).pick(0, y * y.log() - y + (y * TAU).log() * 0.5);
            reduced(c, if c.flag("full") { losses + stirling() } else { losses })
        },
    );
    table.composite(
        "aten.kl_div.default(Tensor self, Tensor target, int reduction=1, *, bool log_target=False) -> Tensor",
        |c| {
            let x = c.input();
            let y = c.tensor("target");
            reduced(c, if c.flag("log_target") { y.exp() * (y - x) } else { times_log(y, y, y.log()) - y * x })
        },
    );
}

fn classification(table: &mut Table) {
    table.composite(
        "aten.binary_cross_entropy.default(Tensor self, Tensor target, Tensor? weight=None, int reduction=1) -> Tensor",
        |c| {
            let x = c.input();
            let y = c.tensor("target");
            weighted(c, (y - 1) * (-x).log1p().at_least(-100) - y * x.log().at_least(-100))
        },
    );
    table.composite(
        "aten.binary_cross_entropy_with_logits.default(Tensor self, Tensor target, Tensor? weight=None, Tensor? pos_weight=None, int reduction=1) -> Tensor",
        |c| {
            let x = c.input();
            let y = c.tensor("target");
            let likelihood =
                c.optional("pos_weight").map_or(log_sigmoid(x), |weight| log_sigmoid(x) * ((weight - 1) * y + 1));
            weighted(c, y.complement() * x - likelihood)
        },
    );
    table.composites(
        &[
            "aten.nll_loss.default(Tensor self, Tensor target, Tensor? weight=None, int reduction=1, SymInt ignore_index=-100) -> Tensor",
            "aten.nll_loss_nd.default(Tensor self, Tensor target, Tensor? weight=None, int reduction=1, SymInt ignore_index=-100) -> Tensor",
            "aten.nll_loss2d.default(Tensor self, Tensor target, Tensor? weight=None, int reduction=1, SymInt ignore_index=-100) -> Tensor",
        ],
        |c| likelihood_loss(c, c.input(), 0.0)[0],
    );
    table.composites_many(
        &[
            "aten.nll_loss_forward.default(Tensor self, Tensor target, Tensor? weight, int reduction, SymInt ignore_index) -> (Tensor output, Tensor total_weight)",
            "aten.nll_loss2d_forward.default(Tensor self, Tensor target, Tensor? weight, int reduction, SymInt ignore_index) -> (Tensor output, Tensor total_weight)",
        ],
        |c| likelihood_loss(c, c.input(), 0.0).into(),
    );
    table.composite(
        "aten.cross_entropy_loss.default(Tensor self, Tensor target, Tensor? weight=None, int reduction=1, SymInt ignore_index=-100, float label_smoothing=0.) -> Tensor",
        |c| {
            let axis = class_axis(c);
            let target = c.tensor("target");
            let smoothing = c.float("label_smoothing");
            let logs = c.input().apply("_log_softmax", args![axis, false]);
            if !target.dtype().is_float() {
                return likelihood_loss(c, logs, smoothing)[0];
            }
            let smoothed = target * (1.0 - smoothing) + c.scalar(smoothing, target.dtype()) / logs.size(axis);
            reduced(c, -by_class_weight(c, logs * smoothed).sum(&[axis], false))
        },
    );
}

fn class_axis(c: CompositeCall<'_>) -> i64 {
    i64::from(c.input().rank() > 1)
}

fn by_class_weight<'c>(c: CompositeCall<'c>, x: Term<'c>) -> Term<'c> {
    c.optional("weight").map_or(x, |weight| x * weight.along(class_axis(c) as usize, x.rank()))
}

/// The loss for class indices, and the total weight of the targets that count.
fn likelihood_loss<'c>(c: CompositeCall<'c>, logs: Term<'c>, smoothing: f64) -> [Term<'c>; 2] {
    let axis = class_axis(c);
    let target = c.tensor("target").to(crate::DType::I64).view(&logs.shape_with(axis, &[]));
    let counts = target.ne(c.arg("ignore_index"));
    let classes = counts.pick(target, 0);
    let weights = match c.optional("weight") {
        Some(weight) => weight.index_select(0, classes.flat()).view(&classes.shape()),
        None => c.full(&classes.shape(), 1, logs.dtype()),
    };
    let mut losses = counts.pick(-logs.gather(axis, classes.unsqueeze(axis)).squeeze(axis) * weights, 0);
    if smoothing != 0.0 {
        let spread = by_class_weight(c, -logs).mean(&[axis], false);
        losses = losses * (1.0 - smoothing) + counts.pick(spread, 0) * smoothing;
    }
    let weight = total(counts.pick(weights, 0));
    match c.int("reduction") {
        NONE if logs.rank() > 1 => [losses, c.scalar(0, logs.dtype())],
        MEAN => [total(losses) / weight, weight],
        _ => [reduced(c, losses), weight],
    }
}

fn margins(table: &mut Table) {
    table.composite("aten.soft_margin_loss.default(Tensor self, Tensor target, int reduction=1) -> Tensor", |c| {
        reduced(c, (-c.input() * c.tensor("target")).exp().log1p())
    });
    table.composite(
        "aten.margin_ranking_loss.default(Tensor input1, Tensor input2, Tensor target, float margin=0., int reduction=1) -> Tensor",
        |c| reduced(c, (-c.tensor("target") * (c.input() - c.tensor("input2")) + c.arg("margin")).relu()),
    );
    table.composite(
        "aten.hinge_embedding_loss.default(Tensor self, Tensor target, float margin=1., int reduction=1) -> Tensor",
        |c| {
            let x = c.input();
            let y = c.tensor("target");
            reduced(c, y.ne(1).pick((-x + c.arg("margin")).relu(), 0) + y.ne(-1).pick(x, 0))
        },
    );
    table.composite(
        "aten.cosine_embedding_loss.default(Tensor input1, Tensor input2, Tensor target, float margin=0., int reduction=1) -> Tensor",
        |c| {
            let [a, b] = c.floats(["input1", "input2"]);
            let y = c.tensor("target");
            let cosine = (a * b).sum(&[-1], false)
                / (((a * a).sum(&[-1], false) + 1e-12) * ((b * b).sum(&[-1], false) + 1e-12)).sqrt();
            reduced(c, y.eq(1).pick(cosine.complement(), 0) + y.eq(-1).pick((cosine - c.arg("margin")).relu(), 0))
        },
    );
    table.composite(
        "aten.triplet_margin_loss.default(Tensor anchor, Tensor positive, Tensor negative, float margin=1., float p=2., float eps=9.9999999999999995e-07, bool swap=False, int reduction=1) -> Tensor",
        |c| {
            let [anchor, positive, negative] = c.floats(["anchor", "positive", "negative"]);
            let far = distance(c, anchor, negative, false);
            let far = if c.flag("swap") { far.at_most(distance(c, positive, negative, false)) } else { far };
            reduced(c, (distance(c, anchor, positive, false) + c.arg("margin") - far).relu())
        },
    );
    table.composite(
        "aten.multi_margin_loss.default(Tensor self, Tensor target, Scalar p=1, Scalar margin=1, Tensor? weight=None, int reduction=1) -> Tensor",
        |c| {
            let x = c.input().with_rank(2);
            let target = c.tensor("target").along(0, 2);
            let excess = (x - x.gather(1, target) + c.arg("margin")).relu().pow(c.arg("p"));
            let excess = c
                .optional("weight")
                .map_or(excess, |weight| excess * weight.flat().index_select(0, target.flat()).unsqueeze(1));
            reduced(
                c,
                c.arange(x.size(1)).eq(target).pick(0, excess).mean(&[1], false).view(&c.tensor("target").shape()),
            )
        },
    );
    table.composite(
        "aten.multilabel_margin_loss.default(Tensor self, Tensor target, int reduction=1) -> Tensor",
        |c| {
            let x = c.input().with_rank(2);
            let labels = c.tensor("target").with_rank(2);
            let counts = labels.lt(0).apply("cumsum", args![1]).eq(0);
            let is_label = counts.pick(labels, -1).unsqueeze(2).eq(c.arange(x.size(1))).apply("any.dim", args![1]);
            let excess = (x.unsqueeze(1) - x.gather(1, counts.pick(labels, 0)).unsqueeze(2) + 1).relu();
            let losses =
                counts.unsqueeze(2).and(is_label.logical_not().unsqueeze(1)).pick(excess, 0).sum(&[1, 2], false)
                    / x.size(1);
            reduced(c, losses.view(&c.input().sizes(0, c.input().rank().saturating_sub(1))))
        },
    );
}
