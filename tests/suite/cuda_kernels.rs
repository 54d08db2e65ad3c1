//! The CUDA backend's larger kernels and its use of the libraries, on the stand-in, against the reference kernels.

use depute::ir::{Builder, DType, args};
use depute::{Backends, Program, Tensor};
use depute_tests::layers::floats;
use depute_tests::{assert_close, lower, run};
use fastrand::Rng;

use crate::cuda::{batches, preload, session};
use crate::standin::{StandIn, standin};

const TF32: &str = "cuda:option=tf32=true";

pub struct Sample {
    name: String,
    program: Program,
    inputs: Vec<Tensor>,
}

/// Integer inputs are below `bound`. A symbolic size is its symbol's greatest.
fn sample(text: &str, bound: i64) -> Sample {
    let program: Program = text.parse().unwrap_or_else(|error| panic!("{text}: {error}"));
    let mut random = Rng::with_seed(1);
    let draw = |input: depute::ir::NodeView<'_>| {
        let tensor = input.tensor().unwrap();
        let greatest =
            |dim: &depute::ir::Dim| dim.as_const().unwrap_or_else(|| *dim.as_symbol().unwrap().range().end());
        let shape: Vec<usize> = tensor.shape.iter().map(|dim| greatest(dim) as usize).collect();
        if tensor.dtype.is_float() {
            return floats(&mut random, tensor.dtype, &shape);
        }
        let values: Vec<i64> = (0..shape.iter().product()).map(|_| random.i64(0..bound)).collect();
        Tensor::from_values(tensor.dtype, &shape, &values).unwrap()
    };
    let inputs = program.graph().inputs().map(draw).collect();
    Sample { name: text.to_owned(), program, inputs }
}

impl Sample {
    fn results(&self, backends: &Backends, targets: &[&str]) -> Vec<Tensor> {
        let program = lower(&self.program, targets);
        assert!(targets.is_empty() || program.graph().nodes().all(|node| node.op().is_none()), "{program}");
        let mut session = session(backends, &program);
        run(&mut session, &self.inputs).unwrap_or_else(|error| panic!("{}: {error}", self.name))
    }

    fn check(&self, backends: &Backends) {
        for (actual, expected) in self.results(backends, &["cuda"]).iter().zip(self.results(backends, &[])) {
            assert_close(actual.as_ref().unwrap(), expected.as_ref().unwrap(), &self.name);
        }
    }

    /// The greatest error in the first result, over that result's greatest value.
    fn error(&self, backends: &Backends, target: &str) -> f64 {
        let [actual, expected] =
            [&[target][..], &[]].map(|own| self.results(backends, own)[0].to_vec::<f64>().unwrap());
        let errors = actual.iter().zip(&expected).map(|(a, b)| (a - b).abs());
        errors.max_by(f64::total_cmp).unwrap() / expected.iter().fold(0.0, |most, value| value.abs().max(most))
    }
}

fn sources_of(samples: &[Sample], target: &str) -> Vec<String> {
    batches(samples.iter().map(|sample| lower(&sample.program, &[target])))
}

/// On the backend's own kernels.
fn check_all(standin: &StandIn, samples: &[Sample]) {
    preload(standin, &sources_of(samples, "cuda"));
    samples.iter().for_each(|sample| sample.check(&standin.backends_without_libraries()));
}

fn attention(dtype: &str, [queries, keys, depth, width]: [usize; 4], is_causal: &str) -> Sample {
    let text = format!(
        "%q = input : {dtype}[1, 2, {queries}, {depth}]  %k = input : {dtype}[1, 1, {keys}, {depth}]
         %v = input : {dtype}[1, 1, {keys}, {width}]
         %y = aten.scaled_dot_product_attention.default(%q, %k, %v, None, 0.0, {is_causal}, None, True)  return (%y)"
    );
    sample(&text, 0)
}

fn attentions() -> Vec<Sample> {
    let sizes = [[19, 70, 24, 40], [5, 33, 256, 256], [17, 9, 150, 70], [1, 300, 256, 256], [3, 129, 20, 33]];
    let of_dtype =
        |dtype| sizes.iter().zip(["True", "False"].iter().cycle()).map(move |(own, flag)| attention(dtype, *own, flag));
    ["f32", "f16", "bf16"].into_iter().flat_map(of_dtype).collect()
}

fn convolution(dtype: &str) -> Sample {
    let text = format!(
        "%x = input : {dtype}[2, 10, 9, 7]  %w = input : {dtype}[38, 5, 3, 3]  %b = input : {dtype}[38]
         %c = aten.conv2d.default(%x, %w, %b, [1, 2], [1, 1], [1, 1], 2)  %y = aten.relu.default(%c)  return (%y)"
    );
    sample(&text, 0)
}

/// A linear layer with a bias that starts at `offset`.
fn linear(dtype: &str, [rows, depth, columns]: [usize; 3], offset: usize) -> Sample {
    let text = format!(
        "%x = input : {dtype}[{rows}, {depth}]  %w = input : {dtype}[{columns}, {depth}]
         %all = input : {dtype}[{}]  %b = aten.slice.Tensor(%all, 0, {offset})
         %y = aten.linear.default(%x, %w, %b)  return (%y)",
        columns + offset
    );
    sample(&text, 0)
}

fn products() -> Vec<Sample> {
    let sizes = [[37, 75, 41], [1, 520, 13], [4, 8, 4099]];
    let of_dtype = |dtype| sizes.iter().map(move |own| linear(dtype, *own, 0)).chain([convolution(dtype)]);
    ["f32", "f16", "bf16"].into_iter().flat_map(of_dtype).collect()
}

/// A step of a decoder: a projection, and attention over a cache up to `position`.
fn step(position: i64) -> Sample {
    let mut step = sample(
        "%x = input : f32[1, 1, 1, 16]  %w = input : f32[16, 16]  %cache = input : f32[1, 1, 400, 16]
         %position = input : i64[1, 1]  %numbers = aten.arange.default(400)
         %mask = aten.le.Tensor(%numbers, %position)  %q = aten.linear.default(%x, %w)
         %y = aten.scaled_dot_product_attention.default(%q, %cache, %cache, %mask)  return (%y)",
        1,
    );
    step.inputs[3] = Tensor::from_values(DType::I64, &[1, 1], &[position]).unwrap();
    step
}

/// A linear layer on a weight whose integers are under `bound`, with a scale for each group of 16.
fn quantized_linear(bound: i8, rows: usize) -> Sample {
    let mut random = Rng::with_seed(2);
    let integers: Vec<i64> = (0..9 * 272).map(|_| random.i8(-bound..bound).into()).collect();
    let inputs = vec![floats(&mut random, DType::F32, &[rows, 272])];
    let mut builder = Builder::new();
    let x = builder.input("x", inputs[0].tensor_type());
    let weight = builder.constant("weight", Tensor::from_values(DType::I8, &[9, 272], &integers).unwrap());
    let scales: Vec<f64> = (0..9 * 17).map(|_| random.f64() / f64::from(bound)).collect();
    let scales = builder.constant("scales", Tensor::from_values(DType::F32, &[9, 17], &scales).unwrap());
    let zero_points = builder.constant("zeros", Tensor::from_values(DType::I8, &[9, 17], &integers[..9 * 17]).unwrap());
    let arguments = args![weight, [1, 16], scales, zero_points, DType::I8, -128, 127];
    let weight = builder.call("torchao.dequantize_affine.default", arguments).unwrap();
    let y = builder.call("aten.linear", args![x, weight]).unwrap();
    Sample {
        name: format!("{rows} rows under {bound}"),
        program: Program::new(builder.finish(vec![y])).unwrap(),
        inputs,
    }
}

fn quantized_linears() -> Vec<Sample> {
    [(8, 1), (8, 3), (127, 2), (8, 5)].map(|(bound, rows)| quantized_linear(bound, rows)).into()
}

fn orders() -> Vec<Sample> {
    let both = "%values = getitem(%pair, 0)  %places = getitem(%pair, 1)  return (%values, %places)";
    [
        format!("%x = input : i64[2, 2300]  %pair = aten.sort.default(%x, 1, True)  {both}"),
        format!("size n [1, 700]  %x = input : f32[n, 3]  %pair = aten.sort.default(%x, 0)  {both}"),
        format!("%x = input : i32[5000]  %pair = aten.topk.default(%x, 150)  {both}"),
        format!("%x = input : bf16[2100]  %pair = aten.topk.default(%x, 7, 0, False)  {both}"),
        "%x = input : bf16[3, 40]  %among = input : bf16[300]  %y = aten.isin.Tensor_Tensor(%x, %among)  return (%y)"
            .into(),
        "%x = input : f32[2, 1000]  %y = aten.cumsum.default(%x, 1)  return (%y)".into(),
    ]
    .map(|text| sample(&text, 90))
    .into()
}

fn long_writes() -> Vec<Sample> {
    let start = "%x = input : f32[90, 3]  %index = input : i64[500, 3]  %new = input : f32[500, 3]
        %column = aten.select.int(%index, 1, 0)  %rows = aten.sub.Tensor(%column, 45)";
    [
        "scatter.src(%x, 0, %index, %new)",
        "scatter_add.default(%x, 0, %index, %new)",
        "index_put.default(%x, [%rows], %new)",
        "index_put.default(%x, [%rows], %new, True)",
    ]
    .map(|call| sample(&format!("{start}  %y = aten.{call}  return (%y)"), 90))
    .into()
}

fn loops() -> Vec<Sample> {
    let start = |dtype| format!("%x = input : {dtype}[50, 44]  %y = input : {dtype}[44, 51]");
    let of_dtype = |dtype| {
        [
            "%z = aten.gt.Scalar(%x, 0)",
            "%row = aten.select.int(%x, 0, 3)  %z = aten.mul.Tensor(%x, %row)",
            "%t = aten.t.default(%y)  %part = aten.slice.Tensor(%t, 0, 1)  %z = aten.add.Tensor(%x, %part)",
            "%part = aten.slice.Tensor(%y, 1, 1, 49)  %z = aten.sin.default(%part)",
        ]
        .map(|calls| sample(&format!("{}  {calls}  return (%z)", start(dtype)), 0))
    };
    ["f32", "f16"].into_iter().flat_map(of_dtype).collect()
}

/// A layer of a ResNet at its real size, which needs more registers than a small one. It is only compiled.
fn strided_shortcut() -> Sample {
    sample(
        "%x = input : f32[1, 1024, 14, 14]  %w = input : f32[2048, 1024, 1, 1]  %r = input : f32[1, 2048, 7, 7]
         %c = aten.conv2d.default(%x, %w, None, [2, 2])  %y = aten.add.Tensor(%c, %r)  return (%y)",
        0,
    )
}

/// The kernels of all of these.
pub fn sources() -> Vec<String> {
    let groups = [attentions(), products(), vec![step(0)], quantized_linears(), orders(), long_writes(), loops()];
    let samples: Vec<Sample> = groups.into_iter().flatten().chain([strided_shortcut()]).collect();
    let lowered = samples.iter().flat_map(|sample| ["cuda", TF32].map(|target| lower(&sample.program, &[target])));
    batches(lowered)
}

#[test]
fn attention_in_tiles_and_in_chunks_takes_heads_up_to_256_wide() {
    let Some(standin) = standin() else { return };
    check_all(standin, &attentions());
    assert!(standin.count("mma") > 0);
}

#[test]
fn products_and_convolutions_of_every_float() {
    let Some(standin) = standin() else { return };
    check_all(standin, &products());
    assert!(standin.count("mma") > 0);
}

#[test]
fn a_gpu_before_ampere_needs_no_tensor_cores() {
    let Some(standin) = standin() else { return };
    standin.set("capability", 75);
    check_all(standin, &[convolution("bf16"), attention("f16", [19, 70, 24, 40], "True")]);
    assert_eq!(standin.count("mma"), 0);
}

#[test]
fn f32_is_rounded_for_tensor_cores_only_on_request() {
    let Some(standin) = standin() else { return };
    for sample in [convolution("f32"), attention("f32", [19, 70, 24, 40], "True")] {
        for backends in [standin.backends(), standin.backends_without_libraries()] {
            assert!(sample.error(&backends, "cuda") < 1e-6, "{}", sample.name);
            assert!((1e-5..2e-3).contains(&sample.error(&backends, TF32)), "{}", sample.name);
        }
    }
}

#[test]
fn a_library_is_preferred_and_one_that_refuses_is_replaced_by_a_kernel() {
    let Some(standin) = standin() else { return };
    let unmasked = attention("bf16", [19, 70, 24, 40], "False");
    for (sample, function, refusal, failure) in [
        (linear("f32", [37, 75, 41], 0), "cublasLtMatmul", 15, 13),
        (convolution("f16"), "cudnnBackendExecute", 3000, 5000),
        (unmasked, "cudnnBackendExecute", 3000, 5000),
    ] {
        let backends = standin.backends();
        assert_eq!(standin.counting([function], || sample.check(&backends)), [1], "{}", sample.name);
        for step in ["cublasLtMatmulAlgoGetHeuristic", "cudnnBackendFinalize"] {
            standin.fail(step, 1, refusal);
        }
        assert_eq!(standin.counting([function], || sample.check(&backends)), [0], "{}", sample.name);
        for step in ["cublasLtMatmulAlgoGetHeuristic", "cudnnBackendFinalize"] {
            standin.fail(step, 0, refusal);
        }

        let mut session = session(&backends, &lower(&sample.program, &["cuda"]));
        standin.fail(function, 1, failure);
        assert!(run(&mut session, &sample.inputs).unwrap_err().to_string().contains(function));
        standin.fail(function, 1, refusal);
        let expected = sample.results(&backends, &[]);
        let calls = standin.counting([function], || {
            for _ in 0..3 {
                let actual = run(&mut session, &sample.inputs).unwrap();
                assert_close(actual[0].as_ref().unwrap(), expected[0].as_ref().unwrap(), &sample.name);
            }
        });
        assert_eq!(calls, [1], "{}", sample.name);
    }
}

#[test]
fn cublaslt_gets_its_workspace_and_no_bias_that_is_misaligned() {
    let Some(standin) = standin() else { return };
    let calls = |offset| {
        standin.counting(["cublasLtMatmul"], || linear("f32", [37, 75, 41], offset).check(&standin.backends()))
    };
    assert_eq!([calls(4), calls(1)], [[1], [0]]);
    assert_eq!(standin.count("workspace"), 4 << 20);
    standin.set("capability", 90);
    assert_eq!((calls(0), standin.count("workspace")), ([1], 32 << 20));
}

#[test]
fn a_step_reads_only_the_filled_cache_and_is_one_graph_at_any_position() {
    let Some(standin) = standin() else { return };
    let backends = standin.backends();
    let mut session = session(&backends, &lower(&step(0).program, &["cuda"]));
    for (call, position) in [0, 127, 128, 399, 1000, -1].into_iter().enumerate() {
        let mut step = step(position);
        let expected = step.results(&backends, &[]);
        let mut cache = step.inputs[2].to_vec::<f64>().unwrap();
        cache[(position + 1).min(400) as usize * 16..].fill(f64::NAN);
        step.inputs[2] = Tensor::from_values(DType::F32, &[1, 1, 400, 16], &cache).unwrap();
        let launches = standin.counting(["cuGraphLaunch", "cuLaunchKernel", "cublasLtMatmul"], || {
            let actual = run(&mut session, &step.inputs).unwrap();
            assert_close(actual[0].as_ref().unwrap(), expected[0].as_ref().unwrap(), &format!("at {position}"));
        });
        assert!(call == 0 || launches == [1, 0, 0], "{launches:?}");
    }
}

#[test]
fn few_rows_multiply_int8_and_int4_weights_as_they_are() {
    let Some(standin) = standin() else { return };
    for sample in quantized_linears() {
        let launches = standin.counting(["cuLaunchKernel", "cublasLtMatmul"], || sample.check(&standin.backends()));
        assert_eq!(launches, [1, (sample.inputs[0].shape()[0] > 4).into()], "{}", sample.name);
    }
}

#[test]
fn long_sorts_are_stable_and_long_running_totals_right() {
    standin().into_iter().for_each(|standin| check_all(standin, &orders()));
}

#[test]
fn many_writes_to_one_place_keep_their_order() {
    standin().into_iter().for_each(|standin| check_all(standin, &long_writes()));
}

#[test]
fn loops_load_vectors_where_they_are_aligned() {
    assert!(sources_of(&loops()[..1], "cuda")[0].contains("pack_at<4>(b0"));
    standin().into_iter().for_each(|standin| check_all(standin, &loops()));
}
