//! The matrix product, which also does convolutions, cut into tasks for the threads.

use std::ptr::null;

use depute_ir::Result;

use super::block::{Block, Right};
use super::tile::TILE_ROWS;
use crate::fused::PANEL;
use crate::kernels::walk::Grid;
use crate::kernels::{CpuKernel, Epilogue, Machine, PlannedTensor, Task, share};

/// The most rows and columns in a task, so that its part of the left matrix and of the result stay in the second.
const TASK_ROWS: usize = 200;
const TASK_COLUMNS: usize = 256;
/// Fewer multiplications than this are not worth handing to another thread.
const TASK_WORK: usize = 1 << 17;

/// With this many rows for itself, a thread is not held up by reading all the weights.
const THREAD_ROWS: usize = 48;

/// Where the rows of the left matrix are. See [`GemmPass`](super::tile::GemmPass).
pub struct Left {
    pub value: PlannedTensor,
    pub batches: Vec<usize>,
    pub rows: Vec<usize>,
    pub segments: Vec<usize>,
    pub length: usize,
}

pub enum RightMatrix {
    /// `[batch, panel, depth, PANEL]` and contiguous, of any float of at most 32 bits.
    Packed(PlannedTensor),
    /// `[batch, depth, column]` in f32, packed as it is used.
    Plain(PlannedTensor),
}

pub struct Matmul {
    left: Left,
    weights: RightMatrix,
    bias: Option<PlannedTensor>,
    epilogue: Epilogue,
    /// A matrix with dense columns. Each batch fills a block of `columns` columns.
    output: PlannedTensor,
    columns: usize,
    /// How many rows and columns further on each batch's block starts.
    batch_step: (usize, usize),
    row_tasks: usize,
    column_tasks: usize,
    /// Whether consecutive tasks, which one thread takes, share their rows rather than their columns.
    by_rows: bool,
}

impl Matmul {
    /// With `side_by_side`, the batches are groups of columns, as those of a convolution are.
    pub fn new(
        left: Left,
        weights: RightMatrix,
        bias: Option<PlannedTensor>,
        epilogue: Epilogue,
        output: PlannedTensor,
        side_by_side: bool,
        threads: usize,
    ) -> Matmul {
        let batches = left.batches.len();
        let rows = left.rows.len();
        let columns = if side_by_side { output.shape()[1] / batches } else { output.shape()[1] };
        let mut row_tasks = rows.div_ceil(TASK_ROWS);
        let mut column_tasks = columns.div_ceil(TASK_COLUMNS);
        let work = (batches * rows.max(TILE_ROWS) * columns).saturating_mul(left.segments.len() * left.length);
        let wanted = if threads == 1 { 1 } else { (work / TASK_WORK).min(4 * threads) };
        // A thread that keeps to its own rows, layer after layer, finds them in its own cache.
        let by_rows = rows > columns || threads > 1 && rows >= threads * THREAD_ROWS;
        if by_rows && wanted > 1 && (batches == 1 || side_by_side) {
            row_tasks = row_tasks.next_multiple_of(threads).min(rows.div_ceil(TILE_ROWS));
        }
        // Each cut makes the other matrix be read once more, so the longer side is cut.
        while batches * row_tasks * column_tasks < wanted
            || wanted > 1 && !(batches * row_tasks * column_tasks).is_multiple_of(threads)
        {
            let height = rows / row_tasks;
            let width = columns / column_tasks;
            match (height >= 4 * TILE_ROWS, width >= 2 * 4 * PANEL) {
                (_, true) if 2 * width >= height => column_tasks += 1,
                (true, _) => row_tasks += 1,
                _ => break,
            }
        }
        let batch_step = if side_by_side { (0, columns) } else { (rows, 0) };
        Matmul { left, weights, bias, epilogue, output, columns, batch_step, row_tasks, column_tasks, by_rows }
    }

    unsafe fn run_task(&self, task: Task<'_>, index: usize) {
        let [batches, across, down] = [self.left.batches.len(), self.column_tasks, self.row_tasks];
        let are_groups = self.batch_step.0 == 0;
        let (batch, row_task, column_task) = match (self.by_rows, are_groups) {
            (true, true) => (index / across % batches, index / across / batches, index % across),
            (true, false) => (index / across / down, index / across % down, index % across),
            (false, _) => (index / down / across, index % down, index / down % across),
        };
        let rows = share(self.left.rows.len(), self.row_tasks, row_task);
        let unit = task.instructions.tile_panels() * PANEL;
        let units = share(self.columns.div_ceil(unit), self.column_tasks, column_task);
        let columns = units.start * unit..self.columns.min(units.end * unit);
        let top = batch * self.batch_step.0 + rows.start;
        let side = batch * self.batch_step.1;
        let corner = |value: &PlannedTensor| {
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

impl CpuKernel for Matmul {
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

impl RightMatrix {
    fn of_batch(&self, task: Task<'_>, batch: usize) -> Right {
        let (RightMatrix::Packed(value) | RightMatrix::Plain(value)) = self;
        let first = task.memory.first::<u8>(value).wrapping_add(batch * value.strides()[0] * value.dtype.size());
        let grid =
            Grid { first, dtype: value.dtype, row_stride: value.strides()[1], column_stride: value.strides()[2] };
        match self {
            RightMatrix::Packed(_) => {
                Right::Packed { first, dtype: value.dtype, panel_stride: value.shape()[2] * PANEL }
            }
            RightMatrix::Plain(_) => Right::Plain(grid),
        }
    }
}
