//! Compares delegates with the reference kernels, and narrows a mismatch to the first op that is wrong.

mod compare;
mod inputs;
mod region;

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use depute_ir::{Delegate, Program, Sizes, Tensor, TensorMut, TensorRef};
use depute_lower::Report;
use depute_runtime::{BackendError, Context, Executable, Loader, Prepared};

use crate::{Backends, Result};
pub use compare::difference;
#[doc(hidden)]
pub use compare::differences;
pub use inputs::generated_inputs;
use region::RegionCheck;

/// A delegate in a loop is compared on its first few calls only.
const MOST_CALLS: usize = 3;

/// How one delegate compared.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Verdict {
    /// The delegate's name.
    pub delegate: String,
    /// Its backend's name.
    pub backend: String,
    /// How often it was compared. It is zero in a branch that the inputs did not take.
    pub calls: usize,
    /// What was wrong, and at which op and source line.
    pub mismatch: Option<String>,
}

/// Runs `planned`, which a [dry run](depute_lower::Mode::DRY_RUN) with these `reports` gave, on the reference kernels.
///
/// Each region is also compiled, and run on the same values. So an error is found where it is made, and does not
/// spread. Results are compared as [`difference`] does, with an allowance for terms that cancel.
pub fn delegates(
    planned: &Program,
    reports: &[Report],
    backends: &Backends,
    inputs: &[TensorRef<'_>],
) -> Result<Vec<Verdict>> {
    let mut runtime = backends.runtime().clone();
    let mut checks = Vec::new();
    for report in reports {
        for region in &report.regions {
            let verdict =
                Verdict { delegate: region.name.clone(), backend: report.backend.clone(), calls: 0, mismatch: None };
            let check =
                RegionCheck::new(&region.program, backends.get(&report.backend)?, &report.options, backends.runtime())?;
            checks.push(Checked(Arc::new((check, Mutex::new(verdict)))));
        }
    }
    let by_name: HashMap<String, Checked> =
        checks.iter().map(|checked| (checked.verdict().delegate.clone(), checked.clone())).collect();
    if let Some(earlier) = planned.graph().delegates().iter().find(|delegate| !by_name.contains_key(&delegate.name)) {
        let name = &earlier.name;
        return Err(crate::Error::Check(format!(
            "{name} is compiled already and its ops are gone; verify the .pt2 that it came from"
        )));
    }
    for report in reports {
        runtime = runtime.with_backend(Checking { name: report.backend.clone(), checks: by_name.clone() });
    }
    runtime.load(planned)?.session()?.run(inputs)?;
    Ok(checks.iter().map(|checked| checked.verdict().clone()).collect())
}

#[derive(Clone)]
struct Checked(Arc<(RegionCheck, Mutex<Verdict>)>);

impl Checked {
    fn verdict(&self) -> std::sync::MutexGuard<'_, Verdict> {
        self.0.1.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Stands in for a backend's loader.
struct Checking {
    name: String,
    checks: HashMap<String, Checked>,
}

impl Loader for Checking {
    fn name(&self) -> &str {
        &self.name
    }

    fn load(&self, delegate: &Delegate) -> Result<Box<dyn Executable>, BackendError> {
        Ok(Box::new(self.checks.get(&delegate.name).ok_or("it is in no report")?.clone()))
    }
}

impl Executable for Checked {
    fn prepare(&self, sizes: &Sizes, _: usize) -> Result<Box<dyn Prepared>, BackendError> {
        Ok(Box::new(SizedCheck(self.clone(), sizes.clone())))
    }
}

struct SizedCheck(Checked, Sizes);

impl Prepared for SizedCheck {
    fn run(
        &mut self,
        inputs: &[TensorRef<'_>],
        outputs: &mut [TensorMut<'_>],
        _: Context<'_>,
    ) -> Result<(), BackendError> {
        let check = &self.0.0.0;
        let mut verdict = self.0.verdict();
        let inputs = inputs.iter().map(|input| Tensor::copy_of(*input)).collect::<Result<Vec<_>, _>>()?;
        let expected = check.reference(&self.1, &inputs)?;
        if verdict.calls < MOST_CALLS && verdict.mismatch.is_none() {
            verdict.calls += 1;
            verdict.mismatch = check.mismatch(&self.1, &inputs, &expected)?;
        }
        for (output, tensor) in outputs.iter_mut().zip(&expected) {
            output.bytes.copy_from_slice(tensor.as_ref()?.bytes);
        }
        Ok(())
    }
}
