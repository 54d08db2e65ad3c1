//! The CUDA backend. Compiling needs no GPU and no toolkit, and NVIDIA's libraries are opened only to run.
//!
//! - `compile` turns a region into CUDA C and a launch plan, both for symbolic sizes.
//! - `plan` defines that plan, which is what an artifact holds.
//! - `run` compiles the C for the device at hand, and queues the plan's launches.
//! - `api` binds the driver, NVRTC, cuBLASLt and cuDNN.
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
use depute_runtime::{Address, BackendError, Device, Executable, Loader};

use api::LibrarySearch;
#[cfg(feature = "compile")]
pub use compile::CudaBackend;
pub use error::Error;
use error::Result;
#[doc(hidden)]
pub use run::{Caller, DeviceTensor};
use run::{Compiler, Gpu};

const NAME: &str = "cuda";

/// Runs what [`CudaBackend`] compiled, on one GPU. Clones share that GPU and the weights on it.
#[derive(Clone)]
pub struct CudaLoader {
    search: LibrarySearch,
    cache: Option<PathBuf>,
    /// The index of the GPU, as it was given.
    device: Result<usize, String>,
    gpu: Arc<OnceBox<Arc<Gpu>>>,
}

impl Default for CudaLoader {
    /// Looks for libraries in `DEPUTE_CUDA_PATH` and then in the usual places, and caches in the user's cache folder.
    /// The GPU is the one that `DEPUTE_CUDA_DEVICE` numbers, or else the first.
    fn default() -> CudaLoader {
        let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let user = || {
            variable("XDG_CACHE_HOME")
                .or_else(|| variable("LOCALAPPDATA"))
                .or_else(|| Some(variable("HOME")?.join(".cache")))
        };
        let cache = variable("DEPUTE_CACHE_DIR").or_else(|| Some(user()?.join("depute")));
        let device = variable("DEPUTE_CUDA_DEVICE").map_or(Ok(0), |index| {
            let index = index.to_string_lossy();
            index.trim().parse().map_err(|_| format!("DEPUTE_CUDA_DEVICE must be a GPU's index, not `{index}`"))
        });
        CudaLoader { search: LibrarySearch::Usual(Vec::new()), cache, device, gpu: Arc::default() }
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

    /// Runs on the GPU of this index among the visible ones, which is PyTorch's `cuda:INDEX`.
    pub fn with_device(self, index: usize) -> CudaLoader {
        CudaLoader { device: Ok(index), gpu: Arc::default(), ..self }
    }

    /// The index of its GPU.
    pub fn device_index(&self) -> Result<usize> {
        self.device.clone().map_err(Error::Unusable)
    }

    /// Compiles CUDA C for a compute capability such as 90, and fills the cache. It needs NVRTC, but no GPU.
    pub fn precompile(&self, source: &str, capability: u32) -> Result<Vec<u8>> {
        self.compiler(capability)?.image(source)
    }

    /// What the assembler says of each kernel's registers, spills and shared memory.
    #[doc(hidden)]
    pub fn report(&self, source: &str, capability: u32) -> Result<String> {
        self.compiler(capability)?.report(source)
    }

    /// Its GPU, for kernels that take their tensors there.
    #[doc(hidden)]
    pub fn device(&self) -> Result<Arc<dyn Device>> {
        Ok(self.gpu()?.clone())
    }

    /// For one call whose inputs are on the GPU wherever they have an address.
    ///
    /// # Safety
    /// `stream` must be a live stream of the GPU's primary context, or a default one. Each address must hold its dense
    /// tensor from the end of that stream's work until the call has ended.
    #[doc(hidden)]
    pub unsafe fn caller(&self, stream: usize, inputs: Vec<Option<Address>>) -> Result<Caller> {
        Ok(Caller::new(self.gpu()?.clone(), stream, inputs))
    }

    fn compiler(&self, capability: u32) -> Result<Compiler> {
        Compiler::open(&self.search, api::NEWEST_RELEASE, capability, self.cache.clone())
    }

    fn gpu(&self) -> Result<&Arc<Gpu>> {
        api::check_not_forked()?;
        let open = || Gpu::open(&self.search, self.device_index()?, self.cache.clone());
        self.gpu.get_or_try_init(|| open().map(Arc::new).map(Box::new))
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
        Ok(self.gpu()?.probe()?)
    }
}
