//! The scalar expression of a pointwise op. Reference kernels and backends' fused loops are all made from it.
//!
//! A formula is computed in one type, float or integer. Comparisons give 0 or 1 in that type.

mod build;
mod eval;

pub(crate) use build::{Expr, Rule};
pub(crate) use eval::kernel;

use crate::{DType, Dim, NodeId};

/// A pointwise call: broadcast the operands, convert them to `compute`, apply the steps, convert to `result`.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Formula {
    /// What [`Step::Operand`] refers to.
    pub operands: Vec<NodeId>,
    /// Each step refers to earlier ones by position. The last gives the result.
    pub steps: Vec<Step>,
    /// The operands' common dtype.
    pub compute: DType,
    /// The dtype of the result.
    pub result: DType,
}

/// One value in a formula.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Step {
    /// An element of the operand at this position.
    Operand(usize),
    /// A float.
    Float(f64),
    /// An integer, which may depend on sizes.
    Int(Dim),
    /// A function of one earlier step.
    Unary(Unary, usize),
    /// A function of two earlier steps.
    Binary(Binary, usize, usize),
    /// The second if the first is not zero, else the third.
    Select(usize, usize, usize),
    /// An earlier step rounded to the compute type, which is a 16-bit float. Other steps are not.
    Narrow(usize),
}

/// Functions of one value, as C defines them. `Round` rounds halves to even.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the names say it all")]
pub enum Unary {
    Neg,
    Abs,
    Floor,
    Ceil,
    Trunc,
    Round,
    Sqrt,
    Exp,
    Expm1,
    Log,
    Log2,
    Log10,
    Log1p,
    Sin,
    Cos,
    Tan,
    Asin,
    Acos,
    Atan,
    Sinh,
    Cosh,
    Tanh,
    Asinh,
    Acosh,
    Atanh,
    Erf,
    Erfc,
    Lgamma,
    Sigmoid,
}

/// Functions of two values. `Min` and `Max` pass NaN on, `FloorDiv` and `Remainder` are Python's, and on integers
/// `Div` rounds toward zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the names say it all")]
pub enum Binary {
    Add,
    Sub,
    Mul,
    Div,
    FloorDiv,
    Fmod,
    Remainder,
    Pow,
    Atan2,
    CopySign,
    Min,
    Max,
    Equal,
    NotEqual,
    Less,
    LessEqual,
    And,
    Or,
    Xor,
    ShiftLeft,
    ShiftRight,
}
