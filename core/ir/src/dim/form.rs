use super::{Atom, Dim, Monomial, Operator, Symbol};

/// The outermost operation of a [`Dim`], for code that writes sizes in another language.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the names say it all")]
pub enum Form {
    Const(i64),
    Symbol(Symbol),
    Sum(Dim, Dim),
    Product(Dim, Dim),
    FloorDiv(Dim, Dim),
    Min(Dim, Dim),
    Max(Dim, Dim),
}

impl Dim {
    /// Takes the dim apart by one level.
    #[doc(hidden)]
    pub fn form(&self) -> Form {
        match self.polynomial() {
            [] => Form::Const(self.as_const().unwrap_or_default()),
            [Monomial { factors, coefficient }] => match (&factors[0], &factors[1..], *coefficient) {
                (Atom::Symbol(symbol), [], 1) => Form::Symbol(symbol.clone()),
                (Atom::Binary(Operator::FloorDiv, a, b), [], 1) => Form::FloorDiv(a.clone(), b.clone()),
                (Atom::Binary(Operator::Min, a, b), [], 1) => Form::Min(a.clone(), b.clone()),
                (Atom::Binary(Operator::Max, a, b), [], 1) => Form::Max(a.clone(), b.clone()),
                (first, rest, coefficient) => Form::Product(
                    Dim::atom(first.clone()),
                    Dim::from_terms(vec![Monomial { factors: rest.to_vec(), coefficient }]),
                ),
            },
            [first, rest @ ..] => Form::Sum(Dim::from_terms(rest.to_vec()), Dim::from_terms(vec![first.clone()])),
        }
    }
}
