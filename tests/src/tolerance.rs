//! How close an output must be to PyTorch's. These are the rules of `corpus/check.py`.

use depute::Tensor;
use depute::ir::TensorRef;

/// Panics unless the two are equal, element by element, to within the tolerance of their dtype.
pub fn assert_close(actual: TensorRef<'_>, expected: TensorRef<'_>, context: &str) {
    assert_eq!(depute::verify::difference(actual, expected), None, "{context}");
}

/// Panics unless the signal-to-noise ratio is at least `least_db`. `corpus/tolerance.py` says which cases need this.
pub(crate) fn assert_above_noise(actual: &Tensor, expected: &Tensor, least_db: f64, context: &str) {
    assert_eq!((actual.dtype(), actual.shape()), (expected.dtype(), expected.shape()), "{context}");
    let ratio = decibels(&actual.to_vec().unwrap(), &expected.to_vec().unwrap());
    assert!(ratio >= least_db, "{context}: {ratio:.1} dB above its error, expected {least_db}");
}

/// The variance of `expected` over the mean squared error, so that a shared offset earns nothing. NaN stays NaN.
fn decibels(actual: &[f64], expected: &[f64]) -> f64 {
    let mean = expected.iter().sum::<f64>() / expected.len() as f64;
    let signal: f64 = expected.iter().map(|value| (value - mean).powi(2)).sum();
    let noise: f64 = actual.iter().zip(expected).map(|(got, want)| (got - want).powi(2)).sum();
    if noise == 0.0 { f64::INFINITY } else { 10.0 * (signal / noise).log10() }
}
