use depute_ir::Result;

use crate::kernels::{CpuKernel, Machine, PlannedTensor};
use crate::simd::{Routine, Vector};

/// Sums are taken this many values at a time and then added up, which keeps rounding errors from growing.
pub const STRETCH: usize = 1024;
/// The vectors that are folded side by side.
const STRANDS: usize = 4;

#[derive(Clone, Copy, PartialEq)]
pub enum Fold {
    Sum,
    Max,
    Min,
}

impl Fold {
    #[inline(always)]
    pub fn identity(self) -> f32 {
        match self {
            Fold::Sum => 0.0,
            Fold::Max => f32::NEG_INFINITY,
            Fold::Min => f32::INFINITY,
        }
    }

    /// NaN on either side is passed on.
    #[inline(always)]
    pub fn vectors<V: Vector>(self, old: V, new: V) -> V {
        match self {
            Fold::Sum => old + new,
            Fold::Max => new.if_equal(new, new.max(old), new),
            Fold::Min => new.if_equal(new, new.min(old), new),
        }
    }

    #[inline(always)]
    fn numbers(self, old: f64, new: f64) -> f64 {
        match self {
            Fold::Sum => old + new,
            Fold::Max if new > old || new.is_nan() => new,
            Fold::Min if new < old || new.is_nan() => new,
            _ => old,
        }
    }
}

/// # Safety
/// `from` holds `length` values.
#[inline(always)]
pub unsafe fn fold_run<V: Vector>(fold: Fold, from: *const f32, length: usize) -> f32 {
    let mut total = f64::from(fold.identity());
    let whole = length - length % V::LANES;
    // SAFETY: no position reaches `length`.
    unsafe {
        for start in (0..whole).step_by(STRETCH * V::LANES) {
            let mut strands = [V::splat(fold.identity()); STRANDS];
            let mut at = start;
            let end = whole.min(start + STRETCH * V::LANES);
            while at + STRANDS * V::LANES <= end {
                for strand in &mut strands {
                    *strand = fold.vectors(*strand, V::load(from.add(at)));
                    at += V::LANES;
                }
            }
            let mut all = fold.vectors(fold.vectors(strands[0], strands[1]), fold.vectors(strands[2], strands[3]));
            while at < end {
                all = fold.vectors(all, V::load(from.add(at)));
                at += V::LANES;
            }
            let across = match fold {
                Fold::Sum => all.sum(),
                _ if all.if_equal(all, V::splat(0.0), all).sum().is_nan() => f32::NAN,
                Fold::Max => all.greatest(),
                Fold::Min => -(all * V::splat(-1.0)).greatest(),
            };
            total = fold.numbers(total, across.into());
        }
        (whole..length).fold(total, |total, at| fold.numbers(total, f64::from(*from.add(at)))) as f32
    }
}

/// Folds the input's dense runs of `run` values, found at `starts[i] + offsets[j]`, over `j`.
pub struct Reduce {
    pub fold: Fold,
    pub input: PlannedTensor,
    pub starts: Vec<usize>,
    pub offsets: Vec<usize>,
    pub run: usize,
    /// Whether a run is folded as well. The output, which is dense, then has one value for each start, and else `run`.
    pub folds_runs: bool,
    pub output: PlannedTensor,
}

impl CpuKernel for Reduce {
    unsafe fn run(&mut self, machine: &Machine<'_>) -> Result<()> {
        let pieces = if self.folds_runs { 1 } else { self.run.div_ceil(PIECE) };
        machine.for_ranges(self.starts.len() * pieces, self.offsets.len() * self.run / pieces, |task, items| {
            let input = task.memory.first(&self.input);
            let output = task.memory.first(&self.output);
            // SAFETY: the pointers are the kernel's values, and the items are this task's alone.
            unsafe { task.instructions.run(&Items { kernel: self, items, pieces, input, output }) }
        });
        Ok(())
    }
}

/// A run that is kept is done this many values at a time.
const PIECE: usize = 64;

struct Items<'a> {
    kernel: &'a Reduce,
    items: std::ops::Range<usize>,
    pieces: usize,
    input: *const f32,
    output: *mut f32,
}

impl Routine for Items<'_> {
    #[inline(always)]
    unsafe fn run<V: Vector>(&self) {
        // SAFETY: as for this routine. Each arm gives the compiler a constant to specialize the loops on.
        unsafe {
            match self.kernel.fold {
                Fold::Sum => self.fold::<V>(Fold::Sum),
                Fold::Max => self.fold::<V>(Fold::Max),
                Fold::Min => self.fold::<V>(Fold::Min),
            }
        }
    }
}

impl Items<'_> {
    #[inline(always)]
    unsafe fn fold<V: Vector>(&self, fold: Fold) {
        let Reduce { ref starts, ref offsets, run, folds_runs, .. } = *self.kernel;
        for item in self.items.clone() {
            let start = item / self.pieces;
            let piece = item % self.pieces * PIECE;
            // SAFETY: each start and offset leads to a run of the input, and the output has a place for each result.
            unsafe {
                let from = self.input.add(starts[start]);
                if folds_runs {
                    let mut total = f64::from(fold.identity());
                    for offset in offsets {
                        total = fold.numbers(total, fold_run::<V>(fold, from.add(*offset), run).into());
                    }
                    *self.output.add(start) = total as f32;
                    continue;
                }
                for at in (piece..run.min(piece + PIECE)).step_by(STRANDS * V::LANES) {
                    self.fold_columns::<V>(fold, from.add(at), self.output.add(start * run + at), run - at);
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn fold_columns<V: Vector>(&self, fold: Fold, from: *const f32, to: *mut f32, columns: usize) {
        let mut totals = [V::splat(fold.identity()); STRANDS];
        // SAFETY: nothing is touched past `columns`.
        unsafe {
            for stretch in self.kernel.offsets.chunks(STRETCH) {
                let mut strands = [V::splat(fold.identity()); STRANDS];
                for offset in stretch {
                    for (index, strand) in strands.iter_mut().enumerate() {
                        let column = index * V::LANES;
                        *strand = fold.vectors(
                            *strand,
                            V::load_up_to(from.wrapping_add(offset + column), columns.saturating_sub(column)),
                        );
                    }
                }
                for (total, strand) in totals.iter_mut().zip(strands) {
                    *total = fold.vectors(*total, strand);
                }
            }
            for (index, total) in totals.into_iter().enumerate() {
                total.store_up_to(to.wrapping_add(index * V::LANES), columns.saturating_sub(index * V::LANES));
            }
        }
    }
}
