//! Python's `Partitioner` and `Backend` objects behind the Rust traits.

use std::sync::Arc;

use depute::ir::{Compiled, Delegate, NodeId, NodeView, Options, Sizes, TensorMut, TensorRef};
use depute::lower::{Declined, GraphView, PluginError, RegionView, Settings, Tags};
use depute::runtime::{BackendError, Context, Executable, Loader, Prepared};
use depute::{Backend, Backends, Partitioner, Target};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict};

use crate::errors::{calling, exception};
use crate::{nodes, tensors};

/// The built-in backends and these.
pub fn backends_with(py: Python<'_>, objects: &[Bound<'_, PyAny>]) -> PyResult<Backends> {
    objects.iter().try_fold(crate::backends(py)?, |backends, object| {
        let own = PythonBackend { name: object.getattr("name")?.extract()?, object: Arc::new(object.clone().unbind()) };
        Ok(backends.with(own.clone(), own))
    })
}

/// Each is a target's text or a `Partitioner`.
pub fn partitioners(targets: &[Py<PyAny>], backends: &Backends) -> PyResult<Vec<Box<dyn Partitioner>>> {
    let each = |target: &Py<PyAny>| {
        Python::attach(|py| {
            if let Ok(text) = target.extract::<String>(py) {
                return Target::parse(&text).and_then(|target| target.partitioners(backends)).map_err(exception);
            }
            let object = target.bind(py);
            let mut settings = Settings::default();
            let backend =
                backends.get(&object.call_method0("_backend_name")?.extract::<String>()?).map_err(exception)?;
            (settings.min_nodes, settings.max_regions) =
                (object.getattr("min_nodes")?.extract()?, object.getattr("max_regions")?.extract()?);
            (settings.max_weight_bytes, settings.connected) =
                (object.getattr("max_weight_bytes")?.extract()?, object.getattr("connected")?.extract()?);
            settings.options = py.get_type::<PyDict>().call1((object.getattr("options")?,))?.extract()?;
            Ok(vec![
                Box::new(PythonPartitioner { object: target.clone_ref(py), backend, settings }) as Box<dyn Partitioner>
            ])
        })
    };
    Ok(targets.iter().map(each).collect::<PyResult<Vec<_>>>()?.into_iter().flatten().collect())
}

/// For the hooks that cannot fail. Lowering catches the unwinding, and reports it as that plugin's error.
fn verdict(ask: impl FnOnce(Python<'_>) -> PyResult<Option<String>>) -> Result<(), Declined> {
    let reason = calling(ask).unwrap_or_else(|error| std::panic::resume_unwind(Box::new(error.to_string())));
    reason.map_or(Ok(()), |why| Err(Declined::because(why)))
}

struct PythonPartitioner {
    object: Py<PyAny>,
    backend: Arc<dyn Backend>,
    settings: Settings,
}

impl Partitioner for PythonPartitioner {
    fn backend(&self) -> &dyn Backend {
        &*self.backend
    }

    fn partition(&self, graph: GraphView<'_>, tags: &mut Tags) -> Result<(), PluginError> {
        let choices: Vec<(String, Vec<usize>, String)> = calling(|py| {
            let candidates = nodes::tuple(py, graph.candidates().map(|node| nodes::call(py, node)))?;
            self.object.bind(py).call_method1("_choices", (candidates,))?.extract()
        })?;
        for (kind, ids, why) in choices {
            let ids = ids.into_iter().map(NodeId::new);
            match &*kind {
                "together" => tags.claim_together(ids),
                "alone" => tags.claim_alone(ids),
                "decline" => ids.for_each(|id| tags.decline(id, Declined::because(&why))),
                "exclude" => ids.for_each(|id| tags.exclude(id, &why)),
                _ => ids.for_each(|id| tags.claim(id)),
            }
        }
        Ok(())
    }

    fn settings(&self) -> Settings {
        self.settings.clone()
    }

    fn review(&self, region: RegionView<'_>) -> Result<(), Declined> {
        verdict(|py| {
            self.object
                .bind(py)
                .call_method1("_review", (nodes::tuple(py, region.calls().map(|node| nodes::call(py, node)))?,))?
                .extract()
        })
    }
}

#[derive(Clone)]
struct PythonBackend {
    name: String,
    object: Arc<Py<PyAny>>,
}

impl Backend for PythonBackend {
    fn name(&self) -> &str {
        &self.name
    }

    fn supports(&self, node: NodeView<'_>) -> Result<(), Declined> {
        verdict(|py| self.object.bind(py).call_method1("_supports", (nodes::call(py, node)?,))?.extract())
    }

    fn compile(&self, region: &depute::Program, options: &Options) -> Result<Compiled, PluginError> {
        calling(|py| {
            let graph = region.graph();
            let weights = PyDict::new(py);
            for (node, tensor) in graph.nodes().filter_map(|node| Some((node, node.node().as_constant()?))) {
                let dense = tensor.contiguous().map_err(exception)?;
                weights.set_item(&*node.name, tensors::copied(py, dense.as_ref().map_err(exception)?)?)?;
            }
            let inputs = nodes::tuple(py, graph.inputs().map(|node| nodes::value(py, node)))?;
            let calls =
                nodes::tuple(py, graph.nodes().filter(|node| node.op().is_some()).map(|node| nodes::call(py, node)))?;
            let outputs = nodes::tuple(py, graph.outputs().iter().map(|id| nodes::value(py, graph.node(*id))))?;
            let described = py.import("depute.plugins")?.getattr("Region")?.call1((inputs, calls, outputs, weights))?;
            Ok(Compiled::new(
                self.object.bind(py).call_method1("compile", (described, options))?.extract()?,
                Vec::new(),
            ))
        })
    }
}

impl Loader for PythonBackend {
    fn name(&self) -> &str {
        &self.name
    }

    fn load(&self, delegate: &Delegate) -> Result<Box<dyn Executable>, BackendError> {
        let function =
            calling(|py| self.object.call_method1(py, "_load", (PyBytes::new(py, &delegate.compiled.blob),)))?;
        Ok(Box::new(Function(Arc::new(function))))
    }
}

#[derive(Clone)]
struct Function(Arc<Py<PyAny>>);

impl Executable for Function {
    fn prepare(&self, _: &Sizes, _: usize) -> Result<Box<dyn Prepared>, BackendError> {
        Ok(Box::new(self.clone()))
    }
}

impl Prepared for Function {
    fn run(
        &mut self,
        inputs: &[TensorRef<'_>],
        outputs: &mut [TensorMut<'_>],
        _: Context<'_>,
    ) -> Result<(), BackendError> {
        calling(|py| tensors::call_on_arrays(self.0.bind(py), inputs, outputs))
    }
}
