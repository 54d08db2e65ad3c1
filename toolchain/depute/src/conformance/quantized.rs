//! Quantized ops in the spellings of PyTorch's flows, with odd sizes and zero points that are not zero.

use crate::{Program, Tensor};
use depute_ir::{Arg, Builder, DType, NodeId, Result, TensorType, args};

use super::samples::Dice;

type Recipe = fn(&mut Sample) -> Result<NodeId>;

/// Each is drawn with signed and with unsigned activations.
const RECIPES: [(&str, Recipe); 19] = [
    ("static linear", |sample| sample.static_linear(&[3, 5, 37], true)),
    ("static linear with one weight scale", |sample| sample.static_linear(&[1, 70], false)),
    ("dynamic linear", Sample::dynamic_linear),
    ("convolution", |sample| sample.convolution(19, 1)),
    ("depthwise convolution", |sample| sample.convolution(5, 5)),
    ("convolution with a residual", Sample::residual),
    ("add", Sample::add),
    ("max pool", |sample| sample.pool("aten.max_pool2d")),
    ("average pool", |sample| sample.pool("aten.avg_pool2d")),
    ("strided stem and its pool", Sample::stem),
    ("pointwise convolution", |sample| sample.image_layer(24, 1, 1)),
    ("grouped convolution", |sample| sample.image_layer(6, 3, 2)),
    ("bottleneck block", Sample::bottleneck),
    ("clamp", Sample::clamp),
    ("global average pool", |sample| sample.classifier(false)),
    ("classifier", |sample| sample.classifier(true)),
    ("embedding", Sample::embedding),
    ("int4 weights in groups", |sample| sample.int4_linear(false)),
    ("int4 weights in groups with dynamic tokens", |sample| sample.int4_linear(true)),
];

const IMAGE: [usize; 4] = [2, 5, 9, 7];

/// Each with the name of what it tests.
pub fn all() -> Vec<(&'static str, Program)> {
    let mut samples = Vec::new();
    for (name, recipe) in RECIPES {
        for dtype in [DType::I8, DType::U8] {
            let mut sample = Sample { builder: Builder::new(), dice: Dice::seeded_by(&[name, dtype.name()]), dtype };
            let program = recipe(&mut sample).and_then(|result| Program::new(sample.builder.finish(vec![result])));
            samples.push((name, program.unwrap_or_else(|error| panic!("{error} in the sample `{name}`"))));
        }
    }
    samples
}

struct Sample {
    builder: Builder,
    dice: Dice,
    /// That of the activations.
    dtype: DType,
}

impl Sample {
    fn static_linear(&mut self, shape: &[usize], per_channel: bool) -> Result<NodeId> {
        let x = self.quantized_input(shape)?;
        let weight = self.int8_weight(&[21, shape[shape.len() - 1]], per_channel)?;
        let bias = self.floats(&[21], -0.5, 0.5)?;
        let y = self.builder.call("aten.linear", args![x, weight, bias])?;
        let y = if per_channel { self.builder.call("aten.relu", args![y])? } else { y };
        self.rounded(y, 0.0313)
    }

    fn dynamic_linear(&mut self) -> Result<NodeId> {
        let x = self.input(DType::F32, &[3, 5, 37]);
        let [least, greatest] = self.range();
        let choose = args![x, least, greatest, 2f64.powi(-12), self.dtype];
        let [scale, zero_point] = self.choose("quantized_decomposed.choose_qparams.tensor", choose)?;
        let with = |value: NodeId| args![value, scale, zero_point, least, greatest, self.dtype];
        let integers = self.builder.call("quantized_decomposed.quantize_per_tensor.tensor", with(x))?;
        let x = self.builder.call("quantized_decomposed.dequantize_per_tensor.tensor", with(integers))?;
        let weight = self.int8_weight(&[21, 37], true)?;
        let bias = self.floats(&[21], -0.5, 0.5)?;
        self.builder.call("aten.linear", args![x, weight, bias])
    }

    fn convolution(&mut self, channels: usize, groups: usize) -> Result<NodeId> {
        let x = self.quantized_input(&IMAGE)?;
        let weight = self.int8_weight(&[channels, IMAGE[1] / groups, 3, 3], true)?;
        let bias = self.floats(&[channels], -0.5, 0.5)?;
        let y = self.builder.call("aten.conv2d.default", args![x, weight, bias, [2, 1], [1, 1], [1, 1], groups])?;
        let y = self.builder.call("aten.hardtanh", args![y, -0.5, 2.0])?;
        self.rounded(y, 0.0217)
    }

    fn residual(&mut self) -> Result<NodeId> {
        let x = self.quantized_input(&IMAGE)?;
        let skipped = self.quantized_input(&IMAGE)?;
        let weight = self.int8_weight(&[IMAGE[1], IMAGE[1], 1, 1], true)?;
        let y = self.builder.call("aten.conv2d.default", args![x, weight])?;
        let y = self.builder.call("aten.add.Tensor", args![y, skipped])?;
        let y = self.builder.call("aten.relu", args![y])?;
        self.rounded(y, 0.0217)
    }

    fn add(&mut self) -> Result<NodeId> {
        let [left, right] = [self.quantized_input(&IMAGE)?, self.quantized_input(&IMAGE)?];
        let sum = self.builder.call("aten.add.Tensor", args![left, right])?;
        self.rounded(sum, 0.0291)
    }

    fn pool(&mut self, op: &str) -> Result<NodeId> {
        let x = self.quantized_input(&IMAGE)?;
        let y = self.builder.call(op, args![x, [3, 3], [2, 2], [1, 1]])?;
        self.rounded(y, 0.0173)
    }

    /// A square convolution that keeps the size, or divides it by the stride.
    fn conv(&mut self, x: NodeId, filter: [usize; 4], stride: usize, groups: usize) -> Result<NodeId> {
        let weight = self.int8_weight(&filter, true)?;
        let bias = self.floats(&filter[..1], -0.5, 0.5)?;
        self.builder
            .call("aten.conv2d.default", args![x, weight, bias, [stride; 2], [filter[2] / 2; 2], [1, 1], groups])
    }

    fn rectified(&mut self, x: NodeId) -> Result<NodeId> {
        let positive = self.builder.call("aten.relu", args![x])?;
        self.rounded(positive, 0.0217)
    }

    fn stem(&mut self) -> Result<NodeId> {
        let x = self.quantized_input(&[1, 3, 21, 18])?;
        let y = self.conv(x, [10, 3, 7, 7], 2, 1)?;
        let y = self.rectified(y)?;
        let y = self.builder.call("aten.max_pool2d", args![y, [3, 3], [2, 2], [1, 1]])?;
        self.rounded(y, 0.0217)
    }

    fn image_layer(&mut self, channels: usize, size: usize, groups: usize) -> Result<NodeId> {
        let x = self.quantized_input(&[2, 18, 5, 7])?;
        let y = self.conv(x, [channels, 18 / groups, size, size], 1, groups)?;
        self.rounded(y, 0.0313)
    }

    fn bottleneck(&mut self) -> Result<NodeId> {
        let x = self.quantized_input(&[1, 12, 6, 5])?;
        let y = self.conv(x, [20, 12, 1, 1], 1, 1)?;
        let y = self.rectified(y)?;
        let y = self.conv(y, [20, 1, 3, 3], 1, 20)?;
        let y = self.rectified(y)?;
        let y = self.conv(y, [12, 20, 1, 1], 1, 1)?;
        let y = self.rounded(y, 0.0113)?;
        let sum = self.builder.call("aten.add.Tensor", args![y, x])?;
        self.rectified(sum)
    }

    fn clamp(&mut self) -> Result<NodeId> {
        let x = self.quantized_input(&IMAGE)?;
        let y = self.builder.call("aten.hardtanh", args![x, 0.0, 1.5])?;
        self.rounded(y, 0.0173)
    }

    fn classifier(&mut self, has_head: bool) -> Result<NodeId> {
        let x = self.quantized_input(&[2, 37, 3, 4])?;
        let means = self.builder.call("aten.adaptive_avg_pool2d", args![x, [1, 1]])?;
        let means = self.rounded(means, 0.0091)?;
        if !has_head {
            return Ok(means);
        }
        let rows = self.builder.call("aten.flatten.using_ints", args![means, 1])?;
        let rows = self.rounded(rows, 0.0091)?;
        let weight = self.int8_weight(&[11, 37], true)?;
        let scores = self.builder.call("aten.linear", args![rows, weight])?;
        self.rounded(scores, 0.0131)
    }

    fn embedding(&mut self) -> Result<NodeId> {
        let indices = self.input(DType::I64, &[3, 5]);
        let table =
            if self.dtype == DType::I8 { self.int4_weight(11, 64)? } else { self.int8_weight(&[11, 37], true)? };
        self.builder.call("aten.embedding", args![table, indices])
    }

    fn int4_linear(&mut self, is_dynamic: bool) -> Result<NodeId> {
        let mut x = self.input(DType::F32, &[3, 5, 96]);
        if is_dynamic {
            let [least, greatest] = self.range();
            let token = [1, 1, 96];
            let choose = args![x, "ASYMMETRIC", token, self.dtype, least, greatest];
            let [scale, zero_point] = self.choose("torchao.choose_qparams_affine", choose)?;
            let with = |value: NodeId| args![value, token, scale, zero_point, self.dtype, least, greatest];
            let integers = self.builder.call("torchao.quantize_affine", with(x))?;
            x = self.builder.call("torchao.dequantize_affine", with(integers))?;
        }
        let weight = self.int4_weight(21, 96)?;
        self.builder.call("aten.linear", args![x, weight])
    }

    fn choose(&mut self, op: &str, args: Vec<Arg>) -> Result<[NodeId; 2]> {
        let both = self.builder.call(op, args)?;
        Ok([self.builder.get_item(both, 0)?, self.builder.get_item(both, 1)?])
    }

    fn range(&self) -> [i64; 2] {
        if self.dtype == DType::I8 { [-128, 127] } else { [0, 255] }
    }

    fn input(&mut self, dtype: DType, shape: &[usize]) -> NodeId {
        self.builder.input("x", TensorType::new(dtype, shape.to_vec()))
    }

    /// Inputs lie between -2 and 2, so the largest of them saturate.
    fn quantized_input(&mut self, shape: &[usize]) -> Result<NodeId> {
        let x = self.input(DType::F32, shape);
        let scale = self.dice.pick(&[0.0149, 0.0163, 0.0181]);
        self.rounded(x, scale)
    }

    /// `x` after a static quantize and a dequantize.
    fn rounded(&mut self, x: NodeId, scale: f64) -> Result<NodeId> {
        let [least, greatest] = self.range();
        let zero_point = least + self.dice.pick(&[97, 115, 141]);
        let with = |value: NodeId| args![value, scale, zero_point, least, greatest, self.dtype];
        let integers = self.builder.call("quantized_decomposed.quantize_per_tensor.default", with(x))?;
        self.builder.call("quantized_decomposed.dequantize_per_tensor.default", with(integers))
    }

    fn int8_weight(&mut self, shape: &[usize], per_channel: bool) -> Result<NodeId> {
        let integers = self.integers(shape, -127, 127)?;
        if !per_channel {
            let args = args![integers, 0.0019, 0, -127, 127, DType::I8];
            return self.builder.call("quantized_decomposed.dequantize_per_tensor.default", args);
        }
        let scales = self.floats(&shape[..1], 0.001, 0.003)?;
        let zeros =
            self.builder.constant("zeros", Tensor::from_values(DType::I64, &shape[..1], &vec![0i64; shape[0]])?);
        let args = args![integers, scales, zeros, 0, -127, 127, DType::I8];
        self.builder.call("quantized_decomposed.dequantize_per_channel", args)
    }

    /// Beside unsigned activations it has zero points.
    fn int4_weight(&mut self, rows: usize, columns: usize) -> Result<NodeId> {
        const GROUP: usize = 32;
        let integers = self.integers(&[rows, columns], -8, 7)?;
        let scales = self.floats(&[rows, columns / GROUP], 0.01, 0.03)?;
        let largest_zero_point = if self.dtype == DType::U8 { 3 } else { 0 };
        let zero_points = self.integers(&[rows, columns / GROUP], -largest_zero_point, largest_zero_point)?;
        self.builder
            .call("torchao.dequantize_affine", args![integers, [1, GROUP], scales, zero_points, DType::I8, -8, 7])
    }

    fn integers(&mut self, shape: &[usize], least: i64, greatest: i64) -> Result<NodeId> {
        let choices = Vec::from_iter(least..=greatest);
        let values: Vec<i64> = (0..shape.iter().product()).map(|_| self.dice.pick(&choices)).collect();
        Ok(self.builder.constant("integers", Tensor::from_values(DType::I8, shape, &values)?))
    }

    fn floats(&mut self, shape: &[usize], least: f64, greatest: f64) -> Result<NodeId> {
        Ok(self.builder.constant("floats", self.dice.floats(DType::F32, shape, least..=greatest)?))
    }
}
