//! A product whose consecutive groups of rows each have a weight of their own. Those of empty groups are not read.

use std::ops::Range;

use depute_ir::{Error, Result};

use crate::fused::PANEL;
use crate::kernels::gemm::tasks::Part;
use crate::kernels::{CpuKernel, Machine, PlannedTensor, share};

/// The most rows and columns in a task. A step has few rows, so it is the columns that give every thread work.
const TASK_ROWS: usize = 192;
const TASK_COLUMNS: usize = 8 * PANEL;

/// The row at which each group ends, as contiguous i64.
#[derive(Clone)]
pub struct RowGroups(pub PlannedTensor);

impl RowGroups {
    pub fn count(&self) -> usize {
        self.0.layout.numel()
    }
}

pub struct Grouped {
    /// A product of one batch of rows, whose weight has a batch for each group. It gives f32.
    product: Box<dyn CpuKernel>,
    groups: RowGroups,
    /// The group and the rows of each band of tasks in the latest run.
    bands: Vec<(usize, Range<usize>)>,
}

impl Grouped {
    pub fn new(product: impl CpuKernel + 'static, groups: RowGroups) -> Grouped {
        let rows = product.as_product().map_or(0, |product| product.left().rows.len());
        let bands = Vec::with_capacity(groups.count() + rows / TASK_ROWS);
        Grouped { product: Box::new(product), groups, bands }
    }
}

impl CpuKernel for Grouped {
    fn scratch(&self) -> usize {
        self.product.scratch()
    }

    unsafe fn run(&mut self, machine: &Machine<'_>) -> Result<()> {
        let product = self.product.as_product().ok_or_else(|| Error::Invalid("the groups have no product".into()))?;
        let output = product.output();
        let [rows, columns] = [output.shape()[0], output.shape()[1]];
        // SAFETY: the caller answers for the machine.
        let ends = unsafe { machine.memory.slice::<i64>(&self.groups.0, 0, self.groups.count()) };
        self.bands.clear();
        let mut start = 0;
        for (group, end) in ends.iter().enumerate() {
            let length = depute_ir::ops::group_end(*end, start, rows)? - start;
            let count = length.div_ceil(TASK_ROWS);
            let bands = (0..count).map(|band| share(length, count, band));
            self.bands.extend(bands.map(|band| (group, start + band.start..start + band.end)));
            start += length;
        }
        let across = columns.div_ceil(TASK_COLUMNS);
        let bands = &self.bands;
        // SAFETY: the output is contiguous f32, the bands lie in it, and no two tasks have the same part.
        unsafe {
            machine.memory.first::<f32>(output).add(start * columns).write_bytes(0, (rows - start) * columns);
            product.start(machine.memory);
            machine.for_each(bands.len() * across, |task, index| {
                let (group, rows) = bands[index / across].clone();
                let first = index % across * TASK_COLUMNS;
                let columns = first..columns.min(first + TASK_COLUMNS);
                product.run_part(task, Part { batch: 0, weight_batch: group, rows, columns, top: 0, side: 0 });
            });
        }
        Ok(())
    }
}
