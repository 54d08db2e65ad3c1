//! Reads a quantized op as one of the NPU's layers, or says why it is none. `supports_quantized` and `compile` both
//! use this, so they cannot disagree.

use depute::ir::ops::Args;
use depute::ir::{DType, Graph, NodeId, NodeView, Tensor};
use depute::kit::ChannelOrder;
use depute::quantization::{Granularity, Operand, Parameters, QuantizedOp, Scheme};

use crate::isa::{IMAGE_MEMORY, Image, WEIGHT_MEMORY, Window};

type Result<T> = std::result::Result<T, &'static str>;

const ONE_PIXEL: Window = Window { size: [1, 1], stride: [1, 1], padding: [0, 0], dilation: [1, 1] };

/// An int8 tensor of the graph. Its image has no address yet.
#[derive(Clone, Copy)]
pub struct Value {
    pub node: NodeId,
    pub image: Image,
    pub scale: f64,
}

pub struct Filter<'a> {
    pub weights: &'a Tensor,
    /// One for each output channel, or one for all.
    pub scales: &'a Tensor,
    pub bias: Option<&'a Tensor>,
    pub window: Window,
    pub groups: usize,
}

pub enum Kind<'a> {
    Convolution(Filter<'a>),
    Pool {
        window: Window,
        takes_largest: bool,
    },
    /// An addition, a clamp or, if its order is given, a reshape.
    Sum(Option<ChannelOrder>),
}

pub struct Layer<'a> {
    pub kind: Kind<'a>,
    /// A convolution's second is its residual.
    pub inputs: Vec<Value>,
    pub output: Value,
    /// The least and the greatest integer that it gives.
    pub bounds: [i32; 2],
}

impl<'a> Layer<'a> {
    pub fn of(graph: &'a Graph, op: &'a QuantizedOp) -> Result<Layer<'a>> {
        let node = graph.node(op.op);
        let args = node.args().ok_or("it is no call")?;
        let is_linear = node.is("aten.linear");
        let is_product = is_linear || node.is("aten.conv2d.default") || node.is("aten.convolution");
        let read = |operand: &Operand| value(graph.node(operand.value), operand.scheme.as_ref(), is_linear);
        let images = op.operands.iter().take(if is_product { 1 } else { 2 }).chain(&op.residual);
        let inputs = images.map(read).collect::<Result<Vec<Value>>>()?;
        let output = value(graph.node(op.result), op.output.as_ref(), is_linear)?;
        if inputs.iter().chain([&output]).map(|value| value.image.bytes()).sum::<usize>() > IMAGE_MEMORY {
            return Err("its images do not fit in the SRAM together");
        }

        let mut clamps = Vec::new();
        let size = inputs[0].image.size;
        let is_image = graph.node(inputs[0].node).tensor().is_some_and(|tensor| tensor.rank() == 4);
        let kind = match args.op().family() {
            _ if is_linear => Kind::Convolution(filter(graph, op, ONE_PIXEL, 1)?),
            _ if is_product && is_image && matches!(args.flag("transposed"), Ok(false)) => {
                let size = args.shape("weight").map_err(|_| "its weights' shape varies")?;
                let groups = args.int("groups").map_err(|_| "its groups vary")? as usize;
                Kind::Convolution(filter(graph, op, window(&args, [size[2], size[3]], [1, 1]), groups)?)
            }
            "aten.max_pool2d" if is_image => {
                let size = pair(&args, "kernel_size", [1, 1]);
                Kind::Pool { window: window(&args, size, size), takes_largest: true }
            }
            "aten.adaptive_avg_pool2d" if is_image && output.image.pixels() == 1 => {
                Kind::Pool { window: Window { size, ..ONE_PIXEL }, takes_largest: false }
            }
            "aten.add" if args.get("alpha").as_f64() == Some(1.0) && are_two_alike(node) => Kind::Sum(None),
            "aten.flatten" | "aten.view" | "aten.reshape" => Kind::Sum(Some(ChannelOrder::First)),
            "aten.hardtanh" | "aten.relu" => {
                let bound = |name, default| args.get(name).as_f64().unwrap_or(default);
                clamps.push(bound("min_val", 0.0)..=bound("max_val", f64::INFINITY));
                Kind::Sum(None)
            }
            _ => return Err("it has 2D convolutions, linears, max and global pools, additions and clamps"),
        };
        if let Some(activation) = &op.activation {
            clamps.push(activation.clamp.clone().ok_or("its only activation is a clamp")?);
        }
        let range = &op.output.as_ref().ok_or("its result is not quantized")?.range;
        let steps = |bound: f64| ((bound / output.scale).round_ties_even() + f64::from(output.image.zero_point)) as i32;
        let clamps = clamps.iter().map(|clamp| [steps(*clamp.start()), steps(*clamp.end())]);
        let clamps = clamps.chain([[*range.start() as i32, *range.end() as i32]]);
        let bounds = clamps.fold([i32::MIN, i32::MAX], |bounds, [low, high]| bounds.map(|end| end.max(low).min(high)));
        Ok(Layer { kind, inputs, output, bounds })
    }

    /// The order of channels that it needs, if it cares. A linear's channels are its last dim already.
    pub fn order(&self, node: NodeView<'_>) -> Option<ChannelOrder> {
        match self.kind {
            _ if node.is("aten.linear") => Some(ChannelOrder::First),
            Kind::Sum(order) => order,
            _ => Some(ChannelOrder::Last),
        }
    }
}

/// The shape of a tensor as a batch of images.
pub fn image_of(node: NodeView<'_>, channels_are_last: bool) -> Result<Image> {
    let shape = node.tensor().and_then(|tensor| tensor.static_shape()).ok_or("its sizes must be fixed")?;
    let channel_axis = if channels_are_last || shape.len() < 2 { shape.len().saturating_sub(1) } else { 1 };
    let (batch, rest) = shape.split_at(channel_axis);
    let (channels, pixels) =
        rest.split_first().filter(|_| !shape.contains(&0)).ok_or("it has no dims or no elements")?;
    let size = if let [height, width] = *pixels { [height, width] } else { [1, pixels.iter().product()] };
    Ok(Image { address: 0, batch: batch.iter().product(), channels: *channels, size, zero_point: 0 })
}

fn value(node: NodeView<'_>, scheme: Option<&Scheme>, channels_are_last: bool) -> Result<Value> {
    let scheme = scheme.filter(|scheme| scheme.dtype == DType::I8 && node.as_constant().is_none());
    let (scale, zero_point) =
        scheme.and_then(Scheme::per_tensor).ok_or("its activations are int8 with one fixed scale")?;
    let image = Image { zero_point: zero_point as i32, ..image_of(node, channels_are_last)? };
    Ok(Value { node: node.id(), image, scale })
}

fn are_two_alike(node: NodeView<'_>) -> bool {
    let shape = node.tensor().map(|tensor| &tensor.shape);
    node.inputs().filter(|input| input.tensor().map(|tensor| &tensor.shape) == shape).count() == 2
}

/// PyTorch lets one number stand for both.
fn pair(args: &Args<'_>, name: &str, default: [usize; 2]) -> [usize; 2] {
    match args.ints(name).unwrap_or_default()[..] {
        [both] => [both as usize; 2],
        [height, width] => [height as usize, width as usize],
        _ => default,
    }
}

fn window(args: &Args<'_>, size: [usize; 2], default_stride: [usize; 2]) -> Window {
    let stride = pair(args, "stride", default_stride);
    Window { size, stride, padding: pair(args, "padding", [0, 0]), dilation: pair(args, "dilation", [1, 1]) }
}

fn filter<'a>(graph: &'a Graph, op: &'a QuantizedOp, window: Window, groups: usize) -> Result<Filter<'a>> {
    let stored =
        |operand: &Operand| graph.node(operand.value).node().as_constant().ok_or("its weights must be constants");
    let weights = stored(&op.operands[1])?;
    let scheme = op.operands[1].scheme.as_ref().filter(|scheme| {
        scheme.dtype == DType::I8
            && matches!(scheme.granularity, Granularity::Tensor | Granularity::Channel { axis: 0 })
    });
    let Some(Parameters::Static { scales, zero_points, .. }) = scheme.map(|scheme| &scheme.parameters) else {
        return Err("its weights are int8, with a scale for each output channel or for all");
    };
    if zero_points.iter().any(|values| !values.to_vec::<f64>().is_ok_and(|all| all.iter().all(|value| *value == 0.0))) {
        return Err("its weights have no zero points");
    }
    if weights.shape().len() < 2 || weights.shape()[1..].iter().product::<usize>() > WEIGHT_MEMORY / 4 {
        return Err("one channel's weights would overflow its i32 sums");
    }
    if op.bias.as_ref().is_some_and(|bias| bias.scheme.is_some()) {
        return Err("it takes a float bias");
    }
    Ok(Filter { weights, scales, bias: op.bias.as_ref().map(stored).transpose()?, window, groups })
}
