//! From a partitioner's tags to regions, with a reason for every node that is left.

use std::sync::Arc;

use depute_ir::{Graph, NodeId, NodeKind};

use crate::components::{Components, Edges};
use crate::plugin::guarded;
use crate::regions::{self, Fate};
use crate::tags::Group;
use crate::view::{Region, holds_delegate};
use crate::{Error, GraphView, Partitioner, Reason, RegionView, Result, Tags};

pub(crate) struct Partition {
    pub regions: Vec<Region>,
    pub edges: Edges,
    /// Why each node that somebody refused is in no region.
    pub reasons: Vec<Option<Reason>>,
}

/// The claims that still stand.
struct Claims<'a> {
    graph: &'a Graph,
    tags: Tags,
    reasons: Vec<Option<Reason>>,
}

pub(crate) fn partition(view: GraphView<'_>, partitioner: &dyn Partitioner) -> Result<Partition> {
    let (graph, backend) = (view.graph, partitioner.backend());
    let failed = |cause| Error::Partitioner { backend: backend.name().to_owned(), cause };
    let mut tags = Tags::default();
    guarded(|| partitioner.partition(view, &mut tags)).map_err(failed)?;
    check_tags(graph, &mut tags, backend.name())?;

    let mut claims = Claims { graph, tags, reasons: vec![None; graph.node_count()] };
    for (node, reason) in std::mem::take(&mut claims.tags.refusals) {
        claims.reasons[node.index()].get_or_insert(reason);
    }
    guarded(|| {
        claims.ask(backend);
        Ok(())
    })
    .map_err(failed)?;
    claims.drop_broken_groups();

    let edges = Edges::of(graph);
    let (components, fates) = claims.contract(&edges);
    let mut regions = Vec::new();
    for region in regions::form(graph, &edges, &components, &fates) {
        match guarded(|| Ok(partitioner.review(RegionView { graph, region: &region }))).map_err(failed)? {
            Ok(()) => regions.push(region),
            Err(why) => {
                region.nodes.iter().for_each(|id| claims.reasons[id.index()] = Some(Reason::Vetoed(why.to_string())))
            }
        }
    }
    Ok(Partition { regions, edges, reasons: claims.reasons })
}

/// Refuses tags on delegates, moves those on getitems to their producers, and drops those on leaves.
fn check_tags(graph: &Graph, tags: &mut Tags, backend: &str) -> Result<()> {
    let bad = |node: String, problem| Err(Error::BadTag { backend: backend.to_owned(), node, problem });
    if let Some(id) =
        tags.claimed().chain(tags.refusals.iter().map(|(id, _)| *id)).find(|id| id.index() >= graph.node_count())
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

impl Claims<'_> {
    fn ask(&mut self, backend: &dyn crate::Backend) {
        for node in self.tags.claimed().map(|id| self.graph.node(id)) {
            let reason = &mut self.reasons[node.id().index()];
            if reason.is_none() {
                *reason = match node.defines() {
                    [] => backend.supports(node).err().map(|why| Reason::Declined(why.to_string())),
                    _ => Some(Reason::SizeDependsOnData),
                };
            }
        }
        self.tags.singles.retain(|id| self.reasons[id.index()].is_none());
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
    fn contract(&mut self, edges: &Edges) -> (Components, Vec<Fate>) {
        loop {
            let mut claimed = vec![false; self.graph.node_count()];
            self.tags.claimed().for_each(|id| claimed[id.index()] = true);
            let stays = |id: &&NodeId| !claimed[self.graph.node(**id).producer().id().index()];
            // A getitem is tied to its producer like a member of its group.
            let getitems = self.graph.nodes().filter(|node| matches!(node.kind, NodeKind::GetItem { .. }));
            let ties: Vec<[NodeId; 2]> = getitems.map(|node| [node.id(), node.producer().id()]).collect();
            let rings = edges.with_rings(
                self.tags.groups.iter().map(|group| &group.nodes[..]).chain(ties.iter().map(|tie| &tie[..])),
            );
            let components = Components::new(&rings);

            let mut cycles = hashbrown::HashMap::new();
            let (graph, reasons, before) = (self.graph, &mut self.reasons, self.tags.groups.len());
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
