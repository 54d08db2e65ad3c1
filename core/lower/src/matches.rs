//! Covers a graph with the matches of a backend's patterns.

use std::cmp::Reverse;

use depute_ir::{Graph, NodeId};
use hashbrown::HashMap;

use crate::view::holds_delegate;
use crate::{Backend, Declined, GraphView};

#[derive(Default)]
pub(crate) struct Matches {
    /// No node is in two of them.
    pub accepted: Vec<Vec<NodeId>>,
    /// For a node of a match that the backend declined, its words about the longest such match.
    pub declined: HashMap<NodeId, Declined>,
}

impl Matches {
    pub fn of(view: GraphView<'_>, backend: &dyn Backend) -> Matches {
        let mut matches = Matches::default();
        let patterns = backend.patterns();
        if patterns.is_empty() {
            return matches;
        }
        let graph = view.graph;
        let readers = Readers::of(graph);
        let mut is_free = vec![false; graph.node_count()];
        for node in view.candidates() {
            is_free[node.id().index()] = node.defines().is_empty() && !holds_delegate(node);
        }
        for last in graph.nodes().rev() {
            if !is_free[last.id().index()] {
                continue;
            }
            let mut found: Vec<Vec<NodeId>> = patterns.iter().flat_map(|pattern| pattern.matches_at(last)).collect();
            for calls in &mut found {
                calls.sort_unstable();
                calls.dedup();
            }
            found.retain(|calls| calls.last() == Some(&last.id()) && calls.iter().all(|id| is_free[id.index()]));
            found.retain(|calls| readers.are_all_inside(calls));
            found.sort_by_key(|calls| Reverse(calls.len()));
            if let Some(calls) = found.into_iter().find(|calls| matches.ask(backend, graph, calls)) {
                calls.iter().for_each(|id| is_free[id.index()] = false);
                matches.accepted.push(calls);
            }
        }
        matches
    }

    fn ask(&mut self, backend: &dyn Backend, graph: &Graph, calls: &[NodeId]) -> bool {
        let Err(why) = backend.supports_match(graph, calls) else { return true };
        for id in calls {
            self.declined.entry(*id).or_insert_with(|| why.clone());
        }
        false
    }
}

/// For each call, the calls that read one of its results. `None` stands for the graph's caller.
struct Readers(Vec<Vec<Option<NodeId>>>);

impl Readers {
    fn of(graph: &Graph) -> Readers {
        let mut readers = vec![Vec::new(); graph.node_count()];
        for reader in graph.nodes().filter(|node| node.producer().id() == node.id()) {
            reader.inputs().for_each(|input| readers[input.producer().id().index()].push(Some(reader.id())));
        }
        graph.results().for_each(|id| readers[graph.node(id).producer().id().index()].push(None));
        Readers(readers)
    }

    /// Whether nothing but these sorted calls reads the values of all but the last.
    fn are_all_inside(&self, calls: &[NodeId]) -> bool {
        let mut readers = calls.iter().rev().skip(1).flat_map(|id| &self.0[id.index()]);
        readers.all(|reader| reader.is_some_and(|id| calls.binary_search(&id).is_ok()))
    }
}
