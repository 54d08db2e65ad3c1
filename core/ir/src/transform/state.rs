//! Turns weights that a program only reads into state, because another program writes them.

use std::sync::Arc;

use hashbrown::HashMap;

use crate::{Arg, Graph, Node, NodeId, NodeKind, NodeView, Result, Rewriter, Weight};

/// The constants that a graph or its control-flow bodies read and that `is_wanted` accepts, one for each name.
pub fn constants_read<'a>(graph: &'a Graph, is_wanted: &dyn Fn(&Weight) -> bool) -> Vec<(&'a Node, &'a Weight)> {
    let mut found = std::collections::BTreeMap::new();
    let use_counts = graph.use_counts();
    for node in graph.nodes() {
        if let NodeKind::Constant(weight) = &node.node().kind
            && use_counts[node.id().index()] > 0
            && is_wanted(weight)
        {
            found.insert(&weight.name, (node.node(), &**weight));
        }
        for body in node.node().bodies() {
            found.extend(constants_read(body, is_wanted).into_iter().map(|constant| (&constant.1.name, constant)));
        }
    }
    found.into_values().collect()
}

/// Makes state of the constants that `is_state` accepts. Each is written back as it is. Bodies, which can hold no
/// state, get it as an operand.
pub fn constants_to_state(graph: &Graph, is_state: &dyn Fn(&Weight) -> bool) -> Result<Graph> {
    let constants = constants_read(graph, is_state);
    reading(graph, &constants, |rewriter, constant| {
        let state = rewriter.builder().push(constant.clone(), true);
        rewriter.builder().write_back(state, state);
        state
    })
}

/// `add` makes the node that takes the place of each of `constants`.
fn reading(graph: &Graph, constants: &[(&Node, &Weight)], add: fn(&mut Rewriter, &Node) -> NodeId) -> Result<Graph> {
    let mut rewriter = Rewriter::new();
    for input in graph.inputs() {
        rewriter.keep(input)?;
    }
    let sources: HashMap<&str, NodeId> =
        constants.iter().map(|(node, weight)| (weight.name.as_str(), add(&mut rewriter, node))).collect();
    for node in graph.nodes() {
        match &node.kind {
            NodeKind::Input => {}
            NodeKind::Constant(weight) if sources.contains_key(weight.name.as_str()) => {
                rewriter.replace(node.id(), sources[weight.name.as_str()])
            }
            _ => keep_passing(&mut rewriter, node, &sources)?,
        }
    }
    rewriter.finish(graph)
}

/// Keeps a node. If it is a control-flow op, it passes on those of `sources` that its bodies read.
fn keep_passing(rewriter: &mut Rewriter, node: NodeView<'_>, sources: &HashMap<&str, NodeId>) -> Result<()> {
    let is_source = |weight: &Weight| sources.contains_key(weight.name.as_str());
    let mut needed: Vec<_> = node.node().bodies().flat_map(|body| constants_read(body, &is_source)).collect();
    needed.sort_by_key(|(_, weight)| &weight.name);
    needed.dedup_by_key(|(_, weight)| &weight.name);
    if needed.is_empty() {
        return rewriter.keep(node).map(drop);
    }
    let as_input = |body: &mut Rewriter, constant: &Node| body.builder().input(&constant.name, constant.val.clone());
    let kept = rewriter.keep_with_bodies(node, |body| reading(body, &needed, as_input).map(Arc::new))?;
    if let NodeKind::Call(call) = &mut rewriter.builder().nodes[kept.index()].kind
        && let Some(Arg::List(passed)) = call.args.last_mut()
    {
        passed.extend(needed.iter().map(|(_, weight)| Arg::Value(sources[weight.name.as_str()])));
    }
    Ok(())
}
