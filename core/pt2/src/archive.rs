//! The zip file around a program.

use std::io::{Cursor, Read};

use depute_ir::{Buffer, Storage};
use hashbrown::HashMap;
use zip::{CompressionMethod, ZipArchive};

use crate::error::{damaged, unsupported};
use crate::{Error, Result};

/// Deflate cannot shrink data by more than about this, so a larger declared size is false.
const MOST_EXPANSION: u64 = 1100;
/// What a compressed JSON entry may come to. That of a Llama of 80 layers is under 10 MB.
const MOST_INFLATED_JSON: usize = 1 << 28;

pub(crate) struct Archive<'a> {
    file: &'a Storage,
    zip: ZipArchive<Cursor<&'a [u8]>>,
    /// The folder that holds everything, with its slash.
    root: String,
    /// The name under which the program was saved.
    pub program: String,
    /// Tied weights name one entry, and must get one storage.
    opened: HashMap<String, Storage>,
}

impl<'a> Archive<'a> {
    pub fn open(file: &'a Storage) -> Result<Self> {
        let bytes = file.bytes()?;
        if !crate::is_archive(bytes) {
            return Err(Error::Foreign("it is not a zip file".into()));
        }
        let zip = ZipArchive::new(Cursor::new(bytes)).map_err(|error| damaged!("it may be truncated ({error})"))?;
        let names: Vec<String> = zip.file_names().filter_map(|name| name.ok().map(String::from)).collect();
        let mut programs: Vec<(&str, &str)> = names.iter().filter_map(|name| program_entry(name)).collect();
        programs.sort_by_key(|(_, name)| (*name != "model", *name));
        let Some(&(root, program)) = programs.first() else { return Err(foreign(&names)) };
        if programs.len() > 1 {
            log::warn!("the archive holds {} programs; reading `{program}`", programs.len());
        }
        let mut archive =
            Archive { file, zip, root: root.to_owned(), program: program.to_owned(), opened: HashMap::new() };
        if let Some(order) = archive.entry("byteorder", "little".len())?
            && order.bytes()? == b"big"
        {
            return Err(unsupported!("the archive was saved on a big-endian machine"));
        }
        Ok(archive)
    }

    fn index(&self, path: &str) -> Option<usize> {
        self.zip.index_for_name(&format!("{}{path}", self.root))
    }

    /// The bytes of an entry below the root, in place. Of a compressed one, only the first `needed` are inflated.
    pub fn entry(&mut self, path: &str, needed: usize) -> Result<Option<Storage>> {
        if let Some(known) = self.opened.get(path) {
            return Ok(Some(known.clone()));
        }
        let Some(index) = self.index(path) else { return Ok(None) };
        let storage = self.extract(index, needed).map_err(|cause| damaged!("{path}: {cause}"))?;
        self.opened.insert(path.to_owned(), storage.clone());
        Ok(Some(storage))
    }

    pub fn json<T: serde::de::DeserializeOwned>(&mut self, path: &str) -> Result<Option<T>> {
        let Some(index) = self.index(path) else { return Ok(None) };
        let raw = self.zip.by_index_raw(index).map_err(|error| damaged!("{path}: {error}"))?;
        let checksum = raw.crc32();
        if raw.compression() != CompressionMethod::Stored && raw.size() > MOST_INFLATED_JSON as u64 {
            return Err(unsupported!(
                "{path} would inflate to {} bytes, and the limit is 256 MiB; store it as it is",
                raw.size()
            ));
        }
        drop(raw);
        let Some(text) = self.entry(path, MOST_INFLATED_JSON)? else { return Ok(None) };
        // PyTorch writes zero when its checksums are switched off.
        if checksum != 0 && checksum != crc32fast::hash(text.bytes()?) {
            return Err(damaged!("{path} does not match its checksum"));
        }
        serde_json::from_slice(text.bytes()?).map(Some).map_err(|error| damaged!("{path}: {error}"))
    }

    fn extract(&mut self, index: usize, needed: usize) -> Result<Storage, Box<dyn std::error::Error>> {
        let raw = self.zip.by_index_raw(index)?;
        let (size, stored_size) = (raw.size(), raw.compressed_size());
        if raw.compression() == CompressionMethod::Stored && !raw.encrypted() {
            let start = usize::try_from(raw.data_start().ok_or("it has no data")?)?;
            let part = self.file.slice(start..start.saturating_add(size.try_into()?));
            return Ok(part.ok_or("it reaches past the end of the file")?);
        }
        drop(raw);
        if stored_size > self.file.size() as u64 || size > (stored_size + 1).saturating_mul(MOST_EXPANSION) {
            return Err("its declared size is impossible".into());
        }
        let (mut bytes, mut entry) = (Buffer::zeroed(needed.min(size.try_into()?))?, self.zip.by_index(index)?);
        entry.read_exact(&mut bytes)?;
        // Reaching the end is what checks the checksum.
        if bytes.len() as u64 == size && entry.read(&mut [0])? != 0 {
            return Err("it is longer than declared".into());
        }
        Ok(Storage::new(bytes))
    }
}

/// The root folder and the program's name, for an entry such as `root/models/model.json`.
fn program_entry(name: &str) -> Option<(&str, &str)> {
    let (folder, file) = name.strip_suffix(".json")?.rsplit_once('/')?;
    let root = folder.strip_suffix("models").filter(|root| root.is_empty() || root.ends_with('/'))?;
    // macOS adds a hidden twin of every file.
    (!file.starts_with("._")).then_some((root, file))
}

fn foreign(names: &[String]) -> Error {
    const HOW: &str = "write one with `torch.export.save(torch.export.export(model, example_inputs), \"model.pt2\")`";
    let holds = |ending: &str| names.iter().any(|name| name.ends_with(ending));
    Error::Foreign(if holds("serialized_exported_program.json") {
        "it was saved by torch 2.7 or older; export it again with torch 2.9 or newer".into()
    } else if holds("constants.pkl") {
        format!("it is a TorchScript file; {HOW}")
    } else if holds("data.pkl") {
        format!("it is a checkpoint from `torch.save`, which holds no graph; {HOW}")
    } else {
        format!("this zip file holds no exported program; {HOW}")
    })
}
