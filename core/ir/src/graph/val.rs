use std::fmt;
use std::sync::Arc;

use crate::error::ensure;
use crate::{DType, Dim, Symbol};

/// What is known of a tensor before it is computed. Tensors have no strides here: layout is a backend's choice.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct TensorType {
    /// The type of its elements.
    pub dtype: DType,
    /// Its size along each dim.
    pub shape: Arc<[Dim]>,
    /// Whether PyTorch would track its gradient.
    pub requires_grad: bool,
}

/// As many as PyTorch's own ops take.
const MOST_DIMS: usize = 64;
/// Far beyond any memory, and far enough below an overflow that offsets need no checks of their own.
const MOST_ELEMENTS: i64 = 1 << 48;

impl TensorType {
    /// Fails for a type that no tensor can have. A dim of size 0 counts as 1, since it still has strides around it.
    pub(crate) fn check_limits(&self) -> crate::Result<()> {
        ensure!(self.rank() <= MOST_DIMS, "a tensor has {} dims, and the limit is {MOST_DIMS}", self.rank());
        let complexity =
            self.shape.iter().fold(1, |product, size| size.complexity().div_ceil(32).max(1).saturating_mul(product));
        ensure!(complexity <= Dim::MOST_COMPLEX, "a tensor's sizes are too complex");
        ensure!(!self.shape.iter().any(|size| size.surely_at_most(-1)), "{self} has a negative size");
        let elements =
            self.shape.iter().filter_map(Dim::as_const).fold(1, |product, size| size.max(1).saturating_mul(product));
        ensure!(elements <= MOST_ELEMENTS, "{self} is too large: the limit is 2^48 elements");
        Ok(())
    }
    /// A type that does not require a gradient.
    pub fn new(dtype: DType, shape: impl IntoIterator<Item = impl Into<Dim>>) -> Self {
        TensorType { dtype, shape: shape.into_iter().map(Into::into).collect(), requires_grad: false }
    }

    /// The same shape with another dtype.
    pub fn with_dtype(&self, dtype: DType) -> Self {
        TensorType { dtype, shape: self.shape.clone(), requires_grad: false }
    }

    /// The same type with `requires_grad` set as given.
    pub fn with_grad(self, requires_grad: bool) -> Self {
        TensorType { requires_grad, ..self }
    }

    /// The number of dims.
    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    /// The number of elements.
    pub fn numel(&self) -> Dim {
        Dim::product(self.shape.iter())
    }

    /// The number of bytes that a dense copy takes.
    pub fn bytes(&self) -> Dim {
        self.numel() * self.dtype.size()
    }

    /// The shape, if it holds no symbol.
    pub fn static_shape(&self) -> Option<Vec<usize>> {
        self.shape.iter().map(|dim| usize::try_from(dim.as_const()?).ok()).collect()
    }

    /// Whether the dtypes are the same and the shapes could be.
    pub fn may_equal(&self, other: &TensorType) -> bool {
        self.dtype == other.dtype && shapes_may_equal(&self.shape, &other.shape)
    }
}

pub(crate) fn shapes_may_equal(a: &[Dim], b: &[Dim]) -> bool {
    a.len() == b.len() && a.iter().zip(b).all(|(a, b)| a.may_equal(b))
}

/// What a node gives.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Val {
    /// One tensor.
    Tensor(TensorType),
    /// Several tensors, used through getitem nodes alone. An op that only checks something gives none.
    Tuple(Arc<[TensorType]>),
    /// An integer that is used through the symbol which the node defines, not as an operand.
    Size(Dim),
    /// Scrubbed: only a [`Draft`](crate::Draft) holds this, until the export pass.
    Unset,
}

impl Val {
    /// The type, if this is one tensor.
    pub fn as_tensor(&self) -> Option<&TensorType> {
        match self {
            Val::Tensor(tensor) => Some(tensor),
            _ => None,
        }
    }

    /// The one tensor or the elements of the tuple.
    pub fn tensors(&self) -> &[TensorType] {
        match self {
            Val::Tensor(tensor) => std::slice::from_ref(tensor),
            Val::Tuple(elements) => elements,
            Val::Size(_) | Val::Unset => &[],
        }
    }

    /// Whether the two could describe the same value.
    pub fn may_equal(&self, other: &Val) -> bool {
        match (self, other) {
            (Val::Tensor(a), Val::Tensor(b)) => a.may_equal(b),
            (Val::Tuple(a), Val::Tuple(b)) => a.len() == b.len() && a.iter().zip(b.iter()).all(|(a, b)| a.may_equal(b)),
            (Val::Size(a), Val::Size(b)) => a.may_equal(b),
            _ => false,
        }
    }

    /// Calls `visit` on every occurrence of a symbol.
    pub fn for_each_symbol(&self, visit: &mut dyn FnMut(&Symbol)) {
        if let Val::Size(dim) = self {
            dim.for_each_symbol(visit);
        }
        self.tensors().iter().flat_map(|tensor| tensor.shape.iter()).for_each(|dim| dim.for_each_symbol(visit));
    }

    pub(crate) fn map_tensors<E>(&self, mut map: impl FnMut(&TensorType) -> Result<TensorType, E>) -> Result<Val, E> {
        Ok(match self {
            Val::Tensor(tensor) => Val::Tensor(map(tensor)?),
            Val::Tuple(elements) => Val::Tuple(elements.iter().map(map).collect::<Result<_, E>>()?),
            other => other.clone(),
        })
    }
}

impl From<TensorType> for Val {
    fn from(tensor: TensorType) -> Val {
        Val::Tensor(tensor)
    }
}

impl<const N: usize> From<[TensorType; N]> for Val {
    fn from(elements: [TensorType; N]) -> Val {
        Val::Tuple(elements.into())
    }
}

impl fmt::Display for TensorType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}{}", self.dtype, self.shape, if self.requires_grad { " grad" } else { "" })
    }
}

impl fmt::Display for Val {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Val::Tensor(tensor) => tensor.fmt(f),
            Val::Tuple(elements) => {
                write!(f, "({})", elements.iter().map(TensorType::to_string).collect::<Vec<_>>().join(", "))
            }
            Val::Size(dim) => write!(f, "size({dim})"),
            Val::Unset => f.write_str("?"),
        }
    }
}
