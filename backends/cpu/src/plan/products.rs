//! Plans matrix products, convolutions and pools. Images are channels-last inside a delegate.

use depute_fusion::MOST_OPERANDS;
use depute_ir::ops::{Args, Convolution, Window};
use depute_ir::{DType, Error, NodeView, Result, Strided, Tensor};

use super::general::code;
use super::planner::Planner;
use super::require;
use crate::fused::PANEL;
use crate::kernels::winograd::{self, Winograd};
use crate::kernels::{Code, Combine, Epilogue, Left, Matmul, Value, Weights, Windowed};
use crate::options::Arithmetic;

/// A product's result, as the rest of the graph sees it and as the matrix that the kernel fills.
struct Output {
    whole: Value,
    matrix: Value,
    /// The epilogue's code, and its extra operands as matrices of the same shape.
    epilogue: Option<Code>,
    extras: Vec<Value>,
}

impl Output {
    /// The last dim of `order` makes the columns.
    fn new(planner: &mut Planner<'_>, args: &Args<'_>, shape: &[usize], order: &[usize]) -> Result<Output> {
        let whole = planner.allocate_in(DType::F32, shape, order)?;
        let columns = order.last().map_or(1, |axis| shape[*axis]);
        let matrix = whole.with_layout(Strided::contiguous(&[whole.layout.numel() / columns, columns]));
        let mut extras = Vec::new();
        for extra in args.list("extras").iter().filter_map(|extra| extra.as_operand()) {
            let spread = planner.broadcast(planner.value(extra)?, shape)?.permuted(order);
            let extra = planner.reshaped(spread, matrix.shape())?;
            extras.push(if extra.strides()[1] == 0 { extra } else { planner.with_dense_rows(extra)? });
        }
        require(extras.len() < MOST_OPERANDS, "an epilogue has too many operands")?;
        let epilogue = args.has("epilogue").then(|| code(planner, extras.len() + 1)).transpose()?;
        Ok(Output { whole, matrix, epilogue, extras })
    }

    fn epilogue(&mut self, make: fn(Code, Vec<Value>) -> Epilogue) -> Epilogue {
        self.epilogue.take().map(|code| make(code, self.extras.clone())).unwrap_or_default()
    }
}

fn mismatch(input: &Value, shape: &[usize]) -> Error {
    Error::Invalid(format!("an operand of the shape {:?} cannot give a result of the shape {shape:?}", input.shape()))
}

/// Runs `left` times the weights, which must be `[batches, terms, columns]`.
fn multiply(
    planner: &mut Planner<'_>,
    args: &Args<'_>,
    left: Left,
    mut output: Output,
    side_by_side: bool,
) -> Result<Value> {
    let batches = left.batches.len();
    let terms = left.segments.len() * left.length;
    let width = output.matrix.shape()[1];
    let (columns, rows) =
        if side_by_side { (width / batches, left.rows.len()) } else { (width, batches * left.rows.len()) };
    let weight = planner.value(args.operand("weight")?)?;
    let (weights, fits) = if args.flag("packed")? {
        let is_narrow_float = weight.dtype.is_float() && weight.dtype.size() <= 4;
        let fits =
            weight.layout == Strided::contiguous(&[batches, columns.div_ceil(PANEL), terms, PANEL]) && is_narrow_float;
        (Weights::Packed(weight.clone()), fits)
    } else {
        let fits = weight.dtype == DType::F32
            && weight.shape().ends_with(&[terms, columns])
            && weight.layout.numel() == batches * terms * columns;
        (Weights::Plain(weight.broadcast_to(&[batches, terms, columns])), fits)
    };
    if !fits || rows != output.matrix.shape()[0] || side_by_side && columns * batches != width {
        return Err(mismatch(&left.value, output.whole.shape()));
    }
    let bias = planner.run_of(args, "bias", width)?;
    let input = left.value.clone();
    let kernel = Matmul::new(
        left,
        weights,
        bias.clone(),
        output.epilogue(Epilogue::new),
        output.matrix.clone(),
        side_by_side,
        planner.threads,
    );
    planner
        .push(kernel, [&input, &weight, &output.matrix].into_iter().chain(&bias).chain(&output.extras))
        .map(|()| output.whole)
}

pub fn matmul(planner: &mut Planner<'_>, args: &Args<'_>, shape: &[usize]) -> Result<Value> {
    let value = planner.with_dense_rows(planner.single(args, "input")?)?;
    let rank = value.rank();
    require(matches!(rank, 2 | 3) && !shape.is_empty(), "a product's rank")?;
    let batches = value.offsets(0..rank - 2);
    let rows = value.offsets([rank - 2]);
    let length = value.shape()[rank - 1];
    let output = Output::new(planner, args, shape, &(0..shape.len()).collect::<Vec<_>>())?;
    multiply(planner, args, Left { value, batches, rows, segments: vec![0], length }, output, false)
}

fn channels_last(rank: usize) -> Vec<usize> {
    [0].into_iter().chain(2..rank).chain([1]).collect()
}

pub fn convolution(planner: &mut Planner<'_>, args: &Args<'_>, shape: &[usize]) -> Result<Value> {
    let input = planner.single(args, "input")?;
    let count = shape.len().saturating_sub(2);
    require(input.rank() == shape.len() && count > 0, "a convolution's rank")?;
    let windows = Window::listed(args, count)?;
    let groups = planner.value(args.operand("weight")?)?.shape().first().copied().unwrap_or(0);
    if input.shape()[0] != shape[0] || input.shape()[1].checked_rem(groups) != Some(0) {
        return Err(mismatch(&input, shape));
    }
    if let Some(output) = by_winograd(planner, args, &input, &windows, shape)? {
        return Ok(output);
    }
    let image = padded(planner, input.permuted(&channels_last(shape.len())), &windows, &shape[2..])?;
    let strides = image.strides();
    let channels = image.shape()[count + 1] / groups;
    let spatial = |size: &dyn Fn(usize) -> usize, step: fn(&Window) -> usize| Strided {
        shape: (0..count).map(size).collect(),
        strides: (0..count).map(|axis| strides[axis + 1] * step(&windows[axis])).collect(),
        offset: 0,
    };
    let pixels = spatial(&|axis| shape[axis + 2], |w| w.stride);
    let mut taps = spatial(&|axis| windows[axis].kernel, |w| w.dilation);
    let mut length = channels;
    // Taps that lie back to back make one longer segment.
    while taps.strides.pop_if(|stride| *stride == length || taps.shape.last() == Some(&1)).is_some() {
        length *= taps.shape.pop().unwrap_or(1);
    }
    let rows =
        (0..shape[0]).flat_map(|sample| pixels.positions().map(move |pixel| sample * strides[0] + pixel)).collect();
    let batches = (0..groups).map(|group| group * channels).collect();
    let left = Left { batches, rows, segments: taps.positions().collect(), length, value: image.clone() };
    let output = Output::new(planner, args, shape, &channels_last(shape.len()))?;
    multiply(planner, args, left, output, true)
}

fn suits_winograd(windows: &[Window], channels: usize, shape: &[usize]) -> bool {
    let is_plain = |window: &Window| (window.kernel, window.stride, window.dilation) == (3, 1, 1);
    windows.len() == 2 && windows.iter().all(is_plain) && Winograd::pays(channels, shape)
}

/// The arithmetic that a convolution will not have to do. Its transforms take about half as long as its products.
pub fn saved_by_winograd(node: NodeView<'_>) -> Option<f64> {
    let args = node.args().filter(|_| node.is("aten.convolution"))?;
    let Convolution { windows, groups, transposed, .. } = Convolution::of(&args).ok()?;
    let result = node.tensor()?;
    let shape: Vec<usize> = result.shape.iter().map(|size| size.typical() as usize).collect();
    let suits = suits_winograd(&windows, args.tensor("input").ok()?.shape[1].typical() as usize, &shape);
    (suits && groups == 1 && !transposed && result.dtype == DType::F32).then(|| node.flops() as f64 * (1.0 - 1.5 / 4.0))
}

/// A filter of one sign, or of round numbers, was made by hand to count, blur or dilate. Its user counts on exact whole
/// numbers and exact zeros, which Winograd's transforms do not keep.
fn looks_learned(filter: &[f32]) -> bool {
    let is_round = |weight: &f32| (weight * 256.0).fract() == 0.0;
    filter.iter().any(|weight| *weight < 0.0)
        && filter.iter().any(|weight| *weight > 0.0)
        && !filter.iter().all(is_round)
}

/// `None` if the convolution is of another kind, or too small to gain.
fn by_winograd(
    planner: &mut Planner<'_>,
    args: &Args<'_>,
    input: &Value,
    windows: &[Window],
    shape: &[usize],
) -> Result<Option<Value>> {
    let source = planner.source;
    let weight = args.operand("weight")?;
    let channels = input.shape()[1];
    let packed = source.constants.get(&weight).map(|packed| &**packed).filter(|packed| {
        packed.dtype() == DType::F32
            && *packed.layout() == Strided::contiguous(&[1, shape[1] / PANEL, 9 * channels, PANEL])
    });
    let suits =
        source.arithmetic == Arithmetic::Fast && suits_winograd(windows, channels, shape) && args.flag("packed")?;
    let Some(packed) = packed.filter(|_| suits) else { return Ok(None) };
    if !looks_learned(packed.as_ref()?.as_slice()) {
        return Ok(None);
    }
    let filters = source.transformed[&weight].get_or_try_init(|| {
        Tensor::filled(DType::F32, &[winograd::POINTS, shape[1] / PANEL, channels, PANEL], |mut to| {
            packed.as_ref().map(|from| winograd::transform_filters(from.as_slice(), channels, to.as_mut_slice()))
        })
        .map(Box::new)
    })?;
    let image = planner.with_dense_rows(input.permuted(&channels_last(4)))?;
    let filters = planner.constant(filters);
    let bias = planner.run_of(args, "bias", shape[1])?;
    let mut output = Output::new(planner, args, shape, &channels_last(4))?;
    let values = [image, filters, output.matrix.clone()];
    let padding = [windows[0].padding, windows[1].padding];
    let kernel = Winograd::new(
        values.clone(),
        bias.clone(),
        output.epilogue(Epilogue::new),
        [shape[2], shape[3]],
        padding,
        planner.threads,
    );
    planner.push(kernel, values.iter().chain(&bias).chain(&output.extras)).map(|()| Some(output.whole))
}

/// A channels-last image with dense channels, and with zeros as far around it as `counts` windows reach.
fn padded(planner: &mut Planner<'_>, image: Value, windows: &[Window], counts: &[usize]) -> Result<Value> {
    let mut shape = image.shape().to_vec();
    for ((window, count), size) in windows.iter().zip(counts).zip(&mut shape[1..]) {
        *size = (*size + window.padding).max((count - 1).saturating_mul(window.stride).saturating_add(window.span()));
    }
    if shape == image.shape() {
        return planner.with_dense_rows(image);
    }
    let whole = planner.allocate(DType::F32, &shape)?;
    let zero = planner.constant(&Tensor::from_values(DType::F32, &[], &[0.0])?);
    let mut inside = whole.clone();
    for (window, axis) in windows.iter().zip(1..) {
        let end = window.padding + image.shape()[axis];
        for margin in [inside.narrowed(axis, 0, window.padding), inside.narrowed(axis, end, shape[axis] - end)] {
            planner.copy(zero.broadcast_to(margin.shape()), margin)?;
        }
        inside = inside.narrowed(axis, window.padding, image.shape()[axis]);
    }
    planner.copy(image, inside).map(|()| whole)
}

/// Depthwise convolutions and pools, all as batches of images.
pub fn windowed(planner: &mut Planner<'_>, args: &Args<'_>, shape: &[usize]) -> Result<Value> {
    let input = planner.single(args, "input")?;
    let count = args.list("kernel_size").len();
    let leading = shape.len().wrapping_sub(count);
    require(input.rank() == shape.len() && matches!((leading, count), (1 | 2, 2) | (2, 1)), "a window's rank")?;
    if input.shape()[..leading] != shape[..leading] {
        return Err(mismatch(&input, shape));
    }
    let order: Vec<usize> = (0..leading - 1).chain(leading..shape.len()).chain([leading - 1]).collect();
    let as_images = |shape: &[usize]| {
        [
            if leading == 2 { shape[0] } else { 1 },
            if count == 2 { shape[leading] } else { 1 },
            shape[shape.len() - 1],
            shape[leading - 1],
        ]
    };
    let images = planner.reshaped(input.permuted(&order), &as_images(input.shape()))?;
    let images = planner.with_dense_rows(images)?;
    let [_, height, width, channels] = as_images(shape);
    let listed = Window::listed(args, count)?;
    let windows = [
        if count == 2 { listed[0] } else { Window { kernel: 1, stride: 1, padding: 0, dilation: 1 } },
        listed[count - 1],
    ];

    let weight = planner.run_of(args, "weight", windows[0].kernel * windows[1].kernel * channels)?;
    let bias = planner.run_of(args, "bias", channels)?;
    let combine = match (weight.clone(), args.string("mode")) {
        (Some(weight), _) => Combine::Weighted { weight, bias: bias.clone() },
        (None, Some("max")) => Combine::Max,
        _ => Combine::Mean {
            counts_padding: args.flag("count_include_pad")?,
            divisor: args.get("divisor_override").as_f64().map(|divisor| divisor as f32),
        },
    };
    let mut output = Output::new(planner, args, shape, &order)?;
    let kernel = Windowed::new(
        combine,
        images.clone(),
        windows,
        [height, width],
        output.matrix.clone(),
        output.epilogue(Epilogue::without_residual),
    );
    planner
        .push(kernel, [&images, &output.matrix].into_iter().chain(&weight).chain(&bias).chain(&output.extras))
        .map(|()| output.whole)
}
