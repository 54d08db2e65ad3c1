//! From a partitioner's tags to regions, with a reason for every node that is left.

use depute_ir::{Graph, NodeId};
use hashbrown::{HashMap, HashSet};

use crate::claims::Claims;
use crate::components::Edges;
use crate::ties::Ties;
use crate::turn::Turn;
use crate::view::Region;
use crate::{GraphView, Groups, Reason, RegionView, Result, limits, regions};

pub(crate) struct Partition {
    pub regions: Vec<Region>,
    pub edges: Edges,
    /// Why each node that somebody refused is in no region.
    pub reasons: Vec<Option<Reason>>,
    /// For each node, whether its claim stood before cycles, limits and reviews were considered.
    pub claimed: Vec<bool>,
    /// The nodes of the quantized ops and the matches that the backend has accepted or declined as a whole.
    pub judged_whole: HashSet<NodeId>,
    pub groups: Groups,
}

impl Partition {
    /// One that is settled, so that the claims no longer matter.
    pub fn new(graph: &Graph, regions: Vec<Region>, reasons: Vec<Option<Reason>>, groups: Groups) -> Partition {
        let edges = Edges::of(graph);
        Partition { regions, edges, reasons, claimed: Vec::new(), judged_whole: HashSet::new(), groups }
    }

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
        Partition::new(original, Vec::new(), reasons.collect(), Groups::default())
    }
}

/// At most `allowed` regions are kept.
pub(crate) fn partition(
    view: GraphView<'_>,
    ties: &Ties,
    turn: &Turn<'_>,
    allowed: Option<usize>,
) -> Result<Partition> {
    let graph = view.graph;
    let mut claims = Claims::of(view, ties, turn)?;
    let claimed = claims.claimed();
    let edges = Edges::of(graph);
    let (components, fates) = claims.contract(&edges);
    let formed = regions::form(graph, &edges, &components, &fates);
    let mut regions = Vec::new();
    let mut refused = Vec::new();
    for region in limits::split(graph, &components, formed, &turn.settings) {
        let view = RegionView { graph, region: &region };
        let objection = match limits::objection(view, &turn.settings) {
            None => turn.review(view)?.err().map(|why| Reason::Vetoed(why.to_string())),
            found => found,
        };
        match objection {
            None => regions.push(region),
            Some(reason) => refused.push((region, reason)),
        }
    }
    let surplus = allowed.map(|allowed| limits::surplus(graph, &mut regions, allowed)).unwrap_or_default();
    refused.extend(surplus.into_iter().map(|region| (region, Reason::Vetoed("larger ones fill max_regions".into()))));
    for (region, reason) in refused {
        region.nodes.iter().for_each(|id| claims.reasons[id.index()] = Some(reason.clone()));
    }
    // A node can be refused with one group, and still be taken with another.
    regions.iter().flat_map(|region| &region.nodes).for_each(|id| claims.reasons[id.index()] = None);
    let groups = Groups::new(graph, claims.own_groups.iter().map(Vec::as_slice), components.iter());
    let judged_whole = claims.verdicts.judged_whole;
    Ok(Partition { regions, edges, reasons: claims.reasons, claimed, judged_whole, groups })
}
