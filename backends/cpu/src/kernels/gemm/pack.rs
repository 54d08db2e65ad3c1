//! Brings a right-hand matrix into the form that a tile reads: panels of f32, each [`PANEL`] columns wide.

use depute_ir::DType;

use crate::fused::PANEL;
use crate::kernels::elementwise::convert::widen;
use crate::kernels::movement::copy::Move;
use crate::kernels::walk::Grid;
use crate::simd::{InstructionSet, Routine, Vector};

/// `from` holds `rows` by `columns` floats, and `to` has room for their panels, `panel_stride` apart.
pub struct Pack {
    pub from: Grid,
    pub rows: usize,
    pub columns: usize,
    pub to: *mut f32,
    pub panel_stride: usize,
}

impl Routine for Pack {
    #[inline(always)]
    unsafe fn run<V: Vector>(&self) {
        for panel in 0..self.columns.div_ceil(PANEL) {
            let columns = PANEL.min(self.columns - panel * PANEL);
            let first = self.to.wrapping_add(panel * self.panel_stride);
            let to = Grid { first: first.cast(), dtype: DType::F32, row_stride: PANEL, column_stride: 1 };
            // SAFETY: the panel holds `rows` rows, and its columns lie in `from`.
            unsafe {
                if columns < PANEL {
                    first.write_bytes(0, self.rows * PANEL);
                }
                V::call(&Move { from: self.from.from(0, panel * PANEL), to, rows: self.rows, columns });
            }
        }
    }
}

/// Fills one whole panel from a matrix of f32 that has these strides for its rows and columns.
pub fn pack_panel(from: &[u8], [row_stride, column_stride]: [usize; 2], to: &mut [u8]) {
    let from: &[f32] = bytemuck::cast_slice(from);
    let to: &mut [f32] = bytemuck::cast_slice_mut(to);
    let rows = to.len() / PANEL;
    assert!(rows > 0 && (rows - 1) * row_stride + (PANEL - 1) * column_stride < from.len());
    let from = Grid { first: from.as_ptr().cast_mut().cast(), dtype: DType::F32, row_stride, column_stride };
    // SAFETY: the last element has just been checked to lie in `from`, and `to` has `rows` rows.
    unsafe { InstructionSet::best().run(&Pack { from, rows, columns: PANEL, to: to.as_mut_ptr(), panel_stride: 0 }) }
}

/// `from` is a row of `count` 16-bit floats, at least one, and `to` has room for as many f32.
pub struct Widen {
    pub from: Grid,
    pub to: *mut f32,
    pub count: usize,
}

impl Routine for Widen {
    #[inline(always)]
    unsafe fn run<V: Vector>(&self) {
        // SAFETY: as the type documents.
        unsafe { widen::<V>(self.from, self.to, self.count) }
    }
}
