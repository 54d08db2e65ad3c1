//! The simulated accelerator's memory.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

use depute::ir::Buffer;
use depute::lower::Link;
use depute::runtime::{Address, BackendError, Device, Queue};

/// The tensors that have moved between the host and a [`Simulator`](crate::Simulator).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Transfers {
    /// From the host.
    pub uploads: u64,
    /// To the host.
    pub downloads: u64,
    /// In both directions.
    pub bytes: u64,
}

#[derive(Clone, Default)]
pub(crate) struct Board {
    pub name: String,
    /// Each transfer really takes as long as this says.
    pub link: Option<Link>,
    pub transfers: Arc<Mutex<Transfers>>,
    /// How many more copies succeed before one fails.
    pub copies_left: Arc<Mutex<Option<usize>>>,
}

impl Board {
    fn start_copy(&self) -> Result<(), BackendError> {
        let mut left = self.copies_left.lock().unwrap_or_else(PoisonError::into_inner);
        let is_due = *left == Some(0);
        *left = left.and_then(|count| count.checked_sub(1));
        if is_due { Err("a copy failed, as was asked for".into()) } else { Ok(()) }
    }
}

impl Device for Board {
    fn name(&self) -> &str {
        &self.name
    }

    fn open(&self) -> Result<Box<dyn Queue>, BackendError> {
        Ok(Box::new(SimulatedMemory { board: self.clone(), buffers: HashMap::new(), latest: 0 }))
    }
}

pub(crate) struct SimulatedMemory {
    board: Board,
    buffers: HashMap<Address, Buffer>,
    latest: Address,
}

impl SimulatedMemory {
    pub fn bytes(&mut self, address: Address, count: usize) -> Result<&mut [u8], BackendError> {
        let buffer = self.buffers.get_mut(&address).map_or(&mut [][..], |buffer| &mut **buffer);
        Ok(buffer.get_mut(..count).ok_or("an access outside the simulator's memory")?)
    }

    fn transferred(&self, bytes: usize, count: fn(&mut Transfers) -> &mut u64) {
        let start = Instant::now();
        let mut transfers = self.board.transfers.lock().unwrap_or_else(PoisonError::into_inner);
        *count(&mut transfers) += 1;
        transfers.bytes += bytes as u64;
        // Sleeping is too coarse for microseconds.
        while self.board.link.is_some_and(|link| start.elapsed().as_secs_f64() < link.seconds(bytes as f64)) {
            std::hint::spin_loop();
        }
    }
}

impl Queue for SimulatedMemory {
    fn allocate(&mut self, bytes: usize) -> Result<Address, BackendError> {
        self.latest += 1;
        self.buffers.entry(self.latest).or_insert(Buffer::zeroed(bytes)?).fill(0xff);
        Ok(self.latest)
    }

    fn release(&mut self, address: Address) {
        self.buffers.remove(&address);
    }

    fn upload(&mut self, from: &[u8], to: Address) -> Result<(), BackendError> {
        self.board.start_copy()?;
        self.transferred(from.len(), |transfers| &mut transfers.uploads);
        self.bytes(to, from.len()).map(|to| to.copy_from_slice(from))
    }

    fn download(&mut self, from: Address, to: &mut [u8]) -> Result<(), BackendError> {
        self.board.start_copy()?;
        self.transferred(to.len(), |transfers| &mut transfers.downloads);
        self.bytes(from, to.len()).map(|from| to.copy_from_slice(from))
    }

    fn copy(&mut self, from: Address, to: Address, bytes: usize) -> Result<(), BackendError> {
        self.board.start_copy()?;
        let copy = self.bytes(from, bytes)?.to_vec();
        self.bytes(to, bytes).map(|to| to.copy_from_slice(&copy))
    }

    fn wait(&mut self) -> Result<(), BackendError> {
        Ok(())
    }
}
