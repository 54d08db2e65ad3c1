//! What a plugin author calls from tests.
//!
//! - [`check`] runs the [conformance kit](depute::conformance) on a backend. [`Conformance`] has more choices.
//! - [`assert_partition!`] compares a partition with its insta snapshot.
//! - [`Simulator`] is an accelerator with memory of its own, for testing partitioners and tools with no hardware.

mod device;
mod simulator;

use std::collections::BTreeSet;
use std::fmt;

pub use depute::conformance::{Conformance, Coverage};
use depute::explain::Explanation;
use depute::lower::{Mode, to_backends};
use depute::{Backends, Partitioner, Program};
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
    /// The groups of float ops that it was checked on, such as `conv2d + batch_norm + relu`.
    pub layers: BTreeSet<String>,
    /// Those of its patterns that it took no sample of.
    pub untested_patterns: Vec<String>,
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
        let Outcome { samples, claimed, ops, layers, untested_patterns, quantized, failures } = self.clone();
        let mut coverage = Coverage::default();
        coverage.samples = samples;
        coverage.claimed = claimed;
        coverage.ops = ops;
        coverage.layers = layers;
        coverage.untested_patterns = untested_patterns;
        coverage.quantized = quantized;
        coverage.failures = failures;
        coverage.fmt(f)
    }
}

impl From<Coverage> for Outcome {
    fn from(coverage: Coverage) -> Outcome {
        let Coverage { samples, claimed, ops, layers, untested_patterns, quantized, failures, .. } = coverage;
        Outcome { samples, claimed, ops, layers, untested_patterns, quantized, failures }
    }
}

/// The programs that [`check`] offers every backend. They are the same on every run.
pub fn samples() -> Vec<Program> {
    depute::conformance::samples()
}

/// Checks the backend `name` of `backends`. The name may be a [target](depute::Target) with options.
pub fn check(backends: &Backends, name: &str) -> Outcome {
    let failed = |error: depute::Error| Outcome { failures: vec![error.to_string()], ..Outcome::default() };
    Conformance::new(name).run(backends).map_or_else(failed, Outcome::from)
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

#[cfg(doctest)]
#[doc = include_str!("../../../docs/backend-kit.md")]
struct KitTutorial;
