//! Dot products on x86: with VNNI in both widths, with AVX2 alone, and of bf16.

use std::arch::x86_64::*;

use super::macros::intrinsics;
use super::x86::{Avx2, Avx512, transposed_words};
use super::{ByteDot, DotRoutine, MicroKernel, ProductRoutine};

/// # Safety
/// The processor must have these features, and the routine's pointers must be valid.
#[inline(never)]
#[target_feature(enable = "avx512vnni,avx512f,avx512bw,avx512vl,avx2,fma,f16c")]
pub unsafe fn with_avx512_vnni(routine: &impl DotRoutine) {
    // SAFETY: the caller answers for both.
    unsafe { routine.run::<Avx512Vnni>() }
}

/// # Safety
/// The processor must have these features, and the routine's pointers must be valid.
#[inline(never)]
#[target_feature(enable = "avxvnni,avx2,fma,f16c")]
pub unsafe fn with_avx_vnni(routine: &impl DotRoutine) {
    // SAFETY: the caller answers for both.
    unsafe { routine.run::<AvxVnni>() }
}

/// # Safety
/// The processor must have these features, and the routine's pointers must be valid.
#[inline(never)]
#[target_feature(enable = "avx2,fma,f16c")]
pub unsafe fn with_avx2(routine: &impl DotRoutine) {
    // SAFETY: the caller answers for both.
    unsafe { routine.run::<Avx2Widened>() }
}

/// # Safety
/// The processor must have these features, and the routine's pointers must be valid.
#[inline(never)]
#[target_feature(enable = "avx512bf16,avx512f,avx512bw,avx512vl,avx2,fma,f16c")]
pub unsafe fn with_avx512_bf16(routine: &impl ProductRoutine) {
    // SAFETY: the caller answers for both.
    unsafe { routine.run::<Avx512Bf16>() }
}

/// # Safety
/// The processor must have these features, and the routine's pointers must be valid.
#[inline(never)]
#[target_feature(enable = "avx2,fma,f16c")]
pub unsafe fn with_avx2_saturating(routine: &impl ProductRoutine) {
    // SAFETY: the caller answers for both.
    unsafe { routine.run::<Avx2Saturating>() }
}

/// # Safety
/// The processor must have these features, and the routine's pointers must be valid.
#[inline(never)]
#[target_feature(enable = "avx2,fma,f16c")]
pub unsafe fn with_avx2_nibbles(routine: &impl ProductRoutine) {
    // SAFETY: the caller answers for both.
    unsafe { routine.run::<Avx2Nibbles>() }
}

const UPPER_NIBBLES: i32 = 0xf0f0_f0f0_u32 as i32;

struct Avx512Vnni;

impl ByteDot for Avx512Vnni {
    type Floats = Avx512;
    type Words = __m512i;
    type Bytes = __m512i;
    const TILE_ROWS: usize = 6;

    intrinsics! {
        fn splat(word: i32) -> __m512i { _mm512_set1_epi32(word) }
        unsafe fn load(from: *const i32) -> __m512i { _mm512_loadu_si512(from.cast()) }
        unsafe fn store(words: __m512i, to: *mut i32) { _mm512_storeu_si512(to.cast(), words) }
        // Unpacking works within each 128 bits, which the first permutation makes up for.
        fn interleave(runs: [__m512i; 4]) -> [__m512i; 4] {
            let [mut a, mut b, mut c, mut d] = runs;
            for run in [&mut a, &mut b, &mut c, &mut d] {
                *run = transposed_words(*run);
            }
            let low = [_mm512_unpacklo_epi8(a, b), _mm512_unpacklo_epi8(c, d)];
            let high = [_mm512_unpackhi_epi8(a, b), _mm512_unpackhi_epi8(c, d)];
            [
                _mm512_unpacklo_epi16(low[0], low[1]),
                _mm512_unpackhi_epi16(low[0], low[1]),
                _mm512_unpacklo_epi16(high[0], high[1]),
                _mm512_unpackhi_epi16(high[0], high[1]),
            ]
        }
        fn add(a: __m512i, b: __m512i) -> __m512i { _mm512_add_epi32(a, b) }
        fn to_floats(sums: __m512i) -> Avx512 { Avx512(_mm512_cvtepi32_ps(sums)) }
        fn nibbles(words: __m512i, upper: bool) -> __m512i {
            _mm512_and_si512(if upper { words } else { _mm512_slli_epi32::<4>(words) }, Self::splat(UPPER_NIBBLES))
        }
        fn dot(sums: __m512i, unsigned: __m512i, signed: __m512i) -> __m512i {
            _mm512_dpbusd_epi32(sums, unsigned, signed)
        }
    }

    #[inline(always)]
    fn unsigned(words: __m512i) -> __m512i {
        words
    }

    #[inline(always)]
    fn signed(words: __m512i) -> __m512i {
        words
    }
}

/// What both sets of 256 bits do alike.
macro_rules! words_of_256_bits {
    () => {
        type Floats = Avx2;
        type Words = __m256i;

        intrinsics! {
            fn splat(word: i32) -> __m256i { _mm256_set1_epi32(word) }
            unsafe fn load(from: *const i32) -> __m256i { _mm256_loadu_si256(from.cast()) }
            unsafe fn store(words: __m256i, to: *mut i32) { _mm256_storeu_si256(to.cast(), words) }
            fn interleave(runs: [__m256i; 4]) -> [__m256i; 4] {
                let [mut a, mut b, mut c, mut d] = runs;
                for run in [&mut a, &mut b, &mut c, &mut d] {
                    *run = _mm256_permutevar8x32_epi32(*run, _mm256_setr_epi32(0, 2, 4, 6, 1, 3, 5, 7));
                }
                let low = [_mm256_unpacklo_epi8(a, b), _mm256_unpacklo_epi8(c, d)];
                let high = [_mm256_unpackhi_epi8(a, b), _mm256_unpackhi_epi8(c, d)];
                [
                    _mm256_unpacklo_epi16(low[0], low[1]),
                    _mm256_unpackhi_epi16(low[0], low[1]),
                    _mm256_unpacklo_epi16(high[0], high[1]),
                    _mm256_unpackhi_epi16(high[0], high[1]),
                ]
            }
            fn add(a: __m256i, b: __m256i) -> __m256i { _mm256_add_epi32(a, b) }
            fn to_floats(sums: __m256i) -> Avx2 { Avx2(_mm256_cvtepi32_ps(sums)) }
            fn nibbles(words: __m256i, upper: bool) -> __m256i {
                _mm256_and_si256(if upper { words } else { _mm256_slli_epi32::<4>(words) }, Self::splat(UPPER_NIBBLES))
            }
        }
    };
}

struct AvxVnni;

impl ByteDot for AvxVnni {
    words_of_256_bits!();
    type Bytes = __m256i;
    const TILE_ROWS: usize = 6;

    intrinsics! {
        fn dot(sums: __m256i, unsigned: __m256i, signed: __m256i) -> __m256i {
            _mm256_dpbusd_avx_epi32(sums, unsigned, signed)
        }
    }

    #[inline(always)]
    fn unsigned(words: __m256i) -> __m256i {
        words
    }

    #[inline(always)]
    fn signed(words: __m256i) -> __m256i {
        words
    }
}

/// AVX2's own product of bytes saturates at 16 bits, so the even and the odd bytes are each widened first.
struct Avx2Widened;

impl ByteDot for Avx2Widened {
    words_of_256_bits!();
    type Bytes = [__m256i; 2];
    const TILE_ROWS: usize = 4;

    intrinsics! {
        fn unsigned(words: __m256i) -> [__m256i; 2] {
            [_mm256_and_si256(words, _mm256_set1_epi16(0xff)), _mm256_srli_epi16::<8>(words)]
        }
        fn signed(words: __m256i) -> [__m256i; 2] {
            [_mm256_srai_epi16::<8>(_mm256_slli_epi16::<8>(words)), _mm256_srai_epi16::<8>(words)]
        }
        fn dot(sums: __m256i, unsigned: [__m256i; 2], signed: [__m256i; 2]) -> __m256i {
            let with_even = _mm256_add_epi32(sums, _mm256_madd_epi16(unsigned[0], signed[0]));
            _mm256_add_epi32(with_even, _mm256_madd_epi16(unsigned[1], signed[1]))
        }
    }
}

/// AVX2's own product of bytes, for weights that cannot make it saturate.
struct Avx2Saturating;

impl MicroKernel for Avx2Saturating {
    type Floats = Avx2;
    type Left = __m256i;
    type Right = __m256i;
    type Sums = __m256i;
    const TILE_ROWS: usize = 4;
    const SATURATES: bool = true;

    intrinsics! {
        fn zeros() -> __m256i { _mm256_setzero_si256() }
        unsafe fn load_sums(from: *const i32) -> __m256i { _mm256_loadu_si256(from.cast()) }
        unsafe fn left(from: *const u8) -> __m256i { _mm256_set1_epi32(from.cast::<i32>().read_unaligned()) }
        unsafe fn right(from: *const u8, _phase: usize) -> __m256i { _mm256_loadu_si256(from.cast()) }
        fn multiply_add(left: __m256i, right: __m256i, sums: __m256i) -> __m256i {
            _mm256_add_epi32(sums, _mm256_madd_epi16(_mm256_maddubs_epi16(left, right), _mm256_set1_epi16(1)))
        }
        fn to_floats(sums: __m256i) -> Avx2 { Avx2(_mm256_cvtepi32_ps(sums)) }
    }
}

/// u8 times int4. Sixteen such products fit an i16, so AVX2's own product of bytes is exact, and is widened seldom.
struct Avx2Nibbles;

impl MicroKernel for Avx2Nibbles {
    type Floats = Avx2;
    type Left = __m256i;
    type Right = __m256i;
    type Sums = __m256i;
    const PHASES: usize = 2;
    const TILE_ROWS: usize = 4;
    const NARROW_ROWS: Option<usize> = Some(4);

    intrinsics! {
        fn zeros() -> __m256i { _mm256_setzero_si256() }
        unsafe fn load_sums(from: *const i32) -> __m256i { _mm256_loadu_si256(from.cast()) }
        unsafe fn left(from: *const u8) -> __m256i { _mm256_set1_epi32(from.cast::<i32>().read_unaligned()) }
        unsafe fn right(from: *const u8, phase: usize) -> __m256i {
            let signed = _mm_setr_epi8(0, 1, 2, 3, 4, 5, 6, 7, -8, -7, -6, -5, -4, -3, -2, -1);
            let bytes = _mm256_loadu_si256(from.cast());
            let in_lower_half = if phase == 1 { _mm256_srli_epi16::<4>(bytes) } else { bytes };
            let nibbles = _mm256_and_si256(in_lower_half, _mm256_set1_epi8(15));
            _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(signed), nibbles)
        }
        fn multiply_add(left: __m256i, right: __m256i, sums: __m256i) -> __m256i {
            _mm256_add_epi16(sums, _mm256_maddubs_epi16(left, right))
        }
        // The other sets give 16 times the product.
        fn widen(narrow: __m256i, sums: __m256i) -> __m256i {
            _mm256_add_epi32(sums, _mm256_madd_epi16(narrow, _mm256_set1_epi16(16)))
        }
        fn to_floats(sums: __m256i) -> Avx2 { Avx2(_mm256_cvtepi32_ps(sums)) }
    }
}

/// Pairs of bf16 on both sides, with f32 sums.
struct Avx512Bf16;

impl MicroKernel for Avx512Bf16 {
    type Floats = Avx512;
    type Left = __m512i;
    type Right = __m512i;
    type Sums = __m512;

    intrinsics! {
        fn zeros() -> __m512 { _mm512_setzero_ps() }
        unsafe fn load_sums(from: *const i32) -> __m512 { _mm512_loadu_ps(from.cast()) }
        unsafe fn left(from: *const u8) -> __m512i { _mm512_set1_epi32(from.cast::<i32>().read_unaligned()) }
        unsafe fn right(from: *const u8, _phase: usize) -> __m512i { _mm512_loadu_si512(from.cast()) }
        fn multiply_add(left: __m512i, right: __m512i, sums: __m512) -> __m512 {
            let as_pairs = std::mem::transmute::<__m512i, __m512bh>;
            _mm512_dpbf16_ps(sums, as_pairs(left), as_pairs(right))
        }
    }

    #[inline(always)]
    fn to_floats(sums: __m512) -> Avx512 {
        Avx512(sums)
    }
}
