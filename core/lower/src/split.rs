//! Cuts a program into pieces that stay graphs, with the outliner that makes delegates.

use std::collections::BTreeMap;
use std::sync::Arc;

use depute_ir::{Builder, Graph, NodeId, NodeView, Program, Rewriter, args, rewrite};

use crate::components::Edges;
use crate::outline::{Replacer, extract, outline};
use crate::view::Region;
use crate::{Report, Result, regions};

const PIECE: &str = "higher_order.invoke_subgraph";

/// Makes an `invoke_subgraph` call, named `submod_0` and so on, of the calls to which `assignment` gives one number.
///
/// Weights and control-flow bodies move into each piece that uses them. A call that gives a size which depends on data
/// stays outside, and ends its piece there. It fails if the pieces depend on each other in a cycle.
pub fn split_module(program: &Program, mut assignment: impl FnMut(NodeView<'_>) -> usize) -> Result<Program> {
    let graph = program.graph();
    let mut numbers = BTreeMap::new();
    let mut pieces = Vec::new();
    let mut sizes_so_far = 0;
    for node in graph.nodes() {
        sizes_so_far += node.defines().len();
        let next = numbers.len() as u32;
        pieces.push(match node.producer().id() {
            producer if producer != node.id() => pieces[producer.index()],
            _ if node.is_leaf() || !node.defines().is_empty() => None,
            _ => Some(*numbers.entry((assignment(node), sizes_so_far)).or_insert(next)),
        });
    }
    let mut regions = regions::regions_of(graph, &pieces);
    // PyTorch cannot load a call that gives nothing, such as a piece of assertions alone.
    regions.retain(|region| !region.outputs.is_empty());
    Ok(program.with_graph(outline(graph, &Edges::of(graph), &regions, &mut Pieces(0))?)?)
}

struct Pieces(usize);

fn call_piece(builder: &mut Builder, name: &str, body: Graph, operands: Vec<NodeId>) -> Result<NodeId> {
    let call = builder.call(PIECE, args![body, name, operands])?;
    builder.rename(call, name);
    Ok(call)
}

impl Replacer for Pieces {
    fn call(&mut self, builder: &mut Builder, graph: &Graph, region: &Region, operands: Vec<NodeId>) -> Result<NodeId> {
        self.0 += 1;
        call_piece(builder, &format!("submod_{}", self.0 - 1), extract(graph, region, None)?, operands)
    }

    fn keep(&mut self, rewriter: &mut Rewriter, node: NodeView<'_>) -> Result<()> {
        Ok(rewriter.keep(node).map(drop)?)
    }
}

/// Puts each region of `reports` back in place of its delegate, as a piece whose name ends in its backend's.
///
/// Such a program can be written as a `.pt2`, so that a compiler in Python can take the regions from there.
pub fn with_regions_as_pieces(lowered: &Program, reports: &[Report]) -> Result<Program> {
    let regions = reports.iter().flat_map(|report| report.regions.iter().map(move |region| (report, region)));
    let piece = |(number, (report, region)): (usize, (&Report, &'_ crate::RegionReport))| {
        (region.name.clone(), (format!("submod_{number}_{}", report.backend), region.program.clone()))
    };
    Ok(lowered.with_graph(restore(lowered.graph(), &regions.enumerate().map(piece).collect())?)?)
}

fn restore(graph: &Graph, pieces: &BTreeMap<String, (String, Program)>) -> Result<Graph> {
    rewrite(graph, |rewriter, node| {
        let Some((name, region)) = node.as_delegate().and_then(|delegate| pieces.get(&delegate.name)) else {
            return rewriter.keep_with_bodies(node, |body| restore(body, pieces).map(Arc::new)).map(drop);
        };
        let operands = node.operands().iter().map(|id| rewriter.get(*id)).collect::<Result<_, _>>()?;
        call_piece(rewriter.builder(), name, region.graph().clone(), operands)
            .map(|call| rewriter.replace(node.id(), call))
    })
}
