pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a program cannot be a `.pte` file.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Ops that ExecuTorch's runtime lacks, each with where it is used.
    #[error("ExecuTorch's runtime has no kernel for:\n  {}", .0.join("\n  "))]
    MissingKernels(Vec<String>),
    /// A size can grow without limit, and the runtime plans all its memory beforehand.
    #[error(
        "{place} has the size {size}, which has no upper bound, and ExecuTorch plans its memory beforehand. \
         Export with `Dim(\"name\", max=N)`, or for a size that depends on data add `torch._check(size <= N)`"
    )]
    Unbounded {
        /// The input or the node.
        place: String,
        /// Its formula.
        size: String,
    },
    /// A delegate's backend compiles for depute's own runtime.
    #[error("{delegate} is for the backend `{backend}`, which ExecuTorch cannot load; lower the export to `xnnpack`")]
    ForeignDelegate {
        /// The delegate's name.
        delegate: String,
        /// The backend's name.
        backend: String,
    },
    /// Anything else that the format cannot hold.
    #[error("a .pte cannot hold {0}")]
    Unsupported(String),
    /// The program or its weights are at fault.
    #[error(transparent)]
    Program(#[from] depute_ir::Error),
    /// Writing failed.
    #[error(transparent)]
    Io(#[from] std::io::Error),
}
