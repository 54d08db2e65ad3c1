//! NVIDIA's libraries, opened at run time. A library or a function that is missing is an error, never a panic.
//!
//! The declarations follow NVIDIA's headers, against which the tests' stand-in for these libraries is compiled.

mod blas;
mod driver;
mod fault;
mod nvrtc;
mod process;

use std::ffi::c_void;
use std::path::{Path, PathBuf};

pub use blas::{Blas, BlasProduct, Matrix, ProductShape, WORKSPACE_BYTES};
pub use driver::{Current, Driver};
pub use fault::{Fault, FaultRecord};
use libloading::Library;
pub use nvrtc::Nvrtc;
pub use process::check_not_forked;

/// The major versions of CUDA whose libraries are looked for.
const OLDEST_RELEASE: u32 = 12;
pub const NEWEST_RELEASE: u32 = 13;

/// One of NVIDIA's opaque objects.
#[derive(Clone, Copy, PartialEq)]
#[repr(transparent)]
pub struct Handle(*mut c_void);

// SAFETY: it is only passed back to the libraries, which any thread may call.
unsafe impl Send for Handle {}
// SAFETY: as above.
unsafe impl Sync for Handle {}

impl Handle {
    pub const NULL: Handle = Handle(std::ptr::null_mut());
}

/// Where the libraries are.
#[derive(Clone)]
pub enum LibrarySearch {
    /// In the usual places, or else under these Python `site-packages` folders.
    Usual(Vec<PathBuf>),
    Only(Vec<PathBuf>),
}

fn children(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let mut paths: Vec<PathBuf> = folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    paths.sort();
    paths.into_iter()
}

impl LibrarySearch {
    /// An empty path leaves the search to the system.
    fn folders(&self) -> Vec<PathBuf> {
        let given = match self {
            LibrarySearch::Only(folders) => return folders.clone(),
            LibrarySearch::Usual(site_packages) => site_packages.iter().cloned(),
        };
        let variables = |names: [&'static str; 2]| names.into_iter().filter_map(std::env::var_os).map(PathBuf::from);
        let own = std::env::var_os("DEPUTE_CUDA_PATH").unwrap_or_default();
        let toolkits = variables(["CUDA_HOME", "CUDA_PATH"]).chain(["/usr/local/cuda".into()]);
        let environments = variables(["VIRTUAL_ENV", "CONDA_PREFIX"]).flat_map(|root| children(&root.join("lib")));
        let site_packages = given.chain(environments.map(|python| python.join("site-packages")));
        std::env::split_paths(&own)
            .chain([PathBuf::new()])
            .chain(toolkits.flat_map(|root| ["lib64", "bin", "bin/x64"].map(|folder| root.join(folder))))
            .chain(site_packages.flat_map(|folder| children(&folder.join("nvidia"))).map(|package| package.join("lib")))
            .collect()
    }

    /// The first of `names` in the first folder that has one. It stays loaded, since these libraries start threads.
    fn open(&self, names: &[String]) -> Result<&'static Library, String> {
        let mut causes = Vec::new();
        for path in self.folders().iter().flat_map(|folder| names.iter().map(|name| folder.join(name))) {
            // SAFETY: a library of such a name is trusted to be NVIDIA's, as it is by any program that links it.
            match unsafe { Library::new(&path) } {
                Ok(library) => return Ok(Box::leak(Box::new(library))),
                Err(cause) if path.is_file() => causes.push(cause.to_string()),
                Err(_) => {}
            }
        }
        Err(causes.into_iter().next().unwrap_or(format!("{} was not found", names.join(" or "))))
    }
}

/// A library's names, from the newest release that a driver of major version `newest` can use.
fn versions(newest: u32, unix: &str, windows: fn(u32) -> String) -> Vec<String> {
    let name = |major| if cfg!(windows) { windows(major) } else { format!("{unix}.so.{major}") };
    (OLDEST_RELEASE..=newest.max(OLDEST_RELEASE)).rev().map(name).collect()
}

/// A table of a library's functions, each of which gives a status that is zero for success.
macro_rules! functions {
    ($table:ident { $($name:ident($($parameter:ty),*);)* }) => {
        #[allow(non_snake_case, reason = "NVIDIA's names")]
        struct $table {
            $($name: unsafe extern "C" fn($($parameter),*) -> std::ffi::c_int,)*
        }

        impl $table {
            fn of(library: &'static libloading::Library) -> std::result::Result<$table, String> {
                let missing = |name| format!("it is too old to have {name}");
                Ok($table {$(
                    // SAFETY: each signature is the one in NVIDIA's header, and the library is never unloaded.
                    $name: *unsafe { library.get(stringify!($name).as_bytes()) }
                        .map_err(|_| missing(stringify!($name)))?,
                )*})
            }
        }
    };
}
use functions;

/// Calls a function of `$owner.table`, and has `$owner.check` turn its status into a result.
macro_rules! call {
    ($owner:ident . $name:ident($($argument:expr),*)) => {{
        let status = ($owner.table.$name)($($argument),*);
        $owner.check(stringify!($name), status)
    }};
}
use call;
