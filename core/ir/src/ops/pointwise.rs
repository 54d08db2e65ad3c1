use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use super::table::Table;
use crate::DType;
use crate::error::invalid;
use crate::ops::formula::{Binary, Expr, Rule, Unary};

pub(super) fn register(table: &mut Table) {
    unary_functions(table);
    arithmetic(table);
    logic(table);
    activations(table);
    conversions(table);
}

fn unary(table: &mut Table, name: &str, define: impl for<'r> Fn(&'r Rule<'r>) -> Expr<'r> + super::table::ThreadSafe) {
    table.pointwise(&format!("aten.{name}.default(Tensor self) -> Tensor"), define);
}

/// The `.Tensor` and `.Scalar` overloads of an op, with `extra` parameters after `other`.
fn binary(
    table: &mut Table,
    name: &str,
    extra: [&str; 2],
    define: impl for<'r> Fn(&'r Rule<'r>) -> Expr<'r> + super::table::ThreadSafe + Copy,
) {
    for (overload, extra) in ["Tensor", "Scalar"].into_iter().zip(extra) {
        table.pointwise(&format!("aten.{name}.{overload}(Tensor self, {overload} other{extra}) -> Tensor"), define);
    }
}

const PLAIN: [&str; 2] = ["", ""];

/// Beside 16-bit floats, PyTorch's CPU kernels round a number to 16 bits too, unless it multiplies or divides.
fn combine<'r>(function: Binary, [a, b]: [Expr<'r>; 2]) -> Expr<'r> {
    let scales = matches!(function, Binary::Mul | Binary::Div | Binary::FloorDiv);
    a.narrowed().binary(function, if scales { b } else { b.narrowed() })
}

fn common<'r>(f: &'r Rule<'r>, function: Binary) -> Expr<'r> {
    combine(function, f.common(["self", "other"]))
}

fn on_floats<'r>(f: &'r Rule<'r>, function: Binary) -> Expr<'r> {
    combine(function, f.floats(["self", "other"]))
}

fn input<'r>(f: &'r Rule<'r>) -> Expr<'r> {
    f.common(["self"])[0]
}

fn float_input<'r>(f: &'r Rule<'r>) -> Expr<'r> {
    f.floats(["self"])[0]
}

fn as_bool<'r>(f: &'r Rule<'r>, value: Expr<'r>) -> Expr<'r> {
    f.gives(DType::Bool);
    value
}

fn unary_functions(table: &mut Table) {
    use Unary::*;
    let name = |function: Unary| format!("{function:?}").to_lowercase();
    for function in [Neg, Abs, Floor, Ceil, Trunc, Round] {
        unary(table, &name(function), move |f| input(f).unary(function));
    }
    let transcendental = [Sqrt, Exp, Expm1, Log, Log2, Log10, Log1p, Erf, Erfc, Lgamma, Sigmoid];
    let trigonometric = [Sin, Cos, Tan, Asin, Acos, Atan, Sinh, Cosh, Tanh, Asinh, Acosh, Atanh];
    for function in transcendental.into_iter().chain(trigonometric) {
        unary(table, &name(function), move |f| float_input(f).unary(function));
    }
    unary(table, "reciprocal", |f| reciprocal(float_input(f)));
    unary(table, "rsqrt", |f| reciprocal(float_input(f).unary(Sqrt)));
    unary(table, "sign", |f| {
        let x = input(f);
        x.is_positive() - x.binary(Binary::Less, 0.0)
    });
}

fn reciprocal(x: Expr<'_>) -> Expr<'_> {
    x.number(1.0) / x
}

fn arithmetic(table: &mut Table) {
    for (name, function) in [("add", Binary::Add), ("sub", Binary::Sub)] {
        binary(table, name, [", *, Scalar alpha=1", ", Scalar alpha=1"], move |f| {
            let [a, b] = f.common(["self", "other"]);
            if function == Binary::Sub {
                f.refuse_bools();
            }
            a.narrowed().binary(function, b.narrowed() * f.arg("alpha").narrowed())
        });
    }
    for (name, function) in [("mul", Binary::Mul), ("fmod", Binary::Fmod), ("remainder", Binary::Remainder)] {
        binary(table, name, PLAIN, move |f| common(f, function));
    }
    binary(table, "div", PLAIN, divide);
    binary(table, "copysign", PLAIN, |f| on_floats(f, Binary::CopySign));
    table.pointwise("aten.div.Tensor_mode(Tensor self, Tensor other, *, str? rounding_mode) -> Tensor", divide);
    table.pointwise("aten.div.Scalar_mode(Tensor self, Scalar other, *, str? rounding_mode) -> Tensor", divide);
    table.pointwise("aten.remainder.Scalar_Tensor(Scalar self, Tensor other) -> Tensor", |f| {
        common(f, Binary::Remainder)
    });
    table.pointwise("aten.atan2.default(Tensor self, Tensor other) -> Tensor", |f| on_floats(f, Binary::Atan2));
    table.pointwise("aten.maximum.default(Tensor self, Tensor other) -> Tensor", |f| common(f, Binary::Max));
    table.pointwise("aten.minimum.default(Tensor self, Tensor other) -> Tensor", |f| common(f, Binary::Min));
    table.pointwise("aten.pow.Tensor_Tensor(Tensor self, Tensor exponent) -> Tensor", power);
    table.pointwise("aten.pow.Tensor_Scalar(Tensor self, Scalar exponent) -> Tensor", power);
    table.pointwise("aten.pow.Scalar(Scalar self, Tensor exponent) -> Tensor", power);
    table.pointwise("aten.clamp.default(Tensor self, Scalar? min=None, Scalar? max=None) -> Tensor", clamp);
    table.pointwise("aten.clamp.Tensor(Tensor self, Tensor? min=None, Tensor? max=None) -> Tensor", clamp);
}

fn divide<'r>(f: &'r Rule<'r>) -> Expr<'r> {
    match f.args.string("rounding_mode") {
        None => on_floats(f, Binary::Div),
        Some("floor") => common(f, Binary::FloorDiv),
        Some(mode) => {
            f.check(if mode == "trunc" { Ok(()) } else { Err(invalid!("unknown rounding mode {mode:?}")) });
            let quotient = common(f, Binary::Div);
            let divides_by_tensor = f.args.tensor("other").is_ok_and(|other| other.numel() != 1);
            if divides_by_tensor { quotient.narrowed() } else { quotient }.unary(Unary::Trunc)
        }
    }
}

/// The exponents that PyTorch treats apart are also the ones that fused loops can vectorize.
fn power<'r>(f: &'r Rule<'r>) -> Expr<'r> {
    let [x, exponent] = f.common(["self", "exponent"]);
    match exponent.constant() {
        Some(2.0) => x * x,
        Some(3.0) => x * x * x,
        Some(0.5) => x.unary(Unary::Sqrt),
        Some(-0.5) => reciprocal(x.unary(Unary::Sqrt)),
        Some(-1.0) if f.is_float() => reciprocal(x),
        Some(-2.0) if f.is_float() => reciprocal(x * x),
        _ => combine(Binary::Pow, [x, exponent]),
    }
}

fn clamp<'r>(f: &'r Rule<'r>) -> Expr<'r> {
    let [x, low, high] = f.common(["self", "min", "max"]);
    let raised = if f.args.has("min") { x.binary(Binary::Max, low) } else { x };
    if f.args.has("max") { raised.binary(Binary::Min, high) } else { raised }
}

fn logic(table: &mut Table) {
    use Binary::*;
    for (name, function) in [("eq", Equal), ("ne", NotEqual), ("lt", Less), ("le", LessEqual)] {
        binary(table, name, PLAIN, move |f| as_bool(f, common(f, function)));
    }
    for (name, mirrored) in [("gt", Less), ("ge", LessEqual)] {
        binary(table, name, PLAIN, move |f| {
            let [a, b] = f.common(["self", "other"]);
            as_bool(f, b.binary(mirrored, a))
        });
    }
    for (name, on_bits, on_bools) in [("and", And, Min), ("or", Or, Max), ("xor", Xor, NotEqual)] {
        binary(table, &format!("bitwise_{name}"), PLAIN, move |f| {
            let [a, b] = f.integers(["self", "other"]);
            a.binary(if f.dtype() == DType::Bool { on_bools } else { on_bits }, b)
        });
        table.pointwise(&format!("aten.logical_{name}.default(Tensor self, Tensor other) -> Tensor"), move |f| {
            let [a, b] = f.common(["self", "other"]);
            as_bool(f, a.is_true().binary(on_bools, b.is_true()))
        });
    }
    let overloads = [
        ("Tensor", "Tensor self, Tensor other"),
        ("Tensor_Scalar", "Tensor self, Scalar other"),
        ("Scalar_Tensor", "Scalar self, Tensor other"),
    ];
    for (name, function) in [("left", ShiftLeft), ("right", ShiftRight)] {
        for (overload, parameters) in overloads {
            table.pointwise(&format!("aten.bitwise_{name}_shift.{overload}({parameters}) -> Tensor"), move |f| {
                let [a, b] = f.integers(["self", "other"]);
                f.refuse_bools();
                a.binary(function, b)
            });
        }
    }
    unary(table, "logical_not", |f| as_bool(f, input(f).binary(Equal, 0.0)));
    unary(table, "bitwise_not", |f| match f.integers(["self"]) {
        [x] if f.dtype() == DType::Bool => x.binary(Equal, 0.0),
        [x] => x.binary(Xor, -1.0),
    });
    unary(table, "isnan", |f| {
        let x = input(f);
        as_bool(f, x.binary(NotEqual, x))
    });
    unary(table, "isinf", |f| as_bool(f, float_input(f).unary(Unary::Abs).binary(Equal, f64::INFINITY)));
    table.pointwise("aten.where.self(Tensor condition, Tensor self, Tensor other) -> Tensor", |f| {
        let [then, otherwise] = f.common(["self", "other"]);
        f.arg("condition").select(then, otherwise)
    });
}

fn activations(table: &mut Table) {
    unary(table, "relu", |f| input(f).binary(Binary::Max, 0.0));
    table.pointwise("aten.hardtanh.default(Tensor self, Scalar min_val=-1, Scalar max_val=1) -> Tensor", |f| {
        let x = input(f);
        f.refuse_bools();
        x.binary(Binary::Max, f.arg("min_val")).binary(Binary::Min, f.arg("max_val"))
    });
    table.pointwise("aten.leaky_relu.default(Tensor self, Scalar negative_slope=0.01) -> Tensor", |f| {
        let x = float_input(f);
        x.is_positive().select(x, x * f.arg("negative_slope"))
    });
    table.pointwise(
        "aten.elu.default(Tensor self, Scalar alpha=1, Scalar scale=1, Scalar input_scale=1) -> Tensor",
        |f| {
            let x = float_input(f);
            x.is_positive().select(x, (x * f.arg("input_scale")).unary(Unary::Expm1) * f.arg("alpha")) * f.arg("scale")
        },
    );
    table.pointwise("aten.gelu.default(Tensor self, *, str approximate='none') -> Tensor", |f| {
        let x = float_input(f);
        if f.args.string("approximate") == Some("tanh") {
            // (1 + tanh(y)) / 2 is sigmoid(2y).
            let twice = 2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
            x * (x * (x * x * (0.044715 * twice) + twice)).unary(Unary::Sigmoid)
        } else {
            x * ((x * FRAC_1_SQRT_2).unary(Unary::Erf) * 0.5 + 0.5)
        }
    });
}

fn conversions(table: &mut Table) {
    table.pointwise(
        "aten._to_copy.default(Tensor self, *, ScalarType? dtype=None, Layout? layout=None, Device? device=None, bool? pin_memory=None, bool non_blocking=False, MemoryFormat? memory_format=None) -> Tensor",
        |f| {
            let x = input(f);
            f.gives(f.args.dtype("dtype").unwrap_or(f.dtype()));
            x
        },
    );
    table.pointwise(
        "aten.scalar_tensor.default(Scalar s, *, ScalarType? dtype=None, Layout? layout=None, Device? device=None, bool? pin_memory=None) -> Tensor",
        |f| {
            let dtype = f.args.dtype("dtype").unwrap_or(DType::F32);
            let [value] = f.common(["s"]);
            // Numbers are doubles, and their common dtype of f32 would round them early.
            f.computes(if f.is_float() { DType::F64 } else { DType::I64 });
            f.gives(dtype);
            value
        },
    );
}
