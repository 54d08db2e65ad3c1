//! The kernels of a delegate for one set of sizes, and the checks that make it sound to run them.

use std::sync::Arc;
use std::time::Instant;

use depute_ir::{Error, NodeId, Result, Storage, TensorMut, TensorRef};
use depute_runtime::{BackendError, Context, Prepared};

use super::CpuProgram;
use super::planner::LINE;
use super::red_zones::{RED_ZONE, RedZones};
use crate::kernels::{BufferStart, Buffers, CpuKernel, Machine, PlannedTensor};

/// Where a buffer is.
pub enum Home {
    Input(usize),
    Output(usize),
    Constant(Storage),
    /// At this offset.
    Scratch(usize),
}

pub struct PlannedBuffer {
    pub home: Home,
    /// How much of it the kernels may touch.
    pub bytes: usize,
    pub alignment: usize,
}

impl PlannedBuffer {
    fn check(&self, given: Option<&[u8]>) -> Result<BufferStart> {
        let given = given.filter(|given| given.len() == self.bytes).ok_or_else(|| unfit("a tensor's size"))?;
        if !given.is_empty() && !given.as_ptr().addr().is_multiple_of(self.alignment) {
            return Err(unfit("a tensor's alignment"));
        }
        Ok(BufferStart(given.as_ptr().cast_mut()))
    }
}

pub struct PlannedKernel {
    pub node: NodeId,
    pub kernel: Box<dyn CpuKernel>,
    /// The values that it reads or writes.
    pub touched: Vec<PlannedTensor>,
}

pub struct CpuSchedule {
    source: Arc<CpuProgram>,
    buffers: Vec<PlannedBuffer>,
    /// Where each buffer starts in the latest run.
    spans: Vec<BufferStart>,
    kernels: Vec<PlannedKernel>,
    /// The threads' own scratch follows the values.
    value_bytes: usize,
    thread_bytes: usize,
    threads: usize,
    /// How many kernels the latest run began.
    begun: usize,
}

fn unfit(what: &str) -> Error {
    Error::Invalid(format!("{what} is not what the delegate was prepared for"))
}

impl CpuSchedule {
    pub fn new(
        source: Arc<CpuProgram>,
        buffers: Vec<PlannedBuffer>,
        kernels: Vec<PlannedKernel>,
        value_bytes: usize,
        threads: usize,
    ) -> Result<CpuSchedule> {
        let span = |buffer: &PlannedBuffer| match &buffer.home {
            Home::Constant(storage) => storage.bytes().map(|bytes| BufferStart(bytes.as_ptr().cast_mut())),
            _ => Ok(BufferStart(std::ptr::null_mut())),
        };
        let spans = buffers.iter().map(span).collect::<Result<_>>()?;
        let most_floats = kernels.iter().map(|planned| planned.kernel.scratch()).max().unwrap_or(0);
        // Processors fetch cache lines in pairs, so two threads should not share a pair.
        let thread_bytes = (most_floats * size_of::<f32>() + RED_ZONE).next_multiple_of(2 * LINE);
        Ok(CpuSchedule { source, buffers, spans, kernels, value_bytes, thread_bytes, threads, begun: 0 })
    }

    fn bind_outputs(&mut self, outputs: &mut [TensorMut<'_>]) -> Result<()> {
        for (buffer, span) in self.buffers.iter().zip(&mut self.spans) {
            if let Home::Output(position) = buffer.home {
                buffer.check(outputs.get(position).map(|output| &*output.bytes))?;
                *span = BufferStart(outputs[position].bytes.as_mut_ptr());
            }
        }
        Ok(())
    }

    /// Returns the scratch's start.
    fn bind_inputs_and_scratch(&mut self, inputs: &[TensorRef<'_>], scratch: &mut [u8]) -> Result<*mut u8> {
        if scratch.len() < self.scratch_bytes() {
            return Err(unfit("the scratch's size"));
        }
        if self.scratch_bytes() > 0 && !scratch.as_ptr().addr().is_multiple_of(LINE) {
            return Err(unfit("the scratch's alignment"));
        }
        let scratch = scratch.as_mut_ptr();
        for (buffer, span) in self.buffers.iter().zip(&mut self.spans) {
            match buffer.home {
                Home::Scratch(offset) => *span = BufferStart(scratch.wrapping_add(offset)),
                Home::Input(position) => *span = buffer.check(inputs.get(position).map(|input| input.bytes))?,
                Home::Output(_) | Home::Constant(_) => {}
            }
        }
        Ok(scratch)
    }

    fn red_zones(&self, kernel: usize, scratch: *mut u8) -> RedZones<impl Iterator<Item = usize> + Clone> {
        let planned = &self.kernels[kernel];
        let beside_temporaries = planned.touched.iter().filter_map(|value| {
            let PlannedBuffer { home: Home::Scratch(offset), bytes, .. } = self.buffers[value.buffer] else {
                return None;
            };
            Some([offset - RED_ZONE, offset + bytes])
        });
        let first_end = self.value_bytes + planned.kernel.scratch() * size_of::<f32>();
        let after_threads = (0..self.threads).map(move |thread| first_end + thread * self.thread_bytes);
        RedZones { scratch, offsets: beside_temporaries.flatten().chain(after_threads) }
    }
}

impl Prepared for CpuSchedule {
    fn scratch_bytes(&self) -> usize {
        self.value_bytes + self.threads * self.thread_bytes
    }

    fn run(
        &mut self,
        inputs: &[TensorRef<'_>],
        outputs: &mut [TensorMut<'_>],
        mut context: Context<'_>,
    ) -> Result<(), BackendError> {
        self.begun = 0;
        if context.workers.count() != self.threads {
            return Err(unfit("the number of threads").into());
        }
        self.bind_outputs(outputs)?;
        let scratch = self.bind_inputs_and_scratch(inputs, context.scratch)?;
        let machine = Machine {
            memory: Buffers::new(&self.spans),
            instructions: self.source.instructions,
            workers: context.workers,
            scratch: BufferStart(scratch.wrapping_add(self.value_bytes)),
            scratch_stride: self.thread_bytes / size_of::<f32>(),
        };
        for index in 0..self.kernels.len() {
            context.check_interrupt()?;
            self.begun += 1;
            let node = self.source.program.graph().node(self.kernels[index].node);
            let start = context.profile.as_ref().map(|_| Instant::now());
            if RED_ZONE > 0 {
                // SAFETY: the planner left room for the zones, and the scratch is as large as planned.
                unsafe { self.red_zones(index, scratch).paint() };
            }
            // SAFETY: every buffer has just been checked for its size and its alignment, and so has the scratch.
            unsafe { self.kernels[index].kernel.run(&machine) }.map_err(|error| error.at(node))?;
            // SAFETY: as for painting them.
            let kept_to_its_memory = RED_ZONE == 0 || unsafe { self.red_zones(index, scratch).are_intact() };
            assert!(kept_to_its_memory, "the kernel of {} wrote into a red zone", node.describe());
            if let Some((profile, start)) = context.profile.as_mut().zip(start) {
                profile.record(node, start);
            }
        }
        Ok(())
    }

    fn undo(&mut self, outputs: &mut [TensorMut<'_>], _: Context<'_>) {
        if self.bind_outputs(outputs).is_err() {
            return;
        }
        let begun = std::mem::take(&mut self.begun);
        for planned in self.kernels[..begun].iter_mut().rev() {
            // SAFETY: the outputs have just been bound and checked.
            unsafe { planned.kernel.undo(Buffers::new(&self.spans)) };
        }
    }
}
