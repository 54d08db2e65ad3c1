//! Reads a call as something that XNNPACK does, or says why it is not.

use std::ops::Range;

use depute_ir::ops::Args;
use depute_ir::quantization::{Scheme, activation, is_dequantize, is_quantize};
use depute_ir::{Arg, DType, Dim, NodeId, NodeView, TensorType};
use depute_partitioners::ChannelOrder;

use crate::integers::Steps;
use crate::schema::{self, MOST_DIMS, XNodeUnion};
use crate::windows::{Convolution, Window};

pub type Refusal = &'static str;

pub fn require(holds: bool, otherwise: Refusal) -> Result<(), Refusal> {
    if holds { Ok(()) } else { Err(otherwise) }
}

pub type UnaryNode = fn(schema::Unary) -> XNodeUnion;
pub type BinaryNode = fn(schema::Binary) -> XNodeUnion;

#[derive(Clone, Copy)]
pub enum Operand {
    Node(NodeId),
    Number(f64),
}

/// One with no operand of its own reads the call's first.
pub enum Operation {
    Unary(UnaryNode),
    Binary(BinaryNode, [Operand; 2]),
    Cube,
    SquareRoot,
    ReciprocalSquareRoot,
    Clamp([f64; 2]),
    LeakyRelu(f64),
    Elu(f64),
    Softmax,
    Quantize(Steps),
    Dequantize(Steps),
    /// The weight has a row for each result, or a column if it `is_transposed`.
    Linear {
        input: NodeId,
        weight: NodeId,
        bias: Option<NodeId>,
        is_transposed: bool,
    },
    MatMul,
    Convolution(Convolution),
    MaxPool(Window),
    AveragePool(Window),
    Resize {
        aligns_corners: bool,
    },
    /// Over each channel of each image.
    GlobalMean,
    /// Over adjacent dims, and then times a factor.
    Mean {
        axes: Range<usize>,
        factor: f64,
    },
    /// Over the last dim. It is a product with a row of equal weights, for shapes that cannot be reshaped.
    RowSum {
        factor: f64,
    },
    Reshape,
    Permute(Vec<usize>),
    Expand,
    Slice {
        axis: usize,
        start: usize,
    },
    /// What is added before and after each dim.
    Pad {
        amounts: Vec<[usize; 2]>,
        value: f64,
    },
    Concatenate {
        axis: usize,
    },
}

const UNARY: [(&str, UnaryNode); 8] = [
    ("aten._to_copy", XNodeUnion::XNNConvert),
    ("aten.abs", XNodeUnion::XNNAbs),
    ("aten.ceil", XNodeUnion::XNNCeiling),
    ("aten.floor", XNodeUnion::XNNFloor),
    ("aten.hardswish", XNodeUnion::XNNHardswish),
    ("aten.neg", XNodeUnion::XNNNegate),
    ("aten.sigmoid", XNodeUnion::XNNSigmoid),
    ("aten.tanh", XNodeUnion::XNNTanh),
];
const BINARY: [(&str, BinaryNode); 4] = [
    ("aten.add", XNodeUnion::XNNAdd),
    ("aten.sub", XNodeUnion::XNNSubtract),
    ("aten.mul", XNodeUnion::XNNMultiply),
    ("aten.div", XNodeUnion::XNNDiv),
];
/// The nodes that it has and that give wrong numbers.
const FAULTY: [(&str, Refusal); 6] = [
    ("aten.cos", "its cosine is wrong for large angles"),
    ("aten.sin", "its sine is wrong for large angles"),
    ("aten.exp", "its exponential makes zero of NaN"),
    ("aten.log", "its logarithm is finite for infinity and NaN"),
    ("aten.maximum", "its maximum loses NaN"),
    ("aten.minimum", "its minimum loses NaN"),
];
const RESHAPES: [&str; 7] = [
    "aten.view",
    "aten._unsafe_view",
    "aten.reshape",
    "aten.flatten",
    "aten.unflatten",
    "aten.squeeze",
    "aten.unsqueeze",
];
const CONVOLUTIONS: [&str; 5] =
    ["aten.convolution", "aten.conv1d", "aten.conv2d", "aten.conv_transpose1d", "aten.conv_transpose2d"];

/// Expanding and summing a row each store a weight for every element along a dim.
const LONGEST_FILL: i64 = 1 << 20;

const NO_SUCH_NODE: Refusal = "XNNPACK has no such node";
const NOT_FIXED: Refusal = "its arguments must be fixed";
const RESHAPES_ONE: Refusal = "it cannot reshape to more than one size that varies";

/// XNNPACK infers one size of a new shape from the number of elements.
fn can_reshape_to(shape: &[Dim]) -> bool {
    shape.iter().filter(|size| size.as_const().is_none()).count() <= 1
}

fn check_types(node: NodeView<'_>, result: &TensorType) -> Result<(), Refusal> {
    let converts = node.is("aten._to_copy") || is_quantize(node) || is_dequantize(node);
    require(converts || result.dtype.is_float(), "it computes only on floats")?;
    for tensor in node.inputs().filter_map(NodeView::tensor).chain([result]) {
        let is_known = matches!(tensor.dtype, DType::F32 | DType::F16) || converts && tensor.dtype == DType::I8;
        require(is_known, "it has only f32, f16 and quantized int8")?;
        require(converts || tensor.dtype == result.dtype, "its operands must have its result's dtype")?;
        require(tensor.rank() <= MOST_DIMS, "it has at most six dims")?;
        require(!tensor.shape.iter().any(|size| *size == 0), "it has no empty tensors")?;
        require(tensor.shape.iter().all(|size| size.typical() <= u64::from(u32::MAX)), "its sizes have 32 bits")?;
    }
    Ok(())
}

impl Operation {
    /// In a quantized op, a dequantized constant counts as a weight.
    pub fn of(node: NodeView<'_>, is_quantized: bool) -> Result<Operation, Refusal> {
        let args = node.args().filter(|args| !args.op().is_opaque()).ok_or(NO_SUCH_NODE)?;
        let result = node.tensor().ok_or(NO_SUCH_NODE)?;
        let is_weight = |id: NodeId| {
            let own = node.sibling(id);
            let stored = if is_quantized && is_dequantize(own) { own.inputs().next().unwrap_or(own) } else { own };
            stored.as_constant().is_some()
        };
        if is_quantize(node) || is_dequantize(node) {
            return conversion(node, result);
        }
        let operation = match args.op().family() {
            family if RESHAPES.contains(&family) => {
                can_reshape_to(&result.shape).then_some(Operation::Reshape).ok_or(RESHAPES_ONE)
            }
            family if CONVOLUTIONS.contains(&family) => {
                let convolution = Convolution::of(node, &args)?;
                require(
                    is_weight(convolution.weight) && convolution.bias.is_none_or(is_weight),
                    "its weights must be constants",
                )?;
                require(result.rank() == 4 || can_reshape_to(&result.shape), RESHAPES_ONE)?;
                Ok(Operation::Convolution(convolution))
            }
            "aten.linear" | "aten.addmm" | "aten.mm" | "aten.bmm" | "aten.matmul" => product(node, &args, &is_weight),
            "aten.mean" | "aten.sum" | "aten.adaptive_avg_pool2d" | "aten._adaptive_avg_pool2d" => {
                reduction(&args, result)
            }
            "aten.max_pool2d" | "aten.avg_pool2d" | "aten.upsample_bilinear2d" => on_images(node, &args, result),
            "aten.permute" | "aten.transpose" | "aten.expand" | "aten.slice" | "aten.cat" | "aten.constant_pad_nd" => {
                movement(node, &args, result)
            }
            _ => pointwise(node, &args, result),
        }?;
        check_types(node, result)?;
        Ok(operation)
    }

    /// The order in which it needs its images, or `None` if both will do.
    pub fn order(&self, node: NodeView<'_>) -> Option<ChannelOrder> {
        let rank = node.tensor().map_or(0, TensorType::rank);
        let follows = |input: NodeView<'_>| {
            input.as_constant().is_some() || input.tensor().is_some_and(|own| own.rank() == rank || own.rank() == 0)
        };
        match self {
            Operation::Convolution(_) | Operation::MaxPool(_) | Operation::AveragePool(_) => Some(ChannelOrder::Last),
            Operation::Resize { .. } | Operation::GlobalMean => Some(ChannelOrder::Last),
            Operation::Softmax | Operation::Linear { .. } | Operation::MatMul => Some(ChannelOrder::First),
            Operation::Mean { .. } | Operation::RowSum { .. } | Operation::Reshape => Some(ChannelOrder::First),
            Operation::Permute(_) => None,
            _ => (!node.inputs().all(follows)).then_some(ChannelOrder::First),
        }
    }
}

fn conversion(node: NodeView<'_>, result: &TensorType) -> Result<Operation, Refusal> {
    let steps = Steps::of(Scheme::of(node).as_ref())?;
    require(node.operands().len() == 1 || node.inputs().skip(1).all(|input| input.as_constant().is_some()), NOT_FIXED)?;
    let input = node.inputs().next().ok_or(NO_SUCH_NODE)?;
    let floats = if is_quantize(node) { input.tensor() } else { Some(result) };
    require(floats.is_some_and(|own| own.dtype == DType::F32), "it quantizes only f32")?;
    require(result.rank() <= MOST_DIMS && result.numel() != 0, "it has at most six dims, and no empty tensors")?;
    if is_quantize(node) {
        return Ok(Operation::Quantize(steps));
    }
    require(input.as_constant().is_none(), "it would turn a quantized weight into floats")?;
    steps.check_source(input)?;
    Ok(Operation::Dequantize(steps))
}

fn pointwise(node: NodeView<'_>, args: &Args<'_>, result: &TensorType) -> Result<Operation, Refusal> {
    let family = args.op().family();
    if let Some((_, fault)) = FAULTY.iter().find(|(own, _)| *own == family) {
        return Err(fault);
    }
    let number = |name| args.get(name).as_f64().ok_or(NOT_FIXED);
    let operand = |name| match args.get(name) {
        Arg::Value(id) => Ok(Operand::Node(*id)),
        other => {
            let value = other.as_f64().ok_or(NOT_FIXED)?;
            let error = (result.dtype.round(value) - value).abs();
            require(error <= value.abs() / 1024.0 || !value.is_finite(), "a number does not fit its dtype")?;
            Ok::<_, Refusal>(Operand::Number(value))
        }
    };
    if let Some((_, make)) = BINARY.iter().find(|(own, _)| *own == family) {
        require(!args.has("alpha") || number("alpha")? == 1.0, "its alpha must be 1")?;
        require(!args.has("rounding_mode"), "it does not round a quotient")?;
        return Ok(Operation::Binary(*make, [operand("self")?, operand("other")?]));
    }
    require(node.operands().len() == 1 && matches!(args.values()[0], Arg::Value(_)), NO_SUCH_NODE)?;
    if let Some((_, make)) = UNARY.iter().find(|(own, _)| *own == family) {
        let dtypes = [node.inputs().find_map(NodeView::tensor).map(|input| input.dtype), Some(result.dtype)];
        let changes_width = dtypes.contains(&Some(DType::F32)) && dtypes.contains(&Some(DType::F16));
        require(family != "aten._to_copy" || changes_width, "it converts only between f32 and f16")?;
        return Ok(Operation::Unary(*make));
    }
    if let Some(bounds) = activation(node).and_then(|found| found.clamp) {
        require(bounds.start() < bounds.end(), "its bounds must be in order")?;
        return Ok(Operation::Clamp([*bounds.start(), *bounds.end()]));
    }
    let is_finite = |value: &f64| (*value as f32).is_finite();
    match family {
        "aten.gelu" if args.string("approximate") == Some("tanh") => Ok(Operation::Unary(XNodeUnion::XNNApproxGelu)),
        "aten.gelu" => Ok(Operation::Unary(XNodeUnion::XNNGelu)),
        "aten.leaky_relu" => {
            Some(number("negative_slope")?).filter(is_finite).map(Operation::LeakyRelu).ok_or(NOT_FIXED)
        }
        "aten.elu" => {
            let is_plain = number("scale")? == 1.0 && number("input_scale")? == 1.0;
            require(
                is_plain && (number("alpha")? as f32).is_normal() && number("alpha")? > 0.0,
                "it has only a plain ELU",
            )?;
            Ok(Operation::Elu(number("alpha")?))
        }
        "aten.sqrt" | "aten.rsqrt" if result.dtype != DType::F32 => Err("its square root of f16 is wrong at the ends"),
        "aten.sqrt" => Ok(Operation::SquareRoot),
        "aten.rsqrt" => Ok(Operation::ReciprocalSquareRoot),
        "aten.reciprocal" => Ok(Operation::Binary(XNodeUnion::XNNDiv, [Operand::Number(1.0), operand("self")?])),
        "aten.pow" => match args.get("exponent").as_f64() {
            Some(2.0) => Ok(Operation::Unary(XNodeUnion::XNNSquare)),
            Some(3.0) => Ok(Operation::Cube),
            _ => Err("it has only squares and cubes"),
        },
        "aten._softmax" | "aten.softmax" => {
            let is_last = args.axis("dim", result.rank()).is_ok_and(|axis| axis + 1 == result.rank());
            is_last.then_some(Operation::Softmax).ok_or("its softmax is over the last dim")
        }
        _ => Err(NO_SUCH_NODE),
    }
}

fn product(node: NodeView<'_>, args: &Args<'_>, is_weight: &dyn Fn(NodeId) -> bool) -> Result<Operation, Refusal> {
    let (input, weight, bias) = match node.operands()[..] {
        [bias, input, weight] if node.is("aten.addmm") => {
            require(
                ["alpha", "beta"].iter().all(|name| args.get(name).as_f64() == Some(1.0)),
                "its alpha and beta must be 1",
            )?;
            (input, weight, Some(bias))
        }
        [input, weight, bias] => (input, weight, Some(bias)),
        [input, weight] => (input, weight, None),
        _ => return Err(NO_SUCH_NODE),
    };
    let shape = |id: NodeId| node.sibling(id).tensor().map_or(&[][..], |tensor| &tensor.shape);
    let is_transposed = !node.is("aten.linear");
    if is_weight(weight) && shape(weight).len() == 2 && !shape(input).is_empty() {
        let row = &shape(weight)[usize::from(is_transposed)..][..1];
        require(bias.is_none_or(|bias| is_weight(bias) && shape(bias) == row), "its bias must be a constant row")?;
        return Ok(Operation::Linear { input, weight, bias, is_transposed });
    }
    require(is_transposed && bias.is_none(), "its weight must be a constant matrix")?;
    require(shape(input).len() >= 2 && shape(weight).len() >= 2, "it multiplies matrices, not vectors")?;
    Ok(Operation::MatMul)
}

fn reduction(args: &Args<'_>, result: &TensorType) -> Result<Operation, Refusal> {
    let input = args.tensor("self").map_err(|_| NO_SUCH_NODE)?;
    let rank = input.rank();
    require(rank > 0, "it reduces tensors that have dims")?;
    let mut axes = match args.has("output_size") {
        true if args.sizes("output_size").is_ok_and(|sizes| sizes.iter().all(|size| *size == 1)) => {
            vec![rank - 2, rank - 1]
        }
        true => return Err("its adaptive pool gives one element"),
        false => args.reduced_axes("dim", rank).map_err(|_| NOT_FIXED)?,
    };
    axes.sort_unstable();
    let is_sum = args.op().is("aten.sum");
    require(can_reshape_to(&result.shape) || result.rank() == rank, RESHAPES_ONE)?;
    if rank == 4 && axes == [2, 3] && !is_sum && can_reshape_to(&result.shape) {
        return Ok(Operation::GlobalMean);
    }
    require(!axes.is_empty() && axes.windows(2).all(|pair| pair[0] + 1 == pair[1]), "it reduces adjacent dims")?;
    let axes = axes[0]..axes[0] + axes.len();
    let parts = [0..axes.start, axes.clone(), axes.end..rank].map(|part| Dim::product(&input.shape[part]));
    let count = parts[1].as_const().map(|count| count as f64);
    let factor = if is_sum { count.ok_or("it sums over a fixed size")? } else { 1.0 };
    require(result.dtype == DType::F32 || !is_sum, "its sums have 32 bits")?;
    if can_reshape_to(&parts) && can_reshape_to(&result.shape) {
        return Ok(Operation::Mean { axes, factor });
    }
    let count = count.filter(|_| axes == (rank - 1..rank) && result.rank() == rank && result.dtype == DType::F32);
    let count = count.filter(|count| *count <= LONGEST_FILL as f64);
    Ok(Operation::RowSum { factor: factor / count.ok_or(RESHAPES_ONE)? })
}

fn on_images(node: NodeView<'_>, args: &Args<'_>, result: &TensorType) -> Result<Operation, Refusal> {
    if node.is("aten.upsample_bilinear2d") {
        let input = args.tensor("input").or_else(|_| args.tensor("self")).map_err(|_| NO_SUCH_NODE)?;
        let sizes = |tensor: &TensorType| tensor.shape[2..].iter().map(Dim::as_const).collect::<Option<Vec<_>>>();
        let (from, to) = sizes(input).zip(sizes(result)).ok_or("it resizes images of a fixed size")?;
        // PyTorch samples by a given factor, and XNNPACK by the ratio of the sizes.
        let factors =
            [args.list("scale_factors"), &[args.get("scales_h").clone(), args.get("scales_w").clone()]].concat();
        let is_ratio = |(axis, factor): (usize, &Arg)| {
            factor.as_f64().is_none_or(|own| own * from[axis % 2] as f64 == to[axis % 2] as f64)
        };
        require(factors.iter().enumerate().all(is_ratio), "its factors must give whole sizes")?;
        return Ok(Operation::Resize { aligns_corners: args.flag("align_corners").map_err(|_| NOT_FIXED)? });
    }
    let window = Window::of_pool(node, args)?;
    if node.is("aten.max_pool2d") {
        require(window.dilation == [1; 2] || !window.is_padded(), "it pads a dilated window with the wrong pixels")?;
        return Ok(Operation::MaxPool(window));
    }
    let counts_padding = args.flag("count_include_pad").unwrap_or(true) && window.is_padded();
    require(!counts_padding && !args.has("divisor_override"), "its average counts only the image's own pixels")?;
    Ok(Operation::AveragePool(window))
}

fn movement(node: NodeView<'_>, args: &Args<'_>, result: &TensorType) -> Result<Operation, Refusal> {
    let rank = result.rank();
    require(rank > 0, "it moves tensors that have dims")?;
    let axis = |name| args.axis(name, rank).map_err(|_| NOT_FIXED);
    let input = node.inputs().find_map(NodeView::tensor).ok_or(NO_SUCH_NODE)?;
    match args.op().family() {
        "aten.permute" => {
            let axes = args.ints("dims").map_err(|_| NOT_FIXED)?;
            Ok(Operation::Permute(axes.into_iter().map(|axis| axis.rem_euclid(rank as i64) as usize).collect()))
        }
        "aten.transpose" => {
            let mut axes = Vec::from_iter(0..rank);
            axes.swap(axis("dim0")?, axis("dim1")?);
            Ok(Operation::Permute(axes))
        }
        "aten.expand" => {
            let added = rank - input.rank();
            let is_known = |(at, size): (usize, &Dim)| {
                size.as_const().is_some_and(|size| size <= LONGEST_FILL)
                    || at >= added && input.shape[at - added] == *size
            };
            require(result.shape.iter().enumerate().all(is_known), "it expands to fixed sizes")?;
            Ok(Operation::Expand)
        }
        "aten.slice" => {
            let size = input.static_shape().zip(result.static_shape()).ok_or("it slices tensors of a fixed shape")?.0
                [axis("dim")?];
            require(args.int("step").is_ok_and(|step| step == 1), "its slices have no step")?;
            let start = if args.has("start") { args.int("start").map_err(|_| NOT_FIXED)? } else { 0 };
            let start = if start < 0 { start + size as i64 } else { start };
            Ok(Operation::Slice { axis: axis("dim")?, start: start.max(0) as usize })
        }
        "aten.cat" => {
            require(node.operands().len() > 1, "it joins several tensors")?;
            Ok(Operation::Concatenate { axis: axis("dim")? })
        }
        _ => {
            let given = args.ints("pad").map_err(|_| NOT_FIXED)?;
            require(given.iter().all(|amount| *amount >= 0), "it pads, and does not crop")?;
            let mut amounts = vec![[0; 2]; rank];
            for (own, pair) in amounts.iter_mut().rev().zip(given.chunks_exact(2)) {
                *own = [pair[0] as usize, pair[1] as usize];
            }
            Ok(Operation::Pad { amounts, value: args.get("value").as_f64().ok_or(NOT_FIXED)? })
        }
    }
}
