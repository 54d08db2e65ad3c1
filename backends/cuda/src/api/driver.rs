//! The driver, on the primary context of one device. That is the context which PyTorch uses too.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ptr::{null, null_mut};

use depute_runtime::Address;

use super::{Handle, LibrarySearch, call, functions, process};
use crate::{Error, Result};

const OUT_OF_MEMORY: c_int = 2;
const NO_DEVICE: c_int = 100;
const INVALID_DEVICE: c_int = 101;
const COMPUTE_CAPABILITY: [c_int; 2] = [75, 76];
const STREAM_NON_BLOCKING: c_uint = 1;
const EVENT_WITHOUT_TIMING: c_uint = 2;
const HOST_DEVICE_MAP: c_uint = 2;

/// `CUDA_KERNEL_NODE_PARAMS_v2`.
#[repr(C)]
struct KernelNode {
    function: Handle,
    grid: [c_uint; 3],
    block: [c_uint; 3],
    shared_bytes: c_uint,
    arguments: *mut *mut c_void,
    extra: *mut *mut c_void,
    /// These two stand in for a function that is null.
    kernel: Handle,
    context: Handle,
}

/// A kernel with its arguments, all of them 64 bits wide.
pub struct KernelCall<'a> {
    pub function: Handle,
    pub blocks: u32,
    pub threads: u32,
    pub words: &'a mut [u64],
    /// Room for a pointer to each word.
    pub pointers: &'a mut Vec<Handle>,
}

impl KernelCall<'_> {
    fn arguments(&mut self) -> *mut *mut c_void {
        self.pointers.clear();
        self.pointers.extend(self.words.iter_mut().map(|word| Handle(std::ptr::from_mut(word).cast())));
        self.pointers.as_mut_ptr().cast()
    }
}

functions!(Table {
    cuInit(c_uint);
    cuDriverGetVersion(*mut c_int);
    cuGetErrorName(c_int, *mut *const c_char);
    cuGetErrorString(c_int, *mut *const c_char);
    cuDeviceGet(*mut c_int, c_int);
    cuDeviceGetName(*mut c_char, c_int, c_int);
    cuDeviceGetAttribute(*mut c_int, c_int, c_int);
    cuDevicePrimaryCtxRetain(*mut Handle, c_int);
    cuDevicePrimaryCtxRelease_v2(c_int);
    cuCtxPushCurrent_v2(Handle);
    cuCtxPopCurrent_v2(*mut Handle);
    cuModuleLoadData(*mut Handle, *const c_void);
    cuModuleUnload(Handle);
    cuModuleGetFunction(*mut Handle, Handle, *const c_char);
    cuMemAlloc_v2(*mut Address, usize);
    cuMemFree_v2(Address);
    cuMemHostAlloc(*mut *mut c_void, usize, c_uint);
    cuMemHostGetDevicePointer_v2(*mut Address, *mut c_void, c_uint);
    cuMemFreeHost(*mut c_void);
    cuMemcpyHtoDAsync_v2(Address, *const c_void, usize, Handle);
    cuMemcpyDtoHAsync_v2(*mut c_void, Address, usize, Handle);
    cuMemcpyDtoDAsync_v2(Address, Address, usize, Handle);
    cuStreamCreate(*mut Handle, c_uint);
    cuStreamDestroy_v2(Handle);
    cuStreamSynchronize(Handle);
    cuLaunchKernel(
        Handle, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, Handle, *mut *mut c_void, *mut *mut c_void
    );
    cuEventCreate(*mut Handle, c_uint);
    cuEventRecord(Handle, Handle);
    cuEventDestroy_v2(Handle);
    cuStreamWaitEvent(Handle, Handle, c_uint);
    cuGraphCreate(*mut Handle, c_uint);
    cuGraphAddKernelNode_v2(*mut Handle, Handle, *const Handle, usize, *const KernelNode);
    cuGraphInstantiateWithFlags(*mut Handle, Handle, u64);
    cuGraphDestroy(Handle);
    cuGraphLaunch(Handle, Handle);
    cuGraphExecDestroy(Handle);
});

pub struct Driver {
    table: Table,
    device: c_int,
    context: Handle,
    pub name: String,
    /// Such as 90 for 9.0.
    pub capability: u32,
    /// The newest CUDA release that it runs, such as 12040 for 12.4.
    pub version: u32,
}

/// The driver while its context is current on this thread.
///
/// A handle stays live until it is given to one of the unsafe methods that destroy things.
pub struct Current<'a> {
    driver: &'a Driver,
    /// Not `Send`, since the context must be popped by the thread that pushed it.
    thread: std::marker::PhantomData<*const ()>,
}

impl Driver {
    pub fn open(search: &LibrarySearch, index: usize) -> Result<Driver> {
        process::check_not_forked()?;
        let library = search.open(&[if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" }.to_owned()]);
        let table = library
            .and_then(Table::of)
            .map_err(|cause| Error::Unusable(format!("there is no usable NVIDIA driver: {cause}")))?;
        process::claim()?;
        let mut driver =
            Driver { table, device: 0, context: Handle::NULL, name: String::new(), capability: 0, version: 0 };
        let mut name = [0; 256];
        let mut capability = [0; 2];
        let mut version = 0;
        // SAFETY: every pointer is to a local of the type that is written, and the name's last byte stays zero.
        unsafe {
            match (driver.table.cuInit)(0) {
                NO_DEVICE => {
                    return Err(Error::Unusable("the NVIDIA driver finds no GPU; see CUDA_VISIBLE_DEVICES".into()));
                }
                status => driver.check("cuInit", status)?,
            }
            call!(driver.cuDriverGetVersion(&mut version))?;
            match (driver.table.cuDeviceGet)(&raw mut driver.device, index.try_into().unwrap_or(c_int::MAX)) {
                INVALID_DEVICE => return Err(Error::Unusable(format!("there is no GPU with the index {index}"))),
                status => driver.check("cuDeviceGet", status)?,
            }
            call!(driver.cuDeviceGetName(name.as_mut_ptr(), 255, driver.device))?;
            for (part, attribute) in capability.iter_mut().zip(COMPUTE_CAPABILITY) {
                call!(driver.cuDeviceGetAttribute(part, attribute, driver.device))?;
            }
            let mut context = Handle::NULL;
            call!(driver.cuDevicePrimaryCtxRetain(&mut context, driver.device))?;
            driver.context = context;
            driver.name = CStr::from_ptr(name.as_ptr()).to_string_lossy().into_owned();
        }
        driver.capability = (capability[0] * 10 + capability[1]) as u32;
        driver.version = version as u32;
        Ok(driver)
    }

    fn check(&self, function: &'static str, status: c_int) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        let [name, meaning] = [self.table.cuGetErrorName, self.table.cuGetErrorString].map(|describe| {
            let mut text = null();
            // SAFETY: on success the driver points `text` at a static string.
            unsafe {
                if describe(status, &mut text) == 0 { CStr::from_ptr(text).to_string_lossy() } else { "unknown".into() }
            }
        });
        Err(Error::Call { function, cause: format!("{meaning} ({name}, {status})") })
    }

    pub fn enter(&self) -> Result<Current<'_>> {
        process::check_not_forked()?;
        // SAFETY: the context is retained for as long as `self` lives.
        unsafe { call!(self.cuCtxPushCurrent_v2(self.context)) }
            .map(|()| Current { driver: self, thread: Default::default() })
    }

    /// Frees something. A failure means that the context is lost, which frees it too.
    pub fn clean_up(&self, work: impl FnOnce(&Current<'_>) -> Result<()>) {
        if let Err(error) = self.enter().and_then(|current| work(&current)) {
            log::debug!("{error}");
        }
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        if self.context != Handle::NULL && !process::is_forked() {
            // SAFETY: it was retained once.
            unsafe { (self.table.cuDevicePrimaryCtxRelease_v2)(self.device) };
        }
    }
}

impl Drop for Current<'_> {
    fn drop(&mut self) {
        // SAFETY: this thread pushed the context.
        unsafe { (self.driver.table.cuCtxPopCurrent_v2)(&mut { Handle::NULL }) };
    }
}

/// Methods that are one call. A method with a `made` gives what the call wrote there.
macro_rules! methods {
    ($(
        $(#[$doc:meta])*
        fn $method:ident($($name:ident: $type:ty),*) $(-> $made:ident: $result:ty = $start:expr)?
            => $function:ident($($argument:expr),*);
    )*) => {$(
        $(#[$doc])*
        #[allow(unused_parens, reason = "they are empty if nothing is made")]
        pub fn $method(&self, $($name: $type),*) -> Result<($($result)?)> {
            let driver = self.driver;
            $(let mut $made: $result = $start;)?
            // SAFETY: the context is current, handles are live, and the driver keeps no pointer past the call.
            unsafe { call!(driver.$function($($argument),*))? };
            Ok(($($made)?))
        }
    )*};
}

/// Methods that end something's life.
macro_rules! destructors {
    ($(fn $method:ident($name:ident: $type:ty) => $function:ident($argument:expr);)*) => {$(
        /// # Safety
        /// The caller must own it, nothing may use it afterwards, and no queued work may still need it.
        pub unsafe fn $method(&self, $name: $type) -> Result<()> {
            let driver = self.driver;
            // SAFETY: the context is current, and the rest is the caller's promise.
            unsafe { call!(driver.$function($argument)) }
        }
    )*};
}

impl Current<'_> {
    methods! {
        /// `image` is what NVRTC made.
        fn load_module(image: &[u8]) -> module: Handle = Handle::NULL
            => cuModuleLoadData(&mut module, image.as_ptr().cast());
        fn function(module: Handle, name: &CStr) -> found: Handle = Handle::NULL
            => cuModuleGetFunction(&mut found, module, name.as_ptr());
        fn allocate_mapped(bytes: usize) -> memory: Handle = Handle::NULL
            => cuMemHostAlloc(&mut memory.0, bytes, HOST_DEVICE_MAP);
        fn address_of_mapped(memory: Handle) -> address: Address = 0
            => cuMemHostGetDevicePointer_v2(&mut address, memory.0, 0);
        fn copy(from: Address, to: Address, bytes: usize, stream: Handle)
            => cuMemcpyDtoDAsync_v2(to, from, bytes, stream);
        fn create_stream() -> stream: Handle = Handle::NULL => cuStreamCreate(&mut stream, STREAM_NON_BLOCKING);
        fn synchronize(stream: Handle) => cuStreamSynchronize(stream);
        fn create_event() -> event: Handle = Handle::NULL => cuEventCreate(&mut event, EVENT_WITHOUT_TIMING);
        fn record(event: Handle, stream: Handle) => cuEventRecord(event, stream);
        fn wait_for_event(stream: Handle, event: Handle) => cuStreamWaitEvent(stream, event, 0);
        fn create_graph() -> graph: Handle = Handle::NULL => cuGraphCreate(&mut graph, 0);
        fn instantiate(graph: Handle) -> replay: Handle = Handle::NULL
            => cuGraphInstantiateWithFlags(&mut replay, graph, 0);
        fn replay(replay: Handle, stream: Handle) => cuGraphLaunch(replay, stream);
    }

    destructors! {
        fn unload_module(module: Handle) => cuModuleUnload(module);
        fn free(address: Address) => cuMemFree_v2(address);
        fn free_mapped(memory: Handle) => cuMemFreeHost(memory.0);
        fn destroy_stream(stream: Handle) => cuStreamDestroy_v2(stream);
        fn destroy_event(event: Handle) => cuEventDestroy_v2(event);
        fn destroy_graph(graph: Handle) => cuGraphDestroy(graph);
        fn destroy_replay(replay: Handle) => cuGraphExecDestroy(replay);
    }

    /// # Safety
    /// `from` must stay as it is until the stream has been waited for, since the driver may read it until then.
    pub unsafe fn start_upload(&self, from: &[u8], to: Address, stream: Handle) -> Result<()> {
        let driver = self.driver;
        // SAFETY: the context is current, and the rest is the caller's promise.
        unsafe { call!(driver.cuMemcpyHtoDAsync_v2(to, from.as_ptr().cast(), from.len(), stream)) }
    }

    /// Waits for the stream.
    pub fn upload(&self, from: &[u8], to: Address, stream: Handle) -> Result<()> {
        // SAFETY: `from` stays borrowed until the wait is over.
        let started = unsafe { self.start_upload(from, to, stream) };
        started.and(self.synchronize(stream))
    }

    /// Waits for the stream, even if the copy is refused, since the driver writes to `to` until then.
    pub fn download(&self, from: Address, to: &mut [u8], stream: Handle) -> Result<()> {
        let driver = self.driver;
        // SAFETY: the context is current, and `to` stays borrowed until the copy has ended.
        let started = unsafe { call!(driver.cuMemcpyDtoHAsync_v2(to.as_mut_ptr().cast(), from, to.len(), stream)) };
        self.synchronize(stream).and(started)
    }

    pub fn allocate(&self, bytes: usize) -> Result<Address> {
        let mut address = 0;
        // SAFETY: the context is current.
        match unsafe { (self.driver.table.cuMemAlloc_v2)(&mut address, bytes) } {
            OUT_OF_MEMORY => Err(Error::OutOfMemory(bytes)),
            status => self.driver.check("cuMemAlloc", status).map(|()| address),
        }
    }

    /// # Safety
    /// The driver reads as many arguments as the kernel has, so there must be that many.
    pub unsafe fn launch(&self, mut kernel: KernelCall<'_>, stream: Handle) -> Result<()> {
        let driver = self.driver;
        let arguments = kernel.arguments();
        let KernelCall { function, blocks, threads, .. } = kernel;
        // SAFETY: the driver copies the arguments before it returns.
        unsafe { call!(driver.cuLaunchKernel(function, blocks, 1, 1, threads, 1, 1, 0, stream, arguments, null_mut())) }
    }

    /// Adds a kernel to a graph, to run after the node `after`, and gives its node.
    ///
    /// # Safety
    /// As for [`launch`](Self::launch).
    pub unsafe fn add_kernel(
        &self,
        mut kernel: KernelCall<'_>,
        graph: Handle,
        after: Option<Handle>,
    ) -> Result<Handle> {
        let driver = self.driver;
        let parameters = KernelNode {
            function: kernel.function,
            grid: [kernel.blocks, 1, 1],
            block: [kernel.threads, 1, 1],
            shared_bytes: 0,
            arguments: kernel.arguments(),
            extra: null_mut(),
            kernel: Handle::NULL,
            context: Handle::NULL,
        };
        let earlier = after.as_ref().map_or(null(), std::ptr::from_ref);
        let mut node = Handle::NULL;
        // SAFETY: the driver copies the parameters and the arguments before it returns.
        unsafe {
            call!(driver.cuGraphAddKernelNode_v2(&mut node, graph, earlier, after.is_some().into(), &parameters))?
        };
        Ok(node)
    }
}
