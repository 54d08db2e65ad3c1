use std::sync::Arc;

use hashbrown::{HashMap, HashSet};

use crate::error::{ensure, invalid};
use crate::ops::{Args, FreshSizes, KeepWhole};
use crate::{
    Arg, Call, CastRule, DType, Delegate, Graph, Node, NodeId, NodeKind, NodeView, Op, Origin, Result, Symbol, Tensor,
    Val, Weight, WeightKind, WriteBack,
};

/// Makes a [`Graph`] node by node, inferring each `val`.
#[derive(Default)]
pub struct Builder {
    pub(crate) nodes: Vec<Node>,
    /// Whether each node's name was chosen, as opposed to derived from its op.
    pub(crate) named: Vec<bool>,
    write_backs: Vec<WriteBack>,
    origin: Option<Arc<Origin>>,
    pub(crate) fresh: FreshSizes,
    /// Composite ops that this refuses are replaced by their expansion as they are emitted.
    pub(crate) keep_whole: Option<KeepWhole>,
    /// Applied to each op as it is emitted.
    pub(crate) cast_rule: Option<CastRule>,
}

/// The nodes that hold what a call gives.
#[derive(Clone, Debug)]
pub enum Values {
    /// A single result.
    One(NodeId),
    /// The elements of a tuple.
    Many(Vec<NodeId>),
}

impl Values {
    /// The nodes in order.
    pub fn as_slice(&self) -> &[NodeId] {
        match self {
            Values::One(id) => std::slice::from_ref(id),
            Values::Many(ids) => ids,
        }
    }
}

impl Builder {
    /// An empty builder.
    pub fn new() -> Builder {
        Builder::default()
    }

    /// An empty builder for a control-flow body of this graph. The two never make the same symbol.
    #[doc(hidden)]
    pub fn for_body(&self) -> Builder {
        Builder { fresh: self.fresh.sibling(), ..Builder::default() }
    }

    /// A node that has been added.
    pub fn node(&self, id: NodeId) -> NodeView<'_> {
        NodeView { nodes: &self.nodes, id }
    }

    /// The number of nodes so far.
    pub fn node_count(&self) -> usize {
        self.nodes.len()
    }

    /// Sets the origin of the calls and getitems that follow.
    pub fn set_origin(&mut self, origin: Option<Arc<Origin>>) {
        self.origin = origin;
    }

    /// Sets the symbols that the following calls use for sizes that depend on data. New ones are made if they run out.
    #[doc(hidden)]
    pub fn offer_symbols(&mut self, symbols: &[Symbol]) {
        self.fresh.offer(symbols);
    }

    /// Adds an input.
    pub fn input(&mut self, name: &str, val: impl Into<Val>) -> NodeId {
        self.push(Node { name: name.into(), kind: NodeKind::Input, val: val.into(), origin: None }, true)
    }

    /// Adds a weight. It is a constant unless it is later given a [`write_back`](Self::write_back).
    pub fn weight(&mut self, name: &str, weight: impl Into<Arc<Weight>>) -> NodeId {
        let weight = weight.into();
        let val = weight.tensor.tensor_type().into();
        self.push(Node { name: name.into(), kind: NodeKind::Constant(weight), val, origin: None }, true)
    }

    /// Adds a constant that is no parameter or buffer.
    pub fn constant(&mut self, name: &str, tensor: Tensor) -> NodeId {
        self.weight(name, Weight::new(name, WeightKind::Constant, tensor))
    }

    /// Calls an op of the table. Trailing arguments that have defaults may be left out.
    pub fn call(&mut self, op: &str, args: Vec<Arg>) -> Result<NodeId> {
        self.call_op(Op::find(op).ok_or_else(|| invalid!("unknown op {op}"))?, args)
    }

    /// Like [`call`](Self::call), with the op already looked up.
    pub fn call_op(&mut self, op: &Op, args: Vec<Arg>) -> Result<NodeId> {
        let args = self.complete(op, args)?;
        let (val, defines) = self.fresh.recording(|fresh| Args::new(op, &args, &self.nodes).infer(fresh))?;
        Ok(self.call_as(op, args, val, defines))
    }

    /// The tensor `value` in `dtype`. It adds a call only if that is another dtype.
    pub fn cast(&mut self, value: NodeId, dtype: DType) -> Result<NodeId> {
        match self.nodes.get(value.index()).and_then(|node| node.val.as_tensor()) {
            Some(tensor) if tensor.dtype == dtype => Ok(value),
            _ => self.call("aten._to_copy", crate::args![value, dtype]),
        }
    }

    /// Adds a call whose `val` is given rather than inferred, as that of an opaque op must be.
    pub fn call_as(&mut self, op: &Op, args: Vec<Arg>, val: Val, defines: Vec<Symbol>) -> NodeId {
        let kind = NodeKind::Call(Call { op: op.clone(), args, defines });
        self.push(Node { name: op.stem().clone(), kind, val, origin: self.origin.clone() }, false)
    }

    /// Calls an op and takes a tuple apart.
    pub fn emit(&mut self, op: &Op, args: Vec<Arg>) -> Result<Values> {
        let args = self.complete(op, args)?;
        let cast = self.cast_rule.as_ref().and_then(|rule| rule(&Args::new(op, &args, &self.nodes)));
        let args = self.cast_operands(args, cast)?;
        if op.is_composite() && self.keep_whole.as_ref().is_some_and(|keep| !keep(&Args::new(op, &args, &self.nodes))) {
            return self.expand(op, &args);
        }
        let call = self.call_op(op, args)?;
        self.elements(call)
    }

    /// The node itself or, for a tuple, a new getitem for each element.
    pub fn elements(&mut self, id: NodeId) -> Result<Values> {
        let Val::Tuple(elements) = &self.nodes[id.index()].val else { return Ok(Values::One(id)) };
        (0..elements.len()).map(|index| self.get_item(id, index)).collect::<Result<_>>().map(Values::Many)
    }

    /// Takes an element of a tuple.
    pub fn get_item(&mut self, tuple: NodeId, index: usize) -> Result<NodeId> {
        let producer =
            self.nodes.get(tuple.index()).ok_or_else(|| invalid!("getitem of a node that does not exist"))?;
        let val = match &producer.val {
            Val::Tuple(elements) if index < elements.len() => elements[index].clone().into(),
            Val::Unset => Val::Unset,
            other => return Err(invalid!("{other} has no element {index}")),
        };
        let origin = producer.origin.clone();
        Ok(self.push(Node { name: "getitem".into(), kind: NodeKind::GetItem { tuple, index }, val, origin }, false))
    }

    /// Calls a delegate. The call and its getitems have no metadata: a [`Draft`](crate::Draft) restores their `val`.
    #[doc(hidden)]
    pub fn call_delegate(&mut self, delegate: Arc<Delegate>, operands: Vec<NodeId>) -> NodeId {
        let kind = NodeKind::CallDelegate { delegate, operands };
        self.push(Node { name: "call_delegate".into(), kind, val: Val::Unset, origin: None }, false)
    }

    /// Records that the input or weight `target` holds `value` after each call. A weight becomes state.
    pub fn write_back(&mut self, target: NodeId, value: NodeId) {
        if let Some(node) = self.nodes.get_mut(target.index())
            && let NodeKind::Constant(weight) = &node.kind
        {
            node.kind = NodeKind::State(weight.clone());
        }
        self.write_backs.push(WriteBack { target, value });
    }

    /// Names a node. A suffix is added if the name is taken.
    pub fn rename(&mut self, id: NodeId, name: impl Into<Arc<str>>) {
        self.nodes[id.index()].name = name.into();
        self.named[id.index()] = true;
    }

    /// Replaces an inferred `val` by one that is known from elsewhere, such as a simpler form of the same sizes.
    #[doc(hidden)]
    pub fn refine(&mut self, id: NodeId, val: Val) -> Result<()> {
        let node = &mut self.nodes[id.index()];
        ensure!(
            node.val == Val::Unset || node.val.may_equal(&val),
            "the result would be {}, but is recorded as {val}",
            node.val
        );
        node.val = val;
        Ok(())
    }

    /// Ends the graph.
    pub fn finish(mut self, outputs: Vec<NodeId>) -> Graph {
        self.make_names_unique();
        Graph::new(self.nodes, outputs, self.write_backs)
    }

    pub(crate) fn push(&mut self, node: Node, named: bool) -> NodeId {
        self.nodes.push(node);
        self.named.push(named);
        NodeId::new(self.nodes.len() - 1)
    }

    fn complete(&self, op: &Op, args: Vec<Arg>) -> Result<Vec<Arg>> {
        let mut exist = true;
        for arg in &args {
            arg.for_each_leaf(&mut |leaf| exist &= leaf.as_operand().is_none_or(|id| id.index() < self.nodes.len()));
        }
        ensure!(exist, "{} is given a node that does not exist", op.name());
        op.schema().complete(args)
    }

    fn make_names_unique(&mut self) {
        let mut taken = HashSet::with_capacity(self.nodes.len());
        let mut next_suffix: HashMap<Arc<str>, u32> = HashMap::new();
        // Callers address inputs by name, so those are served first, and names derived from ops last.
        let rank = |index: usize, nodes: &[Node]| match nodes[index].kind {
            NodeKind::Input => 0,
            _ => 2 - u8::from(self.named[index]),
        };
        let mut order: Vec<usize> = (0..self.nodes.len()).collect();
        order.sort_by_key(|&index| rank(index, &self.nodes));
        for index in order {
            let wanted = self.nodes[index].name.clone();
            while !taken.insert(self.nodes[index].name.clone()) {
                let suffix = next_suffix.entry(wanted.clone()).or_default();
                *suffix += 1;
                self.nodes[index].name = format!("{wanted}_{suffix}").into();
            }
        }
    }
}
