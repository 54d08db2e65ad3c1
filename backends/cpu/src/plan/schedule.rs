use std::sync::Arc;
use std::time::Instant;

use depute_ir::{NodeId, Result, Storage, TensorMut, TensorRef};
use depute_runtime::{BackendError, Context, Prepared};

use super::{Source, require};
use crate::kernels::{Kernel, Machine, Memory, Span};

/// Where a buffer is.
pub enum Home {
    Input(usize),
    Output(usize),
    Constant(Storage),
    /// At this offset.
    Scratch(usize),
}

/// The kernels of a delegate for one set of sizes.
pub struct Schedule {
    source: Arc<Source>,
    /// With the bytes that the kernels may touch there.
    homes: Vec<(Home, usize)>,
    spans: Vec<Span>,
    kernels: Vec<(NodeId, Box<dyn Kernel>)>,
    /// The threads' own scratch follows the values.
    value_bytes: usize,
    thread_floats: usize,
    threads: usize,
    /// How many kernels the latest run began.
    begun: usize,
}

impl Schedule {
    pub fn new(
        source: Arc<Source>,
        homes: Vec<(Home, usize)>,
        kernels: Vec<(NodeId, Box<dyn Kernel>)>,
        value_bytes: usize,
        threads: usize,
    ) -> Result<Schedule> {
        let span = |(home, _): &(Home, usize)| match home {
            Home::Constant(storage) => storage.bytes().map(|bytes| Span(bytes.as_ptr().cast_mut())),
            _ => Ok(Span(std::ptr::null_mut())),
        };
        let thread_floats = kernels.iter().map(|(_, kernel)| kernel.scratch()).max().unwrap_or(0).next_multiple_of(32);
        Ok(Schedule {
            source,
            spans: homes.iter().map(span).collect::<Result<_>>()?,
            homes,
            kernels,
            value_bytes,
            thread_floats,
            threads,
            begun: 0,
        })
    }

    /// Points the spans at the outputs, and says whether those are as large as was planned.
    fn bind_outputs(&mut self, outputs: &mut [TensorMut<'_>]) -> bool {
        self.homes.iter().zip(&mut self.spans).all(|((home, bytes), span)| match home {
            Home::Output(position) => outputs.get_mut(*position).is_some_and(|output| {
                *span = Span(output.bytes.as_mut_ptr());
                output.bytes.len() == *bytes
            }),
            _ => true,
        })
    }
}

impl Prepared for Schedule {
    fn scratch_bytes(&self) -> usize {
        self.value_bytes + self.threads * self.thread_floats * size_of::<f32>()
    }

    fn run(
        &mut self,
        inputs: &[TensorRef<'_>],
        outputs: &mut [TensorMut<'_>],
        mut context: Context<'_>,
    ) -> Result<(), BackendError> {
        self.begun = 0;
        let mut fits = self.bind_outputs(outputs)
            && context.scratch.len() >= self.scratch_bytes()
            && context.workers.count() == self.threads;
        let scratch = context.scratch.as_mut_ptr();
        for ((home, bytes), span) in self.homes.iter().zip(&mut self.spans) {
            match home {
                Home::Scratch(offset) => *span = Span(scratch.wrapping_add(*offset)),
                Home::Input(position) => match inputs.get(*position).filter(|input| input.bytes.len() == *bytes) {
                    Some(input) => *span = Span(input.bytes.as_ptr().cast_mut()),
                    None => fits = false,
                },
                _ => {}
            }
        }
        require(fits, "the tensors are not those that it was planned for")?;
        let machine = Machine {
            memory: Memory(&self.spans),
            instructions: self.source.instructions,
            workers: context.workers,
            scratch: Span(scratch.wrapping_add(self.value_bytes)),
            scratch_stride: self.thread_floats,
        };
        for (node, kernel) in &mut self.kernels {
            context.check_interrupt()?;
            self.begun += 1;
            let node = self.source.program.graph().node(*node);
            let start = context.profile.as_ref().map(|_| Instant::now());
            // SAFETY: every buffer has just been checked to be as large as planned, and so has the scratch.
            unsafe { kernel.run(&machine) }.map_err(|error| error.at(node))?;
            context.profile.as_mut().zip(start).into_iter().for_each(|(profile, start)| profile.record(node, start));
        }
        Ok(())
    }

    fn undo(&mut self, outputs: &mut [TensorMut<'_>], _: Context<'_>) {
        let begun = if self.bind_outputs(outputs) { std::mem::take(&mut self.begun) } else { 0 };
        for (_, kernel) in self.kernels[..begun].iter_mut().rev() {
            // SAFETY: the outputs have just been bound and checked.
            unsafe { kernel.undo(Memory(&self.spans)) };
        }
    }
}
