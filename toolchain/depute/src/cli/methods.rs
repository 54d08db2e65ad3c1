//! The options that name a model's methods.

use std::path::{Path, PathBuf};

use depute_ir::Storage;

use crate::error::about;
use crate::{Error, Package, Result};

/// For the commands that work on one program.
#[derive(clap::Args)]
pub(super) struct MethodChoice {
    /// Which of the file's methods [default: `forward`, or else the first]
    #[arg(long = "method", value_name = "NAME")]
    name: Option<String>,
}

impl MethodChoice {
    /// The file's methods, and the name of the chosen one.
    pub fn load(&self, file: &Path) -> Result<(Package, String)> {
        self.load_checked(file, |_| Ok(()))
    }

    /// Like [`load`](Self::load), once `check` has passed the file's bytes.
    pub fn load_checked(&self, file: &Path, check: impl FnOnce(&Storage) -> Result<()>) -> Result<(Package, String)> {
        let package = about(file, || {
            let bytes = Storage::map_file(file)?;
            check(&bytes)?;
            crate::package_from_storage(&bytes)
        })?;
        let name = self.name.as_deref().unwrap_or_else(|| default_of(&package)).to_owned();
        about(file, || Ok(package.method(&name).map(drop)?))?;
        Ok((package, name))
    }
}

/// The method for a user who named none, with a warning if that is a guess.
pub(super) fn default_of(package: &Package) -> &str {
    let (name, _) = package.default_method();
    if name != Package::FORWARD && package.methods().len() > 1 {
        let names: Vec<&str> = package.methods().map(|(name, _)| name).collect();
        log::warn!("taking the method `{name}`; `--method` chooses among: {}", names.join(", "));
    }
    name
}

/// `NAME=FILE`.
#[derive(Clone)]
pub(super) struct MethodFile {
    name: String,
    file: PathBuf,
}

impl MethodFile {
    pub fn parse(text: &str) -> Result<MethodFile, &'static str> {
        match text.split_once('=') {
            Some((name, file)) if !name.trim().is_empty() && !file.is_empty() => {
                Ok(MethodFile { name: name.trim().to_owned(), file: file.into() })
            }
            _ => Err("it must be NAME=FILE"),
        }
    }

    /// Of a file with several methods, each takes the one of its own name.
    pub fn load_all(all: &[MethodFile]) -> Result<Package> {
        let mut methods = Vec::new();
        for (position, MethodFile { name, file }) in all.iter().enumerate() {
            if all[..position].iter().any(|earlier| earlier.name == *name) {
                return Err(Error::Usage(format!("there are two methods `{name}`")));
            }
            let package = crate::load_package(file)?;
            let stored_name = if package.methods().len() == 1 { package.default_method().0 } else { name };
            methods.push((name, about(file, || Ok(package.method(stored_name)?.clone()))?));
        }
        Ok(Package::new(methods)?)
    }
}
