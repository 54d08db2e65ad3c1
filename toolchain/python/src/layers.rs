//! Quantized ops and fused layers, as the classes of `depute.nodes`.

use depute::ir::{DType, Graph, NodeId, Tensor};
use depute::kit::FusedLayer;
use depute::quantization::{Activation, Granularity, Operand, Parameters, QuantizedOp, Scheme};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::errors::exception;
use crate::nodes::{Object, call, calls, class, value};
use crate::tensors::dense_copy;

fn optional<'py, T>(py: Python<'py>, item: Option<T>, convert: impl FnOnce(T) -> Object<'py>) -> Object<'py> {
    item.map_or(Ok(py.None().into_bound(py)), convert)
}

fn vector<'py>(py: Python<'py>, dtype: DType, values: &[f64]) -> Object<'py> {
    dense_copy(py, &Tensor::from_values(dtype, &[values.len()], values).map_err(exception)?)
}

fn scheme<'py>(py: Python<'py>, graph: &Graph, scheme: &Scheme) -> Object<'py> {
    let fields = PyDict::new(py);
    fields.set_item("dtype", scheme.dtype.torch_name())?;
    fields.set_item("range", (scheme.range.start(), scheme.range.end()))?;
    let granularity = match scheme.granularity {
        Granularity::Channel { axis } => fields.set_item("axis", axis).map(|()| "channel")?,
        Granularity::Group { size } => fields.set_item("group_size", size).map(|()| "group")?,
        Granularity::Token => "token",
        _ => "tensor",
    };
    fields.set_item("granularity", granularity)?;
    match &scheme.parameters {
        Parameters::Static { scales, zero_points, .. } => {
            let flat = |values: &Tensor| vector(py, DType::F64, &values.to_vec().map_err(exception)?);
            fields.set_item("scales", flat(scales)?)?;
            fields.set_item("zero_points", optional(py, zero_points.as_ref(), flat)?)?;
        }
        Parameters::Dynamic { scales, zero_points, choice, .. } => {
            fields.set_item("scales", value(py, graph.node(*scales))?)?;
            fields.set_item("zero_points", optional(py, *zero_points, |id| value(py, graph.node(id)))?)?;
            if let Some(choice) = choice {
                let source = value(py, graph.node(choice.source))?;
                fields.set_item("choice", class(py, "Choice")?.call1((source, choice.is_symmetric, choice.eps))?)?;
            }
        }
        _ => {}
    }
    class(py, "Scheme")?.call((), Some(&fields))
}

fn operand<'py>(py: Python<'py>, graph: &Graph, operand: &Operand) -> Object<'py> {
    let described = optional(py, operand.scheme.as_ref(), |own| scheme(py, graph, own))?;
    class(py, "Operand")?.call1((value(py, graph.node(operand.value))?, described))
}

fn activation<'py>(py: Python<'py>, graph: &Graph, activation: &Activation) -> Object<'py> {
    let clamp = activation.clamp.clone().map(std::ops::RangeInclusive::into_inner);
    class(py, "Activation")?.call1((call(py, graph.node(activation.node))?, clamp))
}

fn calls_of<'py>(py: Python<'py>, graph: &Graph, ids: &[NodeId]) -> Object<'py> {
    calls(py, ids.iter().map(|id| graph.node(*id)))
}

pub fn quantized<'py>(py: Python<'py>, graph: &Graph, op: &QuantizedOp) -> Object<'py> {
    class(py, "QuantizedOp")?.call1((
        call(py, graph.node(op.op))?,
        crate::nodes::tuple(py, op.operands.iter().map(|own| operand(py, graph, own)))?,
        optional(py, op.bias.as_ref(), |own| operand(py, graph, own))?,
        optional(py, op.residual.as_ref(), |own| operand(py, graph, own))?,
        optional(py, op.activation.as_ref(), |own| activation(py, graph, own))?,
        optional(py, op.output.as_ref(), |own| scheme(py, graph, own))?,
        value(py, graph.node(op.result))?,
        calls_of(py, graph, &op.nodes)?,
        calls_of(py, graph, &op.shared_nodes)?,
    ))
}

pub fn fused<'py>(py: Python<'py>, graph: &Graph, layer: &FusedLayer) -> Object<'py> {
    class(py, "FusedLayer")?.call1((
        call(py, graph.node(layer.op))?,
        value(py, graph.node(layer.input))?,
        value(py, graph.node(layer.weight))?,
        optional(py, layer.scale.as_ref(), |values| vector(py, DType::F32, values))?,
        optional(py, layer.bias.as_ref(), |values| vector(py, DType::F32, values))?,
        optional(py, layer.residual, |id| value(py, graph.node(id)))?,
        optional(py, layer.activation.as_ref(), |own| activation(py, graph, own))?,
        value(py, graph.node(layer.result))?,
        calls_of(py, graph, &layer.nodes)?,
    ))
}
