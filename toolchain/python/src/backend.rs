//! Python's `Backend` objects behind the Rust traits.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use depute::abi::Plugin;
use depute::conformance::Conformance;
use depute::ir::{self, Compiled, Delegate, DelegatedOp, Dim, NodeId, NodeView, Options, Symbol, TensorMut, TensorRef};
use depute::lower::{Declined, DeviceProfile, Matcher, PluginError, Tolerance};
use depute::quantization::QuantizedOp;
use depute::runtime::{BackendError, Context, Executable, Loader, Prepared, Profile};
use depute::{Backend, Backends, Partitioner};
use pyo3::exceptions::{PyKeyError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict};

use crate::errors::{calling, calling_or_unwind, detached, exception};
use crate::graph::Graph;
use crate::partitioner::PythonPartitioner;
use crate::patterns::Pattern;
use crate::program::Program;
use crate::{layers, nodes, tensors};

/// The built-in backends, those that installed packages register, and these.
pub fn backends_with(py: Python<'_>, objects: &[Bound<'_, PyAny>]) -> PyResult<Backends> {
    let mut backends = crate::backends(py)?;
    let mut installed: Vec<Bound<'_, PyAny>> = py.import("depute._discovery")?.call_method0("installed")?.extract()?;
    let is_built_in = |name: String| backends.get(&name).is_ok();
    installed.retain(|object| !object.getattr("name").and_then(|name| name.extract()).is_ok_and(is_built_in));
    let library = py.import("depute.libraries")?.getattr("Library")?;
    for object in installed.iter().chain(objects) {
        if object.is_instance(&library)? {
            let plugin = open_library(object.getattr("path")?.extract()?)?;
            backends = backends.with(plugin.clone(), plugin);
            continue;
        }
        let own = PythonBackend { name: object.getattr("name")?.extract()?, object: Arc::new(object.clone().unbind()) };
        backends = backends.with(own.clone(), own);
    }
    Ok(backends)
}

fn open_library(path: PathBuf) -> PyResult<Plugin> {
    // SAFETY: the user has named the library, and so answers for it.
    unsafe { Plugin::open(&path) }.map_err(|error| exception(depute::Error::Format(error.to_string())))
}

/// The name of the backend in a shared library.
#[pyfunction]
pub fn library_name(path: PathBuf) -> PyResult<String> {
    Ok(Backend::name(&open_library(path)?).to_owned())
}

/// What the conformance kit covered, as text and as JSON.
#[pyfunction]
pub fn check_backend(
    py: Python<'_>,
    target: &str,
    backends: Vec<Bound<'_, PyAny>>,
    extreme_values: bool,
    samples: Vec<PyRef<'_, Program>>,
) -> PyResult<(String, String)> {
    let backends = backends_with(py, &backends)?;
    let kit = Conformance::new(target).with_samples(samples.iter().map(|sample| sample.program.clone()));
    let kit = if extreme_values { kit.with_extreme_values() } else { kit };
    let coverage = detached(py, || kit.run(&backends))?;
    Ok((coverage.to_string(), serde_json::json!(coverage).to_string()))
}

/// `ask` gives the plugin's reason for declining, if it has one.
pub fn verdict(ask: impl FnOnce(Python<'_>) -> PyResult<Option<String>>) -> Result<(), Declined> {
    calling_or_unwind(ask).map_or(Ok(()), |why| Err(Declined::because(why)))
}

#[derive(Clone)]
struct PythonBackend {
    name: String,
    object: Arc<Py<PyAny>>,
}

impl PythonBackend {
    /// The hook of this name, unless the backend has left it as it is in `Backend`.
    fn hook<'py>(&self, py: Python<'py>, name: &str) -> PyResult<Option<Bound<'py, PyAny>>> {
        let hook = self.object.bind(py).call_method1("_hook", (name,))?;
        Ok(Some(hook).filter(|hook| !hook.is_none()))
    }

    fn ask_with_options<T>(
        &self,
        name: &str,
        options: &Options,
        read: impl FnOnce(Bound<'_, PyAny>) -> PyResult<T>,
    ) -> Option<T> {
        calling_or_unwind(|py| {
            let answer = self.hook(py, name)?.map(|hook| hook.call1((options,))).transpose()?;
            answer.filter(|answer| !answer.is_none()).map(read).transpose()
        })
    }
}

impl Backend for PythonBackend {
    fn name(&self) -> &str {
        &self.name
    }

    fn supports(&self, node: NodeView<'_>) -> Result<(), Declined> {
        verdict(|py| self.object.bind(py).call_method1("_supports", (nodes::call(py, node)?,))?.extract())
    }

    fn supports_quantized(&self, graph: &ir::Graph, op: &QuantizedOp) -> Option<Result<(), Declined>> {
        calling_or_unwind(|py| Ok(self.hook(py, "supports_quantized")?.map(drop)))?;
        Some(verdict(|py| {
            self.object.bind(py).call_method1("_supports_quantized", (layers::quantized(py, graph, op)?,))?.extract()
        }))
    }

    fn patterns(&self) -> Vec<Box<dyn Matcher>> {
        calling_or_unwind(|py| {
            let patterns: Vec<PyRef<'_, Pattern>> = self.object.bind(py).call_method0("_patterns")?.extract()?;
            Ok(patterns.iter().map(|pattern| Box::new(pattern.0.clone()) as Box<dyn Matcher>).collect())
        })
    }

    fn supports_match(&self, graph: &ir::Graph, calls: &[NodeId]) -> Result<(), Declined> {
        verdict(|py| {
            let calls = nodes::calls(py, calls.iter().map(|id| graph.node(*id)))?;
            self.object.bind(py).call_method1("_supports_match", (calls,))?.extract()
        })
    }

    fn own_partitioner(&self, options: &Options) -> Option<Box<dyn Partitioner + '_>> {
        let read = |object: Bound<'_, PyAny>| PythonPartitioner::new(&object, Arc::new(self.clone()));
        Some(Box::new(self.ask_with_options("own_partitioner", options, read)?))
    }

    fn run_passes(&self, graph: &ir::Graph, options: &Options) -> Result<Option<ir::Graph>, PluginError> {
        calling(|py| {
            let Some(hook) = self.hook(py, "run_passes")? else { return Ok(None) };
            let after = hook.call1((Graph::whole(py, graph)?, options))?;
            if after.is_none() {
                return Ok(None);
            }
            Ok(Some(after.getattr("_native")?.extract::<PyRef<'_, Graph>>()?.0.clone()))
        })
    }

    fn compile(&self, region: &depute::Program, options: &Options) -> Result<Compiled, PluginError> {
        calling(|py| {
            let graph = region.graph();
            let weights = PyDict::new(py);
            for (node, tensor) in graph.nodes().filter_map(|node| Some((node, node.node().as_constant()?))) {
                weights.set_item(&*node.name, tensors::dense_copy(py, tensor)?)?;
            }
            let calls = Graph::whole(py, graph)?;
            let fields = (calls.getattr("inputs")?, &calls, calls.getattr("outputs")?, weights);
            let described = py.import("depute.plugins")?.getattr("Region")?.call1(fields)?;
            let blob = self.object.bind(py).call_method1("compile", (described, options))?;
            // Taking bytes one by one is slow for a blob that holds weights.
            let blob = blob.cast::<PyBytes>().map_or_else(|_| blob.extract(), |bytes| Ok(bytes.as_bytes().to_vec()))?;
            Ok(Compiled::new(blob, Vec::new()))
        })
    }

    /// A backend that cannot be imported has none, so that it does not stop `--to auto`.
    fn profile(&self) -> Option<DeviceProfile> {
        let text = calling(|py| self.object.bind(py).call_method0("_profile")?.extract::<Option<String>>()).ok()??;
        DeviceProfile::from_json(&text).ok()
    }

    fn least_snr_db(&self, options: &Options) -> Option<f64> {
        self.ask_with_options("least_snr_db", options, |decibels| decibels.extract())
    }

    fn tolerance(&self, options: &Options) -> Tolerance {
        let read = |object: Bound<'_, PyAny>| {
            let relative = object.getattr("relative")?.extract()?;
            Ok(Tolerance::default().with_relative(relative).with_steps(object.getattr("steps")?.extract()?))
        };
        self.ask_with_options("tolerance", options, read).unwrap_or_default()
    }
}

impl Loader for PythonBackend {
    fn name(&self) -> &str {
        &self.name
    }

    fn load(&self, delegate: &Delegate) -> Result<Box<dyn Executable>, BackendError> {
        let prepare =
            calling(|py| self.object.call_method1(py, "_load", (PyBytes::new(py, &delegate.compiled.blob),)))?;
        let ops = delegate.ops.iter().map(|op| (op.name.to_string(), op.clone())).collect();
        Ok(Box::new(PythonExecutable { prepare, symbols: delegate.symbols.clone(), ops: Arc::new(ops) }))
    }

    fn probe(&self) -> Result<String, BackendError> {
        calling(|py| self.hook(py, "probe")?.map_or(Ok(String::new()), |probe| probe.call0()?.extract()))
    }
}

/// The value of each size that varies, by the text that a shape or an argument shows for it.
#[pyclass(frozen, module = "depute._native")]
pub struct Sizes {
    values: ir::Sizes,
    symbols: Vec<Symbol>,
}

#[pymethods]
impl Sizes {
    fn __getitem__(&self, size: &str) -> PyResult<i64> {
        let dim = Dim::parse(size, &self.symbols).map_err(|_| PyKeyError::new_err(size.to_owned()))?;
        self.values.eval(&dim).map_err(exception)
    }
}

struct PythonExecutable {
    prepare: Py<PyAny>,
    symbols: Vec<Symbol>,
    ops: Arc<HashMap<String, DelegatedOp>>,
}

impl Executable for PythonExecutable {
    fn prepare(&self, sizes: &ir::Sizes, threads: usize) -> Result<Box<dyn Prepared>, BackendError> {
        let sizes = Sizes { values: sizes.clone(), symbols: self.symbols.clone() };
        let function = calling(|py| self.prepare.call1(py, (sizes, threads)))?;
        Ok(Box::new(PythonFunction { function, ops: self.ops.clone() }))
    }
}

struct PythonFunction {
    function: Py<PyAny>,
    ops: Arc<HashMap<String, DelegatedOp>>,
}

impl PythonFunction {
    fn record_timings(&self, py: Python<'_>, profile: &mut Profile, mut start: Instant) -> PyResult<()> {
        for (name, seconds) in self.function.call_method0(py, "timings")?.extract::<Vec<(String, f64)>>(py)? {
            let op = self.ops.get(&name).ok_or_else(|| PyKeyError::new_err(name))?;
            let duration =
                Duration::try_from_secs_f64(seconds).map_err(|error| PyValueError::new_err(error.to_string()))?;
            profile.record_op(op, start, duration);
            start = start.checked_add(duration).unwrap_or(start);
        }
        Ok(())
    }
}

impl Prepared for PythonFunction {
    fn run(
        &mut self,
        inputs: &[TensorRef<'_>],
        outputs: &mut [TensorMut<'_>],
        context: Context<'_>,
    ) -> Result<(), BackendError> {
        let start = Instant::now();
        calling(|py| {
            tensors::call_on_arrays(self.function.bind(py), inputs, outputs)?;
            context.profile.map_or(Ok(()), |profile| self.record_timings(py, profile, start))
        })
    }
}
