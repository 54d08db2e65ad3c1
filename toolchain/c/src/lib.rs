//! `libdepute`: the runtime and the CPU's kernels, for C and C++. `include/depute.h` is generated from this crate.
#![allow(clippy::missing_safety_doc, reason = "the header's preamble states one contract for all the functions")]

mod module;
mod runtime;
mod session;
mod status;

/// The library's version, such as `0.1.0`.
#[unsafe(no_mangle)]
pub extern "C" fn depute_version() -> *const std::ffi::c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}
