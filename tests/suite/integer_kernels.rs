//! The CPU's integer kernels, exactly. Every scale is a power of two, so no float arithmetic rounds.

use depute::ir::{Builder, DType, NodeId, args};
use depute::{Program, Tensor};
use depute_tests::layers::{CpuRun, Steps, floats, integers, on_every_cpu};
use depute_tests::{run, session};
use fastrand::Rng;

const INT8: [i64; 2] = [-128, 127];
const INT4: [i64; 2] = [-8, 7];

fn values(tensor: &Tensor) -> Vec<i32> {
    tensor.to_vec::<i64>().unwrap().into_iter().map(|value| value as i32).collect()
}

/// A constant with a scale and a zero point for each run of `group` values.
struct Weight {
    integers: Tensor,
    range: [i64; 2],
    group: usize,
    /// The scales are two to these powers.
    exponents: Vec<i32>,
    zero_points: Vec<i64>,
}

impl Weight {
    fn new(random: &mut Rng, shape: &[usize], range: [i64; 2], group: usize) -> Weight {
        let count = shape.iter().product::<usize>() / group;
        let exponents = (0..count).map(|_| random.i32(0..2)).collect();
        Weight {
            integers: integers(random, DType::I8, shape, range),
            range,
            group,
            exponents,
            zero_points: vec![0; count],
        }
    }

    /// Makes most values small, as trained weights are. AVX2 then multiplies only the large pairs apart.
    fn with_few_large_pairs(mut self, random: &mut Rng) -> Weight {
        let mut values = self.integers.to_vec::<i64>().unwrap();
        for run in values.chunks_mut(12) {
            match random.usize(..150) {
                kind @ 0..4 => run.fill([-128, 127, 64, -65][kind]),
                _ => run.iter_mut().for_each(|value| *value /= 2),
            }
        }
        self.integers = Tensor::from_values(DType::I8, self.integers.shape(), &values).unwrap();
        self
    }

    /// The dequantized values, which are whole numbers.
    fn values(&self) -> Vec<i32> {
        let value =
            |(at, integer)| (integer - self.zero_points[at / self.group] as i32) << self.exponents[at / self.group];
        values(&self.integers).into_iter().enumerate().map(value).collect()
    }

    fn emit(&self, builder: &mut Builder) -> NodeId {
        let shape = self.integers.shape();
        let block = if shape.len() == 2 { vec![1, self.group] } else { [&[1], &shape[1..]].concat() };
        let scales: Vec<i64> = self.exponents.iter().map(|exponent| 1 << exponent).collect();
        let mut vector =
            |dtype, values: &[i64]| builder.constant("v", Tensor::from_values(dtype, &[values.len()], values).unwrap());
        let scales = vector(DType::F32, &scales);
        let zero_points = vector(DType::I8, &self.zero_points);
        let integers = builder.constant("w", self.integers.clone());
        let args = args![integers, block, scales, zero_points, DType::I8, self.range[0], self.range[1]];
        builder.call("torchao.dequantize_affine", args).unwrap()
    }
}

fn unit_steps(random: &mut Rng) -> Steps {
    match random.bool() {
        true => Steps { dtype: DType::U8, scale: 1.0, zero_point: random.i64(0..=255) },
        false => Steps { dtype: DType::I8, scale: 1.0, zero_point: random.i64(-128..=127) },
    }
}

fn assert_sums(runs: &[CpuRun], kernel: &str, sums: &[i32], what: &str) {
    let expected: Vec<f64> = sums.iter().map(|sum| f64::from(*sum as f32)).collect();
    for run in runs {
        assert!(run.count(kernel) > 0, "{what} ran as {:?}", run.kernels);
        assert!(run.outputs[0].to_vec::<f64>().unwrap() == expected, "{what} with {}", run.context);
    }
}

fn check_linear(random: &mut Rng, rows: usize, weight: &Weight, has_float_input: bool) {
    let &[columns, depth] = weight.integers.shape() else { unreachable!() };
    let steps = unit_steps(random);
    let bytes = integers(random, steps.dtype, &[rows, depth], steps.range());
    let left: Vec<i32> = values(&bytes).into_iter().map(|byte| byte - steps.zero_point as i32).collect();
    let as_floats: Vec<f64> = left.iter().map(|value| f64::from(*value)).collect();
    let input =
        if has_float_input { Tensor::from_values(DType::F32, &[rows, depth], &as_floats).unwrap() } else { bytes };

    let mut builder = Builder::new();
    let x = builder.input("x", input.tensor_type());
    let x = if has_float_input { x } else { steps.dequantize(&mut builder, x) };
    let w = weight.emit(&mut builder);
    let y = builder.call("aten.linear", args![x, w]).unwrap();
    let runs = on_every_cpu(&Program::new(builder.finish(vec![y])).unwrap(), "cpu", &[input]);

    let right = weight.values();
    let dot = |at: usize| (0..depth).map(|k| left[at / columns * depth + k] * right[at % columns * depth + k]).sum();
    let sums: Vec<i32> = (0..rows * columns).map(dot).collect();
    let what = format!("{rows}x{depth}x{columns} in groups of {} of {:?}", weight.group, weight.range);
    assert_sums(&runs, "compact_matmul", &sums, &what);
}

#[test]
fn every_tile_height_width_and_ragged_depth_gives_the_i32_sums() {
    let mut random = Rng::with_seed(1);
    for (rows, columns) in (1..=13).chain([37, 80]).zip([70, 1, 7, 16, 17, 33, 48, 49, 64, 65, 81, 130, 9, 300, 24]) {
        for range in [INT8, INT4] {
            let depth = random.usize(1..70);
            let weight = Weight::new(&mut random, &[columns, depth], range, depth);
            check_linear(&mut random, rows, &weight, false);
            check_linear(&mut random, rows, &weight, true);
        }
    }
}

/// AMX takes 16 rows, 16 columns and up to 64 terms at a time, and two of each of the first two together.
#[test]
fn whole_and_ragged_matrix_registers_give_the_i32_sums() {
    let mut random = Rng::with_seed(9);
    for (rows, depth, columns) in
        [(4, 16, 16), (15, 64, 40), (16, 196, 33), (33, 128, 112), (49, 96, 7), (215, 20, 130)]
    {
        let mut weight = Weight::new(&mut random, &[columns, depth], INT8, depth);
        check_linear(&mut random, rows, &weight, false);
        weight.zero_points.fill_with(|| random.i64(-8..8));
        check_linear(&mut random, rows, &weight, false);
    }
}

#[test]
fn a_few_large_pairs_of_weights_do_not_saturate() {
    let mut random = Rng::with_seed(10);
    for (rows, depth, columns) in [(16, 64, 200), (23, 259, 70), (61, 1000, 33), (215, 36, 130)] {
        let weight = Weight::new(&mut random, &[columns, depth], INT8, depth).with_few_large_pairs(&mut random);
        check_linear(&mut random, rows, &weight, false);
    }
}

#[test]
fn sums_beyond_what_f32_holds_are_rounded_once() {
    let mut random = Rng::with_seed(2);
    let mut weight = Weight::new(&mut random, &[3, 9001], [-128, -120], 9001);
    weight.range = INT8;
    check_linear(&mut random, 7, &weight, false);
}

#[test]
fn groups_with_and_without_zero_points_give_the_i32_sums() {
    let mut random = Rng::with_seed(3);
    for (rows, columns, group) in [(1, 70, 32), (2, 16, 8), (5, 33, 16), (7, 130, 4), (40, 49, 32)] {
        for range in [INT8, INT4] {
            let mut weight = Weight::new(&mut random, &[columns, 2 * group], range, group);
            for _ in 0..2 {
                check_linear(&mut random, rows, &weight, false);
                check_linear(&mut random, rows, &weight, true);
                weight.zero_points.fill_with(|| random.i64(-8..8));
            }
        }
    }
}

#[test]
fn values_outside_a_stated_int4_range_are_kept() {
    let mut random = Rng::with_seed(4);
    let mut weight = Weight::new(&mut random, &[5, 32], [-9, 8], 32);
    weight.range = INT4;
    check_linear(&mut random, 3, &weight, false);
}

#[test]
fn random_convolutions_give_the_i32_sums() {
    let mut random = Rng::with_seed(5);
    for case in 0..60 {
        let is_depthwise = case % 2 == 0;
        let groups = if is_depthwise { random.usize(2..80) } else { random.usize(1..3) };
        let [taken, given] = if is_depthwise { [1, 1] } else { [random.usize(2..10), random.usize(1..40)] };
        let mut pair = |range: std::ops::Range<usize>| [random.usize(range.clone()), random.usize(range)];
        let [kernel, stride, dilation, padding, slack] = [1..8, 1..4, 1..3, 0..4, 0..16].map(&mut pair);
        let size = [0, 1].map(|axis| (kernel[axis] - 1) * dilation[axis] + 1 + slack[axis]);
        let count = [0, 1].map(|axis| (slack[axis] + 2 * padding[axis]) / stride[axis] + 1);
        let steps = unit_steps(&mut random);
        let image = integers(&mut random, steps.dtype, &[2, groups * taken, size[0], size[1]], steps.range());
        let taps = kernel[0] * kernel[1];
        let weight = Weight::new(&mut random, &[groups * given, taken, kernel[0], kernel[1]], INT8, taken * taps);
        let weight = if case % 4 == 1 { weight.with_few_large_pairs(&mut random) } else { weight };

        let mut builder = Builder::new();
        let x = builder.input("x", image.tensor_type());
        let x = steps.dequantize(&mut builder, x);
        let w = weight.emit(&mut builder);
        let y = builder.call("aten.conv2d", args![x, w, None::<NodeId>, stride, padding, dilation, groups]).unwrap();
        let runs = on_every_cpu(&Program::new(builder.finish(vec![y])).unwrap(), "cpu", std::slice::from_ref(&image));

        let pixels = values(&image);
        let filter = weight.values();
        let sum = |at: usize| {
            let position = [at / count[1] % count[0], at % count[1]];
            let output = at / count[1] / count[0] % (groups * given);
            let first_channel = (at / count[1] / count[0] / given) * taken;
            let term = |depth: usize| {
                let tap = [depth % taps / kernel[1], depth % kernel[1]];
                let inside = |axis: usize| {
                    let padded = position[axis] * stride[axis] + tap[axis] * dilation[axis];
                    padded.checked_sub(padding[axis]).filter(|own| *own < size[axis])
                };
                let pixel = pixels[((first_channel + depth / taps) * size[0] + inside(0)?) * size[1] + inside(1)?];
                Some((pixel - steps.zero_point as i32) * filter[output * taken * taps + depth])
            };
            (0..taken * taps).filter_map(term).sum()
        };
        let sums: Vec<i32> = (0..2 * groups * given * count[0] * count[1]).map(sum).collect();
        let kernel = if is_depthwise { "integer_depthwise" } else { "compact_convolution" };
        assert_sums(&runs, kernel, &sums, &format!("convolution {case}"));
    }
}

/// Checks that the CPU gives just what the reference kernels do, which round as PyTorch does.
fn assert_as_undelegated(program: &Program, inputs: &[Tensor]) -> Vec<CpuRun> {
    let as_values = |outputs: &[Tensor]| outputs.iter().map(|own| own.to_vec::<f64>().unwrap()).collect::<Vec<_>>();
    let expected = as_values(&run(&mut session(program), inputs).unwrap());
    let runs = on_every_cpu(program, "cpu", inputs);
    runs.iter().for_each(|run| assert!(as_values(&run.outputs) == expected, "{}:\n{program}", run.context));
    runs
}

#[test]
fn a_network_stays_in_integers_and_rounds_ties_as_the_reference_does() {
    let mut random = Rng::with_seed(6);
    for (dtype, channels) in [(DType::I8, 24), (DType::U8, 67)] {
        let middle = if dtype == DType::U8 { 128 } else { 0 };
        let steps = |scale: f64, offset: i64| Steps { dtype, scale, zero_point: middle + offset };
        let image = integers(&mut random, dtype, &[2, channels, 8, 8], [middle - 9, middle + 9]);
        let mut builder = Builder::new();
        let bytes = builder.input("x", image.tensor_type());
        let x = steps(1.0, 1).dequantize(&mut builder, bytes);
        let mut convolve = |builder: &mut Builder, x: NodeId, groups: usize| {
            let shape = [channels, channels / groups, 3, 3];
            let w = Weight::new(&mut random, &shape, [-2, 2], shape[1] * 9).emit(builder);
            builder.call("aten.conv2d", args![x, w, None::<NodeId>, [1], [1], [1], groups]).unwrap()
        };

        let y = convolve(&mut builder, x, 1);
        let y = steps(4.0, -3).round_trip(&mut builder, y);
        let y = builder.call("aten.hardtanh", args![y, 0.0, 200.0]).unwrap();
        let y = steps(4.0, -3).round_trip(&mut builder, y);
        let y = convolve(&mut builder, y, channels);
        let y = steps(8.0, 5).round_trip(&mut builder, y);
        let y = builder.call("aten.add.Tensor", args![y, x]).unwrap();
        let y = builder.call("aten.relu", args![y]).unwrap();
        let last = steps(2.0, -127);
        let y = last.round_trip(&mut builder, y);
        let pooled = builder.call("aten.max_pool2d", args![y, [3], [1], [1]]).unwrap();
        let pooled = last.round_trip(&mut builder, pooled);
        let both = builder.call("aten.cat", args![[pooled, y], 1]).unwrap();
        let both = last.round_trip(&mut builder, both);
        let mean = builder.call("aten.avg_pool2d", args![both, [2]]).unwrap();
        let result = last.quantize(&mut builder, mean);

        for run in assert_as_undelegated(&Program::new(builder.finish(vec![result])).unwrap(), &[image]) {
            // One loop takes the sign off an input in int8, and one quantizes the means.
            assert_eq!(run.count("loop"), 1 + usize::from(dtype == DType::I8), "{:?}", run.kernels);
        }
    }
}

#[test]
fn an_embedding_gives_its_dequantized_rows_and_refuses_a_wrong_index() {
    let mut random = Rng::with_seed(7);
    for (range, depth, group) in [(INT8, 37, 37), (INT4, 21, 21), (INT4, 48, 16), (INT8, 24, 12)] {
        let mut table = Weight::new(&mut random, &[35, depth], range, group);
        table.zero_points.fill_with(|| random.i64(-8..8));
        let indices = integers(&mut random, DType::I64, &[3, 9], [0, 34]);
        let mut builder = Builder::new();
        let x = builder.input("x", indices.tensor_type());
        let w = table.emit(&mut builder);
        let y = builder.call("aten.embedding", args![w, x]).unwrap();
        let program = Program::new(builder.finish(vec![y])).unwrap();
        assert!(assert_as_undelegated(&program, &[indices]).iter().all(|run| run.count("compact_lookup") == 1));

        let beyond = integers(&mut random, DType::I64, &[3, 9], [35, 35]);
        let error = run(&mut session(&depute_tests::lower(&program, &["cpu"])), &[beyond]).unwrap_err();
        assert!(error.to_string().contains("index 35 is out of range"), "{error}");
    }
}

/// `x` as dynamic quantization leaves it. An identity matrix after it makes it a quantized linear's input.
fn quantized_dynamically(builder: &mut Builder, x: NodeId, mapping: &str, block: [usize; 2]) -> NodeId {
    let choice = args![x, mapping, block, DType::I8, -128, 127, None::<f64>, DType::F32, DType::I8];
    let chosen = builder.call("torchao.choose_qparams_affine", choice).unwrap();
    let [scale, zero_point] = [0, 1].map(|index| builder.get_item(chosen, index).unwrap());
    let bytes = builder.call("torchao.quantize_affine", args![x, block, scale, zero_point, DType::I8]).unwrap();
    let x = builder.call("torchao.dequantize_affine", args![bytes, block, scale, zero_point, DType::I8]).unwrap();

    let size = block[1];
    let ones: Vec<i64> = (0..size * size).map(|at| i64::from(at / size == at % size)).collect();
    let integers = Tensor::from_values(DType::I8, &[size, size], &ones).unwrap();
    let identity = Weight { integers, range: INT8, group: size, exponents: vec![0; size], zero_points: vec![0; size] };
    let w = identity.emit(builder);
    builder.call("aten.linear", args![x, w]).unwrap()
}

#[test]
fn dynamic_quantization_chooses_and_rounds_as_the_reference_does() {
    let mut random = Rng::with_seed(8);
    for mapping in ["ASYMMETRIC", "SYMMETRIC"] {
        for block_rows in [1, 250] {
            let input = floats(&mut random, DType::F32, &[250, 83]);
            let mut builder = Builder::new();
            let x = builder.input("x", input.tensor_type());
            let y = quantized_dynamically(&mut builder, x, mapping, [block_rows, 83]);
            // The product notes its extremes for the second choice.
            let y = builder.call("aten.clamp", args![y, -0.3, 2.0]).unwrap();
            let z = quantized_dynamically(&mut builder, y, mapping, [block_rows, 83]);
            let runs = assert_as_undelegated(&Program::new(builder.finish(vec![z])).unwrap(), &[input]);
            assert!(runs.iter().all(|run| run.count("dynamic_quantize") == 2));
        }
    }
}

#[test]
fn a_nan_under_a_dynamic_scale_makes_its_results_nan() {
    let input = Tensor::from_values(DType::F32, &[2, 4], &[1.0, f64::NAN, 2.0, 3.0, 0.0, 0.0, 0.0, 0.0]).unwrap();
    let mut builder = Builder::new();
    let x = builder.input("x", input.tensor_type());
    let y = quantized_dynamically(&mut builder, x, "ASYMMETRIC", [1, 4]);
    for run in on_every_cpu(&Program::new(builder.finish(vec![y])).unwrap(), "cpu", &[input]) {
        let values = run.outputs[0].to_vec::<f64>().unwrap();
        assert!(values[..4].iter().all(|value| value.is_nan()) && values[4..] == [0.0; 4], "{values:?}");
    }
}
