//! NVRTC, which compiles CUDA C with no toolkit installed.

use std::ffi::{CString, c_char, c_int};
use std::ptr::null;

use super::{Handle, LibrarySearch, call, functions, versions};
use crate::error::malformed;
use crate::{Error, Result};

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

type OutputGetters =
    (unsafe extern "C" fn(Handle, *mut usize) -> c_int, unsafe extern "C" fn(Handle, *mut u8) -> c_int);

impl Nvrtc {
    /// No later than the major release `newest`.
    pub fn open(search: &LibrarySearch, newest: u32) -> Result<Nvrtc> {
        let library = search.open(&versions(newest, "libnvrtc", |major| format!("nvrtc64_{major}0_0.dll")));
        let table = library.and_then(Table::of).map_err(|cause| {
            Error::Unusable(format!(
                "there is no usable NVRTC: {cause}. Install the CUDA toolkit or PyTorch's CUDA build, and if need be \
                 name the library's folder in DEPUTE_CUDA_PATH"
            ))
        })?;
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
    pub fn compile(&self, source: &str, architecture: &str) -> Result<Vec<u8>> {
        let text = |text: &str| CString::new(text).map_err(|_| malformed("its code holds a zero"));
        let source = text(source)?;
        let target = text(&format!("--gpu-architecture={architecture}"))?;
        let mut program = Handle::NULL;
        let options = [target.as_ptr(), c"--std=c++17".as_ptr(), c"--disable-warnings".as_ptr()];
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
            let outcome = match (table.nvrtcCompileProgram)(program, options.len() as c_int, options.as_ptr()) {
                0 if architecture.starts_with("sm_") => fetch((table.nvrtcGetCUBINSize, table.nvrtcGetCUBIN)),
                0 => fetch((table.nvrtcGetPTXSize, table.nvrtcGetPTX)),
                status => {
                    let log = fetch((table.nvrtcGetProgramLogSize, table.nvrtcGetProgramLog)).unwrap_or_default();
                    let log: String = String::from_utf8_lossy(&log).trim_end_matches('\0').chars().take(2000).collect();
                    Err(Error::Call { function: "nvrtcCompileProgram", cause: format!("status {status}\n{log}") })
                }
            };
            (table.nvrtcDestroyProgram)(&mut program);
            outcome
        }
    }
}
