//! The `.dpt` file. `docs/artifact.md` describes its layout.

mod codec;
mod decode;
mod encode;
mod wire;

use std::io::{self, Write};

use depute_ir::{Compiled, MappedFiles, Program, Storage};
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use crate::{Error, Result};

/// The format version that this release writes. It reads this one and every earlier one.
pub const FORMAT_VERSION: u32 = 1;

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
        let (wire, segments) = program.mapped_files().reading(|| encode::program(program))?;
        let description =
            codec::encode(&(wire, segments.iter().map(|segment| segment.size() as u64).collect::<Vec<_>>()))?;
        let numbers = [u64::from(FORMAT_VERSION), description.len() as u64, xxh3_64(&description)];
        let front = [&MAGIC[..], numbers.map(u64::to_le_bytes).as_flattened(), &description].concat();
        Ok(Artifact { front, segments, files: program.mapped_files().clone() })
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

/// The checked bytes that describe the program.
fn description(bytes: &[u8]) -> Result<&[u8]> {
    if !is_artifact(bytes) {
        return Err(damaged("it does not start as an artifact does"));
    }
    let (header, rest) = bytes.split_first_chunk::<HEADER_BYTES>().ok_or_else(|| damaged("it is truncated"))?;
    let [version, length, checksum] = [1, 2, 3].map(|field| u64::from_le_bytes(header.as_chunks().0[field]));
    match u32::try_from(version) {
        Ok(FORMAT_VERSION) => {}
        Ok(found @ FORMAT_VERSION..) => return Err(Error::TooNew { found, known: FORMAT_VERSION }),
        _ => return Err(damaged("its format version is not one that exists")),
    }
    let description =
        usize::try_from(length).ok().and_then(|length| rest.get(..length)).ok_or_else(|| damaged("it is truncated"))?;
    if xxh3_64(description) == checksum {
        Ok(description)
    } else {
        Err(damaged("the program does not match its checksum"))
    }
}

/// Reads and verifies the program in an artifact. Its weights are views of `file`, and are not touched.
pub fn read(file: &Storage) -> Result<Program> {
    file.mapped_files().reading(|| decode_file(file))
}

fn decode_file(file: &Storage) -> Result<Program> {
    let description = description(file.bytes()?)?;
    let (wire, sizes): (wire::Program, Vec<u64>) = codec::decode(description)?;
    let mut end = HEADER_BYTES + description.len();
    let mut segments = Vec::new();
    for size in sizes {
        let start = end.next_multiple_of(ALIGNMENT);
        end = start.saturating_add(usize::try_from(size).unwrap_or(usize::MAX));
        segments.push(file.slice(start..end).ok_or_else(|| damaged("it is truncated"))?);
    }
    match (end + CHECKSUM_BYTES).cmp(&file.size()) {
        std::cmp::Ordering::Equal => decode::program(wire, &segments),
        std::cmp::Ordering::Greater => Err(damaged("it is truncated")),
        std::cmp::Ordering::Less => Err(damaged("there are extra bytes at its end")),
    }
}

/// Checks the weights against their checksum, which [`read`] leaves out because it would touch them all.
pub fn check_weights(file: &Storage) -> Result<()> {
    file.mapped_files().reading(|| check_segments(file.bytes()?))
}

fn check_segments(bytes: &[u8]) -> Result<()> {
    match bytes[HEADER_BYTES + description(bytes)?.len()..].split_last_chunk() {
        Some((data, checksum)) if xxh3_64(data) == u64::from_le_bytes(*checksum) => Ok(()),
        _ => Err(damaged("the weights do not match their checksum")),
    }
}

/// Encodes a program as a delegate's blob and constants, for a backend whose compiled form is itself a program.
pub fn embed(program: &Program) -> Result<Compiled> {
    let (wire, constants) = encode::program(program)?;
    Ok(Compiled::new(codec::encode(&wire)?, constants))
}

/// The program that [`embed`] encoded.
pub fn extract(compiled: &Compiled) -> Result<Program> {
    decode::program(codec::decode(&compiled.blob)?, &compiled.constants)
}
