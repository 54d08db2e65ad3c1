//! Output files that appear whole or not at all.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::{fs, thread};

use depute_ir::LARGE_PAGE;

use crate::destination::Destination;
use crate::error::about;
use crate::{Result, access};

/// A file that is fully written under a temporary name. It is removed again unless it is committed.
pub(crate) struct PendingFile<'a> {
    path: &'a Path,
    temporary: Option<(tempfile::TempPath, PathBuf)>,
}

impl<'a> PendingFile<'a> {
    pub fn write(path: &'a Path, fill: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<Self> {
        about(path, || match Destination::of(path)? {
            Destination::Stream(stream) => {
                write_in_pages(&stream, fill)?;
                Ok(PendingFile { path, temporary: None })
            }
            Destination::File { path: destination, existing } => {
                let temporary = write_beside(&destination, existing.as_ref(), fill)?;
                Ok(PendingFile { path, temporary: Some((temporary, destination)) })
            }
        })
    }

    pub fn commit(self) -> Result<()> {
        let Some((temporary, destination)) = self.temporary else { return Ok(()) };
        about(self.path, || Ok(temporary.persist(destination).map_err(|failure| failure.error)?))
    }
}

/// Writes the file that is to take the place of `existing`, or of nothing, at `destination`.
fn write_beside(
    destination: &Path,
    existing: Option<&fs::Metadata>,
    fill: impl FnOnce(&mut dyn Write) -> Result<()>,
) -> Result<tempfile::TempPath> {
    if existing.is_some() {
        access::check_writable(destination)?;
    }
    let create =
        |name: &Path| if existing.is_some() { access::create_private(name) } else { fs::File::create_new(name) };
    let folder = destination.parent().unwrap_or(destination);
    let file = tempfile::Builder::new().prefix(".depute").make_in(folder, create)?;
    write_in_pages(file.as_file(), fill)?;
    if let Some(existing) = existing {
        access::take_over(file.as_file(), destination, existing)?;
    }
    Ok(file.into_temp_path())
}

/// Writes a large page at a time, because Linux then caches and maps the file in such pages. A second thread does the
/// writing, so that it overlaps with making the bytes.
fn write_in_pages(mut file: &fs::File, fill: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
    let (full, to_write) = channel::<Vec<u8>>();
    let (written, empty) = channel();
    thread::scope(|scope| {
        let writer = thread::Builder::new().spawn_scoped(scope, move || {
            let _ = written.send(Vec::new());
            to_write.into_iter().try_for_each(|page| file.write_all(&page).map(|()| _ = written.send(page)))
        })?;
        let mut pages = Pages { page: Vec::new(), full, empty };
        let filled = fill(&mut pages).and_then(|()| Ok(pages.flush()?));
        drop(pages);
        // The writer's error comes first, since it is the cause of the other.
        writer.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
        filled
    })
}

struct Pages {
    page: Vec<u8>,
    full: Sender<Vec<u8>>,
    empty: Receiver<Vec<u8>>,
}

impl Write for Pages {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.page.len() == LARGE_PAGE {
            self.flush()?;
        }
        let count = bytes.len().min(LARGE_PAGE - self.page.len());
        self.page.extend_from_slice(&bytes[..count]);
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.full.send(std::mem::take(&mut self.page)).map_err(io::Error::other)?;
        self.page = self.empty.recv().map_err(io::Error::other)?;
        self.page.clear();
        Ok(())
    }
}
