//! The bytes behind tensors: mapped from a file, owned, or made only when someone asks for them.

use std::io::{self, Write};
use std::ops::Range;
use std::sync::Arc;
use std::{fmt, fs};

use memmap2::MmapMut;

use crate::error::invalid;
use crate::mapping::{MappedFile, MappedFiles};
use crate::once::OnceBox;
use crate::{Error, Result};

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
struct CacheLine([u8; 64]);

/// The size of a large page. Memory on such pages spares the processor most of its address translations.
pub const LARGE_PAGE: usize = 2 << 20;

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
        // It is only advice.
        #[cfg(target_os = "linux")]
        let _ = pages.advise(memmap2::Advice::HugePage);
        Ok(Buffer { lines: Vec::new(), pages: Some(pages), len })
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

/// How to make some bytes, such as a packed weight. Saving streams them to the file, so they are never all in memory.
pub trait Recipe: Send + Sync {
    /// How many bytes [`write`](Recipe::write) writes.
    fn size(&self) -> usize;

    /// Writes the bytes.
    fn write(&self, sink: &mut dyn Write) -> io::Result<()>;

    /// Equal for live recipes that make the same bytes, so that an artifact stores them once.
    fn identity(&self) -> String;
}

/// Immutable bytes, shared by cloning.
#[derive(Clone)]
pub struct Storage(Source);

#[derive(Clone)]
enum Source {
    Shared(Owner, Range<usize>),
    Deferred(Arc<(Box<dyn Recipe>, OnceBox<Buffer>)>),
    Absent,
}

#[derive(Clone)]
enum Owner {
    Memory(Arc<dyn AsRef<[u8]> + Send + Sync>),
    File(Arc<MappedFile>),
}

impl Owner {
    fn bytes(&self) -> &[u8] {
        match self {
            Owner::Memory(memory) => (**memory).as_ref(),
            Owner::File(file) => file.bytes(),
        }
    }

    fn address(&self) -> *const u8 {
        match self {
            Owner::Memory(memory) => Arc::as_ptr(memory).cast(),
            Owner::File(file) => Arc::as_ptr(file).cast(),
        }
    }
}

impl Storage {
    /// Takes over some bytes.
    pub fn new(owner: impl AsRef<[u8]> + Send + Sync + 'static) -> Storage {
        let len = owner.as_ref().len();
        Storage(Source::Shared(Owner::Memory(Arc::new(owner)), 0..len))
    }

    /// Maps a file, or reads it if it is a pipe or otherwise cannot be mapped.
    ///
    /// If the file is then rewritten in place, running or saving a program that came from it fails with
    /// [`Error::FileChanged`]. Replacing it by a rename is fine.
    pub fn map_file(path: &std::path::Path) -> io::Result<Storage> {
        let mut file = fs::File::open(path)?;
        if file.metadata()?.is_file()
            && let Ok(mapped) = MappedFile::new(&file, path)
        {
            let whole = 0..mapped.bytes().len();
            return Ok(Storage(Source::Shared(Owner::File(Arc::new(mapped)), whole)));
        }
        let mut bytes = Vec::new();
        io::Read::read_to_end(&mut file, &mut bytes)?;
        Ok(Storage::new(Buffer::copy_of(&bytes).map_err(io::Error::other)?))
    }

    pub(crate) fn mapped_file(&self) -> Option<&Arc<MappedFile>> {
        if let Source::Shared(Owner::File(file), _) = &self.0 { Some(file) } else { None }
    }

    /// The file that these bytes are mapped from, if any.
    #[doc(hidden)]
    pub fn mapped_files(&self) -> MappedFiles {
        let mut files = MappedFiles::default();
        if let Some(file) = self.mapped_file() {
            files.insert(file);
        }
        files
    }

    /// Bytes that `recipe` makes on first use.
    pub fn deferred(recipe: impl Recipe + 'static) -> Storage {
        Storage(Source::Deferred(Arc::new((Box::new(recipe), OnceBox::new()))))
    }

    /// The missing values of a weight on PyTorch's `meta` device.
    pub fn absent() -> Storage {
        Storage(Source::Absent)
    }

    /// Whether the values are missing.
    pub fn is_absent(&self) -> bool {
        matches!(self.0, Source::Absent)
    }

    /// The number of bytes.
    pub fn size(&self) -> usize {
        match &self.0 {
            Source::Shared(_, range) => range.len(),
            Source::Deferred(deferred) => deferred.0.size(),
            Source::Absent => 0,
        }
    }

    /// The bytes, made now if they were deferred.
    pub fn bytes(&self) -> Result<&[u8]> {
        match &self.0 {
            Source::Shared(owner, range) => Ok(&owner.bytes()[range.clone()]),
            Source::Deferred(deferred) => {
                let (recipe, made) = &**deferred;
                let buffer = made.get_or_try_init(|| {
                    let mut buffer = Buffer::zeroed(recipe.size())?;
                    recipe.write(&mut &mut *buffer).map_err(|error| invalid!("{error}"))?;
                    Ok::<_, Error>(Box::new(buffer))
                })?;
                Ok(buffer)
            }
            Source::Absent => Err(invalid!("the model was saved without its weights, as one built on `meta` is")),
        }
    }

    /// A part of these bytes, without a copy. `None` if it lies outside them or they are not in memory.
    pub fn slice(&self, part: Range<usize>) -> Option<Storage> {
        let Source::Shared(owner, range) = &self.0 else { return None };
        (part.start <= part.end && part.end <= range.len())
            .then(|| Storage(Source::Shared(owner.clone(), range.start + part.start..range.start + part.end)))
    }

    /// Writes the bytes out without keeping deferred ones.
    pub fn write(&self, sink: &mut dyn Write) -> io::Result<()> {
        match &self.0 {
            Source::Deferred(deferred) if deferred.1.get().is_none() => deferred.0.write(sink),
            Source::Absent => Ok(()),
            _ => sink.write_all(self.bytes().map_err(io::Error::other)?),
        }
    }

    /// Equal for live storages that are the same bytes. It holds addresses, so it must not reach any output.
    #[deprecated = "use `Tensor::identity`, or compare the bytes"]
    pub fn identity(&self) -> String {
        self.key()
    }

    /// Equal for live storages that are the same bytes. It holds addresses, so it must not reach any output.
    #[doc(hidden)]
    pub fn key(&self) -> String {
        match &self.0 {
            Source::Shared(owner, range) => format!("{:p}{range:?}", owner.address()),
            Source::Deferred(deferred) => deferred.0.identity(),
            Source::Absent => String::new(),
        }
    }
}

impl fmt::Debug for Storage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Storage({} bytes)", self.size())
    }
}
