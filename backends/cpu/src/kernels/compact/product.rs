//! A matrix product or a convolution with compact weights.

use std::ops::Range;
use std::ptr::null;

use depute_ir::{DType, Result};

use super::groups::CorrectTotals;
use super::requantize::{FloatBlock, Requantizer};
use super::tile::{ColumnScaling, GroupScaling, PANEL_ROW, STRIP, Strip, StripProduct};
use crate::fused::PANEL;
use crate::kernels::gemm::tasks::{Extents, Part, Tasks};
use crate::kernels::gemm::tile::TILE_ROWS;
use crate::kernels::{Buffers, CpuKernel, ExtremesLog, Left, Machine, PlannedTensor, Product, Task};
use crate::simd::Factors;

/// The rows that are multiplied before they are requantized. Their floats stay in the first-level cache.
const BLOCK_ROWS: usize = 6 * TILE_ROWS;

/// All contiguous, with whole panels. `fused::CompactWeight` says what they hold.
pub struct CompactPanels {
    pub panels: PlannedTensor,
    pub scales: Option<PlannedTensor>,
    pub zero_points: Option<PlannedTensor>,
    pub sums: Option<PlannedTensor>,
}

/// The scales, in f32, and the zero points, in u8, of the left matrix. Each is contiguous, with one value or one for
/// each row.
#[derive(Clone)]
pub struct RowScheme {
    pub scales: PlannedTensor,
    pub zero_points: PlannedTensor,
}

impl RowScheme {
    pub fn parts(&self) -> [&PlannedTensor; 2] {
        [&self.scales, &self.zero_points]
    }

    /// # Safety
    /// The buffers are those of this run, and the row is one of the matrix's.
    pub unsafe fn of_row(&self, memory: Buffers<'_>, row: usize) -> (f32, u8) {
        let position = |values: &PlannedTensor| if values.shape()[0] == 1 { 0 } else { row };
        // SAFETY: both hold one value, or one for each row.
        unsafe {
            let scale = *memory.first::<f32>(&self.scales).add(position(&self.scales));
            (scale, *memory.first::<u8>(&self.zero_points).add(position(&self.zero_points)))
        }
    }
}

pub struct CompactProduct {
    factors: Factors,
    /// Its offsets count bytes. Its batches are a convolution's groups.
    left: Left,
    scheme: Option<RowScheme>,
    weight: CompactPanels,
    bias: Option<PlannedTensor>,
    requantizer: Requantizer,
    tasks: Tasks,
    /// `None` if one scale serves a whole column, and the zero point's share can be taken out in integers.
    groups: Option<usize>,
}

impl CompactProduct {
    /// Each segment of `left` fills whole rows of a panel. If there are groups, there is one segment.
    pub fn new(
        factors: Factors,
        mut left: Left,
        scheme: Option<RowScheme>,
        weight: CompactPanels,
        bias: Option<PlannedTensor>,
        requantizer: Requantizer,
        threads: usize,
    ) -> CompactProduct {
        let width = left.value.dtype.size();
        left.batches.iter_mut().chain(&mut left.rows).chain(&mut left.segments).for_each(|offset| *offset *= width);
        let batches = left.batches.len();
        let extents = Extents {
            batches,
            rows: left.rows.len(),
            columns: requantizer.output().shape()[1] / batches,
            depth: left.segments.len() * left.length * width / 4,
            side_by_side: true,
        };
        let groups = weight.groups();
        CompactProduct { factors, left, scheme, weight, bias, requantizer, tasks: Tasks::new(extents, threads), groups }
    }

    fn panel_rows(&self) -> usize {
        self.weight.panels.shape()[2]
    }

    /// The floats for the sums of each group of each row in a block.
    fn left_sum_count(&self) -> usize {
        self.groups.filter(|_| self.weight.zero_points.is_some()).map_or(0, |groups| BLOCK_ROWS * groups)
    }

    /// With groups, only the biases are filled in.
    unsafe fn column_scaling(
        &self,
        memory: Buffers<'_>,
        part: &Part,
        columns: Range<usize>,
        first_panel: usize,
    ) -> ColumnScaling {
        let mut scaling = ColumnScaling { starts: [0; STRIP], scales: [1.0; STRIP], biases: [0.0; STRIP] };
        let count = columns.len();
        // SAFETY: the bias, the scales and the sums each have a value for these columns.
        unsafe {
            if let Some(bias) = &self.bias {
                scaling.biases[..count].copy_from_slice(memory.slice(bias, part.side + columns.start, count));
            }
            if self.groups.is_some() {
                return scaling;
            }
            let gain = self.factors.gain();
            let (row_scale, zero_point) = self.scheme.as_ref().map_or((1.0, 0), |scheme| scheme.of_row(memory, 0));
            if let Some(scales) = &self.weight.scales {
                let scales: &[f32] = memory.slice(scales, first_panel * PANEL, count);
                let factor = row_scale / gain as f32;
                scaling.scales.iter_mut().zip(scales).for_each(|(product, scale)| *product = scale * factor);
            }
            if let Some(sums) = &self.weight.sums {
                let sums: &[i32] = memory.slice(sums, first_panel * PANEL, count);
                let factor = -gain * i32::from(zero_point);
                scaling.starts.iter_mut().zip(sums).for_each(|(start, sum)| *start = sum.wrapping_mul(factor));
            }
        }
        scaling
    }

    /// Multiplies a strip whose weights come in groups. It has the `rows` of the left matrix.
    unsafe fn multiply_groups(
        &self,
        task: Task<'_>,
        strip: Strip<'_>,
        rows: Range<usize>,
        first_panel: usize,
        biases: &[f32],
    ) {
        let memory = task.memory;
        let count = self.groups.unwrap_or(1);
        let of_strip = |values: &Option<PlannedTensor>, rows: usize| {
            let first = |values| memory.first::<f32>(values).wrapping_add(first_panel * rows * PANEL).cast_const();
            values.as_ref().map_or(null(), first)
        };
        let scales = of_strip(&self.weight.scales, count);
        let left_sums = task.scratch.wrapping_add(BLOCK_ROWS * STRIP);
        let mut row_schemes = [(1.0, 0); BLOCK_ROWS];
        // SAFETY: the scratch holds the block and then the left sums, and the weight's parts fill whole panels.
        unsafe {
            for (index, row) in rows.clone().enumerate() {
                if let Some(scheme) = &self.scheme {
                    row_schemes[index] = scheme.of_row(memory, row);
                }
                if self.weight.zero_points.is_some() {
                    self.sum_groups(memory, row, std::slice::from_raw_parts_mut(left_sums.add(index * count), count));
                }
            }
            task.instructions.multiply(self.factors, &StripProduct(strip, GroupScaling { count, scales }));
            task.instructions.run(&CorrectTotals {
                totals: strip.output,
                panels: strip.panels,
                gain: self.factors.gain() as f32,
                rows: &row_schemes[..rows.len()],
                biases,
                column_sums: of_strip(&self.weight.sums, 1),
                groups: count,
                scales,
                zero_points: of_strip(&self.weight.zero_points, count),
                left_sums,
            });
        }
    }

    unsafe fn sum_groups(&self, memory: Buffers<'_>, row: usize, sums: &mut [f32]) {
        let Left { value, rows, length, .. } = &self.left;
        let size = length / sums.len();
        // SAFETY: the row is one segment of `length` values.
        unsafe {
            if value.dtype == DType::U8 {
                let groups = memory.slice::<u8>(value, rows[row], *length).chunks_exact(size);
                let total = |group: &[u8]| group.iter().map(|byte| u32::from(*byte)).sum::<u32>() as f32;
                sums.iter_mut().zip(groups).for_each(|(sum, group)| *sum = total(group));
            } else {
                let groups = memory.slice::<f32>(value, rows[row] / size_of::<f32>(), *length).chunks_exact(size);
                sums.iter_mut().zip(groups).for_each(|(sum, group)| *sum = sum_in_strands(group));
            }
        }
    }
}

/// Four sums side by side, which the compiler can vectorize. The length is a multiple of four.
fn sum_in_strands(values: &[f32]) -> f32 {
    let mut strands = [0.0; 4];
    for four in values.as_chunks::<4>().0 {
        strands.iter_mut().zip(four).for_each(|(strand, value)| *strand += value);
    }
    strands.iter().sum()
}

impl CompactPanels {
    pub fn parts(&self) -> impl Iterator<Item = &PlannedTensor> {
        [&self.panels].into_iter().chain(&self.scales).chain(&self.zero_points).chain(&self.sums)
    }

    /// The number of groups, unless the weight can be scaled by columns.
    pub fn groups(&self) -> Option<usize> {
        let count = self.scales.as_ref()?.shape()[2];
        let has_float_sums = self.sums.as_ref().is_some_and(|sums| sums.dtype == DType::F32);
        (count > 1 || self.zero_points.is_some() || has_float_sums).then_some(count)
    }
}

impl Product for CompactProduct {
    fn left(&self) -> &Left {
        &self.left
    }

    fn keeps_to_rows(&self) -> bool {
        self.left.is_matrix(self.left.value.dtype.size())
    }

    fn output(&self) -> &PlannedTensor {
        self.requantizer.output()
    }

    fn tasks(&self) -> &Tasks {
        &self.tasks
    }

    unsafe fn start(&self, memory: Buffers<'_>) {
        // SAFETY: the caller answers for the buffers.
        unsafe { self.requantizer.start(memory) }
    }

    unsafe fn run_part(&self, task: Task<'_>, part: Part) {
        let panel_bytes = self.panel_rows() * PANEL_ROW;
        let tile_count = part.rows.len().div_ceil(TILE_ROWS) * STRIP / (task.instructions.tile_panels() * PANEL);
        let rest = Task { scratch: task.scratch.wrapping_add(BLOCK_ROWS * STRIP), ..task };
        for first in part.columns.clone().step_by(STRIP) {
            let columns = first..part.columns.end.min(first + STRIP);
            let panels = columns.len().div_ceil(PANEL);
            let first_panel = part.batch * self.weight.panels.shape()[1] + first / PANEL;
            let right = task.memory.first::<u8>(&self.weight.panels).wrapping_add(first_panel * panel_bytes);
            // The tiles fetch the next strip between them, so that it arrives while this one is being used.
            let ahead_step = (STRIP / PANEL * PANEL_ROW).div_ceil(tile_count).min(PANEL_ROW);
            // SAFETY: the rows and columns are this task's share of the values, and its scratch is as large as asked.
            unsafe {
                let by_column = self.column_scaling(task.memory, &part, columns.clone(), first_panel);
                for top in part.rows.clone().step_by(BLOCK_ROWS) {
                    let rows = top..part.rows.end.min(top + BLOCK_ROWS);
                    let done = (top - part.rows.start) * tile_count / part.rows.len() * self.panel_rows();
                    let strip = Strip {
                        left: task.memory.first::<u8>(&self.left.value).wrapping_add(self.left.batches[part.batch]),
                        rows: &self.left.rows[rows.clone()],
                        segments: &self.left.segments,
                        depth: self.panel_rows() / self.groups.unwrap_or(self.left.segments.len()),
                        right,
                        panel_bytes,
                        panels,
                        output: task.scratch,
                        ahead: right.wrapping_add(panels * panel_bytes + done * ahead_step),
                        ahead_step,
                    };
                    match self.groups {
                        None => task.instructions.multiply(self.factors, &StripProduct(strip, &by_column)),
                        Some(_) => self.multiply_groups(task, strip, rows.clone(), first_panel, &by_column.biases),
                    }
                    let columns = part.side + columns.start..part.side + columns.end;
                    let block = FloatBlock { values: task.scratch, stride: panels * PANEL, rows, columns };
                    self.requantizer.finish(rest, &block);
                }
            }
        }
    }
}

impl CpuKernel for CompactProduct {
    fn scratch(&self) -> usize {
        BLOCK_ROWS * STRIP + self.left_sum_count().max(self.requantizer.scratch())
    }

    unsafe fn run(&mut self, machine: &Machine<'_>) -> Result<()> {
        // SAFETY: the caller answers for the machine.
        unsafe {
            self.start(machine.memory);
            machine.for_each(self.tasks.count(), |task, index| {
                self.run_part(task, self.tasks.part(index, task.instructions.tile_panels() * PANEL))
            });
        }
        Ok(())
    }

    fn as_product(&self) -> Option<&dyn Product> {
        Some(self)
    }

    fn log_extremes(&mut self, result: &PlannedTensor, log: &ExtremesLog) -> bool {
        self.requantizer.log_extremes(result, log)
    }
}
