//! Plans the fused ops that work on whole rows: norms, variances, rotary embeddings and lookups.

use depute_fusion::NormOp;
use depute_ir::{DType, Result, Strided};

use super::planner::CpuPlanner;
use super::{malformed, require};
use crate::fused::{LookupOp, PANEL, RotaryOp, RowSumsOp, VarianceOp};
use crate::kernels::{Lookup, Normalize, PlannedTensor, Rotary, RowSums, Variance};

/// A value as dense rows.
struct DenseRows {
    /// The dims that number the rows, and then one along each row.
    value: PlannedTensor,
    starts: Vec<usize>,
    length: usize,
    /// The original dims in that order.
    order: Vec<usize>,
}

/// Each row runs over the dims `inner`.
fn dense_rows(planner: &mut CpuPlanner<'_>, input: &PlannedTensor, inner: &[usize]) -> Result<DenseRows> {
    let outer: Vec<usize> = input.order().into_iter().filter(|axis| !inner.contains(axis)).collect();
    let order = [&outer[..], inner].concat();
    let length = inner.iter().map(|axis| input.shape()[*axis]).product();
    let shape: Vec<usize> = outer.iter().map(|axis| input.shape()[*axis]).chain([length]).collect();
    let rows = planner.reshaped(input.permuted(&order), &shape)?;
    let value = planner.with_dense_rows(rows)?;
    Ok(DenseRows { starts: value.offsets(0..outer.len()), value, length, order })
}

pub fn variance(planner: &mut CpuPlanner<'_>, op: &VarianceOp, shape: &[usize]) -> Result<PlannedTensor> {
    let whole = planner.f32_value(op.input)?;
    let inner = op.dim.positions(whole.rank())?;
    let DenseRows { value: input, starts: rows, length, order } = dense_rows(planner, &whole, &inner)?;
    let mut kept_shape = whole.shape().to_vec();
    inner.iter().for_each(|axis| kept_shape[*axis] = 1);
    let output = planner.allocate_in(DType::F32, &kept_shape, &order)?;
    let correction = op.correction;
    let takes_root = op.takes_root;
    let kernel = Variance { input: input.clone(), rows, length, correction, takes_root, output: output.clone() };
    planner.push(kernel, [&input, &output])?;
    planner.reshaped(output, shape)
}

pub fn normalize(planner: &mut CpuPlanner<'_>, op: &NormOp, shape: &[usize]) -> Result<PlannedTensor> {
    let whole = planner.f32_value(op.input)?;
    require(whole.shape() == shape, "a norm's shape")?;
    let inner = op.dim.positions(shape.len())?;
    let DenseRows { value: input, starts: rows, length, order } = dense_rows(planner, &whole, &inner)?;
    let output = planner.allocate_in(DType::F32, shape, &order)?;
    let weight = planner.optional_vector(op.weight, length)?;
    let bias = planner.optional_vector(op.bias, length)?;
    let touched: Vec<PlannedTensor> = [&input, &output].into_iter().chain(&weight).chain(&bias).cloned().collect();
    let epsilon = op.eps as f32;
    let kernel =
        Normalize { mode: op.mode, input, rows, length, weight, bias, epsilon, output: output.clone(), log: None };
    planner.push(kernel, &touched)?;
    Ok(output)
}

pub fn rotary(planner: &mut CpuPlanner<'_>, op: &RotaryOp, shape: &[usize]) -> Result<PlannedTensor> {
    require(shape.last().is_some_and(|length| length % 2 == 0), "a rotary embedding's rows")?;
    let mut operand = |id| {
        let dense = planner.with_dense_rows(planner.f32_value(id)?)?;
        require(dense.shape().last() == shape.last(), "a rotary embedding's rows")?;
        planner.broadcast(dense, shape)
    };
    let operands = [operand(op.input)?, operand(op.cos)?, operand(op.sin)?];
    // Heads that lie side by side stay so.
    let mut order = operands[0].order();
    order.sort_by_key(|axis| axis + 1 == shape.len());
    let output = planner.allocate_in(DType::F32, shape, &order)?;
    let [input, cos, sin] = operands;
    let values = [input, cos, sin, output.clone()];
    planner.push(Rotary::new(values.clone()), &values)?;
    Ok(output)
}

pub fn lookup(planner: &mut CpuPlanner<'_>, op: &LookupOp, shape: &[usize]) -> Result<PlannedTensor> {
    let packed = planner.value(op.weight)?;
    let count = planner.sizes.count(&op.count)?;
    let indices = planner.contiguous(planner.value(op.index)?)?;
    let &[rows, length] = shape else { return Err(malformed("a lookup's rank")) };
    let panels = Strided::contiguous(&[1, count.div_ceil(PANEL), length, PANEL]);
    require(rows == indices.layout.numel() && *packed.layout == panels, "a lookup's shape")?;
    let output = planner.allocate(packed.dtype, shape)?;
    planner
        .push(Lookup::new(packed.clone(), count, indices.clone(), output.clone()), [&packed, &indices, &output])
        .map(|()| output)
}

pub fn sums(planner: &mut CpuPlanner<'_>, op: &RowSumsOp, shape: &[usize]) -> Result<PlannedTensor> {
    let table = planner.with_dense_rows(planner.f32_value(op.table)?)?;
    let sources = planner.contiguous(planner.value(op.sources)?)?;
    let targets = planner.contiguous(planner.value(op.targets)?)?;
    let fits = table.rank() == 2 && shape.len() == 2 && table.shape()[1] == shape[1];
    require(fits && sources.layout.numel() == targets.layout.numel(), "the shapes of a sum of rows")?;
    let output = planner.allocate(DType::F32, shape)?;
    let values = [table, sources, targets, output.clone()];
    planner.push(RowSums::new(values.clone()), &values)?;
    Ok(output)
}
