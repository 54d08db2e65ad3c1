pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// Why the CUDA backend could not load or run a delegate.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The driver, a device or NVRTC is missing or too old.
    #[error("{0}")]
    Unusable(String),
    /// The GPU's memory is full.
    #[error("the GPU is out of memory: it could not allocate {0} more bytes")]
    OutOfMemory(usize),
    /// A call of one of NVIDIA's libraries failed.
    #[error("{function} failed: {cause}")]
    Call {
        /// Which one.
        function: &'static str,
        /// In NVIDIA's words.
        cause: String,
    },
    /// The program failed, or the delegate is not what this backend compiles.
    #[error(transparent)]
    Program(#[from] depute_ir::Error),
    /// The delegate could not be decoded.
    #[error(transparent)]
    Artifact(#[from] depute_runtime::Error),
}

pub(crate) fn malformed(what: &str) -> Error {
    depute_ir::Error::Invalid(format!("the launch plan is malformed: {what}")).into()
}
