//! Backends in shared libraries.

use std::path::Path;

use depute_abi::Plugin;

use crate::{Backends, Error, Result};

impl Backends {
    /// Adds the backend in a shared library, in place of any earlier one of the same name. It is never unloaded.
    /// # Safety
    /// It runs the library's code, which must keep to `depute.h`, as that of [`export_plugin!`] does.
    pub unsafe fn with_plugin(self, library: impl AsRef<Path>) -> Result<Backends> {
        // SAFETY: the caller answers for the library.
        let plugin = unsafe { Plugin::open(library.as_ref()) }.map_err(|error| Error::Format(error.to_string()))?;
        #[cfg(feature = "lower")]
        return Ok(self.with(plugin.clone(), plugin));
        #[cfg(not(feature = "lower"))]
        Ok(Backends { runtime: self.runtime.with_backend(plugin) })
    }
}

/// Makes a `cdylib` crate a plugin that `depute --plugin LIBRARY` can load, whichever compiler built either.
///
/// It takes expressions for the [`Backend`](crate::Backend) and its [`Loader`](crate::runtime::Loader).
#[cfg(feature = "lower")]
#[macro_export]
macro_rules! export_plugin {
    ($backend:expr, $loader:expr $(,)?) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn depute_plugin_entry(
            host: *const $crate::abi::types::DeputeHost,
        ) -> *const $crate::abi::types::DeputePlugin {
            let make = || ($backend, $loader);
            // SAFETY: only a host calls this, with its table.
            unsafe { $crate::abi::guest::enter(host, make) }
        }
    };
}
