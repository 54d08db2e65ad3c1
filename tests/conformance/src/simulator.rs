use std::sync::{Arc, PoisonError};

use depute::ir::{
    Compiled, DType, Delegate, NodeView, Options, Rewriter, Sizes, Symbol, TensorMut, TensorRef, Val, args,
};
use depute::lower::{Declined, PluginError};
use depute::runtime::{BackendError, Context, Executable, Loader, Module, Prepared, Runtime, Session, artifact};
use depute::{Backend, Program, Tensor};

/// An accelerator that exists only in software. It copies its operands into memory of its own, computes with the
/// reference kernels, copies the results back and counts those transfers. Clones share the counts.
#[derive(Clone)]
pub struct Simulator {
    name: String,
    ops: Option<Vec<String>>,
    wrong_op: Option<String>,
    uncompilable_op: Option<String>,
    transfers: Arc<std::sync::Mutex<Transfers>>,
}

/// The tensors that have crossed a [`Simulator`]'s boundary.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Transfers {
    /// From the host.
    pub uploads: u64,
    /// To the host.
    pub downloads: u64,
    /// In both directions.
    pub bytes: u64,
}

impl Simulator {
    /// One that supports every op with a reference kernel.
    pub fn new(name: &str) -> Simulator {
        let (ops, wrong_op, uncompilable_op, transfers) = Default::default();
        Simulator { name: name.to_owned(), ops, wrong_op, uncompilable_op, transfers }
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

    /// The transfers so far.
    pub fn transfers(&self) -> Transfers {
        *self.transfers.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Backend for Simulator {
    fn name(&self) -> &str {
        &self.name
    }

    fn supports(&self, node: NodeView<'_>) -> Result<(), Declined> {
        let is_listed = self.ops.as_ref().is_none_or(|ops| ops.iter().any(|op| node.is(op)));
        let has_kernel = node.op().is_some_and(|op| !op.is_opaque() && op.control().is_none());
        if is_listed && has_kernel { Ok(()) } else { Err(Declined::because("the simulator does not have this op")) }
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
        Ok(artifact::embed(&Program::new(rewriter.finish(region.graph())?)?)?)
    }
}

impl Loader for Simulator {
    fn name(&self) -> &str {
        &self.name
    }

    fn load(&self, delegate: &Delegate) -> Result<Box<dyn Executable>, BackendError> {
        let module = Runtime::new().load(&artifact::extract(&delegate.compiled)?)?;
        Ok(Box::new(Loaded { simulator: self.clone(), module, symbols: delegate.symbols.clone() }))
    }
}

struct Loaded {
    simulator: Simulator,
    module: Module,
    symbols: Vec<Symbol>,
}

impl Executable for Loaded {
    fn prepare(&self, sizes: &Sizes, _: usize) -> Result<Box<dyn Prepared>, BackendError> {
        let size = |symbol: &Symbol| Tensor::from_values(DType::I64, &[], &[sizes.eval(&symbol.clone().into())?]);
        let sizes = self.symbols.iter().map(size).collect::<Result<_, _>>()?;
        Ok(Box::new(Device { simulator: self.simulator.clone(), session: self.module.session()?, sizes }))
    }
}

struct Device {
    simulator: Simulator,
    session: Session,
    sizes: Vec<Tensor>,
}

impl Prepared for Device {
    fn run(
        &mut self,
        inputs: &[TensorRef<'_>],
        outputs: &mut [TensorMut<'_>],
        _: Context<'_>,
    ) -> Result<(), BackendError> {
        let uploaded = inputs.iter().map(|input| Tensor::copy_of(*input)).collect::<Result<Vec<_>, _>>()?;
        let operands = self.sizes.iter().chain(&uploaded).map(Tensor::as_ref).collect::<Result<Vec<_>, _>>()?;
        outputs
            .iter_mut()
            .zip(self.session.run(&operands)?.iter())
            .for_each(|(output, result)| output.bytes.copy_from_slice(result.bytes));

        let sizes = inputs.iter().map(|input| input.bytes.len()).chain(outputs.iter().map(|output| output.bytes.len()));
        let mut transfers = self.simulator.transfers.lock().unwrap_or_else(PoisonError::into_inner);
        transfers.uploads += inputs.len() as u64;
        transfers.downloads += outputs.len() as u64;
        transfers.bytes += sizes.sum::<usize>() as u64;
        Ok(())
    }
}
