//! Vectors as arrays, which the compiler turns into whatever the target has, such as NEON.
//!
//! Inlining is left to the optimizer, which unrolls each method's loop once. Forced, it has thousands of loops to
//! unroll.

use super::{ByteDot, DotRoutine, LOWEST_MANTISSA, Routine, Vector};

#[derive(Clone, Copy)]
pub struct PortableVector<const N: usize>([f32; N]);

/// # Safety
/// As for [`Routine::run`].
#[inline(never)]
pub unsafe fn with_lanes<const N: usize>(routine: &impl Routine) {
    // SAFETY: the caller answers for the routine.
    unsafe { routine.run::<PortableVector<N>>() }
}

/// # Safety
/// As for [`DotRoutine::run`].
#[inline(never)]
pub unsafe fn with_dots<const N: usize>(routine: &impl DotRoutine) {
    // SAFETY: the caller answers for the routine.
    unsafe { routine.run::<PortableDot<N>>() }
}

/// A vector whose every lane is the expression. A plain loop is what the compiler vectorizes best.
macro_rules! each {
    ($lane:ident => $value:expr) => {{
        let mut lanes = [0.0; N];
        for $lane in 0..N {
            lanes[$lane] = $value;
        }
        PortableVector(lanes)
    }};
}

macro_rules! arithmetic {
    ($($operator:ident $method:ident),*) => {$(
        impl<const N: usize> std::ops::$operator for PortableVector<N> {
            type Output = Self;
            #[inline]
            fn $method(self, other: Self) -> Self {
                each!(lane => self.0[lane].$method(other.0[lane]))
            }
        }
    )*};
}
arithmetic!(Add add, Sub sub, Mul mul, Div div);

macro_rules! selections {
    ($($method:ident $holds:tt),*) => {$(
        #[inline]
        fn $method(self, other: Self, then: Self, otherwise: Self) -> Self {
            each!(lane => if self.0[lane] $holds other.0[lane] { then.0[lane] } else { otherwise.0[lane] })
        }
    )*};
}

impl<const N: usize> Vector for PortableVector<N> {
    const LANES: usize = N;
    const TILE_PANELS: usize = if N == 16 { 4 } else { 1 };

    #[inline]
    unsafe fn call(routine: &impl Routine) {
        // SAFETY: the caller answers for the routine.
        unsafe { with_lanes::<N>(routine) }
    }

    #[inline]
    fn splat(value: f32) -> Self {
        PortableVector([value; N])
    }

    #[inline]
    unsafe fn load(from: *const f32) -> Self {
        // SAFETY: the caller says that `N` values are there.
        PortableVector(unsafe { from.cast::<[f32; N]>().read() })
    }

    #[inline]
    unsafe fn store(self, to: *mut f32) {
        // SAFETY: the caller says that `N` values fit.
        unsafe { to.cast::<[f32; N]>().write(self.0) }
    }

    #[inline]
    unsafe fn load_first(from: *const f32, count: usize) -> Self {
        // SAFETY: the caller says that `count` values are there.
        unsafe { each!(lane => if lane < count { *from.add(lane) } else { 0.0 }) }
    }

    #[inline]
    unsafe fn store_first(self, to: *mut f32, count: usize) {
        for lane in (0..N).filter(|lane| *lane < count) {
            // SAFETY: the caller says that `count` values fit.
            unsafe { *to.add(lane) = self.0[lane] };
        }
    }

    #[inline]
    unsafe fn load_f16(from: *const u16) -> Self {
        // SAFETY: the caller says that `N` values are there.
        unsafe { each!(lane => half::f16::from_bits(*from.add(lane)).to_f32()) }
    }

    #[inline]
    unsafe fn load_bf16(from: *const u16) -> Self {
        // SAFETY: the caller says that `N` values are there.
        unsafe { each!(lane => f32::from_bits(u32::from(*from.add(lane)) << 16)) }
    }

    #[inline]
    unsafe fn store_f16(self, to: *mut u16) {
        // SAFETY: the caller says that `N` values fit.
        (0..N).for_each(|lane| unsafe { *to.add(lane) = half::f16::from_f32(self.0[lane]).to_bits() });
    }

    #[inline]
    unsafe fn load_bf16_of_pair(from: *const u32, position: usize) -> Self {
        // SAFETY: the caller says that `N` pairs are there.
        unsafe { each!(lane => f32::from_bits(*from.add(lane) >> (16 * position) << 16)) }
    }

    #[inline]
    unsafe fn load_bit_field(from: *const i32, first: usize, width: usize) -> Self {
        // SAFETY: the caller says that `N` words are there.
        unsafe { each!(lane => (*from.add(lane) << (32 - first - width) >> (32 - width)) as f32) }
    }

    #[inline]
    unsafe fn load_u8(from: *const u8) -> Self {
        // SAFETY: the caller says that `N` values are there.
        unsafe { each!(lane => f32::from(*from.add(lane))) }
    }

    #[inline]
    unsafe fn store_low_bytes(self, to: *mut u8) {
        // SAFETY: the caller says that `N` values fit.
        unsafe { to.cast::<[u8; N]>().write(self.0.map(|value| value.to_bits() as u8)) }
    }

    #[inline]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        // Without the instruction, a fused multiply-add is a slow library call.
        if cfg!(any(target_arch = "aarch64", target_feature = "fma")) {
            each!(lane => self.0[lane].mul_add(factor.0[lane], addend.0[lane]))
        } else {
            self * factor + addend
        }
    }

    #[inline]
    fn max(self, other: Self) -> Self {
        other.if_less(self, self, other)
    }

    #[inline]
    fn min(self, other: Self) -> Self {
        self.if_less(other, self, other)
    }

    #[inline]
    fn sqrt(self) -> Self {
        each!(lane => self.0[lane].sqrt())
    }

    #[inline]
    fn abs(self) -> Self {
        each!(lane => self.0[lane].abs())
    }

    #[inline]
    fn copysign(self, other: Self) -> Self {
        each!(lane => self.0[lane].copysign(other.0[lane]))
    }

    #[inline]
    fn floor(self) -> Self {
        each!(lane => self.0[lane].floor())
    }

    #[inline]
    fn round(self) -> Self {
        each!(lane => self.0[lane].round_ties_even())
    }

    #[inline]
    fn round_to_bf16(self) -> Self {
        each!(lane => half::bf16::from_f32(self.0[lane]).to_f32())
    }

    #[inline]
    fn pow2(self) -> Self {
        // Adding 2^23 moves a whole number into the low bits, from where it is shifted into the exponent.
        each!(lane => f32::from_bits((self.0[lane] + (8_388_608.0 + 127.0)).to_bits() << 23))
    }

    #[inline]
    fn split_exponent(self) -> (Self, Self) {
        let exponent = |lane: usize| (self.0[lane].to_bits() as i32).wrapping_sub(LOWEST_MANTISSA) >> 23;
        let mantissa =
            each!(lane => f32::from_bits(self.0[lane].to_bits().wrapping_sub((exponent(lane) << 23) as u32)));
        (mantissa, each!(lane => exponent(lane) as f32))
    }

    selections!(if_less <, if_less_equal <=, if_equal ==);

    #[inline]
    fn sum(self) -> f32 {
        self.0.iter().sum()
    }

    #[inline]
    fn greatest(self) -> f32 {
        self.0.into_iter().fold(f32::NEG_INFINITY, f32::max)
    }
}

struct PortableDot<const N: usize>;

impl<const N: usize> ByteDot for PortableDot<N> {
    type Floats = PortableVector<N>;
    type Words = [i32; N];
    type Bytes = [[i16; 4]; N];
    const TILE_ROWS: usize = if N == 16 { 6 } else { 4 };

    #[inline]
    fn splat(word: i32) -> [i32; N] {
        [word; N]
    }

    #[inline]
    unsafe fn load(from: *const i32) -> [i32; N] {
        // SAFETY: the caller says that `N` words are there.
        unsafe { from.cast::<[i32; N]>().read_unaligned() }
    }

    #[inline]
    unsafe fn store(words: [i32; N], to: *mut i32) {
        // SAFETY: the caller says that `N` words fit.
        unsafe { to.cast::<[i32; N]>().write(words) }
    }

    #[inline]
    fn add(a: [i32; N], b: [i32; N]) -> [i32; N] {
        std::array::from_fn(|lane| a[lane].wrapping_add(b[lane]))
    }

    #[inline]
    fn interleave(runs: [[i32; N]; 4]) -> [[i32; N]; 4] {
        let word = |at: usize| i32::from_le_bytes(runs.map(|run| run[at / 4].to_le_bytes()[at % 4]));
        std::array::from_fn(|vector| std::array::from_fn(|lane| word(vector * N + lane)))
    }

    #[inline]
    fn to_floats(sums: [i32; N]) -> PortableVector<N> {
        each!(lane => sums[lane] as f32)
    }

    #[inline]
    fn nibbles(words: [i32; N], upper: bool) -> [i32; N] {
        words.map(|word| (if upper { word } else { word << 4 }) & 0xf0f0_f0f0_u32 as i32)
    }

    #[inline]
    fn unsigned(words: [i32; N]) -> Self::Bytes {
        words.map(|word| word.to_le_bytes().map(i16::from))
    }

    #[inline]
    fn signed(words: [i32; N]) -> Self::Bytes {
        words.map(|word| word.to_le_bytes().map(|byte| i16::from(byte as i8)))
    }

    #[inline]
    fn dot(mut sums: [i32; N], unsigned: Self::Bytes, signed: Self::Bytes) -> [i32; N] {
        for lane in 0..N {
            let products = (0..4).map(|byte| i32::from(unsigned[lane][byte]) * i32::from(signed[lane][byte]));
            sums[lane] = sums[lane].wrapping_add(products.sum());
        }
        sums
    }
}
