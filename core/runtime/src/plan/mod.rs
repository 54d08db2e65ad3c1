//! What a graph's run looks like for any sizes: its steps, and where each value lives.

pub(crate) mod slots;

use std::sync::Arc;

use depute_ir::ops::Control;
use depute_ir::{Delegate, Graph, NodeId, NodeKind, NodeView, Op, Overwrite, Symbol, Tensor, TensorType, Weight};

use hashbrown::HashMap;

use crate::exec::module::CustomKernel;
use crate::{BackendError, Device, Error, Executable, Lifetime, Result, Runtime, Slots};

/// A position in [`GraphPlan::values`].
pub(crate) type ValueId = usize;

/// The position of a device among the module's, or `None` for the host.
pub(crate) type Location = Option<usize>;

pub(crate) struct GraphPlan {
    pub graph: Arc<Graph>,
    pub values: Vec<PlannedValue>,
    pub steps: Vec<PlannedStep>,
    /// The value of each input; `None` for one that is a size.
    pub inputs: Vec<Option<ValueId>>,
    pub outputs: Vec<ValueId>,
    /// State lives in the first buffers.
    pub state: Vec<PlannedState>,
    /// The target's value, and the value that it takes.
    pub write_backs: Vec<(ValueId, ValueId)>,
    pub buffer_count: usize,
    /// The copy of a value in another location, once there is one.
    moved: HashMap<(ValueId, Location), ValueId>,
}

pub(crate) struct PlannedState {
    /// Its name and its first value.
    pub weight: Arc<Weight>,
    pub location: Location,
}

pub(crate) struct PlannedValue {
    pub tensor: TensorType,
    pub place: Place,
    pub location: Location,
}

#[derive(Clone)]
pub(crate) enum Place {
    Input(usize),
    Constant(Tensor),
    Buffer(usize),
}

pub(crate) struct PlannedStep {
    pub node: NodeId,
    pub action: Action,
    /// Where its results are. Its operands are there too, unless it is a copy.
    pub location: Location,
    pub operands: Vec<ValueId>,
    pub results: Vec<ValueId>,
    /// The symbols on which its preparation depends.
    pub symbols: Vec<Symbol>,
    /// Results that start as an operand's value, and whether they have taken over that operand's buffer.
    pub overwrites: Vec<(Overwrite, bool)>,
    /// Whether one of those buffers is the session's state, so that the step has to be undone if the call fails.
    pub overwrites_state: bool,
}

pub(crate) enum Action {
    Reference,
    Custom(Arc<CustomKernel>),
    Delegate(Arc<Delegate>, Box<dyn Executable>),
    Control(Control, Vec<Arc<GraphPlan>>),
    Copy,
}

/// The place of a result until memory is planned.
const UNPLACED: Place = Place::Buffer(usize::MAX);

impl GraphPlan {
    /// `devices` gains those that the graph's delegates use.
    pub fn new(graph: Arc<Graph>, runtime: &Runtime, devices: &mut Vec<Arc<dyn Device>>) -> Result<GraphPlan> {
        let mut plan = GraphPlan {
            graph: graph.clone(),
            values: Default::default(),
            steps: Default::default(),
            inputs: Default::default(),
            outputs: Default::default(),
            state: Default::default(),
            write_backs: Default::default(),
            buffer_count: 0,
            moved: Default::default(),
        };
        let actions = graph.nodes().map(|node| action(node, runtime, devices)).collect::<Result<Vec<_>>>()?;
        let mut spaces: Vec<Location> = actions.iter().map(|action| space_of(action.as_ref()?, devices)).collect();
        // State lives where its next value is made, so that it never has to move.
        for write in
            graph.write_backs().iter().filter(|write| matches!(graph.node(write.target).kind, NodeKind::State(_)))
        {
            // What only another method changes lives where this one first reads it.
            let reads_it = |node: &NodeView<'_>| node.operands().contains(&write.target);
            let reader = (write.value == write.target).then(|| graph.nodes().find(reads_it)).flatten();
            let home = reader.unwrap_or(graph.node(write.value).producer());
            spaces[write.target.index()] = spaces[home.id().index()];
        }
        let mut first_value = Vec::with_capacity(graph.node_count());
        for ((node, action), location) in graph.nodes().zip(actions).zip(spaces) {
            let first = plan.add(node, action, location, &first_value)?;
            first_value.push(first);
        }
        plan.outputs =
            graph.outputs().iter().map(|id| plan.bring(graph.node(*id), first_value[id.index()], None)).collect();
        for write in graph.write_backs() {
            let target = first_value[write.target.index()];
            let value =
                plan.bring(graph.node(write.value), first_value[write.value.index()], plan.values[target].location);
            plan.write_backs.push((target, value));
        }
        let owners = plan.share_overwritten();
        plan.assign_buffers(owners);
        Ok(plan)
    }

    /// Gives the node's first value.
    fn add(
        &mut self,
        node: NodeView<'_>,
        action: Option<Action>,
        location: Location,
        first_value: &[ValueId],
    ) -> Result<ValueId> {
        let place = match &node.kind {
            NodeKind::GetItem { tuple, index } => return Ok(first_value[tuple.index()] + index),
            NodeKind::Input => {
                self.inputs.push(node.tensor().map(|_| self.values.len()));
                Place::Input(self.inputs.len() - 1)
            }
            NodeKind::Constant(weight) => Place::Constant(weight.tensor.contiguous()?),
            NodeKind::State(weight) => {
                self.state.push(PlannedState { weight: weight.clone(), location });
                Place::Buffer(self.state.len() - 1)
            }
            _ => UNPLACED,
        };
        if let Some(action) = action {
            let operands =
                node.inputs().map(|input| self.bring(input, first_value[input.id().index()], location)).collect();
            self.add_step(node, action, location, operands, node.val.tensors().len());
        }
        let first = self.values.len();
        let value = |tensor: &TensorType| PlannedValue { tensor: tensor.clone(), place: place.clone(), location };
        self.values.extend(node.val.tensors().iter().map(value));
        Ok(first)
    }

    /// The value of `node` in `location`. Between two devices it goes by way of the host.
    fn bring(&mut self, node: NodeView<'_>, mut value: ValueId, location: Location) -> ValueId {
        if self.values[value].location == location {
            return value;
        }
        if location.is_some() {
            value = self.bring(node, value, None);
        }
        let known = self.moved.get(&(value, location)).copied();
        let copy = known.unwrap_or_else(|| self.add_copy(node, value, location));
        self.moved.insert((value, location), copy);
        copy
    }

    fn add_copy(&mut self, node: NodeView<'_>, value: ValueId, location: Location) -> ValueId {
        self.add_step(node, Action::Copy, location, vec![value], 1);
        self.values.push(PlannedValue { tensor: self.values[value].tensor.clone(), place: UNPLACED, location });
        self.values.len() - 1
    }

    fn add_step(
        &mut self,
        node: NodeView<'_>,
        action: Action,
        location: Location,
        operands: Vec<ValueId>,
        result_count: usize,
    ) {
        let mut symbols = node.defines().to_vec();
        let mut note = |symbol: &Symbol| symbols.extend((!symbols.contains(symbol)).then(|| symbol.clone()));
        node.for_each_symbol(&mut note);
        node.inputs().for_each(|input| input.val.for_each_symbol(&mut note));
        let declared = match &action {
            Action::Delegate(delegate, _) => &delegate.compiled.overwrites[..],
            Action::Reference if node.op().is_some_and(Op::is_update) => &[Overwrite { input: 0, output: 0 }],
            _ => &[],
        };
        let overwrites = declared.iter().map(|pair| (*pair, false)).collect();
        let results = (self.values.len()..).take(result_count).collect();
        self.steps.push(PlannedStep {
            node: node.id(),
            action,
            location,
            operands,
            results,
            symbols,
            overwrites,
            overwrites_state: false,
        });
    }

    /// For each value, the step that reads it last; past the end for the graph's results.
    fn last_reads(&self) -> Vec<usize> {
        let mut last = vec![0; self.values.len()];
        for (index, step) in self.steps.iter().enumerate() {
            step.operands.iter().chain(&step.results).for_each(|value| last[*value] = index);
        }
        self.outputs
            .iter()
            .chain(self.write_backs.iter().map(|(_, value)| value))
            .for_each(|value| last[*value] = usize::MAX);
        last
    }

    /// Lets a result take over the memory of the operand that it overwrites. Gives the value whose memory each uses.
    fn share_overwritten(&mut self) -> Vec<ValueId> {
        let last_reads = self.last_reads();
        let mut owners: Vec<ValueId> = (0..self.values.len()).collect();
        for (index, step) in self.steps.iter_mut().enumerate() {
            for (pair, shares) in &mut step.overwrites {
                let old = step.operands[pair.input];
                let new = step.results[pair.output];
                let Place::Buffer(buffer) = self.values[owners[old]].place else { continue };
                let is_state = buffer < self.state.len();
                // A call that fails must put state back, which only a delegate can.
                let may_be_taken = !is_state || matches!(step.action, Action::Delegate(..));
                *shares = may_be_taken
                    && last_reads[old] == index
                    && step.operands.iter().filter(|value| **value == old).count() == 1;
                if *shares {
                    owners[new] = owners[old];
                    step.overwrites_state |= is_state;
                }
            }
        }
        self.copy_out_results(&mut owners);
        owners
    }

    /// Write-backs change the state's buffers, so results that are there and belong elsewhere are copied out first.
    /// So are those in a mapped file, which may change once the call has checked it.
    fn copy_out_results(&mut self, owners: &mut Vec<ValueId>) {
        let graph = self.graph.clone();
        let targets = self
            .outputs
            .iter()
            .map(|value| (None, *value))
            .chain(self.write_backs.iter().map(|(to, value)| (Some(*to), *value)));
        for (position, ((target, value), node)) in
            targets.collect::<Vec<_>>().into_iter().zip(graph.results()).enumerate()
        {
            let in_state =
                matches!(self.values[owners[value]].place, Place::Buffer(buffer) if buffer < self.state.len());
            let in_file = match &self.values[value].place {
                Place::Constant(tensor) => !tensor.storage().mapped_files().is_empty(),
                _ => false,
            };
            if !(in_state || in_file) || target == Some(owners[value]) {
                continue;
            }
            let copy = self.add_copy(graph.node(node), value, self.values[value].location);
            owners.push(copy);
            match position.checked_sub(self.outputs.len()) {
                Some(write) => self.write_backs[write].1 = copy,
                None => self.outputs[position] = copy,
            }
        }
    }

    fn assign_buffers(&mut self, owners: Vec<ValueId>) {
        let mut last_reads = self.last_reads();
        for (value, owner) in owners.iter().enumerate() {
            last_reads[*owner] = last_reads[*owner].max(last_reads[value]);
        }
        let results = self
            .steps
            .iter()
            .enumerate()
            .flat_map(|(first, step)| step.results.iter().map(move |value| (first, *value)));
        let mut own: Vec<(usize, ValueId)> = results.filter(|(_, value)| owners[*value] == *value).collect();
        own.sort_by_key(|(_, value)| self.values[*value].location);
        let spaces: Vec<Location> = self.values.iter().map(|value| value.location).collect();
        self.buffer_count = self.state.len();
        for in_one_space in own.chunk_by(|a, b| spaces[a.1] == spaces[b.1]) {
            let lifetime = |&(first, value): &(usize, ValueId)| Lifetime {
                bytes: self.values[value].tensor.bytes().typical() as usize,
                first,
                last: last_reads[value],
            };
            let slots = Slots::plan(&in_one_space.iter().map(lifetime).collect::<Vec<_>>());
            for ((_, value), slot) in in_one_space.iter().zip(&slots.of_value) {
                self.values[*value].place = Place::Buffer(self.buffer_count + slot);
            }
            self.buffer_count += slots.bytes.len();
        }
        for (value, owner) in owners.into_iter().enumerate() {
            self.values[value].place = self.values[owner].place.clone();
        }
    }

    /// The outputs, and then the new value of each input that is written to, with that input's position.
    pub fn results(&self) -> impl Iterator<Item = (Option<usize>, ValueId)> {
        let written = self.write_backs.iter().filter_map(|(target, value)| match self.values[*target].place {
            Place::Input(position) => Some((Some(position), *value)),
            _ => None,
        });
        self.outputs.iter().map(|value| (None, *value)).chain(written)
    }

    pub fn buffer_of(&self, value: ValueId) -> Option<usize> {
        if let Place::Buffer(buffer) = self.values[value].place { Some(buffer) } else { None }
    }
}

fn space_of(action: &Action, devices: &mut Vec<Arc<dyn Device>>) -> Location {
    let device = match action {
        Action::Delegate(_, executable) => executable.device()?,
        Action::Custom(kernel) => kernel.device.clone()?,
        _ => return None,
    };
    devices.iter().position(|known| Arc::ptr_eq(known, &device)).or_else(|| {
        devices.push(device);
        Some(devices.len() - 1)
    })
}

/// `None` for a leaf or a getitem.
fn action(node: NodeView<'_>, runtime: &Runtime, devices: &mut Vec<Arc<dyn Device>>) -> Result<Option<Action>> {
    if let Some(delegate) = node.as_delegate() {
        let missing = || Error::MissingBackend { delegate: delegate.name.clone(), backend: delegate.backend.clone() };
        let loader = runtime.loader(&delegate.backend).ok_or_else(missing)?;
        let loaded = depute_ir::guarded(|| loader.load(delegate));
        return Ok(Some(Action::Delegate(delegate.clone(), loaded.map_err(|cause| failure(delegate, cause))?)));
    }
    let Some(op) = node.op() else { return Ok(None) };
    if let Some(control) = op.control() {
        let bodies = node.bodies().map(|body| GraphPlan::new(body.clone(), runtime, devices).map(Arc::new));
        return Ok(Some(Action::Control(control, bodies.collect::<Result<_>>()?)));
    }
    let custom = runtime.kernel(op).filter(|_| op.is_opaque());
    Ok(Some(custom.map_or(Action::Reference, |kernel| Action::Custom(kernel.clone()))))
}

pub(crate) fn failure(delegate: &Delegate, cause: BackendError) -> Error {
    Error::Plugin { what: format!("{} ({})", delegate.name, delegate.backend), cause }
}
