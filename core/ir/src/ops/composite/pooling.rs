use super::{CompositeCall, Table, Term};
use crate::{Arg, Dim, args};

pub(super) fn register(table: &mut Table) {
    table.synonym(
        "aten.max_pool2d.default(Tensor self, int[2] kernel_size, int[2] stride=[], int[2] padding=0, int[2] dilation=1, bool ceil_mode=False) -> Tensor",
        "max_pool2d_with_indices",
    );
    table.synonym(
        "aten.max_pool3d.default(Tensor self, int[3] kernel_size, int[3] stride=[], int[3] padding=0, int[3] dilation=1, bool ceil_mode=False) -> Tensor",
        "max_pool3d_with_indices",
    );
    table.composite(
        "aten.max_pool1d.default(Tensor self, int[1] kernel_size, int[1] stride=[], int[1] padding=[0], int[1] dilation=[1], bool ceil_mode=False) -> Tensor",
        |c| as_image(c, "max_pool2d_with_indices")[0],
    );
    table.composite_many(
        "aten.max_pool1d_with_indices.default(Tensor self, int[1] kernel_size, int[1] stride=[], int[1] padding=[0], int[1] dilation=[1], bool ceil_mode=False) -> (Tensor, Tensor)",
        |c| as_image(c, "max_pool2d_with_indices"),
    );
    table.composite(
        "aten.avg_pool1d.default(Tensor self, int[1] kernel_size, int[1] stride=[], int[1] padding=[0], bool ceil_mode=False, bool count_include_pad=True) -> Tensor",
        |c| as_image(c, "avg_pool2d")[0],
    );
    table.composite("aten.adaptive_avg_pool1d.default(Tensor self, int[1] output_size) -> Tensor", |c| {
        as_image(c, "adaptive_avg_pool2d")[0]
    });
    table
        .composite_many("aten.adaptive_max_pool1d.default(Tensor self, int[1] output_size) -> (Tensor, Tensor)", |c| {
            as_image(c, "adaptive_max_pool2d")
        });
    table.composite("aten.adaptive_avg_pool2d.default(Tensor self, SymInt[2] output_size) -> Tensor", |c| {
        adaptive_average(c, "_adaptive_avg_pool2d", &[-2, -1])
    });
    table.composite("aten.adaptive_avg_pool3d.default(Tensor self, SymInt[3] output_size) -> Tensor", |c| {
        adaptive_average(c, "_adaptive_avg_pool3d", &[-3, -2, -1])
    });
    table.composites(
        &[
            "aten.max_unpool2d.default(Tensor self, Tensor indices, SymInt[2] output_size) -> Tensor",
            "aten.max_unpool3d.default(Tensor self, Tensor indices, SymInt[3] output_size, int[3] stride, int[3] padding) -> Tensor",
        ],
        |c| {
            let x = c.input();
            let sizes = c.sizes("output_size");
            let shape = [x.sizes(0, x.rank().saturating_sub(sizes.len())), sizes.clone()].concat();
            scatter_into_planes(x, c.tensor("indices"), &shape, sizes.len(), "scatter.src")
        },
    );
}

/// Runs a two-dimensional pool on sequences, as images of one row.
fn as_image<'c>(c: CompositeCall<'c>, op: &str) -> Vec<Term<'c>> {
    let mut changes = vec![("self", Arg::from(c.input().unsqueeze(-2)))];
    for (name, neutral) in [("kernel_size", 1), ("stride", 1), ("padding", 0), ("dilation", 1), ("output_size", 1)] {
        if let [value] = &c.sizes(name)[..] {
            changes.push((name, [Dim::from(neutral), value.clone()].into()));
        }
    }
    c.forward(op, changes).into_iter().map(|result| result.squeeze(-2)).collect()
}

fn adaptive_average<'c>(c: CompositeCall<'c>, op: &str, axes: &[i64]) -> Term<'c> {
    if c.sizes("output_size").iter().all(|size| *size == 1) {
        c.input().mean(axes, true)
    } else {
        c.forward(op, Vec::new())[0]
    }
}

/// Scatters `values` into zeros of `shape`, by `indices` that count positions in the last `count` dims.
pub(super) fn scatter_into_planes<'c>(
    values: Term<'c>,
    indices: Term<'c>,
    shape: &[Dim],
    count: usize,
    op: &str,
) -> Term<'c> {
    let planes = |x: Term<'c>| x.flatten(x.rank().saturating_sub(count), usize::MAX);
    planes(values.c.full(shape, 0, values.dtype())).apply(op, args![-1, planes(indices), planes(values)]).view(shape)
}
