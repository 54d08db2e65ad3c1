//! Loaded programs, and calls of them.

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};

use depute::runtime;
use pyo3::prelude::*;

use crate::errors::{calling, detached, exception};
use crate::nodes;
use crate::plugins::backends_with;
use crate::program::Program;
use crate::tensors::{self, Lent};

#[pyclass(frozen, module = "depute._native")]
pub struct Module(runtime::Module);

#[pymethods]
impl Module {
    /// A kernel takes a call's arguments by name, with each tensor as its position, and gives a function of the arrays.
    #[new]
    fn new(
        py: Python<'_>,
        program: &Program,
        backends: Vec<Bound<'_, PyAny>>,
        kernels: BTreeMap<String, Py<PyAny>>,
    ) -> PyResult<Module> {
        let with_kernel = |runtime: runtime::Runtime, (op, kernel): (String, Py<PyAny>)| {
            runtime.with_kernel(&op, move |args, inputs, outputs| {
                calling(|py| {
                    let position =
                        |id: depute::ir::NodeId| py.import("depute.plugins")?.getattr("_Operand")?.call1((id.index(),));
                    tensors::call_on_arrays(
                        &kernel.bind(py).call1((nodes::arguments(py, args, &position)?,))?,
                        inputs,
                        outputs,
                    )
                })
            })
        };
        let runtime = kernels.into_iter().fold(backends_with(py, &backends)?.runtime().clone(), with_kernel);
        detached(py, || runtime.load(&program.program)).map(Module)
    }

    fn session(&self, py: Python<'_>, threads: usize) -> PyResult<Session> {
        detached(py, || self.0.session_with_threads(threads)).map(|session| Session(Mutex::new(session)))
    }
}

/// Threads that share one take turns. They wait for the lock without the GIL, which a plugin may need.
#[pyclass(frozen, module = "depute._native")]
pub struct Session(Mutex<runtime::Session>);

impl Session {
    fn lock(&self) -> std::sync::MutexGuard<'_, runtime::Session> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

type Arrays<'py> = Vec<Bound<'py, PyAny>>;
type ArraysByPosition<'py> = Vec<(usize, Bound<'py, PyAny>)>;

#[pymethods]
impl Session {
    /// The outputs, and the position and new value of each input that the model writes to.
    fn run<'py>(&self, py: Python<'py>, inputs: Arrays<'py>) -> PyResult<(Arrays<'py>, ArraysByPosition<'py>)> {
        let lent = inputs.iter().map(Lent::new).collect::<PyResult<Vec<_>>>()?;
        let results = detached(py, || self.lock().run_to_owned(&lent.iter().map(Lent::tensor).collect::<Vec<_>>()))?;
        let (mut outputs, mut written) = (Vec::new(), Vec::new());
        for result in results {
            let array = tensors::array(py, result.dtype, &result.shape, result.bytes)?;
            match result.input {
                Some(position) => written.push((position, array)),
                None => outputs.push(array),
            }
        }
        Ok((outputs, written))
    }

    fn reset(&self, py: Python<'_>) -> PyResult<()> {
        detached(py, || self.lock().reset())
    }

    fn state<'py>(&self, py: Python<'py>) -> PyResult<BTreeMap<String, Bound<'py, PyAny>>> {
        let copies = detached(py, || {
            let mut session = self.lock();
            let state = session.state()?.into_iter();
            state
                .map(|(name, tensor)| Ok((name.to_owned(), depute::Tensor::copy_of(tensor)?)))
                .collect::<Result<Vec<_>, depute::Error>>()
        })?;
        copies
            .into_iter()
            .map(|(name, tensor)| Ok((name, tensors::copied(py, tensor.as_ref().map_err(exception)?)?)))
            .collect()
    }
}
