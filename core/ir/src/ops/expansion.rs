//! What a composite op's definition is written with.

use std::cell::RefCell;

use super::args::wrap_axis;
use super::meaning::Meaning;
use super::term::Term;
use super::{Args, common_dtype, promotion};
use crate::error::{invalid, unsupported};
use crate::{Arg, Builder, DType, Dim, Error, NodeId, Op, Result, TensorType, Values, args};

/// A composite call being expanded into a builder.
///
/// The first error sticks: from then on every accessor gives a harmless default and nothing is emitted. That lets
/// definitions read as the formulas they are.
pub(crate) struct Expansion<'a> {
    op: &'a Op,
    values: &'a [Arg],
    builder: RefCell<Builder>,
    error: RefCell<Option<Error>>,
}

impl Builder {
    pub(crate) fn expand(&mut self, op: &Op, args: &[Arg]) -> Result<Values> {
        let Meaning::Composite(expand) = &op.0.meaning else { return Err(invalid!("{} has no expansion", op.name())) };
        self.expanding(op, args, expand)
    }

    /// The operand of a view op after that view has been given the value `updated`.
    pub(crate) fn undo_view(&mut self, op: &Op, args: &[Arg], updated: NodeId) -> Result<NodeId> {
        let undo = op.0.meaning.undo().ok_or_else(|| unsupported!("cannot write through {}", op.name()))?;
        self.expanding(op, args, |c| undo(c, c.term(updated)).id())
    }

    pub(super) fn expanding<T>(
        &mut self,
        op: &Op,
        values: &[Arg],
        run: impl for<'c> FnOnce(&'c Expansion<'c>) -> T,
    ) -> Result<T> {
        let expansion =
            Expansion { op, values, builder: RefCell::new(std::mem::take(self)), error: RefCell::new(None) };
        let result = run(&expansion);
        *self = expansion.builder.into_inner();
        expansion.error.into_inner().map_or(Ok(result), Err)
    }
}

impl<'c> Expansion<'c> {
    pub fn op(&self) -> &'c Op {
        self.op
    }

    /// All the arguments, in the schema's order.
    pub fn values(&self) -> &'c [Arg] {
        self.values
    }

    /// Reads the arguments through [`Args`].
    pub fn read<T: Default>(&self, read: impl FnOnce(&Args<'_>) -> Result<T>) -> T {
        let result = read(&Args::new(self.op, self.values, &self.builder.borrow().nodes));
        self.check(result).unwrap_or_default()
    }

    pub fn check<T>(&self, result: Result<T>) -> Option<T> {
        result.map_err(|error| _ = self.error.borrow_mut().get_or_insert(error)).ok()
    }

    pub fn has_failed(&self) -> bool {
        self.error.borrow().is_some()
    }

    /// Fails unless `holds`, and says whether all is still well.
    pub fn require(&self, holds: bool, what: &str) -> bool {
        if !holds {
            self.check::<()>(Err(invalid!("{what}")));
        }
        !self.has_failed()
    }

    pub fn invalid(&'c self, what: &str) -> Term<'c> {
        self.require(false, what);
        self.failed()
    }

    pub fn unsupported(&'c self, what: &str) -> Term<'c> {
        self.check::<()>(Err(unsupported!("{what} is not supported")));
        self.failed()
    }

    /// What stands for a tensor once there is an error.
    pub fn failed(&'c self) -> Term<'c> {
        self.term(NodeId::new(usize::MAX))
    }

    pub fn term(&'c self, id: NodeId) -> Term<'c> {
        Term::new(self, id)
    }

    pub fn type_of(&self, id: NodeId) -> TensorType {
        let known = self.builder.borrow().nodes.get(id.index()).and_then(|node| node.val.as_tensor().cloned());
        known.unwrap_or_else(|| TensorType::new(DType::F32, [0; 0]))
    }

    /// The argument as it is, to pass on.
    pub fn arg(&self, name: &str) -> Arg {
        Args::new(self.op, self.values, &[]).get(name).clone()
    }

    /// The argument, or `default` if it is `None` or the op has no such parameter.
    pub fn arg_or(&self, name: &str, default: impl Into<Arg>) -> Arg {
        if self.has(name) { self.arg(name) } else { default.into() }
    }

    pub fn has(&self, name: &str) -> bool {
        self.read(|args| Ok(args.has(name)))
    }

    /// The first argument, whatever its name.
    pub fn input(&'c self) -> Term<'c> {
        self.tensor(self.op.schema().parameters().first().map_or("", |first| first.name()))
    }

    pub fn tensor(&'c self, name: &str) -> Term<'c> {
        self.read(|args| args.operand(name).map(Some)).map_or(self.failed(), |id| self.term(id))
    }

    pub fn optional(&'c self, name: &str) -> Option<Term<'c>> {
        self.has(name).then(|| self.tensor(name))
    }

    pub fn tensors(&'c self, name: &str) -> Vec<Term<'c>> {
        let ids = self.read(|args| {
            args.tensors(name).map(|_| args.list(name).iter().filter_map(Arg::as_operand).collect::<Vec<_>>())
        });
        ids.into_iter().map(|id| self.term(id)).collect()
    }

    /// A tensor or number argument as a tensor of `dtype`.
    pub fn tensor_as(&'c self, name: &str, dtype: DType) -> Term<'c> {
        match self.arg(name) {
            Arg::Value(id) => self.term(id).to(dtype),
            number => self.scalar(number, dtype),
        }
    }

    pub fn common_dtype(&self, names: &[&str]) -> DType {
        self.read(|args| common_dtype(args, names).map(Some)).unwrap_or(DType::F32)
    }

    /// The named tensors or numbers, converted to their common dtype.
    pub fn promoted<const N: usize>(&'c self, names: [&str; N]) -> [Term<'c>; N] {
        let dtype = self.common_dtype(&names);
        names.map(|name| self.tensor_as(name, dtype))
    }

    /// Like [`promoted`](Self::promoted), with integers promoted to the default float.
    pub fn floats<const N: usize>(&'c self, names: [&str; N]) -> [Term<'c>; N] {
        let dtype = self.common_dtype(&names).or_float();
        names.map(|name| self.tensor_as(name, dtype))
    }

    pub fn size(&self, name: &str) -> Dim {
        self.read(|args| args.size(name).map(Some)).unwrap_or(1.into())
    }

    pub fn sizes(&self, name: &str) -> Vec<Dim> {
        self.read(|args| args.sizes(name))
    }

    pub fn int(&self, name: &str) -> i64 {
        self.read(|args| args.int(name))
    }

    pub fn ints(&self, name: &str) -> Vec<i64> {
        self.read(|args| args.ints(name))
    }

    pub fn float(&self, name: &str) -> f64 {
        self.read(|args| args.float(name))
    }

    pub fn flag(&self, name: &str) -> bool {
        self.read(|args| args.flag(name))
    }

    pub fn string(&self, name: &str) -> String {
        self.read(|args| Ok(args.string(name).unwrap_or_default().to_owned()))
    }

    /// The `dtype` argument, if it was given.
    pub fn dtype(&self) -> Option<DType> {
        self.read(|args| Ok(args.dtype("dtype")))
    }

    /// A dim argument of a tensor with `rank` dims, made non-negative.
    pub fn axis(&self, name: &str, rank: usize) -> i64 {
        self.wrap(self.int(name), rank)
    }

    pub fn wrap(&self, axis: i64, rank: usize) -> i64 {
        self.check(wrap_axis(axis, rank)).unwrap_or(0) as i64
    }

    /// The dims that a reduction covers, non-negative and sorted. None given means all.
    pub fn reduced_axes(&self, name: &str, rank: usize) -> Vec<i64> {
        self.read(|args| args.reduced_axes(name, rank)).into_iter().map(|axis| axis as i64).collect()
    }

    /// A size that is a number of results or of steps to unroll, so that it must be known and moderate.
    pub fn count(&'c self, size: &Dim, what: &str) -> i64 {
        const MOST: i64 = 1 << 16;
        match size.as_const() {
            Some(count @ ..=MOST) => return count.max(0),
            Some(_) => self.unsupported(&format!("{what} over {MOST}")),
            None => self.unsupported(&format!("{what} that varies from call to call")),
        };
        0
    }

    pub fn broadcast(&self, a: &[Dim], b: &[Dim]) -> Vec<Dim> {
        self.check(promotion::broadcast(a, b)).unwrap_or_default()
    }

    /// Emits an op that gives any number of results.
    pub fn call_many(&'c self, op: &str, args: Vec<Arg>) -> Vec<Term<'c>> {
        if self.has_failed() {
            return Vec::new();
        }
        let op = Op::find(op).ok_or_else(|| invalid!("unknown op {op}"));
        let values = op.and_then(|op| self.builder.borrow_mut().emit(op, args));
        self.check(values).map_or(Vec::new(), |values| values.as_slice().iter().map(|id| self.term(*id)).collect())
    }

    /// Emits an op and gives its first `N` results.
    pub fn call_n<const N: usize>(&'c self, op: &str, args: Vec<Arg>) -> [Term<'c>; N] {
        let results = self.call_many(op, args);
        std::array::from_fn(|index| results.get(index).copied().unwrap_or_else(|| self.invalid("a result is missing")))
    }

    pub fn call(&'c self, op: &str, args: Vec<Arg>) -> Term<'c> {
        self.call_n::<1>(op, args)[0]
    }

    /// Emits another op with those of this call's arguments that it has parameters for, and `changes`.
    pub fn forward(&'c self, op: &str, changes: Vec<(&str, Arg)>) -> Vec<Term<'c>> {
        let Some(schema) = Op::find(op).map(Op::schema) else { return vec![self.invalid(&format!("unknown op {op}"))] };
        let own =
            self.op.schema().parameters().iter().map(|parameter| parameter.name()).zip(self.values.iter().cloned());
        let named = own.filter(|(name, _)| schema.position(name).is_some()).chain(changes).collect();
        let results = self.check(schema.bind(named)).map_or(Vec::new(), |args| self.call_many(op, args));
        if self.has_failed() { vec![self.failed()] } else { results }
    }

    /// Runs `define` on operands that have been widened from 16 bits, and rounds its float results back.
    ///
    /// It is for ops that PyTorch computes in one kernel, where no part is rounded or can overflow on its own.
    pub fn rounding_once_many(
        &'c self,
        define: impl for<'w> FnOnce(&'w Expansion<'w>) -> Vec<Term<'w>>,
    ) -> Vec<Term<'c>> {
        let is_16_bit = |id: &NodeId| self.type_of(*id).dtype.arithmetic() != self.type_of(*id).dtype;
        if !self.read(|args| Ok(args.operands())).iter().any(is_16_bit) {
            return define(self);
        }
        let parameters = self.op.schema().parameters().iter();
        let tensors = parameters.filter(|parameter| parameter.kind().starts_with("Tensor"));
        let dtype = self.common_dtype(&tensors.map(|parameter| parameter.name()).collect::<Vec<_>>());
        let mut widen = |id: NodeId| if is_16_bit(&id) { self.term(id).to(dtype.arithmetic()).id() } else { id };
        let widened: Vec<Arg> = self.values.iter().map(|arg| arg.map_operands(&mut widen)).collect();
        let results = self.builder.borrow_mut().expanding(self.op, &widened, |wide| {
            let narrow = |result: Term<'_>| if result.dtype().is_float() { result.to(dtype).id() } else { result.id() };
            define(wide).into_iter().map(narrow).collect::<Vec<_>>()
        });
        self.check(results).unwrap_or_default().into_iter().map(|id| self.term(id)).collect()
    }

    /// [`rounding_once_many`](Self::rounding_once_many), for one result.
    pub fn rounding_once(&'c self, define: impl for<'w> FnOnce(&'w Expansion<'w>) -> Term<'w>) -> Term<'c> {
        self.rounding_once_many(|wide| vec![define(wide)]).first().copied().unwrap_or(self.failed())
    }

    /// The value of a one-element integer tensor, as a size.
    pub fn item(&'c self, tensor: Term<'c>) -> Dim {
        let id = self.call("_local_scalar_dense", args![tensor]).id();
        match self.builder.borrow().nodes.get(id.index()).map(|node| &node.val) {
            Some(crate::Val::Size(size)) => size.clone(),
            _ => 0.into(),
        }
    }

    pub fn scalar(&'c self, value: impl Into<Arg>, dtype: DType) -> Term<'c> {
        self.call("scalar_tensor", args![value.into(), dtype])
    }

    pub fn full(&'c self, shape: &[Dim], value: impl Into<Arg>, dtype: DType) -> Term<'c> {
        self.scalar(value, dtype).expand(shape)
    }

    /// `0, 1, ..., count - 1` as i64.
    pub fn arange(&'c self, count: impl Into<Dim>) -> Term<'c> {
        self.call("arange.start_step", args![0, count.into()])
    }

    pub fn cat(&'c self, parts: Vec<Term<'c>>, axis: i64) -> Term<'c> {
        if let [only] = parts[..] { only } else { self.call("cat", args![parts, axis]) }
    }

    pub fn stack(&'c self, parts: Vec<Term<'c>>, axis: i64) -> Term<'c> {
        self.cat(parts.into_iter().map(|part| part.unsqueeze(axis)).collect(), axis)
    }
}
