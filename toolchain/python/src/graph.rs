//! A graph for a Python plugin to search, and to run the kit's passes and its own on.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use depute::ir::{self, Arg, DType, NodeId, NodeKind, NodeView, Rewriter, Tensor, passes, rewrite};
use depute::kit::{self, Arena, ChannelOrder, FusedLayer, Layouts, Lifetime};
use depute::quantization::QuantizedOp;
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyFloat, PyInt, PyList, PyString, PyTuple};

use crate::errors::exception;
use crate::layers;
use crate::nodes::{self, Object};
use crate::patterns::Pattern;
use crate::tensors::Lent;

#[pyclass(frozen, module = "depute._native")]
pub struct Graph(pub ir::Graph);

const DTYPES: [DType; 10] = {
    use DType::*;
    [Bool, U8, I8, I16, I32, I64, F16, BF16, F32, F64]
};

fn dtype(name: &str) -> PyResult<DType> {
    let found = DTYPES.into_iter().find(|dtype| [dtype.torch_name(), dtype.name()].contains(&name));
    found.ok_or_else(|| PyValueError::new_err(format!("`{name}` is no dtype")))
}

impl Graph {
    /// A `depute.Graph` of these calls.
    pub fn shown<'py, 'a>(
        py: Python<'py>,
        graph: &ir::Graph,
        calls: impl Iterator<Item = NodeView<'a>>,
    ) -> Object<'py> {
        py.import("depute.graph")?.getattr("Graph")?.call1((nodes::calls(py, calls)?, Graph(graph.clone())))
    }

    pub fn whole<'py>(py: Python<'py>, graph: &ir::Graph) -> Object<'py> {
        Graph::shown(py, graph, graph.nodes())
    }

    fn after<'py>(py: Python<'py>, pass: ir::Result<ir::Graph>) -> Object<'py> {
        Graph::whole(py, &pass.map_err(exception)?)
    }
}

#[pymethods]
impl Graph {
    fn inputs<'py>(&self, py: Python<'py>) -> Object<'py> {
        nodes::values(py, self.0.inputs())
    }

    fn outputs<'py>(&self, py: Python<'py>) -> Object<'py> {
        nodes::values(py, self.0.outputs().iter().map(|id| self.0.node(*id)))
    }

    fn matches(&self, pattern: &Pattern) -> PyResult<Vec<Vec<usize>>> {
        let calls = self.0.nodes().filter(|node| node.op().is_some());
        let found = ir::guarded(|| Ok(Vec::from_iter(calls.filter_map(|node| pattern.0.match_at(node)))));
        let found = found.map_err(|message| exception(depute::Error::Check(message)))?;
        Ok(found.into_iter().map(|ids| ids.into_iter().map(NodeId::index).collect()).collect())
    }

    fn quantized_ops<'py>(&self, py: Python<'py>) -> Object<'py> {
        nodes::tuple(py, QuantizedOp::all(&self.0).iter().map(|op| layers::quantized(py, &self.0, op)))
    }

    fn fused_layers<'py>(&self, py: Python<'py>) -> Object<'py> {
        nodes::tuple(py, FusedLayer::all(&self.0).iter().map(|layer| layers::fused(py, &self.0, layer)))
    }

    /// `needs_last` has the calls that care, by id. It gives the ids of those that are channels last, and the values
    /// that are transposed.
    fn layouts<'py>(
        &self,
        py: Python<'py>,
        needs_last: HashMap<usize, bool>,
    ) -> PyResult<(Vec<usize>, Bound<'py, PyAny>)> {
        let order = |is_last: &bool| if *is_last { ChannelOrder::Last } else { ChannelOrder::First };
        let layouts = Layouts::assign(&self.0, |node| needs_last.get(&node.id().index()).map(order));
        let last = (0..self.0.node_count()).filter(|id| layouts.order(NodeId::new(*id)) == ChannelOrder::Last);
        Ok((last.collect(), nodes::values(py, layouts.transposed().iter().map(|id| self.0.node(*id)))?))
    }

    /// Replaces these composite calls by their expansions, one level deep.
    fn expand<'py>(&self, py: Python<'py>, ids: HashSet<usize>) -> Object<'py> {
        let one_level: ir::ops::KeepWhole = Arc::new(|_| true);
        let expanded = rewrite(&self.0, |rewriter, node| match ids.contains(&node.id().index()) {
            true => rewriter.expand_call(node, &one_level),
            false => rewriter.keep(node).map(drop),
        });
        Graph::after(py, expanded.map(passes::remove_dead_nodes))
    }

    fn fold_constants<'py>(&self, py: Python<'py>) -> Object<'py> {
        Graph::after(py, kit::fold_constants(&self.0))
    }

    fn fold_batch_norms<'py>(&self, py: Python<'py>) -> Object<'py> {
        Graph::after(py, kit::fold_batch_norms(&self.0))
    }

    fn remove_identities<'py>(&self, py: Python<'py>) -> Object<'py> {
        Graph::after(py, kit::remove_identities(&self.0))
    }

    fn convert_dtype<'py>(&self, py: Python<'py>, from: &str, to: &str) -> Object<'py> {
        Graph::after(py, kit::convert_dtype(&self.0, dtype(from)?, dtype(to)?))
    }

    /// `replacements` has a `Call`, a `Value` or an array for some calls, by id.
    fn rewrite<'py>(&self, py: Python<'py>, replacements: HashMap<usize, Bound<'py, PyAny>>) -> Object<'py> {
        let named = |node: NodeView<'_>| match node.kind {
            NodeKind::GetItem { index, .. } => (format!("{}.{index}", node.producer().name), node.id()),
            _ => (node.name.to_string(), node.id()),
        };
        let emitter = Emitter { values: self.0.nodes().map(named).collect(), symbols: self.0.free_symbols() };
        let rewritten = rewrite(&self.0, |rewriter, node| {
            let Some(replacement) = replacements.get(&node.id().index()) else {
                return Ok(rewriter.keep(node).map(drop)?);
            };
            let new = emitter.arg(rewriter, replacement, "Tensor")?.as_operand();
            let new = new.filter(|new| rewriter.builder().node(*new).val.may_equal(&node.val));
            let mismatch = || ir::Error::Invalid(format!("its replacement does not give {}", node.val)).at(node);
            rewriter.replace(node.id(), new.ok_or_else(mismatch)?);
            Ok::<_, RewriteError>(())
        });
        Graph::whole(py, &passes::remove_dead_nodes(rewritten.map_err(|error| error.0)?))
    }
}

struct RewriteError(PyErr);

impl From<ir::Error> for RewriteError {
    fn from(error: ir::Error) -> Self {
        RewriteError(exception(depute::Error::Usage(error.to_string())))
    }
}

impl From<PyErr> for RewriteError {
    fn from(error: PyErr) -> Self {
        RewriteError(error)
    }
}

/// Adds what a Python pass describes to the new graph.
struct Emitter<'a> {
    /// The old graph's values, by the names that Python knows.
    values: HashMap<String, NodeId>,
    symbols: &'a [ir::Symbol],
}

impl Emitter<'_> {
    /// `kind` is the parameter's type in its schema, which says what a string stands for.
    fn arg(&self, rewriter: &mut Rewriter, object: &Bound<'_, PyAny>, kind: &str) -> Result<Arg, RewriteError> {
        let py = object.py();
        if object.is_instance(&py.import("depute.kit")?.getattr("Call")?)? {
            return self.call(rewriter, object);
        }
        if object.is_instance(&nodes::class(py, "Value")?)? {
            let name: String = object.getattr("name")?.extract()?;
            let old =
                self.values.get(&name).ok_or_else(|| PyValueError::new_err(format!("`{name}` is of another graph")))?;
            return Ok(rewriter.get(*old)?.into());
        }
        if object.is_instance_of::<PyList>() || object.is_instance_of::<PyTuple>() {
            let items = object.try_iter()?.map(|item| self.arg(rewriter, &item?, kind));
            return Ok(Arg::List(items.collect::<Result<_, _>>()?));
        }
        if object.is_instance_of::<PyString>() {
            let text: String = object.extract()?;
            return Ok(match kind.trim_end_matches('?') {
                "ScalarType" => dtype(&text)?.into(),
                "str" | "Device" | "Layout" | "MemoryFormat" => text.as_str().into(),
                _ => ir::Dim::parse(&text, self.symbols)?.into(),
            });
        }
        Ok(match object {
            _ if object.is_none() => Arg::None,
            _ if object.is_instance_of::<PyBool>() => object.extract::<bool>()?.into(),
            _ if object.is_instance_of::<PyInt>() => object.extract::<i64>()?.into(),
            _ if object.is_instance_of::<PyFloat>() => object.extract::<f64>()?.into(),
            _ => {
                let array = py.import("depute._arrays")?.call_method1("to_array", (object,))?;
                rewriter.builder().constant("constant", Tensor::copy_of(Lent::new(&array)?.tensor())?).into()
            }
        })
    }

    fn call(&self, rewriter: &mut Rewriter, call: &Bound<'_, PyAny>) -> Result<Arg, RewriteError> {
        let name: String = call.getattr("op")?.extract()?;
        let op = ir::Op::find(&name).ok_or_else(|| PyValueError::new_err(format!("there is no op `{name}`")))?;
        let mut positional = call.getattr("args")?.extract::<Vec<Bound<'_, PyAny>>>()?.into_iter();
        let mut by_name: HashMap<String, Bound<'_, PyAny>> = call.getattr("kwargs")?.extract()?;
        let mut args = Vec::new();
        for parameter in op.schema().parameters() {
            let missing = || PyTypeError::new_err(format!("{name} needs `{}`", parameter.name()));
            args.push(match positional.next().or_else(|| by_name.remove(parameter.name())) {
                Some(given) => self.arg(rewriter, &given, parameter.kind())?,
                None => parameter.default().cloned().ok_or_else(missing)?,
            });
        }
        if positional.next().is_some() || !by_name.is_empty() {
            return Err(PyTypeError::new_err(format!("{name} is given arguments that it does not take")).into());
        }
        Ok(rewriter.builder().call_op(op, args)?.into())
    }
}

/// Each value has its bytes, and its first and last step. It gives their offsets and the size of the whole.
#[pyfunction]
pub fn plan_arena(values: Vec<(usize, usize, usize)>, alignment: usize) -> (Vec<usize>, usize) {
    let lifetimes: Vec<Lifetime> =
        values.into_iter().map(|(bytes, first, last)| Lifetime { bytes, first, last }).collect();
    let arena = Arena::plan(&lifetimes, alignment);
    (arena.offsets, arena.bytes)
}
