//! Layer norm, RMS norm and softmax, a dense row at a time.

use depute_ir::Result;

use super::reduce::{Fold, fold_run};
use super::{Kernel, Machine, Value};
use crate::simd::{Routine, Vector, math};

#[derive(Clone, Copy, PartialEq)]
pub enum Statistic {
    Layer,
    Rms,
    Softmax,
}

/// The input has a run of `length` values at each of `rows`, and the output has the same rows back to back.
pub struct Normalize {
    pub statistic: Statistic,
    pub input: Value,
    pub rows: Vec<usize>,
    pub length: usize,
    /// Runs of `length` values.
    pub weight: Option<Value>,
    pub bias: Option<Value>,
    pub epsilon: f32,
    pub output: Value,
}

impl Kernel for Normalize {
    unsafe fn run(&mut self, machine: &Machine<'_>) -> Result<()> {
        machine.for_ranges(self.rows.len(), 2 * self.length, |task, rows| {
            let (weight, bias) =
                (task.memory.first_or_null(self.weight.as_ref()), task.memory.first_or_null(self.bias.as_ref()));
            let (input, output) = (task.memory.first(&self.input), task.memory.first(&self.output));
            // SAFETY: the pointers are the kernel's values, and the rows are this task's alone.
            unsafe { task.instructions.run(&Rows { kernel: self, rows, input, weight, bias, output }) }
        });
        Ok(())
    }
}

struct Rows<'a> {
    kernel: &'a Normalize,
    rows: std::ops::Range<usize>,
    input: *const f32,
    weight: *const f32,
    bias: *const f32,
    output: *mut f32,
}

impl Routine for Rows<'_> {
    #[inline(always)]
    unsafe fn run<V: Vector>(&self) {
        let Normalize { statistic, length, epsilon, .. } = *self.kernel;
        for row in self.rows.clone() {
            // SAFETY: both rows hold `length` values.
            unsafe {
                let (from, to) = (self.input.add(self.kernel.rows[row]), self.output.add(row * length));
                if statistic == Statistic::Softmax {
                    let total = exponentiate::<V>(from, to, length, fold_run::<V>(Fold::Max, from, length));
                    self.scale::<V>(to, to, 0.0, total.recip());
                } else {
                    let mean = if statistic == Statistic::Layer {
                        fold_run::<V>(Fold::Sum, from, length) / length as f32
                    } else {
                        0.0
                    };
                    let variance = squared_distance::<V>(from, length, mean) / length as f32;
                    self.scale::<V>(from, to, mean, (variance + epsilon).sqrt().recip());
                }
            }
        }
    }
}

impl Rows<'_> {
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

#[inline(always)]
unsafe fn squared_distance<V: Vector>(from: *const f32, length: usize, mean: f32) -> f32 {
    let (mut sums, whole) = ([V::splat(0.0); 4], length - length % (4 * V::LANES));
    // SAFETY: no position reaches `length`.
    unsafe {
        for at in (0..whole).step_by(4 * V::LANES) {
            for (part, sum) in sums.iter_mut().enumerate() {
                let distance = V::load(from.add(at + part * V::LANES)) - V::splat(mean);
                *sum = distance.mul_add(distance, *sum);
            }
        }
        let rest: f32 = (whole..length).map(|at| (*from.add(at) - mean) * (*from.add(at) - mean)).sum();
        (sums[0] + sums[1] + sums[2] + sums[3]).sum() + rest
    }
}

/// Stores `exp(x - greatest)` for each value, and gives their sum. A row of negative infinities gives zeros.
/// # Safety
/// Both hold `length` values. They may be the same.
#[inline(always)]
pub unsafe fn exponentiate<V: Vector>(from: *const f32, to: *mut f32, length: usize, greatest: f32) -> f32 {
    let (shift, whole) =
        (V::splat(if greatest == f32::NEG_INFINITY { 0.0 } else { greatest }), length - length % V::LANES);
    let mut total = V::splat(0.0);
    // SAFETY: no position reaches `length`.
    unsafe {
        for at in (0..whole).step_by(V::LANES) {
            let power = math::exp_of_negative(V::load(from.add(at)) - shift);
            power.store(to.add(at));
            total = total + power;
        }
        if whole < length {
            math::exp_of_negative(V::load_first(from.add(whole), length - whole) - shift)
                .store_first(to.add(whole), length - whole);
            total = total + V::load_first(to.add(whole), length - whole);
        }
    }
    total.sum()
}
