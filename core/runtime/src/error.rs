use crate::BackendError;

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a program could not be loaded or run.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The inputs do not fit the program. The session is as it was.
    #[error("{0}")]
    Input(String),
    /// The caller [stopped](crate::Session::set_interrupt) the call. The session is as it was.
    #[error("the call was interrupted")]
    Interrupted,
    /// An earlier call failed in such a way that the session's state could not be put back.
    #[error("the session's state is incomplete and needs a reset, after this failure: {0}")]
    StateLost(String),
    /// The bytes are no artifact, or not a whole one.
    #[error("damaged artifact: {0}")]
    Damaged(String),
    /// The artifact is from a later release.
    #[error("the artifact has format version {found}, and this release reads up to {known}; upgrade depute")]
    TooNew {
        /// The artifact's version.
        found: u32,
        /// The latest version that is read.
        known: u32,
    },
    /// Ops that nothing can run, each with where it is used.
    #[error(
        "no kernel for:\n  {}\nDecompose such ops before saving the export (`program.run_decompositions()`), \
         lower to a backend that claims them, or register a kernel with `Runtime::with_kernel`.",
        .0.join("\n  ")
    )]
    UnknownOps(Vec<String>),
    /// A delegate's backend is not registered.
    #[error("{delegate} needs the backend `{backend}`, which this runtime does not have")]
    MissingBackend {
        /// The delegate's name.
        delegate: String,
        /// The backend's name.
        backend: String,
    },
    /// A delegate or a registered kernel failed.
    #[error("{what}: {cause}")]
    Plugin {
        /// Which one.
        what: String,
        /// Its own error.
        cause: BackendError,
    },
    /// The program failed, for instance on an index that is out of range.
    #[error(transparent)]
    Program(#[from] depute_ir::Error),
    /// Writing failed.
    #[error(transparent)]
    Io(#[from] std::io::Error),
    /// The artifact has a known format version, but holds something that a later release added to it.
    #[error("the artifact holds {0}, from a later release; upgrade depute")]
    NeedsUpgrade(String),
    /// Programs cannot be the methods of one [`Package`](crate::Package).
    #[error("{0}")]
    Methods(String),
}
