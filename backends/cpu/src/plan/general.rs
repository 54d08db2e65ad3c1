//! Plans loops, views and the ops of the table.

use depute_fusion::{LoopOp, MOST_OPERANDS};
use depute_ir::formula::Formula;
use depute_ir::ops::{Args, Kind, Specialized};
use depute_ir::{DType, Graph, NodeId, NodeView, Result, Sizes};
use hashbrown::HashMap;

use super::planner::CpuPlanner;
use super::{malformed, require};
use crate::kernels::typed::{self, TypedLoop};
use crate::kernels::{Fold, Gather, Journal, LoopCode, PlannedTensor, Pointwise, Reduce, Reference, Update};

/// With fewer elements, the reference kernel is as fast.
const FEWEST_FOR_TYPED_LOOP: usize = 2;

pub fn fused_loop(planner: &mut CpuPlanner<'_>, op: &LoopOp, dtype: DType, shape: &[usize]) -> Result<PlannedTensor> {
    let operands =
        op.operands.iter().map(|id| planner.broadcast(planner.value(*id)?, shape)).collect::<Result<Vec<_>>>()?;
    require(operands.len() <= MOST_OPERANDS, "a loop has too many operands")?;
    let output = result_of_loop(planner, &operands, dtype, shape)?;
    let values = [&operands[..], std::slice::from_ref(&output)].concat();
    let expression = planner.source.expressions.get(&planner.current);
    match expression.and_then(|expression| TypedLoop::of_bools(expression, &values)) {
        Some(kernel) => planner.push(kernel, &values)?,
        None => planner.push(Pointwise::new(code(planner, operands.len())?, operands, output.clone()), &values)?,
    }
    Ok(output)
}

/// A pointwise call that no fused loop can hold, if there is a typed one for it.
fn typed_loop(
    planner: &mut CpuPlanner<'_>,
    formula: &Formula,
    operands: &[PlannedTensor],
    shape: &[usize],
) -> Result<Option<PlannedTensor>> {
    let broadcast = |id: &NodeId| planner.broadcast(operands[id.index()].clone(), shape);
    let mut values = formula.operands.iter().map(broadcast).collect::<Result<Vec<_>>>()?;
    let output = result_of_loop(planner, &values, formula.result, shape)?;
    values.push(output.clone());
    let Some(kernel) = TypedLoop::of_formula(formula, values.clone()) else { return Ok(None) };
    planner.push(kernel, &values).map(|()| Some(output))
}

fn result_of_loop(
    planner: &mut CpuPlanner<'_>,
    operands: &[PlannedTensor],
    dtype: DType,
    shape: &[usize],
) -> Result<PlannedTensor> {
    // The result lies as its fullest operand does, so that a channels-last image stays so.
    let moving = |value: &PlannedTensor| {
        value.shape().iter().zip(value.strides()).filter(|(size, stride)| **size > 1 && **stride > 0).count()
    };
    let leader = operands.iter().rev().max_by_key(|value| (moving(value), planner.is_temporary(value)));
    let is_output = planner.source.last_readers[planner.current.index()] == usize::MAX;
    let leader = leader.filter(|_| !is_output);
    planner.allocate_in(dtype, shape, &leader.map_or_else(|| (0..shape.len()).collect(), PlannedTensor::order))
}

/// The expression of the node being planned.
pub fn code(planner: &CpuPlanner<'_>, operands: usize) -> Result<LoopCode> {
    LoopCode::new(
        planner.source.expressions.get(&planner.current).ok_or_else(|| malformed("a loop has no body"))?,
        operands,
        planner.sizes,
        planner.source.arithmetic,
    )
}

/// For each view, a number that it shares with those that do the same to an operand of the same type.
pub fn kinds_of_views(graph: &Graph) -> HashMap<NodeId, usize> {
    let mut kinds = HashMap::new();
    let mut of_node = HashMap::new();
    for node in graph.nodes().filter(|node| node.operands().len() == 1) {
        if let Some(call) = node.as_call().filter(|call| call.op.kind() == Kind::View) {
            let operand = node.inputs().next().and_then(NodeView::tensor);
            let next = kinds.len();
            let kind = format!("{} {operand:?} {:?}", call.op.name(), call.args.get(1..));
            of_node.insert(node.id(), *kinds.entry(kind).or_insert(next));
        }
    }
    of_node
}

/// Most of a model's nodes are views, and its layers repeat them, so each is worked out once.
pub fn call(planner: &mut CpuPlanner<'_>, node: NodeView<'_>) -> Result<Vec<PlannedTensor>> {
    let Some(&kind) = planner.source.kinds_of_views.get(&node.id()) else { return plan_call(planner, node) };
    let operand = planner.value(node.operands()[0])?;
    let key = (kind, operand.dtype, operand.layout.clone());
    if let Some(layout) = planner.known_views.get(&key) {
        return Ok(vec![PlannedTensor { layout: layout.clone(), ..operand }]);
    }
    let results = plan_call(planner, node)?;
    if let Some(view) = results.first().filter(|view| view.buffer == operand.buffer) {
        planner.known_views.insert(key, view.layout.clone());
    }
    Ok(results)
}

fn plan_call(planner: &mut CpuPlanner<'_>, node: NodeView<'_>) -> Result<Vec<PlannedTensor>> {
    let call = node.specialize(planner.sizes)?;
    let args = call.args();
    let shapes = call.shapes();
    let overwrites_operand = args.op().is_update() && planner.vacate(node)?;
    let operands = node.operands().iter().map(|id| planner.value(*id)).collect::<Result<Vec<_>>>()?;
    for (operand, declared) in operands.iter().zip(node.inputs().filter_map(NodeView::tensor)) {
        require(
            operand.dtype == declared.dtype && operand.shape() == planner.sizes.shape(&declared.shape)?,
            "an operand's type",
        )?;
    }
    let dtypes: Vec<DType> = node.val.tensors().iter().map(|tensor| tensor.dtype).collect();
    let is_plain = operands.iter().all(|operand| operand.layout.numel() > 0)
        && operands.first().is_some_and(|first| first.rank() > 0);
    let is_f32 = is_plain && operands[0].dtype == DType::F32 && dtypes == [DType::F32];
    let is_large = shapes.first().is_some_and(|shape| shape.iter().product::<usize>() >= FEWEST_FOR_TYPED_LOOP);
    if is_large
        && let Some(formula) = args.formula()?
        && let Some(result) = typed_loop(planner, &formula, &operands, &shapes[0])?
    {
        return Ok(vec![result]);
    }
    let value = match args.op().name() {
        _ if args.op().kind() == Kind::View => view(planner, &args, operands[0].clone())?,
        "aten.cat.default" if is_plain && operands.iter().all(|part| part.dtype == dtypes[0]) => {
            cat(planner, &args, operands, &shapes[0])?
        }
        "aten.index_select.default" if is_plain => index_select(planner, &args, &operands, &shapes[0])?,
        "aten.sum.dim_IntList" if is_f32 => reduce(planner, &args, Fold::Sum, &operands[0], &shapes[0])?,
        "aten.amax.default" if is_f32 => reduce(planner, &args, Fold::Max, &operands[0], &shapes[0])?,
        "aten.amin.default" if is_f32 => reduce(planner, &args, Fold::Min, &operands[0], &shapes[0])?,
        _ => return reference(planner, &call, operands, &dtypes, overwrites_operand),
    };
    Ok(vec![value])
}

fn view(planner: &mut CpuPlanner<'_>, args: &Args<'_>, mut operand: PlannedTensor) -> Result<PlannedTensor> {
    let mut layout = args.view_of(&operand.layout.symbolic())?;
    if layout.is_none() {
        operand = planner.contiguous(operand)?;
        layout = args.view_of(&operand.layout.symbolic())?;
    }
    Ok(operand.with_layout(layout.ok_or_else(|| malformed("a view"))?.eval(&Sizes::new())?))
}

fn cat(
    planner: &mut CpuPlanner<'_>,
    args: &Args<'_>,
    parts: Vec<PlannedTensor>,
    shape: &[usize],
) -> Result<PlannedTensor> {
    let stored = |part: &&PlannedTensor| (planner.is_temporary(part), part.layout.end() - part.layout.offset);
    let order = parts.iter().max_by_key(stored).map(PlannedTensor::order).unwrap_or_default();
    let whole = planner.allocate_in(parts[0].dtype, shape, &order)?;
    let axis = args.axis("dim", shape.len())?;
    let mut start = 0;
    for part in parts {
        let length = part.shape()[axis];
        planner.copy(part, whole.narrowed(axis, start, length))?;
        start += length;
    }
    Ok(whole)
}

fn index_select(
    planner: &mut CpuPlanner<'_>,
    args: &Args<'_>,
    operands: &[PlannedTensor],
    shape: &[usize],
) -> Result<PlannedTensor> {
    let order = operands[0].order();
    let axis = args.axis("dim", shape.len())?;
    let source = operands[0].permuted(&order);
    let position = order.iter().position(|own| *own == axis).unwrap_or(0);
    let sizes = [&source.shape()[..position], &source.shape()[position..=position], &source.shape()[position + 1..]]
        .map(|dims| dims.iter().product());
    let source = planner.reshaped(source, &sizes)?;
    let indices = planner.contiguous(operands[1].clone())?;
    let output = planner.allocate_in(source.dtype, shape, &order)?;
    planner
        .push(Gather::new(source.clone(), indices.clone(), output.clone()), [&source, &indices, &output])
        .map(|()| output)
}

fn reduce(
    planner: &mut CpuPlanner<'_>,
    args: &Args<'_>,
    fold: Fold,
    input: &PlannedTensor,
    shape: &[usize],
) -> Result<PlannedTensor> {
    let reduced = args.reduced_axes("dim", input.rank())?;
    let mut outer = input.order();
    let kept_shape: Vec<usize> =
        (0..input.rank()).map(|axis| if reduced.contains(&axis) { 1 } else { input.shape()[axis] }).collect();
    let output = planner.allocate_in(DType::F32, &kept_shape, &outer)?;
    outer.retain(|axis| input.shape()[*axis] > 1);
    // The run is as many innermost dims as are dense and are either all reduced or all kept.
    let folds_runs = outer.last().is_none_or(|axis| reduced.contains(axis));
    let mut run = 1;
    while let Some(axis) = outer.pop_if(|axis| input.strides()[*axis] == run && reduced.contains(axis) == folds_runs) {
        run *= input.shape()[axis];
    }
    let (offsets, starts): (Vec<usize>, Vec<usize>) = outer.iter().partition(|axis| reduced.contains(axis));
    let starts = input.offsets(starts);
    let offsets = input.offsets(offsets);
    planner.push(
        Reduce { fold, input: input.clone(), starts, offsets, run, folds_runs, output: output.clone() },
        [input, &output],
    )?;
    planner.reshaped(output, shape)
}

fn reference(
    planner: &mut CpuPlanner<'_>,
    call: &Specialized,
    operands: Vec<PlannedTensor>,
    dtypes: &[DType],
    overwrites_operand: bool,
) -> Result<Vec<PlannedTensor>> {
    let operands = operands.into_iter().map(|operand| planner.contiguous(operand)).collect::<Result<Vec<_>>>()?;
    let written = if planner.source.in_place.contains(&planner.current) { call.written()? } else { None };
    let update = match written {
        Some(written) => {
            require(planner.is_output(&operands[0]), "an update in place")?;
            Update::OfInput(Journal::new(written))
        }
        None if overwrites_operand => Update::OfTemporary,
        None => Update::None,
    };
    let results = match update {
        Update::None => {
            let allocate = |(dtype, shape): (&DType, Vec<usize>)| planner.allocate(*dtype, &shape);
            dtypes.iter().zip(call.shapes()).map(allocate).collect::<Result<_>>()?
        }
        _ => vec![operands[0].clone()],
    };
    let is_filled = operands.iter().chain(&results).all(|value| value.layout.numel() > 0);
    let typed = dtypes
        .first()
        .filter(|_| is_filled)
        .map(|result| typed::kernel(&call.args(), *result, planner.source.instructions));
    let kernel = typed.transpose()?.flatten().map_or_else(|| call.kernel(), Ok)?;
    let kernel = Reference::new(kernel, operands.clone(), results.clone(), update);
    planner.push(kernel, operands.iter().chain(&results))?;
    Ok(results)
}
