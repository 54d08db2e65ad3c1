//! The nodes of every operation that has no weights.

use depute_ir::{Dim, Tensor};

use super::subgraph::{Elements, Value};
use super::{Emitter, Layer, Result, axes, in_order};
use crate::integers::intersection;
use crate::operation::{BinaryNode, Operand, Operation};
use crate::schema::*;
use crate::windows::Window;

const MOST_JOINED: usize = 4;

impl Emitter<'_> {
    pub(super) fn layer(&mut self, layer: &Layer<'_>, operation: &Operation) -> Result<Value> {
        match operation {
            Operation::Linear { input, weight, bias, is_transposed } => {
                self.linear(layer, *input, *weight, *bias, *is_transposed)
            }
            Operation::Convolution(convolution) => self.convolution(layer, convolution),
            Operation::Binary(make, [left, right]) => {
                let operands = [self.binary_operand(layer, *left)?, self.binary_operand(layer, *right)?];
                Ok(self.binary(layer, *make, operands))
            }
            Operation::MatMul => {
                let operands = [self.first_operand(layer)?, self.operand(layer, layer.node.operands()[1])?];
                Ok(self.binary(layer, XNodeUnion::XNNBatchMatrixMultiply, operands))
            }
            Operation::Concatenate { axis } => self.concatenate(layer, *axis),
            Operation::Dequantize(steps) => {
                let integers = self.read(layer.node.operands()[0], layer.order, Some(*steps), 0)?;
                Ok(self.subgraph.unary(XNodeUnion::XNNConvert, integers, layer.elements(), None))
            }
            _ => {
                let input = self.first_operand(layer)?;
                self.on_one_operand(layer, operation, input)
            }
        }
    }

    fn on_one_operand(&mut self, layer: &Layer<'_>, operation: &Operation, input_id: Value) -> Result<Value> {
        let shape = layer.shape();
        let elements = layer.elements();
        let stored = self.subgraph.shape(input_id);
        let fixed = |size: &Dim| size.typical() as u32;
        let mut node = |make: &dyn Fn(Value) -> XNodeUnion| self.subgraph.node(&shape, elements, None, make);
        Ok(match operation {
            Operation::Unary(make) => self.subgraph.unary(*make, input_id, elements, None),
            Operation::Softmax => self.subgraph.unary(XNodeUnion::XNNSoftmax, input_id, elements, None),
            Operation::Clamp(own) => {
                let bounds = layer.clamp().map_or(*own, |other| intersection(*own, other));
                self.subgraph.unary(XNodeUnion::XNNClamp, input_id, elements, Some(bounds))
            }
            Operation::SquareRoot => self.square_root(layer, input_id)?,
            Operation::ReciprocalSquareRoot => {
                let operands = [self.filled(layer, &[], 1.0)?, self.square_root(layer, input_id)?];
                self.binary(layer, XNodeUnion::XNNDiv, operands)
            }
            Operation::Cube => {
                let square = self.subgraph.unary(XNodeUnion::XNNSquare, input_id, elements, None);
                self.binary(layer, XNodeUnion::XNNMultiply, [square, input_id])
            }
            Operation::LeakyRelu(slope) => node(&|output_id| {
                XNodeUnion::XNNLeakyReLU(XNNLeakyReLU { negative_slope: *slope as f32, input_id, output_id })
            }),
            Operation::Elu(alpha) => {
                node(&|output_id| XNodeUnion::XNNELU(XNNELU { alpha: *alpha as f32, input_id, output_id }))
            }
            Operation::Quantize(steps) => {
                let floats = self.subgraph.elements(input_id);
                let clamp = |bounds| self.subgraph.unary(XNodeUnion::XNNClamp, input_id, floats, Some(bounds));
                let in_range = steps.bounds().map_or(input_id, clamp);
                self.subgraph.unary(XNodeUnion::XNNConvert, in_range, Elements::Steps(*steps), None)
            }
            Operation::MaxPool(window) => {
                node(&|output| XNodeUnion::XNNMaxPooling2d(pooling(window, input_id, output)))
            }
            Operation::AveragePool(window) => {
                node(&|output| XNodeUnion::XNNAvgPooling2d(pooling(window, input_id, output)))
            }
            Operation::Resize { aligns_corners } => node(&|output_id| {
                let [new_height, new_width] = [1, 2].map(|axis| fixed(&shape[axis]));
                let flags = if *aligns_corners { ALIGN_CORNERS } else { 0 };
                XNodeUnion::XNNStaticResizeBilinear2D(XNNStaticResizeBilinear2D {
                    new_height,
                    new_width,
                    input_id,
                    output_id,
                    flags,
                })
            }),
            Operation::GlobalMean => self.mean_of_images(layer, input_id),
            Operation::Mean { axes, factor } => {
                let [outer, reduced, inner] =
                    [0..axes.start, axes.clone(), axes.end..stored.len()].map(|part| Dim::product(&stored[part]));
                let images = self.subgraph.reshape(input_id, &[outer, 1.into(), reduced, inner]);
                let mean = self.mean_of_images(layer, images);
                if *factor == 1.0 {
                    return Ok(mean);
                }
                let factor = self.binary_operand(layer, Operand::Number(*factor))?;
                self.binary(layer, XNodeUnion::XNNMultiply, [mean, factor])
            }
            Operation::RowSum { factor } => {
                let filter_id = self.filled(layer, &[1, fixed(&stored[stored.len() - 1]) as usize], *factor)?;
                self.subgraph.node(&shape, elements, None, |output_id| {
                    XNodeUnion::XNNFullyConnected(XNNFullyConnected {
                        input1_id: input_id,
                        filter_id,
                        bias_id: NO_VALUE,
                        output_id,
                        flags: 0,
                    })
                })
            }
            Operation::Reshape => self.subgraph.reshape(input_id, &shape),
            Operation::Permute(dims) => self.permute(input_id, layer.order, dims, layer.order),
            Operation::Expand => self.expand(layer, input_id)?,
            Operation::Slice { axis, start } => node(&|output_id| {
                let offset = |own: usize| if own == *axis { *start as u32 } else { 0 };
                let offsets = axes(layer.order, shape.len()).into_iter().map(offset).collect();
                let sizes = shape.iter().map(fixed).collect();
                XNodeUnion::XNNStaticSlice(XNNStaticSlice {
                    num_dims: shape.len() as u32,
                    offsets,
                    sizes,
                    input_id,
                    output_id,
                })
            }),
            Operation::Pad { amounts, value } => node(&|output_id| {
                let side = |end: usize| in_order(amounts, layer.order).iter().map(|pair| pair[end] as u32).collect();
                let pad = XNNStaticConstantPad {
                    pre_paddings: side(0),
                    post_paddings: side(1),
                    padding_value: *value as f32,
                    input_id,
                    output_id,
                };
                XNodeUnion::XNNStaticConstantPad(pad)
            }),
            _ => return Err(format!("{} has more than one operand", layer.node.describe()).into()),
        })
    }

    fn filled(&mut self, layer: &Layer<'_>, shape: &[usize], value: f64) -> Result<Value> {
        let tensor = Tensor::from_values(layer.dtype(), shape, &vec![value; shape.iter().product()])?;
        self.subgraph.constant(&tensor, layer.elements())
    }

    fn binary_operand(&mut self, layer: &Layer<'_>, operand: Operand) -> Result<Value> {
        match operand {
            Operand::Node(id) => self.operand(layer, id),
            Operand::Number(value) => self.filled(layer, &[], value),
        }
    }

    pub(super) fn binary(&mut self, layer: &Layer<'_>, make: BinaryNode, [input1_id, input2_id]: [Value; 2]) -> Value {
        let make = |output_id| make(Binary { input1_id, input2_id, output_id });
        self.subgraph.node(&layer.shape(), layer.elements(), layer.clamp(), make)
    }

    /// A product with ones broadcasts, and changes no value. There is one for each dim that grows, to store few ones.
    fn expand(&mut self, layer: &Layer<'_>, mut value: Value) -> Result<Value> {
        let wanted = layer.shape();
        let mut shape = self.subgraph.shape(value);
        let added = wanted.len() - shape.len();
        shape.splice(..0, vec![Dim::from(1); added]);
        for (axis, size) in wanted.iter().enumerate() {
            if shape[axis] != *size || axis == 0 && added > 0 {
                let mut along = vec![1; wanted.len()];
                along[axis] = size.typical() as usize;
                shape[axis] = size.clone();
                let input2_id = self.filled(layer, &along, 1.0)?;
                let make = |output_id| XNodeUnion::XNNMultiply(Binary { input1_id: value, input2_id, output_id });
                value = self.subgraph.node(&shape, layer.elements(), None, make);
            }
        }
        Ok(value)
    }

    /// XNNPACK's own is wrong near the largest float and NaN at infinity, and its reciprocal one is NaN at zero.
    fn square_root(&mut self, layer: &Layer<'_>, input: Value) -> Result<Value> {
        let floats = layer.elements();
        let [quarter, two] = [self.filled(layer, &[], 0.25)?, self.filled(layer, &[], 2.0)?];
        let finite = self.subgraph.unary(XNodeUnion::XNNClamp, input, floats, Some([-1.0, f32::MAX.into()]));
        let scaled = self.binary(layer, XNodeUnion::XNNMultiply, [finite, quarter]);
        let half_root = self.subgraph.unary(XNodeUnion::XNNSquareRoot, scaled, floats, None);
        let root = self.binary(layer, XNodeUnion::XNNMultiply, [half_root, two]);
        let infinite_part = self.binary(layer, XNodeUnion::XNNSubtract, [input, finite]);
        Ok(self.binary(layer, XNodeUnion::XNNAdd, [root, infinite_part]))
    }

    /// Over the two middle dims of four, with the result in the layer's shape.
    fn mean_of_images(&mut self, layer: &Layer<'_>, input_id: Value) -> Value {
        let mut pooled = self.subgraph.shape(input_id);
        pooled[1..3].fill(1.into());
        let make = |output_id| XNodeUnion::XNNGlobalAvgPooling2d(Unary { input_id, output_id, flags: KEEP_DIMS });
        let mean = self.subgraph.node(&pooled, layer.elements(), None, make);
        self.subgraph.reshape(mean, &layer.shape())
    }

    /// A node joins only a few, so more are joined in rounds.
    fn concatenate(&mut self, layer: &Layer<'_>, axis: usize) -> Result<Value> {
        let mut parts = layer.node.operands().iter().map(|id| self.operand(layer, *id)).collect::<Result<Vec<_>>>()?;
        let mut shape = layer.shape();
        let axis = axes(layer.order, shape.len()).iter().position(|own| *own == axis).unwrap_or(0);
        while parts.len() > 1 {
            let mut join = |few: &[Value]| {
                let make = match few.len() {
                    1 => return few[0],
                    2 => XNodeUnion::XNNConcatenate2,
                    3 => XNodeUnion::XNNConcatenate3,
                    _ => XNodeUnion::XNNConcatenate4,
                };
                shape[axis] = few.iter().fold(0.into(), |sum: Dim, part| sum + &self.subgraph.shape(*part)[axis]);
                let [input1_id, input2_id, input3_id, input4_id] =
                    std::array::from_fn(|at| *few.get(at).unwrap_or(&NO_VALUE));
                let joined = |output_id| Concatenation {
                    axis: axis as u32,
                    input1_id,
                    input2_id,
                    input3_id,
                    input4_id,
                    output_id,
                };
                self.subgraph.node(&shape, layer.elements(), None, |output| make(joined(output)))
            };
            parts = parts.chunks(MOST_JOINED).map(&mut join).collect();
        }
        Ok(parts[0])
    }
}

fn pooling(window: &Window, input_id: Value, output_id: Value) -> Pooling {
    Pooling {
        padding_top: window.before[0],
        padding_right: window.after[1],
        padding_bottom: window.after[0],
        padding_left: window.before[1],
        pooling_height: window.kernel[0],
        pooling_width: window.kernel[1],
        stride_height: window.stride[0],
        stride_width: window.stride[1],
        dilation_height: window.dilation[0],
        dilation_width: window.dilation[1],
        input_id,
        output_id,
    }
}
