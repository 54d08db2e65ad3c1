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
            (DType::Bool | DType::U8, 1) => return widen_run::<u8>(row, to, count, f32::from),
            (DType::I8, 1) => return widen_run::<i8>(row, to, count, f32::from),
            (DType::I32, 1) => return widen_run::<i32>(row, to, count, |whole| whole as f32),
            (DType::I64, 1) => return widen_run::<i64>(row, to, count, |whole| whole as f32),
            (DType::F64, 1) => return widen_run::<f64>(row, to, count, |double| double as f32),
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
/// As for [`widen`], and the row is a run of `T`.
#[inline(always)]
unsafe fn widen_run<T: Copy>(row: Grid, to: *mut f32, count: usize, convert: impl Fn(T) -> f32) {
    // SAFETY: no position reaches `count`.
    (0..count).for_each(|at| unsafe { *to.add(at) = convert(*row.first.cast::<T>().add(at)) });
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
            (DType::U8 | DType::I8, 1) => {
                for at in 0..count {
                    *row.first.add(at) = (*from.add(at) + math::ROUNDER).to_bits() as u8;
                }
                return;
            }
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
    // A larger float is a multiple of 256.
    let small = if value.abs() < i32::MAX as f32 { value } else { 0.0 };
    // SAFETY: it lies within i32. The checked conversion would keep a loop from vectorizing.
    let whole: i32 = unsafe { small.to_int_unchecked() };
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
