//! A Rust plugin's side. It decodes each graph, and so works with its own release's types whatever the host's are.

mod backend;
mod loader;

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_void};
use std::ptr::null;
use std::sync::OnceLock;

use depute_ir::{Compiled, Program, Storage, guarded};
use depute_lower::Backend;
use depute_runtime::artifact::{FORMAT_VERSION, embedded};
use depute_runtime::{BackendError, Loader};

use crate::convert::{c_string, items};
use crate::types::{DEPUTE_PLUGIN_VERSION, DeputeBytes, DeputeGraph, DeputeHost, DeputePlugin};

/// The one backend of this library.
struct Guest {
    host: &'static DeputeHost,
    backend: Box<dyn Backend>,
    loader: Box<dyn Loader>,
    table: DeputePlugin,
}

static GUEST: OnceLock<Guest> = OnceLock::new();

thread_local! {
    static MESSAGE: RefCell<CString> = RefCell::default();
}

/// What `export_plugin!` makes the library's entry. It gives null if `make` panics.
/// # Safety
/// `host` is the table that the entry was given.
pub unsafe fn enter<B: Backend + 'static, L: Loader + 'static>(
    host: *const DeputeHost,
    make: impl FnOnce() -> (B, L),
) -> *const DeputePlugin {
    let start = || {
        let (backend, loader) = make();
        let table = DeputePlugin {
            version: DEPUTE_PLUGIN_VERSION,
            size: size_of::<DeputePlugin>(),
            name: c_string(backend.name()).into_raw(),
            probe: Some(loader::probe),
            describe: Some(backend::describe),
            run_passes: Some(backend::run_passes),
            partition: Some(backend::partition),
            review: Some(backend::review),
            compile: Some(backend::compile),
            load: Some(loader::load),
            unload: Some(loader::unload),
            prepare: Some(loader::prepare),
            discard: Some(loader::discard),
            run: Some(loader::run),
            undo: Some(loader::undo),
        };
        // SAFETY: the table lasts for good. A host of another version calls no hook, so it is then never read.
        Guest { host: unsafe { &*host }, backend: Box::new(backend), loader: Box::new(loader), table }
    };
    guarded(|| Ok::<_, String>(&raw const GUEST.get_or_init(start).table)).unwrap_or(null())
}

/// Runs a hook, and gives its error or its panic as a message.
fn answer(hook: impl FnOnce(&'static Guest) -> Result<(), BackendError>) -> *const c_char {
    let outcome = guarded(|| hook(GUEST.get().ok_or("the plugin has not been entered")?));
    outcome.map_or_else(|error| message(&error.to_string()), |()| null())
}

/// A copy that lasts until the next one on this thread.
fn message(text: &str) -> *const c_char {
    MESSAGE.set(c_string(text));
    MESSAGE.with_borrow(|message| message.as_ptr())
}

impl Guest {
    /// Its weights are the host's own bytes.
    /// # Safety
    /// The running hook was given the graph.
    unsafe fn decode(&self, graph: *const DeputeGraph) -> Result<Program, BackendError> {
        // SAFETY: the caller answers for the graph, and what the host makes of it lasts as long.
        let compiled = unsafe {
            let encoded = (self.host.encode)(graph, FORMAT_VERSION).as_ref().ok_or("the graph was not encoded")?;
            let constants = items(encoded.constants, encoded.constant_count).iter().map(|bytes| self.retain(bytes));
            Compiled::new(items(encoded.blob, encoded.blob_size).to_vec(), constants.collect())
        };
        Ok(embedded::read(&compiled)?)
    }

    /// # Safety
    /// The host has just lent them.
    unsafe fn retain(&self, bytes: &DeputeBytes) -> Storage {
        if bytes.data.is_null() {
            return Storage::absent();
        }
        // SAFETY: the caller answers for the owner, which then keeps the bytes until it is released.
        unsafe {
            let token = (self.host.retain)(bytes.owner);
            Storage::new(Retained { bytes: items(bytes.data.cast(), bytes.size), token, release: self.host.release })
        }
    }
}

struct Retained {
    /// They last only as long as the token.
    bytes: &'static [u8],
    token: *mut c_void,
    release: unsafe extern "C" fn(*mut c_void),
}

// SAFETY: the bytes never change, and the header lets any thread release them.
unsafe impl Send for Retained {}
// SAFETY: likewise.
unsafe impl Sync for Retained {}

impl AsRef<[u8]> for Retained {
    fn as_ref(&self) -> &[u8] {
        self.bytes
    }
}

impl Drop for Retained {
    fn drop(&mut self) {
        // SAFETY: `retain` gave the token, and nothing borrows the bytes any more.
        unsafe { (self.release)(self.token) }
    }
}
