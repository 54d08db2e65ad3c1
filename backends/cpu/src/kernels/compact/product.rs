//! A matrix product or a convolution with compact weights.

use std::ops::Range;
use std::ptr::null;

use depute_ir::{DType, Result};

use super::amx::{SUMS_SCRATCH, Slots, Spacing};
use super::groups::CorrectTotals;
use super::requantize::{FloatBlock, Requantizer};
use super::split;
use super::tile::{ColumnScaling, GroupScaling, PANEL_ROW, STRIP, STRIP_PANELS, Strip, StripProduct};
use crate::fused::PANEL;
use crate::kernels::gemm::tasks::{Extents, Part, Tasks};
use crate::kernels::gemm::tile::TILE_ROWS;
use crate::kernels::movement::copy::copy_run;
use crate::kernels::{Buffers, CpuKernel, ExtremesLog, Left, Machine, PlannedTensor, Product, Task};
use crate::simd::{CacheLevel, Factors, InstructionSet, Routine, Vector, prefetch};

/// The rows of a whole strip that are multiplied before they are requantized. Their floats stay in the first-level
/// cache.
const BLOCK_ROWS: usize = 8 * TILE_ROWS;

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
    #[inline]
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
    /// The rows of a panel that each segment meets, or each group.
    stretch_rows: usize,
    /// `None` unless AMX suits it.
    spacing: Option<Spacing>,
    /// Whether the scratch has room to [`split`] a strip.
    may_split: bool,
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
        (threads, instructions): (usize, InstructionSet),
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
        let stretch_rows = weight.panels.shape()[2] / groups.unwrap_or(left.segments.len());
        let is_by_column = factors == Factors::U8ByInt8 && groups.is_none_or(|count| count == 1);
        CompactProduct {
            may_split: is_by_column && split::pays(instructions, left.rows.len(), weight.panels.shape()[2]),
            stretch_rows,
            spacing: Spacing::of(&left.rows, stretch_rows).filter(|_| groups.is_none_or(|count| count == 1)),
            factors,
            left,
            scheme,
            weight,
            bias,
            requantizer,
            tasks: Tasks::new(extents, threads),
            groups,
        }
    }

    fn panel_rows(&self) -> usize {
        self.weight.panels.shape()[2]
    }

    /// The floats for the sums of each group of each row in a block.
    fn left_sum_count(&self) -> usize {
        self.groups.filter(|_| self.weight.zero_points.is_some()).map_or(0, |groups| BLOCK_ROWS * groups)
    }

    /// The floats of scratch that come before a split strip.
    fn block_scratch(&self) -> usize {
        BLOCK_ROWS * STRIP + self.left_sum_count().max(self.requantizer.scratch()).max(SUMS_SCRATCH)
    }

    unsafe fn multiply_in_vectors(
        &self,
        task: Task<'_>,
        strip: Strip<'_>,
        by_column: &ColumnScaling,
        first_panel: usize,
    ) {
        // SAFETY: the caller answers for the strip, and the scales fill whole panels.
        unsafe {
            match self.groups {
                _ if strip.excess.is_some() => task.instructions.multiply_split_bytes(&StripProduct(strip, by_column)),
                None | Some(1) => task.instructions.multiply(self.factors, &StripProduct(strip, by_column)),
                Some(count) => {
                    let scales = from_panel(task.memory, &self.weight.scales, first_panel);
                    task.instructions.multiply(self.factors, &StripProduct(strip, GroupScaling { count, scales }))
                }
            }
        }
    }

    /// Asks for what a later strip has for each column, since a product of few rows would wait for that.
    fn fetch_columns(&self, memory: Buffers<'_>, first_panel: usize) {
        let by_column = self.weight.scales.iter().filter(|_| self.groups.is_none_or(|count| count == 1));
        for part in by_column.chain(&self.weight.sums) {
            for panel in first_panel..first_panel + STRIP_PANELS {
                prefetch(memory.first::<f32>(part).wrapping_add(panel * PANEL).cast(), CacheLevel::Second);
            }
        }
    }

    /// Finishes the sums of a block whose weights come in groups.
    unsafe fn correct_totals(&self, task: Task<'_>, block: &FloatBlock, first_panel: usize, biases: &[f32]) {
        let memory = task.memory;
        let count = self.groups.unwrap_or(1);
        let rows = &block.rows;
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
            task.instructions.run(&CorrectTotals {
                totals: block.values,
                panels: block.stride / PANEL,
                gain: self.factors.gain() as f32,
                rows: &row_schemes[..rows.len()],
                biases,
                column_sums: from_panel(memory, &self.weight.sums, first_panel),
                groups: count,
                scales: from_panel(memory, &self.weight.scales, first_panel),
                zero_points: from_panel(memory, &self.weight.zero_points, first_panel),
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

/// Where a panel starts in a part of a weight that holds floats. Null if the weight has no such part.
fn from_panel(memory: Buffers<'_>, part: &Option<PlannedTensor>, panel: usize) -> *const f32 {
    part.as_ref().map_or(null(), |part| memory.first::<f32>(part).wrapping_add(panel * part.shape()[2] * PANEL))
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
        let tiles_across = STRIP_PANELS / task.instructions.tile_panels();
        // The tiles fetch the next strip between them, so that it arrives while this one is being used.
        let tile_count = part.rows.len().div_ceil(TILE_ROWS) * tiles_across;
        let own_rows = &self.left.rows[part.rows.clone()];
        let slots = self.spacing.and_then(|spacing| Slots::new(task.instructions, self.factors, spacing, own_rows));
        let ahead_step = match &slots {
            Some(slots) => slots.ahead_step(),
            None => (STRIP_PANELS * PANEL_ROW).div_ceil(tile_count).min(PANEL_ROW),
        };
        let left = task.memory.first::<u8>(&self.left.value).wrapping_add(self.left.batches[part.batch]);
        let rest = Task { scratch: task.scratch.wrapping_add(BLOCK_ROWS * STRIP), ..task };
        let mut by_column = ColumnScaling { starts: [0; STRIP], scales: [1.0; STRIP], biases: [0.0; STRIP] };
        // With groups, the biases are added when the totals are corrected.
        let mut late_biases = [0.0; STRIP];
        for first in part.columns.clone().step_by(STRIP) {
            let columns = part.side + first..part.side + part.columns.end.min(first + STRIP);
            let panels = columns.len().div_ceil(PANEL);
            let first_panel = part.weight_batch * self.weight.panels.shape()[1] + first / PANEL;
            let right = task.memory.first::<u8>(&self.weight.panels).wrapping_add(first_panel * panel_bytes);
            let mut strip = Strip {
                excess: None,
                left,
                rows: &[],
                segments: &self.left.segments,
                depth: self.stretch_rows,
                right,
                panel_bytes,
                panels,
                output: task.scratch,
                ahead: right.wrapping_add(panels * panel_bytes),
                ahead_step,
            };
            self.fetch_columns(task.memory, first_panel + panels);
            // A narrow strip has room for more rows.
            let block_rows =
                if self.groups.is_none() && panels <= 2 { BLOCK_ROWS * STRIP_PANELS / panels } else { BLOCK_ROWS };
            // SAFETY: the rows and columns are this task's share of the values, and its scratch is as large as asked.
            unsafe {
                let scaling = &raw mut by_column;
                task.instructions.run(&ScaleColumns {
                    kernel: self,
                    memory: task.memory,
                    columns: columns.clone(),
                    first_panel,
                    scaling,
                    biases: if self.groups.is_some() {
                        late_biases.as_mut_ptr()
                    } else {
                        (&raw mut (*scaling).biases).cast()
                    },
                });
                let splits = self.may_split && split::pays(task.instructions, own_rows.len(), self.panel_rows());
                let split = splits
                    .then(|| split::split(task.instructions, &strip, task.scratch.add(self.block_scratch())))
                    .flatten();
                if let Some((copy, excess)) = &split {
                    strip.right = *copy;
                    strip.excess = Some(excess);
                }
                let block_of =
                    |rows| FloatBlock { values: task.scratch, stride: panels * PANEL, rows, columns: columns.clone() };
                if let Some(slots) = slots.as_ref().filter(|_| columns.len() == STRIP && self.groups.is_none())
                    && let Some(pass) = self.requantizer.byte_pass(task.memory, &block_of(part.rows.clone()))
                {
                    slots.multiply_to_bytes(&mut strip, &by_column, task.scratch.cast(), pass);
                    continue;
                }
                let mut top = 0;
                while top < own_rows.len() {
                    let end = match &slots {
                        Some(slots) => slots.multiply(&mut strip, &by_column, top, block_rows, rest.scratch.cast()),
                        None => {
                            strip.rows = &own_rows[top..own_rows.len().min(top + block_rows)];
                            self.multiply_in_vectors(task, strip, &by_column, first_panel);
                            let fetched = block_rows / TILE_ROWS * tiles_across * self.panel_rows() * ahead_step;
                            strip.ahead = strip.ahead.wrapping_add(fetched);
                            top + strip.rows.len()
                        }
                    };
                    let block = block_of(part.rows.start + top..part.rows.start + end);
                    if self.groups.is_some() {
                        self.correct_totals(task, &block, first_panel, &late_biases);
                    }
                    self.requantizer.finish(rest, &block);
                    top = end;
                }
            }
        }
    }
}

/// Fills `scaling` for a strip, which has these columns of the output. With groups, it fills in only the scales of the
/// weight.
struct ScaleColumns<'a> {
    kernel: &'a CompactProduct,
    memory: Buffers<'a>,
    columns: Range<usize>,
    first_panel: usize,
    scaling: *mut ColumnScaling,
    /// It has room for a strip.
    biases: *mut f32,
}

impl Routine for ScaleColumns<'_> {
    #[inline(always)]
    unsafe fn run<V: Vector>(&self) {
        let CompactProduct { factors, scheme, weight, bias, groups, .. } = self.kernel;
        let count = self.columns.len();
        // SAFETY: the bias has a value for these columns, and the scales and the sums fill whole panels.
        unsafe {
            if let Some(bias) = bias {
                copy_run::<V>(self.memory.first::<f32>(bias).add(self.columns.start), self.biases, count);
            }
            let scaling = &mut *self.scaling;
            if let Some(groups) = groups {
                if *groups == 1 {
                    let scales = from_panel(self.memory, &weight.scales, self.first_panel);
                    copy_run::<V>(scales, scaling.scales.as_mut_ptr(), count);
                }
                return;
            }
            let (row_scale, zero_point) = scheme.as_ref().map_or((1.0, 0), |scheme| scheme.of_row(self.memory, 0));
            let first = self.first_panel * PANEL;
            let whole = count.next_multiple_of(PANEL);
            if let Some(scales) = &weight.scales {
                let scales = self.memory.slice::<f32>(scales, first, whole).as_chunks::<PANEL>().0;
                let factor = row_scale / factors.gain() as f32;
                for (products, scales) in scaling.scales.as_chunks_mut::<PANEL>().0.iter_mut().zip(scales) {
                    *products = scales.map(|scale| scale * factor);
                }
            }
            if let Some(sums) = &weight.sums {
                let sums = self.memory.slice::<i32>(sums, first, whole).as_chunks::<PANEL>().0;
                let factor = -factors.gain() * i32::from(zero_point);
                for (starts, sums) in scaling.starts.as_chunks_mut::<PANEL>().0.iter_mut().zip(sums) {
                    *starts = sums.map(|sum| sum.wrapping_mul(factor));
                }
            }
        }
    }
}

impl CpuKernel for CompactProduct {
    fn scratch(&self) -> usize {
        self.block_scratch() + if self.may_split { split::scratch(self.panel_rows()) } else { 0 }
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
