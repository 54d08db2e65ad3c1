pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an archive could not be read or written.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The file is no exported program at all.
    #[error("not a .pt2 archive: {0}")]
    Foreign(String),
    /// The archive is cut short or contradicts itself.
    #[error("damaged .pt2 archive: {0}")]
    Damaged(String),
    /// The archive is sound, but holds something that cannot be represented.
    #[error("{0}")]
    Unsupported(String),
    /// Writing failed.
    #[error(transparent)]
    Io(std::io::Error),
    /// The program is not a valid one.
    #[error(transparent)]
    Program(#[from] depute_ir::Error),
    /// Another error, with the node that raised it.
    #[error("{node}: {cause}")]
    At {
        /// The node's name, op and source line.
        node: String,
        /// What went wrong there.
        cause: Box<Error>,
    },
}

macro_rules! damaged {
    ($($message:tt)*) => { $crate::Error::Damaged(format!($($message)*)) };
}

macro_rules! unsupported {
    ($($message:tt)*) => { $crate::Error::Unsupported(format!($($message)*)) };
}

pub(crate) use {damaged, unsupported};
