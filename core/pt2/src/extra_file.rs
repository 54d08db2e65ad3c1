//! The files that a user saved beside the program. They mean nothing here, and are only copied to new archives.

use std::io::{self, Read, Write};

use depute_ir::{Recipe, Storage};
use zip::read::ZipReadOptions;

use crate::archive::{Zip, check_declared_size};

/// Below the archive's root.
pub(crate) const FOLDER: &str = "extra/";

/// It is read only if it is written out, so a large or damaged one cannot keep the model from running.
pub(crate) struct ExtraFile {
    pub file: Storage,
    pub zip: Zip,
    pub index: usize,
    pub name: String,
    pub size: usize,
}

impl ExtraFile {
    fn open<'z>(&self, zip: &'z mut Zip) -> Result<impl Read + 'z, Box<dyn std::error::Error>> {
        let raw = zip.by_index_raw(self.index)?;
        check_declared_size(raw.size(), raw.compressed_size(), &self.file)?;
        // PyTorch writes zero when its checksums are switched off.
        let options = ZipReadOptions::new().ignore_crc32(raw.crc32() == 0);
        drop(raw);
        Ok(zip.by_index_with_options(self.index, options)?)
    }

    fn copy_to(&self, sink: &mut dyn Write) -> io::Result<()> {
        let damaged = |cause: &dyn std::fmt::Display| {
            io::Error::other(format!("the extra file `{}` is damaged: {cause}", self.name))
        };
        let mut zip = self.zip.clone();
        let mut entry = self.open(&mut zip).map_err(|cause| damaged(&cause))?.take(self.size as u64 + 1);
        match io::copy(&mut entry, sink) {
            Ok(copied) if copied == self.size as u64 => Ok(()),
            Ok(_) => Err(damaged(&"it is not as long as declared")),
            Err(error) if error.kind() == io::ErrorKind::InvalidData => Err(damaged(&error)),
            Err(error) => Err(error),
        }
    }
}

impl Recipe for ExtraFile {
    fn size(&self) -> usize {
        self.size
    }

    fn write(&self, sink: &mut dyn Write) -> io::Result<()> {
        let files = self.file.mapped_files();
        files.reading(|| Ok::<_, depute_ir::Error>(self.copy_to(sink))).map_err(io::Error::other)?
    }

    fn identity(&self) -> String {
        format!("{} entry {}", self.file.key(), self.index)
    }
}
