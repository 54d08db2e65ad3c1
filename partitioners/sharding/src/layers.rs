//! What is the same within a model: weights that are tied, and layers that repeat.

use std::collections::BTreeMap;

use depute_ir::{Arg, Graph, NodeKind, NodeView, Result, passes, rewrite};
use hashbrown::HashMap;

/// With fewer, each layer is planned on its own.
const FEWEST_REPEATS: usize = 3;

/// One node for each distinct weight, so that a tied one has one placement.
pub fn with_tied_weights_merged(graph: &Graph) -> Result<Graph> {
    let mut known = HashMap::new();
    let merged = rewrite(graph, |rewriter, node| {
        let kept = rewriter.keep(node)?;
        if let Some(tensor) = node.as_constant().filter(|tensor| !tensor.storage().is_absent()) {
            rewriter.replace(node.id(), *known.entry(tensor.identity()).or_insert(kept));
        }
        Ok::<_, depute_ir::Error>(())
    })?;
    Ok(passes::remove_dead_nodes(merged))
}

/// Equal for calls of one op on the same types with the same other arguments.
pub fn signature(node: NodeView<'_>) -> String {
    let mut typed = |leaf: &Arg| match leaf {
        Arg::Graph(_) => Ok::<_, ()>(Arg::from(&*node.name)),
        _ => Ok(leaf.as_operand().map_or(leaf.clone(), |id| (*node.sibling(id).val.to_string()).into())),
    };
    let args: Vec<_> =
        node.as_call().iter().flat_map(|call| &call.args).map(|arg| arg.try_map_leaves(&mut typed)).collect();
    format!("{:?}{args:?}{}", node.op(), node.val)
}

/// A path such as `layers.3.mlp` as the layer `layers.3` and the pattern `layers.*.mlp`.
fn in_layer(path: &str) -> Option<(String, String)> {
    let parts: Vec<&str> = path.split('.').collect();
    let number = parts.iter().position(|part| part.parse::<u32>().is_ok())?;
    Some((parts[..=number].join("."), [&parts[..number], &["*"], &parts[number + 1..]].concat().join(".")))
}

/// For each node, a key that it shares with its counterparts in the other repeats of its layer, if there are enough.
pub fn counterparts(graph: &Graph, signatures: &[String]) -> Vec<Option<(String, usize)>> {
    let mut seen = HashMap::<(String, String), usize>::new();
    let key = |node: NodeView<'_>| {
        let path = match &node.node().kind {
            NodeKind::Constant(weight) => &weight.name,
            NodeKind::Call(_) => node.node().origin.as_ref()?.module()?,
            _ => return None,
        };
        let (layer, pattern) = in_layer(path)?;
        let kind = format!("{pattern} {}", signatures[node.id().index()]);
        let count = seen.entry((layer, kind.clone())).or_default();
        *count += 1;
        Some((kind, *count))
    };
    let keys: Vec<_> = graph.nodes().map(key).collect();
    let mut repeats = BTreeMap::<_, usize>::new();
    keys.iter().flatten().for_each(|key| *repeats.entry(key.clone()).or_default() += 1);
    keys.into_iter().map(|key| key.filter(|key| repeats[key] >= FEWEST_REPEATS)).collect()
}
