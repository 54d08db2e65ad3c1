use std::sync::Arc;

use smallvec::SmallVec;

use crate::error::{ensure, invalid, unsupported};
use crate::{Arg, DType, Dim, Graph, Node, NodeId, Op, Result, TensorType, Val};

/// A call's arguments by name, with the types of its operands.
#[derive(Clone, Copy)]
pub struct Args<'a> {
    op: &'a Op,
    values: &'a [Arg],
    nodes: &'a [Node],
}

/// A possibly negative axis as a position. As in PyTorch, a 0-dim tensor accepts 0 and -1.
pub(crate) fn wrap_axis(axis: i64, rank: usize) -> Result<usize> {
    let count = rank.max(1) as i64;
    ensure!((-count..count).contains(&axis), "dim {axis} is out of range for {rank} dims");
    Ok(axis.rem_euclid(count) as usize)
}

impl<'a> Args<'a> {
    pub(crate) fn new(op: &'a Op, values: &'a [Arg], nodes: &'a [Node]) -> Self {
        Args { op, values, nodes }
    }

    /// The op that is called.
    pub fn op(&self) -> &'a Op {
        self.op
    }

    /// All the arguments, in the schema's order.
    pub fn values(&self) -> &'a [Arg] {
        self.values
    }

    /// The argument with this name; `None` if the op has no such parameter.
    pub fn get(&self, name: &str) -> &'a Arg {
        self.op.schema().position(name).and_then(|position| self.values.get(position)).unwrap_or(&Arg::None)
    }

    /// Whether the argument is there and is not `None`.
    pub fn has(&self, name: &str) -> bool {
        !self.get(name).is_none()
    }

    /// The node that a tensor argument is.
    pub fn operand(&self, name: &str) -> Result<NodeId> {
        self.get(name).as_operand().ok_or_else(|| invalid!("`{name}` must be a tensor"))
    }

    /// The type of a tensor argument.
    pub fn tensor(&self, name: &str) -> Result<&'a TensorType> {
        self.type_of(self.operand(name)?)
    }

    /// The types in a list of tensors.
    pub fn tensors(&self, name: &str) -> Result<Vec<&'a TensorType>> {
        let tensor =
            |item: &Arg| self.type_of(item.as_operand().ok_or_else(|| invalid!("`{name}` must hold tensors"))?);
        self.list(name).iter().map(tensor).collect()
    }

    /// The type of an operand.
    pub fn type_of(&self, id: NodeId) -> Result<&'a TensorType> {
        self.val_of(id).as_tensor().ok_or_else(|| invalid!("an operand is not a tensor"))
    }

    /// The shape of a tensor argument, which must hold no symbol.
    pub fn shape(&self, name: &str) -> Result<Vec<usize>> {
        self.shape_of(self.operand(name)?)
    }

    /// The items of a list. `None` counts as an empty list, and any other single value as a list of one.
    pub fn list(&self, name: &str) -> &'a [Arg] {
        match self.get(name) {
            Arg::List(items) => items,
            Arg::None => &[],
            single => std::slice::from_ref(single),
        }
    }

    /// An integer that may be symbolic.
    pub fn size(&self, name: &str) -> Result<Dim> {
        size_of(name, self.get(name))
    }

    /// A list of integers that may be symbolic.
    pub fn sizes(&self, name: &str) -> Result<Vec<Dim>> {
        self.list(name).iter().map(|item| size_of(name, item)).collect()
    }

    /// An integer that is known ahead of time.
    pub fn int(&self, name: &str) -> Result<i64> {
        int_of(name, self.get(name))
    }

    /// A list of integers that are known ahead of time.
    pub fn ints(&self, name: &str) -> Result<Vec<i64>> {
        self.list(name).iter().map(|item| int_of(name, item)).collect()
    }

    /// A number that is known ahead of time.
    pub fn float(&self, name: &str) -> Result<f64> {
        match self.get(name) {
            Arg::Number(_) => Err(varies(name)),
            Arg::Int(dim) if dim.as_const().is_none() => Err(varies(name)),
            other => other.as_f64().ok_or_else(|| invalid!("`{name}` must be a number")),
        }
    }

    /// A bool. `None` counts as false.
    pub fn flag(&self, name: &str) -> Result<bool> {
        Ok(self.has(name) && self.int(name)? != 0)
    }

    /// A string, if the argument is one.
    pub fn string(&self, name: &str) -> Option<&'a str> {
        if let Arg::Str(text) = self.get(name) { Some(text) } else { None }
    }

    /// A dtype, if the argument is one.
    pub fn dtype(&self, name: &str) -> Option<DType> {
        if let Arg::DType(dtype) = self.get(name) { Some(*dtype) } else { None }
    }

    /// A control-flow body.
    pub fn body(&self, name: &str) -> Result<&'a Arc<Graph>> {
        if let Arg::Graph(body) = self.get(name) { Ok(body) } else { Err(invalid!("`{name}` must be a graph")) }
    }

    /// A possibly negative dim of a tensor with `rank` dims, as a position.
    pub fn axis(&self, name: &str, rank: usize) -> Result<usize> {
        wrap_axis(self.int(name)?, rank)
    }

    /// The dims that a reduction covers, sorted. None given means all.
    pub fn reduced_axes(&self, name: &str, rank: usize) -> Result<Vec<usize>> {
        let mut axes = self.ints(name)?.into_iter().map(|axis| wrap_axis(axis, rank)).collect::<Result<Vec<_>>>()?;
        axes.sort_unstable();
        ensure!(axes.windows(2).all(|pair| pair[0] != pair[1]), "`{name}` names a dim twice");
        Ok(if axes.is_empty() || rank == 0 { (0..rank).collect() } else { axes })
    }

    pub(crate) fn shape_of(&self, id: NodeId) -> Result<Vec<usize>> {
        self.type_of(id)?.static_shape().ok_or_else(|| invalid!("an operand's shape is not known"))
    }

    pub(crate) fn val_of(&self, id: NodeId) -> &'a Val {
        self.nodes.get(id.index()).map_or(&Val::Unset, |node| &node.val)
    }

    pub(crate) fn operands(&self) -> SmallVec<[NodeId; 4]> {
        let mut operands = SmallVec::new();
        self.values.iter().for_each(|arg| arg.for_each_leaf(&mut |leaf| operands.extend(leaf.as_operand())));
        operands
    }

    pub(crate) fn is_optional(&self, name: &str) -> bool {
        let schema = self.op.schema();
        schema.position(name).is_some_and(|position| schema.parameters()[position].kind().ends_with('?'))
    }
}

fn varies(name: &str) -> crate::Error {
    unsupported!("`{name}` must be known at export, but varies from call to call")
}

fn size_of(name: &str, arg: &Arg) -> Result<Dim> {
    match arg {
        Arg::Int(dim) => Ok(dim.clone()),
        Arg::Bool(value) => Ok(i64::from(*value).into()),
        Arg::Number(_) => Err(varies(name)),
        _ => Err(invalid!("`{name}` must be an integer")),
    }
}

fn int_of(name: &str, arg: &Arg) -> Result<i64> {
    size_of(name, arg)?.as_const().ok_or_else(|| varies(name))
}
