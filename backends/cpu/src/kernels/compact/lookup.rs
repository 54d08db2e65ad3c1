//! Columns of a compact weight, dequantized, as the rows of a result.

use depute_ir::Result;

use super::product::CompactPanels;
use crate::fused::{PANEL, WeightFormat};
use crate::kernels::movement::gather::Indices;
use crate::kernels::{CpuKernel, Machine, PlannedTensor};

pub struct CompactLookup {
    pub format: WeightFormat,
    /// It has a column for each index that can be given.
    pub weight: CompactPanels,
    pub indices: Indices,
    /// `[index, depth]` in f32, and contiguous.
    pub output: PlannedTensor,
}

impl CpuKernel for CompactLookup {
    unsafe fn run(&mut self, machine: &Machine<'_>) -> Result<()> {
        // SAFETY: the caller answers for the machine.
        unsafe { self.indices.check(machine.memory)? };
        let depth = self.output.shape()[1];
        let panel_rows = self.weight.panels.shape()[2];
        let per_word = self.format.per_word();
        let groups = self.weight.groups().unwrap_or(1);
        machine.for_ranges(self.indices.checked.len(), depth * PANEL, |task, rows| {
            for row in rows {
                let panel = self.indices.checked[row] / PANEL;
                let column = self.indices.checked[row] % PANEL;
                // SAFETY: the index has been checked, the weight has whole panels, and the row is this task's alone.
                unsafe {
                    let words: &[u32] =
                        task.memory.slice(&self.weight.panels, panel * panel_rows * PANEL, panel_rows * PANEL);
                    let of_group = |values: &Option<PlannedTensor>, group: usize| {
                        let at = (panel * groups + group) * PANEL + column;
                        values.as_ref().map(|values| *task.memory.first::<f32>(values).add(at))
                    };
                    let first = task.memory.first::<f32>(&self.output).add(row * depth);
                    let output = std::slice::from_raw_parts_mut(first, depth);
                    for (group, values) in output.chunks_mut(panel_rows / groups * per_word).enumerate() {
                        let scale = of_group(&self.weight.scales, group).unwrap_or(1.0);
                        let zero_point = of_group(&self.weight.zero_points, group).unwrap_or(0.0);
                        let own_words = words[group * panel_rows / groups * PANEL + column..].iter().step_by(PANEL);
                        for (word, values) in own_words.zip(values.chunks_mut(per_word)) {
                            for (position, value) in values.iter_mut().enumerate() {
                                *value = (self.format.unpack(*word, position) - zero_point) * scale;
                            }
                        }
                    }
                }
            }
        });
        Ok(())
    }
}
