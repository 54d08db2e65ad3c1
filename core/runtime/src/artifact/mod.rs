//! The `.dpt` file. `docs/artifact.md` describes its layout.

mod codec;
mod decode;
mod description;
#[doc(hidden)]
pub mod embedded;
mod encode;
mod format_1;
mod sections;
mod wire;

use std::io::{self, Write};

use depute_ir::{Compiled, MappedFiles, Program, Storage};
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use crate::{Error, Package, Result};
use description::Description;

/// The format version that this release writes. It reads this one and every earlier one.
pub const FORMAT_VERSION: u32 = 2;

const MAGIC: &[u8; 8] = b"\x89DEPUTE\n";
const HEADER_BYTES: usize = 32;
const CHECKSUM_BYTES: usize = 8;
const ALIGNMENT: usize = 64;

/// Whether these bytes start as an artifact does.
pub fn is_artifact(bytes: &[u8]) -> bool {
    bytes.starts_with(MAGIC)
}

/// A program that is ready to be written. Its weights are read, or made, only as they are written.
pub struct Artifact {
    front: Vec<u8>,
    segments: Vec<Storage>,
    files: MappedFiles,
}

impl Artifact {
    /// Encodes a program. The same program always gives the same bytes.
    pub fn new(program: &Program) -> Result<Artifact> {
        Artifact::of_package(&program.clone().into())
    }

    /// Encodes several methods.
    pub fn of_package(package: &Package) -> Result<Artifact> {
        let files = package.mapped_files();
        let (mut description, segments) = files.reading(|| encode::package(&package.with_shared_weights()?))?;
        description.segment_sizes = segments.iter().map(|segment| segment.size() as u64).collect();
        let description = description.to_bytes()?;
        let numbers = [u64::from(FORMAT_VERSION), description.len() as u64, xxh3_64(&description)];
        let front = [&MAGIC[..], numbers.map(u64::to_le_bytes).as_flattened(), &description].concat();
        Ok(Artifact { front, segments, files })
    }

    /// The size of the file.
    pub fn size(&self) -> u64 {
        let end = self
            .segments
            .iter()
            .fold(self.front.len(), |end, segment| end.next_multiple_of(ALIGNMENT) + segment.size());
        (end + CHECKSUM_BYTES) as u64
    }

    /// Writes the file.
    pub fn write(&self, sink: &mut dyn Write) -> Result<()> {
        // Checked before the checksum is written, so that not even a pipe gets a whole artifact of changed weights.
        let checksum = self.files.reading(|| self.write_contents(sink))?;
        Ok(sink.write_all(&checksum.to_le_bytes())?)
    }

    /// Gives the segments' checksum.
    fn write_contents(&self, sink: &mut dyn Write) -> Result<u64> {
        sink.write_all(&self.front)?;
        let mut data = Summing { sink, checksum: Xxh3::new(), position: self.front.len() };
        for segment in &self.segments {
            let start = data.position.next_multiple_of(ALIGNMENT);
            data.write_all(&[0; ALIGNMENT][..start - data.position])?;
            segment.write(&mut data)?;
            if data.position != start + segment.size() {
                return Err(io::Error::other("a backend's constant is not as long as it says").into());
            }
        }
        Ok(data.checksum.digest())
    }
}

struct Summing<'a> {
    sink: &'a mut dyn Write,
    checksum: Xxh3,
    position: usize,
}

impl Write for Summing<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        // A piece at a time, so that the checksum reads what is still in the cache.
        let written = self.sink.write(&bytes[..bytes.len().min(1 << 18)])?;
        self.checksum.update(&bytes[..written]);
        self.position += written;
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.sink.flush()
    }
}

fn damaged(cause: &str) -> Error {
    Error::Damaged(cause.to_owned())
}

/// The start of a file, which matches its checksum.
struct Front<'a> {
    version: u32,
    description: &'a [u8],
}

impl Front<'_> {
    fn of(bytes: &[u8]) -> Result<Front<'_>> {
        if !is_artifact(bytes) {
            return Err(damaged("it does not start as an artifact does"));
        }
        let truncated = || damaged("it is truncated");
        let (header, rest) = bytes.split_first_chunk::<HEADER_BYTES>().ok_or_else(truncated)?;
        let field = |position: usize| u64::from_le_bytes(header.as_chunks().0[position]);
        let version = match u32::try_from(field(1)) {
            Ok(version @ 1..=FORMAT_VERSION) => version,
            Ok(found @ 1..) => return Err(Error::TooNew { found, known: FORMAT_VERSION }),
            _ => return Err(damaged("its format version is not one that exists")),
        };
        let length = usize::try_from(field(2)).map_err(|_| truncated())?;
        let description = rest.get(..length).ok_or_else(truncated)?;
        if xxh3_64(description) != field(3) {
            return Err(damaged("the program does not match its checksum"));
        }
        Ok(Front { version, description })
    }

    fn size(&self) -> usize {
        HEADER_BYTES + self.description.len()
    }

    fn decode(&self) -> Result<Description> {
        match self.version {
            1 => format_1::read_file(self.description),
            _ => Description::from_bytes(self.description),
        }
    }
}

/// Reads and verifies the program in an artifact, or its [default method](Package::default_method). Its weights are
/// views of `file`, and are not touched.
pub fn read(file: &Storage) -> Result<Program> {
    Ok(read_package(file)?.default_method().1.clone())
}

/// Like [`read`], for all the methods.
pub fn read_package(file: &Storage) -> Result<Package> {
    file.mapped_files().reading(|| decode_file(file))
}

fn decode_file(file: &Storage) -> Result<Package> {
    let front = Front::of(file.bytes()?)?;
    let description = front.decode()?;
    let mut end = front.size();
    let mut segments = Vec::new();
    for &size in &description.segment_sizes {
        let start = end.next_multiple_of(ALIGNMENT);
        end = start.saturating_add(usize::try_from(size).unwrap_or(usize::MAX));
        segments.push(file.slice(start..end).ok_or_else(|| damaged("it is truncated"))?);
    }
    match (end + CHECKSUM_BYTES).cmp(&file.size()) {
        std::cmp::Ordering::Equal => decode::package(description, &segments),
        std::cmp::Ordering::Greater => Err(damaged("it is truncated")),
        std::cmp::Ordering::Less => Err(damaged("there are extra bytes at its end")),
    }
}

/// Checks the weights against their checksum, which [`read`] leaves out because it would touch them all.
pub fn check_weights(file: &Storage) -> Result<()> {
    file.mapped_files().reading(|| check_segments(file.bytes()?))
}

fn check_segments(bytes: &[u8]) -> Result<()> {
    match bytes[Front::of(bytes)?.size()..].split_last_chunk() {
        Some((data, checksum)) if xxh3_64(data) == u64::from_le_bytes(*checksum) => Ok(()),
        _ => Err(damaged("the weights do not match their checksum")),
    }
}

/// Encodes a program as a delegate's blob and constants, for a backend whose compiled form is itself a program.
#[deprecated = "give your blob an encoding of its own, and number it with `Compiled::version`"]
pub fn embed(program: &Program) -> Result<Compiled> {
    embedded::write(program)
}

/// The program that [`embed`] encoded, in this release or an earlier one.
#[deprecated = "give your blob an encoding of its own, and number it with `Compiled::version`"]
pub fn extract(compiled: &Compiled) -> Result<Program> {
    embedded::read(compiled)
}
