//! Writes one graph's nodes.

use depute_ir::ops::Control;
use depute_ir::{Arg, Dim, Graph, Layout, NodeId, NodeKind, NodeView, Symbol, TensorType, Val, Weight};
use hashbrown::{HashMap, HashSet};

use super::provenance;
use super::sizes::SymbolNames;
use crate::Result;
use crate::error::unsupported;
use crate::schema::{self, Argument, DTYPES, Device, GraphArgument, Named, NamedArgument, Node, STRIDED, TensorMeta};

const POSITIONAL: u8 = 1;
const KEYWORD: u8 = 2;

pub(super) struct GraphWriter<'a> {
    pub json: schema::Graph,
    pub graph: &'a Graph,
    pub symbols: &'a SymbolNames,
    /// The node that is being written, whose origin the nodes that compute its sizes share.
    pub current: Option<NodeView<'a>>,
    /// The value that each size which has been computed has in this graph.
    pub sizes: HashMap<Dim, Argument>,
    /// A tensor, one of its dims and that dim's size, for each symbol that can be read off one.
    pub carriers: HashMap<Symbol, (Named, usize, Dim)>,
    tensors: HashMap<NodeId, Named>,
    weights: HashMap<&'a str, Named>,
    taken: HashSet<String>,
}

/// The weights that a graph and its bodies hold, each once.
pub(super) fn weights_in(graph: &Graph) -> Vec<(NodeView<'_>, &Weight)> {
    let mut weights = Vec::new();
    let mut seen = HashSet::new();
    let mut note = |node| {
        if let NodeKind::Constant(weight) | NodeKind::State(weight) = &NodeView::node(node).kind {
            weights.extend(seen.insert(&weight.name).then_some((node, &**weight)));
        }
    };
    graph.nodes().for_each(&mut note);
    graph.walk(&mut note);
    weights
}

impl<'a> GraphWriter<'a> {
    pub fn new(graph: &'a Graph, symbols: &'a SymbolNames) -> Self {
        let taken = graph.nodes().map(|node| node.name.to_string()).collect();
        GraphWriter {
            json: Default::default(),
            graph,
            symbols,
            current: None,
            sizes: Default::default(),
            carriers: Default::default(),
            tensors: Default::default(),
            weights: Default::default(),
            taken,
        }
    }

    pub fn fresh_name(&mut self, stem: &str) -> String {
        let name = (self.taken.len()..)
            .map(|number| format!("{stem}_{number}"))
            .find(|name| !self.taken.contains(name))
            .unwrap_or_default();
        self.taken.insert(name.clone());
        name
    }

    pub fn named(&self, id: NodeId) -> Result<Named> {
        self.tensors
            .get(&id)
            .cloned()
            .ok_or_else(|| unsupported!("`{}` is not a tensor that can be written", self.graph.node(id).name))
    }

    pub fn meta_of(&self, tensor: &Named) -> Result<TensorMeta> {
        self.json.tensor_values.get(&tensor.name).cloned().ok_or_else(|| unsupported!("`{}` has no type", tensor.name))
    }

    /// Adds a placeholder for a weight. Control-flow bodies get theirs as operands, since PyTorch's hold none.
    pub fn weight(&mut self, node: NodeView<'a>, weight: &'a Weight) -> Result<Named> {
        let is_own = self.graph.nodes().nth(node.id().index()).is_some_and(|own| std::ptr::eq(own.node(), node.node()));
        let name = if is_own { node.name.to_string() } else { self.fresh_name(&node.name) };
        let tensor = node.tensor().ok_or_else(|| unsupported!("the weight `{}` is no tensor", weight.name))?;
        let named = self.declare(name, tensor, &weight.tensor.layout().symbolic());
        self.json.inputs.push(Argument::AsTensor(named.clone()));
        self.weights.insert(&weight.name, named.clone());
        Ok(named)
    }

    pub fn input(&mut self, node: NodeView<'_>) -> Result<Argument> {
        let argument = match (&node.val, node.name.to_string()) {
            (Val::Size(size), name) => self.declare_size(name, size),
            (val, name) => {
                let named =
                    self.declare_all(val, vec![name]).pop().ok_or_else(|| unsupported!("an input is no tensor"))?;
                Argument::AsTensor(self.tensors.entry(node.id()).or_insert(named).clone())
            }
        };
        self.json.inputs.push(argument.clone());
        Ok(argument)
    }

    pub fn nodes(&mut self) -> Result<()> {
        let mut element_names: HashMap<(NodeId, usize), String> = HashMap::new();
        for node in self.graph.nodes().rev() {
            if let NodeKind::GetItem { tuple, index } = node.kind {
                element_names.insert((tuple, index), node.name.to_string());
            }
        }
        for node in self.graph.nodes() {
            self.current = Some(node);
            match &node.kind {
                NodeKind::Constant(weight) | NodeKind::State(weight) => {
                    self.tensors.extend(self.weights.get(&*weight.name).map(|named| (node.id(), named.clone())));
                }
                NodeKind::GetItem { tuple, index } => {
                    _ = self.tensors.insert(node.id(), Named { name: element_names[&(*tuple, *index)].clone() })
                }
                NodeKind::Call(_) => self.call(node, &element_names)?,
                _ => {}
            }
        }
        Ok(())
    }

    pub fn push(&mut self, name: String, target: &str, inputs: Vec<NamedArgument>, outputs: Vec<Argument>) {
        let metadata =
            self.current.and_then(|node| node.node().origin.as_deref()).map(provenance::metadata).unwrap_or_default();
        let is_hop_single_tensor_return = target.contains(".higher_order.").then_some(false);
        self.json.nodes.push(Node {
            target: target.to_owned(),
            inputs,
            outputs,
            metadata,
            is_hop_single_tensor_return,
            name: Some(name),
        });
    }

    fn call(&mut self, node: NodeView<'a>, element_names: &HashMap<(NodeId, usize), String>) -> Result<()> {
        let Some(call) = node.node().as_call() else { return Ok(()) };
        let inputs = if call.op.control().is_some() { self.control_inputs(node)? } else { self.named_inputs(call)? };
        let outputs = match &node.val {
            Val::Size(size) => vec![self.declare_size(node.name.to_string(), size)],
            Val::Tensor(_) => {
                let named = self.declare_all(&node.val, vec![node.name.to_string()]);
                self.tensors.extend(named.iter().map(|named| (node.id(), named.clone())));
                named.into_iter().map(Argument::AsTensor).collect()
            }
            tuple => {
                let name = |index| {
                    element_names.get(&(node.id(), index)).cloned().unwrap_or(format!("{}_unused_{index}", node.name))
                };
                match self.declare_all(tuple, (0..tuple.tensors().len()).map(name).collect()) {
                    list if call.op.schema().returns_list() && call.op.control().is_none() => {
                        vec![Argument::AsTensors(list)]
                    }
                    each => each.into_iter().map(Argument::AsTensor).collect(),
                }
            }
        };
        self.push(node.name.to_string(), &format!("torch.ops.{}", call.op.name()), inputs, outputs);
        // A region's identifier is `submod_`, its number and its backend.
        let backend = node.args().and_then(|args| args.string("identifier")?.splitn(3, '_').nth(2));
        if let Some((backend, written)) =
            backend.zip(self.json.nodes.last_mut()).filter(|_| call.op.control().is_some())
        {
            written.metadata.custom = Some(serde_json::json!({"backend": backend}).to_string());
        }
        Ok(())
    }

    fn named_inputs(&mut self, call: &depute_ir::Call) -> Result<Vec<NamedArgument>> {
        let mut inputs = Vec::new();
        let mut by_name = false;
        for (parameter, arg) in call.op.schema().parameters().iter().zip(&call.args) {
            let is_default = parameter.default().is_some_and(|default| format!("{default:?}") == format!("{arg:?}"));
            by_name |= is_default || parameter.is_keyword_only();
            if is_default {
                continue;
            }
            let arg = match arg {
                Arg::Int(condition) if call.op.is("aten._assert_scalar") => self.condition(condition)?,
                other => self.argument(other, parameter.kind())?,
            };
            let kind = if call.op.is_opaque() { None } else { Some(if by_name { KEYWORD } else { POSITIONAL }) };
            inputs.push(NamedArgument { name: parameter.name().to_owned(), arg, kind });
        }
        Ok(inputs)
    }

    fn control_inputs(&mut self, node: NodeView<'a>) -> Result<Vec<NamedArgument>> {
        let Some(call) = node.node().as_call() else { return Ok(Vec::new()) };
        let mut seen = HashSet::new();
        let weights: Vec<_> = node
            .node()
            .bodies()
            .flat_map(|body| weights_in(body))
            .filter(|(_, weight)| seen.insert(&weight.name))
            .collect();
        let mut inputs = Vec::new();
        let is_piece = call.op.control() == Some(Control::Call);
        let sizes = node.node().bodies().flat_map(|body| body.free_symbols()).filter(|_| is_piece);
        let sizes: Vec<Dim> = sizes.cloned().map(Dim::from).collect();
        for (parameter, arg) in call.op.schema().parameters().iter().zip(&call.args) {
            let mut argument = match arg {
                Arg::Graph(body) => {
                    let mut graph = self.body(body, &weights, &sizes)?;
                    graph.is_single_tensor_return =
                        call.op.control() == Some(Control::While) && parameter.name() == "cond_fn";
                    let name = self.fresh_name(&format!("{}_graph", parameter.name().trim_end_matches("_fn")));
                    Argument::AsGraph(Box::new(GraphArgument { name, graph }))
                }
                other => self.argument(other, parameter.kind())?,
            };
            if let (Argument::AsTensors(operands), "operands") = (&mut argument, parameter.name()) {
                operands.extend(weights.iter().filter_map(|(_, weight)| self.weights.get(&*weight.name).cloned()));
            }
            match argument {
                // A piece takes its operands one by one, and then the sizes that it uses.
                Argument::AsTensors(operands) if is_piece => {
                    inputs.extend(operands.into_iter().map(Argument::AsTensor))
                }
                other => inputs.push(other),
            }
        }
        inputs.extend(sizes.iter().map(|size| self.size(size)).collect::<Result<Vec<_>>>()?);
        Ok(inputs.into_iter().map(|arg| NamedArgument { name: String::new(), arg, kind: Some(POSITIONAL) }).collect())
    }

    fn body(&self, body: &'a Graph, weights: &[(NodeView<'a>, &'a Weight)], sizes: &[Dim]) -> Result<schema::Graph> {
        let mut writer = GraphWriter::new(body, self.symbols);
        body.inputs().try_for_each(|input| writer.input(input).map(drop))?;
        weights.iter().try_for_each(|(node, weight)| writer.weight(*node, weight).map(drop))?;
        for size in sizes {
            let name = writer.fresh_name("size");
            let input = writer.declare_size(name, size);
            writer.json.inputs.push(input);
        }
        writer.nodes()?;
        writer.json.outputs =
            body.outputs().iter().map(|id| writer.named(*id).map(Argument::AsTensor)).collect::<Result<_>>()?;
        Ok(writer.json)
    }

    fn declare_all(&mut self, val: &Val, names: Vec<String>) -> Vec<Named> {
        val.tensors()
            .iter()
            .zip(names)
            .map(|(tensor, name)| self.declare(name, tensor, &Layout::contiguous(&tensor.shape)))
            .collect()
    }

    fn declare(&mut self, name: String, tensor: &TensorType, layout: &Layout) -> Named {
        let values = |dims: &[Dim]| dims.iter().map(|dim| self.symbols.value(dim)).collect();
        let meta = TensorMeta {
            dtype: DTYPES.iter().find(|(_, dtype)| *dtype == tensor.dtype).map_or(0, |(code, _)| *code),
            sizes: values(&tensor.shape),
            requires_grad: tensor.requires_grad,
            device: Device { kind: "cpu".into(), index: None },
            strides: values(&layout.strides),
            storage_offset: self.symbols.value(&layout.offset),
            layout: STRIDED,
        };
        self.json.tensor_values.insert(name.clone(), meta);
        let named = Named { name };
        for (axis, size) in tensor.shape.iter().enumerate() {
            size.as_linear().into_iter().for_each(|(symbol, ..)| {
                _ = self.carriers.entry(symbol.clone()).or_insert((named.clone(), axis, size.clone()))
            });
        }
        named
    }
}
