//! Layer norm, RMS norm and softmax, a dense row at a time.

use depute_fusion::NormMode;
use depute_ir::Result;

use super::fold::{Fold, STRETCH, fold_run};
use crate::kernels::{CpuKernel, ExtremesLog, Machine, PlannedTensor};
use crate::simd::{Routine, Vector, math};

/// The input has a run of `length` values at each of `rows`, and the output has the same rows back to back.
pub struct Normalize {
    pub mode: NormMode,
    pub input: PlannedTensor,
    pub rows: Vec<usize>,
    pub length: usize,
    /// Runs of `length` values.
    pub weight: Option<PlannedTensor>,
    pub bias: Option<PlannedTensor>,
    pub epsilon: f32,
    pub output: PlannedTensor,
    pub log: Option<ExtremesLog>,
}

/// The rows that are noted in a log together, while they are in the first-level cache.
const LOGGED_ROWS: usize = 4;

impl CpuKernel for Normalize {
    unsafe fn run(&mut self, machine: &Machine<'_>) -> Result<()> {
        // SAFETY: the caller answers for the machine.
        self.log.iter().for_each(|log| unsafe { log.clear(machine.memory) });
        machine.for_ranges(self.rows.len(), 2 * self.length, |task, rows| {
            let weight = task.memory.first_or_null(self.weight.as_ref());
            let bias = task.memory.first_or_null(self.bias.as_ref());
            let input = task.memory.first(&self.input);
            let output = task.memory.first(&self.output);
            let together = if self.log.is_some() { LOGGED_ROWS } else { rows.len().max(1) };
            for first in rows.clone().step_by(together) {
                let rows = first..rows.end.min(first + together);
                let count = rows.len() * self.length;
                // SAFETY: the pointers are the kernel's values, and the rows are this task's alone.
                unsafe {
                    task.instructions.run(&NormalizeRows { kernel: self, rows, input, weight, bias, output });
                    self.log.iter().for_each(|log| log.note(task, output.add(first * self.length), 0, 1, count));
                }
            }
        });
        Ok(())
    }

    fn log_extremes(&mut self, result: &PlannedTensor, log: &ExtremesLog) -> bool {
        let agrees = self.log.is_none() && self.output.has_same_elements(result);
        agrees.then(|| self.log = Some(log.clone())).is_some()
    }
}

struct NormalizeRows<'a> {
    kernel: &'a Normalize,
    rows: std::ops::Range<usize>,
    input: *const f32,
    weight: *const f32,
    bias: *const f32,
    output: *mut f32,
}

impl Routine for NormalizeRows<'_> {
    #[inline(always)]
    unsafe fn run<V: Vector>(&self) {
        let Normalize { mode, length, epsilon, .. } = *self.kernel;
        for row in self.rows.clone() {
            // SAFETY: both rows hold `length` values.
            unsafe {
                let from = self.input.add(self.kernel.rows[row]);
                let to = self.output.add(row * length);
                if mode == NormMode::Softmax {
                    let total = exponentiate::<V>(from, to, length, fold_run::<V>(Fold::Max, from, length));
                    self.scale::<V>(to, to, 0.0, total.recip());
                } else {
                    let count = length as f32;
                    let is_centred = mode == NormMode::Layer;
                    let rough_mean = if is_centred { fold_run::<V>(Fold::Sum, from, length) / count } else { 0.0 };
                    let Distances { sum, squares } = distances::<V>(from, length, rough_mean);
                    // What rounding left in the mean is taken out, so that equal values deviate by exactly zero.
                    let error = if is_centred { sum / count } else { 0.0 };
                    let variance = (squares / count - error * error).clamp(0.0, f32::INFINITY);
                    self.scale::<V>(from, to, rough_mean + error, (variance + epsilon).sqrt().recip());
                }
            }
        }
    }
}

impl NormalizeRows<'_> {
    #[inline(always)]
    unsafe fn scale<V: Vector>(&self, from: *const f32, to: *mut f32, mean: f32, factor: f32) {
        let length = self.kernel.length;
        for at in (0..length).step_by(V::LANES) {
            // SAFETY: the rows, the weight and the bias hold `length` values.
            unsafe {
                let mut value = (V::load_up_to(from.add(at), length - at) - V::splat(mean)) * V::splat(factor);
                if !self.weight.is_null() {
                    value = value * V::load_up_to(self.weight.add(at), length - at);
                }
                if !self.bias.is_null() {
                    value = value + V::load_up_to(self.bias.add(at), length - at);
                }
                value.store_up_to(to.add(at), length - at);
            }
        }
    }
}

/// Of a row's values from some centre.
struct Distances {
    sum: f32,
    squares: f32,
}

#[inline(always)]
unsafe fn distances<V: Vector>(from: *const f32, length: usize, centre: f32) -> Distances {
    let whole = length - length % (4 * V::LANES);
    let mut total = Distances { sum: 0.0, squares: 0.0 };
    // SAFETY: no position reaches `length`.
    unsafe {
        for start in (0..whole).step_by(STRETCH * V::LANES) {
            let mut sums = [V::splat(0.0); 4];
            let mut squares = [V::splat(0.0); 4];
            for at in (start..whole.min(start + STRETCH * V::LANES)).step_by(4 * V::LANES) {
                for (part, (sum, square)) in sums.iter_mut().zip(&mut squares).enumerate() {
                    let distance = V::load(from.add(at + part * V::LANES)) - V::splat(centre);
                    *sum = *sum + distance;
                    *square = distance.mul_add(distance, *square);
                }
            }
            total.sum += (sums[0] + sums[1] + sums[2] + sums[3]).sum();
            total.squares += (squares[0] + squares[1] + squares[2] + squares[3]).sum();
        }
        for at in whole..length {
            let distance = *from.add(at) - centre;
            total.sum += distance;
            total.squares += distance * distance;
        }
    }
    total
}

/// Stores `exp(x - greatest)` for each value, and gives their sum. A row of negative infinities gives zeros.
/// # Safety
/// Both hold `length` values. They may be the same.
#[inline(always)]
pub unsafe fn exponentiate<V: Vector>(from: *const f32, to: *mut f32, length: usize, greatest: f32) -> f32 {
    let shift = V::splat(if greatest == f32::NEG_INFINITY { 0.0 } else { greatest });
    let whole = length - length % V::LANES;
    let mut total = V::splat(0.0);
    // SAFETY: no position reaches `length`.
    unsafe {
        // One flat loop, since setting up a nested one costs a short row as much as its arithmetic.
        let mut stretch_sum = V::splat(0.0);
        for vector in 0..whole / V::LANES {
            let at = vector * V::LANES;
            let power = math::exp_of_negative(V::load(from.add(at)) - shift);
            power.store(to.add(at));
            stretch_sum = stretch_sum + power;
            if (vector + 1).is_multiple_of(STRETCH) {
                total = total + stretch_sum;
                stretch_sum = V::splat(0.0);
            }
        }
        total = total + stretch_sum;
        if whole < length {
            math::exp_of_negative(V::load_first(from.add(whole), length - whole) - shift)
                .store_first(to.add(whole), length - whole);
            total = total + V::load_first(to.add(whole), length - whole);
        }
    }
    total.sum()
}
