//! Placement by predicted time: a device gets the nodes that pay for their transfers.

mod cut;
mod problem;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

use depute_ir::quantization::{QuantizedOp, canonicalize};
use depute_ir::{Graph, NodeView, Program};
use depute_lower::{Backend, DeviceProfile, GraphView, Partitioner, PluginError, Tags, Work};

pub use cut::cheapest_sides;
use problem::PlacementProblem;
pub use problem::Prediction;

/// A backend with the speed of its device.
#[derive(Clone)]
pub struct Priced {
    backend: Arc<dyn Backend>,
    profile: DeviceProfile,
}

impl Priced {
    /// `profile` need not be the backend's own.
    pub fn new(backend: Arc<dyn Backend>, profile: DeviceProfile) -> Priced {
        Priced { backend, profile }
    }

    /// The predicted time of a graph that runs here as a whole, without transfers. Bodies count once.
    pub fn seconds(&self, graph: &Graph) -> f64 {
        let bodies = graph.nodes().flat_map(|node| node.node().bodies()).map(|body| self.seconds(body));
        self.seconds_by_node(graph).into_iter().chain(bodies).sum()
    }

    /// What depends on constants alone is free, since a backend folds it.
    pub(crate) fn seconds_by_node(&self, graph: &Graph) -> Vec<f64> {
        let mut is_folded = Vec::with_capacity(graph.node_count());
        let seconds = |node: NodeView<'_>| {
            let mut is_fixed = node.inputs().all(|input| is_folded[input.id().index()]) && !node.is_leaf();
            node.for_each_symbol(&mut |_| is_fixed = false);
            is_folded.push(is_fixed || node.as_constant().is_some());
            if is_fixed || node.op().is_none_or(|op| op.control().is_some()) {
                0.0
            } else {
                self.profile.seconds(self.backend.work(node))
            }
        };
        let mut seconds: Vec<f64> = graph.nodes().map(seconds).collect();
        for quantized in QuantizedOp::all(graph) {
            let is_folded = is_folded[quantized.op.index()];
            quantized.nodes.iter().chain(&quantized.shared_nodes).for_each(|id| seconds[id.index()] = 0.0);
            if !is_folded {
                seconds[quantized.op.index()] = self.profile.seconds(Work::of_quantized(graph, &quantized));
            }
        }
        seconds
    }
}

/// Claims for a device the nodes that make the predicted time least, with the rest on the host.
///
/// It is exact while the device's [memory](DeviceProfile::memory_mb) does not run out, and on small graphs also then.
pub struct CostPartitioner {
    device: Priced,
    host: Priced,
    /// The device memory that each graph has been given, by its first node's path.
    spent: Mutex<BTreeMap<String, f64>>,
}

impl CostPartitioner {
    /// A partitioner for `device`'s backend. It only prices `host`, whose own partitioner should follow.
    pub fn new(device: Priced, host: Priced) -> Self {
        CostPartitioner { device, host, spent: Mutex::default() }
    }

    /// The predicted time of one call of `graph` with the nodes that `on_device` names there. It is infinite if the
    /// device cannot run one of them, or cannot hold their weights.
    pub fn predict(&self, graph: &Graph, on_device: impl Fn(NodeView<'_>) -> bool) -> Prediction {
        let sides: Vec<bool> = graph.nodes().map(|node| node.op().is_some() && on_device(node)).collect();
        PlacementProblem::new(graph, &self.device, &self.host, self.budget()).predict(&sides)
    }

    fn budget(&self) -> f64 {
        self.device.profile.memory_mb.map_or(f64::INFINITY, |megabytes| megabytes * 1e6)
    }

    fn names(&self) -> [&str; 2] {
        [self.device.backend.name(), self.host.backend.name()]
    }
}

fn duration(seconds: f64) -> String {
    if seconds.abs() < 1e-3 { format!("{:.1} us", seconds * 1e6) } else { format!("{:.2} ms", seconds * 1e3) }
}

impl Partitioner for CostPartitioner {
    fn backend(&self) -> &dyn Backend {
        &*self.device.backend
    }

    fn partition(&self, view: GraphView<'_>, tags: &mut Tags) -> Result<(), PluginError> {
        let graph = view.graph();
        let mut spent = self.spent.lock().unwrap_or_else(PoisonError::into_inner);
        let path = graph.nodes().next().map(|first| view.path_of(first)).unwrap_or_default();
        spent.retain(|other, _| !view.enclosing().is_empty() && *other != path);
        let problem =
            PlacementProblem::new(graph, &self.device, &self.host, self.budget() - spent.values().sum::<f64>());
        let sides = cut::cheapest(&problem);
        let [device, host] = self.names();
        spent.insert(path, problem.memory(&sides));
        // Those that the backend cannot run are claimed too, so that they are left in its own words.
        let is_offered = |node: &NodeView<'_>| sides[node.id().index()] || !problem.can_move(node.id().index());
        view.candidates().filter(is_offered).for_each(|node| tags.claim(node.id()));
        for (nodes, moved) in problem.groups_left(&sides) {
            let verdict = if moved.device + moved.transfers < moved.host {
                "its weights exceed the memory budget"
            } else {
                "it does not pay"
            };
            let [there, transfers, here] = [moved.device, moved.transfers, moved.host].map(duration);
            let why = format!(
                "{verdict}: a region of {} would take {there} on {device} and {transfers} more in transfers, \
                 against {here} on {host}",
                nodes.len()
            );
            nodes.into_iter().for_each(|node| tags.exclude(node, &why));
        }
        Ok(())
    }

    fn notes(&self, program: &Program) -> Vec<String> {
        let canonical = canonicalize(program.graph()).ok().flatten();
        let graph = canonical.as_ref().unwrap_or(program.graph());
        let problem = PlacementProblem::new(graph, &self.device, &self.host, self.budget());
        let [device, host] = self.names();
        let chosen = problem.predict(&cut::cheapest(&problem));
        let alone = problem.predict(&vec![false; graph.node_count()]);
        let [total, there, transfers, here, alone] =
            [chosen.total(), chosen.device, chosen.transfers, chosen.host, alone.total()].map(duration);
        vec![format!(
            "predicted {total}: {there} on {device}, {transfers} in transfers and {here} on {host}; \
             {alone} on {host} alone"
        )]
    }
}
