//! Tensors with values: their dtypes, their layouts and the memory behind them.

pub(crate) mod borrowed;
pub(crate) mod buffer;
pub(crate) mod dtype;
pub(crate) mod element;
pub(crate) mod layout;
pub(crate) mod mapping;
pub(crate) mod scalar;
pub(crate) mod storage;

use crate::error::ensure;
use crate::{Buffer, DType, Result, Scalar, Storage, Strided, TensorMut, TensorRef, TensorType};

/// With strides of zero, a few stored bytes could stand for any amount of memory.
const MOST_REPEATED_BYTES: usize = 1 << 28;

/// A tensor with values: a strided view of shared storage, as a weight in PyTorch's archive is. Cloning copies no data.
#[derive(Clone, Debug)]
pub struct Tensor {
    dtype: DType,
    layout: Strided,
    storage: Storage,
}

impl Tensor {
    /// A view of `storage`, which must hold every element unless it is absent.
    pub fn new(dtype: DType, layout: Strided, storage: Storage) -> Result<Tensor> {
        ensure!(layout.shape.len() == layout.strides.len(), "{:?} does not have one stride for each dim", layout.shape);
        let dense = layout.shape.iter().try_fold(dtype.size(), |bytes, &size| bytes.checked_mul(size.max(1)));
        ensure!(dense.is_some_and(|bytes| isize::try_from(bytes).is_ok()), "the shape {:?} is too large", layout.shape);
        ensure!(
            storage.is_absent() || layout.numel() * dtype.size() <= storage.size().max(MOST_REPEATED_BYTES),
            "a {dtype}{:?} tensor repeats {} bytes, and such a one may come to at most 256 MiB",
            layout.shape,
            storage.size()
        );
        let needed = layout.end().saturating_mul(dtype.size());
        ensure!(
            storage.is_absent() || needed <= storage.size(),
            "a {dtype}{:?} tensor needs {needed} bytes, but only {} are there",
            layout.shape,
            storage.size()
        );
        Ok(Tensor { dtype, layout, storage })
    }

    /// A tensor whose zeroed elements `fill` then writes.
    pub fn filled(dtype: DType, shape: &[usize], fill: impl FnOnce(TensorMut<'_>) -> Result<()>) -> Result<Tensor> {
        let layout = Strided::contiguous(shape);
        let mut bytes = Buffer::zeroed(layout.numel().saturating_mul(dtype.size()))?;
        fill(TensorMut { dtype, shape, bytes: &mut bytes })?;
        Tensor::new(dtype, layout, Storage::new(bytes))
    }

    /// A tensor of `values`, in row-major order, converted to `dtype`.
    pub fn from_values<S: Scalar>(dtype: DType, shape: &[usize], values: &[S]) -> Result<Tensor> {
        Tensor::filled(dtype, shape, |mut tensor| {
            ensure!(values.len() == tensor.numel(), "{} values do not fill the shape {shape:?}", values.len());
            values.iter().enumerate().for_each(|(index, value)| tensor.set(index, *value));
            Ok(())
        })
    }

    /// A copy of a borrowed tensor.
    pub fn copy_of(source: TensorRef<'_>) -> Result<Tensor> {
        Tensor::new(source.dtype, Strided::contiguous(source.shape), Storage::new(Buffer::copy_of(source.bytes)?))
    }

    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Its size along each dim.
    pub fn shape(&self) -> &[usize] {
        &self.layout.shape
    }

    /// Where its elements lie in its storage.
    pub fn layout(&self) -> &Strided {
        &self.layout
    }

    /// The bytes that it views.
    pub fn storage(&self) -> &Storage {
        &self.storage
    }

    /// Its dtype and shape.
    pub fn tensor_type(&self) -> TensorType {
        TensorType::new(self.dtype, self.shape().iter().copied())
    }

    /// Another view of the same storage.
    pub fn with_layout(&self, layout: Strided) -> Result<Tensor> {
        Tensor::new(self.dtype, layout, self.storage.clone())
    }

    /// The same values, row-major and aligned. It copies only if they are not so already.
    pub fn contiguous(&self) -> Result<Tensor> {
        let bytes = self.storage.bytes()?;
        if self.as_ref().is_ok() {
            return Ok(self.clone());
        }
        Tensor::filled(self.dtype, self.shape(), |target| {
            self.layout.gather(self.dtype.size(), bytes, target.bytes);
            Ok(())
        })
    }

    /// The bytes of its elements in row-major order, and no others. They are copied only if they do not lie so.
    pub fn to_storage(&self) -> Result<Storage> {
        let dense = self.contiguous()?;
        let bytes = dense.as_ref()?.bytes;
        let start = dense.layout.offset * self.dtype.size();
        match dense.storage.slice(start..start + bytes.len()) {
            Some(part) => Ok(part),
            None => Ok(Storage::new(Buffer::copy_of(bytes)?)),
        }
    }

    /// Borrows the values. Fails unless the tensor is [`contiguous`](Self::contiguous).
    pub fn as_ref(&self) -> Result<TensorRef<'_>> {
        let width = self.dtype.size();
        ensure!(self.layout.is_contiguous(), "a strided tensor must be made contiguous first");
        let bytes = match self.layout.numel() {
            0 => &[],
            count => &self.storage.bytes()?[self.layout.offset * width..][..count * width],
        };
        ensure!(bytes.is_empty() || bytes.as_ptr().addr() % width == 0, "an unaligned tensor must be copied first");
        Ok(TensorRef { dtype: self.dtype, shape: self.shape(), bytes })
    }

    /// Every element in row-major order, whatever the dtype and layout.
    pub fn to_vec<S: Scalar>(&self) -> Result<Vec<S>> {
        Ok(self.contiguous()?.as_ref()?.to_vec())
    }

    /// Equal for live tensors that span the same bytes, such as a matrix and its transpose. It must not reach any
    /// output.
    #[doc(hidden)]
    pub fn stretch(&self) -> String {
        format!("{} {}..{}", self.storage.key(), self.layout.offset, self.layout.end())
    }

    /// Equal for live tensors that are the same view of the same bytes. It must not reach any output.
    pub fn identity(&self) -> String {
        format!("{} {} {:?}", self.storage.key(), self.dtype, self.layout)
    }
}
