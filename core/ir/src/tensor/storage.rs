//! The bytes behind tensors: mapped from a file, owned, or made only when someone asks for them.

use std::io::{self, Write};
use std::ops::Range;
use std::sync::Arc;
use std::{fmt, fs};

use crate::error::invalid;
use crate::once::OnceBox;
use crate::tensor::mapping::{MappedFile, MappedFiles};
use crate::{Buffer, Error, Result};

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
pub struct Storage(Backing);

#[derive(Clone)]
enum Backing {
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
        Storage(Backing::Shared(Owner::Memory(Arc::new(owner)), 0..len))
    }

    /// Maps a file, or reads it if it is a pipe or otherwise cannot be mapped.
    ///
    /// If the file is then rewritten in place, running or saving a program that came from it fails with
    /// [`Error::FileChanged`]. Replacing it by a rename is fine.
    ///
    /// No mapping can stop another process from writing to the file, so the slice that [`bytes`](Self::bytes) gives may
    /// change under its reader, or turn to zeros if the file shrinks. depute reads it only as plain numbers, or copies
    /// what it has to trust. Code that cannot allow that should use [`read_file`](Self::read_file).
    pub fn map_file(path: &std::path::Path) -> io::Result<Storage> {
        let mut file = fs::File::open(path)?;
        if file.metadata()?.is_file()
            && let Ok(mapped) = MappedFile::new(&file, path)
        {
            let whole = 0..mapped.bytes().len();
            return Ok(Storage(Backing::Shared(Owner::File(Arc::new(mapped)), whole)));
        }
        Storage::read_to_end(&mut file)
    }

    /// Reads a file into memory, where nothing that happens to the file can reach it.
    pub fn read_file(path: &std::path::Path) -> io::Result<Storage> {
        Storage::read_to_end(&mut fs::File::open(path)?)
    }

    fn read_to_end(file: &mut fs::File) -> io::Result<Storage> {
        let mut bytes = Vec::new();
        io::Read::read_to_end(file, &mut bytes)?;
        Ok(Storage::new(Buffer::copy_of(&bytes).map_err(io::Error::other)?))
    }

    pub(crate) fn mapped_file(&self) -> Option<&Arc<MappedFile>> {
        if let Backing::Shared(Owner::File(file), _) = &self.0 { Some(file) } else { None }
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
        Storage(Backing::Deferred(Arc::new((Box::new(recipe), OnceBox::new()))))
    }

    /// The missing values of a weight on PyTorch's `meta` device.
    pub fn absent() -> Storage {
        Storage(Backing::Absent)
    }

    /// Whether the values are missing.
    pub fn is_absent(&self) -> bool {
        matches!(self.0, Backing::Absent)
    }

    /// The number of bytes.
    pub fn size(&self) -> usize {
        match &self.0 {
            Backing::Shared(_, range) => range.len(),
            Backing::Deferred(deferred) => deferred.0.size(),
            Backing::Absent => 0,
        }
    }

    /// The bytes, made now if they were deferred.
    pub fn bytes(&self) -> Result<&[u8]> {
        match &self.0 {
            Backing::Shared(owner, range) => Ok(&owner.bytes()[range.clone()]),
            Backing::Deferred(deferred) => {
                let (recipe, made) = &**deferred;
                let buffer = made.get_or_try_init(|| {
                    let mut buffer = Buffer::zeroed(recipe.size())?;
                    recipe.write(&mut &mut *buffer).map_err(|error| invalid!("{error}"))?;
                    Ok::<_, Error>(Box::new(buffer))
                })?;
                Ok(buffer)
            }
            Backing::Absent => Err(invalid!("the model was saved without its weights, as one built on `meta` is")),
        }
    }

    /// A part of these bytes, without a copy. `None` if it lies outside them or they are not in memory.
    pub fn slice(&self, part: Range<usize>) -> Option<Storage> {
        let Backing::Shared(owner, range) = &self.0 else { return None };
        (part.start <= part.end && part.end <= range.len())
            .then(|| Storage(Backing::Shared(owner.clone(), range.start + part.start..range.start + part.end)))
    }

    /// Writes the bytes out without keeping deferred ones.
    pub fn write(&self, sink: &mut dyn Write) -> io::Result<()> {
        match &self.0 {
            Backing::Deferred(deferred) if deferred.1.get().is_none() => deferred.0.write(sink),
            Backing::Absent => Ok(()),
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
            Backing::Shared(owner, range) => format!("{:p}{range:?}", owner.address()),
            Backing::Deferred(deferred) => deferred.0.identity(),
            Backing::Absent => String::new(),
        }
    }
}

impl fmt::Debug for Storage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Storage({} bytes)", self.size())
    }
}
