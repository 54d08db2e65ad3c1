use std::time::{Duration, Instant};

use depute_ir::{Buffer, DType, NodeId, NodeKind, Sizes, Tensor, TensorRef};

use super::connection::Connection;
use super::fork::WritingState;
use super::frame::Frame;
use super::inputs;
use super::interrupt::Interrupt;
use super::step::{Resources, mismatch};
use crate::plan::Place;
use crate::{Error, Module, Result, Workers};

/// A call that starts this soon after its files were checked checks them only at its end, where it counts.
const FRESHLY_CHECKED: Duration = Duration::from_millis(1);

/// The memory, state and threads with which one caller runs a [`Module`].
///
/// Once it has met a set of input sizes, running with them again allocates nothing. In a child process it starts
/// its threads again, and goes on from the state that it had at the fork.
pub struct Session {
    module: Module,
    input_nodes: Vec<NodeId>,
    frame: Frame,
    resources: Resources,
    files_checked_at: Option<Instant>,
    /// Why the state is part old and part new, if it is.
    state_lost_by: Option<String>,
}

/// What a call gave. It borrows the session's memory, and so lasts until the next call.
#[derive(Clone, Copy)]
pub struct Outputs<'a> {
    frame: &'a Frame,
    inputs: &'a [TensorRef<'a>],
}

/// A result of [`Session::run_to_owned`].
#[non_exhaustive]
pub struct Owned {
    /// The position of the input whose new value it is, or `None` for an output.
    pub input: Option<usize>,
    /// The type of its elements.
    pub dtype: DType,
    /// Its size along each dim.
    pub shape: Vec<usize>,
    /// Its elements in row-major order.
    pub bytes: Buffer,
}

impl Session {
    pub(crate) fn new(module: Module, threads: usize) -> Result<Session> {
        let input_nodes = module.program.graph().inputs().map(|node| node.id()).collect();
        let resources = Resources {
            sizes: Sizes::new(),
            scratch: Buffer::default(),
            workers: Workers::start(threads),
            profile: None,
            connections: module.devices.iter().map(|device| Connection::open(&**device)).collect::<Result<_>>()?,
            interrupt: Interrupt::never(),
            files: module.program.mapped_files().clone(),
            addresses: Vec::new(),
        };
        let frame = Frame::new(module.plan.clone());
        let mut session =
            Session { module, input_nodes, frame, resources, files_checked_at: None, state_lost_by: None };
        session.reset()?;
        Ok(session)
    }

    /// The module that this session runs.
    pub fn module(&self) -> &Module {
        &self.module
    }

    /// Starts timing every step of the calls that follow.
    pub fn start_profile(&mut self) {
        self.resources.profile = Some(crate::Profile::new());
    }

    /// Stops timing, and gives what was timed in the order in which it ended.
    pub fn finish_profile(&mut self) -> Vec<crate::Event> {
        self.resources.profile.take().map(|profile| profile.events).unwrap_or_default()
    }

    /// Lets the caller stop the calls that follow, with [`Error::Interrupted`]. `None` turns that off again.
    ///
    /// The function is asked on the calling thread: between steps about ten times a second, and once more before a
    /// call of over a millisecond changes the state.
    pub fn set_interrupt(&mut self, is_wanted: Option<Box<dyn FnMut() -> bool + Send>>) {
        self.resources.interrupt.is_wanted = is_wanted;
    }

    /// Puts the model's state back to what was exported.
    pub fn reset(&mut self) -> Result<()> {
        self.resources.files.clone().reading(|| self.copy_initial_state())?;
        self.state_lost_by = None;
        Ok(())
    }

    fn copy_initial_state(&mut self) -> Result<()> {
        let _writing = WritingState::begin();
        let memory = &mut self.frame.memory;
        for (buffer, (initial, _, location)) in self.module.plan.state.iter().enumerate() {
            let bytes = initial.as_ref()?.bytes;
            if let Some(connection) = location.map(|connection| &mut self.resources.connections[connection]) {
                connection.reserve(&mut memory.device_buffers[buffer], bytes.len())?;
                connection.upload(bytes, memory.device_buffers[buffer].address)?;
            } else {
                memory.buffers[buffer].reserve(bytes.len())?;
                memory.buffers[buffer].copy_from_slice(bytes);
            }
        }
        Ok(())
    }

    /// Takes the state of a session of the same module whose call a fork cut off.
    pub(crate) fn take_state_from(&mut self, abandoned: &mut Session) -> Result<()> {
        if self.module.plan.state.iter().any(|(_, _, location)| location.is_some()) {
            return Err(Error::Input("the process was forked in a call whose state is on a device".into()));
        }
        self.frame.take_state_from(&mut abandoned.frame, &mut self.resources)
    }

    /// Each piece of state as it is now, with PyTorch's name for it. What is on a device is fetched.
    pub fn state(&mut self) -> Result<Vec<(&str, TensorRef<'_>)>> {
        let plan = &*self.module.plan;
        let memory = &mut self.frame.memory;
        let mut all = Vec::new();
        for (((initial, node, location), bytes), on_device) in
            plan.state.iter().zip(&mut memory.buffers).zip(&memory.device_buffers)
        {
            if let Some(connection) = location {
                bytes.reserve(initial.as_ref()?.bytes.len())?;
                self.resources.connections[*connection].download(on_device.address, bytes)?;
            }
            if let NodeKind::State(weight) = &plan.graph.node(*node).node().kind {
                all.push((&*weight.name, TensorRef { dtype: initial.dtype(), shape: initial.shape(), bytes }));
            }
        }
        Ok(all)
    }

    /// Calls the model with its inputs in order. An integer input is a 0-dim i64 tensor.
    ///
    /// A call that fails leaves the state as it was. If a device or a plugin fails while the state is being written or
    /// put back, it cannot. Calls then fail with [`Error::StateLost`] until the session is [reset](Self::reset).
    pub fn run<'a>(&'a mut self, inputs: &'a [TensorRef<'a>]) -> Result<Outputs<'a>> {
        if let Some(cause) = &self.state_lost_by {
            return Err(Error::StateLost(cause.clone()));
        }
        inputs::bind(&self.module.program, &self.input_nodes, inputs, &mut self.resources.sizes)?;
        if self.files_checked_at.take().is_none_or(|at| at.elapsed() > FRESHLY_CHECKED) {
            self.resources.files.start_reading()?;
        }
        self.resources.interrupt.start_call();
        let outcome = self.compute(inputs);
        if let Err(error) = self.check_undisturbed().and(outcome) {
            self.state_lost_by = self.frame.undo(&mut self.resources).err().map(|cause| cause.to_string());
            // What else a device has to report of a failed call must not be blamed on the next.
            let _ = self.resources.wait();
            return Err(error);
        }
        if let Err(error) = self.frame.commit(inputs, &mut self.resources) {
            self.state_lost_by = Some(error.to_string());
            return Err(error);
        }
        Ok(Outputs { frame: &self.frame, inputs })
    }

    /// All of a call that can still be undone.
    fn compute(&mut self, inputs: &[TensorRef<'_>]) -> Result<()> {
        self.frame.run(inputs, &mut self.resources)?;
        self.resources.wait()?;
        self.check_write_backs()?;
        if !self.module.plan.state.is_empty() {
            self.resources.interrupt.check_before_commit()?;
        }
        Ok(())
    }

    /// An interrupt or a changed file is the cause of whatever a step made of it.
    fn check_undisturbed(&mut self) -> Result<()> {
        if self.resources.interrupt.has_fired() {
            return Err(Error::Interrupted);
        }
        self.resources.files.check()?;
        self.files_checked_at = (!self.resources.files.is_empty()).then(Instant::now);
        Ok(())
    }

    /// Like [`run`](Self::run), but gives the outputs and then the written inputs in memory that is the caller's own.
    /// A large output is handed over without a copy, so the next call allocates.
    #[doc(hidden)]
    pub fn run_to_owned(&mut self, inputs: &[TensorRef<'_>]) -> Result<Vec<Owned>> {
        const WORTH_HANDING_OVER: usize = 1 << 16;
        self.run(inputs)?;
        let plan = &*self.module.plan;
        let memory = &mut self.frame.memory;
        let written = plan.write_backs.iter().filter_map(|(target, value)| match plan.values[*target].place {
            Place::Input(position) => Some((Some(position), *value)),
            _ => None,
        });
        let wanted: Vec<_> = plan.outputs.iter().map(|value| (None, *value)).chain(written).collect();
        let mut owned = Vec::with_capacity(wanted.len());
        for (index, (input, value)) in wanted.iter().copied().enumerate() {
            let TensorRef { dtype, shape, bytes } = memory.tensor(plan, value, inputs);
            let shape = shape.to_vec();
            let length = bytes.len();
            let is_spare = |buffer: &usize| {
                length >= WORTH_HANDING_OVER
                    && *buffer >= plan.state.len()
                    && memory.buffers[*buffer].len() == length
                    && wanted[index + 1..].iter().all(|(_, later)| *later != value)
            };
            let bytes = match plan.buffer_of(value).filter(is_spare) {
                Some(buffer) => std::mem::take(&mut memory.buffers[buffer]),
                None => Buffer::copy_of(bytes)?,
            };
            owned.push(Owned { input, dtype, shape, bytes });
        }
        Ok(owned)
    }

    fn check_write_backs(&self) -> Result<()> {
        let plan = &*self.module.plan;
        let shapes = &self.frame.memory.shapes;
        let mut writes = plan.write_backs.iter().zip(plan.graph.write_backs());
        match writes.find(|((target, value), _)| shapes[*target] != shapes[*value]) {
            Some(((target, value), write)) => {
                Err(mismatch(&plan.values[*target].tensor, &shapes[*value], plan.graph.node(write.value)))
            }
            None => Ok(()),
        }
    }
}

impl<'a> Outputs<'a> {
    /// The model's outputs, flattened.
    pub fn iter(self) -> impl ExactSizeIterator<Item = TensorRef<'a>> {
        (0..self.frame.plan.outputs.len()).map(move |position| self.frame.output(position, self.inputs))
    }

    /// Copies of the outputs, which outlast the next call.
    pub fn to_tensors(self) -> Result<Vec<Tensor>> {
        Ok(self.iter().map(Tensor::copy_of).collect::<Result<_, _>>()?)
    }

    /// The position and new value of each input that the model writes to. The caller's own memory is never changed.
    pub fn written_inputs(self) -> impl Iterator<Item = (usize, TensorRef<'a>)> {
        let plan = &*self.frame.plan;
        plan.write_backs.iter().filter_map(move |(target, value)| match plan.values[*target].place {
            Place::Input(position) => Some((position, self.frame.memory.tensor(plan, *value, self.inputs))),
            _ => None,
        })
    }
}
