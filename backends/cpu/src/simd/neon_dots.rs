//! Dot products on Arm: with i8mm, with the older dot-product extension, with NEON alone, and of bf16.
//!
//! Each kernel's type is named only inside the `with_` function that has its features.

use std::arch::aarch64::*;
use std::arch::asm;

use super::macros::intrinsics;
use super::neon::Neon;
use super::{ByteDot, DotRoutine, MicroKernel, ProductRoutine};

/// # Safety
/// The processor must have this feature, and the routine's pointers must be valid.
#[inline(never)]
#[target_feature(enable = "i8mm")]
pub unsafe fn with_i8mm(routine: &impl DotRoutine) {
    // SAFETY: the caller answers for both.
    unsafe { routine.run::<I8mm>() }
}

/// # Safety
/// The processor must have this feature, and the routine's pointers must be valid.
#[inline(never)]
#[target_feature(enable = "dotprod")]
pub unsafe fn with_dotprod(routine: &impl DotRoutine) {
    // SAFETY: the caller answers for both.
    unsafe { routine.run::<Dotprod>() }
}

/// # Safety
/// The routine's pointers must be valid.
#[inline(never)]
pub unsafe fn with_widening(routine: &impl DotRoutine) {
    // SAFETY: the caller answers for the pointers.
    unsafe { routine.run::<Widened>() }
}

/// # Safety
/// The processor must have this feature, and the routine's pointers must be valid.
#[inline(never)]
#[target_feature(enable = "bf16")]
pub unsafe fn with_bf16(routine: &impl ProductRoutine) {
    // SAFETY: the caller answers for both.
    unsafe { routine.run::<Bf16>() }
}

/// An instruction that adds dot products to sums. Stable Rust has no intrinsics for these.
macro_rules! dot_instruction {
    ($name:ident, $feature:literal, $sums:ty, $text:literal) => {
        #[inline]
        #[target_feature(enable = $feature)]
        fn $name(mut sums: $sums, left: int32x4_t, right: int32x4_t) -> $sums {
            // SAFETY: the function has the feature, and the instruction touches only these registers.
            unsafe {
                asm!(
                    $text, inout(vreg) sums, in(vreg) left, in(vreg) right,
                    options(pure, nomem, nostack, preserves_flags)
                );
            }
            sums
        }
    };
}
dot_instruction!(usdot, "i8mm", int32x4_t, "usdot {:v}.4s, {:v}.16b, {:v}.16b");
dot_instruction!(sdot, "dotprod", int32x4_t, "sdot {:v}.4s, {:v}.16b, {:v}.16b");
dot_instruction!(bfdot, "bf16", float32x4_t, "bfdot {:v}.4s, {:v}.8h, {:v}.8h");

const UPPER_NIBBLES: i32 = 0xf0f0_f0f0_u32 as i32;
const SIGN_BITS: i32 = 0x8080_8080_u32 as i32;

/// What all three sets do alike.
macro_rules! words_of_128_bits {
    () => {
        type Floats = Neon;
        type Words = int32x4_t;

        intrinsics! {
            fn splat(word: i32) -> int32x4_t { vdupq_n_s32(word) }
            unsafe fn load(from: *const i32) -> int32x4_t { from.cast::<int32x4_t>().read_unaligned() }
            unsafe fn store(words: int32x4_t, to: *mut i32) { to.cast::<int32x4_t>().write_unaligned(words) }
            fn interleave(runs: [int32x4_t; 4]) -> [int32x4_t; 4] {
                let [a, b, c, d] = runs.map(|run| vreinterpretq_s8_s32(run));
                let low = [vzip1q_s8(a, c), vzip1q_s8(b, d)];
                let high = [vzip2q_s8(a, c), vzip2q_s8(b, d)];
                [
                    vreinterpretq_s32_s8(vzip1q_s8(low[0], low[1])),
                    vreinterpretq_s32_s8(vzip2q_s8(low[0], low[1])),
                    vreinterpretq_s32_s8(vzip1q_s8(high[0], high[1])),
                    vreinterpretq_s32_s8(vzip2q_s8(high[0], high[1])),
                ]
            }
            fn add(a: int32x4_t, b: int32x4_t) -> int32x4_t { vaddq_s32(a, b) }
            fn to_floats(sums: int32x4_t) -> Neon { Neon(vcvtq_f32_s32(sums)) }
            fn nibbles(words: int32x4_t, upper: bool) -> int32x4_t {
                if upper {
                    return vandq_s32(words, Self::splat(UPPER_NIBBLES));
                }
                vreinterpretq_s32_s8(vshlq_n_s8::<4>(vreinterpretq_s8_s32(words)))
            }
        }
    };
}

struct I8mm;

impl ByteDot for I8mm {
    words_of_128_bits!();
    type Bytes = int32x4_t;
    const TILE_ROWS: usize = 6;

    intrinsics! {
        fn dot(sums: int32x4_t, unsigned: int32x4_t, signed: int32x4_t) -> int32x4_t { usdot(sums, unsigned, signed) }
    }

    #[inline(always)]
    fn unsigned(words: int32x4_t) -> int32x4_t {
        words
    }

    #[inline(always)]
    fn signed(words: int32x4_t) -> int32x4_t {
        words
    }
}

/// `sdot` takes signed bytes on both sides, so 128 is taken from each unsigned one.
struct Dotprod;

impl ByteDot for Dotprod {
    words_of_128_bits!();
    type Bytes = int32x4_t;
    const TILE_ROWS: usize = 4;
    const IS_CENTERED: bool = true;

    intrinsics! {
        fn unsigned(words: int32x4_t) -> int32x4_t { veorq_s32(words, Self::splat(SIGN_BITS)) }
        fn dot(sums: int32x4_t, unsigned: int32x4_t, signed: int32x4_t) -> int32x4_t { sdot(sums, unsigned, signed) }
        fn uncenter(sums: int32x4_t, of_zeros: int32x4_t) -> int32x4_t { vsubq_s32(sums, of_zeros) }
    }

    #[inline(always)]
    fn signed(words: int32x4_t) -> int32x4_t {
        words
    }
}

/// The even and the odd bytes are each widened to 16 bits, which any product of two fits.
struct Widened;

impl ByteDot for Widened {
    words_of_128_bits!();
    type Bytes = [int16x8_t; 2];
    const TILE_ROWS: usize = 4;

    intrinsics! {
        fn unsigned(words: int32x4_t) -> [int16x8_t; 2] {
            let pairs = vreinterpretq_u16_s32(words);
            [vreinterpretq_s16_u16(vandq_u16(pairs, vdupq_n_u16(0xff))), vreinterpretq_s16_u16(vshrq_n_u16::<8>(pairs))]
        }
        fn signed(words: int32x4_t) -> [int16x8_t; 2] {
            let pairs = vreinterpretq_s16_s32(words);
            [vshrq_n_s16::<8>(vshlq_n_s16::<8>(pairs)), vshrq_n_s16::<8>(pairs)]
        }
        fn dot(sums: int32x4_t, unsigned: [int16x8_t; 2], signed: [int16x8_t; 2]) -> int32x4_t {
            let with_even = vpadalq_s16(sums, vmulq_s16(unsigned[0], signed[0]));
            vpadalq_s16(with_even, vmulq_s16(unsigned[1], signed[1]))
        }
    }
}

/// Pairs of bf16 on both sides, with f32 sums.
struct Bf16;

impl MicroKernel for Bf16 {
    type Floats = Neon;
    type Left = int32x4_t;
    type Right = int32x4_t;
    type Sums = float32x4_t;

    intrinsics! {
        fn zeros() -> float32x4_t { vdupq_n_f32(0.0) }
        unsafe fn load_sums(from: *const i32) -> float32x4_t { from.cast::<float32x4_t>().read_unaligned() }
        unsafe fn left(from: *const u8) -> int32x4_t { vdupq_n_s32(from.cast::<i32>().read_unaligned()) }
        unsafe fn right(from: *const u8, _phase: usize) -> int32x4_t { from.cast::<int32x4_t>().read_unaligned() }
        fn multiply_add(left: int32x4_t, right: int32x4_t, sums: float32x4_t) -> float32x4_t {
            bfdot(sums, left, right)
        }
    }

    #[inline(always)]
    fn to_floats(sums: float32x4_t) -> Neon {
        Neon(sums)
    }
}
