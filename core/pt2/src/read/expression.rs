//! Evaluates the Python expressions in which an archive states sizes: sympy's `repr`, range keys and guards.

use depute_ir::Dim;

use super::number::{Number, function_name};

/// Binary operators from the loosest to the tightest. Longer spellings come before their prefixes.
const LEVELS: [&[(&str, &str)]; 5] = [
    &[("or ", "or")],
    &[("and ", "and")],
    &[("==", "eq"), ("!=", "ne"), ("<=", "le"), (">=", "ge"), ("<", "lt"), (">", "gt")],
    &[("+", "add"), ("-", "sub")],
    &[("//", "floordiv"), ("/", "truediv"), ("*", "mul"), ("%", "mod")],
];
const COMPARISONS: usize = 2;
const DEEPEST: usize = 100;

/// The value of `text`, or `None` if it is malformed, inexact or names something that `lookup` does not know.
///
/// `lookup` gets a symbol's name, or a whole reference such as `L['x'].size()[0]`.
pub(super) fn evaluate(text: &str, lookup: &mut dyn FnMut(&str) -> Option<Dim>) -> Option<Number> {
    let mut parser = ExpressionParser { rest: text.trim(), lookup, depth: 0 };
    parser.level(0).filter(|_| parser.rest.is_empty())
}

struct ExpressionParser<'a> {
    rest: &'a str,
    lookup: &'a mut dyn FnMut(&str) -> Option<Dim>,
    depth: usize,
}

impl<'a> ExpressionParser<'a> {
    fn take(&mut self, length: usize) -> &'a str {
        let (token, rest) = self.rest.split_at(length);
        self.rest = rest.trim_start();
        token
    }

    fn eat(&mut self, token: &str) -> bool {
        self.rest.starts_with(token) && self.take(token.len()) == token
    }

    fn level(&mut self, level: usize) -> Option<Number> {
        let Some(operators) = LEVELS.get(level) else { return self.nested(Self::signed) };
        if level == COMPARISONS && self.eat("not ") {
            return Number::apply("not", &[self.nested(|parser| parser.level(level))?]);
        }
        let mut left = self.level(level + 1)?;
        let mut chain = Vec::new();
        while let Some((_, function)) = operators.iter().find(|(token, _)| self.eat(token)) {
            let right = self.level(level + 1)?;
            left = Number::apply(function, &[left, right.clone()])?;
            // Python reads `a < b < c` as `a < b and b < c`.
            if level == COMPARISONS {
                chain.push(std::mem::replace(&mut left, right));
            }
        }
        if chain.is_empty() { Some(left) } else { Number::apply("and", &chain) }
    }

    fn nested(&mut self, parse: impl FnOnce(&mut Self) -> Option<Number>) -> Option<Number> {
        self.depth += 1;
        let value = if self.depth <= DEEPEST { parse(self) } else { None };
        self.depth -= 1;
        value
    }

    fn signed(&mut self) -> Option<Number> {
        if self.eat("-") {
            return Number::apply("neg", &[self.nested(Self::signed)?]);
        }
        let base = self.atom()?;
        if self.eat("**") { Number::apply("pow", &[base, self.nested(Self::signed)?]) } else { Some(base) }
    }

    fn atom(&mut self) -> Option<Number> {
        if self.eat("(") {
            return self.level(0).filter(|_| self.eat(")"));
        }
        if self.rest.starts_with("L[") {
            let reference = self.take(reference_length(self.rest));
            return (self.lookup)(reference).map(Number::Int);
        }
        let word = self
            .take(self.rest.find(|c: char| !c.is_alphanumeric() && c != '_' && c != '.').unwrap_or(self.rest.len()));
        match word {
            _ if word.starts_with(|first: char| first.is_ascii_digit()) => word
                .parse::<i64>()
                .map(|value| Number::Int(value.into()))
                .ok()
                .or_else(|| Number::from_float(word.parse().ok()?)),
            "True" | "true" | "False" | "false" => Some(Number::Bool(i64::from(word.ends_with("rue")).into())),
            "Symbol" | "Float" => {
                let literal = self.take(self.rest.find(')')? + 1).split('\'').nth(1)?;
                if word == "Float" {
                    Number::from_float(literal.parse().ok()?)
                } else {
                    (self.lookup)(literal).map(Number::Int)
                }
            }
            _ if self.eat("(") => {
                let mut operands = vec![self.level(0)?];
                while self.eat(",") {
                    operands.push(self.level(0)?);
                }
                Number::apply(&function_name(word), &operands).filter(|_| self.eat(")"))
            }
            _ => (self.lookup)(word).map(Number::Int),
        }
    }
}

/// The length of a chain of subscripts, attributes and calls such as `L['x'].size()[0]`.
fn reference_length(text: &str) -> usize {
    let mut depth = 0;
    let ends = |character: char| {
        depth += i32::from("[(".contains(character)) - i32::from("])".contains(character));
        depth < 0 || depth == 0 && !(character.is_alphanumeric() || "_.])".contains(character))
    };
    text.find(ends).unwrap_or(text.len())
}

#[cfg(test)]
mod tests {
    use depute_ir::{Sizes, Symbol};

    use super::*;

    fn value(text: &str, n: i64) -> Option<i64> {
        let symbol = Symbol::new("n", 0, i64::MAX);
        let mut sizes = Sizes::new();
        sizes.bind(&symbol, n);
        let number =
            evaluate(text, &mut |name| ["n", "L['x'].size()[0]"].contains(&name).then(|| symbol.clone().into()))?;
        sizes.eval(number.as_dim()?).ok()
    }

    #[test]
    fn agrees_with_python() {
        assert_eq!(
            value("Add(FloorDiv(Add(Symbol('n', positive=True), Integer(-1)), Integer(2)), Integer(1))", 9),
            Some(5)
        );
        assert_eq!(value("TruncToInt(Mul(Float('1.5', precision=53), ToFloat(Symbol('n'))))", 7), Some(10));
        assert_eq!(value("math.ceil(n / 3) * 2**3 - -n % 4", 7), Some(23));
        assert_eq!(value("(L['x'].size()[0] % 8) == 0 and not n > 20", 16), Some(1));
        assert_eq!(value("2 <= n <= 5", 6), Some(0));
    }

    #[test]
    fn declines_what_integers_cannot_reproduce() {
        // In doubles 90 * 0.7 is just under 63.
        assert_eq!(value("math.trunc(n * 0.7)", 90), None);
        assert_eq!(value("math.trunc(n / 3 * 3)", 7), None);
        assert_eq!(value(&"(".repeat(100_000), 1), None);
    }
}
