//! The hooks that load and run. Each trusts the host for its arguments.

use std::cell::Cell;
use std::ffi::{c_char, c_void};
use std::ptr::null_mut;
use std::sync::Arc;

use depute_ir::{Delegate, Sizes, TensorMut, TensorRef};
use depute_runtime::{BackendError, Event, Executable, Standalone, recycle};

use super::{GUEST, Guest, answer, message};
use crate::convert::items;
use crate::types::{DeputeCall, DeputeCompiled, DeputeContext, DeputeGraph, DeputePlan};

thread_local! {
    /// That of the run on this thread.
    static CONTEXT: Cell<*mut DeputeContext> = const { Cell::new(null_mut()) };
}

struct Loaded {
    delegate: Arc<Delegate>,
    executable: Box<dyn Executable>,
}

struct Ready {
    delegate: Arc<Delegate>,
    standalone: Standalone,
    /// Kept for their capacity, so that a run allocates nothing.
    inputs: Vec<TensorRef<'static>>,
    outputs: Vec<TensorMut<'static>>,
}

pub unsafe extern "C" fn probe(device: *mut *const c_char) -> *const c_char {
    answer(|guest| {
        let description = guest.loader.probe()?;
        // SAFETY: the host answers for the pointer.
        unsafe { *device = message(&description) };
        Ok(())
    })
}

pub unsafe extern "C" fn load(
    _: *const DeputeCompiled,
    call: *const DeputeGraph,
    loaded: *mut *mut c_void,
) -> *const c_char {
    // SAFETY: the host answers for the graph and the pointer.
    answer(|guest| unsafe {
        let program = guest.decode(call)?;
        let delegate = Arc::clone(program.graph().delegates().first().ok_or("the graph calls no delegate")?);
        let executable = guest.loader.load(&delegate)?;
        *loaded = Box::into_raw(Box::new(Loaded { delegate, executable })).cast();
        Ok(())
    })
}

pub unsafe extern "C" fn unload(loaded: *mut c_void) {
    // SAFETY: `load` boxed it, and the host unloads it once.
    unsafe { free::<Loaded>(loaded) }
}

pub unsafe extern "C" fn discard(prepared: *mut c_void) {
    // SAFETY: `prepare` boxed it, and the host discards it once.
    unsafe { free::<Ready>(prepared) }
}

/// # Safety
/// It is a boxed `T` that is not used again.
unsafe fn free<T>(handle: *mut c_void) {
    answer(|_| {
        // SAFETY: the caller answers for the handle.
        drop(unsafe { Box::from_raw(handle.cast::<T>()) });
        Ok(())
    });
}

pub unsafe extern "C" fn prepare(
    loaded: *mut c_void,
    plan: *const DeputePlan,
    prepared: *mut *mut c_void,
    scratch_bytes: *mut usize,
) -> *const c_char {
    // SAFETY: `load` made the handle, and the host answers for the rest.
    answer(|_| unsafe {
        let Loaded { delegate, executable } = &*loaded.cast::<Loaded>();
        let plan = &*plan;
        let mut sizes = Sizes::new();
        for (symbol, value) in delegate.symbols.iter().zip(items(plan.sizes, plan.size_count)) {
            sizes.bind(symbol, *value);
        }
        let standalone = Standalone::new(&**executable, &sizes, plan.threads, is_interrupted)?;
        *scratch_bytes = standalone.scratch_bytes();
        let ready = Ready { delegate: delegate.clone(), standalone, inputs: Vec::new(), outputs: Vec::new() };
        *prepared = Box::into_raw(Box::new(ready)).cast();
        Ok(())
    })
}

fn is_interrupted() -> bool {
    // SAFETY: a delegate asks only while it runs, and then the context is that run's.
    GUEST.get().is_some_and(|guest| unsafe { (guest.host.is_interrupted)(CONTEXT.get()) })
}

pub unsafe extern "C" fn run(prepared: *mut c_void, call: *const DeputeCall) -> *const c_char {
    // SAFETY: `prepare` made the handle, and the host answers for the call.
    answer(|guest| unsafe {
        let (ready, call) = (&mut *prepared.cast::<Ready>(), &*call);
        let events = ready.with_tensors(call, |delegate, inputs, outputs, scratch| {
            delegate.run(inputs, outputs, scratch, call.is_profiled)
        })?;
        events.iter().for_each(|event| record(guest, call, &ready.delegate, event));
        Ok(())
    })
}

pub unsafe extern "C" fn undo(prepared: *mut c_void, call: *const DeputeCall) -> *const c_char {
    // SAFETY: `prepare` made the handle, and the host answers for the call.
    answer(|_| unsafe {
        (*prepared.cast::<Ready>())
            .with_tensors(&*call, |delegate, _, outputs, scratch| delegate.undo(outputs, scratch))
    })
}

/// An event counts for the op that it names, or else for the first that comes from the same place.
/// # Safety
/// The call is running.
unsafe fn record(guest: &Guest, call: &DeputeCall, delegate: &Delegate, event: &Event) {
    let from_same_place = || delegate.ops.iter().enumerate().filter(|(_, op)| op.origin == event.origin);
    let found = from_same_place().find(|(_, op)| *op.target == event.name).or_else(|| from_same_place().next());
    if let Some((position, _)) = found {
        let [start, duration] = [event.start, event.duration].map(|time| time.as_nanos() as u64);
        // SAFETY: the caller answers for the context.
        unsafe { (guest.host.record)(call.context, position, start, duration) }
    }
}

impl Ready {
    /// # Safety
    /// The running hook was given the call.
    unsafe fn with_tensors<T>(
        &mut self,
        call: &DeputeCall,
        work: impl FnOnce(&mut Standalone, &[TensorRef<'_>], &mut [TensorMut<'_>], &mut [u8]) -> Result<T, BackendError>,
    ) -> Result<T, BackendError> {
        let mut inputs = std::mem::take(&mut self.inputs);
        let mut outputs = std::mem::take(&mut self.outputs);
        // SAFETY: the host lends the tensors and the scratch for the length of the hook, and none overlaps another.
        let scratch = unsafe {
            for input in items(call.inputs, call.input_count) {
                inputs.push(input.borrow()?);
            }
            for output in items(call.outputs, call.output_count) {
                outputs.push(output.borrow_mut()?);
            }
            std::slice::from_raw_parts_mut(call.scratch.cast(), call.scratch_bytes)
        };
        CONTEXT.set(call.context);
        let outcome = work(&mut self.standalone, &inputs, &mut outputs, scratch);
        self.inputs = recycle(inputs);
        self.outputs = recycle(outputs);
        outcome
    }
}
