use std::io::Write;
use std::path::PathBuf;

use depute_lower::Mode;

use super::methods::MethodChoice;
use super::progress::Progress;
use super::routing::Routing;
use crate::explain::Explanation;
use crate::pending_file::PendingFile;
use crate::{Backends, Plan, Result};

#[derive(clap::Args)]
pub(super) struct Explain {
    /// A .pt2 archive or an artifact. Its weights are not read
    file: PathBuf,
    #[command(flatten)]
    method: MethodChoice,
    #[command(flatten)]
    routing: Routing,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Also write one self-contained page
    #[arg(long, value_name = "OUT")]
    pub html: Option<PathBuf>,
    /// Write the assignment as a plan that can be edited and replayed
    #[arg(long, value_name = "OUT")]
    pub save_plan: Option<PathBuf>,
    /// Write a .pt2 archive in which each region is an invoke_subgraph call, labelled with its backend
    #[arg(long, value_name = "OUT")]
    pub save_regions: Option<PathBuf>,
    /// Fail unless the model still partitions as this plan says
    #[arg(long, value_name = "PLAN")]
    check_plan: Option<PathBuf>,
    /// Fail, listing the blockers, unless every op is delegated
    #[arg(long)]
    require_full: bool,
}

impl Explain {
    pub fn run(&self, backends: &Backends, out: &mut dyn Write) -> Result<()> {
        let route = self.routing.resolve(backends)?;
        let progress = Progress::new();
        let expected = self.check_plan.as_ref().map(Plan::load).transpose()?;
        progress.stage(format!("partitioning {}", self.file.display()));
        let (package, method) = self.method.load(&self.file)?;
        let (program, reports) = route.lower(&package, &method, Mode::DRY_RUN, &progress)?;
        drop(progress);

        let explanation = Explanation::new(&program, &reports);
        if let Some(path) = &self.html {
            let page = explanation.to_html(&self.file.display().to_string());
            PendingFile::write(path, |sink| Ok(sink.write_all(page.as_bytes())?))?.commit()?;
        }
        self.save_plan.iter().try_for_each(|path| Plan::of(&reports).save(path))?;
        self.save_regions
            .iter()
            .try_for_each(|path| crate::save_pt2(&depute_lower::with_regions_as_pieces(&program, &reports)?, path))?;
        if self.json {
            super::print_json(out, &explanation)?
        } else {
            write!(out, "{explanation}")?
        }
        expected.iter().try_for_each(|plan| plan.check(&reports))?;
        if self.require_full { explanation.require_full() } else { Ok(()) }
    }
}
