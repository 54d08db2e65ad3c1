//! Each primitive, on complex operands.

use super::functions::{Complex, function};
use super::{ComplexCall, Value};
use crate::ops::Args;
use crate::ops::expansion::Expansion;
use crate::ops::term::Term;
use crate::{Arg, Builder, DType, Dim, NodeId, NodeKind, NodeView, TensorType, args};

/// Primitives that treat the real and imaginary parts alike and apart, with the parameters that hold the numbers.
const PARTWISE: [(&str, &[&str]); 15] = [
    ("as_strided", &["self"]),
    ("as_strided_scatter", &["self", "src"]),
    ("cat", &["tensors"]),
    ("cumsum", &["self"]),
    ("diagonal_scatter", &["self", "src"]),
    ("gather", &["self"]),
    ("index", &["self"]),
    ("index_put", &["self", "values"]),
    ("index_select", &["self"]),
    ("scalar_tensor", &["s"]),
    ("scatter", &["self", "src"]),
    ("scatter_add", &["self", "src"]),
    ("slice_scatter", &["self", "src"]),
    ("sum", &["self"]),
    ("where", &["self", "other"]),
];

/// Expands the call on real stand-ins for its operands, and follows that with the operands themselves.
pub(super) fn lift(call: ComplexCall<'_>, conjugates_first: bool) -> Vec<Value<'_>> {
    let c = call.c;
    let mut real = Builder::new();
    real.keep_whole = Some(std::sync::Arc::new(|_| false));
    // What each node of `real` stands for.
    let mut values: Vec<Vec<Value<'_>>> = Vec::new();
    let mut stand_in = |id: NodeId| {
        let operand = c.term(id);
        let value = call.value_of(operand);
        values.push(vec![if conjugates_first && values.is_empty() { value.conjugate() } else { value }]);
        let rank = operand.rank().saturating_sub(usize::from(value.is_complex()));
        real.input("operand", TensorType::new(operand.dtype(), operand.sizes(0, rank)))
    };
    let args = c.values().iter().map(|arg| arg.map_operands(&mut stand_in)).collect();
    let Some(results) = c.check(real.emit(c.op(), args)) else { return Vec::new() };

    for node in (values.len()..real.node_count()).map(|index| real.node(NodeId::new(index))) {
        let lifted = match (&node.kind, node.args()) {
            (NodeKind::GetItem { tuple, index }, _) => vec![values[tuple.index()][*index]],
            (_, Some(args)) if node.defines().is_empty() => Primitive { c, node, args, values: &values }.lifted(),
            _ => call.refuse(),
        };
        if c.has_failed() {
            return Vec::new();
        }
        values.push(lifted);
    }
    results.as_slice().iter().map(|result| values[result.index()][0]).collect()
}

/// A call among the stand-ins.
struct Primitive<'a, 'c> {
    c: &'c Expansion<'c>,
    node: NodeView<'a>,
    args: Args<'a>,
    values: &'a [Vec<Value<'c>>],
}

impl<'c> Primitive<'_, 'c> {
    fn lifted(&self) -> Vec<Value<'c>> {
        if !self.node.inputs().any(|input| self.value_of(input.id()).is_complex()) {
            let results = self.c.call_many(self.args.op().name(), self.args_with(&[]));
            return results.into_iter().map(Value::Real).collect();
        }
        let name = self.args.op().family().strip_prefix("aten.").unwrap_or_default();
        let value = self.view(name).or_else(|| self.partwise(name)).or_else(|| self.arithmetic(name));
        vec![value.unwrap_or_else(|| Value::Real(self.c.unsupported(&format!("`{name}` of complex numbers"))))]
    }

    fn value_of(&self, id: NodeId) -> Value<'c> {
        self.values[id.index()][0]
    }

    /// A tensor or number argument. A number gets the result's dtype, unless that is bool.
    fn value(&self, name: &str) -> Value<'c> {
        match self.args.get(name) {
            Arg::Value(id) | Arg::Number(id) => self.value_of(*id),
            number => {
                let dtype = Some(self.dtype()).filter(|dtype| dtype.is_float()).unwrap_or(DType::F64);
                Value::Real(self.c.scalar(number.clone(), dtype))
            }
        }
    }

    /// An argument in the dtype in which the result is computed.
    fn operand(&self, name: &str) -> Value<'c> {
        self.value(name).to(self.dtype())
    }

    fn dtype(&self) -> DType {
        self.node.tensor().map_or(DType::F32, |result| result.dtype)
    }

    /// The arguments with `changes`. Any other operand stands for its real part.
    fn args_with(&self, changes: &[(&str, Arg)]) -> Vec<Arg> {
        let own = self.args.op().schema().parameters().iter().zip(self.args.values());
        let argument = |(parameter, arg): (&crate::ops::Parameter, &Arg)| {
            let change = changes.iter().find(|(name, _)| *name == parameter.name());
            change.map_or_else(|| arg.map_operands(&mut |id| self.value_of(id).real().id()), |(_, new)| new.clone())
        };
        own.map(argument).collect()
    }

    fn call_with(&self, changes: &[(&str, Arg)]) -> Term<'c> {
        self.c.call(self.args.op().name(), self.args_with(changes))
    }

    /// The view of the pairs, so that a write through it reaches them.
    fn view(&self, name: &str) -> Option<Value<'c>> {
        let rank = self.args.tensor("self").ok()?.rank();
        let axis = |name: &'static str| Some((name, self.args.axis(name, rank).ok().filter(|_| rank > 0)?.into()));
        let mut changes: Vec<(&str, Arg)> = match name {
            "view" | "expand" => vec![("size", [&self.node.tensor()?.shape[..], &[Dim::from(2)]].concat().into())],
            "permute" => {
                let axes = self.args.ints("dims").ok()?.into_iter().map(|axis| self.c.wrap(axis, rank));
                vec![("dims", axes.chain([rank as i64]).collect::<Vec<_>>().into())]
            }
            "slice" => vec![axis("dim")?],
            "diagonal" => vec![axis("dim1")?, axis("dim2")?],
            "unfold" => vec![axis("dimension")?],
            _ => return None,
        };
        changes.push(("self", self.value("self").pairs().into()));
        let viewed = self.call_with(&changes);
        let adds_last_dim = matches!(name, "diagonal" | "unfold");
        Some(Value::Pairs(if adds_last_dim { viewed.transpose(-1, -2) } else { viewed }))
    }

    fn partwise(&self, name: &str) -> Option<Value<'c>> {
        let (_, parameters) = PARTWISE.iter().find(|(known, _)| *known == name)?;
        let mut imaginary = |id| self.value_of(id).imag().id();
        let changes: Vec<_> =
            parameters.iter().map(|name| (*name, self.args.get(name).map_operands(&mut imaginary))).collect();
        Some(Value::Parts(Complex { re: self.call_with(&[]), im: self.call_with(&changes) }))
    }

    fn arithmetic(&self, name: &str) -> Option<Value<'c>> {
        let either_part = |test: &str| self.value("self").pairs().apply(test, args![]).apply("any.dim", args![-1]);
        Some(match name {
            "_to_copy" => self.operand("self"),
            "neg" => Value::Pairs(-self.value("self").pairs()),
            "add" | "sub" => {
                let is_scaled = self.args.get("alpha").as_f64() != Some(1.0);
                let other = self.operand("other");
                let other = if is_scaled { product(other, self.operand("alpha")) } else { other };
                Value::Pairs(self.operand("self").pairs().apply(&format!("{name}.Tensor"), args![other.pairs()]))
            }
            "mul" => product(self.operand("self"), self.operand("other")),
            "div" if !self.args.has("rounding_mode") => match self.operand("other") {
                Value::Real(divisor) => Value::Pairs(self.operand("self").pairs() / divisor.unsqueeze(-1)),
                divisor => Value::Parts(self.operand("self").parts().over(divisor.parts())),
            },
            "pow" => {
                let base = self.operand("self").parts();
                let shortcut = self.args.get("exponent").as_f64().and_then(|exponent| base.pow_by_shortcut(exponent));
                Value::Parts(shortcut.unwrap_or_else(|| base.pow(self.operand("exponent").parts())))
            }
            "mm" | "bmm" => self.bilinear("self", "mat2"),
            "convolution" => self.convolution(),
            "abs" => Value::Real(self.value("self").parts().abs()),
            "isnan" | "isinf" => Value::Real(either_part(name)),
            "eq" | "ne" => {
                let [a, b] = ["self", "other"].map(|name| self.value(name).parts());
                let equal = a.re.eq(b.re).and(a.im.eq(b.im));
                Value::Real(if name == "eq" { equal } else { equal.logical_not() })
            }
            _ => Value::Parts(function(name)?(self.operand("self").parts())),
        })
    }

    /// Four real products, with no bias.
    fn bilinear(&self, left: &str, right: &str) -> Value<'c> {
        let [a, b] = [left, right].map(|name| self.operand(name).parts());
        let times =
            |x: Term<'c>, y: Term<'c>| self.call_with(&[(left, x.into()), (right, y.into()), ("bias", Arg::None)]);
        Value::Parts(Complex { re: times(a.re, b.re) - times(a.im, b.im), im: times(a.re, b.im) + times(a.im, b.re) })
    }

    fn convolution(&self) -> Value<'c> {
        let unbiased = self.bilinear("input", "weight").parts();
        if !self.args.has("bias") {
            return Value::Parts(unbiased);
        }
        let bias = self.operand("bias").parts();
        let add = |sums: Term<'c>, bias: Term<'c>| sums + bias.along(1, sums.rank());
        Value::Parts(Complex { re: add(unbiased.re, bias.re), im: add(unbiased.im, bias.im) })
    }
}

fn product<'c>(a: Value<'c>, b: Value<'c>) -> Value<'c> {
    match (a, b) {
        (Value::Real(a), Value::Real(b)) => Value::Real(a * b),
        (Value::Real(factor), other) | (other, Value::Real(factor)) => {
            Value::Pairs(other.pairs() * factor.unsqueeze(-1))
        }
        _ => Value::Parts(a.parts().times(b.parts())),
    }
}
