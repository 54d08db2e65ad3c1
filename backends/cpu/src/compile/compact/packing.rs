//! Packs columns into panels of words. It happens as the artifact is written, a panel at a time.

use std::io::{self, Write};

use depute_ir::{DType, Recipe, Result, Storage, Strided, Tensor};
use half::bf16;

use super::columns::Columns;
use crate::fused::{PANEL, WeightFormat};

struct WordPanels {
    columns: Columns,
    format: WeightFormat,
    /// What is subtracted from each integer.
    shift: u8,
    /// What each column of floats is multiplied by.
    scale: Option<Vec<f32>>,
}

/// Each integer less `shift` must fit the format.
pub fn of_integers(columns: Columns, shift: u8, format: WeightFormat) -> Result<Tensor> {
    WordPanels { columns, format, shift, scale: None }.into_tensor()
}

pub fn of_floats(columns: Columns, scale: Option<Vec<f32>>) -> Result<Tensor> {
    WordPanels { columns, format: WeightFormat::Bf16, shift: 0, scale }.into_tensor()
}

impl WordPanels {
    fn words_per_tap(&self) -> usize {
        self.columns.channels().div_ceil(self.format.per_word())
    }

    fn shape(&self) -> [usize; 4] {
        let taps = self.columns.depth() / self.columns.channels();
        [self.columns.batches(), self.columns.per_batch().div_ceil(PANEL), taps * self.words_per_tap(), PANEL]
    }

    fn into_tensor(self) -> Result<Tensor> {
        Tensor::new(DType::I32, Strided::contiguous(&self.shape()), Storage::deferred(self))
    }

    /// Writes every panel. `read` gives a column's values, and `pack` makes a word of `COUNT` of them.
    fn write_words<T: Copy + Default, const COUNT: usize>(
        &self,
        sink: &mut dyn Write,
        read: impl Fn(usize, &mut [T]) -> Result<()>,
        pack: impl Fn([T; COUNT]) -> [u8; 4],
    ) -> io::Result<()> {
        let [batches, _, words, _] = self.shape();
        let per_batch = self.columns.per_batch();
        let mut values = vec![T::default(); self.columns.depth()];
        let mut panel = vec![[[0; 4]; PANEL]; words];
        for batch in 0..batches {
            for first in (0..per_batch).step_by(PANEL) {
                let count = PANEL.min(per_batch - first);
                panel.iter_mut().for_each(|row| row[count..].fill([0; 4]));
                for lane in 0..count {
                    read(batch * per_batch + first + lane, &mut values).map_err(io::Error::other)?;
                    let taps = values.chunks(self.columns.channels()).zip(panel.chunks_mut(self.words_per_tap()));
                    for (channels, rows) in taps {
                        let (whole, rest) = channels.as_chunks::<COUNT>();
                        rows.iter_mut().zip(whole).for_each(|(row, word)| row[lane] = pack(*word));
                        if let Some(row) = rows.get_mut(whole.len()) {
                            row[lane] = pack(std::array::from_fn(|at| rest.get(at).copied().unwrap_or_default()));
                        }
                    }
                }
                sink.write_all(panel.as_flattened().as_flattened())?;
            }
        }
        Ok(())
    }
}

impl Recipe for WordPanels {
    fn size(&self) -> usize {
        self.shape().iter().product::<usize>() * size_of::<i32>()
    }

    fn write(&self, sink: &mut dyn Write) -> io::Result<()> {
        let integers = |column, values: &mut [i8]| self.columns.read_integers(column, self.shift, values);
        let floats = |column: usize, values: &mut [f32]| {
            self.columns.read_floats(column, self.scale.as_ref().map_or(1.0, |scale| scale[column]), values)
        };
        match self.format {
            WeightFormat::Int8 => self.write_words(sink, integers, |four: [i8; 4]| four.map(|value| value as u8)),
            WeightFormat::Int4 => self.write_words(sink, integers, |eight: [i8; 8]| {
                std::array::from_fn(|byte| (eight[byte] & 0xf | eight[byte + 4] << 4) as u8)
            }),
            WeightFormat::Bf16 => self.write_words(sink, floats, |pair: [f32; 2]| {
                bytemuck::cast(pair.map(|value| bf16::from_f32(value).to_le_bytes()))
            }),
        }
    }

    fn identity(&self) -> String {
        let WordPanels { columns, format, shift, scale } = self;
        format!("cpu {format:?} panels of {} less {shift} scaled by {scale:?}", columns.tensor.identity())
    }
}
