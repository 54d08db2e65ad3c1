use std::sync::Arc;
use std::time::{Duration, Instant};

use depute_ir::{Buffer, DType, NodeId, Program, Sizes, Tensor, TensorRef};

use rand::SeedableRng;

use super::connection::Connection;
use super::crossing::{Crossing, HostNeeds};
use super::frame::Frame;
use super::inputs;
use super::interrupt::Interrupt;
use super::memory::byte_count;
use super::random::Generator;
use super::state::Frames;
use super::step::{Resources, mismatch};
use crate::{Error, Exchange, Module, Result, Workers};

/// A call that starts this soon after its files were checked checks them only at its end, where it counts.
const FRESHLY_CHECKED: Duration = Duration::from_millis(1);

/// The memory, state and threads with which one caller runs a [`Module`].
///
/// Once it has met a set of input sizes, running with them again allocates nothing. In a child process it starts
/// its threads again, and goes on from the state that it had at the fork.
pub struct Session {
    module: Module,
    /// Those of each method.
    input_nodes: Vec<Vec<NodeId>>,
    frames: Frames,
    resources: Resources,
    files_checked_at: Option<Instant>,
    /// Why the state is part old and part new, if it is.
    state_lost_by: Option<String>,
    /// The method, position and length of each buffer that the latest call handed over.
    handed_over: Vec<(usize, usize, usize)>,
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
        let inputs_of = |(_, program): (_, &Program)| program.graph().inputs().map(|node| node.id()).collect();
        let input_nodes = module.package.methods().map(inputs_of).collect();
        let resources = Resources {
            sizes: Sizes::new(),
            scratch: Buffer::default(),
            workers: Workers::start(threads),
            profile: None,
            connections: module.devices.iter().map(|device| Connection::open(&**device)).collect::<Result<_>>()?,
            interrupt: Interrupt::never(),
            files: module.package.mapped_files(),
            generator: Generator::seed_from_u64(0),
            addresses: Vec::new(),
        };
        let frames = Frames::new(&module.plans, module.state.clone());
        let mut session = Session {
            module,
            input_nodes,
            frames,
            resources,
            files_checked_at: None,
            state_lost_by: None,
            handed_over: Vec::new(),
        };
        session.reset()?;
        Ok(session)
    }

    /// The module that this session runs.
    pub fn module(&self) -> &Module {
        &self.module
    }

    pub(crate) fn threads(&self) -> usize {
        self.resources.workers.count()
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

    /// Starts the stream that random ops draw from anew. A new session has the seed 0. The stream is not PyTorch's.
    pub fn set_seed(&mut self, seed: u64) {
        self.resources.generator = Generator::seed_from_u64(seed);
    }

    /// Puts the model's state back to what was exported.
    pub fn reset(&mut self) -> Result<()> {
        self.resources.files.reading(|| self.frames.reset(&mut self.resources.connections))?;
        self.state_lost_by = None;
        Ok(())
    }

    /// Takes the state of a session of the same module whose call a fork cut off.
    pub(crate) fn take_state_from(&mut self, abandoned: &mut Session) -> Result<()> {
        self.resources.generator = abandoned.resources.generator.clone();
        self.frames.take_state_from(&mut abandoned.frames, &mut self.resources)
    }

    /// Each piece of state as it is now, with PyTorch's name for it. What is on a device is fetched.
    pub fn state(&mut self) -> Result<Vec<(&str, TensorRef<'_>)>> {
        self.frames.read(&mut self.resources.connections)
    }

    /// Gives new values to some pieces of state, by name, and leaves the rest. If it fails, it changes none.
    pub fn set_state(&mut self, values: &[(&str, TensorRef<'_>)]) -> Result<()> {
        let matched = self.module.state.match_values(values)?;
        self.frames.write(&matched, &mut self.resources.connections)
    }

    /// Like [`set_state`](Self::set_state), but every piece must be there, as it is in what [`state`](Self::state)
    /// gave.
    pub fn restore_state(&mut self, values: &[(&str, TensorRef<'_>)]) -> Result<()> {
        let given: hashbrown::HashSet<&str> = values.iter().map(|(name, _)| *name).collect();
        if let Some(missing) = self.module.state.pieces.iter().find(|piece| !given.contains(piece.name.as_str())) {
            return Err(Error::Input(format!("the state `{}` is missing", missing.name)));
        }
        self.set_state(values)?;
        self.state_lost_by = None;
        Ok(())
    }

    /// A new session with as many threads, which goes on from a copy of this one's state.
    pub fn try_clone(&mut self) -> Result<Session> {
        self.try_clone_with_threads(self.threads())
    }

    /// Likewise, with another number of threads.
    #[doc(hidden)]
    pub fn try_clone_with_threads(&mut self, threads: usize) -> Result<Session> {
        self.check_state_is_whole()?;
        let mut clone = self.module.session_with_threads(threads)?;
        let state = self.frames.read(&mut self.resources.connections)?;
        let values: Vec<_> = state.iter().map(|(_, value)| value.bytes).enumerate().collect();
        clone.frames.write(&values, &mut clone.resources.connections)?;
        clone.resources.generator = self.resources.generator.clone();
        Ok(clone)
    }

    fn check_state_is_whole(&self) -> Result<()> {
        self.state_lost_by.clone().map_or(Ok(()), |cause| Err(Error::StateLost(cause)))
    }

    /// Calls the model, or its [default method](crate::Package::default_method), with its inputs in order. An integer
    /// input is a 0-dim i64 tensor.
    ///
    /// A call that fails leaves the state as it was. If a delegate that wrote in place then fails to undo that, it
    /// cannot. Calls then fail with [`Error::StateLost`] until the session is [reset](Self::reset) or
    /// [restored](Self::restore_state).
    pub fn run<'a>(&'a mut self, inputs: &'a [TensorRef<'a>]) -> Result<Outputs<'a>> {
        self.call(self.module.package.default_position(), inputs, None)
    }

    /// Like [`run`](Self::run), for the method of this name.
    pub fn run_method<'a>(&'a mut self, method: &str, inputs: &'a [TensorRef<'a>]) -> Result<Outputs<'a>> {
        self.call(self.module.package.position(method)?, inputs, None)
    }

    fn call<'a>(
        &'a mut self,
        method: usize,
        inputs: &'a [TensorRef<'a>],
        crossing: Option<&mut Crossing<'_>>,
    ) -> Result<Outputs<'a>> {
        self.check_state_is_whole()?;
        let program = self.module.package.program(method);
        let is_on_device = |position| crossing.as_ref().is_some_and(|own| own.exchange.has_input(position));
        inputs::bind(program, &self.input_nodes[method], inputs, is_on_device, &mut self.resources.sizes)?;
        if self.files_checked_at.take().is_none_or(|at| at.elapsed() > FRESHLY_CHECKED) {
            self.resources.files.start_reading()?;
        }
        self.frames.lend_to(method, &mut self.resources.connections)?;
        self.resources.interrupt.start_call();
        let generator_before = self.resources.generator.clone();
        let computed = self.compute(method, inputs, crossing);
        let undisturbed = self.check_undisturbed();
        let frame = &mut self.frames.of_method[method];
        if let Err(error) = undisturbed.and(computed).and_then(|()| frame.commit(inputs, &mut self.resources)) {
            self.state_lost_by = frame.undo(&mut self.resources).err().map(|cause| cause.to_string());
            self.resources.generator = generator_before;
            // What else a device has to report of a failed call must not be blamed on the next.
            let _ = self.resources.wait();
            return Err(error);
        }
        Ok(Outputs { frame, inputs })
    }

    /// All of a call that comes before its write-backs.
    fn compute(&mut self, method: usize, inputs: &[TensorRef<'_>], crossing: Option<&mut Crossing<'_>>) -> Result<()> {
        self.frames.of_method[method].run_crossing(inputs, crossing, &mut self.resources)?;
        self.resources.wait()?;
        self.check_write_backs(method)?;
        if !self.module.plans[method].state.is_empty() {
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

    /// Like [`run_method`](Self::run_method), but gives the outputs and then the written inputs in memory that is the
    /// caller's own. A large output is handed over without a copy, so the next call allocates, unless `spare` has a
    /// buffer of that length.
    #[doc(hidden)]
    pub fn run_method_to_owned(
        &mut self,
        method: &str,
        inputs: &[TensorRef<'_>],
        spare: fn(usize) -> Option<Buffer>,
    ) -> Result<Vec<Owned>> {
        const WORTH_HANDING_OVER: usize = 1 << 16;
        let method = self.module.package.position(method)?;
        for (method, buffer, length) in self.handed_over.drain(..) {
            let buffer = &mut self.frames.of_method[method].memory.buffers[buffer];
            if buffer.is_empty() {
                *buffer = spare(length).unwrap_or_default();
            }
        }
        self.call(method, inputs, None)?;
        let plan = &*self.module.plans[method];
        let memory = &mut self.frames.of_method[method].memory;
        let wanted: Vec<_> = plan.results().collect();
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
                Some(buffer) => {
                    self.handed_over.push((method, buffer, length));
                    std::mem::take(&mut memory.buffers[buffer])
                }
                None => match (length >= WORTH_HANDING_OVER).then(|| spare(length)).flatten() {
                    Some(mut buffer) => {
                        buffer.copy_from_slice(bytes);
                        buffer
                    }
                    None => Buffer::copy_of(bytes)?,
                },
            };
            owned.push(Owned { input, dtype, shape, bytes });
        }
        Ok(owned)
    }

    /// Likewise, for [`run`](Self::run).
    #[doc(hidden)]
    pub fn run_to_owned(&mut self, inputs: &[TensorRef<'_>]) -> Result<Vec<Owned>> {
        let method = self.module.package.default_method().0.to_owned();
        self.run_method_to_owned(&method, inputs, |_| None)
    }

    /// Like [`run_method_to_owned`](Self::run_method_to_owned), for a caller whose tensors are on a device. Only what
    /// the host computes on goes through the host. A result that the exchange has taken has no bytes here.
    #[doc(hidden)]
    pub fn run_method_exchanging(
        &mut self,
        method: &str,
        inputs: &[TensorRef<'_>],
        exchange: &mut dyn Exchange,
    ) -> Result<Vec<Owned>> {
        let method = self.module.package.position(method)?;
        let device = self.module.devices.iter().position(|own| Arc::ptr_eq(own, &exchange.device()));
        let device = device.ok_or_else(|| Error::Input("the program does not run on its inputs' device".into()))?;
        let plan = self.module.plans[method].clone();
        let needs = HostNeeds::of(&plan, device);
        let connection = &mut self.resources.connections[device];
        connection.start(|queue| exchange.begin(queue))?;
        let mut fetched = Vec::new();
        for (position, (input, value)) in inputs.iter().zip(&plan.inputs).enumerate() {
            if exchange.has_input(position) && value.is_none_or(|value| needs.has(value)) {
                let mut bytes = Buffer::default();
                bytes.reserve(byte_count(input.dtype, input.shape))?;
                if !bytes.is_empty() {
                    connection.start(|queue| exchange.download_input(queue, position, &mut bytes))?;
                }
                fetched.push((position, bytes));
            }
        }
        let mut inputs = inputs.to_vec();
        for (position, bytes) in &fetched {
            let input = &mut inputs[*position];
            input.bytes = &bytes[..byte_count(input.dtype, input.shape)];
        }
        let mut crossing = Crossing { exchange, device, needs: &needs, kept: Vec::new() };
        let Outputs { frame, inputs } = self.call(method, &inputs, Some(&mut crossing))?;
        let to_owned = |(input, value)| {
            let TensorRef { dtype, shape, bytes } = frame.memory.tensor(&plan, value, inputs);
            let bytes = if crossing.kept.contains(&value) { Buffer::default() } else { Buffer::copy_of(bytes)? };
            Ok(Owned { input, dtype, shape: shape.to_vec(), bytes })
        };
        plan.results().map(to_owned).collect()
    }

    fn check_write_backs(&self, method: usize) -> Result<()> {
        let plan = &*self.module.plans[method];
        let shapes = &self.frames.of_method[method].memory.shapes;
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
        plan.results()
            .filter_map(move |(input, value)| Some((input?, self.frame.memory.tensor(plan, value, self.inputs))))
    }
}
