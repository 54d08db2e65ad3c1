//! Where to cut a program into consecutive pieces, for [`split_module`](depute_lower::split_module).

use depute_ir::{Graph, NodeId, NodeKind, NodeView, Program, WeightKind};

use crate::Priced;
use crate::selector::{ModulePath, Origins, unmatched};

/// DDP's first bucket is small, so that communication starts early in the backward pass.
const FIRST_BUCKET_BYTES: u64 = 1 << 20;

/// The nodes of a program's top graph at which a new piece starts.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Cuts(Vec<NodeId>);

fn calls(graph: &Graph) -> impl DoubleEndedIterator<Item = NodeView<'_>> {
    graph.nodes().filter(|node| !node.is_leaf() && node.producer().id() == node.id())
}

impl Cuts {
    /// The piece of a node, counted from zero.
    pub fn piece_of(&self, node: NodeView<'_>) -> usize {
        self.0.partition_point(|start| *start <= node.id())
    }

    /// Before the first call of each module. The error says which is not there, with near names.
    pub fn before_modules(program: &Program, modules: &[String]) -> Result<Cuts, String> {
        let mut starts = Vec::new();
        for path in modules.iter().map(|typed| ModulePath::new(typed)) {
            let is_inside = |node: NodeView<'_>| node.origin.as_ref().is_some_and(|origin| path.covers(origin));
            let reaches =
                |node: &NodeView<'_>| is_inside(*node) || node.bodies().any(|body| body.nodes().any(is_inside));
            starts.push(calls(program.graph()).find(reaches).map(NodeView::id).ok_or_else(|| {
                let origins = Origins::of(program);
                let known = origins.offered.iter().filter_map(|(_, origin)| (*origin)?.module()).collect();
                unmatched("before", &path.typed, &origins, &known, |_, _| false).unwrap_or_default()
            })?);
        }
        starts.sort();
        Ok(Cuts(starts))
    }

    /// Into `count` pieces, the slowest of which is predicted to be as fast as it can be. The error says how many there
    /// can be.
    pub fn into_stages(program: &Program, count: usize, device: &Priced) -> Result<Cuts, String> {
        let graph = program.graph();
        let seconds = device.seconds_by_node(program.graph());
        let cost = |node: NodeView<'_>| {
            seconds[node.id().index()] + node.bodies().map(|body| device.seconds(body)).sum::<f64>()
        };
        let costs: Vec<(NodeId, f64)> = calls(graph).map(|node| (node.id(), cost(node))).collect();
        if count > costs.len().max(1) {
            return Err(format!("{count} stages cannot be made of {} calls", costs.len()));
        }
        // Each stage takes what fits the limit, but leaves a call for each stage that is still to come.
        let fill = |limit: f64| {
            let mut starts = Vec::new();
            let mut load = 0.0;
            for (position, (node, cost)) in costs.iter().enumerate() {
                if position > 0 && (load + cost > limit || starts.len() + costs.len() - position < count) {
                    starts.push(*node);
                    load = 0.0;
                }
                load += cost;
            }
            starts
        };
        let (mut low, mut high) =
            costs.iter().fold((0.0, 1e-12), |(most, sum), (_, cost)| (cost.max(most), sum + 2.0 * cost));
        for _ in 0..60 {
            let limit = f64::midpoint(low, high);
            if fill(limit).len() < count { high = limit } else { low = limit }
        }
        Ok(Cuts(fill(high)))
    }

    /// By the rule of PyTorch's DDPOptimizer. Buckets are filled from the last call back with the parameters that each
    /// call uses, those in its bodies too. One ends once it is full and something outside it reads from it.
    pub fn into_buckets(program: &Program, bucket_bytes: u64) -> Cuts {
        let graph = program.graph();
        let mut last_readers = vec![0; graph.node_count()];
        calls(graph).for_each(|node| {
            node.inputs().for_each(|input| last_readers[input.producer().id().index()] = node.id().index())
        });
        graph.results().for_each(|id| last_readers[graph.node(id).producer().id().index()] = usize::MAX);
        let mut starts = Vec::new();
        let mut bytes = 0;
        let mut end = graph.node_count();
        let mut is_read = false;
        let mut later = None;
        for node in calls(graph).rev() {
            let capacity = if starts.is_empty() { bucket_bytes.min(FIRST_BUCKET_BYTES) } else { bucket_bytes };
            if let Some(start) = later.filter(|_| bytes >= capacity.max(1) && is_read) {
                starts.push(start);
                bytes = 0;
                end = NodeId::index(start);
                is_read = false;
            }
            bytes += gradient_bytes(node);
            later = Some(node.id());
            is_read |= last_readers[node.id().index()] >= end;
        }
        // A bucket with no parameters joins the next.
        starts.truncate(starts.len().saturating_sub(usize::from(bytes == 0)));
        starts.reverse();
        Cuts(starts)
    }
}

fn gradient_bytes(node: NodeView<'_>) -> u64 {
    let mut in_bodies = std::collections::BTreeMap::new();
    let bytes = |node: NodeView<'_>| match (&node.node().kind, node.tensor()) {
        (NodeKind::Constant(weight) | NodeKind::State(weight), Some(tensor))
            if weight.kind == WeightKind::Parameter && tensor.requires_grad =>
        {
            Some((weight.name.clone(), tensor.bytes().typical()))
        }
        _ => None,
    };
    node.bodies().for_each(|body| body.walk(&mut |inner| in_bodies.extend(bytes(inner))));
    node.inputs().filter_map(bytes).chain(in_bodies).map(|(_, bytes)| bytes).sum()
}
