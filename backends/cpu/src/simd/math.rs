//! Transcendental functions to within a few units in the last place. Each passes NaN on.
//!
//! Coefficients come lowest power first. Those that are not a plain series are minimax fits of the relative error.

use std::f32::consts::{FRAC_2_PI, LN_2, LOG2_E};

use super::Vector;

/// Adding it rounds a small number to a whole one, which is then in the low bits.
pub const ROUNDER: f32 = 12_582_912.0;
/// The leading bits of ln 2, whose product with an exponent is exact.
const LN_2_HIGH: f32 = 0.693_359_4;
const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;

/// `e^x` within half of ln 2 from zero.
const EXP: [f32; 6] = [1.0, 0.999_999_5, 0.499_991_42, 0.166_681_14, 0.041_898_772, 0.008_261_534];

#[inline(always)]
pub(super) fn polynomial<V: Vector, const N: usize>(x: V, coefficients: [f32; N]) -> V {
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
    (polynomial(rest, EXP), n)
}

#[inline(always)]
pub fn exp<V: Vector>(x: V) -> V {
    let (mantissa, n) = split_exp(clamp(x, -105.0, 89.0));
    times_power_of_two(mantissa, n)
}

/// It is exact for whole numbers.
#[inline(always)]
pub fn exp2<V: Vector>(x: V) -> V {
    let x = clamp(x, -152.0, 129.0);
    let n = x + V::splat(ROUNDER) - V::splat(ROUNDER);
    times_power_of_two(polynomial((x - n) * V::splat(LN_2), EXP), n)
}

/// In two steps, so that results overflow and underflow as they should.
#[inline(always)]
fn times_power_of_two<V: Vector>(mantissa: V, n: V) -> V {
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
pub fn expm1<V: Vector>(x: V) -> V {
    let series = x * polynomial(x, [1.0, 1.0 / 2.0, 1.0 / 6.0, 1.0 / 24.0, 1.0 / 120.0, 1.0 / 720.0, 1.0 / 5040.0]);
    x.abs().if_less(V::splat(0.35), series, exp(x) - V::splat(1.0))
}

/// `(l, n)` such that the natural logarithm is `l + n * ln 2`.
#[inline(always)]
pub(super) fn split_log<V: Vector>(x: V) -> (V, V) {
    let zero = V::splat(0.0);
    let one = V::splat(1.0);
    let smallest = V::splat(f32::MIN_POSITIVE);
    let (mantissa, n) = x.if_less(smallest, x * V::splat(16_777_216.0), x).split_exponent();
    let n = n - x.if_less(smallest, V::splat(24.0), zero);
    // The series of 2 atanh(s), with |s| under 0.172.
    let s = (mantissa - one) / (mantissa + one);
    let near = s * polynomial(s * s, [2.0, 2.0 / 3.0, 2.0 / 5.0, 2.0 / 7.0, 2.0 / 9.0]);
    let not_positive = x.if_equal(zero, V::splat(f32::NEG_INFINITY), V::splat(f32::NAN));
    (zero.if_less(x, x.if_less(V::splat(f32::INFINITY), near, x), not_positive), n)
}

#[inline(always)]
pub fn log<V: Vector>(x: V) -> V {
    let (near, n) = split_log(x);
    n.mul_add(V::splat(LN_2_HIGH), n.mul_add(V::splat(LN_2_LOW), near))
}

#[inline(always)]
pub fn log2<V: Vector>(x: V) -> V {
    let (near, n) = split_log(x);
    near.mul_add(V::splat(LOG2_E), n)
}

#[inline(always)]
pub fn log1p<V: Vector>(x: V) -> V {
    let one = V::splat(1.0);
    let sum = x + V::splat(1.0);
    // The quotient makes up for what rounding the sum lost.
    sum.if_equal(one, x, log(sum) * sum.if_equal(x, one, x / (sum - one)))
}

/// Beyond it, [`sin_after`] loses accuracy.
pub const LARGEST_ANGLE: f32 = 6000.0;

/// The sine of `x` plus a whole number of quarter turns.
#[inline(always)]
pub fn sin_after<V: Vector>(quarters: f32, x: V) -> V {
    // The first three parts of pi/2 have at most 12 bits, so their products with `n` are exact.
    const PARTS: [f32; 4] = [1.570_312_5, 4.837_513e-4, 7.549_533_6e-8, 2.563_283e-12];
    let n = x.mul_add(V::splat(FRAC_2_PI), V::splat(ROUNDER)) - V::splat(ROUNDER);
    let mut rest = x;
    for part in PARTS {
        rest = n.mul_add(V::splat(-part), rest);
    }
    let sine = rest * polynomial(rest * rest, [1.0, -1.0 / 6.0, 1.0 / 120.0, -1.0 / 5040.0, 1.0 / 362_880.0]);
    let cosine = polynomial(rest * rest, [1.0, -1.0 / 2.0, 1.0 / 24.0, -1.0 / 720.0, 1.0 / 40_320.0]);
    let halves = (n + V::splat(quarters)) * V::splat(0.5);
    let half = V::splat(0.5);
    let value = halves.if_equal(halves.floor(), sine, cosine);
    let turns = halves * half;
    (turns - turns.floor()).if_less(half, value, value * V::splat(-1.0))
}

#[inline(always)]
pub fn sigmoid<V: Vector>(x: V) -> V {
    let zero = V::splat(0.0);
    let one = V::splat(1.0);
    let small = exp_of_negative(zero - x.abs());
    x.if_less(zero, small, one) / (one + small)
}

/// `x * sigmoid(y)`, given `-y / ln 2`. It is shorter than [`sigmoid`], and less exact only where the result is tiny.
#[inline(always)]
pub fn gated<V: Vector>(x: V, exponent: V) -> V {
    let exponent = clamp(exponent, -127.0, 128.0);
    let n = (exponent + V::splat(ROUNDER)) - V::splat(ROUNDER);
    let mut in_twos = EXP;
    let mut factor = 1.0;
    for coefficient in &mut in_twos {
        *coefficient *= factor;
        factor *= LN_2;
    }
    x / polynomial(exponent - n, in_twos).mul_add(n.pow2(), V::splat(1.0))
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
