//! Sizes are folded into arguments here, and computed by nodes in PyTorch.

use std::cell::Cell;
use std::collections::BTreeMap;

use depute_ir::{Dim, Form, Graph, Program, Symbol};
use hashbrown::HashMap;

use super::graph::GraphWriter;
use crate::Result;
use crate::error::unsupported;
use crate::schema::{Argument, NamedArgument, RangeConstraint, SymValue};

/// PyTorch tells the sizes of inputs (`s0`) from those that depend on data (`u0`) by their names.
pub(super) struct SymbolNames {
    names: HashMap<Symbol, String>,
    next: Cell<usize>,
}

impl SymbolNames {
    pub fn of(program: &Program) -> Self {
        let letter = |symbol: &Symbol| if program.graph().free_symbols().contains(symbol) { 's' } else { 'u' };
        let names: HashMap<_, _> = program
            .symbols()
            .iter()
            .enumerate()
            .map(|(number, symbol)| (symbol.clone(), format!("{}{number}", letter(symbol))))
            .collect();
        SymbolNames { next: Cell::new(names.len()), names }
    }

    pub fn fresh_number(&self) -> usize {
        self.next.replace(self.next.get() + 1)
    }

    pub fn ranges(&self) -> BTreeMap<String, RangeConstraint> {
        let bound = |value: i64| (value != i64::MIN && value != i64::MAX).then(|| value.into());
        let range = |symbol: &Symbol| RangeConstraint {
            min_val: bound(*symbol.range().start()),
            max_val: bound(*symbol.range().end()),
        };
        self.names.iter().map(|(symbol, name)| (name.clone(), range(symbol))).collect()
    }

    pub fn value(&self, dim: &Dim) -> SymValue {
        if let Some(value) = dim.as_const() {
            return SymValue::AsInt(value);
        }
        let mut depends_on_data = false;
        dim.for_each_symbol(&mut |symbol| depends_on_data |= self.names[symbol].starts_with('u'));
        let hint = (!depends_on_data).then(|| Box::new(SymValue::AsInt(dim.typical() as i64)));
        SymValue::AsExpr { expr_str: self.sympy(dim), hint }
    }

    fn sympy(&self, dim: &Dim) -> String {
        match (dim.form(), operation(dim)) {
            (_, Some((function, _, a, b))) => format!("{function}({}, {})", self.sympy(&a), self.sympy(&b)),
            (Form::Symbol(symbol), _) if self.names[&symbol].starts_with('s') => {
                format!("Symbol('{}', positive=True, integer=True)", self.names[&symbol])
            }
            (Form::Symbol(symbol), _) => format!("Symbol('{}', integer=True)", self.names[&symbol]),
            _ => format!("Integer({dim})"),
        }
    }
}

/// A dim's outermost operation as sympy and as a node's target name it, with its operands.
fn operation(dim: &Dim) -> Option<(&'static str, &'static str, Dim, Dim)> {
    Some(match dim.form() {
        Form::Sum(a, b) => ("Add", "_operator.add", a, b),
        Form::Product(a, b) => ("Mul", "_operator.mul", a, b),
        Form::FloorDiv(a, b) => ("FloorDiv", "_operator.floordiv", a, b),
        Form::Min(a, b) => ("Min", "torch.sym_min", a, b),
        Form::Max(a, b) => ("Max", "torch.sym_max", a, b),
        Form::Const(_) | Form::Symbol(_) => return None,
    })
}

pub(super) fn positional<const N: usize>(inputs: [(&str, Argument); N]) -> Vec<NamedArgument> {
    inputs.into_iter().map(|(name, arg)| NamedArgument { name: name.to_owned(), arg, kind: Some(1) }).collect()
}

/// A guard's rule with `x.size(0)` spelled `L['x'].size()[0]` again.
pub(super) fn guard_code(rule: &str, graph: &Graph) -> String {
    let mut code = String::new();
    let mut rest = rule;
    while let Some(start) = rest.find(|character: char| character.is_alphabetic() || character == '_') {
        let end = rest[start..]
            .find(|character: char| !character.is_alphanumeric() && character != '_')
            .map_or(rest.len(), |length| start + length);
        let word = &rest[start..end];
        let after = &rest[end..];
        let (reference, after) = match after.strip_prefix(".size(").and_then(|call| call.split_once(')')) {
            _ if !graph.inputs().any(|input| *input.name == *word) => (word.to_owned(), after),
            Some((axis, after)) => (format!("L['{word}'].size()[{axis}]"), after),
            None => (format!("L['{word}']"), after),
        };
        code.extend([&rest[..start], &reference]);
        rest = after;
    }
    code + rest
}

impl GraphWriter<'_> {
    /// Records that the value `name` is `size`.
    pub fn declare_size(&mut self, name: String, size: &Dim) -> Argument {
        self.json.sym_int_values.insert(name.clone(), self.symbols.value(size));
        let argument = Argument::AsSymInt(Box::new(Argument::AsName(name)));
        self.sizes.insert(size.clone(), argument.clone());
        argument
    }

    /// The value of a size, with the nodes that compute it added if they are not there yet.
    pub fn size(&mut self, size: &Dim) -> Result<Argument> {
        if let Some(known) = size.as_const().map(Argument::AsInt).or_else(|| self.sizes.get(size).cloned()) {
            return Ok(known);
        }
        if let Some((_, target, a, b)) = operation(size) {
            let inputs = positional([("a", self.size(&a)?), ("b", self.size(&b)?)]);
            return Ok(self.compute(target, inputs, size));
        }
        let carrier = size.as_symbol().and_then(|symbol| self.carriers.get(symbol)).cloned();
        let (tensor, axis, carried) = carrier
            .ok_or_else(|| unsupported!("a control-flow body uses the size {size}, which none of its tensors has"))?;
        let inputs = positional([("self", Argument::AsTensor(tensor)), ("dim", Argument::AsInt(axis as i64))]);
        let mut value = self.compute("torch.ops.aten.sym_size.int", inputs, &carried);
        let (_, scale, offset) =
            carried.as_linear().ok_or_else(|| unsupported!("the size {carried} cannot be solved"))?;
        for (target, operand, neutral, result) in
            [("_operator.sub", offset, 0, size * scale), ("_operator.floordiv", scale, 1, size.clone())]
        {
            if operand != neutral {
                value = self.compute(target, positional([("a", value), ("b", Argument::AsInt(operand))]), &result);
            }
        }
        Ok(value)
    }

    /// Whether a size is not zero, as a Python bool.
    pub fn condition(&mut self, size: &Dim) -> Result<Argument> {
        let name = self.fresh_name("holds");
        let inputs = positional([("a", self.size(size)?), ("b", Argument::AsInt(0))]);
        let expr_str = format!("Unequality({}, Integer(0))", self.symbols.sympy(size));
        self.json.sym_bool_values.insert(name.clone(), SymValue::AsExpr { expr_str, hint: None });
        let output = Argument::AsSymBool(Box::new(Argument::AsName(name.clone())));
        self.push(name, "_operator.ne", inputs, vec![output.clone()]);
        Ok(output)
    }

    fn compute(&mut self, target: &str, inputs: Vec<NamedArgument>, result: &Dim) -> Argument {
        let name = self.fresh_name("size");
        let output = self.declare_size(name.clone(), result);
        self.push(name, target, inputs, vec![output.clone()]);
        output
    }
}
