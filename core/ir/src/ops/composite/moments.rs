//! Means and sums of squares in f32 that are as good as those of PyTorch's kernels, which use Welford's method.

use super::Term;
use crate::DType;

/// Values whose mean size is beyond this, or under its reciprocal, could overflow or vanish when they are squared.
const SAFE_MAGNITUDE: f64 = (1u64 << 38) as f64;
/// Brings those back to where they cannot. It is a power of two, so it rounds nothing.
const RESCALING: f64 = (1u128 << 72) as f64;

pub(super) struct Centred<'c> {
    /// The values less their mean.
    pub deviations: Term<'c>,
    /// With the reduced dims kept.
    pub mean: Term<'c>,
}

/// The second pass takes out what rounding left in the mean, so that equal values deviate by exactly zero.
pub(super) fn centre<'c>(x: Term<'c>, axes: &[i64]) -> Centred<'c> {
    let rough_mean = x.mean(axes, true);
    let rough_deviations = x - rough_mean;
    let error = rough_deviations.mean(axes, true);
    Centred { deviations: rough_deviations - error, mean: rough_mean + error }
}

/// For each group of f32 values, a factor after which they can be squared and summed. PyTorch uses f64 instead.
pub(super) fn safe_scale<'c>(x: Term<'c>, axes: &[i64]) -> Term<'c> {
    let magnitude = x.abs().mean(axes, true);
    let if_not_large = magnitude.lt(1.0 / SAFE_MAGNITUDE).pick(RESCALING, x.c.scalar(1, DType::F32));
    magnitude.gt(SAFE_MAGNITUDE).pick(1.0 / RESCALING, if_not_large)
}
