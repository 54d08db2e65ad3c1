//! The CUDA backend. Compiling needs no GPU and no toolkit, and NVIDIA's libraries are opened only to run.
//!
//! - `compile` turns a region into CUDA C and a launch plan, both for symbolic sizes.
//! - `plan` defines that plan, which is what an artifact holds.
//! - `run` compiles the C for the device at hand, and queues the plan's launches.
//! - `api` binds the driver, NVRTC and cuBLASLt.
//!
//! Without the feature `compile`, which is on by default, the crate only runs artifacts.

mod api;
#[cfg(feature = "compile")]
mod compile;
mod error;
mod plan;
mod run;

use std::path::PathBuf;
use std::sync::Arc;

use depute_ir::Delegate;
use depute_ir::once::OnceBox;
use depute_runtime::{BackendError, Executable, Loader};

use api::LibrarySearch;
#[cfg(feature = "compile")]
pub use compile::CudaBackend;
pub use error::Error;
use error::Result;
use run::Gpu;

const NAME: &str = "cuda";

/// Runs what [`CudaBackend`] compiled, on the first visible GPU. Clones share that GPU and the weights on it.
#[derive(Clone)]
pub struct CudaLoader {
    search: LibrarySearch,
    cache: Option<PathBuf>,
    gpu: Arc<OnceBox<Arc<Gpu>>>,
}

impl Default for CudaLoader {
    /// Looks for libraries in `DEPUTE_CUDA_PATH` and then in the usual places, and caches in the user's cache folder.
    fn default() -> CudaLoader {
        let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let user = || {
            variable("XDG_CACHE_HOME")
                .or_else(|| variable("LOCALAPPDATA"))
                .or_else(|| Some(variable("HOME")?.join(".cache")))
        };
        let cache = variable("DEPUTE_CACHE_DIR").or_else(|| Some(user()?.join("depute")));
        CudaLoader { search: LibrarySearch::Usual(Vec::new()), cache, gpu: Arc::default() }
    }
}

impl CudaLoader {
    /// Takes NVIDIA's libraries from these folders and no others.
    pub fn only_in(self, folders: Vec<PathBuf>) -> CudaLoader {
        CudaLoader { search: LibrarySearch::Only(folders), gpu: Arc::default(), ..self }
    }

    /// Also looks in a Python environment's `site-packages`, where PyTorch's wheels put the libraries.
    #[doc(hidden)]
    pub fn with_site_packages(self, folders: Vec<PathBuf>) -> CudaLoader {
        CudaLoader { search: LibrarySearch::Usual(folders), gpu: Arc::default(), ..self }
    }

    /// Keeps compiled kernels in this folder, or nowhere.
    pub fn with_cache(self, cache: Option<PathBuf>) -> CudaLoader {
        CudaLoader { cache, gpu: Arc::default(), ..self }
    }

    /// Compiles CUDA C for a compute capability such as 90, and fills the cache. It needs NVRTC, but no GPU.
    pub fn precompile(&self, source: &str, capability: u32) -> Result<Vec<u8>> {
        run::Compiler::new(api::Nvrtc::open(&self.search, api::NEWEST_RELEASE)?, capability, self.cache.clone())?
            .image(source)
    }

    fn gpu(&self) -> Result<&Arc<Gpu>> {
        api::check_not_forked()?;
        self.gpu.get_or_try_init(|| Gpu::open(&self.search, self.cache.clone()).map(Arc::new).map(Box::new))
    }
}

impl Loader for CudaLoader {
    fn name(&self) -> &str {
        NAME
    }

    fn load(&self, delegate: &Delegate) -> Result<Box<dyn Executable>, BackendError> {
        delegate.compiled.check_version(plan::BLOB_VERSION)?;
        Ok(Box::new(run::load(self.gpu()?, delegate)?))
    }

    fn probe(&self) -> Result<String, BackendError> {
        Ok(self.gpu()?.description.clone())
    }
}
