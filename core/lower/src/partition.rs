//! From a partitioner's tags to regions, with a reason for every node that is left.

use depute_ir::{Graph, NodeId, guarded};
use hashbrown::{HashMap, HashSet};

use crate::claims::Claims;
use crate::components::Edges;
use crate::ties::Ties;
use crate::view::Region;
use crate::{Error, GraphView, Partitioner, PluginError, Reason, RegionView, Result, Settings, limits, regions};

pub(crate) struct Partition {
    pub regions: Vec<Region>,
    pub edges: Edges,
    /// Why each node that somebody refused is in no region.
    pub reasons: Vec<Option<Reason>>,
    /// The nodes of the quantized ops that the backend has accepted or declined as a whole.
    pub judged_whole: HashSet<NodeId>,
}

impl Partition {
    /// For each node, whether it is in a region.
    pub fn taken(&self) -> Vec<bool> {
        let mut taken = vec![false; self.edges.node_count()];
        self.regions.iter().flat_map(|region| &region.nodes).for_each(|id| taken[id.index()] = true);
        taken
    }

    /// Its reasons, moved from the nodes of `graph` to those of `original`, which is the same in another spelling.
    pub fn without_regions(&self, graph: &Graph, original: &Graph) -> Partition {
        let calls = || graph.nodes().filter(|node| node.as_call().is_some());
        let by_name: HashMap<_, _> = calls().map(|node| (&node.node().name, node.id())).collect();
        // A node that was merged into another has that one's origin.
        let by_origin: HashMap<_, _> = calls().map(|node| (&node.node().origin, node.id())).collect();
        let reasons = original.nodes().map(|node| {
            let counterpart = by_name.get(&node.name).or_else(|| by_origin.get(&node.origin))?;
            self.reasons[counterpart.index()].clone()
        });
        Partition {
            regions: Vec::new(),
            edges: Edges::of(original),
            reasons: reasons.collect(),
            judged_whole: HashSet::new(),
        }
    }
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
pub(crate) fn partition(
    view: GraphView<'_>,
    ties: &Ties,
    request: &Turn<'_>,
    allowed: Option<usize>,
) -> Result<Partition> {
    let graph = view.graph;
    let partitioner = request.partitioner;
    let mut claims = Claims::of(view, ties, partitioner, &request.uncompilable)?;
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
    Ok(Partition { regions, edges, reasons: claims.reasons, judged_whole: claims.judged_whole })
}

/// The nodes that a partitioner claims and its backend supports as they are.
pub(crate) fn takes_whole(view: GraphView<'_>, ties: &Ties, partitioner: &dyn Partitioner) -> Result<Vec<NodeId>> {
    Ok(Claims::of(view, ties, partitioner, &HashMap::new())?.tags.claimed().collect())
}

pub(crate) fn failure(partitioner: &dyn Partitioner, cause: PluginError) -> Error {
    Error::Partitioner { backend: partitioner.backend().name().to_owned(), cause }
}
