use depute_cpu::CpuLoader;
use depute_runtime::Runtime;
#[cfg(feature = "lower")]
use {
    crate::{Error, Result},
    depute_lower::Backend,
    depute_runtime::Loader,
    std::sync::Arc,
};

/// The backends that targets can name, each with both its halves. The default holds the built-in ones.
#[derive(Clone)]
pub struct Backends {
    #[cfg(feature = "lower")]
    compilers: Vec<Arc<dyn Backend>>,
    pub(crate) runtime: Runtime,
}

impl Default for Backends {
    fn default() -> Self {
        let runtime = Runtime::new().with_backend(CpuLoader::default());
        #[cfg(feature = "cuda")]
        let runtime = runtime.with_backend(depute_cuda::CudaLoader::default());
        #[cfg(feature = "pte")]
        let runtime = runtime.with_backend(depute_xnnpack::Xnnpack::default());
        Backends {
            #[cfg(feature = "lower")]
            compilers: vec![
                #[cfg(feature = "cpu-compiler")]
                Arc::new(depute_cpu::CpuBackend::default()),
                #[cfg(feature = "cuda-compiler")]
                Arc::new(depute_cuda::CudaBackend::default()),
                #[cfg(feature = "pte")]
                Arc::new(depute_xnnpack::Xnnpack::default()),
            ],
            runtime,
        }
    }
}

impl Backends {
    /// A runtime that can load what any of them compiled.
    pub fn runtime(&self) -> &Runtime {
        &self.runtime
    }
}

#[cfg(feature = "lower")]
impl Backends {
    /// Adds a backend, in place of any earlier one of the same name.
    pub fn with(mut self, compiler: impl Backend + 'static, loader: impl Loader + 'static) -> Self {
        self.compilers.retain(|earlier| earlier.name() != compiler.name());
        self.compilers.push(Arc::new(compiler));
        Backends { runtime: self.runtime.with_backend(loader), ..self }
    }

    /// The backend of this name, in any case.
    pub fn get(&self, name: &str) -> Result<Arc<dyn Backend>> {
        self.compilers.iter().find(|backend| backend.name().eq_ignore_ascii_case(name.trim())).cloned().ok_or_else(
            || {
                let known: Vec<&str> = self.names().collect();
                Error::Usage(format!("unknown backend `{name}`; the backends are: {}", known.join(", ")))
            },
        )
    }

    /// Their names.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.compilers.iter().map(|backend| backend.name())
    }

    /// What a backend runs on here, or why it cannot run here.
    pub fn probe(&self, name: &str) -> Result<String> {
        let loader = self
            .runtime
            .loader(self.get(name)?.name())
            .ok_or_else(|| Error::Check("it has no loader of its name".into()))?;
        loader.probe().map_err(|cause| Error::Check(cause.to_string()))
    }
}
