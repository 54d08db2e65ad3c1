//! The cheapest choice of sides. Without a budget it is a minimum cut. With one, cuts bound a search over which weights
//! are let in.

use petgraph::algo::dinics;
use petgraph::graph::{DiGraph, NodeIndex};
use petgraph::visit::{Dfs, EdgeRef};

use super::problem::{Flow, PlacementProblem};

/// The search stops when its cuts have seen this many nodes in all. That keeps lowering quick and repeatable.
const PATIENCE: usize = 60_000;
/// Capacities are whole picoseconds.
const UNITS: f64 = 1e12;
const UNBOUNDED: u128 = 1 << 100;

/// The cheapest sides if only the `allowed` weights may be on the device, and each byte there costs `rent` seconds.
fn cut(problem: &PlacementProblem, allowed: &[bool], rent: f64) -> Vec<bool> {
    let mut network = DiGraph::<(), u128>::new();
    let nodes: Vec<NodeIndex> = problem.host.iter().map(|_| network.add_node(())).collect();
    let device = network.add_node(());
    let host = network.add_node(());
    let capacity = |seconds: f64| ((seconds * UNITS) as u128).min(UNBOUNDED);
    for (node, (on_host, on_device)) in nodes.iter().zip(problem.host.iter().zip(&problem.device)) {
        match on_host - on_device {
            gain @ 0.0.. => network.add_edge(device, *node, capacity(gain)),
            loss => network.add_edge(*node, host, capacity(-loss)),
        };
    }
    for flow in &problem.flows {
        // The edge between these two is cut exactly if the flow has an end on each side.
        let any = network.add_node(());
        let all = network.add_node(());
        network.add_edge(any, all, capacity(flow.seconds));
        network.extend_with_edges(
            flow.ends.iter().flat_map(|end| [(nodes[*end], any, UNBOUNDED), (all, nodes[*end], UNBOUNDED)]),
        );
    }
    for (held, is_allowed) in problem.held.iter().zip(allowed) {
        let any = network.add_node(());
        network.add_edge(any, host, if *is_allowed { capacity(rent * held.bytes) } else { UNBOUNDED });
        network.extend_with_edges(held.users.iter().map(|user| (nodes[*user], any, UNBOUNDED)));
    }
    let mut residual = network.filter_map(|_, ()| Some(()), |_, _| None::<()>);
    let flows = dinics(&network, device, host).1;
    for (edge, flow) in network.edge_references().zip(flows) {
        residual.extend_with_edges((flow < *edge.weight()).then_some((edge.source(), edge.target())));
        residual.extend_with_edges((flow > 0).then_some((edge.target(), edge.source())));
    }
    let mut sides = vec![false; nodes.len()];
    let mut reached = Dfs::new(&residual, device);
    while let Some(node) = reached.next(&residual) {
        sides.get_mut(node.index()).into_iter().for_each(|side| *side = true);
    }
    sides
}

/// The cheapest way to put each node on side `false` or `true`. `costs` has a node's cost on each, of which at most one
/// is infinite. Each of `sets` costs its price once if its nodes are not all on one side.
pub fn cheapest_sides(costs: &[[f64; 2]], sets: Vec<(Vec<usize>, f64)>) -> Vec<bool> {
    let [host, device] = [0, 1].map(|side| costs.iter().map(|cost| cost[side]).collect());
    let flows = sets.into_iter().map(|(ends, seconds)| Flow { ends, seconds }).collect();
    cut(&PlacementProblem { host, device, flows, held: Vec::new(), budget: f64::INFINITY }, &[], 0.0)
}

struct CutSearch<'a> {
    problem: &'a PlacementProblem,
    best: (f64, Vec<bool>),
    effort: usize,
}

pub fn cheapest(problem: &PlacementProblem) -> Vec<bool> {
    let mut all = vec![true; problem.held.len()];
    let none = vec![false; problem.host.len()];
    let unbounded = cut(problem, &all, 0.0);
    if problem.memory(&unbounded) <= problem.budget {
        return unbounded;
    }
    let mut search = CutSearch { problem, best: (problem.seconds(&none).total(), none), effort: 0 };
    // The lowest rent at which the weights fit picks those that gain most for their size.
    let mut low = 1e-15f64;
    let mut high = 1e-3f64;
    let mut fitting = search.best.1.clone();
    for _ in 0..8 {
        let rent = (low * high).sqrt();
        let sides = cut(problem, &all, rent);
        if problem.memory(&sides) <= problem.budget { (high, fitting) = (rent, sides) } else { low = rent }
    }
    // Equal layers come in or stay out together at any rent, so the room that is left is filled from either end.
    for from_end in [false, true] {
        let mut order: Vec<usize> = (0..all.len()).filter(|at| problem.held[*at].is_on_device(&unbounded)).collect();
        order.sort_by_key(|at| {
            problem.held[*at].users.iter().min().map(|first| if from_end { usize::MAX - first } else { *first })
        });
        let mut allowed: Vec<bool> = problem.held.iter().map(|held| held.is_on_device(&fitting)).collect();
        let mut room = problem.budget - problem.memory(&fitting);
        for at in order {
            if !allowed[at] && problem.held[at].bytes <= room {
                allowed[at] = true;
                room -= problem.held[at].bytes;
            }
        }
        search.consider(&allowed);
    }
    search.branch(&mut all, &mut Vec::new());
    search.best.1
}

impl CutSearch<'_> {
    /// Gives the sides if they would be the best so far but do not fit.
    fn consider(&mut self, allowed: &[bool]) -> Option<Vec<bool>> {
        self.effort += self.problem.host.len();
        let sides = cut(self.problem, allowed, 0.0);
        let seconds = self.problem.seconds(&sides).total();
        if seconds < self.best.0 && self.problem.memory(&sides) <= self.problem.budget {
            self.best = (seconds, sides);
            return None;
        }
        (seconds < self.best.0).then_some(sides)
    }

    /// The `granted` weights count against the budget, and may not be shut out again.
    fn branch(&mut self, allowed: &mut [bool], granted: &mut Vec<usize>) {
        let held = &self.problem.held;
        let depth = granted.len();
        let Some(sides) = (self.effort < PATIENCE).then(|| self.consider(allowed)).flatten() else { return };
        let mut open: Vec<usize> =
            (0..held.len()).filter(|at| held[*at].is_on_device(&sides) && !granted.contains(at)).collect();
        open.sort_by(|a, b| held[*b].bytes.total_cmp(&held[*a].bytes));
        for at in open {
            allowed[at] = false;
            self.branch(allowed, granted);
            allowed[at] = true;
            granted.push(at);
            if granted.iter().map(|at| held[*at].bytes).sum::<f64>() > self.problem.budget {
                break;
            }
        }
        granted.truncate(depth);
    }
}
