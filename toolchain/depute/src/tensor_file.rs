//! Named tensors in files, which is how the command line takes inputs and gives outputs.
//!
//! They are written as safetensors, and read from that or from NumPy's `.npz`, told apart by content.

use std::io::Write;
use std::path::Path;

use depute_ir::{DType, Storage, Strided, Tensor, TensorRef};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use crate::error::about;
use crate::pending_file::PendingFile;
use crate::{Error, Result};

const DTYPES: [(Dtype, DType); 14] = [
    (Dtype::BOOL, DType::Bool),
    (Dtype::U8, DType::U8),
    (Dtype::I8, DType::I8),
    (Dtype::I16, DType::I16),
    (Dtype::I32, DType::I32),
    (Dtype::I64, DType::I64),
    (Dtype::F16, DType::F16),
    (Dtype::BF16, DType::BF16),
    (Dtype::F32, DType::F32),
    (Dtype::F64, DType::F64),
    (Dtype::U16, DType::U16),
    (Dtype::U32, DType::U32),
    (Dtype::U64, DType::U64),
    (Dtype::C64, DType::F32),
];

/// Reads every tensor of a file, sorted by name. A complex one comes as real pairs, along a last dim of two.
pub fn read(path: impl AsRef<Path>) -> Result<Vec<(String, Tensor)>> {
    about(path.as_ref(), || {
        let file = Storage::map_file(path.as_ref())?;
        file.mapped_files().reading(|| decode(file.bytes()?))
    })
}

/// Like [`read`], from a file's bytes.
pub fn decode(bytes: &[u8]) -> Result<Vec<(String, Tensor)>> {
    let is_zip = bytes.starts_with(b"PK\x03\x04") || bytes.starts_with(b"PK\x05\x06");
    let mut tensors = match is_zip {
        #[cfg(feature = "pt2")]
        true => crate::npz::decode(bytes)?,
        #[cfg(not(feature = "pt2"))]
        true => return Err(Error::Format("reading an .npz file needs depute's feature `pt2`".into())),
        false => decode_safetensors(bytes)?,
    };
    tensors.sort_by(|a, b| a.0.cmp(&b.0));
    Ok(tensors)
}

fn decode_safetensors(bytes: &[u8]) -> Result<Vec<(String, Tensor)>> {
    if bytes.starts_with(b"\x93NUMPY") {
        return Err(Error::Format(
            "an .npy file does not name its array; write it with `numpy.savez(path, NAME=array)`".into(),
        ));
    }
    let parsed =
        SafeTensors::deserialize(bytes).map_err(|error| Error::Format(format!("not a safetensors file: {error}")))?;
    let mut tensors = Vec::new();
    for (name, view) in parsed.tensors() {
        let known = DTYPES.iter().find(|(own, _)| *own == view.dtype());
        let (_, dtype) =
            known.ok_or_else(|| Error::Format(format!("`{name}` has the unsupported dtype {:?}", view.dtype())))?;
        let values = Storage::new(depute_ir::Buffer::copy_of(view.data())?);
        let shape: Vec<usize> = view.shape().iter().copied().chain((view.dtype() == Dtype::C64).then_some(2)).collect();
        tensors.push((name, Tensor::new(*dtype, Strided::contiguous(&shape), values)?));
    }
    Ok(tensors)
}

/// Borrows what [`read`] gave, as [`arrange`](depute_runtime::arrange) takes it.
pub fn borrow(tensors: &[(String, Tensor)]) -> Result<Vec<(&str, TensorRef<'_>)>> {
    tensors.iter().map(|(name, tensor)| Ok((name.as_str(), tensor.as_ref()?))).collect()
}

/// Writes tensors. If that fails, a file that was at `path` stays whole.
pub fn write(path: impl AsRef<Path>, tensors: &[(&str, TensorRef<'_>)]) -> Result<()> {
    PendingFile::write(path.as_ref(), |sink| encode(sink, tensors))?.commit()
}

pub(crate) fn encode(sink: &mut dyn Write, tensors: &[(&str, TensorRef<'_>)]) -> Result<()> {
    let unwritable = |error: safetensors::SafeTensorError| Error::Format(error.to_string());
    let mut views = Vec::new();
    for (name, tensor) in tensors {
        let known = DTYPES.iter().find(|(_, own)| *own == tensor.dtype);
        let (dtype, _) = known.ok_or_else(|| Error::Format(format!("safetensors cannot hold {}", tensor.dtype)))?;
        views.push((*name, TensorView::new(*dtype, tensor.shape.to_vec(), tensor.bytes).map_err(unwritable)?));
    }
    Ok(sink.write_all(&safetensors::serialize(views, None).map_err(unwritable)?)?)
}
