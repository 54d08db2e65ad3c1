//! Calls on complex tensors, as calls on real ones whose last dim holds the two parts.
//!
//! An op that means something of its own for complex numbers has a rule in `rules` or `spectral`. Any other is expanded
//! as if its operands were real, and `lift` does each primitive of that on pairs.

mod functions;
mod lift;
mod rules;
mod spectral;

pub(crate) use spectral::is_spectral;

use super::expansion::Expansion;
use super::term::Term;
use crate::{Arg, Builder, DType, NodeId, Op, Result, args};
use functions::Complex;

/// What PyTorch recorded of a result.
#[derive(Clone, Copy, Debug)]
pub struct ResultType {
    /// Whether it is complex.
    pub is_complex: bool,
    /// Its dtype, or that of its parts.
    pub dtype: DType,
}

/// A tensor, in the form in which it happens to be at hand.
#[derive(Clone, Copy)]
enum Value<'c> {
    Real(Term<'c>),
    Pairs(Term<'c>),
    Parts(Complex<'c>),
}

/// The call, and which of its operands are pairs.
#[derive(Clone, Copy)]
struct ComplexCall<'c> {
    c: &'c Expansion<'c>,
    pairs: &'c [NodeId],
    /// Of the first result.
    result: ResultType,
}

impl Builder {
    /// Adds the real calls that stand for a call whose operands `pairs` are complex.
    pub(crate) fn emit_complex(
        &mut self,
        op: &Op,
        args: &[Arg],
        pairs: &[NodeId],
        results: &[ResultType],
    ) -> Result<Vec<NodeId>> {
        self.expanding(op, args, |c| {
            let result = results.first().copied().unwrap_or(ResultType { is_complex: false, dtype: DType::F32 });
            let call = ComplexCall { c, pairs, result };
            let values = spectral::transform(call).map_or_else(|| rules::apply(call), |value| vec![value]);
            c.require(values.len() == results.len(), "the number of results is not the recorded one");
            values.into_iter().zip(results).map(|(value, wanted)| value.converted(*wanted).id()).collect()
        })
    }
}

impl<'c> ComplexCall<'c> {
    /// The op's name without namespace and overload.
    fn name(self) -> &'c str {
        self.c.op().family().strip_prefix("aten.").unwrap_or_default()
    }

    fn value_of(self, term: Term<'c>) -> Value<'c> {
        if self.pairs.contains(&term.id()) { Value::Pairs(term) } else { Value::Real(term) }
    }

    fn input(self) -> Value<'c> {
        self.value_of(self.c.input())
    }

    fn refuse(self) -> Vec<Value<'c>> {
        vec![Value::Real(self.c.unsupported("this op of complex numbers"))]
    }
}

impl<'c> Value<'c> {
    fn is_complex(self) -> bool {
        !matches!(self, Value::Real(_))
    }

    fn real(self) -> Term<'c> {
        match self {
            Value::Real(real) => real,
            Value::Pairs(pairs) => pairs.select(-1, 0),
            Value::Parts(Complex { re, im }) => re.expand(&re.c.broadcast(&re.shape(), &im.shape())),
        }
    }

    fn imag(self) -> Term<'c> {
        match self {
            Value::Real(real) => real.c.full(&real.shape(), 0, real.dtype()),
            Value::Pairs(pairs) => pairs.select(-1, 1),
            Value::Parts(Complex { re, im }) => im.expand(&re.c.broadcast(&re.shape(), &im.shape())),
        }
    }

    fn parts(self) -> Complex<'c> {
        Complex { re: self.real(), im: self.imag() }
    }

    fn pairs(self) -> Term<'c> {
        if let Value::Pairs(pairs) = self { pairs } else { self.parts().pairs() }
    }

    fn to(self, dtype: DType) -> Value<'c> {
        match self {
            Value::Real(real) => Value::Real(real.to(dtype)),
            _ if dtype == DType::Bool => Value::Real(self.parts().is_zero().logical_not()),
            Value::Pairs(pairs) => Value::Pairs(pairs.to(dtype)),
            Value::Parts(Complex { re, im }) => Value::Parts(Complex { re: re.to(dtype), im: im.to(dtype) }),
        }
    }

    fn conjugate(self) -> Value<'c> {
        if self.is_complex() { Value::Pairs(self.pairs().apply("depute.conjugate", args![])) } else { self }
    }

    /// As PyTorch converts: a real number gains a zero, and a complex one loses its imaginary part.
    fn converted(self, wanted: ResultType) -> Term<'c> {
        let value = self.to(wanted.dtype);
        if wanted.is_complex { value.pairs() } else { value.real() }
    }
}
