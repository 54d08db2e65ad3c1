//! Programs as the methods of one model.

use std::path::PathBuf;

use depute::ir::{Buffer, Storage};
use depute::runtime::artifact::Artifact;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::errors::{detached, exception};
use crate::program::Program;
use crate::tensors::Lent;

#[pyclass(frozen, module = "depute._native")]
pub struct Package {
    pub package: depute::Package,
    /// For each method, the reports of the calls that lowered it.
    reports: Vec<Vec<depute::lower::Report>>,
}

impl From<depute::Package> for Package {
    fn from(package: depute::Package) -> Package {
        let reports = vec![Vec::new(); package.methods().len()];
        Package { package, reports }
    }
}

#[pymethods]
impl Package {
    #[new]
    fn new(py: Python<'_>, methods: Vec<(String, PyRef<'_, Program>)>) -> PyResult<Package> {
        let reports = methods.iter().map(|(_, method)| method.reports.clone()).collect();
        let programs: Vec<_> = methods.into_iter().map(|(name, method)| (name, method.program.clone())).collect();
        Ok(Package { package: detached(py, || depute::Package::new(programs))?, reports })
    }

    #[staticmethod]
    fn load(py: Python<'_>, path: PathBuf) -> PyResult<Package> {
        detached(py, || depute::load_package(path)).map(Package::from)
    }

    #[staticmethod]
    fn from_bytes(py: Python<'_>, bytes: &Bound<'_, PyAny>) -> PyResult<Package> {
        let lent = Lent::new(bytes)?;
        let read = || depute::package_from_storage(&Storage::new(Buffer::copy_of(lent.tensor().bytes)?));
        detached(py, read).map(Package::from)
    }

    /// Its artifact.
    fn to_bytes<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyBytes>> {
        let mut bytes = Vec::new();
        detached(py, || Ok::<_, depute::Error>(Artifact::of_package(&self.package)?.write(&mut bytes)?))?;
        Ok(PyBytes::new(py, &bytes))
    }

    fn save(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        let save = if depute::is_pte(&path) { depute::save_pte } else { depute::save_package };
        detached(py, || save(&self.package, path))
    }

    fn methods(&self) -> Vec<(&str, Program)> {
        let methods = self.package.methods().zip(self.reports.iter().cloned());
        methods.map(|((name, program), reports)| (name, Program { program: program.clone(), reports })).collect()
    }

    fn default_method(&self) -> &str {
        self.package.default_method().0
    }

    /// The methods that a target in text is for.
    fn methods_of_target(&self, text: &str) -> PyResult<Vec<&str>> {
        let target = depute::Target::parse(text).map_err(exception)?;
        for named in target.methods() {
            self.package.method(named).map_err(|error| exception(depute::Error::Usage(error.to_string())))?;
        }
        Ok(self.package.methods().map(|(name, _)| name).filter(|name| target.applies_to(name)).collect())
    }
}
