//! Selects the kernel of each quantized linear, convolution and embedding.

use depute_fusion::{EpilogueLoop, FusedOp, Windows};
use depute_ir::ops::{Args, Convolution};
use depute_ir::quantization::{Choice, Granularity, Operand, Parameters, QuantizedOp, Scheme};
use depute_ir::{
    Builder, DType, Dim, Graph, NodeId, NodeView, Result, Rewriter, Tensor, TensorType, Val, args, rewrite,
};
use hashbrown::HashMap;

use super::activations::{ByteScheme, SHIFT, with_other_sign};
use crate::compile::call_fused;
use crate::compile::compact::{CompactWeights, InputScales, IntegerColumns};
use crate::compile::products::{as_one_group, filter_columns};
use crate::fused::{
    CompactConvolutionOp, CompactLookupOp, CompactMatmulOp, DepthwiseOp, DynamicQuantizeOp, InputScheme,
    IntegerDepthwiseOp,
};

/// A longer sum of products of bytes could overflow an i32.
const DEEPEST: usize = 1 << 16;

#[derive(Default)]
struct LayerSelector {
    weights: CompactWeights,
    /// For the integers of a dynamic quantize in the old graph, what stands for them.
    quantized: HashMap<NodeId, ByteInput>,
}

/// A product's input in u8, in the new graph.
#[derive(Clone, Copy)]
struct ByteInput {
    bytes: NodeId,
    scheme: InputScheme,
    scales: InputScales,
}

/// A quantized op of the old graph.
struct Layer<'a> {
    node: NodeView<'a>,
    args: Args<'a>,
    operands: &'a [Operand],
    result: &'a TensorType,
}

pub fn select(graph: &Graph) -> Result<Graph> {
    let found = QuantizedOp::all(graph);
    let by_op: HashMap<NodeId, &QuantizedOp> = found.iter().map(|quantized| (quantized.op, quantized)).collect();
    let mut selector = LayerSelector::default();
    rewrite(graph, |rewriter, node| {
        rewriter.keep(node)?;
        let (Some(quantized), Some(args), Some(result)) = (by_op.get(&node.id()), node.args(), node.tensor()) else {
            return Ok(());
        };
        let layer = Layer { node, args, operands: &quantized.operands, result };
        let fused = match args.op().name() {
            _ if result.dtype.arithmetic() != DType::F32 => None,
            "aten.linear.default" => selector.linear(rewriter, &layer)?,
            "aten.convolution.default" => selector.convolution(rewriter, &layer)?,
            "aten.embedding.default" => selector.embedding(rewriter, &layer)?,
            _ => None,
        };
        fused.inspect(|fused| rewriter.replace(node.id(), *fused));
        Ok(())
    })
}

impl Layer<'_> {
    /// The constant integers of an operand, with their scheme.
    fn weight(&self, position: usize) -> Option<(&Tensor, &Scheme)> {
        let Operand { value, scheme, .. } = &self.operands[position];
        let integers =
            self.node.sibling(*value).node().as_constant().filter(|integers| integers.layout().numel() > 0)?;
        Some((integers, scheme.as_ref()?))
    }

    fn matrix(&self, position: usize) -> Result<Option<IntegerColumns>> {
        match self.weight(position).filter(|(matrix, _)| matrix.shape().len() == 2) {
            Some((matrix, scheme)) => IntegerColumns::new(as_one_group(matrix)?, scheme),
            None => Ok(None),
        }
    }

    /// A tensor argument in the new graph, converted to f32.
    fn floats(&self, rewriter: &mut Rewriter, name: &str) -> Result<NodeId> {
        let operand = rewriter.get(self.args.operand(name)?)?;
        rewriter.builder().cast(operand, DType::F32)
    }

    fn bias(&self, rewriter: &mut Rewriter) -> Result<Option<NodeId>> {
        self.args.has("bias").then(|| self.floats(rewriter, "bias")).transpose()
    }
}

impl LayerSelector {
    fn linear(&mut self, rewriter: &mut Rewriter, layer: &Layer<'_>) -> Result<Option<NodeId>> {
        let Some(columns) = layer.matrix(1)? else { return Ok(None) };
        if layer.args.tensor("bias").is_ok_and(|bias| *bias.shape != [Dim::from(columns.count())]) {
            return Ok(None);
        }
        let bytes = self.byte_input(rewriter, layer, &columns, true)?;
        let matmul = CompactMatmulOp {
            input: bytes.map_or_else(|| layer.floats(rewriter, "input"), |input| Ok(input.bytes))?,
            scheme: bytes.map(|input| input.scheme),
            weight: self.weights.of_integers(rewriter.builder(), &columns, bytes.map(|input| input.scales))?,
            bias: layer.bias(rewriter)?,
            epilogue: EpilogueLoop::default(),
        };
        call_fused(rewriter.builder(), matmul.to_call(), layer.result).map(Some)
    }

    fn convolution(&mut self, rewriter: &mut Rewriter, layer: &Layer<'_>) -> Result<Option<NodeId>> {
        let Convolution { windows, groups, transposed, .. } = Convolution::of(&layer.args)?;
        let Some((filter, scheme)) = layer.weight(1).filter(|_| !transposed) else { return Ok(None) };
        let is_by_column = matches!(scheme.granularity, Granularity::Tensor | Granularity::Channel { axis: 0 });
        let columns = IntegerColumns::new(filter_columns(filter, groups)?, scheme)?;
        let Some(columns) = columns.filter(|_| is_by_column) else { return Ok(None) };
        let is_depthwise = filter.shape()[..2] == [groups, 1] && groups > 1 && windows.len() <= 2;
        if columns.has_zero_points() && !is_depthwise {
            return Ok(None);
        }
        let bytes = self.byte_input(rewriter, layer, &columns, false)?.filter(|_| !columns.has_zero_points());
        let input = bytes.map_or_else(|| layer.floats(rewriter, "input"), |input| Ok(input.bytes))?;
        let bias = layer.bias(rewriter)?;
        let windows = Windows(windows);
        let epilogue = EpilogueLoop::default();
        let call = match bytes {
            Some(ByteInput { scheme, .. }) if is_depthwise => {
                let [words, scales, sums] = columns.as_depthwise(rewriter.builder())?;
                IntegerDepthwiseOp { input, scheme, words, scales, sums, bias, windows, epilogue }.to_call()
            }
            // Such a filter is so small that it can be dequantized in each call.
            None if is_depthwise => {
                let filter = layer.floats(rewriter, "weight")?;
                let by_channel = rewriter.builder().call("aten.view", args![filter, [groups as i64, -1]])?;
                let weight = rewriter.builder().call("aten.permute", args![by_channel, [1, 0]])?;
                DepthwiseOp { input, weight, bias, windows, epilogue }.to_call()
            }
            _ => {
                let weight = self.weights.of_integers(rewriter.builder(), &columns, bytes.map(|input| input.scales))?;
                let scheme = bytes.map(|input| input.scheme);
                CompactConvolutionOp { input, scheme, weight, bias, windows, epilogue }.to_call()
            }
        };
        call_fused(rewriter.builder(), call, layer.result).map(Some)
    }

    fn embedding(&mut self, rewriter: &mut Rewriter, layer: &Layer<'_>) -> Result<Option<NodeId>> {
        let Some(table) = layer.matrix(0)? else { return Ok(None) };
        let index = rewriter.get(layer.args.operand("indices")?)?;
        let builder = rewriter.builder();
        let weight = self.weights.of_integers(builder, &table, None)?;
        let lookup = CompactLookupOp { weight, index, count: table.count().into() };
        let rows = TensorType::new(layer.result.dtype, [layer.args.tensor("indices")?.numel(), table.depth().into()]);
        let rows = call_fused(builder, lookup.to_call(), &rows)?;
        builder.call("aten.view", args![rows, &layer.result.shape[..]]).map(Some)
    }

    /// `None` if the product has to read its input as floats.
    fn byte_input(
        &mut self,
        rewriter: &mut Rewriter,
        layer: &Layer<'_>,
        weight: &IntegerColumns,
        takes_row_scales: bool,
    ) -> Result<Option<ByteInput>> {
        let Operand { value, scheme: Some(scheme), .. } = &layer.operands[0] else { return Ok(None) };
        let scales = match scheme.granularity {
            _ if !scheme.dtype.is_8_bit() || weight.depth() > DEEPEST => return Ok(None),
            Granularity::Tensor => InputScales::One,
            Granularity::Token if takes_row_scales => InputScales::ByRow,
            _ => return Ok(None),
        };
        if let Some(known) = self.quantized.get(value).filter(|_| scheme.choice().is_some()) {
            return Ok(Some(*known));
        }
        let is_f32 =
            |choice: &&Choice| layer.node.sibling(choice.source).tensor().is_some_and(|own| own.dtype == DType::F32);
        if let Some(choice) = scheme.choice().filter(is_f32) {
            let source = rewriter.get(choice.source)?;
            let input = quantize_dynamically(rewriter.builder(), source, scheme, choice, scales)?;
            self.quantized.insert(*value, input);
            return Ok(Some(input));
        }
        let Some(input_scheme) = given_scheme(rewriter, layer.node, scheme)? else { return Ok(None) };
        let integers = rewriter.get(*value)?;
        let bytes = if scheme.dtype == DType::U8 { integers } else { with_other_sign(rewriter.builder(), integers)? };
        Ok(Some(ByteInput { bytes, scheme: input_scheme, scales }))
    }
}

fn shift_of(scheme: &Scheme) -> i64 {
    if scheme.dtype == DType::I8 { SHIFT } else { 0 }
}

fn quantize_dynamically(
    builder: &mut Builder,
    input: NodeId,
    scheme: &Scheme,
    choice: &Choice,
    scales: InputScales,
) -> Result<ByteInput> {
    let shape = builder.node(input).tensor().map(|tensor| tensor.shape.to_vec()).unwrap_or_default();
    let by_rows = scales == InputScales::ByRow;
    let rows = if by_rows { Dim::product(shape.iter().rev().skip(1)) } else { 1.into() };
    let range = [scheme.range.start(), scheme.range.end()].map(|bound| (bound + shift_of(scheme)) as usize);
    let op = DynamicQuantizeOp { input, by_rows, is_symmetric: choice.is_symmetric, range, eps: choice.eps };
    let results =
        [TensorType::new(DType::U8, shape), TensorType::new(DType::F32, [&rows]), TensorType::new(DType::U8, [&rows])];
    let call = op.emit(builder, Val::Tuple(results.into()));
    let bytes = builder.get_item(call, 0)?;
    let scheme = InputScheme { scales: builder.get_item(call, 1)?, zero_points: builder.get_item(call, 2)? };
    Ok(ByteInput { bytes, scheme, scales })
}

/// A scheme whose parameters are constants or other nodes' values, if its zero points are sure to be bytes.
fn given_scheme(rewriter: &mut Rewriter, user: NodeView<'_>, scheme: &Scheme) -> Result<Option<InputScheme>> {
    let number = |builder: &mut Builder, dtype: DType, value: f64| {
        Tensor::from_values(dtype, &[1], &[value]).map(|tensor| builder.constant("scheme", tensor))
    };
    if let Some(ByteScheme { scale, zero_point, .. }) = ByteScheme::of(scheme) {
        let scales = number(rewriter.builder(), DType::F32, scale)?;
        return Ok(Some(InputScheme {
            scales,
            zero_points: number(rewriter.builder(), DType::U8, zero_point as f64)?,
        }));
    }
    let Parameters::Dynamic { scales, zero_points, .. } = scheme.parameters else { return Ok(None) };
    let is_byte = |id: NodeId| {
        let node = user.sibling(id);
        scheme.choice().is_some() || node.tensor().is_some_and(|tensor| tensor.dtype == scheme.dtype)
    };
    if !zero_points.is_none_or(is_byte) {
        return Ok(None);
    }
    let scales = rewriter.get(scales)?;
    let zero_points = zero_points.map(|id| rewriter.get(id)).transpose()?;
    let builder = rewriter.builder();
    let zero_points = match zero_points {
        None => number(builder, DType::U8, shift_of(scheme) as f64)?,
        Some(given) => {
            let floats = builder.cast(given, DType::F32)?;
            let shifted = builder.call("aten.add.Tensor", args![floats, shift_of(scheme)])?;
            builder.cast(shifted, DType::U8)?
        }
    };
    Ok(Some(InputScheme { scales: builder.cast(scales, DType::F32)?, zero_points }))
}
