//! Graphs and programs: their nodes, how they are built, and what must hold of them.

pub(crate) mod arg;
pub(crate) mod builder;
pub(crate) mod delegate;
pub(crate) mod draft;
pub(crate) mod effect;
pub(crate) mod node;
pub(crate) mod origin;
pub(crate) mod program;
pub(crate) mod val;
pub(crate) mod verify;

use std::sync::Arc;

use hashbrown::HashMap;
use once_cell::race::OnceBox;
use smallvec::SmallVec;

use crate::{Delegate, Node, NodeId, NodeKind, NodeView, Symbol};

/// Nodes in an order in which they can run. A [`Builder`](crate::Builder) makes one.
#[derive(Clone, Debug, Default)]
pub struct Graph {
    pub(crate) nodes: Vec<Node>,
    pub(crate) outputs: Vec<NodeId>,
    pub(crate) write_backs: Vec<WriteBack>,
    symbols: OnceBox<SymbolTable>,
    /// For each ordered node but the first, the one before it.
    effect_order: OnceBox<HashMap<NodeId, NodeId>>,
}

/// A write that the model made to its state or to an input, done once the whole call has succeeded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct WriteBack {
    /// The state or input node.
    pub target: NodeId,
    /// Its next value.
    pub value: NodeId,
}

#[derive(Clone, Debug, Default)]
struct SymbolTable {
    free: Vec<Symbol>,
    definers: HashMap<Symbol, NodeId>,
}

impl Graph {
    pub(crate) fn new(nodes: Vec<Node>, outputs: Vec<NodeId>, write_backs: Vec<WriteBack>) -> Graph {
        Graph { nodes, outputs, write_backs, symbols: OnceBox::new(), effect_order: OnceBox::new() }
    }

    /// The number of nodes.
    pub fn node_count(&self) -> usize {
        self.nodes.len()
    }

    /// The node with this id.
    pub fn node(&self, id: NodeId) -> NodeView<'_> {
        NodeView { nodes: &self.nodes, id }
    }

    /// Every node, in order.
    pub fn nodes(&self) -> impl DoubleEndedIterator<Item = NodeView<'_>> + ExactSizeIterator {
        (0..self.nodes.len()).map(|index| self.node(NodeId::new(index)))
    }

    /// The input nodes, in order.
    pub fn inputs(&self) -> impl Iterator<Item = NodeView<'_>> {
        self.nodes().filter(|node| matches!(node.kind, NodeKind::Input))
    }

    /// What the graph returns. A node may be there twice, and may be a leaf.
    pub fn outputs(&self) -> &[NodeId] {
        &self.outputs
    }

    /// The writes to state and inputs.
    pub fn write_backs(&self) -> &[WriteBack] {
        &self.write_backs
    }

    /// The values that outlive a call: the outputs, then what is written back.
    pub fn results(&self) -> impl Iterator<Item = NodeId> {
        self.outputs.iter().copied().chain(self.write_backs.iter().map(|write| write.value))
    }

    /// Everything that must run before `id`: its operands, the nodes that define the sizes it uses and, if it is
    /// [ordered](Node::is_ordered), the ordered node before it.
    pub fn dependencies(&self, id: NodeId) -> SmallVec<[NodeId; 4]> {
        let node = self.node(id);
        let mut dependencies = node.operands();
        dependencies.extend(self.effect_order().get(&id).copied().filter(|earlier| !node.operands().contains(earlier)));
        let definers = &self.symbol_table().definers;
        if !definers.is_empty() {
            node.for_each_symbol(&mut |symbol| {
                if let Some(&definer) = definers.get(symbol).filter(|definer| **definer != id)
                    && !dependencies.contains(&definer)
                {
                    dependencies.push(definer);
                }
            });
        }
        dependencies
    }

    /// How often each node's value is read, as an operand or as a result.
    pub fn use_counts(&self) -> Vec<u32> {
        let mut counts = vec![0; self.nodes.len()];
        for id in self.nodes.iter().flat_map(Node::operands).chain(self.results()) {
            counts[id.index()] += 1;
        }
        counts
    }

    /// The symbols that this graph uses and that none of its calls defines, in order of first use.
    pub fn free_symbols(&self) -> &[Symbol] {
        &self.symbol_table().free
    }

    /// Calls `visit` on every node, those in control-flow bodies included.
    pub fn walk<'a>(&'a self, visit: &mut dyn FnMut(NodeView<'a>)) {
        for node in self.nodes() {
            node.node().bodies().for_each(|body| body.walk(visit));
            visit(node);
        }
    }

    /// Every delegate, those in control-flow bodies included.
    pub fn delegates(&self) -> Vec<&Arc<Delegate>> {
        let mut delegates = Vec::new();
        self.walk(&mut |node| delegates.extend(node.node().as_delegate()));
        delegates
    }

    fn effect_order(&self) -> &HashMap<NodeId, NodeId> {
        self.effect_order.get_or_init(|| {
            let ordered: Vec<NodeId> = self.nodes().filter(|node| node.is_ordered()).map(NodeView::id).collect();
            Box::new(ordered.windows(2).map(|pair| (pair[1], pair[0])).collect())
        })
    }

    fn symbol_table(&self) -> &SymbolTable {
        self.symbols.get_or_init(|| {
            let mut table = SymbolTable::default();
            for node in self.nodes() {
                table.definers.extend(node.defines().iter().map(|symbol| (symbol.clone(), node.id())));
                node.for_each_symbol(&mut |symbol| {
                    if !table.definers.contains_key(symbol) && !table.free.contains(symbol) {
                        table.free.push(symbol.clone());
                    }
                });
            }
            Box::new(table)
        })
    }
}
