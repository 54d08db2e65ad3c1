//! The pointwise work that follows a product, done while its result is still in registers or in the cache.

use std::ops::Range;

use depute_ir::formula::Binary;

use super::activation::{Activate, Activation};
use super::code::{Evaluate, Operation};
use crate::kernels::walk::{BLOCK, Grid, MOST_GRIDS};
use crate::kernels::{LoopCode, PlannedTensor, Task};

/// Every value is a matrix of the result's shape.
#[derive(Default)]
pub struct Epilogue {
    /// Added in registers. Its columns are dense.
    pub(in crate::kernels) residual: Option<PlannedTensor>,
    /// The bounds that are then applied in registers.
    pub(in crate::kernels) clamp: Option<(f32, f32)>,
    /// Applied in place of those bounds, to finished blocks.
    activation: Option<Activation>,
    /// Whatever does not fit that form, with the operands that follow the result itself.
    general: Option<(LoopCode, Vec<PlannedTensor>)>,
}

impl Epilogue {
    /// The kernel must add the residual and apply the bounds, and then [`finish`](Self::finish).
    pub fn new(code: LoopCode, extras: Vec<PlannedTensor>) -> Epilogue {
        Epilogue::simple(&code, &extras).unwrap_or_else(|| Epilogue::general(code, extras))
    }

    /// For a kernel that adds no residual.
    pub fn without_residual(code: LoopCode, extras: Vec<PlannedTensor>) -> Epilogue {
        Epilogue::simple(&code, &[]).unwrap_or_else(|| Epilogue::general(code, extras))
    }

    fn general(code: LoopCode, extras: Vec<PlannedTensor>) -> Epilogue {
        Epilogue { general: Some((code, extras)), ..Epilogue::default() }
    }

    /// `None` unless it has the form `activation(result + residual)`, where either step may be missing.
    fn simple(code: &LoopCode, extras: &[PlannedTensor]) -> Option<Epilogue> {
        let (at, clamp, activation) = match *code.operations.last()? {
            Operation::Activate(Activation::Clamp { low, high }, x) => (x, Some((low, high)), None),
            Operation::Activate(activation, x) => (x, None, Some(activation)),
            _ => (code.operations.len() - 1, None, None),
        };
        let residual = match code.operations[at] {
            Operation::Load(0) => None,
            Operation::Binary(Binary::Add, a, b) => match (code.operations[a], code.operations[b]) {
                (Operation::Load(0), Operation::Load(other @ 1..))
                | (Operation::Load(other @ 1..), Operation::Load(0)) => Some(
                    extras
                        .get(other - 1)
                        .filter(|extra| extra.dtype == depute_ir::DType::F32 && extra.is_dense_along(1))?
                        .clone(),
                ),
                _ => return None,
            },
            _ => return None,
        };
        Some(Epilogue { residual, clamp, activation, general: None })
    }

    /// Whether [`finish`](Self::finish) has anything to do.
    pub(in crate::kernels) fn needs_pass(&self) -> bool {
        self.activation.is_some() || self.general.is_some()
    }

    pub(in crate::kernels) fn scratch(&self) -> usize {
        self.general.as_ref().map_or(0, |(code, _)| code.scratch())
    }

    /// Applies what registers did not to a finished block of the matrix `output`.
    /// # Safety
    /// The block lies in the matrix and is this task's alone, and the task has [`scratch`](Self::scratch) floats.
    pub(in crate::kernels) unsafe fn finish(
        &self,
        task: Task<'_>,
        output: &PlannedTensor,
        rows: Range<usize>,
        columns: Range<usize>,
    ) {
        if let Some(activation) = self.activation {
            let stride = output.strides()[0];
            let to = task.memory.first::<f32>(output).wrapping_add(rows.start * stride + columns.start);
            let block = Activate { activation, from: to, to, stride, rows: rows.len(), columns: columns.len() };
            // SAFETY: the block lies in the matrix, whose columns are dense.
            unsafe { task.instructions.run(&block) }
        }
        let Some((code, extras)) = &self.general else { return };
        let corner = |matrix: &PlannedTensor| task.memory.grid(matrix).from(rows.start, columns.start);
        let operands = [output].into_iter().chain(extras).map(corner);
        // SAFETY: every operand has the result's shape, so the block lies in each.
        unsafe { evaluate_block(task, code, operands, corner(output), rows.len(), columns.len()) }
    }
}

/// Runs a loop over a block of any size.
/// # Safety
/// Every grid holds the block, which in the output is this task's alone, and the task has the code's scratch.
pub unsafe fn evaluate_block(
    task: Task<'_>,
    code: &LoopCode,
    operands: impl Iterator<Item = Grid>,
    output: Grid,
    rows: usize,
    columns: usize,
) {
    let mut whole = [Grid::UNUSED; MOST_GRIDS];
    let mut grids = [Grid::UNUSED; MOST_GRIDS];
    let count = whole.iter_mut().zip(operands).map(|(grid, operand)| *grid = operand).count();
    // Several rows go together if they are adjacent, or so short that gathering them costs less than starting anew.
    let width = columns.clamp(1, BLOCK);
    let height = if whole[0].is_run(2, width) || width < 64 { BLOCK / width } else { 1 };
    for row in (0..rows).step_by(height) {
        for column in (0..columns).step_by(width) {
            (0..count).for_each(|index| grids[index] = whole[index].from(row, column));
            let piece = Evaluate {
                code,
                operands: &grids,
                output: output.from(row, column),
                rows: height.min(rows - row),
                columns: width.min(columns - column),
                scratch: task.scratch,
            };
            // SAFETY: the piece lies in the block.
            unsafe { task.instructions.run(&piece) }
        }
    }
}
