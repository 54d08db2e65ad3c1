//! When two results count as the same. Small values are judged by their own size, so that zeros cannot pass for them.

use depute_ir::{DType, Tensor, TensorRef};

use super::inputs::Uniform;

/// An element beside a much larger one may carry that one's rounding error, as in the tail of a GELU.
const SHARE_OF_LARGEST: f64 = 1.0 / 16.0;
/// How often the reference is run on nudged inputs.
const TRIALS: usize = 6;

struct Precision {
    /// The relative difference that is allowed.
    tolerance: f64,
    epsilon: f64,
    /// The absolute difference that is always allowed, since kernels may flush subnormals to zero.
    underflow: f64,
}

impl Precision {
    fn of(dtype: DType) -> Option<Precision> {
        let f32_underflow = 2.0 * f64::from(f32::MIN_POSITIVE);
        Some(match dtype {
            DType::F64 => Precision { tolerance: 1e-6, epsilon: f64::EPSILON, underflow: 2.0 * f64::MIN_POSITIVE },
            DType::F32 => Precision { tolerance: 2e-4, epsilon: f32::EPSILON.into(), underflow: f32_underflow },
            DType::BF16 => Precision { tolerance: 5e-2, epsilon: 2f64.powi(-7), underflow: f32_underflow },
            // Its subnormals are ordinary sizes, so this is two steps between them.
            DType::F16 => Precision { tolerance: 1e-2, epsilon: 2f64.powi(-10), underflow: 2f64.powi(-23) },
            _ => return None,
        })
    }
}

/// The gap between 1 and the next float, and zero for integers.
pub(super) fn epsilon(dtype: DType) -> f64 {
    Precision::of(dtype).map_or(0.0, |precision| precision.epsilon)
}

/// The first way in which `actual` is not `expected` to within its dtype's tolerance, which is 2e-4 for f32.
///
/// That is relative to the element plus the tensor's scale. The scale is its median size or, if that is less, a
/// sixteenth of its largest, up to 1.
pub fn difference(actual: TensorRef<'_>, expected: TensorRef<'_>) -> Option<String> {
    difference_at_scale(actual, expected, 0.0, 0.0)
}

/// The [`difference`] of each result of one call, allowing for cancellation.
///
/// What is left of large terms that cancel is only as accurate as those terms, which the result alone does not show. So
/// on a difference, `reference` is run on inputs that are nudged by a rounding error. How far a result then moves gives
/// the size of its terms, and that counts as its scale, up to 1.
#[doc(hidden)]
pub fn differences(
    inputs: &[TensorRef<'_>],
    actual: &[TensorRef<'_>],
    expected: &[TensorRef<'_>],
    reference: impl FnMut(&[Tensor]) -> Option<Vec<Tensor>>,
) -> Vec<Option<String>> {
    differences_beyond(0.0, inputs, actual, expected, reference)
}

/// [`differences`], with `relative` in place of each dtype's tolerance that is less.
pub(super) fn differences_beyond(
    relative: f64,
    inputs: &[TensorRef<'_>],
    actual: &[TensorRef<'_>],
    expected: &[TensorRef<'_>],
    mut reference: impl FnMut(&[Tensor]) -> Option<Vec<Tensor>>,
) -> Vec<Option<String>> {
    let compare = |scales: &[f64]| -> Vec<_> {
        let results = actual.iter().zip(expected).zip(scales);
        results.map(|((actual, expected), scale)| difference_at_scale(*actual, *expected, *scale, relative)).collect()
    };
    let precisions = inputs.iter().chain(expected).filter_map(|tensor| Precision::of(tensor.dtype));
    let step = precisions.map(|precision| precision.epsilon).fold(0.0, f64::max);
    let mut scales = vec![0.0; expected.len()];
    let mut found = compare(&scales);
    let mut uniform = Uniform::new();
    for _ in 0..TRIALS {
        if found.iter().all(Option::is_none) {
            break;
        }
        let nearby: Option<Vec<_>> = inputs.iter().map(|input| nudged(*input, step, &mut uniform)).collect();
        // A nudge may break one of the model's assertions.
        let Some(moved) = nearby.and_then(|nearby| reference(&nearby)) else { continue };
        for ((scale, expected), moved) in scales.iter_mut().zip(expected).zip(&moved) {
            *scale = scale.max(distance(moved, *expected) / step);
        }
        found = compare(&scales);
    }
    found
}

fn difference_at_scale(
    actual: TensorRef<'_>,
    expected: TensorRef<'_>,
    size_of_terms: f64,
    relative: f64,
) -> Option<String> {
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape) {
        return Some(format!("is {}{:?}, not {}{:?}", actual.dtype, actual.shape, expected.dtype, expected.shape));
    }
    let mut positions = 0..expected.numel();
    let Some(Precision { tolerance, underflow, .. }) = Precision::of(expected.dtype) else {
        let at = positions.find(|at| actual.get::<i64>(*at) != expected.get::<i64>(*at))?;
        return Some(format!("has {} at element {at}, not {}", actual.get::<i64>(at), expected.get::<i64>(at)));
    };
    let scale = scale_of(expected, size_of_terms);
    positions.find_map(|at| {
        let got = actual.get::<f64>(at);
        let want = expected.get::<f64>(at);
        let allowed = (tolerance.max(relative) * (scale + want.abs())).max(underflow);
        let is_close = want.is_finite() && (got - want).abs() <= allowed;
        let is_same = got == want || got.is_nan() && want.is_nan();
        (!is_close && !is_same).then(|| format!("has {got} at element {at}, not {want}"))
    })
}

fn scale_of(tensor: TensorRef<'_>, size_of_terms: f64) -> f64 {
    let mut sizes: Vec<f64> = tensor.to_vec().into_iter().map(f64::abs).filter(|size| size.is_finite()).collect();
    let Some(largest) = sizes.iter().copied().reduce(f64::max) else { return 0.0 };
    let middle = (sizes.len() - 1) / 2;
    let median = *sizes.select_nth_unstable_by(middle, f64::total_cmp).1;
    // Capped, so that a few huge values, such as those of a mask, cannot excuse the rest.
    let floor = (largest * SHARE_OF_LARGEST).max(size_of_terms).min(1.0);
    median.max(floor)
}

/// A copy in which each float is scaled up or down by `step` at random.
fn nudged(tensor: TensorRef<'_>, step: f64, uniform: &mut Uniform) -> Option<Tensor> {
    if !tensor.dtype.is_float() {
        return Tensor::copy_of(tensor).ok();
    }
    let nudge = |value: f64| if uniform.next() < 0.5 { value * (1.0 - step) } else { value * (1.0 + step) };
    let values: Vec<f64> = tensor.to_vec().into_iter().map(nudge).collect();
    Tensor::from_values(tensor.dtype, tensor.shape, &values).ok()
}

/// The largest finite difference between their elements, and zero if their shapes differ.
fn distance(moved: &Tensor, expected: TensorRef<'_>) -> f64 {
    let Some(moved) = moved.as_ref().ok().filter(|moved| moved.shape == expected.shape) else { return 0.0 };
    let gaps = (0..expected.numel()).map(|at| (moved.get::<f64>(at) - expected.get::<f64>(at)).abs());
    gaps.filter(|gap| gap.is_finite()).fold(0.0, f64::max)
}
