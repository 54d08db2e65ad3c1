//! A graph as costs: for each node on either side, and for each value that has readers on the other side.

use std::collections::BTreeMap;

use depute_ir::{Graph, NodeId, NodeKind, NodeView};
use depute_lower::Capability;

use super::Priced;

/// What an op costs on a host that has no kernel for it, in seconds. Any device that has one gets it.
const NO_KERNEL: f64 = 1e3;

/// Predicted seconds.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Prediction {
    /// Of the nodes on the device.
    pub device: f64,
    /// Of moving values between the two.
    pub transfers: f64,
    /// Of the nodes on the host.
    pub host: f64,
}

impl Prediction {
    /// The sum, since nothing overlaps.
    pub fn total(&self) -> f64 {
        self.device + self.transfers + self.host
    }
}

/// A value. It is moved once if its ends are not all on one side.
pub struct Flow {
    /// Its maker and its readers. One that must be on the host stands for the caller.
    pub ends: Vec<usize>,
    pub seconds: f64,
}

/// A constant or a piece of state, which is on the device if one of its users is.
pub struct Held {
    pub users: Vec<usize>,
    pub bytes: f64,
}

/// A side is `true` for the device. After the graph's nodes comes one for the caller.
pub struct PlacementProblem {
    pub host: Vec<f64>,
    /// Infinite for what cannot move.
    pub device: Vec<f64>,
    pub flows: Vec<Flow>,
    pub held: Vec<Held>,
    pub budget: f64,
}

impl PlacementProblem {
    pub fn new(graph: &Graph, device: &Priced, host: &Priced, budget: f64) -> PlacementProblem {
        let caller = graph.node_count();
        let mut on_host = host.seconds_by_node(graph);
        let mut on_device = device.seconds_by_node(graph);
        let mut ends: Vec<Vec<usize>> = graph.nodes().map(|node| vec![node.producer().id().index()]).collect();
        // A backend that fails here fails again when the claims are weighed, and that is reported.
        let capability = Capability::of(graph, &*device.backend).ok();
        for node in graph.nodes() {
            let is_supported = capability.as_ref().is_some_and(|capability| capability.takes[node.id().index()]);
            if !is_supported || node.bodies().next().is_some() {
                on_device[node.id().index()] = f64::INFINITY;
            } else if node.op().is_some_and(|op| op.is_opaque()) && host.backend.supports(node).is_err() {
                on_host[node.id().index()] = NO_KERNEL;
            }
            let reads = node.operands().into_iter().filter(|_| !matches!(node.kind, NodeKind::GetItem { .. }));
            reads.for_each(|operand| ends[operand.index()].push(node.id().index()));
        }
        graph.outputs().iter().for_each(|output| ends[output.index()].push(caller));
        for write in graph.write_backs() {
            match graph.node(write.target).kind {
                // The runtime keeps state where its next value is made.
                NodeKind::State(_) => ends[write.target.index()][0] = graph.node(write.value).producer().id().index(),
                _ => ends[write.value.index()].push(caller),
            }
        }
        let mut flows = Vec::new();
        let mut held = Vec::<Held>::new();
        let mut positions = BTreeMap::new();
        for (node, ends) in graph.nodes().zip(ends) {
            let bytes = bytes(node);
            if let Some(constant) = node.as_constant() {
                let identity =
                    if constant.storage().is_absent() { node.name.to_string() } else { constant.storage().key() };
                let position = *positions.entry(identity).or_insert(held.len());
                held.resize_with(held.len().max(position + 1), || Held {
                    users: Vec::new(),
                    bytes: bytes.max(constant.storage().size() as f64),
                });
                held[position].users.extend(&ends[1..]);
                continue;
            }
            if matches!(node.kind, NodeKind::State(_)) {
                held.push(Held { users: ends.clone(), bytes });
            }
            flows.extend((ends.len() > 1).then(|| Flow { ends, seconds: device.profile.transfer_seconds(bytes) }));
        }
        // No transfer is worth taking a quantized op or a layer apart.
        for group in capability.iter().flat_map(|capability| &capability.groups) {
            flows.push(Flow { ends: group.iter().map(|id| id.index()).collect(), seconds: f64::INFINITY });
        }
        on_host.push(0.0);
        on_device.push(f64::INFINITY);
        PlacementProblem { host: on_host, device: on_device, flows, held, budget }
    }

    pub fn can_move(&self, node: usize) -> bool {
        self.device[node].is_finite()
    }

    pub fn memory(&self, sides: &[bool]) -> f64 {
        self.held.iter().filter(|held| held.is_on_device(sides)).map(|held| held.bytes).sum()
    }

    /// Without regard to the budget.
    pub fn seconds(&self, sides: &[bool]) -> Prediction {
        let sum = |costs: &[f64], side: bool| {
            costs.iter().zip(sides).filter(|(_, own)| **own == side).fold(0.0, |sum, (cost, _)| sum + cost)
        };
        let transfers = self.flows.iter().fold(0.0, |sum, flow| sum + flow.cost(sides));
        Prediction { device: sum(&self.device, true), transfers, host: sum(&self.host, false) }
    }

    pub fn predict(&self, sides: &[bool]) -> Prediction {
        let prediction = self.seconds(sides);
        if self.memory(sides) > self.budget { Prediction { device: f64::INFINITY, ..prediction } } else { prediction }
    }

    /// The connected groups of nodes that could move but stay, each with what moving it would cost and save.
    pub fn groups_left(&self, sides: &[bool]) -> Vec<(Vec<NodeId>, Prediction)> {
        let mut flows_at = vec![Vec::new(); self.host.len()];
        self.flows
            .iter()
            .enumerate()
            .for_each(|(index, flow)| flow.ends.iter().for_each(|end| flows_at[*end].push(index)));
        let mut is_open: Vec<bool> = (0..self.host.len()).map(|node| self.can_move(node) && !sides[node]).collect();
        let mut moved = sides.to_vec();
        let mut groups = Vec::new();
        let mut is_seen = vec![false; self.flows.len()];
        for first in 0..self.host.len() {
            let mut nodes = Vec::from_iter(std::mem::take(&mut is_open[first]).then_some(first));
            let mut flows = Vec::new();
            for position in 0.. {
                let Some(node) = nodes.get(position).copied() else { break };
                for flow in flows_at[node]
                    .iter()
                    .filter(|flow| !std::mem::replace(&mut is_seen[**flow], true))
                    .map(|flow| &self.flows[*flow])
                {
                    nodes.extend(flow.ends.iter().filter(|end| std::mem::take(&mut is_open[**end])));
                    flows.push(flow);
                }
            }
            nodes.iter().for_each(|node| moved[*node] = true);
            let transfers = flows.iter().map(|flow| flow.cost(&moved) - flow.cost(sides)).sum();
            nodes.iter().for_each(|node| moved[*node] = false);
            let [device, host] = [&self.device, &self.host].map(|costs| nodes.iter().map(|node| costs[*node]).sum());
            groups.extend(
                (!nodes.is_empty())
                    .then(|| (nodes.into_iter().map(NodeId::new).collect(), Prediction { device, transfers, host })),
            );
        }
        groups
    }
}

fn bytes(node: NodeView<'_>) -> f64 {
    node.tensor().map_or(0.0, |tensor| tensor.bytes().typical() as f64)
}

fn side(sides: &[bool], node: usize) -> bool {
    sides.get(node).is_some_and(|side| *side)
}

impl Flow {
    fn cost(&self, sides: &[bool]) -> f64 {
        if self.ends.iter().all(|end| side(sides, *end) == side(sides, self.ends[0])) { 0.0 } else { self.seconds }
    }
}

impl Held {
    pub fn is_on_device(&self, sides: &[bool]) -> bool {
        self.users.iter().any(|user| side(sides, *user))
    }
}
