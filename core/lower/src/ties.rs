//! Which nodes belong together whatever is claimed: those of a quantized op, and those of a backend's own group.

use std::collections::BTreeMap;
use std::sync::Arc;

use depute_ir::quantization::{QuantizedOp, Scheme, is_choose, is_dequantize, is_product, is_quantize};
use depute_ir::{Graph, NodeId, NodeView};
use hashbrown::{HashMap, HashSet};

use crate::components::{Components, Edges};
use crate::late::Roots;
use crate::tags::Group;
use crate::view::holds_delegate;

#[derive(Clone, Default)]
pub(crate) struct Ties {
    pub ops: Vec<TiedOp>,
    /// Each comes after those that it follows.
    pub conversions: Vec<LooseConversion>,
}

/// A quantized op, what late decomposition has made of one, or a backend's own group.
#[derive(Clone)]
pub(crate) struct TiedOp {
    /// The float op or its parts, or a group's products. Whoever claims one claims the rest.
    pub heads: Vec<NodeId>,
    /// All its calls, the heads too.
    pub nodes: Vec<NodeId>,
    /// The quantized ops in it of which no node has been taken apart.
    pub quantized: Vec<QuantizedOp>,
    pub is_own_group: bool,
    /// Whether it gets a region to itself.
    pub alone: bool,
}

impl TiedOp {
    fn quantized(heads: Vec<NodeId>, nodes: Vec<NodeId>, whole: Option<QuantizedOp>) -> TiedOp {
        TiedOp { heads, nodes, quantized: Vec::from_iter(whole), is_own_group: false, alone: false }
    }
}

/// A quantize or a dequantize that is no one op's own. It goes where the floats are, so that the integers cross.
#[derive(Clone)]
pub(crate) struct LooseConversion {
    /// Its call with its choose op, or their parts.
    pub nodes: Vec<NodeId>,
    pub follows: Follows,
    /// The nodes on the side that it follows, leaves apart.
    pub neighbours: Vec<NodeId>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Follows {
    /// The op that makes its floats.
    Source,
    Readers,
    /// It quantizes what comes from outside, and so needs a claim of its own as well.
    ReadersIfClaimed,
}

/// Control flow runs outside delegates, so following it would strand a conversion.
pub(crate) fn can_lead(node: NodeView<'_>) -> bool {
    node.as_call().is_some() && node.bodies().next().is_none() && !holds_delegate(node)
}

impl Ties {
    pub fn of(graph: &Graph) -> Ties {
        let mut ties = Ties::default();
        let mut is_tied = vec![false; graph.node_count()];
        for op in QuantizedOp::all(graph) {
            op.nodes.iter().for_each(|id| is_tied[id.index()] = true);
            ties.ops.push(TiedOp::quantized(vec![op.op], op.nodes.clone(), Some(op)));
        }
        for node in graph.nodes().rev().filter(|node| !is_tied[node.id().index()]) {
            ties.conversions.extend(LooseConversion::of(node));
        }
        ties.conversions.sort_by_key(|conversion| conversion.follows != Follows::Source);
        ties.find_neighbours(graph);
        ties
    }

    /// These ties of `original`, for the graph in which some of its nodes have been taken apart.
    pub fn among_parts(&self, original: &Graph, graph: &Graph, roots: &Roots) -> Ties {
        if self.ops.is_empty() && self.conversions.is_empty() {
            return Ties::default();
        }
        let mut parts = HashMap::<&Arc<str>, Vec<NodeId>>::new();
        for node in graph.nodes().filter(|node| node.as_call().is_some()) {
            let name = &node.node().name;
            parts.entry(roots.get(name).unwrap_or(name)).or_default().push(node.id());
        }
        let parts_of = |ids: &[NodeId]| -> Vec<NodeId> {
            ids.iter().filter_map(|id| parts.get(&original.node(*id).name)).flatten().copied().collect()
        };
        let mut still_whole: HashMap<NodeId, _> = QuantizedOp::all(graph).into_iter().map(|op| (op.op, op)).collect();
        let mut ties = Ties::default();
        for op in &self.ops {
            let nodes = parts_of(&op.nodes);
            // An op such as a dropout has no parts, and leaves only its conversions.
            let heads = Some(parts_of(&op.heads)).filter(|heads| !heads.is_empty()).unwrap_or_else(|| nodes.clone());
            let Some(head) = heads.first() else { continue };
            let whole = still_whole.remove(head).filter(|whole| whole.nodes == nodes);
            ties.ops.push(TiedOp::quantized(heads, nodes, whole));
        }
        for LooseConversion { nodes, follows, .. } in &self.conversions {
            ties.conversions.push(LooseConversion {
                nodes: parts_of(nodes),
                follows: *follows,
                neighbours: Vec::new(),
            });
        }
        ties.find_neighbours(graph);
        ties
    }

    /// These ties and a backend's own `groups`. Ops, conversions and groups that share a node become one.
    pub fn with_groups(&self, graph: &Graph, groups: &[Group]) -> Ties {
        let sets = groups.iter().map(|group| &group.nodes[..]);
        let sets = sets.chain(self.ops.iter().map(|op| &op.nodes[..]));
        let sets = sets.chain(self.conversions.iter().map(|conversion| &conversion.nodes[..]));
        let merged = Components::new(&Edges::none(graph.node_count()).with_rings(sets));
        let members: Vec<&[NodeId]> = merged.iter().collect();
        let mut own = BTreeMap::<usize, TiedOp>::new();
        for (group, first) in groups.iter().filter_map(|group| Some((group, *group.nodes.first()?))) {
            let op = own.entry(merged.of(first)).or_insert_with(|| {
                let nodes = members[merged.of(first)].to_vec();
                let heads = nodes.iter().copied().filter(|id| is_product(graph.node(*id))).collect();
                TiedOp { heads, nodes, quantized: Vec::new(), is_own_group: true, alone: false }
            });
            op.alone |= group.alone;
        }
        let in_groups: HashSet<NodeId> = own.values().flat_map(|op| &op.nodes).copied().collect();
        let mut ties = Ties::default();
        for op in &self.ops {
            let Some(group) = own.get_mut(&merged.of(op.nodes[0])) else {
                ties.ops.push(op.clone());
                continue;
            };
            group.heads.extend(&op.heads);
            group.quantized.extend_from_slice(&op.quantized);
        }
        for mut group in own.into_values() {
            if group.heads.is_empty() {
                group.heads.clone_from(&group.nodes);
            }
            ties.ops.push(group);
        }
        let is_loose = |conversion: &&LooseConversion| !conversion.nodes.iter().any(|id| in_groups.contains(id));
        ties.conversions.extend(self.conversions.iter().filter(is_loose).cloned());
        ties
    }

    fn find_neighbours(&mut self, graph: &Graph) {
        if self.conversions.is_empty() {
            return;
        }
        let mut owners = vec![None; graph.node_count()];
        for (position, conversion) in self.conversions.iter().enumerate() {
            conversion.nodes.iter().for_each(|id| owners[id.index()] = Some(position));
        }
        for reader in graph.nodes().filter(|node| node.producer().id() == node.id()) {
            let of_reader = owners[reader.id().index()];
            for source in reader.inputs().map(NodeView::producer).filter(|source| !source.is_leaf()) {
                let of_source = owners[source.id().index()];
                if of_source == of_reader {
                    continue;
                }
                if let Some(follower) = of_reader.filter(|at| self.conversions[*at].follows == Follows::Source) {
                    self.conversions[follower].neighbours.push(source.id());
                }
                if let Some(follower) = of_source.filter(|at| self.conversions[*at].follows != Follows::Source) {
                    self.conversions[follower].neighbours.push(reader.id());
                }
            }
        }
        self.conversions.iter_mut().for_each(|conversion| conversion.neighbours.dedup());
    }
}

/// A quantize, after its choose op if it is dynamic.
pub(crate) fn with_choose(quantize: NodeView<'_>) -> Vec<NodeId> {
    let is_dynamic = Scheme::of(quantize).is_some_and(|scheme| scheme.choice().is_some());
    let choose = quantize.inputs().nth(1).map(NodeView::producer).filter(|choose| is_dynamic && is_choose(*choose));
    choose.into_iter().chain([quantize]).map(NodeView::id).collect()
}

impl LooseConversion {
    fn of(node: NodeView<'_>) -> Option<LooseConversion> {
        if is_dequantize(node) {
            return Some(LooseConversion { nodes: vec![node.id()], follows: Follows::Readers, neighbours: Vec::new() });
        }
        let source = node.inputs().next().filter(|_| is_quantize(node))?.producer();
        let nodes = with_choose(node);
        let is_dynamic = nodes.len() > 1;
        let follows = if is_dynamic || is_dequantize(source) || source.as_constant().is_some() {
            Follows::Readers
        } else if can_lead(source) {
            Follows::Source
        } else {
            Follows::ReadersIfClaimed
        };
        Some(LooseConversion { nodes, follows, neighbours: Vec::new() })
    }
}
