//! The loop that runs one graph, in one session.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use depute_ir::{Buffer, TensorMut, TensorRef};

use super::connection::{Connection, DeviceBuffer};
use super::control::Bodies;
use super::crossing::Crossing;
use super::fork::WritingState;
use super::memory::{FrameMemory, byte_count};
use super::step::{PreparedCache, Resources, mismatch};
use crate::Result;
use crate::plan::{Action, GraphPlan, PlannedStep, ValueId};

pub(crate) struct Frame {
    pub plan: Arc<GraphPlan>,
    pub memory: FrameMemory,
    steps: Vec<StepState>,
    /// How many of the first steps may have overwritten state in this call. A child process may come to read it.
    steps_to_undo: AtomicUsize,
    /// For each piece of state on a device, where its old value is kept during a commit.
    backups: Vec<DeviceBuffer>,
    /// The result buffers of the running step, taken out of `memory` so that the rest can be borrowed.
    taken: Vec<Buffer>,
    operands: Vec<TensorRef<'static>>,
    results: Vec<TensorMut<'static>>,
}

/// A write-back that has to be copied to the state's `buffer` on a device.
struct DeviceWrite {
    target: ValueId,
    value: ValueId,
    buffer: usize,
    device: usize,
}

enum StepState {
    Plain(PreparedCache),
    Control(Box<Bodies>),
}

/// An empty vector that keeps the allocation of `used`. It lets a list of borrowed tensors be rebuilt on every call
/// without allocating.
pub fn recycle<T, U>(mut used: Vec<T>) -> Vec<U> {
    used.clear();
    used.into_iter().filter_map(|_| None).collect()
}

impl Frame {
    pub fn new(plan: Arc<GraphPlan>) -> Frame {
        let state = |step: &PlannedStep| match &step.action {
            Action::Control(control, bodies) => StepState::Control(Box::new(Bodies::new(*control, bodies))),
            _ => StepState::Plain(PreparedCache::default()),
        };
        let shapes = plan.values.iter().map(|value| value.tensor.static_shape().unwrap_or_default()).collect();
        let memory = FrameMemory {
            buffers: (0..plan.buffer_count).map(|_| Buffer::default()).collect(),
            device_buffers: vec![DeviceBuffer::default(); plan.buffer_count],
            shapes,
        };
        let steps = plan.steps.iter().map(state).collect();
        Frame {
            steps,
            steps_to_undo: AtomicUsize::new(0),
            backups: vec![DeviceBuffer::default(); plan.state.len()],
            plan,
            memory,
            taken: Vec::new(),
            operands: Vec::new(),
            results: Vec::new(),
        }
    }

    pub fn output<'a>(&'a self, position: usize, inputs: &[TensorRef<'a>]) -> TensorRef<'a> {
        self.memory.tensor(&self.plan, self.plan.outputs[position], inputs)
    }

    /// Runs every step. What delegates overwrite in the state must then be committed or undone.
    pub fn run(&mut self, inputs: &[TensorRef<'_>], resources: &mut Resources) -> Result<()> {
        self.run_crossing(inputs, None, resources)
    }

    /// The same, for a caller whose tensors may be on a device.
    pub fn run_crossing(
        &mut self,
        inputs: &[TensorRef<'_>],
        mut crossing: Option<&mut Crossing<'_>>,
        resources: &mut Resources,
    ) -> Result<()> {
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
            if let (Action::Copy, Some(crossing)) = (&step.action, &mut crossing)
                && crossing.copy(&plan, step, &self.memory, &mut resources.connections)?
            {
                continue;
            }
            let writing = step.overwrites_state.then(WritingState::begin);
            if writing.is_some() {
                self.steps_to_undo.store(index + 1, Ordering::Release);
            }
            self.execute(index, step, inputs, resources)?;
        }
        Ok(())
    }

    /// Gives the state the values that the latest run made for it. If a device fails, it gives none of them.
    pub fn commit(&mut self, inputs: &[TensorRef<'_>], resources: &mut Resources) -> Result<()> {
        let _writing = (!self.plan.state.is_empty()).then(WritingState::begin);
        self.commit_on_devices(&mut resources.connections)?;
        self.steps_to_undo.store(0, Ordering::Release);
        for &(target, value) in &self.plan.write_backs {
            if self.plan.values[target].location.is_none() {
                self.memory.copy(&self.plan, [value, target], inputs, &mut resources.connections)?;
            }
        }
        Ok(())
    }

    /// The old values are copied aside first. To swap buffers on every call would be simpler, but a device replays its
    /// work only on the same addresses.
    fn commit_on_devices(&mut self, connections: &mut [Connection]) -> Result<()> {
        let plan = &*self.plan;
        let memory = &mut self.memory;
        let writes = plan.write_backs.iter().filter_map(|&(target, value)| {
            let buffer = plan.buffer_of(target).filter(|buffer| Some(*buffer) != plan.buffer_of(value))?;
            Some(DeviceWrite { target, value, buffer, device: plan.values[target].location? })
        });
        if writes.clone().next().is_none() {
            return Ok(());
        }
        for DeviceWrite { target, buffer, device, .. } in writes.clone() {
            let bytes = byte_count(plan.values[target].tensor.dtype, &memory.shapes[target]);
            connections[device].reserve(&mut self.backups[buffer], bytes)?;
            connections[device].copy(memory.device_buffers[buffer].address, self.backups[buffer].address, bytes)?;
        }
        connections.iter_mut().try_for_each(Connection::wait_for_copies)?;
        let outcome = writes
            .clone()
            .try_for_each(|write| memory.copy(plan, [write.value, write.target], &[], connections))
            .and_then(|()| connections.iter_mut().try_for_each(Connection::wait_for_copies));
        if outcome.is_err() {
            for DeviceWrite { buffer, .. } in writes {
                std::mem::swap(&mut memory.device_buffers[buffer], &mut self.backups[buffer]);
            }
        }
        outcome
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
        self.undo(resources)
    }

    /// Undoes what the latest run overwrote in the state, the latest write first.
    pub fn undo(&mut self, resources: &mut Resources) -> Result<()> {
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
                let mut results: Vec<_> = memory.results(plan, step, &mut self.taken).collect();
                let outcome = ready.undo(step, &mut results, resources);
                memory.return_results(plan, step, &mut self.taken);
                outcome?;
            }
        }
        Ok(())
    }

    /// Finds the size that the step defines, makes room for its results and starts those that overwrite an operand.
    /// A control-flow op does all that as it runs.
    fn prepare(
        &mut self,
        index: usize,
        step: &PlannedStep,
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
            memory.copy(
                plan,
                [step.operands[pair.input], step.results[pair.output]],
                inputs,
                &mut resources.connections,
            )?;
        }
        Ok(())
    }

    fn execute(
        &mut self,
        index: usize,
        step: &PlannedStep,
        inputs: &[TensorRef<'_>],
        resources: &mut Resources,
    ) -> Result<()> {
        let plan = &*self.plan;
        let memory = &mut self.memory;
        let node = plan.graph.node(step.node);
        if let Action::Copy = step.action {
            let start = resources.profile.as_ref().map(|_| std::time::Instant::now());
            memory.copy(plan, [step.operands[0], step.results[0]], inputs, &mut resources.connections)?;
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
