//! Arguments, types and sizes of the text form.

use super::parse::TextParser;
use crate::{Arg, DType, Dim, Result, Symbol, TensorType, Val};

impl Dim {
    /// Reads a dim as it is printed, over the given symbols.
    pub fn parse(text: &str, symbols: &[Symbol]) -> Result<Dim> {
        let mut parser = TextParser::new(text, symbols);
        let dim = parser.dim()?;
        parser.lexer.expect_end()?;
        Ok(dim)
    }
}

impl TextParser<'_> {
    pub fn list<T>(&mut self, open: &str, close: &str, mut item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        self.lexer.expect(open)?;
        self.lexer.descend()?;
        let mut items = Vec::new();
        while !self.lexer.eat(close) {
            items.push(item(self)?);
            if !self.lexer.sees(close) {
                self.lexer.expect(",")?;
            }
        }
        self.lexer.ascend();
        Ok(items)
    }

    pub fn arg(&mut self) -> Result<Arg> {
        let word = self.lexer.peek_word();
        let keyword = match word {
            "None" => Some(Arg::None),
            "True" | "False" => Some(Arg::Bool(word == "True")),
            _ => DType::from_name(word).map(Arg::DType),
        };
        if let Some(arg) = keyword {
            self.lexer.word()?;
            Ok(arg)
        } else if self.lexer.sees("%") {
            self.operand().map(Arg::Value)
        } else if self.lexer.sees("\"") {
            Ok(self.lexer.string()?.as_str().into())
        } else if self.lexer.sees("[") {
            self.list("[", "]", Self::arg).map(Arg::List)
        } else if self.lexer.eat("number") {
            self.lexer.expect("(")?;
            let operand = self.operand()?;
            self.lexer.expect(")").map(|()| Arg::Number(operand))
        } else if self.lexer.eat("{") {
            let body = self.graph()?;
            self.lexer.expect("}").map(|()| body.into())
        } else if self.lexer.peek_literal().parse::<i64>().is_err()
            && let Some(value) = self.lexer.literal()
        {
            Ok(Arg::Float(value))
        } else {
            self.dim().map(Arg::Int)
        }
    }

    pub fn val(&mut self) -> Result<Val> {
        if self.lexer.sees("(") {
            Ok(Val::Tuple(self.list("(", ")", Self::tensor_type)?.into()))
        } else if self.lexer.eat("size") {
            self.factor().map(Val::Size)
        } else {
            self.tensor_type().map(Val::Tensor)
        }
    }

    fn tensor_type(&mut self) -> Result<TensorType> {
        let dtype = DType::from_name(self.lexer.peek_word()).ok_or_else(|| self.lexer.expected("a dtype"))?;
        self.lexer.word()?;
        Ok(TensorType::new(dtype, self.list("[", "]", Self::dim)?).with_grad(self.lexer.eat("grad")))
    }

    pub fn known_symbol(&mut self) -> Result<Symbol> {
        let name = self.lexer.word()?;
        self.symbols.get(name).cloned().ok_or_else(|| self.lexer.error(format!("the size {name} is not declared")))
    }

    pub fn dim(&mut self) -> Result<Dim> {
        let mut sum = self.product()?;
        loop {
            if self.lexer.eat("+") {
                sum = sum + self.product()?;
            } else if self.lexer.eat("-") {
                sum = sum - self.product()?;
            } else {
                return Ok(sum);
            }
        }
    }

    fn product(&mut self) -> Result<Dim> {
        let mut product = self.factor()?;
        loop {
            if self.lexer.eat("*") {
                product = product * self.factor()?;
            } else if self.lexer.eat("//") {
                product = product.floor_div(self.factor()?);
            } else {
                return Ok(product);
            }
            if product.complexity() > Dim::MOST_COMPLEX {
                return Err(self.lexer.error("a size is too complex"));
            }
        }
    }

    fn factor(&mut self) -> Result<Dim> {
        if let Ok(value) = self.lexer.integer::<i64>() {
            return Ok(value.into());
        }
        let sign = if self.lexer.eat("-") { -1 } else { 1 };
        let function = ["min", "max"].into_iter().find(|name| self.lexer.eat(name));
        if function.is_none() && !self.lexer.sees("(") {
            return Ok(Dim::from(self.known_symbol()?) * sign);
        }
        let value = match (function, self.list("(", ")", Self::dim)?.as_slice()) {
            (None, [inner]) => inner.clone(),
            (Some("min"), [a, b]) => a.at_most(b),
            (Some("max"), [a, b]) => a.at_least(b),
            _ => return Err(self.lexer.error("a size is malformed")),
        };
        Ok(value * sign)
    }
}
