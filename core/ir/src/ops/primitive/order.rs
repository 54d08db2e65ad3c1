//! Sorting and searching. NaN counts as larger than everything.

use std::cmp::Ordering;

use super::{Args, Kernel, Lanes, Table, kernel};
use crate::error::{ensure, unsupported};
use crate::graph::val::shapes_may_equal;
use crate::ops::axes;
use crate::{DType, Result, Scalar, TensorType, Val};

pub(super) fn register(table: &mut Table) {
    table
        .primitive(
            "aten.sort.default(Tensor self, int dim=-1, bool descending=False) -> (Tensor values, Tensor indices)",
            sort_shape,
            |args| by_class!(args.tensor("self")?.dtype, sort(args, "descending")),
        )
        .axes(axes::mixes_along_dim);
    table
        .primitive(
            "aten.topk.default(Tensor self, SymInt k, int dim=-1, bool largest=True, bool sorted=True) -> (Tensor values, Tensor indices)",
            sort_shape,
            |args| by_class!(args.tensor("self")?.dtype, sort(args, "largest")),
        )
        .axes(axes::mixes_along_dim);
    table.primitive(
        "aten.searchsorted.Tensor(Tensor sorted_sequence, Tensor self, *, bool out_int32=False, bool right=False, str? side=None, Tensor? sorter=None) -> Tensor",
        search_shape,
        |args| by_class!(args.tensor("self")?.dtype.promote(args.tensor("sorted_sequence")?.dtype), search(args)),
    );
}

fn compare<S: Scalar>(a: S, b: S) -> Ordering {
    a.partial_cmp(&b).unwrap_or(a.is_nan().cmp(&b.is_nan()))
}

fn sort_shape(args: &Args<'_>) -> Result<Val> {
    let source = args.tensor("self")?;
    let axis = args.axis("dim", source.rank())?;
    let mut shape = source.shape.to_vec();
    if let Some(size) = shape.get_mut(axis).filter(|_| args.has("k")) {
        let count = args.size("k")?;
        ensure!(!(&*size + 1).surely_at_most(&count), "there are no {count} largest among {size}");
        *size = count;
    }
    Ok([source.dtype, DType::I64].map(|dtype| TensorType::new(dtype, &shape)).into())
}

/// Always stable. With a `k`, only that many come out.
fn sort<S: Scalar>(args: &Args<'_>, descending: &str) -> Result<Kernel> {
    let lanes = Lanes::of(args)?;
    let descending = args.flag(descending)?;
    let kept = if args.has("k") && args.tensor("self")?.rank() > 0 { args.int("k")? as usize } else { lanes.length };
    let order = move |a: &(S, i64), b: &(S, i64)| {
        if descending { compare(b.0, a.0) } else { compare(a.0, b.0) }.then(a.1.cmp(&b.1))
    };
    let mut entries: Vec<(S, i64)> = Vec::with_capacity(lanes.length);
    kernel(move |inputs, outputs| {
        for (lane, start) in lanes.starts.positions().enumerate() {
            entries.clear();
            entries.extend(lanes.lane(start).map(|at| inputs[0].get::<S>(at)).zip(0..));
            if kept < entries.len() {
                entries.select_nth_unstable_by(kept, order);
            }
            entries[..kept].sort_unstable_by(order);
            let first = lane / lanes.step * kept * lanes.step + lane % lanes.step;
            for (at, (value, index)) in lanes.lane(first).zip(&entries[..kept]) {
                outputs[0].set(at, *value);
                outputs[1].set(at, *index);
            }
        }
        Ok(())
    })
}

fn search_shape(args: &Args<'_>) -> Result<Val> {
    let sorted = args.tensor("sorted_sequence")?;
    let values = args.tensor("self")?;
    if args.has("sorter") {
        return Err(unsupported!("`sorter` is not supported"));
    }
    let leading = |rank: usize| ..rank.saturating_sub(1);
    let same_rows = shapes_may_equal(&sorted.shape[leading(sorted.rank())], &values.shape[leading(values.rank())]);
    ensure!(sorted.rank() == 1 || sorted.rank() > 1 && same_rows, "{values} cannot be searched for in {sorted}");
    Ok(values.with_dtype(if args.flag("out_int32")? { DType::I32 } else { DType::I64 }).into())
}

fn search<S: Scalar>(args: &Args<'_>) -> Result<Kernel> {
    let takes_right = args.flag("right")? || args.string("side") == Some("right");
    kernel(move |inputs, outputs| {
        let sorted = inputs[0];
        let values = inputs[1];
        let length = sorted.shape[sorted.shape.len() - 1];
        let per_row = if sorted.shape.len() == 1 { values.numel() } else { values.shape[values.shape.len() - 1] };
        for at in 0..values.numel() {
            let mut low = 0;
            let mut high = length;
            while low < high {
                let middle = low.midpoint(high);
                let order = compare(sorted.get::<S>(at / per_row * length + middle), values.get(at));
                if order.is_lt() || takes_right && order.is_eq() { low = middle + 1 } else { high = middle }
            }
            outputs[0].set(at, low as i64);
        }
        Ok(())
    })
}
