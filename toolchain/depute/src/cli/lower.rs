use std::io::Write;
use std::path::PathBuf;
use std::time::Instant;

use depute_pte::Pte;
use depute_runtime::artifact::Artifact;
use indicatif::DecimalBytes;

use super::methods::MethodFile;
use super::progress::Progress;
use super::routing::{Route, Routing};
use super::summary;
use crate::explain::Explanation;
use crate::lower::{LeftNode, Mode};
use crate::pending_file::PendingFile;
use crate::{Backends, Package, Program, Result};

#[derive(clap::Args)]
pub(super) struct Lower {
    /// A .pt2 archive, or an artifact in which to delegate what is left
    #[arg(required_unless_present = "methods", conflicts_with = "methods")]
    file: Option<PathBuf>,
    /// In place of FILE: a method and its file. The methods share their weights, and their buffers of one name
    #[arg(long = "method", value_name = "NAME=FILE", value_parser = MethodFile::parse)]
    methods: Vec<MethodFile>,
    /// Where the artifact goes. A name that ends in .pte makes a file for ExecuTorch's runtime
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
        let is_pte = crate::is_pte(&self.output);
        let route = self.routing.resolve_or(if is_pte { "xnnpack" } else { "cpu" }, backends)?;
        let sources = match &self.file {
            Some(file) => {
                progress.stage(format!("reading {}", file.display()));
                crate::load_package(file)?
            }
            None => MethodFile::load_all(&self.methods)?,
        };
        let mut left = Vec::new();
        let package = sources.try_map(|method, _| {
            progress.stage(format!("lowering {method}"));
            let (program, left_nodes) = self.lower(&route, &sources, method, &progress)?;
            left.push(left_nodes);
            if !self.allow_unknown_ops && !is_pte {
                backends.runtime().check_ops(&program)?;
            }
            Ok::<_, crate::Error>(program)
        })?;
        progress.stage(format!("writing {}", self.output.display()));
        let size = if is_pte {
            let file = Pte::new(package.methods())?;
            self.write(file.size(), &progress, |sink| Ok(file.write(sink)?))?
        } else {
            let artifact = Artifact::of_package(&package)?;
            self.write(artifact.size(), &progress, |sink| Ok(artifact.write(sink)?))?
        };
        drop(progress);

        for ((method, program), left) in package.methods().zip(&left) {
            if package.methods().len() > 1 {
                write!(out, "{method}: ")?;
            }
            summary::print(out, program, left)?;
        }
        let milliseconds = start.elapsed().as_secs_f64() * 1e3;
        Ok(writeln!(out, "wrote {} ({}) in {milliseconds:.0} ms", self.output.display(), DecimalBytes(size))?)
    }

    /// It gives `size` back.
    fn write(&self, size: u64, progress: &Progress, encode: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<u64> {
        PendingFile::write(&self.output, |sink| encode(&mut progress.writing(size, sink)))?.commit()?;
        Ok(size)
    }

    /// The lowered method, and what the last target left of it.
    fn lower(
        &self,
        route: &Route<'_>,
        sources: &Package,
        method: &str,
        progress: &Progress,
    ) -> Result<(Program, Vec<LeftNode>)> {
        let mut mode = Mode::default();
        mode.skip_uncompilable = self.skip_uncompilable;
        let (program, mut reports) = route.lower(sources, method, mode, progress)?;
        if self.require_full && Explanation::new(&program, &reports).require_full().is_err() {
            // Only a dry run ranks the blockers. It cannot know of ops that failed to compile, so the real one follows.
            let (planned, ranked) = route.lower(sources, method, Mode::DRY_RUN, &Progress::new())?;
            Explanation::new(&planned, &ranked).require_full()?;
            Explanation::new(&program, &reports).require_full()?;
        }
        Ok((program, reports.pop().map(|report| report.left).unwrap_or_default()))
    }
}
