//! AVX2 and AVX-512. Values of these types exist only inside [`with_avx2`] and [`with_avx512`].

use std::arch::x86_64::*;

use super::macros::{arithmetic, intrinsics};
use super::{BIASED, LOWEST_MANTISSA, Routine, Vector};

#[derive(Clone, Copy)]
pub struct Avx2(pub(super) __m256);

#[derive(Clone, Copy)]
pub struct Avx512(pub(super) __m512);

/// # Safety
/// The processor must have these features, and the routine's pointers must be valid.
#[inline(never)]
#[target_feature(enable = "avx2,fma,f16c")]
pub unsafe fn with_avx2(routine: &impl Routine) {
    // SAFETY: the caller answers for both.
    unsafe { routine.run::<Avx2>() }
}

#[target_feature(enable = "avx2,fma,f16c")]
pub fn loops_with_avx2<R>(loops: impl FnOnce() -> R) -> R {
    loops()
}

/// # Safety
/// The processor must have these features, and the routine's pointers must be valid.
#[inline(never)]
#[target_feature(enable = "avx512f,avx512bw,avx512vl,avx2,fma,f16c")]
pub unsafe fn with_avx512(routine: &impl Routine) {
    // SAFETY: the caller answers for both.
    unsafe { routine.run::<Avx512>() }
}

arithmetic!(Avx2: Add add _mm256_add_ps, Sub sub _mm256_sub_ps, Mul mul _mm256_mul_ps, Div div _mm256_div_ps);
arithmetic!(Avx512: Add add _mm512_add_ps, Sub sub _mm512_sub_ps, Mul mul _mm512_mul_ps, Div div _mm512_div_ps);

intrinsics! {
    fn shift_count(bits: usize) -> __m128i { _mm_cvtsi32_si128(bits as i32) }
}

/// Takes the words as a matrix of four by four.
/// # Safety
/// The processor must have AVX-512.
#[inline(always)]
pub(super) unsafe fn transposed_words(words: __m512i) -> __m512i {
    // SAFETY: the caller answers for the processor.
    unsafe { _mm512_permutexvar_epi32(_mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15), words) }
}

impl Avx2 {
    intrinsics! {
        fn first_lanes(count: usize) -> __m256i {
            _mm256_cmpgt_epi32(_mm256_set1_epi32(count as i32), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7))
        }
        fn halves(self) -> (__m128, __m128) { (_mm256_castps256_ps128(self.0), _mm256_extractf128_ps::<1>(self.0)) }
    }
}

impl Vector for Avx2 {
    const LANES: usize = 8;
    const TILE_PANELS: usize = 1;

    intrinsics! {
        unsafe fn call(routine: &impl Routine) { with_avx2(routine) }
        fn splat(value: f32) -> Self { Avx2(_mm256_set1_ps(value)) }
        unsafe fn load(from: *const f32) -> Self { Avx2(_mm256_loadu_ps(from)) }
        unsafe fn store(self, to: *mut f32) { _mm256_storeu_ps(to, self.0) }
        unsafe fn load_first(from: *const f32, count: usize) -> Self {
            Avx2(_mm256_maskload_ps(from, Avx2::first_lanes(count)))
        }
        // A masked store is very slow on AMD's processors.
        unsafe fn store_first(self, to: *mut f32, count: usize) {
            let (mut rest, high) = self.halves();
            if count & 4 != 0 {
                _mm_storeu_ps(to, rest);
                rest = high;
            }
            if count & 2 != 0 {
                to.add(count & 4).cast::<f64>().write_unaligned(_mm_cvtsd_f64(_mm_castps_pd(rest)));
                rest = _mm_movehl_ps(rest, rest);
            }
            if count & 1 != 0 {
                _mm_store_ss(to.add(count & 6), rest);
            }
        }
        unsafe fn load_f16(from: *const u16) -> Self { Avx2(_mm256_cvtph_ps(_mm_loadu_si128(from.cast()))) }
        unsafe fn load_bf16(from: *const u16) -> Self {
            Avx2(_mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(_mm_loadu_si128(from.cast())))))
        }
        unsafe fn store_f16(self, to: *mut u16) {
            _mm_storeu_si128(to.cast(), _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(self.0))
        }
        unsafe fn load_bf16_of_pair(from: *const u32, position: usize) -> Self {
            let first = _mm256_slli_epi32::<16>(_mm256_loadu_si256(from.cast()));
            // With another instruction, or the compiler would load once and spill the pairs for lack of registers.
            let second = _mm256_and_si256(_mm256_lddqu_si256(from.cast()), _mm256_set1_epi32(-1 << 16));
            Avx2(_mm256_castsi256_ps(if position == 0 { first } else { second }))
        }
        unsafe fn load_bit_field(from: *const i32, first: usize, width: usize) -> Self {
            let at_top = _mm256_sll_epi32(_mm256_loadu_si256(from.cast()), shift_count(32 - first - width));
            Avx2(_mm256_cvtepi32_ps(_mm256_sra_epi32(at_top, shift_count(32 - width))))
        }
        unsafe fn load_u8(from: *const u8) -> Self {
            Avx2(_mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadl_epi64(from.cast()))))
        }
        unsafe fn store_low_bytes(self, to: *mut u8) {
            let in_halves = _mm256_shuffle_epi8(_mm256_castps_si256(self.0), _mm256_set1_epi32(0x0c08_0400));
            let together = _mm256_permutevar8x32_epi32(in_halves, _mm256_setr_epi32(0, 4, 0, 0, 0, 0, 0, 0));
            _mm_storel_epi64(to.cast(), _mm256_castsi256_si128(together))
        }
        // Each pack saturates, and works within halves, which the permutation undoes.
        unsafe fn store_quantized(four: [Self; 4], zero_point: u8, range: [u8; 2], to: *mut u8) {
            let highest = Self::splat(f32::from(range[1]) - f32::from(zero_point));
            let mut halves = [_mm256_set1_epi16(zero_point.into()); 2];
            for (half, pair) in halves.iter_mut().zip(four.as_chunks::<2>().0) {
                let first = _mm256_cvtps_epi32(highest.min(pair[0]).0);
                let second = _mm256_cvtps_epi32(highest.min(pair[1]).0);
                *half = _mm256_adds_epi16(_mm256_packs_epi32(first, second), *half);
            }
            let bytes = _mm256_max_epu8(_mm256_packus_epi16(halves[0], halves[1]), _mm256_set1_epi8(range[0] as i8));
            let in_order = _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
            _mm256_storeu_si256(to.cast(), in_order)
        }
        fn round(self) -> Self { Avx2(_mm256_round_ps::<{ _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC }>(self.0)) }
        fn round_to_bf16(self) -> Self {
            let bits = _mm256_castps_si256(self.0);
            let is_odd = _mm256_and_si256(_mm256_srli_epi32::<16>(bits), _mm256_set1_epi32(1));
            let raised = _mm256_add_epi32(_mm256_add_epi32(bits, _mm256_set1_epi32(0x7fff)), is_odd);
            let rounded = Avx2(_mm256_castsi256_ps(_mm256_and_si256(raised, _mm256_set1_epi32(-1 << 16))));
            self.if_equal(self, rounded, Self::splat(f32::NAN))
        }
        fn split_exponent(self) -> (Self, Self) {
            let bits = _mm256_castps_si256(self.0);
            let exponent = _mm256_srai_epi32::<23>(_mm256_sub_epi32(bits, _mm256_set1_epi32(LOWEST_MANTISSA)));
            let mantissa = _mm256_sub_epi32(bits, _mm256_slli_epi32::<23>(exponent));
            (Avx2(_mm256_castsi256_ps(mantissa)), Avx2(_mm256_cvtepi32_ps(exponent)))
        }
        fn mul_add(self, factor: Self, addend: Self) -> Self { Avx2(_mm256_fmadd_ps(self.0, factor.0, addend.0)) }
        fn max(self, other: Self) -> Self { Avx2(_mm256_max_ps(self.0, other.0)) }
        fn min(self, other: Self) -> Self { Avx2(_mm256_min_ps(self.0, other.0)) }
        fn sqrt(self) -> Self { Avx2(_mm256_sqrt_ps(self.0)) }
        fn abs(self) -> Self { Avx2(_mm256_andnot_ps(_mm256_set1_ps(-0.0), self.0)) }
        fn copysign(self, other: Self) -> Self {
            Avx2(_mm256_or_ps(self.abs().0, _mm256_and_ps(_mm256_set1_ps(-0.0), other.0)))
        }
        fn floor(self) -> Self { Avx2(_mm256_floor_ps(self.0)) }
        fn pow2(self) -> Self {
            Avx2(_mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_castps_si256((self + Self::splat(BIASED)).0))))
        }
        fn if_less(self, other: Self, then: Self, otherwise: Self) -> Self {
            Avx2(_mm256_blendv_ps(otherwise.0, then.0, _mm256_cmp_ps::<_CMP_LT_OQ>(self.0, other.0)))
        }
        fn if_less_equal(self, other: Self, then: Self, otherwise: Self) -> Self {
            Avx2(_mm256_blendv_ps(otherwise.0, then.0, _mm256_cmp_ps::<_CMP_LE_OQ>(self.0, other.0)))
        }
        fn if_equal(self, other: Self, then: Self, otherwise: Self) -> Self {
            Avx2(_mm256_blendv_ps(otherwise.0, then.0, _mm256_cmp_ps::<_CMP_EQ_OQ>(self.0, other.0)))
        }
        fn sum(self) -> f32 {
            let four = _mm_add_ps(self.halves().0, self.halves().1);
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        }
        fn greatest(self) -> f32 {
            let four = _mm_max_ps(self.halves().0, self.halves().1);
            let two = _mm_max_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)))
        }
        unsafe fn transpose(from: *const f32, from_stride: usize, to: *mut f32, to_stride: usize) {
            for half in [0, 4] {
                // Each vector holds four columns of a row and of the row four below it.
                let mut rows = [_mm256_setzero_ps(); 4];
                for (index, row) in rows.iter_mut().enumerate() {
                    let upper = from.add(index * from_stride + half);
                    *row = _mm256_loadu2_m128(upper.add(4 * from_stride), upper);
                }
                let low_ab = _mm256_unpacklo_ps(rows[0], rows[1]);
                let low_cd = _mm256_unpacklo_ps(rows[2], rows[3]);
                let high_ab = _mm256_unpackhi_ps(rows[0], rows[1]);
                let high_cd = _mm256_unpackhi_ps(rows[2], rows[3]);
                _mm256_storeu_ps(to.add(half * to_stride), _mm256_shuffle_ps::<0x44>(low_ab, low_cd));
                _mm256_storeu_ps(to.add((half + 1) * to_stride), _mm256_shuffle_ps::<0xEE>(low_ab, low_cd));
                _mm256_storeu_ps(to.add((half + 2) * to_stride), _mm256_shuffle_ps::<0x44>(high_ab, high_cd));
                _mm256_storeu_ps(to.add((half + 3) * to_stride), _mm256_shuffle_ps::<0xEE>(high_ab, high_cd));
            }
        }
    }
}

impl Vector for Avx512 {
    const LANES: usize = 16;
    const TILE_PANELS: usize = 4;

    intrinsics! {
        unsafe fn call(routine: &impl Routine) { with_avx512(routine) }
        fn splat(value: f32) -> Self { Avx512(_mm512_set1_ps(value)) }
        unsafe fn load(from: *const f32) -> Self { Avx512(_mm512_loadu_ps(from)) }
        unsafe fn store(self, to: *mut f32) { _mm512_storeu_ps(to, self.0) }
        unsafe fn load_first(from: *const f32, count: usize) -> Self {
            Avx512(_mm512_maskz_loadu_ps((1u16 << count) - 1, from))
        }
        unsafe fn store_first(self, to: *mut f32, count: usize) {
            _mm512_mask_storeu_ps(to, (1u16 << count) - 1, self.0)
        }
        unsafe fn load_f16(from: *const u16) -> Self { Avx512(_mm512_cvtph_ps(_mm256_loadu_si256(from.cast()))) }
        unsafe fn load_bf16(from: *const u16) -> Self {
            let widened = _mm512_cvtepu16_epi32(_mm256_loadu_si256(from.cast()));
            Avx512(_mm512_castsi512_ps(_mm512_slli_epi32::<16>(widened)))
        }
        unsafe fn store_f16(self, to: *mut u16) {
            _mm256_storeu_si256(to.cast(), _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(self.0))
        }
        unsafe fn load_bf16_of_pair(from: *const u32, position: usize) -> Self {
            let pairs = _mm512_loadu_si512(from.cast());
            let second = _mm512_and_si512(pairs, _mm512_set1_epi32(-1 << 16));
            Avx512(_mm512_castsi512_ps(if position == 0 { _mm512_slli_epi32::<16>(pairs) } else { second }))
        }
        unsafe fn load_bit_field(from: *const i32, first: usize, width: usize) -> Self {
            let at_top = _mm512_sll_epi32(_mm512_loadu_si512(from.cast()), shift_count(32 - first - width));
            Avx512(_mm512_cvtepi32_ps(_mm512_sra_epi32(at_top, shift_count(32 - width))))
        }
        unsafe fn load_u8(from: *const u8) -> Self {
            Avx512(_mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(_mm_loadu_si128(from.cast()))))
        }
        unsafe fn load_u8_up_to(from: *const u8, count: usize) -> Self {
            if count >= Self::LANES {
                return Self::load_u8(from);
            }
            Avx512(_mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(_mm_maskz_loadu_epi8((1u16 << count) - 1, from.cast()))))
        }
        unsafe fn store_low_bytes(self, to: *mut u8) {
            _mm_storeu_si128(to.cast(), _mm512_cvtepi32_epi8(_mm512_castps_si512(self.0)))
        }
        unsafe fn store_low_bytes_up_to(self, to: *mut u8, count: usize) {
            if count >= Self::LANES {
                return self.store_low_bytes(to);
            }
            _mm_mask_storeu_epi8(to.cast(), (1u16 << count) - 1, _mm512_cvtepi32_epi8(_mm512_castps_si512(self.0)))
        }
        unsafe fn store_quantized(four: [Self; 4], zero_point: u8, range: [u8; 2], to: *mut u8) {
            let highest = Self::splat(f32::from(range[1]) - f32::from(zero_point));
            let mut halves = [_mm512_set1_epi16(zero_point.into()); 2];
            for (half, pair) in halves.iter_mut().zip(four.as_chunks::<2>().0) {
                let first = _mm512_cvtps_epi32(highest.min(pair[0]).0);
                let second = _mm512_cvtps_epi32(highest.min(pair[1]).0);
                *half = _mm512_adds_epi16(_mm512_packs_epi32(first, second), *half);
            }
            let bytes = _mm512_max_epu8(_mm512_packus_epi16(halves[0], halves[1]), _mm512_set1_epi8(range[0] as i8));
            _mm512_storeu_si512(to.cast(), transposed_words(bytes))
        }
        fn round(self) -> Self {
            Avx512(_mm512_roundscale_ps::<{ _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC }>(self.0))
        }
        fn round_to_bf16(self) -> Self {
            let bits = _mm512_castps_si512(self.0);
            let is_odd = _mm512_and_si512(_mm512_srli_epi32::<16>(bits), _mm512_set1_epi32(1));
            let raised = _mm512_add_epi32(_mm512_add_epi32(bits, _mm512_set1_epi32(0x7fff)), is_odd);
            let rounded = Avx512(_mm512_castsi512_ps(_mm512_and_si512(raised, _mm512_set1_epi32(-1 << 16))));
            self.if_equal(self, rounded, Self::splat(f32::NAN))
        }
        fn split_exponent(self) -> (Self, Self) {
            let bits = _mm512_castps_si512(self.0);
            let exponent = _mm512_srai_epi32::<23>(_mm512_sub_epi32(bits, _mm512_set1_epi32(LOWEST_MANTISSA)));
            let mantissa = _mm512_sub_epi32(bits, _mm512_slli_epi32::<23>(exponent));
            (Avx512(_mm512_castsi512_ps(mantissa)), Avx512(_mm512_cvtepi32_ps(exponent)))
        }
        fn mul_add(self, factor: Self, addend: Self) -> Self { Avx512(_mm512_fmadd_ps(self.0, factor.0, addend.0)) }
        fn max(self, other: Self) -> Self { Avx512(_mm512_max_ps(self.0, other.0)) }
        fn min(self, other: Self) -> Self { Avx512(_mm512_min_ps(self.0, other.0)) }
        fn sqrt(self) -> Self { Avx512(_mm512_sqrt_ps(self.0)) }
        fn abs(self) -> Self { Avx512(_mm512_abs_ps(self.0)) }
        fn copysign(self, other: Self) -> Self {
            let sign = _mm512_and_si512(_mm512_set1_epi32(i32::MIN), _mm512_castps_si512(other.0));
            Avx512(_mm512_castsi512_ps(_mm512_or_si512(_mm512_castps_si512(self.abs().0), sign)))
        }
        fn floor(self) -> Self { Avx512(_mm512_roundscale_ps::<{ _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC }>(self.0)) }
        fn pow2(self) -> Self {
            Avx512(_mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_castps_si512((self + Self::splat(BIASED)).0))))
        }
        fn if_less(self, other: Self, then: Self, otherwise: Self) -> Self {
            Avx512(_mm512_mask_blend_ps(_mm512_cmp_ps_mask::<_CMP_LT_OQ>(self.0, other.0), otherwise.0, then.0))
        }
        fn if_less_equal(self, other: Self, then: Self, otherwise: Self) -> Self {
            Avx512(_mm512_mask_blend_ps(_mm512_cmp_ps_mask::<_CMP_LE_OQ>(self.0, other.0), otherwise.0, then.0))
        }
        fn if_equal(self, other: Self, then: Self, otherwise: Self) -> Self {
            Avx512(_mm512_mask_blend_ps(_mm512_cmp_ps_mask::<_CMP_EQ_OQ>(self.0, other.0), otherwise.0, then.0))
        }
        fn sum(self) -> f32 { _mm512_reduce_add_ps(self.0) }
        fn greatest(self) -> f32 { _mm512_reduce_max_ps(self.0) }
        unsafe fn transpose(from: *const f32, from_stride: usize, to: *mut f32, to_stride: usize) {
            Avx2::transpose(from, from_stride, to, to_stride)
        }
    }
}
