use super::{Atom, Dim, Monomial, Operator};

fn gcd(a: i64, b: i64) -> i64 {
    if b == 0 { a.saturating_abs() } else { gcd(b, a.wrapping_rem(b)) }
}

impl Dim {
    /// Python's `//`.
    pub fn floor_div(&self, divisor: impl Into<Dim>) -> Dim {
        let divisor = divisor.into();
        let simplified = match (self.as_const(), divisor.as_const()) {
            (Some(a), Some(b)) => Operator::FloorDiv.apply(a, b).map(Dim::from),
            (None, Some(b)) if b > 0 => Some(self.floor_div_positive(b)),
            (_, Some(_)) => None,
            (_, None) if *self == divisor => Some(Dim::from(1)),
            (_, None) => self.exact_quotient(&divisor),
        };
        simplified.unwrap_or_else(|| Dim::atom(Atom::Binary(Operator::FloorDiv, self.clone(), divisor)))
    }

    /// The quotient rounded up.
    pub fn ceil_div(&self, divisor: impl Into<Dim>) -> Dim {
        let divisor = divisor.into();
        if divisor.bounds().low >= 0 {
            (self + &divisor - 1).floor_div(divisor)
        } else {
            (self * -1).floor_div(divisor) * -1
        }
    }

    /// Python's `%`.
    pub fn modulo(&self, divisor: impl Into<Dim>) -> Dim {
        let divisor = divisor.into();
        self - self.floor_div(&divisor) * divisor
    }

    fn floor_div_positive(&self, divisor: i64) -> Dim {
        let mut whole = Vec::new();
        let mut rest = Vec::new();
        for term in self.polynomial() {
            if term.factors.is_empty() || term.coefficient % divisor == 0 {
                whole.push(Monomial { coefficient: term.coefficient.div_euclid(divisor), ..term.clone() });
                rest.push(Monomial { coefficient: term.coefficient.rem_euclid(divisor), ..term.clone() });
            } else {
                rest.push(term.clone());
            }
        }
        let common = rest.iter().fold(divisor, |common, term| gcd(common, term.coefficient));
        rest.iter_mut().for_each(|term| term.coefficient /= common);
        Dim::from_terms(whole) + Dim::from_terms(rest).irreducible_quotient(divisor / common)
    }

    fn irreducible_quotient(self, divisor: i64) -> Dim {
        let bounds = self.bounds();
        if bounds.low.div_euclid(divisor) == bounds.high.div_euclid(divisor) {
            return bounds.low.div_euclid(divisor).into();
        }
        // (x // c + k) // d is (x + k*c) // (c*d), which keeps the sizes after a stack of strided layers short.
        if let Some(Monomial { factors, coefficient: 1 }) = self.polynomial().last()
            && let [inner @ Atom::Binary(Operator::FloorDiv, dividend, first)] = factors.as_slice()
            && let Some(first) = first.as_const().filter(|&first| first > 0)
            && let Some(offset) = (&self - Dim::atom(inner.clone())).as_const()
            && let Some(both) = first.checked_mul(divisor)
        {
            return (dividend + Dim::from(offset) * first).floor_div(both);
        }
        Dim::atom(Atom::Binary(Operator::FloorDiv, self, divisor.into()))
    }

    /// The quotient by a one-term divisor that divides every term.
    fn exact_quotient(&self, divisor: &Dim) -> Option<Dim> {
        let [divisor] = divisor.polynomial() else { return None };
        let divide = |term: &Monomial| {
            let mut factors = term.factors.clone();
            for factor in &divisor.factors {
                factors.remove(factors.iter().position(|candidate| candidate == factor)?);
            }
            let coefficient = term.coefficient.checked_div(divisor.coefficient)?;
            (term.coefficient % divisor.coefficient == 0).then_some(Monomial { factors, coefficient })
        };
        self.terms().iter().map(divide).collect::<Option<_>>().map(Dim::from_terms)
    }
}
