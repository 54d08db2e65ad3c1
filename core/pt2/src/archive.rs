//! The zip file around a program.

use std::io::{Cursor, Read, Seek};

use depute_ir::{Buffer, Storage};
use hashbrown::{HashMap, HashSet};
use zip::read::{ArchiveOffset, Config, ZipFile};
use zip::{CompressionMethod, ZipArchive};

use crate::error::{damaged, unsupported};
use crate::extra_file::{self, ExtraFile};
use crate::{Error, Result};

/// Deflate cannot shrink data by more than about this, so a larger declared size is false.
const MOST_EXPANSION: u64 = 1100;
/// What a compressed JSON entry may come to. That of a Llama of 80 layers is under 10 MB.
const MOST_INFLATED_JSON: usize = 1 << 28;

pub(crate) type Zip = ZipArchive<Cursor<FileBytes>>;

/// A storage whose bytes are known to be there.
#[derive(Clone)]
pub(crate) struct FileBytes(pub Storage);

impl AsRef<[u8]> for FileBytes {
    fn as_ref(&self) -> &[u8] {
        self.0.bytes().unwrap_or_default()
    }
}

pub(crate) struct Archive<'a> {
    file: &'a Storage,
    zip: Zip,
    /// The folder that holds everything, with its slash.
    root: String,
    /// The names under which its programs were saved, `model` first.
    pub programs: Vec<String>,
    /// The one that is being read.
    pub program: String,
    /// Tied weights name one entry, and must get one storage.
    opened: HashMap<String, Storage>,
    /// How much of the file the nested files that were opened take.
    nested_bytes: u64,
}

impl<'a> Archive<'a> {
    pub fn open(file: &'a Storage) -> Result<Self> {
        if !crate::is_archive(file.bytes()?) {
            return Err(Error::Foreign("it is not a zip file".into()));
        }
        let zip = open_zip(Cursor::new(FileBytes(file.clone())))
            .map_err(|error| damaged!("it may be truncated ({error})"))?;
        let names: Vec<String> = zip.file_names().filter_map(|name| name.ok().map(String::from)).collect();
        let mut programs = programs_among(&names);
        programs.sort_by_key(|(_, name)| (*name != "model", *name));
        let Some(&(root, program)) = programs.first() else { return Err(foreign(&names)) };
        let siblings = programs.iter().filter(|(own_root, _)| *own_root == root);
        let mut archive = Archive {
            file,
            zip,
            root: root.to_owned(),
            programs: siblings.map(|(_, name)| (*name).to_owned()).collect(),
            program: program.to_owned(),
            opened: HashMap::new(),
            nested_bytes: 0,
        };
        if let Some(order) = archive.entry("byteorder", "little".len())?
            && order.bytes()? == b"big"
        {
            return Err(unsupported!("the archive was saved on a big-endian machine"));
        }
        Ok(archive)
    }

    /// Goes on to another of its programs.
    pub fn turn_to(&mut self, program: &str) {
        program.clone_into(&mut self.program);
        // The next program may read further into a compressed entry, and may name the same nested files.
        self.opened.clear();
        self.nested_bytes = 0;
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

    /// An entry that is itself a file to be parsed. Each must be asked for only once.
    pub fn nested_file(&mut self, path: &str) -> Result<Storage> {
        let index = self.index(path).ok_or_else(|| damaged!("{path} is missing"))?;
        let stored_size = self.zip.by_index_raw(index).map_err(|error| damaged!("{path}: {error}"))?.compressed_size();
        // Entries that overlap would have the same bytes parsed any number of times.
        self.nested_bytes = self.nested_bytes.saturating_add(stored_size);
        if self.nested_bytes > self.file.size() as u64 {
            return Err(damaged!("{path} overlaps another entry or the end of the file"));
        }
        self.extract(index, usize::MAX).map_err(|cause| damaged!("{path}: {cause}"))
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

    /// The user's `extra_files`, by name.
    pub fn extra_files(&mut self) -> Result<Vec<(String, Storage)>> {
        let folder = format!("{}{}", self.root, extra_file::FOLDER);
        let mut extras = Vec::new();
        for index in 0..self.zip.len() {
            let Some(Ok(path)) = self.zip.name_for_index(index) else { continue };
            let Some(name) = path.strip_prefix(&folder).filter(|_| !path.ends_with('/')) else { continue };
            let name = name.to_owned();
            let size = self.zip.by_index_raw(index).map_err(|error| damaged!("{folder}{name}: {error}"))?.size();
            let size = usize::try_from(size).unwrap_or(usize::MAX).min(isize::MAX as usize);
            let extra = ExtraFile { file: self.file.clone(), zip: self.zip.clone(), index, name: name.clone(), size };
            extras.push((name, Storage::deferred(extra)));
        }
        Ok(extras)
    }

    fn extract(&mut self, index: usize, needed: usize) -> Result<Storage, Box<dyn std::error::Error>> {
        let raw = self.zip.by_index_raw(index)?;
        let size = raw.size();
        let stored_size = raw.compressed_size();
        if let Some(part) = stored_bytes(&raw, self.file)? {
            return Ok(part);
        }
        drop(raw);
        check_declared_size(size, stored_size, self.file)?;
        let mut bytes = Buffer::zeroed(needed.min(size.try_into()?))?;
        let mut entry = self.zip.by_index(index)?;
        entry.read_exact(&mut bytes)?;
        // Reaching the end is what checks the checksum.
        if bytes.len() as u64 == size && entry.read(&mut [0])? != 0 {
            return Err("it is longer than declared".into());
        }
        Ok(Storage::new(bytes))
    }
}

/// The part of `file` that an entry's bytes are, unless they are compressed.
pub(crate) fn stored_bytes(
    entry: &ZipFile<'_, Cursor<FileBytes>>,
    file: &Storage,
) -> Result<Option<Storage>, Box<dyn std::error::Error>> {
    if entry.compression() != CompressionMethod::Stored || entry.encrypted() {
        return Ok(None);
    }
    let start = usize::try_from(entry.data_start().ok_or("it has no data")?)?;
    let part = file.slice(start..start.saturating_add(entry.size().try_into()?));
    Ok(Some(part.ok_or("it reaches past the end of the file")?))
}

/// Opens a zip file that starts at its first byte.
///
/// Left to guess where it starts, the zip crate overlooks the 76 bytes of zip64 records that PyTorch always writes. It
/// then goes astray if the directory's first entry is just that long, which depends on the name of the file.
pub fn open_zip<R: Read + Seek>(reader: R) -> zip::result::ZipResult<ZipArchive<R>> {
    ZipArchive::with_config(Config { archive_offset: ArchiveOffset::Known(0) }, reader)
}

pub(crate) fn check_declared_size(size: u64, stored_size: u64, file: &Storage) -> Result<(), &'static str> {
    if stored_size > file.size() as u64 || size > (stored_size + 1).saturating_mul(MOST_EXPANSION) {
        return Err("its declared size is impossible");
    }
    Ok(())
}

/// The root folder and name of each program. Below a root a user may save files of any name, so only the outermost
/// roots count.
fn programs_among(names: &[String]) -> Vec<(&str, &str)> {
    let mut programs: Vec<_> = names.iter().filter_map(|name| program_entry(name)).collect();
    let mut roots: Vec<_> = names.iter().filter_map(|name| folder_of(name, "archive_format")).collect();
    if roots.is_empty() {
        roots.extend(programs.iter().map(|(root, _)| *root));
    }
    let depth = |root: &str| root.matches('/').count();
    let least = roots.iter().map(|root| depth(root)).min();
    let outermost: HashSet<&str> = roots.into_iter().filter(|root| Some(depth(root)) == least).collect();
    programs.retain(|(root, _)| outermost.contains(root));
    programs
}

/// The folder of `path` with its slash, if the last part of `path` is `name`.
fn folder_of<'p>(path: &'p str, name: &str) -> Option<&'p str> {
    path.strip_suffix(name).filter(|folder| folder.is_empty() || folder.ends_with('/'))
}

/// The root folder and the program's name, for an entry such as `root/models/model.json`.
fn program_entry(name: &str) -> Option<(&str, &str)> {
    let (folder, file) = name.strip_suffix(".json")?.rsplit_once('/')?;
    let root = folder_of(folder, "models")?;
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
