//! Arm's NEON, which every 64-bit Arm processor has.
//!
//! A tile of six rows by one panel has 24 sums, four vectors of weights and a factor in the 32 registers.

use std::arch::aarch64::*;
use std::arch::asm;

use super::macros::{arithmetic, intrinsics};
use super::{BIASED, LOWEST_MANTISSA, Routine, Vector};

#[derive(Clone, Copy)]
pub struct Neon(pub(super) float32x4_t);

/// # Safety
/// The routine's pointers must be valid.
#[inline(never)]
pub unsafe fn with_neon(routine: &impl Routine) {
    // SAFETY: the caller answers for the pointers.
    unsafe { routine.run::<Neon>() }
}

arithmetic!(Neon: Add add vaddq_f32, Sub sub vsubq_f32, Mul mul vmulq_f32, Div div vdivq_f32);

impl Neon {
    intrinsics! {
        fn bits(self) -> int32x4_t { vreinterpretq_s32_f32(self.0) }
        fn from_bits(bits: int32x4_t) -> Neon { Neon(vreinterpretq_f32_s32(bits)) }
    }
}

impl Vector for Neon {
    const LANES: usize = 4;
    const TILE_PANELS: usize = 1;

    intrinsics! {
        unsafe fn call(routine: &impl Routine) { with_neon(routine) }
        fn splat(value: f32) -> Self { Neon(vdupq_n_f32(value)) }
        unsafe fn load(from: *const f32) -> Self { Neon(from.cast::<float32x4_t>().read_unaligned()) }
        unsafe fn store(self, to: *mut f32) { to.cast::<float32x4_t>().write_unaligned(self.0) }
        unsafe fn load_first(from: *const f32, count: usize) -> Self {
            let mut lanes = vdupq_n_f32(0.0);
            if count > 0 {
                lanes = vsetq_lane_f32::<0>(from.read_unaligned(), lanes);
            }
            if count > 1 {
                lanes = vsetq_lane_f32::<1>(from.add(1).read_unaligned(), lanes);
            }
            if count > 2 {
                lanes = vsetq_lane_f32::<2>(from.add(2).read_unaligned(), lanes);
            }
            Neon(lanes)
        }
        unsafe fn store_first(self, to: *mut f32, count: usize) {
            let mut rest = vget_low_f32(self.0);
            if count & 2 != 0 {
                to.cast::<float32x2_t>().write_unaligned(rest);
                rest = vget_high_f32(self.0);
            }
            if count & 1 != 0 {
                to.add(count & 2).write_unaligned(vget_lane_f32::<0>(rest));
            }
        }
        // The oldest Rust that we support has no intrinsics for f16.
        unsafe fn load_f16(from: *const u16) -> Self {
            let halves = from.cast::<uint16x4_t>().read_unaligned();
            let floats;
            asm!(
                "fcvtl {:v}.4s, {:v}.4h", lateout(vreg) floats, in(vreg) halves,
                options(pure, nomem, nostack, preserves_flags)
            );
            Neon(floats)
        }
        unsafe fn store_f16(self, to: *mut u16) {
            let halves: uint16x4_t;
            asm!(
                "fcvtn {:v}.4h, {:v}.4s", lateout(vreg) halves, in(vreg) self.0,
                options(pure, nomem, nostack, preserves_flags)
            );
            to.cast::<uint16x4_t>().write_unaligned(halves)
        }
        unsafe fn load_bf16(from: *const u16) -> Self {
            Neon(vreinterpretq_f32_u32(vshll_n_u16::<16>(from.cast::<uint16x4_t>().read_unaligned())))
        }
        unsafe fn load_bf16_of_pair(from: *const u32, position: usize) -> Self {
            let pairs = Neon::load(from.cast()).bits();
            let second = vandq_s32(pairs, vdupq_n_s32(-1 << 16));
            Neon::from_bits(if position == 0 { vshlq_n_s32::<16>(pairs) } else { second })
        }
        // A negative count shifts to the right.
        unsafe fn load_bit_field(from: *const i32, first: usize, width: usize) -> Self {
            let at_top = vshlq_s32(Neon::load(from.cast()).bits(), vdupq_n_s32((32 - first - width) as i32));
            Neon(vcvtq_f32_s32(vshlq_s32(at_top, vdupq_n_s32(width as i32 - 32))))
        }
        unsafe fn load_u8(from: *const u8) -> Self {
            let bytes = vcreate_u8(from.cast::<u32>().read_unaligned().into());
            Neon(vcvtq_f32_u32(vmovl_u16(vget_low_u16(vmovl_u8(bytes)))))
        }
        unsafe fn store_low_bytes(self, to: *mut u8) {
            let halves = vmovn_s32(self.bits());
            let bytes = vmovn_s16(vcombine_s16(halves, halves));
            to.cast::<u32>().write_unaligned(vget_lane_u32::<0>(vreinterpret_u32_s8(bytes)))
        }
        // Each step saturates. The conversion makes NaN zero, where the other sets make it the lowest value.
        unsafe fn store_quantized(four: [Self; 4], zero_point: u8, range: [u8; 2], to: *mut u8) {
            let lowest = vdupq_n_f32(f32::from(range[0]) - f32::from(zero_point));
            let mut halves = [vdupq_n_s16(zero_point.into()); 2];
            for (half, pair) in halves.iter_mut().zip(four.as_chunks::<2>().0) {
                let first = vcvtnq_s32_f32(vmaxnmq_f32(pair[0].0, lowest));
                let second = vcvtnq_s32_f32(vmaxnmq_f32(pair[1].0, lowest));
                *half = vqaddq_s16(vqmovn_high_s32(vqmovn_s32(first), second), *half);
            }
            vst1q_u8(to, vminq_u8(vqmovun_high_s16(vqmovun_s16(halves[0]), halves[1]), vdupq_n_u8(range[1])))
        }
        fn mul_add(self, factor: Self, addend: Self) -> Self { Neon(vfmaq_f32(addend.0, self.0, factor.0)) }
        // Arm's own maximum either always gives the NaN or never does.
        fn max(self, other: Self) -> Self { Neon(vbslq_f32(vcgtq_f32(self.0, other.0), self.0, other.0)) }
        fn min(self, other: Self) -> Self { Neon(vbslq_f32(vcltq_f32(self.0, other.0), self.0, other.0)) }
        fn sqrt(self) -> Self { Neon(vsqrtq_f32(self.0)) }
        fn abs(self) -> Self { Neon(vabsq_f32(self.0)) }
        fn floor(self) -> Self { Neon(vrndmq_f32(self.0)) }
        fn copysign(self, other: Self) -> Self { Neon(vbslq_f32(vdupq_n_u32(1 << 31), other.0, self.0)) }
        fn round(self) -> Self { Neon(vrndnq_f32(self.0)) }
        fn round_to_bf16(self) -> Self {
            let is_odd = vandq_s32(vshrq_n_s32::<16>(self.bits()), vdupq_n_s32(1));
            let raised = vaddq_s32(vaddq_s32(self.bits(), vdupq_n_s32(0x7fff)), is_odd);
            let rounded = Neon::from_bits(vandq_s32(raised, vdupq_n_s32(-1 << 16)));
            self.if_equal(self, rounded, Self::splat(f32::NAN))
        }
        fn pow2(self) -> Self { Neon::from_bits(vshlq_n_s32::<23>((self + Self::splat(BIASED)).bits())) }
        fn split_exponent(self) -> (Self, Self) {
            let exponent = vshrq_n_s32::<23>(vsubq_s32(self.bits(), vdupq_n_s32(LOWEST_MANTISSA)));
            let mantissa = vsubq_s32(self.bits(), vshlq_n_s32::<23>(exponent));
            (Neon::from_bits(mantissa), Neon(vcvtq_f32_s32(exponent)))
        }
        fn if_less(self, other: Self, then: Self, otherwise: Self) -> Self {
            Neon(vbslq_f32(vcltq_f32(self.0, other.0), then.0, otherwise.0))
        }
        fn if_less_equal(self, other: Self, then: Self, otherwise: Self) -> Self {
            Neon(vbslq_f32(vcleq_f32(self.0, other.0), then.0, otherwise.0))
        }
        fn if_equal(self, other: Self, then: Self, otherwise: Self) -> Self {
            Neon(vbslq_f32(vceqq_f32(self.0, other.0), then.0, otherwise.0))
        }
        fn sum(self) -> f32 { vaddvq_f32(self.0) }
        fn greatest(self) -> f32 { vmaxnmvq_f32(self.0) }
        // As four blocks of four by four.
        unsafe fn transpose(from: *const f32, from_stride: usize, to: *mut f32, to_stride: usize) {
            for [top, left] in [[0, 0], [0, 4], [4, 0], [4, 4]] {
                let [a, b, c, d] = std::array::from_fn(|row| Neon::load(from.add((top + row) * from_stride + left)).0);
                let low = [vzip1q_f32(a, c), vzip1q_f32(b, d)];
                let high = [vzip2q_f32(a, c), vzip2q_f32(b, d)];
                let first = to.add(left * to_stride + top);
                Neon(vzip1q_f32(low[0], low[1])).store(first);
                Neon(vzip2q_f32(low[0], low[1])).store(first.add(to_stride));
                Neon(vzip1q_f32(high[0], high[1])).store(first.add(2 * to_stride));
                Neon(vzip2q_f32(high[0], high[1])).store(first.add(3 * to_stride));
            }
        }
    }
}
