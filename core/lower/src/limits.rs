//! Narrows regions to what a partitioner's [`Settings`] allow. Every cut here keeps the regions free of cycles.

use depute_ir::{Graph, NodeId};
use hashbrown::{HashMap, HashSet};

use crate::components::Components;
use crate::regions::{Assignment, regions_of};
use crate::view::Region;
use crate::{Reason, RegionView, Settings};

/// Splits regions into their connected pieces, and those into runs that keep to the weight budget.
pub(crate) fn split(graph: &Graph, components: &Components, regions: Vec<Region>, settings: &Settings) -> Vec<Region> {
    if !settings.connected && settings.max_weight_bytes.is_none() {
        return regions;
    }
    let mut assignment: Assignment = vec![None; graph.node_count()];
    let mut count = 0;
    for region in &regions {
        let mut nodes = region.nodes.clone();
        // In the order of the components, a prefix of a region never depends on the rest of it.
        nodes.sort_by_key(|id| components.of(*id));
        let runs = within_budget(graph, components, &nodes, settings.max_weight_bytes.unwrap_or(u64::MAX));
        for piece in runs
            .into_iter()
            .flat_map(|run| if settings.connected { connected(graph, components, run) } else { vec![run] })
        {
            piece.iter().for_each(|id| assignment[id.index()] = Some(count));
            count += 1;
        }
    }
    regions_of(graph, &assignment)
}

fn within_budget(graph: &Graph, components: &Components, nodes: &[NodeId], budget: u64) -> Vec<Vec<NodeId>> {
    let mut runs = vec![Vec::new()];
    let mut held = HashSet::new();
    let mut bytes = 0u64;
    for unit in nodes.chunk_by(|a, b| components.of(*a) == components.of(*b)) {
        let inputs = unit.iter().flat_map(|id| graph.node(*id).inputs());
        let weights: HashMap<_, _> = inputs
            .filter(|input| input.as_constant().is_some())
            .map(|input| (input.id(), crate::view::bytes(input)))
            .collect();
        let extra = |held: &HashSet<NodeId>| {
            weights.iter().filter(|(id, _)| !held.contains(*id)).map(|(_, bytes)| bytes).sum::<u64>()
        };
        if bytes > 0 && bytes.saturating_add(extra(&held)) > budget || bytes == 0 && extra(&held) > budget {
            held = HashSet::new();
            bytes = 0;
            runs.push(Vec::new());
        }
        bytes = bytes.saturating_add(extra(&held));
        held.extend(weights.keys());
        runs.last_mut().into_iter().for_each(|run| run.extend(unit));
    }
    runs.retain(|run| !run.is_empty());
    runs
}

fn connected(graph: &Graph, components: &Components, nodes: Vec<NodeId>) -> Vec<Vec<NodeId>> {
    let mut parents: HashMap<usize, usize> = nodes.iter().map(|id| (components.of(*id), components.of(*id))).collect();
    let root = |parents: &mut HashMap<usize, usize>, mut at: usize| {
        while parents[&at] != at {
            let grandparent = parents[&parents[&at]];
            parents.insert(at, grandparent);
            at = grandparent;
        }
        at
    };
    for (user, operand) in nodes.iter().flat_map(|id| graph.dependencies(*id).into_iter().map(move |from| (*id, from)))
    {
        if parents.contains_key(&components.of(operand)) {
            let a = root(&mut parents, components.of(user));
            let b = root(&mut parents, components.of(operand));
            parents.insert(a.max(b), a.min(b));
        }
    }
    let mut pieces = std::collections::BTreeMap::<usize, Vec<NodeId>>::new();
    nodes.into_iter().for_each(|id| pieces.entry(root(&mut parents, components.of(id))).or_default().push(id));
    pieces.into_values().collect()
}

/// Why a region that has been split as far as it can be still may not become a delegate.
pub(crate) fn objection(region: RegionView<'_>, settings: &Settings) -> Option<Reason> {
    let nodes = region.calls().count();
    if nodes < settings.min_nodes {
        return Some(Reason::TooSmall { nodes, least: settings.min_nodes });
    }
    let budget = settings.max_weight_bytes.filter(|budget| region.weight_bytes() > *budget)?;
    Some(Reason::Vetoed(format!("its {} bytes of weights cannot be split to fit {budget}", region.weight_bytes())))
}

/// Keeps the `allowed` regions with the most arithmetic, and gives the others.
pub(crate) fn surplus(graph: &Graph, regions: &mut Vec<Region>, allowed: usize) -> Vec<Region> {
    regions.sort_by_cached_key(|region| {
        std::cmp::Reverse(region.nodes.iter().map(|id| u128::from(graph.node(*id).flops())).sum::<u128>())
    });
    regions.split_off(allowed.min(regions.len()))
}
