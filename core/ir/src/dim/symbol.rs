use std::fmt;
use std::sync::Arc;

use super::{Atom, Dim};

/// A size that is known only at run time. It carries its range, so that a [`Dim`] simplifies with no context.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Symbol(Arc<Declaration>);

#[derive(Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
struct Declaration {
    name: String,
    min: i64,
    max: i64,
}

impl Symbol {
    /// A symbol that lies in `min..=max`. `i64::MIN` and `i64::MAX` stand for no bound.
    pub fn new(name: impl Into<String>, min: i64, max: i64) -> Self {
        Symbol(Arc::new(Declaration { name: name.into(), min, max }))
    }

    /// The name, unique within a program.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The values that the symbol may take.
    pub fn range(&self) -> std::ops::RangeInclusive<i64> {
        self.0.min..=self.0.max
    }
}

impl fmt::Display for Symbol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// Values for symbols.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Sizes(Vec<(Symbol, i64)>);

impl Sizes {
    /// No values.
    pub fn new() -> Self {
        Self::default()
    }

    /// Gives `symbol` a value, in place of any earlier one.
    pub fn bind(&mut self, symbol: &Symbol, value: i64) {
        match self.0.iter_mut().find(|(bound, _)| bound == symbol) {
            Some(entry) => entry.1 = value,
            None => self.0.push((symbol.clone(), value)),
        }
    }

    /// The value of `symbol`, if it has one.
    pub fn get(&self, symbol: &Symbol) -> Option<i64> {
        self.0.iter().find(|(bound, _)| bound == symbol).map(|(_, value)| *value)
    }

    /// Forgets every value.
    pub fn clear(&mut self) {
        self.0.clear();
    }

    /// The value of `dim`. Fails if one of its symbols has none, on overflow and on division by zero.
    pub fn eval(&self, dim: &Dim) -> crate::Result<i64> {
        dim.eval_with(&|symbol| self.get(symbol))
            .ok_or_else(|| crate::error::invalid!("the size {dim} has no value for {self}"))
    }

    /// The value of `dim` as a count, which cannot be negative.
    pub fn count(&self, dim: &Dim) -> crate::Result<usize> {
        let value = self.eval(dim)?;
        usize::try_from(value).map_err(|_| crate::error::invalid!("the size {dim} is {value} for {self}"))
    }

    /// The values of all the dims of a shape.
    pub fn shape(&self, shape: &[Dim]) -> crate::Result<Vec<usize>> {
        shape.iter().map(|dim| self.count(dim)).collect()
    }
}

impl fmt::Display for Sizes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let bindings: Vec<String> = self.0.iter().map(|(symbol, value)| format!("{symbol} = {value}")).collect();
        write!(f, "{{{}}}", bindings.join(", "))
    }
}

impl Dim {
    /// Calls `visit` on every occurrence of a symbol.
    pub fn for_each_symbol(&self, visit: &mut dyn FnMut(&Symbol)) {
        for atom in self.polynomial().iter().flat_map(|term| &term.factors) {
            match atom {
                Atom::Symbol(symbol) => visit(symbol),
                Atom::Binary(_, left, right) => {
                    left.for_each_symbol(visit);
                    right.for_each_symbol(visit);
                }
            }
        }
    }

    /// The symbol, if this is nothing but one.
    pub fn as_symbol(&self) -> Option<&Symbol> {
        self.as_linear().filter(|&(_, scale, offset)| (scale, offset) == (1, 0)).map(|(symbol, ..)| symbol)
    }

    /// `(s, a, b)` if this is `a*s + b`, the form from which an input's size gives a symbol its value.
    pub fn as_linear(&self) -> Option<(&Symbol, i64, i64)> {
        let (term, offset) = match self.polynomial() {
            [term] => (term, 0),
            [constant, term] if constant.factors.is_empty() => (term, constant.coefficient),
            _ => return None,
        };
        match term.factors.as_slice() {
            [Atom::Symbol(symbol)] => Some((symbol, term.coefficient, offset)),
            _ => None,
        }
    }

    /// A value to plan with when only magnitudes matter: every symbol is taken as 32, or as near as its range allows.
    pub fn typical(&self) -> u64 {
        let typical = |symbol: &Symbol| Some(32.max(*symbol.range().start()).min(*symbol.range().end()));
        self.eval_with(&typical).map_or(0, |value| value.max(0) as u64)
    }

    fn eval_with(&self, value_of: &dyn Fn(&Symbol) -> Option<i64>) -> Option<i64> {
        if let Some(value) = self.as_const() {
            return Some(value);
        }
        self.polynomial().iter().try_fold(0i64, |sum, term| {
            let product = term.factors.iter().try_fold(term.coefficient, |product, atom| {
                product.checked_mul(match atom {
                    Atom::Symbol(symbol) => value_of(symbol)?,
                    Atom::Binary(kind, a, b) => kind.apply(a.eval_with(value_of)?, b.eval_with(value_of)?)?,
                })
            });
            sum.checked_add(product?)
        })
    }
}
