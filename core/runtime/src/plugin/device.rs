//! Accelerators that have memory of their own. The runtime keeps values there, and moves one only where a step in
//! another memory needs it.

use std::any::Any;

use crate::BackendError;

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
