//! The CPU's kernels that do the work of several, against the reference kernels.

use depute::ir::{Builder, DType, NodeId, args};
use depute_tests::layers::{CpuRun, Steps, checked_runs, floats, integers};
use fastrand::Rng;

/// Widens an image, filters each channel and narrows it again. With `steps`, all of it is quantized.
fn inverted_residual(size: [usize; 2], window: [usize; 3], channels: usize, steps: Option<Steps>) -> Vec<CpuRun> {
    let [kernel, stride, padding] = window;
    let mut random = Rng::with_seed(1);
    let image = floats(&mut random, DType::F32, &[2, 2, size[0], size[1]]);
    let mut builder = Builder::new();
    let mut x = builder.input("x", image.tensor_type());
    let layers = [
        ([channels, 2, 1, 1], 1, 0, 1),
        ([channels, 1, kernel, kernel], stride, padding, channels),
        ([2, channels, 1, 1], 1, 0, 1),
    ];
    for (shape, stride, padding, groups) in layers {
        let weight = match steps {
            None => builder.constant("w", floats(&mut random, DType::F32, &shape)),
            Some(steps) => {
                x = steps.round_trip(&mut builder, x);
                let integers = builder.constant("w", integers(&mut random, DType::I8, &shape, [-4, 4]));
                Steps { dtype: DType::I8, scale: 0.25, zero_point: 0 }.dequantize(&mut builder, integers)
            }
        };
        x = builder.call("aten.conv2d", args![x, weight, None::<NodeId>, [stride], [padding], [1], groups]).unwrap();
        x = builder.call("aten.hardtanh", args![x, -5.0, 6.0]).unwrap();
    }
    checked_runs(builder, vec![x], &[image])
}

#[test]
fn a_depthwise_convolution_is_streamed_with_its_neighbours() {
    let steps = Steps { dtype: DType::I8, scale: 0.0625, zero_point: 3 };
    let streamed = [
        inverted_residual([61, 50], [3, 1, 1], 40, None),
        inverted_residual([70, 57], [5, 2, 2], 35, None),
        inverted_residual([70, 57], [1, 3, 2], 35, None),
        inverted_residual([90, 75], [3, 2, 0], 72, Some(steps)),
    ];
    for run in streamed.iter().flatten() {
        assert_eq!(run.count("depthwise"), 0, "{}: {:?}", run.context, run.kernels);
    }
    assert!(inverted_residual([9, 9], [3, 1, 1], 40, None).iter().all(|run| run.count("depthwise") == 1));
}

#[test]
fn products_of_one_input_run_as_one() {
    let mut random = Rng::with_seed(2);
    let input = floats(&mut random, DType::F32, &[210, 40]);
    let mut builder = Builder::new();
    let x = builder.input("x", input.tensor_type());
    let mut linear = |builder: &mut Builder, x: NodeId, shape: [usize; 2]| {
        let weight = builder.constant("w", floats(&mut random, DType::F32, &shape));
        builder.call("aten.linear", args![x, weight]).unwrap()
    };
    let [query, key, value] = [300, 70, 70].map(|columns| linear(&mut builder, x, [columns, 40]));
    let [gate, up] = [0; 2].map(|_| linear(&mut builder, key, [270, 70]));
    let gate = builder.call("aten.silu", args![gate]).unwrap();
    let gated = builder.call("aten.mul.Tensor", args![gate, up]).unwrap();
    for run in checked_runs(builder, vec![query, value, gated], &[input]) {
        assert_eq!(run.count("matmul"), 2, "{:?}", run.kernels);
    }
}

#[test]
fn a_product_that_reads_its_sibling_out_of_step_waits_for_it() {
    let mut random = Rng::with_seed(3);
    let input = floats(&mut random, DType::F32, &[300, 24]);
    let mut builder = Builder::new();
    let x = builder.input("x", input.tensor_type());
    let [first, second] = [0; 2].map(|_| {
        let weight = builder.constant("w", floats(&mut random, DType::F32, &[300, 24]));
        builder.call("aten.linear", args![x, weight]).unwrap()
    });
    let last_row = builder.call("aten.select.int", args![first, 0, -1]).unwrap();
    let sum = builder.call("aten.add.Tensor", args![second, last_row]).unwrap();
    assert!(checked_runs(builder, vec![sum], &[input]).iter().all(|run| run.count("matmul") == 2));
}

#[test]
fn a_rotary_embedding_is_one_kernel_unless_its_halves_are_swapped() {
    let mut random = Rng::with_seed(4);
    for (half, starts, is_rotary) in [(19, [19, 0], true), (32, [32, 0], true), (19, [0, 19], false)] {
        let inputs = [[2, 7, 3, 2 * half], [1, 1, 7, 2 * half], [2, 1, 7, 2 * half]]
            .map(|shape| floats(&mut random, DType::F32, &shape));
        let mut builder = Builder::new();
        let [x, cos, sin] = inputs.each_ref().map(|input| builder.input("x", input.tensor_type()));
        let mut call = |op: &str, args| builder.call(op, args).unwrap();
        let x = call("aten.transpose.int", args![x, 1, 2]);
        let [high, low] = starts.map(|start| call("aten.slice.Tensor", args![x, -1, start, start + half]));
        let negated = call("aten.neg", args![high]);
        let rotated = call("aten.cat", args![[negated, low], -1]);
        let terms = [call("aten.mul.Tensor", args![x, cos]), call("aten.mul.Tensor", args![rotated, sin])];
        let sum = call("aten.add.Tensor", args![terms[0], terms[1]]);
        assert!(checked_runs(builder, vec![sum], &inputs).iter().all(|run| (run.count("rotary") > 0) == is_rotary));
    }
}
