//! A float layer as an accelerator sees it, and the pass that folds its batch norm away.

use depute_ir::quantization::{Activation, activation};
use depute_ir::{Arg, DType, Error, Graph, NodeId, NodeView, Result, Tensor, passes, rewrite};
use hashbrown::{HashMap, HashSet};

use crate::affine::{Affine, Channels, only_readers};

const CONVOLUTIONS: [&str; 4] = ["aten.conv1d", "aten.conv2d", "aten.conv3d", "aten.convolution"];

/// `activation((op(input, weight) + bias) * scale + shift + residual)`, where the op is a convolution, a linear or an
/// `addmm` with constant weights. Nothing else reads a value from its middle.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct FusedLayer {
    /// The product. Its arguments hold the strides and so on.
    pub op: NodeId,
    /// What the weights multiply.
    pub input: NodeId,
    /// A constant. [`folded_weight`](Self::folded_weight) has it with the scale.
    pub weight: NodeId,
    /// For each output channel, the factor of the batch norms and constant factors that follow the op.
    pub scale: Option<Vec<f64>>,
    /// For each output channel, all that is added once the weights are scaled: the op's own bias too.
    pub bias: Option<Vec<f64>>,
    /// A tensor of the result's type that is added after that.
    pub residual: Option<NodeId>,
    /// What is applied last.
    pub activation: Option<Activation>,
    /// The node that gives the result.
    pub result: NodeId,
    /// The nodes that it stands for, in order.
    pub nodes: Vec<NodeId>,
    /// How many of those, after the op, are in the scale and the bias.
    folded: usize,
    /// The weight's dim of output channels.
    channel_axis: usize,
}

/// The names of a product's input, weight and bias.
fn parameter_names(op: NodeView<'_>) -> Option<[&'static str; 3]> {
    let args = op.args()?;
    if op.is("aten.addmm") {
        let is_plain = ["alpha", "beta"].iter().all(|name| args.get(name).as_f64() == Some(1.0));
        return is_plain.then_some(["mat1", "mat2", "self"]);
    }
    let is_convolution = CONVOLUTIONS.iter().any(|name| op.is(name)) && !args.flag("transposed").ok()?;
    (is_convolution || op.is("aten.linear")).then_some(["input", "weight", "bias"])
}

impl FusedLayer {
    /// Those of a graph, in the order of their ops. No node is in two of them.
    pub fn all(graph: &Graph) -> Vec<FusedLayer> {
        let mut readers = only_readers(graph);
        let mut layers = Vec::new();
        // Of two layers that feed one sum, the later takes it, since the other's result is ready by then.
        for op in graph.nodes().rev() {
            let Some(layer) = FusedLayer::starting_at(op, &readers) else { continue };
            if let Some(residual) = layer.residual {
                readers[residual.index()] = None;
            }
            layers.push(layer);
        }
        layers.reverse();
        layers
    }

    fn starting_at(op: NodeView<'_>, readers: &[Option<NodeId>]) -> Option<FusedLayer> {
        let [input, weight, bias] = parameter_names(op)?.map(|name| op.args()?.get(name).as_operand());
        let values = op.sibling(weight?).node().as_constant().filter(|values| values.shape().len() >= 2)?;
        let channel_axis = usize::from(op.is("aten.addmm"));
        let count = values.shape()[channel_axis];
        let mut affine = Affine::default();
        if let Some(bias) = bias {
            let bias = op.sibling(bias).node().as_constant().filter(|bias| bias.shape() == [count])?;
            affine.shift = Some(bias.to_vec().ok()?);
        }
        let are_last = values.shape().len() == 2;
        // An image with no batch has its channels first.
        if are_last || op.tensor()?.rank() == values.shape().len() {
            let channels = Channels { count, are_last, can_reshape: false, can_scale: true, is_exact: false };
            affine.absorb(op, readers, &channels);
        }
        let folded = affine.absorbed.len();
        let mut nodes = [&[op.id()], &affine.absorbed[..]].concat();
        let last = |nodes: &[NodeId]| op.sibling(nodes[nodes.len() - 1]);
        let next = |nodes: &[NodeId]| readers[last(nodes).id().index()].map(|id| op.sibling(id));
        let residual = next(&nodes).and_then(|sum| residual(sum, last(&nodes)));
        nodes.extend(residual.and(next(&nodes)).map(NodeView::id));
        let activation = next(&nodes).and_then(activation);
        nodes.extend(activation.as_ref().map(|activation| activation.node));
        Some(FusedLayer {
            op: op.id(),
            input: input?,
            weight: weight?,
            scale: affine.scale,
            bias: affine.shift,
            residual,
            activation,
            result: last(&nodes).id(),
            nodes,
            folded,
            channel_axis,
        })
    }

    /// The weights times the scale, in their own shape and dtype.
    pub fn folded_weight(&self, graph: &Graph) -> Result<Tensor> {
        let weight = graph.node(self.weight).node().as_constant();
        let weight = weight.ok_or_else(|| Error::Invalid("the layer is not of this graph".into()))?;
        let Some(scale) = &self.scale else { return weight.contiguous() };
        let run: usize = weight.shape()[self.channel_axis + 1..].iter().product();
        let mut values = weight.to_vec::<f64>()?;
        values.iter_mut().enumerate().for_each(|(at, value)| *value *= scale[at / run % scale.len()]);
        Tensor::from_values(weight.dtype(), weight.shape(), &values)
    }
}

/// What `sum` adds to `value`, if that is what it does.
fn residual(sum: NodeView<'_>, value: NodeView<'_>) -> Option<NodeId> {
    let is_plain_sum = sum.is("aten.add.Tensor") && sum.args()?.get("alpha").as_f64() == Some(1.0);
    let other = sum.inputs().find(|input| input.id() != value.id()).filter(|_| is_plain_sum)?;
    let (own, added) = value.tensor().zip(other.tensor())?;
    (own.dtype == added.dtype && own.shape == added.shape).then_some(other.id())
}

/// Folds the batch norms, biases and constant factors that follow an f32 convolution or linear into its weights and
/// its bias. Control-flow bodies are left as they are.
pub fn fold_batch_norms(graph: &Graph) -> Result<Graph> {
    let has_values =
        |layer: &FusedLayer| graph.node(layer.weight).as_constant().is_some_and(|weight| !weight.storage().is_absent());
    let layers = FusedLayer::all(graph).into_iter().filter(|layer| layer.folded > 0 && has_values(layer));
    let layers: HashMap<NodeId, FusedLayer> = layers.map(|layer| (layer.op, layer)).collect();
    let absorbed: HashSet<NodeId> = layers.values().flat_map(|layer| &layer.nodes[1..=layer.folded]).copied().collect();
    let folded = rewrite(graph, |rewriter, node| {
        if absorbed.contains(&node.producer().id()) {
            return Ok(());
        }
        let found = layers.get(&node.id()).zip(node.args()).zip(parameter_names(node));
        let Some(((layer, old), [_, weight_name, bias_name])) = found else { return rewriter.keep(node).map(drop) };
        let builder = rewriter.builder();
        let weight = builder.constant(&format!("{}_weight", node.name), layer.folded_weight(graph)?);
        let bias = layer.bias.as_ref().map(|bias| Tensor::from_values(DType::F32, &[bias.len()], bias)).transpose()?;
        let bias = bias.map(|bias| builder.constant(&format!("{}_bias", node.name), bias));
        let mut args = Vec::new();
        for (parameter, arg) in old.op().schema().parameters().iter().zip(old.values()) {
            args.push(match parameter.name() {
                name if name == weight_name => Arg::from(weight),
                name if name == bias_name => Arg::from(bias),
                _ => rewriter.arg(arg)?,
            });
        }
        let product = rewriter.builder().call_as(old.op(), args, node.val.clone(), Vec::new());
        rewriter.builder().rename(product, node.name.clone());
        layer.nodes[..=layer.folded].iter().for_each(|id| rewriter.replace(*id, product));
        Ok::<_, Error>(())
    })?;
    Ok(passes::remove_dead_nodes(folded))
}
