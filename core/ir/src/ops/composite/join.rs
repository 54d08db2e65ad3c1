//! Ops that join, repeat or rearrange whole tensors.

use super::shape::at_least;
use super::{CompositeCall, Table, Term};
use crate::{Arg, DType, Dim, args};

pub(super) fn register(table: &mut Table) {
    table.synonym("aten.concat.default(Tensor[] tensors, int dim=0) -> Tensor", "cat");
    table.synonym("aten.concatenate.default(Tensor[] tensors, int dim=0) -> Tensor", "cat");
    table.composite("aten.stack.default(Tensor[] tensors, int dim=0) -> Tensor", |c| {
        c.stack(c.tensors("tensors"), c.int("dim"))
    });
    table.composites(
        &["aten.vstack.default(Tensor[] tensors) -> Tensor", "aten.row_stack.default(Tensor[] tensors) -> Tensor"],
        |c| joined(c, 0, |x| at_least(x, 2)),
    );
    table.composite("aten.dstack.default(Tensor[] tensors) -> Tensor", |c| joined(c, 2, |x| at_least(x, 3)));
    table.composite("aten.hstack.default(Tensor[] tensors) -> Tensor", |c| {
        joined(c, i64::from(c.tensors("tensors").first().is_some_and(|x| x.rank() > 1)), |x| at_least(x, 1))
    });
    table.composite("aten.column_stack.default(Tensor[] tensors) -> Tensor", |c| {
        joined(c, 1, |x| if x.rank() < 2 { x.along(0, 2) } else { x })
    });
    table.composite("aten.block_diag.default(Tensor[] tensors) -> Tensor", block_diagonal);
    table.composite("aten._chunk_cat.default(Tensor[] tensors, int dim, int num_chunks) -> Tensor", |c| {
        let tensors = c.tensors("tensors");
        let chunks = c.size("num_chunks");
        let axis = tensors.first().map_or(0, |first| first.axis(c.int("dim")));
        let parts = tensors.into_iter().map(|x| {
            let padded = super::padding::pad_axis(
                x,
                axis as i64,
                &0.into(),
                &(x.size(axis as i64) * -1).modulo(&chunks),
                &0.into(),
            );
            padded.unflatten(axis as i64, &[chunks.clone(), (-1).into()]).flatten(axis + 1, usize::MAX)
        });
        c.cat(parts.collect(), axis as i64 + 1)
    });
    table.composite("aten.repeat.default(Tensor self, SymInt[] repeats) -> Tensor", |c| {
        tile(c.input(), c.sizes("repeats"))
    });
    table.composite("aten.tile.default(Tensor self, SymInt[] dims) -> Tensor", |c| tile(c.input(), c.sizes("dims")));
    repeat_interleave(table);
    table.composite("aten.flip.default(Tensor self, int[] dims) -> Tensor", |c| {
        c.ints("dims").into_iter().filter(|_| c.input().rank() > 0).fold(c.input(), |x, axis| {
            x.index_select(axis, c.call("arange.start_step", args![x.size(axis) - 1, -1, -1]))
        })
    });
    table.composite("aten.fliplr.default(Tensor self) -> Tensor", |c| flip(c.input(), &[1]));
    table.composite("aten.flipud.default(Tensor self) -> Tensor", |c| flip(c.input(), &[0]));
    table.composite("aten.rot90.default(Tensor self, int k=1, int[] dims=[0, 1]) -> Tensor", |c| {
        match (c.int("k").rem_euclid(4), &c.ints("dims")[..]) {
            (0, _) => c.input(),
            (1, &[a, b]) => flip(c.input(), &[b]).transpose(a, b),
            (2, &[a, b]) => flip(c.input(), &[a, b]),
            (3, &[a, b]) => flip(c.input(), &[a]).transpose(a, b),
            _ => c.invalid("a rotation takes two dims"),
        }
    });
    table.composite("aten.roll.default(Tensor self, SymInt[1] shifts, int[1] dims=[]) -> Tensor", |c| {
        match c.ints("dims") {
            axes if axes.is_empty() => {
                c.sizes("shifts").iter().fold(c.input().flat(), |x, shift| roll(x, 0, shift)).view(&c.input().shape())
            }
            axes => axes.into_iter().zip(c.sizes("shifts")).fold(c.input(), |x, (axis, shift)| roll(x, axis, &shift)),
        }
    });
    shuffles(table);
}

fn joined<'c>(c: CompositeCall<'c>, axis: i64, prepare: fn(Term<'c>) -> Term<'c>) -> Term<'c> {
    c.cat(c.tensors("tensors").into_iter().map(prepare).collect(), axis)
}

pub(super) fn flip<'c>(x: Term<'c>, axes: &[i64]) -> Term<'c> {
    x.apply("flip", args![axes])
}

pub(super) fn roll<'c>(x: Term<'c>, axis: i64, shift: &Dim) -> Term<'c> {
    if x.numel() == 0 || x.rank() == 0 {
        return x;
    }
    let size = x.size(axis);
    let cut = (&size - shift).modulo(&size);
    x.c.cat(vec![x.slice(axis, &cut, &size), x.slice(axis, 0, cut)], axis).view(&x.shape())
}

fn block_diagonal(c: CompositeCall<'_>) -> Term<'_> {
    let blocks: Vec<Term<'_>> = c.tensors("tensors").into_iter().map(|block| block.with_rank(2)).collect();
    let width = blocks.iter().fold(Dim::from(0), |sum, block| sum + block.size(1));
    let mut left = Dim::from(0);
    let rows = blocks.into_iter().map(|block| {
        left = &left + block.size(1);
        block.apply("constant_pad_nd", args![[&left - block.size(1), &width - &left]])
    });
    c.cat(rows.collect(), 0)
}

fn tile(x: Term<'_>, mut times: Vec<Dim>) -> Term<'_> {
    times.splice(..0, vec![1.into(); x.rank().saturating_sub(times.len())]);
    let shape = x.with_rank(times.len()).shape();
    let pairs = || times.iter().zip(shape.iter());
    let spaced: Vec<Dim> = pairs().flat_map(|(_, size)| [1.into(), size.clone()]).collect();
    let repeated: Vec<Dim> = pairs().flat_map(|(times, size)| [times.clone(), size.clone()]).collect();
    x.view(&spaced).expand(&repeated).view(&pairs().map(|(times, size)| times * size).collect::<Vec<_>>())
}

/// Repeats each slice along a dim `times` times in a row.
pub(super) fn interleave<'c>(x: Term<'c>, axis: i64, times: &Dim) -> Term<'c> {
    let axis = x.axis(axis);
    let spaced = x.unsqueeze(axis as i64 + 1);
    spaced.expand(&spaced.shape_with(axis as i64 + 1, std::slice::from_ref(times))).flatten(axis, axis + 2)
}

fn repeat_interleave(table: &mut Table) {
    fn source(c: CompositeCall<'_>) -> (Term<'_>, i64) {
        if c.has("dim") { (c.input(), c.int("dim")) } else { (c.input().flat(), 0) }
    }
    table.composite(
        "aten.repeat_interleave.self_int(Tensor self, SymInt repeats, int? dim=None, *, SymInt? output_size=None) -> Tensor",
        |c| interleave(source(c).0, source(c).1, &c.size("repeats")),
    );
    table.composite(
        "aten.repeat_interleave.self_Tensor(Tensor self, Tensor repeats, int? dim=None, *, SymInt? output_size=None) -> Tensor",
        |c| {
            let (x, axis) = source(c);
            let repeats = c.tensor("repeats").flat().expand(&[x.size(axis)]);
            x.index_select(axis, repeats.apply("repeat_interleave.Tensor", args![c.arg("output_size")]))
        },
    );
    table.composite("aten.repeat_interleave.Tensor(Tensor repeats, *, SymInt? output_size=None) -> Tensor", |c| {
        let repeats = c.input();
        let total = if c.has("output_size") { c.size("output_size") } else { c.item(repeats.sum(&[0], false)) };
        let found = repeats
            .apply("cumsum", args![0])
            .apply("searchsorted.Tensor", vec![c.arange(total).into(), false.into(), Arg::Bool(true)]);
        found.to(if repeats.dtype() == DType::I32 { DType::I32 } else { DType::I64 })
    });
}

fn shuffles(table: &mut Table) {
    table.composites(
        &[
            "aten.channel_shuffle.default(Tensor self, SymInt groups) -> Tensor",
            "aten.native_channel_shuffle.default(Tensor self, SymInt groups) -> Tensor",
        ],
        |c| {
            let x = c.input();
            let groups = c.size("groups");
            x.unflatten(1, &[groups.clone(), x.size(1).floor_div(groups)]).transpose(1, 2).view(&x.shape())
        },
    );
    table.composite("aten.pixel_shuffle.default(Tensor self, int upscale_factor) -> Tensor", |c| {
        let x = c.input();
        let r = c.size("upscale_factor");
        let channels = x.size(-3).floor_div(&r * &r);
        let h = x.size(-2);
        let w = x.size(-1);
        rearrange_images(x, [&channels, &r, &r, &h, &w], [0, 3, 1, 4, 2], [channels.clone(), &h * &r, &w * &r])
    });
    table.composite("aten.pixel_unshuffle.default(Tensor self, int downscale_factor) -> Tensor", |c| {
        let x = c.input();
        let r = c.size("downscale_factor");
        let channels = x.size(-3);
        let h = x.size(-2).floor_div(&r);
        let w = x.size(-1).floor_div(&r);
        rearrange_images(x, [&channels, &h, &r, &w, &r], [0, 2, 4, 1, 3], [&channels * &r * &r, h.clone(), w.clone()])
    });
}

/// Splits the last three dims into five, permutes those and merges them again.
fn rearrange_images<'c>(x: Term<'c>, split: [&Dim; 5], order: [usize; 5], merged: [Dim; 3]) -> Term<'c> {
    let batch = x.sizes(0, x.rank().saturating_sub(3));
    let axes: Vec<usize> = (0..batch.len()).chain(order.map(|axis| axis + batch.len())).collect();
    x.view(&[&batch[..], &split.map(Dim::clone)].concat()).permute(&axes).view(&[&batch[..], &merged].concat())
}
