//! The quantized view, as a plugin reads it.

use std::ptr::null;

use depute_ir::quantization::{Granularity, Operand, Parameters, QuantizedOp, Scheme};
use depute_ir::{DType, Tensor};
use depute_runtime::BackendError;

use super::graph::{LentGraph, number_of};
use crate::convert::code_of;
use crate::types::{DEPUTE_NO_NODE, DeputeGranularity, DeputeOperand, DeputeQuantizedOp, DeputeScheme};

pub fn describe(lent: &LentGraph<'_>, op: &QuantizedOp) -> Result<DeputeQuantizedOp, BackendError> {
    let operand = |operand: &Operand| -> Result<_, BackendError> {
        Ok(DeputeOperand { node: number_of(operand.value), scheme: scheme(lent, operand.scheme.as_ref())? })
    };
    let optional = |given: &Option<Operand>| -> Result<_, BackendError> {
        given.as_ref().map_or(Ok(null()), |given| Ok(lent.arena.one(operand(given)?)))
    };
    let mut nodes = [&op.shared_nodes[..], &op.nodes].concat();
    nodes.sort_unstable();
    Ok(DeputeQuantizedOp {
        op: number_of(op.op),
        operands: lent.arena.list(op.operands.iter().map(operand).collect::<Result<Vec<_>, _>>()?),
        operand_count: op.operands.len(),
        bias: optional(&op.bias)?,
        residual: optional(&op.residual)?,
        activation: op.activation.as_ref().map_or(DEPUTE_NO_NODE, |activation| number_of(activation.node)),
        output: scheme(lent, op.output.as_ref())?,
        result: number_of(op.result),
        node_count: nodes.len(),
        nodes: lent.arena.list(nodes.into_iter().map(number_of)),
    })
}

fn scheme(lent: &LentGraph<'_>, scheme: Option<&Scheme>) -> Result<*const DeputeScheme, BackendError> {
    let Some(scheme) = scheme else { return Ok(null()) };
    let (granularity, axis, group_size) = match scheme.granularity {
        Granularity::Tensor => (DeputeGranularity::Tensor, 0, 0),
        Granularity::Channel { axis } => (DeputeGranularity::Channel, axis, 0),
        Granularity::Token => (DeputeGranularity::Token, 0, 0),
        Granularity::Group { size } => (DeputeGranularity::Group, 0, size),
        _ => (DeputeGranularity::Other, 0, 0),
    };
    let mut described = DeputeScheme {
        dtype: code_of(scheme.dtype),
        min: *scheme.range.start(),
        max: *scheme.range.end(),
        granularity,
        axis,
        group_size,
        scales: null(),
        zero_points: null(),
        scales_node: DEPUTE_NO_NODE,
        zero_points_node: DEPUTE_NO_NODE,
    };
    let as_f64 =
        |values: &Tensor| lent.tensor(&Tensor::from_values(DType::F64, values.shape(), &values.to_vec::<f64>()?)?);
    match &scheme.parameters {
        Parameters::Static { scales, zero_points, .. } => {
            described.scales = as_f64(scales)?;
            described.zero_points = zero_points.as_ref().map_or(Ok(null()), as_f64)?;
        }
        Parameters::Dynamic { scales, zero_points, .. } => {
            described.scales_node = number_of(*scales);
            described.zero_points_node = zero_points.map_or(DEPUTE_NO_NODE, number_of);
        }
        _ => return Err("a scheme has no C form".into()),
    }
    Ok(lent.arena.one(described))
}
