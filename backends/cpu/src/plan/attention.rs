//! Plans attention.

use depute_fusion::AttentionOp;
use depute_ir::{DType, Error, NodeId, Result, Strided};

use super::planner::CpuPlanner;
use super::require;
use crate::fused::{PrefixAttentionOp, is_tuned_dtype};
use crate::kernels::{Attention, BandedAttention, ChunkedAttention, Heads, PlannedTensor};
use crate::options::Arithmetic;

pub fn masked(planner: &mut CpuPlanner<'_>, op: &AttentionOp, shape: &[usize]) -> Result<PlannedTensor> {
    plan(planner, op, None, shape)
}

pub fn over_prefixes(planner: &mut CpuPlanner<'_>, op: &PrefixAttentionOp, shape: &[usize]) -> Result<PlannedTensor> {
    let &PrefixAttentionOp { query, key, value, ends, scale } = op;
    plan(planner, &AttentionOp { query, key, value, mask: None, is_causal: false, scale }, Some(ends), shape)
}

fn plan(
    planner: &mut CpuPlanner<'_>,
    op: &AttentionOp,
    ends: Option<NodeId>,
    shape: &[usize],
) -> Result<PlannedTensor> {
    let query = planner.with_dense_rows(planner.f32_value(op.query)?)?;
    let key = planner.value(op.key)?;
    let value = planner.value(op.value)?;
    require(is_tuned_dtype(key.dtype) && key.dtype == value.dtype, "the dtype of attention's keys")?;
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
    let with_rows_of = |length: usize| [&shape[..rank - 1], &[length]].concat();
    let mask = op.mask.map(|mask| dense_mask(planner, mask, &with_rows_of(keys))).transpose()?;
    let ends = ends.map(|ends| planner.broadcast(planner.value(ends)?, &with_rows_of(1))).transpose()?;
    require(ends.iter().all(|ends| ends.dtype == DType::I64), "the dtype of attention's ends")?;
    // The heads of one query lie side by side, so that joining them afterwards is a view.
    let mut order: Vec<usize> = (0..rank).collect();
    if rank > 3 {
        order.swap(rank - 3, rank - 2);
    }
    let output = planner.allocate_in(DType::F32, shape, &order)?;
    let heads = |value: PlannedTensor, matrix: [usize; 2]| {
        per_head(planner, value, &[&shape[..rank - 2], &matrix].concat()).map(Heads::new)
    };
    let attention = Attention {
        query: heads(query, [queries, depth])?,
        key: heads(key, [keys, depth])?,
        value: heads(value, [keys, shape[rank - 1]])?,
        mask: mask.map(Heads::new),
        ends: ends.map(Heads::new),
        output: Heads::new(output.clone()),
        is_causal: op.is_causal,
        skips_hidden_keys: planner.source.arithmetic == Arithmetic::Fast,
        scale: op.scale.unwrap_or((depth as f64).sqrt().recip()) as f32,
    };
    let touched = attention.touched();
    match ChunkedAttention::partials_for(&attention) {
        Some(shape) => {
            let partials = planner.allocate(DType::F32, &shape)?;
            planner.push(ChunkedAttention::new(attention, partials.clone()), touched.iter().chain([&partials]))?
        }
        None => planner.push(BandedAttention::new(attention, planner.threads), &touched)?,
    }
    Ok(output)
}

/// The mask's own rows are made whole and dense, and it is only repeated from there on.
fn dense_mask(planner: &mut CpuPlanner<'_>, mask: NodeId, shape: &[usize]) -> Result<PlannedTensor> {
    let given = planner.f32_value(mask)?;
    let whole_rows = [&given.shape()[..given.rank().saturating_sub(1)], &shape[shape.len() - 1..]].concat();
    let rows = planner.with_dense_rows(planner.broadcast(given, &whole_rows)?)?;
    planner.broadcast(rows, shape)
}

/// One matrix for each head of `shape`. If there are fewer, each serves several heads in a row, on a dim of their own.
fn per_head(planner: &CpuPlanner<'_>, value: PlannedTensor, shape: &[usize]) -> Result<PlannedTensor> {
    let rank = shape.len();
    let own = value.rank();
    if own < 3 || rank < 3 || shape[rank - 3].checked_rem(value.shape()[own - 3]) != Some(0) {
        return planner.broadcast(value, shape);
    }
    let distinct = value.shape()[own - 3];
    let spread = planner.broadcast(value.clone(), &[&shape[..rank - 3], &[distinct], &shape[rank - 2..]].concat())?;
    let mut layout = Strided::clone(&spread.layout);
    layout.shape.insert(rank - 2, shape[rank - 3] / distinct);
    layout.strides.insert(rank - 2, 0);
    Ok(value.with_layout(layout))
}
