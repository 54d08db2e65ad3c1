use crate::NodeView;

/// A result with this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a program could not be built, parsed or evaluated.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Arguments or values that PyTorch would refuse too.
    #[error("{0}")]
    Invalid(String),
    /// A legal use of an op that no kernel here handles.
    #[error("{0}")]
    Unsupported(String),
    /// Text that is not the text form.
    #[error("line {line}: {message}")]
    Parse {
        /// Counted from one.
        line: usize,
        /// What was expected there.
        message: String,
    },
    /// Every invariant that a program breaks.
    #[error("malformed program: {}", .0.join("; "))]
    Malformed(Vec<String>),
    /// A file that a program's weights are mapped from was written to.
    #[error("{} was overwritten while it was loaded; load it again", .0.display())]
    FileChanged(std::path::PathBuf),
    /// Another error, with the node that raised it.
    #[error("{node}: {cause}")]
    At {
        /// The node's name, op and source line.
        node: String,
        /// What went wrong there.
        cause: Box<Error>,
    },
}

impl Error {
    /// Names the node at which this error arose.
    pub fn at(self, node: NodeView<'_>) -> Self {
        Error::At { node: node.describe(), cause: Box::new(self) }
    }
}

/// Runs a plugin's code, and reports a panic in it as its error.
///
/// A hook that cannot return an error, and calls code in another language, unwinds with that code's boxed error.
#[doc(hidden)]
pub fn guarded<T, E: From<String>>(run: impl FnOnce() -> Result<T, E>) -> Result<T, E> {
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(run)).unwrap_or_else(|panic| {
        if let Some(error) = panic.downcast_ref::<Box<dyn std::error::Error + Send + Sync>>() {
            return Err(error.to_string().into());
        }
        let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        Err(format!("it panicked: {}", message.unwrap_or("no message")).into())
    })
}

macro_rules! invalid {
    ($($message:tt)*) => { $crate::Error::Invalid(format!($($message)*)) };
}

macro_rules! unsupported {
    ($($message:tt)*) => { $crate::Error::Unsupported(format!($($message)*)) };
}

macro_rules! ensure {
    ($condition:expr, $($message:tt)*) => {
        if !$condition {
            return Err($crate::Error::Invalid(format!($($message)*)));
        }
    };
}

pub(crate) use {ensure, invalid, unsupported};
