//! Rows of any dtype to and from runs of f32.

use depute_ir::{DType, TensorMut, TensorRef};

use crate::kernels::walk::Grid;
use crate::simd::{Vector, math};

/// The bytes from a row's first element to its last.
fn extent(row: Grid, count: usize) -> usize {
    ((count - 1) * row.column_stride + 1) * row.dtype.size()
}

/// Rounds to the nearest bf16, without a branch, so that loops over it vectorize.
#[inline(always)]
fn bf16_bits(value: f32) -> u16 {
    let bits = value.to_bits();
    if value.is_nan() { 0x7fc0 } else { (bits.wrapping_add(0x7fff + (bits >> 16 & 1)) >> 16) as u16 }
}

/// # Safety
/// The row holds `count` elements, at least one, and `to` has room for as many.
#[inline(always)]
pub unsafe fn widen<V: Vector>(row: Grid, to: *mut f32, count: usize) {
    let halves = row.first.cast::<u16>();
    let mut done = 0;
    // SAFETY: no position reaches `count`.
    unsafe {
        let from = TensorRef {
            dtype: row.dtype,
            shape: &[],
            bytes: std::slice::from_raw_parts(row.first, extent(row, count)),
        };
        match (row.dtype, row.column_stride) {
            (_, 0) => return std::slice::from_raw_parts_mut(to, count).fill(from.get::<f64>(0) as f32),
            (DType::Bool | DType::U8, 1) => {
                for at in 0..count {
                    *to.add(at) = f32::from(*row.first.add(at));
                }
                return;
            }
            (DType::I8, 1) => {
                for at in 0..count {
                    *to.add(at) = f32::from(*row.first.add(at) as i8);
                }
                return;
            }
            (DType::F16 | DType::BF16, 1) => {
                while done + V::LANES <= count {
                    let from = halves.add(done);
                    if row.dtype == DType::F16 { V::load_f16(from) } else { V::load_bf16(from) }.store(to.add(done));
                    done += V::LANES;
                }
            }
            _ => {}
        }
        (done..count).for_each(|at| *to.add(at) = from.get::<f64>(at * row.column_stride) as f32);
    }
}

/// # Safety
/// Both hold `count` elements, at least one, and do not overlap.
#[inline(always)]
pub unsafe fn narrow<V: Vector>(from: *const f32, row: Grid, count: usize) {
    let halves = row.first.cast::<u16>();
    let mut done = 0;
    // SAFETY: no position reaches `count`.
    unsafe {
        match (row.dtype, row.column_stride) {
            (DType::Bool, 1) => {
                for at in 0..count {
                    *row.first.add(at) = u8::from(*from.add(at) != 0.0);
                }
                return;
            }
            // The loop has made whole numbers of them, in the dtype's range.
            (DType::U8 | DType::I8, stride) => {
                for at in 0..count {
                    *row.first.add(at * stride) = (*from.add(at) + math::ROUNDER).to_bits() as u8;
                }
                return;
            }
            (DType::BF16, 1) => {
                for at in 0..count {
                    *halves.add(at) = bf16_bits(*from.add(at));
                }
                return;
            }
            (DType::F16, 1) => {
                while done + V::LANES <= count {
                    V::load(from.add(done)).store_f16(halves.add(done));
                    done += V::LANES;
                }
            }
            _ => {}
        }
        for at in done..count {
            let bytes = std::slice::from_raw_parts_mut(row.from(0, at).first, row.dtype.size());
            TensorMut { dtype: row.dtype, shape: &[], bytes }.set(0, f64::from(*from.add(at)));
        }
    }
}

/// The value after a round trip through u8 or i8, which drops a fraction and wraps around.
#[inline(always)]
pub fn wrapped(value: f32, dtype: DType) -> f32 {
    let whole = value as i64;
    if dtype == DType::U8 { f32::from(whole as u8) } else { f32::from(whole as i8) }
}

/// The value after a round trip through `dtype`, which is bool, f16 or bf16.
#[inline(always)]
pub fn rounded<V: Vector>(x: V, dtype: DType) -> V {
    let mut halves = [0; 16];
    // SAFETY: no vector has more than 16 lanes.
    unsafe {
        match dtype {
            DType::Bool => x.if_equal(V::splat(0.0), V::splat(0.0), V::splat(1.0)),
            DType::F16 => {
                x.store_f16(halves.as_mut_ptr());
                V::load_f16(halves.as_ptr())
            }
            _ => x.round_to_bf16(),
        }
    }
}
