//! One session's memory for one graph, and the loop that runs the graph in it.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use depute_ir::{Buffer, DType, TensorMut, TensorRef};

use crate::control::Bodies;
use crate::device::{Port, Remote};
use crate::fork::WritingState;
use crate::plan::{Action, Place, Plan, Step, ValueId};
use crate::step::{Cache, Ready, Resources, mismatch};
use crate::{Address, Result};

pub(crate) struct Frame {
    pub plan: Arc<Plan>,
    pub memory: Memory,
    steps: Vec<StepState>,
    /// How many of the first steps may have overwritten state in this call. A child process may come to read it.
    steps_to_undo: AtomicUsize,
    /// The result buffers of the running step, taken out of `memory` so that the rest can be borrowed.
    taken: Vec<Buffer>,
    operands: Vec<TensorRef<'static>>,
    results: Vec<TensorMut<'static>>,
}

enum StepState {
    Plain(Cache),
    Control(Box<Bodies>),
}

pub(crate) struct Memory {
    pub buffers: Vec<Buffer>,
    /// For each buffer, what stands in for it if its values are on a device.
    pub remotes: Vec<Remote>,
    /// The shape of each value in the current call.
    pub shapes: Vec<Vec<usize>>,
}

/// An empty vector that keeps the allocation of `used`. It lets a list of borrowed tensors be rebuilt on every call
/// without allocating.
pub fn recycle<T, U>(mut used: Vec<T>) -> Vec<U> {
    used.clear();
    used.into_iter().filter_map(|_| None).collect()
}

pub(crate) fn byte_count(dtype: DType, shape: &[usize]) -> usize {
    shape.iter().fold(dtype.size(), |bytes, size| bytes.saturating_mul(*size))
}

impl Memory {
    /// A value's tensor. It has no bytes if it is on a device, or while its buffer is lent out as a result.
    pub fn tensor<'a>(&'a self, plan: &'a Plan, value: ValueId, inputs: &[TensorRef<'a>]) -> TensorRef<'a> {
        let dtype = plan.values[value].tensor.dtype;
        let shape = &self.shapes[value][..];
        let bytes = match &plan.values[value].place {
            Place::Input(position) => inputs[*position].bytes,
            Place::Constant(tensor) => tensor.as_ref().map_or(&[][..], |tensor| tensor.bytes),
            Place::Buffer(buffer) => self.buffers[*buffer].get(..byte_count(dtype, shape)).unwrap_or_default(),
        };
        TensorRef { dtype, shape, bytes }
    }

    fn address(&self, plan: &Plan, value: ValueId) -> Address {
        plan.buffer_of(value).map_or(0, |buffer| self.remotes[buffer].address)
    }

    /// Copies one value over another of the same type that has a buffer. At most one device is involved.
    pub fn copy(
        &mut self,
        plan: &Plan,
        [from, to]: [ValueId; 2],
        inputs: &[TensorRef<'_>],
        ports: &mut [Port],
    ) -> Result<()> {
        let Some(buffer) = plan.buffer_of(to).filter(|buffer| Some(*buffer) != plan.buffer_of(from)) else {
            return Ok(());
        };
        let bytes = byte_count(plan.values[to].tensor.dtype, &self.shapes[to]);
        let mut target = std::mem::take(&mut self.buffers[buffer]);
        let source = self.tensor(plan, from, inputs).bytes;
        let outcome = match (plan.values[from].space, plan.values[to].space) {
            (None, None) => {
                target[..bytes].copy_from_slice(source);
                Ok(())
            }
            (None, Some(port)) => ports[port].upload(source, self.address(plan, to)),
            (Some(port), None) => ports[port].download(self.address(plan, from), &mut target[..bytes]),
            (Some(port), Some(_)) => ports[port].copy(self.address(plan, from), self.address(plan, to), bytes),
        };
        self.buffers[buffer] = target;
        outcome
    }

    /// Makes room for a step's results and its scratch.
    fn reserve(&mut self, plan: &Plan, step: &Step, ready: &Ready, resources: &mut Resources) -> Result<()> {
        match step.space {
            None => resources.scratch.reserve(ready.scratch_bytes())?,
            Some(port) => resources.ports[port].reserve_scratch(ready.scratch_bytes())?,
        }
        let node = plan.graph.node(step.node);
        for (value, shape) in step.results.iter().zip(&ready.shapes) {
            self.shapes[*value].clone_from(shape);
            let bytes = byte_count(plan.values[*value].tensor.dtype, shape);
            match (plan.buffer_of(*value), step.space) {
                (Some(buffer), None) => self.buffers[buffer].reserve(bytes).map_err(|error| error.at(node))?,
                (Some(buffer), Some(port)) => resources.ports[port].reserve(&mut self.remotes[buffer], bytes)?,
                (None, _) => {}
            }
        }
        Ok(())
    }

    fn locate(&self, plan: &Plan, step: &Step, addresses: &mut Vec<Address>) {
        if step.space.is_some() {
            addresses.clear();
            addresses.extend(step.operands.iter().chain(&step.results).map(|value| self.address(plan, *value)));
        }
    }

    fn take_results(&mut self, plan: &Plan, step: &Step, taken: &mut Vec<Buffer>) {
        let buffers = step.results.iter().filter_map(|value| plan.buffer_of(*value));
        taken.extend(buffers.map(|buffer| std::mem::take(&mut self.buffers[buffer])));
    }

    fn return_results(&mut self, plan: &Plan, step: &Step, taken: &mut Vec<Buffer>) {
        let buffers = step.results.iter().filter_map(|value| plan.buffer_of(*value));
        buffers.zip(taken.drain(..)).for_each(|(buffer, contents)| self.buffers[buffer] = contents);
    }

    fn results<'a>(
        &'a self,
        plan: &'a Plan,
        step: &'a Step,
        taken: &'a mut [Buffer],
    ) -> impl Iterator<Item = TensorMut<'a>> {
        step.results.iter().zip(taken).map(|(value, buffer)| {
            let dtype = plan.values[*value].tensor.dtype;
            let shape = &self.shapes[*value][..];
            TensorMut {
                dtype,
                shape,
                bytes: &mut buffer[..if step.space.is_none() { byte_count(dtype, shape) } else { 0 }],
            }
        })
    }
}

impl Frame {
    pub fn new(plan: Arc<Plan>) -> Frame {
        let state = |step: &Step| match &step.action {
            Action::Control(control, bodies) => StepState::Control(Box::new(Bodies::new(*control, bodies))),
            _ => StepState::Plain(Cache::default()),
        };
        let shapes = plan.values.iter().map(|value| value.tensor.static_shape().unwrap_or_default()).collect();
        let memory = Memory {
            buffers: (0..plan.buffer_count).map(|_| Buffer::default()).collect(),
            remotes: vec![Remote::default(); plan.buffer_count],
            shapes,
        };
        let (taken, operands, results) = Default::default();
        let steps = plan.steps.iter().map(state).collect();
        Frame { steps, steps_to_undo: AtomicUsize::new(0), plan, memory, taken, operands, results }
    }

    pub fn output<'a>(&'a self, position: usize, inputs: &[TensorRef<'a>]) -> TensorRef<'a> {
        self.memory.tensor(&self.plan, self.plan.outputs[position], inputs)
    }

    /// Runs every step. What delegates overwrite in the state must then be committed or undone.
    pub fn run(&mut self, inputs: &[TensorRef<'_>], resources: &mut Resources) -> Result<()> {
        let plan = self.plan.clone();
        self.steps_to_undo.store(0, Ordering::Release);
        for (position, (value, input)) in plan.inputs.iter().zip(inputs).enumerate() {
            let Some(value) = *value else { continue };
            if !resources.fits(&plan.values[value].tensor.shape, input.shape)
                && let Some(node) = plan.graph.inputs().nth(position)
            {
                return Err(mismatch(&plan.values[value].tensor, input.shape, node));
            }
            input.shape.clone_into(&mut self.memory.shapes[value]);
        }
        for (index, step) in plan.steps.iter().enumerate() {
            resources.interrupt.check()?;
            self.prepare(index, step, inputs, resources)?;
            let writing = step.overwrites_state.then(WritingState::begin);
            if writing.is_some() {
                self.steps_to_undo.store(index + 1, Ordering::Release);
            }
            self.execute(index, step, inputs, resources)?;
        }
        Ok(())
    }

    /// Gives the state the values that the latest run made for it.
    pub fn commit(&mut self, inputs: &[TensorRef<'_>], resources: &mut Resources) -> Result<()> {
        let _writing = (!self.plan.state.is_empty()).then(WritingState::begin);
        self.steps_to_undo.store(0, Ordering::Release);
        for &(target, value) in &self.plan.write_backs {
            self.memory.copy(&self.plan, [value, target], inputs, &mut resources.ports)?;
        }
        Ok(())
    }

    /// Takes the state of a frame whose run a fork cut off, as it was before that run.
    ///
    /// It touches only what changes under [`WritingState`]: the state's buffers, and the steps that overwrote them.
    pub fn take_state_from(&mut self, abandoned: &mut Frame, resources: &mut Resources) -> Result<()> {
        let plan = &*self.plan;
        let count = abandoned.steps_to_undo.load(Ordering::Acquire);
        let to_undo = || (0..count).filter(|index| plan.steps[*index].overwrites_state);
        for index in to_undo() {
            if let StepState::Plain(cache) = &mut abandoned.steps[index]
                && let Some(ready) = cache.latest()
            {
                self.memory.reserve(plan, &plan.steps[index], ready, resources)?;
            }
        }
        for index in to_undo() {
            std::mem::swap(&mut self.steps[index], &mut abandoned.steps[index]);
        }
        let state = 0..plan.state.len();
        self.memory.buffers[state.clone()].swap_with_slice(&mut abandoned.memory.buffers[state]);
        self.steps_to_undo.store(count, Ordering::Release);
        self.undo(resources);
        Ok(())
    }

    /// Undoes what the latest run overwrote in the state, the latest write first.
    pub fn undo(&mut self, resources: &mut Resources) {
        let _writing = WritingState::begin();
        let count = self.steps_to_undo.swap(0, Ordering::AcqRel);
        let plan = &*self.plan;
        let memory = &mut self.memory;
        for (step, state) in plan.steps.iter().zip(&mut self.steps).take(count).rev() {
            if let StepState::Plain(cache) = state
                && let Some(ready) = cache.latest().filter(|_| step.overwrites_state)
            {
                memory.take_results(plan, step, &mut self.taken);
                memory.locate(plan, step, &mut resources.addresses);
                ready.undo(step, &mut memory.results(plan, step, &mut self.taken).collect::<Vec<_>>(), resources);
                memory.return_results(plan, step, &mut self.taken);
            }
        }
    }

    /// Finds the size that the step defines, makes room for its results and starts those that overwrite an operand.
    /// A control-flow op does all that as it runs.
    fn prepare(
        &mut self,
        index: usize,
        step: &Step,
        inputs: &[TensorRef<'_>],
        resources: &mut Resources,
    ) -> Result<()> {
        let plan = &*self.plan;
        let memory = &mut self.memory;
        let node = plan.graph.node(step.node);
        let StepState::Plain(cache) = &mut self.steps[index] else { return Ok(()) };
        if let (Some(measure), [symbol], Action::Reference) = (node.measure(), node.node().defines(), &step.action) {
            let mut operands = recycle(std::mem::take(&mut self.operands));
            operands.extend(step.operands.iter().map(|value| memory.tensor(plan, *value, inputs)));
            let size = measure(&operands);
            self.operands = recycle(operands);
            resources.define(symbol, size, node)?;
        }
        let ready = cache.ready(plan, step, &memory.shapes, resources)?;
        memory.reserve(plan, step, ready, resources)?;
        for (pair, _) in step.overwrites.iter().filter(|(_, shares)| !shares) {
            memory.copy(plan, [step.operands[pair.input], step.results[pair.output]], inputs, &mut resources.ports)?;
        }
        Ok(())
    }

    fn execute(
        &mut self,
        index: usize,
        step: &Step,
        inputs: &[TensorRef<'_>],
        resources: &mut Resources,
    ) -> Result<()> {
        let plan = &*self.plan;
        let memory = &mut self.memory;
        let node = plan.graph.node(step.node);
        if let Action::Copy = step.action {
            let start = resources.profile.as_ref().map(|_| std::time::Instant::now());
            memory.copy(plan, [step.operands[0], step.results[0]], inputs, &mut resources.ports)?;
            resources.profile.iter_mut().zip(start).for_each(|(profile, start)| profile.record_copy(node, start));
            return Ok(());
        }
        memory.locate(plan, step, &mut resources.addresses);
        memory.take_results(plan, step, &mut self.taken);
        let mut operands = recycle(std::mem::take(&mut self.operands));
        operands.extend(step.operands.iter().map(|value| memory.tensor(plan, *value, inputs)));
        let outcome = match &mut self.steps[index] {
            StepState::Control(bodies) => bodies.run(node, &operands, &mut self.taken, resources),
            StepState::Plain(cache) => {
                let mut results = recycle(std::mem::take(&mut self.results));
                results.extend(memory.results(plan, step, &mut self.taken));
                step.overwrites.iter().for_each(|(pair, _)| operands[pair.input].bytes = &[]);
                let outcome =
                    cache.latest().map_or(Ok(()), |ready| ready.run(node, step, &operands, &mut results, resources));
                self.results = recycle(results);
                outcome
            }
        };
        self.operands = recycle(operands);
        memory.return_results(plan, step, &mut self.taken);
        if let StepState::Control(bodies) = &self.steps[index] {
            step.results.iter().zip(&bodies.shapes).for_each(|(value, shape)| memory.shapes[*value].clone_from(shape));
        }
        outcome
    }
}
