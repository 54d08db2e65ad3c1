//! Fuses claimed nodes into the fewest regions that make no cycle, in time linear in the graph.
//!
//! A node's level is the most times that a path to it leaves the claimed nodes. Claimed nodes of one level form a
//! region: no path between two of them can leave and come back. A node of level L ends a path with L + 1 separate
//! claimed stretches, so no fewer regions will do. Counting from the outputs gives as few, and of the two the one that
//! moves fewer bytes across boundaries is kept.

use depute_ir::{Graph, NodeId};

use crate::components::{Components, Edges};
use crate::view::Region;

/// What becomes of a component.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Fate {
    Stays,
    Fused,
    Alone,
}

/// The region of each node, if it has one.
pub(crate) type Assignment = Vec<Option<u32>>;

/// The level of each node of any acyclic graph. Claimed nodes of one level can be fused, and no fewer regions will do.
///
/// Every link into a node must come before those out of it. Give them reversed to count from the outputs.
pub fn levels(is_claimed: &[bool], links: impl IntoIterator<Item = (usize, usize)>) -> Vec<u32> {
    let mut levels = vec![0; is_claimed.len()];
    for (from, to) in links {
        levels[to] = levels[to].max(levels[from] + u32::from(is_claimed[from] && !is_claimed[to]));
    }
    levels
}

pub(crate) fn form(graph: &Graph, edges: &Edges, components: &Components, fates: &[Fate]) -> Vec<Region> {
    let links = |(user, members): (usize, &[NodeId])| -> Vec<(usize, usize)> {
        members.iter().flat_map(|member| edges.from(*member)).map(|source| (components.of(*source), user)).collect()
    };
    let links: Vec<(usize, usize)> = components.iter().enumerate().flat_map(links).collect();
    let is_fused: Vec<bool> = fates.iter().map(|fate| *fate == Fate::Fused).collect();
    let earliest = levels(&is_fused, links.iter().copied());
    let latest = levels(&is_fused, links.iter().rev().map(|(source, user)| (*user, *source)));
    let candidates = [latest, earliest].map(|levels| regions_of(graph, &assign(graph, components, fates, &levels)));
    let traffic = |regions: &Vec<Region>| {
        regions.iter().map(|region| u128::from(crate::RegionView { graph, region }.boundary_bytes())).sum::<u128>()
    };
    candidates.into_iter().min_by_key(traffic).unwrap_or_default()
}

/// Regions are numbered in the order of their first nodes.
fn assign(graph: &Graph, components: &Components, fates: &[Fate], levels: &[u32]) -> Assignment {
    let mut of_level = vec![None; fates.len() + 1];
    let mut of_component = vec![None; fates.len()];
    let mut count = 0;
    let region_of = |node: depute_ir::NodeView<'_>| {
        let component = components.of(node.producer().id());
        let number = match fates[component] {
            Fate::Stays => return None,
            Fate::Fused => &mut of_level[levels[component] as usize],
            Fate::Alone => &mut of_component[component],
        };
        Some(*number.get_or_insert_with(|| {
            count += 1;
            count - 1
        }))
    };
    graph.nodes().map(region_of).collect()
}

/// Finds each region's boundary.
pub(crate) fn regions_of(graph: &Graph, assignment: &Assignment) -> Vec<Region> {
    let mut regions = vec![Region::default(); assignment.iter().flatten().max().map_or(0, |last| *last as usize + 1)];
    let mut escapes = vec![false; graph.node_count()];
    graph.results().for_each(|id| escapes[id.index()] = true);
    for (node, region) in graph.nodes().zip(assignment) {
        node.operands().iter().for_each(|operand| escapes[operand.index()] |= assignment[operand.index()] != *region);
        region.iter().for_each(|region| regions[*region as usize].nodes.push(node.id()));
    }
    let mut listed_in = vec![None; graph.node_count()];
    for (region, number) in regions.iter_mut().zip((0..).map(Some)) {
        region.outputs = region.nodes.iter().copied().filter(|id| escapes[id.index()]).collect();
        for operand in region.nodes.iter().flat_map(|id| graph.node(*id).inputs()) {
            let index = operand.id().index();
            if assignment[index] != number && std::mem::replace(&mut listed_in[index], number) != number {
                if operand.as_constant().is_some() { &mut region.constants } else { &mut region.inputs }
                    .push(operand.id());
            }
        }
    }
    regions
}

#[cfg(test)]
mod tests {
    use depute_ir::Program;

    use super::*;

    #[test]
    fn a_level_rises_only_where_a_path_leaves_the_claimed_nodes() {
        let is_claimed = [true, true, false, false, true, true];
        let links = [(0, 1), (1, 2), (2, 3), (3, 4), (0, 5)];
        assert_eq!(levels(&is_claimed, links), [0, 0, 1, 1, 1, 0]);
    }

    #[test]
    fn a_boundary_lists_each_input_once_and_only_the_values_that_escape() {
        let text = "%x = input : f32[2]  %a = aten.neg.default(%x)  %b = aten.add.Tensor(%a, %x)
            %c = aten.sin.default(%b)  return (%c)";
        let program: Program = text.parse().unwrap();
        let regions = regions_of(program.graph(), &vec![None, Some(0), Some(0), None]);
        assert_eq!(regions[0].inputs, [NodeId::new(0)]);
        assert_eq!(regions[0].outputs, [NodeId::new(2)]);
    }
}
