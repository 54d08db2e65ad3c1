//! Finds a float op together with the conversions around it.

use std::ops::RangeInclusive;

use super::{Parameters, Scheme, is_choose, is_dequantize, is_quantize, may_be_quantized};
use crate::ops::Kind;
use crate::{Graph, NodeId, NodeKind, NodeView};

/// The ops that multiply by a weight or look rows up in one.
const PRODUCTS: [&str; 12] = [
    "aten.linear",
    "aten.conv1d",
    "aten.conv2d",
    "aten.conv3d",
    "aten.conv_transpose1d",
    "aten.conv_transpose2d",
    "aten.conv_transpose3d",
    "aten.convolution",
    "aten.matmul",
    "aten.mm",
    "aten.bmm",
    "aten.embedding",
];

/// Beside clamps, the activations that quantizers leave between a product and its quantize.
const CURVES: [&str; 7] =
    ["aten.gelu", "aten.silu", "aten.hardswish", "aten.hardsigmoid", "aten.leaky_relu", "aten.tanh", "aten.sigmoid"];

/// An op that can be computed from integers: `quantize(activation(op(operands) + bias + residual))`.
///
/// A product, such as a linear, a convolution or an embedding, is one if its weight is quantized. Any other op is one
/// if all its float operands and its result are.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct QuantizedOp {
    /// The float op. Its arguments hold the strides, dims and so on.
    pub op: NodeId,
    /// Its tensors in order, without the bias.
    pub operands: Vec<Operand>,
    /// A product's bias. It is nearly always a float.
    pub bias: Option<Operand>,
    /// A tensor of the result's shape that is added to a product before its result is quantized.
    pub residual: Option<Operand>,
    /// What is applied just before the result is quantized.
    pub activation: Option<Activation>,
    /// `None` if the result stays a float. There is then no residual and no activation.
    pub output: Option<Scheme>,
    /// The node that gives the result: the quantize, or else the op.
    pub result: NodeId,
    /// The calls that it stands for and that nothing else needs, in order. A dynamic quantize is among them unless it
    /// is shared.
    pub nodes: Vec<NodeId>,
    /// The choose op and the quantize of each dynamic operand that something else reads too.
    pub shared_nodes: Vec<NodeId>,
}

/// A tensor that a [`QuantizedOp`] reads.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Operand {
    /// The integers if there is a scheme, and otherwise the tensor as the op takes it.
    pub value: NodeId,
    /// `None` if it is not quantized.
    pub scheme: Option<Scheme>,
}

/// A function of each element of a layer's result.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Activation {
    /// Its node.
    pub node: NodeId,
    /// The bounds, if all that it does is to clamp, as `relu` and `hardtanh` do.
    pub clamp: Option<RangeInclusive<f64>>,
}

impl QuantizedOp {
    /// Those of a [canonical](super::canonicalize) graph, in the order of their ops. No node is in two of them.
    pub fn all(graph: &Graph) -> Vec<QuantizedOp> {
        Finder::survey(graph).into_iter().filter_map(|(_, found)| found.ok()).collect()
    }

    /// The ops that read a dequantized tensor, or are products in a quantized model, but must be computed in floats.
    /// Each comes with the reason.
    pub fn left_in_float(graph: &Graph) -> Vec<(NodeId, &'static str)> {
        let survey = Finder::survey(graph);
        let is_quantized_model = survey.iter().any(|(_, found)| found.is_ok()) || graph.nodes().any(is_dequantize);
        survey.into_iter().filter(|_| is_quantized_model).filter_map(|(id, found)| Some((id, found.err()?))).collect()
    }
}

struct Finder {
    /// For each node, the one node that reads it, if nothing else does. Unused getitems do not count.
    only_readers: Vec<Option<NodeId>>,
    /// For each node, how many operands and results it is.
    use_counts: Vec<u32>,
    is_taken: Vec<bool>,
}

/// Whether this op multiplies by a weight, or looks rows up in one.
pub fn is_product(node: NodeView<'_>) -> bool {
    PRODUCTS.iter().any(|op| node.is(op))
}

fn is_float(node: NodeView<'_>) -> bool {
    node.tensor().is_some_and(|tensor| tensor.dtype.is_float())
}

fn operand(node: NodeView<'_>) -> Operand {
    let dequantized = node.inputs().next().filter(|_| is_dequantize(node)).zip(Scheme::of(node));
    match dequantized {
        Some((integers, scheme)) => Operand { value: integers.id(), scheme: Some(scheme) },
        None => Operand { value: node.id(), scheme: None },
    }
}

/// The activation that this call is, if it is one.
pub fn activation(node: NodeView<'_>) -> Option<Activation> {
    let args = node.args().filter(|_| node.operands().len() == 1)?;
    let bound = |name, default| if args.has(name) { args.float(name).ok() } else { Some(default) };
    let clamp = match args.op().family() {
        "aten.relu" => Some(0.0..=f64::INFINITY),
        "aten.relu6" => Some(0.0..=6.0),
        "aten.hardtanh" => Some(args.float("min_val").ok()?..=args.float("max_val").ok()?),
        "aten.clamp" => Some(bound("min", f64::NEG_INFINITY)?..=bound("max", f64::INFINITY)?),
        family if CURVES.contains(&family) => None,
        _ => return None,
    };
    Some(Activation { node: node.id(), clamp })
}

impl Finder {
    fn survey(graph: &Graph) -> Vec<(NodeId, Result<QuantizedOp, &'static str>)> {
        if !may_be_quantized(graph) {
            return Vec::new();
        }
        let mut finder = Finder::new(graph);
        let mut survey = Vec::new();
        for node in graph.nodes() {
            let computes = node.op().is_some_and(|op| !matches!(op.kind(), Kind::Control | Kind::Opaque));
            let is_conversion = is_quantize(node) || is_dequantize(node) || is_choose(node);
            let is_candidate = is_product(node) || node.inputs().any(is_dequantize);
            if computes && is_candidate && !is_conversion && !finder.is_taken[node.id().index()] {
                let found = finder.find(node);
                found.iter().flat_map(|op| &op.nodes).for_each(|id| finder.is_taken[id.index()] = true);
                survey.push((node.id(), found));
            }
        }
        survey
    }

    fn new(graph: &Graph) -> Finder {
        let mut use_counts = graph.use_counts();
        let mut readers = vec![None; graph.node_count()];
        let mut is_shared = vec![false; graph.node_count()];
        graph.results().for_each(|id| is_shared[id.index()] = true);
        for node in graph.nodes() {
            if let NodeKind::GetItem { tuple, .. } = node.kind
                && use_counts[node.id().index()] == 0
            {
                use_counts[tuple.index()] -= 1;
                continue;
            }
            for operand in node.operands() {
                let earlier = readers[operand.index()].replace(node.id());
                is_shared[operand.index()] |= earlier.is_some_and(|earlier| earlier != node.id());
            }
        }
        let only_readers = readers.into_iter().zip(is_shared).map(|(reader, shared)| reader.filter(|_| !shared));
        Finder { only_readers: only_readers.collect(), use_counts, is_taken: vec![false; graph.node_count()] }
    }

    fn only_reader<'a>(&self, node: NodeView<'a>) -> Option<NodeView<'a>> {
        self.only_readers[node.id().index()].filter(|id| !self.is_taken[id.index()]).map(|id| node.sibling(id))
    }

    fn find(&self, node: NodeView<'_>) -> Result<QuantizedOp, &'static str> {
        let bias = node.args().filter(|_| is_product(node)).and_then(|args| args.get("bias").as_operand());
        let mut tensors: Vec<NodeView<'_>> = node.inputs().collect();
        tensors.truncate(tensors.len() - usize::from(bias.is_some()));
        let operands: Vec<Operand> = tensors.iter().map(|tensor| operand(*tensor)).collect();
        if tensors.iter().zip(&operands).any(|(tensor, read)| is_dequantize(*tensor) && read.scheme.is_none()) {
            return Err("an operand is quantized in a way that no scheme describes");
        }
        let is_quantized = |position: usize| operands.get(position).is_some_and(|read| read.scheme.is_some());
        if is_product(node) && !is_quantized(if node.is("aten.embedding") { 0 } else { 1 }) {
            return Err(
                if tensors.get(1).is_some_and(|weight| weight.is_leaf()) || node.is("aten.embedding") || bias.is_some()
                {
                    "its weight is not quantized"
                } else {
                    "its second operand is not quantized"
                },
            );
        }
        if !is_product(node) && (0..tensors.len()).any(|at| is_float(tensors[at]) && !is_quantized(at)) {
            return Err("one of its operands is not quantized");
        }

        let mut found = QuantizedOp {
            op: node.id(),
            operands,
            bias: bias.map(|id| operand(node.sibling(id))),
            residual: None,
            activation: None,
            output: None,
            result: node.id(),
            nodes: vec![node.id()],
            shared_nodes: Vec::new(),
        };
        if self.extend_to_quantize(node, &mut found).is_none() && !is_product(node) {
            return Err("its result is not quantized");
        }
        node.inputs().for_each(|input| self.add_conversions(input, &mut found.nodes));
        found.nodes.sort_unstable();
        found.nodes.dedup();
        found.shared_nodes = shared_nodes(node, &found);
        Ok(found)
    }

    /// Changes `found` only if what follows the op ends in a static quantize.
    fn extend_to_quantize(&self, op: NodeView<'_>, found: &mut QuantizedOp) -> Option<()> {
        let mut value = op;
        let mut next = self.only_reader(op)?;
        if matches!(next.kind, NodeKind::GetItem { index: 0, .. }) {
            value = next;
            next = self.only_reader(next)?;
        }
        let mut nodes = Vec::new();
        let residual = residual(next, value).filter(|_| is_product(op));
        if let Some(residual) = residual {
            nodes.push(next.id());
            self.add_conversions(residual, &mut nodes);
            next = self.only_reader(next)?;
        }
        let activation = activation(next).filter(|activation| activation.clamp.is_some() || is_product(op));
        if activation.is_some() {
            nodes.push(next.id());
            next = self.only_reader(next)?;
        }
        found.output = Some(Scheme::of(next).filter(|scheme| is_quantize(next) && scheme.is_static())?);
        found.residual = residual.map(operand);
        found.activation = activation;
        found.result = next.id();
        found.nodes.extend(nodes.into_iter().chain([next.id()]));
        Some(())
    }

    /// Adds a dequantize that has one reader, and a dynamic quantize that only it reads.
    fn add_conversions(&self, dequantize: NodeView<'_>, nodes: &mut Vec<NodeId>) {
        if !is_dequantize(dequantize) || self.only_reader(dequantize).is_none() {
            return;
        }
        nodes.push(dequantize.id());
        let is_dynamic = Scheme::of(dequantize).is_some_and(|scheme| scheme.choice().is_some());
        let Some(quantize) = dequantize.inputs().next().filter(|_| is_dynamic) else { return };
        let parameters: Vec<NodeView<'_>> = quantize.inputs().skip(1).collect();
        let reads_here =
            |id: NodeId| [quantize, dequantize].iter().filter(|user| user.operands().contains(&id)).count();
        let is_own = |parameter: &NodeView<'_>| {
            is_choose(parameter.producer())
                && self.use_counts[parameter.id().index()] as usize == reads_here(parameter.id())
        };
        let choose = parameters[0].producer();
        let is_only_use = self.use_counts[choose.id().index()] as usize == parameters.len();
        if self.only_reader(quantize).is_some() && parameters.iter().all(is_own) && is_only_use {
            nodes.extend([choose.id(), quantize.id()]);
        }
    }
}

fn shared_nodes(op: NodeView<'_>, found: &QuantizedOp) -> Vec<NodeId> {
    let mut shared = Vec::new();
    for operand in found.operands.iter().chain(&found.bias).chain(&found.residual) {
        let parameters = operand.scheme.as_ref().map(|scheme| &scheme.parameters);
        if let Some(Parameters::Dynamic { scales, choice: Some(_), .. }) = parameters
            && found.nodes.binary_search(&operand.value).is_err()
        {
            shared.extend([op.sibling(*scales).producer().id(), operand.value]);
        }
    }
    shared.sort_unstable();
    shared.dedup();
    shared
}

/// The dequantize that `sum` adds to `value`, if that is what it does.
fn residual<'a>(sum: NodeView<'a>, value: NodeView<'_>) -> Option<NodeView<'a>> {
    let is_plain_sum = sum.is("aten.add.Tensor") && sum.args()?.get("alpha").as_f64() == Some(1.0);
    let other = sum.inputs().find(|input| input.id() != value.id()).filter(|_| is_plain_sum)?;
    let is_alike = other.tensor()?.shape == value.tensor()?.shape;
    (is_alike && is_dequantize(other) && Scheme::of(other).is_some()).then_some(other)
}
