//! Late decomposition: a backend is offered whole ops first, and then the parts of those that it declined.
//!
//! An identity has no parts, so taking one apart removes it. That is also done where one is in the way.

use std::sync::Arc;

use depute_ir::ops::{KeepWhole, Kind};
use depute_ir::{Graph, NodeView, passes, rewrite};
use hashbrown::{HashMap, HashSet};

use crate::claims::Claims;
use crate::partition::{Partition, partition};
use crate::ties::Ties;
use crate::turn::Turn;
use crate::{GraphView, Reason, Result, identities};

pub(crate) struct Settled {
    /// `None` if nothing was taken apart.
    pub graph: Option<Graph>,
    pub partition: Partition,
    /// The paths of the nodes that were taken apart.
    pub expanded: Vec<String>,
    /// Those of them that were identities.
    pub identities: Vec<String>,
}

/// For each part, the name of the node of the original graph that it came from.
pub(crate) type Roots = HashMap<Arc<str>, Arc<str>>;

/// An op is put back whole, for a later backend, unless all its parts are taken or one that computes is.
pub(crate) fn settle(
    view: GraphView<'_>,
    turn: &Turn<'_>,
    later: &[Turn<'_>],
    allowed: Option<usize>,
) -> Result<Settled> {
    let mut kept_whole = HashSet::new();
    loop {
        let (settled, roots) = expand_declined(view, turn, later, allowed, &kept_whole)?;
        let Some(graph) = &settled.graph else { return Ok(settled) };
        let is_taken = settled.partition.taken();
        let roots_of = |wanted: &dyn Fn(NodeView<'_>) -> bool| -> HashSet<&Arc<str>> {
            graph.nodes().filter(|node| wanted(*node)).filter_map(|node| roots.get(&node.name)).collect()
        };
        let gaining = roots_of(&|node| is_taken[node.id().index()] && !is_view(node));
        let incomplete = roots_of(&|node| !is_taken[node.id().index()]);
        let before = kept_whole.len();
        kept_whole.extend(incomplete.difference(&gaining).map(|root| Arc::clone(root)));
        if kept_whole.len() == before {
            return Ok(settled);
        }
    }
}

fn is_view(node: NodeView<'_>) -> bool {
    node.op().is_none_or(|op| op.kind() == Kind::View)
}

fn expand_declined(
    original: GraphView<'_>,
    turn: &Turn<'_>,
    later: &[Turn<'_>],
    allowed: Option<usize>,
    kept_whole: &HashSet<Arc<str>>,
) -> Result<(Settled, Roots)> {
    let mut graph: Option<Graph> = None;
    let mut roots = Roots::new();
    let mut expanded = Vec::new();
    let mut removed = Vec::new();
    let whole_ties = Ties::of(original.graph);
    let mut ties_of_parts = None;
    loop {
        let view = GraphView { graph: graph.as_ref().unwrap_or(original.graph), ..original };
        let ties = ties_of_parts.as_ref().unwrap_or(&whole_ties);
        let partition = partition(view, ties, turn, allowed)?;
        let root_of = |node: NodeView<'_>| roots.get(&node.name).unwrap_or(&node.name).clone();
        let is_declined = |node: &NodeView<'_>| {
            matches!(partition.reasons[node.id().index()], Some(Reason::Declined(_)))
                && (node.op().is_some_and(|op| op.is_composite()) || passes::identity_operand(*node).is_some())
                && !partition.judged_whole.contains(&node.id())
                && !kept_whole.contains(&root_of(*node))
        };
        let mut declined: HashSet<_> = view.graph.nodes().filter(is_declined).map(NodeView::id).collect();
        for later in later {
            if !declined.is_empty() {
                Claims::of(view, ties, later)?.tags.claimed().for_each(|id| _ = declined.remove(&id));
            }
        }
        declined.extend(identities::in_the_way(view.graph, &partition));
        if declined.is_empty() {
            return Ok((Settled { graph, partition, expanded, identities: removed }, roots));
        }
        let one_level: KeepWhole = Arc::new(|_| true);
        let mut new_roots = Vec::new();
        let parts = rewrite(view.graph, |rewriter, node| {
            let is_part = declined.contains(&node.id()) || roots.contains_key(&node.name);
            if declined.contains(&node.id()) {
                expanded.push(view.path_of(node));
                match passes::identity_operand(node) {
                    Some(operand) => {
                        removed.push(view.path_of(node));
                        rewriter.replace(node.id(), rewriter.get(operand)?);
                    }
                    None => rewriter.expand_call(node, &one_level)?,
                }
            } else {
                rewriter.keep(node)?;
            }
            new_roots.resize(rewriter.builder().node_count(), is_part.then(|| root_of(node)));
            Ok::<_, depute_ir::Error>(())
        })?;
        roots = parts.nodes().zip(new_roots).filter_map(|(node, root)| Some((node.name.clone(), root?))).collect();
        let parts = passes::remove_dead_calls(parts);
        ties_of_parts = Some(whole_ties.among_parts(original.graph, &parts, &roots));
        graph = Some(parts);
    }
}
