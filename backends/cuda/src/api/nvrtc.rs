//! NVRTC, which compiles CUDA C with no toolkit installed.

use std::ffi::{CString, c_char, c_int};
use std::path::Path;
use std::ptr::null;

use libloading::Library;

use super::{Handle, LibrarySearch, call, first_usable, functions, not_found, open, versions};
use crate::error::malformed;
use crate::{Error, Result};

/// They are not in an artifact, so they hold for those of earlier releases too.
pub const OPTIONS: [&str; 4] = [
    "--std=c++17",
    "--disable-warnings",
    // Before 13.2, a generic lambda is otherwise taken for host code.
    "--device-as-default-execution-space",
    // A product and then a sum round twice, as two of PyTorch's ops do.
    "--fmad=false",
];

functions!(Table {
    nvrtcVersion(*mut c_int, *mut c_int);
    nvrtcGetNumSupportedArchs(*mut c_int);
    nvrtcGetSupportedArchs(*mut c_int);
    nvrtcCreateProgram(*mut Handle, *const c_char, *const c_char, c_int, *const *const c_char, *const *const c_char);
    nvrtcDestroyProgram(*mut Handle);
    nvrtcCompileProgram(Handle, c_int, *const *const c_char);
    nvrtcGetProgramLogSize(Handle, *mut usize);
    nvrtcGetProgramLog(Handle, *mut u8);
    nvrtcGetCUBINSize(Handle, *mut usize);
    nvrtcGetCUBIN(Handle, *mut u8);
    nvrtcGetPTXSize(Handle, *mut usize);
    nvrtcGetPTX(Handle, *mut u8);
});

pub struct Nvrtc {
    table: Table,
    pub version: String,
    /// The compute capabilities that it compiles for, in ascending order.
    pub capabilities: Vec<u32>,
}

/// What a compilation gives.
pub struct Output {
    pub image: Vec<u8>,
    pub log: String,
}

fn unusable(cause: String) -> Error {
    Error::Unusable(format!(
        "there is no usable NVRTC: {cause}. Install the CUDA toolkit or PyTorch's CUDA build, and if need be name the \
         library's folder in DEPUTE_CUDA_PATH"
    ))
}

type OutputGetters =
    (unsafe extern "C" fn(Handle, *mut usize) -> c_int, unsafe extern "C" fn(Handle, *mut u8) -> c_int);

impl Nvrtc {
    /// The first that knows a GPU of this capability, and is no later than the major release `newest`.
    pub fn open(search: &LibrarySearch, newest: u32, capability: u32) -> Result<Nvrtc> {
        let names = versions(newest, "libnvrtc", |major| format!("nvrtc64_{major}0_0.dll"));
        let attempts = search.open_each(&names).map(|opened| {
            let (library, folder) = opened.map_err(unusable)?;
            let nvrtc = Nvrtc::of(library)?;
            nvrtc.check_knows(capability)?;
            nvrtc.open_builtins(&folder);
            Ok(nvrtc)
        });
        first_usable(attempts).map_err(|cause| cause.unwrap_or_else(|| unusable(not_found(&names))))
    }

    fn check_knows(&self, capability: u32) -> Result<()> {
        let least = self.capabilities.first().copied().unwrap_or(u32::MAX);
        if capability >= least {
            return Ok(());
        }
        let [own, least] = [capability, least].map(|capability| format!("{}.{}", capability / 10, capability % 10));
        let version = &self.version;
        Err(Error::Unusable(format!(
            "the GPU is too old: its compute capability is {own}, and NVRTC {version} needs {least}"
        )))
    }

    /// NVRTC opens them by name when it compiles, and some wheels do not tell it to look beside itself. If they are not
    /// there, it may still find them.
    fn open_builtins(&self, folder: &Path) {
        let name = match cfg!(windows) {
            true => format!("nvrtc-builtins64_{}.dll", self.version.replace('.', "")),
            false => format!("libnvrtc-builtins.so.{}", self.version),
        };
        if let Err(cause) = open(&folder.join(name)) {
            log::debug!("{cause}");
        }
    }

    fn of(library: &'static Library) -> Result<Nvrtc> {
        let table = Table::of(library).map_err(unusable)?;
        let nvrtc = Nvrtc { table, version: String::new(), capabilities: Vec::new() };
        let mut major = 0;
        let mut minor = 0;
        let mut count = 0;
        // SAFETY: every pointer is to as many integers as are written.
        unsafe {
            call!(nvrtc.nvrtcVersion(&mut major, &mut minor))?;
            call!(nvrtc.nvrtcGetNumSupportedArchs(&mut count))?;
            let mut capabilities = vec![0u32; count as usize];
            call!(nvrtc.nvrtcGetSupportedArchs(capabilities.as_mut_ptr().cast()))?;
            Ok(Nvrtc { version: format!("{major}.{minor}"), capabilities, ..nvrtc })
        }
    }

    fn check(&self, function: &'static str, status: c_int) -> Result<()> {
        if status == 0 { Ok(()) } else { Err(Error::Call { function, cause: format!("status {status}") }) }
    }

    /// A cubin for an `architecture` such as `sm_90`, or PTX for one such as `compute_90`.
    pub fn compile(&self, source: &str, architecture: &str, more_options: &[&str]) -> Result<Output> {
        let text = |text: &str| CString::new(text).map_err(|_| malformed("its code holds a zero"));
        let source = text(source)?;
        let target = format!("--gpu-architecture={architecture}");
        let options = [&[target.as_str()][..], &OPTIONS, more_options].concat();
        let options = options.into_iter().map(text).collect::<Result<Vec<_>>>()?;
        let mut program = Handle::NULL;
        let options: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
        let table = &self.table;
        // SAFETY: the strings outlive the calls, the program is live until it is destroyed, and each buffer has the
        // size that NVRTC asked for.
        unsafe {
            call!(self.nvrtcCreateProgram(&mut program, source.as_ptr(), c"delegate.cu".as_ptr(), 0, null(), null()))?;
            let fetch = move |(measure, copy): OutputGetters| {
                let mut size = 0;
                self.check("nvrtcGetSize", measure(program, &mut size))?;
                let mut bytes = vec![0; size];
                self.check("nvrtcGet", copy(program, bytes.as_mut_ptr())).map(|()| bytes)
            };
            let status = (table.nvrtcCompileProgram)(program, options.len() as c_int, options.as_ptr());
            let log = fetch((table.nvrtcGetProgramLogSize, table.nvrtcGetProgramLog)).unwrap_or_default();
            let log = String::from_utf8_lossy(&log).trim_end_matches('\0').to_owned();
            let image = match status {
                0 if architecture.starts_with("sm_") => fetch((table.nvrtcGetCUBINSize, table.nvrtcGetCUBIN)),
                0 => fetch((table.nvrtcGetPTXSize, table.nvrtcGetPTX)),
                _ => {
                    Err(Error::Call { function: "nvrtcCompileProgram", cause: format!("status {status}\n{log:.2000}") })
                }
            };
            (table.nvrtcDestroyProgram)(&mut program);
            Ok(Output { image: image?, log })
        }
    }
}
