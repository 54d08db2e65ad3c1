//! The steps of a fused loop that few models use. They are routines of their own, to keep the usual one small.

use depute_ir::formula::{Binary, Unary};

use super::code::{Register, each_vector, lies_in};
use crate::kernels::walk::BLOCK;
use crate::simd::{Routine, Vector, doubles, math, rare_math};

/// The source and the target hold `count` values.
pub(super) struct RareUnary {
    pub function: Unary,
    pub x: Register,
    pub target: *mut f32,
    pub count: usize,
}

impl Routine for RareUnary {
    #[inline(always)]
    unsafe fn run<V: Vector>(&self) {
        let RareUnary { function, x, target, count } = *self;
        // SAFETY: no position reaches `count`.
        unsafe {
            match function {
                Unary::Trunc => each_vector!(target[..count], [x] => rare_math::trunc(x)),
                Unary::Log10 => each_vector!(target[..count], [x] => rare_math::log10(x)),
                Unary::Tan if lies_in::<V>(x, count, -math::LARGEST_ANGLE, math::LARGEST_ANGLE) => {
                    each_vector!(target[..count], [x] => rare_math::tan(x))
                }
                Unary::Asin => each_vector!(target[..count], [x] => rare_math::asin(x)),
                Unary::Acos => each_vector!(target[..count], [x] => rare_math::acos(x)),
                Unary::Atan => each_vector!(target[..count], [x] => rare_math::atan(x)),
                Unary::Sinh => each_vector!(target[..count], [x] => rare_math::sinh(x)),
                Unary::Cosh => each_vector!(target[..count], [x] => rare_math::cosh(x)),
                Unary::Asinh => each_vector!(target[..count], [x] => rare_math::asinh(x)),
                Unary::Acosh => each_vector!(target[..count], [x] => rare_math::acosh(x)),
                Unary::Atanh => each_vector!(target[..count], [x] => rare_math::atanh(x)),
                Unary::Erfc => each_vector!(target[..count], [x] => rare_math::erfc(x)),
                Unary::Lgamma if lies_in::<V>(x, count, f32::MIN_POSITIVE, 1e30) => {
                    each_vector!(target[..count], [x] => rare_math::lgamma(x))
                }
                _ => (0..count)
                    .for_each(|at| *target.add(at) = function.apply(f64::from(*x.first.add(at & x.mask))) as f32),
            }
        }
    }
}

/// The sources and the target hold `count` values, at most a block.
pub(super) struct RareBinary {
    pub function: Binary,
    pub a: Register,
    pub b: Register,
    pub target: *mut f32,
    pub count: usize,
}

impl Routine for RareBinary {
    #[inline(always)]
    unsafe fn run<V: Vector>(&self) {
        let RareBinary { function, a, b, target, count } = *self;
        // SAFETY: no position reaches `count`.
        unsafe {
            match function {
                Binary::CopySign => each_vector!(target[..count], [a, b] => a.copysign(b)),
                Binary::Atan2 => each_vector!(target[..count], [a, b] => rare_math::atan2(a, b)),
                Binary::Pow if a.mask == 0 && *a.first == 2.0 => each_vector!(target[..count], [b] => math::exp2(b)),
                _ => self.in_doubles::<V>(),
            }
        }
    }
}

impl RareBinary {
    pub fn copies_a_block(function: Binary) -> bool {
        !matches!(function, Binary::Add | Binary::Sub | Binary::Mul | Binary::Div | Binary::Min | Binary::Max)
    }

    /// A quick way gives NaN for the operands that it does not serve, and those are then done one by one.
    #[inline(always)]
    unsafe fn in_doubles<V: Vector>(&self) {
        let RareBinary { function, count, .. } = *self;
        // Copies, since the target may be a source and a source may be a number.
        let mut copies = [[0.0; BLOCK]; 2];
        for (copy, x) in copies.iter_mut().zip([self.a, self.b]) {
            let copy = copy.as_mut_ptr();
            // SAFETY: both hold `count` values.
            unsafe { each_vector!(copy[..count], [x] => x) }
        }
        // SAFETY: the target holds `count` values, and the sources are not read again.
        let target = unsafe { std::slice::from_raw_parts_mut(self.target, count) };
        let [a, b] = &copies;
        macro_rules! each {
            (|$a:ident, $b:ident| $value:expr) => {
                for (target, ($a, $b)) in target.iter_mut().zip(a.iter().zip(b)) {
                    let ($a, $b) = (f64::from(*$a), f64::from(*$b));
                    *target = $value as f32;
                }
            };
        }
        match function {
            Binary::Pow => each!(|a, b| if (a * b).is_finite() && a != 0.0 { doubles::pow(a, b) } else { f64::NAN }),
            Binary::Fmod => each!(|a, b| (a - moderate(a / b).trunc() * b).copysign(a)),
            Binary::Remainder => each!(|a, b| a - moderate(a / b).floor() * b),
            Binary::FloorDiv => each!(|a, b| (moderate(a / b) + b * 0.0).floor()),
            _ => target.fill(f32::NAN),
        }
        if target.iter().fold(false, |found, value| found | value.is_nan()) {
            for (at, value) in target.iter_mut().enumerate().filter(|(_, value)| value.is_nan()) {
                *value = function.apply(a[at].into(), b[at].into()) as f32;
            }
        }
    }
}

/// A quotient of f32 values, if it is small enough that its whole part and that times the divisor are exact in f64.
#[inline(always)]
fn moderate(quotient: f64) -> f64 {
    if quotient.abs() < f64::from(1 << 28) { quotient } else { f64::NAN }
}
