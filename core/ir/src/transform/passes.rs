//! Passes that are useful to any backend or tool. Unless it says otherwise, each recurses into control-flow bodies.

use std::sync::Arc;

use crate::ops::{Args, KeepWhole};
use crate::quantization::outlasts_decomposition;
#[doc(hidden)]
pub use crate::transform::identities::identity_operand;
pub use crate::transform::identities::remove_identities;
#[doc(hidden)]
pub use crate::transform::nested_updates::merge_nested_updates;
#[doc(hidden)]
pub use crate::transform::state::{constants_read, constants_to_state};
#[doc(hidden)]
pub use crate::transform::storages::{for_each_storage, map_storages};
use crate::{Arg, Graph, Node, NodeId, NodeKind, Op, Program, Result, rewrite};

/// Expands every composite op that `keep_whole` refuses, to any depth. The parts inherit their op's origin.
pub fn decompose(graph: &Graph, keep_whole: impl Fn(&Args<'_>) -> bool + Send + Sync + 'static) -> Result<Graph> {
    decompose_with(graph, &(Arc::new(keep_whole) as KeepWhole))
}

/// Decomposes to Core ATen. An op outside it stays if it is opaque, has no expansion in PyTorch's ops, or
/// belongs to quantization.
/// Doing it twice changes nothing.
pub fn to_core_aten(program: &Program) -> Result<Program> {
    // Only the first result of an embedding bag is modelled, so that op cannot stand for PyTorch's.
    let is_core = |op: &Op| op.is_core() && !op.is("aten._embedding_bag");
    let stays = move |args: &Args<'_>| {
        is_core(args.op()) || outlasts_decomposition(args.op()) || !is_our_own(args.op()) && needs_our_own(args)
    };
    program.with_graph(decompose(program.graph(), stays)?)
}

fn is_our_own(op: &Op) -> bool {
    op.name().starts_with("depute.")
}

/// Whether a composite call comes to a primitive that PyTorch does not have.
#[doc(hidden)]
pub fn needs_our_own(args: &Args<'_>) -> bool {
    args.expand_apart_with(&[])
        .is_ok_and(|(parts, _)| parts.nodes.iter().filter_map(Node::as_call).any(|call| is_our_own(&call.op)))
}

fn decompose_with(graph: &Graph, keep_whole: &KeepWhole) -> Result<Graph> {
    let expanded = rewrite(graph, |rewriter, node| match node.args() {
        Some(args) if args.op().is_composite() && !keep_whole(&args) => rewriter.expand_call(node, keep_whole),
        _ => rewriter.keep_with_bodies(node, |body| decompose_with(body, keep_whole).map(Arc::new)).map(drop),
    })?;
    Ok(remove_dead_calls(expanded))
}

/// Removes the calls and getitems that nothing needs. Every leaf stays.
#[doc(hidden)]
pub fn remove_dead_calls(graph: Graph) -> Graph {
    remove_dead(graph, Node::is_leaf)
}

/// Removes the calls, getitems and constants that nothing needs.
pub fn remove_dead_nodes(graph: Graph) -> Graph {
    remove_dead(graph, |node| matches!(node.kind, NodeKind::Input | NodeKind::State(_)))
}

/// Works in place rather than through the rewriter: it follows most passes, and only renumbers.
fn remove_dead(mut graph: Graph, stays: fn(&Node) -> bool) -> Graph {
    let mut live: Vec<bool> = graph.nodes.iter().map(|node| stays(node) || node.has_effect()).collect();
    graph.results().for_each(|id| live[id.index()] = true);
    for (index, node) in graph.nodes.iter().enumerate().rev() {
        if live[index] {
            node.operands().iter().for_each(|id| live[id.index()] = true);
        }
    }
    let mut renumbered = vec![NodeId::new(0); live.len()];
    let mut nodes = Vec::with_capacity(live.len());
    for (index, mut node) in std::mem::take(&mut graph.nodes).into_iter().enumerate().filter(|(index, _)| live[*index])
    {
        renumbered[index] = NodeId::new(nodes.len());
        match &mut node.kind {
            NodeKind::Call(call) => call.args.iter_mut().for_each(|arg| renumber(arg, &renumbered, stays)),
            NodeKind::GetItem { tuple, .. } => *tuple = renumbered[tuple.index()],
            NodeKind::CallDelegate { operands, .. } => operands.iter_mut().for_each(|id| *id = renumbered[id.index()]),
            _ => {}
        }
        nodes.push(node);
    }
    let written = graph.write_backs.iter_mut().flat_map(|write| [&mut write.target, &mut write.value]);
    written.chain(&mut graph.outputs).for_each(|id| *id = renumbered[id.index()]);
    Graph::new(nodes, graph.outputs, graph.write_backs)
}

fn renumber(arg: &mut Arg, renumbered: &[NodeId], stays: fn(&Node) -> bool) {
    match arg {
        Arg::Value(id) | Arg::Number(id) => *id = renumbered[id.index()],
        Arg::List(items) => items.iter_mut().for_each(|item| renumber(item, renumbered, stays)),
        Arg::Graph(body) => *body = Arc::new(remove_dead(Graph::clone(body), stays)),
        _ => {}
    }
}

/// Moves the constants that control-flow ops pass to their bodies into those bodies, where a backend can pack them.
#[doc(hidden)]
pub fn sink_constants(graph: &Graph) -> Result<Graph> {
    with_constant_inputs(graph, &[])
}

/// Turns each input for which `constants` holds a node into that constant, then does the same for the bodies.
fn with_constant_inputs(graph: &Graph, constants: &[Option<Node>]) -> Result<Graph> {
    let mut constants = constants.iter();
    rewrite(graph, |rewriter, node| {
        if matches!(node.kind, NodeKind::Input)
            && let Some(Some(constant)) = constants.next()
        {
            let new = rewriter.builder().push(constant.clone(), true);
            rewriter.replace(node.id(), new);
            return Ok(());
        }
        let new = rewriter.keep(node)?;
        if node.op().is_some_and(|op| op.control().is_some()) {
            sink_into_bodies(&mut rewriter.builder().nodes, new)?;
        }
        Ok(())
    })
}

/// Every control-flow op ends with a list of operands that are passed on unchanged, as its bodies' last inputs.
fn sink_into_bodies(nodes: &mut [Node], id: NodeId) -> Result<()> {
    let (earlier, rest) = nodes.split_at_mut(id.index());
    let NodeKind::Call(call) = &mut rest[0].kind else { return Ok(()) };
    let Some((Arg::List(passed), others)) = call.args.split_last_mut() else { return Ok(()) };
    let constant =
        |arg: &Arg| arg.as_operand().map(|id| &earlier[id.index()]).filter(|node| node.as_constant().is_some());
    for arg in others {
        if let Arg::Graph(body) = arg {
            let mut constants = vec![None; body.inputs().count().saturating_sub(passed.len())];
            constants.extend(passed.iter().map(|operand| constant(operand).cloned()));
            let sunk = with_constant_inputs(body, &constants)?;
            *body = Arc::new(remove_dead_nodes(sunk));
        }
    }
    passed.retain(|operand| constant(operand).is_none());
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn graph(body: &str) -> Graph {
        format!("%x = input : f32[4, 4]  {body}").parse::<crate::Program>().unwrap().graph().clone()
    }

    fn calls(graph: &Graph) -> Vec<&str> {
        graph.nodes().filter_map(|node| node.node().as_call()).map(|call| call.op.family()).collect()
    }

    #[test]
    fn a_dead_chain_goes_whole_and_an_unused_input_stays() {
        let body = "%y = input : f32[2]  %a = aten.sin.default(%x)  %b = aten.neg.default(%a)
            %c = aten.cos.default(%x)  return (%c)";
        let live = remove_dead_nodes(graph(body));
        assert_eq!(calls(&live), ["aten.cos"]);
        assert_eq!(live.inputs().count(), 2);
    }

    #[test]
    fn decomposing_leaves_only_the_composites_that_are_kept_whole() {
        let whole = graph("%a = aten.linear.default(%x, %x)  %b = aten.softmax.int(%a, 1)  return (%b)");
        let parts = decompose(&whole, |args| args.op().is("aten._softmax")).unwrap();
        assert_eq!(calls(&parts), ["aten.permute", "aten.mm", "aten._softmax"]);
    }
}
