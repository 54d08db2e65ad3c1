//! Reads a quantize or a dequantize node of any flow.

use std::fmt;
use std::ops::RangeInclusive;

use super::matching::without_reshapes;
use crate::ops::Args;
use crate::{Arg, DType, NodeId, NodeKind, NodeView, Tensor};

/// How integers stand for floats: `x = (q - zero_point) * scale`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Scheme {
    /// The dtype that holds the integers. Four bits take a whole byte, and show only in the range.
    pub dtype: DType,
    /// The integers that occur, such as `-8..=7` for int4.
    pub range: RangeInclusive<i64>,
    /// Which elements share a scale and a zero point.
    pub granularity: Granularity,
    /// Where those come from.
    pub parameters: Parameters,
}

/// Which elements share a scale and a zero point.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Granularity {
    /// All of them.
    Tensor,
    /// Those with one position along this axis.
    Channel {
        /// Counted from the start.
        axis: usize,
    },
    /// Each row along the last dim. A matrix's rows are given as channels if their scales are static.
    Token,
    /// Each run of this many elements along the last dim.
    Group {
        /// It divides that dim.
        size: usize,
    },
}

/// The scales and zero points of a [`Scheme`]: one for each channel, token or group, in row-major order.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Parameters {
    /// They are known ahead of time.
    #[non_exhaustive]
    Static {
        /// Of any float dtype and any shape; [`Tensor::to_vec`] reads them.
        scales: Tensor,
        /// `None` stands for zeros. Those of PT2E's embeddings are not whole numbers.
        zero_points: Option<Tensor>,
    },
    /// They are computed in each call.
    #[non_exhaustive]
    Dynamic {
        /// The node that gives the scales.
        scales: NodeId,
        /// `None` stands for zeros.
        zero_points: Option<NodeId>,
        /// How the integers are made, if that is in this graph and is the usual way.
        choice: Option<Choice>,
    },
}

/// Dynamic quantization from the extremes `low = min(x, 0)` and `high = max(x, 0)`, for the range `min..=max`.
///
/// | | Scale, before `eps` | Zero point |
/// |---|---|---|
/// | asymmetric | `(high - low) / (max - min)` | `clamp(min - round(low / scale), min, max)` |
/// | symmetric | `max(-low, high) / ((max - min) / 2)` | `(min + max + 1) / 2` |
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Choice {
    /// The floats `x`.
    pub source: NodeId,
    /// Which row of the table holds.
    pub is_symmetric: bool,
    /// The least scale.
    pub eps: f64,
}

fn conversion_name(node: NodeView<'_>) -> Option<&str> {
    let op = node.op().filter(|op| op.is_composite())?;
    op.family().strip_prefix("quantized_decomposed.").or_else(|| op.family().strip_prefix("torchao."))
}

/// Whether this node turns floats into quantized integers, in any flow's spelling.
pub fn is_quantize(node: NodeView<'_>) -> bool {
    conversion_name(node).is_some_and(|name| name.starts_with("quantize_"))
}

/// Whether this node turns quantized integers into floats, in any flow's spelling.
pub fn is_dequantize(node: NodeView<'_>) -> bool {
    conversion_name(node).is_some_and(|name| name.starts_with("dequantize_"))
}

/// Whether this node computes the scales and zero points of a dynamic quantize, in any flow's spelling.
pub fn is_choose(node: NodeView<'_>) -> bool {
    conversion_name(node).is_some_and(|name| name.contains("choose_qparams"))
}

/// Such as `i8 -8..=7 per group of 32, static`.
impl fmt::Display for Scheme {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?} ", self.dtype, self.range)?;
        match self.granularity {
            Granularity::Tensor => write!(f, "per tensor")?,
            Granularity::Channel { axis } => write!(f, "per channel of axis {axis}")?,
            Granularity::Token => write!(f, "per token")?,
            Granularity::Group { size } => write!(f, "per group of {size}")?,
        }
        f.write_str(match self.choice() {
            Some(choice) if choice.is_symmetric => ", dynamic and symmetric",
            Some(_) => ", dynamic and asymmetric",
            None if self.is_static() => ", static",
            None => ", with computed scales",
        })
    }
}

impl Scheme {
    /// The scheme of a quantize or a dequantize node. `None` for other nodes, and for blocks of unusual shapes.
    pub fn of(node: NodeView<'_>) -> Option<Scheme> {
        let integers = match node {
            _ if is_quantize(node) => node,
            _ if is_dequantize(node) => node.inputs().next()?,
            _ => return None,
        };
        let mut scheme = Scheme::as_written(node, integers.tensor()?.dtype)?;
        if let Parameters::Dynamic { scales, zero_points, .. } = scheme.parameters {
            let choice = choice_of(integers, &scheme, scales, zero_points);
            scheme.parameters = Parameters::Dynamic { scales, zero_points, choice };
        }
        Some(scheme)
    }

    /// The one scale and zero point of a static scheme for a whole tensor.
    pub fn per_tensor(&self) -> Option<(f64, i64)> {
        let Parameters::Static { scales, zero_points } = &self.parameters else { return None };
        if self.granularity != Granularity::Tensor {
            return None;
        }
        let only_value = |tensor: &Tensor| tensor.to_vec::<f64>().ok()?.first().copied();
        let zero_point = zero_points.as_ref().map_or(Some(0.0), only_value)?;
        (zero_point.fract() == 0.0).then_some((only_value(scales)?, zero_point as i64))
    }

    /// Whether the scales are known ahead of time.
    pub fn is_static(&self) -> bool {
        matches!(self.parameters, Parameters::Static { .. })
    }

    /// How the integers are made in each call, for dynamic quantization.
    pub fn choice(&self) -> Option<&Choice> {
        if let Parameters::Dynamic { choice, .. } = &self.parameters { choice.as_ref() } else { None }
    }

    fn as_written(node: NodeView<'_>, dtype: DType) -> Option<Scheme> {
        let args = node.args()?;
        let either = |one, many| if args.has(one) { args.get(one) } else { args.get(many) };
        let parameters = parameters(node, either("scale", "scales"), either("zero_point", "zero_points"))?;
        let range = range_of(&args, dtype)?;
        let is_static = matches!(parameters, Parameters::Static { .. });
        let has_a_row_for_each_channel =
            matches!(&node.tensor()?.shape[..], [_, between @ .., _] if between.iter().all(|size| *size == 1));
        let granularity = match granularity(&args)? {
            Granularity::Token if is_static && has_a_row_for_each_channel => Granularity::Channel { axis: 0 },
            granularity => granularity,
        };
        let scheme = Scheme { dtype, range, granularity, parameters };
        (!may_wrap(node, &scheme)).then_some(scheme)
    }
}

fn range_of(args: &Args<'_>, dtype: DType) -> Option<RangeInclusive<i64>> {
    let whole = dtype.integer_range()?;
    let bound = |name, default: &i64| if args.has(name) { args.int(name).ok() } else { Some(*default) };
    let range = bound("quant_min", whole.start())?..=bound("quant_max", whole.end())?;
    (whole.contains(range.start()) && whole.contains(range.end()) && range.start() < range.end()).then_some(range)
}

fn granularity(args: &Args<'_>) -> Option<Granularity> {
    let shape = &args.tensor("input").ok()?.shape;
    let name = args.op().family();
    if name.ends_with("_per_tensor") {
        return Some(Granularity::Tensor);
    }
    if name.ends_with("_per_channel") {
        return Some(Granularity::Channel { axis: args.axis("axis", shape.len()).ok()? });
    }
    let (length, leading) = shape.split_last()?;
    let extent = if name.ends_with("_per_token") {
        let per_row = [leading, &[1.into()]].concat();
        let fits = |name| args.tensor(name).is_ok_and(|values| *values.shape == *per_row);
        (fits("scales") && fits("zero_points")).then(|| length.clone())?
    } else if name.ends_with("_per_channel_group") {
        length.at_most(args.int("group_size").ok()?)
    } else {
        let block = args.sizes("block_size").ok()?;
        let cut_axes: Vec<usize> = (0..shape.len()).filter(|axis| block[*axis] != shape[*axis]).collect();
        let is_along_rows = block[..leading.len()].iter().all(|extent| *extent == 1);
        match cut_axes[..] {
            [] => return Some(Granularity::Tensor),
            _ if is_along_rows => block[leading.len()].clone(),
            [axis] if block[axis] == 1 => return Some(Granularity::Channel { axis }),
            _ => return None,
        }
    };
    if extent == *length {
        return Some(Granularity::Token);
    }
    let size = extent.as_const()?;
    (length.as_const()? % size == 0).then_some(Granularity::Group { size: size as usize })
}

fn parameters(node: NodeView<'_>, scale: &Arg, zero_point: &Arg) -> Option<Parameters> {
    let source = |arg: &Arg| arg.as_operand().map(|id| without_reshapes(node.sibling(id)));
    let known = |arg: &Arg, dtype: DType| match source(arg) {
        Some(source) => source.node().as_constant().cloned(),
        None => Tensor::from_values(dtype, &[], &[arg.as_f64()?]).ok(),
    };
    match (known(scale, DType::F64), known(zero_point, DType::I64)) {
        (Some(scales), zero_points) if zero_points.is_some() || zero_point.is_none() => {
            Some(Parameters::Static { scales, zero_points })
        }
        _ => Some(Parameters::Dynamic {
            scales: source(scale)?.id(),
            zero_points: source(zero_point).map(NodeView::id),
            choice: None,
        }),
    }
}

/// PT2E subtracts zero points in their own dtype, so in eight bits the difference of a wide range can wrap around.
fn may_wrap(node: NodeView<'_>, scheme: &Scheme) -> bool {
    let subtracts_in_8_bits = is_dequantize(node)
        && node.args().and_then(|args| args.tensor("zero_points").ok()).is_some_and(|own| own.dtype == scheme.dtype);
    let is_narrow = scheme.dtype == DType::I8 && scheme.range.end() - scheme.range.start() <= i8::MAX.into();
    if !subtracts_in_8_bits || !scheme.dtype.is_8_bit() || is_narrow {
        return false;
    }
    let Parameters::Static { zero_points: Some(zero_points), .. } = &scheme.parameters else { return true };
    zero_points.to_vec::<i64>().is_ok_and(|values| values.iter().any(|value| *value != 0))
}

/// `integers` must come from a quantize with the same parameters, which a choose op takes from the same floats.
fn choice_of(integers: NodeView<'_>, scheme: &Scheme, scales: NodeId, zero_points: Option<NodeId>) -> Option<Choice> {
    let rounds_first =
        integers.is("torchao.quantize_affine") || integers.is("quantized_decomposed.quantize_per_tensor");
    let made = Scheme::as_written(integers, scheme.dtype).filter(|_| rounds_first)?;
    let Parameters::Dynamic { scales: own_scales, zero_points: Some(own_zero_points), .. } = made.parameters else {
        return None;
    };
    let choose = integers.sibling(scales).producer();
    let is_result = |id: NodeId, position: usize| match integers.sibling(id).kind {
        NodeKind::GetItem { tuple, index } => tuple == choose.id() && index == position,
        _ => false,
    };
    let source = integers.inputs().next()?;
    let args = choose.args()?;
    let (is_symmetric, chosen_granularity) = match args.op().family() {
        "quantized_decomposed.choose_qparams" => (false, Granularity::Tensor),
        "quantized_decomposed.choose_qparams_symmetric" => (true, Granularity::Tensor),
        "torchao.choose_qparams_affine" => match args.string("mapping_type")? {
            "SYMMETRIC" => (true, granularity(&args)?),
            "ASYMMETRIC" => (false, granularity(&args)?),
            _ => return None,
        },
        _ => return None,
    };
    let middle = (scheme.range.start() + scheme.range.end() + 1) / 2;
    let has_usual_middle = middle == if scheme.dtype == DType::U8 { 128 } else { 0 };
    let agrees = is_result(scales, 0)
        && is_result(own_scales, 0)
        && is_result(own_zero_points, 1)
        && zero_points.map_or(is_symmetric && middle == 0, |id| is_result(id, 1))
        && (!is_symmetric || has_usual_middle)
        && args.operand("input").ok()? == source.id()
        && [made.granularity, chosen_granularity] == [scheme.granularity; 2]
        && made.range == scheme.range
        && range_of(&args, scheme.dtype)? == scheme.range;
    let eps = if args.has("eps") { args.float("eps").ok()? } else { source.tensor()?.dtype.smallest_normal() };
    agrees.then_some(Choice { source: source.id(), is_symmetric, eps })
}
