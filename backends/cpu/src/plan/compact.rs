//! Plans the ops whose weights are compact.

use depute_fusion::{EpilogueLoop, Windows};
use depute_ir::{DType, NodeId, Result, Strided, Tensor};

use super::convolution::{Images, channels_last};
use super::planner::CpuPlanner;
use super::products::{ProductOutput, mismatch, push_product, row_groups};
use super::window_rows::{Padding, WindowRows, padded};
use super::{malformed, require};
use crate::fused::{
    CompactConvolutionOp, CompactGroupedMatmulOp, CompactLookupOp, CompactMatmulOp, CompactWeight, DynamicQuantizeOp,
    InputScheme, IntegerDepthwiseOp, PANEL, WeightFormat,
};
use crate::kernels::{
    Chooser, CompactLookup, CompactPanels, CompactProduct, DepthwiseFilter, DynamicQuantize, EXTREMES_STRIDE,
    ExtremesLog, Indices, IntegerDepthwise, Left, LoopCode, PlannedTensor, Pointwise, RowGroups, RowScheme,
};
use crate::simd::Factors;

/// Up to this many rows, a product waits for its weights, so rounding f32 rows to bf16 would gain nothing.
const FEW_ROWS: usize = 2;

/// A contiguous value of this type.
fn typed(planner: &mut CpuPlanner<'_>, id: NodeId, dtypes: &[DType], shape: &[usize]) -> Result<PlannedTensor> {
    let value = planner.value(id)?;
    require(dtypes.contains(&value.dtype) && value.shape() == shape, "a part of a compact weight")?;
    planner.contiguous(value)
}

/// The parts of a weight, once they are known to hold this many columns and words.
fn panels(
    planner: &mut CpuPlanner<'_>,
    weight: &CompactWeight,
    [batches, columns, words]: [usize; 3],
) -> Result<CompactPanels> {
    let shape = |rows: usize| [batches, columns.div_ceil(PANEL), rows, PANEL];
    let groups = match weight.scales {
        Some(scales) => planner.value(scales)?.shape().get(2).copied().unwrap_or(0),
        None => 1,
    };
    let has_scales = weight.format != WeightFormat::Bf16;
    let has_all_parts = weight.scales.is_some() == has_scales && (has_scales || weight.zero_points.is_none());
    require(has_all_parts && words > 0 && words.checked_rem(groups) == Some(0), "a compact weight's groups")?;
    let mut part =
        |id: Option<NodeId>, dtypes: &[DType], rows| id.map(|id| typed(planner, id, dtypes, &shape(rows))).transpose();
    Ok(CompactPanels {
        scales: part(weight.scales, &[DType::F32], groups)?,
        zero_points: part(weight.zero_points, &[DType::F32], groups)?,
        sums: part(weight.sums, &[DType::I32, DType::F32], 1)?,
        panels: typed(planner, weight.panels, &[DType::I32], &shape(words))?,
    })
}

/// It must have one scale, or one for each of `rows`.
fn row_scheme(planner: &mut CpuPlanner<'_>, scheme: InputScheme, rows: usize) -> Result<RowScheme> {
    let mut flat = |id: NodeId, dtype: DType| {
        let value = planner.value(id)?;
        let count = value.layout.numel();
        require(value.dtype == dtype && (count == 1 || count == rows), "an input's scheme")?;
        let dense = planner.contiguous(value)?;
        planner.reshaped(dense, &[count])
    };
    Ok(RowScheme { scales: flat(scheme.scales, DType::F32)?, zero_points: flat(scheme.zero_points, DType::U8)? })
}

/// What a matrix product and a convolution have in common.
struct Product<'a> {
    input: PlannedTensor,
    factors: Factors,
    scheme: Option<RowScheme>,
    weight: &'a CompactWeight,
    bias: Option<NodeId>,
    epilogue: &'a EpilogueLoop,
    groups: Option<RowGroups>,
}

impl Product<'_> {
    /// The input in the dtype that this CPU multiplies it in, and the micro-kernel for that.
    fn input(
        planner: &mut CpuPlanner<'_>,
        input: NodeId,
        format: WeightFormat,
        rows: usize,
    ) -> Result<(PlannedTensor, Factors)> {
        let input = planner.value(input)?;
        let takes_bf16 =
            planner.source.instructions.has_bf16_products() && (input.dtype == DType::BF16 || rows > FEW_ROWS);
        let (dtype, factors) = match (input.dtype, format) {
            (DType::U8, WeightFormat::Int8) => (DType::U8, Factors::U8ByInt8),
            (DType::U8, WeightFormat::Int4) => (DType::U8, Factors::U8ByInt4),
            (DType::F32, WeightFormat::Int8) => (DType::F32, Factors::F32ByInt8),
            (DType::F32, WeightFormat::Int4) => (DType::F32, Factors::F32ByInt4),
            (DType::F32 | DType::BF16, WeightFormat::Bf16) if takes_bf16 => (DType::BF16, Factors::Bf16ByBf16),
            (DType::F32 | DType::BF16, WeightFormat::Bf16) => (DType::F32, Factors::F32ByBf16),
            _ => return Err(malformed("the dtype of a product's input")),
        };
        if dtype == input.dtype {
            return Ok((input, factors));
        }
        let converted = planner.allocate_in(dtype, input.shape(), &input.order())?;
        if converted.layout.numel() > 0 {
            let kernel = Pointwise::new(LoopCode::conversion(), vec![input.clone()], converted.clone());
            planner.push(kernel, [&input, &converted])?;
        }
        Ok((converted, factors))
    }

    /// What stands for zero in the input.
    fn zero(&self, planner: &mut CpuPlanner<'_>) -> Result<PlannedTensor> {
        match &self.scheme {
            Some(scheme) => Ok(scheme
                .zero_points
                .with_layout(Strided { offset: scheme.zero_points.layout.offset, ..Strided::contiguous(&[]) })),
            None => Ok(planner.constant(&Tensor::from_values(self.input.dtype, &[], &[0.0])?)),
        }
    }

    /// The last dim of `order` makes the columns.
    fn multiply(
        self,
        planner: &mut CpuPlanner<'_>,
        left: Left,
        dtype: DType,
        shape: &[usize],
        order: &[usize],
    ) -> Result<PlannedTensor> {
        let mut output = ProductOutput::of_dtype(planner, self.epilogue, dtype, shape, order)?;
        let &[rows, width] = output.matrix.shape() else { return Err(malformed("a product's result")) };
        let batches = left.batches.len();
        let per_word = self.weight.format.per_word();
        if rows != left.rows.len() || width % batches != 0 || !left.length.is_multiple_of(per_word) {
            return Err(mismatch(&self.input, shape));
        }
        let words = left.segments.len() * left.length / per_word;
        let weight_batches = self.groups.as_ref().map_or(batches, RowGroups::count);
        let weight = panels(planner, self.weight, [weight_batches, width / batches, words])?;
        let is_grouped = weight.groups().is_some();
        let has_row_scales = self.scheme.iter().flat_map(RowScheme::parts).any(|part| part.layout.numel() > 1);
        let sums_dtype = self.scheme.as_ref().map(|_| if is_grouped { DType::F32 } else { DType::I32 });
        require(self.scheme.is_some() == (self.input.dtype == DType::U8), "an input's scheme")?;
        require(weight.sums.as_ref().map(|sums| sums.dtype) == sums_dtype, "a weight's sums")?;
        require(
            if is_grouped { left.segments == [0] && left.batches == [0] } else { !has_row_scales },
            "a product's scales",
        )?;
        let bias = planner.optional_vector(self.bias, width)?;

        let mut touched = vec![left.value.clone(), output.matrix.clone()];
        let parts = weight.parts().chain(self.scheme.iter().flat_map(RowScheme::parts));
        touched.extend(parts.chain(&bias).chain(&output.extras).cloned());
        let kernel = CompactProduct::new(
            self.factors,
            left,
            self.scheme,
            weight,
            bias,
            output.requantizer()?,
            (planner.threads, planner.source.instructions),
        );
        push_product(planner, kernel, self.groups.as_ref(), &touched)?;
        Ok(output.whole)
    }
}

pub fn matmul(
    planner: &mut CpuPlanner<'_>,
    op: &CompactMatmulOp,
    dtype: DType,
    shape: &[usize],
) -> Result<PlannedTensor> {
    matmul_in_groups(planner, op, None, dtype, shape)
}

pub fn grouped_matmul(
    planner: &mut CpuPlanner<'_>,
    op: &CompactGroupedMatmulOp,
    shape: &[usize],
) -> Result<PlannedTensor> {
    let groups = row_groups(planner, op.ends)?;
    let weight = op.weight.clone();
    let matmul = CompactMatmulOp { input: op.input, scheme: None, weight, bias: None, epilogue: Default::default() };
    matmul_in_groups(planner, &matmul, Some(groups), DType::F32, shape)
}

fn matmul_in_groups(
    planner: &mut CpuPlanner<'_>,
    op: &CompactMatmulOp,
    groups: Option<RowGroups>,
    dtype: DType,
    shape: &[usize],
) -> Result<PlannedTensor> {
    let (_, leading) = shape.split_last().ok_or_else(|| malformed("a product's rank"))?;
    let rows = leading.iter().product();
    let (input, factors) = Product::input(planner, op.input, op.weight.format, rows)?;
    let scheme = op.scheme.map(|scheme| row_scheme(planner, scheme, rows)).transpose()?;
    let product = Product { input, factors, scheme, weight: &op.weight, bias: op.bias, epilogue: &op.epilogue, groups };

    let mut whole_words = product.input.shape().to_vec();
    let length = whole_words.last_mut().ok_or_else(|| malformed("a product's rank"))?;
    *length = length.next_multiple_of(op.weight.format.per_word());
    let length = *length;
    let padding = Padding { before: vec![0; whole_words.len()], shape: whole_words, fill: product.zero(planner)? };
    let value = padded(planner, product.input.clone(), &padding)?;
    let left = Left { batches: vec![0], rows: value.offsets(0..value.rank() - 1), segments: vec![0], length, value };
    let row_major: Vec<usize> = (0..shape.len()).collect();
    product.multiply(planner, left, dtype, shape, &row_major)
}

pub fn convolution(
    planner: &mut CpuPlanner<'_>,
    op: &CompactConvolutionOp,
    dtype: DType,
    shape: &[usize],
) -> Result<PlannedTensor> {
    let (input, factors) = Product::input(planner, op.input, op.weight.format, usize::MAX)?;
    let scheme = op.scheme.map(|scheme| row_scheme(planner, scheme, 1)).transpose()?;
    let product =
        Product { input, factors, scheme, weight: &op.weight, bias: op.bias, epilogue: &op.epilogue, groups: None };
    let Windows(windows) = &op.windows;
    let groups = planner.value(op.weight.panels)?.shape().first().copied().unwrap_or(0);
    let rows = WindowRows::new(&product.input, windows, groups, shape)?;
    let zero = product.zero(planner)?;
    let left = rows.into_left(planner, op.weight.format.per_word(), zero)?;
    product.multiply(planner, left, dtype, shape, &channels_last(shape.len()))
}

pub fn depthwise(
    planner: &mut CpuPlanner<'_>,
    op: &IntegerDepthwiseOp,
    dtype: DType,
    shape: &[usize],
) -> Result<PlannedTensor> {
    let input = planner.value(op.input)?;
    require(input.dtype == DType::U8, "the dtype of a product's input")?;
    let Images { value, windows, result_size, order } = Images::new(planner, input, &op.windows, shape)?;
    let channels = value.shape()[3];
    let has_dense_rows = value.shape()[2] == 1 || value.strides()[2] == channels;
    let value = if has_dense_rows { value } else { planner.contiguous(value)? };
    let padded_channels = channels.next_multiple_of(PANEL);
    let filter_shape = [windows[0].kernel.div_ceil(4), windows[1].kernel, padded_channels];
    let filter = DepthwiseFilter {
        words: typed(planner, op.words, &[DType::I32], &filter_shape)?,
        scales: typed(planner, op.scales, &[DType::F32], &[padded_channels])?,
        sums: typed(planner, op.sums, &[DType::I32], &[padded_channels])?,
        bias: planner.optional_vector(op.bias, channels)?,
    };
    let scheme = row_scheme(planner, op.scheme, 1)?;
    let mut output = ProductOutput::of_dtype(planner, &op.epilogue, dtype, shape, &order)?;

    let own = [&value, &output.matrix, &filter.words, &filter.scales, &filter.sums];
    let touched: Vec<_> =
        own.into_iter().chain(scheme.parts()).chain(&filter.bias).chain(&output.extras).cloned().collect();
    let kernel = IntegerDepthwise::new(value, scheme, filter, windows, result_size, output.requantizer()?);
    planner.push(kernel, &touched)?;
    Ok(output.whole)
}

pub fn lookup(planner: &mut CpuPlanner<'_>, op: &CompactLookupOp, shape: &[usize]) -> Result<PlannedTensor> {
    let count = planner.sizes.count(&op.count)?;
    let indices = planner.contiguous(planner.value(op.index)?)?;
    let &[rows, depth] = shape else { return Err(malformed("a lookup's rank")) };
    require(rows == indices.layout.numel(), "a lookup's shape")?;
    let format = op.weight.format;
    let weight = panels(planner, &op.weight, [1, count, depth.div_ceil(format.per_word())])?;
    let output = planner.allocate(DType::F32, shape)?;
    let touched: Vec<_> = weight.parts().chain([&indices, &output]).cloned().collect();
    planner.push(
        CompactLookup { format, weight, indices: Indices::new(indices, count), output: output.clone() },
        &touched,
    )?;
    Ok(output)
}

pub fn dynamic_quantize(planner: &mut CpuPlanner<'_>, op: &DynamicQuantizeOp) -> Result<Vec<PlannedTensor>> {
    let floats = planner.f32_value(op.input)?;
    let [low, high] = op.range;
    require(low < high && high <= u8::MAX.into(), "a quantized range")?;
    // With one scale the order does not matter, so a channels-last image stays so.
    let order = if op.by_rows { (0..floats.rank()).collect() } else { floats.order() };
    let bytes = planner.allocate_in(DType::U8, floats.shape(), &order)?;
    let row_dims = if op.by_rows { floats.rank().saturating_sub(1) } else { 0 };
    let rows = floats.shape()[..row_dims].iter().product();
    let length = floats.shape()[row_dims..].iter().product();
    let results = [bytes, planner.allocate(DType::F32, &[rows])?, planner.allocate(DType::U8, &[rows])?];

    let dense = planner.contiguous(floats.permuted(&order))?;
    let input = planner.reshaped(dense, &[rows, length])?;
    let log = ExtremesLog(planner.allocate(DType::F32, &[planner.threads * EXTREMES_STRIDE])?);
    let is_logged = rows == 1 && planner.have_extremes_logged(&input, &log);
    let chooser = Chooser { is_symmetric: op.is_symmetric, low: low as f32, high: high as f32, eps: op.eps as f32 };
    let kernel = DynamicQuantize::new(chooser, input.clone(), results.clone(), log.clone(), is_logged);
    planner.push(kernel, results.iter().chain([&input, &log.0]))?;
    Ok(results.into())
}
