//! Opens a plugin's library, and checks its table.

#[cfg(feature = "compile")]
mod backend;
mod functions;
mod graph;
mod loader;
mod output;
mod quantized;

use std::ffi::c_char;
use std::mem::{MaybeUninit, offset_of};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use depute_runtime::BackendError;

use crate::convert::text;
use crate::types::{DEPUTE_PLUGIN_VERSION, DeputePlugin, DeputePluginEntry};

/// Why a library is no plugin.
#[derive(Debug, thiserror::Error)]
#[error("the plugin {}: {cause}", path.display())]
#[non_exhaustive]
pub struct Error {
    path: PathBuf,
    cause: String,
}

/// Both halves of a backend in a shared library.
#[derive(Clone)]
pub struct Plugin {
    name: Arc<str>,
    table: Arc<DeputePlugin>,
}

// SAFETY: the table's name is not read again, and its hooks may be called on any thread.
unsafe impl Send for DeputePlugin {}
// SAFETY: likewise.
unsafe impl Sync for DeputePlugin {}

impl Plugin {
    /// Loads the library at this path for good, since threads of its own may outlive any use of it. The system's
    /// search path is not consulted.
    /// # Safety
    /// It runs the library's code, which must keep to `depute.h`.
    pub unsafe fn open(path: &Path) -> Result<Plugin, Error> {
        let open = || {
            let file = path.canonicalize()?;
            // SAFETY: the caller answers for the library, and so for the type of its entry.
            unsafe {
                let library = std::mem::ManuallyDrop::new(libloading::Library::new(file)?);
                let entry = library.get::<DeputePluginEntry>(b"depute_plugin_entry");
                Plugin::enter(*entry.map_err(|_| "it has no function `depute_plugin_entry`")?)
            }
        };
        open().map_err(|cause| Error { path: path.to_owned(), cause: cause.to_string() })
    }

    /// A plugin that is linked into this program.
    /// # Safety
    /// As for [`open`](Self::open).
    pub unsafe fn enter(entry: DeputePluginEntry) -> Result<Plugin, BackendError> {
        // SAFETY: the caller answers for the entry. A table of any version starts with that number, and one of this
        // version is as long as it says. All zeros is a valid table.
        let table = unsafe {
            let given = entry(&functions::HOST);
            if given.is_null() {
                return Err("its entry gave no table".into());
            }
            let version = given.cast::<u32>().read();
            if version != DEPUTE_PLUGIN_VERSION {
                let known = DEPUTE_PLUGIN_VERSION;
                return Err(format!("it has interface version {version}, and this depute has version {known}").into());
            }
            let size = given.byte_add(offset_of!(DeputePlugin, size)).cast::<usize>().read();
            let mut table = MaybeUninit::<DeputePlugin>::zeroed();
            let whole_fields = size.min(size_of::<DeputePlugin>()) / size_of::<usize>();
            given.cast::<usize>().copy_to_nonoverlapping(table.as_mut_ptr().cast(), whole_fields);
            table.assume_init()
        };
        if table.load.is_none() || table.run.is_none() {
            return Err("its table lacks `size`, `load` or `run`".into());
        }
        // SAFETY: the caller answers for the table.
        let name = unsafe { text(table.name) }.unwrap_or_default();
        let is_allowed = |letter: char| matches!(letter, 'a'..='z' | '0'..='9' | '-' | '_');
        if name.is_empty() || !name.chars().all(is_allowed) {
            return Err(format!("its name `{name}` must be lower-case letters, digits, `-` and `_`").into());
        }
        Ok(Plugin { name: name.into(), table: Arc::new(table) })
    }
}

/// What a hook has answered.
/// # Safety
/// It is what a hook has just given.
unsafe fn outcome(message: *const c_char) -> Result<(), BackendError> {
    // SAFETY: a hook gives null or a string.
    unsafe { text(message) }.map_or(Ok(()), |message| Err(message.into()))
}
