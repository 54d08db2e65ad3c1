//! Finds the identities, such as a dropout at inference, that would make a delegate or a boundary.

use depute_ir::passes::identity_operand;
use depute_ir::quantization::{is_dequantize, is_quantize};
use depute_ir::{Graph, NodeId};
use hashbrown::HashSet;

use crate::partition::Partition;

pub(crate) fn in_the_way(graph: &Graph, partition: &Partition) -> HashSet<NodeId> {
    let mut found = before_claimed_nodes(graph, &partition.claimed);
    // A value that only passes through a region need not enter it.
    for region in &partition.regions {
        let is_inside = |id: &NodeId| region.nodes.binary_search(id).is_ok();
        for output in &region.outputs {
            let mut chain = Vec::new();
            let mut source = *output;
            while let Some(operand) = identity_operand(graph.node(source)).filter(|_| is_inside(&source)) {
                chain.push(source);
                source = operand;
            }
            if !is_inside(&source) {
                found.extend(chain);
            }
        }
    }
    found
}

/// Those that are not claimed, and whose value a claimed node gets, perhaps through conversions.
fn before_claimed_nodes(graph: &Graph, claimed: &[bool]) -> HashSet<NodeId> {
    let mut found = HashSet::new();
    let mut feeds_claimed = vec![false; graph.node_count()];
    for node in graph.nodes().rev() {
        let index = node.id().index();
        let is_in_the_way = !claimed[index] && feeds_claimed[index] && identity_operand(node).is_some();
        if is_in_the_way {
            found.insert(node.id());
        }
        let passes_on = feeds_claimed[index] && (is_quantize(node) || is_dequantize(node));
        if claimed[index] || is_in_the_way || passes_on {
            node.operands().iter().for_each(|id| feeds_claimed[id.index()] = true);
        }
    }
    found
}
