//! Calls that give their operand unchanged, such as a dropout at inference or a clone.

use crate::{Graph, NodeId, NodeView, Result, rewrite};

/// These change nothing if their result has their operand's dtype and shape.
const RETYPING: [&str; 4] = ["aten.view", "aten.expand", "aten.slice", "aten._to_copy"];

fn keeps_type(node: NodeView<'_>) -> bool {
    let [operand] = node.operands()[..] else { return false };
    let types = node.tensor().zip(node.sibling(operand).tensor());
    types.is_some_and(|(result, operand)| result.dtype == operand.dtype && result.shape == operand.shape)
}

/// The operand of a call that does nothing to it.
pub fn identity_operand(node: NodeView<'_>) -> Option<NodeId> {
    let mut is_identity = node.as_call().is_some() && keeps_type(node) && !node.has_effect();
    if is_identity {
        node.for_each_part(&mut |part| {
            let is_composite = part.op().is_some_and(|op| op.is_composite());
            is_identity &= keeps_type(part) && !is_composite && RETYPING.iter().any(|op| part.is(op));
        });
    }
    is_identity.then(|| node.operands()[0])
}

/// Removes the calls that give their operand unchanged, such as a dropout at inference, a clone or a cast to the same
/// dtype. Control-flow bodies are left as they are.
pub fn remove_identities(graph: &Graph) -> Result<Graph> {
    rewrite(graph, |rewriter, node| {
        match identity_operand(node) {
            Some(operand) => rewriter.replace(node.id(), rewriter.get(operand)?),
            None => _ = rewriter.keep(node)?,
        }
        Ok(())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_identity(call: &str) -> bool {
        let program: crate::Program = format!("%x = input : f32[4, 4]  %y = {call}  return (%y)").parse().unwrap();
        identity_operand(program.graph().node(NodeId::new(1))).is_some()
    }

    #[test]
    fn keeping_the_type_is_not_enough() {
        for call in ["dropout.default(%x, 0.5, False)", "clone.default(%x)", "reshape.default(%x, [4, 4])"] {
            assert!(is_identity(&format!("aten.{call}")), "{call}");
        }
        for call in ["t.default(%x)", "gelu.default(%x)", "ones_like.default(%x)", "view.default(%x, [16])"] {
            assert!(!is_identity(&format!("aten.{call}")), "{call}");
        }
    }
}
