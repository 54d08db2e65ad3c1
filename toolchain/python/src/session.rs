//! Loaded programs, and calls of them.

use std::collections::BTreeMap;
use std::path::PathBuf;

use depute::cuda::CudaLoader;
use depute::ir::ops::Args;
use depute::ir::{TensorMut, TensorRef};
use depute::runtime::{self, Address, DeviceCall, Runtime, SessionCell, fork};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::backend::backends_with;
use crate::dlpack::{Borrowed, DeviceArray};
use crate::errors::{calling, detached, exception, is_interrupted};
use crate::nodes;
use crate::package::Package;
use crate::tensors::{self, Lent};

#[pyclass(frozen, module = "depute._native")]
pub struct Module(runtime::Module, CudaLoader);

fn unusable(error: depute::cuda::Error) -> PyErr {
    exception(runtime::Error::Plugin { what: "cuda".into(), cause: error.into() })
}

/// Gives a kernel a call's arguments by name, with each tensor as its position, and gets its function of the tensors.
fn bound<'py>(py: Python<'py>, kernel: &Py<PyAny>, args: &Args<'_>) -> PyResult<Bound<'py, PyAny>> {
    let position = |id: depute::ir::NodeId| py.import("depute.plugins")?.getattr("_Operand")?.call1((id.index(),));
    kernel.bind(py).call1((nodes::arguments(py, args, &position)?,))
}

/// Its function gets the inputs and the outputs as they lie on the GPU, and must have filled those when it returns.
fn with_gpu_kernel(runtime: Runtime, loader: &CudaLoader, op: &str, kernel: Py<PyAny>) -> PyResult<Runtime> {
    let index = loader.device_index().map_err(unusable)?;
    let run = move |args: &Args<'_>,
                    inputs: &[TensorRef<'_>],
                    outputs: &mut [TensorMut<'_>],
                    call: Option<DeviceCall<'_>>| {
        let call = call.ok_or("the kernel was not given its device")?;
        call.queue.wait()?;
        let view = |(tensor, address): (TensorRef<'_>, &Address)| DeviceArray::view(tensor, *address, index);
        let inputs: Vec<_> = inputs.iter().copied().zip(call.inputs).map(view).collect();
        let outputs: Vec<_> = outputs.iter().map(TensorMut::as_ref).zip(call.outputs).map(view).collect();
        calling(|py| bound(py, &kernel, args)?.call1((inputs, outputs)).map(drop))
    };
    Ok(runtime.with_kernel_on(Some(loader.device().map_err(unusable)?), op, Box::new(run)))
}

#[pymethods]
impl Module {
    #[new]
    fn new(
        py: Python<'_>,
        package: &Package,
        backends: Vec<Bound<'_, PyAny>>,
        kernels: BTreeMap<String, Py<PyAny>>,
        device: Option<usize>,
    ) -> PyResult<Module> {
        let loader = crate::cuda_loader(py, device)?;
        let mut runtime = backends_with(py, &backends)?.runtime().clone();
        if device.is_some() {
            runtime = runtime.with_backend(loader.clone());
        }
        for (op, kernel) in kernels {
            runtime = match kernel.bind(py).hasattr("is_for_gpu")? {
                true => with_gpu_kernel(runtime, &loader, &op, kernel)?,
                false => runtime.with_kernel(&op, move |args, inputs, outputs| {
                    calling(|py| tensors::call_on_arrays(&bound(py, &kernel, args)?, inputs, outputs))
                }),
            };
        }
        Ok(Module(detached(py, || runtime.load_package(&package.package))?, loader))
    }

    fn session(&self, py: Python<'_>, threads: usize) -> PyResult<Session> {
        // SAFETY: a child may run Python only if its fork called the hooks, and one of them is `before_fork`.
        let cell = detached(py, || unsafe { SessionCell::new(&self.0, threads) })?;
        Ok(Session(cell, self.0.device_names().any(|name| name == "cuda").then(|| self.1.clone())))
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
/// It has a loader if the program uses a GPU.
pub struct Session(pub SessionCell, Option<CudaLoader>);

/// Only the main thread gets signals, so only there is a call `interruptible`.
pub fn interrupt(interruptible: bool) -> Option<Box<dyn FnMut() -> bool + Send>> {
    interruptible.then(|| Box::new(is_interrupted) as _)
}

type Arrays<'py> = Vec<Bound<'py, PyAny>>;
type ArraysByPosition<'py> = Vec<(usize, Bound<'py, PyAny>)>;

enum Input {
    Host(Lent),
    Gpu(Borrowed),
}

/// That of each input, and then `None` for ever.
fn wanted_dtypes(
    session: &runtime::Session,
    method: &str,
) -> Result<impl Iterator<Item = Option<depute::ir::DType>>, runtime::Error> {
    let inputs = session.module().package().method(method)?.graph().inputs();
    Ok(inputs.map(|input| Some(input.tensor()?.dtype)).chain(std::iter::repeat(None)))
}

/// The outputs, and the written inputs. `on_gpu` gives those results that stayed there.
fn handed_over<'py>(
    py: Python<'py>,
    results: Vec<runtime::Owned>,
    mut on_gpu: impl FnMut(usize) -> Option<DeviceArray>,
) -> PyResult<(Arrays<'py>, ArraysByPosition<'py>)> {
    let mut outputs = Vec::new();
    let mut written = Vec::new();
    for (position, result) in results.into_iter().enumerate() {
        let array = match on_gpu(position) {
            Some(array) => Bound::new(py, array)?.into_any(),
            None => tensors::array(py, result.dtype, &result.shape, result.bytes)?,
        };
        match result.input {
            Some(position) => written.push((position, array)),
            None => outputs.push(array),
        }
    }
    Ok((outputs, written))
}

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
            let wanted = wanted_dtypes(session, method)?;
            let lent: Vec<_> = lent.iter().zip(wanted).map(|(lent, dtype)| lent.tensor_as(dtype)).collect();
            session.set_interrupt(interrupt(interruptible));
            session.run_method_to_owned(method, &lent, tensors::spare_buffer)
        };
        let results = detached(py, || self.0.with(call))?;
        handed_over(py, results, |_| None)
    }

    fn uses_gpu(&self) -> bool {
        self.1.is_some()
    }

    /// The same, where some inputs are DLPack capsules that `stream` makes. Results stay on the GPU if they can.
    fn run_on_gpu<'py>(
        &self,
        py: Python<'py>,
        inputs: Arrays<'py>,
        stream: usize,
        wanted_on_host: Vec<usize>,
        interruptible: bool,
        method: &str,
    ) -> PyResult<(Arrays<'py>, ArraysByPosition<'py>)> {
        let loader = self.1.as_ref().ok_or_else(|| exception(runtime::Error::Input("it uses no GPU".into())))?;
        let device = loader.device_index().map_err(unusable)?;
        let lend = |input| {
            Borrowed::of(input, device)?.map_or_else(|| Lent::new(input).map(Input::Host), |own| Ok(Input::Gpu(own)))
        };
        let lent = inputs.iter().map(lend).collect::<PyResult<Vec<_>>>()?;
        let addresses = lent.iter().map(|input| if let Input::Gpu(own) = input { Some(own.address) } else { None });
        // SAFETY: the capsules are held until the call has ended, and were made for this stream.
        let mut caller = unsafe { loader.caller(stream, addresses.collect()) }.map_err(unusable)?;
        caller.wanted_on_host = wanted_on_host;
        let call = |session: &mut runtime::Session| {
            let tensors = lent.iter().zip(wanted_dtypes(session, method)?).map(|(input, dtype)| match input {
                Input::Host(own) => own.tensor_as(dtype),
                Input::Gpu(own) => own.tensor(),
            });
            let tensors: Vec<_> = tensors.collect();
            session.set_interrupt(interrupt(interruptible));
            session.run_method_exchanging(method, &tensors, &mut caller)
        };
        let results = detached(py, || self.0.with(call))?;
        handed_over(py, results, |position| Some(DeviceArray::owning(caller.take_result(position)?, device)))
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
        detached(py, || self.0.with(runtime::Session::try_clone).map(cell)).map(|cell| Session(cell, self.1.clone()))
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
