//! The ops of quantization-aware training, which quantize and dequantize in one step.

use super::{CompositeCall, Table, Term, along_axis, round};
use crate::DType;

const RANGE: &str = "int quant_min, int quant_max";

/// A call's scale and zero point, shaped to broadcast over its input.
type Parameters = for<'c> fn(CompositeCall<'c>) -> [Term<'c>; 2];

pub(super) fn register(table: &mut Table) {
    let numbers = format!("Tensor self, float scale, int zero_point, {RANGE}");
    let tensors = "Tensor self, Tensor scale, Tensor zero_point";
    table.composite(&format!("aten.fake_quantize_per_tensor_affine.default({numbers}) -> Tensor"), |c| {
        with_mask(c, per_tensor)[0]
    });
    table.composite(
        &format!("aten.fake_quantize_per_tensor_affine.tensor_qparams({tensors}, {RANGE}) -> Tensor"),
        |c| with_mask(c, in_tensors)[0],
    );
    table.composite(
        &format!("aten.fake_quantize_per_channel_affine.default({tensors}, int axis, {RANGE}) -> Tensor"),
        |c| with_mask(c, per_channel)[0],
    );
    table.composite_many(
        &format!("aten.fake_quantize_per_tensor_affine_cachemask.default({numbers}) -> (Tensor, Tensor)"),
        |c| with_mask(c, per_tensor).into(),
    );
    let parameters = format!("{tensors}, int axis, {RANGE}");
    table.composite_many(
        &format!("aten.fake_quantize_per_channel_affine_cachemask.default({parameters}) -> (Tensor, Tensor)"),
        |c| with_mask(c, per_channel).into(),
    );
}

fn per_tensor(c: CompositeCall<'_>) -> [Term<'_>; 2] {
    ["scale", "zero_point"].map(|name| c.scalar(c.arg(name), DType::F32))
}

fn in_tensors(c: CompositeCall<'_>) -> [Term<'_>; 2] {
    ["scale", "zero_point"].map(|name| c.tensor(name).view(&[]))
}

fn per_channel(c: CompositeCall<'_>) -> [Term<'_>; 2] {
    if c.tensor("zero_point").dtype().is_float() {
        return [c.unsupported("a zero point that is a float"); 2];
    }
    ["scale", "zero_point"].map(|name| along_axis(c, c.tensor(name)))
}

/// The result, and where it was not clamped.
fn with_mask<'c>(c: CompositeCall<'c>, parameters: Parameters) -> [Term<'c>; 2] {
    let [scale, zero_point] = parameters(c).map(|parameter| parameter.to(DType::F32));
    let x = c.input();
    c.require(x.dtype().is_float(), "only floats can be quantized");
    let steps = round(x.to(x.dtype().arithmetic()) * scale.reciprocal()) + zero_point;
    let clamped = steps.clamp(c.arg("quant_min"), c.arg("quant_max"));
    [((clamped - zero_point) * scale).to(x.dtype()), clamped.eq(steps)]
}
