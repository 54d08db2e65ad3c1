//! Plans the fused ops that work on whole rows: attention, norms, variances, rotary embeddings and lookups.

use depute_fusion::{AttentionOp, NormOp};
use depute_ir::{DType, Error, Result, Strided};

use super::planner::CpuPlanner;
use super::{malformed, require};
use crate::fused::{LookupOp, PANEL, RotaryOp, VarianceOp};
use crate::kernels::{Attention, Lookup, Normalize, PlannedTensor, Rotary, Variance};
use crate::options::Arithmetic;

pub fn attention(planner: &mut CpuPlanner<'_>, op: &AttentionOp, shape: &[usize]) -> Result<PlannedTensor> {
    let query = planner.with_dense_rows(planner.f32_value(op.query)?)?;
    let key = planner.f32_value(op.key)?;
    let value = planner.f32_value(op.value)?;
    let rank = shape.len();
    require([rank, query.rank(), key.rank(), value.rank()].iter().all(|rank| *rank >= 2), "attention's rank")?;
    let size = |value: &PlannedTensor, from_end: usize| value.shape()[value.rank() - from_end];
    let queries = shape[rank - 2];
    let keys = size(&key, 2);
    let depth = size(&query, 1);
    if [size(&query, 2), size(&key, 1), size(&value, 2), size(&value, 1)] != [queries, depth, keys, shape[rank - 1]] {
        return Err(Error::Invalid(format!(
            "queries {:?}, keys {:?} and values {:?} do not fit",
            query.shape(),
            key.shape(),
            value.shape()
        )));
    }
    let heads = |planner: &CpuPlanner<'_>, value: PlannedTensor, matrix: [usize; 2]| {
        per_head(planner, value, &[&shape[..rank - 2], &matrix].concat())
    };
    let mut mask = None;
    if let Some(given) = op.mask {
        // The mask's own rows are made whole and dense, and it is only repeated from there on.
        let given = planner.f32_value(given)?;
        let rows =
            planner.broadcast(given.clone(), &[&given.shape()[..given.rank().saturating_sub(1)], &[keys]].concat())?;
        let rows = planner.with_dense_rows(rows)?;
        mask = Some(planner.broadcast(rows, &[&shape[..rank - 1], &[keys]].concat())?);
    }
    // The heads of one query lie side by side, so that joining them afterwards is a view.
    let mut order: Vec<usize> = (0..rank).collect();
    if rank > 3 {
        order.swap(rank - 3, rank - 2);
    }
    let output = planner.allocate_in(DType::F32, shape, &order)?;
    let values = [
        heads(planner, query, [queries, depth])?,
        heads(planner, key, [keys, depth])?,
        heads(planner, value, [keys, shape[rank - 1]])?,
        output.clone(),
    ];
    let scale = op.scale.unwrap_or((depth as f64).sqrt().recip());
    let mut kernel = Attention::new(values.clone(), mask.clone(), op.is_causal, scale as f32, planner.threads);
    kernel.skips_hidden_keys = planner.source.arithmetic == Arithmetic::Fast;
    planner.push(kernel, values.iter().chain(&mask)).map(|()| output)
}

/// One matrix for each head of `shape`. If there are fewer, each serves several heads in a row, on a dim of their own.
fn per_head(planner: &CpuPlanner<'_>, value: PlannedTensor, shape: &[usize]) -> Result<PlannedTensor> {
    let rank = shape.len();
    let own = value.rank();
    if own < 3 || rank < 3 || shape[rank - 3].checked_rem(value.shape()[own - 3]) != Some(0) {
        return planner.broadcast(value, shape);
    }
    let distinct = value.shape()[own - 3];
    let mut layout =
        planner.broadcast(value.clone(), &[&shape[..rank - 3], &[distinct], &shape[rank - 2..]].concat())?.layout;
    layout.shape.insert(rank - 2, shape[rank - 3] / distinct);
    layout.strides.insert(rank - 2, 0);
    Ok(value.with_layout(layout))
}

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
    require(rows == indices.layout.numel() && packed.layout == panels, "a lookup's shape")?;
    let output = planner.allocate(packed.dtype, shape)?;
    planner
        .push(Lookup::new(packed.clone(), count, indices.clone(), output.clone()), [&packed, &indices, &output])
        .map(|()| output)
}
