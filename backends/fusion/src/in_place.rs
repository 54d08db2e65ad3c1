//! Finds the outputs that can be made by updating an input where it lies, as a key-value cache is.

use depute_ir::ops::Kind;
use depute_ir::{Graph, NodeId, NodeView, Overwrite};

use hashbrown::HashSet;

/// The updates that lead from each overwritten input to its output.
pub fn updates_in_place(graph: &Graph, overwrites: &[Overwrite]) -> HashSet<NodeId> {
    let is_update = |node: &NodeView<'_>| node.op().is_some_and(|op| op.is_update());
    let outputs = overwrites.iter().filter_map(|pair| graph.outputs().get(pair.output)).map(|id| graph.node(*id));
    let chain =
        |output| std::iter::successors(Some(output), |node: &NodeView<'_>| node.inputs().next()).take_while(is_update);
    outputs.flat_map(chain).map(NodeView::id).collect()
}

/// The inputs whose old value nothing needs once a chain of updates has made an output from them.
pub fn overwrites(graph: &Graph) -> Vec<Overwrite> {
    // A view reads the memory of its base, whenever it is used.
    let mut bases: Vec<NodeId> = Vec::new();
    let mut last_reads = vec![0; graph.node_count()];
    for node in graph.nodes() {
        let viewed = node.operands().first().copied().filter(|_| node.op().is_some_and(|op| op.kind() == Kind::View));
        bases.push(viewed.map_or(node.id(), |viewed| bases[viewed.index()]));
        node.operands().iter().for_each(|operand| last_reads[bases[operand.index()].index()] = node.id().index());
    }
    graph.outputs().iter().for_each(|output| last_reads[bases[output.index()].index()] = usize::MAX);

    let updated = |node: &NodeView<'_>| {
        let old = node.operands().first().copied().filter(|_| node.op().is_some_and(|op| op.is_update()))?;
        let reads = node.operands().iter().filter(|operand| bases[operand.index()] == old).count();
        (bases[old.index()] == old && reads == 1 && last_reads[old.index()] == node.id().index())
            .then(|| graph.node(old))
    };
    let inputs: Vec<NodeView<'_>> = graph.inputs().collect();
    let mut overwrites: Vec<Overwrite> = Vec::new();
    for (output, result) in graph.outputs().iter().map(|id| graph.node(*id)).enumerate() {
        let Some(start) = std::iter::successors(updated(&result), updated).last() else { continue };
        let shape_of = |node: NodeView<'_>| node.tensor().map(|tensor| tensor.shape.clone());
        let input = inputs.iter().position(|input| input.id() == start.id() && shape_of(start) == shape_of(result));
        overwrites.extend(
            input
                .filter(|input| overwrites.iter().all(|pair| pair.input != *input))
                .map(|input| Overwrite { input, output }),
        );
    }
    overwrites
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::graph;

    #[test]
    fn an_input_is_overwritten_only_if_nothing_reads_it_afterwards_even_through_a_view() {
        let start = "%view = aten.permute.default(%x, [1, 0])  %new = aten.view.default(%row, [1, 8])";
        let update = "%y = aten.slice_scatter.default(%x, %new, 0, 0, 1)";
        let read = "%z = aten.sin.default(%view)";
        let read_before = overwrites(&graph(&format!("{start}  {read}  {update}  return (%z, %y)")));
        assert!(matches!(read_before[..], [Overwrite { input: 0, output: 1 }]));
        assert!(overwrites(&graph(&format!("{start}  {update}  {read}  return (%z, %y)"))).is_empty());
    }
}
