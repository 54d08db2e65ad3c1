//! Cuts one task's part of a matrix product into passes over its depth, and brings the weights into a tile's form.

use std::ops::Range;
use std::ptr::null;

use depute_ir::DType;

use super::pack::{Pack, Widen};
use super::tile::{Ahead, GemmPass, SINGLE_ROW_PANELS};
use crate::fused::PANEL;
use crate::kernels::share;
use crate::kernels::walk::Grid;
use crate::simd::InstructionSet;

/// The greatest depth of one pass over a tile, so that a panel fits the first-level cache.
const DEPTH: usize = 384;
/// The panels of a wide tile come from the second-level cache anyway, so fewer passes over the result are better.
const WIDE_DEPTH: usize = 2 * DEPTH;
/// No more products than this are added to one f32 in a row, since its rounding errors grow with their number.
const LONGEST_SUM: usize = 4096;

#[derive(Clone, Copy)]
pub enum Right {
    Packed { first: *mut u8, dtype: DType, panel_stride: usize },
    Plain(Grid),
}

/// Some rows times some columns. The pointers are to column zero, and `columns` starts on a panel.
pub struct Block<'a> {
    pub left: *const f32,
    pub rows: &'a [usize],
    pub segments: &'a [usize],
    pub length: usize,
    pub right: Right,
    pub columns: Range<usize>,
    /// The column with which the next block will start, so that its weights can be fetched ahead.
    pub following: usize,
    pub output: (*mut f32, usize),
    pub bias: *const f32,
    pub residual: (*const f32, usize),
    pub clamp: Option<(f32, f32)>,
}

/// One pass's share of the depth: some whole segments, or a part of one.
#[derive(Clone)]
struct DepthSlice {
    segments: Range<usize>,
    values: Range<usize>,
}

impl Block<'_> {
    /// The floats needed to pack or widen one tile's panels.
    pub const SCRATCH: usize = DEPTH * SINGLE_ROW_PANELS * PANEL;

    fn pass_count(&self, instructions: InstructionSet) -> usize {
        let depth = if instructions.tile_panels() > 1 && self.reads_in_place() { WIDE_DEPTH } else { DEPTH };
        match depth / self.length.max(1) {
            _ if self.rows.len() == 1 && self.segments.len() == 1 && self.reads_in_place() => {
                self.length.div_ceil(LONGEST_SUM).max(1)
            }
            0 => self.segments.len() * self.length.div_ceil(depth),
            together => self.segments.len().div_ceil(together),
        }
    }

    fn pass(&self, index: usize, count: usize) -> DepthSlice {
        match count / self.segments.len() {
            0 | 1 => DepthSlice { segments: share(self.segments.len(), count, index), values: 0..self.length },
            parts => DepthSlice {
                segments: index / parts..index / parts + 1,
                values: share(self.length, parts, index % parts),
            },
        }
    }

    /// # Safety
    /// The pointers hold these rows and columns, nobody else touches that part of the output, and `scratch` has room
    /// for [`SCRATCH`](Self::SCRATCH) floats unless `right` is packed f32.
    pub unsafe fn multiply(&self, instructions: InstructionSet, scratch: *mut f32) {
        let passes = self.pass_count(instructions);
        let is_long = self.segments.len() * self.length > LONGEST_SUM;
        for index in 0..passes {
            let pass = self.pass(index, passes);
            let is_last = index + 1 == passes;
            let depths = self.first_depth(&pass)..self.first_depth(&pass) + pass.segments.len() * pass.values.len();
            let mut column = self.columns.start;
            while column < self.columns.end {
                let columns = self.pass_width(instructions, column);
                let next = match (column + columns < self.columns.end, is_last) {
                    (true, _) => (column + columns, depths.start),
                    (false, false) => (self.columns.start, depths.end),
                    (false, true) => (self.following, 0),
                };
                let moved = |first: *const f32| if first.is_null() { first } else { first.wrapping_add(column) };
                // SAFETY: the depths and columns are the block's own.
                unsafe {
                    let (right, dtype, panel_stride) =
                        self.panels(instructions, depths.clone(), column..column + columns, scratch);
                    let output = (self.output.0.wrapping_add(column), self.output.1);
                    let so_far = (output.0.cast_const(), output.1);
                    let residual = (moved(if is_last { self.residual.0 } else { null() }), self.residual.1);
                    let (start, residual) = match index {
                        0 => ((moved(self.bias), 0), residual),
                        // The pass is summed from zero, and the earlier ones are added to it at its end.
                        _ if is_long && residual.0.is_null() => ((null(), 0), so_far),
                        _ => (so_far, residual),
                    };
                    instructions.run(&GemmPass {
                        left: self.left.wrapping_add(pass.values.start),
                        rows: self.rows,
                        segments: &self.segments[pass.segments.clone()],
                        length: pass.values.len(),
                        right,
                        panel_stride,
                        dtype,
                        columns,
                        output,
                        start,
                        residual,
                        clamp: self.clamp.filter(|_| is_last),
                        ahead: self.ahead(next),
                    });
                }
                column += columns;
            }
        }
    }

    fn reads_in_place(&self) -> bool {
        matches!(self.right, Right::Packed { dtype, .. } if dtype == DType::F32 || self.rows.len() == 1)
    }

    fn first_depth(&self, pass: &DepthSlice) -> usize {
        pass.segments.start * self.length + pass.values.start
    }

    /// All that is left if the weights are read where they lie, and otherwise what the scratch holds.
    fn pass_width(&self, instructions: InstructionSet, column: usize) -> usize {
        let left = self.columns.end - column;
        match self.rows.len() {
            _ if self.reads_in_place() => left,
            1 => left.min(PANEL * SINGLE_ROW_PANELS),
            _ => left.min(PANEL * instructions.tile_panels()),
        }
    }

    fn ahead(&self, (column, depth): (usize, usize)) -> Ahead {
        let Right::Packed { first, dtype, panel_stride } = self.right else {
            return Ahead { first: self.left.cast(), panel_bytes: 0, row_bytes: 0 };
        };
        let panel_bytes = panel_stride * dtype.size();
        let row_bytes = PANEL * dtype.size();
        Ahead { first: first.wrapping_add(column / PANEL * panel_bytes + depth * row_bytes), panel_bytes, row_bytes }
    }

    /// Some panels with their dtype and stride: where they lie if a tile can read them there, or else in `scratch`.
    unsafe fn panels(
        &self,
        instructions: InstructionSet,
        depths: Range<usize>,
        columns: Range<usize>,
        scratch: *mut f32,
    ) -> (*const u8, DType, usize) {
        let count = depths.len() * PANEL;
        // SAFETY: the depths and columns lie in the matrix, and a pass's panels fit the scratch.
        unsafe {
            match self.right {
                Right::Packed { first, dtype, panel_stride } => {
                    let panels = Grid { first, dtype, row_stride: panel_stride, column_stride: 1 }
                        .from(columns.start / PANEL, depths.start * PANEL);
                    if self.reads_in_place() || count == 0 {
                        return (panels.first, dtype, panel_stride);
                    }
                    for panel in 0..columns.len().div_ceil(PANEL) {
                        instructions.run(&Widen { from: panels.from(panel, 0), to: scratch.add(panel * count), count });
                    }
                }
                Right::Plain(matrix) => {
                    let from = matrix.from(depths.start, columns.start);
                    instructions.run(&Pack {
                        from,
                        rows: depths.len(),
                        columns: columns.len(),
                        to: scratch,
                        panel_stride: count,
                    });
                }
            }
        }
        (scratch.cast(), DType::F32, count)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Small whole numbers, so that every sum is exact in any order.
    fn numbers(count: usize, step: usize) -> Vec<f32> {
        (0..count).map(|at| (at * step % 7) as f32 - 3.0).collect()
    }

    fn check(instructions: InstructionSet, height: usize, depth: usize, width: usize) {
        let left = numbers(height * depth, 3);
        let mut right = numbers(depth * width, 5);
        let bias = numbers(width, 2);
        let mut output = vec![f32::NAN; height * width];
        let mut scratch = vec![0.0; Block::SCRATCH];
        let rows: Vec<usize> = (0..height).map(|row| row * depth).collect();
        let matrix = Grid { first: right.as_mut_ptr().cast(), dtype: DType::F32, row_stride: width, column_stride: 1 };
        let block = Block {
            left: left.as_ptr(),
            rows: &rows,
            segments: &[0],
            length: depth,
            right: Right::Plain(matrix),
            columns: 0..width,
            following: 0,
            output: (output.as_mut_ptr(), width),
            bias: bias.as_ptr(),
            residual: (null(), 0),
            clamp: None,
        };
        // SAFETY: each pointer is to a vector of the size that the block describes.
        unsafe { block.multiply(instructions, scratch.as_mut_ptr()) };
        for (at, value) in output.into_iter().enumerate() {
            let row = at / width;
            let column = at % width;
            let dot: f32 = (0..depth).map(|step| left[row * depth + step] * right[step * width + column]).sum();
            assert_eq!(value, dot + bias[column], "{height}x{depth}x{width} on {} at {at}", instructions.name());
        }
    }

    #[test]
    fn every_tile_height_and_ragged_width_gives_the_exact_product() {
        for instructions in InstructionSet::available() {
            for height in 1..=13 {
                for width in [1, 7, 8, 9, 16, 17, 33, 49, 64, 81] {
                    check(instructions, height, 5, width);
                }
            }
            check(instructions, 7, WIDE_DEPTH + 1, 19);
            check(instructions, 2, LONGEST_SUM + 1, 3);
        }
    }
}
