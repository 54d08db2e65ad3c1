//! Quantizing and dequantizing with one scale, each as a single operation of a loop.

use depute_ir::DType;
use depute_ir::formula::{Binary, Unary};

use super::activation::Activation;
use super::code::Operation;
use crate::simd::{Vector, math};

/// `clamp(round(x * inverse_scale) + zero_point, low, high)`, where the last three are small whole numbers.
/// NaN gives `low`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Quantize {
    pub inverse_scale: f32,
    pub zero_point: f32,
    pub low: f32,
    pub high: f32,
}

/// `(x - zero_point) * scale`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Dequantize {
    pub scale: f32,
    pub zero_point: f32,
}

impl Quantize {
    /// The result less the zero point, plus [`math::ROUNDER`].
    #[inline(always)]
    fn raised_steps<V: Vector>(self, x: V) -> V {
        let rounded = x * V::splat(self.inverse_scale) + V::splat(math::ROUNDER);
        let raise = math::ROUNDER - self.zero_point;
        rounded.max(V::splat(self.low + raise)).min(V::splat(self.high + raise))
    }

    #[inline(always)]
    pub fn apply<V: Vector>(self, x: V) -> V {
        self.raised_steps(x) - V::splat(math::ROUNDER - self.zero_point)
    }

    /// Stores the result as bytes, signed or not.
    /// # Safety
    /// As for [`Vector::store_low_bytes_up_to`].
    #[inline(always)]
    pub unsafe fn store<V: Vector>(self, x: V, to: *mut u8, count: usize) {
        // SAFETY: the caller answers for the pointer.
        unsafe { (self.raised_steps(x) + V::splat(self.zero_point)).store_low_bytes_up_to(to, count) }
    }

    /// # Safety
    /// Both sides hold `count` values.
    #[inline(always)]
    pub unsafe fn store_run<V: Vector>(self, from: *const f32, to: *mut u8, count: usize) {
        let whole = count - count % V::LANES;
        // SAFETY: no position reaches `count`.
        unsafe {
            for at in (0..whole).step_by(V::LANES) {
                self.store(V::load(from.add(at)), to.add(at), V::LANES);
            }
            if whole < count {
                self.store(V::load_first(from.add(whole), count - whole), to.add(whole), count - whole);
            }
        }
    }

    fn of_number(self, x: f32) -> f32 {
        ((x * self.inverse_scale).round_ties_even() + self.zero_point).clamp(self.low, self.high)
    }

    /// What gives the same as a clamp and then this. The scale is positive, so the order of values is kept.
    pub fn after_clamp(self, low: f32, high: f32) -> Quantize {
        Quantize { low: self.of_number(low.min(high)), high: self.of_number(high), ..self }
    }

    /// What gives the same as `first`, `back` and this in turn, if the last two only shift and clamp.
    fn after_round_trip(self, first: Quantize, back: Dequantize) -> Option<Quantize> {
        let shift = self.zero_point - back.zero_point;
        let shifted = |step: f32| (step + shift).clamp(self.low, self.high);
        let mut steps = (first.low as i32..=first.high as i32).map(|step| step as f32);
        let only_shifts = steps.all(|step| self.of_number((step - back.zero_point) * back.scale) == shifted(step));
        let merged = Quantize {
            zero_point: first.zero_point + shift,
            low: shifted(first.low),
            high: shifted(first.high),
            ..first
        };
        (only_shifts && shift.fract() == 0.0).then_some(merged)
    }
}

impl Dequantize {
    #[inline(always)]
    pub fn apply<V: Vector>(self, steps: V) -> V {
        (steps - V::splat(self.zero_point)) * V::splat(self.scale)
    }
}

/// The other operand and the number of operation `at`, if it applies `function` to them.
pub(super) fn with_number(operations: &[Operation], at: usize, function: Binary) -> Option<(usize, f32)> {
    let Operation::Binary(own, x, number) = operations[at] else { return None };
    let Operation::Number([number, ..]) = operations[number] else { return None };
    (own == function).then_some((x, number))
}

fn quantize_before(operations: &[Operation], clamped: usize, dtype: DType) -> Option<Operation> {
    let (raised, high) = with_number(operations, clamped, Binary::Min)?;
    let (sum, low) = with_number(operations, raised, Binary::Max)?;
    let (rounded, zero_point) = with_number(operations, sum, Binary::Add).unwrap_or((sum, 0.0));
    let Operation::Unary(Unary::Round, scaled) = operations[rounded] else { return None };
    let (x, inverse_scale) = with_number(operations, scaled, Binary::Mul).unwrap_or((scaled, 1.0));
    let range = dtype.integer_range()?;
    let is_small_integer = |number: f32| number.fract() == 0.0 && number.abs() <= 1024.0;
    let fits = [low, high, zero_point].into_iter().all(is_small_integer)
        && [low, high].iter().all(|bound| range.contains(&(*bound as i64)))
        && low <= high
        && inverse_scale > 0.0
        && inverse_scale.is_finite();
    fits.then_some(Operation::Quantize(Quantize { inverse_scale, zero_point, low, high }, x))
}

fn dequantize_at(operations: &[Operation], at: usize) -> Option<Operation> {
    let (difference, scale) = with_number(operations, at, Binary::Mul).unwrap_or((at, 1.0));
    let (steps, zero_point) = with_number(operations, difference, Binary::Sub)?;
    let reads_integers = matches!(operations[steps], Operation::Load(_) | Operation::Quantize(..));
    reads_integers.then_some(Operation::Dequantize(Dequantize { scale, zero_point }, steps))
}

/// Replaces the last operation of each quantize and dequantize. Those that led up to it may then be unused.
/// No result changes.
pub fn recognize(operations: &mut [Operation]) {
    let mut found = operations.to_vec();
    for at in 0..operations.len() {
        if let Operation::Narrow(dtype, clamped) = operations[at]
            && let Some(quantize) = quantize_before(operations, clamped, dtype)
        {
            operations[at] = quantize;
        }
        found[at] = dequantize_at(operations, at).unwrap_or(operations[at]);
    }
    operations.copy_from_slice(&found);
}

/// Takes into each quantize a clamp before it, and an earlier quantize whose steps it keeps. No result changes.
pub fn merge(operations: &mut [Operation]) {
    for at in 0..operations.len() {
        while let Operation::Quantize(quantize, x) = operations[at] {
            operations[at] = match operations[x] {
                Operation::Activate(Activation::Clamp { low, high }, unclamped) => {
                    Operation::Quantize(quantize.after_clamp(low, high), unclamped)
                }
                Operation::Dequantize(back, steps) => {
                    let Operation::Quantize(first, source) = operations[steps] else { break };
                    let Some(merged) = quantize.after_round_trip(first, back) else { break };
                    Operation::Quantize(merged, source)
                }
                _ => break,
            };
        }
    }
}
