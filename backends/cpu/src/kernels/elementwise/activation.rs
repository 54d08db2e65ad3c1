//! The functions that commonly follow a product, each done in one pass rather than an instruction at a time.

use std::f32::consts::LOG2_E;

use crate::simd::{Routine, Vector, math};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    Clamp {
        low: f32,
        high: f32,
    },
    /// `x` where it is positive, and otherwise `slope * x`.
    Leaky {
        slope: f32,
    },
    /// `x * clamp(slope * x + offset)`.
    HardSwish {
        slope: f32,
        offset: f32,
        low: f32,
        high: f32,
    },
    /// `x * sigmoid(slope * x)`.
    Swish {
        slope: f32,
    },
    /// `x * sigmoid(slope * x + cubic * x^3)`, which is GELU's approximation by tanh.
    CubicSwish {
        slope: f32,
        cubic: f32,
    },
    /// `x * (1 + erf(slope * x)) / 2`.
    Gelu {
        slope: f32,
    },
}

/// Both sides hold `rows` runs of `columns` floats, `stride` apart. They may be the same, and otherwise do not overlap.
pub struct Activate {
    pub activation: Activation,
    pub from: *const f32,
    pub to: *mut f32,
    pub stride: usize,
    pub rows: usize,
    pub columns: usize,
}

impl Routine for Activate {
    #[inline(always)]
    unsafe fn run<V: Vector>(&self) {
        let Activate { from, to, stride, rows, columns, .. } = *self;
        let (rows, columns) = if stride == columns { (1, rows * columns) } else { (rows, columns) };
        let whole = columns - columns % V::LANES;
        macro_rules! map {
            ($x:ident => $value:expr) => {
                for row in 0..rows {
                    // SAFETY: no position in a row reaches `columns`.
                    unsafe {
                        let from = from.add(row * stride);
                        let to = to.add(row * stride);
                        let mut at = 0;
                        while at < whole {
                            let $x = V::load(from.add(at));
                            V::store($value, to.add(at));
                            at += V::LANES;
                        }
                        if whole < columns {
                            let $x = V::load_first(from.add(whole), columns - whole);
                            V::store_first($value, to.add(whole), columns - whole);
                        }
                    }
                }
            };
        }
        match self.activation {
            Activation::Clamp { low, high } => map!(x => math::clamp(x, low, high)),
            Activation::Leaky { slope } => map!(x => V::splat(0.0).if_less(x, x, x * V::splat(slope))),
            Activation::HardSwish { slope, offset, low, high } => {
                map!(x => x * math::clamp(x.mul_add(V::splat(slope), V::splat(offset)), low, high))
            }
            Activation::Swish { slope } => map!(x => math::gated(x, x * V::splat(slope * -LOG2_E))),
            Activation::CubicSwish { slope, cubic } => {
                map!(x => math::gated(x, x * (x * x).mul_add(V::splat(cubic * -LOG2_E), V::splat(slope * -LOG2_E))))
            }
            Activation::Gelu { slope } => {
                map!(x => x * math::erf(x * V::splat(slope)).mul_add(V::splat(0.5), V::splat(0.5)))
            }
        }
    }
}
