//! Plans convolutions and pools. Images are channels-last inside a delegate.

use depute_fusion::{EpilogueLoop, Windows};
use depute_ir::ops::Window;
use depute_ir::{DType, Result, Strided, Tensor};

use super::planner::CpuPlanner;
use super::products::{ProductOutput, RightOperands, mismatch, multiply};
use super::require;
use super::window_rows::WindowRows;
use crate::fused::{ConvolutionOp, DepthwiseOp, PANEL, PoolMode, PoolOp};
use crate::kernels::winograd::{self, Winograd};
use crate::kernels::{BytePool, Epilogue, PlannedTensor, WindowReduction, Windowed};
use crate::options::Arithmetic;

pub fn channels_last(rank: usize) -> Vec<usize> {
    [0].into_iter().chain(2..rank).chain([1]).collect()
}

pub fn convolution(planner: &mut CpuPlanner<'_>, op: &ConvolutionOp, shape: &[usize]) -> Result<PlannedTensor> {
    let input = planner.f32_value(op.input)?;
    let Windows(windows) = &op.windows;
    let groups = planner.value(op.weight)?.shape().first().copied().unwrap_or(0);
    let rows = WindowRows::new(&input, windows, groups, shape)?;
    if let Some(output) = by_winograd(planner, op, &input, shape)? {
        return Ok(output);
    }
    let zero = planner.constant(&Tensor::from_values(DType::F32, &[], &[0.0])?);
    let left = rows.into_left(planner, 1, zero)?;
    let right = RightOperands { weight: op.weight, packed: op.packed, bias: op.bias, groups: None };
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

/// The input of a depthwise convolution or a pool, as a batch of two-dimensional images.
pub struct Images {
    /// `[batch, height, width, channel]`, with dense channels.
    pub value: PlannedTensor,
    pub windows: [Window; 2],
    /// The result's height and width.
    pub result_size: [usize; 2],
    /// The result's dims as they lie in memory, channels last.
    pub order: Vec<usize>,
}

impl Images {
    /// `shape` is the result's: `[batch, channel, height, width]`, which may lack either the batch or the height.
    pub fn new(
        planner: &mut CpuPlanner<'_>,
        input: PlannedTensor,
        Windows(windows): &Windows,
        shape: &[usize],
    ) -> Result<Images> {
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
    let images = Images::new(planner, planner.f32_value(op.input)?, &op.windows, shape)?;
    let channels = images.value.shape()[3];
    let taps = images.windows[0].kernel * images.windows[1].kernel;
    let weight = planner.vector(op.weight, taps * channels)?;
    let bias = planner.optional_vector(op.bias, channels)?;
    images.slide(planner, WindowReduction::Weighted { weight, bias }, &op.epilogue, shape)
}

pub fn pool(planner: &mut CpuPlanner<'_>, op: &PoolOp, shape: &[usize]) -> Result<PlannedTensor> {
    if planner.value(op.input)?.dtype == DType::U8 {
        return byte_pool(planner, op, shape);
    }
    let images = Images::new(planner, planner.f32_value(op.input)?, &op.windows, shape)?;
    let combine = match op.mode {
        PoolMode::Max => WindowReduction::Max,
        PoolMode::Mean => WindowReduction::Mean {
            counts_padding: op.count_include_pad.unwrap_or(false),
            divisor: op.divisor_override.map(|divisor| divisor as f32),
        },
    };
    images.slide(planner, combine, &EpilogueLoop::default(), shape)
}

fn byte_pool(planner: &mut CpuPlanner<'_>, op: &PoolOp, shape: &[usize]) -> Result<PlannedTensor> {
    let Images { value, windows, result_size, order } =
        Images::new(planner, planner.value(op.input)?, &op.windows, shape)?;
    let dtype = if op.mode == PoolMode::Max { DType::U8 } else { DType::F32 };
    let output = planner.allocate_in(dtype, shape, &order)?;
    let kernel = BytePool { mode: op.mode, input: value.clone(), windows, result_size, output: output.clone() };
    planner.push(kernel, [&value, &output])?;
    Ok(output)
}
