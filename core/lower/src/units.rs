//! The smallest pieces of a region that a backend can be asked to compile, for narrowing a fault down.

use std::sync::Arc;

use depute_ir::quantization::{QuantizedOp, is_quantize};
use depute_ir::{Graph, NodeId, NodeView, Program, Rewriter, passes};
use hashbrown::{HashMap, HashSet};

use crate::{Excerpt, PluginError, Result, excerpt};

const TRANSPOSES: [&str; 3] = ["aten.t", "aten.permute", "aten.transpose"];
/// A message names no more members of a group.
const MOST_NAMED: usize = 5;

type GroupNumbers = HashMap<Arc<str>, usize>;

/// The groups of a graph. They go by their calls' names, which a region's own program keeps.
#[derive(Clone, Debug, Default)]
pub struct Groups {
    /// The backend's own, which it compiles only as a whole.
    own: Arc<GroupNumbers>,
    /// Those that were claimed together. Their parts may or may not compile alone.
    claimed: Arc<GroupNumbers>,
}

impl Groups {
    pub(crate) fn new<'a>(
        graph: &Graph,
        own: impl Iterator<Item = &'a [NodeId]>,
        claimed: impl Iterator<Item = &'a [NodeId]>,
    ) -> Groups {
        Groups { own: numbered(graph, own), claimed: numbered(graph, claimed) }
    }
}

fn numbered<'a>(graph: &Graph, groups: impl Iterator<Item = &'a [NodeId]>) -> Arc<GroupNumbers> {
    let mut numbers = HashMap::new();
    for (number, nodes) in groups.filter(|nodes| nodes.len() > 1).enumerate() {
        numbers.extend(nodes.iter().map(|id| (graph.node(*id).name.clone(), number)));
    }
    Arc::new(numbers)
}

/// One call, one quantized op or one group.
#[derive(Clone)]
#[non_exhaustive]
pub struct CompileUnit {
    /// The call that names it.
    pub op: NodeId,
    /// In order.
    pub calls: Vec<NodeId>,
    /// Its description, if it is one quantized op.
    pub quantized: Option<QuantizedOp>,
    /// For a group that is not the backend's own, the units in it.
    pub parts: Vec<CompileUnit>,
    /// The calls that name the other members of a group.
    companions: Vec<NodeId>,
    /// The calls whose values are its results, if they are read outside it. The rest are on their way to those.
    ends: Vec<NodeId>,
}

/// A unit that does not compile.
#[non_exhaustive]
pub struct Culprit {
    /// The unit.
    pub unit: CompileUnit,
    /// The backend's words about it.
    pub message: String,
    /// Whether those are its words about the whole region. Otherwise the unit may fail only because it is alone.
    pub explains_region: bool,
}

impl CompileUnit {
    /// Those of a graph, in the order of their last calls.
    pub fn all(graph: &Graph, groups: &Groups) -> Vec<CompileUnit> {
        let mut units = Vec::new();
        for quantized in QuantizedOp::all(graph) {
            let calls = [&quantized.shared_nodes[..], &quantized.nodes].concat();
            units.push(CompileUnit::new(graph, quantized.op, calls, Some(quantized)));
        }
        let in_ops =
            units.iter().flat_map(|unit| &unit.quantized).flat_map(|op| op.nodes.iter().chain(&op.shared_nodes));
        let in_ops: HashSet<NodeId> = in_ops.copied().collect();
        let others = graph.nodes().filter(|node| node.as_call().is_some() && !in_ops.contains(&node.id()));
        units.extend(others.map(|node| CompileUnit::new(graph, node.id(), vec![node.id()], None)));
        units.sort_by_key(|unit| unit.calls.last().copied());

        let mut layers = merged(graph, units, &groups.own);
        layers.iter_mut().for_each(|layer| layer.parts.clear());
        merged(graph, layers, &groups.claimed)
    }

    /// A weight that is transposed or quantized on its way must still be a constant to the backend, so that is added.
    fn new(graph: &Graph, op: NodeId, mut calls: Vec<NodeId>, quantized: Option<QuantizedOp>) -> CompileUnit {
        let makes_weight = |node: &NodeView<'_>| {
            let is_fixed = node.inputs().next().is_some() && node.inputs().all(|input| input.as_constant().is_some());
            is_fixed && (is_quantize(*node) || TRANSPOSES.iter().any(|op| node.is(op)))
        };
        let inputs = calls.iter().flat_map(|id| graph.node(*id).inputs());
        let weights: Vec<NodeId> = inputs.filter(makes_weight).map(NodeView::id).collect();
        calls.extend(weights);
        calls.sort_unstable();
        calls.dedup();
        let ends = Vec::from_iter(calls.last().copied());
        CompileUnit { op, calls, quantized, parts: Vec::new(), companions: Vec::new(), ends }
    }

    /// It is named by the part with the most arithmetic.
    fn of_parts(graph: &Graph, parts: Vec<CompileUnit>) -> CompileUnit {
        let mut companions: Vec<NodeId> = parts.iter().map(|part| part.op).collect();
        let heaviest = (0..parts.len()).rev().max_by_key(|at| graph.node(parts[*at].op).flops());
        let op = companions.remove(heaviest.unwrap_or(0));
        let mut calls: Vec<NodeId> = parts.iter().flat_map(|part| &part.calls).copied().collect();
        calls.sort_unstable();
        calls.dedup();
        let mut ends: Vec<NodeId> = parts.iter().flat_map(|part| &part.ends).copied().collect();
        ends.sort_unstable();
        CompileUnit { op, calls, quantized: None, parts, companions, ends }
    }

    /// Its name, op and source line, and the other members of a group.
    pub fn describe(&self, graph: &Graph) -> String {
        let op = graph.node(self.op).describe();
        let named = self.companions.iter().take(MOST_NAMED);
        let named: Vec<String> = named.map(|id| format!("`{}`", graph.node(*id).name)).collect();
        match self.companions.len() {
            0 => op,
            1..=MOST_NAMED => format!("{op} together with {}", named.join(", ")),
            all => format!("{op} together with {} and {} more", named.join(", "), all - MOST_NAMED),
        }
    }

    /// The unit as a program of its own. It gives only its results, even if other units read more of its values.
    pub fn excerpt(&self, region: &Program) -> Result<Excerpt> {
        let mut excerpt = excerpt(region, &self.calls)?;
        let is_result = |id: &NodeId| self.ends.binary_search(&region.graph().node(*id).producer().id()).is_ok();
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

    /// The units that fail alone, of a region that failed with `first_error`. Each is tried when it is asked for.
    ///
    /// A group stands for itself, unless only some of its parts fail as it does.
    pub fn culprits<'a>(
        region: &'a Program,
        groups: &Groups,
        first_error: &'a str,
        compile: &'a dyn Fn(&Program) -> Result<(), PluginError>,
    ) -> impl Iterator<Item = Culprit> + use<'a> {
        let failure = move |unit: &CompileUnit| Some(compile(&unit.excerpt(region).ok()?.program).err()?.to_string());
        CompileUnit::all(region.graph(), groups).into_iter().flat_map(move |unit| {
            let Some(message) = failure(&unit) else { return Vec::new() };
            let mut blamed = unit.parts.clone();
            blamed.retain(|part| failure(part).as_ref() == Some(&message));
            if blamed.is_empty() || blamed.len() == unit.parts.len() {
                blamed = vec![unit];
            }
            let explains_region = message == first_error;
            blamed.into_iter().map(|unit| Culprit { unit, message: message.clone(), explains_region }).collect()
        })
    }
}

/// Makes one unit of those whose ops have one number.
fn merged(graph: &Graph, units: Vec<CompileUnit>, numbers: &GroupNumbers) -> Vec<CompileUnit> {
    let mut groups: Vec<Vec<CompileUnit>> = Vec::new();
    let mut positions = HashMap::new();
    for unit in units {
        let number = numbers.get(&graph.node(unit.op).name);
        let position = number.map_or(groups.len(), |number| *positions.entry(number).or_insert(groups.len()));
        groups.resize_with(groups.len().max(position + 1), Vec::new);
        groups[position].push(unit);
    }
    let unit_of = |mut parts: Vec<CompileUnit>| match parts.len() {
        1 => parts.remove(0),
        _ => CompileUnit::of_parts(graph, parts),
    };
    let mut units: Vec<CompileUnit> = groups.into_iter().map(unit_of).collect();
    units.sort_by_key(|unit| unit.calls.last().copied());
    units
}
