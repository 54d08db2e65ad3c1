use std::any::Any;
use std::sync::{Arc, PoisonError};

use depute::ir::{
    Compiled, DType, Delegate, NodeView, Options, Rewriter, Sizes, Symbol, TensorMut, TensorRef, Val, args,
};
use depute::lower::{Declined, DeviceProfile, PluginError};
use depute::runtime::{
    BackendError, Context, Device, Executable, Loader, Module, Prepared, Runtime, Session, artifact,
};
use depute::{Backend, Program, Tensor};

use crate::device::{Board, SimulatedMemory, Transfers};

/// An accelerator that exists only in software. It has memory of its own, computes with the reference kernels, and
/// counts transfers. Clones share the memory and the counts.
#[derive(Clone)]
pub struct Simulator {
    board: Arc<Board>,
    profile: Option<DeviceProfile>,
    ops: Option<Vec<String>>,
    wrong_op: Option<String>,
    uncompilable_op: Option<String>,
}

impl Simulator {
    /// One that supports every op with a reference kernel.
    pub fn new(name: &str) -> Simulator {
        Simulator {
            board: Arc::new(Board { name: name.to_owned(), ..Board::default() }),
            profile: Default::default(),
            ops: Default::default(),
            wrong_op: Default::default(),
            uncompilable_op: Default::default(),
        }
    }

    /// Gives it a profile for placement by cost. Its transfers then really take as long as that says.
    pub fn with_profile(self, profile: DeviceProfile) -> Simulator {
        Simulator {
            board: Arc::new(Board { link: profile.host_link, ..Board::clone(&self.board) }),
            profile: Some(profile),
            ..self
        }
    }

    /// Supports only these ops, named as `aten.add` or `aten.add.Tensor`.
    pub fn supporting(self, ops: &[&str]) -> Simulator {
        Simulator { ops: Some(ops.iter().map(|op| (*op).to_owned()).collect()), ..self }
    }

    /// Makes this op's results a little too large.
    pub fn with_wrong_kernel(self, op: &str) -> Simulator {
        Simulator { wrong_op: Some(op.to_owned()), ..self }
    }

    /// Claims this op, and then fails to compile it.
    pub fn unable_to_compile(self, op: &str) -> Simulator {
        Simulator { uncompilable_op: Some(op.to_owned()), ..self }
    }

    /// Lets so many more copies to, from or within its memory succeed, and makes the next one fail. `None` calls that
    /// off.
    pub fn fail_copy_after(&self, count: Option<usize>) {
        *self.board.copies_left.lock().unwrap_or_else(PoisonError::into_inner) = count;
    }

    /// The transfers so far.
    pub fn transfers(&self) -> Transfers {
        *self.board.transfers.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Backend for Simulator {
    fn name(&self) -> &str {
        &self.board.name
    }

    fn supports(&self, node: NodeView<'_>) -> Result<(), Declined> {
        let is_listed = self.ops.as_ref().is_none_or(|ops| ops.iter().any(|op| node.is(op)));
        let has_kernel = node.op().is_some_and(|op| !op.is_opaque() && op.control().is_none());
        if is_listed && has_kernel { Ok(()) } else { Err(Declined::because("the simulator does not have this op")) }
    }

    fn profile(&self) -> Option<DeviceProfile> {
        self.profile.clone()
    }

    /// The code is the region itself, with the values of its symbols as its first inputs.
    fn compile(&self, region: &Program, _: &Options) -> Result<Compiled, PluginError> {
        let mut rewriter = Rewriter::new();
        for symbol in region.graph().free_symbols() {
            rewriter.builder().input(symbol.name(), Val::Size(symbol.clone().into()));
        }
        for node in region.graph().nodes() {
            if self.uncompilable_op.as_ref().is_some_and(|op| node.is(op)) {
                return Err("the simulator ran out of instructions".into());
            }
            let kept = rewriter.keep(node)?;
            if self.wrong_op.as_ref().is_some_and(|op| node.is(op))
                && node.tensor().is_some_and(|tensor| tensor.dtype.is_float())
            {
                let wrong = rewriter.builder().call("aten.add.Tensor", args![kept, 0.01])?;
                rewriter.replace(node.id(), wrong);
            }
        }
        Ok(artifact::embedded::write(&Program::new(rewriter.finish(region.graph())?)?)?)
    }
}

impl Loader for Simulator {
    fn name(&self) -> &str {
        &self.board.name
    }

    fn load(&self, delegate: &Delegate) -> Result<Box<dyn Executable>, BackendError> {
        let module = Runtime::new().load(&artifact::embedded::read(&delegate.compiled)?)?;
        Ok(Box::new(SimulatedExecutable { board: self.board.clone(), module, symbols: delegate.symbols.clone() }))
    }
}

struct SimulatedExecutable {
    board: Arc<Board>,
    module: Module,
    symbols: Vec<Symbol>,
}

impl Executable for SimulatedExecutable {
    fn prepare(&self, sizes: &Sizes, _: usize) -> Result<Box<dyn Prepared>, BackendError> {
        let size = |symbol: &Symbol| Tensor::from_values(DType::I64, &[], &[sizes.eval(&symbol.clone().into())?]);
        let sizes = self.symbols.iter().map(size).collect::<Result<_, _>>()?;
        Ok(Box::new(SimulatedRun { session: self.module.session()?, sizes }))
    }

    fn device(&self) -> Option<Arc<dyn Device>> {
        Some(self.board.clone())
    }
}

struct SimulatedRun {
    session: Session,
    sizes: Vec<Tensor>,
}

impl Prepared for SimulatedRun {
    fn run(
        &mut self,
        inputs: &[TensorRef<'_>],
        _: &mut [TensorMut<'_>],
        context: Context<'_>,
    ) -> Result<(), BackendError> {
        let call = context.device.ok_or("the simulator was not given its memory")?;
        let memory =
            (call.queue as &mut dyn Any).downcast_mut::<SimulatedMemory>().ok_or("that is another device's queue")?;
        let mut operands = self.sizes.clone();
        for (input, address) in inputs.iter().zip(call.inputs) {
            let bytes = memory.bytes(*address, input.shape.iter().product::<usize>() * input.dtype.size())?;
            operands.push(Tensor::copy_of(TensorRef { bytes, ..*input })?);
        }
        let operands = operands.iter().map(Tensor::as_ref).collect::<Result<Vec<_>, _>>()?;
        for (result, address) in self.session.run(&operands)?.iter().zip(call.outputs) {
            memory.bytes(*address, result.bytes.len())?.copy_from_slice(result.bytes);
        }
        Ok(())
    }
}
