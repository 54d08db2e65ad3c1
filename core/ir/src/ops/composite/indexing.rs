use super::{CompositeCall, Table, Term};
use crate::{Arg, DType, Dim, args};

pub(super) fn register(table: &mut Table) {
    reads(table);
    writes(table);
}

fn reads(table: &mut Table) {
    table.composite(
        "aten.embedding.default(Tensor weight, Tensor indices, SymInt padding_idx=-1, bool scale_grad_by_freq=False, bool sparse=False) -> Tensor",
        |c| {
            let weight = c.input();
            let indices = c.tensor("indices");
            weight.index_select(0, indices.flat()).unflatten(0, &indices.shape())
        },
    );
    table.composites_many(
        &[
            "aten._embedding_bag.default(Tensor weight, Tensor indices, Tensor offsets, bool scale_grad_by_freq=False, int mode=0, bool sparse=False, Tensor? per_sample_weights=None, bool include_last_offset=False, int padding_idx=-1) -> (Tensor, Tensor, Tensor, Tensor)",
            "aten.embedding_bag.default(Tensor weight, Tensor indices, Tensor offsets, bool scale_grad_by_freq=False, int mode=0, bool sparse=False, Tensor? per_sample_weights=None, bool include_last_offset=False) -> (Tensor, Tensor, Tensor, Tensor)",
            "aten.embedding_bag.padding_idx(Tensor weight, Tensor indices, Tensor offsets, bool scale_grad_by_freq, int mode, bool sparse, Tensor? per_sample_weights, bool include_last_offset, int? padding_idx) -> (Tensor, Tensor, Tensor, Tensor)",
            "aten._embedding_bag_forward_only.default(Tensor weight, Tensor indices, Tensor offsets, bool scale_grad_by_freq=False, int mode=0, bool sparse=False, Tensor? per_sample_weights=None, bool include_last_offset=False, int padding_idx=-1) -> (Tensor, Tensor, Tensor, Tensor)",
        ],
        embedding_bag,
    );
    table.synonym("aten._unsafe_index.Tensor(Tensor self, Tensor?[] indices) -> Tensor", "index.Tensor");
    table.composite("aten.take.default(Tensor self, Tensor index) -> Tensor", |c| {
        c.input().flat().apply("index.Tensor", args![[c.tensor("index")]])
    });
    table.composite("aten.take_along_dim.default(Tensor self, Tensor indices, int? dim=None) -> Tensor", |c| {
        let x = c.input();
        let indices = c.tensor("indices");
        let (x, indices, axis) = if c.has("dim") { (x, indices, c.int("dim")) } else { (x.flat(), indices.flat(), 0) };
        let others = c.broadcast(&x.shape_with(axis, &[1.into()]), &indices.shape_with(axis, &[1.into()]));
        let spread = |y: Term<'_>| {
            others
                .iter()
                .enumerate()
                .map(|(at, size)| if at == y.axis(axis) { y.size(axis) } else { size.clone() })
                .collect::<Vec<Dim>>()
        };
        let indices = indices.lt(0).pick(indices + x.size(axis), indices);
        x.expand(&spread(x)).gather(axis, indices.expand(&spread(indices)))
    });
    table.composite("aten.masked_select.default(Tensor self, Tensor mask) -> Tensor", |c| {
        let x = c.input();
        let mask = c.tensor("mask");
        let shape = c.broadcast(&x.shape(), &mask.shape());
        x.expand(&shape).flat().apply("index.Tensor", args![[mask.expand(&shape).flat()]])
    });
    table.synonym("aten.argwhere.default(Tensor self) -> Tensor", "nonzero");
    table.composites_many(
        &["aten.nonzero_numpy.default(Tensor self) -> Tensor[]", "aten.where.default(Tensor condition) -> Tensor[]"],
        |c| c.call_many("unbind.int", args![c.input().with_rank(1).apply("nonzero", args![]), 1]),
    );
    table.composite(
        "aten._unsafe_masked_index.default(Tensor self, Tensor mask, Tensor?[] indices, Scalar fill) -> Tensor",
        |c| {
            let x = c.input();
            let padded = x.shape().iter().map(|size| size.at_least(1)).collect::<Vec<_>>();
            let x = if x.numel() == 0 { c.full(&padded, 0, x.dtype()) } else { x };
            c.tensor("mask").pick(x.apply("index.Tensor", vec![clamped_indices(c, x)]), c.arg("fill"))
        },
    );
}

fn clamped_indices<'c>(c: CompositeCall<'c>, x: Term<'c>) -> Arg {
    let Arg::List(indices) = c.arg("indices") else { return Arg::None };
    let clamp =
        |(index, axis): (Arg, i64)| index.as_operand().map(|id| c.term(id).clamp(x.size(axis) * -1, x.size(axis) - 1));
    indices.into_iter().zip(0..).map(clamp).collect::<Vec<_>>().into()
}

fn writes(table: &mut Table) {
    table.synonym(
        "aten._unsafe_index_put.default(Tensor self, Tensor?[] indices, Tensor values, bool accumulate=False) -> Tensor",
        "index_put",
    );
    table.synonym(
        "aten._index_put_impl.default(Tensor self, Tensor?[] indices, Tensor values, bool accumulate=False, bool unsafe=False) -> Tensor",
        "index_put",
    );
    table.composite("aten.index_copy.default(Tensor self, int dim, Tensor index, Tensor source) -> Tensor", |c| {
        put_along(c, c.tensor("source"), false)
    });
    table.composite(
        "aten.index_add.default(Tensor self, int dim, Tensor index, Tensor source, *, Scalar alpha=1) -> Tensor",
        |c| put_along(c, (c.tensor("source") * c.arg("alpha")).to(c.input().dtype()), true),
    );
    table.composites(
        &[
            "aten.index_fill.int_Scalar(Tensor self, int dim, Tensor index, Scalar value) -> Tensor",
            "aten.index_fill.int_Tensor(Tensor self, int dim, Tensor index, Tensor value) -> Tensor",
        ],
        |c| put_along(c, c.tensor_as("value", c.input().dtype()), false),
    );
    table.composite(
        "aten.index_reduce.default(Tensor self, int dim, Tensor index, Tensor source, str reduce, *, bool include_self=True) -> Tensor",
        |c| {
            let x = c.input().with_rank(1);
            let source = c.tensor("source").with_rank(1);
            let index = c.tensor("index").to(DType::I64).along(x.axis(c.int("dim")), x.rank()).expand(&source.shape());
            let changes = vec![("self", x.into()), ("index", index.into()), ("src", source.into())];
            c.forward("scatter_reduce.two", changes)[0].view(&c.input().shape())
        },
    );
    table.composite(
        "aten.put.default(Tensor self, Tensor index, Tensor source, bool accumulate=False) -> Tensor",
        |c| {
            let index = c.tensor("index").flat();
            let source = c.tensor("source").flat();
            c.input().flat().apply("index_put", args![[index], source, c.flag("accumulate")]).view(&c.input().shape())
        },
    );
    table.composites(
        &[
            "aten.scatter.value(Tensor self, int dim, Tensor index, Scalar value) -> Tensor",
            "aten.scatter.reduce(Tensor self, int dim, Tensor index, Tensor src, *, str reduce) -> Tensor",
            "aten.scatter.value_reduce(Tensor self, int dim, Tensor index, Scalar value, *, str reduce) -> Tensor",
        ],
        |c| {
            let source = c
                .optional("src")
                .unwrap_or_else(|| c.full(&c.tensor("index").shape(), c.arg("value"), c.input().dtype()));
            match c.string("reduce").as_str() {
                "" => c.forward("scatter.src", vec![("src", source.into())])[0],
                "add" => c.forward("scatter_add", vec![("src", source.into())])[0],
                _ => c.forward("scatter_reduce.two", vec![("src", source.into()), ("reduce", "prod".into())])[0],
            }
        },
    );
    table.composite("aten.masked_scatter.default(Tensor self, Tensor mask, Tensor source) -> Tensor", |c| {
        let mask = c.tensor("mask");
        let source = c.tensor("source").flat();
        let mask = mask.expand(&c.broadcast(&c.input().shape(), &mask.shape()));
        let source = if Dim::from(1).surely_at_most(source.numel()) {
            source
        } else {
            // An element is read even where the mask is false, so a source that may be empty gets one more.
            let is_enough = mask.apply("sum", args![]).le(source.numel());
            c.call_many("_assert_async.msg", args![is_enough, "the source is too short"]);
            source.apply("constant_pad_nd", args![[0, 1]])
        };
        let taken = (mask.flat().apply("cumsum", args![0]) - 1).at_least(0);
        mask.pick(source.index_select(0, taken).view(&mask.shape()), c.input())
    });
    table.composite(
        "aten._unsafe_masked_index_put_accumulate.default(Tensor self, Tensor mask, Tensor?[] indices, Tensor values) -> Tensor",
        |c| match c.input() {
            x if x.numel() == 0 => x,
            x => x.apply("index_put", args![clamped_indices(c, x), c.tensor("mask").pick(c.tensor("values"), 0), true]),
        },
    );
}

fn put_along<'c>(c: CompositeCall<'c>, values: Term<'c>, accumulate: bool) -> Term<'c> {
    let x = c.input().with_rank(1);
    let indices: Vec<Option<Term<'c>>> =
        [vec![None; x.axis(c.int("dim"))], vec![Some(c.tensor("index").flat())]].concat();
    x.apply("index_put", args![indices, values, accumulate]).view(&c.input().shape())
}

/// Gives the bags alone: the op's other results serve the backward pass and depend on PyTorch's fast paths.
fn embedding_bag(c: CompositeCall<'_>) -> Vec<Term<'_>> {
    let weight = c.input();
    let indices = c.tensor("indices");
    let offsets = c.tensor("offsets");
    let bags = offsets.size(0) - i64::from(c.flag("include_last_offset"));
    let bag_of = c.call("searchsorted.Tensor", args![offsets, c.arange(indices.size(0)), false, true]) - 1;
    // Padding goes to one more bag, which is dropped.
    let padding = c.has("padding_idx").then(|| c.int("padding_idx")).filter(|index| *index >= 0);
    let bag_of = padding.map_or(bag_of, |index| indices.eq(index).pick(&bags, bag_of));
    let rows = weight.index_select(0, indices).to(weight.dtype().arithmetic());
    let rows = c.optional("per_sample_weights").map_or(rows, |scale| rows * scale.unsqueeze(1));
    let zeros = c.full(&[&bags + 1, weight.size(1)], 0, rows.dtype());
    let sums = || zeros.apply("index_put", args![[bag_of], rows, true]);
    let pooled = match c.int("mode") {
        0 => sums(),
        1 => {
            let ones = c.full(&bag_of.shape(), 1, rows.dtype());
            let counts = zeros.select(1, 0).apply("index_put", args![[bag_of], ones, true]);
            sums() / counts.at_least(1).unsqueeze(1)
        }
        2 => {
            zeros.apply("scatter_reduce.two", args![0, bag_of.unsqueeze(1).expand(&rows.shape()), rows, "amax", false])
        }
        _ => c.invalid("unknown mode"),
    };
    vec![pooled.slice(0, 0, bags).to(weight.dtype())]
}
