//! What supporting one more op would gain, found by forming the regions again with that op claimed.

use std::collections::BTreeMap;

use depute_ir::{Graph, NodeId};
use hashbrown::HashMap;

use crate::components::Components;
use crate::partition::Partition;
use crate::regions::{self, Fate};
use crate::{Blocker, Reason, RegionView, Report};

/// What one op keeps out of the regions.
#[derive(Default)]
struct Blocked {
    calls: Vec<NodeId>,
    followers: Vec<NodeId>,
}

/// The blockers of one graph.
pub(crate) fn of(graph: &Graph, partition: &Partition) -> Vec<Blocker> {
    let taken = partition.taken();
    let mut by_op = BTreeMap::<&str, Blocked>::new();
    for node in graph.nodes().filter(|node| !taken[node.id().index()] && node.bodies().next().is_none()) {
        let is_own_fault =
            matches!(partition.reasons[node.id().index()], None | Some(Reason::Declined(_) | Reason::NotSelected(_)));
        if let Some(op) = node.op().filter(|_| is_own_fault && node.defines().is_empty()) {
            by_op.entry(op.family()).or_default().calls.push(node.id());
        }
    }
    add_their_groups(graph, partition, &mut by_op);
    let components = Components::new(&partition.edges.with_getitems_tied(graph));
    let outcome = |extra: &[NodeId]| {
        let mut fates: Vec<Fate> =
            components.iter().map(|nodes| if taken[nodes[0].index()] { Fate::Fused } else { Fate::Stays }).collect();
        extra.iter().for_each(|id| fates[components.of(*id)] = Fate::Fused);
        let regions = regions::form(graph, &partition.edges, &components, &fates);
        (
            regions.len() as i64,
            regions.iter().map(|region| i128::from(RegionView { graph, region }.boundary_bytes())).sum::<i128>(),
        )
    };
    let (regions, bytes) = outcome(&[]);
    let blocker = |(op, Blocked { calls, followers }): (&str, Blocked)| {
        let after = outcome(&[&calls[..], &followers].concat());
        Blocker {
            op: op.to_owned(),
            nodes: calls.len(),
            regions_saved: regions - after.0,
            bytes_saved: (bytes - after.1) as i64,
        }
    };
    by_op.into_iter().map(blocker).collect()
}

/// The nodes that were left only because a member of their group was would come along with it.
fn add_their_groups(graph: &Graph, partition: &Partition, by_op: &mut BTreeMap<&str, Blocked>) {
    let mut followers = HashMap::<&str, Vec<NodeId>>::new();
    for (node, reason) in graph.nodes().zip(&partition.reasons) {
        if let Some(Reason::GroupBroken { by, .. }) = reason {
            followers.entry(by).or_default().push(node.id());
        }
    }
    for blocked in by_op.values_mut() {
        let of_calls = blocked.calls.iter().filter_map(|id| followers.get(&*graph.node(*id).name));
        blocked.followers = of_calls.flatten().copied().collect();
    }
}

/// Adds up the graphs' blockers by op, and ranks them.
pub(crate) fn merge(report: &mut Report) {
    report.blockers.sort_by(|a, b| a.op.cmp(&b.op));
    report.blockers.dedup_by(|next, kept| {
        if next.op == kept.op {
            kept.nodes += next.nodes;
            kept.regions_saved += next.regions_saved;
            kept.bytes_saved = kept.bytes_saved.saturating_add(next.bytes_saved);
        }
        next.op == kept.op
    });
    report
        .blockers
        .sort_by_key(|blocker| std::cmp::Reverse((blocker.regions_saved, blocker.bytes_saved, blocker.nodes)));
}
