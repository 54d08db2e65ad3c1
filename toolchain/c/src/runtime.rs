//! The backends that artifacts may use.

use std::ffi::c_char;
use std::path::Path;
use std::sync::{Mutex, PoisonError};

use depute_abi::Plugin;
use depute_cpu::CpuLoader;
use depute_runtime::Runtime;

use crate::status::{DeputeStatus, Failure, Result, create, free, given, given_text, report};

/// The CPU backend and some plugins. Any thread may use it.
pub struct DeputeRuntime(Mutex<Runtime>);

fn with_cpu() -> Runtime {
    Runtime::new().with_backend(CpuLoader::default())
}

/// # Safety
/// The handle is null, which stands for the CPU alone, or is live.
pub unsafe fn backends_of(runtime: *const DeputeRuntime) -> Runtime {
    // SAFETY: the caller answers for the handle.
    unsafe { runtime.as_ref() }
        .map_or_else(with_cpu, |own| own.0.lock().unwrap_or_else(PoisonError::into_inner).clone())
}

/// # Safety
/// The pointer is null, or a string that lasts for `'a`.
pub unsafe fn given_path<'a>(path: *const c_char) -> Result<&'a Path> {
    // SAFETY: the caller answers for the pointer.
    let text = unsafe { given_text(path, "path") }?;
    #[cfg(unix)]
    return Ok(Path::new(<std::ffi::OsStr as std::os::unix::ffi::OsStrExt>::from_bytes(text.to_bytes())));
    #[cfg(not(unix))]
    text.to_str().map(Path::new).map_err(|_| crate::status::wrong_argument("`path` is not UTF-8".into()))
}

/// Makes a runtime with the CPU backend. Only a program that loads plugins needs one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn depute_runtime_new(runtime: *mut *mut DeputeRuntime) -> DeputeStatus {
    // SAFETY: the caller answers for the pointer.
    unsafe { create(runtime, "runtime", || Ok(DeputeRuntime(Mutex::new(with_cpu())))) }
}

/// Adds the backend in a shared library, and so runs its code. The library is never unloaded.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn depute_runtime_load_plugin(runtime: *mut DeputeRuntime, path: *const c_char) -> DeputeStatus {
    report(|| {
        // SAFETY: the caller answers for the pointers and the library.
        let (runtime, plugin) = unsafe { (given(runtime, "runtime")?, Plugin::open(given_path(path)?)) };
        let plugin = plugin.map_err(|error| Failure(DeputeStatus::Backend, error.to_string()))?;
        let mut backends = runtime.0.lock().unwrap_or_else(PoisonError::into_inner);
        *backends = backends.clone().with_backend(plugin);
        Ok(())
    })
}

/// Frees a runtime. Its modules go on working.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn depute_runtime_free(runtime: *mut DeputeRuntime) {
    // SAFETY: the caller answers for the handle.
    unsafe { free(runtime) }
}
