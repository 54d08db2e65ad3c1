//! Plans convolutions and pools. Images are channels-last inside a delegate.

use depute_fusion::{EpilogueLoop, Windows};
use depute_ir::ops::Window;
use depute_ir::{DType, NodeId, Result, Strided, Tensor};

use super::planner::CpuPlanner;
use super::products::{ProductOutput, RightOperands, mismatch, multiply};
use super::require;
use crate::fused::{ConvolutionOp, DepthwiseOp, PANEL, PoolMode, PoolOp};
use crate::kernels::winograd::{self, Winograd};
use crate::kernels::{Epilogue, Left, PlannedTensor, WindowReduction, Windowed};
use crate::options::Arithmetic;

fn channels_last(rank: usize) -> Vec<usize> {
    [0].into_iter().chain(2..rank).chain([1]).collect()
}

pub fn convolution(planner: &mut CpuPlanner<'_>, op: &ConvolutionOp, shape: &[usize]) -> Result<PlannedTensor> {
    let input = planner.f32_value(op.input)?;
    let Windows(windows) = &op.windows;
    let count = windows.len();
    require(input.rank() == shape.len() && count > 0 && count + 2 == shape.len(), "a convolution's rank")?;
    let groups = planner.value(op.weight)?.shape().first().copied().unwrap_or(0);
    if input.shape()[0] != shape[0] || input.shape()[1].checked_rem(groups) != Some(0) {
        return Err(mismatch(&input, shape));
    }
    if let Some(output) = by_winograd(planner, op, &input, shape)? {
        return Ok(output);
    }
    let image = padded(planner, input.permuted(&channels_last(shape.len())), windows, &shape[2..])?;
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
    let right = RightOperands { weight: op.weight, packed: op.packed, bias: op.bias };
    let output = ProductOutput::new(planner, &op.epilogue, shape, &channels_last(shape.len()))?;
    multiply(planner, left, right, output, true)
}

fn suits_winograd(windows: &[Window], channels: usize, shape: &[usize]) -> bool {
    let is_plain = |window: &Window| (window.kernel, window.stride, window.dilation) == (3, 1, 1);
    windows.len() == 2 && windows.iter().all(is_plain) && Winograd::pays(channels, shape)
}

/// The arithmetic that a convolution will not have to do. Its transforms take about half as long as its products.
#[cfg(feature = "compile")]
pub fn saved_by_winograd(node: depute_ir::NodeView<'_>) -> Option<f64> {
    use depute_ir::ops::Convolution;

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
    planner: &mut CpuPlanner<'_>,
    op: &ConvolutionOp,
    input: &PlannedTensor,
    shape: &[usize],
) -> Result<Option<PlannedTensor>> {
    let source = planner.source;
    let Windows(windows) = &op.windows;
    let weight = op.weight;
    let channels = input.shape()[1];
    let packed = source.constants.get(&weight).map(|packed| &**packed).filter(|packed| {
        packed.dtype() == DType::F32
            && *packed.layout() == Strided::contiguous(&[1, shape[1] / PANEL, 9 * channels, PANEL])
    });
    let suits = source.arithmetic == Arithmetic::Fast && suits_winograd(windows, channels, shape) && op.packed;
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
    let bias = planner.optional_vector(op.bias, shape[1])?;
    let mut output = ProductOutput::new(planner, &op.epilogue, shape, &channels_last(4))?;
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
fn padded(
    planner: &mut CpuPlanner<'_>,
    image: PlannedTensor,
    windows: &[Window],
    counts: &[usize],
) -> Result<PlannedTensor> {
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

/// The input of a depthwise convolution or a pool, as a batch of two-dimensional images.
struct Images {
    /// `[batch, height, width, channel]`, with dense channels.
    value: PlannedTensor,
    windows: [Window; 2],
    /// The result's height and width.
    result_size: [usize; 2],
    /// The result's dims as they lie in memory, channels last.
    order: Vec<usize>,
}

impl Images {
    /// `shape` is the result's: `[batch, channel, height, width]`, which may lack either the batch or the height.
    fn new(planner: &mut CpuPlanner<'_>, input: NodeId, Windows(windows): &Windows, shape: &[usize]) -> Result<Images> {
        let input = planner.f32_value(input)?;
        let count = windows.len();
        let leading = shape.len().wrapping_sub(count);
        require(input.rank() == shape.len() && matches!((leading, count), (1 | 2, 2) | (2, 1)), "a window's rank")?;
        if input.shape()[..leading] != shape[..leading] {
            return Err(mismatch(&input, shape));
        }
        let channel_dim = leading - 1;
        let order: Vec<usize> = (0..channel_dim).chain(leading..shape.len()).chain([channel_dim]).collect();
        let as_images = |shape: &[usize]| {
            let batch = if leading == 2 { shape[0] } else { 1 };
            let height = if count == 2 { shape[leading] } else { 1 };
            [batch, height, shape[shape.len() - 1], shape[channel_dim]]
        };
        let images = planner.reshaped(input.permuted(&order), &as_images(input.shape()))?;
        let value = planner.with_dense_rows(images)?;
        let [_, height, width, _] = as_images(shape);
        let vertical = if count == 2 { windows[0] } else { Window { kernel: 1, stride: 1, padding: 0, dilation: 1 } };
        Ok(Images { value, windows: [vertical, windows[count - 1]], result_size: [height, width], order })
    }

    /// Adds the kernel that combines each window.
    fn slide(
        self,
        planner: &mut CpuPlanner<'_>,
        how: WindowReduction,
        epilogue: &EpilogueLoop,
        shape: &[usize],
    ) -> Result<PlannedTensor> {
        let mut output = ProductOutput::new(planner, epilogue, shape, &self.order)?;
        let mut touched = [&[self.value.clone(), output.matrix.clone()], &output.extras[..]].concat();
        if let WindowReduction::Weighted { weight, bias } = &how {
            touched.push(weight.clone());
            touched.extend(bias.clone());
        }
        let epilogue = output.epilogue(Epilogue::without_residual);
        let kernel = Windowed::new(how, self.value, self.windows, self.result_size, output.matrix, epilogue);
        planner.push(kernel, &touched)?;
        Ok(output.whole)
    }
}

pub fn depthwise(planner: &mut CpuPlanner<'_>, op: &DepthwiseOp, shape: &[usize]) -> Result<PlannedTensor> {
    let images = Images::new(planner, op.input, &op.windows, shape)?;
    let channels = images.value.shape()[3];
    let taps = images.windows[0].kernel * images.windows[1].kernel;
    let weight = planner.vector(op.weight, taps * channels)?;
    let bias = planner.optional_vector(op.bias, channels)?;
    images.slide(planner, WindowReduction::Weighted { weight, bias }, &op.epilogue, shape)
}

pub fn pool(planner: &mut CpuPlanner<'_>, op: &PoolOp, shape: &[usize]) -> Result<PlannedTensor> {
    let images = Images::new(planner, op.input, &op.windows, shape)?;
    let combine = match op.mode {
        PoolMode::Max => WindowReduction::Max,
        PoolMode::Mean => WindowReduction::Mean {
            counts_padding: op.count_include_pad.unwrap_or(false),
            divisor: op.divisor_override.map(|divisor| divisor as f32),
        },
    };
    images.slide(planner, combine, &EpilogueLoop::default(), shape)
}
