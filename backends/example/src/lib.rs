//! A plugin for a toy accelerator, which adds, multiplies and rectifies f32 tensors of one shape.

use depute::ir::{Arg, Compiled, DType, Delegate, NodeView, Options, Sizes, TensorMut, TensorRef};
use depute::lower::{Declined, GraphView, PluginError, RegionView, Tags};
use depute::runtime::{BackendError, Context, Executable, Loader, Prepared};
use depute::{Backend, Backends, Partitioner, Program};

/// An instruction is three u32: a position here and two registers. Its result goes in the next free register.
const OPS: [&str; 3] = ["aten.add.Tensor", "aten.mul.Tensor", "aten.relu.default"];
/// The instruction that copies a register to the next output. Inputs arrive in the first registers.
const OUTPUT: usize = 3;

/// Both halves of the backend, and its partitioner.
#[derive(Clone, Copy)]
pub struct Toy;

/// The built-in backends and this one.
pub fn backends() -> Backends {
    Backends::default().with(Toy, Toy)
}

impl Backend for Toy {
    fn name(&self) -> &str {
        "toy"
    }

    fn supports(&self, node: NodeView<'_>) -> Result<(), Declined> {
        let args = node.args().filter(|_| OPS.iter().any(|op| node.is(op)));
        let args = args.ok_or(Declined::because("only add, mul and relu exist"))?;
        let shape = node.tensor().map(|result| &result.shape);
        let is_plain = |input: NodeView<'_>| {
            input.as_constant().is_none()
                && input.tensor().is_some_and(|x| x.dtype == DType::F32 && Some(&x.shape) == shape)
        };
        let has_number = !matches!(args.get("other"), Arg::Value(_) | Arg::None);
        if has_number || args.has("alpha") && args.get("alpha").as_f64() != Some(1.0) || !node.inputs().all(is_plain) {
            return Err(Declined::because("operands must be f32 tensors of one shape, and no weights"));
        }
        Ok(())
    }

    /// With this, `--to toy` and the conformance kit keep to the review below.
    fn own_partitioner(&self, _: &Options) -> Option<Box<dyn Partitioner + '_>> {
        Some(Box::new(Toy))
    }

    fn compile(&self, region: &Program, _: &Options) -> Result<Compiled, PluginError> {
        let graph = region.graph();
        let mut code = Vec::new();
        for node in graph.nodes().filter(|node| !node.is_leaf()) {
            let op = OPS.iter().position(|op| node.is(op)).ok_or("unknown op")?;
            let operands = node.operands();
            code.extend([op, operands[0].index(), operands[operands.len() - 1].index()]);
        }
        code.extend(graph.outputs().iter().flat_map(|output| [OUTPUT, output.index(), output.index()]));
        Ok(Compiled::new(code.into_iter().flat_map(|word| (word as u32).to_le_bytes()).collect(), Vec::new()))
    }
}

impl Partitioner for Toy {
    fn backend(&self) -> &dyn Backend {
        self
    }

    fn partition(&self, graph: GraphView<'_>, tags: &mut Tags) -> Result<(), PluginError> {
        graph.candidates().for_each(|node| tags.claim(node.id()));
        Ok(())
    }

    fn review(&self, region: RegionView<'_>) -> Result<(), Declined> {
        if region.calls().count() > 1 { Ok(()) } else { Err(Declined::because("one op is not worth the transfer")) }
    }
}

impl Loader for Toy {
    fn name(&self) -> &str {
        "toy"
    }

    fn load(&self, delegate: &Delegate) -> Result<Box<dyn Executable>, BackendError> {
        let words = delegate.compiled.blob.as_chunks().0.iter().map(|word| u32::from_le_bytes(*word));
        Ok(Box::new(Code(words.collect())))
    }
}

#[derive(Clone)]
struct Code(Vec<u32>);

impl Executable for Code {
    fn prepare(&self, _: &Sizes, _threads: usize) -> Result<Box<dyn Prepared>, BackendError> {
        Ok(Box::new(self.clone()))
    }
}

impl Prepared for Code {
    fn run(
        &mut self,
        inputs: &[TensorRef<'_>],
        outputs: &mut [TensorMut<'_>],
        _: Context<'_>,
    ) -> Result<(), BackendError> {
        let mut registers: Vec<Vec<f32>> = inputs.iter().map(|input| input.as_slice().to_vec()).collect();
        let mut outputs = outputs.iter_mut();
        for &[op, a, b] in self.0.as_chunks().0 {
            let (a, b) = registers.get(a as usize).zip(registers.get(b as usize)).ok_or("no such register")?;
            let pairs = a.iter().zip(b);
            match op {
                0 => registers.push(pairs.map(|(a, b)| a + b).collect()),
                1 => registers.push(pairs.map(|(a, b)| a * b).collect()),
                2 => registers.push(a.iter().map(|a| if *a < 0.0 { 0.0 } else { *a }).collect()),
                _ => outputs.next().ok_or("no such output")?.as_mut_slice().copy_from_slice(a),
            }
        }
        Ok(())
    }
}
