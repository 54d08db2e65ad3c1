//! The hooks that partition and compile. Each trusts the host for its arguments.

use std::ffi::c_char;
use std::ptr::null;

use depute_ir::{Compiled, NodeId, Options};
use depute_lower::{Capability, Reason, RegionView};
use depute_runtime::BackendError;
use depute_runtime::artifact::embedded;

use super::{Guest, answer, message};
use crate::convert::{c_string, items, text};
use crate::types::{DeputeGraph, DeputeOptions, DeputeOutput, DeputeTags, DeputeTraits};

impl Guest {
    /// The user's options, over those of the backend's own partitioner.
    /// # Safety
    /// The running hook was given them.
    unsafe fn options(&self, given: *const DeputeOptions) -> Options {
        // SAFETY: the caller answers for the list and its strings.
        let given: Options = unsafe {
            let owned = |part| text(part).unwrap_or_default().into_owned();
            items((*given).items, (*given).count)
                .iter()
                .map(|option| (owned(option.name), owned(option.value)))
                .collect()
        };
        let mut options = self.backend.own_partitioner(&given).map(|own| own.settings().options).unwrap_or_default();
        options.extend(given);
        options
    }

    /// # Safety
    /// The running hook was given the output.
    unsafe fn emit(&self, compiled: &Compiled, output: *mut DeputeOutput) -> Result<(), BackendError> {
        // SAFETY: the caller answers for the output, and the host copies or retains the bytes at once.
        unsafe {
            (self.host.emit_blob)(output, compiled.version, compiled.blob.as_ptr().cast(), compiled.blob.len());
            for constant in &compiled.constants {
                let data = if constant.is_absent() { null() } else { constant.bytes()?.as_ptr() };
                (self.host.emit_constant)(output, data.cast(), constant.size());
            }
            for overwrite in &compiled.overwrites {
                (self.host.emit_overwrite)(output, overwrite.input, overwrite.output);
            }
        }
        Ok(())
    }
}

pub unsafe extern "C" fn describe(options: *const DeputeOptions, traits: *mut DeputeTraits) -> *const c_char {
    answer(|guest| {
        // SAFETY: the host answers for both.
        let (options, traits) = unsafe { (guest.options(options), &mut *traits) };
        let settings = guest.backend.own_partitioner(&options).map(|own| own.settings()).unwrap_or_default();
        let tolerance = guest.backend.tolerance(&options);
        // Zero would lift the limit. No region is as large as this.
        traits.min_nodes = if settings.max_regions == Some(0) { usize::MAX } else { settings.min_nodes };
        traits.max_regions = settings.max_regions.unwrap_or(0);
        traits.max_weight_bytes = settings.max_weight_bytes.map_or(0, |most| most.max(1));
        traits.connected = settings.connected;
        traits.relative_tolerance = tolerance.relative;
        traits.step_tolerance = tolerance.steps;
        traits.least_snr_db = guest.backend.least_snr_db(&options).unwrap_or(0.0);
        Ok(())
    })
}

pub unsafe extern "C" fn run_passes(
    graph: *const DeputeGraph,
    options: *const DeputeOptions,
    output: *mut DeputeOutput,
) -> *const c_char {
    // SAFETY: the host answers for all three.
    answer(|guest| unsafe {
        let program = guest.decode(graph)?;
        match guest.backend.run_passes(program.graph(), &guest.options(options))? {
            Some(rewritten) => guest.emit(&embedded::write(&program.with_graph(rewritten)?)?, output),
            None => Ok(()),
        }
    })
}

pub unsafe extern "C" fn partition(
    graph: *const DeputeGraph,
    options: *const DeputeOptions,
    tags: *mut DeputeTags,
) -> *const c_char {
    answer(|guest| {
        // SAFETY: the host answers for both.
        let (program, options) = unsafe { (guest.decode(graph)?, guest.options(options)) };
        let capability = Capability::with_options(program.graph(), &*guest.backend, &options)?;
        let is_taken = |id: &NodeId| capability.takes[id.index()];
        let claim = |nodes: &[NodeId], alone| {
            let numbers: Vec<u32> = nodes.iter().map(|id| id.index() as u32).collect();
            // SAFETY: the host answers for the tags, and copies the numbers.
            unsafe { (guest.host.claim)(tags, numbers.as_ptr(), numbers.len(), alone) }
        };
        capability.groups.iter().filter(|group| group.iter().all(is_taken)).for_each(|group| claim(group, false));
        capability.alone.iter().for_each(|group| claim(group, true));
        for (node, reason) in program.graph().nodes().zip(&capability.reasons) {
            let why = match reason {
                _ if is_taken(&node.id()) => {
                    claim(&[node.id()], false);
                    continue;
                }
                None => continue,
                Some(Reason::Declined(why)) => c_string(why),
                Some(reason) => c_string(&reason.to_string()),
            };
            // SAFETY: the host answers for the tags, and copies the text.
            unsafe { (guest.host.decline)(tags, node.id().index() as u32, why.as_ptr()) }
        }
        Ok(())
    })
}

pub unsafe extern "C" fn review(
    region: *const DeputeGraph,
    options: *const DeputeOptions,
    objection: *mut *const c_char,
) -> *const c_char {
    // SAFETY: the host answers for all three.
    answer(|guest| unsafe {
        let Some(own) = guest.backend.own_partitioner(&guest.options(options)) else { return Ok(()) };
        if let Err(why) = RegionView::with_all_of(guest.decode(region)?.graph(), |region| own.review(region)) {
            *objection = message(&why.to_string());
        }
        Ok(())
    })
}

pub unsafe extern "C" fn compile(
    region: *const DeputeGraph,
    options: *const DeputeOptions,
    output: *mut DeputeOutput,
) -> *const c_char {
    // SAFETY: the host answers for all three.
    answer(|guest| unsafe {
        let compiled = guest.backend.compile(&guest.decode(region)?, &guest.options(options))?;
        guest.emit(&compiled, output)
    })
}
