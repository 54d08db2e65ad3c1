//! Builds and controls the stand-in for NVIDIA's libraries in `tests/cuda`.

use std::ffi::{CString, c_char, c_long};
use std::io::Write;
use std::path::{Path, PathBuf};

use depute::Backends;
use depute::cuda::{CudaBackend, CudaLoader};
use libloading::Library;
use once_cell::sync::Lazy;

pub struct StandIn {
    pub folder: PathBuf,
    library: Library,
}

static BUILT: Lazy<Option<StandIn>> = Lazy::new(|| {
    let toolkit = PathBuf::from(std::env::var_os("DEPUTE_CUDA_TOOLKIT")?);
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("standin");
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/cuda/build");
    assert!(std::process::Command::new(script).args([&toolkit, &folder]).status().unwrap().success());
    // SAFETY: it is the library that has just been built.
    let library = unsafe { Library::new(folder.join("driver/libcuda.so.1")) }.unwrap();
    Some(StandIn { folder, library })
});

/// `None` if the tools are not installed, which it says past the test harness.
pub fn standin() -> Option<&'static StandIn> {
    if BUILT.is_none() {
        say_skipped("DEPUTE_CUDA_TOOLKIT");
    }
    BUILT.as_ref()
}

pub fn say_skipped(variable: &str) {
    let test = std::thread::current().name().unwrap_or_default().to_owned();
    let line = format!("SKIPPED {test}: {variable} is not set; see docs/cuda.md\n");
    std::io::stderr().write_all(line.as_bytes()).unwrap();
}

impl StandIn {
    /// A loader that finds only these of `driver`, `nvrtc`, `blas` and `dnn`.
    pub fn loader(&self, libraries: &[&str]) -> CudaLoader {
        CudaLoader::default().with_cache(None).only_in(libraries.iter().map(|name| self.folder.join(name)).collect())
    }

    pub fn backends(&self) -> Backends {
        Backends::default().with(CudaBackend::default(), self.loader(&["driver", "nvrtc", "blas", "dnn"]))
    }

    pub fn backends_without_libraries(&self) -> Backends {
        Backends::default().with(CudaBackend::default(), self.loader(&["driver", "nvrtc"]))
    }

    /// This thread's calls of a function so far, or another of the stand-in's counts.
    pub fn count(&self, name: &str) -> c_long {
        let name = CString::new(name).unwrap();
        // SAFETY: the signature is that in driver.cpp.
        unsafe {
            self.library.get::<unsafe extern "C" fn(*const c_char) -> c_long>(b"standin_count").unwrap()(name.as_ptr())
        }
    }

    /// How much `work` adds to some counts.
    pub fn counting<const N: usize>(&self, names: [&str; N], work: impl FnOnce()) -> [c_long; N] {
        let before = names.map(|name| self.count(name));
        work();
        std::array::from_fn(|at| self.count(names[at]) - before[at])
    }

    pub fn set(&self, name: &str, value: c_long) {
        let name = CString::new(name).unwrap();
        // SAFETY: the signature is that in driver.cpp.
        unsafe {
            self.library.get::<unsafe extern "C" fn(*const c_char, c_long)>(b"standin_set").unwrap()(
                name.as_ptr(),
                value,
            )
        }
    }

    /// Has this thread's `nth` call of `function` from now fail.
    pub fn fail(&self, function: &str, nth: c_long, status: c_long) {
        self.set(&format!("{function} fails on call"), self.count(function) + nth);
        self.set("status", status);
    }
}
