//! The CPU kernels on each instruction set that this machine has: `cargo bench --bench kernels`.
//!
//! An item is a floating-point operation of the direct algorithm, so `Gitem/s` reads as GFLOP/s.

use depute::cpu::{CpuLoader, InstructionSet};
use depute::ir::{Arg, Builder, DType, NodeId, NodeView, TensorType, args};
use depute::runtime::Runtime;
use depute::{Program, Tensor};
use depute_tests::{lower, reloaded};
use divan::Bencher;
use divan::counter::ItemsCount;

fn sets() -> Vec<&'static str> {
    InstructionSet::available().into_iter().map(InstructionSet::name).collect()
}

fn filled(shape: &[usize]) -> Tensor {
    let values: Vec<f64> = (0..shape.iter().product()).map(|at: usize| (at * 37 % 101) as f64 / 101.0 - 0.5).collect();
    Tensor::from_values(DType::F32, shape, &values).unwrap()
}

/// Times `op` on an input of `shape`, followed by the arguments that `rest` makes.
fn time(
    bencher: Bencher<'_, '_>,
    set: &str,
    op: &str,
    shape: &[usize],
    rest: impl Fn(&mut Builder, NodeId) -> Vec<Arg>,
) {
    let mut builder = Builder::new();
    let x = builder.input("x", TensorType::new(DType::F32, shape.iter().copied()));
    let arguments = [args![x], rest(&mut builder, x)].concat();
    let result = builder.call(op, arguments).unwrap();
    let program = Program::new(builder.finish(vec![result])).unwrap();
    let flops: u64 = program.graph().nodes().map(NodeView::flops).sum();
    let set = InstructionSet::available().into_iter().find(|own| own.name() == set).unwrap();
    let module =
        Runtime::new().with_backend(CpuLoader::with_instructions(set)).load(&reloaded(&lower(&program, &["cpu"])));
    let mut session = module.unwrap().session().unwrap();
    let input = filled(shape);
    let inputs = [input.as_ref().unwrap()];
    session.run(&inputs).unwrap();
    bencher.counter(ItemsCount::new(flops)).bench_local(|| session.run(&inputs).map(drop).unwrap());
}

fn linear(bencher: Bencher<'_, '_>, set: &str, [rows, terms, columns]: [usize; 3]) {
    time(bencher, set, "aten.linear", &[rows, terms], |builder, _| {
        args![builder.constant("w", filled(&[columns, terms]))]
    });
}

fn convolution(bencher: Bencher<'_, '_>, set: &str, filter: [usize; 4], groups: usize) {
    time(bencher, set, "aten.conv2d", &[1, filter[1] * groups, 56, 56], |builder, _| {
        args![builder.constant("w", filled(&filter)), Arg::None, [1, 1], [filter[2] / 2; 2], [1, 1], groups]
    });
}

#[divan::bench(args = sets(), max_time = 0.5)]
fn linear_128_by_768_by_3072(bencher: Bencher<'_, '_>, set: &str) {
    linear(bencher, set, [128, 768, 3072]);
}

#[divan::bench(args = sets(), max_time = 0.5)]
fn linear_of_one_row(bencher: Bencher<'_, '_>, set: &str) {
    linear(bencher, set, [1, 576, 49152]);
}

#[divan::bench(args = sets(), max_time = 0.5)]
fn convolution_1x1(bencher: Bencher<'_, '_>, set: &str) {
    convolution(bencher, set, [256, 64, 1, 1], 1);
}

#[divan::bench(args = sets(), max_time = 0.5)]
fn convolution_3x3(bencher: Bencher<'_, '_>, set: &str) {
    convolution(bencher, set, [64, 64, 3, 3], 1);
}

#[divan::bench(args = sets(), max_time = 0.5)]
fn depthwise_5x5(bencher: Bencher<'_, '_>, set: &str) {
    convolution(bencher, set, [96, 1, 5, 5], 96);
}

#[divan::bench(args = sets(), max_time = 0.5)]
fn attention(bencher: Bencher<'_, '_>, set: &str) {
    time(bencher, set, "aten.scaled_dot_product_attention", &[1, 6, 500, 64], |_, x| args![x, x]);
}

#[divan::bench(args = sets(), max_time = 0.5)]
fn layer_norm(bencher: Bencher<'_, '_>, set: &str) {
    time(bencher, set, "aten.layer_norm", &[128, 768], |_, _| args![[768]]);
}

#[divan::bench(args = sets(), max_time = 0.5)]
fn gelu(bencher: Bencher<'_, '_>, set: &str) {
    time(bencher, set, "aten.gelu", &[128, 768], |_, _| Vec::new());
}

fn main() {
    divan::main();
}
