//! The copies between the host and a device that an [`Exchange`] makes within the device instead.

use depute_ir::TensorRef;

use super::connection::Connection;
use super::memory::{FrameMemory, byte_count};
use crate::plan::{Action, GraphPlan, Place, PlannedStep, ValueId};
use crate::{Exchange, Result};

/// What the host itself needs of each value of a plan, beyond passing it between the caller and a device.
pub(crate) struct HostNeeds(Vec<bool>);

impl HostNeeds {
    pub fn of(plan: &GraphPlan, device: usize) -> HostNeeds {
        let mut needs = vec![false; plan.values.len()];
        for step in &plan.steps {
            let is_upload = matches!(step.action, Action::Copy) && step.location == Some(device);
            for value in &step.operands {
                needs[*value] |= !(is_upload && matches!(plan.values[*value].place, Place::Input(_)));
            }
        }
        for (target, value) in &plan.write_backs {
            needs[*value] |= !matches!(plan.values[*target].place, Place::Input(_));
        }
        for (_, value) in plan.results() {
            needs[value] |= matches!(plan.values[value].place, Place::Input(_));
        }
        HostNeeds(needs)
    }

    pub fn has(&self, value: ValueId) -> bool {
        self.0[value]
    }
}

/// One call's exchange.
pub(crate) struct Crossing<'a> {
    pub exchange: &'a mut dyn Exchange,
    /// The position of its device among the module's.
    pub device: usize,
    pub needs: &'a HostNeeds,
    /// The results that stayed on the device.
    pub kept: Vec<ValueId>,
}

impl Crossing<'_> {
    /// Does a copy step within the device if it can, and says whether it did.
    pub fn copy(
        &mut self,
        plan: &GraphPlan,
        step: &PlannedStep,
        memory: &FrameMemory,
        connections: &mut [Connection],
    ) -> Result<bool> {
        let [from, to] = [step.operands[0], step.results[0]];
        let connection = &mut connections[self.device];
        let tensor = TensorRef { dtype: plan.values[to].tensor.dtype, shape: &memory.shapes[to], bytes: &[] };
        if let Place::Input(position) = plan.values[from].place
            && step.location == Some(self.device)
            && self.exchange.has_input(position)
        {
            let bytes = byte_count(tensor.dtype, tensor.shape);
            connection.start(|queue| self.exchange.copy_input(queue, position, memory.address(plan, to), bytes))?;
            return Ok(true);
        }
        let is_download = plan.values[from].location == Some(self.device) && step.location.is_none();
        if !is_download || self.needs.has(to) {
            return Ok(false);
        }
        let positions: Vec<usize> =
            plan.results().enumerate().filter(|(_, (_, own))| *own == to).map(|(at, _)| at).collect();
        if !positions.iter().all(|position| self.exchange.wants_result(*position)) {
            return Ok(false);
        }
        for position in positions {
            connection.start(|queue| self.exchange.copy_result(queue, position, memory.address(plan, from), tensor))?;
        }
        self.kept.push(to);
        Ok(true)
    }
}
