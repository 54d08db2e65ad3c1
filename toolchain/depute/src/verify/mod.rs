//! Compares delegates with the reference kernels, and narrows a mismatch to the first op or group that is wrong.

mod compare;
mod inputs;
mod noise;
mod passes;
mod region;
mod rounding;

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use depute_ir::{Delegate, NodeView, Program, Sizes, Tensor, TensorMut, TensorRef};
use depute_lower::Report;
use depute_runtime::{BackendError, Context, Executable, Loader, Prepared, Runtime};
use serde::Serialize;

use crate::{Backends, Result};
pub use compare::difference;
#[doc(hidden)]
pub use compare::differences;
pub use inputs::generated_inputs;
use noise::{Accuracy, Liberties, snr_db};
use region::{Findings, RegionCheck};

/// A delegate in a loop is compared on its first few calls only.
const MOST_CALLS: usize = 3;

/// How one delegate compared.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Verdict {
    /// The delegate's name, or `its passes` for a backend whose passes changed the program's results.
    pub delegate: String,
    /// Its backend's name.
    pub backend: String,
    /// How often it was compared. It is zero in a branch that the inputs did not take.
    pub calls: usize,
    /// What was wrong, and at which op and source line.
    pub mismatch: Option<String>,
    /// The signal-to-noise ratio of its worst result, in dB. It is infinite if all are exact.
    pub snr_db: f64,
    /// The ratio that its backend [promises](depute_lower::Backend::least_snr_db) for each layer.
    pub promised_db: Option<f64>,
    /// Its quantized ops and, if there is a promise, its products.
    pub layers: Vec<Layer>,
}

/// How one op of a delegate compared, when it was given the reference's values.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Layer {
    /// The node's name.
    pub name: String,
    /// Its op.
    pub op: String,
    /// The path of its module.
    pub module: Option<String>,
    /// The signal-to-noise ratio of its result in the worst call, in dB. It is infinite if that is exact.
    pub snr_db: f64,
}

impl Layer {
    fn new(node: NodeView<'_>, snr_db: f64) -> Layer {
        let op = node.op().map_or("", |op| op.name()).to_owned();
        let module = node.origin.as_ref().and_then(|origin| origin.module()).map(str::to_owned);
        Layer { name: node.name.to_string(), op, module, snr_db }
    }
}

impl Verdict {
    fn new(delegate: &str, report: &Report) -> Verdict {
        Verdict {
            delegate: delegate.to_owned(),
            backend: report.backend.clone(),
            calls: 0,
            mismatch: None,
            snr_db: f64::INFINITY,
            promised_db: None,
            layers: Vec::new(),
        }
    }

    fn add(&mut self, mut findings: Findings) {
        for (layer, earlier) in findings.layers.iter_mut().zip(&self.layers) {
            layer.snr_db = layer.snr_db.min(earlier.snr_db);
        }
        self.calls += 1;
        self.mismatch = findings.mismatch;
        self.snr_db = self.snr_db.min(findings.snr_db);
        self.layers = findings.layers;
    }
}

/// Runs `planned`, which a [dry run](depute_lower::Mode::DRY_RUN) with these `reports` gave, on the reference kernels.
///
/// Each region is also compiled, and run on the same values. So an error is found where it is made, and does not
/// spread. Results are compared as [`difference`] does, with an allowance for terms that cancel, for quantized values
/// that may round either way, and for the loss that a backend has promised to keep within.
pub fn delegates(
    planned: &Program,
    reports: &[Report],
    backends: &Backends,
    inputs: &[TensorRef<'_>],
) -> Result<Vec<Verdict>> {
    let mut checks = Vec::new();
    for report in reports {
        for region in &report.regions {
            let check = RegionCheck::new(region, backends.get(&report.backend)?, &report.options, backends.runtime())?;
            let verdict = Verdict { promised_db: check.accuracy.promised_db, ..Verdict::new(&region.name, report) };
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
    let runtime = |compares: bool| {
        let stand_in = |report: &Report| Checking { name: report.backend.clone(), checks: by_name.clone(), compares };
        reports.iter().map(stand_in).fold(backends.runtime().clone(), Runtime::with_backend)
    };
    let results = runtime(true).load(planned)?.session()?.run(inputs)?.to_tensors()?;
    let mut verdicts: Vec<Verdict> = checks.iter().map(|checked| checked.verdict().clone()).collect();
    if reports.iter().any(|report| report.before_passes.is_some()) {
        verdicts.extend(passes::wrong_ones(reports, backends, &runtime(false), inputs, results)?);
    }
    Ok(verdicts)
}

/// Whether results that differ from another implementation's are explained by values that may round either way, or
/// by the loss that the backends of `reports` have promised. `source` is the program before it was lowered.
#[doc(hidden)]
pub fn is_within_noise(
    source: &Program,
    reports: &[Report],
    backends: &Backends,
    inputs: &[TensorRef<'_>],
    actual: &[Tensor],
    expected: &[Tensor],
) -> Result<bool> {
    let accuracy = |report: &Report| Some(Accuracy::of(&*backends.get(&report.backend).ok()?, &report.options));
    let liberties =
        Liberties::of(source.graph(), reports.iter().filter_map(accuracy).fold(Accuracy::default(), Accuracy::worse));
    if !liberties.reach(source.graph()).contains(&true) || actual.len() != source.graph().outputs().len() {
        return Ok(false);
    }
    let run = |program: &Program| Ok(backends.runtime().load(program)?.session()?.run(inputs)?.to_tensors()?);
    let least_db = liberties.least_db(source, &run(source)?, run)?;
    for ((actual, expected), least) in actual.iter().zip(expected).zip(least_db) {
        let is_alike = actual.tensor_type() == expected.tensor_type();
        let is_quiet = is_alike && least.is_some_and(|least| snr_db(actual, expected, 0.0) >= least);
        if !is_quiet && difference(actual.as_ref()?, expected.as_ref()?).is_some() {
            return Ok(false);
        }
    }
    Ok(true)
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
    /// Otherwise its delegates only give the reference's results.
    compares: bool,
}

impl Loader for Checking {
    fn name(&self) -> &str {
        &self.name
    }

    fn load(&self, delegate: &Delegate) -> Result<Box<dyn Executable>, BackendError> {
        let checked = self.checks.get(&delegate.name).ok_or("it is in no report")?.clone();
        Ok(Box::new(StandIn { checked, compares: self.compares, sizes: Sizes::new() }))
    }
}

#[derive(Clone)]
struct StandIn {
    checked: Checked,
    compares: bool,
    sizes: Sizes,
}

impl Executable for StandIn {
    fn prepare(&self, sizes: &Sizes, _: usize) -> Result<Box<dyn Prepared>, BackendError> {
        Ok(Box::new(StandIn { sizes: sizes.clone(), ..self.clone() }))
    }
}

impl Prepared for StandIn {
    fn run(
        &mut self,
        inputs: &[TensorRef<'_>],
        outputs: &mut [TensorMut<'_>],
        _: Context<'_>,
    ) -> Result<(), BackendError> {
        let check = &self.checked.0.0;
        let mut verdict = self.checked.verdict();
        let inputs = inputs.iter().map(|input| Tensor::copy_of(*input)).collect::<Result<Vec<_>, _>>()?;
        let expected = check.reference(&self.sizes, &inputs)?;
        if self.compares && verdict.calls < MOST_CALLS && verdict.mismatch.is_none() {
            verdict.add(check.compare(&self.sizes, &inputs, &expected)?);
        }
        for (output, tensor) in outputs.iter_mut().zip(&expected) {
            output.bytes.copy_from_slice(tensor.as_ref()?.bytes);
        }
        Ok(())
    }
}
