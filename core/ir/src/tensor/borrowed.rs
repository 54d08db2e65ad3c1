//! Borrowed row-major tensors, which is what kernels and delegates read and write.

use half::{bf16, f16};

use crate::{DType, Scalar};

/// A tensor to read. Its bytes are aligned for its dtype.
#[derive(Clone, Copy, Debug)]
pub struct TensorRef<'a> {
    /// The type of its elements.
    pub dtype: DType,
    /// Its size along each dim.
    pub shape: &'a [usize],
    /// Its elements in row-major order.
    pub bytes: &'a [u8],
}

/// A tensor to write. Its bytes are aligned for its dtype and hold leftovers of earlier values.
#[derive(Debug)]
pub struct TensorMut<'a> {
    /// The type of its elements.
    pub dtype: DType,
    /// Its size along each dim.
    pub shape: &'a [usize],
    /// Its elements in row-major order.
    pub bytes: &'a mut [u8],
}

#[inline(always)]
fn load<T: bytemuck::Pod>(bytes: &[u8], index: usize) -> T {
    bytemuck::pod_read_unaligned(&bytes[index * size_of::<T>()..][..size_of::<T>()])
}

#[inline(always)]
fn store<T: bytemuck::Pod>(bytes: &mut [u8], index: usize, value: T) {
    bytes[index * size_of::<T>()..][..size_of::<T>()].copy_from_slice(bytemuck::bytes_of(&value));
}

impl<'a> TensorRef<'a> {
    /// The number of elements.
    pub fn numel(&self) -> usize {
        self.bytes.len() / self.dtype.size()
    }

    /// The elements as `T`, which should be the dtype's own type.
    pub fn as_slice<T: bytemuck::Pod>(&self) -> &'a [T] {
        if self.bytes.is_empty() { &[] } else { bytemuck::cast_slice(self.bytes) }
    }

    /// The element at a row-major position, whatever the dtype.
    #[inline(always)]
    pub fn get<S: Scalar>(&self, index: usize) -> S {
        // With only the usual dtypes in line, the compiler moves the choice out of the caller's loop.
        match self.dtype {
            DType::F32 => S::from_f64(load::<f32>(self.bytes, index).into()),
            DType::I64 => S::from_i64(load(self.bytes, index)),
            DType::Bool => S::from_i64(i64::from(self.bytes[index] != 0)),
            _ => self.get_any(index),
        }
    }

    #[inline(never)]
    fn get_any<S: Scalar>(self, index: usize) -> S {
        match self.dtype {
            DType::Bool => S::from_i64(i64::from(self.bytes[index] != 0)),
            DType::U8 => S::from_i64(self.bytes[index].into()),
            DType::I8 => S::from_i64(load::<i8>(self.bytes, index).into()),
            DType::I16 => S::from_i64(load::<i16>(self.bytes, index).into()),
            DType::I32 => S::from_i64(load::<i32>(self.bytes, index).into()),
            DType::I64 => S::from_i64(load(self.bytes, index)),
            DType::F16 => S::from_f64(load::<f16>(self.bytes, index).into()),
            DType::BF16 => S::from_f64(load::<bf16>(self.bytes, index).into()),
            DType::F32 => S::from_f64(load::<f32>(self.bytes, index).into()),
            DType::F64 => S::from_f64(load(self.bytes, index)),
            DType::U16 => S::from_i64(load::<u16>(self.bytes, index).into()),
            DType::U32 => S::from_i64(load::<u32>(self.bytes, index).into()),
            DType::U64 => S::from_u64(load(self.bytes, index)),
        }
    }

    /// Every element, whatever the dtype.
    pub fn to_vec<S: Scalar>(&self) -> Vec<S> {
        (0..self.numel()).map(|index| self.get(index)).collect()
    }
}

impl TensorMut<'_> {
    /// The same tensor, to read.
    pub fn as_ref(&self) -> TensorRef<'_> {
        TensorRef { dtype: self.dtype, shape: self.shape, bytes: self.bytes }
    }

    /// The number of elements.
    pub fn numel(&self) -> usize {
        self.as_ref().numel()
    }

    /// The elements as `T`, which should be the dtype's own type.
    pub fn as_mut_slice<T: bytemuck::Pod>(&mut self) -> &mut [T] {
        if self.bytes.is_empty() { &mut [] } else { bytemuck::cast_slice_mut(self.bytes) }
    }

    /// Converts `value` to the dtype and stores it at a row-major position.
    #[inline(always)]
    pub fn set<S: Scalar>(&mut self, index: usize, value: S) {
        match self.dtype {
            DType::F32 => store(self.bytes, index, value.to_f64() as f32),
            DType::I64 => store(self.bytes, index, value.to_i64()),
            DType::Bool => self.bytes[index] = u8::from(value != S::default()),
            dtype => TensorMut { dtype, shape: &[], bytes: self.bytes }.set_any(index, value),
        }
    }

    /// Copies `count` elements of the same dtype, from row-major position `from` of `source` to position `to`.
    #[inline(always)]
    pub(crate) fn copy_run(&mut self, to: usize, source: TensorRef<'_>, from: usize, count: usize) {
        match (count, self.dtype.size()) {
            (1, 4) => store(self.bytes, to, load::<u32>(source.bytes, from)),
            (1, 8) => store(self.bytes, to, load::<u64>(source.bytes, from)),
            (_, width) => self.bytes[to * width..][..count * width]
                .copy_from_slice(&source.bytes[from * width..][..count * width]),
        }
    }

    #[inline(never)]
    fn set_any<S: Scalar>(self, index: usize, value: S) {
        match self.dtype {
            DType::Bool => self.bytes[index] = u8::from(value != S::default()),
            DType::U8 | DType::I8 => self.bytes[index] = value.to_i64() as u8,
            DType::U64 => store(self.bytes, index, value.to_u64()),
            DType::I16 | DType::U16 => store(self.bytes, index, value.to_i64() as i16),
            DType::I32 | DType::U32 => store(self.bytes, index, value.to_i64() as i32),
            DType::I64 => store(self.bytes, index, value.to_i64()),
            DType::F16 => store(self.bytes, index, f16::from_f32(value.to_f64() as f32)),
            DType::BF16 => store(self.bytes, index, bf16::from_f32(value.to_f64() as f32)),
            DType::F32 => store(self.bytes, index, value.to_f64() as f32),
            DType::F64 => store(self.bytes, index, value.to_f64()),
        }
    }
}

impl DType {
    /// `value` after a round trip through this dtype.
    #[inline]
    pub fn round<S: Scalar>(self, value: S) -> S {
        let mut bytes = [0; 8];
        let mut cell = TensorMut { dtype: self, shape: &[], bytes: &mut bytes };
        cell.set(0, value);
        cell.as_ref().get(0)
    }
}
