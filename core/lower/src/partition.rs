//! From a partitioner's tags to regions, with a reason for every node that is left.

use std::sync::Arc;

use depute_ir::{Graph, NodeId};
use hashbrown::HashMap;

use crate::components::{Components, Edges};
use crate::regions::{self, Fate};
use crate::tags::Group;
use crate::view::{Region, holds_delegate};
use crate::{Error, GraphView, Partitioner, PluginError, Reason, RegionView, Result, Settings, Tags, limits};
use depute_ir::guarded;

pub(crate) struct Partition {
    pub regions: Vec<Region>,
    pub edges: Edges,
    /// Why each node that somebody refused is in no region.
    pub reasons: Vec<Option<Reason>>,
}

impl Partition {
    /// For each node, whether it is in a region.
    pub fn taken(&self) -> Vec<bool> {
        let mut taken = vec![false; self.edges.node_count()];
        self.regions.iter().flat_map(|region| &region.nodes).for_each(|id| taken[id.index()] = true);
        taken
    }
}

/// The claims that still stand.
struct Claims<'a> {
    graph: &'a Graph,
    tags: Tags,
    reasons: Vec<Option<Reason>>,
}

/// One partitioner's turn.
pub(crate) struct Turn<'a> {
    pub partitioner: &'a dyn Partitioner,
    pub later: &'a [&'a dyn Partitioner],
    pub settings: Settings,
    /// The paths of the nodes that an earlier attempt could not compile, with the backend's words.
    pub uncompilable: HashMap<String, String>,
}

/// At most `allowed` regions are kept.
pub(crate) fn partition(view: GraphView<'_>, request: &Turn<'_>, allowed: Option<usize>) -> Result<Partition> {
    let graph = view.graph;
    let partitioner = request.partitioner;
    let mut claims = Claims::of(view, partitioner, &request.uncompilable)?;
    let edges = Edges::of(graph);
    let (components, fates) = claims.contract(&edges);
    let formed = regions::form(graph, &edges, &components, &fates);
    let mut regions = Vec::new();
    let mut refused = Vec::new();
    for region in limits::split(graph, &components, formed, &request.settings) {
        let view = RegionView { graph, region: &region };
        let veto = || guarded(|| Ok(partitioner.review(view).err().map(|why| Reason::Vetoed(why.to_string()))));
        match limits::objection(view, &request.settings).map_or_else(veto, |reason| Ok(Some(reason))) {
            Ok(None) => regions.push(region),
            Ok(Some(reason)) => refused.push((region, reason)),
            Err(cause) => return Err(failure(partitioner, cause)),
        }
    }
    let surplus = allowed.map(|allowed| limits::surplus(graph, &mut regions, allowed)).unwrap_or_default();
    refused.extend(surplus.into_iter().map(|region| (region, Reason::Vetoed("larger ones fill max_regions".into()))));
    for (region, reason) in refused {
        region.nodes.iter().for_each(|id| claims.reasons[id.index()] = Some(reason.clone()));
    }
    // A node can be refused with one group, and still be taken with another.
    regions.iter().flat_map(|region| &region.nodes).for_each(|id| claims.reasons[id.index()] = None);
    Ok(Partition { regions, edges, reasons: claims.reasons })
}

/// The nodes that a partitioner claims and its backend supports as they are.
pub(crate) fn takes_whole(view: GraphView<'_>, partitioner: &dyn Partitioner) -> Result<Vec<NodeId>> {
    Ok(Claims::of(view, partitioner, &HashMap::new())?.tags.claimed().collect())
}

pub(crate) fn failure(partitioner: &dyn Partitioner, cause: PluginError) -> Error {
    Error::Partitioner { backend: partitioner.backend().name().to_owned(), cause }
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

impl<'a> Claims<'a> {
    fn of(view: GraphView<'a>, partitioner: &dyn Partitioner, uncompilable: &HashMap<String, String>) -> Result<Self> {
        let graph = view.graph;
        let backend = partitioner.backend();
        let mut tags = Tags::default();
        guarded(|| partitioner.partition(view, &mut tags)).map_err(|cause| failure(partitioner, cause))?;
        check_tags(graph, &mut tags, backend.name())?;
        let mut claims = Claims { graph, tags, reasons: vec![None; graph.node_count()] };
        for (node, reason) in std::mem::take(&mut claims.tags.refusals) {
            claims.reasons[node.index()].get_or_insert(reason);
        }
        for node in view.candidates().filter(|_| !uncompilable.is_empty()) {
            let failure = uncompilable.get(&view.path_of(node)).map(|why| Reason::Uncompilable(why.clone()));
            claims.reasons[node.id().index()] = failure.or(claims.reasons[node.id().index()].take());
        }
        let asked = guarded(|| {
            claims.ask(backend);
            Ok(())
        });
        asked.map_err(|cause| failure(partitioner, cause))?;
        claims.drop_broken_groups();
        Ok(claims)
    }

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
        let tied = edges.with_getitems_tied(self.graph);
        loop {
            let mut claimed = vec![false; self.graph.node_count()];
            self.tags.claimed().for_each(|id| claimed[id.index()] = true);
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
