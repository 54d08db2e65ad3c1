//! Dtypes and the op table's pointwise formulas, as C.

use depute_fusion::{Expression, Instruction};
use depute_ir::formula::{Binary, Formula, Step, Unary};
use depute_ir::{DType, Error, Result};

use super::kernel::KernelText;

pub fn storage_type(dtype: DType) -> &'static str {
    match dtype {
        DType::Bool => "bool",
        DType::U8 => "unsigned char",
        DType::I8 => "signed char",
        DType::I16 => "short",
        DType::I32 => "int",
        DType::F16 => "F16",
        DType::BF16 => "BF16",
        DType::F32 => "float",
        DType::F64 => "double",
        _ => "i64",
    }
}

/// The C type in which a dtype's arithmetic is done.
pub fn class(dtype: DType) -> &'static str {
    storage_type(if dtype.is_float() { dtype.arithmetic() } else { DType::I64 })
}

/// Any expression in a dtype's storage type. Narrow integers wrap.
pub fn converted(dtype: DType, expression: &str) -> String {
    match dtype {
        DType::Bool => format!("(({expression}) != 0)"),
        _ if !dtype.is_float() => format!("({})whole({expression})", storage_type(dtype)),
        _ if class(dtype) == storage_type(dtype) => format!("({})({expression})", class(dtype)),
        _ => format!("({})({})({expression})", storage_type(dtype), class(dtype)),
    }
}

pub fn float(value: f64) -> String {
    match value {
        f64::INFINITY => "INF".into(),
        f64::NEG_INFINITY => "-INF".into(),
        _ if value.is_nan() => "NOT_A_NUMBER".into(),
        _ => format!("{value:e}"),
    }
}

/// What a fused loop gives for these elements of its operands.
pub fn expression(kernel: &mut KernelText, expression: &Expression, operands: &[String]) -> Result<String> {
    let mut names: Vec<String> = Vec::new();
    for instruction in &expression.instructions {
        let text = match instruction {
            Instruction::Step(Step::Float(value)) => float(f64::from(*value as f32)),
            Instruction::Step(own) => step(kernel, own, DType::F32, operands, &names)?,
            Instruction::Narrow(dtype, x) => converted(*dtype, &names[*x]),
        };
        names.push(kernel.bind("float", &text));
    }
    Ok(names.swap_remove(expression.result))
}

/// What one pointwise op gives, rounded after each step as its reference kernel does. An operand is an element with
/// whether its tensor has no dims.
pub fn formula(kernel: &mut KernelText, formula: &Formula, operands: &[(String, bool)]) -> Result<String> {
    let arithmetic = if formula.compute == DType::Bool { DType::I64 } else { formula.compute.arithmetic() };
    let of_numbers = if formula.result == DType::Bool { formula.compute } else { arithmetic };
    let elements: Vec<String> = operands.iter().map(|(element, _)| element.clone()).collect();
    let mut names = Vec::new();
    for own in &formula.steps {
        let dtype = match own {
            Step::Operand(operand) if !operands[*operand].1 => formula.compute,
            Step::Narrow(_) => formula.compute,
            Step::Operand(_) | Step::Float(_) | Step::Int(_) => of_numbers,
            _ => arithmetic,
        };
        let text = step(kernel, own, arithmetic, &elements, &names)?;
        names.push(kernel.bind(class(arithmetic), &converted(dtype, &text)));
    }
    names.pop().ok_or_else(unknown)
}

fn unknown() -> Error {
    Error::Unsupported("its formula has no CUDA form".into())
}

fn step(kernel: &mut KernelText, step: &Step, dtype: DType, operands: &[String], earlier: &[String]) -> Result<String> {
    let suffix = if dtype == DType::F64 { "" } else { "f" };
    Ok(match *step {
        Step::Operand(operand) => operands[operand].clone(),
        Step::Float(value) => float(value),
        Step::Narrow(x) => earlier[x].clone(),
        Step::Int(ref dim) => dim.as_const().map_or_else(|| kernel.size(dim), |value| format!("(i64){value:#x}ULL")),
        Step::Select(condition, a, b) => format!("{} != 0 ? {} : {}", earlier[condition], earlier[a], earlier[b]),
        Step::Unary(function, x) if dtype.is_float() => unary(function, &earlier[x], suffix)?,
        Step::Unary(Unary::Neg, x) => format!("minus(0LL, {})", earlier[x]),
        Step::Unary(Unary::Abs, x) => format!("{0} < 0 ? minus(0LL, {0}) : {0}", earlier[x]),
        // Only the roundings are also computed in integers.
        Step::Unary(_, x) => earlier[x].clone(),
        Step::Binary(function, a, b) => binary(function, &earlier[a], &earlier[b], dtype.is_float().then_some(suffix))?,
        _ => return Err(unknown()),
    })
}

fn unary(function: Unary, x: &str, suffix: &str) -> Result<String> {
    use Unary::*;
    Ok(match function {
        Neg => format!("-{x}"),
        Abs => format!("fabs{suffix}({x})"),
        Round => format!("rint{suffix}({x})"),
        Sigmoid => format!("1 / (1 + exp{suffix}(-{x}))"),
        // These have their names from C.
        Floor | Ceil | Trunc | Sqrt | Exp | Expm1 | Log | Log2 | Log10 | Log1p | Sin | Cos | Tan | Asin | Acos
        | Atan | Sinh | Cosh | Tanh | Asinh | Acosh | Atanh | Erf | Erfc | Lgamma => {
            format!("{}{suffix}({x})", format!("{function:?}").to_lowercase())
        }
        _ => return Err(unknown()),
    })
}

/// `suffix` is that of C's functions for a float type, and `None` for integers.
fn binary(function: Binary, a: &str, b: &str, suffix: Option<&str>) -> Result<String> {
    use Binary::*;
    let call = |name: &str| format!("{name}({a}, {b})");
    let infix = |sign: &str| format!("{a} {sign} {b}");
    let divide =
        |name: &str| if suffix.is_some() { call(name) } else { format!("{name}({a}, divisor({b}, fault, site))") };
    Ok(match (function, suffix) {
        (Add, _) => call("plus"),
        (Sub, _) => call("minus"),
        (Mul, _) => call("times"),
        (Div, _) => divide("quotient"),
        (FloorDiv, _) => divide("floor_quotient"),
        (Fmod, _) => divide("leftover"),
        (Remainder, _) => divide("modulo"),
        (Min, _) => call("smaller"),
        (Max, _) => call("larger"),
        (Equal, _) => infix("=="),
        (NotEqual, _) => infix("!="),
        (Less, _) => infix("<"),
        (LessEqual, _) => infix("<="),
        (Pow, Some(suffix)) => call(&format!("pow{suffix}")),
        (Atan2, Some(suffix)) => call(&format!("atan2{suffix}")),
        (CopySign, Some(suffix)) => call(&format!("copysign{suffix}")),
        (Pow, None) => call("whole_power"),
        (And, None) => infix("&"),
        (Or, None) => infix("|"),
        (Xor, None) => infix("^"),
        (ShiftLeft, None) => call("shifted_left"),
        (ShiftRight, None) => call("shifted_right"),
        _ => return Err(unknown()),
    })
}
