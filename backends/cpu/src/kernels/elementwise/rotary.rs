//! A rotary position embedding: `x * cos + cat(-x[half:], x[:half]) * sin` along each row.

use std::ops::Range;

use depute_ir::Result;

use crate::kernels::{Buffers, CpuKernel, Machine, PlannedTensor};
use crate::simd::{Routine, Vector};

pub struct Rotary {
    /// The input, the cosines, the sines and the output. All have one shape, and dense rows of even length.
    values: [PlannedTensor; 4],
    /// Where each row starts in each of them.
    rows: Vec<[usize; 4]>,
}

impl Rotary {
    pub fn new(values: [PlannedTensor; 4]) -> Rotary {
        let mut outer = values[3].order();
        outer.retain(|axis| axis + 1 < values[3].rank());
        let starts = values.each_ref().map(|value| value.offsets(outer.iter().copied()));
        let rows = (0..starts[0].len()).map(|row| starts.each_ref().map(|starts| starts[row])).collect();
        Rotary { values, rows }
    }

    fn length(&self) -> usize {
        self.values[3].shape()[self.values[3].rank() - 1]
    }
}

impl CpuKernel for Rotary {
    unsafe fn run(&mut self, machine: &Machine<'_>) -> Result<()> {
        // SAFETY: the caller answers for the machine, and the rows are this task's alone.
        machine.for_ranges(self.rows.len(), self.length(), |task, rows| unsafe {
            task.instructions.run(&RotateRows { kernel: self, memory: task.memory, rows })
        });
        Ok(())
    }
}

struct RotateRows<'a> {
    kernel: &'a Rotary,
    memory: Buffers<'a>,
    rows: Range<usize>,
}

impl Routine for RotateRows<'_> {
    #[inline(always)]
    unsafe fn run<V: Vector>(&self) {
        let half = self.kernel.length() / 2;
        let firsts = self.kernel.values.each_ref().map(|value| self.memory.first::<f32>(value));
        for starts in &self.kernel.rows[self.rows.clone()] {
            for at in (0..half).step_by(V::LANES) {
                let count = half - at;
                let [input, cos, sin, output] =
                    std::array::from_fn(|value| firsts[value].wrapping_add(starts[value] + at));
                // SAFETY: each half of each row has `count` values from here on.
                unsafe {
                    let low = V::load_up_to(input, count);
                    let high = V::load_up_to(input.add(half), count);
                    let new_low = low * V::load_up_to(cos, count) - high * V::load_up_to(sin, count);
                    let new_high =
                        high * V::load_up_to(cos.add(half), count) + low * V::load_up_to(sin.add(half), count);
                    new_low.store_up_to(output, count);
                    new_high.store_up_to(output.add(half), count);
                }
            }
        }
    }
}
