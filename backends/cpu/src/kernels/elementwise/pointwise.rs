use depute_ir::Result;

use super::code::Evaluate;
use crate::kernels::walk::{BLOCK, Walk};
use crate::kernels::{CpuKernel, LoopCode, Machine, PlannedTensor};

/// A fused loop on its own.
pub struct Pointwise {
    code: LoopCode,
    walk: Walk,
}

impl Pointwise {
    /// The operands have been broadcast to the output's shape.
    pub fn new(code: LoopCode, mut operands: Vec<PlannedTensor>, output: PlannedTensor) -> Pointwise {
        operands.push(output);
        Pointwise { code, walk: Walk::new(operands) }
    }
}

impl CpuKernel for Pointwise {
    fn scratch(&self) -> usize {
        self.code.scratch()
    }

    unsafe fn run(&mut self, machine: &Machine<'_>) -> Result<()> {
        let code = &self.code;
        machine.for_ranges(self.walk.block_count(), BLOCK * code.operations.len().div_ceil(3), |task, blocks| {
            self.walk.visit(task.memory, blocks, |grids, rows, columns| {
                let operands = &grids[..grids.len() - 1];
                let output = grids[grids.len() - 1];
                // SAFETY: the walk gives blocks that lie in the values, and the scratch is as large as was asked for.
                unsafe {
                    task.instructions.run(&Evaluate { code, operands, output, rows, columns, scratch: task.scratch })
                }
            });
        });
        Ok(())
    }
}
