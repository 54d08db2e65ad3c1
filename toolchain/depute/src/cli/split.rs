use std::io::Write;
use std::path::PathBuf;

use depute_ir::NodeKind;
use depute_partitioners::{Cuts, Priced};
use indicatif::DecimalBytes;

use super::progress::Progress;
use super::summary::counted;
use crate::{Backends, Error, Result};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("rule").required(true).args(["bucket_mb", "stages", "before"]))]
pub(super) struct Split {
    /// A .pt2 archive, or an artifact with no delegates
    file: PathBuf,
    /// Where the new .pt2 archive goes
    #[arg(short, long, value_name = "OUT")]
    pub output: PathBuf,
    /// Cut as PyTorch's DDPOptimizer does, for gradient buckets of this many MiB
    #[arg(long, value_name = "N", value_parser = super::positive)]
    bucket_mb: Option<f64>,
    /// Cut into this many pieces of about equal predicted time
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    stages: Option<u32>,
    /// Cut before each of these modules
    #[arg(long, value_name = "MODULE", num_args = 1..)]
    before: Vec<String>,
    /// The device whose time is predicted: a built-in profile or a file
    #[arg(long, value_name = "PROFILE", default_value = "cpu")]
    profile: String,
}

impl Split {
    pub fn run(&self, backends: &Backends, out: &mut dyn Write) -> Result<()> {
        let progress = Progress::new();
        let profile = crate::device_profile(&self.profile)?;
        progress.stage(format!("splitting {}", self.file.display()));
        let program = crate::load(&self.file)?;
        let device = Priced::new(backends.get(&profile.backend)?, profile);
        let cuts = match (self.bucket_mb, self.stages) {
            (Some(mebibytes), _) => Cuts::into_buckets(&program, (mebibytes * 1024.0 * 1024.0) as u64),
            (_, Some(count)) => Cuts::into_stages(&program, count as usize, &device).map_err(Error::Check)?,
            _ => Cuts::before_modules(&program, &self.before).map_err(Error::Check)?,
        };
        let split = depute_lower::split_module(&program, |node| cuts.piece_of(node))?;
        crate::save_pt2(&split, &self.output)?;
        drop(progress);

        let pieces: Vec<_> = split.graph().nodes().filter(|node| node.is("higher_order.invoke_subgraph")).collect();
        writeln!(out, "wrote {}: {}", self.output.display(), counted(pieces.len(), "piece"))?;
        for (piece, body) in pieces.iter().filter_map(|piece| Some((piece, piece.node().bodies().next()?))) {
            let mut calls = 0;
            let mut bytes = 0;
            body.walk(&mut |node| match node.kind {
                NodeKind::Constant(_) => bytes += node.tensor().map_or(0, |tensor| tensor.bytes().typical()),
                _ => calls += usize::from(node.op().is_some()),
            });
            let milliseconds = device.seconds(body) * 1e3;
            writeln!(
                out,
                "  {}: {}, {} of weights, predicted {milliseconds:.3} ms",
                piece.name,
                counted(calls, "call"),
                DecimalBytes(bytes)
            )?;
        }
        Ok(())
    }
}
