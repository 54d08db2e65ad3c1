//! Runs an op's reference kernel inside a delegate, for the ops and dtypes that have no tuned one.

use std::ops::Range;

use depute_ir::ops::{self, Written};
use depute_ir::{Result, TensorMut, TensorRef};
use depute_runtime::recycle;

use super::{Buffers, CpuKernel, Machine, PlannedTensor};

/// Copying so many bytes takes as long as saving one place. With too many places, the whole tensor is saved instead.
const BYTES_LIKE_A_PLACE: usize = 128;

/// The elements that an update in place is about to overwrite.
pub struct Journal {
    written: Written,
    /// Ranges of bytes, and their old contents back to back.
    places: Vec<Range<usize>>,
    saved: Vec<u8>,
}

impl Journal {
    pub fn new(written: Written) -> Journal {
        Journal { written, places: Vec::new(), saved: Vec::new() }
    }

    fn save(&mut self, inputs: &[TensorRef<'_>], old: &TensorMut<'_>) -> Result<()> {
        let Journal { written, places, saved } = self;
        let width = old.dtype.size();
        let most_places = old.bytes.len() / BYTES_LIKE_A_PLACE;
        saved.clear();
        places.clear();
        written(inputs, &mut |run| {
            if places.len() <= most_places {
                places.push(run.start * width..run.end * width);
            }
        })?;
        if places.len() > most_places {
            places.clear();
            places.push(0..old.bytes.len());
        }
        places.iter().for_each(|place| saved.extend_from_slice(&old.bytes[place.clone()]));
        Ok(())
    }
}

/// Whether the first result is the first operand, updated in place.
pub enum Update {
    None,
    OfTemporary,
    /// A run that fails must put the old elements back.
    OfInput(Journal),
}

/// All its values are contiguous.
pub struct Reference {
    kernel: ops::Kernel,
    operands: Vec<PlannedTensor>,
    results: Vec<PlannedTensor>,
    update: Update,
    spare: (Vec<TensorRef<'static>>, Vec<TensorMut<'static>>),
}

impl Reference {
    pub fn new(
        kernel: ops::Kernel,
        operands: Vec<PlannedTensor>,
        results: Vec<PlannedTensor>,
        update: Update,
    ) -> Reference {
        Reference { kernel, operands, results, update, spare: Default::default() }
    }
}

fn byte_count(value: &PlannedTensor) -> usize {
    value.layout.numel() * value.dtype.size()
}

/// An empty value's offset may lead anywhere, and even an empty slice needs a valid address.
fn start(memory: Buffers<'_>, value: &PlannedTensor) -> *mut u8 {
    if byte_count(value) == 0 { std::ptr::dangling_mut() } else { memory.first(value) }
}

/// # Safety
/// The value is contiguous, and nothing else refers to its memory meanwhile.
unsafe fn writable<'a>(memory: Buffers<'_>, value: &'a PlannedTensor) -> TensorMut<'a> {
    // SAFETY: as above.
    let bytes = unsafe { std::slice::from_raw_parts_mut(start(memory, value), byte_count(value)) };
    TensorMut { dtype: value.dtype, shape: value.shape(), bytes }
}

impl CpuKernel for Reference {
    unsafe fn run(&mut self, machine: &Machine<'_>) -> Result<()> {
        let mut inputs = recycle(std::mem::take(&mut self.spare.0));
        let mut outputs = recycle(std::mem::take(&mut self.spare.1));
        for (position, value) in self.operands.iter().enumerate() {
            let length = if position == 0 && !matches!(self.update, Update::None) { 0 } else { byte_count(value) };
            // SAFETY: the value is contiguous, and the only operand that shares memory with a result is left out.
            let bytes = unsafe { std::slice::from_raw_parts(start(machine.memory, value), length) };
            inputs.push(TensorRef { dtype: value.dtype, shape: value.shape(), bytes });
        }
        // SAFETY: each result has memory of its own.
        outputs.extend(self.results.iter().map(|value| unsafe { writable(machine.memory, value) }));
        if let (Update::OfInput(journal), [old]) = (&mut self.update, &outputs[..]) {
            journal.save(&inputs, old)?;
        }
        let outcome = (self.kernel)(&inputs, &mut outputs);
        self.spare = (recycle(inputs), recycle(outputs));
        outcome
    }

    unsafe fn undo(&mut self, memory: Buffers<'_>) {
        let Update::OfInput(journal) = &mut self.update else { return };
        // SAFETY: the result is an output of the delegate, which the caller lends again.
        let target = unsafe { writable(memory, &self.results[0]) };
        for place in journal.places.drain(..).rev() {
            let start = journal.saved.len() - place.len();
            target.bytes[place].copy_from_slice(journal.saved.drain(start..).as_slice());
        }
    }
}
