//! Memory that a tensor or a session owns.

use std::sync::atomic::{AtomicUsize, Ordering};

use memmap2::MmapMut;

use crate::Result;
use crate::error::invalid;

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
struct CacheLine([u8; 64]);

/// The size of a large page. Memory on such pages spares the processor most of its address translations.
pub const LARGE_PAGE: usize = 2 << 20;

static BYTES_EVER_MAPPED: AtomicUsize = AtomicUsize::new(0);

/// Owned bytes that start on a cache line.
#[derive(Default)]
pub struct Buffer {
    lines: Vec<CacheLine>,
    /// In place of `lines` for a large buffer, whose pages are then zeroed only when they are first used.
    pages: Option<MmapMut>,
    len: usize,
}

impl Buffer {
    /// `len` zero bytes, or an error if there is not that much memory.
    pub fn zeroed(len: usize) -> Result<Buffer> {
        let too_large = || invalid!("cannot allocate {len} bytes");
        if len < LARGE_PAGE / 2 {
            let lines = bytemuck::try_zeroed_vec(len.div_ceil(64)).map_err(|()| too_large())?;
            return Ok(Buffer { lines, pages: None, len });
        }
        let whole = len.checked_next_multiple_of(LARGE_PAGE).ok_or_else(too_large)?;
        let pages = MmapMut::map_anon(whole).map_err(|_| too_large())?;
        BYTES_EVER_MAPPED.fetch_add(whole, Ordering::Relaxed);
        // It is only advice.
        #[cfg(target_os = "linux")]
        let _ = pages.advise(memmap2::Advice::HugePage);
        Ok(Buffer { lines: Vec::new(), pages: Some(pages), len })
    }

    /// What large buffers have taken from the system so far. The global allocator never sees it.
    #[doc(hidden)]
    pub fn bytes_ever_mapped() -> usize {
        BYTES_EVER_MAPPED.load(Ordering::Relaxed)
    }

    /// An aligned copy of `bytes`.
    pub fn copy_of(bytes: &[u8]) -> Result<Buffer> {
        let mut buffer = Buffer::zeroed(bytes.len())?;
        buffer.copy_from_slice(bytes);
        Ok(buffer)
    }

    /// Makes room for `len` bytes. The contents are lost if the buffer has to grow.
    pub fn reserve(&mut self, len: usize) -> Result<()> {
        if len > self.len {
            // Freed first, so that the old and the new never count together.
            *self = Buffer::default();
            *self = Buffer::zeroed(len)?;
        }
        Ok(())
    }
}

impl std::ops::Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.pages.as_deref().unwrap_or(bytemuck::cast_slice(&self.lines))[..self.len]
    }
}

impl std::ops::DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.pages.as_deref_mut().unwrap_or(bytemuck::cast_slice_mut(&mut self.lines))[..self.len]
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}
