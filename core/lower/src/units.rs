//! The smallest pieces of a region that a backend can be asked to compile, for narrowing a fault down.

use depute_ir::quantization::{QuantizedOp, is_quantize};
use depute_ir::{Graph, NodeId, NodeView, Program, Rewriter, passes};
use hashbrown::HashSet;

use crate::{Excerpt, Result, excerpt};

const TRANSPOSES: [&str; 3] = ["aten.t", "aten.permute", "aten.transpose"];

/// One call, or one quantized op.
#[non_exhaustive]
pub struct CompileUnit {
    /// The call that names it.
    pub op: NodeId,
    /// In order, so the last one gives the result.
    pub calls: Vec<NodeId>,
    /// Its description, if it is a quantized op.
    pub quantized: Option<QuantizedOp>,
}

impl CompileUnit {
    /// Those of a graph, in an order in which they can run.
    pub fn all(graph: &Graph) -> Vec<CompileUnit> {
        let mut units = Vec::new();
        for quantized in QuantizedOp::all(graph) {
            let mut calls = [&quantized.shared_nodes[..], &quantized.nodes].concat();
            calls.sort_unstable();
            units.push(CompileUnit { op: quantized.op, calls, quantized: Some(quantized) });
        }
        let in_units: HashSet<NodeId> = units.iter().flat_map(|unit| &unit.calls).copied().collect();
        let others = graph.nodes().filter(|node| node.as_call().is_some() && !in_units.contains(&node.id()));
        units.extend(others.map(|node| CompileUnit { op: node.id(), calls: vec![node.id()], quantized: None }));
        units.iter_mut().for_each(|unit| unit.add_weights(graph));
        units.sort_by_key(|unit| unit.calls.last().copied());
        units
    }

    /// A weight that is transposed or quantized on its way must still be a constant to the backend.
    fn add_weights(&mut self, graph: &Graph) {
        let makes_weight = |node: &NodeView<'_>| {
            let is_fixed = node.inputs().next().is_some() && node.inputs().all(|input| input.as_constant().is_some());
            is_fixed && (is_quantize(*node) || TRANSPOSES.iter().any(|op| node.is(op)))
        };
        let inputs = self.calls.iter().flat_map(|id| graph.node(*id).inputs());
        let weights: Vec<NodeId> = inputs.filter(makes_weight).map(NodeView::id).collect();
        self.calls.extend(weights);
        self.calls.sort_unstable();
        self.calls.dedup();
    }

    /// The unit as a program of its own. It gives only its result, even if other units read more of its values.
    pub fn excerpt(&self, region: &Program) -> Result<Excerpt> {
        let mut excerpt = excerpt(region, &self.calls)?;
        let is_result = |id: &NodeId| Some(&region.graph().node(*id).producer().id()) == self.calls.last();
        if excerpt.outputs.iter().all(is_result) {
            return Ok(excerpt);
        }
        let graph = excerpt.program.graph();
        let pairs = excerpt.outputs.iter().zip(graph.outputs());
        let results: Vec<NodeId> = pairs.filter(|(outer, _)| is_result(outer)).map(|(_, inner)| *inner).collect();
        let mut rewriter = Rewriter::new();
        graph.nodes().try_for_each(|node| rewriter.keep(node).map(drop))?;
        excerpt.program = Program::new(passes::remove_dead_calls(rewriter.finish_with(&results)?))?;
        excerpt.outputs.retain(is_result);
        Ok(excerpt)
    }
}
