use std::io::Write;
use std::path::PathBuf;
use std::time::Instant;

use depute_runtime::artifact::Artifact;
use indicatif::DecimalBytes;

use super::progress::Progress;
use super::summary;
use crate::files::PendingFile;
use crate::{Backends, Result, Target};

#[derive(clap::Args)]
pub(super) struct Lower {
    /// A .pt2 archive, or an artifact in which to delegate what is left
    file: PathBuf,
    /// Where the artifact goes
    #[arg(short, long, value_name = "OUT")]
    output: PathBuf,
    /// BACKEND[:KEY=VALUE[,VALUE]...]..., one delegation for each, in order. Keys: source_fn, op, module, except_op,
    /// except_module, min_nodes
    #[arg(long = "to", value_name = "TARGET", default_value = "cpu")]
    targets: Vec<String>,
    /// Write the artifact even if it holds ops with no kernel, for a later backend or a kernel of your own
    #[arg(long)]
    allow_unknown_ops: bool,
}

impl Lower {
    pub fn run(&self, backends: &Backends, out: &mut dyn Write) -> Result<()> {
        let (start, progress) = (Instant::now(), Progress::new());
        let partitioners = self
            .targets
            .iter()
            .map(|target| Target::parse(target)?.partitioner(backends))
            .collect::<Result<Vec<_>>>()?;
        progress.stage(format!("reading {}", self.file.display()));
        let (mut program, mut left) = (crate::load(&self.file)?, Vec::new());
        for (target, partitioner) in self.targets.iter().zip(&partitioners) {
            progress.stage(format!("lowering to {target}"));
            let lowered = crate::to_backend(&program, partitioner)?;
            lowered.report.warnings.iter().for_each(|warning| progress.warn(warning));
            (program, left) = (lowered.program, lowered.report.left);
        }
        if !self.allow_unknown_ops {
            backends.runtime().check_ops(&program)?;
        }
        progress.stage(format!("writing {}", self.output.display()));
        let artifact = Artifact::new(&program)?;
        PendingFile::write(&self.output, |sink| Ok(artifact.write(&mut progress.writing(artifact.size(), sink))?))?
            .commit()?;
        drop(progress);

        summary::print(out, &program, &left)?;
        let milliseconds = start.elapsed().as_secs_f64() * 1e3;
        Ok(writeln!(
            out,
            "wrote {} ({}) in {milliseconds:.0} ms",
            self.output.display(),
            DecimalBytes(artifact.size())
        )?)
    }
}
