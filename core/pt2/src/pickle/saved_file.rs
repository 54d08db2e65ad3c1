//! The `torch.save` file of one weight. Its tensors' bytes stay where they are in the archive.

use std::io::Cursor;

use depute_ir::{DType, Storage, Strided, Tensor};

use super::{parser, subclass};
use crate::Result;
use crate::archive::{FileBytes, Zip, open_zip, stored_bytes};
use crate::error::{damaged, unsupported};

const PICKLE: &str = "data.pkl";

/// One of the plain tensors that make up a quantized weight.
#[derive(Clone)]
pub(crate) struct Part {
    /// Its name in the subclass, such as `qdata`.
    pub attribute: &'static str,
    pub tensor: Tensor,
    /// That of its storage, as the file declares it.
    checksum: u32,
}

#[derive(Clone)]
pub(crate) struct SavedWeight {
    pub parts: Vec<Part>,
}

/// Equal for equal parts, and known without reading their values.
#[derive(PartialEq, Eq, Hash)]
pub(crate) struct Fingerprint {
    attribute: &'static str,
    dtype: DType,
    layout: Strided,
    checksum: u32,
}

impl SavedWeight {
    pub fn read(file: &Storage) -> Result<SavedWeight> {
        let mut file = SavedFile::open(file)?;
        let pickle = file.pickle()?;
        let mut parts = Vec::new();
        for inner in subclass::inner_tensors(&parser::parse(&pickle)?)? {
            let attribute = inner.attribute;
            let entry = match inner.storage_key {
                Some(key) => file.entry(&format!("data/{key}"))?,
                None => Entry { bytes: Storage::absent(), checksum: 0 },
            };
            let tensor = Tensor::new(inner.dtype, inner.layout, entry.bytes);
            let tensor = tensor.map_err(|error| damaged!("its `{attribute}`: {error}"))?;
            parts.push(Part { attribute, tensor, checksum: entry.checksum });
        }
        Ok(SavedWeight { parts })
    }

    pub fn fingerprints(&self) -> Vec<Fingerprint> {
        let fingerprint = |part: &Part| Fingerprint {
            attribute: part.attribute,
            dtype: part.tensor.dtype(),
            layout: part.tensor.layout().clone(),
            checksum: part.checksum,
        };
        self.parts.iter().map(fingerprint).collect()
    }

    /// Whether two weights with equal fingerprints really hold the same bytes.
    pub fn has_the_bytes_of(&self, other: &SavedWeight) -> bool {
        let are_equal = |(own, other): (&Part, &Part)| own.bytes() == other.bytes();
        self.parts.iter().zip(&other.parts).all(are_equal)
    }
}

impl Part {
    fn bytes(&self) -> Option<&[u8]> {
        self.tensor.storage().bytes().ok()
    }
}

struct SavedFile<'a> {
    bytes: &'a Storage,
    zip: Zip,
    /// The folder that holds everything, with its slash.
    root: String,
}

struct Entry {
    bytes: Storage,
    checksum: u32,
}

impl<'a> SavedFile<'a> {
    fn open(bytes: &'a Storage) -> Result<Self> {
        let zip = open_zip(Cursor::new(FileBytes(bytes.clone())))
            .map_err(|error| damaged!("it is no file of `torch.save` ({error})"))?;
        let root = zip.file_names().find_map(|name| Some(name.ok()?.strip_suffix(PICKLE)?.to_owned()));
        Ok(SavedFile { bytes, zip, root: root.ok_or_else(|| damaged!("its {PICKLE} is missing"))? })
    }

    fn entry(&mut self, path: &str) -> Result<Entry> {
        let index = self.zip.index_for_name(&format!("{}{path}", self.root));
        let index = index.ok_or_else(|| damaged!("its {} is missing", path.escape_debug()))?;
        let raw = self.zip.by_index_raw(index).map_err(|error| damaged!("its {path}: {error}"))?;
        let stored = stored_bytes(&raw, self.bytes).map_err(|cause| damaged!("its {path}: {cause}"))?;
        let bytes = stored.ok_or_else(|| unsupported!("its {path} is compressed, which `torch.save` never does"))?;
        Ok(Entry { bytes, checksum: raw.crc32() })
    }

    /// A copy, since a mapped file may change after its text has been checked.
    fn pickle(&mut self) -> Result<Vec<u8>> {
        let entry = self.entry(PICKLE)?;
        parser::check_length(entry.bytes.size())?;
        let pickle = entry.bytes.bytes()?.to_vec();
        // PyTorch writes zero when its checksums are switched off.
        if entry.checksum != 0 && entry.checksum != crc32fast::hash(&pickle) {
            return Err(damaged!("its pickle does not match its checksum"));
        }
        Ok(pickle)
    }
}
