//! Gives the readers of a shared quantize a copy of their own, where that saves a crossing of a boundary.
//!
//! A dynamic quantize is copied into every region that reads it: one tensor crosses in place of three, and each op is
//! whole. A static one is copied only to where its floats are anyway.

use std::collections::BTreeMap;

use depute_ir::quantization::is_quantize;
use depute_ir::{Graph, NodeId, NodeView, Rewriter};
use hashbrown::{HashMap, HashSet};

use crate::partition::Partition;
use crate::regions::{Assignment, regions_of};
use crate::ties::{can_lead, with_choose};
use crate::{Backend, Reason, Result};

/// A region's number, or `None` for outside them all.
type Side = Option<u32>;

/// For each node, the sides that get a copy of it.
type Copies = BTreeMap<NodeId, Vec<Side>>;

/// The graph with the copies, and its partition. `None` if no copy is worth making.
pub(crate) fn of_shared_quantizes(
    graph: &Graph,
    partition: &Partition,
    backend: &dyn Backend,
) -> Result<Option<(Graph, Partition)>> {
    if !graph.nodes().any(is_quantize) {
        return Ok(None);
    }
    let mut sides: Assignment = vec![None; graph.node_count()];
    for (region, number) in partition.regions.iter().zip(0..) {
        region.nodes.iter().for_each(|id| sides[id.index()] = Some(number));
    }
    let is_supported = |id: &NodeId| partition.judged_whole.contains(id) || backend.supports(graph.node(*id)).is_ok();
    let is_excluded = |id: &NodeId| matches!(partition.reasons[id.index()], Some(Reason::Uncompilable(_)));
    let copies = choose(graph, &sides, &|id| is_supported(id) && !is_excluded(id));
    if copies.is_empty() {
        return Ok(None);
    }
    make(graph, partition, &sides, &copies).map(Some)
}

fn choose(graph: &Graph, sides: &Assignment, can_delegate: &dyn Fn(&NodeId) -> bool) -> Copies {
    let mut reading_sides: Vec<Vec<Side>> = vec![Vec::new(); graph.node_count()];
    // No later backend could take a copy along with an earlier delegate.
    for reader in graph.nodes().filter(|node| can_lead(*node)) {
        reader.operands().iter().for_each(|id| reading_sides[id.index()].push(sides[reader.id().index()]));
    }
    for readers in &mut reading_sides {
        readers.sort_unstable();
        readers.dedup();
    }
    let is_on = |value: NodeView<'_>, side: Side| {
        let index = value.id().index();
        let is_made_there = sides[index] == side;
        is_made_there || value.as_constant().is_some() || reading_sides[index].binary_search(&side).is_ok()
    };
    let mut copies = Copies::new();
    for quantize in graph.nodes().filter(|node| is_quantize(*node)) {
        let calls = with_choose(quantize);
        let is_dynamic = calls.len() > 1;
        let parameters = quantize.inputs().skip(1).filter(|_| is_dynamic);
        // Scales that are reshaped on the way would have to cross back.
        if parameters.map(NodeView::producer).any(|producer| producer.id() != calls[0]) {
            continue;
        }
        for &side in reading_sides[quantize.id().index()].iter().filter(|side| **side != sides[quantize.id().index()]) {
            let saves_crossing = is_dynamic || quantize.inputs().all(|input| is_on(input, side));
            if saves_crossing && (side.is_none() || calls.iter().all(can_delegate)) {
                calls.iter().for_each(|id| copies.entry(*id).or_default().push(side));
            }
        }
    }
    // A getitem goes where its producer goes.
    for node in graph.nodes().filter(|node| node.producer().id() != node.id()) {
        if let Some(sides) = copies.get(&node.producer().id()).cloned() {
            copies.insert(node.id(), sides);
        }
    }
    copies
}

/// Every node with the side that it is on, less the originals that only their copies are read in place of.
fn instances(graph: &Graph, sides: &Assignment, copies: &Copies) -> Vec<(NodeId, Side)> {
    let mut needed: HashSet<(NodeId, Side)> = graph.results().map(|id| (id, sides[id.index()])).collect();
    let mut instances = Vec::new();
    for node in graph.nodes().rev() {
        let own = sides[node.id().index()];
        let copied_to = copies.get(&node.id());
        for &side in copied_to.into_iter().flatten().chain([&own]) {
            if needed.remove(&(node.id(), side)) || copied_to.is_none() {
                instances.push((node.id(), side));
                needed.extend(node.operands().into_iter().map(|id| (id, side_read(id, side, sides, copies))));
            }
        }
    }
    instances.reverse();
    instances
}

/// The side of the instance of `value` that a reader on `side` gets.
fn side_read(value: NodeId, side: Side, sides: &Assignment, copies: &Copies) -> Side {
    if copies.get(&value).is_some_and(|copied_to| copied_to.contains(&side)) { side } else { sides[value.index()] }
}

fn make(graph: &Graph, partition: &Partition, sides: &Assignment, copies: &Copies) -> Result<(Graph, Partition)> {
    let mut rewriter = Rewriter::new();
    let mut made: HashMap<(NodeId, Side), NodeId> = HashMap::new();
    let mut assignment = Assignment::new();
    let mut reasons = Vec::new();
    for (id, side) in instances(graph, sides, copies) {
        let node = graph.node(id);
        for operand in node.operands() {
            rewriter.replace(operand, made[&(operand, side_read(operand, side, sides, copies))]);
        }
        let is_original = side == sides[id.index()];
        made.insert((id, side), if is_original { rewriter.keep(node)? } else { rewriter.duplicate(node)? });
        assignment.push(side);
        let of_copy = || Some(Reason::NotSelected("it is a copy for readers that were left".into()));
        reasons.push(if is_original { partition.reasons[id.index()].clone() } else { of_copy() });
    }
    graph.results().for_each(|id| rewriter.replace(id, made[&(id, sides[id.index()])]));
    let graph = rewriter.finish(graph)?;
    let mut regions = regions_of(&graph, &assignment);
    regions.retain(|region| !region.nodes.is_empty());
    let partition = Partition::new(&graph, regions, reasons, partition.groups.clone());
    Ok((graph, partition))
}
