//! One session's stream, and the memory that the runtime keeps its values in.

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::Arc;

use depute_fusion::FusedOp;
use depute_ir::NodeId;
use depute_runtime::{Address, BackendError, Queue};

use super::gpu::DeviceMemory;
use super::loaded::CudaProgram;
use super::staging::Staging;
use crate::api::{Driver, Fault, FaultRecord, Handle};
use crate::error::malformed;
use crate::plan::{BAD_INDEX, DIVISION_BY_ZERO, LaunchOp};
use crate::{Error, Result};

pub struct Stream {
    pub driver: Arc<Driver>,
    pub handle: Handle,
    pub fault: FaultRecord,
}

impl Stream {
    pub fn new(driver: &Arc<Driver>) -> Result<Stream> {
        let fault = FaultRecord::new(driver)?;
        Ok(Stream { driver: driver.clone(), handle: driver.enter()?.create_stream()?, fault })
    }

    pub fn wait(&self) -> Result<()> {
        self.driver.enter()?.synchronize(self.handle)
    }

    /// Has the work that follows wait for what another stream has queued so far.
    pub fn follow(&self, other: Handle) -> Result<()> {
        let current = self.driver.enter()?;
        let event = current.create_event()?;
        let outcome = current.record(event, other).and_then(|()| current.wait_for_event(self.handle, event));
        // SAFETY: it was made above, and the driver keeps what a wait needs of it.
        outcome.and(unsafe { current.destroy_event(event) })
    }

    /// Waits before something that queued work may use is freed.
    pub fn settle(&self) {
        self.driver.clean_up(|current| current.synchronize(self.handle));
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.settle();
        // SAFETY: this owns the stream, which is now idle.
        self.driver.clean_up(|current| unsafe { current.destroy_stream(self.handle) });
    }
}

pub struct StreamQueue {
    pub stream: Arc<Stream>,
    staging: Staging,
    allocations: BTreeMap<Address, DeviceMemory>,
    /// The delegates that have run here. A site is a position in this list and a node of that one's plan.
    delegates: Vec<Arc<CudaProgram>>,
}

impl StreamQueue {
    pub fn new(stream: Stream) -> StreamQueue {
        let stream = Arc::new(stream);
        StreamQueue {
            staging: Staging::new(stream.clone()),
            stream,
            allocations: BTreeMap::new(),
            delegates: Vec::new(),
        }
    }

    /// The queue that this backend's device opened.
    pub fn of(queue: &mut dyn Queue) -> Result<&mut StreamQueue> {
        (queue as &mut dyn Any).downcast_mut().ok_or_else(|| malformed("its queue"))
    }

    /// The site of the delegate's first node.
    pub fn first_site(&mut self, delegate: &Arc<CudaProgram>) -> u64 {
        let position = self.delegates.iter().position(|known| Arc::ptr_eq(known, delegate)).unwrap_or_else(|| {
            self.delegates.push(delegate.clone());
            self.delegates.len() - 1
        });
        (position as u64) << 32
    }

    fn check(&self, address: Address, bytes: usize) -> Result<Address, BackendError> {
        let holder = self.allocations.range(..=address).next_back().map(|(_, memory)| memory);
        let fits =
            holder.is_some_and(|memory| ((address - memory.address) as usize).saturating_add(bytes) <= memory.bytes);
        if fits { Ok(address) } else { Err("a copy reaches outside the queue's memory".into()) }
    }

    /// Fails if a kernel that has finished reported a fault.
    fn take_fault(&self) -> Result<(), BackendError> {
        self.stream.fault.take().map_or(Ok(()), |fault| Err(self.describe(fault).into()))
    }

    /// Where in the model the launch at `site` is.
    fn place_of(&self, site: u64) -> Option<Arc<str>> {
        let plan = self.delegates.get((site >> 32) as usize)?.plan.graph();
        let node = Some(site as u32 as usize).filter(|node| *node < plan.node_count())?;
        LaunchOp::of(plan.node(NodeId::new(node))).ok()??.site
    }

    fn describe(&self, Fault { kind, site, index, size }: Fault) -> Error {
        let place = self.place_of(site).unwrap_or_else(|| "a kernel".into());
        let message = match kind {
            BAD_INDEX => format!("{place}: index {index} is out of range for a dim of size {size}"),
            DIVISION_BY_ZERO => format!("{place}: integer division by zero"),
            _ => place.to_string(),
        };
        depute_ir::Error::Invalid(message).into()
    }
}

impl Queue for StreamQueue {
    fn allocate(&mut self, bytes: usize) -> Result<Address, BackendError> {
        let memory = DeviceMemory::new(&self.stream.driver, bytes)?;
        Ok(self.allocations.entry(memory.address).or_insert(memory).address)
    }

    fn release(&mut self, address: Address) {
        self.stream.settle();
        self.allocations.remove(&address);
    }

    fn upload(&mut self, from: &[u8], to: Address) -> Result<(), BackendError> {
        let to = self.check(to, from.len())?;
        Ok(self.staging.upload(from, to)?)
    }

    fn download(&mut self, from: Address, to: &mut [u8]) -> Result<(), BackendError> {
        let from = self.check(from, to.len())?;
        let downloaded = self.stream.driver.enter()?.download(from, to, self.stream.handle);
        self.take_fault()?;
        Ok(downloaded.map(|()| self.staging.reuse())?)
    }

    fn copy(&mut self, from: Address, to: Address, bytes: usize) -> Result<(), BackendError> {
        Ok(self.stream.driver.enter()?.copy(
            self.check(from, bytes)?,
            self.check(to, bytes)?,
            bytes,
            self.stream.handle,
        )?)
    }

    fn wait(&mut self) -> Result<(), BackendError> {
        self.stream.wait()?;
        self.staging.reuse();
        self.take_fault()
    }
}

impl Drop for StreamQueue {
    fn drop(&mut self) {
        self.stream.settle();
    }
}
