//! Snapshots of nodes, as the classes of `depute.nodes`.

use depute::ir::{Arg, Dim, Graph, NodeView, Rewriter, Tensor, TensorType};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use crate::errors::exception;

pub type Object<'py> = PyResult<Bound<'py, PyAny>>;

pub fn class<'py>(py: Python<'py>, name: &str) -> Object<'py> {
    py.import("depute.nodes")?.getattr(name)
}

pub fn tuple<'py>(py: Python<'py>, items: impl Iterator<Item = Object<'py>>) -> Object<'py> {
    Ok(PyTuple::new(py, items.collect::<PyResult<Vec<_>>>()?)?.into_any())
}

fn size<'py>(py: Python<'py>, dim: &Dim) -> Object<'py> {
    dim.as_const().map_or_else(|| dim.to_string().into_bound_py_any(py), |value| value.into_bound_py_any(py))
}

/// An element of a tuple is named by its producer and its position, so that a plugin never meets a getitem.
fn named<'py>(py: Python<'py>, producer: NodeView<'_>, index: Option<usize>, tensor: &TensorType) -> Object<'py> {
    let name = index.map_or(producer.name.to_string(), |index| format!("{}.{index}", producer.name));
    let shape = tuple(py, tensor.shape.iter().map(|dim| size(py, dim)))?;
    let value =
        class(py, "Value")?.call1((name, tensor.dtype.torch_name(), shape, producer.as_constant().is_some()))?;
    if let Some(weight) = producer.as_constant() {
        value.call_method1("_attach", (Weight(weight.clone()),))?;
    }
    Ok(value)
}

/// A weight's values, which are read only if a plugin asks.
#[pyclass(frozen, module = "depute._native")]
pub struct Weight(Tensor);

#[pymethods]
impl Weight {
    fn array<'py>(&self, py: Python<'py>) -> Object<'py> {
        crate::tensors::dense_copy(py, &self.0)
    }
}

pub fn values<'py, 'a>(py: Python<'py>, nodes: impl Iterator<Item = NodeView<'a>>) -> Object<'py> {
    tuple(py, nodes.map(|node| value(py, node)))
}

/// Those of `nodes` that are calls.
pub fn calls<'py, 'a>(py: Python<'py>, nodes: impl Iterator<Item = NodeView<'a>>) -> Object<'py> {
    tuple(py, nodes.filter(|node| node.op().is_some()).map(|node| call(py, node)))
}

pub fn value<'py>(py: Python<'py>, node: NodeView<'_>) -> Object<'py> {
    let index = if let depute::ir::NodeKind::GetItem { index, .. } = node.kind { Some(index) } else { None };
    node.tensor().map_or(Ok(py.None().into_bound(py)), |tensor| named(py, node.producer(), index, tensor))
}

/// `operand` gives the object for a tensor.
pub fn argument<'py>(py: Python<'py>, arg: &Arg, operand: &dyn Fn(depute::ir::NodeId) -> Object<'py>) -> Object<'py> {
    match arg {
        Arg::Bool(value) => value.into_bound_py_any(py),
        Arg::Int(dim) => size(py, dim),
        Arg::Float(value) => value.into_bound_py_any(py),
        Arg::Str(text) => (&**text).into_bound_py_any(py),
        Arg::DType(dtype) => dtype.torch_name().into_bound_py_any(py),
        Arg::Value(id) | Arg::Number(id) => operand(*id),
        Arg::List(items) => tuple(py, items.iter().map(|item| argument(py, item, operand))),
        _ => Ok(py.None().into_bound(py)),
    }
}

pub fn arguments<'py>(
    py: Python<'py>,
    args: &depute::ir::ops::Args<'_>,
    operand: &dyn Fn(depute::ir::NodeId) -> Object<'py>,
) -> PyResult<Bound<'py, PyDict>> {
    let by_name = PyDict::new(py);
    for (parameter, arg) in args.op().schema().parameters().iter().zip(args.values()) {
        by_name.set_item(parameter.name(), argument(py, arg, operand)?)?;
    }
    Ok(by_name)
}

pub fn call<'py>(py: Python<'py>, node: NodeView<'_>) -> Object<'py> {
    let Some(args) = node.args() else { return Ok(py.None().into_bound(py)) };
    let inputs = values(py, node.inputs())?;
    let result = |(index, tensor)| named(py, node, node.tensor().is_none().then_some(index), tensor);
    let results = tuple(py, node.val.tensors().iter().enumerate().map(result))?;
    let origin = node.origin.as_deref();
    let source_fn = origin.and_then(|origin| Some(&*origin.source_fn.as_ref()?.kind));
    let module = origin.and_then(|origin| origin.module());
    let source = origin.and_then(|origin| origin.source_line());
    let by_name = arguments(py, &args, &|id| value(py, node.sibling(id)))?;
    let shown = class(py, "Node")?.call1((
        node.id().index(),
        &*node.name,
        args.op().name(),
        by_name,
        inputs,
        results,
        source_fn,
        module,
        source,
    ))?;
    if args.op().is_composite() {
        shown.call_method1("_attach", (LoneCall::of(node).map_err(exception)?,))?;
    }
    Ok(shown)
}

/// A composite call as a graph of its own, so that it can be expanded after its graph is gone.
#[pyclass(frozen, module = "depute._native")]
pub struct LoneCall(Graph);

impl LoneCall {
    fn of(call: NodeView<'_>) -> depute::ir::Result<LoneCall> {
        let mut rewriter = Rewriter::new();
        for operand in call.inputs() {
            let input = rewriter.builder().input(&operand.name, operand.val.clone());
            rewriter.replace(operand.id(), input);
        }
        rewriter.keep(call)?;
        rewriter.finish_with(&[]).map(LoneCall)
    }
}

#[pymethods]
impl LoneCall {
    fn parts<'py>(&self, py: Python<'py>) -> Object<'py> {
        let mut parts = Vec::new();
        for node in self.0.nodes() {
            node.for_each_part(&mut |part| {
                parts.extend(part.op().filter(|op| !op.is_composite()).map(|_| call(py, part)))
            });
        }
        tuple(py, parts.into_iter())
    }
}
