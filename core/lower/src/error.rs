use crate::PluginError;

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call of [`to_backend`](crate::to_backend()) failed. The program that it was given is untouched.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The partitioner gave up or panicked.
    #[error("the partitioner for `{backend}` failed: {cause}")]
    Partitioner {
        /// The name of its backend.
        backend: String,
        /// Its own error.
        cause: PluginError,
    },
    /// The partitioner tagged something that it was not offered.
    #[error("the partitioner for `{backend}` tagged {node}, which {problem}")]
    BadTag {
        /// The name of its backend.
        backend: String,
        /// The node.
        node: String,
        /// Why it cannot be tagged.
        problem: &'static str,
    },
    /// The backend could not compile a region that it had claimed, or panicked.
    #[error("`{backend}` failed to compile {region}: {cause}")]
    Compile {
        /// Its name.
        backend: String,
        /// The op or group that fails on its own, with its source line, or else the region.
        region: String,
        /// Its own error.
        cause: PluginError,
    },
    /// A pass gave a malformed program.
    #[error(transparent)]
    Program(#[from] depute_ir::Error),
    /// The backend's own passes failed, or gave a graph that cannot stand for the one that they got.
    #[error("the passes of `{backend}` failed: {cause}")]
    Passes {
        /// Its name.
        backend: String,
        /// What went wrong.
        cause: PluginError,
    },
}
