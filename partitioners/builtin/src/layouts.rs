//! Chooses where images are channels last, as a minimum cut.

use depute_ir::{Dim, Graph, NodeId, NodeView};

use crate::cost::cheapest_sides;

/// The order in memory of an image of the shape `[batch, channels, spatial dims...]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ChannelOrder {
    /// As the shape says. Every tensor that crosses a delegate's boundary is so.
    First,
    /// Each pixel's channels lie together.
    Last,
}

/// The order in which each call of a graph reads its operands and writes its results.
#[derive(Clone, Debug)]
pub struct Layouts {
    orders: Vec<ChannelOrder>,
    transposed: Vec<NodeId>,
}

impl Layouts {
    /// The assignment with the fewest transposes, and among those the one that transposes the fewest bytes.
    ///
    /// `required` gives the order that a call must have, or `None` if it works in both, as a pointwise op does. Inputs
    /// and results are channels first. A value is transposed once however many read it so. Constants are not counted,
    /// and neither are values that lie alike in both orders.
    pub fn assign(graph: &Graph, required: impl Fn(NodeView<'_>) -> Option<ChannelOrder>) -> Layouts {
        let caller = graph.node_count();
        let costs = |order| match order {
            Some(ChannelOrder::First) => [0.0, f64::INFINITY],
            Some(ChannelOrder::Last) => [f64::INFINITY, 0.0],
            None => [0.0, 0.0],
        };
        let order_of =
            |node: NodeView<'_>| if node.op().is_some() { required(node) } else { Some(ChannelOrder::First) };
        let costs: Vec<[f64; 2]> = graph.nodes().map(order_of).chain([Some(ChannelOrder::First)]).map(costs).collect();

        let mut ends: Vec<Vec<usize>> = graph.nodes().map(|node| vec![node.producer().id().index()]).collect();
        for reader in graph.nodes().filter(|node| node.producer().id() == node.id()) {
            reader.operands().iter().for_each(|id| ends[id.index()].push(reader.id().index()));
        }
        graph.results().for_each(|id| ends[id.index()].push(caller));
        let images: Vec<NodeView<'_>> = graph.nodes().filter(|node| order_matters(*node)).collect();
        let bytes = |image: &NodeView<'_>| image.tensor().map_or(0.0, |tensor| tensor.bytes().typical() as f64);
        // All the bytes together weigh less than one transpose.
        let all_bytes = 1.0 + 2.0 * images.iter().map(bytes).sum::<f64>();
        let sets = images.iter().map(|image| (ends[image.id().index()].clone(), 1.0 + bytes(image) / all_bytes));
        let is_last = cheapest_sides(&costs, sets.collect());

        let is_mixed = |id: &NodeId| ends[id.index()].iter().any(|end| is_last[*end] != is_last[ends[id.index()][0]]);
        let order = |node: NodeView<'_>| match is_last[node.producer().id().index()] {
            true => ChannelOrder::Last,
            false => ChannelOrder::First,
        };
        Layouts {
            orders: graph.nodes().map(order).collect(),
            transposed: images.iter().map(|image| image.id()).filter(is_mixed).collect(),
        }
    }

    /// The order in which this node reads its operands and gives its value.
    pub fn order(&self, node: NodeId) -> ChannelOrder {
        self.orders[node.index()]
    }

    /// The values that are also needed in the other order, sorted.
    pub fn transposed(&self) -> &[NodeId] {
        &self.transposed
    }
}

fn order_matters(value: NodeView<'_>) -> bool {
    let Some(image) = value.tensor().filter(|tensor| tensor.rank() >= 3) else { return false };
    value.as_constant().is_none() && image.shape[1] != 1 && Dim::product(&image.shape[2..]) != 1
}
