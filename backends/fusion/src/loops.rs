use std::sync::Arc;

use depute_ir::{Graph, NodeId, NodeView, Result, Rewriter, rewrite};

use crate::{Expression, FusedOp, LoopOp, MOST_OPERANDS};

/// Enough for a residual sum with the conversions that a quantized model has around it.
const MOST_CALLS: usize = 32;

#[derive(Clone, Default)]
struct LoopGroup {
    /// The last call comes first.
    calls: Vec<NodeId>,
    operands: Vec<NodeId>,
    /// The values that lead to the earliest quantize inside the group, once there is one.
    quantized_sources: Option<Vec<NodeId>>,
}

/// Who reads a value, as far as the graph has been seen from its end.
#[derive(Clone, Copy, PartialEq)]
enum ReadBy {
    Nobody,
    Group(usize),
    Several,
}

/// Makes a [`LOOP`](crate::LOOP) of every pointwise call that an [`Expression`] can hold. A call moves into the loop
/// that reads it if nothing else reads it and it has that loop's shape, so nothing is computed twice.
pub fn fuse_loops(graph: &Graph) -> Result<Graph> {
    let mut readers = vec![ReadBy::Nobody; graph.node_count()];
    graph.results().for_each(|id| readers[id.index()] = ReadBy::Several);
    let mut groups = Vec::<LoopGroup>::new();
    let mut group_of = vec![None; graph.node_count()];
    for node in graph.nodes().rev() {
        let own = Expression::admits(node).then(|| match readers[node.id().index()] {
            ReadBy::Group(reader) if groups[reader].join(node) => reader,
            _ => {
                groups.push(LoopGroup::default());
                groups.last_mut().map(|group| group.join(node));
                groups.len() - 1
            }
        });
        group_of[node.id().index()] = own;
        for operand in node.operands() {
            let reader = own.map_or(ReadBy::Several, ReadBy::Group);
            let seen = &mut readers[operand.index()];
            *seen = if *seen == ReadBy::Nobody || *seen == reader { reader } else { ReadBy::Several };
        }
    }
    rewrite(graph, |rewriter, node| match group_of[node.id().index()].map(|group| &groups[group]) {
        None => rewriter.keep(node).map(drop),
        Some(group) if group.calls[0] != node.id() => Ok(()),
        Some(group) => {
            let body = Arc::new(group.body(graph)?);
            let operands = group.operands.iter().map(|id| rewriter.get(*id)).collect::<Result<_>>()?;
            let fused = LoopOp { body, operands }.emit(rewriter.builder(), node.val.clone());
            rewriter.builder().rename(fused, node.name.clone());
            rewriter.replace(node.id(), fused);
            Ok(())
        }
    })
}

/// A constant with one value throughout, which an expression holds as a number.
fn is_number(node: NodeView<'_>) -> bool {
    node.as_constant().is_some_and(|tensor| tensor.layout().numel() == 1 && !tensor.storage().is_absent())
}

impl LoopGroup {
    fn join(&mut self, node: NodeView<'_>) -> bool {
        let mut operands: Vec<NodeId> = self.operands.iter().copied().filter(|id| *id != node.id()).collect();
        for input in node.inputs().filter(|input| !is_number(*input)) {
            operands.extend((!operands.contains(&input.id())).then_some(input.id()));
        }
        let shape_of = |node: NodeView<'_>| node.tensor().map(|tensor| tensor.shape.clone());
        let same_shape = self.calls.first().is_none_or(|last| shape_of(node.sibling(*last)) == shape_of(node));
        // Only one product can take the loop as its epilogue. Another had better store bytes than floats for it.
        let quantizes_inside = !self.calls.is_empty() && node.tensor().is_some_and(|tensor| tensor.dtype.is_8_bit());
        let leads_to_quantize = self.quantized_sources.as_ref().map(|sources| sources.contains(&node.id()));
        let starts_second_branch = quantizes_inside && leads_to_quantize == Some(false);
        let has_room = operands.len() <= MOST_OPERANDS && self.calls.len() < MOST_CALLS;
        let fits = same_shape && has_room && !starts_second_branch;
        if fits {
            if quantizes_inside {
                self.quantized_sources = Some(node.operands().to_vec());
            } else if leads_to_quantize == Some(true) {
                self.quantized_sources.get_or_insert_default().extend(node.operands());
            }
            self.calls.push(node.id());
            self.operands = operands;
        }
        fits
    }

    fn body(&self, graph: &Graph) -> Result<Graph> {
        let mut rewriter = Rewriter::new();
        for operand in self.operands.iter().map(|id| graph.node(*id)) {
            let input = rewriter.builder().input(&operand.name, operand.val.clone());
            rewriter.replace(operand.id(), input);
        }
        for call in self.calls.iter().rev().map(|id| graph.node(*id)) {
            for number in call.inputs() {
                if !rewriter.has(number.id()) {
                    rewriter.keep(number)?;
                }
            }
            rewriter.keep(call)?;
        }
        rewriter.finish_with(&self.calls[..1])
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{graph, ops};

    fn loops_of(body: &str) -> Vec<Vec<String>> {
        let fused = fuse_loops(&graph(body)).unwrap();
        fused.nodes().filter_map(|node| LoopOp::of(node).unwrap()).map(|fused| ops(&fused.body)).collect()
    }

    #[test]
    fn a_chain_is_one_loop() {
        let chain = "%a = aten.sin.default(%x)  %b = aten.mul.Tensor(%a, %row)  return (%b)";
        assert_eq!(loops_of(chain), [["aten.sin", "aten.mul"]]);
    }

    #[test]
    fn nothing_is_computed_twice() {
        let also_returned = "%a = aten.sin.default(%x)  %b = aten.neg.default(%a)  return (%a, %b)";
        assert_eq!(loops_of(also_returned), [["aten.sin"], ["aten.neg"]]);
        let broadcast = "%a = aten.sin.default(%row)  %b = aten.mul.Tensor(%a, %x)  return (%b)";
        assert_eq!(loops_of(broadcast), [["aten.sin"], ["aten.mul"]]);
    }
}
