//! A session's side of a device: its queue, and the buffers that it has there.

use depute_ir::guarded;

use crate::{Address, BackendError, Device, Error, Queue, Result};

/// The device's counterpart of a buffer.
#[derive(Clone, Copy, Default)]
pub(crate) struct DeviceBuffer {
    pub address: Address,
    bytes: usize,
}

/// A session's connection to one device.
pub(crate) struct Connection {
    name: String,
    pub queue: Box<dyn Queue>,
    pub scratch: DeviceBuffer,
    /// Whether a delegate has queued work, which may yet fail, since the last wait.
    pub is_busy: bool,
}

impl Connection {
    pub fn open(device: &dyn Device) -> Result<Connection> {
        let name = device.name().to_owned();
        let queue = guarded(|| device.open()).map_err(|cause| Error::Plugin { what: name.clone(), cause })?;
        Ok(Connection { name, queue, scratch: DeviceBuffer::default(), is_busy: false })
    }

    /// Calls the plugin. Its error or its panic becomes an error that names the device.
    fn call<T>(&mut self, work: impl FnOnce(&mut dyn Queue) -> Result<T, BackendError>) -> Result<T> {
        guarded(|| work(&mut *self.queue)).map_err(|cause| Error::Plugin { what: self.name.clone(), cause })
    }

    /// Likewise, for work that the call has to wait for before it ends.
    pub fn start(&mut self, work: impl FnOnce(&mut dyn Queue) -> Result<(), BackendError>) -> Result<()> {
        self.is_busy = true;
        self.call(work)
    }

    /// A queue is never asked to move nothing.
    fn transfer(&mut self, bytes: usize, work: impl FnOnce(&mut dyn Queue) -> Result<(), BackendError>) -> Result<()> {
        if bytes == 0 { Ok(()) } else { self.call(work) }
    }

    /// Makes room for `bytes`. The contents are lost if it has to grow.
    pub fn reserve(&mut self, buffer: &mut DeviceBuffer, bytes: usize) -> Result<()> {
        if bytes <= buffer.bytes {
            return Ok(());
        }
        let outgrown = std::mem::take(buffer);
        let address = self.call(|queue| {
            if outgrown.bytes > 0 {
                queue.release(outgrown.address);
            }
            queue.allocate(bytes)
        })?;
        *buffer = DeviceBuffer { address, bytes };
        Ok(())
    }

    pub fn reserve_scratch(&mut self, bytes: usize) -> Result<()> {
        let mut scratch = self.scratch;
        let outcome = self.reserve(&mut scratch, bytes);
        self.scratch = scratch;
        outcome
    }

    pub fn upload(&mut self, from: &[u8], to: Address) -> Result<()> {
        self.transfer(from.len(), |queue| queue.upload(from, to))
    }

    pub fn download(&mut self, from: Address, to: &mut [u8]) -> Result<()> {
        self.is_busy &= to.is_empty();
        self.transfer(to.len(), |queue| queue.download(from, to))
    }

    pub fn copy(&mut self, from: Address, to: Address, bytes: usize) -> Result<()> {
        self.transfer(bytes, |queue| queue.copy(from, to, bytes))
    }

    /// Frees a buffer. A failure would lose only memory, which the queue frees when it is dropped.
    pub fn release(&mut self, buffer: DeviceBuffer) {
        let _ = self.transfer(buffer.bytes, |queue| {
            queue.release(buffer.address);
            Ok(())
        });
    }

    /// Like [`wait`](Self::wait), also for copies.
    pub fn wait_for_copies(&mut self) -> Result<()> {
        self.is_busy = true;
        self.wait()
    }

    pub fn wait(&mut self) -> Result<()> {
        if std::mem::take(&mut self.is_busy) { self.call(|queue| queue.wait()) } else { Ok(()) }
    }
}
