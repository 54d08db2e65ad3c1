//! Reads a quantized op as one that XNNPACK computes from integers, or says why it is not.

use std::ops::RangeInclusive;

use depute_ir::quantization::{Granularity, Operand, Parameters, QuantizedOp, Scheme, is_quantize};
use depute_ir::{DType, Graph, NodeId, NodeView, Tensor};

use crate::operation::{self, Operation, Refusal, require};

/// XNNPACK's int4 groups are multiples of this.
const LEAST_GROUP: usize = 32;

/// int8 with one fixed scale and zero point.
#[derive(Clone, Copy)]
pub struct Steps {
    pub scale: f32,
    pub zero_point: i32,
    range: [i64; 2],
}

impl Steps {
    pub fn of(scheme: Option<&Scheme>) -> Result<Steps, Refusal> {
        let scheme = scheme.ok_or("a tensor of it is not quantized")?;
        let (scale, zero_point) = scheme.per_tensor().ok_or("its activations must have one fixed scale")?;
        require(scheme.dtype == DType::I8 && (-128..=127).contains(&zero_point), "its activations must be int8")?;
        require(is_usable(scale as f32), "a scale is not a positive normal number")?;
        Ok(Steps {
            scale: scale as f32,
            zero_point: zero_point as i32,
            range: [*scheme.range.start(), *scheme.range.end()],
        })
    }

    pub fn reads_like(self, other: Steps) -> bool {
        (self.scale, self.zero_point) == (other.scale, other.zero_point)
    }

    /// XNNPACK's integers carry their scale, so they must be read as they were made.
    pub fn check_source(self, integers: NodeView<'_>) -> Result<(), Refusal> {
        let made = Steps::of(Scheme::of(integers).filter(|_| is_quantize(integers)).as_ref());
        require(made.ok().is_none_or(|made| made.reads_like(self)), "its integers were made with another scale")
    }

    /// The floats that its range stands for, unless that is all of int8.
    pub fn bounds(self) -> Option<[f64; 2]> {
        let float = |integer: i64| (integer - i64::from(self.zero_point)) as f64 * f64::from(self.scale);
        (self.range != [-128, 127]).then(|| self.range.map(float))
    }
}

fn is_usable(scale: f32) -> bool {
    scale.is_normal() && scale > 0.0
}

/// Integers with no zero points.
pub struct Weight {
    pub integers: Tensor,
    /// One for all, one for each output channel, or one for each group.
    pub scales: Vec<f32>,
    pub is_int4: bool,
    pub group_size: Option<usize>,
}

pub enum Activations {
    /// The steps of each operand but the weight, and those of the result.
    Static(Vec<(NodeId, Steps)>, Steps),
    /// These floats are quantized row by row in each call.
    Dynamic(NodeId),
    Float,
}

pub struct IntegerOp {
    pub operation: Operation,
    pub activations: Activations,
    pub weight: Option<Weight>,
    pub bias: Option<Vec<f32>>,
    pub clamp: Option<[f64; 2]>,
}

pub fn has_weight(graph: &Graph, op: &QuantizedOp) -> bool {
    op.operands.iter().any(|operand| operand.scheme.is_some() && graph.node(operand.value).as_constant().is_some())
}

impl IntegerOp {
    pub fn of(graph: &Graph, op: &QuantizedOp) -> Result<IntegerOp, Refusal> {
        let node = graph.node(op.op);
        let operation = Operation::of(node, true)?;
        require(node.tensor().is_some_and(|result| result.dtype == DType::F32), "it quantizes only f32")?;
        require(op.residual.is_none(), "it adds no residual to a product")?;
        let clamp = op.activation.as_ref().map(|own| own.clamp.clone().ok_or("it fuses only clamps")).transpose()?;
        let (weight, inputs) = match (&operation, &op.operands[..]) {
            (Operation::Linear { is_transposed: false, .. }, [input, weight]) => {
                (Some(weight_of(graph, weight)?), &[input][..])
            }
            (Operation::Convolution(own), [input, weight]) if own.adjustment.is_none() => {
                (Some(weight_of(graph, weight)?), &[input][..])
            }
            (_, all) => (None, &Vec::from_iter(all)[..]),
        };
        let bias = op.bias.as_ref().map(|bias| bias_of(graph, bias)).transpose()?;
        let is_linear = matches!(operation, Operation::Linear { .. });
        let activations = match (&weight, inputs[0].scheme.as_ref()) {
            (Some(weight), None) => {
                require(
                    is_linear && weight.group_size.is_none(),
                    "only a linear with a scale for each row takes floats",
                )?;
                Activations::Float
            }
            (Some(_), Some(scheme)) if !scheme.is_static() => {
                let choice = scheme.choice().filter(|choice| !choice.is_symmetric && scheme.dtype.size() == 1);
                let is_by_rows = matches!(scheme.granularity, Granularity::Token | Granularity::Tensor);
                let is_full = scheme.range.end() - scheme.range.start() >= 254;
                let choice = choice.filter(|_| is_linear && is_by_rows && is_full);
                Activations::Dynamic(
                    choice.ok_or("it quantizes only a linear's rows dynamically, to asymmetric int8")?.source,
                )
            }
            _ => static_activations(graph, &operation, inputs, op.output.as_ref(), weight.as_ref())?,
        };
        let mut clamp = clamp.map(|bounds| [*bounds.start(), *bounds.end()]);
        match &activations {
            Activations::Static(_, result) => {
                clamp = [clamp, result.bounds()].into_iter().flatten().reduce(intersection)
            }
            _ => require(op.output.is_none(), "it quantizes a result only from static int8")?,
        }
        let can_clamp = weight.is_some() || matches!(operation, Operation::Binary(..) | Operation::Clamp(_));
        require(clamp.is_none_or(|[low, high]| can_clamp && low < high), "it cannot clamp this result")?;
        Ok(IntegerOp { operation, activations, weight, bias, clamp })
    }
}

pub fn intersection(a: [f64; 2], b: [f64; 2]) -> [f64; 2] {
    [a[0].max(b[0]), a[1].min(b[1])]
}

fn static_activations(
    graph: &Graph,
    operation: &Operation,
    operands: &[&Operand],
    result: Option<&Scheme>,
    weight: Option<&Weight>,
) -> Result<Activations, Refusal> {
    let result = Steps::of(result)?;
    let mut inputs = Vec::new();
    for operand in operands {
        let steps = Steps::of(operand.scheme.as_ref())?;
        steps.check_source(graph.node(operand.value))?;
        inputs.push((operand.value, steps));
    }
    let ratios = || inputs.iter().map(|(_, steps)| steps.scale / result.scale);
    let within = |ratio: f32, exponents: RangeInclusive<i32>| {
        (2f32.powi(*exponents.start())..2f32.powi(*exponents.end())).contains(&ratio)
    };
    let scales_fit = match (operation, weight) {
        (_, Some(weight)) => {
            require(!weight.is_int4, "its int4 weights take dynamic int8 or floats")?;
            let factor = inputs[0].1.scale / result.scale;
            weight.scales.iter().all(|scale| within(scale * factor, -32..=8) && is_usable(scale * inputs[0].1.scale))
        }
        (Operation::Binary(make, [operation::Operand::Node(_), operation::Operand::Node(_)]), _) => {
            use crate::schema::{Binary, XNodeUnion};
            match make(Binary { input1_id: 0, input2_id: 0, output_id: 0 }) {
                XNodeUnion::XNNAdd(_) | XNodeUnion::XNNSubtract(_) => ratios().all(|ratio| within(ratio, -10..=8)),
                XNodeUnion::XNNMultiply(_) => within(ratios().product::<f32>() * result.scale, -16..=8),
                _ => false,
            }
        }
        (Operation::GlobalMean, _) => ratios().all(|ratio| within(ratio, -8..=8)),
        (Operation::Clamp(_) | Operation::MaxPool(_) | Operation::Concatenate { .. }, _)
        | (Operation::Reshape | Operation::Permute(_) | Operation::Slice { .. }, _) => {
            inputs.iter().all(|(_, steps)| steps.reads_like(result))
        }
        _ => return Err("it has no such node for integers"),
    };
    require(scales_fit, "its scales are too far apart")?;
    Ok(Activations::Static(inputs, result))
}

fn weight_of(graph: &Graph, operand: &Operand) -> Result<Weight, Refusal> {
    const FORM: Refusal = "its weights must be int8 or int4 constants with no zero points";
    let integers = graph.node(operand.value).node().as_constant().ok_or(FORM)?;
    let scheme = operand.scheme.as_ref().filter(|scheme| scheme.dtype == DType::I8).ok_or(FORM)?;
    let Parameters::Static { scales, zero_points, .. } = &scheme.parameters else { return Err(FORM) };
    let is_zero = |values: &Tensor| values.to_vec::<f64>().is_ok_and(|all| all.iter().all(|value| *value == 0.0));
    require(zero_points.as_ref().is_none_or(is_zero), FORM)?;
    let scales = floats(scales)?;
    require(scales.iter().copied().all(is_usable), "a scale is not a positive normal number")?;
    let is_matrix_of_pairs = matches!(integers.shape(), [_, depth] if depth % 2 == 0);
    let is_int4 = *scheme.range.start() >= -8 && *scheme.range.end() <= 7 && is_matrix_of_pairs;
    let group_size = match scheme.granularity {
        Granularity::Tensor | Granularity::Channel { axis: 0 } => None,
        Granularity::Group { .. } if scales.len() == integers.shape()[0] => None,
        Granularity::Group { size } if is_int4 && size % LEAST_GROUP == 0 => Some(size),
        _ => return Err("its weights have a scale for each output channel, or for int4 groups of 32 or a multiple"),
    };
    Ok(Weight { integers: integers.clone(), scales, is_int4, group_size })
}

fn floats(values: &Tensor) -> Result<Vec<f32>, Refusal> {
    Ok(values
        .to_vec::<f64>()
        .map_err(|_| "its scales or biases have no values")?
        .into_iter()
        .map(|value| value as f32)
        .collect())
}

fn bias_of(graph: &Graph, bias: &Operand) -> Result<Vec<f32>, Refusal> {
    let stored = graph.node(bias.value).node().as_constant().filter(|_| bias.scheme.is_none());
    floats(stored.ok_or("its bias must be a constant of floats")?)
}
