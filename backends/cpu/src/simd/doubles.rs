//! Transcendental functions of f64 without a branch, so that a loop over one vectorizes. Each passes NaN on.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI, LOG2_E};

/// Adding it rounds a number to a whole one, which is then in the low bits.
const ROUNDER: f64 = 6_755_399_441_055_744.0;
/// The leading 32 bits of ln 2, and the rest.
const LN_2: [f64; 2] = [0.693_147_180_369_123_8, 1.908_214_929_270_587_7e-10];
/// Beyond it, [`sin_after`] loses accuracy.
pub const LARGEST_ANGLE: f64 = 1e5;

/// `1 / (first + step * k)!`, with the sign `ratio^k`.
const fn inverse_factorials<const N: usize>(first: usize, step: usize, ratio: f64) -> [f64; N] {
    let mut terms = [0.0; N];
    let (mut term, mut factor, mut k) = (1.0, 1, 0);
    while k < N {
        while factor <= first + step * k {
            term /= factor as f64;
            factor += 1;
        }
        terms[k] = term;
        term *= ratio;
        k += 1;
    }
    terms
}

/// In two interleaved halves, whose chains of latency overlap. `N` is even.
#[inline(always)]
fn polynomial<const N: usize>(x: f64, coefficients: [f64; N]) -> f64 {
    let (mut even, mut odd) = (coefficients[N - 2], coefficients[N - 1]);
    for pair in (0..N / 2 - 1).rev() {
        even = even * (x * x) + coefficients[2 * pair];
        odd = odd * (x * x) + coefficients[2 * pair + 1];
    }
    even + odd * x
}

/// For a whole number in `-1022..=1023`.
#[inline(always)]
fn pow2(n: f64) -> f64 {
    f64::from_bits((n + (ROUNDER + 1023.0)).to_bits() << 52)
}

/// `(m, n)` such that `e^x` is `(1 + m) * 2^n`.
#[inline(always)]
fn split_exp(x: f64) -> (f64, f64) {
    let n = (x * LOG2_E + ROUNDER) - ROUNDER;
    let rest = (x - n * LN_2[0]) - n * LN_2[1];
    (rest + rest * rest * polynomial(rest, const { inverse_factorials::<12>(2, 1, 1.0) }), n)
}

#[inline(always)]
pub fn exp(x: f64) -> f64 {
    let (excess, n) = split_exp(x.clamp(-746.0, 710.0));
    // In two steps, so that results overflow and underflow as they should.
    let half = (n * 0.5 + ROUNDER) - ROUNDER;
    (1.0 + excess) * pow2(half) * pow2(n - half)
}

#[inline(always)]
pub fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + exp(-x))
}

#[inline(always)]
pub fn tanh(x: f64) -> f64 {
    let (excess, n) = split_exp(2.0 * x.abs().clamp(0.0, 20.0));
    let above_one = excess * pow2(n) + (pow2(n) - 1.0);
    (above_one / (above_one + 2.0)).copysign(x)
}

#[inline(always)]
pub fn log(x: f64) -> f64 {
    const ODD: [f64; 10] =
        [2. / 3., 2. / 5., 2. / 7., 2. / 9., 2. / 11., 2. / 13., 2. / 15., 2. / 17., 2. / 19., 2. / 21.];
    let (normal, bias) = if x < f64::MIN_POSITIVE { (x * pow2(54.0), 1077.0) } else { (x, 1023.0) };
    // Counted from the root of a half, the mantissa lies around one.
    let shifted = normal.to_bits().wrapping_add(1f64.to_bits() - FRAC_1_SQRT_2.to_bits());
    let n = f64::from_bits(ROUNDER.to_bits() | shifted >> 52) - (ROUNDER + bias);
    let mantissa = f64::from_bits((shifted & ((1 << 52) - 1)) + FRAC_1_SQRT_2.to_bits());
    let s = (mantissa - 1.0) / (mantissa + 1.0);
    let value = n * LN_2[0] + (2.0 * s + (s * s * s * polynomial(s * s, ODD) + n * LN_2[1]));
    let not_positive = if x == 0.0 { f64::NEG_INFINITY } else { f64::NAN };
    let positive = if x < f64::INFINITY { value } else { x };
    if x > 0.0 { positive } else { not_positive }
}

/// The sine of `x` plus a whole number of quarter turns.
#[inline(always)]
pub fn sin_after(quarters: u64, x: f64) -> f64 {
    // The first two parts of pi/2 have 33 bits, so their products with `n` are exact.
    const PARTS: [f64; 3] = [1.570_796_326_734_125_6, 6.077_100_506_303_966e-11, 2.022_266_248_795_950_6e-21];
    let rounded = x * FRAC_2_PI + ROUNDER;
    let n = rounded - ROUNDER;
    let rest = ((x - n * PARTS[0]) - n * PARTS[1]) - n * PARTS[2];
    let sine = rest * polynomial(rest * rest, const { inverse_factorials::<8>(1, 2, -1.0) });
    let cosine = polynomial(rest * rest, const { inverse_factorials::<10>(0, 2, -1.0) });
    let quadrant = rounded.to_bits().wrapping_add(quarters);
    let value = if quadrant & 1 == 0 { sine } else { cosine };
    f64::from_bits(value.to_bits() ^ (quadrant & 2) << 62)
}

/// For finite f32 values, of which the base is not zero.
#[inline(always)]
pub fn pow(base: f64, exponent: f64) -> f64 {
    let size = exp(exponent * log(base.abs()));
    let of_odd = if exponent.floor() == exponent { -size } else { f64::NAN };
    let of_negative = if (exponent * 0.5).floor() == exponent * 0.5 { size } else { of_odd };
    if base < 0.0 { of_negative } else { size }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_function_is_within_a_few_units_in_the_last_place() {
        let sizes = (-2000..2000).map(|step| 1.007_f64.powi(step) / 15.0).chain([0.0, 5e-324, 1e-310, 709.7, 745.0]);
        let points: Vec<f64> = sizes.flat_map(|size| [size, -size]).collect();
        let everywhere = [&points[..], &[f64::INFINITY, f64::NEG_INFINITY, f64::NAN, f64::MAX]].concat();
        let check = |points: &[f64], own: fn(f64) -> f64, exact: fn(f64) -> f64| {
            for (x, got, want) in points.iter().map(|x| (x, own(*x), exact(*x))) {
                let is_close = (got - want).abs() <= 4.0 * f64::EPSILON * want.abs() + 5e-324;
                assert!(got == want || is_close || got.is_nan() && want.is_nan(), "{got} at {x}, not {want}");
            }
        };
        check(&everywhere, exp, f64::exp);
        check(&everywhere, log, f64::ln);
        check(&everywhere, tanh, f64::tanh);
        check(&points, |x| sin_after(0, x), f64::sin);
        check(&points, |x| sin_after(1, x), f64::cos);
    }
}
