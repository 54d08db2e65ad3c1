//! Sizes: canonical integer polynomials over symbols, floor divisions, minima and maxima.
//!
//! A condition on sizes is a `Dim` too, one that is 1 when it holds and 0 otherwise.

mod bounds;
mod display;
mod division;
mod form;
mod symbol;

use std::borrow::Cow;
use std::sync::Arc;

pub use form::Form;
pub use symbol::{Sizes, Symbol};

/// An integer that may depend on [`Symbol`]s. Equal polynomials compare equal.
#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Dim(Repr);

#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Repr {
    Const(i64),
    /// Sorted by factors, with no zero coefficient and at least one factor somewhere.
    Polynomial(Arc<[Monomial]>),
}

#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
struct Monomial {
    factors: Vec<Atom>,
    coefficient: i64,
}

#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Atom {
    Symbol(Symbol),
    Binary(Operator, Dim, Dim),
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Operator {
    FloorDiv,
    Min,
    Max,
}

impl Operator {
    fn apply(self, a: i64, b: i64) -> Option<i64> {
        match self {
            Operator::FloorDiv => Some(a.checked_div(b)? - i64::from(a % b != 0 && (a < 0) != (b < 0))),
            Operator::Min => Some(a.min(b)),
            Operator::Max => Some(a.max(b)),
        }
    }
}

impl Dim {
    /// The [`complexity`](Self::complexity) past which parsers refuse a size, since products of sums grow
    /// exponentially.
    #[doc(hidden)]
    pub const MOST_COMPLEX: usize = 2000;

    /// The number of terms and factors, those inside divisions, minima and maxima included.
    #[doc(hidden)]
    pub fn complexity(&self) -> usize {
        let atom = |atom: &Atom| match atom {
            Atom::Symbol(_) => 1,
            Atom::Binary(_, a, b) => 8 + a.complexity() + b.complexity(),
        };
        self.polynomial().iter().map(|term| 1 + term.factors.iter().map(atom).sum::<usize>()).sum()
    }

    /// The value, if it depends on no symbol.
    pub fn as_const(&self) -> Option<i64> {
        match self.0 {
            Repr::Const(value) => Some(value),
            Repr::Polynomial(_) => None,
        }
    }

    /// The smaller of the two.
    pub fn at_most(&self, other: impl Into<Dim>) -> Dim {
        self.extreme(other.into(), Operator::Min)
    }

    /// The larger of the two.
    pub fn at_least(&self, other: impl Into<Dim>) -> Dim {
        self.extreme(other.into(), Operator::Max)
    }

    /// 1 if `self < other`, else 0.
    pub fn less_than(&self, other: impl Into<Dim>) -> Dim {
        (other.into() - self).at_least(0).at_most(1)
    }

    /// 1 if the two are equal, else 0.
    pub fn equals(&self, other: impl Into<Dim>) -> Dim {
        let other = other.into();
        Dim::from(1) - self.less_than(&other) - other.less_than(self)
    }

    /// The product of some dims; 1 for none.
    pub fn product<'a>(dims: impl IntoIterator<Item = &'a Dim>) -> Dim {
        dims.into_iter().fold(Dim::from(1), |product, dim| product * dim)
    }

    fn extreme(&self, other: Dim, kind: Operator) -> Dim {
        let wants_min = kind == Operator::Min;
        if self.surely_at_most(&other) {
            if wants_min { self.clone() } else { other }
        } else if other.surely_at_most(self) {
            if wants_min { other } else { self.clone() }
        } else if *self <= other {
            Dim::atom(Atom::Binary(kind, self.clone(), other))
        } else {
            Dim::atom(Atom::Binary(kind, other, self.clone()))
        }
    }

    fn atom(atom: Atom) -> Dim {
        Dim(Repr::Polynomial(Arc::new([Monomial { factors: vec![atom], coefficient: 1 }])))
    }

    /// The terms of a symbolic dim; none for a constant.
    fn polynomial(&self) -> &[Monomial] {
        match &self.0 {
            Repr::Const(_) => &[],
            Repr::Polynomial(terms) => terms,
        }
    }

    fn terms(&self) -> Cow<'_, [Monomial]> {
        match &self.0 {
            Repr::Const(value) => Cow::Owned(vec![Monomial { factors: Vec::new(), coefficient: *value }]),
            Repr::Polynomial(terms) => Cow::Borrowed(terms),
        }
    }

    fn from_terms(mut terms: Vec<Monomial>) -> Dim {
        terms.sort_by(|a, b| a.factors.cmp(&b.factors));
        terms.dedup_by(|next, kept| {
            let alike = next.factors == kept.factors;
            if alike {
                kept.coefficient = kept.coefficient.saturating_add(next.coefficient);
            }
            alike
        });
        terms.retain(|term| term.coefficient != 0);
        match terms.as_slice() {
            [] => Dim::from(0),
            [only] if only.factors.is_empty() => Dim::from(only.coefficient),
            _ => Dim(Repr::Polynomial(terms.into())),
        }
    }

    // Arithmetic saturates, so an absurd size stays absurd and is refused where memory is counted.
    fn plus(&self, other: &Dim) -> Dim {
        match (&self.0, &other.0) {
            (Repr::Const(a), Repr::Const(b)) => a.saturating_add(*b).into(),
            (Repr::Const(0), _) => other.clone(),
            (_, Repr::Const(0)) => self.clone(),
            _ => Dim::from_terms([&*self.terms(), &*other.terms()].concat()),
        }
    }

    fn minus(&self, other: &Dim) -> Dim {
        self.plus(&other.times(&Dim::from(-1)))
    }

    fn times(&self, other: &Dim) -> Dim {
        match (&self.0, &other.0) {
            (Repr::Const(a), Repr::Const(b)) => a.saturating_mul(*b).into(),
            (Repr::Const(1), _) => other.clone(),
            (_, Repr::Const(1)) => self.clone(),
            _ => {
                let left = self.terms();
                let right = other.terms();
                let pairs = left.iter().flat_map(|a| right.iter().map(move |b| (a, b)));
                let products = pairs.map(|(a, b)| {
                    let mut factors = [a.factors.as_slice(), b.factors.as_slice()].concat();
                    factors.sort();
                    Monomial { factors, coefficient: a.coefficient.saturating_mul(b.coefficient) }
                });
                Dim::from_terms(products.collect())
            }
        }
    }
}

macro_rules! arithmetic {
    ($($operator:ident $method:ident $implementation:ident),*) => {$(
        impl<T: Into<Dim>> std::ops::$operator<T> for Dim {
            type Output = Dim;
            fn $method(self, other: T) -> Dim {
                self.$implementation(&other.into())
            }
        }
        impl<T: Into<Dim>> std::ops::$operator<T> for &Dim {
            type Output = Dim;
            fn $method(self, other: T) -> Dim {
                self.$implementation(&other.into())
            }
        }
    )*};
}
arithmetic!(Add add plus, Sub sub minus, Mul mul times);

impl From<i64> for Dim {
    fn from(value: i64) -> Dim {
        Dim(Repr::Const(value))
    }
}

impl From<i32> for Dim {
    fn from(value: i32) -> Dim {
        i64::from(value).into()
    }
}

impl From<usize> for Dim {
    fn from(value: usize) -> Dim {
        i64::try_from(value).unwrap_or(i64::MAX).into()
    }
}

impl From<&Dim> for Dim {
    fn from(dim: &Dim) -> Dim {
        dim.clone()
    }
}

impl From<Symbol> for Dim {
    fn from(symbol: Symbol) -> Dim {
        Dim::atom(Atom::Symbol(symbol))
    }
}

impl PartialEq<i64> for Dim {
    fn eq(&self, other: &i64) -> bool {
        self.as_const() == Some(*other)
    }
}
