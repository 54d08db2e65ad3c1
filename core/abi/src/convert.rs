//! Between Rust's values and the C types.

use std::any::Any;
use std::borrow::Cow;
use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char};

use depute_ir::{DType, TensorMut, TensorRef, TensorType};

use crate::types::{DEPUTE_DYNAMIC, DeputeDtype, DeputeTensor, DeputeTensorType};

const DTYPES: [(DType, DeputeDtype); 13] = [
    (DType::Bool, DeputeDtype::Bool),
    (DType::U8, DeputeDtype::U8),
    (DType::I8, DeputeDtype::I8),
    (DType::I16, DeputeDtype::I16),
    (DType::I32, DeputeDtype::I32),
    (DType::I64, DeputeDtype::I64),
    (DType::F16, DeputeDtype::F16),
    (DType::BF16, DeputeDtype::Bf16),
    (DType::F32, DeputeDtype::F32),
    (DType::F64, DeputeDtype::F64),
    (DType::U16, DeputeDtype::U16),
    (DType::U32, DeputeDtype::U32),
    (DType::U64, DeputeDtype::U64),
];
const MOST_DIMS: usize = 64;

/// Zero, which no dtype has, for one that the header lacks.
pub(crate) fn code_of(dtype: DType) -> u32 {
    DTYPES.iter().find(|(own, _)| *own == dtype).map_or(0, |(_, code)| *code as u32)
}

/// A C array. A null one is empty.
/// # Safety
/// Unless `first` is null, `count` items must be readable for `'a`.
pub unsafe fn items<'a, T>(first: *const T, count: usize) -> &'a [T] {
    // SAFETY: the caller answers for the pointer.
    if first.is_null() || count == 0 { &[] } else { unsafe { std::slice::from_raw_parts(first, count) } }
}

/// A C string, unless it is null.
/// # Safety
/// It must be null or end with a zero, and be readable for `'a`.
pub unsafe fn text<'a>(first: *const c_char) -> Option<Cow<'a, str>> {
    // SAFETY: the caller answers for the pointer.
    (!first.is_null()).then(|| unsafe { CStr::from_ptr(first) }.to_string_lossy())
}

pub(crate) fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', "\u{fffd}")).unwrap_or_default()
}

/// Owns what has been handed out as pointers. They stay valid until it is dropped or cleared.
#[derive(Default)]
pub struct Arena(RefCell<Vec<Box<dyn Any>>>);

impl Arena {
    /// The first of these, which are kept.
    pub fn list<T: 'static>(&self, items: impl IntoIterator<Item = T>) -> *const T {
        let items = Vec::from_iter(items);
        let first = items.as_ptr();
        self.0.borrow_mut().push(Box::new(items));
        first
    }

    /// A value that is kept.
    pub fn one<T: 'static>(&self, value: T) -> *const T {
        self.list([value])
    }

    /// A copy that ends with a zero.
    pub fn text(&self, text: &str) -> *const c_char {
        self.list(c_string(text).into_bytes_with_nul()).cast()
    }

    /// A type, with its name and its shape kept.
    pub fn tensor_type(&self, name: &str, tensor: &TensorType) -> DeputeTensorType {
        let shape = self.list(tensor.shape.iter().map(|size| size.as_const().unwrap_or(DEPUTE_DYNAMIC)));
        DeputeTensorType { name: self.text(name), dtype: code_of(tensor.dtype), rank: tensor.rank(), shape }
    }

    /// Frees everything.
    pub fn clear(&mut self) {
        self.0.get_mut().clear();
    }
}

impl From<TensorRef<'_>> for DeputeTensor {
    fn from(TensorRef { dtype, shape, bytes }: TensorRef<'_>) -> DeputeTensor {
        let data = bytes.as_ptr().cast_mut().cast();
        DeputeTensor { dtype: code_of(dtype), rank: shape.len(), shape: shape.as_ptr(), data, bytes: bytes.len() }
    }
}

impl From<&mut TensorMut<'_>> for DeputeTensor {
    fn from(tensor: &mut TensorMut<'_>) -> DeputeTensor {
        let described = DeputeTensor::from(tensor.as_ref());
        DeputeTensor { data: tensor.bytes.as_mut_ptr().cast(), ..described }
    }
}

impl DeputeTensor {
    /// It fails for what no tensor can be. Whether the bytes fit the shape is left to whoever reads them.
    /// # Safety
    /// Its pointers must be null or readable for `'a`, as far as its counts say.
    pub unsafe fn borrow<'a>(&self) -> Result<TensorRef<'a>, String> {
        let known = DTYPES.iter().find(|(_, code)| *code as u32 == self.dtype);
        let (dtype, _) = *known.ok_or_else(|| format!("{} is no DeputeDtype", self.dtype))?;
        if self.rank > MOST_DIMS {
            return Err(format!("it has {} dims, and the limit is {MOST_DIMS}", self.rank));
        }
        if self.rank > 0 && self.shape.is_null() {
            return Err("its shape is null".into());
        }
        if self.bytes > 0 && self.data.is_null() {
            return Err("its data is null".into());
        }
        if isize::try_from(self.bytes).is_err() {
            return Err(format!("no buffer has {} bytes", self.bytes));
        }
        // SAFETY: the caller answers for the pointers.
        Ok(unsafe {
            TensorRef { dtype, shape: items(self.shape, self.rank), bytes: items(self.data.cast(), self.bytes) }
        })
    }

    /// # Safety
    /// As for [`borrow`](Self::borrow), and nothing else may use its data for `'a`.
    #[cfg(feature = "compile")]
    pub(crate) unsafe fn borrow_mut<'a>(&self) -> Result<TensorMut<'a>, String> {
        // SAFETY: the caller answers for the pointers, and depute's own are never null.
        unsafe {
            let TensorRef { dtype, shape, .. } = self.borrow()?;
            Ok(TensorMut { dtype, shape, bytes: std::slice::from_raw_parts_mut(self.data.cast(), self.bytes) })
        }
    }
}
