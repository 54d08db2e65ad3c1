//! NumPy's advanced indexing, by integer tensors and by masks.

use std::ops::Range;

use super::sizes::{count_true, list_true};
use super::{Args, Kernel, Table, as_i64, checked_index, kernel, like_self};
use crate::error::{ensure, invalid};
use crate::graph::val::shapes_may_equal;
use crate::ops::FreshSizes;
use crate::ops::promotion::broadcast;
use crate::{DType, Dim, Element, NodeId, Result, Scalar, Strided, TensorRef, TensorType, Val, by_element};

pub(super) fn register(table: &mut Table) {
    table.measured(
        "aten.index.Tensor(Tensor self, Tensor?[] indices) -> Tensor",
        index_shape,
        |inputs| mask_count(&inputs[1..]) as i64,
        index,
    );
    table.update(
        "aten.index_put.default(Tensor self, Tensor?[] indices, Tensor values, bool accumulate=False) -> Tensor",
        index_put_shape,
        written,
        |args| by_element!(args.tensor("self")?.dtype, index_put(args)),
    );
}

fn is_mask(dtype: DType) -> bool {
    matches!(dtype, DType::Bool | DType::U8)
}

/// The number of positions that some masks select together. A mask that selects one broadcasts.
fn mask_count(indices: &[TensorRef<'_>]) -> usize {
    let masks = indices.iter().filter(|index| is_mask(index.dtype));
    masks.map(|mask| count_true(*mask)).find(|count| *count != 1).unwrap_or(1)
}

/// Which dims the index tensors consume, and where the others go in the result.
#[non_exhaustive]
pub struct Indexing {
    /// Each index tensor with the dims that it consumes.
    pub indices: Vec<(NodeId, Range<usize>)>,
    /// The dims that come before the indices' in the result.
    pub before: Vec<usize>,
    /// Those that come after.
    pub after: Vec<usize>,
    /// Whether an index is a mask.
    pub has_mask: bool,
    /// The broadcast shape of the integer indices.
    pub shape: Vec<Dim>,
}

impl Indexing {
    /// Reads a call of `aten.index` or `aten.index_put`.
    pub fn of(args: &Args<'_>) -> Result<Indexing> {
        let source = args.tensor("self")?;
        let mut indices = Vec::new();
        let mut shape = Vec::new();
        let mut has_mask = false;
        let mut axis = 0;
        for item in args.list("indices") {
            let index = item.as_operand().map(|id| args.type_of(id)).transpose()?;
            let axes = axis..axis + index.filter(|index| is_mask(index.dtype)).map_or(1, TensorType::rank);
            ensure!(axes.end <= source.rank(), "there are too many indices for {source}");
            axis = axes.end;
            let Some(id) = item.as_operand() else { continue };
            let Some(index) = index else { continue };
            if is_mask(index.dtype) {
                ensure!(
                    shapes_may_equal(&index.shape, &source.shape[axes.clone()]),
                    "the mask {index} does not fit {source}"
                );
                has_mask = true;
            } else {
                ensure!(!index.dtype.is_float(), "indices cannot be {}", index.dtype);
                shape = broadcast(&shape, &index.shape)?;
            }
            indices.push((id, axes));
        }
        let adjacent = indices.windows(2).all(|pair| pair[0].1.end == pair[1].1.start);
        let first = indices.first().filter(|_| adjacent).map_or(0, |(_, axes)| axes.start);
        let after =
            (first..source.rank()).filter(|axis| !indices.iter().any(|(_, axes)| axes.contains(axis))).collect();
        Ok(Indexing { indices, before: (0..first).collect(), after, has_mask, shape })
    }
}

fn index_shape(args: &Args<'_>, fresh: &mut FreshSizes) -> Result<Val> {
    let source = args.tensor("self")?;
    let pattern = Indexing::of(args)?;
    let selected = if pattern.has_mask { broadcast(&pattern.shape, &[fresh.take(0)])? } else { pattern.shape };
    let sizes = |axes: &[usize]| axes.iter().map(|&axis| source.shape[axis].clone()).collect::<Vec<_>>();
    Ok(TensorType::new(source.dtype, [sizes(&pattern.before), selected, sizes(&pattern.after)].concat()).into())
}

fn index_put_shape(args: &Args<'_>) -> Result<Val> {
    Indexing::of(args)?;
    args.tensor("values")?;
    like_self(args)
}

/// The positions that a pattern selects in a tensor, worked out anew for each call.
struct Selection {
    pattern: Indexing,
    source: Strided,
    before: Strided,
    after: Strided,
    /// `after` as runs of adjacent elements: where they start, and their length.
    runs: (Vec<usize>, usize),
    integer_shape: Vec<usize>,
    /// The broadcast shape of all the indices; the strides are those of the index being read.
    walk: Strided,
    offsets: Vec<usize>,
    /// What the index being read comes to, if it is a mask or is not of i64.
    spare: Vec<i64>,
}

impl Selection {
    fn new(args: &Args<'_>) -> Result<Selection> {
        let pattern = Indexing::of(args)?;
        let source = Strided::contiguous(&args.shape("self")?);
        let before = source.permuted(&pattern.before);
        let after = source.permuted(&pattern.after);
        let (starts, run) = after.runs(1);
        let runs = (starts.collect(), run);
        let integer_shape = crate::Sizes::new().shape(&pattern.shape)?;
        let walk = Strided::contiguous(&[]);
        Ok(Selection {
            pattern,
            source,
            before,
            after,
            runs,
            integer_shape,
            walk,
            offsets: Vec::new(),
            spare: Vec::new(),
        })
    }

    fn resolve(&mut self, inputs: &[TensorRef<'_>]) -> Result<()> {
        self.walk.shape.clone_from(&self.integer_shape);
        if self.pattern.has_mask {
            let count = mask_count(&inputs[1..=self.pattern.indices.len()]);
            let last = self.walk.shape.pop().filter(|last| *last != 1);
            self.walk.shape.push(last.unwrap_or(count));
        }
        self.offsets.clear();
        self.offsets.resize(self.walk.numel(), 0);
        for (id, axes) in &self.pattern.indices {
            let index = inputs[id.index()];
            let stride = self.source.strides[..axes.end].last().copied().unwrap_or(0);
            let (positions, size) = if is_mask(index.dtype) {
                list_true(index, &mut self.spare);
                broadcast_strides(&mut self.walk, &[self.spare.len()])?;
                (&self.spare[..], index.numel())
            } else {
                broadcast_strides(&mut self.walk, index.shape)?;
                (as_i64(index, &mut self.spare), self.source.shape[axes.start])
            };
            let add = |(sum, position): (&mut usize, &i64)| {
                checked_index(*position, size, true).map(|at| *sum += at * stride)
            };
            match positions.len() == self.offsets.len() {
                true => self.offsets.iter_mut().zip(positions).try_for_each(add)?,
                false => {
                    self.offsets.iter_mut().zip(self.walk.positions().map(|at| &positions[at])).try_for_each(add)?
                }
            }
        }
        Ok(())
    }

    /// Copies what is selected, if the runs are single elements. `copy_run` would look at the dtype for each, which
    /// takes as long as the copy.
    fn read_elements<T: Copy>(&self, source: &[T], target: &mut [T]) {
        self.for_each_run(|from, to, _| target[to] = source[from]);
    }

    /// Visits the start of each run in order, with the number of elements that came before it and its length.
    #[inline(always)]
    fn for_each_run(&self, mut visit: impl FnMut(usize, usize, usize)) {
        let mut done = 0;
        let (starts, run) = (&self.runs.0[..], self.runs.1);
        for before in self.before.positions().filter(|_| self.after.numel() > 0) {
            if (starts, run) == (&[0], 1) {
                for offset in &self.offsets {
                    visit(before + offset, done, 1);
                    done += 1;
                }
                continue;
            }
            for offset in &self.offsets {
                for after in starts {
                    visit(before + offset + after, done, run);
                    done += run;
                }
            }
        }
    }
}

/// Sets the strides with which a contiguous tensor of `shape` fills the shape of `layout`, without allocating.
fn broadcast_strides(layout: &mut Strided, shape: &[usize]) -> Result<()> {
    layout.strides.clear();
    layout.strides.resize(layout.shape.len(), 0);
    let mut dense = 1;
    for (from_end, &size) in shape.iter().rev().enumerate().filter(|(_, size)| **size != 1) {
        let axis = layout.shape.len().checked_sub(from_end + 1).filter(|axis| layout.shape[*axis] == size);
        layout.strides
            [axis.ok_or_else(|| invalid!("the shape {shape:?} does not broadcast to {:?}", layout.shape))?] = dense;
        dense *= size;
    }
    Ok(())
}

fn index(args: &Args<'_>) -> Result<Kernel> {
    let mut selection = Selection::new(args)?;
    kernel(move |inputs, outputs| {
        selection.resolve(inputs)?;
        match (selection.runs.1, inputs[0].dtype.size()) {
            (1, 4) => selection.read_elements::<u32>(inputs[0].as_slice(), outputs[0].as_mut_slice()),
            (1, 8) => selection.read_elements::<u64>(inputs[0].as_slice(), outputs[0].as_mut_slice()),
            _ => selection.for_each_run(|from, to, run| outputs[0].copy_run(to, inputs[0], from, run)),
        }
        Ok(())
    })
}

fn written(args: &Args<'_>) -> Result<crate::ops::Written> {
    let mut selection = Selection::new(args)?;
    Ok(Box::new(move |inputs, visit| {
        selection.resolve(inputs).map(|()| selection.for_each_run(|start, _, run| visit(start..start + run)))
    }))
}

/// It checks every index before it writes.
fn index_put<T: Element>(args: &Args<'_>) -> Result<Kernel> {
    let mut selection = Selection::new(args)?;
    let accumulates = args.flag("accumulate")?;
    let mut spread = Strided::contiguous(&[]);
    kernel(move |inputs, outputs| {
        selection.resolve(inputs)?;
        let values = inputs[inputs.len() - 1];
        let output = &mut outputs[0];
        spread.shape.clear();
        spread.shape.extend([&selection.before, &selection.walk, &selection.after].iter().flat_map(|part| &part.shape));
        broadcast_strides(&mut spread, values.shape)?;
        if !inputs[0].bytes.is_empty() {
            output.bytes.copy_from_slice(inputs[0].bytes);
        }
        let is_alike = values.dtype == output.dtype;
        if is_alike && !accumulates && values.numel() == spread.numel() {
            selection.for_each_run(|to, from, run| output.copy_run(to, values, from, run));
        } else if is_alike && values.numel() == spread.numel() {
            let (sums, terms) = (output.as_mut_slice::<T>(), values.as_slice::<T>());
            let add = |sum: &mut T, term: &T| *sum = T::narrow(sum.widen().plus(term.widen()));
            match selection.runs.1 {
                1 => selection.for_each_run(|to, from, _| add(&mut sums[to], &terms[from])),
                _ => selection.for_each_run(|to, from, run| {
                    sums[to..to + run].iter_mut().zip(&terms[from..]).for_each(|(sum, term)| add(sum, term))
                }),
            }
        } else if is_alike && !accumulates && values.numel() == 1 {
            let (targets, value) = (output.as_mut_slice::<T>(), values.as_slice::<T>()[0]);
            match selection.runs.1 {
                1 => selection.for_each_run(|to, _, _| targets[to] = value),
                _ => selection.for_each_run(|to, _, run| targets[to..to + run].fill(value)),
            }
        } else {
            let mut sources = spread.positions();
            selection.for_each_run(|start, _, run| {
                for (to, from) in (start..start + run).zip(&mut sources) {
                    let value = values.get::<T::Wide>(from);
                    output.set(to, if accumulates { value.plus(output.as_ref().get(to)) } else { value });
                }
            });
        }
        Ok(())
    })
}
