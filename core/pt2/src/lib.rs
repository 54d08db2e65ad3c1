//! PyTorch's `.pt2` archives, which `torch.export.save` writes. This is the only crate that knows their schema.
//!
//! [`read()`] takes default, strict and decomposed exports alike, and gives a functional [`Program`]: in-place ops
//! become values and write-backs, getitem nodes are made, size arithmetic is folded into arguments, and each node gets
//! a source_fn. Weights stay where they are in the file, also the quantized ones that torchao pickles.

mod archive;
mod error;
mod extra_file;
mod pickle;
mod read;
mod schema;
mod write;

use depute_ir::{Program, Storage};

#[doc(hidden)]
pub use archive::open_zip;
pub use error::Error;
use error::Result;

/// Where a program's custom metadata says which rank of a sharded program it is.
const RANK_KEY: &str = "depute_rank";

/// Whether these bytes start as a zip file does, which a `.pt2` archive is.
pub fn is_archive(bytes: &[u8]) -> bool {
    bytes.starts_with(b"PK\x03\x04")
}

/// Reads the program in an archive. Its weights are views of `file`, which [`Storage::map_file`] gives.
pub fn read(file: &Storage) -> Result<Program> {
    file.mapped_files().reading(|| {
        let mut archive = archive::Archive::open(file)?;
        if archive.programs.len() > 1 {
            log::warn!("the archive holds {} programs; reading `{}`", archive.programs.len(), archive.program);
        }
        read::program(&mut archive)
    })
}

/// Reads every program in an archive, with the name under which it was saved. The one that [`read()`] gives is first.
pub fn read_all(file: &Storage) -> Result<Vec<(String, Program)>> {
    file.mapped_files().reading(|| {
        let mut archive = archive::Archive::open(file)?;
        let mut programs = Vec::new();
        for name in archive.programs.clone() {
            archive.turn_to(&name);
            programs.push((name, read::program(&mut archive)?));
        }
        Ok(programs)
    })
}

/// Writes a program with no delegates as an archive that `torch.export.load` opens, with its extra files.
pub fn write(program: &Program, sink: &mut dyn std::io::Write) -> Result<()> {
    program.mapped_files().reading(|| write::program(program, sink))
}
