//! NVRTC for one GPU, behind a cache on disk.

use std::io::Write;
use std::path::{Path, PathBuf};

use xxhash_rust::xxh3::{xxh3_64, xxh3_128};

use crate::Result;
use crate::api::{LibrarySearch, Nvrtc, OPTIONS};

pub struct Compiler {
    pub nvrtc: Nvrtc,
    architecture: String,
    cache: Option<PathBuf>,
}

impl Compiler {
    /// A GPU that is newer than NVRTC gets PTX, which its driver finishes.
    pub fn open(search: &LibrarySearch, newest: u32, capability: u32, cache: Option<PathBuf>) -> Result<Compiler> {
        let nvrtc = Nvrtc::open(search, newest, capability)?;
        let known = nvrtc.capabilities.iter().copied().rfind(|known| *known <= capability).unwrap_or(capability);
        let architecture = format!("{}_{known}", if known == capability { "sm" } else { "compute" });
        Ok(Compiler { nvrtc, architecture, cache })
    }

    /// Compiles without the cache.
    pub fn compile(&self, source: &str) -> Result<Vec<u8>> {
        Ok(self.nvrtc.compile(source, &self.architecture, &[])?.image)
    }

    /// What the assembler says of each kernel's registers, spills and shared memory.
    pub fn report(&self, source: &str) -> Result<String> {
        Ok(self.nvrtc.compile(source, &self.architecture, &["--ptxas-options=--verbose"])?.log)
    }

    /// A cached file is the image and then its checksum. One that is damaged is made again.
    pub fn image(&self, source: &str) -> Result<Vec<u8>> {
        let key = xxh3_128(format!("{} {} {OPTIONS:?}\n{source}", self.nvrtc.version, self.architecture).as_bytes());
        let path = self.cache.as_ref().map(|folder| folder.join("cuda").join(format!("{key:032x}")));
        let cached = path.as_ref().and_then(|path| std::fs::read(path).ok()).unwrap_or_default();
        if let Some((image, _)) =
            cached.split_last_chunk().filter(|(image, sum)| xxh3_64(image) == u64::from_le_bytes(**sum))
        {
            return Ok(image.to_vec());
        }
        let image = self.compile(source)?;
        if let Some((path, Err(error))) = path.as_ref().map(|path| (path, store(path, &image))) {
            log::warn!("the compiled kernels could not be cached in {}: {error}", path.display());
        }
        Ok(image)
    }
}

fn store(path: &Path, image: &[u8]) -> std::io::Result<()> {
    let folder = path.parent().unwrap_or(path);
    std::fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(&[image, &xxh3_64(image).to_le_bytes()].concat())?;
    file.persist(path).map(drop).map_err(|failure| failure.error)
}
