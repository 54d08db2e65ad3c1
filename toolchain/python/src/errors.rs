//! depute's errors as the classes of `depute.errors`.

use std::cell::RefCell;

use depute::{Error, ir, lower, pt2, runtime};
use pyo3::exceptions::PyException;
use pyo3::prelude::*;

thread_local! {
    /// The latest exception of a Python plugin or signal handler. It crosses Rust as text, and then comes back as the
    /// error or as its cause.
    static RAISED: RefCell<Option<PyErr>> = const { RefCell::new(None) };
}

/// Runs a plugin's Python code.
pub fn calling<T>(work: impl FnOnce(Python<'_>) -> PyResult<T>) -> Result<T, lower::PluginError> {
    Python::attach(|py| {
        work(py).map_err(|error| {
            let text = error.to_string();
            RAISED.set(Some(error));
            text.into()
        })
    })
}

/// For the hooks that cannot fail. Their callers catch the unwinding, and report it as that plugin's error.
pub fn calling_or_unwind<T>(work: impl FnOnce(Python<'_>) -> PyResult<T>) -> T {
    calling(work).unwrap_or_else(|error| std::panic::resume_unwind(Box::new(error)))
}

/// Runs the handlers of the signals that have come, and says whether one raised, as Ctrl-C's does.
pub fn is_interrupted() -> bool {
    calling(|py| py.check_signals()).is_err()
}

fn class_of(error: &Error) -> &'static str {
    match error {
        Error::File { cause, .. } => class_of(cause),
        Error::Ir(ir::Error::FileChanged(_)) | Error::Runtime(runtime::Error::Program(ir::Error::FileChanged(_))) => {
            "FormatError"
        }
        Error::Pte(depute::pte::Error::Io(_) | depute::pte::Error::Program(_)) => "RunError",
        Error::Pte(_) => "UnsupportedError",
        Error::Usage(_)
        | Error::Sharding(_)
        | Error::Lower(lower::Error::Program(_))
        | Error::Runtime(runtime::Error::Methods(_)) => "UsageError",
        Error::CacheFull { .. } => "CacheFullError",
        Error::Check(_) => "CheckError",
        Error::Archive(pt2::Error::Unsupported(_) | pt2::Error::At { .. })
        | Error::Ir(ir::Error::Unsupported(_))
        | Error::Runtime(runtime::Error::UnknownOps(_) | runtime::Error::MissingBackend { .. }) => "UnsupportedError",
        Error::Format(_)
        | Error::Archive(_)
        | Error::Runtime(
            runtime::Error::Damaged(_) | runtime::Error::TooNew { .. } | runtime::Error::NeedsUpgrade { .. },
        ) => "FormatError",
        Error::Runtime(runtime::Error::Input(_)) => "InputError",
        Error::Lower(_) => "PluginError",
        _ => "RunError",
    }
}

pub fn exception(error: impl Into<Error>) -> PyErr {
    let error = error.into();
    let raised = RAISED.take();
    let innermost =
        std::iter::successors(
            Some(&error),
            |error| if let Error::File { cause, .. } = error { Some(&**cause) } else { None },
        );
    if let Some(Error::Io(cause)) = innermost.last() {
        return std::io::Error::new(cause.kind(), error.to_string()).into();
    }
    Python::attach(|py| {
        let message = error.to_string();
        let was_interrupted = matches!(error, Error::Runtime(runtime::Error::Interrupted));
        match raised.filter(|raised| was_interrupted || message.contains(&raised.to_string())) {
            // Such as KeyboardInterrupt.
            Some(raised) if was_interrupted || !raised.is_instance_of::<PyException>(py) => raised,
            cause => {
                let class = if cause.is_some() { "PluginError" } else { class_of(&error) };
                let made = py.import("depute.errors").and_then(|module| module.getattr(class)?.call1((message,)));
                let exception = made.map_or_else(|failure| failure, PyErr::from_value);
                exception.set_cause(py, cause);
                exception
            }
        }
    })
}

/// Runs Rust's part without the GIL.
pub fn detached<T: Send, E: Into<Error> + Send>(
    py: Python<'_>,
    work: impl FnOnce() -> Result<T, E> + Send,
) -> PyResult<T> {
    py.detach(work).map_err(exception)
}
