//! A caller whose tensors are in a device's memory.

use std::sync::Arc;

use depute_ir::TensorRef;

use crate::{Address, BackendError, Device, Queue};

/// Moves the tensors of one call. Results count the outputs, and then the inputs that the model writes to.
pub trait Exchange {
    /// Where the caller's tensors are.
    fn device(&self) -> Arc<dyn Device>;

    /// Has the queue wait for the work that makes the inputs.
    fn begin(&mut self, queue: &mut dyn Queue) -> Result<(), BackendError>;

    /// Whether an input is on the device. The call is then given its type alone.
    fn has_input(&self, position: usize) -> bool;

    /// Queues a copy of such an input within the device.
    fn copy_input(
        &mut self,
        queue: &mut dyn Queue,
        position: usize,
        to: Address,
        bytes: usize,
    ) -> Result<(), BackendError>;

    /// Fetches one that the host needs.
    fn download_input(&mut self, queue: &mut dyn Queue, position: usize, to: &mut [u8]) -> Result<(), BackendError>;

    /// Whether a result should stay on the device, if it is made there.
    fn wants_result(&self, position: usize) -> bool;

    /// Queues a copy of such a result to memory that is the caller's own. `result` has no bytes.
    fn copy_result(
        &mut self,
        queue: &mut dyn Queue,
        position: usize,
        from: Address,
        result: TensorRef<'_>,
    ) -> Result<(), BackendError>;
}
