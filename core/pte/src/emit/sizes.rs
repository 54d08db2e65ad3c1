//! Sizes that vary: their upper bounds, and the instructions that compute and check them.

use depute_ir::{Dim, Form, NodeView, Symbol, TensorType};
use hashbrown::HashMap;

use super::Emitter;
use super::values::Value;
use crate::{Error, Result};

#[derive(Default)]
pub struct KnownSizes {
    /// Those that every path to the next instruction has computed.
    pub computed: HashMap<Dim, Value>,
    /// For symbols that depend on data, what their ops imply.
    bounds: HashMap<Symbol, i64>,
}

impl KnownSizes {
    pub fn limit(&mut self, symbol: &Symbol, most: i64) {
        self.bounds.insert(symbol.clone(), most);
    }

    pub fn upper_bound(&self, size: &Dim, node: NodeView<'_>) -> Result<i64> {
        let bound = if self.bounds.is_empty() { size.upper_bound() } else { self.narrowed(size).upper_bound() };
        let unbounded = || Error::Unbounded { place: node.describe(), size: size.to_string() };
        bound.map(|bound| bound.max(0)).ok_or_else(unbounded)
    }

    fn narrowed(&self, size: &Dim) -> Dim {
        match size.form() {
            Form::Const(value) => value.into(),
            Form::Symbol(symbol) => {
                let (least, most) = symbol.range().into_inner();
                let most = self.bounds.get(&symbol).map_or(most, |implied| most.min(*implied));
                Symbol::new(symbol.name(), least.min(most), most).into()
            }
            Form::Sum(a, b) => self.narrowed(&a) + self.narrowed(&b),
            Form::Product(a, b) => self.narrowed(&a) * self.narrowed(&b),
            Form::FloorDiv(a, b) => self.narrowed(&a).floor_div(self.narrowed(&b)),
            Form::Min(a, b) => self.narrowed(&a).at_most(self.narrowed(&b)),
            Form::Max(a, b) => self.narrowed(&a).at_least(self.narrowed(&b)),
        }
    }
}

impl Emitter<'_> {
    pub(super) fn size(&mut self, size: &Dim) -> Result<Value> {
        if let Some(value) = self.sizes.computed.get(size) {
            return Ok(*value);
        }
        let (operation, a, b) = match size.form() {
            Form::Const(value) => return Ok(self.values.int(value)),
            Form::Symbol(symbol) => return Err(Error::Unsupported(format!("the size {symbol}, which no tensor has"))),
            Form::Sum(a, b) => ("add", a, b),
            Form::Product(a, b) => ("mul", a, b),
            Form::FloorDiv(a, b) => ("floordiv", a, b),
            Form::Min(a, b) => ("sym_min", a, b),
            Form::Max(a, b) => ("sym_max", a, b),
        };
        let operands = [self.size(&a)?, self.size(&b)?];
        let value = self.arithmetic(operation, operands);
        self.sizes.computed.insert(size.clone(), value);
        Ok(value)
    }

    pub(super) fn arithmetic(&mut self, operation: &str, [a, b]: [Value; 2]) -> Value {
        let result = self.values.variable();
        self.kernel(&format!("executorch_prim::{operation}.Scalar"), vec![a, b, result]);
        result
    }

    pub(super) fn shape(&mut self, shape: &[Dim]) -> Result<Value> {
        let sizes = shape.iter().map(|size| self.size(size)).collect::<Result<_>>()?;
        Ok(self.values.int_list(sizes))
    }

    pub(super) fn measure(&mut self, tensor: Value, axis: usize) -> Value {
        let axis = self.values.int(axis as i64);
        let size = self.values.variable();
        self.kernel("aten::sym_size.int", vec![tensor, axis, size]);
        size
    }

    /// Gives a value to each symbol that has none yet and that one of the tensor's sizes is a linear function of.
    pub(super) fn bind_symbols(&mut self, value: Value, tensor: &TensorType, node: NodeView<'_>) -> Result<()> {
        for (axis, size) in tensor.shape.iter().enumerate() {
            let Some((symbol, scale, offset)) = size.as_linear() else { continue };
            if !self.sizes.computed.contains_key(&Dim::from(symbol.clone())) {
                let mut solved = self.measure(value, axis);
                for (operation, operand, neutral) in [("sub", offset, 0), ("floordiv", scale, 1)] {
                    if operand != neutral {
                        let operand = self.values.int(operand);
                        solved = self.arithmetic(operation, [solved, operand]);
                    }
                }
                self.bind(symbol, solved, node)?;
            }
        }
        Ok(())
    }

    /// The graph was simplified for the symbol's range, so a value outside it must fail.
    pub(super) fn bind(&mut self, symbol: &Symbol, value: Value, node: NodeView<'_>) -> Result<()> {
        self.sizes.computed.insert(symbol.clone().into(), value);
        let (least, most) = symbol.range().into_inner();
        for (comparison, bound, unlimited) in [("ge", least, i64::MIN), ("le", most, i64::MAX)] {
            if bound != unlimited {
                let bound = self.values.int(bound);
                let holds = self.arithmetic(comparison, [value, bound]);
                self.require(holds, node)?;
            }
        }
        Ok(())
    }

    /// A bool for a condition on sizes, which is one or zero.
    pub(super) fn truth(&mut self, condition: &Dim) -> Result<Value> {
        let operands = [self.size(condition)?, self.values.int(0)];
        Ok(self.arithmetic("gt", operands))
    }
}
