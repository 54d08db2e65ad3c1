use std::collections::{BTreeSet, HashMap, HashSet};
use std::path::Path;
use std::sync::Arc;

use depute_ir::{Options, Program};
use depute_lower::{Backend, Declined, GraphView, Mode, Partitioner, PluginError, Report, Settings, Tags, to_backends};
use serde::{Deserialize, Serialize};

use crate::error::about;
use crate::pending_file::PendingFile;
use crate::{Backends, Error, Result};

const VERSION: u32 = 1;

/// Which nodes go to which backend, by name. It is JSON that can be edited, replayed and checked in CI.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Plan {
    version: u32,
    steps: Vec<PinnedCall>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct PinnedCall {
    backend: String,
    #[serde(default, skip_serializing_if = "Options::is_empty")]
    options: Options,
    /// The ops to take apart, whose parts the regions name.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    expand: BTreeSet<String>,
    regions: Vec<Vec<String>>,
}

impl Plan {
    /// The plan that some calls of `to_backend` followed.
    pub fn of(reports: &[Report]) -> Plan {
        let step = |report: &Report| PinnedCall {
            backend: report.backend.clone(),
            options: report.options.clone(),
            expand: report.expanded.iter().cloned().collect(),
            regions: report.regions.iter().map(|region| region.nodes.clone()).collect(),
        };
        Plan { version: VERSION, steps: reports.iter().map(step).collect() }
    }

    /// Reads a plan file.
    pub fn load(path: impl AsRef<Path>) -> Result<Plan> {
        about(path.as_ref(), || match serde_json::from_str::<Plan>(&crate::text_file::read_text(path.as_ref())?) {
            Ok(plan) if plan.version == VERSION => Ok(plan),
            Ok(plan) => {
                Err(Error::Format(format!("the plan has version {}, and version {VERSION} is read", plan.version)))
            }
            Err(error) => Err(Error::Format(format!("not a plan: {error}"))),
        })
    }

    /// Writes a plan file, with a line for each node.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        PendingFile::write(path.as_ref(), |sink| crate::text_file::print_json(sink, self))?.commit()
    }

    /// Lowers `program` exactly as planned, or fails and says which nodes cannot go where the plan has them.
    pub fn replay(&self, program: &Program, backends: &Backends, mode: Mode) -> Result<(Program, Vec<Report>)> {
        let mut program = program.clone();
        let mut reports = Vec::new();
        for step in &self.steps {
            let (lowered, report) =
                to_backends(&program, &[&Replay { backend: backends.get(&step.backend)?, step }], mode)?;
            program = lowered;
            reports.extend(report);
        }
        self.check(&reports).map(|()| (program, reports))
    }

    /// Fails, listing the differences, unless `reports` group the same nodes in the same way for the same backends.
    pub fn check(&self, reports: &[Report]) -> Result<()> {
        let made = Plan::of(reports);
        let actual = made.places(&|_| true);
        // An identity that a plan names is no loss.
        let identities: HashSet<&str> =
            reports.iter().flat_map(|report| &report.identities).map(String::as_str).collect();
        let planned = self.places(&|node| actual.contains_key(node) || !identities.contains(node));
        let reasons: HashMap<&str, String> =
            reports.iter().flat_map(|report| &report.left).map(|node| (&*node.name, node.reason.to_string())).collect();
        let mut differences = Vec::new();
        for node in planned.keys().chain(actual.keys()).collect::<BTreeSet<_>>() {
            differences.extend(match (planned.get(node), actual.get(node)) {
                (Some(plan), Some(now)) if plan == now => None,
                (Some(plan), Some(now)) => Some(format!("`{node}` is planned for {plan}, but is in {now}")),
                (Some(plan), None) => Some(format!(
                    "`{node}` is planned for {plan}, but {}",
                    reasons.get(node).map_or("is not in the model".into(), |why| format!("was left: {why}"))
                )),
                (None, now) => now.map(|now| format!("`{node}` is not in the plan, but is in {now}")),
            });
        }
        if differences.is_empty() {
            Ok(())
        } else {
            Err(Error::Check(crate::explain::listing("the partition differs from the plan", differences)))
        }
    }

    /// Each node's region, named by its backend, its options and its first node in the alphabet, so that order is free.
    fn places(&self, counts: &dyn Fn(&str) -> bool) -> HashMap<&str, String> {
        let mut places = HashMap::new();
        for (step, region) in self.steps.iter().flat_map(|step| step.regions.iter().map(move |region| (step, region))) {
            let region: Vec<&str> = region.iter().map(String::as_str).filter(|node| counts(node)).collect();
            let options: String = step.options.iter().map(|(name, value)| format!(":{name}={value}")).collect();
            let place = format!(
                "the {}{options} region of `{}`",
                step.backend.to_lowercase(),
                region.iter().min().unwrap_or(&"")
            );
            places.extend(region.iter().map(|node| (*node, place.clone())));
        }
        places
    }
}

struct Replay<'a> {
    backend: Arc<dyn Backend>,
    step: &'a PinnedCall,
}

impl Partitioner for Replay<'_> {
    fn backend(&self) -> &dyn Backend {
        &*self.backend
    }

    fn partition(&self, graph: GraphView<'_>, tags: &mut Tags) -> Result<(), PluginError> {
        let ids: HashMap<String, _> = graph.candidates().map(|node| (graph.path_of(node), node.id())).collect();
        self.step
            .regions
            .iter()
            .for_each(|region| tags.claim_alone(region.iter().filter_map(|node| ids.get(node).copied())));
        let claimed: HashSet<_> = tags.claimed().collect();
        let expanded = self.step.expand.iter().filter_map(|node| ids.get(node)).filter(|id| !claimed.contains(*id));
        expanded.for_each(|id| tags.decline(*id, Declined::because("the plan takes it apart")));
        Ok(())
    }

    fn settings(&self) -> Settings {
        let mut settings = Settings::default();
        settings.options = self.step.options.clone();
        settings
    }
}
