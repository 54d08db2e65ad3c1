//! Plans matrix products. A convolution is one too, whose rows are windows.

use depute_fusion::{EpilogueLoop, MOST_OPERANDS};
use depute_ir::{DType, Error, NodeId, Result, Strided};

use super::general::code;
use super::planner::CpuPlanner;
use super::require;
use crate::fused::{GroupedMatmulOp, MatmulOp, PANEL, is_tuned_dtype};
use crate::kernels::{
    CpuKernel, Epilogue, Grouped, Left, LoopCode, Matmul, PlannedTensor, Requantizer, RightMatrix, RowGroups,
};

/// A product's result, as the rest of the graph sees it and as the matrix that the kernel fills.
pub struct ProductOutput {
    pub whole: PlannedTensor,
    pub matrix: PlannedTensor,
    /// The epilogue's code, and its extra operands as matrices of the same shape.
    epilogue: Option<LoopCode>,
    pub extras: Vec<PlannedTensor>,
}

impl ProductOutput {
    /// The last dim of `order` makes the columns.
    pub fn new(
        planner: &mut CpuPlanner<'_>,
        epilogue: &EpilogueLoop,
        shape: &[usize],
        order: &[usize],
    ) -> Result<Self> {
        ProductOutput::of_dtype(planner, epilogue, DType::F32, shape, order)
    }

    /// For a kernel that ends in a [`Requantizer`].
    pub fn of_dtype(
        planner: &mut CpuPlanner<'_>,
        epilogue: &EpilogueLoop,
        dtype: DType,
        shape: &[usize],
        order: &[usize],
    ) -> Result<Self> {
        let whole = planner.allocate_in(dtype, shape, order)?;
        let columns = order.last().map_or(1, |axis| shape[*axis]);
        let matrix = whole.with_layout(Strided::contiguous(&[whole.layout.numel() / columns, columns]));
        let mut extras = Vec::new();
        for extra in &epilogue.extras {
            let spread = planner.broadcast(planner.value(*extra)?, shape)?.permuted(order);
            let extra = planner.reshaped(spread, matrix.shape())?;
            extras.push(if extra.strides()[1] == 0 { extra } else { planner.with_dense_rows(extra)? });
        }
        require(extras.len() < MOST_OPERANDS, "an epilogue has too many operands")?;
        let epilogue = epilogue.body.as_ref().map(|_| code(planner, extras.len() + 1)).transpose()?;
        Ok(ProductOutput { whole, matrix, epilogue, extras })
    }

    pub fn epilogue(&mut self, make: fn(LoopCode, Vec<PlannedTensor>) -> Epilogue) -> Epilogue {
        self.epilogue.take().map(|code| make(code, self.extras.clone())).unwrap_or_default()
    }

    pub fn requantizer(&mut self) -> Result<Requantizer> {
        require(self.epilogue.is_some() || self.matrix.dtype == DType::F32, "the dtype of a product's result")?;
        Ok(Requantizer::new(self.epilogue.take(), self.extras.clone(), self.matrix.clone()))
    }
}

/// The right-hand side of a product, which must be `[batches, depth, columns]` or its panels.
pub struct RightOperands {
    pub weight: NodeId,
    pub packed: bool,
    pub bias: Option<NodeId>,
    /// With them there is one batch of rows, and a batch of the weight for each group.
    pub groups: Option<RowGroups>,
}

pub fn row_groups(planner: &mut CpuPlanner<'_>, ends: NodeId) -> Result<RowGroups> {
    let ends = planner.contiguous(planner.value(ends)?)?;
    require(ends.dtype == DType::I64 && ends.rank() == 1 && ends.layout.numel() > 0, "the ends of a product's groups")?;
    Ok(RowGroups(ends))
}

pub fn push_product<'v>(
    planner: &mut CpuPlanner<'_>,
    product: impl CpuKernel + 'static,
    groups: Option<&'v RowGroups>,
    touched: impl IntoIterator<Item = &'v PlannedTensor>,
) -> Result<()> {
    match groups {
        Some(groups) => planner.push(Grouped::new(product, groups.clone()), touched.into_iter().chain([&groups.0])),
        None => planner.push(product, touched),
    }
}

pub fn mismatch(input: &PlannedTensor, shape: &[usize]) -> Error {
    Error::Invalid(format!("an operand of the shape {:?} cannot give a result of the shape {shape:?}", input.shape()))
}

/// With `side_by_side` each batch fills some columns of the output, and otherwise some rows.
pub fn multiply(
    planner: &mut CpuPlanner<'_>,
    left: Left,
    right: RightOperands,
    mut output: ProductOutput,
    side_by_side: bool,
) -> Result<PlannedTensor> {
    let batches = left.batches.len();
    let depth = left.segments.len() * left.length;
    let width = output.matrix.shape()[1];
    let columns = if side_by_side { width / batches } else { width };
    let rows = if side_by_side { left.rows.len() } else { batches * left.rows.len() };
    let weight = planner.value(right.weight)?;
    let weight_fits = if right.packed {
        let weight_batches = right.groups.as_ref().map_or(batches, RowGroups::count);
        let panels = Strided::contiguous(&[weight_batches, columns.div_ceil(PANEL), depth, PANEL]);
        is_tuned_dtype(weight.dtype) && *weight.layout == panels
    } else {
        weight.dtype == DType::F32
            && weight.shape().ends_with(&[depth, columns])
            && weight.layout.numel() == batches * depth * columns
    };
    let output_fits = rows == output.matrix.shape()[0] && (!side_by_side || columns * batches == width);
    if !weight_fits || !output_fits {
        return Err(mismatch(&left.value, output.whole.shape()));
    }
    let weights = match right.packed {
        true => RightMatrix::Packed(weight.clone()),
        false => RightMatrix::Plain(weight.broadcast_to(&[batches, depth, columns])),
    };
    let bias = planner.optional_vector(right.bias, width)?;
    let input = left.value.clone();
    let epilogue = output.epilogue(Epilogue::new);
    let matrix = output.matrix.clone();
    let kernel = Matmul::new(left, weights, bias.clone(), epilogue, matrix, side_by_side, planner.threads);
    let touched = [&input, &weight, &output.matrix].into_iter().chain(&bias).chain(&output.extras);
    push_product(planner, kernel, right.groups.as_ref(), touched)?;
    Ok(output.whole)
}

pub fn matmul(planner: &mut CpuPlanner<'_>, op: &MatmulOp, shape: &[usize]) -> Result<PlannedTensor> {
    matmul_in_groups(planner, op, None, shape)
}

pub fn grouped_matmul(planner: &mut CpuPlanner<'_>, op: &GroupedMatmulOp, shape: &[usize]) -> Result<PlannedTensor> {
    require(planner.value(op.input)?.rank() == 2, "a product's rank")?;
    let groups = row_groups(planner, op.ends)?;
    let matmul =
        MatmulOp { input: op.input, weight: op.weight, packed: true, bias: None, epilogue: Default::default() };
    matmul_in_groups(planner, &matmul, Some(groups), shape)
}

fn matmul_in_groups(
    planner: &mut CpuPlanner<'_>,
    op: &MatmulOp,
    groups: Option<RowGroups>,
    shape: &[usize],
) -> Result<PlannedTensor> {
    let value = planner.with_dense_rows(planner.f32_value(op.input)?)?;
    let rank = value.rank();
    require(matches!(rank, 2 | 3) && !shape.is_empty(), "a product's rank")?;
    let batches = value.offsets(0..rank - 2);
    let rows = value.offsets([rank - 2]);
    let length = value.shape()[rank - 1];
    let left = Left { value, batches, rows, segments: vec![0], length };
    let right = RightOperands { weight: op.weight, packed: op.packed, bias: op.bias, groups };
    let row_major: Vec<usize> = (0..shape.len()).collect();
    let output = ProductOutput::new(planner, &op.epilogue, shape, &row_major)?;
    multiply(planner, left, right, output, false)
}
