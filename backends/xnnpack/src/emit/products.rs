//! Linears and convolutions, with their weights in the forms that XNNPACK packs from.

use depute_ir::{DType, Dim, NodeId, Storage, Strided, Tensor};
use depute_partitioners::ChannelOrder;

use super::subgraph::{Elements, Value};
use super::{Emitter, Layer, Result, permuted};
use crate::integers::{Activations, IntegerOp, Weight};
use crate::schema::{self, *};
use crate::windows::Convolution;

/// What XNNPACK takes from each stored int4.
const INT4_ZERO_POINT: u8 = 8;

impl Emitter<'_> {
    pub(super) fn linear(
        &mut self,
        layer: &Layer<'_>,
        input: NodeId,
        weight: NodeId,
        bias: Option<NodeId>,
        is_transposed: bool,
    ) -> Result<Value> {
        let input1_id = match layer.integers.map(|own| &own.activations) {
            Some(Activations::Dynamic(floats)) => self.quantized_by_rows(*floats)?,
            _ => self.operand(layer, input)?,
        };
        let stored = self.weights(layer, weight)?;
        let other_way = permuted(&stored, stored.layout(), &[1, 0])?;
        // XNNPACK reads floats either way round, so they are not copied.
        let turns = layer.integers.is_none() && !stored.layout().is_contiguous() && other_way.layout().is_contiguous();
        let flags = if turns != is_transposed { TRANSPOSE_WEIGHTS } else { 0 };
        let [filter_id, bias_id] = self.filter_and_bias(layer, if turns { &other_way } else { &stored }, 0, bias)?;
        // The kernel for floats times integers scales its bias too, so that is added afterwards.
        let adds_later = matches!(layer.integers.map(|own| &own.activations), Some(Activations::Float));
        let (bias_id, later) = if adds_later { (NO_VALUE, bias_id) } else { (bias_id, NO_VALUE) };
        let describe = |output_id| XNNFullyConnected { input1_id, filter_id, bias_id, output_id, flags };
        let make = |output| XNodeUnion::XNNFullyConnected(describe(output));
        let product = self.subgraph.node(&layer.shape(), layer.elements(), layer.clamp(), make);
        Ok(if later == NO_VALUE { product } else { self.binary(layer, XNodeUnion::XNNAdd, [product, later]) })
    }

    fn quantized_by_rows(&mut self, floats: NodeId) -> Result<Value> {
        if let Some(value) = self.by_rows.get(&floats) {
            return Ok(*value);
        }
        let input = self.read(floats, ChannelOrder::First, None, 0)?;
        let value = self.subgraph.unary(XNodeUnion::XNNConvert, input, Elements::ByRows, None);
        self.by_rows.insert(floats, value);
        Ok(value)
    }

    fn weights(&self, layer: &Layer<'_>, weight: NodeId) -> Result<Tensor> {
        let integers = layer.integers.and_then(|own| own.weight.as_ref()).map(|weight| &weight.integers);
        Ok(integers.or(self.graph.node(weight).node().as_constant()).ok_or("a weight is no constant")?.clone())
    }

    pub(super) fn convolution(&mut self, layer: &Layer<'_>, convolution: &Convolution) -> Result<Value> {
        let Convolution { window, groups, adjustment, .. } = *convolution;
        let stored = self.weights(layer, convolution.weight)?.contiguous()?;
        let [rows, columns] = [stored.shape()[0] / groups, stored.shape()[1]];
        let [height, width] = window.kernel.map(|size| size as usize);
        let by_groups =
            Strided { offset: stored.layout().offset, ..Strided::contiguous(&[groups, rows, columns, height, width]) };
        let is_depthwise = adjustment.is_none() && columns == 1 && groups > 1;
        let (make, axes, [inputs, outputs]): (fn(_) -> _, _, _) = match adjustment {
            Some(_) => (XNodeUnion::XNNConvTranspose2d, [0, 2, 3, 4, 1], [rows, columns]),
            None if is_depthwise => (XNodeUnion::XNNDepthwiseConv2d, [2, 3, 4, 0, 1], [1, rows]),
            None => (XNodeUnion::XNNConv2d, [0, 1, 3, 4, 2], [columns, rows]),
        };
        let shape =
            if is_depthwise { [1, height, width, groups * outputs] } else { [groups * outputs, height, width, inputs] };
        let arranged = permuted(&stored, &by_groups, &axes)?.to_storage()?;
        let filter = Tensor::new(stored.dtype(), Strided::contiguous(&shape), arranged)?;
        let [filter_id, bias_id] =
            self.filter_and_bias(layer, &filter, if is_depthwise { 3 } else { 0 }, convolution.bias)?;

        let input = self.operand(layer, convolution.input)?;
        let input1_id = self.subgraph.reshape(input, &with_height(self.subgraph.shape(input)));
        let [adjustment_height, adjustment_width] = adjustment.unwrap_or_default();
        let describe = |output_id| schema::Convolution {
            padding_top: window.before[0],
            padding_right: window.after[1],
            padding_bottom: window.after[0],
            padding_left: window.before[1],
            kernel_height: window.kernel[0],
            kernel_width: window.kernel[1],
            subsampling_height: window.stride[0],
            subsampling_width: window.stride[1],
            dilation_height: window.dilation[0],
            dilation_width: window.dilation[1],
            group_input_channels: inputs as u32,
            group_output_channels: outputs as u32,
            groups: groups as u32,
            adjustment_height,
            adjustment_width,
            input1_id,
            filter_id,
            bias_id,
            output_id,
        };
        let images = with_height(layer.shape());
        let result = self.subgraph.node(&images, layer.elements(), layer.clamp(), |output| make(describe(output)));
        Ok(self.subgraph.reshape(result, &layer.shape()))
    }

    /// `channel_dim` is the filter's dim of output channels.
    fn filter_and_bias(
        &mut self,
        layer: &Layer<'_>,
        filter: &Tensor,
        channel_dim: usize,
        bias: Option<NodeId>,
    ) -> Result<[Value; 2]> {
        let Some(op @ IntegerOp { weight: Some(weight), .. }) = layer.integers else {
            let bias = bias.map(|bias| self.read(bias, ChannelOrder::First, None, 0)).transpose()?;
            return Ok([self.subgraph.constant(filter, layer.elements())?, bias.unwrap_or(NO_VALUE)]);
        };
        let channels = filter.shape()[channel_dim];
        let input_scale =
            if let Activations::Static(inputs, _) = &op.activations { Some(inputs[0].1.scale) } else { None };
        // Only static int8 has kernels for a single scale.
        let is_spread = weight.scales.len() == 1 && input_scale.is_none();
        let scales = if is_spread { vec![weight.scales[0]; channels] } else { weight.scales.clone() };
        let has_one_scale = scales.len() == 1 && input_scale.is_some();
        let filter_id = self.integer_filter(filter, weight, &scales, (!has_one_scale).then_some(channel_dim))?;
        let bias_id = match (&op.bias, input_scale) {
            (None, _) => NO_VALUE,
            (Some(bias), None) => self.subgraph.constant(&tensor_of(DType::F32, bias)?, layer.elements())?,
            (Some(bias), Some(input_scale)) => {
                let scales: Vec<f32> = scales.iter().map(|scale| scale * input_scale).collect();
                let in_steps = bias
                    .iter()
                    .zip(scales.iter().cycle())
                    .map(|(value, scale)| f64::from(value / scale).round_ties_even());
                let in_steps: Vec<f64> = in_steps.map(|steps| steps.clamp(i32::MIN.into(), i32::MAX.into())).collect();
                let bytes = Tensor::from_values(DType::I32, &[channels], &in_steps)?.to_storage()?;
                let datatype = if has_one_scale { Datatype::Int32 } else { Datatype::Int32ByChannel };
                let parameters = self.parameters(&scales, (!has_one_scale).then_some(0))?;
                self.subgraph.quantized(&[channels], bytes, datatype, parameters)?
            }
        };
        Ok([filter_id, bias_id])
    }

    fn integer_filter(
        &mut self,
        filter: &Tensor,
        weight: &Weight,
        scales: &[f32],
        channel_dim: Option<usize>,
    ) -> Result<Value> {
        let bytes = filter.to_storage()?;
        let bytes = if weight.is_int4 { in_pairs(bytes.bytes()?) } else { bytes };
        let (datatype, parameters) = match weight.group_size {
            Some(size) => {
                let by_group = PerChannelGroupQuant {
                    scale: Vec::new(),
                    channel_dim: 0,
                    group_size: size as i32,
                    scale_bf16: (),
                    scale_buffer_idx: self.subgraph.data(tensor_of(DType::BF16, scales)?.to_storage()?)?,
                    num_scales: scales.len() as u32,
                };
                (Datatype::Int4ByGroup, XNNQuantParams::PerChannelGroupQuant(by_group))
            }
            None if weight.is_int4 => (Datatype::Int4ByChannel, self.parameters(scales, channel_dim)?),
            None if channel_dim.is_some() => (Datatype::Int8ByChannel, self.parameters(scales, channel_dim)?),
            None => (Datatype::Int8, self.parameters(scales, None)?),
        };
        self.subgraph.quantized(filter.shape(), bytes, datatype, parameters)
    }

    fn parameters(&mut self, scales: &[f32], channel_dim: Option<usize>) -> Result<XNNQuantParams> {
        let Some(channel_dim) = channel_dim else {
            return Ok(XNNQuantParams::PerTensorQuant(PerTensorQuant { scale: scales[0], zero_point: 0 }));
        };
        Ok(XNNQuantParams::PerChannelQuant(PerChannelQuant {
            scale: Vec::new(),
            channel_dim: channel_dim as i32,
            scale_buffer_idx: self.subgraph.data(tensor_of(DType::F32, scales)?.to_storage()?)?,
            num_scales: scales.len() as u32,
        }))
    }
}

/// A batch of rows, as images of height 1.
fn with_height(mut shape: Vec<Dim>) -> Vec<Dim> {
    if shape.len() == 3 {
        shape.insert(1, 1.into());
    }
    shape
}

fn tensor_of(dtype: DType, values: &[f32]) -> Result<Tensor> {
    Ok(Tensor::from_values(dtype, &[values.len()], &Vec::from_iter(values.iter().copied().map(f64::from)))?)
}

/// Two int4 to a byte, the first in its lower half.
fn in_pairs(integers: &[u8]) -> Storage {
    let stored = |integer: u8| integer.wrapping_add(INT4_ZERO_POINT) & 0xf;
    Storage::new(Vec::from_iter(integers.as_chunks().0.iter().map(|[low, high]| stored(*low) | stored(*high) << 4)))
}
