//! Ops that make a tensor from sizes and numbers. Uninitialized tensors are made of zeros.

use std::f64::consts::TAU;

use super::{CompositeCall, Table, Term};
use crate::{Arg, DType, Dim, args};

pub(super) fn register(table: &mut Table) {
    table.composites(
        &[
            "aten.zeros.default(SymInt[] size, *, ScalarType? dtype=None, Layout? layout=None, Device? device=None, bool? pin_memory=None) -> Tensor",
            "aten.empty.memory_format(SymInt[] size, *, ScalarType? dtype=None, Layout? layout=None, Device? device=None, bool? pin_memory=None, MemoryFormat? memory_format=None) -> Tensor",
            "aten.empty_strided.default(SymInt[] size, SymInt[] stride, *, ScalarType? dtype=None, Layout? layout=None, Device? device=None, bool? pin_memory=None) -> Tensor",
            "aten.empty_permuted.default(SymInt[] size, int[] physical_layout, *, ScalarType? dtype=None, Layout? layout=None, Device? device=None, bool? pin_memory=None) -> Tensor",
        ],
        |c| sized(c, 0, DType::F32),
    );
    table.composite(
        "aten.ones.default(SymInt[] size, *, ScalarType? dtype=None, Layout? layout=None, Device? device=None, bool? pin_memory=None) -> Tensor",
        |c| sized(c, 1, DType::F32),
    );
    table.composite(
        "aten.full.default(SymInt[] size, Scalar fill_value, *, ScalarType? dtype=None, Layout? layout=None, Device? device=None, bool? pin_memory=None) -> Tensor",
        |c| sized(c, c.arg("fill_value"), c.common_dtype(&["fill_value"])),
    );
    table.composites(
        &[
            "aten.new_zeros.default(Tensor self, SymInt[] size, *, ScalarType? dtype=None, Layout? layout=None, Device? device=None, bool? pin_memory=None) -> Tensor",
            "aten.new_empty.default(Tensor self, SymInt[] size, *, ScalarType? dtype=None, Layout? layout=None, Device? device=None, bool? pin_memory=None) -> Tensor",
            "aten.new_empty_strided.default(Tensor self, SymInt[] size, SymInt[] stride, *, ScalarType? dtype=None, Layout? layout=None, Device? device=None, bool? pin_memory=None) -> Tensor",
        ],
        |c| sized(c, 0, c.input().dtype()),
    );
    table.composite(
        "aten.new_ones.default(Tensor self, SymInt[] size, *, ScalarType? dtype=None, Layout? layout=None, Device? device=None, bool? pin_memory=None) -> Tensor",
        |c| sized(c, 1, c.input().dtype()),
    );
    table.composite(
        "aten.new_full.default(Tensor self, SymInt[] size, Scalar fill_value, *, ScalarType? dtype=None, Layout? layout=None, Device? device=None, bool? pin_memory=None) -> Tensor",
        |c| sized(c, c.arg("fill_value"), c.input().dtype()),
    );
    table.composites(
        &[
            "aten.zeros_like.default(Tensor self, *, ScalarType? dtype=None, Layout? layout=None, Device? device=None, bool? pin_memory=None, MemoryFormat? memory_format=None) -> Tensor",
            "aten.empty_like.default(Tensor self, *, ScalarType? dtype=None, Layout? layout=None, Device? device=None, bool? pin_memory=None, MemoryFormat? memory_format=None) -> Tensor",
            "aten.zero.default(Tensor self) -> Tensor",
        ],
        |c| like(c, 0),
    );
    table.composite(
        "aten.ones_like.default(Tensor self, *, ScalarType? dtype=None, Layout? layout=None, Device? device=None, bool? pin_memory=None, MemoryFormat? memory_format=None) -> Tensor",
        |c| like(c, 1),
    );
    table.composite(
        "aten.full_like.default(Tensor self, Scalar fill_value, *, ScalarType? dtype=None, Layout? layout=None, Device? device=None, bool? pin_memory=None, MemoryFormat? memory_format=None) -> Tensor",
        |c| like(c, c.arg("fill_value")),
    );
    table.composites(
        &[
            "aten.fill.Scalar(Tensor self, Scalar value) -> Tensor",
            "aten.fill.Tensor(Tensor self, Tensor value) -> Tensor",
        ],
        |c| c.tensor_as("value", c.input().dtype()).expand(&c.input().shape()),
    );
    table.composite(
        "aten.arange.default(Scalar end, *, ScalarType? dtype=None, Layout? layout=None, Device? device=None, bool? pin_memory=None) -> Tensor",
        |c| c.forward("arange.start_step", vec![("start", 0.into())])[0],
    );
    table.synonym(
        "aten.arange.start(Scalar start, Scalar end, *, ScalarType? dtype=None, Layout? layout=None, Device? device=None, bool? pin_memory=None) -> Tensor",
        "arange.start_step",
    );
    table.composites(
        &[
            "aten.linspace.default(Scalar start, Scalar end, int steps, *, ScalarType? dtype=None, Layout? layout=None, Device? device=None, bool? pin_memory=None) -> Tensor",
            "aten.linspace.Tensor_Tensor(Tensor start, Tensor end, int steps, *, ScalarType? dtype=None, Layout? layout=None, Device? device=None, bool? pin_memory=None) -> Tensor",
            "aten.linspace.Tensor_Scalar(Tensor start, Scalar end, int steps, *, ScalarType? dtype=None, Layout? layout=None, Device? device=None, bool? pin_memory=None) -> Tensor",
            "aten.linspace.Scalar_Tensor(Scalar start, Tensor end, int steps, *, ScalarType? dtype=None, Layout? layout=None, Device? device=None, bool? pin_memory=None) -> Tensor",
        ],
        |c| evenly_spaced(c, c.dtype().is_some_and(|dtype| !dtype.is_float())).to(c.dtype().unwrap_or(DType::F32)),
    );
    table.composites(
        &[
            "aten.logspace.default(Scalar start, Scalar end, int steps, float base=10., *, ScalarType? dtype=None, Layout? layout=None, Device? device=None, bool? pin_memory=None) -> Tensor",
            "aten.logspace.Tensor_Tensor(Tensor start, Tensor end, int steps, float base=10., *, ScalarType? dtype=None, Layout? layout=None, Device? device=None, bool? pin_memory=None) -> Tensor",
            "aten.logspace.Tensor_Scalar(Tensor start, Scalar end, int steps, float base=10., *, ScalarType? dtype=None, Layout? layout=None, Device? device=None, bool? pin_memory=None) -> Tensor",
            "aten.logspace.Scalar_Tensor(Scalar start, Tensor end, int steps, float base=10., *, ScalarType? dtype=None, Layout? layout=None, Device? device=None, bool? pin_memory=None) -> Tensor",
        ],
        |c| {
            let exponents = evenly_spaced(c, c.dtype().is_some_and(|dtype| !dtype.is_float()));
            c.scalar(c.float("base"), DType::F64).pow(exponents).to(c.dtype().unwrap_or(DType::F32))
        },
    );
    table.composites(
        &[
            "aten.eye.default(SymInt n, *, ScalarType? dtype=None, Layout? layout=None, Device? device=None, bool? pin_memory=None) -> Tensor",
            "aten.eye.m(SymInt n, SymInt m, *, ScalarType? dtype=None, Layout? layout=None, Device? device=None, bool? pin_memory=None) -> Tensor",
        ],
        |c| {
            let columns = c.size(if c.has("m") { "m" } else { "n" });
            diagonal_offsets(c, &c.size("n"), &columns).eq(0).to(c.dtype().unwrap_or(DType::F32))
        },
    );
    table.composites(
        &[
            "aten.hann_window.default(int window_length, *, ScalarType? dtype=None, Layout? layout=None, Device? device=None, bool? pin_memory=None) -> Tensor",
            "aten.hann_window.periodic(int window_length, bool periodic, *, ScalarType? dtype=None, Layout? layout=None, Device? device=None, bool? pin_memory=None) -> Tensor",
        ],
        |c| cosine_window(c, 0.5),
    );
    table.composites(
        &[
            "aten.hamming_window.default(int window_length, *, ScalarType? dtype=None, Layout? layout=None, Device? device=None, bool? pin_memory=None) -> Tensor",
            "aten.hamming_window.periodic(int window_length, bool periodic, *, ScalarType? dtype=None, Layout? layout=None, Device? device=None, bool? pin_memory=None) -> Tensor",
        ],
        |c| cosine_window(c, 0.54),
    );
    table.composite("aten.tril.default(Tensor self, SymInt diagonal=0) -> Tensor", |c| {
        triangle(c).le(c.arg("diagonal")).pick(c.input(), 0)
    });
    table.composite("aten.triu.default(Tensor self, SymInt diagonal=0) -> Tensor", |c| {
        triangle(c).ge(c.arg("diagonal")).pick(c.input(), 0)
    });
    table.composite("aten.diag_embed.default(Tensor self, int offset=0, int dim1=-2, int dim2=-1) -> Tensor", |c| {
        embed_diagonal(c, c.input(), c.int("dim1"), c.int("dim2"))
    });
    table.composite("aten.diagflat.default(Tensor self, int offset=0) -> Tensor", |c| {
        embed_diagonal(c, c.input().flat(), 0, 1)
    });
    table.composite("aten.diag.default(Tensor self, int diagonal=0) -> Tensor", |c| match c.input() {
        vector if vector.rank() == 1 => embed_diagonal(c, vector, 0, 1),
        matrix => matrix.apply("diagonal", args![c.arg("diagonal")]),
    });
    table.composite("aten.one_hot.default(Tensor self, int num_classes=-1) -> Tensor", |c| {
        let classes = match c.size("num_classes") {
            given if given == -1 => c.item(c.input().flat().amax(&[0], false)) + 1,
            given => given,
        };
        // Selecting by the labels refuses one that is out of range.
        let labels = c.arange(&classes).index_select(0, c.input().flat()).view(&c.input().shape());
        labels.unsqueeze(-1).eq(c.arange(classes)).to(DType::I64)
    });
    table.composites_many(
        &[
            "aten.meshgrid.default(Tensor[] tensors) -> Tensor(a)[]",
            "aten.meshgrid.indexing(Tensor[] tensors, *, str indexing) -> Tensor(a)[]",
        ],
        |c| meshgrid(c, c.string("indexing") == "xy"),
    );
    table.composite("aten.cartesian_prod.default(Tensor[] tensors) -> Tensor(a?)", |c| match &meshgrid(c, false)[..] {
        [only] => *only,
        grids => c.stack(grids.iter().map(|grid| grid.flat()).collect(), 1),
    });
}

fn sized(c: CompositeCall<'_>, value: impl Into<Arg>, default: DType) -> Term<'_> {
    c.full(&c.sizes("size"), value, c.dtype().unwrap_or(default))
}

fn like(c: CompositeCall<'_>, value: impl Into<Arg>) -> Term<'_> {
    c.full(&c.input().shape(), value, c.dtype().unwrap_or(c.input().dtype()))
}

/// In f64. As in PyTorch, the second half counts back from the end, so that both ends are exact.
fn evenly_spaced(c: CompositeCall<'_>, whole_ends: bool) -> Term<'_> {
    let [start, end] =
        ["start", "end"].map(|name| c.tensor_as(name, if whole_ends { DType::I64 } else { DType::F64 }).to(DType::F64));
    let steps = c.size("steps");
    let index = c.arange(&steps).to(DType::F64);
    let step = (end - start) / (&steps - 1).at_least(1);
    index.lt(steps.floor_div(2).at_least(1)).pick(index * step + start, (index - (steps - 1)) * step + end)
}

fn cosine_window(c: CompositeCall<'_>, mean: f64) -> Term<'_> {
    let length = c.size("window_length");
    let dtype = c.dtype().unwrap_or(DType::F32);
    if length == 1 {
        return c.full(&[length], 1, dtype);
    }
    let period = &length - i64::from(c.has("periodic") && !c.flag("periodic"));
    // Each step is rounded to the dtype, as in PyTorch.
    let step = (c.scalar(TAU, DType::F64) / period).to(dtype.arithmetic());
    let angles = (c.arange(length).to(dtype.arithmetic()) * step).to(dtype);
    angles.apply("cos", args![]) * (mean - 1.0) + mean
}

/// Column minus row at each position of a matrix.
pub(super) fn diagonal_offsets<'c>(c: CompositeCall<'c>, rows: &Dim, columns: &Dim) -> Term<'c> {
    c.arange(columns) - c.arange(rows).unsqueeze(1)
}

fn triangle(c: CompositeCall<'_>) -> Term<'_> {
    diagonal_offsets(c, &c.input().size(-2), &c.input().size(-1))
}

fn embed_diagonal<'c>(c: CompositeCall<'c>, x: Term<'c>, rows: i64, columns: i64) -> Term<'c> {
    let offset = c.int(if c.has("offset") { "offset" } else { "diagonal" });
    let side = x.size(-1) + offset.saturating_abs();
    let padded = x.apply("constant_pad_nd", args![[offset.max(0), offset.min(0).saturating_neg()]]);
    let matrices = diagonal_offsets(c, &side, &side).eq(offset).pick(padded.unsqueeze(-2), 0);
    matrices.apply("movedim.intlist", args![[-2, -1], [rows, columns]])
}

fn meshgrid(c: CompositeCall<'_>, swaps_first_two: bool) -> Vec<Term<'_>> {
    let vectors = c.tensors("tensors");
    let axis_of =
        |position: usize| if swaps_first_two && vectors.len() > 1 && position < 2 { 1 - position } else { position };
    let shape: Vec<Dim> = (0..vectors.len()).map(|axis| vectors[axis_of(axis)].numel()).collect();
    vectors
        .iter()
        .enumerate()
        .map(|(position, vector)| vector.along(axis_of(position), shape.len()).expand(&shape))
        .collect()
}
