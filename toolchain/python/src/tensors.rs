//! Tensors cross through Python's buffer protocol.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::path::PathBuf;
use std::sync::Mutex;

use depute::ir::once::OnceBox;
use depute::ir::{Buffer, DType, Tensor, TensorMut, TensorRef};
use pyo3::buffer::PyUntypedBuffer;
use pyo3::prelude::*;
use pyo3::types::{PyList, PyString};

use crate::errors::exception;

/// A contiguous array that Python lends.
pub struct Lent {
    buffer: PyUntypedBuffer,
    dtype: DType,
    is_scalar: bool,
}

impl Lent {
    /// NumPy has no bfloat16, so uint16 stands for it.
    pub fn new(array: &Bound<'_, PyAny>) -> PyResult<Lent> {
        static NDIM: OnceBox<Py<PyString>> = OnceBox::new();
        let intern = || Box::new(PyString::intern(array.py(), "ndim").unbind());
        // PyO3 takes no buffer without dims.
        let is_scalar = array.getattr(NDIM.get_or_init(intern))?.extract::<usize>()? == 0;
        let buffer =
            PyUntypedBuffer::get(&if is_scalar { array.call_method1("reshape", (1,))? } else { array.clone() })?;
        let refuse = |why: String| Err(exception(depute::runtime::Error::Input(why)));
        let dtype = match (buffer.format().to_bytes(), buffer.item_size()) {
            (b"?", _) => DType::Bool,
            (b"B", _) => DType::U8,
            (b"b", _) => DType::I8,
            (b"h", _) => DType::I16,
            (b"i" | b"l", 4) => DType::I32,
            (b"l" | b"q", 8) => DType::I64,
            (b"e", _) => DType::F16,
            (b"H", _) => DType::BF16,
            (b"I" | b"L", 4) => DType::U32,
            (b"L" | b"Q", 8) => DType::U64,
            (b"f", _) => DType::F32,
            (b"d", _) => DType::F64,
            _ => return refuse(format!("an array has the unsupported dtype {}", array.getattr("dtype")?)),
        };
        if !buffer.is_c_contiguous() || buffer.buf_ptr().addr() % dtype.size() != 0 {
            return refuse("an array is not contiguous and aligned".into());
        }
        Ok(Lent { buffer, dtype, is_scalar })
    }

    /// Takes an array of uint16 for what it says it is, if that is the dtype that is wanted.
    pub fn tensor_as(&self, wanted: Option<DType>) -> TensorRef<'_> {
        let is_unsigned = (self.dtype, wanted) == (DType::BF16, Some(DType::U16));
        TensorRef { dtype: if is_unsigned { DType::U16 } else { self.dtype }, ..self.tensor() }
    }

    pub fn tensor(&self) -> TensorRef<'_> {
        let bytes = match self.buffer.len_bytes() {
            0 => &[],
            // SAFETY: the buffer is contiguous, and its exporter keeps it in place for as long as it is held.
            length => unsafe { std::slice::from_raw_parts(self.buffer.buf_ptr().cast(), length) },
        };
        TensorRef { dtype: self.dtype, shape: if self.is_scalar { &[] } else { self.buffer.shape() }, bytes }
    }
}

/// Bytes that belong to Python from now on.
#[pyclass(module = "depute._native")]
pub struct Memory(Buffer);

/// Large results that Python has let go of, the oldest first. Fresh pages would cost more than a cheap op does.
///
/// Nobody waits for the lock, since a fork may leave it held.
static SPARE: Mutex<Vec<Buffer>> = Mutex::new(Vec::new());
const SPARE_BYTES: std::ops::RangeInclusive<usize> = 1 << 16..=64 << 20;

impl Drop for Memory {
    fn drop(&mut self) {
        if SPARE_BYTES.contains(&self.0.len())
            && let Ok(mut spare) = SPARE.try_lock()
        {
            spare.push(std::mem::take(&mut self.0));
            while spare.iter().map(|buffer| buffer.len()).sum::<usize>() > *SPARE_BYTES.end() {
                spare.remove(0);
            }
        }
    }
}

pub fn spare_buffer(length: usize) -> Option<Buffer> {
    let mut spare = SPARE.try_lock().ok()?;
    let position = spare.iter().rposition(|buffer| buffer.len() == length)?;
    Some(spare.remove(position))
}

#[pymethods]
impl Memory {
    unsafe fn __getbuffer__(own: Bound<'_, Self>, view: *mut pyo3::ffi::Py_buffer, flags: c_int) -> PyResult<()> {
        let mut memory = own.borrow_mut();
        let start = memory.0.as_mut_ptr();
        let length = memory.0.len();
        // SAFETY: the view takes a reference to `own`, whose bytes never move and are never read from Rust again.
        let status =
            unsafe { pyo3::ffi::PyBuffer_FillInfo(view, own.as_ptr(), start.cast(), length as isize, 0, flags) };
        if status == 0 { Ok(()) } else { Err(PyErr::fetch(own.py())) }
    }
}

/// A NumPy array that takes over `bytes`.
pub fn array<'py>(py: Python<'py>, dtype: DType, shape: &[usize], bytes: Buffer) -> PyResult<Bound<'py, PyAny>> {
    static NDARRAY: OnceBox<Py<PyAny>> = OnceBox::new();
    let import = || PyResult::Ok(Box::new(py.import("numpy")?.getattr("ndarray")?.unbind()));
    let name = if dtype == DType::BF16 { "uint16" } else { dtype.torch_name() };
    NDARRAY.get_or_try_init(import)?.bind(py).call1((shape, name, Memory(bytes)))
}

pub fn copied<'py>(py: Python<'py>, tensor: TensorRef<'_>) -> PyResult<Bound<'py, PyAny>> {
    array(py, tensor.dtype, tensor.shape, Buffer::copy_of(tensor.bytes).map_err(exception)?)
}

pub fn dense_copy<'py>(py: Python<'py>, tensor: &Tensor) -> PyResult<Bound<'py, PyAny>> {
    let dense = tensor.contiguous().map_err(exception)?;
    copied(py, dense.as_ref().map_err(exception)?)
}

/// Calls Python code on copies of `inputs`, which it may keep, and takes its results once they are checked.
pub fn call_on_arrays(
    function: &Bound<'_, PyAny>,
    inputs: &[TensorRef<'_>],
    outputs: &mut [TensorMut<'_>],
) -> PyResult<()> {
    let py = function.py();
    let arrays = PyList::new(py, inputs.iter().map(|input| copied(py, *input)).collect::<PyResult<Vec<_>>>()?)?;
    let results: Vec<Bound<'_, PyAny>> = function.call1((arrays,))?.extract()?;
    let wrong = |problem: String| Err(pyo3::exceptions::PyValueError::new_err(problem));
    if results.len() != outputs.len() {
        return wrong(format!("it gave {} results, not {}", results.len(), outputs.len()));
    }
    for (position, (result, output)) in results.iter().zip(outputs).enumerate() {
        let lent = Lent::new(result)?;
        let TensorRef { dtype, shape, bytes } = lent.tensor_as(Some(output.dtype));
        if (dtype, shape) != (output.dtype, output.shape) {
            return wrong(format!("result {position} is {dtype}{shape:?}, not {}{:?}", output.dtype, output.shape));
        }
        output.bytes.copy_from_slice(bytes);
    }
    Ok(())
}

fn lend_all(arrays: &[Bound<'_, PyAny>]) -> PyResult<Vec<Lent>> {
    arrays.iter().map(Lent::new).collect()
}

/// `reference` gives the results for other inputs, or `None` if it refuses them.
#[pyfunction]
pub fn differences(
    inputs: Vec<Bound<'_, PyAny>>,
    actual: Vec<Bound<'_, PyAny>>,
    expected: Vec<Bound<'_, PyAny>>,
    reference: &Bound<'_, PyAny>,
) -> PyResult<Vec<Option<String>>> {
    let call = |nearby: &[Tensor]| -> PyResult<Option<Vec<Tensor>>> {
        let copy = |tensor: &Tensor| copied(reference.py(), tensor.as_ref().map_err(exception)?);
        let arrays = nearby.iter().map(copy).collect::<PyResult<Vec<_>>>()?;
        let Some(results) = reference.call1((arrays,))?.extract::<Option<Vec<_>>>()? else { return Ok(None) };
        let own = |lent: &Lent| Tensor::copy_of(lent.tensor()).map_err(exception);
        lend_all(&results)?.iter().map(own).collect::<PyResult<_>>().map(Some)
    };
    let mut raised = None;
    let call_until_raised = |nearby: &[Tensor]| match raised {
        None => call(nearby).map_err(|error| raised = Some(error)).ok().flatten(),
        Some(_) => None,
    };
    let lent = [lend_all(&inputs)?, lend_all(&actual)?, lend_all(&expected)?];
    let [inputs, actual, expected] = lent.each_ref().map(|lent| lent.iter().map(Lent::tensor).collect::<Vec<_>>());
    let found = depute::verify::differences(&inputs, &actual, &expected, call_until_raised);
    raised.map_or(Ok(found), Err)
}

#[pyfunction]
pub fn read_tensors(py: Python<'_>, path: PathBuf) -> PyResult<BTreeMap<String, Bound<'_, PyAny>>> {
    let named = depute::tensor_file::read(path).map_err(exception)?;
    named.into_iter().map(|(name, tensor)| Ok((name, copied(py, tensor.as_ref().map_err(exception)?)?))).collect()
}

#[pyfunction]
pub fn write_tensors(path: PathBuf, tensors: BTreeMap<String, Bound<'_, PyAny>>) -> PyResult<()> {
    let lent = tensors.values().map(Lent::new).collect::<PyResult<Vec<_>>>()?;
    let named: Vec<_> = tensors.keys().map(String::as_str).zip(lent.iter().map(Lent::tensor)).collect();
    depute::tensor_file::write(path, &named).map_err(exception)
}

#[pyfunction]
pub fn digest(array: &Bound<'_, PyAny>) -> PyResult<u128> {
    let lent = Lent::new(array)?;
    Ok(array.py().detach(|| xxhash_rust::xxh3::xxh3_128(lent.tensor().bytes)))
}
