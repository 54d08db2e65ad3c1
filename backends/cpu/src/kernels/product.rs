//! The blocked matrix product, which also does convolutions.

use std::ops::Range;
use std::ptr::null;

use depute_ir::{DType, Result};

use super::pack::{Pack, Widen};
use super::tile::{SINGLE_ROW_PANELS, TILE_ROWS, Tile};
use super::walk::Grid;
use super::{Epilogue, Kernel, Machine, Task, Value, share};
use crate::fused::PANEL;
use crate::simd::InstructionSet;

/// The most terms that one pass over a tile sums, so that its panels stay in the first-level cache.
const DEPTH: usize = 384;
/// The most rows and columns in a task, so that its part of the left matrix and of the result stay in the second.
const TASK_ROWS: usize = 200;
const TASK_COLUMNS: usize = 256;
/// Fewer multiplications than this are not worth handing to another thread.
const TASK_WORK: usize = 1 << 17;

/// Where the rows of the left matrix are. See [`Tile`].
pub struct Left {
    pub value: Value,
    pub batches: Vec<usize>,
    pub rows: Vec<usize>,
    pub segments: Vec<usize>,
    pub length: usize,
}

pub enum Weights {
    /// `[batch, panel, term, PANEL]` and contiguous, of any float of at most 32 bits.
    Packed(Value),
    /// `[batch, term, column]` in f32, packed as it is used.
    Plain(Value),
}

pub struct Matmul {
    left: Left,
    weights: Weights,
    bias: Option<Value>,
    epilogue: Epilogue,
    /// A matrix with dense columns. Each batch fills a block of `columns` columns.
    output: Value,
    columns: usize,
    /// How many rows and columns further on each batch's block starts.
    batch_step: (usize, usize),
    row_tasks: usize,
    column_tasks: usize,
}

impl Matmul {
    /// With `side_by_side`, the batches are groups of columns, as those of a convolution are.
    pub fn new(
        left: Left,
        weights: Weights,
        bias: Option<Value>,
        epilogue: Epilogue,
        output: Value,
        side_by_side: bool,
        threads: usize,
    ) -> Matmul {
        let (batches, rows) = (left.batches.len(), left.rows.len());
        let columns = if side_by_side { output.shape()[1] / batches } else { output.shape()[1] };
        let (mut row_tasks, mut column_tasks) = (rows.div_ceil(TASK_ROWS), columns.div_ceil(TASK_COLUMNS));
        let work = (batches * rows.max(TILE_ROWS) * columns).saturating_mul(left.segments.len() * left.length);
        let wanted = if threads == 1 { 1 } else { (work / TASK_WORK).min(4 * threads) };
        // Each cut makes the other matrix be read once more, so the longer side is cut.
        while batches * row_tasks * column_tasks < wanted
            || wanted > 1 && (batches * row_tasks * column_tasks) % threads != 0
        {
            let (height, width) = (rows / row_tasks, columns / column_tasks);
            match (height >= 4 * TILE_ROWS, width >= 2 * 4 * PANEL) {
                (_, true) if 2 * width >= height => column_tasks += 1,
                (true, _) => row_tasks += 1,
                _ => break,
            }
        }
        let batch_step = if side_by_side { (0, columns) } else { (rows, 0) };
        Matmul { left, weights, bias, epilogue, output, columns, batch_step, row_tasks, column_tasks }
    }

    unsafe fn run_task(&self, task: Task<'_>, index: usize) {
        let (batch, within) =
            (index / (self.row_tasks * self.column_tasks), index % (self.row_tasks * self.column_tasks));
        // Consecutive tasks share the smaller matrix, and so a thread reads only its own part of the larger.
        let (row_task, column_task) = match self.left.rows.len() > self.columns {
            true => (within / self.column_tasks, within % self.column_tasks),
            false => (within % self.row_tasks, within / self.row_tasks),
        };
        let (rows, unit) =
            (share(self.left.rows.len(), self.row_tasks, row_task), task.instructions.tile_panels() * PANEL);
        let units = share(self.columns.div_ceil(unit), self.column_tasks, column_task);
        let columns = units.start * unit..self.columns.min(units.end * unit);
        let (top, side) = (batch * self.batch_step.0 + rows.start, batch * self.batch_step.1);
        let corner = |value: &Value| {
            (task.memory.first::<f32>(value).wrapping_add(top * value.strides()[0] + side), value.strides()[0])
        };
        let block = Block {
            left: task.memory.first::<f32>(&self.left.value).wrapping_add(self.left.batches[batch]),
            rows: &self.left.rows[rows.clone()],
            segments: &self.left.segments,
            length: self.left.length,
            right: self.weights.of_batch(task, batch),
            columns: columns.clone(),
            following: columns.end,
            output: corner(&self.output),
            bias: self.bias.as_ref().map_or(null(), |bias| task.memory.first::<f32>(bias).wrapping_add(side)),
            residual: self
                .epilogue
                .residual
                .as_ref()
                .map_or((null(), 0), |residual| (corner(residual).0.cast_const(), corner(residual).1)),
            clamp: self.epilogue.clamp,
        };
        // SAFETY: the rows and columns are this task's share of the values, and no other task's.
        unsafe {
            block.multiply(task.instructions, task.scratch);
            self.epilogue.finish(task, &self.output, top..top + rows.len(), side + columns.start..side + columns.end);
        }
    }
}

impl Kernel for Matmul {
    fn scratch(&self) -> usize {
        self.epilogue.scratch().max(Block::SCRATCH)
    }

    unsafe fn run(&mut self, machine: &Machine<'_>) -> Result<()> {
        // SAFETY: the caller answers for the machine.
        machine.for_each(self.left.batches.len() * self.row_tasks * self.column_tasks, |task, index| unsafe {
            self.run_task(task, index)
        });
        Ok(())
    }
}

impl Weights {
    fn of_batch(&self, task: Task<'_>, batch: usize) -> Right {
        let (Weights::Packed(value) | Weights::Plain(value)) = self;
        let first = task.memory.first::<u8>(value).wrapping_add(batch * value.strides()[0] * value.dtype.size());
        let grid =
            Grid { first, dtype: value.dtype, row_stride: value.strides()[1], column_stride: value.strides()[2] };
        match self {
            Weights::Packed(_) => Right::Packed { first, dtype: value.dtype, panel_stride: value.shape()[2] * PANEL },
            Weights::Plain(_) => Right::Plain(grid),
        }
    }
}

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

/// One pass's share of the terms: some whole segments, or a part of one.
#[derive(Clone)]
struct Pass {
    segments: Range<usize>,
    values: Range<usize>,
}

impl Block<'_> {
    /// The floats needed to pack or widen one tile's panels.
    pub const SCRATCH: usize = DEPTH * SINGLE_ROW_PANELS * PANEL;

    fn pass_count(&self) -> usize {
        match DEPTH / self.length.max(1) {
            _ if self.rows.len() == 1
                && self.segments.len() == 1
                && matches!(self.right, Right::Packed { dtype: DType::F32, .. }) =>
            {
                1
            }
            0 => self.segments.len() * self.length.div_ceil(DEPTH),
            together => self.segments.len().div_ceil(together),
        }
    }

    fn pass(&self, index: usize, count: usize) -> Pass {
        match count / self.segments.len() {
            0 | 1 => Pass { segments: share(self.segments.len(), count, index), values: 0..self.length },
            parts => {
                Pass { segments: index / parts..index / parts + 1, values: share(self.length, parts, index % parts) }
            }
        }
    }

    /// # Safety
    /// The pointers hold these rows and columns, nobody else touches that part of the output, and `scratch` has room
    /// for [`SCRATCH`](Self::SCRATCH) floats unless `right` is packed f32.
    pub unsafe fn multiply(&self, instructions: InstructionSet, scratch: *mut f32) {
        let (passes, tiles) = (self.pass_count(), self.rows.len().div_ceil(TILE_ROWS));
        for index in 0..passes {
            let (pass, is_last) = (self.pass(index, passes), index + 1 == passes);
            let terms = self.first_term(&pass)..self.first_term(&pass) + pass.segments.len() * pass.values.len();
            let mut column = self.columns.start;
            while column < self.columns.end {
                let columns = self.tile_width(instructions, column);
                let next = match (column + columns < self.columns.end, is_last) {
                    (true, _) => (column + columns, terms.start),
                    (false, false) => (self.columns.start, terms.end),
                    (false, true) => (self.following, 0),
                };
                // SAFETY: the terms and columns are the block's own, and so are each tile's rows.
                unsafe {
                    let (right, panel_stride) =
                        self.panels(instructions, terms.clone(), column..column + columns, scratch);
                    let (mut top, mut ahead) = (0, self.ahead(next, terms.len(), columns.div_ceil(PANEL), tiles));
                    // Rows are spread evenly, since a tile of one or two cannot keep the multipliers busy.
                    let (least, taller) = (self.rows.len() / tiles, self.rows.len() % tiles);
                    for height in (0..tiles).map(|tile| least + usize::from(tile < taller)) {
                        let output = self.output.0.add(top * self.output.1 + column);
                        let moved = |first: *const f32, stride| {
                            (if first.is_null() { first } else { first.add(top * stride + column) }, stride)
                        };
                        instructions.run(&Tile {
                            left: self.left.wrapping_add(pass.values.start),
                            rows: &self.rows[top..top + height],
                            segments: &self.segments[pass.segments.clone()],
                            length: pass.values.len(),
                            right,
                            panel_stride,
                            columns,
                            output,
                            output_stride: self.output.1,
                            start: if index == 0 { moved(self.bias, 0) } else { (output, self.output.1) },
                            residual: moved(if is_last { self.residual.0 } else { null() }, self.residual.1),
                            clamp: self.clamp.filter(|_| is_last),
                            ahead: ahead(),
                        });
                        top += height;
                    }
                }
                column += columns;
            }
        }
    }

    fn first_term(&self, pass: &Pass) -> usize {
        pass.segments.start * self.length + pass.values.start
    }

    fn tile_width(&self, instructions: InstructionSet, column: usize) -> usize {
        let left = self.columns.end - column;
        let is_wide = self.rows.len() == 1 && left >= SINGLE_ROW_PANELS * PANEL;
        left.min(PANEL * if is_wide { SINGLE_ROW_PANELS } else { instructions.tile_panels() })
    }

    /// Gives each tile in turn its part of the next panels to fetch, so that they arrive while these are being used.
    fn ahead(
        &self,
        (column, term): (usize, usize),
        terms: usize,
        panels: usize,
        tiles: usize,
    ) -> impl FnMut() -> (*const u8, usize) {
        let (first, panel_bytes, row_bytes) = match self.right {
            Right::Packed { first, dtype, panel_stride } if self.rows.len() > 1 => {
                (first.cast_const(), panel_stride * dtype.size(), PANEL * dtype.size())
            }
            _ => (self.left.cast(), 0, 0),
        };
        let first = first.wrapping_add(column / PANEL * panel_bytes + term * row_bytes);
        let step = (4 * row_bytes).div_ceil((tiles / panels).max(1)).min(64);
        let (mut panel, mut done) = (0, 0);
        move || {
            let start = first.wrapping_add(panel * panel_bytes + done);
            (panel, done) = if panel + 1 < panels { (panel + 1, done) } else { (0, done + step * (terms / 4)) };
            (start, step)
        }
    }

    /// Some panels as f32, with their stride: where they lie if they are packed so, and otherwise in `scratch`.
    unsafe fn panels(
        &self,
        instructions: InstructionSet,
        terms: Range<usize>,
        columns: Range<usize>,
        scratch: *mut f32,
    ) -> (*const f32, usize) {
        let count = terms.len() * PANEL;
        // SAFETY: the terms and columns lie in the matrix, and a pass's panels fit the scratch.
        unsafe {
            match self.right {
                Right::Packed { first, dtype, panel_stride } => {
                    let panels = Grid { first, dtype, row_stride: panel_stride, column_stride: 1 }
                        .from(columns.start / PANEL, terms.start * PANEL);
                    if dtype == DType::F32 || count == 0 {
                        return (panels.first.cast(), panel_stride);
                    }
                    for panel in 0..columns.len().div_ceil(PANEL) {
                        instructions.run(&Widen { from: panels.from(panel, 0), to: scratch.add(panel * count), count });
                    }
                }
                Right::Plain(matrix) => {
                    let from = matrix.from(terms.start, columns.start);
                    instructions.run(&Pack {
                        from,
                        rows: terms.len(),
                        columns: columns.len(),
                        to: scratch,
                        panel_stride: count,
                    });
                }
            }
        }
        (scratch, count)
    }
}
