use std::sync::Arc;

use crate::{DType, Dim, Graph, NodeId, Symbol};

/// An argument of a call. A call holds one for each parameter of its op's schema, in order.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Arg {
    /// Python's `None`.
    None,
    /// A bool.
    Bool(bool),
    /// An integer, or a condition on sizes.
    Int(Dim),
    /// A float.
    Float(f64),
    /// A string. Devices, layouts and memory formats are held by name.
    Str(Arc<str>),
    /// A dtype.
    DType(DType),
    /// A tensor that another node gives.
    Value(NodeId),
    /// A Python number known only at run time, held in a 0-dim tensor. It promotes as a number does.
    Number(NodeId),
    /// A list.
    List(Vec<Arg>),
    /// The body of a control-flow op. It is closed: it sees its inputs, constants and sizes, and nothing else.
    Graph(Arc<Graph>),
}

/// Builds a `Vec<Arg>` from anything that converts to [`Arg`].
#[macro_export]
macro_rules! args {
    ($($arg:expr),* $(,)?) => { vec![$($crate::Arg::from($arg)),*] };
}

impl Arg {
    /// Calls `visit` on this argument or, for a list, on everything in it at any depth.
    pub fn for_each_leaf<'a>(&'a self, visit: &mut impl FnMut(&'a Arg)) {
        match self {
            Arg::List(items) => items.iter().for_each(|item| item.for_each_leaf(visit)),
            leaf => visit(leaf),
        }
    }

    /// The same lists with `map` applied to everything in them.
    pub fn try_map_leaves<E>(&self, map: &mut impl FnMut(&Arg) -> Result<Arg, E>) -> Result<Arg, E> {
        match self {
            Arg::List(items) => {
                items.iter().map(|item| item.try_map_leaves(map)).collect::<Result<_, E>>().map(Arg::List)
            }
            leaf => map(leaf),
        }
    }

    /// The same argument with other operands.
    pub fn map_operands(&self, map: &mut impl FnMut(NodeId) -> NodeId) -> Arg {
        match self {
            Arg::Value(id) => Arg::Value(map(*id)),
            Arg::Number(id) => Arg::Number(map(*id)),
            Arg::List(items) => Arg::List(items.iter().map(|item| item.map_operands(map)).collect()),
            other => other.clone(),
        }
    }

    /// The node, if this argument is the value of one.
    pub fn as_operand(&self) -> Option<NodeId> {
        match self {
            Arg::Value(id) | Arg::Number(id) => Some(*id),
            _ => None,
        }
    }

    /// The value, if this is a number that is known ahead of time.
    pub fn as_f64(&self) -> Option<f64> {
        match self {
            Arg::Bool(value) => Some(f64::from(*value)),
            Arg::Int(dim) => dim.as_const().map(|value| value as f64),
            Arg::Float(value) => Some(*value),
            _ => None,
        }
    }

    /// Whether this is `None`.
    pub fn is_none(&self) -> bool {
        matches!(self, Arg::None)
    }

    /// Calls `visit` on every occurrence of a symbol that is defined outside this argument.
    pub fn for_each_symbol(&self, visit: &mut dyn FnMut(&Symbol)) {
        self.for_each_leaf(&mut |leaf| match leaf {
            Arg::Int(dim) => dim.for_each_symbol(visit),
            Arg::Graph(body) => body.free_symbols().iter().for_each(&mut *visit),
            _ => {}
        });
    }
}

macro_rules! conversions {
    ($($source:ty => $variant:ident),*) => {$(
        impl From<$source> for Arg {
            fn from(value: $source) -> Arg {
                Arg::$variant(value.into())
            }
        }
    )*};
}
conversions!(
    bool => Bool, i32 => Int, i64 => Int, usize => Int, Dim => Int, f64 => Float, &str => Str, DType => DType,
    NodeId => Value, Graph => Graph
);

impl From<&Dim> for Arg {
    fn from(dim: &Dim) -> Arg {
        Arg::Int(dim.clone())
    }
}

impl<T: Into<Arg>> From<Option<T>> for Arg {
    fn from(value: Option<T>) -> Arg {
        value.map_or(Arg::None, Into::into)
    }
}

impl<T: Into<Arg>> From<Vec<T>> for Arg {
    fn from(items: Vec<T>) -> Arg {
        Arg::List(items.into_iter().map(Into::into).collect())
    }
}

impl<T: Into<Arg>, const N: usize> From<[T; N]> for Arg {
    fn from(items: [T; N]) -> Arg {
        Arg::List(items.into_iter().map(Into::into).collect())
    }
}

impl<T: Into<Arg> + Clone> From<&[T]> for Arg {
    fn from(items: &[T]) -> Arg {
        items.to_vec().into()
    }
}
