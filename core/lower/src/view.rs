//! What a partitioner is shown.

use depute_ir::{Graph, NodeId, NodeKind, NodeView};

/// One graph, as it is offered to a partitioner.
#[derive(Clone, Copy)]
pub struct GraphView<'a> {
    pub(crate) graph: &'a Graph,
    pub(crate) enclosing: &'a [NodeView<'a>],
    /// Empty, or the body's path with a slash after it.
    pub(crate) path: &'a str,
}

impl<'a> GraphView<'a> {
    /// The calls that may be claimed, in order. Earlier delegates are not among them, and a getitem needs no tag: it
    /// goes where its producer goes.
    pub fn candidates(self) -> impl Iterator<Item = NodeView<'a>> {
        self.graph.nodes().filter(|node| node.as_call().is_some() && !holds_delegate(*node))
    }

    /// The whole graph, to look at.
    pub fn graph(self) -> &'a Graph {
        self.graph
    }

    /// A node's name in reports and plans. In a body it is prefixed by the op and the body's position: `cond/0/linear`.
    pub fn path_of(self, node: NodeView<'_>) -> String {
        format!("{}{}", self.path, node.name)
    }

    pub(crate) fn path_of_body(self, node: NodeView<'_>, position: usize) -> String {
        format!("{}/{position}/", self.path_of(node))
    }

    /// For a control-flow body, the ops that run it, outermost first.
    pub fn enclosing(self) -> &'a [NodeView<'a>] {
        self.enclosing
    }
}

/// Whether taking this node would take a delegate.
pub(crate) fn holds_delegate(node: NodeView<'_>) -> bool {
    node.producer().as_delegate().is_some() || node.bodies().any(|body| body.nodes().any(holds_delegate))
}

/// A region that is about to become a delegate.
#[derive(Clone, Copy)]
pub struct RegionView<'a> {
    pub(crate) graph: &'a Graph,
    pub(crate) region: &'a Region,
}

/// Nodes that can be fused without making a cycle.
#[derive(Clone, Debug, Default)]
pub(crate) struct Region {
    /// Calls and their getitems, in order.
    pub nodes: Vec<NodeId>,
    /// The outside values that they read, constants apart, in order of first use.
    pub inputs: Vec<NodeId>,
    /// The constants that they read, in order of first use.
    pub constants: Vec<NodeId>,
    /// Those of them whose values are needed outside, in order.
    pub outputs: Vec<NodeId>,
}

impl<'a> RegionView<'a> {
    /// Its calls, in order.
    pub fn calls(self) -> impl Iterator<Item = NodeView<'a>> {
        self.nodes(&self.region.nodes).filter(|node| !matches!(node.kind, NodeKind::GetItem { .. }))
    }

    /// The values that will be passed in.
    pub fn inputs(self) -> impl Iterator<Item = NodeView<'a>> {
        self.nodes(&self.region.inputs)
    }

    /// The weights that will move into the delegate.
    pub fn constants(self) -> impl Iterator<Item = NodeView<'a>> {
        self.nodes(&self.region.constants)
    }

    /// The values that will be passed out.
    pub fn outputs(self) -> impl Iterator<Item = NodeView<'a>> {
        self.nodes(&self.region.outputs)
    }

    /// The bytes that cross its boundary in one call, for [typical](depute_ir::Dim::typical) sizes.
    pub fn boundary_bytes(self) -> u64 {
        self.inputs().chain(self.outputs()).map(bytes).fold(0, u64::saturating_add)
    }

    /// The bytes of its weights.
    pub fn weight_bytes(self) -> u64 {
        self.constants().map(bytes).fold(0, u64::saturating_add)
    }

    /// The region as a graph of its own, as the backend would be given it.
    #[doc(hidden)]
    pub fn to_graph(self) -> crate::Result<Graph> {
        crate::outline::extract(self.graph, self.region, None)
    }

    /// Shows all of a graph as one region.
    #[doc(hidden)]
    pub fn with_all_of<T>(graph: &Graph, look: impl FnOnce(RegionView<'_>) -> T) -> T {
        let ids_where =
            |is_wanted: fn(&NodeView<'_>) -> bool| graph.nodes().filter(is_wanted).map(NodeView::id).collect();
        let region = Region {
            nodes: ids_where(|node| !node.is_leaf()),
            inputs: graph.inputs().map(NodeView::id).collect(),
            constants: ids_where(|node| node.as_constant().is_some()),
            outputs: graph.outputs().to_vec(),
        };
        look(RegionView { graph, region: &region })
    }

    fn nodes(self, ids: &'a [NodeId]) -> impl Iterator<Item = NodeView<'a>> {
        ids.iter().map(move |id| self.graph.node(*id))
    }
}

pub(crate) fn bytes(node: NodeView<'_>) -> u64 {
    node.tensor().map_or(0, |tensor| tensor.bytes().typical())
}
