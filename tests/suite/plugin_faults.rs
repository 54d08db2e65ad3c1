//! Plugins that panic or misuse what they are given, at the points where that is hardest to survive.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use depute::cpu::CpuLoader;
use depute::ir::{Delegate, Sizes, TensorMut, TensorRef};
use depute::runtime::{
    Address, BackendError, Context, Device, Error, Executable, Loader, Prepared, Queue, Runtime, Session,
};
use depute::{Program, verify};
use depute_tests::{case, lower, run};

/// What a wrapper around the CPU's loader does wrong, while it is armed.
#[derive(Clone, Copy, PartialEq)]
enum Misdeed {
    MisalignsScratch,
    MisalignsInput,
    PanicsInUndo,
    PanicsInQueue,
}

struct Misbehaving<T> {
    inner: T,
    misdeed: Misdeed,
    is_armed: Arc<AtomicBool>,
}

impl<T> Misbehaving<T> {
    fn around<U>(&self, inner: U) -> Box<Misbehaving<U>> {
        Box::new(Misbehaving { inner, misdeed: self.misdeed, is_armed: self.is_armed.clone() })
    }

    fn does(&self, misdeed: Misdeed) -> bool {
        self.misdeed == misdeed && self.is_armed.load(Ordering::Relaxed)
    }
}

impl Loader for Misbehaving<CpuLoader> {
    fn name(&self) -> &str {
        self.inner.name()
    }

    fn load(&self, delegate: &Delegate) -> Result<Box<dyn Executable>, BackendError> {
        Ok(self.around(self.inner.load(delegate)?))
    }
}

impl Executable for Misbehaving<Box<dyn Executable>> {
    fn prepare(&self, sizes: &Sizes, threads: usize) -> Result<Box<dyn Prepared>, BackendError> {
        Ok(self.around(self.inner.prepare(sizes, threads)?))
    }

    fn device(&self) -> Option<Arc<dyn Device>> {
        self.does(Misdeed::PanicsInQueue).then(|| Arc::new(Unplugged) as Arc<dyn Device>)
    }
}

impl Prepared for Misbehaving<Box<dyn Prepared>> {
    fn scratch_bytes(&self) -> usize {
        self.inner.scratch_bytes() + 4
    }

    fn run(
        &mut self,
        inputs: &[TensorRef<'_>],
        outputs: &mut [TensorMut<'_>],
        mut context: Context<'_>,
    ) -> Result<(), BackendError> {
        let mut inputs = inputs.to_vec();
        let shifted = depute::ir::Buffer::copy_of(&[&[0], inputs[0].bytes].concat())?;
        if self.does(Misdeed::MisalignsInput) {
            inputs[0].bytes = &shifted[1..];
        }
        if self.does(Misdeed::MisalignsScratch) {
            context.scratch = &mut std::mem::take(&mut context.scratch)[4..];
        }
        self.inner.run(&inputs, outputs, context)?;
        if self.does(Misdeed::PanicsInUndo) { Err("it failed late".into()) } else { Ok(()) }
    }

    fn undo(&mut self, _: &mut [TensorMut<'_>], _: Context<'_>) {
        panic!("it cannot go back");
    }
}

/// A device whose queue panics at its first use.
struct Unplugged;

impl Device for Unplugged {
    fn name(&self) -> &str {
        "unplugged"
    }

    fn open(&self) -> Result<Box<dyn Queue>, BackendError> {
        Ok(Box::new(Unplugged))
    }
}

impl Queue for Unplugged {
    fn allocate(&mut self, _: usize) -> Result<Address, BackendError> {
        panic!("the cable is out")
    }

    fn release(&mut self, _: Address) {}

    fn upload(&mut self, _: &[u8], _: Address) -> Result<(), BackendError> {
        Ok(())
    }

    fn download(&mut self, _: Address, _: &mut [u8]) -> Result<(), BackendError> {
        Ok(())
    }

    fn copy(&mut self, _: Address, _: Address, _: usize) -> Result<(), BackendError> {
        Ok(())
    }

    fn wait(&mut self) -> Result<(), BackendError> {
        Ok(())
    }
}

fn session_with(misdeed: Misdeed, program: &Program) -> (Session, Arc<AtomicBool>) {
    let is_armed = Arc::new(AtomicBool::new(true));
    let loader = Misbehaving { inner: CpuLoader::default(), misdeed, is_armed: is_armed.clone() };
    (Runtime::new().with_backend(loader).load(program).unwrap().session().unwrap(), is_armed)
}

fn failure_of(misdeed: Misdeed) -> String {
    let program = lower(&case("linear-sin-linear").program(), &["cpu"]);
    let (mut session, _) = session_with(misdeed, &program);
    run(&mut session, &verify::generated_inputs(&program).unwrap()).unwrap_err().to_string()
}

#[test]
fn the_cpu_refuses_misaligned_memory() {
    assert!(failure_of(Misdeed::MisalignsScratch).contains("the scratch's alignment"));
    assert!(failure_of(Misdeed::MisalignsInput).contains("a tensor's alignment"));
}

#[test]
fn a_panic_in_a_queue_is_an_error_that_names_the_device() {
    let message = failure_of(Misdeed::PanicsInQueue);
    assert!(message.contains("unplugged") && message.contains("the cable is out"), "{message}");
}

#[test]
fn a_state_that_could_not_be_put_back_is_not_used_until_a_reset() {
    let case = case("key-value-cache");
    let program = lower(&case.program(), &["cpu"]);
    let inputs = &case.inputs(&program)[0];
    let (mut session, is_armed) = session_with(Misdeed::PanicsInUndo, &program);
    assert!(run(&mut session, inputs).unwrap_err().to_string().contains("it failed late"));

    is_armed.store(false, Ordering::Relaxed);
    assert!(matches!(run(&mut session, inputs), Err(Error::StateLost(cause)) if cause.contains("cannot go back")));
    session.reset().unwrap();
    let outputs = run(&mut session, inputs).unwrap();
    depute_tests::assert_close(outputs[0].as_ref().unwrap(), case.expected()[0][0].as_ref().unwrap(), "after a reset");
}
