//! Folds constants without making the file larger than their elements need.

use depute_fusion::fold_constants;
use depute_ir::{Error, Graph, Result, Strided, args, rewrite};

/// A constant that repeats itself is stored whole up to this many elements.
const MOST_REPEATED: usize = 256;

/// Folding makes an expanded constant a strided one. A file has no strides, so it is expanded in each call again.
pub fn fold(graph: &Graph) -> Result<Graph> {
    rewrite(&fold_constants(graph)?, |rewriter, node| {
        let repeats =
            |layout: &Strided| layout.shape.iter().zip(&layout.strides).any(|(size, stride)| *size > 1 && *stride == 0);
        let large = node.as_constant().filter(|tensor| tensor.layout().numel() > MOST_REPEATED);
        let Some(tensor) = large.filter(|tensor| repeats(tensor.layout())) else {
            return rewriter.keep(node).map(drop);
        };
        let mut distinct = tensor.layout().clone();
        for (size, _) in distinct.shape.iter_mut().zip(&distinct.strides).filter(|(_, stride)| **stride == 0) {
            *size = 1;
        }
        let stored = rewriter.builder().constant(&node.name, tensor.with_layout(distinct)?);
        let expanded = rewriter.builder().call("aten.expand", args![stored, tensor.shape()])?;
        rewriter.replace(node.id(), expanded);
        Ok::<_, Error>(())
    })
}
