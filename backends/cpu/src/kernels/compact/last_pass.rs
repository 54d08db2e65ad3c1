//! The loop that takes a block of floats from scratch to the result.

use crate::kernels::elementwise::quantize::{Dequantize, Quantize};
use crate::kernels::walk::Grid;
use crate::simd::{CacheLevel, Routine, Vector, math, prefetch};

/// `quantize(clamp(round_trip(x) + residual))`, where any stage may be missing.
///
/// Every grid holds the rows and columns, and the rows of `from` have room for whole vectors. `to` may be `from`.
#[derive(Clone, Copy)]
pub struct LastPass {
    pub from: *const f32,
    pub stride: usize,
    pub rows: usize,
    pub columns: usize,
    pub round_trip: Option<(Quantize, Dequantize)>,
    /// f32, or u8 with its scheme.
    pub residual: Option<(Grid, Option<Dequantize>)>,
    pub clamp: Option<(f32, f32)>,
    /// With it the result is u8, and otherwise f32.
    pub quantize: Option<Quantize>,
    pub to: Grid,
}

pub const NO_RESIDUAL: u8 = 0;
const FLOAT_RESIDUAL: u8 = 1;
pub const BYTE_RESIDUAL: u8 = 2;

impl Routine for LastPass {
    #[inline(always)]
    unsafe fn run<V: Vector>(&self) {
        let mut pass = *self;
        if let Some(((low, high), quantize)) = pass.clamp.zip(pass.quantize) {
            pass.quantize = Some(quantize.after_clamp(low, high));
        }
        // Rows that lie back to back everywhere make one long row, which has one ragged end.
        let is_run = |grid: Grid| grid.row_stride == pass.columns;
        if pass.stride == pass.columns && is_run(pass.to) && pass.residual.is_none_or(|(grid, _)| is_run(grid)) {
            pass.columns *= pass.rows;
            pass.rows = 1;
        }
        // SAFETY: as for this routine.
        unsafe {
            match (pass.round_trip.is_some(), pass.residual) {
                (false, None) => pass.store::<V, false, NO_RESIDUAL>(),
                (false, Some((_, None))) => pass.store::<V, false, FLOAT_RESIDUAL>(),
                (false, Some(_)) => pass.store::<V, false, BYTE_RESIDUAL>(),
                (true, None) => pass.store::<V, true, NO_RESIDUAL>(),
                (true, Some((_, None))) => pass.store::<V, true, FLOAT_RESIDUAL>(),
                (true, Some(_)) => pass.store::<V, true, BYTE_RESIDUAL>(),
            }
        }
    }
}

/// The stages before the clamp, with their constants gathered. They give the result in units of its own scale.
#[derive(Clone, Copy)]
struct Terms<V, const ROUNDS: bool, const RESIDUAL: u8> {
    /// A round trip multiplies by this, rounds, and clamps to those bounds.
    inverse_scale: V,
    bounds: [V; 2],
    factor: V,
    residual_factor: V,
    offset: V,
}

impl<V: Vector, const ROUNDS: bool, const RESIDUAL: u8> Terms<V, ROUNDS, RESIDUAL> {
    #[inline(always)]
    fn of(pass: &LastPass) -> Self {
        let unit = pass.quantize.map_or(1.0, |quantize| quantize.inverse_scale);
        let (there, back) = pass.round_trip.unwrap_or_default();
        let factor = if ROUNDS { back.scale * unit } else { unit };
        let residual =
            pass.residual.and_then(|(_, scheme)| scheme).unwrap_or(Dequantize { scale: 1.0, zero_point: 0.0 });
        let residual_factor = residual.scale * unit;
        Terms {
            inverse_scale: V::splat(there.inverse_scale),
            bounds: [V::splat(there.low - there.zero_point), V::splat(there.high - there.zero_point)],
            factor: V::splat(factor),
            residual_factor: V::splat(residual_factor),
            offset: V::splat((there.zero_point - back.zero_point) * factor - residual.zero_point * residual_factor),
        }
    }

    /// # Safety
    /// `from` holds a vector at `at`, and the residual is as for [`sum_with`](Self::sum_with).
    #[inline(always)]
    unsafe fn sum(self, from: *const f32, residual: *const u8, at: usize, count: usize) -> V {
        // SAFETY: the caller answers for the pointers.
        unsafe { self.sum_with(V::load(from.add(at)), residual, at, count) }
    }

    /// # Safety
    /// The residual holds `count` values at `at`, or a whole vector if that is fewer.
    #[inline(always)]
    unsafe fn sum_with(self, mut x: V, residual: *const u8, at: usize, count: usize) -> V {
        // SAFETY: the caller answers for the pointer.
        unsafe {
            if ROUNDS {
                x = (x * self.inverse_scale).round().max(self.bounds[0]).min(self.bounds[1]);
            }
            let other = match RESIDUAL {
                FLOAT_RESIDUAL => V::load_up_to(residual.cast::<f32>().add(at), count),
                BYTE_RESIDUAL => V::load_u8_up_to(residual.add(at), count),
                _ if ROUNDS => return x.mul_add(self.factor, self.offset),
                _ => return x * self.factor,
            };
            x.mul_add(self.factor, other.mul_add(self.residual_factor, self.offset))
        }
    }
}

impl LastPass {
    #[inline(always)]
    unsafe fn store<V: Vector, const ROUNDS: bool, const RESIDUAL: u8>(&self) {
        let terms = Terms::<V, ROUNDS, RESIDUAL>::of(self);
        let residual = self.residual.map_or(Grid::UNUSED, |(grid, _)| grid);
        let residual_bytes = residual.row_stride * if RESIDUAL == FLOAT_RESIDUAL { size_of::<f32>() } else { 1 };
        let sources =
            |row: usize| (self.from.wrapping_add(row * self.stride), residual.first.wrapping_add(row * residual_bytes));
        let columns = self.columns;
        let whole = columns - columns % V::LANES;
        // SAFETY: only the scratch, whose rows have room for whole vectors, is read past `columns`.
        unsafe {
            let Some(quantize) = self.quantize else {
                let (low, high) = self.clamp.unwrap_or((f32::NEG_INFINITY, f32::INFINITY));
                for row in 0..self.rows {
                    let (from, residual) = sources(row);
                    let to = self.to.first.cast::<f32>().add(row * self.to.row_stride);
                    for at in (0..whole).step_by(V::LANES) {
                        math::clamp(terms.sum(from, residual, at, V::LANES), low, high).store(to.add(at));
                    }
                    if whole < columns {
                        let last = terms.sum(from, residual, whole, columns - whole);
                        math::clamp(last, low, high).store_first(to.add(whole), columns - whole);
                    }
                }
                return;
            };
            let in_steps = Quantize { inverse_scale: 1.0, ..quantize };
            let range = [quantize.low as u8, quantize.high as u8];
            for row in 0..self.rows {
                let (from, residual) = sources(row);
                let to = self.to.first.add(row * self.to.row_stride);
                let mut at = 0;
                while at + 4 * V::LANES <= columns {
                    let mut four = [V::splat(0.0); 4];
                    unrolled!(next in [0 1 2 3] {
                        four[next] = terms.sum(from, residual, at + next * V::LANES, V::LANES)
                    });
                    V::store_quantized(four, quantize.zero_point as u8, range, to.add(at));
                    at += 4 * V::LANES;
                }
                while at < whole {
                    in_steps.store(terms.sum(from, residual, at, V::LANES), to.add(at), V::LANES);
                    at += V::LANES;
                }
                if whole < columns {
                    in_steps.store(terms.sum(from, residual, whole, columns - whole), to.add(whole), columns - whole);
                }
            }
        }
    }
}

/// Takes the rows of a block one at a time, each as four vectors.
pub trait RowSink<V> {
    /// # Safety
    /// The row is one of the block's.
    unsafe fn put(&self, row: usize, values: [V; 4]);
}

/// A pass from bytes and to bytes, for a product that hands over its rows in registers. Its `from` is not used.
#[derive(Clone, Copy)]
pub struct BytePass {
    pass: LastPass,
    quantize: Quantize,
}

impl BytePass {
    /// `None` if the result or the residual is in floats.
    pub fn of(pass: LastPass) -> Option<BytePass> {
        let quantize = pass.quantize?;
        let quantize = pass.clamp.map_or(quantize, |(low, high)| quantize.after_clamp(low, high));
        pass.residual.is_none_or(|(_, scheme)| scheme.is_some()).then_some(BytePass { pass, quantize })
    }

    pub fn has_round_trip(&self) -> bool {
        self.pass.round_trip.is_some()
    }

    pub fn has_residual(&self) -> bool {
        self.pass.residual.is_some()
    }

    /// The parameters must say which stages it has.
    #[inline(always)]
    pub fn rows<V: Vector, const ROUNDS: bool, const RESIDUAL: u8>(&self) -> impl RowSink<V> {
        ByteRows {
            terms: Terms::<V, ROUNDS, RESIDUAL>::of(&self.pass),
            residual: self.pass.residual.map_or(Grid::UNUSED, |(grid, _)| grid),
            zero_point: self.quantize.zero_point as u8,
            range: [self.quantize.low as u8, self.quantize.high as u8],
            to: self.pass.to,
        }
    }
}

struct ByteRows<V, const ROUNDS: bool, const RESIDUAL: u8> {
    terms: Terms<V, ROUNDS, RESIDUAL>,
    residual: Grid,
    zero_point: u8,
    range: [u8; 2],
    to: Grid,
}

/// Rows are too far apart for the processor to foresee, so they are fetched this many early.
const ROWS_AHEAD: usize = 8;

impl<V: Vector, const ROUNDS: bool, const RESIDUAL: u8> RowSink<V> for ByteRows<V, ROUNDS, RESIDUAL> {
    #[inline(always)]
    unsafe fn put(&self, row: usize, mut values: [V; 4]) {
        let residual = self.residual.first.wrapping_add(row * self.residual.row_stride);
        let to = self.to.first.wrapping_add(row * self.to.row_stride);
        prefetch(to.wrapping_add(ROWS_AHEAD * self.to.row_stride), CacheLevel::First);
        if RESIDUAL != NO_RESIDUAL {
            prefetch(residual.wrapping_add(ROWS_AHEAD * self.residual.row_stride), CacheLevel::First);
        }
        // SAFETY: the row has four vectors in the residual and in the result.
        unsafe {
            unrolled!(next in [0 1 2 3] {
                values[next] = self.terms.sum_with(values[next], residual, next * V::LANES, V::LANES)
            });
            V::store_quantized(values, self.zero_point, self.range, to);
        }
    }
}
