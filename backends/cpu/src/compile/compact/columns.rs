//! Reads a weight one column of its product at a time.

use std::sync::Arc;

use depute_ir::{DType, Result, Tensor};
use half::{bf16, f16};

/// A weight as `[batch, column, taps..., channel]`, with any strides. Columns are numbered through all the batches.
#[derive(Clone)]
pub struct Columns {
    pub tensor: Tensor,
    /// Where each value of a column lies after its first; `None` if they lie back to back.
    offsets: Option<Arc<[usize]>>,
}

impl Columns {
    pub fn new(tensor: Tensor) -> Columns {
        let mut column = tensor.layout().permuted(&(2..tensor.shape().len()).collect::<Vec<_>>());
        column.offset = 0;
        Columns { offsets: (!column.is_contiguous()).then(|| column.positions().collect()), tensor }
    }

    pub fn batches(&self) -> usize {
        self.tensor.shape()[0]
    }

    pub fn per_batch(&self) -> usize {
        self.tensor.shape()[1]
    }

    pub fn count(&self) -> usize {
        self.batches() * self.per_batch()
    }

    pub fn depth(&self) -> usize {
        self.tensor.shape()[2..].iter().product()
    }

    /// The values at each tap. A matrix has one tap.
    pub fn channels(&self) -> usize {
        self.tensor.shape().last().copied().unwrap_or(1)
    }

    /// Fills `values` with a column, whose elements are `WIDTH` bytes each.
    fn read<T, const WIDTH: usize>(
        &self,
        column: usize,
        values: &mut [T],
        convert: impl Fn([u8; WIDTH]) -> T,
    ) -> Result<()> {
        let layout = self.tensor.layout();
        let start = layout.offset
            + column / self.per_batch() * layout.strides[0]
            + column % self.per_batch() * layout.strides[1];
        let source = &self.tensor.storage().bytes()?.as_chunks::<WIDTH>().0[start..];
        match &self.offsets {
            None => values.iter_mut().zip(source).for_each(|(value, bytes)| *value = convert(*bytes)),
            Some(offsets) => values.iter_mut().zip(&**offsets).for_each(|(value, at)| *value = convert(source[*at])),
        }
        Ok(())
    }

    /// A column of 8-bit integers, less `shift`.
    pub fn read_integers(&self, column: usize, shift: u8, values: &mut [i8]) -> Result<()> {
        self.read(column, values, |[byte]| byte.wrapping_sub(shift) as i8)
    }

    /// A column of f32, f16 or bf16, times `factor`.
    pub fn read_floats(&self, column: usize, factor: f32, values: &mut [f32]) -> Result<()> {
        match self.tensor.dtype() {
            DType::F16 => self.read(column, values, |bytes| f16::from_le_bytes(bytes).to_f32() * factor),
            DType::BF16 => self.read(column, values, |bytes| bf16::from_le_bytes(bytes).to_f32() * factor),
            _ => self.read(column, values, |bytes| f32::from_le_bytes(bytes) * factor),
        }
    }
}
