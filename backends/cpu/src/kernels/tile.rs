//! The innermost loop of every matrix product: a few rows times a few panels, summed in registers.
//!
//! The left matrix is read where it lies. A row is any number of equally long segments, which lets a convolution read
//! its windows straight from the image.

use crate::fused::PANEL;
use crate::simd::{Routine, Vector, math, prefetch};

pub const TILE_ROWS: usize = 6;
/// A single row is bound by reading the weights, which goes faster from several places at once.
pub const SINGLE_ROW_PANELS: usize = 4;

/// The pointers hold what their comments say for `rows.len()` rows and `columns` columns.
#[derive(Clone, Copy)]
pub struct Tile<'a> {
    /// Row `r` is `length` values at `left + rows[r] + segment` for each of `segments`.
    pub left: *const f32,
    pub rows: &'a [usize],
    pub segments: &'a [usize],
    pub length: usize,
    /// Whole panels, `panel_stride` apart, with a row for each value of a left row.
    pub right: *const f32,
    pub panel_stride: usize,
    pub columns: usize,
    pub output: *mut f32,
    pub output_stride: usize,
    /// What the sums start from, with its row stride: the bias, the output itself, or null for zero.
    pub start: (*const f32, usize),
    /// What is added at the end, with its row stride, or null.
    pub residual: (*const f32, usize),
    pub clamp: Option<(f32, f32)>,
    /// Where to fetch ahead, and by how many bytes to move on for every four values of a row.
    pub ahead: (*const u8, usize),
}

impl Routine for Tile<'_> {
    #[inline(always)]
    unsafe fn run<V: Vector>(&self) {
        // SAFETY: each arm is given the tile's own numbers of rows and of vectors.
        unsafe {
            match (self.columns.div_ceil(PANEL), self.rows.len()) {
                (1, _) if V::LANES < PANEL && self.columns <= PANEL / 2 => self.with_rows::<V, { PANEL / 2 }>(),
                (1, _) => self.with_rows::<V, PANEL>(),
                (SINGLE_ROW_PANELS, 1) => self.multiply::<V, 1, { SINGLE_ROW_PANELS * PANEL }>(),
                (2, _) if V::TILE_PANELS >= 2 => self.with_rows::<V, { 2 * PANEL }>(),
                (3, _) if V::TILE_PANELS >= 3 => self.with_rows::<V, { 3 * PANEL }>(),
                (4, _) if V::TILE_PANELS >= 4 => self.with_rows::<V, { 4 * PANEL }>(),
                _ => unreachable!("a tile is no wider than the instruction set allows"),
            }
        }
    }
}

/// The most vectors across a tile: four panels of the narrowest vectors.
const MOST_VECTORS: usize = 16;

impl Tile<'_> {
    #[inline(always)]
    unsafe fn with_rows<V: Vector, const WIDTH: usize>(&self) {
        // SAFETY: each arm is given the tile's own number of rows.
        unsafe {
            match self.rows.len() {
                6 => self.multiply::<V, 6, WIDTH>(),
                5 => self.multiply::<V, 5, WIDTH>(),
                4 => self.multiply::<V, 4, WIDTH>(),
                3 => self.multiply::<V, 3, WIDTH>(),
                2 => self.multiply::<V, 2, WIDTH>(),
                _ => self.multiply::<V, 1, WIDTH>(),
            }
        }
    }

    /// The loops over rows and vectors have constant bounds, so they unroll and `sums` stays in registers.
    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "plain indices unroll reliably")]
    unsafe fn multiply<V: Vector, const ROWS: usize, const WIDTH: usize>(&self) {
        let vectors = WIDTH / V::LANES;
        let mut sums = [[V::splat(0.0); MOST_VECTORS]; ROWS];
        // SAFETY: the tile has `ROWS` rows. Only `right`, whose panels are whole, is read past `columns`.
        unsafe {
            if !self.start.0.is_null() {
                for row in 0..ROWS {
                    for vector in 0..vectors {
                        sums[row][vector] = self.load::<V, WIDTH>(self.start, row, vector);
                    }
                }
            }
            let (mut right, (mut ahead, ahead_step)) = (self.right, self.ahead);
            for segment in self.segments {
                let mut left = [self.left; ROWS];
                for row in 0..ROWS {
                    left[row] = self.left.add(self.rows[row] + segment);
                }
                let mut at = 0;
                while at + 4 <= self.length {
                    prefetch(ahead);
                    for step in 0..4 {
                        self.step::<V, ROWS, WIDTH>(&mut sums, &left, at + step, right.add(step * PANEL));
                    }
                    (at, right, ahead) = (at + 4, right.add(4 * PANEL), ahead.wrapping_add(ahead_step));
                }
                while at < self.length {
                    self.step::<V, ROWS, WIDTH>(&mut sums, &left, at, right);
                    (at, right) = (at + 1, right.add(PANEL));
                }
            }
            self.finish::<V, ROWS, WIDTH>(&mut sums);
        }
    }

    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "plain indices unroll reliably")]
    unsafe fn step<V: Vector, const ROWS: usize, const WIDTH: usize>(
        &self,
        sums: &mut [[V; MOST_VECTORS]; ROWS],
        left: &[*const f32; ROWS],
        at: usize,
        right: *const f32,
    ) {
        let mut weights = [V::splat(0.0); MOST_VECTORS];
        // SAFETY: `at` is within a segment, and `right` is at the matching row of the first panel.
        unsafe {
            for vector in 0..WIDTH / V::LANES {
                let column = vector * V::LANES;
                weights[vector] = V::load(right.add(column / PANEL * self.panel_stride + column % PANEL));
            }
            for row in 0..ROWS {
                let factor = V::splat(*left[row].add(at));
                for vector in 0..WIDTH / V::LANES {
                    sums[row][vector] = factor.mul_add(weights[vector], sums[row][vector]);
                }
            }
        }
    }

    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "plain indices unroll reliably")]
    unsafe fn finish<V: Vector, const ROWS: usize, const WIDTH: usize>(&self, sums: &mut [[V; MOST_VECTORS]; ROWS]) {
        let (low, high) = self.clamp.unwrap_or((f32::NEG_INFINITY, f32::INFINITY));
        // SAFETY: nothing is read or written past `columns`.
        unsafe {
            if !self.residual.0.is_null() {
                for row in 0..ROWS {
                    for vector in 0..WIDTH / V::LANES {
                        sums[row][vector] = sums[row][vector] + self.load::<V, WIDTH>(self.residual, row, vector);
                    }
                }
            }
            for row in 0..ROWS {
                for vector in 0..WIDTH / V::LANES {
                    let sum = if self.clamp.is_some() {
                        math::clamp(sums[row][vector], low, high)
                    } else {
                        sums[row][vector]
                    };
                    let to = self.output.wrapping_add(row * self.output_stride + vector * V::LANES);
                    sum.store_up_to(to, self.lanes::<V, WIDTH>(vector));
                }
            }
        }
    }

    /// The columns from a vector on. All panels but the last are full, which the compiler can see.
    #[inline(always)]
    fn lanes<V: Vector, const WIDTH: usize>(&self, vector: usize) -> usize {
        if (vector + 1) * V::LANES + PANEL <= WIDTH { V::LANES } else { self.columns.saturating_sub(vector * V::LANES) }
    }

    #[inline(always)]
    unsafe fn load<V: Vector, const WIDTH: usize>(
        &self,
        (first, stride): (*const f32, usize),
        row: usize,
        vector: usize,
    ) -> V {
        // SAFETY: nothing is read past `columns`.
        unsafe { V::load_up_to(first.wrapping_add(row * stride + vector * V::LANES), self.lanes::<V, WIDTH>(vector)) }
    }
}
