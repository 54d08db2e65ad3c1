//! Selection by index.

use depute_ir::{Error, Result, TensorRef};

use super::copy::Move;
use crate::fused::PANEL;
use crate::kernels::walk::Grid;
use crate::kernels::{Buffers, CpuKernel, Machine, PlannedTensor};

/// A contiguous vector of integers, each of which must be below `count`.
pub struct Indices {
    value: PlannedTensor,
    count: usize,
    pub(in crate::kernels) checked: Vec<usize>,
}

impl Indices {
    pub fn new(value: PlannedTensor, count: usize) -> Indices {
        Indices { checked: vec![0; value.layout.numel()], value, count }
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
            let inside = usize::try_from(index).ok().filter(|index| *index < count);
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
}

impl Gather {
    pub fn new(source: PlannedTensor, indices: PlannedTensor, output: PlannedTensor) -> Gather {
        Gather { indices: Indices::new(indices, source.shape()[1]), source, output }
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
            machine.for_ranges(self.source.shape()[0], picks.len(), |task, rows| {
                let source = task.memory.first::<u32>(&self.source);
                let output = task.memory.first::<u32>(&self.output);
                for row in rows {
                    let from = source.wrapping_add(row * strides[0]);
                    let to = output.wrapping_add(row * picks.len());
                    let step = strides[1];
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
