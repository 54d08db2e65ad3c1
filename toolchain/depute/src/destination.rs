//! What the path of an output leads to.

use std::fs::{self, File, Metadata};
use std::io;
use std::path::{Path, PathBuf};

/// As many as Linux follows.
const MOST_LINKS: usize = 40;

pub(crate) enum Destination {
    /// A device, a pipe or one of the process's descriptors, which must be written to and not replaced.
    Stream(File),
    /// A place for a regular file, past any symbolic links, with what is there now.
    File { path: PathBuf, existing: Option<Metadata> },
}

impl Destination {
    pub fn of(path: &Path) -> io::Result<Destination> {
        let existing = match fs::metadata(path) {
            Ok(existing) => Some(existing),
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            Err(error) => return Err(error),
        };
        let path = follow_links(path)?;
        if let Some(number) = descriptor_at(&path) {
            return open_descriptor(number, &path).map(Destination::Stream);
        }
        match existing {
            Some(existing) if !existing.is_file() => File::create(path).map(Destination::Stream),
            existing => Ok(Destination::File { path, existing }),
        }
    }
}

/// Where a chain of symbolic links ends, whether or not anything is there. It stops at a descriptor.
pub(crate) fn follow_links(path: &Path) -> io::Result<PathBuf> {
    let mut path = std::path::absolute(path)?;
    for _ in 0..=MOST_LINKS {
        if descriptor_at(&path).is_some() || !path.is_symlink() {
            return Ok(path);
        }
        path = path.with_file_name(fs::read_link(&path)?);
    }
    Err(io::Error::other("too many levels of symbolic links"))
}

/// Whether it is a name for this process's stdout, such as `/dev/stdout`.
#[cfg(feature = "cli")]
pub(crate) fn is_stdout(path: &Path) -> bool {
    follow_links(path).is_ok_and(|path| descriptor_at(&path) == Some(1))
}

/// The number in a path such as `/dev/fd/3`.
fn descriptor_at(path: &Path) -> Option<u32> {
    let number = path.file_name()?.to_str()?.parse().ok()?;
    let folder = fs::canonicalize(path.parent()?).ok()?;
    let is_listing = |listing| fs::canonicalize(listing).is_ok_and(|listing| listing == folder);
    ["/dev/fd", "/proc/self/fd"].into_iter().any(is_listing).then_some(number)
}

/// Whoever opened the descriptor has emptied its file already, unless they meant it to grow.
fn open_descriptor(number: u32, path: &Path) -> io::Result<File> {
    // Opening these two again would lose their position, and fails for a socket.
    #[cfg(unix)]
    {
        use std::os::fd::AsFd;
        match number {
            1 => return Ok(io::stdout().as_fd().try_clone_to_owned()?.into()),
            2 => return Ok(io::stderr().as_fd().try_clone_to_owned()?.into()),
            _ => {}
        }
    }
    File::options().append(true).open(path)
}
