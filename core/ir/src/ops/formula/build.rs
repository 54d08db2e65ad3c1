//! What a pointwise op's definition is written with.

use std::cell::{Cell, RefCell};

use super::{Binary, Formula, Step, Unary};
use crate::error::invalid;
use crate::ops::{Args, common_dtype};
use crate::{Arg, DType, Error, NodeId, Result};

/// A formula under construction. The first error sticks, so that definitions read as plain arithmetic.
pub(crate) struct Rule<'a> {
    pub args: Args<'a>,
    steps: RefCell<Vec<Step>>,
    operands: RefCell<Vec<NodeId>>,
    compute: Cell<DType>,
    result: Cell<Option<DType>>,
    error: RefCell<Option<Error>>,
}

#[derive(Clone, Copy)]
pub(crate) struct Expr<'r> {
    rule: &'r Rule<'r>,
    index: usize,
}

impl<'a> Rule<'a> {
    pub fn formula(
        args: Args<'a>,
        define: &(dyn for<'r> Fn(&'r Rule<'r>) -> Expr<'r> + Send + Sync),
    ) -> Result<Formula> {
        let rule = Rule {
            args,
            steps: Default::default(),
            operands: Default::default(),
            compute: Cell::new(DType::F32),
            result: Cell::new(None),
            error: Default::default(),
        };
        let last = define(&rule).index;
        let mut steps = rule.steps.take();
        let compute = rule.compute.get();
        steps.truncate(last + 1);
        let formula =
            Formula { operands: rule.operands.take(), steps, compute, result: rule.result.get().unwrap_or(compute) };
        rule.error.take().map_or(Ok(formula), Err)
    }

    /// The named arguments, which decide the compute type by PyTorch's promotion rules.
    pub fn common<const N: usize>(&'a self, names: [&str; N]) -> [Expr<'a>; N] {
        self.compute.set(self.check(common_dtype(&self.args, &names)).unwrap_or(DType::F32));
        names.map(|name| self.arg(name))
    }

    /// Like [`common`](Self::common), with integers promoted to the default float.
    pub fn floats<const N: usize>(&'a self, names: [&str; N]) -> [Expr<'a>; N] {
        let values = self.common(names);
        self.compute.set(self.compute.get().or_float());
        values
    }

    /// Like [`common`](Self::common), for ops that have no meaning on floats.
    pub fn integers<const N: usize>(&'a self, names: [&str; N]) -> [Expr<'a>; N] {
        let values = self.common(names);
        if self.is_float() {
            self.check::<()>(Err(invalid!("takes integers or bools, not {}", self.compute.get())));
        }
        values
    }

    /// Fails if the operands so far are all bools, on which PyTorch does not define the op.
    pub fn refuse_bools(&self) {
        if self.dtype() == DType::Bool {
            self.check::<()>(Err(invalid!("is not defined on bools")));
        }
    }

    /// An argument that takes no part in promotion.
    pub fn arg(&'a self, name: &str) -> Expr<'a> {
        self.push(match self.args.get(name) {
            Arg::Value(id) | Arg::Number(id) => {
                let mut operands = self.operands.borrow_mut();
                operands.push(*id);
                Step::Operand(operands.len() - 1)
            }
            Arg::Bool(value) => Step::Int(i64::from(*value).into()),
            Arg::Int(dim) => Step::Int(dim.clone()),
            Arg::Float(value) => Step::Float(*value),
            // Stands for an optional argument that was left out, which the definition does not use.
            Arg::None if self.args.is_optional(name) => Step::Int(0.into()),
            _ => self.check(Err(invalid!("`{name}` must be a tensor or a number"))).unwrap_or(Step::Float(0.0)),
        })
    }

    pub fn dtype(&self) -> DType {
        self.compute.get()
    }

    pub fn is_float(&self) -> bool {
        self.dtype().is_float()
    }

    pub fn computes(&self, dtype: DType) {
        self.compute.set(dtype);
    }

    pub fn gives(&self, dtype: DType) {
        self.result.set(Some(dtype));
    }

    pub fn check<T>(&self, result: Result<T>) -> Option<T> {
        result.map_err(|error| _ = self.error.borrow_mut().get_or_insert(error)).ok()
    }

    pub fn push(&'a self, step: Step) -> Expr<'a> {
        let mut steps = self.steps.borrow_mut();
        steps.push(step);
        Expr { rule: self, index: steps.len() - 1 }
    }
}

pub(crate) trait IntoExpr<'r> {
    fn into_expr(self, rule: &'r Rule<'r>) -> Expr<'r>;
}

impl<'r> IntoExpr<'r> for Expr<'r> {
    fn into_expr(self, _: &'r Rule<'r>) -> Expr<'r> {
        self
    }
}

impl<'r> IntoExpr<'r> for f64 {
    fn into_expr(self, rule: &'r Rule<'r>) -> Expr<'r> {
        rule.push(Step::Float(self))
    }
}

impl<'r> Expr<'r> {
    pub fn unary(self, function: Unary) -> Expr<'r> {
        self.rule.push(Step::Unary(function, self.index))
    }

    pub fn binary(self, function: Binary, other: impl IntoExpr<'r>) -> Expr<'r> {
        let other = other.into_expr(self.rule);
        if function == Binary::Mul && other.constant() == Some(1.0) {
            return self;
        }
        self.rule.push(Step::Binary(function, self.index, other.index))
    }

    pub fn select(self, then: impl IntoExpr<'r>, otherwise: impl IntoExpr<'r>) -> Expr<'r> {
        let then = then.into_expr(self.rule);
        let otherwise = otherwise.into_expr(self.rule);
        self.rule.push(Step::Select(self.index, then.index, otherwise.index))
    }

    /// This value as a tensor of the compute type would hold it.
    pub fn narrowed(self) -> Expr<'r> {
        let dtype = self.rule.dtype();
        let is_narrow = match self.rule.steps.borrow()[self.index] {
            Step::Operand(operand) => {
                self.rule.args.type_of(self.rule.operands.borrow()[operand]).is_ok_and(|own| own.dtype == dtype)
            }
            _ => false,
        };
        match self.constant() {
            _ if is_narrow || dtype.arithmetic() == dtype => self,
            Some(value) => self.number(dtype.round(value)),
            None => self.rule.push(Step::Narrow(self.index)),
        }
    }

    pub fn number(self, value: f64) -> Expr<'r> {
        value.into_expr(self.rule)
    }

    pub fn constant(self) -> Option<f64> {
        match &self.rule.steps.borrow()[self.index] {
            Step::Float(value) => Some(*value),
            Step::Int(dim) => dim.as_const().map(|value| value as f64),
            _ => None,
        }
    }

    pub fn is_positive(self) -> Expr<'r> {
        self.number(0.0).binary(Binary::Less, self)
    }

    pub fn is_true(self) -> Expr<'r> {
        if self.rule.dtype() == DType::Bool { self } else { self.binary(Binary::NotEqual, 0.0) }
    }
}

macro_rules! arithmetic {
    ($($operator:ident $method:ident),*) => {$(
        impl<'r, T: IntoExpr<'r>> std::ops::$operator<T> for Expr<'r> {
            type Output = Expr<'r>;
            fn $method(self, other: T) -> Expr<'r> {
                self.binary(Binary::$operator, other)
            }
        }
    )*};
}
arithmetic!(Add add, Sub sub, Mul mul, Div div);
