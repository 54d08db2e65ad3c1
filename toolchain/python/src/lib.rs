//! What the `depute` Python package calls. `depute/_native.pyi` has the signatures.

mod backend;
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

use depute::ir::once::OnceBox;
use pyo3::prelude::*;

/// The built-in backends. CUDA's also looks where this Python's wheels put NVIDIA's libraries.
fn backends(py: Python<'_>) -> PyResult<depute::Backends> {
    static SHARED: OnceBox<depute::Backends> = OnceBox::new();
    let make = || {
        let folders = py.import("sys")?.getattr("path")?.extract().unwrap_or_default();
        let loader = depute::cuda::CudaLoader::default().with_site_packages(folders);
        Ok(Box::new(depute::Backends::default().with(depute::cuda::CudaBackend::default(), loader)))
    };
    SHARED.get_or_try_init(make).cloned()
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
    use super::backend::{Sizes, check_backend};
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
