//! NVIDIA's libraries, opened at run time. A library or a function that is missing is an error, never a panic.
//!
//! The declarations follow NVIDIA's headers, against which the tests' stand-in for these libraries is compiled.

mod blas;
mod dnn;
mod driver;
mod fault;
mod nvrtc;
mod process;

use std::ffi::c_void;
use std::path::{Path, PathBuf};

pub use blas::{Blas, BlasProduct, Matrix, ProductShape};
pub use dnn::{Dnn, DnnOperation, DnnPlan, DnnTensor};
pub use driver::{Current, Driver, KernelCall};
pub use fault::{Fault, FaultRecord};
use libloading::Library;
pub use nvrtc::{Nvrtc, OPTIONS};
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

    /// One that another library has given as a number.
    pub fn from_number(number: usize) -> Handle {
        Handle(std::ptr::with_exposed_provenance_mut(number))
    }

    pub fn as_bytes(self) -> *mut u8 {
        self.0.cast()
    }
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

    /// Opens each of `names` in each folder in turn, and gives it with that folder. A file that is there and cannot be
    /// opened gives the cause. Libraries stay loaded, since they start threads.
    fn open_each(&self, names: &[String]) -> impl Iterator<Item = Result<(&'static Library, PathBuf), String>> {
        self.folders().into_iter().flat_map(move |folder| {
            names.iter().filter_map(move |name| match open(&folder.join(name)) {
                Ok(library) => Some(Ok((library, folder.clone()))),
                Err(cause) => folder.join(name).is_file().then_some(Err(cause)),
            })
        })
    }

    /// The first of those.
    fn open(&self, names: &[String]) -> Result<&'static Library, String> {
        first_usable(self.open_each(names).map(|opened| Ok(opened?.0)))
            .map_err(|cause| cause.unwrap_or(not_found(names)))
    }
}

fn open(path: &Path) -> Result<&'static Library, String> {
    // SAFETY: a library of such a name is trusted to be NVIDIA's, as it is by any program that links it.
    let library = unsafe { Library::new(path) }.map_err(|cause| cause.to_string())?;
    Ok(Box::leak(Box::new(library)))
}

fn not_found(names: &[String]) -> String {
    format!("{} was not found", names.join(" or "))
}

/// The first success, or else the first failure if there was any attempt.
fn first_usable<T, E>(attempts: impl Iterator<Item = Result<T, E>>) -> Result<T, Option<E>> {
    let mut first_failure = None;
    for attempt in attempts {
        match attempt {
            Ok(found) => return Ok(found),
            Err(failure) => first_failure = first_failure.or(Some(failure)),
        }
    }
    Err(first_failure)
}

/// Whether a library has taken on some work. One that refuses has queued nothing.
#[derive(Clone, Copy, PartialEq)]
pub enum Answer {
    Queued,
    Refused,
}

/// The alignment in bytes of an element of a buffer. Buffers start on 256-byte boundaries.
fn alignment_of(offset: usize, dtype: depute_ir::DType) -> u32 {
    1 << ((offset * dtype.size()) | 256).trailing_zeros()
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
