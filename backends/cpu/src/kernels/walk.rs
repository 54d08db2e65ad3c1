//! Covers tensors of one shape, whatever their strides, with small two-dimensional blocks.

use depute_fusion::MOST_OPERANDS;
use depute_ir::DType;

use super::{Buffers, PlannedTensor};

/// The most elements in a block. A block of each register fits the first-level cache.
pub const BLOCK: usize = 512;

/// The elements in a block that needs no register.
pub const PLAIN_BLOCK: usize = 8 * BLOCK;

/// A loop's operands and its result.
pub const MOST_GRIDS: usize = MOST_OPERANDS + 1;

/// Rows and columns of one tensor in memory. Strides count elements.
#[derive(Clone, Copy)]
pub struct Grid {
    pub first: *mut u8,
    pub dtype: DType,
    pub row_stride: usize,
    pub column_stride: usize,
}

impl Grid {
    pub const UNUSED: Grid = Grid { first: std::ptr::null_mut(), dtype: DType::F32, row_stride: 0, column_stride: 0 };

    /// The grid that starts at another row and column.
    #[inline]
    pub fn from(self, row: usize, column: usize) -> Grid {
        let offset = row * self.row_stride + column * self.column_stride;
        Grid { first: self.first.wrapping_add(offset * self.dtype.size()), ..self }
    }

    /// Whether a block of so many rows is one element throughout.
    #[inline]
    pub fn is_uniform(self, rows: usize) -> bool {
        self.column_stride == 0 && (rows == 1 || self.row_stride == 0)
    }

    /// Whether a block of this size is one run of elements.
    #[inline]
    pub fn is_run(self, rows: usize, columns: usize) -> bool {
        (columns == 1 || self.column_stride == 1) && (rows == 1 || self.row_stride == columns)
    }
}

#[derive(Clone)]
struct WalkAxis {
    size: usize,
    strides: Vec<usize>,
}

pub struct Walk {
    /// The last is the one that is written.
    values: Vec<PlannedTensor>,
    outer: Vec<WalkAxis>,
    rows: WalkAxis,
    columns: WalkAxis,
    block_rows: usize,
    block_columns: usize,
}

impl Walk {
    /// Follows the memory order of the last value, and merges dims that all the values step through evenly.
    pub fn new(values: Vec<PlannedTensor>) -> Walk {
        let mut axes: Vec<WalkAxis> = Vec::new();
        let written = &values[values.len() - 1];
        for axis in written.order().into_iter().filter(|axis| written.shape()[*axis] != 1) {
            let inner = WalkAxis {
                size: written.shape()[axis],
                strides: values.iter().map(|value| value.strides()[axis]).collect(),
            };
            match axes.last_mut() {
                Some(outer)
                    if outer
                        .strides
                        .iter()
                        .zip(&inner.strides)
                        .all(|(outer, stride)| *outer == stride * inner.size) =>
                {
                    *outer = WalkAxis { size: outer.size * inner.size, ..inner };
                }
                _ => axes.push(inner),
            }
        }
        let single = WalkAxis { size: 1, strides: vec![0; values.len()] };
        let columns = axes.pop().unwrap_or(single.clone());
        // For an operand that is transposed, the rows follow its own memory, so that whole cache lines are used.
        let across =
            |axis: &WalkAxis| axis.strides.iter().zip(&columns.strides).any(|(row, column)| *row == 1 && *column > 1);
        let transposed = axes.iter().position(across);
        let rows = transposed.or(axes.len().checked_sub(1)).map_or(single, |axis| axes.remove(axis));
        let block_columns =
            columns.size.clamp(1, if transposed.is_some() { BLOCK / rows.size.clamp(1, 16) } else { BLOCK });
        Walk { values, outer: axes, block_rows: BLOCK / block_columns, block_columns, rows, columns }
    }

    /// Whether the columns of every value lie back to back.
    pub fn has_dense_rows(&self) -> bool {
        self.columns.strides.iter().all(|stride| *stride == 1)
    }

    /// Whether the columns of any value have gaps between them.
    pub fn has_strided_rows(&self) -> bool {
        self.columns.strides.iter().any(|stride| *stride > 1)
    }

    /// With blocks of at most this many elements, for work that needs no register.
    pub fn with_blocks_of(self, elements: usize) -> Walk {
        let block_columns = self.columns.size.clamp(1, elements);
        Walk { block_rows: elements / block_columns, block_columns, ..self }
    }

    /// With blocks of one row and at most this many elements, unless the rows are short.
    pub fn with_runs_of(self, elements: usize) -> Walk {
        if self.columns.size < BLOCK {
            return self;
        }
        Walk { block_rows: 1, block_columns: self.columns.size.min(elements), ..self }
    }

    pub fn block_size(&self) -> usize {
        self.block_rows * self.block_columns
    }

    pub fn block_count(&self) -> usize {
        let outer: usize = self.outer.iter().map(|axis| axis.size).product();
        outer * self.rows.size.div_ceil(self.block_rows) * self.columns.size.div_ceil(self.block_columns)
    }

    /// Calls `visit(grids, rows, columns)` for some of the blocks. Different blocks are disjoint in the last value.
    pub fn visit(
        &self,
        memory: Buffers<'_>,
        blocks: std::ops::Range<usize>,
        mut visit: impl FnMut(&[Grid], usize, usize),
    ) {
        let across = self.columns.size.div_ceil(self.block_columns);
        let down = self.rows.size.div_ceil(self.block_rows);
        let mut planes = [Grid::UNUSED; MOST_GRIDS];
        let mut grids = [Grid::UNUSED; MOST_GRIDS];
        let mut current = usize::MAX;
        for block in blocks {
            let plane = block / (across * down);
            let within = block % (across * down);
            if plane != std::mem::replace(&mut current, plane) {
                (0..self.values.len()).for_each(|value| planes[value] = self.plane(memory, value, plane));
            }
            let row = within / across * self.block_rows;
            let column = within % across * self.block_columns;
            (0..self.values.len()).for_each(|value| grids[value] = planes[value].from(row, column));
            visit(
                &grids[..self.values.len()],
                self.block_rows.min(self.rows.size - row),
                self.block_columns.min(self.columns.size - column),
            );
        }
    }

    fn plane(&self, memory: Buffers<'_>, value: usize, mut plane: usize) -> Grid {
        let mut offset = 0;
        let dtype = self.values[value].dtype;
        for axis in self.outer.iter().rev() {
            offset += plane % axis.size * axis.strides[value];
            plane /= axis.size;
        }
        let first = memory.first::<u8>(&self.values[value]).wrapping_add(offset * dtype.size());
        Grid { first, dtype, row_stride: self.rows.strides[value], column_stride: self.columns.strides[value] }
    }
}
