//! The ops of PT2E's quantizers, in the namespace `quantized_decomposed`.

use super::{CompositeCall, Extremes, Table, Term, along_axis, as_f32, float_dtype, integer_dtype, round};
use crate::{Arg, DType, Dim};

const RANGE: &str = "int quant_min, int quant_max, ScalarType dtype";
const OUT_DTYPE: &str = "*, ScalarType? out_dtype=None";

fn schema(name: &str, parameters: &str) -> String {
    let results = if name.contains("choose") { "(Tensor, Tensor)" } else { "Tensor" };
    format!("quantized_decomposed.{name}(Tensor input, {parameters}) -> {results}")
}

pub(super) fn register(table: &mut Table) {
    let per_tensor = [
        ("default", format!("float scale, int zero_point, {RANGE}")),
        ("tensor", format!("Tensor scale, Tensor zero_point, {RANGE}")),
        ("tensor2", "Tensor scale, Tensor zero_point, Tensor quant_min, Tensor quant_max, ScalarType dtype".into()),
    ];
    for (overload, parameters) in per_tensor {
        table.composite(&schema(&format!("quantize_per_tensor.{overload}"), &parameters), quantize_per_tensor);
        let parameters = format!("{parameters}, {OUT_DTYPE}");
        table.composite(&schema(&format!("dequantize_per_tensor.{overload}"), &parameters), dequantize_per_tensor);
    }

    let parameters = format!("Tensor scales, Tensor zero_points, int axis, {RANGE}");
    table.composite(&schema("quantize_per_channel.default", &parameters), |c| {
        let steps = round(floats(c) * along_axis(c, c.tensor("scales")).reciprocal());
        saturate(c, steps + along_axis(c, c.tensor("zero_points")))
    });
    let parameters = format!("Tensor scales, Tensor? zero_points, int axis, {RANGE}, {OUT_DTYPE}");
    table.composite(&schema("dequantize_per_channel.default", &parameters), |c| {
        dequantize(c, c.input(), |values| along_axis(c, values)).to(float_dtype(c, "out_dtype"))
    });

    let parameters = format!("Tensor scales, Tensor zero_points, {RANGE}");
    table.composite(&schema("quantize_per_token.default", &parameters), |c| {
        quantize_rounding_last(c, c.input(), |values| values)
    });
    table.composite(&schema("dequantize_per_token.default", &format!("{parameters}, ScalarType output_dtype")), |c| {
        dequantize(c, c.input(), |values| values).to(float_dtype(c, "output_dtype"))
    });

    table.composite(&schema("quantize_per_channel_group.default", &format!("{parameters}, int group_size")), |c| {
        quantize_rounding_last(c, in_groups(c), as_column).view(&c.input().shape())
    });
    let parameters = format!("Tensor scales, Tensor? zero_points, {RANGE}, int group_size, ScalarType output_dtype");
    table.composite(&schema("dequantize_per_channel_group.default", &parameters), |c| {
        dequantize(c, in_groups(c), as_column).view(&c.input().shape()).to(float_dtype(c, "output_dtype"))
    });

    let parameters = "int quant_min, int quant_max, float eps, ScalarType dtype";
    table.composite_many(&schema("choose_qparams.tensor", parameters), choose_per_tensor);
    table.composite_many(&schema("choose_qparams_symmetric.tensor", parameters), choose_per_tensor);
    table.composite_many(&schema("choose_qparams_per_token.default", "ScalarType dtype"), |c| {
        let largest = c.input().abs().amax(&[-1], true);
        let largest = if largest.dtype() == DType::F16 { largest.to(DType::F32) } else { largest };
        let scale = largest.at_least(1e-5) / 127;
        vec![scale, c.full(&scale.shape(), 0, scale.dtype())]
    });
    for name in ["choose_qparams_per_token_asymmetric.default", "_choose_qparams_per_token_asymmetric_impl.default"] {
        table.composite_many(&schema(name, "ScalarType dtype"), choose_per_token_asymmetric);
    }
}

/// The input, with 16-bit floats widened.
fn floats<'c>(c: CompositeCall<'c>) -> Term<'c> {
    let x = c.input();
    c.require(x.dtype().is_float(), "only floats can be quantized");
    x.to(x.dtype().arithmetic())
}

/// A number, or the one value of a tensor, in f32.
fn number(c: CompositeCall<'_>, name: &str) -> Arg {
    match c.arg(name) {
        Arg::Value(_) => c.tensor(name).view(&[]).to(DType::F32).into(),
        _ => as_f32(c.float(name)),
    }
}

fn saturate<'c>(c: CompositeCall<'c>, steps: Term<'c>) -> Term<'c> {
    let clamped = match c.arg("quant_min") {
        Arg::Value(_) => steps.at_least(number(c, "quant_min")).at_most(number(c, "quant_max")),
        least => steps.clamp(least, c.arg("quant_max")),
    };
    clamped.to(integer_dtype(c, "dtype"))
}

fn quantize_per_tensor<'c>(c: CompositeCall<'c>) -> Term<'c> {
    // Python takes this reciprocal, so it is an f64.
    let inverse = match c.arg("scale") {
        Arg::Value(_) => c.tensor("scale").view(&[]).to(DType::F64).reciprocal().to(DType::F32).into(),
        _ => as_f32(c.float("scale").recip()),
    };
    saturate(c, round(floats(c) * inverse) + number(c, "zero_point"))
}

fn dequantize_per_tensor<'c>(c: CompositeCall<'c>) -> Term<'c> {
    (c.input().to(float_dtype(c, "out_dtype")) - number(c, "zero_point")) * number(c, "scale")
}

/// Unlike the others, these add the zero point before they round.
fn quantize_rounding_last<'c>(c: CompositeCall<'c>, x: Term<'c>, shaped: impl Fn(Term<'c>) -> Term<'c>) -> Term<'c> {
    saturate(c, round(x * shaped(c.tensor("scales")).reciprocal() + shaped(c.tensor("zero_points"))))
}

fn dequantize<'c>(c: CompositeCall<'c>, integers: Term<'c>, shaped: impl Fn(Term<'c>) -> Term<'c>) -> Term<'c> {
    let scales = shaped(c.tensor("scales"));
    let Some(zero_points) = c.optional("zero_points").map(shaped) else { return integers * scales };
    // A difference that cannot wrap is the same in f32, which backends can fuse.
    let is_exact_in_f32 = integers.dtype().is_8_bit() && matches!(zero_points.dtype(), DType::I32 | DType::I64);
    match is_exact_in_f32 && scales.dtype() == DType::F32 {
        true => (integers.to(DType::F32) - zero_points.to(DType::F32)) * scales,
        false => (integers - zero_points) * scales,
    }
}

/// The input with a row for each group.
fn in_groups<'c>(c: CompositeCall<'c>) -> Term<'c> {
    let x = c.input();
    let size = c.int("group_size");
    if !c.require(size > 0, "a group cannot be empty") {
        return c.failed();
    }
    let size = x.size(-1).at_most(size);
    x.view(&[x.numel().floor_div(&size), size])
}

fn as_column(values: Term<'_>) -> Term<'_> {
    values.view(&[values.numel(), Dim::from(1)])
}

fn choose_per_tensor<'c>(c: CompositeCall<'c>) -> Vec<Term<'c>> {
    let least = c.int("quant_min");
    let greatest = c.int("quant_max");
    c.require(least < greatest, "`quant_min` must be below `quant_max`");
    let steps = greatest as f64 - least as f64;
    let extremes = Extremes::of(c.input().flat(), &[0], true);
    let at_least_eps = |scale: Term<'c>| scale.to(DType::F32).at_least(as_f32(c.float("eps")));
    if c.op().is("quantized_decomposed.choose_qparams_symmetric") {
        let middle = if integer_dtype(c, "dtype") == DType::U8 { 128 } else { 0 };
        let scale = at_least_eps(extremes.symmetric_scale(steps));
        return vec![scale.to(DType::F64), c.full(&scale.shape(), middle, DType::I64)];
    }
    let scale = at_least_eps(extremes.asymmetric_scale(steps));
    vec![scale.to(DType::F64), extremes.zero_point(scale, least, greatest).to(DType::I64)]
}

/// The zero point is anchored at whichever end of the range loses less.
fn choose_per_token_asymmetric<'c>(c: CompositeCall<'c>) -> Vec<Term<'c>> {
    let extremes = Extremes::of(c.input(), &[-1], true);
    let scale = extremes.asymmetric_scale(255.0).at_least(f64::from(f32::EPSILON));
    let low = extremes.low / scale;
    let high = extremes.high / scale;
    let zero_point = ((low - 128) + (high + 127)).gt(0).pick(-low - 128, -high + 127);
    vec![scale.to(DType::F64), round(zero_point.clamp(-128, 127)).to(DType::I64)]
}
