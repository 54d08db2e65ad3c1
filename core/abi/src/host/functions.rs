//! The functions that a plugin calls. Each trusts that its handle is one that the running hook was given.

use std::ffi::{c_char, c_void};
use std::ptr::{null, null_mut};
use std::time::Duration;

use depute_ir::{Buffer, Overwrite, Storage};
use depute_runtime::BackendError;

use super::graph::{LentGraph, number_of};
use super::loader::Running;
use super::output::{Claims, Output};
use crate::convert::{items, text};
use crate::types::*;

pub static HOST: DeputeHost = DeputeHost {
    version: DEPUTE_PLUGIN_VERSION,
    size: size_of::<DeputeHost>(),
    node,
    output,
    argument,
    weight,
    quantized_op,
    encode,
    retain,
    release,
    claim,
    decline,
    emit_blob,
    emit_constant,
    emit_overwrite,
    is_interrupted,
    record,
};

/// # Safety
/// `graph` is null or a live handle.
unsafe fn read<T>(
    graph: *const DeputeGraph,
    find: impl FnOnce(&LentGraph<'_>) -> Result<Option<*const T>, BackendError>,
) -> *const T {
    // SAFETY: the caller answers for the handle.
    let lent = unsafe { graph.cast::<LentGraph<'_>>().as_ref() };
    lent.and_then(|lent| lent.attempt(|| find(lent))).unwrap_or(null())
}

unsafe extern "C" fn node(graph: *const DeputeGraph, node: u32) -> *const DeputeNode {
    // SAFETY: the plugin answers for the handle.
    unsafe { read(graph, |lent| Ok(lent.node(node))) }
}

unsafe extern "C" fn output(graph: *const DeputeGraph, position: usize) -> u32 {
    // SAFETY: the plugin answers for the handle.
    let lent = unsafe { graph.cast::<LentGraph<'_>>().as_ref() };
    lent.and_then(|lent| lent.graph.outputs().get(position).copied()).map_or(DEPUTE_NO_NODE, number_of)
}

unsafe extern "C" fn argument(graph: *const DeputeGraph, node: u32, name: *const c_char) -> *const DeputeArgument {
    // SAFETY: the plugin answers for the handle and the name.
    unsafe { read(graph, |lent| Ok(text(name).and_then(|name| lent.argument(node, &name)))) }
}

unsafe extern "C" fn weight(graph: *const DeputeGraph, node: u32) -> *const DeputeTensor {
    let find = |lent: &LentGraph<'_>| {
        let constant = lent.view(node).and_then(|node| node.node().as_constant());
        constant.map(|tensor| lent.tensor(tensor)).transpose()
    };
    // SAFETY: the plugin answers for the handle.
    unsafe { read(graph, find) }
}

unsafe extern "C" fn quantized_op(graph: *const DeputeGraph, position: usize) -> *const DeputeQuantizedOp {
    // SAFETY: the plugin answers for the handle.
    unsafe { read(graph, |lent| lent.quantized_op(position)) }
}

unsafe extern "C" fn encode(graph: *const DeputeGraph, format: u32) -> *const DeputeCompiled {
    // SAFETY: the plugin answers for the handle.
    unsafe { read(graph, |lent| lent.encode(format).map(Some)) }
}

unsafe extern "C" fn retain(owner: *const c_void) -> *mut c_void {
    // SAFETY: the owner of a `DeputeBytes` is a storage.
    let storage = unsafe { owner.cast::<Storage>().as_ref() };
    storage.map_or(null_mut(), |storage| Box::into_raw(Box::new(storage.clone())).cast())
}

unsafe extern "C" fn release(retained: *mut c_void) {
    if !retained.is_null() {
        // SAFETY: `retain` boxed it, and the plugin releases it once.
        drop(unsafe { Box::from_raw(retained.cast::<Storage>()) });
    }
}

unsafe extern "C" fn claim(tags: *mut DeputeTags, nodes: *const u32, count: usize, alone: bool) {
    // SAFETY: the plugin answers for the handle and the list.
    unsafe {
        if let Some(claims) = tags.cast::<Claims>().as_mut() {
            claims.groups.push((items(nodes, count).to_vec(), alone));
        }
    }
}

unsafe extern "C" fn decline(tags: *mut DeputeTags, node: u32, why: *const c_char) {
    // SAFETY: the plugin answers for the handle and the text.
    unsafe {
        if let Some(claims) = tags.cast::<Claims>().as_mut() {
            claims.refusals.push((node, text(why).unwrap_or("it gave no reason".into()).into_owned()));
        }
    }
}

/// # Safety
/// `output` is null or a live handle.
unsafe fn emit(output: *mut DeputeOutput, add: impl FnOnce(&mut Output<'_>) -> Result<(), BackendError>) {
    // SAFETY: the caller answers for the handle.
    if let Some(output) = unsafe { output.cast::<Output<'_>>().as_mut() } {
        output.source.attempt(|| add(output).map(Some));
    }
}

unsafe extern "C" fn emit_blob(output: *mut DeputeOutput, version: u32, data: *const c_void, size: usize) {
    // SAFETY: the plugin answers for the handle and the bytes.
    unsafe {
        emit(output, |output| {
            output.compiled.version = version;
            output.compiled.blob = items(data.cast(), size).to_vec();
            Ok(())
        })
    }
}

unsafe extern "C" fn emit_constant(output: *mut DeputeOutput, data: *const c_void, size: usize) {
    // SAFETY: the plugin answers for the handle and the bytes.
    unsafe {
        emit(output, |output| {
            let bytes = items(data.cast(), size);
            let storage = match output.source.storage_of(bytes) {
                Some(weight) => weight,
                None if data.is_null() => Storage::absent(),
                None => Storage::new(Buffer::copy_of(bytes)?),
            };
            output.compiled.constants.push(storage);
            Ok(())
        })
    }
}

unsafe extern "C" fn emit_overwrite(output: *mut DeputeOutput, input: usize, result: usize) {
    // SAFETY: the plugin answers for the handle.
    unsafe {
        emit(output, |output| {
            output.compiled.overwrites.push(Overwrite { input, output: result });
            Ok(())
        })
    }
}

unsafe extern "C" fn is_interrupted(context: *mut DeputeContext) -> bool {
    // SAFETY: the plugin answers for the handle.
    let running = unsafe { context.cast::<Running<'_>>().as_mut() };
    running.is_some_and(|running| running.context.check_interrupt().is_err())
}

unsafe extern "C" fn record(context: *mut DeputeContext, call: usize, start_ns: u64, duration_ns: u64) {
    // SAFETY: the plugin answers for the handle.
    let Some(Running { context, ops, start }) = (unsafe { context.cast::<Running<'_>>().as_mut() }) else { return };
    if let Some(profile) = &mut context.profile
        && let Some(op) = ops.get(call)
        && let Some(start) = start.and_then(|start| start.checked_add(Duration::from_nanos(start_ns)))
    {
        profile.record_op(op, start, Duration::from_nanos(duration_ns));
    }
}
