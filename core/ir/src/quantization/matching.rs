//! Small steps from which the patterns are written.

use std::iter::successors;

use crate::{Arg, NodeView};

/// No pattern looks further back through copies and reshapes, so matching takes linear time.
const MOST_STEPS: usize = 16;

const RESHAPES: [&str; 6] =
    ["aten.view.default", "aten.reshape", "aten._unsafe_view", "aten.flatten", "aten.unsqueeze", "aten.squeeze"];
const COPIES: [&str; 5] = ["aten._to_copy", "aten.to", "aten.clone", "aten.contiguous", "aten.alias"];

/// The first operand of `node`, if it calls `op`.
pub fn operand_of<'a>(node: NodeView<'a>, op: &str) -> Option<NodeView<'a>> {
    node.inputs().next().filter(|_| node.is(op))
}

/// Both tensors of a binary op that has no factor `alpha`.
pub fn operands_of<'a>(node: NodeView<'a>, op: &str) -> Option<[NodeView<'a>; 2]> {
    let [left, right] = node.operands()[..] else { return None };
    (node.is(op) && is_unscaled(node, "alpha")).then(|| [node.sibling(left), node.sibling(right)])
}

/// The tensor and the number of a binary op, where the number is its argument `name`.
pub fn with_number<'a>(node: NodeView<'a>, op: &str, name: &str) -> Option<(NodeView<'a>, f64)> {
    let tensor = operand_of(node, op).filter(|_| is_unscaled(node, "alpha"))?;
    Some((tensor, node.args()?.get(name).as_f64()?))
}

/// Whether the call has no such factor, or it is one.
pub fn is_unscaled(node: NodeView<'_>, factor: &str) -> bool {
    node.args().is_some_and(|args| matches!(args.get(factor), Arg::None) || args.get(factor).as_f64() == Some(1.0))
}

pub fn is_reshape(node: NodeView<'_>) -> bool {
    RESHAPES.iter().any(|op| node.is(op))
}

fn copied(node: NodeView<'_>) -> Option<NodeView<'_>> {
    COPIES.iter().find_map(|op| operand_of(node, op))
}

/// The operand of a copy that keeps the dtype.
fn plainly_copied(node: NodeView<'_>) -> Option<NodeView<'_>> {
    copied(node).filter(|source| source.tensor().map(|own| own.dtype) == node.tensor().map(|own| own.dtype))
}

/// The node that `node` is a copy of, with the same shape and dtype.
pub fn without_copies(node: NodeView<'_>) -> NodeView<'_> {
    successors(Some(node), |later| plainly_copied(*later)).take(MOST_STEPS).last().unwrap_or(node)
}

/// `node`, then the earlier nodes with the same elements in the same order.
pub fn reshaped_from(node: NodeView<'_>) -> impl Iterator<Item = NodeView<'_>> {
    let source = |later: &NodeView<'_>| is_reshape(*later) || plainly_copied(*later).is_some();
    successors(Some(node), move |later| later.inputs().next().filter(|_| source(later))).take(MOST_STEPS)
}

/// The earliest node with the same elements in the same order.
pub fn without_reshapes(node: NodeView<'_>) -> NodeView<'_> {
    reshaped_from(node).last().unwrap_or(node)
}

/// Like [`without_reshapes`], and through conversions that lose nothing.
pub fn without_widening(node: NodeView<'_>) -> NodeView<'_> {
    let node = without_reshapes(node);
    let widens = |source: &NodeView<'_>| {
        let dtypes = source.tensor().zip(node.tensor()).map(|(from, to)| (from.dtype, to.dtype));
        dtypes.is_some_and(|(from, to)| to.is_float() && from.size() < to.size())
    };
    copied(node).filter(widens).map_or(node, without_widening)
}

/// The operand of a conversion to another dtype.
pub fn converted(node: NodeView<'_>) -> Option<NodeView<'_>> {
    copied(without_copies(node)).map(without_copies)
}

/// The matrix that `node` is the transpose of.
pub fn transposed(node: NodeView<'_>) -> Option<NodeView<'_>> {
    let node = without_copies(node);
    let args = node.args().filter(|_| node.tensor().is_some_and(|tensor| tensor.rank() == 2))?;
    let swaps = match args.op().family() {
        "aten.t" => true,
        "aten.permute" => args.ints("dims").ok()?[0].rem_euclid(2) == 1,
        "aten.transpose" => args.axis("dim0", 2).ok()? != args.axis("dim1", 2).ok()?,
        _ => false,
    };
    node.inputs().next().filter(|_| swaps).map(without_copies)
}
