//! Quantizes a float weight, for the option `weights`.

use depute_ir::{DType, Result, Tensor};

use super::columns::Columns;
use super::integers::IntegerColumns;
use crate::fused::WeightFormat;
use crate::simd::math::ROUNDER;

/// The weights of a column that share a scale in int4.
const GROUP: usize = 32;

/// int8 has a scale for each column. A filter, or a matrix whose depth makes no whole groups, gets int8 in place of
/// int4. `None` if a value is not finite.
pub fn to_integers(floats: &Columns, scale: Option<&[f32]>, format: WeightFormat) -> Result<Option<IntegerColumns>> {
    let depth = floats.depth();
    let is_int4 = format == WeightFormat::Int4 && floats.tensor.shape().len() == 3 && depth.is_multiple_of(GROUP);
    let size = if is_int4 { GROUP } else { depth };
    let mut scales = Vec::with_capacity(floats.count() * depth / size);
    let mut values = vec![0.0; depth];
    let mut is_finite = true;
    let integers = Tensor::filled(DType::I8, floats.tensor.shape(), |integers| {
        for (column, steps) in integers.bytes.chunks_mut(depth).enumerate() {
            floats.read_floats(column, scale.map_or(1.0, |scale| scale[column]), &mut values)?;
            for (values, steps) in values.chunks(size).zip(steps.chunks_mut(size)) {
                let largest = largest_magnitude(values);
                is_finite &= largest.is_finite();
                let scale = if is_int4 { int4_scale(values, largest) } else { largest / 127.0 };
                round(values, scale, if is_int4 { [-8.0, 7.0] } else { [-127.0, 127.0] }, steps);
                scales.push(f64::from(scale));
            }
        }
        Ok(())
    })?;
    let rounded = IntegerColumns {
        columns: Columns::new(integers),
        format: if is_int4 { WeightFormat::Int4 } else { WeightFormat::Int8 },
        shift: 0,
        groups: depth / size,
        scales: Tensor::from_values(DType::F32, &[scales.len()], &scales)?,
        zero_points: None,
        has_zero_points: false,
    };
    Ok(is_finite.then_some(rounded))
}

/// NaN if any value is. Magnitudes are ordered as their bits are, which vectorizes.
fn largest_magnitude(values: &[f32]) -> f32 {
    f32::from_bits(values.iter().map(|value| value.abs().to_bits()).max().unwrap_or(0))
}

/// int4 has one more step below zero than above, so the scale's sign puts the largest value on that side.
fn int4_scale(values: &[f32], largest: f32) -> f32 {
    if values.contains(&largest) { largest / -8.0 } else { largest / 8.0 }
}

fn round(values: &[f32], scale: f32, [low, high]: [f32; 2], steps: &mut [u8]) {
    let inverse = if scale.is_normal() { scale.recip() } else { 0.0 };
    for (step, value) in steps.iter_mut().zip(values) {
        *step = ((value * inverse).clamp(low, high) + ROUNDER).to_bits() as u8;
    }
}
