//! Treats sets of nodes as one. Each set is linked in a ring, and the strongly connected components are taken.
//!
//! A component that is larger than its set shows that contracting the set makes a cycle. The components also come out
//! in an order in which they can run, so this one algorithm serves both for forming regions and for outlining them.

use std::collections::VecDeque;

use depute_ir::{Graph, NodeId};
use hashbrown::HashMap;

/// Each node's dependencies, in flat tables.
pub(crate) struct Edges {
    starts: Vec<u32>,
    targets: Vec<NodeId>,
}

impl Edges {
    pub fn of(graph: &Graph) -> Edges {
        let mut starts = vec![0];
        let mut targets = Vec::with_capacity(2 * graph.node_count());
        for node in graph.nodes() {
            targets.extend(graph.dependencies(node.id()));
            starts.push(targets.len() as u32);
        }
        Edges { starts, targets }
    }

    pub fn none(node_count: usize) -> Edges {
        Edges { starts: vec![0; node_count + 1], targets: Vec::new() }
    }

    pub fn node_count(&self) -> usize {
        self.starts.len() - 1
    }

    pub fn from(&self, node: NodeId) -> &[NodeId] {
        &self.targets[self.starts[node.index()] as usize..self.starts[node.index() + 1] as usize]
    }

    /// These edges, and a ring through each set.
    pub fn with_rings<'a>(&self, sets: impl Iterator<Item = &'a [NodeId]>) -> Edges {
        let mut links: Vec<(NodeId, NodeId)> = Vec::new();
        for set in sets.filter(|set| set.len() > 1) {
            links.extend(set.iter().copied().zip(set.iter().copied().cycle().skip(1)));
        }
        let mut starts = vec![0u32; self.starts.len()];
        links.iter().for_each(|(from, _)| starts[from.index() + 1] += 1);
        (1..starts.len()).for_each(|node| starts[node] += starts[node - 1] + self.starts[node] - self.starts[node - 1]);
        let mut targets = vec![NodeId::new(0); self.targets.len() + links.len()];
        let mut next = starts.clone();
        let own =
            (0..self.node_count()).map(NodeId::new).flat_map(|from| self.from(from).iter().map(move |to| (from, *to)));
        for (from, to) in own.chain(links) {
            targets[next[from.index()] as usize] = to;
            next[from.index()] += 1;
        }
        Edges { starts, targets }
    }

    /// These edges, with each getitem of `graph` tied to its producer like a member of its group.
    pub fn with_getitems_tied(&self, graph: &Graph) -> Edges {
        let getitems = graph.nodes().filter(|node| node.producer().id() != node.id());
        let ties: Vec<[NodeId; 2]> = getitems.map(|node| [node.id(), node.producer().id()]).collect();
        self.with_rings(ties.iter().map(|tie| &tie[..]))
    }

    /// A shortest way from `start` back to itself within its component, in the direction in which data flows.
    pub fn cycle_through(&self, start: NodeId, components: &Components) -> Vec<NodeId> {
        let mut reached_from = HashMap::new();
        let mut queue = VecDeque::from([start]);
        while let Some(node) = queue.pop_front().filter(|_| !reached_from.contains_key(&start)) {
            for &next in self.from(node).iter().filter(|next| components.of(**next) == components.of(start)) {
                reached_from.entry(next).or_insert_with(|| {
                    queue.push_back(next);
                    node
                });
            }
        }
        std::iter::successors(Some(start), |node| reached_from.get(node).copied().filter(|next| *next != start))
            .collect()
    }
}

/// Strongly connected components. Each comes after those that it depends on, and otherwise in the nodes' own order.
pub(crate) struct Components {
    of_node: Vec<u32>,
    starts: Vec<u32>,
    members: Vec<NodeId>,
}

const UNSEEN: u32 = u32::MAX;

impl Components {
    /// Tarjan's algorithm, with a stack of its own so that any depth fits.
    pub fn new(edges: &Edges) -> Components {
        let count = edges.node_count();
        let mut found =
            Components { of_node: vec![UNSEEN; count], starts: vec![0], members: Vec::with_capacity(count) };
        // An open node's position in `open` serves as its discovery number.
        let mut open: Vec<NodeId> = Vec::new();
        let mut low = vec![UNSEEN; count];
        let mut calls: Vec<(NodeId, u32, u32)> = Vec::new();
        for root in (0..count).map(NodeId::new) {
            let mut entering = (low[root.index()] == UNSEEN).then_some(root);
            loop {
                if let Some(node) = entering.take() {
                    low[node.index()] = open.len() as u32;
                    calls.push((node, open.len() as u32, 0));
                    open.push(node);
                }
                let Some((node, position, cursor)) = calls.last_mut() else { break };
                match edges.from(*node).get(*cursor as usize) {
                    Some(next) if low[next.index()] == UNSEEN => entering = Some(*next),
                    Some(next) => {
                        if found.of_node[next.index()] == UNSEEN {
                            low[node.index()] = low[node.index()].min(low[next.index()]);
                        }
                        *cursor += 1;
                    }
                    None => {
                        if low[node.index()] == *position {
                            found.close(open.drain(*position as usize..));
                        }
                        calls.pop();
                    }
                }
            }
        }
        found
    }

    fn close(&mut self, members: impl Iterator<Item = NodeId>) {
        let component = self.count() as u32;
        let start = self.members.len();
        self.members.extend(members.inspect(|member| self.of_node[member.index()] = component));
        self.members[start..].sort_unstable();
        self.starts.push(self.members.len() as u32);
    }

    pub fn count(&self) -> usize {
        self.starts.len() - 1
    }

    pub fn of(&self, node: NodeId) -> usize {
        self.of_node[node.index()] as usize
    }

    /// Each component's nodes, sorted.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = &[NodeId]> + ExactSizeIterator {
        self.starts.windows(2).map(|pair| &self.members[pair[0] as usize..pair[1] as usize])
    }
}

#[cfg(test)]
mod tests {
    use depute_ir::Program;

    use super::*;

    /// Node 0 feeds the chain 1, 2, 3, and node 4 beside it.
    fn edges() -> Edges {
        let text = "%x = input : f32[2]  %a = aten.neg.default(%x)  %b = aten.sin.default(%a)
            %c = aten.neg.default(%b)  %d = aten.cos.default(%x)  return (%c, %d)";
        Edges::of(text.parse::<Program>().unwrap().graph())
    }

    fn components_with(set: [usize; 2]) -> Vec<Vec<usize>> {
        let edges = edges().with_rings([&set.map(NodeId::new)[..]].into_iter());
        Components::new(&edges).iter().map(|members| members.iter().map(|id| id.index()).collect()).collect()
    }

    #[test]
    fn a_set_that_can_be_contracted_is_a_component_and_comes_before_its_users() {
        assert_eq!(components_with([1, 4]), [vec![0], vec![1, 4], vec![2], vec![3]]);
    }

    #[test]
    fn a_set_with_a_node_between_its_members_swallows_that_node() {
        assert_eq!(components_with([1, 3]), [vec![0], vec![1, 2, 3], vec![4]]);
    }
}
