use std::ffi::{c_char, c_void};

/// The type of a tensor's elements.
#[repr(C)]
#[derive(Clone, Copy)]
#[allow(missing_docs, reason = "the names say it all")]
pub enum DeputeDtype {
    /// One byte, which is 0 or 1.
    Bool = 1,
    U8 = 2,
    I8 = 3,
    I16 = 4,
    I32 = 5,
    I64 = 6,
    F16 = 7,
    Bf16 = 8,
    F32 = 9,
    F64 = 10,
    U16 = 11,
    U32 = 12,
    U64 = 13,
}

/// A size that is known only at run time.
pub const DEPUTE_DYNAMIC: i64 = -1;

/// What is known of a tensor before it is computed.
#[repr(C)]
pub struct DeputeTensorType {
    /// The name of the node or the input that gives it.
    pub name: *const c_char,
    /// A `DeputeDtype`.
    pub dtype: u32,
    /// The number of dims.
    pub rank: usize,
    /// Each is a size, or `DEPUTE_DYNAMIC`.
    pub shape: *const i64,
}

/// A dense tensor in row-major order. It owns nothing.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct DeputeTensor {
    /// A `DeputeDtype`.
    pub dtype: u32,
    /// The number of dims.
    pub rank: usize,
    /// It may be null if there are no dims.
    pub shape: *const usize,
    /// Aligned for its dtype. It may be null if there are no bytes.
    pub data: *mut c_void,
    /// The number of elements times the size of one.
    pub bytes: usize,
}
