//! The options that say which nodes go where, which several commands share.

use std::path::PathBuf;

use depute_ir::Program;
use depute_lower::{Mode, Partitioner, Report, to_backends};

use super::progress::Progress;
use crate::{Backends, Error, Package, Plan, Result, Target};

#[derive(clap::Args)]
pub(super) struct Routing {
    #[allow(rustdoc::broken_intra_doc_links, reason = "the brackets are help text")]
    /// BACKEND[:KEY=VALUE[,VALUE]...]..., one delegation for each, in order. Keys: source_fn, op, module, except_op,
    /// except_module, min_nodes, max_regions, max_weight_mb, regions, option, method. Or `auto`, with the keys
    /// backend, profile, memory_mb, method [default: cpu, or xnnpack when writing a .pte]
    #[arg(long = "to", value_name = "TARGET")]
    targets: Vec<String>,
    /// Follow a plan that `explain --save-plan` wrote, in place of targets
    #[arg(long, value_name = "PLAN", conflicts_with = "targets")]
    plan: Option<PathBuf>,
}

pub(super) enum Route<'a> {
    Targets(Vec<(Target, Vec<Box<dyn Partitioner>>)>),
    Plan(Plan, &'a Backends),
}

impl Routing {
    /// Wrong usage is found here, before any model is read.
    pub fn resolve<'a>(&self, backends: &'a Backends) -> Result<Route<'a>> {
        self.resolve_or("cpu", backends)
    }

    /// Likewise, with the target that holds if none is given.
    pub fn resolve_or<'a>(&self, default: &str, backends: &'a Backends) -> Result<Route<'a>> {
        match &self.plan {
            Some(path) => Ok(Route::Plan(Plan::load(path)?, backends)),
            None => {
                let mut targets = Vec::new();
                for text in self.targets.iter().map(String::as_str).chain(self.targets.is_empty().then_some(default)) {
                    let target = Target::parse(text)?;
                    let partitioners = target.partitioners(backends)?;
                    targets.push((target, partitioners));
                }
                Ok(Route::Targets(targets))
            }
        }
    }
}

impl Route<'_> {
    /// Lowers one method of `package`.
    pub fn lower(
        &self,
        package: &Package,
        method: &str,
        mode: Mode,
        progress: &Progress,
    ) -> Result<(Program, Vec<Report>)> {
        let program = package.method(method)?;
        let (program, reports) = match self {
            Route::Targets(targets) => {
                for named in targets.iter().flat_map(|(target, _)| target.methods()) {
                    package.method(named).map_err(|error| Error::Usage(error.to_string()))?;
                }
                let own = targets.iter().filter(|(target, _)| target.applies_to(method));
                let partitioners: Vec<_> = own.flat_map(|(_, all)| all).map(|boxed| &**boxed).collect();
                to_backends(program, &partitioners, mode)?
            }
            Route::Plan(plan, backends) => plan.replay(program, backends, mode)?,
        };
        reports.iter().flat_map(|report| &report.warnings).for_each(|warning| progress.warn(warning));
        Ok((program, reports))
    }
}
