//! Vectors of f32, and the choice of an instruction set at run time.
//!
//! The vector types are private to this module, and are instantiated only behind an [`InstructionSet`], which exists
//! only if the processor has that set. That is what makes their arithmetic safe to call.

mod amx;
mod dot;
pub mod doubles;
mod excess;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod macros;
pub mod math;
mod micro_kernel;
#[cfg(target_arch = "aarch64")]
mod neon;
#[cfg(target_arch = "aarch64")]
mod neon_dots;
mod portable;
pub mod rare_math;
#[cfg(target_arch = "x86_64")]
mod x86;
#[cfg(target_arch = "x86_64")]
mod x86_dots;

use std::ops::{Add, Div, Mul, Sub};

pub use amx::{REGISTER_ROWS, TileExtent, TileRegisters};
pub use dot::{ByteDot, DotRoutine};
pub use excess::{Excess, PANEL_HALVES, PanelSplit};
pub use micro_kernel::{Factors, FloatKernel, MicroKernel, ProductRoutine, StoredWeight};

/// The bits of `1 / sqrt(2)`, from which [`Vector::split_exponent`] counts.
const LOWEST_MANTISSA: i32 = std::f32::consts::FRAC_1_SQRT_2.to_bits() as i32;

/// Adding it moves a whole number, plus the exponent's bias, into the low bits.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
const BIASED: f32 = 8_388_608.0 + 127.0;

/// A set that needs target features makes every method `#[inline(always)]`, so that it is compiled with those of the
/// routine that uses it.
pub trait Vector: Copy + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self> {
    const LANES: usize;
    /// How many panels of a packed matrix a tile of the matrix product spans.
    const TILE_PANELS: usize;

    /// Runs a routine as a function of its own. Inlined, many large ones make one that takes minutes to compile.
    /// # Safety
    /// As for [`Routine::run`].
    unsafe fn call(routine: &impl Routine);

    fn splat(value: f32) -> Self;
    /// # Safety
    /// `LANES` values must be readable.
    unsafe fn load(from: *const f32) -> Self;
    /// # Safety
    /// `LANES` values must be writable.
    unsafe fn store(self, to: *mut f32);
    /// The other lanes are zero.
    /// # Safety
    /// `count` values, fewer than `LANES`, must be readable.
    unsafe fn load_first(from: *const f32, count: usize) -> Self;
    /// # Safety
    /// `count` values, fewer than `LANES`, must be writable.
    unsafe fn store_first(self, to: *mut f32, count: usize);
    /// # Safety
    /// `LANES` values must be readable.
    unsafe fn load_f16(from: *const u16) -> Self;
    /// # Safety
    /// `LANES` values must be readable.
    unsafe fn load_bf16(from: *const u16) -> Self;

    /// # Safety
    /// `LANES` values must be writable.
    unsafe fn store_f16(self, to: *mut u16);
    /// The first or the second of each pair.
    /// # Safety
    /// `LANES` pairs must be readable.
    unsafe fn load_bf16_of_pair(from: *const u32, position: usize) -> Self;
    /// The signed integer in the `width` bits of each word from bit `first` up.
    /// # Safety
    /// `LANES` words must be readable.
    unsafe fn load_bit_field(from: *const i32, first: usize, width: usize) -> Self;
    /// # Safety
    /// `LANES` values must be readable.
    unsafe fn load_u8(from: *const u8) -> Self;
    /// Stores the lowest byte of each lane's bits, where [`math::ROUNDER`] leaves a small integer.
    /// # Safety
    /// `LANES` bytes must be writable.
    unsafe fn store_low_bytes(self, to: *mut u8);

    /// `self * factor + addend`.
    fn mul_add(self, factor: Self, addend: Self) -> Self;
    /// The larger, or `other` if either is NaN.
    fn max(self, other: Self) -> Self;
    /// The smaller, or `other` if either is NaN.
    fn min(self, other: Self) -> Self;
    fn sqrt(self) -> Self;
    fn abs(self) -> Self;
    fn floor(self) -> Self;
    /// Its size with the sign of `other`.
    fn copysign(self, other: Self) -> Self;
    /// Halves go to the even neighbour.
    fn round(self) -> Self;
    /// The nearest bf16. Halves go to the even neighbour.
    fn round_to_bf16(self) -> Self;
    /// Two to the power of a whole number in `-127..=128`; zero and infinity at the ends.
    fn pow2(self) -> Self;
    /// For a positive normal number, `(m, n)` such that it is `m * 2^n`, with `m` within a factor of `sqrt(2)` of one.
    fn split_exponent(self) -> (Self, Self);
    fn if_less(self, other: Self, then: Self, otherwise: Self) -> Self;
    fn if_less_equal(self, other: Self, then: Self, otherwise: Self) -> Self;
    fn if_equal(self, other: Self, then: Self, otherwise: Self) -> Self;
    fn sum(self) -> f32;
    /// The largest lane. NaN may be passed over.
    fn greatest(self) -> f32;

    /// Transposes a block of 8 by 8 values.
    /// # Safety
    /// Eight rows of eight must be readable, and as many writable.
    #[inline(always)]
    unsafe fn transpose(from: *const f32, from_stride: usize, to: *mut f32, to_stride: usize) {
        for at in 0..64 {
            // SAFETY: both positions lie in the blocks.
            unsafe { *to.add(at % 8 * to_stride + at / 8) = *from.add(at / 8 * from_stride + at % 8) };
        }
    }

    /// Loads `count` values, or `LANES` if that is fewer.
    /// # Safety
    /// That many must be readable.
    #[inline(always)]
    unsafe fn load_up_to(from: *const f32, count: usize) -> Self {
        // SAFETY: neither reads more than `count` values.
        unsafe { if count >= Self::LANES { Self::load(from) } else { Self::load_first(from, count) } }
    }

    /// Stores `count` values, or `LANES` if that is fewer.
    /// # Safety
    /// That many must be writable.
    #[inline(always)]
    unsafe fn store_up_to(self, to: *mut f32, count: usize) {
        // SAFETY: neither writes more than `count` values.
        unsafe { if count >= Self::LANES { self.store(to) } else { self.store_first(to, count) } }
    }

    /// Rounds four vectors, adds the zero point, clamps them to the range and stores them as u8.
    /// # Safety
    /// `4 * LANES` bytes must be writable.
    #[inline(always)]
    unsafe fn store_quantized(four: [Self; 4], zero_point: u8, [low, high]: [u8; 2], to: *mut u8) {
        let zero_point = Self::splat(zero_point.into());
        for (index, x) in four.into_iter().enumerate() {
            let steps = (x + Self::splat(math::ROUNDER)) + zero_point;
            let clamped = math::clamp(steps, math::ROUNDER + f32::from(low), math::ROUNDER + f32::from(high));
            // SAFETY: the caller answers for the pointer.
            unsafe { clamped.store_low_bytes(to.add(index * Self::LANES)) };
        }
    }

    /// Loads `count` bytes, or `LANES` if that is fewer.
    /// # Safety
    /// That many must be readable.
    #[inline(always)]
    unsafe fn load_u8_up_to(from: *const u8, count: usize) -> Self {
        let mut bytes = [0; 16];
        // SAFETY: neither reads more than `count` bytes, and no vector has more than 16 lanes.
        unsafe {
            if count >= Self::LANES {
                return Self::load_u8(from);
            }
            from.copy_to_nonoverlapping(bytes.as_mut_ptr(), count);
            Self::load_u8(bytes.as_ptr())
        }
    }

    /// Stores `count` low bytes, or `LANES` if that is fewer.
    /// # Safety
    /// That many must be writable.
    #[inline(always)]
    unsafe fn store_low_bytes_up_to(self, to: *mut u8, count: usize) {
        let mut bytes = [0; 16];
        // SAFETY: neither writes more than `count` bytes, and no vector has more than 16 lanes.
        unsafe {
            if count >= Self::LANES {
                return self.store_low_bytes(to);
            }
            self.store_low_bytes(bytes.as_mut_ptr());
            to.copy_from_nonoverlapping(bytes.as_ptr(), count);
        }
    }
}

/// A piece of work that is written once for all vector types. `run` must be `#[inline(always)]`.
pub trait Routine {
    /// # Safety
    /// The routine's pointers must be valid as its type documents.
    unsafe fn run<V: Vector>(&self);
}

/// An instruction set that this processor has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct InstructionSet(Set);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Set {
    #[cfg(target_arch = "x86_64")]
    Avx512 {
        has_vnni: bool,
        has_bf16: bool,
        has_amx: bool,
    },
    #[cfg(target_arch = "x86_64")]
    Avx2 {
        has_vnni: bool,
    },
    #[cfg(target_arch = "aarch64")]
    Neon,
    /// With `sdot`.
    #[cfg(target_arch = "aarch64")]
    NeonDot,
    /// With `usdot`, and perhaps `bfdot`.
    #[cfg(target_arch = "aarch64")]
    NeonI8mm {
        has_bf16: bool,
    },
    Portable,
    #[cfg(feature = "wide-portable")]
    WidePortable,
}

impl InstructionSet {
    /// The sets that this processor has, the fastest first. The portable one is always among them.
    pub fn available() -> Vec<InstructionSet> {
        let mut sets = Vec::new();
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c") {
            if is_x86_feature_detected!("avx512bw") && is_x86_feature_detected!("avx512vl") {
                let has_vnni = is_x86_feature_detected!("avx512vnni");
                let has_bf16 = is_x86_feature_detected!("avx512bf16");
                if has_vnni && has_bf16 && amx::is_usable() {
                    sets.push(Set::Avx512 { has_vnni, has_bf16, has_amx: true });
                }
                sets.push(Set::Avx512 { has_vnni, has_bf16, has_amx: false });
            }
            sets.extend(is_x86_feature_detected!("avxvnni").then_some(Set::Avx2 { has_vnni: true }));
            sets.push(Set::Avx2 { has_vnni: false });
        }
        #[cfg(target_arch = "aarch64")]
        {
            use std::arch::is_aarch64_feature_detected;
            let has_bf16 = is_aarch64_feature_detected!("bf16");
            sets.extend(is_aarch64_feature_detected!("i8mm").then_some(Set::NeonI8mm { has_bf16 }));
            sets.extend(is_aarch64_feature_detected!("dotprod").then_some(Set::NeonDot));
            sets.push(Set::Neon);
        }
        sets.push(Set::Portable);
        #[cfg(feature = "wide-portable")]
        sets.push(Set::WidePortable);
        sets.into_iter().map(InstructionSet).collect()
    }

    /// The fastest set that this processor has.
    pub fn best() -> InstructionSet {
        InstructionSet::available()[0]
    }

    /// A name such as `avx2`.
    pub fn name(self) -> &'static str {
        self.traits().0
    }

    pub(crate) fn tile_panels(self) -> usize {
        self.traits().1
    }

    fn traits(self) -> (&'static str, usize) {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Set::Avx512 { has_amx, .. } => (if has_amx { "amx" } else { "avx512" }, x86::Avx512::TILE_PANELS),
            #[cfg(target_arch = "x86_64")]
            Set::Avx2 { has_vnni } => (if has_vnni { "avx-vnni" } else { "avx2" }, x86::Avx2::TILE_PANELS),
            #[cfg(target_arch = "aarch64")]
            Set::NeonI8mm { .. } => ("neon-i8mm", neon::Neon::TILE_PANELS),
            #[cfg(target_arch = "aarch64")]
            Set::NeonDot => ("neon-dot", neon::Neon::TILE_PANELS),
            #[cfg(target_arch = "aarch64")]
            Set::Neon => ("neon", neon::Neon::TILE_PANELS),
            Set::Portable => ("portable", portable::PortableVector::<4>::TILE_PANELS),
            #[cfg(feature = "wide-portable")]
            Set::WidePortable => ("wide-portable", portable::PortableVector::<16>::TILE_PANELS),
        }
    }

    /// # Safety
    /// As for [`Routine::run`].
    #[inline]
    pub(crate) unsafe fn run(self, routine: &impl Routine) {
        // SAFETY: `self` shows that the processor has the set, and the caller answers for the routine.
        unsafe {
            match self.0 {
                #[cfg(target_arch = "x86_64")]
                Set::Avx512 { .. } => x86::with_avx512(routine),
                #[cfg(target_arch = "x86_64")]
                Set::Avx2 { .. } => x86::with_avx2(routine),
                #[cfg(target_arch = "aarch64")]
                Set::Neon | Set::NeonDot | Set::NeonI8mm { .. } => neon::with_neon(routine),
                Set::Portable => portable::with_lanes::<4>(routine),
                #[cfg(feature = "wide-portable")]
                Set::WidePortable => portable::with_lanes::<16>(routine),
            }
        }
    }

    /// Runs plain loops, which the compiler vectorizes for this set. The closure must be `#[inline(always)]`.
    #[inline(always)]
    pub(crate) fn vectorized<R>(self, loops: impl FnOnce() -> R) -> R {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            // SAFETY: both sets have AVX2. Such loops wait for memory, so wider vectors would only add code.
            Set::Avx512 { .. } | Set::Avx2 { .. } => unsafe { x86::loops_with_avx2(loops) },
            _ => loops(),
        }
    }

    /// # Safety
    /// As for [`DotRoutine::run`].
    #[inline]
    pub(crate) unsafe fn run_dots(self, routine: &impl DotRoutine) {
        // SAFETY: `self` shows that the processor has the set, and the caller answers for the routine.
        unsafe {
            match self.0 {
                #[cfg(target_arch = "x86_64")]
                Set::Avx512 { has_vnni: true, .. } => x86_dots::with_avx512_vnni(routine),
                #[cfg(target_arch = "x86_64")]
                Set::Avx2 { has_vnni: true } => x86_dots::with_avx_vnni(routine),
                #[cfg(target_arch = "x86_64")]
                Set::Avx512 { .. } | Set::Avx2 { .. } => x86_dots::with_avx2(routine),
                #[cfg(target_arch = "aarch64")]
                Set::NeonI8mm { .. } => neon_dots::with_i8mm(routine),
                #[cfg(target_arch = "aarch64")]
                Set::NeonDot => neon_dots::with_dotprod(routine),
                #[cfg(target_arch = "aarch64")]
                Set::Neon => neon_dots::with_widening(routine),
                Set::Portable => portable::with_dots::<4>(routine),
                #[cfg(feature = "wide-portable")]
                Set::WidePortable => portable::with_dots::<16>(routine),
            }
        }
    }

    /// Whether it multiplies bf16 faster than f32.
    pub(crate) fn has_bf16_products(self) -> bool {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Set::Avx512 { has_bf16, .. } => has_bf16,
            #[cfg(target_arch = "aarch64")]
            Set::NeonI8mm { has_bf16 } => has_bf16,
            _ => false,
        }
    }

    /// Whether its fastest product of bytes saturates, and so needs a [`PanelSplit`].
    pub(crate) fn saturates_bytes(self) -> bool {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Set::Avx512 { has_vnni, .. } | Set::Avx2 { has_vnni } => !has_vnni,
            _ => false,
        }
    }

    /// # Safety
    /// The set [saturates](Self::saturates_bytes), and the pointers are valid.
    pub(crate) unsafe fn split_panel(self, split: &PanelSplit<'_>) -> [usize; PANEL_HALVES] {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: such a set has AVX2, and the caller answers for the rest.
        return unsafe { split.with_avx2() };
        #[cfg(not(target_arch = "x86_64"))]
        unreachable!("no set saturates here, so nothing splits {:?}", split.from)
    }

    /// # Safety
    /// The set [saturates](Self::saturates_bytes), and the routine's pointers are valid.
    pub(crate) unsafe fn multiply_split_bytes(self, routine: &impl ProductRoutine) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: such a set has AVX2, and the caller answers for the rest.
        unsafe {
            x86_dots::with_avx2_saturating(routine)
        }
        #[cfg(not(target_arch = "x86_64"))]
        let _ = routine;
    }

    /// # Safety
    /// The set [saturates](Self::saturates_bytes), and the routine's pointers are valid.
    unsafe fn multiply_nibbles(self, routine: &impl ProductRoutine) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: such a set has AVX2, and the caller answers for the rest.
        unsafe {
            x86_dots::with_avx2_nibbles(routine)
        }
        #[cfg(not(target_arch = "x86_64"))]
        let _ = routine;
    }

    /// Whether [`TileRegisters`] can multiply these factors.
    pub(crate) fn has_tile_products(self, factors: Factors) -> bool {
        let has_amx = match self.0 {
            #[cfg(target_arch = "x86_64")]
            Set::Avx512 { has_amx, .. } => has_amx,
            _ => false,
        };
        has_amx && matches!(factors, Factors::U8ByInt8 | Factors::Bf16ByBf16)
    }

    /// # Safety
    /// As for [`ProductRoutine::run`].
    unsafe fn run_bf16_products(self, routine: &impl ProductRoutine) {
        assert!(self.has_bf16_products(), "{} has no bf16 products", self.name());
        #[cfg(target_arch = "x86_64")]
        // SAFETY: the processor has the set, and the caller answers for the routine.
        unsafe {
            x86_dots::with_avx512_bf16(routine)
        }
        #[cfg(target_arch = "aarch64")]
        // SAFETY: the processor has the set, and the caller answers for the routine.
        unsafe {
            neon_dots::with_bf16(routine)
        }
        #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
        let _ = routine;
    }
}

/// On Arm the compiler would load the operands of several unrolled steps at once, and spill sums to make room.
#[inline(always)]
pub fn keep_loads_in_order() {
    #[cfg(target_arch = "aarch64")]
    // SAFETY: it is no instruction at all.
    unsafe {
        std::arch::asm!("", options(nostack, preserves_flags));
    }
}

/// A level of the cache.
#[derive(Clone, Copy)]
pub enum CacheLevel {
    First,
    Second,
}

/// Asks for a line to be brought into a cache. Any address will do.
#[inline(always)]
pub fn prefetch(address: *const u8, into: CacheLevel) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and every x86-64 processor has it.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _MM_HINT_T1, _mm_prefetch};
        match into {
            CacheLevel::First => _mm_prefetch::<_MM_HINT_T0>(address.cast()),
            CacheLevel::Second => _mm_prefetch::<_MM_HINT_T1>(address.cast()),
        }
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults and changes nothing, and every Arm processor has it.
    unsafe {
        use std::arch::asm;
        let address = address.addr();
        match into {
            CacheLevel::First => {
                asm!("prfm pldl1keep, [{}]", in(reg) address, options(nomem, nostack, preserves_flags))
            }
            CacheLevel::Second => {
                asm!("prfm pldl2keep, [{}]", in(reg) address, options(nomem, nostack, preserves_flags))
            }
        }
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let _ = (address, into);
}
