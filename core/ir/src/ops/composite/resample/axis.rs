//! Resizing along one dim, with the arithmetic of PyTorch's CPU kernels.

use super::Interpolation;
use super::window::FilterWindows;
use crate::ops::composite::join::interleave;
use crate::ops::term::Term;
use crate::{DType, Dim};

pub(super) struct ResampledAxis<'c> {
    pub x: Term<'c>,
    pub axis: i64,
    /// Of the result.
    pub size: Dim,
    pub factor: Option<f64>,
    pub mode: Interpolation,
    /// Whether PyTorch would pick its kernel for small images, which rounds a nearest position in its own way.
    pub is_small_image: Dim,
}

impl<'c> ResampledAxis<'c> {
    pub fn resample(&self) -> Term<'c> {
        let keeps_size = self.input_size() == self.size;
        match self.mode {
            Interpolation::Nearest | Interpolation::NearestExact => self.nearest(),
            _ if keeps_size && self.uses_windows() => self.x,
            _ if self.x.dtype() == DType::U8 => FilterWindows::new(self).of_bytes(),
            Interpolation::LinearAntialiased | Interpolation::CubicAntialiased => FilterWindows::new(self).of_floats(),
            // Both taps are the element itself, so an infinity becomes NaN.
            Interpolation::Linear if keeps_size => self.x + self.x * 0.0,
            Interpolation::Linear => self.linear(),
            Interpolation::Cubic => self.cubic(),
        }
    }

    pub fn input_size(&self) -> Dim {
        self.x.size(self.axis)
    }

    fn uses_windows(&self) -> bool {
        self.mode.is_antialiased() || self.x.dtype() == DType::U8
    }

    /// The dtype of positions and weights.
    pub fn precision(&self) -> DType {
        let weighs_bytes = self.x.dtype() == DType::U8 && self.mode.interpolates();
        if self.x.dtype() == DType::F64 || weighs_bytes { DType::F64 } else { DType::F32 }
    }

    /// `0, 1, ...` for each output.
    pub fn outputs(&self) -> Term<'c> {
        self.x.c.arange(&self.size).to(self.precision())
    }

    /// How far the source moves for each output.
    pub fn step(&self, precision: DType) -> Term<'c> {
        let c = self.x.c;
        let from = self.input_size();
        if c.flag("align_corners") {
            return c.scalar((from - 1) * (&self.size - 1).at_most(1), precision) / (&self.size - 1).at_least(1);
        }
        let Some(factor) = self.factor else { return c.scalar(from, precision) / &self.size };
        let step = c.scalar(1.0 / factor, precision);
        // These modes copy along a dim that keeps its size, whatever the scale.
        let may_copy = self.mode == Interpolation::Linear || self.mode.interpolates() && self.uses_windows();
        if may_copy { choose(from.equals(&self.size), c.scalar(1, precision), step) } else { step }
    }

    /// Where each output lies in the input.
    pub fn sources(&self) -> Term<'c> {
        let step = self.step(self.precision());
        if self.x.c.flag("align_corners") { self.outputs() * step } else { (self.outputs() + 0.5) * step - 0.5 }
    }

    fn nearest(&self) -> Term<'c> {
        let from = self.input_size();
        let is_scaled_by = |times: i32| self.size == &from * times && self.factor.is_none_or(|own| own == times.into());
        if is_scaled_by(1) {
            return self.x;
        }
        if is_scaled_by(2) {
            return interleave(self.x, self.axis, &2.into());
        }
        let offset = if self.mode == Interpolation::NearestExact { 0.5 } else { 0.0 };
        let outputs = self.outputs() + offset;
        let general = (outputs * self.step(self.precision())).to(DType::F32);
        if self.is_small_image == 0 || self.factor.is_none() && self.precision() == DType::F32 {
            return self.take(general.floor());
        }
        let mut step = self.step(DType::F32);
        if self.mode == Interpolation::Nearest {
            step = choose(from.equals(&self.size), self.x.c.scalar(1, DType::F32), step);
            step = choose((from * 2).equals(&self.size), self.x.c.scalar(0.5, DType::F32), step);
        }
        self.take(choose(self.is_small_image.clone(), outputs.to(DType::F32) * step, general).floor())
    }

    fn linear(&self) -> Term<'c> {
        let sources = self.sources().at_least(0);
        let below = sources.floor();
        let above = below + (self.input_size().equals(&self.size) * -1 + 1);
        let weights = self.spread(sources - below);
        self.take(below) * weights.complement() + self.take(above) * weights
    }

    fn cubic(&self) -> Term<'c> {
        let sources = self.sources();
        let below = sources.floor();
        let tap = |step: i64| self.take(below + step) * self.spread(self.mode.filter(sources - below - step));
        tap(-1) + tap(0) + tap(1) + tap(2)
    }

    /// The slices at these positions, which are brought inside the input.
    pub fn take(&self, positions: Term<'c>) -> Term<'c> {
        self.x.index_select(self.axis, positions.to(DType::I64).clamp(0, self.input_size() - 1))
    }

    fn spread(&self, vector: Term<'c>) -> Term<'c> {
        vector.along(self.axis as usize, self.x.rank())
    }
}

/// Chooses by a condition on sizes, at once if it is known.
fn choose<'c>(condition: Dim, then: Term<'c>, otherwise: Term<'c>) -> Term<'c> {
    match condition.as_const() {
        Some(0) => otherwise,
        Some(_) => then,
        None => then.c.scalar(condition, DType::Bool).pick(then, otherwise),
    }
}
