//! A backend's own way of partitioning, as ties and verdicts that every partitioner's claims must keep to.

use std::borrow::Cow;

use depute_ir::{Graph, NodeId, Options};
use hashbrown::{HashMap, HashSet};

use super::{Claims, tags_of};
use crate::matches::Matches;
use crate::tags::Group;
use crate::ties::Ties;
use crate::turn::Turn;
use crate::{Backend, Declined, GraphView, Partitioner, PluginError, Reason, Result, Settings, Tags};

/// What a backend has said of some nodes before it is asked about each.
#[derive(Clone, Default)]
pub(crate) struct Verdicts {
    /// The nodes of the quantized ops and the matches that it has accepted or declined as a whole.
    pub judged_whole: HashSet<NodeId>,
    /// The nodes that its own partitioner does not take.
    pub refused: HashMap<NodeId, Reason>,
    /// What it said of a match says more than what it would say of these nodes alone.
    pub of_declined_matches: HashMap<NodeId, Declined>,
}

pub(super) struct OwnWay<'a> {
    pub ties: Cow<'a, Ties>,
    pub verdicts: Verdicts,
}

impl<'a> OwnWay<'a> {
    pub fn of(view: GraphView<'_>, ties: &'a Ties, turn: &Turn<'_>) -> Result<OwnWay<'a>> {
        let Matches { accepted, declined } = turn.ask(|| Ok(Matches::of(view, turn.backend())))?;
        let judged_whole = accepted.iter().flatten().copied().collect();
        let verdicts = Verdicts { judged_whole, refused: HashMap::new(), of_declined_matches: declined };
        let mut way = OwnWay { ties: Cow::Borrowed(ties), verdicts };
        way.add_groups(view.graph, accepted.into_iter().map(|nodes| Group { nodes, alone: false }).collect());
        if let Some(own_partitioner) = &turn.own_partitioner {
            way.keep_to(view, tags_of(view, &**own_partitioner, turn)?, turn)?;
        }
        Ok(way)
    }

    fn add_groups(&mut self, graph: &Graph, groups: Vec<Group>) {
        if !groups.is_empty() {
            self.ties = Cow::Owned(self.ties.with_groups(graph, &groups));
        }
    }

    fn keep_to(&mut self, view: GraphView<'_>, tags: Tags, turn: &Turn<'_>) -> Result<()> {
        let mut groups = tags.groups.clone();
        let mut claims = Claims::new(view.graph, tags, self.verdicts.clone());
        claims.weigh(&self.ties, turn)?;
        let stands = claims.claimed();
        groups.retain(|group| group.nodes.iter().all(|id| stands[id.index()]));
        self.add_groups(view.graph, groups);
        self.verdicts = claims.verdicts;
        for node in view.candidates().filter(|node| !stands[node.id().index()]) {
            let reason = match claims.reasons[node.id().index()].take() {
                Some(reason) if reason != Reason::NotSelected(String::new()) => reason,
                _ => Reason::NotSelected("the backend's own partitioner does not take it".into()),
            };
            self.verdicts.refused.insert(node.id(), reason);
        }
        Ok(())
    }
}

/// What a backend would take of a graph if it were asked for all of it.
#[non_exhaustive]
pub struct Capability {
    /// For each node, whether it would.
    pub takes: Vec<bool>,
    /// The calls that go together or not at all.
    pub groups: Vec<Vec<NodeId>>,
    /// Those of the groups that are not fused with their neighbours.
    pub alone: Vec<Vec<NodeId>>,
    /// For each node that it would not take, why not.
    pub reasons: Vec<Option<Reason>>,
}

impl Capability {
    /// Asks the backend, with its patterns and its own partitioner.
    pub fn of(graph: &Graph, backend: &dyn Backend) -> Result<Capability> {
        Capability::with_options(graph, backend, &Options::new())
    }

    /// Likewise, under these compile options.
    pub fn with_options(graph: &Graph, backend: &dyn Backend, options: &Options) -> Result<Capability> {
        let everything = Everything(backend, options);
        let ties = Ties::of(graph);
        let claims = Claims::of(GraphView { graph, enclosing: &[], path: "" }, &ties, &Turn::new(&everything)?)?;
        let takes = claims.claimed();
        let alone = claims.tags.groups.into_iter().filter(|group| group.alone).map(|group| group.nodes).collect();
        let groups = ties.ops.into_iter().map(|op| op.nodes).chain(claims.own_groups).collect();
        Ok(Capability { takes, groups, alone, reasons: claims.reasons })
    }
}

struct Everything<'a>(&'a dyn Backend, &'a Options);

impl Partitioner for Everything<'_> {
    fn backend(&self) -> &dyn Backend {
        self.0
    }

    fn partition(&self, graph: GraphView<'_>, tags: &mut Tags) -> Result<(), PluginError> {
        graph.candidates().for_each(|node| tags.claim(node.id()));
        Ok(())
    }

    fn settings(&self) -> Settings {
        Settings { options: self.1.clone(), ..Settings::default() }
    }
}
