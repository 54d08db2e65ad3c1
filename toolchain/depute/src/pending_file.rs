//! Output files that appear whole or not at all.

use std::io::{self, Write};
use std::path::Path;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::{fs, thread};

use depute_ir::LARGE_PAGE;

use crate::Result;
use crate::error::about;

/// A file that is fully written under a temporary name. It is removed again unless it is committed.
pub(crate) struct PendingFile<'a> {
    path: &'a Path,
    temporary: Option<(tempfile::TempPath, std::path::PathBuf)>,
}

impl<'a> PendingFile<'a> {
    pub fn write(path: &'a Path, fill: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<Self> {
        about(path, || {
            let fill = |file: &fs::File| write_in_pages(file, fill);
            // A device or a pipe must be written to, not replaced.
            if fs::metadata(path).is_ok_and(|existing| !existing.is_file()) {
                return fill(&fs::File::create(path)?).map(|()| PendingFile { path, temporary: None });
            }
            // Resolved, so that a symbolic link keeps pointing at the new file.
            let destination = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
            let create = |name: &Path| fs::File::create_new(name);
            let file =
                tempfile::Builder::new().prefix(".depute").make_in(destination.parent().unwrap_or(path), create)?;
            fill(file.as_file())?;
            Ok(PendingFile { path, temporary: Some((file.into_temp_path(), destination)) })
        })
    }

    pub fn commit(self) -> Result<()> {
        let Some((temporary, destination)) = self.temporary else { return Ok(()) };
        about(self.path, || Ok(temporary.persist(destination).map_err(|failure| failure.error)?))
    }
}

/// Writes a large page at a time, because Linux then caches and maps the file in such pages. A second thread does the
/// writing, so that it overlaps with making the bytes.
fn write_in_pages(mut file: &fs::File, fill: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
    let ((full, to_write), (written, empty)) = (channel::<Vec<u8>>(), channel());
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
