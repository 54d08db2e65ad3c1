//! Builds small quantized programs, and runs them on each of the CPU's instruction sets.

use depute::cpu::{CpuLoader, InstructionSet};
use depute::ir::{Builder, DType, NodeId, args};
use depute::runtime::Runtime;
use depute::{Program, Tensor};

/// A static scheme for a whole tensor.
#[derive(Clone, Copy, Debug)]
pub struct Steps {
    /// u8 or i8.
    pub dtype: DType,
    /// The size of a step.
    pub scale: f64,
    /// The integer that stands for zero.
    pub zero_point: i64,
}

impl Steps {
    /// The least and the greatest integer.
    pub fn range(self) -> [i64; 2] {
        if self.dtype == DType::U8 { [0, 255] } else { [-128, 127] }
    }

    /// Adds a quantize.
    pub fn quantize(self, builder: &mut Builder, floats: NodeId) -> NodeId {
        self.call(builder, "quantized_decomposed.quantize_per_tensor.default", floats)
    }

    /// Adds a dequantize.
    pub fn dequantize(self, builder: &mut Builder, integers: NodeId) -> NodeId {
        self.call(builder, "quantized_decomposed.dequantize_per_tensor.default", integers)
    }

    /// Adds both, as a quantized model has them between two layers.
    pub fn round_trip(self, builder: &mut Builder, floats: NodeId) -> NodeId {
        let integers = self.quantize(builder, floats);
        self.dequantize(builder, integers)
    }

    fn call(self, builder: &mut Builder, op: &str, operand: NodeId) -> NodeId {
        let [least, greatest] = self.range();
        builder.call(op, args![operand, self.scale, self.zero_point, least, greatest, self.dtype]).unwrap()
    }
}

/// Random integers in a range. Half are at its ends, where a product that saturates shows.
pub fn integers(random: &mut fastrand::Rng, dtype: DType, shape: &[usize], [least, greatest]: [i64; 2]) -> Tensor {
    let value = |_| match random.u8(0..4) {
        0 => least,
        1 => greatest,
        _ => random.i64(least..=greatest),
    };
    Tensor::from_values(dtype, shape, &(0..shape.iter().product()).map(value).collect::<Vec<i64>>()).unwrap()
}

/// Random floats in `-1..1`.
pub fn floats(random: &mut fastrand::Rng, dtype: DType, shape: &[usize]) -> Tensor {
    let values: Vec<f64> = (0..shape.iter().product()).map(|_| 2.0 * random.f64() - 1.0).collect();
    Tensor::from_values(dtype, shape, &values).unwrap()
}

/// One call of a lowered program.
pub struct CpuRun {
    /// The instruction set and the number of threads.
    pub context: String,
    /// What it gave.
    pub outputs: Vec<Tensor>,
    /// The op of each kernel that ran.
    pub kernels: Vec<String>,
}

impl CpuRun {
    /// How many kernels of this op ran.
    pub fn count(&self, op: &str) -> usize {
        self.kernels.iter().filter(|kernel| kernel.contains(op)).count()
    }
}

/// Lowers a program for `target`, and runs it on every instruction set with one thread and with three.
pub fn on_every_cpu(program: &Program, target: &str, inputs: &[Tensor]) -> Vec<CpuRun> {
    let lowered = crate::reloaded(&crate::lower(program, &[target]));
    let mut runs = Vec::new();
    for set in InstructionSet::available() {
        let module = Runtime::new().with_backend(CpuLoader::with_instructions(set)).load(&lowered).unwrap();
        for threads in [1, 3] {
            let mut session = module.session_with_threads(threads).unwrap();
            session.start_profile();
            let outputs = crate::run(&mut session, inputs).unwrap();
            let kernels = session.finish_profile().into_iter().map(|event| event.name.to_string()).collect();
            runs.push(CpuRun { context: format!("{} on {threads} threads", set.name()), outputs, kernels });
        }
    }
    runs
}

/// Runs a graph [`on_every_cpu`], and panics unless each run gives what the reference kernels give.
pub fn checked_runs(builder: Builder, outputs: Vec<NodeId>, inputs: &[Tensor]) -> Vec<CpuRun> {
    let program = Program::new(builder.finish(outputs)).unwrap();
    let expected = crate::run(&mut crate::session(&program), inputs).unwrap();
    let runs = on_every_cpu(&program, "cpu", inputs);
    for run in &runs {
        for (output, expected) in run.outputs.iter().zip(&expected) {
            crate::assert_close(output.as_ref().unwrap(), expected.as_ref().unwrap(), &run.context);
        }
    }
    runs
}
