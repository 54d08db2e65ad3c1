//! Views and conversions that reduce to the primitive views.

use super::{CompositeCall, Table, Term};
use crate::ops::views::{from_end, infer_shape};
use crate::{Arg, DType, Dim, args};

pub(super) fn register(table: &mut Table) {
    identities(table);
    reshapes(table);
    transposes(table);
    splits(table);
    copies(table);
}

fn identities(table: &mut Table) {
    table.composites(
        &[
            "aten.alias.default(Tensor(a) self) -> Tensor(a)",
            "aten.clone.default(Tensor self, *, MemoryFormat? memory_format=None) -> Tensor",
            "aten.contiguous.default(Tensor(a) self, *, MemoryFormat memory_format=0) -> Tensor(a)",
            "aten.detach.default(Tensor(a) self) -> Tensor(a)",
            "aten.lift_fresh.default(Tensor(a) self) -> Tensor(a)",
            "aten.lift_fresh_copy.default(Tensor self) -> Tensor",
            "aten.positive.default(Tensor(a) self) -> Tensor(a)",
        ],
        |c| c.input(),
    );
    table.composites(
        &[
            "aten.real.default(Tensor(a) self) -> Tensor(a)",
            "aten.conj.default(Tensor(a) self) -> Tensor(a)",
            "aten._conj.default(Tensor(a) self) -> Tensor(a)",
            "aten.conj_physical.default(Tensor self) -> Tensor(a)",
            "aten.resolve_conj.default(Tensor(a) self) -> Tensor(a)",
            "aten.resolve_neg.default(Tensor(a) self) -> Tensor(a)",
        ],
        |c| c.input(),
    );
    table.composites(
        &[
            "aten.to.dtype(Tensor(a) self, ScalarType dtype, bool non_blocking=False, bool copy=False, MemoryFormat? memory_format=None) -> Tensor(a)",
            "aten.to.device(Tensor(a) self, Device device, ScalarType dtype, bool non_blocking=False, bool copy=False, MemoryFormat? memory_format=None) -> Tensor(a)",
            "aten.to.dtype_layout(Tensor(a) self, *, ScalarType? dtype=None, Layout? layout=None, Device? device=None, bool? pin_memory=None, bool non_blocking=False, bool copy=False, MemoryFormat? memory_format=None) -> Tensor(a)",
        ],
        |c| c.input().to(c.dtype().unwrap_or(c.input().dtype())),
    );
    table.composites(
        &[
            "aten.to.other(Tensor(a) self, Tensor other, bool non_blocking=False, bool copy=False, MemoryFormat? memory_format=None) -> Tensor(a)",
            "aten.type_as.default(Tensor(a) self, Tensor other) -> Tensor(a)",
        ],
        |c| c.input().to(c.tensor("other").dtype()),
    );
    for name in ["dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout"] {
        table.composite(
            &format!("aten.{name}.default(Tensor(a) input, float p, bool train) -> Tensor(a)"),
            without_dropout,
        );
    }
    table.composite_many("aten.native_dropout.default(Tensor input, float p, bool? train) -> (Tensor, Tensor)", |c| {
        vec![without_dropout(c), c.full(&c.input().shape(), true, DType::Bool)]
    });
    table.composite("prims.convert_element_type.default(Tensor a, ScalarType dtype) -> Tensor", |c| {
        c.input().to(c.dtype().unwrap_or(c.input().dtype()))
    });
    table.composite("aten.copy.default(Tensor self, Tensor src, bool non_blocking=False) -> Tensor", |c| {
        let target = c.input();
        let source = c.tensor_as("src", target.dtype());
        source.view(&source.sizes(source.rank().saturating_sub(target.rank()), usize::MAX)).expand(&target.shape())
    });
    table.composites_many(
        &[
            "aten._assert_tensor_metadata.default(Tensor a, SymInt[]? size=None, SymInt[]? stride=None, ScalarType? dtype=None, *, Device? device=None, Layout? layout=None) -> ()",
            "aten.sym_constrain_range.default(Scalar size, *, int? min=None, int? max=None) -> ()",
            "aten.sym_constrain_range_for_size.default(Scalar size, *, int? min=None, int? max=None) -> ()",
        ],
        |_| Vec::new(),
    );
}

fn without_dropout(c: CompositeCall<'_>) -> Term<'_> {
    if (c.flag("train") || !c.has("train")) && c.float("p") != 0.0 {
        return c.unsupported("dropout in training mode, which is random (call `model.eval()` before exporting),");
    }
    c.input()
}

fn reshapes(table: &mut Table) {
    table.composite("aten.reshape.default(Tensor(a) self, SymInt[] shape) -> Tensor(a)", |c| {
        c.input().apply("view", args![c.arg("shape")])
    });
    table.composites(
        &[
            "aten._unsafe_view.default(Tensor self, SymInt[] size) -> Tensor(a)",
            "aten._reshape_alias.default(Tensor(a) self, SymInt[] size, SymInt[] stride) -> Tensor(a)",
        ],
        |c| c.input().apply("view", args![c.arg("size")]),
    );
    table.composites(
        &[
            "aten.view_as.default(Tensor(a) self, Tensor other) -> Tensor(a)",
            "aten.reshape_as.default(Tensor(a) self, Tensor other) -> Tensor(a)",
        ],
        |c| c.input().view(&c.tensor("other").shape()),
    );
    table.synonym("aten.view.dtype(Tensor(a) self, ScalarType dtype) -> Tensor(a)", "view_copy.dtype");
    table.composite("aten.ravel.default(Tensor(a) self) -> Tensor(a)", |c| c.input().flat());
    table.composite("aten.flatten.using_ints(Tensor(a) self, int start_dim=0, int end_dim=-1) -> Tensor(a)", |c| {
        let x = c.input();
        x.flatten(x.axis(c.int("start_dim")), x.axis(c.int("end_dim")) + 1)
    });
    table.composite("aten.unflatten.int(Tensor(a) self, int dim, SymInt[] sizes) -> Tensor(a)", |c| {
        let x = c.input();
        let axis = c.int("dim");
        x.unflatten(axis, &c.check(infer_shape(&[x.size(axis)], c.sizes("sizes"))).unwrap_or_default())
    });
    table.composite("aten.unsqueeze.default(Tensor(a) self, int dim) -> Tensor(a)", |c| {
        c.input().unsqueeze(c.int("dim"))
    });
    table.composites(
        &[
            "aten.squeeze.default(Tensor(a) self) -> Tensor(a)",
            "aten.squeeze.dim(Tensor(a) self, int dim) -> Tensor(a)",
            "aten.squeeze.dims(Tensor(a) self, int[] dim) -> Tensor(a)",
        ],
        squeeze,
    );
    table.composite("aten.expand_as.default(Tensor(a) self, Tensor other) -> Tensor(a)", |c| {
        c.input().expand(&c.tensor("other").shape())
    });
    table.synonym("aten.broadcast_to.default(Tensor(a) self, SymInt[] size) -> Tensor(a)", "expand");
    table.composite_many("aten.broadcast_tensors.default(Tensor[] tensors) -> Tensor(a)[]", |c| {
        let tensors = c.tensors("tensors");
        let shape = tensors.iter().fold(Vec::new(), |shape, tensor| c.broadcast(&shape, &tensor.shape()));
        tensors.into_iter().map(|tensor| tensor.expand(&shape)).collect()
    });
    for rank in 1..=3 {
        table.composite(&format!("aten.atleast_{rank}d.default(Tensor(a) self) -> Tensor(a)"), move |c| {
            at_least(c.input(), rank)
        });
        table.composite_many(&format!("aten.atleast_{rank}d.Sequence(Tensor[] tensors) -> Tensor(a)[]"), move |c| {
            c.tensors("tensors").into_iter().map(|tensor| at_least(tensor, rank)).collect()
        });
    }
}

pub(super) fn at_least(x: Term<'_>, rank: usize) -> Term<'_> {
    if rank == 3 && x.rank() < 3 { x.with_rank(2).unsqueeze(2) } else { x.with_rank(rank) }
}

/// As in the export, a symbolic size is taken not to be one.
fn squeeze(c: CompositeCall<'_>) -> Term<'_> {
    let x = c.input();
    let named: Vec<usize> = c.ints("dim").into_iter().map(|axis| x.axis(axis)).collect();
    let stays = |(axis, size): &(usize, Dim)| *size != 1 || c.has("dim") && !named.contains(axis);
    x.view(&x.shape().iter().cloned().enumerate().filter(stays).map(|(_, size)| size).collect::<Vec<_>>())
}

fn transposes(table: &mut Table) {
    table.composites(
        &[
            "aten.transpose.int(Tensor(a) self, int dim0, int dim1) -> Tensor(a)",
            "aten.swapdims.default(Tensor(a) self, int dim0, int dim1) -> Tensor(a)",
        ],
        |c| c.input().transpose(c.int("dim0"), c.int("dim1")),
    );
    table.composite("aten.swapaxes.default(Tensor(a) self, int axis0, int axis1) -> Tensor(a)", |c| {
        c.input().transpose(c.int("axis0"), c.int("axis1"))
    });
    table.composites(
        &[
            "aten.t.default(Tensor(a) self) -> Tensor(a)",
            "aten.numpy_T.default(Tensor(a) self) -> Tensor(a)",
            "aten.matrix_H.default(Tensor(a) self) -> Tensor(a)",
        ],
        |c| c.input().permute(&(0..c.input().rank()).rev().collect::<Vec<_>>()),
    );
    table.composites(
        &[
            "aten.mT.default(Tensor(a) self) -> Tensor(a)",
            "aten.mH.default(Tensor(a) self) -> Tensor(a)",
            "aten.adjoint.default(Tensor(a) self) -> Tensor(a)",
        ],
        |c| if c.input().rank() == 0 { c.input() } else { c.input().transpose(-2, -1) },
    );
    table.composites(
        &[
            "aten.movedim.intlist(Tensor(a) self, int[] source, int[] destination) -> Tensor(a)",
            "aten.movedim.int(Tensor(a) self, int source, int destination) -> Tensor(a)",
            "aten.moveaxis.intlist(Tensor(a) self, int[] source, int[] destination) -> Tensor(a)",
            "aten.moveaxis.int(Tensor(a) self, int source, int destination) -> Tensor(a)",
        ],
        |c| {
            let x = c.input();
            let positions = |name| c.ints(name).into_iter().map(|axis| x.axis(axis)).collect::<Vec<_>>();
            let sources = positions("source");
            let destinations = positions("destination");
            let mut others = (0..x.rank()).filter(|axis| !sources.contains(axis));
            let moved = |axis| destinations.iter().position(|at| *at == axis).and_then(|at| sources.get(at).copied());
            x.permute(&(0..x.rank()).filter_map(|axis| moved(axis).or_else(|| others.next())).collect::<Vec<_>>())
        },
    );
    table.composite(
        "aten.linalg_diagonal.default(Tensor(a) A, *, int offset=0, int dim1=-2, int dim2=-1) -> Tensor(a)",
        |c| c.forward("diagonal", vec![("self", c.input().into())])[0],
    );
}

fn splits(table: &mut Table) {
    table.composite("aten.select.int(Tensor(a) self, int dim, SymInt index) -> Tensor(a)", |c| {
        let x = c.input();
        let axis = c.int("dim");
        narrow(x, axis, &c.size("index"), &1.into()).squeeze(axis)
    });
    table.composite("aten.narrow.default(Tensor(a) self, int dim, SymInt start, SymInt length) -> Tensor(a)", |c| {
        narrow(c.input(), c.int("dim"), &c.size("start"), &c.size("length"))
    });
    table.composite_many("aten.unbind.int(Tensor(a -> *) self, int dim=0) -> Tensor(a)[]", |c| {
        let x = c.input();
        let axis = c.int("dim");
        (0..c.count(&x.size(axis), "a number of results")).map(|index| x.select(axis, index)).collect()
    });
    table.composites_many(
        &[
            "aten.split_with_sizes.default(Tensor(a -> *) self, SymInt[] split_sizes, int dim=0) -> Tensor(a)[]",
            "aten.unsafe_split_with_sizes.default(Tensor self, SymInt[] split_sizes, int dim=0) -> Tensor(a)[]",
        ],
        |c| split_sizes(c, &c.sizes("split_sizes")),
    );
    table.composite_many("aten.split.sizes(Tensor(a -> *) self, SymInt[] split_size, int dim=0) -> Tensor(a)[]", |c| {
        split_sizes(c, &c.sizes("split_size"))
    });
    table.composites_many(
        &[
            "aten.split.Tensor(Tensor(a -> *) self, SymInt split_size, int dim=0) -> Tensor(a)[]",
            "aten.unsafe_split.Tensor(Tensor self, SymInt split_size, int dim=0) -> Tensor(a)[]",
        ],
        |c| {
            let total = c.input().size(c.int("dim"));
            let each = c.size("split_size");
            let count = if total == 0 { 1 } else { c.count(&total.ceil_div(&each), "a number of results") };
            split_at(c, c.int("dim"), (1..count).map(|index| &each * index))
        },
    );
    table.composites_many(
        &[
            "aten.chunk.default(Tensor(a -> *) self, int chunks, int dim=0) -> Tensor(a)[]",
            "aten.unsafe_chunk.default(Tensor self, int chunks, int dim=0) -> Tensor(a)[]",
        ],
        |c| {
            let total = c.input().size(c.int("dim"));
            let chunks = c.count(&c.size("chunks"), "a number of results").max(1);
            let each = total.ceil_div(chunks);
            let count = total.ceil_div(&each).as_const().filter(|_| total != 0).unwrap_or(chunks);
            split_at(c, c.int("dim"), (1..count).map(|index| &each * index))
        },
    );
    table.composites_many(
        &[
            "aten.tensor_split.sections(Tensor(a -> *) self, SymInt sections, int dim=0) -> Tensor(a)[]",
            "aten.tensor_split.indices(Tensor(a -> *) self, SymInt[] indices, int dim=0) -> Tensor(a)[]",
        ],
        |c| tensor_split(c, c.int("dim")),
    );
    table.composite_many(
        "aten.tensor_split.tensor_indices_or_sections(Tensor(a -> *) self, Tensor tensor_indices_or_sections, int dim=0) -> Tensor(a)[]",
        |c| match c.tensor("tensor_indices_or_sections") {
            cuts if cuts.rank() == 1 => {
                let count = c.count(&cuts.size(0), "a number of results");
                split_at(c, c.int("dim"), (0..count).map(|position| c.item(cuts.select(0, position))))
            }
            _ => vec![c.unsupported("a number of results that depends on data")],
        },
    );
    table.composites_many(
        &[
            "aten.vsplit.int(Tensor(a -> *) self, int sections) -> Tensor(a)[]",
            "aten.vsplit.array(Tensor(a -> *) self, int[] indices) -> Tensor(a)[]",
        ],
        |c| tensor_split(c, 0),
    );
    table.composites_many(
        &[
            "aten.hsplit.int(Tensor(a -> *) self, int sections) -> Tensor(a)[]",
            "aten.hsplit.array(Tensor(a -> *) self, int[] indices) -> Tensor(a)[]",
        ],
        |c| tensor_split(c, i64::from(c.input().rank() > 1)),
    );
    table.composites_many(
        &[
            "aten.dsplit.int(Tensor(a -> *) self, int sections) -> Tensor(a)[]",
            "aten.dsplit.array(Tensor(a -> *) self, int[] indices) -> Tensor(a)[]",
        ],
        |c| tensor_split(c, 2),
    );
}

fn narrow<'c>(x: Term<'c>, axis: i64, start: &Dim, length: &Dim) -> Term<'c> {
    let start = from_end(start, &x.size(axis));
    // A slice would clamp a start that is still negative, so that is sent past the end, where the view refuses it.
    let start = &start + start.less_than(0) * (x.size(axis) - &start);
    let part = x.slice(axis, &start, &start + length);
    x.c.require(part.size(axis).may_equal(length), "the index is out of range");
    part.unflatten(axis, std::slice::from_ref(length))
}

fn split_at<'c>(c: CompositeCall<'c>, axis: i64, cuts: impl Iterator<Item = Dim>) -> Vec<Term<'c>> {
    let bounds: Vec<Dim> = [0.into()].into_iter().chain(cuts).chain([c.input().size(axis)]).collect();
    bounds.windows(2).map(|pair| c.input().slice(axis, &pair[0], &pair[1])).collect()
}

fn split_sizes<'c>(c: CompositeCall<'c>, sizes: &[Dim]) -> Vec<Term<'c>> {
    let x = c.input();
    let axis = c.int("dim");
    let mut start = Dim::from(0);
    let mut next = |size: &Dim| {
        start = &start + size;
        x.slice(axis, &start - size, &start).unflatten(axis, std::slice::from_ref(size))
    };
    let parts = sizes.iter().map(&mut next).collect();
    c.require(start.may_equal(&x.size(axis)), "the sizes do not add up to the dim");
    parts
}

fn tensor_split(c: CompositeCall<'_>, axis: i64) -> Vec<Term<'_>> {
    if c.has("indices") {
        return split_at(c, axis, c.sizes("indices").into_iter());
    }
    let total = c.input().size(axis);
    let count = c.count(&c.size("sections"), "a number of results").max(1);
    split_at(c, axis, (1..count).map(|index| total.floor_div(count) * index + total.modulo(count).at_most(index)))
}

/// `foo_copy` is the view `foo` in memory of its own.
fn copies(table: &mut Table) {
    for (schema, view) in [
        ("aten.alias_copy.default(Tensor self) -> Tensor", "alias"),
        (
            "aten.as_strided_copy.default(Tensor self, SymInt[] size, SymInt[] stride, SymInt? storage_offset=None) -> Tensor",
            "as_strided",
        ),
        ("aten.detach_copy.default(Tensor self) -> Tensor", "detach"),
        ("aten.diagonal_copy.default(Tensor self, int offset=0, int dim1=0, int dim2=1) -> Tensor", "diagonal"),
        ("aten.expand_copy.default(Tensor self, SymInt[] size, *, bool implicit=False) -> Tensor", "expand"),
        ("aten.narrow_copy.default(Tensor self, int dim, SymInt start, SymInt length) -> Tensor", "narrow"),
        ("aten.permute_copy.default(Tensor self, int[] dims) -> Tensor", "permute"),
        ("aten.select_copy.int(Tensor self, int dim, SymInt index) -> Tensor", "select.int"),
        (
            "aten.slice_copy.Tensor(Tensor self, int dim=0, SymInt? start=None, SymInt? end=None, SymInt step=1) -> Tensor",
            "slice.Tensor",
        ),
        ("aten.split_copy.Tensor(Tensor self, SymInt split_size, int dim=0) -> Tensor[]", "split.Tensor"),
        (
            "aten.split_with_sizes_copy.default(Tensor self, SymInt[] split_sizes, int dim=0) -> Tensor[]",
            "split_with_sizes",
        ),
        ("aten.squeeze_copy.default(Tensor self) -> Tensor", "squeeze"),
        ("aten.squeeze_copy.dim(Tensor self, int dim) -> Tensor", "squeeze.dim"),
        ("aten.squeeze_copy.dims(Tensor self, int[] dim) -> Tensor", "squeeze.dims"),
        ("aten.t_copy.default(Tensor self) -> Tensor", "t"),
        ("aten.transpose_copy.int(Tensor self, int dim0, int dim1) -> Tensor", "transpose.int"),
        ("aten.unbind_copy.int(Tensor self, int dim=0) -> Tensor[]", "unbind.int"),
        ("aten.unfold_copy.default(Tensor self, int dimension, int size, int step) -> Tensor", "unfold"),
        ("aten.unsqueeze_copy.default(Tensor self, int dim) -> Tensor", "unsqueeze"),
        ("aten.view_copy.default(Tensor self, SymInt[] size) -> Tensor", "view"),
    ] {
        table.synonym(schema, view);
    }
    table.composite("aten.select_scatter.default(Tensor self, Tensor src, int dim, SymInt index) -> Tensor", |c| {
        let x = c.input();
        let axis = c.axis("dim", c.input().rank());
        let start = from_end(&c.size("index"), &x.size(axis));
        let source = c.tensor("src").expand(&x.shape_with(axis, &[])).unsqueeze(axis);
        x.apply("slice_scatter", vec![source.into(), axis.into(), Arg::from(&start), (start + 1).into()])
    });
}
