//! Page-locked memory through which small uploads go, so that they need no wait and their source may change at once.

use std::sync::Arc;

use depute_runtime::Address;

use super::stream::Stream;
use crate::Result;
use crate::api::Handle;

const BYTES: usize = 4 << 20;

pub struct Staging {
    stream: Arc<Stream>,
    /// Allocated by the first upload.
    memory: Option<Handle>,
    /// The first bytes, which queued copies may still read.
    used: usize,
}

impl Staging {
    pub fn new(stream: Arc<Stream>) -> Staging {
        Staging { stream, memory: None, used: 0 }
    }

    pub fn upload(&mut self, from: &[u8], to: Address) -> Result<()> {
        let current = self.stream.driver.enter()?;
        if from.len() > BYTES - self.used {
            current.upload(from, to, self.stream.handle)?;
            self.used = 0;
            return Ok(());
        }
        let memory = match self.memory {
            Some(memory) => memory,
            None => *self.memory.insert(current.allocate_mapped(BYTES)?),
        };
        // SAFETY: these bytes lie in the allocation, and no queued copy reads them.
        let staged = unsafe { std::slice::from_raw_parts_mut(memory.as_bytes().add(self.used), from.len()) };
        staged.copy_from_slice(from);
        self.used = (self.used + from.len()).next_multiple_of(256);
        // SAFETY: they are written again only after the stream has been waited for.
        unsafe { current.start_upload(staged, to, self.stream.handle) }
    }

    /// Called once the stream has been waited for.
    pub fn reuse(&mut self) {
        self.used = 0;
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        if let Some(memory) = self.memory {
            self.stream.settle();
            // SAFETY: this owns the memory, and the stream is idle.
            self.stream.driver.clean_up(|current| unsafe { current.free_mapped(memory) });
        }
    }
}
