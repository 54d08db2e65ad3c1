use std::collections::BTreeSet;
use std::fmt;

use serde::Serialize;

const MOST_FAILURES_SHOWN: usize = 10;

/// What a [`Conformance`](super::Conformance) run covered and found.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Coverage {
    /// The number of sample programs.
    pub samples: usize,
    /// The number of them of which the backend claimed something.
    pub claimed: usize,
    /// The ops that it was checked on.
    pub ops: BTreeSet<String>,
    /// The groups of float ops that it was checked on, such as `conv2d + batch_norm + relu`.
    pub layers: BTreeSet<String>,
    /// The kinds of quantized op that it was checked on, such as `dynamic linear`.
    pub quantized: BTreeSet<&'static str>,
    /// Those of its patterns that it took no sample of, by position and, if they can be shown, by shape.
    pub untested_patterns: Vec<String>,
    /// Each failure, with its sample in the text form.
    pub failures: Vec<String>,
}

impl Coverage {
    /// Whether something was checked, and nothing failed.
    pub fn passed(&self) -> bool {
        self.failures.is_empty() && self.claimed > 0
    }
}

impl fmt::Display for Coverage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Coverage { samples, claimed, ops, layers, quantized, untested_patterns, failures } = self;
        writeln!(f, "claimed {} ops in {claimed} of {samples} samples; {} failed", ops.len(), failures.len())?;
        if *claimed == 0 {
            writeln!(f, "nothing was tested; add samples that the backend takes")?;
        }
        let lists: [(&str, Vec<&str>); 3] = [
            ("layers", layers.iter().map(String::as_str).collect()),
            ("quantized", quantized.iter().copied().collect()),
            ("untested patterns", untested_patterns.iter().map(String::as_str).collect()),
        ];
        for (heading, items) in lists.iter().filter(|(_, items)| !items.is_empty()) {
            writeln!(f, "{heading}: {}", items.join(", "))?;
        }
        failures.iter().take(MOST_FAILURES_SHOWN).try_for_each(|failure| writeln!(f, "\n{failure}"))
    }
}
