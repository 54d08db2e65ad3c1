//! Transcendental functions to within a few units in the last place. Each passes NaN on.
//!
//! The coefficients are minimax fits of the relative error, lowest power first.

use std::f32::consts::{LN_2, LOG2_E};

use super::Vector;

/// Adding and subtracting it rounds to a whole number.
const ROUNDER: f32 = 12_582_912.0;
/// The leading bits of ln 2, whose product with an exponent is exact.
const LN_2_HIGH: f32 = 0.693_359_4;
const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;

#[inline(always)]
fn polynomial<V: Vector, const N: usize>(x: V, coefficients: [f32; N]) -> V {
    let mut sum = V::splat(coefficients[N - 1]);
    for power in (0..N - 1).rev() {
        sum = sum.mul_add(x, V::splat(coefficients[power]));
    }
    sum
}

#[inline(always)]
pub fn clamp<V: Vector>(x: V, low: f32, high: f32) -> V {
    V::splat(high).min(V::splat(low).max(x))
}

/// `(m, n)` such that `e^x` is `m * 2^n`.
#[inline(always)]
fn split_exp<V: Vector>(x: V) -> (V, V) {
    let n = x.mul_add(V::splat(LOG2_E), V::splat(ROUNDER)) - V::splat(ROUNDER);
    let rest = n.mul_add(V::splat(-LN_2_LOW), n.mul_add(V::splat(-LN_2_HIGH), x));
    (polynomial(rest, [1.0, 0.999_999_5, 0.499_991_42, 0.166_681_14, 0.041_898_772, 0.008_261_534]), n)
}

#[inline(always)]
pub fn exp<V: Vector>(x: V) -> V {
    let (mantissa, n) = split_exp(clamp(x, -105.0, 89.0));
    // In two steps, so that results overflow and underflow as they should.
    let half = n.mul_add(V::splat(0.5), V::splat(ROUNDER)) - V::splat(ROUNDER);
    mantissa * half.pow2() * (n - half).pow2()
}

/// `e^x` for an `x` that is not positive. It gives zero where the result would be about subnormal.
#[inline(always)]
pub fn exp_of_negative<V: Vector>(x: V) -> V {
    let (mantissa, n) = split_exp(V::splat(-127.0 * LN_2).max(x));
    mantissa * n.pow2()
}

#[inline(always)]
pub fn sigmoid<V: Vector>(x: V) -> V {
    let (zero, one) = (V::splat(0.0), V::splat(1.0));
    let small = exp_of_negative(zero - x.abs());
    x.if_less(zero, small, one) / (one + small)
}

#[inline(always)]
pub fn tanh<V: Vector>(x: V) -> V {
    let x = clamp(x, -9.0, 9.0);
    let above = polynomial(x * x, [1.0, 0.133_810_25, 0.003_495_587_5, 2.060_907_2e-5, 1.335_464_45e-8]);
    clamp(x * above / polynomial(x * x, [1.0, 0.467_143_42, 0.025_876_98, 0.000_328_563_4, 7.776_551_5e-7]), -1.0, 1.0)
}

#[inline(always)]
#[allow(clippy::approx_constant, reason = "a fitted coefficient")]
pub fn erf<V: Vector>(x: V) -> V {
    let x = clamp(x, -4.0, 4.0);
    let above =
        polynomial(x * x, [1.128_379_1, 0.190_402_34, 0.052_748_207, 0.003_765_450_8, 0.000_284_880_72, 2.050_139e-6]);
    clamp(
        x * above
            / polynomial(x * x, [1.0, 0.502_072_45, 0.114_107_43, 0.014_968_879, 0.001_162_498_7, 3.809_215_2e-5]),
        -1.0,
        1.0,
    )
}
