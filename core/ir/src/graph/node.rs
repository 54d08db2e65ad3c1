use std::fmt::Write;
use std::sync::Arc;

use smallvec::SmallVec;

use crate::graph::effect::Effect;
use crate::ops::Args;
use crate::{Arg, Delegate, Graph, Op, Origin, Symbol, Tensor, TensorType, Val};

/// A node's position in its graph. Running nodes in order of id is valid.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct NodeId(u32);

impl NodeId {
    /// The id of the node at `index`.
    pub fn new(index: usize) -> NodeId {
        NodeId(index.try_into().unwrap_or(u32::MAX))
    }

    /// The position, for side tables.
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// One value of a graph and how it is made.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Node {
    /// Unique within its graph.
    pub name: Arc<str>,
    /// What it does.
    pub kind: NodeKind,
    /// What it gives.
    pub val: Val,
    /// Where it came from. Leaves, delegate calls and their getitems have none.
    pub origin: Option<Arc<Origin>>,
}

/// What a node does.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum NodeKind {
    /// Given by the caller.
    Input,
    /// A weight that never changes.
    Constant(Arc<Weight>),
    /// A weight as the previous call left it. The graph's write-backs give its next value.
    State(Arc<Weight>),
    /// An op.
    Call(Call),
    /// One element of a tuple. It goes wherever the tuple's producer goes.
    GetItem {
        /// The producer.
        tuple: NodeId,
        /// The element's position.
        index: usize,
    },
    /// A compiled region. It always gives a tuple.
    CallDelegate {
        /// What runs.
        delegate: Arc<Delegate>,
        /// One for each of the delegate's inputs.
        operands: Vec<NodeId>,
    },
}

/// An op with its arguments.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Call {
    /// What is called.
    pub op: Op,
    /// One for each parameter of the op's schema.
    pub args: Vec<Arg>,
    /// Sizes that depend on data and are known only once this call has run.
    pub defines: Vec<Symbol>,
}

/// A named tensor that belongs to the model.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Weight {
    /// PyTorch's name, such as `layers.0.weight`. What precedes the last dot is the owning module.
    pub name: String,
    /// What PyTorch holds it as.
    pub kind: WeightKind,
    /// The values; for state, the initial ones.
    pub tensor: Tensor,
    /// In a region that is given to a backend, what else reads these values.
    pub sharing: Sharing,
}

/// What reads a weight's values outside the region that is being compiled.
///
/// An artifact stores equal bytes once. A backend that stores a shared weight in a form of its own adds a second copy.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Sharing {
    /// Nothing.
    #[default]
    None,
    /// Only other regions of this backend, and all by the same op.
    Alike,
    /// Other ops, or something that keeps the values as they are.
    Mixed,
}

impl Weight {
    /// A weight with these values.
    pub fn new(name: impl Into<String>, kind: WeightKind, tensor: Tensor) -> Weight {
        Weight { name: name.into(), kind, tensor, sharing: Sharing::None }
    }

    /// Whether its name is the model's own, and so means the same weight in another export. `torch.export` numbers the
    /// tensors that no module holds.
    #[doc(hidden)]
    pub fn is_named_by_model(&self) -> bool {
        let own_name = self.name.rsplit('.').next().unwrap_or_default();
        self.kind != WeightKind::Constant || !own_name.starts_with("lifted_tensor_")
    }
}

/// What PyTorch holds a weight as.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum WeightKind {
    /// An `nn.Parameter`.
    Parameter,
    /// A buffer that is in the state dict.
    Buffer,
    /// A buffer that is not in the state dict.
    TransientBuffer,
    /// Any other tensor.
    Constant,
}

impl Node {
    /// The call, if this node is an op.
    pub fn as_call(&self) -> Option<&Call> {
        match &self.kind {
            NodeKind::Call(call) => Some(call),
            _ => None,
        }
    }

    /// The values, if this node is a constant.
    pub fn as_constant(&self) -> Option<&Tensor> {
        match &self.kind {
            NodeKind::Constant(weight) => Some(&weight.tensor),
            _ => None,
        }
    }

    /// The delegate, if this node calls one.
    pub fn as_delegate(&self) -> Option<&Arc<Delegate>> {
        match &self.kind {
            NodeKind::CallDelegate { delegate, .. } => Some(delegate),
            _ => None,
        }
    }

    /// Whether this is an input, a constant or state.
    pub fn is_leaf(&self) -> bool {
        matches!(self.kind, NodeKind::Input | NodeKind::Constant(_) | NodeKind::State(_))
    }

    /// The nodes whose values this one reads, at any list depth, in order and with repeats.
    pub fn operands(&self) -> SmallVec<[NodeId; 4]> {
        let mut operands = SmallVec::new();
        match &self.kind {
            NodeKind::Call(call) => {
                call.args.iter().for_each(|arg| arg.for_each_leaf(&mut |leaf| operands.extend(leaf.as_operand())));
            }
            NodeKind::GetItem { tuple, .. } => operands.push(*tuple),
            NodeKind::CallDelegate { operands: all, .. } => operands.extend_from_slice(all),
            _ => {}
        }
        operands
    }

    /// The bodies that this node runs, if it is a control-flow op.
    pub fn bodies(&self) -> impl Iterator<Item = &Arc<Graph>> {
        let args = self.as_call().map_or(&[][..], |call| &call.args);
        args.iter().filter_map(|arg| if let Arg::Graph(body) = arg { Some(body) } else { None })
    }

    /// The sizes that are known only once this node has run.
    pub fn defines(&self) -> &[Symbol] {
        self.as_call().map_or(&[], |call| &call.defines)
    }

    /// Calls `visit` on every occurrence of a symbol in this node's `val` and arguments.
    pub fn for_each_symbol(&self, visit: &mut dyn FnMut(&Symbol)) {
        self.val.for_each_symbol(visit);
        match &self.kind {
            NodeKind::Call(call) => call.args.iter().for_each(|arg| arg.for_each_symbol(visit)),
            NodeKind::CallDelegate { delegate, .. } => delegate.symbols.iter().for_each(visit),
            _ => {}
        }
    }

    /// Whether the node must run even if nothing uses its value, as an assertion or a collective must.
    pub fn has_effect(&self) -> bool {
        match &self.kind {
            NodeKind::Call(call) => {
                self.val.tensors().is_empty() || !call.defines.is_empty() || self.effect() > Some(Effect::Random)
            }
            NodeKind::CallDelegate { .. } => true,
            _ => false,
        }
    }
}

/// A node together with its graph, so that its operands can be looked at.
#[derive(Clone, Copy)]
pub struct NodeView<'a> {
    pub(crate) nodes: &'a [Node],
    pub(crate) id: NodeId,
}

impl<'a> NodeView<'a> {
    /// Its position in the graph.
    pub fn id(self) -> NodeId {
        self.id
    }

    /// The node itself, for as long as the graph lives.
    pub fn node(self) -> &'a Node {
        &self.nodes[self.id.index()]
    }

    /// Another node of the same graph.
    pub fn sibling(self, id: NodeId) -> NodeView<'a> {
        NodeView { id, ..self }
    }

    /// The op, if this node is a call.
    pub fn op(self) -> Option<&'a Op> {
        self.node().as_call().map(|call| &call.op)
    }

    /// Whether this node calls the op named so. A name without an overload stands for every overload.
    pub fn is(self, op: &str) -> bool {
        self.op().is_some_and(|own| own.is(op))
    }

    /// The arguments by name, if this node is a call.
    pub fn args(self) -> Option<Args<'a>> {
        self.node().as_call().map(|call| Args::new(&call.op, &call.args, self.nodes))
    }

    /// The nodes whose values this one reads, in order and with repeats.
    pub fn inputs(self) -> impl Iterator<Item = NodeView<'a>> {
        self.node().operands().into_iter().map(move |id| self.sibling(id))
    }

    /// Its type, if it gives one tensor.
    pub fn tensor(self) -> Option<&'a TensorType> {
        self.node().val.as_tensor()
    }

    /// For a getitem, the node that makes the tuple; for any other node, itself.
    pub fn producer(self) -> NodeView<'a> {
        match self.kind {
            NodeKind::GetItem { tuple, .. } => self.sibling(tuple),
            _ => self,
        }
    }

    /// Its name, op and source line, for messages.
    pub fn describe(self) -> String {
        let mut text = format!("node `{}`", self.name);
        if let Some(op) = self.op() {
            let _ = write!(text, " ({})", op.name());
        }
        if let Some(line) = self.origin.as_ref().and_then(|origin| origin.source_line()) {
            let _ = write!(text, " at {line}");
        }
        text
    }
}

impl std::ops::Deref for NodeView<'_> {
    type Target = Node;

    fn deref(&self) -> &Node {
        self.node()
    }
}
