//! Calls, and the state that they leave.

use std::ffi::{c_char, c_void};
use std::sync::{Mutex, TryLockError};

use depute_abi::Arena;
use depute_abi::types::DeputeTensor;
use depute_ir::TensorRef;
use depute_runtime::{Module, Session, recycle};

use crate::module::DeputeModule;
use crate::status::{
    DeputeStatus, Failure, Result, create, free, give, given, given_list, given_text, report, wrong_argument,
};

const MOST_THREADS: usize = 1024;

/// The memory, state and threads of one caller. Any thread may use it, but only one at a time.
pub struct DeputeSession(Mutex<Caller>);

/// Memory of the caller's that an output is copied to.
#[repr(C)]
pub struct DeputeBuffer {
    /// Null, with no capacity, if this output is not wanted.
    pub data: *mut c_void,
    /// How many bytes it has room for.
    pub capacity: usize,
}

/// A buffer that the model writes to, such as a cache.
#[repr(C)]
pub struct DeputeState {
    /// PyTorch's name for it.
    pub name: *const c_char,
    /// It must not be written to.
    pub value: DeputeTensor,
}

struct Caller {
    module: Module,
    session: Session,
    /// Kept for its capacity, so that a call allocates nothing.
    inputs: Vec<TensorRef<'static>>,
    /// Those of the latest call, while they last.
    outputs: Vec<DeputeTensor>,
    /// The latest listing of the state.
    listing: Arena,
}

/// # Safety
/// The handle is null or live.
unsafe fn with(session: *mut DeputeSession, work: impl FnOnce(&mut Caller) -> Result<()>) -> DeputeStatus {
    // SAFETY: the caller answers for the handle.
    report(|| match unsafe { given(session, "session") }?.0.try_lock() {
        Ok(mut caller) => work(&mut caller),
        Err(TryLockError::WouldBlock) => Err(Failure(DeputeStatus::Busy, "another thread is using the session".into())),
        Err(TryLockError::Poisoned(_)) => {
            Err("an earlier internal error has left the session unusable".to_owned().into())
        }
    })
}

/// Likewise, for work after which the latest outputs are gone.
/// # Safety
/// The handle is null or live.
unsafe fn change(session: *mut DeputeSession, work: impl FnOnce(&mut Caller) -> Result<()>) -> DeputeStatus {
    // SAFETY: the caller answers for the handle.
    unsafe {
        with(session, |caller| {
            caller.outputs.clear();
            work(caller)
        })
    }
}

fn thread_count(threads: usize) -> Result<usize> {
    match threads {
        0 => Ok(std::thread::available_parallelism().map_or(1, usize::from)),
        1..=MOST_THREADS => Ok(threads),
        _ => Err(wrong_argument(format!("{threads} threads are too many: the limit is {MOST_THREADS}"))),
    }
}

/// Makes a session with the state that was exported. `threads` counts the calling one; zero is one for each core.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn depute_session_new(
    module: *const DeputeModule,
    threads: usize,
    session: *mut *mut DeputeSession,
) -> DeputeStatus {
    // SAFETY: the caller answers for the pointers.
    unsafe {
        create(session, "session", || {
            let module = given(module, "module")?.module.clone();
            let session = module.session_with_threads(thread_count(threads)?)?;
            let caller = Caller { module, session, inputs: Vec::new(), outputs: Vec::new(), listing: Arena::default() };
            Ok(DeputeSession(Mutex::new(caller)))
        })
    }
}

/// Changes the number of threads, and keeps the state. The next call plans anew.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn depute_session_set_threads(session: *mut DeputeSession, threads: usize) -> DeputeStatus {
    // SAFETY: the caller answers for the handle.
    unsafe {
        change(session, |caller| {
            caller.session = caller.session.try_clone_with_threads(thread_count(threads)?)?;
            Ok(())
        })
    }
}

/// Calls a method; a null one is `forward`, or else the first. With sizes that it has met, it allocates nothing.
///
/// The inputs are read where they lie, and one that the model writes to gets its new value there. `outputs` has a
/// buffer for each output, or none at all. No buffer may overlap another, an input or the session's own memory. A call
/// that fails leaves the state as it was, unless it gives `DEPUTE_STATUS_BUFFER_TOO_SMALL`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn depute_session_run(
    session: *mut DeputeSession,
    method: *const c_char,
    inputs: *const DeputeTensor,
    input_count: usize,
    outputs: *const DeputeBuffer,
    output_count: usize,
) -> DeputeStatus {
    // SAFETY: the caller answers for the pointers.
    unsafe {
        change(session, |caller| {
            let inputs = given_list(inputs, input_count, "inputs")?;
            let buffers = given_list(outputs, output_count, "outputs")?;
            caller.run(depute_abi::text(method).as_deref(), inputs, buffers)?;
            caller.fill(buffers)
        })
    }
}

impl Caller {
    /// # Safety
    /// The inputs' pointers are valid, and writable where the model writes.
    unsafe fn run(&mut self, method: Option<&str>, inputs: &[DeputeTensor], buffers: &[DeputeBuffer]) -> Result<()> {
        let package = self.module.package();
        let method = method.unwrap_or(package.default_method().0);
        let expected = package.method(method)?.graph().outputs().len();
        if !buffers.is_empty() && buffers.len() != expected {
            let given = buffers.len();
            return Err(wrong_argument(format!("`{method}` has {expected} outputs, but there are {given} buffers")));
        }
        let mut tensors = std::mem::take(&mut self.inputs);
        for (position, input) in inputs.iter().enumerate() {
            // SAFETY: the caller answers for the pointers.
            let tensor = unsafe { input.borrow() };
            tensors.push(tensor.map_err(|why| Failure(DeputeStatus::Input, format!("input {position}: {why}")))?);
        }
        let results = self.session.run_method(method, &tensors)?;
        self.outputs.extend(results.iter().map(DeputeTensor::from));
        for (position, value) in results.written_inputs().filter(|(_, value)| !value.bytes.is_empty()) {
            // SAFETY: the new value has the input's size, and the caller lends that input for writing.
            unsafe { inputs[position].data.cast::<u8>().copy_from(value.bytes.as_ptr(), value.bytes.len()) };
        }
        self.inputs = recycle(tensors);
        Ok(())
    }

    /// # Safety
    /// The buffers are writable, and the latest outputs still last.
    unsafe fn fill(&self, buffers: &[DeputeBuffer]) -> Result<()> {
        for (position, (buffer, output)) in buffers.iter().zip(&self.outputs).enumerate() {
            if buffer.data.is_null() && buffer.capacity == 0 {
                continue;
            }
            let capacity = if buffer.data.is_null() { 0 } else { buffer.capacity };
            if capacity < output.bytes {
                let why =
                    format!("output {position} has {} bytes, and its buffer has room for {capacity}", output.bytes);
                return Err(Failure(DeputeStatus::BufferTooSmall, why));
            }
            // SAFETY: the buffer has room, and the caller answers for both pointers.
            unsafe { buffer.data.cast::<u8>().copy_from(output.data.cast(), output.bytes) };
        }
        Ok(())
    }
}

/// Gives an output of the latest call, with its shape and without a copy. It must not be written to. It lasts until
/// any other function is called on the session, and only as long as that call's inputs.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn depute_session_output(
    session: *mut DeputeSession,
    position: usize,
    output: *mut DeputeTensor,
) -> DeputeStatus {
    // SAFETY: the caller answers for the pointers.
    unsafe {
        with(session, |Caller { outputs, .. }| {
            let missing = || wrong_argument(format!("there is no output {position} among {}", outputs.len()));
            give(output, "output", *outputs.get(position).ok_or_else(missing)?)
        })
    }
}

/// Lists the state as it is now, without a copy. The list lasts until any function is called on the session.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn depute_session_state(
    session: *mut DeputeSession,
    state: *mut *const DeputeState,
    count: *mut usize,
) -> DeputeStatus {
    // SAFETY: the caller answers for the pointers.
    unsafe {
        change(session, |Caller { session, listing, .. }| {
            listing.clear();
            let pieces = session.state()?;
            give(count, "count", pieces.len())?;
            let described =
                pieces.into_iter().map(|(name, value)| DeputeState { name: listing.text(name), value: value.into() });
            give(state, "state", listing.list(described))
        })
    }
}

/// Copies a value of the caller's own into the piece of state with this name.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn depute_session_set_state(
    session: *mut DeputeSession,
    name: *const c_char,
    value: *const DeputeTensor,
) -> DeputeStatus {
    // SAFETY: the caller answers for the pointers.
    unsafe {
        change(session, |caller| {
            let name = given_text(name, "name")?.to_string_lossy();
            let value = given(value, "value")?.borrow().map_err(|why| Failure(DeputeStatus::Input, why))?;
            Ok(caller.session.set_state(&[(&name, value)])?)
        })
    }
}

/// Puts the state back to what was exported.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn depute_session_reset(session: *mut DeputeSession) -> DeputeStatus {
    // SAFETY: the caller answers for the handle.
    unsafe { change(session, |caller| Ok(caller.session.reset()?)) }
}

/// Starts the stream that random ops draw from anew. A new session has the seed 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn depute_session_set_seed(session: *mut DeputeSession, seed: u64) -> DeputeStatus {
    // SAFETY: the caller answers for the handle.
    unsafe {
        change(session, |caller| {
            caller.session.set_seed(seed);
            Ok(())
        })
    }
}

/// Frees a session, and ends its threads.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn depute_session_free(session: *mut DeputeSession) {
    // SAFETY: the caller answers for the handle.
    unsafe { free(session) }
}
