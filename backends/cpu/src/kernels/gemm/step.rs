//! One step of any tile, whatever its micro-kernel.

use crate::fused::PANEL;
use crate::simd::{MicroKernel, Vector, keep_loads_in_order};

/// The most vectors across a tile: four panels of the narrowest vectors.
pub const MOST_VECTORS: usize = 16;

/// Multiplies the four bytes at `at` in each left row by `WIDTH` columns. The loops have constant bounds, so they
/// unroll and `sums` stays in registers.
/// # Safety
/// The left rows hold those bytes, and `right` is at a row of the first of enough panels, `panel_bytes` apart.
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "plain indices unroll reliably")]
pub unsafe fn step<K: MicroKernel, const ROWS: usize, const WIDTH: usize>(
    sums: &mut [[K::Sums; MOST_VECTORS]; ROWS],
    left: &[*const u8; ROWS],
    at: usize,
    right: *const u8,
    panel_bytes: usize,
    phase: usize,
) {
    let lanes = K::Floats::LANES;
    if ROWS > 1 {
        keep_loads_in_order();
    }
    // SAFETY: the caller answers for the pointers.
    unsafe {
        let mut weights = [K::right(right, phase); MOST_VECTORS];
        for vector in 0..WIDTH / lanes {
            let column = vector * lanes;
            let from = right.add(column / PANEL * panel_bytes + column % PANEL * K::COLUMN_BYTES);
            weights[vector] = K::right(from, phase);
        }
        for row in 0..ROWS {
            let factor = K::left(left[row].add(at));
            for vector in 0..WIDTH / lanes {
                sums[row][vector] = K::multiply_add(factor, weights[vector], sums[row][vector]);
            }
        }
    }
}
