//! A plugin as a [`Loader`].

use std::ffi::{c_char, c_void};
use std::ptr::{null, null_mut};
use std::sync::Arc;
use std::time::Instant;

use depute_ir::{Builder, Delegate, DelegatedOp, Draft, Graph, Program, Sizes, TensorMut, TensorRef, TensorType};
use depute_runtime::{BackendError, Context, Executable, Loader, Prepared};

use super::graph::{LentGraph, lend_compiled};
use super::{Plugin, outcome};
use crate::convert::{Arena, text};
use crate::types::{DeputeCall, DeputePlan, DeputePlugin, DeputeTensor};

impl Loader for Plugin {
    fn name(&self) -> &str {
        &self.name
    }

    fn load(&self, delegate: &Delegate) -> Result<Box<dyn Executable>, BackendError> {
        let load = self.table.load.ok_or("it cannot load")?;
        let arena = Arena::default();
        let compiled = lend_compiled(&delegate.compiled, &arena)?;
        let mut handle = null_mut();
        // SAFETY: the arena outlives the handle, and the graph the hook.
        LentGraph::lend(call_of(delegate)?.graph(), |call| unsafe {
            outcome(load(compiled, call.handle(), &mut handle))
        })?;
        let loaded = Loaded { table: self.table.clone(), handle, delegate: delegate.clone(), _arena: arena };
        Ok(Box::new(SharedLoaded(Arc::new(loaded))))
    }

    fn probe(&self) -> Result<String, BackendError> {
        let Some(probe) = self.table.probe else { return Ok(String::new()) };
        let mut device = null();
        // SAFETY: the hook leaves the pointer null, or sets it to a string.
        unsafe {
            outcome(probe(&mut device))?;
            Ok(text(device).unwrap_or_default().into_owned())
        }
    }
}

/// A program that does nothing but call the delegate.
fn call_of(delegate: &Delegate) -> Result<Program, BackendError> {
    let mut builder = Builder::new();
    let inputs = delegate.inputs.iter().map(|tensor| builder.input("input", tensor.clone())).collect();
    let call = builder.call_delegate(Arc::new(delegate.clone()), inputs);
    let outputs = (0..delegate.outputs.len()).map(|index| builder.get_item(call, index)).collect::<Result<_, _>>()?;
    Ok(Draft::new(builder.finish(outputs), &Program::new(Graph::default())?).export()?)
}

struct Loaded {
    table: Arc<DeputePlugin>,
    handle: *mut c_void,
    delegate: Delegate,
    _arena: Arena,
}

// SAFETY: the header says that all sessions share a loaded delegate. The arena holds only bytes and storages, and is
// not used again until it is dropped.
unsafe impl Send for Loaded {}
// SAFETY: likewise.
unsafe impl Sync for Loaded {}

impl Drop for Loaded {
    fn drop(&mut self) {
        if let Some(unload) = self.table.unload {
            // SAFETY: `load` made the handle, and nothing that was prepared from it is left.
            unsafe { unload(self.handle) }
        }
    }
}

struct SharedLoaded(Arc<Loaded>);

impl Executable for SharedLoaded {
    fn prepare(&self, sizes: &Sizes, threads: usize) -> Result<Box<dyn Prepared>, BackendError> {
        let Loaded { table, delegate, .. } = &*self.0;
        let mut handle = self.0.handle;
        let mut scratch_bytes = 0;
        if let Some(prepare) = table.prepare {
            let arena = Arena::default();
            let symbols = delegate.symbols.iter().map(|symbol| sizes.eval(&symbol.clone().into()));
            let plan = DeputePlan {
                inputs: without_data(&delegate.inputs, sizes, &arena)?,
                input_count: delegate.inputs.len(),
                outputs: without_data(&delegate.outputs, sizes, &arena)?,
                output_count: delegate.outputs.len(),
                sizes: arena.list(symbols.collect::<Result<Vec<_>, _>>()?),
                size_count: delegate.symbols.len(),
                threads,
            };
            // SAFETY: the handle is loaded, and the arena holds all that the plan points to.
            unsafe { outcome(prepare(self.0.handle, &plan, &mut handle, &mut scratch_bytes))? }
        }
        Ok(Box::new(PreparedPlugin { loaded: self.0.clone(), handle, scratch_bytes, tensors: Vec::new() }))
    }
}

fn without_data(types: &[TensorType], sizes: &Sizes, arena: &Arena) -> Result<*const DeputeTensor, BackendError> {
    let describe = |tensor: &TensorType| -> Result<_, BackendError> {
        let shape = sizes.shape(&tensor.shape)?;
        let described = DeputeTensor::from(TensorRef { dtype: tensor.dtype, shape: &shape, bytes: &[] });
        let bytes = sizes.count(&tensor.bytes())?;
        Ok(DeputeTensor { shape: arena.list(shape), data: null_mut(), bytes, ..described })
    };
    Ok(arena.list(types.iter().map(describe).collect::<Result<Vec<_>, _>>()?))
}

struct PreparedPlugin {
    loaded: Arc<Loaded>,
    handle: *mut c_void,
    scratch_bytes: usize,
    /// Kept for its capacity, so that a run allocates nothing.
    tensors: Vec<DeputeTensor>,
}

// SAFETY: the header lets any thread use a prepared delegate, and the tensors are read only in the run that set them.
unsafe impl Send for PreparedPlugin {}

/// What a `DeputeContext` is.
pub struct Running<'a> {
    pub context: Context<'a>,
    pub ops: &'a [DelegatedOp],
    /// Set while the session is being profiled.
    pub start: Option<Instant>,
}

type RunHook = unsafe extern "C" fn(*mut c_void, *const DeputeCall) -> *const c_char;

impl PreparedPlugin {
    fn call(
        &mut self,
        hook: RunHook,
        inputs: &[TensorRef<'_>],
        outputs: &mut [TensorMut<'_>],
        mut context: Context<'_>,
    ) -> Result<(), BackendError> {
        self.tensors.clear();
        self.tensors.extend(inputs.iter().copied().map(DeputeTensor::from));
        self.tensors.extend(outputs.iter_mut().map(DeputeTensor::from));
        let scratch = std::mem::take(&mut context.scratch);
        let is_profiled = context.profile.is_some();
        let mut running = Running { context, ops: &self.loaded.delegate.ops, start: is_profiled.then(Instant::now) };
        let call = DeputeCall {
            inputs: self.tensors.as_ptr(),
            input_count: inputs.len(),
            outputs: self.tensors[inputs.len()..].as_ptr(),
            output_count: outputs.len(),
            scratch_bytes: scratch.len(),
            scratch: scratch.as_mut_ptr().cast(),
            is_profiled,
            context: (&raw mut running).cast(),
        };
        // SAFETY: the handle is prepared, and all that the call points to is borrowed until the hook returns.
        unsafe { outcome(hook(self.handle, &call)) }
    }
}

impl Prepared for PreparedPlugin {
    fn scratch_bytes(&self) -> usize {
        self.scratch_bytes
    }

    fn run(
        &mut self,
        inputs: &[TensorRef<'_>],
        outputs: &mut [TensorMut<'_>],
        context: Context<'_>,
    ) -> Result<(), BackendError> {
        self.call(self.loaded.table.run.ok_or("it cannot run")?, inputs, outputs, context)
    }

    fn undo(&mut self, outputs: &mut [TensorMut<'_>], context: Context<'_>) {
        let hook = self.loaded.table.undo.ok_or_else(|| "it has no `undo`".into());
        if let Err(error) = hook.and_then(|hook| self.call(hook, &[], outputs, context)) {
            std::panic::resume_unwind(Box::new(error));
        }
    }
}

impl Drop for PreparedPlugin {
    fn drop(&mut self) {
        if let Some(discard) = self.loaded.table.discard {
            // SAFETY: `prepare` made the handle, and it is not used again.
            unsafe { discard(self.handle) }
        }
    }
}
