//! Where the values of one graph are during a call.

use depute_ir::{Buffer, DType, TensorMut, TensorRef};

use super::connection::{Connection, DeviceBuffer};
use super::step::{PreparedStep, Resources};
use crate::plan::{GraphPlan, Place, PlannedStep, ValueId};
use crate::{Address, Result};

pub(crate) struct FrameMemory {
    pub buffers: Vec<Buffer>,
    /// For each buffer, what stands in for it if its values are on a device.
    pub device_buffers: Vec<DeviceBuffer>,
    /// The shape of each value in the current call.
    pub shapes: Vec<Vec<usize>>,
}

pub(crate) fn byte_count(dtype: DType, shape: &[usize]) -> usize {
    shape.iter().fold(dtype.size(), |bytes, size| bytes.saturating_mul(*size))
}

impl FrameMemory {
    /// A value's tensor. It has no bytes if it is on a device, or while its buffer is lent out as a result.
    pub fn tensor<'a>(&'a self, plan: &'a GraphPlan, value: ValueId, inputs: &[TensorRef<'a>]) -> TensorRef<'a> {
        let dtype = plan.values[value].tensor.dtype;
        let shape = &self.shapes[value][..];
        let bytes = match &plan.values[value].place {
            Place::Input(position) => inputs[*position].bytes,
            Place::Constant(tensor) => tensor.as_ref().map_or(&[][..], |tensor| tensor.bytes),
            Place::Buffer(buffer) => self.buffers[*buffer].get(..byte_count(dtype, shape)).unwrap_or_default(),
        };
        TensorRef { dtype, shape, bytes }
    }

    pub fn address(&self, plan: &GraphPlan, value: ValueId) -> Address {
        plan.buffer_of(value).map_or(0, |buffer| self.device_buffers[buffer].address)
    }

    /// Copies one value over another of the same type that has a buffer. At most one device is involved.
    pub fn copy(
        &mut self,
        plan: &GraphPlan,
        [from, to]: [ValueId; 2],
        inputs: &[TensorRef<'_>],
        connections: &mut [Connection],
    ) -> Result<()> {
        let Some(buffer) = plan.buffer_of(to).filter(|buffer| Some(*buffer) != plan.buffer_of(from)) else {
            return Ok(());
        };
        let bytes = byte_count(plan.values[to].tensor.dtype, &self.shapes[to]);
        let mut target = std::mem::take(&mut self.buffers[buffer]);
        let source = self.tensor(plan, from, inputs).bytes;
        let outcome = match (plan.values[from].location, plan.values[to].location) {
            (None, None) => {
                target[..bytes].copy_from_slice(source);
                Ok(())
            }
            (None, Some(connection)) => connections[connection].upload(source, self.address(plan, to)),
            (Some(connection), None) => {
                connections[connection].download(self.address(plan, from), &mut target[..bytes])
            }
            (Some(connection), Some(_)) => {
                connections[connection].copy(self.address(plan, from), self.address(plan, to), bytes)
            }
        };
        self.buffers[buffer] = target;
        outcome
    }

    /// Makes room for a step's results and its scratch.
    pub fn reserve(
        &mut self,
        plan: &GraphPlan,
        step: &PlannedStep,
        ready: &PreparedStep,
        resources: &mut Resources,
    ) -> Result<()> {
        match step.location {
            None => resources.scratch.reserve(ready.scratch_bytes())?,
            Some(connection) => resources.connections[connection].reserve_scratch(ready.scratch_bytes())?,
        }
        let node = plan.graph.node(step.node);
        for (value, shape) in step.results.iter().zip(&ready.shapes) {
            self.shapes[*value].clone_from(shape);
            let bytes = byte_count(plan.values[*value].tensor.dtype, shape);
            match (plan.buffer_of(*value), step.location) {
                (Some(buffer), None) => self.buffers[buffer].reserve(bytes).map_err(|error| error.at(node))?,
                (Some(buffer), Some(connection)) => {
                    resources.connections[connection].reserve(&mut self.device_buffers[buffer], bytes)?
                }
                (None, _) => {}
            }
        }
        Ok(())
    }

    pub fn locate(&self, plan: &GraphPlan, step: &PlannedStep, addresses: &mut Vec<Address>) {
        if step.location.is_some() {
            addresses.clear();
            addresses.extend(step.operands.iter().chain(&step.results).map(|value| self.address(plan, *value)));
        }
    }

    pub fn take_results(&mut self, plan: &GraphPlan, step: &PlannedStep, taken: &mut Vec<Buffer>) {
        let buffers = step.results.iter().filter_map(|value| plan.buffer_of(*value));
        taken.extend(buffers.map(|buffer| std::mem::take(&mut self.buffers[buffer])));
    }

    pub fn return_results(&mut self, plan: &GraphPlan, step: &PlannedStep, taken: &mut Vec<Buffer>) {
        let buffers = step.results.iter().filter_map(|value| plan.buffer_of(*value));
        buffers.zip(taken.drain(..)).for_each(|(buffer, contents)| self.buffers[buffer] = contents);
    }

    pub fn results<'a>(
        &'a self,
        plan: &'a GraphPlan,
        step: &'a PlannedStep,
        taken: &'a mut [Buffer],
    ) -> impl Iterator<Item = TensorMut<'a>> {
        step.results.iter().zip(taken).map(|(value, buffer)| {
            let dtype = plan.values[*value].tensor.dtype;
            let shape = &self.shapes[*value][..];
            TensorMut {
                dtype,
                shape,
                bytes: &mut buffer[..if step.location.is_none() { byte_count(dtype, shape) } else { 0 }],
            }
        })
    }
}
