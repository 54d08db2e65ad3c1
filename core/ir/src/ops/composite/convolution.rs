use super::padding::pad_axis;
use super::{CompositeCall, Table, Term};
use crate::{Arg, Dim, args};

pub(super) fn register(table: &mut Table) {
    let direct = [
        "aten.conv1d.default(Tensor input, Tensor weight, Tensor? bias=None, SymInt[1] stride=[1], SymInt[1] padding=[0], SymInt[1] dilation=[1], SymInt groups=1) -> Tensor",
        "aten.conv2d.default(Tensor input, Tensor weight, Tensor? bias=None, SymInt[2] stride=[1, 1], SymInt[2] padding=[0, 0], SymInt[2] dilation=[1, 1], SymInt groups=1) -> Tensor",
        "aten.conv3d.default(Tensor input, Tensor weight, Tensor? bias=None, SymInt[3] stride=[1, 1, 1], SymInt[3] padding=[0, 0, 0], SymInt[3] dilation=[1, 1, 1], SymInt groups=1) -> Tensor",
        "aten.conv1d.padding(Tensor input, Tensor weight, Tensor? bias=None, SymInt[1] stride=[1], str padding='valid', SymInt[1] dilation=[1], SymInt groups=1) -> Tensor",
        "aten.conv2d.padding(Tensor input, Tensor weight, Tensor? bias=None, SymInt[2] stride=[1, 1], str padding='valid', SymInt[2] dilation=[1, 1], SymInt groups=1) -> Tensor",
        "aten.conv3d.padding(Tensor input, Tensor weight, Tensor? bias=None, SymInt[3] stride=[1, 1, 1], str padding='valid', SymInt[3] dilation=[1, 1, 1], SymInt groups=1) -> Tensor",
    ];
    table.composites(&direct, |c| convolve(c, false));
    table.composites(
        &[
            "aten.conv_transpose1d.default(Tensor input, Tensor weight, Tensor? bias=None, SymInt[1] stride=[1], SymInt[1] padding=[0], SymInt[1] output_padding=[0], SymInt groups=1, SymInt[1] dilation=[1]) -> Tensor",
            "aten.conv_transpose2d.input(Tensor input, Tensor weight, Tensor? bias=None, SymInt[2] stride=[1, 1], SymInt[2] padding=[0, 0], SymInt[2] output_padding=[0, 0], SymInt groups=1, SymInt[2] dilation=[1, 1]) -> Tensor",
            "aten.conv_transpose3d.input(Tensor input, Tensor weight, Tensor? bias=None, SymInt[3] stride=[1, 1, 1], SymInt[3] padding=[0, 0, 0], SymInt[3] output_padding=[0, 0, 0], SymInt groups=1, SymInt[3] dilation=[1, 1, 1]) -> Tensor",
        ],
        |c| convolve(c, true),
    );
    table.synonym(
        "aten._convolution.default(Tensor input, Tensor weight, Tensor? bias, SymInt[] stride, SymInt[] padding, SymInt[] dilation, bool transposed, SymInt[] output_padding, SymInt groups, bool benchmark, bool deterministic, bool cudnn_enabled, bool allow_tf32) -> Tensor",
        "convolution",
    );
    table.composite(
        "aten.im2col.default(Tensor self, int[2] kernel_size, int[2] dilation, int[2] padding, int[2] stride) -> Tensor",
        |c| {
            let x = c.input();
            let padded = (0..2).fold(x, |x, axis| {
                let amount = pair(c, "padding", axis);
                pad_axis(x, axis - 2, &amount, &amount, &0.into())
            });
            let taps = padded.apply(
                "index.Tensor",
                args![[vec![None; x.rank().saturating_sub(2)], tap_indices(c, padded)].concat()],
            );
            taps.flatten(taps.rank().saturating_sub(2), usize::MAX).flatten(x.rank().saturating_sub(3), x.rank())
        },
    );
    table.composite(
        "aten.col2im.default(Tensor self, SymInt[2] output_size, int[2] kernel_size, int[2] dilation, int[2] padding, int[2] stride) -> Tensor",
        |c| {
            let x = c.input();
            let leading = c.input().rank().saturating_sub(2);
            let channels = x.size(-2).floor_div(pair(c, "kernel_size", 0) * pair(c, "kernel_size", 1));
            let padded = [0, 1].map(|axis| pair(c, "output_size", axis) + pair(c, "padding", axis) * 2);
            let zeros = c.full(&[&x.sizes(0, leading)[..], &[channels], &padded].concat(), 0, x.dtype());
            let indices = Arg::from([vec![None; leading + 1], tap_indices(c, zeros)].concat());
            let values = x.view(&zeros.apply("index.Tensor", vec![indices.clone()]).shape());
            (0..2).fold(zeros.apply("index_put", args![indices, values, true]), |sums, axis| {
                let start = pair(c, "padding", axis);
                sums.slice(axis - 2, &start, &start + pair(c, "output_size", axis))
            })
        },
    );
}

/// One value of a list that may hold one for all dims.
fn pair(c: CompositeCall<'_>, name: &str, axis: i64) -> Dim {
    let values = c.sizes(name);
    values.get(axis as usize).or(values.first()).cloned().unwrap_or(1.into())
}

/// Row and column indices into padded images, which broadcast to `[tap row, tap column, window row, window column]`.
fn tap_indices<'c>(c: CompositeCall<'c>, padded: Term<'c>) -> Vec<Option<Term<'c>>> {
    let indices = [0, 1].map(|axis| {
        let [kernel, dilation, stride] = ["kernel_size", "dilation", "stride"].map(|name| pair(c, name, axis));
        let windows = (padded.size(axis - 2) - (&kernel - 1) * &dilation - 1).floor_div(&stride) + 1;
        Some(
            (c.arange(kernel) * dilation).along(axis as usize, 4)
                + (c.arange(windows) * stride).along(axis as usize + 2, 4),
        )
    });
    indices.into()
}

fn convolve(c: CompositeCall<'_>, transposed: bool) -> Term<'_> {
    let weight = c.tensor("weight");
    let is_batched = c.input().rank() == c.tensor("weight").rank();
    let mut x = if is_batched { c.input() } else { c.input().unsqueeze(0) };
    let axes = 0..weight.rank() as i64 - 2;
    let each =
        |name| axes.clone().map(|axis| if c.has(name) { pair(c, name, axis) } else { 0.into() }).collect::<Vec<_>>();
    let padding = match c.string("padding").as_str() {
        "" => each("padding"),
        "valid" => vec![0.into(); axes.clone().count()],
        _ => {
            let totals: Vec<Dim> =
                axes.clone().map(|axis| (weight.size(axis + 2) - 1) * pair(c, "dilation", axis)).collect();
            // An odd total puts the extra position at the end.
            x = axes
                .clone()
                .zip(&totals)
                .fold(x, |x, (axis, total)| pad_axis(x, axis + 2, &0.into(), &total.modulo(2), &0.into()));
            totals.iter().map(|total| total.floor_div(2)).collect()
        }
    };
    let stride = each("stride");
    let dilation = each("dilation");
    let extra = each("output_padding");
    let y = x.apply(
        "convolution",
        args![weight, c.arg("bias"), stride, padding, dilation, transposed, extra, c.arg("groups")],
    );
    if is_batched { y } else { y.squeeze(0) }
}
