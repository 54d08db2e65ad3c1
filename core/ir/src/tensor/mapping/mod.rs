//! Mapped files, which anyone may rewrite while they are in use.
//!
//! Nothing can prevent that, so it is noticed instead: a result that came from a mapping counts only if the file is
//! found unchanged afterwards.

#[cfg(unix)]
mod bus_error;

use std::fs::{File, Metadata};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use memmap2::Mmap;

use crate::{Error, Result};

/// An artifact ends in the checksum of its weights, and an archive in those of its entries.
const ENDING_BYTES: usize = 1024;

pub(crate) struct MappedFile {
    /// Declared before the mapping, so that it is dropped first.
    #[cfg(unix)]
    cover: bus_error::Cover,
    bytes: Mmap,
    file: File,
    path: PathBuf,
    when_mapped: Metadata,
    /// Tells two versions apart where the time does not: after `cp -p`, or within one tick of a coarse clock.
    ending: Vec<u8>,
    has_changed: AtomicBool,
}

impl MappedFile {
    pub fn new(file: &File, path: &Path) -> io::Result<MappedFile> {
        let file = file.try_clone()?;
        let when_mapped = file.metadata()?;
        // SAFETY: the mapping is read-only and stays readable, also past a new end of the file. Its bytes are checked
        // as a stranger's wherever they are used, and what comes of bytes that changed is thrown away.
        let bytes = unsafe { Mmap::map(&file)? };
        // It is only advice.
        #[cfg(target_os = "linux")]
        let _ = bytes.advise(memmap2::Advice::HugePage);
        Ok(MappedFile {
            #[cfg(unix)]
            cover: bus_error::Cover::new(&bytes),
            ending: ending_of(&bytes).to_vec(),
            bytes,
            file,
            path: path.to_owned(),
            when_mapped,
            has_changed: AtomicBool::new(false),
        })
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Once it has failed it always does, since changed bytes may have been packed or cached by then.
    fn check(&self) -> Result<()> {
        if self.has_changed.load(Ordering::Relaxed) || self.differs() {
            self.has_changed.store(true, Ordering::Relaxed);
            return Err(Error::FileChanged(self.path.clone()));
        }
        Ok(())
    }

    fn differs(&self) -> bool {
        // The length comes first, so that the ending is read only if it is still there.
        if self.was_written() || ending_of(&self.bytes) != self.ending {
            return true;
        }
        #[cfg(unix)]
        if self.cover.has_faulted() {
            return true;
        }
        false
    }

    /// The time of the last status change is no guide: a rename, a new link and a new mode all move it.
    fn was_written(&self) -> bool {
        let Ok(now) = self.file.metadata() else { return false };
        now.len() != self.when_mapped.len() || now.modified().ok() != self.when_mapped.modified().ok()
    }
}

fn ending_of(bytes: &[u8]) -> &[u8] {
    &bytes[bytes.len().saturating_sub(ENDING_BYTES)..]
}

/// The mapped files that some values came from.
#[derive(Clone, Default)]
pub struct MappedFiles(Vec<Arc<MappedFile>>);

impl MappedFiles {
    pub(crate) fn contains(&self, file: &Arc<MappedFile>) -> bool {
        self.0.iter().any(|known| Arc::ptr_eq(known, file))
    }

    pub(crate) fn insert(&mut self, file: &Arc<MappedFile>) {
        if !self.contains(file) {
            self.0.push(file.clone());
        }
    }

    /// Adds those of `other`.
    pub fn extend(&mut self, other: &MappedFiles) {
        other.0.iter().for_each(|file| self.insert(file));
    }

    /// Whether there is none.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Fails if one of them has changed since it was mapped.
    pub fn check(&self) -> Result<()> {
        self.0.iter().try_for_each(|file| file.check())
    }

    /// Readies the process for reading them, and checks them.
    pub fn start_reading(&self) -> Result<()> {
        #[cfg(unix)]
        if !self.is_empty() {
            bus_error::install_handler();
        }
        self.check()
    }

    /// Runs `work`, which reads them. A change before it ends takes the place of its result, also of its error.
    pub fn reading<T, E: From<Error>>(&self, work: impl FnOnce() -> Result<T, E>) -> Result<T, E> {
        self.start_reading()?;
        let outcome = work();
        self.check()?;
        outcome
    }
}

impl std::fmt::Debug for MappedFiles {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_list().entries(self.0.iter().map(|file| &file.path)).finish()
    }
}
