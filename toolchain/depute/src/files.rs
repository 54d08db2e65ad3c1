//! Programs in files.

use std::path::Path;

use depute_ir::{Program, Storage};
use depute_runtime::artifact::{self, Artifact};

use crate::error::about;
use crate::pending_file::PendingFile;
use crate::{Error, Result};

/// Reads a `.pt2` archive or an artifact, told apart by content. The weights are mapped, not copied.
pub fn load(path: impl AsRef<Path>) -> Result<Program> {
    about(path.as_ref(), || from_storage(&Storage::map_file(path.as_ref())?))
}

/// Like [`load`], from bytes that are in memory already.
pub fn from_storage(file: &Storage) -> Result<Program> {
    match file.bytes()? {
        bytes if artifact::is_artifact(bytes) => Ok(artifact::read(file)?),
        #[cfg(feature = "pt2")]
        bytes if depute_pt2::is_archive(bytes) => Ok(depute_pt2::read(file)?),
        #[cfg(not(feature = "pt2"))]
        [b'P', b'K', ..] => Err(Error::Format("reading a .pt2 archive needs depute's feature `pt2`".into())),
        bytes => Err(Error::Format(foreign(bytes))),
    }
}

/// Writes an artifact. If that fails, a file that was at `path` stays whole.
pub fn save(program: &Program, path: impl AsRef<Path>) -> Result<()> {
    let artifact = Artifact::new(program)?;
    PendingFile::write(path.as_ref(), |sink| Ok(artifact.write(sink)?))?.commit()
}

/// Writes a program with no delegates as a `.pt2` archive. If that fails, a file that was at `path` stays whole.
#[cfg(feature = "pt2")]
pub fn save_pt2(program: &Program, path: impl AsRef<Path>) -> Result<()> {
    PendingFile::write(path.as_ref(), |sink| Ok(depute_pt2::write(program, sink)?))?.commit()
}

fn foreign(bytes: &[u8]) -> String {
    const HOW: &str = "export with `torch.export.save(torch.export.export(model, example_inputs), \"model.pt2\")`";
    let what = match bytes {
        [] => return "the file is empty".into(),
        _ if bytes.starts_with(b"version https://git-lfs") => {
            return "this is a Git LFS pointer; run `git lfs pull`".into();
        }
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] => "a safetensors file, which holds no graph",
        [0x80, 2..=5, ..] => "a pickle, such as an old `torch.save` checkpoint",
        [0x08, 1..=20, 0x12 | 0x3a, ..] => "an ONNX model",
        _ => return format!("neither a .pt2 archive nor a depute artifact; {HOW}"),
    };
    format!("this looks like {what}, not a .pt2 archive or a depute artifact; {HOW}")
}
