//! One session's stream, and the memory that the runtime keeps its values in.

use std::collections::BTreeMap;
use std::sync::Arc;

use depute_ir::NodeId;
use depute_runtime::{Address, BackendError, Queue};

use super::gpu::Memory;
use super::loaded::Loaded;
use crate::api::{Driver, Handle};
use crate::plan::{BAD_INDEX, DIVISION_BY_ZERO};
use crate::{Error, Result};

pub struct Stream {
    pub driver: Arc<Driver>,
    pub handle: Handle,
    /// Host memory that kernels report a fault in, so that finding none costs no transfer.
    fault: Handle,
    pub fault_address: Address,
}

impl Stream {
    pub fn new(driver: &Arc<Driver>) -> Result<Stream> {
        let current = driver.enter()?;
        let mut stream =
            Stream { driver: driver.clone(), handle: current.create_stream()?, fault: Handle::NULL, fault_address: 0 };
        stream.fault = current.allocate_mapped(size_of::<[i64; 4]>())?;
        current.take_fault(stream.fault);
        stream.fault_address = current.address_of_mapped(stream.fault)?;
        Ok(stream)
    }

    pub fn wait(&self) -> Result<()> {
        self.driver.enter()?.synchronize(self.handle)
    }

    /// Waits before something that queued work may use is freed.
    pub fn settle(&self) {
        self.driver.clean_up(|current| current.synchronize(self.handle));
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.settle();
        self.driver.clean_up(|current| current.destroy_stream(self.handle));
        if self.fault != Handle::NULL {
            self.driver.clean_up(|current| current.free_mapped(self.fault));
        }
    }
}

pub struct StreamQueue {
    pub stream: Arc<Stream>,
    allocations: BTreeMap<Address, Memory>,
    /// The delegates that have run here. A site is a position in this list and a node of that one's plan.
    delegates: Vec<Arc<Loaded>>,
}

impl StreamQueue {
    pub fn new(stream: Stream) -> StreamQueue {
        StreamQueue { stream: Arc::new(stream), allocations: BTreeMap::new(), delegates: Vec::new() }
    }

    /// The site of the delegate's first node.
    pub fn first_site(&mut self, delegate: &Arc<Loaded>) -> u64 {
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

    fn describe(&self, [kind, site, index, size]: [i64; 4]) -> Error {
        let plan = self.delegates.get((site >> 32) as usize).map(|delegate| delegate.plan.graph());
        let launch = plan
            .filter(|plan| (site as u32 as usize) < plan.node_count())
            .map(|plan| plan.node(NodeId::new(site as u32 as usize)));
        let place = launch.and_then(|launch| launch.args()?.string("site")).unwrap_or("a kernel");
        let message = match kind {
            BAD_INDEX => format!("{place}: index {index} is out of range for a dim of size {size}"),
            DIVISION_BY_ZERO => format!("{place}: integer division by zero"),
            _ => place.to_owned(),
        };
        depute_ir::Error::Invalid(message).into()
    }
}

impl Queue for StreamQueue {
    fn allocate(&mut self, bytes: usize) -> Result<Address, BackendError> {
        let memory = Memory::new(&self.stream.driver, bytes)?;
        Ok(self.allocations.entry(memory.address).or_insert(memory).address)
    }

    fn release(&mut self, address: Address) {
        self.stream.settle();
        self.allocations.remove(&address);
    }

    fn upload(&mut self, from: &[u8], to: Address) -> Result<(), BackendError> {
        Ok(self.stream.driver.enter()?.upload(from, self.check(to, from.len())?, self.stream.handle)?)
    }

    fn download(&mut self, from: Address, to: &mut [u8]) -> Result<(), BackendError> {
        let started = self.stream.driver.enter()?.start_download(self.check(from, to.len())?, to, self.stream.handle);
        self.wait().and(Ok(started?))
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
        match self.stream.driver.enter()?.take_fault(self.stream.fault) {
            [0, ..] => Ok(()),
            fault => Err(self.describe(fault).into()),
        }
    }
}

impl Drop for StreamQueue {
    fn drop(&mut self) {
        self.stream.settle();
    }
}
