//! Dot products of bytes, which each instruction set does in its own way.

use super::Vector;

/// Multiplies the four bytes of each 32-bit lane, unsigned by signed, and adds them to an i32. Nothing saturates.
///
/// As with [`Vector`], a set that needs target features makes every method `#[inline(always)]`.
pub trait ByteDot {
    /// Floats in as many lanes.
    type Floats: Vector;
    /// An i32 in each lane, or four bytes.
    type Words: Copy;
    /// Four bytes in each lane, in the form that [`dot`](Self::dot) takes.
    type Bytes: Copy;
    /// The most rows in a tile whose sums stay in registers.
    const TILE_ROWS: usize;
    /// Whether it multiplies each unsigned byte less 128. Its sums must then be [uncentered](Self::uncenter).
    const IS_CENTERED: bool = false;

    fn splat(word: i32) -> Self::Words;
    /// # Safety
    /// A word for each lane must be readable. It need not be aligned.
    unsafe fn load(from: *const i32) -> Self::Words;
    /// # Safety
    /// A word for each lane must be writable.
    unsafe fn store(words: Self::Words, to: *mut i32);
    /// Makes a word of the four runs' bytes at each position, in order.
    fn interleave(runs: [Self::Words; 4]) -> [Self::Words; 4];
    fn add(a: Self::Words, b: Self::Words) -> Self::Words;
    fn to_floats(sums: Self::Words) -> Self::Floats;
    /// One half of each byte, moved to its upper half. As a signed byte that is 16 times the int4.
    fn nibbles(words: Self::Words, upper: bool) -> Self::Words;
    fn unsigned(words: Self::Words) -> Self::Bytes;
    fn signed(words: Self::Words) -> Self::Bytes;
    fn dot(sums: Self::Words, unsigned: Self::Bytes, signed: Self::Bytes) -> Self::Words;

    /// The true sums, given what the same signed bytes make of zeros.
    #[inline(always)]
    fn uncenter(sums: Self::Words, _of_zeros: Self::Words) -> Self::Words {
        sums
    }
}

/// A piece of work that is written once for all [`ByteDot`]s. `run` must be `#[inline(always)]`.
pub trait DotRoutine {
    /// # Safety
    /// The routine's pointers must be valid as its type documents.
    unsafe fn run<D: ByteDot>(&self);
}
