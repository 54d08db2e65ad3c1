//! Products of one input as one product: the queries, keys and values of attention, or the two halves of a gated MLP.

use depute_ir::Result;

use super::Product;
use crate::fused::PANEL;
use crate::kernels::{CpuKernel, Machine, share};

/// Each task does its part of every member in turn. So where two are cut alike, the later one's epilogue may read the
/// same part of the earlier one's result.
pub struct Siblings(pub Vec<Box<dyn CpuKernel>>);

/// The most members.
pub const MOST_SIBLINGS: usize = 4;

impl CpuKernel for Siblings {
    fn scratch(&self) -> usize {
        self.0.iter().map(|member| member.scratch()).max().unwrap_or(0)
    }

    unsafe fn run(&mut self, machine: &Machine<'_>) -> Result<()> {
        let members: [Option<&dyn Product>; MOST_SIBLINGS] = std::array::from_fn(|at| self.0.get(at)?.as_product());
        let products = || members.iter().flatten();
        let count = products().map(|product| product.tasks().count()).max().unwrap_or(0);
        // SAFETY: the caller answers for the machine, and each member's tasks are shared out with none twice.
        unsafe {
            products().for_each(|product| product.start(machine.memory));
            machine.for_each(count, |task, index| {
                for product in products() {
                    for own in share(product.tasks().count(), count, index) {
                        product.run_part(task, product.tasks().part(own, task.instructions.tile_panels() * PANEL));
                    }
                }
            });
        }
        Ok(())
    }
}
