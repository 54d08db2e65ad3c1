//! What the `depute` Python package calls. `depute/_native.pyi` has the signatures.

mod backend;
mod dlpack;
mod errors;
mod generator;
mod graph;
mod layers;
mod nodes;
mod package;
mod partitioner;
mod patterns;
mod program;
mod session;
mod tensors;

use depute::cuda::{CudaBackend, CudaLoader};
use depute::ir::once::OnceBox;
use pyo3::prelude::*;

/// The one loader for the GPU of this index, or for the default one. It also looks where this Python's wheels put
/// NVIDIA's libraries.
fn cuda_loader(py: Python<'_>, device: Option<usize>) -> PyResult<CudaLoader> {
    const MOST_GPUS: usize = 64;
    static LOADERS: [OnceBox<CudaLoader>; MOST_GPUS] = [const { OnceBox::new() }; MOST_GPUS];
    let usual = CudaLoader::default();
    // A bad default is reported only when CUDA is used.
    let Some(index) = device.or(usual.device_index().ok()) else { return Ok(usual) };
    let Some(slot) = LOADERS.get(index) else { return Ok(usual.with_device(index)) };
    let make = || {
        let folders = py.import("sys")?.getattr("path")?.extract().unwrap_or_default();
        Ok(Box::new(usual.with_site_packages(folders).with_device(index)))
    };
    slot.get_or_try_init(make).cloned()
}

/// The built-in backends.
fn backends(py: Python<'_>) -> PyResult<depute::Backends> {
    Ok(depute::Backends::default().with(CudaBackend::default(), cuda_loader(py, None)?))
}

#[pyfunction]
fn command_line(py: Python<'_>, arguments: Vec<std::ffi::OsString>) -> PyResult<u8> {
    let backends = backend::backends_with(py, &[])?;
    Ok(py.detach(|| depute::cli::run(&backends, arguments)))
}

/// The level of each node, counted from the outputs. Nodes are in a valid order, and so are the links of their users.
#[pyfunction]
fn levels(is_claimed: Vec<bool>, links: Vec<(usize, usize)>) -> PyResult<Vec<u32>> {
    if links.iter().any(|(source, user)| source >= user || *user >= is_claimed.len()) {
        return Err(pyo3::exceptions::PyValueError::new_err("the graph's nodes are not in topological order"));
    }
    Ok(depute::lower::levels(&is_claimed, links.into_iter().rev().map(|(source, user)| (user, source))))
}

#[pymodule]
mod _native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use super::backend::{Sizes, check_backend, library_name};
    #[pymodule_export]
    use super::dlpack::DeviceArray;
    #[pymodule_export]
    use super::generator::Generator;
    #[pymodule_export]
    use super::graph::{Graph, plan_arena};
    #[pymodule_export]
    use super::nodes::Weight;
    #[pymodule_export]
    use super::package::Package;
    #[pymodule_export]
    use super::patterns::Pattern;
    #[pymodule_export]
    use super::program::Program;
    #[pymodule_export]
    use super::session::{Module, Session};
    #[pymodule_export]
    use super::tensors::{Memory, differences, digest, read_tensors, write_tensors};
    #[pymodule_export]
    use super::{command_line, levels};

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        super::session::register_fork_hooks(module.py())
    }
}
