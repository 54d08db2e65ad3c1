//! Decides which of a partitioner's claims stand.

mod own;
mod tied;

use std::sync::Arc;

use depute_ir::{Graph, NodeId};
use hashbrown::{HashMap, HashSet};

use crate::components::{Components, Edges};
use crate::regions::Fate;
use crate::tags::Group;
use crate::ties::Ties;
use crate::turn::Turn;
use crate::view::holds_delegate;
use crate::{Backend, Error, GraphView, Partitioner, Reason, Result, Tags};
pub use own::Capability;
use own::{OwnWay, Verdicts};

/// The claims that still stand.
pub(crate) struct Claims<'a> {
    graph: &'a Graph,
    pub tags: Tags,
    pub reasons: Vec<Option<Reason>>,
    pub verdicts: Verdicts,
    /// The groups that the backend compiles only as a whole.
    pub own_groups: Vec<Vec<NodeId>>,
    /// The nodes whose reason is only that they were not chosen for their own sake.
    passed_over: HashSet<NodeId>,
}

/// Refuses tags on delegates, moves those on getitems to their producers, and drops those on leaves.
fn check_tags(graph: &Graph, tags: &mut Tags, backend: &str) -> Result<()> {
    let bad = |node: String, problem| Err(Error::BadTag { backend: backend.to_owned(), node, problem });
    if let Some(id) = tags
        .claimed()
        .chain(tags.refusals.iter().chain(&tags.passed_over).map(|(id, _)| *id))
        .find(|id| id.index() >= graph.node_count())
    {
        return bad(format!("node {}", id.index()), "is not in this graph");
    }
    if let Some(node) = tags.claimed().map(|id| graph.node(id)).find(|node| holds_delegate(node.producer())) {
        return bad(node.describe(), "belongs to an earlier delegate");
    }
    for list in tags.groups.iter_mut().map(|group| &mut group.nodes).chain([&mut tags.singles]) {
        list.retain(|id| !graph.node(*id).is_leaf());
        list.iter_mut().for_each(|id| *id = graph.node(*id).producer().id());
    }
    tags.refusals.iter_mut().for_each(|(id, _)| *id = graph.node(*id).producer().id());
    Ok(())
}

fn tags_of(view: GraphView<'_>, partitioner: &dyn Partitioner, turn: &Turn<'_>) -> Result<Tags> {
    let mut tags = Tags::default();
    turn.ask(|| partitioner.partition(view, &mut tags))?;
    check_tags(view.graph, &mut tags, turn.backend().name())?;
    Ok(tags)
}

impl<'a> Claims<'a> {
    pub fn of(view: GraphView<'a>, ties: &Ties, turn: &Turn<'_>) -> Result<Self> {
        let mut tags = tags_of(view, turn.partitioner, turn)?;
        if !turn.uncompilable.is_empty() {
            let failures = view.candidates().filter_map(|node| {
                let why = turn.uncompilable.get(&view.path_of(node))?;
                Some((node.id(), Reason::Uncompilable(why.clone())))
            });
            tags.refusals.splice(..0, failures);
        }
        let OwnWay { ties, verdicts } = OwnWay::of(view, ties, turn)?;
        let mut claims = Claims::new(view.graph, tags, verdicts);
        claims.weigh(&ties, turn)?;
        claims.own_groups = ties.ops.iter().filter(|op| op.is_own_group).map(|op| op.nodes.clone()).collect();
        Ok(claims)
    }

    /// A node's first refusal is its reason.
    fn new(graph: &'a Graph, mut tags: Tags, verdicts: Verdicts) -> Self {
        let mut reasons = vec![None; graph.node_count()];
        for (node, reason) in std::mem::take(&mut tags.refusals) {
            reasons[node.index()].get_or_insert(reason);
        }
        let mut passed_over = HashSet::new();
        for (node, reason) in std::mem::take(&mut tags.passed_over) {
            if reasons[node.index()].is_none() {
                reasons[node.index()] = Some(reason);
                passed_over.insert(node);
            }
        }
        Claims { graph, tags, reasons, verdicts, own_groups: Vec::new(), passed_over }
    }

    /// Drops the claims that the backend declines, and makes the rest keep to the ties.
    fn weigh(&mut self, ties: &Ties, turn: &Turn<'_>) -> Result<()> {
        let backend = turn.backend();
        turn.ask(|| {
            self.collapse_ops(ties, backend);
            self.ask_about_claimed(backend);
            self.drop_broken_groups();
            self.restore_ops(ties);
            self.place_conversions(ties, backend);
            Ok(())
        })
    }

    fn ask_about_claimed(&mut self, backend: &dyn Backend) {
        for id in Vec::from_iter(self.tags.claimed()) {
            self.ask(backend, id);
        }
        self.tags.singles.retain(|id| self.reasons[id.index()].is_none());
    }

    /// Gives a node that has no reason yet the backend's, if there is one.
    fn ask(&mut self, backend: &dyn Backend, id: NodeId) {
        let node = self.graph.node(id);
        let reason = &mut self.reasons[id.index()];
        if reason.is_none() {
            *reason = match node.defines() {
                [] if self.verdicts.refused.contains_key(&id) => self.verdicts.refused.get(&id).cloned(),
                [] if self.verdicts.judged_whole.contains(&id) => None,
                [] => backend.supports(node).err().map(|why| {
                    Reason::Declined(self.verdicts.of_declined_matches.get(&id).unwrap_or(&why).to_string())
                }),
                _ => Some(Reason::SizeDependsOnData),
            };
        }
    }

    /// For each node, whether it is claimed.
    pub fn claimed(&self) -> Vec<bool> {
        let mut claimed = vec![false; self.graph.node_count()];
        self.tags.claimed().for_each(|id| claimed[id.index()] = true);
        claimed
    }

    /// A group with a refused member is dropped whole. Its other members can still go by claims of their own.
    fn drop_broken_groups(&mut self) {
        let mut broken = Vec::new();
        self.tags.groups.retain(|group| {
            let culprit =
                group.nodes.iter().find_map(|id| Some((self.graph.node(*id), self.reasons[id.index()].as_ref()?)));
            let Some((by, reason)) = culprit else { return true };
            broken.push((
                group.nodes.clone(),
                Reason::GroupBroken { by: by.name.clone(), reason: Arc::new(reason.clone()) },
            ));
            false
        });
        for (nodes, reason) in broken {
            nodes.iter().for_each(|id| _ = self.reasons[id.index()].get_or_insert_with(|| reason.clone()));
        }
    }

    /// Contracts the groups. Those that would enclose a node that stays are dropped, with the cycle as their reason.
    pub fn contract(&mut self, edges: &Edges) -> (Components, Vec<Fate>) {
        let tied = edges.with_getitems_tied(self.graph);
        loop {
            let claimed = self.claimed();
            let stays = |id: &&NodeId| !claimed[self.graph.node(**id).producer().id().index()];
            let rings = tied.with_rings(self.tags.groups.iter().map(|group| &group.nodes[..]));
            let components = Components::new(&rings);

            let mut cycles = HashMap::new();
            let graph = self.graph;
            let reasons = &mut self.reasons;
            let before = self.tags.groups.len();
            let members: Vec<&[NodeId]> = components.iter().collect();
            self.tags.groups.retain(|Group { nodes, .. }| {
                let Some(component) = nodes.first().map(|first| components.of(*first)) else { return true };
                let cycle: &Option<Reason> = cycles.entry(component).or_insert_with(|| {
                    let calls = members[component]
                        .iter()
                        .filter(|id| graph.node(**id).as_call().is_some() || graph.node(**id).as_delegate().is_some());
                    let outsider = calls.filter(stays).find(|id| {
                        graph
                            .node(**id)
                            .inputs()
                            .any(|input| !stays(&&input.id()) && components.of(input.id()) == component)
                    });
                    outsider
                        .or_else(|| members[component].iter().find(stays))
                        .map(|outsider| describe_cycle(graph, &rings, &components, *outsider))
                });
                nodes.iter().filter(|_| cycle.is_some()).for_each(|id| reasons[id.index()].clone_from(cycle));
                cycle.is_none()
            });
            if self.tags.groups.len() == before {
                let mut fates: Vec<Fate> =
                    members.iter().map(|nodes| if stays(&&nodes[0]) { Fate::Stays } else { Fate::Fused }).collect();
                let alone = self.tags.groups.iter().filter(|group| group.alone).filter_map(|group| group.nodes.first());
                alone.for_each(|first| fates[components.of(*first)] = Fate::Alone);
                return (components, fates);
            }
        }
    }
}

/// Names the node before `outsider` first, so that the path leads out of the group and back in.
fn describe_cycle(graph: &Graph, rings: &Edges, components: &Components, outsider: NodeId) -> Reason {
    let mut path = rings.cycle_through(outsider, components);
    path.rotate_right(1);
    Reason::Cycle(path.into_iter().map(|id| graph.node(id).name.clone()).collect())
}
