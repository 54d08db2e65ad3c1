use std::io::Write;
use std::path::PathBuf;

use super::progress::Progress;
use crate::conformance::Conformance;
use crate::{Backends, Error, Result};

#[derive(clap::Args)]
pub(super) struct CheckBackend {
    /// The backend, with any options: BACKEND[:option=NAME=VALUE]
    #[arg(long = "to", value_name = "TARGET")]
    target: String,
    /// Also give each sample large values, infinities and NaN
    #[arg(long)]
    extreme_values: bool,
    /// A .pt2 archive to add to the samples
    #[arg(long = "sample", value_name = "FILE")]
    samples: Vec<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl CheckBackend {
    pub fn run(&self, backends: &Backends, out: &mut dyn Write) -> Result<()> {
        let samples = self.samples.iter().map(crate::load).collect::<Result<Vec<_>>>()?;
        let mut kit = Conformance::new(&self.target).with_samples(samples);
        if self.extreme_values {
            kit = kit.with_extreme_values();
        }
        let progress = Progress::new();
        progress.stage(format!("checking {}", self.target));
        let coverage = kit.run(backends)?;
        drop(progress);

        if self.json {
            super::print_json(out, &coverage)?
        } else {
            write!(out, "{coverage}")?
        }
        match coverage.failures.len() {
            _ if coverage.passed() => Ok(()),
            0 => Err(Error::Check("the backend claimed no sample, so nothing was tested".into())),
            count => Err(Error::Check(format!("{count} of {} samples failed", coverage.samples))),
        }
    }
}
