use depute_ir::formula::Binary;
use depute_ir::{DType, Result};

use super::code::{Evaluate, Operation};
use crate::kernels::walk::{Grid, PLAIN_BLOCK, Walk};
use crate::kernels::{CpuKernel, LoopCode, Machine, PlannedTensor};
use crate::simd::{Routine, Vector};

/// A fused loop on its own.
pub struct Pointwise {
    code: LoopCode,
    walk: Walk,
    /// The function, if the loop only adds or multiplies two tensors of f32 with dense rows. Interpreting that would
    /// cost more than doing it.
    plain: Option<Binary>,
}

impl Pointwise {
    /// The operands have been broadcast to the output's shape.
    pub fn new(code: LoopCode, mut operands: Vec<PlannedTensor>, output: PlannedTensor) -> Pointwise {
        let code = code.stored_as(output.dtype);
        let needs_no_register = code.needs_no_register(&operands, output.dtype);
        operands.push(output);
        let are_two_floats = operands.len() == 3 && operands.iter().all(|value| value.dtype == DType::F32);
        let walk = Walk::new(operands);
        let plain = match code.operations[..] {
            [
                Operation::Load(0),
                Operation::Load(1),
                Operation::Binary(function @ (Binary::Add | Binary::Mul), a, b),
            ] => (a != b && are_two_floats && walk.has_dense_rows()).then_some(function),
            _ => None,
        };
        let walk = match plain {
            Some(_) => walk.with_blocks_of(PLAIN_BLOCK),
            None if needs_no_register && walk.has_dense_rows() => walk.with_runs_of(PLAIN_BLOCK),
            None => walk,
        };
        Pointwise { code, walk, plain }
    }
}

impl CpuKernel for Pointwise {
    fn scratch(&self) -> usize {
        self.code.scratch()
    }

    unsafe fn run(&mut self, machine: &Machine<'_>) -> Result<()> {
        let code = &self.code;
        let cost = self.walk.block_size() * code.operations.len().div_ceil(3);
        machine.for_ranges(self.walk.block_count(), cost, |task, blocks| {
            self.walk.visit(task.memory, blocks, |grids, rows, columns| {
                let operands = &grids[..grids.len() - 1];
                let output = grids[grids.len() - 1];
                let scratch = task.scratch;
                // SAFETY: the walk gives blocks that lie in the values, and the scratch is as large as was asked for.
                unsafe {
                    match self.plain {
                        Some(function) => task.instructions.run(&Combine { function, operands, output, rows, columns }),
                        None => task.instructions.run(&Evaluate { code, operands, output, rows, columns, scratch }),
                    }
                }
            });
        });
        Ok(())
    }
}

/// The sum or the product of two operands. Every grid holds `rows` dense rows of `columns` floats.
struct Combine<'a> {
    function: Binary,
    operands: &'a [Grid],
    output: Grid,
    rows: usize,
    columns: usize,
}

impl Routine for Combine<'_> {
    #[inline(always)]
    unsafe fn run<V: Vector>(&self) {
        let grids = [self.operands[0], self.operands[1], self.output];
        let adds = self.function == Binary::Add;
        let columns = self.columns;
        for row in 0..self.rows {
            let [a, b, to] = grids.map(|grid| grid.first.cast::<f32>().wrapping_add(row * grid.row_stride));
            for at in (0..columns).step_by(V::LANES) {
                // SAFETY: no position in a row reaches `columns`.
                unsafe {
                    let a = V::load_up_to(a.add(at), columns - at);
                    let b = V::load_up_to(b.add(at), columns - at);
                    (if adds { a + b } else { a * b }).store_up_to(to.add(at), columns - at);
                }
            }
        }
    }
}
