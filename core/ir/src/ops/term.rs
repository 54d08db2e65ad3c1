use std::sync::Arc;

use super::expansion::Expansion;
use crate::{Arg, DType, Dim, NodeId, args};

/// A tensor inside an [`Expansion`]. Its methods emit Core ATen ops, and skip those that would change nothing.
#[derive(Clone, Copy)]
pub(crate) struct Term<'c> {
    pub c: &'c Expansion<'c>,
    id: NodeId,
}

impl From<Term<'_>> for Arg {
    fn from(term: Term<'_>) -> Arg {
        Arg::Value(term.id)
    }
}

macro_rules! unary {
    ($($name:ident)*) => {$(
        pub fn $name(self) -> Term<'c> {
            self.apply(stringify!($name), Vec::new())
        }
    )*};
}

macro_rules! comparisons {
    ($($name:ident)*) => {$(
        pub fn $name(self, other: impl Into<Arg>) -> Term<'c> {
            self.overloaded(concat!(stringify!($name), ".Tensor"), concat!(stringify!($name), ".Scalar"), other.into())
        }
    )*};
}

impl<'c> Term<'c> {
    pub fn new(c: &'c Expansion<'c>, id: NodeId) -> Self {
        Term { c, id }
    }

    pub fn id(self) -> NodeId {
        self.id
    }

    pub fn dtype(self) -> DType {
        self.c.type_of(self.id).dtype
    }

    pub fn shape(self) -> Arc<[Dim]> {
        self.c.type_of(self.id).shape
    }

    pub fn rank(self) -> usize {
        self.shape().len()
    }

    pub fn numel(self) -> Dim {
        Dim::product(self.shape().iter())
    }

    /// A possibly negative dim as a position.
    pub fn axis(self, axis: i64) -> usize {
        self.c.wrap(axis, self.rank()) as usize
    }

    /// The size along a possibly negative dim; 1 for a 0-dim tensor.
    pub fn size(self, axis: i64) -> Dim {
        self.shape().get(self.axis(axis)).cloned().unwrap_or(1.into())
    }

    /// The sizes of the dims in `start..end`, which is cut to the rank.
    pub fn sizes(self, start: usize, end: usize) -> Vec<Dim> {
        self.shape().iter().take(end).skip(start).cloned().collect()
    }

    /// This shape with the dim `axis` replaced by `sizes`.
    pub fn shape_with(self, axis: i64, sizes: &[Dim]) -> Vec<Dim> {
        let axis = self.axis(axis);
        [&self.sizes(0, axis), sizes, &self.sizes(axis + 1, usize::MAX)].concat()
    }

    /// Emits `op` with this tensor as its first argument.
    pub fn apply(self, op: &str, mut rest: Vec<Arg>) -> Term<'c> {
        rest.insert(0, self.into());
        self.c.call(op, rest)
    }

    fn overloaded(self, with_tensor: &str, with_number: &str, other: Arg) -> Term<'c> {
        self.apply(if matches!(other, Arg::Value(_)) { with_tensor } else { with_number }, vec![other])
    }

    unary!(abs exp floor isnan log log1p logical_not reciprocal relu rsqrt sigmoid sqrt tanh);
    comparisons!(eq ne lt le gt ge);

    pub fn pow(self, exponent: impl Into<Arg>) -> Term<'c> {
        self.overloaded("pow.Tensor_Tensor", "pow.Tensor_Scalar", exponent.into())
    }

    pub fn floor_div(self, other: impl Into<Arg>) -> Term<'c> {
        self.apply("div.Tensor_mode", args![other.into(), "floor"])
    }

    pub fn at_least(self, bound: impl Into<Arg>) -> Term<'c> {
        self.overloaded("maximum", "clamp", bound.into())
    }

    pub fn at_most(self, bound: impl Into<Arg>) -> Term<'c> {
        match bound.into() {
            tensor @ Arg::Value(_) => self.apply("minimum", vec![tensor]),
            number => self.apply("clamp", vec![Arg::None, number]),
        }
    }

    pub fn clamp(self, low: impl Into<Arg>, high: impl Into<Arg>) -> Term<'c> {
        self.apply("clamp", vec![low.into(), high.into()])
    }

    pub fn and(self, other: Term<'c>) -> Term<'c> {
        self.apply("logical_and", args![other])
    }

    pub fn or(self, other: Term<'c>) -> Term<'c> {
        self.apply("logical_or", args![other])
    }

    /// `then` where this condition holds, else `otherwise`. A number takes the dtype of the other side.
    pub fn pick(self, then: impl Into<Arg>, otherwise: impl Into<Arg>) -> Term<'c> {
        let sides = [then.into(), otherwise.into()];
        let tensor =
            sides.iter().find_map(|side| if let Arg::Value(id) = side { Some(self.c.term(*id)) } else { None });
        let dtype = tensor.map_or(DType::F32, Term::dtype);
        let sides = sides.map(|side| if let Arg::Value(_) = side { side } else { self.c.scalar(side, dtype).into() });
        self.apply("where.self", sides.into())
    }

    pub fn to(self, dtype: DType) -> Term<'c> {
        if self.dtype() == dtype { self } else { self.apply("_to_copy", args![dtype]) }
    }

    /// Computes in f32 for the 16-bit floats and converts back, as PyTorch's own kernels do.
    pub fn widened(self, compute: impl FnOnce(Term<'c>) -> Term<'c>) -> Term<'c> {
        compute(self.to(self.dtype().arithmetic())).to(self.dtype())
    }

    pub fn view(self, shape: &[Dim]) -> Term<'c> {
        if *self.shape() == *shape { self } else { self.apply("view", args![shape]) }
    }

    pub fn flat(self) -> Term<'c> {
        self.view(&[self.numel()])
    }

    /// Merges the dims in `start..end` into one.
    pub fn flatten(self, start: usize, end: usize) -> Term<'c> {
        let merged = Dim::product(&self.sizes(start, end));
        self.view(&[self.sizes(0, start), vec![merged], self.sizes(end, usize::MAX)].concat())
    }

    pub fn unflatten(self, axis: i64, sizes: &[Dim]) -> Term<'c> {
        self.view(&self.shape_with(axis, sizes))
    }

    pub fn unsqueeze(self, axis: i64) -> Term<'c> {
        let axis = self.c.wrap(axis, self.rank() + 1) as usize;
        self.view(&[self.sizes(0, axis), vec![1.into()], self.sizes(axis, usize::MAX)].concat())
    }

    /// Drops a dim of size one.
    pub fn squeeze(self, axis: i64) -> Term<'c> {
        self.unflatten(axis, &[])
    }

    /// Adds leading dims of size one until there are `rank`.
    pub fn with_rank(self, rank: usize) -> Term<'c> {
        self.view(&[vec![1.into(); rank.saturating_sub(self.rank())], self.shape().to_vec()].concat())
    }

    /// This vector, shaped to broadcast along dim `axis` of a tensor with `rank` dims.
    pub fn along(self, axis: usize, rank: usize) -> Term<'c> {
        self.view(&[vec![self.numel()], vec![1.into(); rank.saturating_sub(axis + 1)]].concat())
    }

    pub fn expand(self, shape: &[Dim]) -> Term<'c> {
        if *self.shape() == *shape { self } else { self.apply("expand", args![shape]) }
    }

    pub fn permute(self, axes: &[usize]) -> Term<'c> {
        if axes.iter().copied().eq(0..self.rank()) { self } else { self.apply("permute", args![axes]) }
    }

    pub fn transpose(self, a: i64, b: i64) -> Term<'c> {
        let a = self.axis(a);
        let b = self.axis(b);
        let swapped = |axis| {
            if axis == a {
                b
            } else if axis == b {
                a
            } else {
                axis
            }
        };
        self.permute(&(0..self.rank()).map(swapped).collect::<Vec<_>>())
    }

    pub fn move_axis(self, from: i64, to: i64) -> Term<'c> {
        let from = self.axis(from);
        let to = self.axis(to);
        let mut axes: Vec<usize> = (0..self.rank()).filter(|axis| *axis != from).collect();
        if axes.len() < self.rank() {
            axes.insert(to, from);
        }
        self.permute(&axes)
    }

    /// Python's `[start:end]` along a dim.
    pub fn slice(self, axis: i64, start: impl Into<Dim>, end: impl Into<Dim>) -> Term<'c> {
        let start = start.into();
        let end = end.into();
        if start == 0 && end == self.size(axis) { self } else { self.apply("slice.Tensor", args![axis, start, end]) }
    }

    pub fn select(self, axis: i64, index: impl Into<Dim>) -> Term<'c> {
        self.apply("select.int", args![axis, index.into()])
    }

    pub fn index_select(self, axis: i64, index: Term<'c>) -> Term<'c> {
        self.apply("index_select", args![axis, index])
    }

    pub fn gather(self, axis: i64, index: Term<'c>) -> Term<'c> {
        self.apply("gather", args![axis, index])
    }

    /// Unlike PyTorch's op, these reductions take no dims to mean none.
    fn reduce(self, op: &str, axes: &[i64], keep: bool) -> Term<'c> {
        if axes.is_empty() { self } else { self.apply(op, args![axes, keep]) }
    }

    pub fn sum(self, axes: &[i64], keep: bool) -> Term<'c> {
        self.reduce("sum.dim_IntList", axes, keep).to(self.dtype().summed())
    }

    pub fn mean(self, axes: &[i64], keep: bool) -> Term<'c> {
        self.reduce("mean.dim", axes, keep)
    }

    pub fn amax(self, axes: &[i64], keep: bool) -> Term<'c> {
        self.reduce("amax", axes, keep)
    }

    pub fn amin(self, axes: &[i64], keep: bool) -> Term<'c> {
        self.reduce("amin", axes, keep)
    }

    pub fn all_axes(self) -> Vec<i64> {
        (0..self.rank() as i64).collect()
    }

    /// The number of elements that a reduction over `axes` combines.
    pub fn count(self, axes: &[i64]) -> Dim {
        axes.iter().fold(1.into(), |count: Dim, axis| count * self.size(*axis))
    }

    pub fn matmul(self, other: Term<'c>) -> Term<'c> {
        self.apply("matmul", args![other])
    }

    /// `1 - self`.
    pub fn complement(self) -> Term<'c> {
        -self + 1
    }
}

macro_rules! arithmetic {
    ($($operator:ident $method:ident),*) => {$(
        impl<'c, T: Into<Arg>> std::ops::$operator<T> for Term<'c> {
            type Output = Term<'c>;
            fn $method(self, other: T) -> Term<'c> {
                self.apply(concat!(stringify!($method), ".Tensor"), vec![other.into()])
            }
        }
    )*};
}
arithmetic!(Add add, Sub sub, Mul mul, Div div);

impl<'c> std::ops::Neg for Term<'c> {
    type Output = Term<'c>;

    fn neg(self) -> Term<'c> {
        self.apply("neg", Vec::new())
    }
}
