//! Folds constants without making the file larger than their elements need.

use depute_fusion::fold_constants;
use depute_ir::{Error, Graph, NodeId, NodeView, Result, Strided, Tensor, args, passes, rewrite};

/// A constant of up to this many elements is stored as it is.
const SMALL: usize = 256;

pub fn fold(graph: &Graph) -> Result<Graph> {
    let compact = rewrite(&fold_constants(graph)?, |rewriter, node| {
        if let Some(operand) = unchanged_operand(node) {
            rewriter.replace(node.id(), rewriter.get(operand)?);
        } else if let Some((tensor, distinct)) = large_constant(node).and_then(|own| Some((own, without_repeats(own)?)))
        {
            // Folding makes an expanded constant a strided one, and a file has no strides.
            let stored = rewriter.builder().constant(&node.name, tensor.with_layout(distinct)?);
            let expanded = rewriter.builder().call("aten.expand", args![stored, tensor.shape()])?;
            rewriter.replace(node.id(), expanded);
        } else {
            rewriter.keep(node)?;
        }
        Ok::<_, Error>(())
    })?;
    Ok(passes::remove_dead_nodes(compact))
}

fn large_constant(node: NodeView<'_>) -> Option<&Tensor> {
    node.node().as_constant().filter(|tensor| tensor.layout().numel() > SMALL)
}

/// `None` if no dim repeats one element.
fn without_repeats(tensor: &Tensor) -> Option<Strided> {
    let mut distinct = tensor.layout().clone();
    for (size, _) in distinct.shape.iter_mut().zip(&distinct.strides).filter(|(_, stride)| **stride == 0) {
        *size = 1;
    }
    (distinct.shape != tensor.shape()).then_some(distinct)
}

/// What a constant of zeros is added to, as a mask that hides nothing is.
fn unchanged_operand(node: NodeView<'_>) -> Option<NodeId> {
    let [operand, added] = node.operands()[..] else { return None };
    let added = large_constant(node.sibling(added)).filter(|_| node.is("aten.add.Tensor"))?;
    let (own, result) = node.sibling(operand).tensor().zip(node.tensor())?;
    let keeps_type = own.dtype == result.dtype && own.shape == result.shape;
    let is_zeros = |tensor: &Tensor| tensor.as_ref().is_ok_and(|values| values.bytes.iter().all(|byte| *byte == 0));
    (keeps_type && is_zeros(added)).then_some(operand)
}
