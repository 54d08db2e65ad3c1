//! A delegate that runs outside any session of this runtime, as one in a shared library does.

use std::cell::RefCell;

use depute_ir::{Sizes, TensorMut, TensorRef};

use super::interrupt::Interrupt;
use crate::{Address, BackendError, Context, DeviceCall, Event, Executable, Prepared, Profile, Queue, Workers};

thread_local! {
    /// All the delegates that a thread runs share one pool.
    static WORKERS: RefCell<Option<Workers>> = const { RefCell::new(None) };
}

/// A prepared delegate with all that a session would lend it. Its tensors are on the host, whatever its device.
pub struct Standalone {
    prepared: Box<dyn Prepared>,
    staging: Option<Staging>,
    interrupt: Interrupt,
    threads: usize,
}

/// The device's copies of a delegate's tensors. They are allocated by the first run.
struct Staging {
    queue: Box<dyn Queue>,
    inputs: Vec<Address>,
    outputs: Vec<Address>,
    scratch: Address,
}

impl Standalone {
    /// `is_interrupted` is asked as [`Session::set_interrupt`](crate::Session::set_interrupt) says.
    pub fn new(
        executable: &dyn Executable,
        sizes: &Sizes,
        threads: usize,
        is_interrupted: fn() -> bool,
    ) -> Result<Standalone, BackendError> {
        let prepared = executable.prepare(sizes, threads)?;
        let staging = executable.device().map(|device| Staging::new(device.open()?, prepared.scratch_bytes()));
        let mut interrupt = Interrupt::never();
        interrupt.is_wanted = Some(Box::new(is_interrupted));
        Ok(Standalone { prepared, staging: staging.transpose()?, interrupt, threads })
    }

    /// How much of the host's memory a run needs.
    pub fn scratch_bytes(&self) -> usize {
        if self.staging.is_some() { 0 } else { self.prepared.scratch_bytes() }
    }

    /// As [`Prepared::run`]. It gives what the delegate has recorded, if it `is_profiled`.
    pub fn run(
        &mut self,
        inputs: &[TensorRef<'_>],
        outputs: &mut [TensorMut<'_>],
        scratch: &mut [u8],
        is_profiled: bool,
    ) -> Result<Vec<Event>, BackendError> {
        let mut profile = is_profiled.then(Profile::new);
        self.interrupt.start_call();
        if let Some(staging) = &mut self.staging {
            staging.upload(inputs, outputs)?;
        }
        self.lend(scratch, profile.as_mut(), |prepared, context| prepared.run(inputs, outputs, context))?;
        if let Some(staging) = &mut self.staging {
            staging.download(outputs)?;
        }
        Ok(profile.map(|profile| profile.events).unwrap_or_default())
    }

    /// As [`Prepared::undo`].
    pub fn undo(&mut self, outputs: &mut [TensorMut<'_>], scratch: &mut [u8]) -> Result<(), BackendError> {
        self.lend(scratch, None, |prepared, context| prepared.undo(outputs, context));
        self.staging.as_mut().map_or(Ok(()), |staging| staging.download(outputs))
    }

    fn lend<T>(
        &mut self,
        scratch: &mut [u8],
        profile: Option<&mut Profile>,
        work: impl FnOnce(&mut dyn Prepared, Context<'_>) -> T,
    ) -> T {
        let pool = WORKERS.take().filter(|workers| workers.count() == self.threads.max(1));
        let workers = pool.unwrap_or_else(|| Workers::start(self.threads));
        let device = self.staging.as_mut().map(|Staging { queue, inputs, outputs, scratch }| DeviceCall {
            queue: &mut **queue,
            inputs,
            outputs,
            scratch: *scratch,
        });
        let context = Context { scratch, workers: &workers, profile, device, interrupt: &mut self.interrupt };
        let outcome = work(&mut *self.prepared, context);
        WORKERS.set(Some(workers));
        outcome
    }
}

impl Staging {
    fn new(mut queue: Box<dyn Queue>, scratch_bytes: usize) -> Result<Staging, BackendError> {
        let scratch = queue.allocate(scratch_bytes.max(1))?;
        Ok(Staging { queue, inputs: Vec::new(), outputs: Vec::new(), scratch })
    }

    /// The outputs go too, since one that overwrites an input holds that input's value.
    fn upload(&mut self, inputs: &[TensorRef<'_>], outputs: &[TensorMut<'_>]) -> Result<(), BackendError> {
        upload_all(&mut *self.queue, &mut self.inputs, inputs.iter().map(|input| input.bytes))?;
        upload_all(&mut *self.queue, &mut self.outputs, outputs.iter().map(|output| &*output.bytes))
    }

    fn download(&mut self, outputs: &mut [TensorMut<'_>]) -> Result<(), BackendError> {
        for (output, address) in outputs.iter_mut().zip(&self.outputs).filter(|(output, _)| !output.bytes.is_empty()) {
            self.queue.download(*address, output.bytes)?;
        }
        self.queue.wait()
    }
}

fn upload_all<'a>(
    queue: &mut dyn Queue,
    addresses: &mut Vec<Address>,
    tensors: impl Iterator<Item = &'a [u8]>,
) -> Result<(), BackendError> {
    for (position, bytes) in tensors.enumerate() {
        if position == addresses.len() {
            addresses.push(queue.allocate(bytes.len().max(1))?);
        }
        if !bytes.is_empty() {
            queue.upload(bytes, addresses[position])?;
        }
    }
    Ok(())
}
