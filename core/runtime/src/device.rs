//! Accelerators that have memory of their own. The runtime keeps values there, and moves one only where a step in
//! another memory needs it.

use std::any::Any;

use crate::{BackendError, Error, Result};

/// A place in a device's memory.
pub type Address = u64;

/// An accelerator. Delegates that give the same `Arc` share its memory, so nothing is moved between them.
pub trait Device: Send + Sync {
    /// Its name in messages.
    fn name(&self) -> &str;

    /// Called once for each session.
    fn open(&self) -> Result<Box<dyn Queue>, BackendError>;
}

/// One session's work on a device, done in order. Dropping it frees what it allocated. No size is ever zero.
pub trait Queue: Any + Send {
    /// Memory that holds anything at all.
    fn allocate(&mut self, bytes: usize) -> Result<Address, BackendError>;

    /// Frees an allocation, once the work so far is done with it.
    fn release(&mut self, address: Address);

    /// Queues a copy to the device. `from` may change as soon as this returns.
    fn upload(&mut self, from: &[u8], to: Address) -> Result<(), BackendError>;

    /// Fills `to` before it returns. It fails as [`wait`](Self::wait) does.
    fn download(&mut self, from: Address, to: &mut [u8]) -> Result<(), BackendError>;

    /// Queues a copy within the device.
    fn copy(&mut self, from: Address, to: Address, bytes: usize) -> Result<(), BackendError>;

    /// Waits for the work so far, and reports a failure of any of it, once.
    fn wait(&mut self) -> Result<(), BackendError>;
}

/// Where the tensors of one run of a delegate are on its device.
#[non_exhaustive]
pub struct DeviceCall<'a> {
    /// What the delegate's [`Device`] opened for this session. The delegate need not wait for its work.
    pub queue: &'a mut dyn Queue,
    /// Each is dense and row-major. The address of an empty tensor means nothing.
    pub inputs: &'a [Address],
    /// Likewise.
    pub outputs: &'a [Address],
    /// In place of [`Context::scratch`](crate::Context::scratch).
    pub scratch: Address,
}

/// The device's counterpart of a buffer.
#[derive(Clone, Copy, Default)]
pub(crate) struct Remote {
    pub address: Address,
    bytes: usize,
}

/// A session's connection to one device.
pub(crate) struct Port {
    name: String,
    pub queue: Box<dyn Queue>,
    pub scratch: Remote,
    /// Whether a delegate has queued work, which may yet fail, since the last wait.
    pub is_busy: bool,
}

impl Port {
    pub fn open(device: &dyn Device) -> Result<Port> {
        let name = device.name().to_owned();
        let queue = device.open().map_err(|cause| Error::Plugin { what: name.clone(), cause })?;
        Ok(Port { name, queue, scratch: Remote::default(), is_busy: false })
    }

    fn moving(&mut self, bytes: usize, work: impl FnOnce(&mut dyn Queue) -> Result<(), BackendError>) -> Result<()> {
        if bytes == 0 { Ok(()) } else { work(&mut *self.queue).map_err(|cause| self.failure(cause)) }
    }

    fn failure(&self, cause: BackendError) -> Error {
        Error::Plugin { what: self.name.clone(), cause }
    }

    /// Makes room for `bytes`. The contents are lost if it has to grow.
    pub fn reserve(&mut self, remote: &mut Remote, bytes: usize) -> Result<()> {
        if bytes > remote.bytes {
            if let Remote { address, bytes: 1.. } = std::mem::take(remote) {
                self.queue.release(address);
            }
            *remote = Remote { address: self.queue.allocate(bytes).map_err(|cause| self.failure(cause))?, bytes };
        }
        Ok(())
    }

    pub fn reserve_scratch(&mut self, bytes: usize) -> Result<()> {
        let mut scratch = self.scratch;
        let outcome = self.reserve(&mut scratch, bytes);
        self.scratch = scratch;
        outcome
    }

    pub fn upload(&mut self, from: &[u8], to: Address) -> Result<()> {
        self.moving(from.len(), |queue| queue.upload(from, to))
    }

    pub fn download(&mut self, from: Address, to: &mut [u8]) -> Result<()> {
        self.is_busy &= to.is_empty();
        self.moving(to.len(), |queue| queue.download(from, to))
    }

    pub fn copy(&mut self, from: Address, to: Address, bytes: usize) -> Result<()> {
        self.moving(bytes, |queue| queue.copy(from, to, bytes))
    }

    pub fn wait(&mut self) -> Result<()> {
        if std::mem::take(&mut self.is_busy) { self.queue.wait().map_err(|cause| self.failure(cause)) } else { Ok(()) }
    }
}
