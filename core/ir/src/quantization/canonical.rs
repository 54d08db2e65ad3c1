//! Brings every flow's spelling to one form.

use hashbrown::{HashMap, HashSet};

use super::dissolved::Recomposer;
use super::{is_choose, is_dequantize, linears, may_be_quantized};
use crate::{Error, Graph, NodeId, Result, passes, rewrite};

/// The graph in the form that [`QuantizedOp::all`](super::QuantizedOp::all) reads; `None` if it is so already.
///
/// - torchao's ops, which `run_decompositions()` dissolves into arithmetic, are whole again.
/// - A product with a quantized matrix is an `aten.linear` of dequantized operands, with its bias. That holds for
///   `addmm` between views, for a product that is scaled afterwards, and for `_int_mm`.
/// - Each dequantize has one reader, unless a dynamic quantize is among them.
///
/// Control-flow bodies are left as they are.
pub fn canonicalize(graph: &Graph) -> Result<Option<Graph>> {
    if !may_be_quantized(graph) {
        return Ok(None);
    }
    let recomposed = with_whole_ops(graph)?;
    let unshared = with_own_dequantizes(recomposed.as_ref().unwrap_or(graph))?;
    Ok(unshared.or(recomposed))
}

/// Each pattern is matched at its last node, in the new graph, so it sees what earlier ones have made.
fn with_whole_ops(graph: &Graph) -> Result<Option<Graph>> {
    let use_counts = graph.use_counts();
    let mut recomposer = Recomposer::default();
    let mut is_changed = false;
    let whole = rewrite(graph, |rewriter, node| {
        let kept = rewriter.keep(node)?;
        // A product that something else reads too would be computed twice.
        let is_only_reader = node.operands().first().is_some_and(|first| use_counts[first.index()] == 1);
        let builder = rewriter.builder();
        // If the whole op refuses the arguments, as it does an empty block, then the pattern has not matched.
        let mut replacement = recomposer.recompose(builder, kept).unwrap_or(None);
        if replacement.is_none() {
            replacement = linears::as_linear(builder, &recomposer, kept, is_only_reader).unwrap_or(None);
        }
        if let Some(replacement) = replacement
            && builder.refine(replacement, node.val.clone()).is_ok()
        {
            rewriter.replace(node.id(), replacement);
            is_changed = true;
        }
        Ok::<_, Error>(())
    })?;
    Ok(is_changed.then(|| passes::remove_dead_calls(whole)))
}

fn with_own_dequantizes(graph: &Graph) -> Result<Option<Graph>> {
    let mut first_readers: HashMap<NodeId, NodeId> = HashMap::new();
    graph.results().for_each(|id| _ = first_readers.insert(id, id));
    // A dynamic quantize is known by reading the very floats that its scales were chosen from.
    let chosen_from: HashSet<NodeId> =
        graph.nodes().filter(|node| is_choose(*node)).flat_map(|choose| choose.operands()).collect();
    let mut needs_copy = Vec::new();
    for node in graph.nodes() {
        for input in node.inputs().filter(|input| is_dequantize(*input) && !chosen_from.contains(&input.id())) {
            if *first_readers.entry(input.id()).or_insert(node.id()) != node.id() {
                needs_copy.push((node.id(), input.id()));
            }
        }
    }
    if needs_copy.is_empty() {
        return Ok(None);
    }
    needs_copy.sort_unstable();
    needs_copy.dedup();
    let mut pending = needs_copy.into_iter().peekable();
    let unshared = rewrite(graph, |rewriter, node| {
        let mut originals = Vec::new();
        while let Some((_, shared)) = pending.next_if(|(reader, _)| *reader == node.id()) {
            originals.push((shared, rewriter.get(shared)?));
            rewriter.duplicate(graph.node(shared))?;
        }
        rewriter.keep(node)?;
        originals.into_iter().for_each(|(shared, original)| rewriter.replace(shared, original));
        Ok::<_, Error>(())
    })?;
    Ok(Some(unshared))
}
