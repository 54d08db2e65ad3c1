//! Sorting and searching. NaN counts as larger than everything.

use super::{Args, Kernel, Lanes, Table, kernel};
use crate::error::{ensure, unsupported};
use crate::graph::val::shapes_may_equal;
use crate::ops::axes;
use crate::{DType, Result, Scalar, TensorRef, TensorType, Val};

pub(super) fn register(table: &mut Table) {
    table
        .primitive(
            "aten.sort.default(Tensor self, int dim=-1, bool descending=False) -> (Tensor values, Tensor indices)",
            sort_shape,
            |args| sort(args, "descending"),
        )
        .axes(axes::mixes_along_dim);
    table
        .primitive(
            "aten.topk.default(Tensor self, SymInt k, int dim=-1, bool largest=True, bool sorted=True) -> (Tensor values, Tensor indices)",
            sort_shape,
            |args| sort(args, "largest"),
        )
        .axes(axes::mixes_along_dim);
    table.primitive(
        "aten.searchsorted.Tensor(Tensor sorted_sequence, Tensor self, *, bool out_int32=False, bool right=False, str? side=None, Tensor? sorter=None) -> Tensor",
        search_shape,
        search,
    );
}

/// Gives integers that are in the order of a tensor's elements. For a dtype of up to four bytes they fit 32 bits.
#[derive(Clone, Copy)]
struct Keys(DType);

impl Keys {
    #[inline(always)]
    fn at(self, tensor: TensorRef<'_>, position: usize) -> i64 {
        // Adding zero makes the two zeros one, and the bits of a negative float count the wrong way.
        match self.0 {
            DType::F64 => {
                let value = tensor.get::<f64>(position) + 0.0;
                let bits = value.to_bits() as i64;
                if value.is_nan() { i64::MAX } else { bits ^ (bits >> 63 & i64::MAX) }
            }
            DType::F32 | DType::F16 | DType::BF16 => Keys::of_f32(tensor.get::<f64>(position) as f32).into(),
            _ => tensor.get(position),
        }
    }

    #[inline(always)]
    fn of_f32(value: f32) -> i32 {
        let bits = (value + 0.0).to_bits() as i32;
        if value.is_nan() { i32::MAX } else { bits ^ (bits >> 31 & i32::MAX) }
    }
}

/// A key and an index in one integer, which sorts faster than a pair.
trait Entry: Copy + Ord + Send + 'static {
    const GREATEST: Self;
    fn new(key: i64, index: usize) -> Self;
    fn key(self) -> i64;
    fn index(self) -> usize;
}

macro_rules! entry {
    ($type:ty, $half:ty) => {
        impl Entry for $type {
            const GREATEST: $type = <$type>::MAX;

            fn new(key: i64, index: usize) -> $type {
                <$type>::from(key) << <$half>::BITS | index as $type
            }

            fn key(self) -> i64 {
                (self >> <$half>::BITS) as i64
            }

            fn index(self) -> usize {
                self as $half as usize
            }
        }
    };
}
entry!(i64, u32);
entry!(i128, u64);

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
fn sort(args: &Args<'_>, descending: &str) -> Result<Kernel> {
    let fits_halves = args.tensor("self")?.dtype.size() <= 4 && Lanes::of(args)?.length < u32::MAX as usize;
    if fits_halves { sort_as::<i64>(args, descending) } else { sort_as::<i128>(args, descending) }
}

/// So many elements are looked at together, in vectors, to see whether any can be among the best.
const GLANCE: usize = 16;

/// Whether any of the values has a key below `bar`, once `flip` has turned it. It does not stop at the first, so that
/// it runs in vectors.
#[inline(always)]
fn has_key_below(values: &[f32], flip: i32, bar: i32) -> bool {
    let keys = values.iter().map(|value| Keys::of_f32(*value) ^ flip);
    keys.fold(false, |any, key| any | (key < bar))
}

fn sort_as<E: Entry>(args: &Args<'_>, descending: &str) -> Result<Kernel> {
    let lanes = Lanes::of(args)?;
    let keys = Keys(args.tensor("self")?.dtype);
    let flip = -i64::from(args.flag(descending)?);
    let kept = if args.has("k") && args.tensor("self")?.rank() > 0 { args.int("k")? as usize } else { lanes.length };
    // Whenever this many have gathered, all but the best go, and then few of the rest need be looked at twice.
    let room = 2 * kept + 2;
    let has_dense_f32 = keys.0 == DType::F32 && lanes.step == 1;
    let mut entries: Vec<E> = Vec::with_capacity(lanes.length.min(room));
    kernel(move |inputs, outputs| {
        let source = inputs[0];
        for (lane, start) in lanes.starts.positions().enumerate() {
            let mut bar = E::GREATEST;
            entries.clear();
            for first in (0..lanes.length).step_by(GLANCE) {
                let indices = first..lanes.length.min(first + GLANCE);
                if has_dense_f32 && bar != E::GREATEST {
                    let values = &source.as_slice::<f32>()[start..][indices.clone()];
                    if !has_key_below(values, flip as i32, bar.key() as i32) {
                        continue;
                    }
                }
                for index in indices {
                    let entry = E::new(keys.at(source, start + index * lanes.step) ^ flip, index);
                    if entry < bar {
                        entries.push(entry);
                        if entries.len() == room {
                            bar = *entries.select_nth_unstable(kept - 1).1;
                            entries.truncate(kept);
                        }
                    }
                }
            }
            if kept < entries.len() {
                entries.select_nth_unstable(kept);
            }
            entries[..kept].sort_unstable();
            let first = lane / lanes.step * kept * lanes.step + lane % lanes.step;
            for (at, entry) in lanes.lane(first).zip(&entries[..kept]) {
                outputs[0].copy_run(at, source, start + entry.index() * lanes.step, 1);
                outputs[1].set(at, entry.index() as i64);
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

fn search(args: &Args<'_>) -> Result<Kernel> {
    let is_float = args.tensor("self")?.dtype.is_float() || args.tensor("sorted_sequence")?.dtype.is_float();
    if is_float { search_as::<f64>(args) } else { search_as::<i64>(args) }
}

/// So many searches go in step, so that none waits for its own last comparison.
const SEARCHES: usize = 16;

fn search_as<S: Scalar>(args: &Args<'_>) -> Result<Kernel> {
    let takes_right = args.flag("right")? || args.string("side") == Some("right");
    let is_before = |a: S, b: S| (a < b) | (b.is_nan() & !a.is_nan());
    kernel(move |inputs, outputs| {
        let sorted = inputs[0];
        let values = inputs[1];
        let length = sorted.shape[sorted.shape.len() - 1];
        let per_row = if sorted.shape.len() == 1 { values.numel() } else { values.shape[values.shape.len() - 1] };
        for (row, row_start) in (0..values.numel()).step_by(per_row.max(1)).enumerate() {
            for first in (0..per_row).step_by(SEARCHES) {
                let positions = row_start + first..row_start + per_row.min(first + SEARCHES);
                let mut lows = [0; SEARCHES];
                let mut count = length;
                while count > 0 {
                    for (low, at) in lows.iter_mut().zip(positions.clone()) {
                        let value = values.get::<S>(at);
                        let other = sorted.get::<S>(row * length + *low + count / 2);
                        let is_past = if takes_right { !is_before(value, other) } else { is_before(other, value) };
                        *low += std::hint::select_unpredictable(is_past, count - count / 2, 0);
                    }
                    count /= 2;
                }
                positions.zip(lows).for_each(|(at, low)| outputs[0].set(at, low as i64));
            }
        }
        Ok(())
    })
}
