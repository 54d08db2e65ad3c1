//! A backend's passes change the graph that its delegates are compared with, so they are checked on their own.

use depute_ir::{Program, Tensor, TensorRef};
use depute_lower::Report;
use depute_runtime::Runtime;

use super::Verdict;
use super::compare::differences_beyond;
use super::noise::{Accuracy, Liberties, snr_db};
use super::region::borrowed;
use crate::{Backends, Result};

/// A verdict for each backend whose passes changed the results. `reference` runs delegates on the reference kernels,
/// and gave `results` for the program after all the passes.
pub(super) fn wrong_ones(
    reports: &[Report],
    backends: &Backends,
    reference: &Runtime,
    inputs: &[TensorRef<'_>],
    mut results: Vec<Tensor>,
) -> Result<Vec<Verdict>> {
    let run = |program: &Program, inputs: &[TensorRef<'_>]| -> Result<Vec<Tensor>> {
        Ok(reference.load(program)?.session()?.run(inputs)?.to_tensors()?)
    };
    let mut verdicts = Vec::new();
    for report in reports.iter().rev() {
        let Some(before) = &report.before_passes else { continue };
        let accuracy = Accuracy::of(&*backends.get(&report.backend)?, &report.options);
        let expected = run(before, inputs)?;
        let nearby = |nearby: &[Tensor]| run(before, &borrowed(nearby).ok()?).ok();
        let relative = accuracy.tolerance.relative;
        let found = differences_beyond(relative, inputs, &borrowed(&results)?, &borrowed(&expected)?, nearby);
        if found.iter().any(Option::is_some) {
            let liberties = Liberties::of(before.graph(), accuracy);
            let least_db = liberties.least_db(before, &expected, |noisy| run(noisy, inputs))?;
            let is_noise =
                |at: usize| least_db[at].is_some_and(|least| snr_db(&results[at], &expected[at], 0.0) >= least);
            let mut problems = found.into_iter().enumerate().filter(|(at, _)| !is_noise(*at));
            let mismatch = problems.find_map(|(at, how)| Some(format!("after them, output {at} {}", how?)));
            verdicts.extend(mismatch.is_some().then(|| Verdict {
                calls: 1,
                mismatch,
                ..Verdict::new("its passes", report)
            }));
        }
        results = expected;
    }
    Ok(verdicts)
}
