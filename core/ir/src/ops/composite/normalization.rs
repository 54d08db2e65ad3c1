use super::moments::{Centred, centre};
use super::{CompositeCall, Table, Term};
use crate::ops::axes;
use crate::{Arg, DType, Dim, args};

const INSTANCE_NORM_FUNCTIONAL: &str = "depute.instance_norm_functional.default(Tensor input, Tensor? weight, \
    Tensor? bias, Tensor running_mean, Tensor running_var, bool use_input_stats, float momentum, float eps) \
    -> (Tensor, Tensor, Tensor, Tensor, Tensor)";

pub(super) fn register(table: &mut Table) {
    table.synonym(
        "aten.layer_norm.default(Tensor input, SymInt[] normalized_shape, Tensor? weight=None, Tensor? bias=None, float eps=1.0000000000000001e-05, bool cudnn_enable=True) -> Tensor",
        "native_layer_norm",
    );
    table
        .composite_many(
            "aten.native_layer_norm.default(Tensor input, SymInt[] normalized_shape, Tensor? weight, Tensor? bias, float eps) -> (Tensor, Tensor, Tensor)",
            |c| {
                let (normalized, mean, scale) = standardize(c, widen(c.input()), &trailing_axes(c));
                vec![affine(c, normalized, |x| x), statistic(c, mean), statistic(c, scale)]
            },
        )
        .axes(axes::layer_norm);
    table.composite(
        "aten.rms_norm.default(Tensor input, SymInt[] normalized_shape, Tensor? weight=None, float? eps=None) -> Tensor",
        |c| rms_norm(c)[0],
    );
    table.composite_many(
        "aten._fused_rms_norm.default(Tensor input, int[] normalized_shape, Tensor? weight, float? eps) -> (Tensor, Tensor)",
        |c| rms_norm(c).into(),
    );
    table.composite(
        "aten.group_norm.default(Tensor input, int num_groups, Tensor? weight=None, Tensor? bias=None, float eps=1.0000000000000001e-05, bool cudnn_enabled=True) -> Tensor",
        |c| {
            let x = c.input();
            let sizes = [
                ("N", x.size(0)),
                ("C", x.size(1)),
                ("HxW", Dim::product(&x.sizes(2, usize::MAX))),
                ("group", c.size("num_groups")),
            ];
            c.forward("native_group_norm", sizes.map(|(name, size)| (name, size.into())).into())[0]
        },
    );
    table.composite_many(
        "aten.native_group_norm.default(Tensor input, Tensor? weight, Tensor? bias, SymInt N, SymInt C, SymInt HxW, int group, float eps) -> (Tensor, Tensor, Tensor)",
        |c| {
            let groups = grouped(c, widen(c.input()));
            let arguments = args![groups, groups.sizes(2, 4), Arg::None, Arg::None, c.arg("eps")];
            let [normalized, mean, scale] = c.call_n("native_layer_norm", arguments);
            let per_group = |x: Term<'_>| statistic(c, c.term(x.id())).flatten(1, 4);
            vec![per_channel_affine(c, normalized.view(&c.input().shape())), per_group(mean), per_group(scale)]
        },
    );
    batch_norms(table);
}

fn batch_norms(table: &mut Table) {
    table.composite(
        "aten.batch_norm.default(Tensor input, Tensor? weight, Tensor? bias, Tensor? running_mean, Tensor? running_var, bool training, float momentum, float eps, bool cudnn_enabled) -> Tensor",
        |c| match c.flag("training") {
            true => c.forward("_native_batch_norm_legit.no_stats", Vec::new())[0],
            false => c.forward("_native_batch_norm_legit_no_training", Vec::new())[0],
        },
    );
    let without_updates = [
        "aten.native_batch_norm.default(Tensor input, Tensor? weight, Tensor? bias, Tensor? running_mean, Tensor? running_var, bool training, float momentum, float eps) -> (Tensor, Tensor, Tensor)",
        "aten._native_batch_norm_legit.default(Tensor input, Tensor? weight, Tensor? bias, Tensor(a!) running_mean, Tensor(b!) running_var, bool training, float momentum, float eps) -> (Tensor, Tensor, Tensor)",
        "aten._native_batch_norm_legit.no_stats(Tensor input, Tensor? weight, Tensor? bias, bool training, float momentum, float eps) -> (Tensor, Tensor, Tensor)",
    ];
    table.composites_many(&without_updates, |c| batch_norm(c, c.flag("training"), 0, false));
    table.composite_many(
        "aten._native_batch_norm_legit_no_training.default(Tensor input, Tensor? weight, Tensor? bias, Tensor running_mean, Tensor running_var, float momentum, float eps) -> (Tensor, Tensor, Tensor)",
        |c| batch_norm(c, false, 0, false),
    );
    table.composite_many(
        "aten._native_batch_norm_legit_functional.default(Tensor input, Tensor? weight, Tensor? bias, Tensor running_mean, Tensor running_var, bool training, float momentum, float eps) -> (Tensor, Tensor, Tensor, Tensor running_mean_out, Tensor running_var_out)",
        |c| batch_norm(c, c.flag("training"), 0, true),
    );
    table.composite(
        "aten.instance_norm.default(Tensor input, Tensor? weight, Tensor? bias, Tensor? running_mean, Tensor? running_var, bool use_input_stats, float momentum, float eps, bool cudnn_enabled) -> Tensor",
        |c| batch_norm(c, c.flag("use_input_stats"), 2, false)[0],
    );
    table.composite_many(INSTANCE_NORM_FUNCTIONAL, |c| batch_norm(c, true, 2, true));
}

fn widen(x: Term<'_>) -> Term<'_> {
    x.to(x.dtype().arithmetic())
}

/// PyTorch's CPU kernels keep statistics in the dtype of the parameters.
fn statistic<'c>(c: CompositeCall<'c>, value: Term<'c>) -> Term<'c> {
    value.to(c.optional("weight").or(c.optional("running_mean")).unwrap_or(c.input()).dtype())
}

pub(super) fn trailing_axes(c: CompositeCall<'_>) -> Vec<i64> {
    let x = c.tensor("input");
    let shape = c.sizes("normalized_shape");
    let fits = crate::graph::val::shapes_may_equal(&x.sizes(x.rank().saturating_sub(shape.len()), usize::MAX), &shape);
    c.require(fits, "the normalized shape does not end the input's");
    for parameter in ["weight", "bias"].into_iter().filter_map(|name| c.optional(name)) {
        c.require(
            crate::graph::val::shapes_may_equal(&parameter.shape(), &shape),
            "a parameter lacks the normalized shape",
        );
    }
    (-(shape.len() as i64)..0).collect()
}

/// As `[N, group, channels of a group, HxW]`.
pub(super) fn grouped<'c>(c: CompositeCall<'c>, x: Term<'c>) -> Term<'c> {
    x.view(&[c.size("N"), c.size("group"), c.size("C").floor_div(c.size("group")), c.size("HxW")])
}

/// The standardized values, their mean, and the reciprocal of their standard deviation.
fn standardize<'c>(c: CompositeCall<'c>, x: Term<'c>, axes: &[i64]) -> (Term<'c>, Term<'c>, Term<'c>) {
    let Centred { deviations, mean } = centre(x, axes);
    let scale = ((deviations * deviations).mean(axes, true) + c.arg("eps")).rsqrt();
    (deviations * scale, if x.count(axes) == 0 { x.sum(axes, true) } else { mean }, scale)
}

fn affine<'c>(c: CompositeCall<'c>, x: Term<'c>, shaped: impl Fn(Term<'c>) -> Term<'c>) -> Term<'c> {
    let scaled = c.optional("weight").map_or(x, |weight| x * shaped(weight));
    c.optional("bias").map_or(scaled, |bias| scaled + shaped(bias)).to(c.input().dtype())
}

fn per_channel_affine<'c>(c: CompositeCall<'c>, x: Term<'c>) -> Term<'c> {
    affine(c, x, |parameter| parameter.along(1, x.rank()))
}

fn rms_norm(c: CompositeCall<'_>) -> [Term<'_>; 2] {
    let x = widen(c.input());
    let epsilon = c.arg_or("eps", if x.dtype() == DType::F64 { f64::EPSILON } else { f32::EPSILON.into() });
    let scale = (x.pow(2).mean(&trailing_axes(c), true) + epsilon).rsqrt();
    [affine(c, x * scale, |weight| weight), scale]
}

/// Statistics are taken over the dims from `first_axis` on, except the channels. `updates` adds the new running ones.
fn batch_norm(c: CompositeCall<'_>, uses_batch: bool, first_axis: i64, updates: bool) -> Vec<Term<'_>> {
    let x = widen(c.input());
    let running = |name| widen(c.tensor(name));
    if !uses_batch {
        // One multiply and one add, whose factors a backend can fold into the preceding weights.
        let scale = (running("running_var") + c.arg("eps")).rsqrt();
        let scale = c.optional("weight").map_or(scale, |weight| scale * weight);
        let shift = -(running("running_mean") * scale);
        let shift = c.optional("bias").map_or(shift, |bias| shift + bias);
        let y = (x * scale.along(1, x.rank()) + shift.along(1, x.rank())).to(c.input().dtype());
        let nothing = statistic(c, c.full(&[0.into()], 0, x.dtype()));
        let unchanged = ["running_mean", "running_var"].into_iter().filter(|_| updates).map(|name| c.tensor(name));
        return [y, nothing, nothing].into_iter().chain(unchanged).collect();
    }
    let axes: Vec<i64> = (first_axis..x.rank() as i64).filter(|axis| *axis != 1).collect();
    let (normalized, mean, scale) = standardize(c, x, &axes);
    let mut results = vec![per_channel_affine(c, normalized), statistic(c, mean.flat()), statistic(c, scale.flat())];
    if updates {
        let variance = x.apply("var.correction", args![&axes[..], 1, true]);
        for (name, batch) in [("running_mean", mean), ("running_var", variance)] {
            let batch = batch.mean(&[0], false).flat();
            let momentum = c.float("momentum");
            results.push((running(name) * (1.0 - momentum) + batch * momentum).to(c.tensor(name).dtype()));
        }
    }
    results
}
