//! Sums of rows that are picked by index.

use std::slice::{from_raw_parts, from_raw_parts_mut};

use depute_ir::Result;

use crate::kernels::{CpuKernel, Indices, Machine, PlannedTensor};

pub struct RowSums {
    table: PlannedTensor,
    sources: Indices,
    targets: Indices,
    output: PlannedTensor,
}

impl RowSums {
    /// The table has dense rows as long as those of the output, which is contiguous.
    pub fn new([table, sources, targets, output]: [PlannedTensor; 4]) -> RowSums {
        let sources = Indices::new(sources, table.shape()[0]);
        let targets = Indices::new(targets, output.shape()[0]).counting_from_the_end();
        RowSums { table, sources, targets, output }
    }
}

impl CpuKernel for RowSums {
    unsafe fn run(&mut self, machine: &Machine<'_>) -> Result<()> {
        // SAFETY: the caller answers for the machine.
        unsafe {
            self.sources.check(machine.memory)?;
            self.targets.check(machine.memory)?;
        }
        let [rows, length] = [0, 1].map(|axis| self.output.shape()[axis]);
        let stride = self.table.strides()[0];
        // Each task fills some rows, so that every sum is taken in the order of the indices.
        machine.for_ranges(rows, length * self.sources.checked.len().div_ceil(rows), |task, own| {
            let table = task.memory.first::<f32>(&self.table);
            let first = task.memory.first::<f32>(&self.output).wrapping_add(own.start * length);
            // SAFETY: these rows of the output are this task's alone.
            let sums = unsafe { from_raw_parts_mut(first, own.len() * length) };
            sums.fill(0.0);
            let pairs = self.sources.checked.iter().zip(&self.targets.checked);
            task.instructions.vectorized(
                #[inline(always)]
                || {
                    for (source, target) in pairs.filter(|(_, target)| own.contains(target)) {
                        // SAFETY: the index has been checked, and the table's rows are dense.
                        let terms = unsafe { from_raw_parts(table.add(source * stride), length) };
                        let sums = &mut sums[(target - own.start) * length..][..length];
                        sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += term);
                    }
                },
            );
        });
        Ok(())
    }
}
