//! Cuts regions out of a graph, all in one rebuild.

use depute_ir::{Builder, Graph, NodeId, NodeKind, NodeView, Program, Rewriter, Sharing, Val, Weight};

use crate::Result;
use crate::components::{Components, Edges};
use crate::sharing::SharedWeights;
use crate::view::Region;

/// A region as a graph of its own. Constants move in with it, without a copy of their values.
pub(crate) fn extract(graph: &Graph, region: &Region, shared: Option<&SharedWeights>) -> Result<Graph> {
    let mut rewriter = Rewriter::new();
    for input in region.inputs.iter().map(|id| graph.node(*id)) {
        let placeholder = rewriter.builder().input(&input.name, Val::clone(&input.val));
        rewriter.replace(input.id(), placeholder);
    }
    for constant in region.constants.iter().map(|id| graph.node(*id)) {
        let NodeKind::Constant(weight) = &constant.kind else { continue };
        let mut weight = Weight::clone(weight);
        weight.sharing = shared.map_or(Sharing::None, |shared| shared.sharing_of(&weight.tensor));
        let moved = rewriter.builder().weight(&constant.name, weight);
        rewriter.builder().refine(moved, constant.val.clone())?;
        rewriter.replace(constant.id(), moved);
    }
    for id in &region.nodes {
        rewriter.keep(graph.node(*id))?;
    }
    Ok(rewriter.finish_with(&region.outputs)?)
}

/// Some calls of a program, as a program of their own.
#[non_exhaustive]
pub struct Excerpt {
    /// The calls, with the constants that they read.
    pub program: Program,
    /// The nodes of the whole that its inputs stand for.
    pub inputs: Vec<NodeId>,
    /// The nodes of the whole that its outputs stand for.
    pub outputs: Vec<NodeId>,
}

/// Some calls of a program's top graph as a program of their own, with the nodes that its inputs and outputs stand for.
///
/// No path between two of the calls may lead through a node that is not among them.
#[deprecated(note = "meant for depute's own use; `split_module` makes programs of parts of a graph")]
pub fn isolate(program: &Program, calls: &[NodeId]) -> Result<(Program, Vec<NodeId>, Vec<NodeId>)> {
    let Excerpt { program, inputs, outputs } = excerpt(program, calls)?;
    Ok((program, inputs, outputs))
}

/// The calls are in the top graph, and no path between two of them leads through a node that is not among them.
pub fn excerpt(program: &Program, calls: &[NodeId]) -> Result<Excerpt> {
    let graph = program.graph();
    let mut chosen = vec![None; program.graph().node_count()];
    calls.iter().for_each(|id| chosen[id.index()] = Some(0));
    let assignment = graph.nodes().map(|node| chosen[node.producer().id().index()]).collect();
    let region = crate::regions::regions_of(graph, &assignment).pop().unwrap_or_default();
    let program = Program::new(extract(graph, &region, None)?)?;
    Ok(Excerpt { program, inputs: region.inputs, outputs: region.outputs })
}

/// What stands in the new graph for the parts of the old one.
pub(crate) trait Replacer {
    /// Adds the call that takes `operands` and gives the region's outputs as a tuple.
    fn call(&mut self, builder: &mut Builder, graph: &Graph, region: &Region, operands: Vec<NodeId>) -> Result<NodeId>;
    fn keep(&mut self, rewriter: &mut Rewriter, node: NodeView<'_>) -> Result<()>;
}

/// Replaces each region by a call and getitems, which have no origin.
pub(crate) fn outline(graph: &Graph, edges: &Edges, regions: &[Region], replacer: &mut dyn Replacer) -> Result<Graph> {
    let mut starting_at = vec![None; graph.node_count()];
    let mut needed_outside = graph.use_counts();
    for region in regions {
        starting_at[region.nodes[0].index()] = Some(region);
        let operands = region.nodes.iter().flat_map(|id| graph.node(*id).operands());
        operands.for_each(|operand| needed_outside[operand.index()] -= 1);
    }
    // A constant that nothing ever read goes too, or the unused name of a tied weight would keep a second copy of it.
    let has_moved = |leaf: &NodeView<'_>| leaf.as_constant().is_some() && needed_outside[leaf.id().index()] == 0;

    let mut rewriter = Rewriter::new();
    // Leaves come first and keep their order, since that of the inputs is the graph's signature.
    for leaf in graph.nodes().filter(|node| node.is_leaf() && !has_moved(node)) {
        rewriter.keep(leaf)?;
    }
    let order = Components::new(&edges.with_rings(regions.iter().map(|region| &region.nodes[..])));
    for members in order.iter() {
        match (starting_at[members[0].index()], members) {
            (Some(region), _) if region.nodes == members => call(&mut rewriter, graph, region, replacer)?,
            (None, [only]) if graph.node(*only).is_leaf() => {}
            (None, [only]) => replacer.keep(&mut rewriter, graph.node(*only))?,
            _ => return Err(depute_ir::Error::Invalid("the regions depend on each other in a cycle".into()).into()),
        }
    }
    Ok(rewriter.finish(graph)?)
}

fn call(rewriter: &mut Rewriter, graph: &Graph, region: &Region, replacer: &mut dyn Replacer) -> Result<()> {
    let operands = region.inputs.iter().map(|id| rewriter.get(*id)).collect::<Result<Vec<NodeId>, _>>()?;
    let call = replacer.call(rewriter.builder(), graph, region, operands)?;
    for (index, output) in region.outputs.iter().enumerate() {
        let element = rewriter.builder().get_item(call, index)?;
        rewriter.replace(*output, element);
    }
    Ok(())
}
