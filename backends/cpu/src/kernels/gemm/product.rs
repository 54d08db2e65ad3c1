//! The matrix product, which also does convolutions, in f32.

use std::ptr::null;

use depute_ir::Result;

use super::block::{Block, Right};
use super::tasks::{Extents, Part, Tasks};
use crate::fused::PANEL;
use crate::kernels::walk::Grid;
use crate::kernels::{CpuKernel, Epilogue, Machine, PlannedTensor, Product, Task};

/// Where the rows of the left matrix are. See [`GemmPass`](super::tile::GemmPass).
#[derive(PartialEq)]
pub struct Left {
    pub value: PlannedTensor,
    pub batches: Vec<usize>,
    pub rows: Vec<usize>,
    pub segments: Vec<usize>,
    pub length: usize,
}

impl Left {
    /// Whether the rows are those of a contiguous matrix, if the offsets count in units of which an element has
    /// `width`.
    pub fn is_matrix(&self, width: usize) -> bool {
        let is_in_place = |(row, offset): (usize, &usize)| *offset == row * self.length * width;
        let is_whole = self.rows.len() * self.length == self.value.layout.numel();
        is_whole && self.batches == [0] && self.segments == [0] && self.rows.iter().enumerate().all(is_in_place)
    }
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
    /// A matrix with dense columns.
    output: PlannedTensor,
    tasks: Tasks,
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
        let depth = left.segments.len() * left.length;
        let tasks = Tasks::new(Extents { batches, rows, columns, depth, side_by_side }, threads);
        Matmul { left, weights, bias, epilogue, output, tasks }
    }
}

impl Product for Matmul {
    fn left(&self) -> &Left {
        &self.left
    }

    fn keeps_to_rows(&self) -> bool {
        self.left.is_matrix(1)
    }

    fn output(&self) -> &PlannedTensor {
        &self.output
    }

    fn tasks(&self) -> &Tasks {
        &self.tasks
    }

    unsafe fn run_part(&self, task: Task<'_>, part: Part) {
        let Part { batch, weight_batch, rows, columns, top, side } = part;
        let top = top + rows.start;
        let corner = |value: &PlannedTensor| {
            (task.memory.first::<f32>(value).wrapping_add(top * value.strides()[0] + side), value.strides()[0])
        };
        let block = Block {
            left: task.memory.first::<f32>(&self.left.value).wrapping_add(self.left.batches[batch]),
            rows: &self.left.rows[rows.clone()],
            segments: &self.left.segments,
            length: self.left.length,
            right: self.weights.of_batch(task, weight_batch),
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
        machine.for_each(self.tasks.count(), |task, index| unsafe {
            self.run_part(task, self.tasks.part(index, task.instructions.tile_panels() * PANEL))
        });
        Ok(())
    }

    fn as_product(&self) -> Option<&dyn Product> {
        let has_all_rows = self.left.rows.len() == self.output.shape()[0];
        (matches!(self.weights, RightMatrix::Packed(_)) && has_all_rows).then_some(self)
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
