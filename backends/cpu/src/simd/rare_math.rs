//! The functions of f32 that few models use, made from those in [`math`](super::math). Each passes NaN on.

use std::f32::consts::{FRAC_PI_2, FRAC_PI_4, LN_2, LOG10_2, LOG10_E, PI};

use super::Vector;
use super::math::{clamp, erf, exp, expm1, log, log1p, polynomial, sin_after, split_log};

/// Beyond it, one is lost beside a number's square.
const HUGE: f32 = 1e4;

#[inline(always)]
pub fn trunc<V: Vector>(x: V) -> V {
    x.abs().floor().copysign(x)
}

#[inline(always)]
pub fn log10<V: Vector>(x: V) -> V {
    // What the nearest f32 lacks of log10(2). With it, powers of ten come out whole.
    const REST: f32 = (std::f64::consts::LOG10_2 - LOG10_2 as f64) as f32;
    let (near, n) = split_log(x);
    n.mul_add(V::splat(LOG10_2), near.mul_add(V::splat(LOG10_E), n * V::splat(REST)))
}

/// For angles that [`sin_after`] takes.
#[inline(always)]
pub fn tan<V: Vector>(x: V) -> V {
    sin_after(0.0, x) / sin_after(1.0, x)
}

/// The angle of a point whose coordinates are not negative, and are not both zero or both infinite.
#[inline(always)]
fn first_quadrant<V: Vector>(y: V, x: V) -> V {
    const SERIES: [f32; 8] = [-1. / 3., 1. / 5., -1. / 7., 1. / 9., -1. / 11., 1. / 13., -1. / 15., 1. / 17.];
    let (zero, one) = (V::splat(0.0), V::splat(1.0));
    let slope = x.if_less(y, x, y) / x.if_less(y, y, x);
    // Past an eighth of pi, the angle is measured from the diagonal.
    let limit = V::splat(std::f32::consts::SQRT_2 - 1.0);
    let small = limit.if_less(slope, (slope - one) / (slope + one), slope);
    let square = small * small;
    let angle =
        (small * square).mul_add(polynomial(square, SERIES), small) + limit.if_less(slope, V::splat(FRAC_PI_4), zero);
    x.if_less(y, V::splat(FRAC_PI_2) - angle, angle)
}

#[inline(always)]
pub fn atan<V: Vector>(x: V) -> V {
    first_quadrant(x.abs(), V::splat(1.0)).copysign(x)
}

#[inline(always)]
pub fn atan2<V: Vector>(y: V, x: V) -> V {
    let zero = V::splat(0.0);
    let on_diagonal = y.if_equal(zero, zero, V::splat(FRAC_PI_4));
    let angle = y.abs().if_equal(x.abs(), on_diagonal, first_quadrant(y.abs(), x.abs()));
    V::splat(1.0).copysign(x).if_less(zero, V::splat(PI) - angle, angle).copysign(y)
}

/// The arcsine of a number up to a half, or else of the root of half of what it lacks to one.
#[inline(always)]
fn reduced_arcsine<V: Vector>(size: V) -> V {
    const SERIES: [f32; 8] =
        [1. / 6., 3. / 40., 5. / 112., 35. / 1152., 63. / 2816., 231. / 13312., 143. / 10240., 6435. / 557_056.];
    let half = V::splat(0.5);
    let square = half.if_less(size, half - half * size, size * size);
    let small = half.if_less(size, square.sqrt(), size);
    (small * square).mul_add(polynomial(square, SERIES), small)
}

#[inline(always)]
pub fn asin<V: Vector>(x: V) -> V {
    let reduced = reduced_arcsine(x.abs());
    V::splat(0.5).if_less(x.abs(), reduced.mul_add(V::splat(-2.0), V::splat(FRAC_PI_2)), reduced).copysign(x)
}

#[inline(always)]
pub fn acos<V: Vector>(x: V) -> V {
    let reduced = reduced_arcsine(x.abs());
    let outer = x.if_less(V::splat(0.0), V::splat(PI) - (reduced + reduced), reduced + reduced);
    V::splat(0.5).if_less(x.abs(), outer, V::splat(FRAC_PI_2) - reduced.copysign(x))
}

/// Half of `e^x`, which is finite a little further than that.
#[inline(always)]
fn half_exp<V: Vector>(x: V) -> V {
    let root = exp(x * V::splat(0.5));
    root * V::splat(0.5) * root
}

#[inline(always)]
pub fn cosh<V: Vector>(x: V) -> V {
    let half = half_exp(x.abs());
    half + V::splat(0.25) / half
}

#[inline(always)]
pub fn sinh<V: Vector>(x: V) -> V {
    let excess = expm1(x.abs());
    let moderate = (excess + excess / (excess + V::splat(1.0))) * V::splat(0.5);
    x.abs().if_less(V::splat(80.0), moderate, half_exp(x.abs())).copysign(x)
}

#[inline(always)]
pub fn asinh<V: Vector>(x: V) -> V {
    let (size, one, huge) = (x.abs(), V::splat(1.0), V::splat(HUGE));
    let excess = size.if_less(huge, size + x * x / (one + x.mul_add(x, one).sqrt()), size - one);
    (log1p(excess) + size.if_less(huge, V::splat(0.0), V::splat(LN_2))).copysign(x)
}

#[inline(always)]
pub fn acosh<V: Vector>(x: V) -> V {
    let (one, huge) = (V::splat(1.0), V::splat(HUGE));
    let excess = x - one + x.if_less(huge, (x - one).sqrt() * (x + one).sqrt(), V::splat(0.0));
    log1p(excess) + x.if_less(huge, V::splat(0.0), V::splat(LN_2))
}

#[inline(always)]
pub fn atanh<V: Vector>(x: V) -> V {
    let size = x.abs();
    (log1p((size + size) / (V::splat(1.0) - size)) * V::splat(0.5)).copysign(x)
}

#[inline(always)]
pub fn erfc<V: Vector>(x: V) -> V {
    // A fit of `erfc(x) * e^(x^2) / t`, where `t` is `2 / (2 + x)`.
    const SCALED: [f32; 9] = [
        0.51079136,
        0.68716073,
        0.55894214,
        0.1457643,
        -0.17195658,
        -0.10348798,
        0.09610365,
        0.051111303,
        -0.060648832,
    ];
    let one = V::splat(1.0);
    let size = clamp(x, 0.0, 11.0);
    let t = V::splat(2.0) / (V::splat(2.0) + size);
    // The square of the leading bits is exact, and the rest is a small correction.
    let leading = size.round_to_bf16();
    let decay = exp(V::splat(0.0) - leading * leading) * exp((leading - size) * (leading + size));
    x.if_less(V::splat(0.5), one - erf(x), t * polynomial(t - V::splat(0.5), SCALED) * decay)
}

/// For positive numbers: Stirling's series, up to four steps further on.
#[inline(always)]
pub fn lgamma<V: Vector>(x: V) -> V {
    const HALF_LOG_TAU: f32 = 0.918_938_5;
    let (one, four) = (V::splat(1.0), V::splat(4.0));
    let passed = x.if_less(four, x * (x + one) * (x + V::splat(2.0)) * (x + V::splat(3.0)), one);
    let far = x.if_less(four, x + four, x);
    let inverse = one / far;
    let series =
        inverse.mul_add(polynomial(inverse * inverse, [1. / 12., -1. / 360., 1. / 1260.]), V::splat(HALF_LOG_TAU));
    let value = (far - V::splat(0.5)).mul_add(log(far), series - far) - log(passed);
    ((x - one) * (x - V::splat(2.0))).if_equal(V::splat(0.0), V::splat(0.0), value)
}
