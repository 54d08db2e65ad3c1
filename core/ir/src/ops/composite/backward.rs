//! The gradient ops that joint forward and backward graphs hold. Every gradient is given, wanted or not.

use super::normalization::{grouped, trailing_axes};
use super::padding::pad_axis;
use super::pooling::scatter_into_planes;
use super::{CompositeCall, Table, Term};
use crate::{Arg, Dim, args};

pub(super) fn register(table: &mut Table) {
    table.composite(
        "aten._softmax_backward_data.default(Tensor grad_output, Tensor output, int dim, ScalarType input_dtype) -> Tensor",
        |c| {
            let gradient = c.rounding_once(|c| {
                let y = c.tensor("output");
                y * (c.input() - (c.input() * y).sum(&c.reduced_axes("dim", y.rank()), true))
            });
            in_input_dtype(c, gradient)
        },
    );
    table.composite(
        "aten._log_softmax_backward_data.default(Tensor grad_output, Tensor output, int dim, ScalarType input_dtype) -> Tensor",
        |c| {
            let gradient = c.rounding_once(|c| {
                let y = c.tensor("output");
                c.input() - y.exp() * c.input().sum(&c.reduced_axes("dim", y.rank()), true)
            });
            in_input_dtype(c, gradient)
        },
    );
    table.composite(
        "aten.threshold_backward.default(Tensor grad_output, Tensor self, Scalar threshold) -> Tensor",
        |c| c.tensor("self").le(c.arg("threshold")).pick(0, c.input()),
    );
    table.rounding_once(&["aten.tanh_backward.default(Tensor grad_output, Tensor output) -> Tensor"], |c| {
        c.input() * c.tensor("output").pow(2).complement()
    });
    table.rounding_once(&["aten.sigmoid_backward.default(Tensor grad_output, Tensor output) -> Tensor"], |c| {
        c.input() * c.tensor("output") * c.tensor("output").complement()
    });
    table.composite(
        "aten.max_pool2d_with_indices_backward.default(Tensor grad_output, Tensor self, int[2] kernel_size, int[2] stride, int[2] padding, int[2] dilation, bool ceil_mode, Tensor indices) -> Tensor",
        |c| scatter_into_planes(c.input(), c.tensor("indices"), &c.tensor("self").shape(), 2, "scatter_add"),
    );
    table.composite(
        "aten.embedding_dense_backward.default(Tensor grad_output, Tensor indices, SymInt num_weights, SymInt padding_idx, bool scale_grad_by_freq) -> Tensor",
        |c| {
            let indices = c.tensor("indices").flat();
            let count = c.size("num_weights");
            let mut rows = c.input().view(&[indices.size(0), c.input().size(-1)]);
            if c.flag("scale_grad_by_freq") {
                rows = rows / indices.unsqueeze(1).eq(indices).sum(&[1], true);
            }
            let rows = indices.eq(c.arg("padding_idx")).unsqueeze(1).pick(0, rows);
            c.full(&[count, rows.size(1)], 0, rows.dtype()).apply("index_put", args![[indices], rows, true])
        },
    );
    table.composite_many(
        "aten.native_layer_norm_backward.default(Tensor grad_out, Tensor input, SymInt[] normalized_shape, Tensor mean, Tensor rstd, Tensor? weight, Tensor? bias, bool[3] output_mask) -> (Tensor, Tensor, Tensor)",
        |c| c.rounding_once_many(layer_norm),
    );
    table.composite_many(
        "aten.native_group_norm_backward.default(Tensor grad_out, Tensor input, Tensor mean, Tensor rstd, Tensor? weight, SymInt N, SymInt C, SymInt HxW, int group, bool[3] output_mask) -> (Tensor, Tensor, Tensor)",
        |c| c.rounding_once_many(group_norm),
    );
    table.composite_many(
        "aten.convolution_backward.default(Tensor grad_output, Tensor input, Tensor weight, SymInt[]? bias_sizes, SymInt[] stride, SymInt[] padding, SymInt[] dilation, bool transposed, SymInt[] output_padding, SymInt groups, bool[3] output_mask) -> (Tensor, Tensor, Tensor)",
        convolution,
    );
}

fn in_input_dtype<'c>(c: CompositeCall<'c>, gradient: Term<'c>) -> Term<'c> {
    if let Arg::DType(dtype) = c.arg("input_dtype") { gradient.to(dtype) } else { gradient }
}

fn layer_norm(c: CompositeCall<'_>) -> Vec<Term<'_>> {
    let gradient = c.input();
    let axes = trailing_axes(c);
    let normalized = (c.tensor("input") - c.tensor("mean")) * c.tensor("rstd");
    let leading: Vec<i64> = (0..gradient.rank().saturating_sub(axes.len()) as i64).collect();
    let scaled = c.optional("weight").map_or(gradient, |weight| gradient * weight);
    vec![
        through_norm(scaled, normalized, &axes) * c.tensor("rstd"),
        (gradient * normalized).sum(&leading, false),
        gradient.sum(&leading, false),
    ]
}

fn group_norm(c: CompositeCall<'_>) -> Vec<Term<'_>> {
    let gradient = grouped(c, c.input());
    let [mean, scale] = ["mean", "rstd"].map(|name| c.tensor(name).unsqueeze(2).unsqueeze(3));
    let normalized = (grouped(c, c.tensor("input")) - mean) * scale;
    let scaled = c
        .optional("weight")
        .map_or(gradient, |weight| gradient * weight.view(&[gradient.size(1), gradient.size(2), 1.into()]));
    let to_input = (through_norm(scaled, normalized, &[2, 3]) * scale).view(&c.tensor("input").shape());
    vec![to_input, (gradient * normalized).sum(&[0, 3], false).flat(), gradient.sum(&[0, 3], false).flat()]
}

fn through_norm<'c>(gradient: Term<'c>, normalized: Term<'c>, axes: &[i64]) -> Term<'c> {
    gradient - gradient.mean(axes, true) - normalized * (gradient * normalized).mean(axes, true)
}

fn convolution(c: CompositeCall<'_>) -> Vec<Term<'_>> {
    let gradient = c.input();
    let x = c.tensor("input");
    let weight = c.tensor("weight");
    let transposed = c.flag("transposed");
    let spatial: Vec<i64> = (2..x.rank() as i64).collect();
    let none = Arg::from(vec![0; spatial.len()]);
    let of_axis = |name: &str, axis: i64| {
        c.sizes(name).get(axis as usize - 2).or(c.sizes(name).first()).cloned().unwrap_or(0.into())
    };
    // The positions that no window reached come back as output padding.
    let missed = |axis: &i64| {
        let span = (weight.size(*axis) - 1) * of_axis("dilation", *axis) + 1;
        (x.size(*axis) + of_axis("padding", *axis) * 2 - span).modulo(of_axis("stride", *axis))
    };
    let extra = if transposed { none.clone() } else { spatial.iter().map(missed).collect::<Vec<Dim>>().into() };
    let changes = vec![
        ("input", gradient.into()),
        ("bias", Arg::None),
        ("transposed", (!transposed).into()),
        ("output_padding", extra),
    ];
    let fit = |y: Term<'_>, like: Term<'_>| {
        let cut = |y, axis: &i64| pad_axis(y, *axis, &0.into(), &(like.size(*axis) - Term::size(y, *axis)), &0.into());
        spatial.iter().fold(c.term(y.id()), cut)
    };
    let to_input = fit(c.forward("convolution", changes)[0], x);

    // The weight's gradient is a convolution over the batch, with stride and dilation swapped.
    let (image, filter) = if transposed { (gradient, x) } else { (x, gradient) };
    let groups = c.size("groups");
    let image = image.unflatten(1, &[groups.clone(), image.size(1).floor_div(&groups)]).transpose(0, 2).flatten(1, 3);
    let swapped = args![
        filter.transpose(0, 1),
        Arg::None,
        c.arg("dilation"),
        c.arg("padding"),
        c.arg("stride"),
        false,
        none,
        groups
    ];
    let to_weight = fit(image.apply("convolution", swapped).transpose(0, 1), weight);
    vec![to_input, to_weight, gradient.sum(&[&[0], &spatial[..]].concat(), false)]
}
