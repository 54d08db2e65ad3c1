//! Tensors on a GPU cross through DLPack, in its first form, which every framework gives and takes.

use std::ffi::{CStr, c_void};
use std::sync::Arc;

use depute::cuda::DeviceTensor;
use depute::ir::{DType, TensorRef};
use depute::runtime::{Address, Error};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::errors::exception;

const CAPSULE: &CStr = c"dltensor";
const CUDA: i32 = 2;

/// `DLManagedTensor`.
#[repr(C)]
struct Managed {
    data: *mut c_void,
    device: [i32; 2],
    rank: i32,
    kind: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    /// Null for a dense tensor.
    strides: *const i64,
    byte_offset: u64,
    context: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut Managed)>,
}

const DTYPES: [DType; 13] = {
    use DType::*;
    [Bool, U8, I8, U16, I16, U32, I32, U64, I64, F16, BF16, F32, F64]
};

/// DLPack's kind of number, and its bits.
fn code_of(dtype: DType) -> (u8, u8) {
    let kind = match dtype {
        DType::Bool => 6,
        DType::BF16 => 4,
        DType::U8 | DType::U16 | DType::U32 | DType::U64 => 1,
        _ if dtype.is_float() => 2,
        _ => 0,
    };
    (kind, dtype.size() as u8 * 8)
}

/// A dense tensor on a GPU. It is there for as long as its capsule is.
pub struct Borrowed {
    pub address: Address,
    dtype: DType,
    shape: Vec<usize>,
}

impl Borrowed {
    /// `None` if the object is no DLPack capsule.
    pub fn of(object: &Bound<'_, PyAny>, device: usize) -> PyResult<Option<Borrowed>> {
        // SAFETY: any object may be asked. A capsule of this name holds a managed tensor, whose lists have its rank.
        let (tensor, shape, strides) = unsafe {
            if ffi::PyCapsule_IsValid(object.as_ptr(), CAPSULE.as_ptr()) == 0 {
                return Ok(None);
            }
            let tensor = &*ffi::PyCapsule_GetPointer(object.as_ptr(), CAPSULE.as_ptr()).cast::<Managed>();
            let list = |first: *const i64| {
                if first.is_null() { &[][..] } else { std::slice::from_raw_parts(first, tensor.rank.max(0) as usize) }
            };
            (tensor, list(tensor.shape), list(tensor.strides))
        };
        let refuse = |why: String| exception(Error::Input(why));
        if tensor.device != [CUDA, device as i32] {
            return Err(refuse(format!("a tensor is on cuda:{}, and the session on cuda:{device}", tensor.device[1])));
        }
        let dtype = DTYPES.into_iter().find(|dtype| code_of(*dtype) == (tensor.kind, tensor.bits) && tensor.lanes == 1);
        let dtype = dtype.ok_or_else(|| refuse("a tensor on the GPU has an unsupported dtype".into()))?;
        let is_dense = |axis: usize| shape[axis] == 1 || strides[axis] == shape[axis + 1..].iter().product::<i64>();
        if !shape.contains(&0) && !(0..strides.len()).all(is_dense) {
            return Err(refuse("a tensor on the GPU is not contiguous".into()));
        }
        let address = tensor.data.addr() as Address + tensor.byte_offset;
        Ok(Some(Borrowed { address, dtype, shape: shape.iter().map(|size| *size as usize).collect() }))
    }

    /// It has no bytes.
    pub fn tensor(&self) -> TensorRef<'_> {
        TensorRef { dtype: self.dtype, shape: &self.shape, bytes: &[] }
    }
}

/// A dense tensor on a GPU, for any framework's `from_dlpack`. Its values are complete.
#[pyclass(frozen, module = "depute._native")]
#[derive(Clone)]
pub struct DeviceArray {
    address: Address,
    device: usize,
    dtype: DType,
    shape: Vec<i64>,
    _owner: Option<Arc<DeviceTensor>>,
}

/// What a capsule points to.
#[repr(C)]
struct Export {
    managed: Managed,
    array: DeviceArray,
}

impl DeviceArray {
    /// A session's own memory, for a kernel to use while it runs.
    pub fn view(tensor: TensorRef<'_>, address: Address, device: usize) -> DeviceArray {
        let shape = tensor.shape.iter().map(|size| *size as i64).collect();
        DeviceArray { address, device, dtype: tensor.dtype, shape, _owner: None }
    }

    pub fn owning(tensor: DeviceTensor, device: usize) -> DeviceArray {
        let view = DeviceArray::view(
            TensorRef { dtype: tensor.dtype, shape: &tensor.shape, bytes: &[] },
            tensor.address,
            device,
        );
        DeviceArray { _owner: Some(Arc::new(tensor)), ..view }
    }
}

unsafe extern "C" fn delete(managed: *mut Managed) {
    // SAFETY: it is the start of a boxed export, which its consumer deletes once.
    drop(unsafe { Box::from_raw(managed.cast::<Export>()) });
}

/// A consumer renames the capsule, and then deletes the tensor itself.
unsafe extern "C" fn delete_if_unused(capsule: *mut ffi::PyObject) {
    // SAFETY: under its first name, the capsule still owns the export.
    unsafe {
        if ffi::PyCapsule_IsValid(capsule, CAPSULE.as_ptr()) != 0 {
            delete(ffi::PyCapsule_GetPointer(capsule, CAPSULE.as_ptr()).cast());
        }
    }
}

#[pymethods]
impl DeviceArray {
    fn __dlpack_device__(&self) -> (i32, usize) {
        (CUDA, self.device)
    }

    /// No stream has anything to wait for.
    #[pyo3(signature = (**options))]
    fn __dlpack__<'py>(&self, py: Python<'py>, options: Option<&Bound<'py, PyDict>>) -> PyResult<Bound<'py, PyAny>> {
        let copy = options.map(|options| options.get_item("copy")).transpose()?.flatten();
        if copy.is_some_and(|copy| copy.is_truthy().unwrap_or(true)) {
            return Err(pyo3::exceptions::PyBufferError::new_err("it cannot be copied"));
        }
        let array = self.clone();
        let (kind, bits) = code_of(array.dtype);
        let managed = Managed {
            data: std::ptr::without_provenance_mut(array.address as usize),
            device: [CUDA, array.device as i32],
            rank: array.shape.len() as i32,
            kind,
            bits,
            lanes: 1,
            shape: array.shape.as_ptr(),
            strides: std::ptr::null(),
            byte_offset: 0,
            context: std::ptr::null_mut(),
            deleter: Some(delete),
        };
        let export = Box::into_raw(Box::new(Export { managed, array }));
        // SAFETY: the capsule takes over the export, and its name is static.
        unsafe {
            Bound::from_owned_ptr_or_err(
                py,
                ffi::PyCapsule_New(export.cast(), CAPSULE.as_ptr(), Some(delete_if_unused)),
            )
        }
    }
}
