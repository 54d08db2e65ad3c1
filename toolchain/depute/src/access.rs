//! Who may use a file. One that replaces another takes that over, and is at no time open to anyone else.

use std::fs::{File, Metadata};
use std::io;
use std::path::Path;

#[cfg(unix)]
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};

/// A rename would replace even a file that its owner has protected.
#[cfg(unix)]
pub(crate) fn check_writable(path: &Path) -> io::Result<()> {
    use rustix::fs::{Access, AtFlags, CWD, accessat};
    match accessat(CWD, path, Access::WRITE_OK, AtFlags::EACCESS) {
        Err(rustix::io::Errno::ACCESS) => Err(rustix::io::Errno::ACCESS.into()),
        _ => Ok(()),
    }
}

/// A new file for its maker alone.
#[cfg(unix)]
pub(crate) fn create_private(path: &Path) -> io::Result<File> {
    File::options().write(true).create_new(true).mode(0o600).open(path)
}

/// Gives `new` the mode and access list of the file at `path`, and its owner and group as far as this process may.
#[cfg(unix)]
pub(crate) fn take_over(new: &File, path: &Path, old: &Metadata) -> io::Result<()> {
    const GROUP: u32 = 0o070;
    const OTHERS: u32 = 0o007;
    let mut mode = old.mode() & 0o7777;
    let keeps_group = fchown(new, None, Some(old.gid())).is_ok();
    if !keeps_group {
        // The members of the new group were among the others.
        mode &= !GROUP | (mode & OTHERS) << 3;
    }
    #[cfg(target_os = "linux")]
    copy_access_list(new, path)?;
    let mode = std::fs::Permissions::from_mode(mode);
    // Some file systems have no modes, and give every file the same.
    if let Err(error) = new.set_permissions(mode.clone())
        && new.metadata()?.mode() != old.mode()
    {
        return Err(error);
    }
    // Only root may give a file away. That clears the set-id bits.
    if new.metadata()?.uid() != old.uid() && fchown(new, Some(old.uid()), None).is_ok() {
        let _ = new.set_permissions(mode);
    }
    Ok(())
}

/// With a list, the mode's group bits are only its mask, and would mean more without it.
#[cfg(target_os = "linux")]
fn copy_access_list(new: &File, path: &Path) -> io::Result<()> {
    const NAME: &str = "system.posix_acl_access";
    const LONGEST: usize = 1 << 16;
    let mut list = vec![0; LONGEST];
    match rustix::fs::getxattr(path, NAME, &mut list[..]) {
        Ok(length) => rustix::fs::fsetxattr(new, NAME, &list[..length], rustix::fs::XattrFlags::empty())?,
        // The new file may have got one from its folder.
        Err(_) => _ = rustix::fs::fremovexattr(new, NAME),
    }
    Ok(())
}

#[cfg(not(unix))]
pub(crate) fn check_writable(path: &Path) -> io::Result<()> {
    if path.metadata()?.permissions().readonly() { Err(io::ErrorKind::PermissionDenied.into()) } else { Ok(()) }
}

#[cfg(not(unix))]
pub(crate) fn create_private(path: &Path) -> io::Result<File> {
    File::create_new(path)
}

#[cfg(not(unix))]
pub(crate) fn take_over(new: &File, _: &Path, old: &Metadata) -> io::Result<()> {
    new.set_permissions(old.permissions())
}
