//! The run-time half of a backend.

use std::sync::Arc;

use depute_ir::{Delegate, Sizes, TensorMut, TensorRef};

use crate::exec::interrupt::Interrupt;
use crate::{Device, DeviceCall, Profile, Workers};

/// Any error of a backend's own.
pub type BackendError = Box<dyn std::error::Error + Send + Sync>;

/// Loads what the backend of the same name compiled.
pub trait Loader: Send + Sync {
    /// The backend's name.
    fn name(&self) -> &str;

    /// Called once for each delegate, when the program is loaded.
    fn load(&self, delegate: &Delegate) -> Result<Box<dyn Executable>, BackendError>;

    /// What it would run on here, in a line, or why it cannot run here.
    fn probe(&self) -> Result<String, BackendError> {
        Ok(String::new())
    }
}

/// A loaded delegate. All the sessions of a module share it.
pub trait Executable: Send + Sync {
    /// Plans for one set of values of the delegate's symbols. A session keeps its latest few plans.
    fn prepare(&self, sizes: &Sizes, threads: usize) -> Result<Box<dyn Prepared>, BackendError>;

    /// The device in whose memory it wants its tensors. They then have no bytes, and [`Context::device`] locates them.
    fn device(&self) -> Option<Arc<dyn Device>> {
        None
    }
}

/// A delegate that is ready to run on fixed shapes, in one session.
pub trait Prepared: Send {
    /// How much of [`Context::scratch`] a run needs.
    fn scratch_bytes(&self) -> usize {
        0
    }

    /// Fills `outputs`. The runtime owns all the tensors, and has checked their dtypes, shapes and alignment.
    ///
    /// An input that the delegate [overwrites](depute_ir::Overwrite) has no bytes: its value is in the output.
    fn run(
        &mut self,
        inputs: &[TensorRef<'_>],
        outputs: &mut [TensorMut<'_>],
        context: Context<'_>,
    ) -> Result<(), BackendError>;

    /// Puts back what the latest run changed in the inputs that it overwrites.
    ///
    /// It is called when that run or a later step of the same call fails, so that the session's state stays as it
    /// was. A delegate that overwrites inputs must implement it.
    fn undo(&mut self, _outputs: &mut [TensorMut<'_>], _context: Context<'_>) {}
}

/// What a session lends to a running delegate.
#[non_exhaustive]
pub struct Context<'a> {
    /// Memory on a 64-byte boundary that holds leftovers. All the session's delegates share it.
    pub scratch: &'a mut [u8],
    /// The session's threads.
    pub workers: &'a Workers,
    /// Where to record the delegate's own parts, while the session is being profiled.
    pub profile: Option<&'a mut Profile>,
    /// Present if the delegate has a [device](Executable::device).
    pub device: Option<DeviceCall<'a>>,
    pub(crate) interrupt: &'a mut Interrupt,
}

impl Context<'_> {
    /// Fails if the caller wants the call to stop, as on Ctrl-C. It is cheap, so a delegate of many steps should ask
    /// between them, and return the error.
    pub fn check_interrupt(&mut self) -> Result<(), BackendError> {
        Ok(self.interrupt.check()?)
    }
}
