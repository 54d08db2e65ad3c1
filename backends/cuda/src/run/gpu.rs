//! The GPU as all sessions share it: its libraries, its modules and the weights in its memory.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use depute_ir::Storage;
use depute_ir::once::OnceBox;
use depute_runtime::{Address, BackendError, Device, Queue};
use hashbrown::HashMap;

use super::Compiler;
use super::exchange::SpareMemory;
use super::stream::{Stream, StreamQueue};
use crate::Result;
use crate::api::{Blas, Dnn, Driver, Handle, LibrarySearch};

const PROBE: &str = r#"
extern "C" __global__ void __launch_bounds__(1) probe(float* __restrict__ x) {
    x[0] = expf(x[0]);
}
"#;

pub struct Gpu {
    pub blas: Option<Arc<Blas>>,
    /// It is large, so it is opened only when it is first wanted.
    dnn: OnceBox<Result<Arc<Dnn>, String>>,
    pub spare: SpareMemory,
    pub driver: Arc<Driver>,
    description: String,
    search: LibrarySearch,
    compiler: Compiler,
    modules: Mutex<HashMap<String, Weak<KernelModule>>>,
    weights: Mutex<HashMap<String, Weak<DeviceWeight>>>,
}

/// Device memory, which is freed when it is dropped. Its owner must have waited for the work that uses it.
pub struct DeviceMemory {
    driver: Arc<Driver>,
    pub address: Address,
    pub bytes: usize,
}

impl DeviceMemory {
    pub fn new(driver: &Arc<Driver>, bytes: usize) -> Result<DeviceMemory> {
        Ok(DeviceMemory { address: driver.enter()?.allocate(bytes.max(1))?, driver: driver.clone(), bytes })
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        // SAFETY: this owns the memory, and the driver waits for queued work before it frees any.
        self.driver.clean_up(|current| unsafe { current.free(self.address) });
    }
}

pub struct DeviceWeight {
    pub memory: DeviceMemory,
    /// Held so that no other storage comes to have its identity.
    _source: Storage,
}

pub struct KernelModule {
    driver: Arc<Driver>,
    pub handle: Handle,
}

impl Drop for KernelModule {
    fn drop(&mut self) {
        // SAFETY: this owns the module. A queue holds each delegate that ran on it until its stream is idle.
        self.driver.clean_up(|current| unsafe { current.unload_module(self.handle) });
    }
}

/// What `live` holds under `key`, made now if nobody is using one.
fn shared<T>(live: &Mutex<HashMap<String, Weak<T>>>, key: String, make: impl FnOnce() -> Result<T>) -> Result<Arc<T>> {
    let mut live = live.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(known) = live.get(&key).and_then(Weak::upgrade) {
        return Ok(known);
    }
    if live.len() == live.capacity() {
        live.retain(|_, entry| entry.strong_count() > 0);
    }
    make().map(Arc::new).inspect(|made| _ = live.insert(key, Arc::downgrade(made)))
}

fn presence<T>(library: &str, opened: &Result<T, String>) -> String {
    opened.as_ref().map_or_else(|why| format!("without {library} ({why})"), |_| library.into())
}

impl Gpu {
    pub fn open(search: &LibrarySearch, index: usize, cache: Option<PathBuf>) -> Result<Gpu> {
        let driver = Arc::new(Driver::open(search, index)?);
        let release = driver.version / 1000;
        let capability = driver.capability;
        let compiler = Compiler::open(search, release, capability, cache)?;
        let blas = Blas::open(search, release, capability, &driver.enter()?).map(Arc::new);
        let products = presence("cuBLASLt", &blas);
        let description = format!("{} (sm_{capability}), NVRTC {}, {products}", driver.name, compiler.nvrtc.version);
        Ok(Gpu {
            blas: blas.ok(),
            dnn: OnceBox::new(),
            spare: SpareMemory::default(),
            driver,
            description,
            search: search.clone(),
            compiler,
            modules: Mutex::default(),
            weights: Mutex::default(),
        })
    }

    pub fn dnn(&self) -> &Result<Arc<Dnn>, String> {
        let open = || Dnn::open(&self.search, &self.driver.enter().map_err(|error| error.to_string())?).map(Arc::new);
        self.dnn.get_or_init(|| Box::new(open()))
    }

    /// Compiles and loads a kernel, since a library that opens may still be unable to, and says what is there.
    pub fn probe(&self) -> Result<String> {
        let image = self.compiler.compile(PROBE)?;
        drop(KernelModule { handle: self.driver.enter()?.load_module(&image)?, driver: self.driver.clone() });
        Ok(format!("{}, {}", self.description, presence("cuDNN", self.dnn())))
    }

    pub fn module(&self, source: &str) -> Result<Arc<KernelModule>> {
        shared(&self.modules, source.to_owned(), || {
            let image = self.compiler.image(source)?;
            Ok(KernelModule { handle: self.driver.enter()?.load_module(&image)?, driver: self.driver.clone() })
        })
    }

    /// A weight that several delegates or modules use is on the device once.
    pub fn weight(&self, storage: &Storage, stream: &Stream) -> Result<Arc<DeviceWeight>> {
        shared(&self.weights, storage.key(), || {
            let memory = DeviceMemory::new(&self.driver, storage.size())?;
            let bytes = storage.bytes()?;
            if !bytes.is_empty() {
                self.driver.enter()?.upload(bytes, memory.address, stream.handle)?;
            }
            Ok(DeviceWeight { memory, _source: storage.clone() })
        })
    }
}

impl Device for Gpu {
    fn name(&self) -> &str {
        crate::NAME
    }

    fn open(&self) -> Result<Box<dyn Queue>, BackendError> {
        Ok(Box::new(StreamQueue::new(Stream::new(&self.driver)?)))
    }
}
