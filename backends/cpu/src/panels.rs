//! Packs weights into panels. It happens as the artifact is written, a panel at a time.

use std::io::{self, Write};

use depute_ir::{DType, Recipe, Result, Storage, Strided, Tensor};

use crate::fused::PANEL;
use crate::kernels::pack_panel;

/// `weight` is `[group, column, depth...]` with any strides. Only f32 takes a `scale` for each column.
pub fn packed(weight: Tensor, scale: Option<Vec<f64>>) -> Result<Tensor> {
    let dtype = weight.dtype();
    let shape = weight.shape();
    let layout = Strided::contiguous(&[shape[0], shape[1].div_ceil(PANEL), shape[2..].iter().product(), PANEL]);
    let scale = scale.map(|scale| scale.into_iter().map(|factor| factor as f32).collect());
    Tensor::new(
        dtype,
        layout.clone(),
        Storage::deferred(Panels { bytes: layout.numel() * dtype.size(), weight, scale }),
    )
}

struct Panels {
    weight: Tensor,
    scale: Option<Vec<f32>>,
    bytes: usize,
}

impl Recipe for Panels {
    fn size(&self) -> usize {
        self.bytes
    }

    fn write(&self, sink: &mut dyn Write) -> io::Result<()> {
        if self.weight.dtype() == DType::F32 { self.write_as::<4>(sink) } else { self.write_as::<2>(sink) }
    }

    fn identity(&self) -> String {
        format!("cpu panels of {} scaled by {:?}", self.weight.identity(), self.scale)
    }
}

impl Panels {
    fn write_as<const WIDTH: usize>(&self, sink: &mut dyn Write) -> io::Result<()> {
        let layout = self.weight.layout();
        let source = self.weight.storage().bytes().map_err(io::Error::other)?.as_chunks::<WIDTH>().0;
        let offsets: Vec<usize> = layout.permuted(&(2..layout.shape.len()).collect::<Vec<_>>()).positions().collect();
        let mut panel = vec![[[0; WIDTH]; PANEL]; offsets.len()];
        let columns = layout.shape[1];
        let is_even = |step: &usize| offsets.windows(2).all(|pair| pair[0] + step == pair[1]);
        let even_step = offsets.get(1).map(|second| second - offsets[0]).filter(is_even);
        let even_step =
            even_step.filter(|_| WIDTH == 4 && source.as_ptr().addr() % 4 == 0 && panel.as_ptr().addr() % 4 == 0);
        for (group, first) in
            (0..layout.shape[0]).flat_map(|group| (0..columns).step_by(PANEL).map(move |first| (group, first)))
        {
            let count = PANEL.min(columns - first);
            let start = group * layout.strides[0] + first * layout.strides[1];
            if let Some(step) = even_step.filter(|_| count == PANEL) {
                let from = source[start + offsets[0]..].as_flattened();
                pack_panel(from, [step, layout.strides[1]], panel.as_flattened_mut().as_flattened_mut());
            } else {
                for (row, offset) in panel.iter_mut().zip(&offsets) {
                    row[count..].fill([0; WIDTH]);
                    let sources = (0..count).map(|column| source[start + offset + column * layout.strides[1]]);
                    row.iter_mut().zip(sources).for_each(|(value, source)| *value = source);
                }
            }
            if let Some(scale) = &self.scale {
                for row in &mut panel {
                    let values = row
                        .as_flattened_mut()
                        .as_chunks_mut::<4>()
                        .0
                        .iter_mut()
                        .zip(&scale[group * columns + first..][..count]);
                    values.for_each(|(value, factor)| *value = (f32::from_le_bytes(*value) * factor).to_le_bytes());
                }
            }
            sink.write_all(panel.as_flattened().as_flattened())?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Seventeen columns make one whole panel, which takes the fast path in f32, and one that is mostly padding.
    #[test]
    fn a_panel_holds_its_columns_side_by_side_and_zeros_past_the_last() {
        let values: Vec<f64> = (1..=17 * 3).map(f64::from).collect();
        for dtype in [DType::F32, DType::BF16] {
            let panels = packed(Tensor::from_values(dtype, &[1, 17, 3], &values).unwrap(), None).unwrap();
            assert_eq!(panels.shape(), [1, 2, 3, PANEL]);
            for (at, value) in panels.to_vec::<f64>().unwrap().into_iter().enumerate() {
                let column = at / (3 * PANEL) * PANEL + at % PANEL;
                let depth = at / PANEL % 3;
                assert_eq!(value, values.get(column * 3 + depth).copied().unwrap_or(0.0), "{dtype} at {at}");
            }
        }
    }
}
