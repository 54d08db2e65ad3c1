//! The CPU's options that round a float model's weights, and its products in bf16.

use depute::ir::{Builder, DType, NodeId, TensorType, args};
use depute::{Backends, Program, Target, Tensor};
use depute_tests::layers::{floats, integers, on_every_cpu};
use depute_tests::{lower, run, saved, session};
use fastrand::Rng;

const WORDS: usize = 500;
const WIDTH: usize = 96;

/// An embedding, a convolution with a scale after it, and a head that is tied to the embedding.
fn model(dtype: DType, tokens: usize) -> Program {
    let mut random = Rng::with_seed(1);
    let mut builder = Builder::new();
    let x = builder.input("x", TensorType::new(DType::I64, [1, tokens]));
    let shapes: [&[usize]; 3] = [&[WORDS, WIDTH], &[WIDTH, WIDTH / 32, 3], &[WIDTH, 1]];
    let [table, filter, scale] = shapes.map(|shape| builder.constant("w", floats(&mut random, dtype, shape)));
    let mut call = |op: &str, args| builder.call(op, args).unwrap();
    let rows = call("aten.embedding", args![table, x]);
    let signal = call("aten.transpose.int", args![rows, 1, 2]);
    let filtered = call("aten.conv1d", args![signal, filter, None::<NodeId>, [1], [1], [1], 32]);
    let scaled = call("aten.mul.Tensor", args![filtered, scale]);
    let hidden = call("aten.transpose.int", args![scaled, 1, 2]);
    let logits = call("aten.linear", args![hidden, table]);
    Program::new(builder.finish(vec![logits])).unwrap()
}

fn decibels(signal: &Tensor, noisy: &Tensor) -> f64 {
    let [signal, noisy] = [signal, noisy].map(|tensor| tensor.to_vec::<f64>().unwrap());
    let noise: f64 = signal.iter().zip(&noisy).map(|(exact, own)| (exact - own).powi(2)).sum();
    10.0 * (signal.iter().map(|value| value * value).sum::<f64>() / noise).log10()
}

#[test]
fn each_format_keeps_the_accuracy_of_its_bits() {
    // Rounding evenly spread values to n bits gives 6n dB, and three layers add their noise.
    let formats = [
        (DType::F32, "cpu:option=weights=int8", 41.0..48.0),
        (DType::F16, "cpu:option=weights=INT8", 41.0..48.0),
        (DType::F32, "cpu:option=weights=int4", 19.0..24.0),
        (DType::F32, "cpu:option=precision=bf16", 47.0..56.0),
        (DType::BF16, "cpu", 50.0..f64::MAX),
    ];
    for (dtype, target, expected) in formats {
        for tokens in [1, 45] {
            let program = model(dtype, tokens);
            let inputs = [integers(&mut Rng::with_seed(2), DType::I64, &[1, tokens], [0, WORDS as i64 - 1])];
            let exact = run(&mut session(&program), &inputs).unwrap();
            for run in on_every_cpu(&program, target, &inputs) {
                let ratio = decibels(&exact[0], &run.outputs[0]).min(1e3);
                assert!(expected.contains(&ratio), "{target} of {dtype} with {}: {ratio:.1} dB", run.context);
                assert!(["compact_lookup", "compact_convolution", "compact_matmul"].iter().all(|op| run.count(op) > 0));
            }
        }
    }
}

#[test]
fn a_tied_table_is_stored_once_in_its_bits() {
    let bits = |target: &str| {
        let size = saved(&lower(&model(DType::F32, 1), &[target])).len();
        size as f64 * 8.0 / (WORDS * WIDTH) as f64
    };
    // The scales, the filter and the program come to about three bits for each weight.
    assert!((8.0..12.0).contains(&bits("cpu:option=weights=int8")));
    assert!((4.0..8.0).contains(&bits("cpu:option=weights=int4")));
    assert!((16.0..20.0).contains(&bits("cpu:option=precision=bf16")));
}

#[test]
fn a_weight_that_is_not_finite_stays_in_floats() {
    let mut builder = Builder::new();
    let x = builder.input("x", TensorType::new(DType::F32, [1, 2]));
    let w = builder.constant("w", Tensor::from_values(DType::F32, &[2, 2], &[f64::INFINITY, 1.0, 0.1, 3.0]).unwrap());
    let y = builder.call("aten.linear", args![x, w]).unwrap();
    let ones = Tensor::from_values(DType::F32, &[1, 2], &[1.0; 2]).unwrap();
    for run in on_every_cpu(&Program::new(builder.finish(vec![y])).unwrap(), "cpu:option=weights=int8", &[ones]) {
        assert_eq!(run.outputs[0].to_vec::<f64>().unwrap(), [f64::INFINITY, f64::from(3.1f32)]);
    }
}

#[test]
fn wrong_and_clashing_options_are_refused_by_name() {
    let refusals = [
        ("cpu:option=weights=int3", "`int8` or `int4`, not `int3`"),
        ("cpu:option=precision=f16", "`bf16` or `f32`, not `f16`"),
        ("cpu:option=weight=int8", "no option `weight`"),
        ("cpu:option=weights=int8:option=exact=true", "exclude each other"),
    ];
    for (target, cause) in refusals {
        let partitioner = Target::parse(target).unwrap().partitioner(&Backends::default()).unwrap();
        let error = depute::to_backend(&model(DType::F32, 1), &partitioner).unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
    }
}
