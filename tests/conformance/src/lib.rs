//! What a plugin author calls from tests.
//!
//! - [`check`] draws samples from the op table, quantized ops and awkward boundary shapes, and checks that whatever a
//!   backend claims of them compiles, and gives the reference kernels' results.
//! - [`assert_partition!`] compares a partition with its insta snapshot.
//! - [`Simulator`] is an accelerator with memory of its own, for testing partitioners and tools with no hardware.

mod boundaries;
mod device;
mod quantized;
mod samples;
mod simulator;

use std::collections::BTreeSet;
use std::fmt;

use depute::explain::Explanation;
use depute::lower::{Mode, to_backends};
use depute::partitioners::CapabilityPartitioner;
use depute::quantization::QuantizedOp;
use depute::{Backends, Partitioner, Program, Tensor, verify};
pub use device::Transfers;
#[doc(hidden)]
pub use insta;
pub use simulator::Simulator;

/// What [`check`] found.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
#[must_use = "call `assert_passed`"]
pub struct Outcome {
    /// The number of sample programs.
    pub samples: usize,
    /// The number of them of which the backend claimed something.
    pub claimed: usize,
    /// The ops that it was checked on.
    pub ops: BTreeSet<String>,
    /// The kinds of quantized op that it was checked on, such as `dynamic linear`.
    pub quantized: BTreeSet<&'static str>,
    /// Each failure, with its sample in the text form.
    pub failures: Vec<String>,
}

impl Outcome {
    /// Panics if there was a failure, or if the backend claimed nothing and so was never checked.
    #[track_caller]
    pub fn assert_passed(&self) {
        assert!(self.failures.is_empty() && self.claimed > 0, "{self}");
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Outcome { samples, claimed, ops, quantized, failures } = self;
        writeln!(f, "claimed {} ops in {claimed} of {samples} samples; {} failed", ops.len(), failures.len())?;
        if !quantized.is_empty() {
            writeln!(f, "quantized: {}", Vec::from_iter(quantized.iter().copied()).join(", "))?;
        }
        failures.iter().take(10).try_for_each(|failure| writeln!(f, "\n{failure}"))
    }
}

/// The programs that [`check`] uses. They are the same on every run.
pub fn samples() -> Vec<Program> {
    named_samples().map(|(_, program)| program).collect()
}

/// A quantized one comes with the name of its kind.
fn named_samples() -> impl Iterator<Item = (Option<&'static str>, Program)> {
    let floats = boundaries::all().into_iter().chain(samples::all()).map(|program| (None, program));
    floats.chain(quantized::all().into_iter().map(|(kind, program)| (Some(kind), program)))
}

/// Checks the backend `name` of `backends`.
pub fn check(backends: &Backends, name: &str) -> Outcome {
    let mut outcome = Outcome::default();
    for (kind, program) in named_samples() {
        outcome.samples += 1;
        if let Err(problem) = check_one(&program, kind, backends, name, &mut outcome) {
            outcome.failures.push(format!("{problem}, in\n{program}"));
        }
    }
    outcome
}

fn check_one(
    program: &Program,
    quantized_kind: Option<&'static str>,
    backends: &Backends,
    name: &str,
    outcome: &mut Outcome,
) -> Result<(), depute::Error> {
    let (planned, reports) = to_backends(program, &[&CapabilityPartitioner::new(backends.get(name)?)], Mode::DRY_RUN)?;
    let delegates = planned.graph().delegates();
    outcome.claimed += usize::from(!delegates.is_empty());
    outcome.ops.extend(delegates.iter().flat_map(|delegate| &delegate.ops).map(|op| op.target.to_string()));
    let mut regions = reports.iter().flat_map(|report| &report.regions);
    let has_op = regions.any(|region| !QuantizedOp::all(region.program.graph()).is_empty());
    outcome.quantized.extend(quantized_kind.filter(|_| has_op));
    let inputs = verify::generated_inputs(program)?;
    let verdicts = verify::delegates(
        &planned,
        &reports,
        backends,
        &inputs.iter().map(Tensor::as_ref).collect::<Result<Vec<_>, _>>()?,
    )?;
    verdicts
        .into_iter()
        .find_map(|verdict| verdict.mismatch)
        .map_or(Ok(()), |mismatch| Err(depute::Error::Check(mismatch)))
}

/// A line for each call: where `partitioner` puts it, or why it is left. Nothing is compiled.
pub fn describe_partition(program: &Program, partitioner: &dyn Partitioner) -> Result<String, depute::Error> {
    let (planned, reports) = to_backends(program, &[partitioner], Mode::DRY_RUN)?;
    let lines = Explanation::new(&planned, &reports).nodes.into_iter().map(|node| {
        let place = node.delegate.unwrap_or_else(|| {
            node.reasons.first().map_or("left".into(), |reason| format!("left, {}", reason.message))
        });
        format!("{} ({}): {place}\n", node.name, node.op)
    });
    Ok(lines.collect())
}

/// Compares [`describe_partition`] with an insta snapshot: a file, or an inline one given as `@"..."`.
#[macro_export]
macro_rules! assert_partition {
    ($program:expr, $partitioner:expr $(, @$snapshot:literal)?) => {
        $crate::insta::assert_snapshot!($crate::describe_partition(&$program, &$partitioner).unwrap() $(, @$snapshot)?)
    };
}

/// Has the tutorial's code compiled and run as doc tests.
#[cfg(doctest)]
#[doc = include_str!("../../../docs/plugins.md")]
struct Tutorial;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/quantized-backends.md")]
struct QuantizedTutorial;
