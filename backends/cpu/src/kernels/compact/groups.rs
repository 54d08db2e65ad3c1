//! Finishes a block whose weights come in groups, or whose rows each have a scale.

use crate::fused::PANEL;
use crate::simd::{Routine, Vector};

/// Turns each `total = sum of (left * weight * scale)` into the product of the dequantized values, plus the bias.
///
/// The pointers are to the strip's first panel, and hold whole panels.
pub struct CorrectTotals<'a> {
    /// A row of `panels * PANEL` floats for each of `rows`.
    pub totals: *mut f32,
    pub panels: usize,
    /// The totals are this many times too large.
    pub gain: f32,
    /// The scale and the zero point of each left row.
    pub rows: &'a [(f32, u8)],
    pub biases: &'a [f32],
    /// The sum of each dequantized column; null if the left matrix is floats.
    pub column_sums: *const f32,
    pub groups: usize,
    /// `[panel, group, PANEL]`. The zero points are null if they are zero.
    pub scales: *const f32,
    pub zero_points: *const f32,
    /// `[row, group]`: the sum of each group of each left row. It is read only if there are zero points.
    pub left_sums: *const f32,
}

impl Routine for CorrectTotals<'_> {
    #[inline(always)]
    unsafe fn run<V: Vector>(&self) {
        let width = self.panels * PANEL;
        for (row, (row_scale, row_zero_point)) in self.rows.iter().enumerate() {
            for column in (0..width).step_by(V::LANES) {
                // SAFETY: as the type documents.
                unsafe {
                    let place = self.totals.add(row * width + column);
                    let mut total = V::load(place) * V::splat(self.gain.recip());
                    if !self.column_sums.is_null() {
                        total =
                            V::load(self.column_sums.add(column)).mul_add(V::splat(-f32::from(*row_zero_point)), total);
                    }
                    if !self.zero_points.is_null() {
                        for group in 0..self.groups {
                            let at = (column / PANEL * self.groups + group) * PANEL + column % PANEL;
                            let offset = V::load(self.zero_points.add(at)) * V::load(self.scales.add(at));
                            total = offset.mul_add(V::splat(-*self.left_sums.add(row * self.groups + group)), total);
                        }
                    }
                    total.mul_add(V::splat(*row_scale), V::load(self.biases.as_ptr().add(column))).store(place);
                }
            }
        }
    }
}
