//! Loaded programs, and calls of them.

use std::collections::BTreeMap;
use std::path::PathBuf;

use depute::runtime::{self, SessionCell, fork};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::backend::backends_with;
use crate::errors::{calling, detached, exception, is_interrupted};
use crate::nodes;
use crate::package::Package;
use crate::tensors::{self, Lent};

#[pyclass(frozen, module = "depute._native")]
pub struct Module(runtime::Module);

#[pymethods]
impl Module {
    /// A kernel takes a call's arguments by name, with each tensor as its position, and gives a function of the arrays.
    #[new]
    fn new(
        py: Python<'_>,
        package: &Package,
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
        detached(py, || runtime.load_package(&package.package)).map(Module)
    }

    fn session(&self, py: Python<'_>, threads: usize) -> PyResult<Session> {
        // SAFETY: a child may run Python only if its fork called the hooks, and one of them is `before_fork`.
        detached(py, || unsafe { SessionCell::new(&self.0, threads) }).map(Session)
    }
}

#[pyfunction]
fn before_fork(py: Python<'_>) {
    // Without the GIL, which a call that is waited for may need.
    py.detach(fork::before_fork);
}

#[pyfunction]
fn after_fork_in_parent() {
    fork::after_fork_in_parent();
}

pub fn register_fork_hooks(py: Python<'_>) -> PyResult<()> {
    let Some(register) = py.import("os")?.getattr_opt("register_at_fork")? else { return Ok(()) };
    let hooks = PyDict::new(py);
    hooks.set_item("before", wrap_pyfunction!(before_fork, py)?)?;
    hooks.set_item("after_in_parent", wrap_pyfunction!(after_fork_in_parent, py)?)?;
    register.call((), Some(&hooks)).map(drop)
}

/// Threads that share one must take turns, which `depute.Session` sees to.
#[pyclass(frozen, module = "depute._native")]
pub struct Session(pub SessionCell);

/// Only the main thread gets signals, so only there is a call `interruptible`.
pub fn interrupt(interruptible: bool) -> Option<Box<dyn FnMut() -> bool + Send>> {
    interruptible.then(|| Box::new(is_interrupted) as _)
}

type Arrays<'py> = Vec<Bound<'py, PyAny>>;
type ArraysByPosition<'py> = Vec<(usize, Bound<'py, PyAny>)>;

#[pymethods]
impl Session {
    /// The outputs, and the position and new value of each input that the model writes to.
    #[pyo3(signature = (inputs, interruptible = true, method = "forward"))]
    fn run<'py>(
        &self,
        py: Python<'py>,
        inputs: Arrays<'py>,
        interruptible: bool,
        method: &str,
    ) -> PyResult<(Arrays<'py>, ArraysByPosition<'py>)> {
        let lent = inputs.iter().map(Lent::new).collect::<PyResult<Vec<_>>>()?;
        let call = |session: &mut runtime::Session| {
            let mut wanted = session.module().package().method(method)?.graph().inputs().map(|input| input.tensor());
            let lent: Vec<_> =
                lent.iter().map(|lent| lent.tensor_as(wanted.next().flatten().map(|own| own.dtype))).collect();
            drop(wanted);
            session.set_interrupt(interrupt(interruptible));
            session.run_method_to_owned(method, &lent, tensors::spare_buffer)
        };
        let results = detached(py, || self.0.with(call))?;
        let mut outputs = Vec::new();
        let mut written = Vec::new();
        for result in results {
            let array = tensors::array(py, result.dtype, &result.shape, result.bytes)?;
            match result.input {
                Some(position) => written.push((position, array)),
                None => outputs.push(array),
            }
        }
        Ok((outputs, written))
    }

    fn set_seed(&self, py: Python<'_>, seed: u64) -> PyResult<()> {
        let set = |session: &mut runtime::Session| {
            session.set_seed(seed);
            Ok(())
        };
        detached(py, || self.0.with(set))
    }

    fn reset(&self, py: Python<'_>) -> PyResult<()> {
        detached(py, || self.0.with(runtime::Session::reset))
    }

    fn set_state(&self, py: Python<'_>, arrays: BTreeMap<String, Bound<'_, PyAny>>) -> PyResult<()> {
        let lent = arrays.values().map(Lent::new).collect::<PyResult<Vec<_>>>()?;
        let values: Vec<_> = arrays.keys().map(String::as_str).zip(lent.iter().map(Lent::tensor)).collect();
        detached(py, || self.0.with(|session| session.set_state(&values)))
    }

    fn save_state(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        detached(py, || self.0.with(|session| Ok(depute::save_state(session, path)))?)
    }

    fn restore_state(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        detached(py, || self.0.with(|session| Ok(depute::restore_state(session, path)))?)
    }

    #[pyo3(name = "clone")]
    fn try_clone(&self, py: Python<'_>) -> PyResult<Session> {
        // SAFETY: as for a module's new session.
        let cell = |clone| unsafe { SessionCell::around(clone) };
        detached(py, || self.0.with(runtime::Session::try_clone).map(cell)).map(Session)
    }

    fn state<'py>(&self, py: Python<'py>) -> PyResult<BTreeMap<String, Bound<'py, PyAny>>> {
        let copy_state = |session: &mut runtime::Session| {
            let state = session.state()?.into_iter();
            state.map(|(name, tensor)| Ok((name.to_owned(), depute::Tensor::copy_of(tensor)?))).collect()
        };
        let copies: Vec<_> = detached(py, || self.0.with(copy_state))?;
        copies
            .into_iter()
            .map(|(name, tensor)| Ok((name, tensors::copied(py, tensor.as_ref().map_err(exception)?)?)))
            .collect()
    }
}
