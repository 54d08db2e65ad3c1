//! Programs in files.

use std::path::Path;

use depute_ir::{Program, Storage};
use depute_runtime::artifact::{self, Artifact};
use depute_runtime::{Package, Session};

use crate::error::about;
use crate::pending_file::PendingFile;
use crate::{Error, Result, tensor_file};

/// Reads a `.pt2` archive or an artifact, told apart by content. The weights are mapped, not copied.
///
/// Of several methods it gives the [default](Package::default_method) one.
pub fn load(path: impl AsRef<Path>) -> Result<Program> {
    about(path.as_ref(), || from_storage(&Storage::map_file(path.as_ref())?))
}

/// Like [`load`], from bytes that are in memory already.
pub fn from_storage(file: &Storage) -> Result<Program> {
    match file.bytes()? {
        #[cfg(feature = "pt2")]
        bytes if depute_pt2::is_archive(bytes) => Ok(depute_pt2::read(file)?),
        _ => Ok(package_from_storage(file)?.default_method().1.clone()),
    }
}

/// Like [`load`], for all the methods of an artifact or all the programs of an archive. A lone one is `forward`.
pub fn load_package(path: impl AsRef<Path>) -> Result<Package> {
    about(path.as_ref(), || package_from_storage(&Storage::map_file(path.as_ref())?))
}

/// Like [`load_package`], from bytes that are in memory already.
pub fn package_from_storage(file: &Storage) -> Result<Package> {
    match file.bytes()? {
        bytes if artifact::is_artifact(bytes) => Ok(artifact::read_package(file)?),
        #[cfg(feature = "pt2")]
        bytes if depute_pt2::is_archive(bytes) => match &depute_pt2::read_all(file)?[..] {
            [(_, lone)] => Ok(lone.clone().into()),
            several => Ok(Package::new(several.to_vec())?),
        },
        #[cfg(not(feature = "pt2"))]
        [b'P', b'K', ..] => Err(Error::Format("reading a .pt2 archive needs depute's feature `pt2`".into())),
        bytes => Err(Error::Format(foreign(bytes))),
    }
}

/// Writes an artifact. If that fails, a file that was at `path` stays whole.
pub fn save(program: &Program, path: impl AsRef<Path>) -> Result<()> {
    save_package(&program.clone().into(), path)
}

/// Like [`save`], for several methods.
pub fn save_package(package: &Package, path: impl AsRef<Path>) -> Result<()> {
    let artifact = Artifact::of_package(package)?;
    PendingFile::write(path.as_ref(), |sink| Ok(artifact.write(sink)?))?.commit()
}

/// Writes a program with no delegates as a `.pt2` archive. If that fails, a file that was at `path` stays whole.
#[cfg(feature = "pt2")]
pub fn save_pt2(program: &Program, path: impl AsRef<Path>) -> Result<()> {
    PendingFile::write(path.as_ref(), |sink| Ok(depute_pt2::write(program, sink)?))?.commit()
}

/// Writes a file for ExecuTorch's runtime. If that fails, a file that was at `path` stays whole.
#[cfg(feature = "pte")]
pub fn save_pte(package: &Package, path: impl AsRef<Path>) -> Result<()> {
    let file = depute_pte::Pte::new(package.methods())?;
    PendingFile::write(path.as_ref(), |sink| Ok(file.write(sink)?))?.commit()
}

/// Whether a name ends in `.pte`, in any case.
#[doc(hidden)]
pub fn is_pte(path: &Path) -> bool {
    path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("pte"))
}

/// Writes a session's state as a safetensors file. If that fails, a file that was at `path` stays whole.
pub fn save_state(session: &mut Session, path: impl AsRef<Path>) -> Result<()> {
    tensor_file::write(path, &session.state()?)
}

/// Gives a session the state that [`save_state`] wrote. If that fails, the session is as it was.
pub fn restore_state(session: &mut Session, path: impl AsRef<Path>) -> Result<()> {
    let saved = tensor_file::read(&path)?;
    about(path.as_ref(), || Ok(session.restore_state(&tensor_file::borrow(&saved)?)?))
}

fn foreign(bytes: &[u8]) -> String {
    const HOW: &str = "export with `torch.export.save(torch.export.export(model, example_inputs), \"model.pt2\")`";
    let what = match bytes {
        [] => return "the file is empty".into(),
        _ if bytes.starts_with(b"version https://git-lfs") => {
            return "this is a Git LFS pointer; run `git lfs pull`".into();
        }
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] => "a safetensors file, which holds no graph",
        [_, _, _, _, b'E', b'T', b'1', b'2', ..] => "a .pte file, which only ExecuTorch's runtime runs",
        [0x80, 2..=5, ..] => "a pickle, such as an old `torch.save` checkpoint",
        [0x08, 1..=20, 0x12 | 0x3a, ..] => "an ONNX model",
        _ => return format!("neither a .pt2 archive nor a depute artifact; {HOW}"),
    };
    format!("this looks like {what}, not a .pt2 archive or a depute artifact; {HOW}")
}
