//! A step that is ready for one set of sizes.

use depute_ir::ops::{Kernel, Specialized};
use depute_ir::{Buffer, Dim, MappedFiles, NodeView, Sizes, Symbol, TensorMut, TensorRef, guarded};

use super::connection::Connection;
use super::interrupt::Interrupt;
use super::random::{self, Generator, Sampler};
use crate::plan::{Action, GraphPlan, PlannedStep, failure};
use crate::{Address, Context, DeviceCall, Error, Prepared, Profile, Result, Workers};

/// How many sets of sizes a step stays ready for.
const KEPT: usize = 16;

/// What all the frames of a session share.
pub(crate) struct Resources {
    pub sizes: Sizes,
    pub scratch: Buffer,
    pub workers: Workers,
    pub profile: Option<Profile>,
    pub connections: Vec<Connection>,
    pub interrupt: Interrupt,
    pub files: MappedFiles,
    pub generator: Generator,
    /// Those of the running step's operands and then of its results, if it is on a device.
    pub addresses: Vec<Address>,
}

impl Resources {
    fn context(&mut self, step: &PlannedStep) -> Context<'_> {
        let device = step.location.map(|location| {
            let connection = &mut self.connections[location];
            let (inputs, outputs) = self.addresses.split_at(step.operands.len());
            connection.is_busy = true;
            DeviceCall { queue: &mut *connection.queue, inputs, outputs, scratch: connection.scratch.address }
        });
        Context {
            scratch: &mut self.scratch,
            workers: &self.workers,
            profile: self.profile.as_mut(),
            device,
            interrupt: &mut self.interrupt,
        }
    }

    /// Waits for every device, and gives the first failure.
    pub fn wait(&mut self) -> Result<()> {
        let mut outcome = Ok(());
        for connection in &mut self.connections {
            outcome = outcome.and(connection.wait());
        }
        outcome
    }

    /// Gives a value to a size that depends on data.
    pub fn define(&mut self, symbol: &Symbol, value: i64, node: NodeView<'_>) -> Result<()> {
        if !symbol.range().contains(&value) {
            let (min, max) = symbol.range().into_inner();
            let limit = if value < min { format!("at least {min}") } else { format!("at most {max}") };
            return Err(depute_ir::Error::Invalid(format!(
                "gives the size {value}, where the export requires {limit}"
            ))
            .at(node)
            .into());
        }
        self.sizes.bind(symbol, value);
        Ok(())
    }

    /// Whether `shape` is what `declared` comes to now.
    pub fn fits(&self, declared: &[Dim], shape: &[usize]) -> bool {
        declared.len() == shape.len()
            && declared.iter().zip(shape).all(|(dim, size)| self.sizes.count(dim).is_ok_and(|dim| dim == *size))
    }
}

pub(crate) struct PreparedStep {
    key: Vec<Option<i64>>,
    pub shapes: Vec<Vec<usize>>,
    runner: Runner,
}

enum Runner {
    Kernel(Kernel),
    /// The frame does it.
    Copy,
    Custom(Specialized),
    Random(Sampler),
    Delegate(Box<dyn Prepared>),
}

/// A step's preparations, the latest first.
#[derive(Default)]
pub(crate) struct PreparedCache(Vec<PreparedStep>);

impl PreparedCache {
    pub fn latest(&mut self) -> Option<&mut PreparedStep> {
        self.0.first_mut()
    }

    /// `shapes` holds the shape of each of the plan's values.
    pub fn ready(
        &mut self,
        plan: &GraphPlan,
        step: &PlannedStep,
        shapes: &[Vec<usize>],
        resources: &Resources,
    ) -> Result<&mut PreparedStep> {
        let key = || step.symbols.iter().map(|symbol| resources.sizes.get(symbol));
        match self.0.iter().position(|ready| key().eq(ready.key.iter().copied())) {
            Some(position) => self.0[..=position].rotate_right(1),
            None => {
                let node = plan.graph.node(step.node);
                check_operands(node, step, shapes, resources)?;
                let results = step.results.iter().map(|value| resources.sizes.shape(&plan.values[*value].tensor.shape));
                let shapes = results.collect::<Result<_, _>>().map_err(|error| error.at(node))?;
                self.0.truncate(KEPT - 1);
                self.0.insert(
                    0,
                    PreparedStep { key: key().collect(), shapes, runner: Runner::new(node, step, resources)? },
                );
            }
        }
        Ok(&mut self.0[0])
    }
}

/// The verifier lets two symbolic sizes pass if they may be equal. Here it shows whether they are.
fn check_operands(node: NodeView<'_>, step: &PlannedStep, shapes: &[Vec<usize>], resources: &Resources) -> Result<()> {
    let declared: Vec<_> = match &step.action {
        Action::Copy => node.tensor().into_iter().collect(),
        Action::Delegate(delegate, _) => delegate.inputs.iter().collect(),
        _ => node.inputs().filter_map(NodeView::tensor).collect(),
    };
    match declared
        .into_iter()
        .zip(&step.operands)
        .find(|(tensor, value)| !resources.fits(&tensor.shape, &shapes[**value]))
    {
        Some((tensor, value)) => Err(mismatch(tensor, &shapes[*value], node)),
        None => Ok(()),
    }
}

pub(crate) fn mismatch(declared: &depute_ir::TensorType, shape: &[usize], node: NodeView<'_>) -> Error {
    depute_ir::Error::Invalid(format!("meets the shape {shape:?}, where the export expects {declared}")).at(node).into()
}

impl Runner {
    fn new(node: NodeView<'_>, step: &PlannedStep, resources: &Resources) -> Result<Runner> {
        Ok(match &step.action {
            Action::Delegate(delegate, executable) => {
                let prepared = guarded(|| executable.prepare(&resources.sizes, resources.workers.count()));
                Runner::Delegate(prepared.map_err(|cause| failure(delegate, cause))?)
            }
            Action::Custom(_) => Runner::Custom(node.specialize(&resources.sizes)?),
            Action::Copy => Runner::Copy,
            _ => Runner::built_in(node, &node.specialize(&resources.sizes)?).map_err(|error| error.at(node))?,
        })
    }

    fn built_in(node: NodeView<'_>, call: &Specialized) -> depute_ir::Result<Runner> {
        let shapes = call.shapes();
        match (node.op().and_then(random::sampler_for), shapes.first(), node.val.tensors().first()) {
            (Some(prepare), Some(shape), Some(result)) => {
                prepare(&random::Call { args: call.args(), shape, dtype: result.dtype }).map(Runner::Random)
            }
            _ => call.kernel().map(Runner::Kernel),
        }
    }
}

impl PreparedStep {
    pub fn run(
        &mut self,
        node: NodeView<'_>,
        step: &PlannedStep,
        inputs: &[TensorRef<'_>],
        outputs: &mut [TensorMut<'_>],
        resources: &mut Resources,
    ) -> Result<()> {
        let start = resources.profile.as_ref().map(|_| std::time::Instant::now());
        let outcome = match (&mut self.runner, &step.action) {
            (Runner::Kernel(kernel), _) => Ok(kernel(inputs, outputs).map_err(|error| error.at(node))?),
            (Runner::Random(sample), _) => {
                Ok(sample(&mut resources.generator, inputs, outputs).map_err(|error| error.at(node))?)
            }
            (Runner::Custom(call), Action::Custom(kernel)) => {
                guarded(|| (kernel.run)(&call.args(), inputs, outputs, resources.context(step).device))
                    .map_err(|cause| Error::Plugin { what: node.describe(), cause })
            }
            (Runner::Delegate(prepared), Action::Delegate(delegate, _)) => {
                let outcome = guarded(|| prepared.run(inputs, outputs, resources.context(step)));
                // Work that is only queued would otherwise count for whichever step waits next.
                outcome
                    .map_err(|cause| failure(delegate, cause))
                    .and_then(|()| start.map_or(Ok(()), |_| resources.wait()))
            }
            _ => unreachable!("a runner is made from its step's action"),
        };
        resources.profile.as_mut().zip(start).into_iter().for_each(|(profile, start)| profile.record_step(node, start));
        outcome
    }

    pub fn scratch_bytes(&self) -> usize {
        if let Runner::Delegate(prepared) = &self.runner { prepared.scratch_bytes() } else { 0 }
    }

    pub fn undo(&mut self, step: &PlannedStep, outputs: &mut [TensorMut<'_>], resources: &mut Resources) -> Result<()> {
        let (Runner::Delegate(prepared), Action::Delegate(delegate, _)) = (&mut self.runner, &step.action) else {
            return Ok(());
        };
        let undo = || {
            prepared.undo(outputs, resources.context(step));
            Ok(())
        };
        guarded(undo).map_err(|cause| failure(delegate, cause))
    }
}
