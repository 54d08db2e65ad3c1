//! Host memory in which kernels report a fault, so that finding none costs no transfer.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};

use depute_runtime::Address;

use super::{Driver, Handle};
use crate::Result;

/// What a kernel reported.
pub struct Fault {
    pub kind: i64,
    /// The launch that it came from.
    pub site: u64,
    /// For a bad index: that index, and the size of its dim.
    pub index: i64,
    pub size: i64,
}

/// The kind, which is zero for no fault, and then the other fields of a [`Fault`]. The prelude writes them so.
type FaultWords = [AtomicI64; 4];

/// It must outlive the kernels that were given its address.
pub struct FaultRecord {
    driver: Arc<Driver>,
    memory: Handle,
    address: Address,
}

impl FaultRecord {
    pub fn new(driver: &Arc<Driver>) -> Result<FaultRecord> {
        let current = driver.enter()?;
        let memory = current.allocate_mapped(size_of::<FaultWords>())?;
        // SAFETY: the memory has just been allocated for this type, on a page boundary.
        unsafe { memory.0.cast::<FaultWords>().write(FaultWords::default()) };
        let mut record = FaultRecord { driver: driver.clone(), memory, address: 0 };
        record.address = current.address_of_mapped(memory)?;
        Ok(record)
    }

    /// Where kernels see it.
    pub fn address(&self) -> Address {
        self.address
    }

    /// Takes the report, and leaves none. It is whole only once the stream has been waited for.
    pub fn take(&self) -> Option<Fault> {
        // SAFETY: `self` owns the memory, which `new` filled. Atomics may be read while a kernel writes them.
        let words = unsafe { &*self.memory.0.cast::<FaultWords>() };
        let [kind, site, index, size] = words.each_ref().map(|word| word.swap(0, Ordering::AcqRel));
        (kind != 0).then_some(Fault { kind, site: site as u64, index, size })
    }
}

impl Drop for FaultRecord {
    fn drop(&mut self) {
        // SAFETY: this owns the memory, and its stream has been waited for.
        self.driver.clean_up(|current| unsafe { current.free_mapped(self.memory) });
    }
}
