//! Discrete Fourier transforms of rows, of any length, in n log n. None is normalized.

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use num_complex::Complex;
use realfft::RealFftPlanner;
use rustfft::{FftDirection, FftNum, FftPlanner};

/// What a transform takes and gives. A complex number is its real part and then its imaginary part.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transform {
    /// From complex to complex.
    Forward,
    /// Likewise, with the exponent's sign changed.
    Inverse,
    /// From real numbers to the first `length / 2 + 1` frequencies.
    FromReal,
    /// Back from those. Imaginary parts that no real signal has are ignored.
    ToReal,
}

/// Transforms each row of its first argument into a row of its second. Both are aligned floats. It allocates nothing.
pub type Plan = Box<dyn FnMut(&[u8], &mut [u8]) + Send>;

/// For f32, and a length of at least one.
pub fn plan_f32(transform: Transform, length: usize) -> Plan {
    plan::<f32>(transform, length)
}

/// Likewise for f64.
pub fn plan_f64(transform: Transform, length: usize) -> Plan {
    plan::<f64>(transform, length)
}

fn plan<T: FftNum + Pod>(transform: Transform, length: usize) -> Plan {
    const FITS: &str = "the rows and the scratch were made for this plan";
    match transform {
        Transform::Forward | Transform::Inverse => {
            let direction = if transform == Transform::Forward { FftDirection::Forward } else { FftDirection::Inverse };
            let fft = FftPlanner::<T>::new().plan_fft(length, direction);
            let mut scratch = vec![Complex::from(T::zero()); fft.get_immutable_scratch_len()];
            Box::new(move |from, to| {
                fft.process_immutable_with_scratch(cast_slice(from), cast_slice_mut(to), &mut scratch)
            })
        }
        Transform::FromReal => {
            let fft = RealFftPlanner::<T>::new().plan_fft_forward(length);
            let mut row = fft.make_input_vec();
            let mut scratch = fft.make_scratch_vec();
            Box::new(move |from, to| {
                let spectra = cast_slice_mut(to).chunks_exact_mut(length / 2 + 1);
                for (signal, spectrum) in cast_slice(from).chunks_exact(length).zip(spectra) {
                    row.copy_from_slice(signal);
                    fft.process_with_scratch(&mut row, spectrum, &mut scratch).expect(FITS);
                }
            })
        }
        Transform::ToReal => {
            let fft = RealFftPlanner::<T>::new().plan_fft_inverse(length);
            let mut row = fft.make_input_vec();
            let mut scratch = fft.make_scratch_vec();
            Box::new(move |from, to| {
                let signals = cast_slice_mut(to).chunks_exact_mut(length);
                for (spectrum, signal) in cast_slice(from).chunks_exact(length / 2 + 1).zip(signals) {
                    row.copy_from_slice(spectrum);
                    row[0].im = T::zero();
                    if length.is_multiple_of(2) {
                        row[length / 2].im = T::zero();
                    }
                    fft.process_with_scratch(&mut row, signal, &mut scratch).expect(FITS);
                }
            })
        }
    }
}
