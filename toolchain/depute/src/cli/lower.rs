use std::io::Write;
use std::path::PathBuf;
use std::time::Instant;

use depute_runtime::artifact::Artifact;
use indicatif::DecimalBytes;

use super::progress::Progress;
use super::routing::Routing;
use super::summary;
use crate::explain::Explanation;
use crate::lower::Mode;
use crate::pending_file::PendingFile;
use crate::{Backends, Result};

#[derive(clap::Args)]
pub(super) struct Lower {
    /// A .pt2 archive, or an artifact in which to delegate what is left
    file: PathBuf,
    /// Where the artifact goes
    #[arg(short, long, value_name = "OUT")]
    pub output: PathBuf,
    #[command(flatten)]
    routing: Routing,
    /// Go on without an op that a backend claims but fails to compile
    #[arg(long)]
    skip_uncompilable: bool,
    /// Fail, listing the blockers, unless every op is delegated
    #[arg(long)]
    require_full: bool,
    /// Write the artifact even if it holds ops with no kernel, for a later backend or a kernel of your own
    #[arg(long)]
    allow_unknown_ops: bool,
}

impl Lower {
    pub fn run(&self, backends: &Backends, out: &mut dyn Write) -> Result<()> {
        let start = Instant::now();
        let progress = Progress::new();
        let route = self.routing.resolve(backends)?;
        progress.stage(format!("reading {}", self.file.display()));
        let source = crate::load(&self.file)?;
        let mut mode = Mode::default();
        progress.stage(format!("lowering {}", self.file.display()));
        mode.skip_uncompilable = self.skip_uncompilable;
        let (program, reports) = route.lower(&source, mode, &progress)?;
        if self.require_full && Explanation::new(&program, &reports).require_full().is_err() {
            // Only a dry run ranks the blockers. It cannot know of ops that failed to compile, so the real one follows.
            let (planned, ranked) = route.lower(&source, Mode::DRY_RUN, &Progress::new())?;
            Explanation::new(&planned, &ranked).require_full()?;
            Explanation::new(&program, &reports).require_full()?;
        }
        if !self.allow_unknown_ops {
            backends.runtime().check_ops(&program)?;
        }
        progress.stage(format!("writing {}", self.output.display()));
        let artifact = Artifact::new(&program)?;
        PendingFile::write(&self.output, |sink| Ok(artifact.write(&mut progress.writing(artifact.size(), sink))?))?
            .commit()?;
        drop(progress);

        summary::print(out, &program, reports.last().map_or(&[], |report| &report.left))?;
        let milliseconds = start.elapsed().as_secs_f64() * 1e3;
        Ok(writeln!(
            out,
            "wrote {} ({}) in {milliseconds:.0} ms",
            self.output.display(),
            DecimalBytes(artifact.size())
        )?)
    }
}
