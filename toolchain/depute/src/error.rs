use std::path::{Path, PathBuf};

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// Any error of depute's.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A target or an option that makes no sense, whatever the model.
    #[error("{0}")]
    Usage(String),
    /// A check that was asked for did not hold.
    #[error("{0}")]
    Check(String),
    /// A file is not of a kind that is read.
    #[error("{0}")]
    Format(String),
    /// Another error, with the file that it concerns.
    #[error("{}: {cause}", path.display())]
    File {
        /// The file.
        path: PathBuf,
        /// What went wrong with it.
        cause: Box<Error>,
    },
    /// The system refused to read or write.
    #[error(transparent)]
    Io(#[from] std::io::Error),
    /// A program or a tensor is not a valid one.
    #[error(transparent)]
    Ir(#[from] depute_ir::Error),
    /// PyTorch's archive could not be read or written.
    #[cfg(feature = "pt2")]
    #[error(transparent)]
    Archive(#[from] depute_pt2::Error),
    /// Delegation failed.
    #[cfg(feature = "lower")]
    #[error(transparent)]
    Lower(#[from] depute_lower::Error),
    /// Sharding failed.
    #[cfg(feature = "sharding")]
    #[error(transparent)]
    Sharding(#[from] depute_sharding::Error),
    /// Loading or running failed.
    #[error(transparent)]
    Runtime(#[from] depute_runtime::Error),
    /// A language model has no room for more tokens. Its cache is as it was before the call that did not fit.
    #[error(
        "the cache is full: it holds {capacity} tokens, and {needed} are needed; export the model with a longer one"
    )]
    CacheFull {
        /// How many tokens it holds.
        capacity: usize,
        /// How many it would have had to.
        needed: usize,
    },
    /// A program cannot be written for ExecuTorch.
    #[cfg(feature = "pte")]
    #[error(transparent)]
    Pte(#[from] depute_pte::Error),
}

/// Runs `work`, and names `path` in its error.
pub(crate) fn about<T>(path: &Path, work: impl FnOnce() -> Result<T>) -> Result<T> {
    work().map_err(|cause| Error::File { path: path.to_owned(), cause: Box::new(cause) })
}
