//! A caller whose tensors are on the GPU.
//!
//! They are copied within the device to and from the session's own buffers, whose addresses its graphs are made for.

use std::sync::{Arc, Mutex, PoisonError};

use depute_ir::{DType, TensorRef};
use depute_runtime::{Address, BackendError, Device, Exchange, Queue};

use super::Gpu;
use super::gpu::DeviceMemory;
use super::stream::StreamQueue;
use crate::Result;
use crate::api::Handle;

const MOST_SPARE_BYTES: usize = 256 << 20;

/// The memory of results that callers have let go of, the oldest first, each with its caller's stream.
///
/// That stream may still be reading it. So only a call that follows the same stream gets it again, as in PyTorch.
#[derive(Default)]
pub struct SpareMemory(Mutex<Vec<(usize, DeviceMemory)>>);

impl SpareMemory {
    fn take(&self, stream: usize, bytes: usize) -> Option<DeviceMemory> {
        let mut spare = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let position = spare.iter().rposition(|(own, memory)| (*own, memory.bytes) == (stream, bytes))?;
        Some(spare.remove(position).1)
    }

    fn put(&self, stream: usize, memory: DeviceMemory) {
        let mut spare = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        spare.push((stream, memory));
        while spare.iter().map(|(_, memory)| memory.bytes.max(1 << 20)).sum::<usize>() > MOST_SPARE_BYTES {
            spare.remove(0);
        }
    }
}

/// A dense result on the GPU, which is the caller's own.
pub struct DeviceTensor {
    /// The type of its elements.
    pub dtype: DType,
    /// Its size along each dim.
    pub shape: Vec<usize>,
    /// Where it starts.
    pub address: Address,
    memory: Option<DeviceMemory>,
    stream: usize,
    gpu: Arc<Gpu>,
}

impl Drop for DeviceTensor {
    fn drop(&mut self) {
        if let Some(memory) = self.memory.take().filter(|_| crate::api::check_not_forked().is_ok()) {
            self.gpu.spare.put(self.stream, memory);
        }
    }
}

/// The caller's side of one call.
pub struct Caller {
    gpu: Arc<Gpu>,
    stream: usize,
    inputs: Vec<Option<Address>>,
    /// The positions of the results that the caller wants on the host.
    pub wanted_on_host: Vec<usize>,
    results: Vec<Option<DeviceTensor>>,
}

impl Caller {
    pub(crate) fn new(gpu: Arc<Gpu>, stream: usize, inputs: Vec<Option<Address>>) -> Caller {
        Caller { gpu, stream, inputs, wanted_on_host: Vec::new(), results: Vec::new() }
    }

    /// A result of the call, if it stayed on the GPU.
    pub fn take_result(&mut self, position: usize) -> Option<DeviceTensor> {
        self.results.get_mut(position)?.take()
    }

    fn input(&self, position: usize) -> Result<Address, BackendError> {
        Ok(self.inputs.get(position).copied().flatten().ok_or("the input is not on the GPU")?)
    }

    fn copy(&self, queue: &mut dyn Queue, from: Address, to: Address, bytes: usize) -> Result<()> {
        let stream = StreamQueue::of(queue)?.stream.handle;
        if bytes == 0 { Ok(()) } else { self.gpu.driver.enter()?.copy(from, to, bytes, stream) }
    }
}

impl Exchange for Caller {
    fn device(&self) -> Arc<dyn Device> {
        self.gpu.clone()
    }

    fn begin(&mut self, queue: &mut dyn Queue) -> Result<(), BackendError> {
        Ok(StreamQueue::of(queue)?.stream.follow(Handle::from_number(self.stream))?)
    }

    fn has_input(&self, position: usize) -> bool {
        matches!(self.inputs.get(position), Some(Some(_)))
    }

    fn copy_input(
        &mut self,
        queue: &mut dyn Queue,
        position: usize,
        to: Address,
        bytes: usize,
    ) -> Result<(), BackendError> {
        Ok(self.copy(queue, self.input(position)?, to, bytes)?)
    }

    fn download_input(&mut self, queue: &mut dyn Queue, position: usize, to: &mut [u8]) -> Result<(), BackendError> {
        let stream = StreamQueue::of(queue)?.stream.handle;
        Ok(self.gpu.driver.enter()?.download(self.input(position)?, to, stream)?)
    }

    fn wants_result(&self, position: usize) -> bool {
        !self.wanted_on_host.contains(&position)
    }

    fn copy_result(
        &mut self,
        queue: &mut dyn Queue,
        position: usize,
        from: Address,
        result: TensorRef<'_>,
    ) -> Result<(), BackendError> {
        let bytes = result.shape.iter().product::<usize>() * result.dtype.size();
        let memory =
            self.gpu.spare.take(self.stream, bytes).map_or_else(|| DeviceMemory::new(&self.gpu.driver, bytes), Ok)?;
        let address = memory.address;
        self.results.resize_with(self.results.len().max(position + 1), || None);
        self.results[position] = Some(DeviceTensor {
            dtype: result.dtype,
            shape: result.shape.to_vec(),
            address,
            memory: Some(memory),
            stream: self.stream,
            gpu: self.gpu.clone(),
        });
        Ok(self.copy(queue, from, address, bytes)?)
    }
}
