//! Python's `Partitioner` objects behind the Rust trait.

use std::sync::Arc;

use depute::ir::NodeId;
use depute::lower::{Declined, GraphView, PluginError, RegionView, Settings, Tags};
use depute::{Backend, Backends, Partitioner, Target};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::backend::verdict;
use crate::errors::{calling, exception};
use crate::graph::Graph;
use crate::nodes;

/// Each is a target's text or a `Partitioner`.
pub fn partitioners(targets: &[Py<PyAny>], backends: &Backends) -> PyResult<Vec<Box<dyn Partitioner>>> {
    let mut all = Vec::new();
    for target in targets {
        Python::attach(|py| {
            if let Ok(text) = target.extract::<String>(py) {
                all.extend(Target::parse(&text).and_then(|target| target.partitioners(backends)).map_err(exception)?);
                return PyResult::Ok(());
            }
            let name: String = target.call_method0(py, "_backend_name")?.extract(py)?;
            all.push(Box::new(PythonPartitioner::new(target.bind(py), backends.get(&name).map_err(exception)?)?));
            Ok(())
        })?;
    }
    Ok(all)
}

pub struct PythonPartitioner {
    object: Py<PyAny>,
    backend: Arc<dyn Backend>,
    settings: Settings,
}

impl PythonPartitioner {
    pub fn new(object: &Bound<'_, PyAny>, backend: Arc<dyn Backend>) -> PyResult<Self> {
        let mut settings = Settings::default();
        settings.min_nodes = object.getattr("min_nodes")?.extract()?;
        settings.max_regions = object.getattr("max_regions")?.extract()?;
        settings.max_weight_bytes = object.getattr("max_weight_bytes")?.extract()?;
        settings.connected = object.getattr("connected")?.extract()?;
        settings.options = object.py().get_type::<PyDict>().call1((object.getattr("options")?,))?.extract()?;
        Ok(PythonPartitioner { object: object.clone().unbind(), backend, settings })
    }
}

impl Partitioner for PythonPartitioner {
    fn backend(&self) -> &dyn Backend {
        &*self.backend
    }

    fn partition(&self, graph: GraphView<'_>, tags: &mut Tags) -> Result<(), PluginError> {
        let choices: Vec<(String, Vec<usize>, String)> = calling(|py| {
            let candidates = Graph::shown(py, graph.graph(), graph.candidates())?;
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
            let calls = nodes::calls(py, region.calls())?;
            let inputs = nodes::values(py, region.inputs())?;
            let outputs = nodes::values(py, region.outputs())?;
            let bytes = (region.boundary_bytes(), region.weight_bytes());
            self.object.bind(py).call_method1("_review", (calls, inputs, outputs, bytes))?.extract()
        })
    }
}
