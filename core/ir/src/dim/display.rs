use std::fmt;

use super::{Atom, Dim, Operator};

/// Prints a Python expression, which the text form reads back.
impl fmt::Display for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(value) = self.as_const() {
            return write!(f, "{value}");
        }
        let terms = self.polynomial();
        let (constant, symbolic) = terms.split_at(usize::from(terms[0].factors.is_empty()));
        for (position, term) in symbolic.iter().chain(constant).enumerate() {
            f.write_str(match (position, term.coefficient < 0) {
                (0, false) => "",
                (0, true) => "-",
                (_, false) => " + ",
                (_, true) => " - ",
            })?;
            let magnitude = term.coefficient.unsigned_abs();
            let mut parts: Vec<String> = term.factors.iter().map(Atom::to_string).collect();
            if magnitude != 1 || parts.is_empty() {
                parts.insert(0, magnitude.to_string());
            }
            f.write_str(&parts.join("*"))?;
        }
        Ok(())
    }
}

impl fmt::Debug for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl fmt::Display for Atom {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let operand = |dim: &Dim| match (dim.as_const(), dim.as_symbol()) {
            (None, None) => format!("({dim})"),
            _ => dim.to_string(),
        };
        match self {
            Atom::Symbol(symbol) => write!(f, "{symbol}"),
            Atom::Binary(Operator::FloorDiv, a, b) => write!(f, "({}//{})", operand(a), operand(b)),
            Atom::Binary(Operator::Min, a, b) => write!(f, "min({a}, {b})"),
            Atom::Binary(Operator::Max, a, b) => write!(f, "max({a}, {b})"),
        }
    }
}
