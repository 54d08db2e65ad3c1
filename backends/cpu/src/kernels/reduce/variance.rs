//! The variance or standard deviation of dense rows, in f64 as in PyTorch.

use depute_ir::Result;

use crate::kernels::{CpuKernel, Machine, PlannedTensor};
use crate::simd::{Routine, Vector};

/// Independent sums, which the compiler keeps in vectors.
const ACCUMULATORS: usize = 16;

/// The input has a run of `length` values at each of `rows`, and the output has one value for each, back to back.
pub struct Variance {
    pub input: PlannedTensor,
    pub rows: Vec<usize>,
    pub length: usize,
    pub correction: f64,
    pub takes_root: bool,
    pub output: PlannedTensor,
}

impl CpuKernel for Variance {
    unsafe fn run(&mut self, machine: &Machine<'_>) -> Result<()> {
        machine.for_ranges(self.rows.len(), 2 * self.length, |task, rows| {
            let input = task.memory.first(&self.input);
            let output = task.memory.first(&self.output);
            // SAFETY: the pointers are the kernel's values, and the rows are this task's alone.
            unsafe { task.instructions.run(&VarianceOfRows { kernel: self, rows, input, output }) }
        });
        Ok(())
    }
}

struct VarianceOfRows<'a> {
    kernel: &'a Variance,
    rows: std::ops::Range<usize>,
    input: *const f32,
    output: *mut f32,
}

impl Routine for VarianceOfRows<'_> {
    #[inline(always)]
    unsafe fn run<V: Vector>(&self) {
        let Variance { length, correction, takes_root, .. } = *self.kernel;
        for row in self.rows.clone() {
            let values: &[f32] = match length {
                0 => &[],
                // SAFETY: the row holds `length` values, which nothing writes meanwhile.
                _ => unsafe { std::slice::from_raw_parts(self.input.add(self.kernel.rows[row]), length) },
            };
            let mean = sum_of(values, |x| x) / length as f64;
            let variance = sum_of(values, |x| (x - mean) * (x - mean)) / (length as f64 - correction).max(0.0);
            let result = if takes_root { variance.sqrt() } else { variance };
            // SAFETY: the output has a place for each row.
            unsafe { *self.output.add(row) = result as f32 };
        }
    }
}

#[inline(always)]
fn sum_of(values: &[f32], map: impl Fn(f64) -> f64) -> f64 {
    let (chunks, rest) = values.as_chunks::<ACCUMULATORS>();
    let mut sums = [0.0; ACCUMULATORS];
    for chunk in chunks {
        for (sum, value) in sums.iter_mut().zip(chunk) {
            *sum += map(f64::from(*value));
        }
    }
    sums.iter().sum::<f64>() + rest.iter().map(|value| map(f64::from(*value))).sum::<f64>()
}
