//! How the time of `to_backend` grows with the graph: `cargo bench --bench lowering`.

use std::sync::Arc;

use depute::ir::{Builder, Compiled, DType, NodeView, Options, TensorType, args};
use depute::lower::{Declined, PluginError};
use depute::partitioners::CapabilityPartitioner;
use depute::{Backend, Program};
use depute_tests::{lower, saved};
use divan::Bencher;

/// It compiles nothing, so that only partitioning is timed.
struct AllButSine;

impl Backend for AllButSine {
    fn name(&self) -> &str {
        "all-but-sine"
    }

    fn supports(&self, node: NodeView<'_>) -> Result<(), Declined> {
        if node.is("aten.sin") { Err(Declined::because("no sine")) } else { Ok(()) }
    }

    fn compile(&self, _: &Program, _: &Options) -> Result<Compiled, PluginError> {
        Ok(Compiled::default())
    }
}

/// A chain with skip connections, in which every tenth op is a sine.
fn generated(nodes: usize) -> Program {
    let mut builder = Builder::new();
    let mut values = vec![builder.input("x", TensorType::new(DType::F32, [4, 8]))];
    for index in 1..nodes {
        let last = values[index - 1];
        let earlier = values[index.saturating_sub(2 + index * 7 % 23)];
        let next = match index % 10 {
            0 => builder.call("aten.sin", args![last]),
            3 | 7 => builder.call("aten.relu", args![last]),
            _ => builder.call("aten.add.Tensor", args![last, earlier]),
        };
        values.push(next.unwrap());
    }
    Program::new(builder.finish(vec![values[nodes - 1]])).unwrap()
}

#[divan::bench(args = [100_000, 1_000_000], sample_count = 3)]
fn partition(bencher: Bencher<'_, '_>, nodes: usize) {
    let program = generated(nodes);
    let partitioner = CapabilityPartitioner::new(Arc::new(AllButSine));
    bencher.bench_local(|| depute::to_backend(&program, &partitioner).unwrap());
}

#[divan::bench(args = [1_000, 10_000], sample_count = 5)]
fn compile_for_the_cpu_and_encode(bencher: Bencher<'_, '_>, nodes: usize) {
    let program = generated(nodes);
    bencher.bench_local(|| saved(&lower(&program, &["cpu:except_op=aten.sin"])));
}

fn main() {
    divan::main();
}
