//! Writes a region as XNNPACK's values and nodes.

mod nodes;
mod products;
mod subgraph;

use depute_ir::quantization::QuantizedOp;
use depute_ir::{DType, Dim, Graph, NodeId, NodeView, Strided, Tensor};
use depute_lower::PluginError;
use depute_partitioners::{ChannelOrder, Layouts};
use depute_pte::Payload;
use hashbrown::{HashMap, HashSet};

use crate::integers::{Activations, IntegerOp, Steps};
use crate::operation::Operation;
use subgraph::{Elements, Subgraph, Value};

type Result<T> = std::result::Result<T, PluginError>;

struct Emitter<'g> {
    graph: &'g Graph,
    subgraph: Subgraph,
    /// Each node's value in the order in which it was made, and then in the other if that was needed.
    values: HashMap<NodeId, Vec<(ChannelOrder, Value)>>,
    /// The values that have been quantized dynamically.
    by_rows: HashMap<NodeId, Value>,
    input_positions: HashMap<NodeId, usize>,
}

/// One call or one quantized op, while it is being written.
struct Layer<'a> {
    node: NodeView<'a>,
    order: ChannelOrder,
    /// Set if it is quantized.
    integers: Option<&'a IntegerOp>,
}

pub fn payload(graph: &Graph) -> Result<Payload> {
    let mut fused = HashMap::new();
    let mut absorbed = HashSet::new();
    for op in QuantizedOp::all(graph) {
        if let Ok(integers) = IntegerOp::of(graph, &op) {
            absorbed.extend(op.nodes.iter().chain(&op.shared_nodes).copied());
            fused.insert(op.result, (op.op, integers));
        }
    }
    let calls = graph.nodes().filter(|node| node.op().is_some() && !absorbed.contains(&node.id()));
    let read = |node: NodeView<'_>| match Operation::of(node, false) {
        Ok(operation) => Ok((node.id(), operation)),
        Err(why) => Err(format!("{}: {why}", node.describe())),
    };
    let operations = calls.map(read).collect::<std::result::Result<HashMap<_, _>, _>>()?;
    let all =
        operations.iter().map(|(id, own)| (*id, own)).chain(fused.values().map(|(id, own)| (*id, &own.operation)));
    let required: HashMap<_, _> = all.map(|(id, operation)| (id, operation.order(graph.node(id)))).collect();
    let layouts = required.values().any(|order| *order == Some(ChannelOrder::Last));
    let layouts = layouts.then(|| Layouts::assign(graph, |node| required.get(&node.id()).copied().flatten()));

    let mut emitter = Emitter {
        graph,
        subgraph: Subgraph::default(),
        values: HashMap::new(),
        by_rows: HashMap::new(),
        input_positions: graph.inputs().map(NodeView::id).zip(0..).collect(),
    };
    for node in graph.nodes() {
        let (op, operation, integers) = match (fused.get(&node.id()), operations.get(&node.id())) {
            (Some((op, integers)), _) => (*op, &integers.operation, Some(integers)),
            (None, Some(operation)) => (node.id(), operation, None),
            (None, None) => continue,
        };
        let order = layouts.as_ref().map_or(ChannelOrder::First, |layouts| layouts.order(op));
        let value = emitter.layer(&Layer { node: graph.node(op), order, integers }, operation)?;
        emitter.values.insert(node.id(), vec![(order, value)]);
    }
    emitter.finish()
}

/// For each dim in memory, which of the tensor's own it is.
fn axes(order: ChannelOrder, rank: usize) -> Vec<usize> {
    let mut axes = Vec::from_iter(0..rank);
    if order == ChannelOrder::Last && rank >= 3 {
        axes[1..].rotate_left(1);
    }
    axes
}

fn in_order<T: Clone>(items: &[T], order: ChannelOrder) -> Vec<T> {
    axes(order, items.len()).into_iter().map(|axis| items[axis].clone()).collect()
}

impl Layer<'_> {
    /// That of its result, as it lies in memory.
    fn shape(&self) -> Vec<Dim> {
        in_order(self.node.tensor().map_or(&[][..], |tensor| &tensor.shape), self.order)
    }

    fn dtype(&self) -> DType {
        self.node.tensor().map_or(DType::F32, |tensor| tensor.dtype)
    }

    fn elements(&self) -> Elements {
        match self.integers.map(|own| &own.activations) {
            Some(Activations::Static(_, result)) => Elements::Steps(*result),
            _ => Elements::Floats(self.dtype()),
        }
    }

    fn clamp(&self) -> Option<[f64; 2]> {
        self.integers.and_then(|own| own.clamp)
    }
}

impl Emitter<'_> {
    /// An operand of the layer's op. In a static int8 op that is the integers behind it.
    fn operand(&mut self, layer: &Layer<'_>, id: NodeId) -> Result<Value> {
        let rank = layer.shape().len();
        let Some(Activations::Static(inputs, _)) = layer.integers.map(|own| &own.activations) else {
            return self.read(id, layer.order, None, rank);
        };
        let position = layer.node.operands().iter().position(|own| *own == id).unwrap_or(0);
        let (integers, steps) = inputs[position];
        self.read(integers, layer.order, Some(steps), rank)
    }

    fn first_operand(&mut self, layer: &Layer<'_>) -> Result<Value> {
        self.operand(layer, layer.node.operands()[0])
    }

    /// A node's value in this order. Channels last, a constant is first given `rank` dims, so that it still broadcasts.
    fn read(&mut self, id: NodeId, order: ChannelOrder, steps: Option<Steps>, rank: usize) -> Result<Value> {
        let node = self.graph.node(id);
        let tensor = node.tensor().ok_or("an operand is no tensor")?;
        let elements = steps.map_or(Elements::Floats(tensor.dtype), Elements::Steps);
        if let Some(constant) = node.as_constant() {
            let added = if order == ChannelOrder::Last { rank.saturating_sub(tensor.rank()) } else { 0 };
            let layout = constant.layout().broadcast_to(&[&vec![1; added], constant.shape()].concat());
            return self.subgraph.constant(&permuted(constant, &layout, &axes(order, layout.shape.len()))?, elements);
        }
        if let Some(position) = self.input_positions.remove(&id) {
            let value = self.subgraph.input(position, &tensor.shape, elements);
            self.values.insert(id, vec![(ChannelOrder::First, value)]);
        }
        let known = self.values.get(&id).ok_or_else(|| format!("{} has no value of its own", node.describe()))?;
        let (own_order, value) = known[0];
        if !self.subgraph.elements(value).reads_like(elements) {
            return Err(format!("{} is read with two different scales", node.describe()).into());
        }
        if let Some((_, found)) = known.iter().find(|(own, _)| *own == order || tensor.rank() < 3) {
            return Ok(*found);
        }
        let transposed = self.permute(value, own_order, &Vec::from_iter(0..tensor.rank()), order);
        self.values.entry(id).or_default().push((order, transposed));
        Ok(transposed)
    }

    /// Permutes a tensor's own dims, and changes its order in the same node.
    fn permute(&mut self, value: Value, from: ChannelOrder, dims: &[usize], to: ChannelOrder) -> Value {
        let stored = axes(from, dims.len());
        let place = |axis: usize| stored.iter().position(|own| *own == dims[axis]).unwrap_or(0);
        self.subgraph.transpose(value, &Vec::from_iter(axes(to, dims.len()).into_iter().map(place)))
    }

    fn finish(mut self) -> Result<Payload> {
        let input_count = self.graph.inputs().count();
        for (position, id) in self.graph.outputs().iter().enumerate() {
            let made = self.values.get(id).map(|known| self.subgraph.elements(known[0].1));
            let steps = if let Some(Elements::Steps(steps)) = made { Some(steps) } else { None };
            let value = self.read(*id, ChannelOrder::First, steps, 0)?;
            self.subgraph.output(input_count + position, value);
        }
        for input in
            self.graph.inputs().filter(|input| self.input_positions.contains_key(&input.id())).collect::<Vec<_>>()
        {
            self.read(input.id(), ChannelOrder::First, None, 0)?;
        }
        Ok(self.subgraph.finish())
    }
}

fn permuted(tensor: &Tensor, layout: &Strided, axes: &[usize]) -> Result<Tensor> {
    Ok(tensor.with_layout(layout.permuted(axes))?)
}
