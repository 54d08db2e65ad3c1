//! The options that say which nodes go where, which several commands share.

use std::path::PathBuf;

use depute_ir::Program;
use depute_lower::{Mode, Partitioner, Report, to_backends};

use super::progress::Progress;
use crate::{Backends, Plan, Result, Target};

#[derive(clap::Args)]
pub(super) struct Routing {
    #[allow(rustdoc::broken_intra_doc_links, reason = "the brackets are help text")]
    /// BACKEND[:KEY=VALUE[,VALUE]...]..., one delegation for each, in order. Keys: source_fn, op, module, except_op,
    /// except_module, min_nodes, max_regions, max_weight_mb, regions, option. Or `auto`, with the keys backend,
    /// profile, memory_mb
    #[arg(long = "to", value_name = "TARGET", default_value = "cpu")]
    targets: Vec<String>,
    /// Follow a plan that `explain --save-plan` wrote, in place of targets
    #[arg(long, value_name = "PLAN", conflicts_with = "targets")]
    plan: Option<PathBuf>,
}

pub(super) enum Route<'a> {
    Targets(Vec<Box<dyn Partitioner>>),
    Plan(Plan, &'a Backends),
}

impl Routing {
    /// Wrong usage is found here, before any model is read.
    pub fn resolve<'a>(&self, backends: &'a Backends) -> Result<Route<'a>> {
        match &self.plan {
            Some(path) => Ok(Route::Plan(Plan::load(path)?, backends)),
            None => {
                let each = self.targets.iter().map(|target| Target::parse(target)?.partitioners(backends));
                Ok(Route::Targets(each.collect::<Result<Vec<_>>>()?.into_iter().flatten().collect()))
            }
        }
    }
}

impl Route<'_> {
    pub fn lower(&self, program: &Program, mode: Mode, progress: &Progress) -> Result<(Program, Vec<Report>)> {
        let (program, reports) = match self {
            Route::Targets(partitioners) => {
                to_backends(program, &partitioners.iter().map(|boxed| &**boxed).collect::<Vec<_>>(), mode)?
            }
            Route::Plan(plan, backends) => plan.replay(program, backends, mode)?,
        };
        reports.iter().flat_map(|report| &report.warnings).for_each(|warning| progress.warn(warning));
        Ok((program, reports))
    }
}
