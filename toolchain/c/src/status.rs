//! Errors, and the checks of every function's pointers.

use std::cell::RefCell;
use std::ffi::{CStr, c_char};

use depute_abi::Arena;
use depute_ir::guarded;
use depute_runtime::Error;

/// How a call ended. Later releases may add codes.
#[repr(C)]
#[derive(Clone, Copy)]
pub enum DeputeStatus {
    /// It worked.
    Ok = 0,
    /// A null pointer, or a position or a count that is out of range.
    Argument = 1,
    /// The tensors or the names do not fit the model.
    Input = 2,
    /// A file could not be read.
    Io = 3,
    /// The bytes are no artifact, or not a whole one.
    Damaged = 4,
    /// The artifact needs a later release, a plugin or a kernel that is not here.
    Unsupported = 5,
    /// A plugin could not be loaded, or a delegate failed.
    Backend = 6,
    /// The model failed, for instance on an index that is out of range.
    Failed = 7,
    /// An earlier failure left the state incomplete. Reset the session.
    StateLost = 8,
    /// Another thread is using the session.
    Busy = 9,
    /// The model has run, but a buffer is too small for its output. `depute_session_output` has the outputs.
    BufferTooSmall = 10,
    /// A fault of depute's own.
    Internal = 11,
}

pub struct Failure(pub DeputeStatus, pub String);

pub type Result<T> = std::result::Result<T, Failure>;

/// What a panic becomes.
impl From<String> for Failure {
    fn from(message: String) -> Failure {
        Failure(DeputeStatus::Internal, message)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Failure {
        let status = match error {
            Error::Input(_) => DeputeStatus::Input,
            Error::Io(_) => DeputeStatus::Io,
            Error::Damaged(_) => DeputeStatus::Damaged,
            Error::TooNew { .. } | Error::NeedsUpgrade(_) => DeputeStatus::Unsupported,
            Error::UnknownOps(_) | Error::MissingBackend { .. } => DeputeStatus::Unsupported,
            Error::Plugin { .. } => DeputeStatus::Backend,
            Error::StateLost(_) => DeputeStatus::StateLost,
            _ => DeputeStatus::Failed,
        };
        Failure(status, error.to_string())
    }
}

thread_local! {
    static LAST_ERROR: RefCell<(Arena, *const c_char)> = RefCell::new((Arena::default(), c"".as_ptr()));
}

/// The message of this thread's latest failure, in UTF-8. It is never null, and lasts until the next failure.
#[unsafe(no_mangle)]
pub extern "C" fn depute_last_error() -> *const c_char {
    LAST_ERROR.try_with(|last| last.borrow().1).unwrap_or(c"".as_ptr())
}

/// Runs the body of a function. No panic leaves it.
pub fn report(body: impl FnOnce() -> Result<()>) -> DeputeStatus {
    let Err(Failure(status, message)) = guarded(body) else { return DeputeStatus::Ok };
    let arena = Arena::default();
    let text = arena.text(&message);
    // A thread that is ending has nowhere to keep it.
    let _ = LAST_ERROR.try_with(|last| last.replace((arena, text)));
    status
}

pub fn wrong_argument(message: String) -> Failure {
    Failure(DeputeStatus::Argument, message)
}

fn is_null(name: &str) -> Failure {
    wrong_argument(format!("`{name}` is null"))
}

/// # Safety
/// The pointer is null, or valid for `'a`.
pub unsafe fn given<'a, T>(pointer: *const T, name: &str) -> Result<&'a T> {
    // SAFETY: the caller answers for the pointer.
    unsafe { pointer.as_ref() }.ok_or_else(|| is_null(name))
}

/// # Safety
/// The pointer is null, or `count` items are readable for `'a`.
pub unsafe fn given_list<'a, T>(first: *const T, count: usize, name: &str) -> Result<&'a [T]> {
    if first.is_null() && count > 0 {
        return Err(is_null(name));
    }
    if std::alloc::Layout::array::<T>(count).is_err() {
        return Err(wrong_argument(format!("`{name}` cannot have {count} items")));
    }
    // SAFETY: the caller answers for the pointer.
    Ok(unsafe { depute_abi::items(first, count) })
}

/// # Safety
/// The pointer is null, or a string that lasts for `'a`.
pub unsafe fn given_text<'a>(first: *const c_char, name: &str) -> Result<&'a CStr> {
    // SAFETY: the caller answers for the pointer.
    if first.is_null() { Err(is_null(name)) } else { Ok(unsafe { CStr::from_ptr(first) }) }
}

/// # Safety
/// The pointer is null or writable.
pub unsafe fn give<T>(to: *mut T, name: &str, value: T) -> Result<()> {
    if to.is_null() {
        return Err(is_null(name));
    }
    // SAFETY: the caller answers for the pointer.
    unsafe { to.write(value) };
    Ok(())
}

/// Gives the caller a new handle, or null if it cannot be made.
/// # Safety
/// The pointer is null or writable.
pub unsafe fn create<T>(to: *mut *mut T, name: &str, make: impl FnOnce() -> Result<T>) -> DeputeStatus {
    // SAFETY: the caller answers for the pointer.
    report(|| unsafe {
        give(to, name, std::ptr::null_mut())?;
        give(to, name, Box::into_raw(Box::new(make()?)))
    })
}

/// # Safety
/// The handle is null, or is from [`create`] and is not used again.
pub unsafe fn free<T>(handle: *mut T) {
    report(|| {
        // SAFETY: the caller answers for the handle.
        drop((!handle.is_null()).then(|| unsafe { Box::from_raw(handle) }));
        Ok(())
    });
}
