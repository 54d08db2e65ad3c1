//! The innermost step of every matrix product, for each pair of types that can be multiplied.

use std::marker::PhantomData;

use super::{ByteDot, DotRoutine, InstructionSet, Routine, Vector};

/// In one *step* a micro-kernel multiplies four bytes of a left row by a vector of columns, and adds that to their
/// sums.
///
/// A row of a panel may hold the weights of several steps, which are its *phases*.
pub trait MicroKernel {
    type Floats: Vector;
    type Left: Copy;
    type Right: Copy;
    type Sums: Copy;
    /// The bytes that a row of a panel has for each column.
    const COLUMN_BYTES: usize = 4;
    const PHASES: usize = 1;
    /// The most rows in a tile whose sums stay in registers.
    const TILE_ROWS: usize = 6;
    /// Whether it is exact only on weights whose [`Excess`](super::Excess) has been taken out.
    const SATURATES: bool = false;
    /// If it sums in narrow integers, how many rows of a panel they have room for. They are then
    /// [widened](Self::widen).
    const NARROW_ROWS: Option<usize> = None;
    /// As [`ByteDot::IS_CENTERED`].
    const IS_CENTERED: bool = false;

    fn zeros() -> Self::Sums;
    /// # Safety
    /// Four bytes for each lane must be readable.
    unsafe fn load_sums(from: *const i32) -> Self::Sums;
    /// # Safety
    /// Four bytes must be readable.
    unsafe fn left(from: *const u8) -> Self::Left;
    /// # Safety
    /// `COLUMN_BYTES` for each lane must be readable.
    unsafe fn right(from: *const u8, phase: usize) -> Self::Right;
    fn multiply_add(left: Self::Left, right: Self::Right, sums: Self::Sums) -> Self::Sums;
    fn to_floats(sums: Self::Sums) -> Self::Floats;

    /// Adds narrow sums to whole ones.
    #[inline(always)]
    fn widen(_narrow: Self::Sums, sums: Self::Sums) -> Self::Sums {
        sums
    }

    /// As [`ByteDot::uncenter`].
    #[inline(always)]
    fn uncenter(sums: Self::Sums, _of_zeros: Self::Sums) -> Self::Sums {
        sums
    }
}

/// A piece of work that is written once for all micro-kernels. `run` must be `#[inline(always)]`.
pub trait ProductRoutine {
    /// # Safety
    /// The routine's pointers must be valid as its type documents.
    unsafe fn run<K: MicroKernel>(&self);
}

/// How weights lie in a panel, and how they become f32.
pub trait StoredWeight {
    const COLUMN_BYTES: usize;
    const PHASES: usize;

    /// # Safety
    /// As for [`MicroKernel::right`].
    unsafe fn load<V: Vector>(from: *const u8, phase: usize) -> V;
}

macro_rules! stored_weights {
    ($($stored:ty: $bytes:literal bytes, $phases:literal phases, |$from:ident, $phase:pat_param| $load:expr;)*) => {$(
        impl StoredWeight for $stored {
            const COLUMN_BYTES: usize = $bytes;
            const PHASES: usize = $phases;

            #[inline(always)]
            unsafe fn load<V: Vector>($from: *const u8, $phase: usize) -> V {
                // SAFETY: the caller answers for the pointer.
                unsafe { $load }
            }
        }
    )*};
}

/// Eight int4 in a word: the first four in the lower halves of its bytes, and the next four in the upper halves.
pub struct Nibbles;

stored_weights! {
    f32: 4 bytes, 1 phases, |from, _| V::load(from.cast());
    half::f16: 2 bytes, 1 phases, |from, _| V::load_f16(from.cast());
    half::bf16: 2 bytes, 1 phases, |from, _| V::load_bf16(from.cast());
    [half::bf16; 2]: 4 bytes, 2 phases, |from, phase| V::load_bf16_of_pair(from.cast(), phase);
    [i8; 4]: 4 bytes, 4 phases, |from, phase| V::load_bit_field(from.cast(), 8 * phase, 8);
    Nibbles: 4 bytes, 8 phases, |from, phase| V::load_bit_field(from.cast(), phase % 4 * 8 + phase / 4 * 4, 4);
}

/// f32 times weights that are widened to f32 in registers.
pub struct FloatKernel<V, W>(PhantomData<(V, W)>);

impl<V: Vector, W: StoredWeight> MicroKernel for FloatKernel<V, W> {
    type Floats = V;
    type Left = V;
    type Right = V;
    type Sums = V;
    const COLUMN_BYTES: usize = W::COLUMN_BYTES;
    const PHASES: usize = W::PHASES;

    #[inline(always)]
    fn zeros() -> V {
        V::splat(0.0)
    }

    #[inline(always)]
    unsafe fn load_sums(from: *const i32) -> V {
        // SAFETY: the caller answers for the pointer.
        unsafe { V::load(from.cast()) }
    }

    #[inline(always)]
    unsafe fn left(from: *const u8) -> V {
        // SAFETY: the caller answers for the pointer, which is to an f32.
        V::splat(unsafe { *from.cast::<f32>() })
    }

    #[inline(always)]
    unsafe fn right(from: *const u8, phase: usize) -> V {
        // SAFETY: the caller answers for the pointer.
        unsafe { W::load(from, phase) }
    }

    #[inline(always)]
    fn multiply_add(left: V, right: V, sums: V) -> V {
        left.mul_add(right, sums)
    }

    #[inline(always)]
    fn to_floats(sums: V) -> V {
        sums
    }
}

/// u8 times int8 or int4, with i32 sums.
pub struct IntegerKernel<D, const BITS: usize>(PhantomData<D>);

impl<D: ByteDot, const BITS: usize> MicroKernel for IntegerKernel<D, BITS> {
    type Floats = D::Floats;
    type Left = D::Bytes;
    type Right = D::Bytes;
    type Sums = D::Words;
    const PHASES: usize = 8 / BITS;
    const TILE_ROWS: usize = D::TILE_ROWS;
    const IS_CENTERED: bool = D::IS_CENTERED;

    #[inline(always)]
    fn zeros() -> D::Words {
        D::splat(0)
    }

    #[inline(always)]
    unsafe fn load_sums(from: *const i32) -> D::Words {
        // SAFETY: the caller answers for the pointer.
        unsafe { D::load(from) }
    }

    #[inline(always)]
    unsafe fn left(from: *const u8) -> D::Bytes {
        // SAFETY: the caller answers for the pointer.
        D::unsigned(D::splat(unsafe { from.cast::<i32>().read_unaligned() }))
    }

    #[inline(always)]
    unsafe fn right(from: *const u8, phase: usize) -> D::Bytes {
        // SAFETY: the caller answers for the pointer.
        let words = unsafe { D::load(from.cast()) };
        D::signed(if BITS == 4 { D::nibbles(words, phase == 1) } else { words })
    }

    #[inline(always)]
    fn multiply_add(left: D::Bytes, right: D::Bytes, sums: D::Words) -> D::Words {
        D::dot(sums, left, right)
    }

    #[inline(always)]
    fn to_floats(sums: D::Words) -> D::Floats {
        D::to_floats(sums)
    }

    #[inline(always)]
    fn uncenter(sums: D::Words, of_zeros: D::Words) -> D::Words {
        D::uncenter(sums, of_zeros)
    }
}

/// What a product with compact weights multiplies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Factors {
    U8ByInt8,
    U8ByInt4,
    F32ByInt8,
    F32ByInt4,
    F32ByBf16,
    /// Only for a set that [has such products](InstructionSet::has_bf16_products).
    Bf16ByBf16,
}

impl Factors {
    /// The sums are this many times too large, since an int4 is multiplied as the upper half of a byte.
    pub fn gain(self) -> i32 {
        if self == Factors::U8ByInt4 { 16 } else { 1 }
    }
}

struct WithIntegers<'a, R, const BITS: usize>(&'a R);

impl<R: ProductRoutine, const BITS: usize> DotRoutine for WithIntegers<'_, R, BITS> {
    #[inline(always)]
    unsafe fn run<D: ByteDot>(&self) {
        // SAFETY: the caller answers for the routine.
        unsafe { self.0.run::<IntegerKernel<D, BITS>>() }
    }
}

struct WithFloats<'a, R, W>(&'a R, PhantomData<W>);

impl<R: ProductRoutine, W: StoredWeight> Routine for WithFloats<'_, R, W> {
    #[inline(always)]
    unsafe fn run<V: Vector>(&self) {
        // SAFETY: the caller answers for the routine.
        unsafe { self.0.run::<FloatKernel<V, W>>() }
    }
}

impl InstructionSet {
    /// Runs a routine with this set's micro-kernel for `factors`.
    /// # Safety
    /// As for [`ProductRoutine::run`].
    #[inline]
    pub(crate) unsafe fn multiply<R: ProductRoutine>(self, factors: Factors, routine: &R) {
        // SAFETY: the caller answers for the routine.
        unsafe {
            match factors {
                Factors::U8ByInt8 => self.run_dots(&WithIntegers::<R, 8>(routine)),
                Factors::U8ByInt4 if self.saturates_bytes() => self.multiply_nibbles(routine),
                Factors::U8ByInt4 => self.run_dots(&WithIntegers::<R, 4>(routine)),
                Factors::F32ByInt8 => self.run(&WithFloats::<R, [i8; 4]>(routine, PhantomData)),
                Factors::F32ByInt4 => self.run(&WithFloats::<R, Nibbles>(routine, PhantomData)),
                Factors::F32ByBf16 => self.run(&WithFloats::<R, [half::bf16; 2]>(routine, PhantomData)),
                Factors::Bf16ByBf16 => self.run_bf16_products(routine),
            }
        }
    }
}
