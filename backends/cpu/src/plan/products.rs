//! Plans matrix products. A convolution is one too, whose rows are windows.

use depute_fusion::{EpilogueLoop, MOST_OPERANDS};
use depute_ir::{DType, Error, NodeId, Result, Strided};

use super::general::code;
use super::planner::CpuPlanner;
use super::require;
use crate::fused::{MatmulOp, PANEL, is_tuned_dtype};
use crate::kernels::{Epilogue, Left, LoopCode, Matmul, PlannedTensor, Requantizer, RightMatrix};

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
        let panels = Strided::contiguous(&[batches, columns.div_ceil(PANEL), depth, PANEL]);
        is_tuned_dtype(weight.dtype) && weight.layout == panels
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
    planner.push(kernel, [&input, &weight, &output.matrix].into_iter().chain(&bias).chain(&output.extras))?;
    Ok(output.whole)
}

pub fn matmul(planner: &mut CpuPlanner<'_>, op: &MatmulOp, shape: &[usize]) -> Result<PlannedTensor> {
    let value = planner.with_dense_rows(planner.f32_value(op.input)?)?;
    let rank = value.rank();
    require(matches!(rank, 2 | 3) && !shape.is_empty(), "a product's rank")?;
    let batches = value.offsets(0..rank - 2);
    let rows = value.offsets([rank - 2]);
    let length = value.shape()[rank - 1];
    let left = Left { value, batches, rows, segments: vec![0], length };
    let right = RightOperands { weight: op.weight, packed: op.packed, bias: op.bias };
    let row_major: Vec<usize> = (0..shape.len()).collect();
    let output = ProductOutput::new(planner, &op.epilogue, shape, &row_major)?;
    multiply(planner, left, right, output, false)
}
