//! The tile of a product in f32: a few rows times a few panels, accumulated in registers.
//!
//! The left matrix is read where it lies. A row is any number of equally long segments, which lets a convolution read
//! its windows straight from the image.

use std::marker::PhantomData;

use depute_ir::DType;
use half::{bf16, f16};

use super::step::{MOST_VECTORS, step};
use crate::fused::PANEL;
use crate::simd::{CacheLevel, FloatKernel, Routine, StoredWeight, Vector, math, prefetch};

pub const TILE_ROWS: usize = 6;
/// A single row is bound by reading the weights, which goes faster from several places at once.
pub const SINGLE_ROW_PANELS: usize = 4;

/// Up to this depth, writing the result costs more than reading the weights, so it is written row by row.
const SHALLOW: usize = 72;
/// The panels of a wide tile outgrow the first-level cache, so their rows are fetched this many rows early.
const ROWS_AHEAD: usize = 4;

/// A shallower tile ends before a line of its output could arrive.
const LEAST_DEPTH_TO_FETCH: usize = 48;
const LINE: usize = 64;

/// How many lines of the next panels a tile asks for in four steps. It takes a few tiles to fetch them all.
const fn fetches<V: Vector>() -> usize {
    if V::TILE_PANELS > 1 { 4 } else { 2 }
}

/// One pass over a block, tile by tile. The pointers hold what their comments say for all its rows and columns.
#[derive(Clone, Copy)]
pub struct GemmPass<'a> {
    /// Row `r` is `length` values at `left + rows[r] + segment` for each of `segments`.
    pub left: *const f32,
    pub rows: &'a [usize],
    pub segments: &'a [usize],
    pub length: usize,
    /// Whole panels, `panel_stride` apart, with a row for each value of a left row.
    pub right: *const u8,
    pub panel_stride: usize,
    /// A single row uses each weight once, so it widens 16-bit ones as it goes. More rows need f32.
    pub dtype: DType,
    pub columns: usize,
    /// With its row stride.
    pub output: (*mut f32, usize),
    /// The accumulators' first values, with its row stride: the bias, the output itself, or null for zero.
    pub start: (*const f32, usize),
    /// What is added at the end, with its row stride, or null.
    pub residual: (*const f32, usize),
    pub clamp: Option<(f32, f32)>,
    pub ahead: Ahead,
}

/// The panels that will be needed next. They are only prefetched, so any address will do.
#[derive(Clone, Copy)]
pub struct Ahead {
    pub first: *const u8,
    pub panel_bytes: usize,
    pub row_bytes: usize,
}

impl Routine for GemmPass<'_> {
    #[inline(always)]
    unsafe fn run<V: Vector>(&self) {
        let tiles = self.rows.len().div_ceil(TILE_ROWS);
        let depth = self.segments.len() * self.length;
        // Rows are spread evenly, since a tile of one or two cannot keep the multipliers busy.
        let least = self.rows.len() / tiles;
        let taller = self.rows.len() % tiles;
        let by_rows = tiles == 1 || depth <= SHALLOW && depth * self.columns <= 1 << 14;
        let strip = if by_rows { self.columns.max(1) } else { V::TILE_PANELS * PANEL };
        // Each tile fetches its part of the next panels, so that they arrive while these are being used.
        let ahead_step = if tiles == 1 {
            0
        } else {
            (4 * self.ahead.row_bytes).div_ceil((tiles / V::TILE_PANELS).max(1)).min(fetches::<V>() * LINE)
        };
        for first in (0..self.columns).step_by(strip) {
            let end = self.columns.min(first + strip);
            let next = if end < self.columns {
                self.right.wrapping_add(end / PANEL * self.panel_stride * self.dtype.size())
            } else {
                self.ahead.first
            };
            let mut top = 0;
            for index in 0..tiles {
                let ahead = next.wrapping_add(
                    index % V::TILE_PANELS * self.ahead.panel_bytes + index / V::TILE_PANELS * ahead_step * (depth / 4),
                );
                let tile = Tile { pass: self, top, column: first, end, ahead: (ahead, ahead_step) };
                let height = least + usize::from(index < taller);
                // SAFETY: the tile's rows and columns are the pass's own.
                unsafe {
                    match (height, self.dtype) {
                        (6, DType::F32) => V::call(&tile.with::<f32, 6>()),
                        (5, DType::F32) => V::call(&tile.with::<f32, 5>()),
                        (4, DType::F32) => V::call(&tile.with::<f32, 4>()),
                        (3, DType::F32) => V::call(&tile.with::<f32, 3>()),
                        (2, DType::F32) => V::call(&tile.with::<f32, 2>()),
                        (1, DType::F32) => V::call(&tile.with::<f32, 1>()),
                        (1, DType::F16) => V::call(&tile.with::<f16, 1>()),
                        (1, DType::BF16) => V::call(&tile.with::<bf16, 1>()),
                        (_, dtype) => unreachable!("no tile has {height} rows and {dtype} weights"),
                    }
                }
                top += height;
            }
        }
    }
}

/// Some rows from `top` on, and the columns from `column` up to `end`.
#[derive(Clone, Copy)]
struct Tile<'a> {
    pass: &'a GemmPass<'a>,
    top: usize,
    column: usize,
    end: usize,
    /// Where to fetch ahead, and by how many bytes to move on for every four values of a row.
    ahead: (*const u8, usize),
}

/// A tile whose height and type of weight are known to the compiler.
struct FixedTile<'a, W, const ROWS: usize>(Tile<'a>, PhantomData<W>);

impl<W: StoredWeight, const ROWS: usize> Routine for FixedTile<'_, W, ROWS> {
    #[inline(always)]
    unsafe fn run<V: Vector>(&self) {
        // A copy of its own tells the compiler that no store to the output changes the pass.
        let pass = *self.0.pass;
        // SAFETY: the caller answers for the pass's pointers.
        unsafe { Tile { pass: &pass, ..self.0 }.across::<V, W, ROWS>() }
    }
}

impl<'a> Tile<'a> {
    fn with<W, const ROWS: usize>(self) -> FixedTile<'a, W, ROWS> {
        FixedTile(self, PhantomData)
    }

    #[inline(always)]
    unsafe fn across<V: Vector, W: StoredWeight, const ROWS: usize>(mut self) {
        // SAFETY: each call is given a width that the remaining columns reach into, and is whole only if they fill it.
        unsafe {
            while ROWS == 1 && V::LANES > 4 && self.end - self.column >= SINGLE_ROW_PANELS * PANEL {
                self.multiply::<V, W, 1, { SINGLE_ROW_PANELS * PANEL }, true>();
            }
            // Narrow vectors have registers for half as many.
            while ROWS == 1 && V::LANES == 4 && self.end - self.column >= SINGLE_ROW_PANELS / 2 * PANEL {
                self.multiply::<V, W, 1, { SINGLE_ROW_PANELS / 2 * PANEL }, true>();
            }
            while self.end - self.column >= V::TILE_PANELS * PANEL {
                match V::TILE_PANELS {
                    4 => self.multiply::<V, W, ROWS, { 4 * PANEL }, true>(),
                    _ => self.multiply::<V, W, ROWS, PANEL, true>(),
                }
            }
            match (self.end - self.column).div_ceil(PANEL) {
                0 => {}
                1 if V::LANES < PANEL && self.end - self.column <= PANEL / 2 => {
                    self.multiply::<V, W, ROWS, { PANEL / 2 }, false>()
                }
                2 if V::TILE_PANELS == 4 => self.multiply::<V, W, ROWS, { 2 * PANEL }, false>(),
                3 if V::TILE_PANELS == 4 => self.multiply::<V, W, ROWS, { 3 * PANEL }, false>(),
                4 if V::TILE_PANELS == 4 => self.multiply::<V, W, ROWS, { 4 * PANEL }, false>(),
                _ => self.multiply::<V, W, ROWS, PANEL, false>(),
            }
        }
    }

    /// Does the next `WIDTH` columns, or all that are left. The loops over rows and vectors have constant bounds, so
    /// they unroll and `accumulators` stays in registers.
    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "plain indices unroll reliably")]
    unsafe fn multiply<V: Vector, W: StoredWeight, const ROWS: usize, const WIDTH: usize, const WHOLE: bool>(
        &mut self,
    ) {
        let pass = self.pass;
        let mut accumulators = [[V::splat(0.0); MOST_VECTORS]; ROWS];
        // SAFETY: the tile has `ROWS` rows. Only `right`, whose panels are whole, is read past `end`.
        unsafe {
            if !pass.start.0.is_null() {
                for row in 0..ROWS {
                    for vector in 0..WIDTH / V::LANES {
                        accumulators[row][vector] = self.load::<V, WIDTH, WHOLE>(pass.start, row, vector);
                    }
                }
            }
            if pass.segments.len() * pass.length >= LEAST_DEPTH_TO_FETCH {
                self.fetch::<ROWS, WIDTH>((pass.output.0.cast_const(), pass.output.1));
            }
            if !pass.residual.0.is_null() {
                self.fetch::<ROWS, WIDTH>(pass.residual);
            }
            let mut right = pass.right.cast::<W>().add(self.column / PANEL * pass.panel_stride);
            let panel_bytes = pass.panel_stride * W::COLUMN_BYTES;
            let (mut ahead, ahead_step) = self.ahead;
            for segment in pass.segments {
                let mut left = [pass.left.cast::<u8>(); ROWS];
                for row in 0..ROWS {
                    left[row] = pass.left.wrapping_add(pass.rows.get_unchecked(self.top + row) + segment).cast();
                }
                let mut at = 0;
                while at + 4 <= pass.length {
                    for fetch in (0..fetches::<V>()).filter(|_| ROWS > 1) {
                        prefetch(ahead.wrapping_add(fetch * ahead_step / fetches::<V>()), CacheLevel::Second);
                    }
                    for next in 0..4 {
                        let byte = 4 * (at + next);
                        let row = right.add(next * PANEL).cast::<u8>();
                        if V::TILE_PANELS > 1 && ROWS > 1 {
                            for panel in 0..WIDTH / PANEL {
                                let later = panel * panel_bytes + ROWS_AHEAD * PANEL * W::COLUMN_BYTES;
                                prefetch(row.wrapping_add(later), CacheLevel::First);
                            }
                        }
                        step::<FloatKernel<V, W>, ROWS, WIDTH>(&mut accumulators, &left, byte, row, panel_bytes, 0);
                    }
                    at += 4;
                    right = right.add(4 * PANEL);
                    ahead = ahead.wrapping_add(ahead_step);
                }
                while at < pass.length {
                    step::<FloatKernel<V, W>, ROWS, WIDTH>(
                        &mut accumulators,
                        &left,
                        4 * at,
                        right.cast(),
                        panel_bytes,
                        0,
                    );
                    at += 1;
                    right = right.add(PANEL);
                }
            }
            self.finish::<V, ROWS, WIDTH, WHOLE>(&mut accumulators);
        }
        self.column += WIDTH;
    }

    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "plain indices unroll reliably")]
    unsafe fn finish<V: Vector, const ROWS: usize, const WIDTH: usize, const WHOLE: bool>(
        &self,
        accumulators: &mut [[V; MOST_VECTORS]; ROWS],
    ) {
        let GemmPass { residual, clamp, output: (output, stride), .. } = *self.pass;
        // SAFETY: nothing is read or written past `end`.
        unsafe {
            if !residual.0.is_null() {
                for row in 0..ROWS {
                    for vector in 0..WIDTH / V::LANES {
                        accumulators[row][vector] =
                            accumulators[row][vector] + self.load::<V, WIDTH, WHOLE>(residual, row, vector);
                    }
                }
            }
            if let Some((low, high)) = clamp {
                for row in 0..ROWS {
                    for vector in 0..WIDTH / V::LANES {
                        accumulators[row][vector] = math::clamp(accumulators[row][vector], low, high);
                    }
                }
            }
            let mut to = output.wrapping_add(self.top * stride + self.column);
            for row in 0..ROWS {
                for vector in 0..WIDTH / V::LANES {
                    accumulators[row][vector]
                        .store_up_to(to.wrapping_add(vector * V::LANES), self.lanes::<V, WIDTH, WHOLE>(vector));
                }
                to = to.wrapping_add(stride);
            }
        }
    }

    /// Asks for the tile's part of a matrix that its end will touch, so that it arrives while the sums are taken.
    #[inline(always)]
    fn fetch<const ROWS: usize, const WIDTH: usize>(&self, (first, stride): (*const f32, usize)) {
        for row in self.top..self.top + ROWS {
            for panel in 0..WIDTH.div_ceil(PANEL) {
                prefetch(first.wrapping_add(row * stride + self.column + panel * PANEL).cast(), CacheLevel::Second);
            }
        }
    }

    /// The columns from a vector on. All panels but the last are full, which the compiler can see.
    #[inline(always)]
    fn lanes<V: Vector, const WIDTH: usize, const WHOLE: bool>(&self, vector: usize) -> usize {
        match WHOLE || (vector + 1) * V::LANES + PANEL <= WIDTH {
            true => V::LANES,
            false => (self.end - self.column).saturating_sub(vector * V::LANES),
        }
    }

    #[inline(always)]
    unsafe fn load<V: Vector, const WIDTH: usize, const WHOLE: bool>(
        &self,
        (first, stride): (*const f32, usize),
        row: usize,
        vector: usize,
    ) -> V {
        let from = first.wrapping_add((self.top + row) * stride + self.column + vector * V::LANES);
        // SAFETY: nothing is read past `end`.
        unsafe { V::load_up_to(from, self.lanes::<V, WIDTH, WHOLE>(vector)) }
    }
}
