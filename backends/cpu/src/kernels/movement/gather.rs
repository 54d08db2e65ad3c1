//! Selection by index.

use std::ops::Range;
use std::slice::{from_raw_parts, from_raw_parts_mut};

use depute_ir::{Error, Result, TensorRef};

use super::copy::Move;
use crate::fused::PANEL;
use crate::kernels::walk::Grid;
use crate::kernels::{Buffers, CpuKernel, Machine, PlannedTensor};

/// A contiguous vector of integers, each of which must be below `count`.
pub struct Indices {
    value: PlannedTensor,
    count: usize,
    /// What is added to a negative one.
    wrap: i64,
    pub(in crate::kernels) checked: Vec<usize>,
}

impl Indices {
    pub fn new(value: PlannedTensor, count: usize) -> Indices {
        Indices { checked: vec![0; value.layout.numel()], value, count, wrap: 0 }
    }

    pub fn counting_from_the_end(self) -> Indices {
        Indices { wrap: self.count as i64, ..self }
    }

    pub(in crate::kernels) unsafe fn check(&mut self, memory: Buffers<'_>) -> Result<()> {
        // SAFETY: the value is contiguous, and nothing writes to it meanwhile.
        let bytes = unsafe {
            std::slice::from_raw_parts(memory.first(&self.value), self.checked.len() * self.value.dtype.size())
        };
        let given = TensorRef { dtype: self.value.dtype, shape: &[], bytes };
        for (at, checked) in self.checked.iter_mut().enumerate() {
            let index = given.get::<i64>(at);
            let count = self.count;
            let position = if index < 0 { index + self.wrap } else { index };
            let inside = usize::try_from(position).ok().filter(|position| *position < count);
            *checked = inside
                .ok_or_else(|| Error::Invalid(format!("index {index} is out of range for a dim of size {count}")))?;
        }
        Ok(())
    }
}

/// `index_select` on a source that is `[outer, selected, inner]`, into a contiguous output.
pub struct Gather {
    source: PlannedTensor,
    indices: Indices,
    output: PlannedTensor,
    stretches: Vec<Range<usize>>,
}

/// Cuts the indices into stretches that rise or fall by ones, as those of a flip or of padding do. False if they
/// are too short to be worth it.
fn find_stretches(picks: &[usize], stretches: &mut Vec<Range<usize>>) -> bool {
    stretches.clear();
    let mut start = 0;
    while start < picks.len() {
        let length = |step: isize| {
            picks[start..].windows(2).take_while(|pair| pair[0].wrapping_add_signed(step) == pair[1]).count()
        };
        let end = start + length(1).max(length(-1)) + 1;
        stretches.push(start..end);
        if stretches.len() * 8 > picks.len() {
            return false;
        }
        start = end;
    }
    true
}

#[inline(always)]
fn copy_stretches(stretches: &[Range<usize>], picks: &[usize], from: &[u32], to: &mut [u32]) {
    for stretch in stretches {
        let (first, last) = (picks[stretch.start], picks[stretch.end - 1]);
        match &mut to[stretch.clone()] {
            [only] => *only = from[first],
            rising if first < last => rising.copy_from_slice(&from[first..=last]),
            falling => falling.iter_mut().zip(from[last..=first].iter().rev()).for_each(|(to, from)| *to = *from),
        }
    }
}

impl Gather {
    pub fn new(source: PlannedTensor, indices: PlannedTensor, output: PlannedTensor) -> Gather {
        let stretches = Vec::with_capacity(if source.shape()[2] == 1 { indices.layout.numel() } else { 0 });
        Gather { indices: Indices::new(indices, source.shape()[1]), source, output, stretches }
    }
}

impl CpuKernel for Gather {
    unsafe fn run(&mut self, machine: &Machine<'_>) -> Result<()> {
        // SAFETY: the caller answers for the machine.
        unsafe { self.indices.check(machine.memory)? };
        let picks = &self.indices.checked;
        let inner = self.source.shape()[2];
        let dtype = self.source.dtype;
        let strides = self.source.strides();
        if (inner, dtype.size()) == (1, 4) {
            let has_stretches = strides[1] == 1 && find_stretches(picks, &mut self.stretches);
            machine.for_ranges(self.source.shape()[0], picks.len(), |task, rows| {
                let source = task.memory.first::<u32>(&self.source);
                let output = task.memory.first::<u32>(&self.output);
                for row in rows {
                    let from = source.wrapping_add(row * strides[0]);
                    let to = output.wrapping_add(row * picks.len());
                    let step = strides[1];
                    if has_stretches {
                        // SAFETY: as below, and the source's row is dense.
                        let (from, to) =
                            unsafe { (from_raw_parts(from, self.indices.count), from_raw_parts_mut(to, picks.len())) };
                        task.instructions.vectorized(
                            #[inline(always)]
                            || copy_stretches(&self.stretches, picks, from, to),
                        );
                        continue;
                    }
                    // SAFETY: the indices have been checked, and the output's row is this task's alone.
                    picks.iter().enumerate().for_each(|(at, pick)| unsafe { *to.add(at) = *from.add(pick * step) });
                }
            });
            return Ok(());
        }
        machine.for_ranges(self.source.shape()[0] * picks.len(), inner, |task, rows| {
            let source =
                Grid { first: task.memory.first(&self.source), dtype, row_stride: 1, column_stride: strides[2] };
            let output = Grid { first: task.memory.first(&self.output), dtype, row_stride: inner, column_stride: 1 };
            let mut outer = rows.start / picks.len();
            let mut pick = rows.start % picks.len();
            for row in rows {
                let from = source.from(outer * strides[0] + picks[pick] * strides[1], 0);
                let to = output.from(row, 0);
                // SAFETY: the index has been checked, and the output's row is this task's alone.
                unsafe { task.instructions.run(&Move { from, to, rows: 1, columns: inner }) };
                (outer, pick) = if pick + 1 < picks.len() { (outer, pick + 1) } else { (outer + 1, 0) };
            }
        });
        Ok(())
    }
}

/// Columns of a packed matrix, as the rows of a contiguous output.
pub struct Lookup {
    packed: PlannedTensor,
    indices: Indices,
    output: PlannedTensor,
}

impl Lookup {
    /// `packed` is contiguous and has at least `count` columns.
    pub fn new(packed: PlannedTensor, count: usize, indices: PlannedTensor, output: PlannedTensor) -> Lookup {
        Lookup { packed, indices: Indices::new(indices, count), output }
    }
}

impl CpuKernel for Lookup {
    unsafe fn run(&mut self, machine: &Machine<'_>) -> Result<()> {
        // SAFETY: the caller answers for the machine.
        unsafe { self.indices.check(machine.memory)? };
        let length = self.packed.shape()[2];
        let dtype = self.packed.dtype;
        machine.for_ranges(self.indices.checked.len(), length * PANEL, |task, rows| {
            let source = Grid { first: task.memory.first(&self.packed), dtype, row_stride: 1, column_stride: PANEL };
            let output = Grid { first: task.memory.first(&self.output), dtype, row_stride: length, column_stride: 1 };
            for row in rows {
                let column = self.indices.checked[row];
                let from = source.from(column / PANEL * length * PANEL + column % PANEL, 0);
                // SAFETY: the index has been checked, and the output's row is this task's alone.
                unsafe { task.instructions.run(&Move { from, to: output.from(row, 0), rows: 1, columns: length }) }
            }
        });
        Ok(())
    }
}
