//! Python's arithmetic on sizes, wherever integers can reproduce it exactly.

use depute_ir::Dim;

#[derive(Clone)]
pub(super) enum Number {
    Int(Dim),
    /// 1 or 0.
    Bool(Dim),
    /// A float that is exactly this integer over a power of two.
    Binary(Dim, i64),
    /// The float nearest to a quotient. Rounding it to an integer is still exact, but arithmetic on it is not.
    Quotient(Dim, Dim),
}

const FINEST: i64 = 1 << 20;

impl Number {
    pub fn from_float(value: f64) -> Option<Number> {
        let mut denominators = (0..=FINEST.ilog2()).map(|bits| 1i64 << bits);
        let denominator = denominators.find(|whole| (value * *whole as f64).fract() == 0.0 && value.abs() < 1e9)?;
        Some(Number::Binary(((value * denominator as f64) as i64).into(), denominator))
    }

    pub fn as_dim(&self) -> Option<&Dim> {
        match self {
            Number::Int(dim) | Number::Bool(dim) => Some(dim),
            _ => None,
        }
    }

    /// Numerator and denominator.
    pub fn fraction(&self) -> (Dim, Dim) {
        match self {
            Number::Int(dim) | Number::Bool(dim) => (dim.clone(), 1.into()),
            Number::Binary(numerator, denominator) => (numerator.clone(), (*denominator).into()),
            Number::Quotient(numerator, denominator) => (numerator.clone(), denominator.clone()),
        }
    }

    fn exact(&self) -> Option<(&Dim, i64)> {
        match self {
            Number::Int(dim) | Number::Bool(dim) => Some((dim, 1)),
            Number::Binary(numerator, denominator) => Some((numerator, *denominator)),
            Number::Quotient(..) => None,
        }
    }

    /// Applies the function that Python's `operator` or `math`, torch or sympy calls `name`.
    pub fn apply(name: &str, operands: &[Number]) -> Option<Number> {
        let result = match operands {
            [x] => unary(name, x).or_else(|| matches!(name, "add" | "and" | "or" | "min" | "max").then(|| x.clone())),
            [Number::Bool(test), a, b] if name == "ite" => {
                Some(Number::Int(test * a.as_dim()? + (test * -1 + 1) * b.as_dim()?))
            }
            [first, rest @ ..] => {
                rest.iter().try_fold(first.clone(), |a, b| binary(name, &a, b).filter(Number::is_modest))
            }
            [] => None,
        };
        result.filter(Number::is_modest)
    }

    fn is_modest(&self) -> bool {
        let (numerator, denominator) = self.fraction();
        numerator.complexity() + denominator.complexity() <= Dim::MOST_COMPLEX
    }
}

fn unary(name: &str, x: &Number) -> Option<Number> {
    let (numerator, denominator) = x.fraction();
    let floor = || numerator.floor_div(&denominator);
    let ceil = || numerator.ceil_div(&denominator);
    Some(match name {
        "pos" => x.clone(),
        "neg" => binary("mul", x, &Number::Int((-1).into()))?,
        "abs" => binary("max", x, &unary("neg", x)?)?,
        "not" => Number::Bool(x.as_dim()?.equals(0)),
        "float" => x.as_dim().map_or(x.clone(), |dim| Number::Binary(dim.clone(), 1)),
        "floor" => Number::Int(floor()),
        "ceil" => Number::Int(ceil()),
        "trunc" | "int" => Number::Int(floor().at_least(0) + ceil().at_most(0)),
        _ => return None,
    })
}

fn binary(name: &str, a: &Number, b: &Number) -> Option<Number> {
    let (x, x_scale) = a.exact()?;
    let (y, y_scale) = b.exact()?;
    let scale = x_scale.max(y_scale);
    let left = x * (scale / x_scale);
    let right = y * (scale / y_scale);
    let is_float = a.as_dim().is_none() || b.as_dim().is_none();
    let scaled = |value: Dim, scale: i64| match is_float {
        true => (scale <= FINEST).then_some(Number::Binary(value, scale)),
        false => Some(Number::Int(value)),
    };
    let holds = |condition: Dim| Some(Number::Bool(condition));
    match (name, a, b) {
        ("add", ..) => scaled(left + right, scale),
        ("sub", ..) => scaled(left - right, scale),
        ("mul", ..) => scaled(x * y, x_scale * y_scale),
        ("floordiv", ..) => scaled(left.floor_div(right), 1),
        ("mod", ..) => scaled(left.modulo(right), scale),
        ("min", ..) => scaled(left.at_most(right), scale),
        ("max", ..) => scaled(left.at_least(right), scale),
        ("truediv", ..) => {
            Some(match right.as_const().filter(|divisor| (1..=FINEST).contains(divisor) && divisor.count_ones() == 1) {
                Some(divisor) => Number::Binary(left, divisor),
                None => Number::Quotient(left, right),
            })
        }
        ("pow", _, Number::Int(exponent)) => {
            let exponent = exponent.as_const().filter(|exponent| (0..=8).contains(exponent))?;
            (0..exponent).try_fold(scaled(1.into(), 1)?, |power, _| Number::apply("mul", &[power, a.clone()]))
        }
        ("eq", ..) => holds(left.equals(right)),
        ("ne", ..) if right == 0 && Dim::from(0).surely_at_most(&left) => holds(left.at_most(1)),
        ("ne", ..) => holds(left.equals(right) * -1 + 1),
        ("lt", ..) => holds(left.less_than(right)),
        ("gt", ..) => holds(right.less_than(left)),
        ("le", ..) => holds(left.less_than(right + 1)),
        ("ge", ..) => holds(right.less_than(left + 1)),
        ("and", Number::Bool(_), Number::Bool(_)) => holds(left.at_most(right)),
        ("or", Number::Bool(_), Number::Bool(_)) => holds(left.at_least(right)),
        _ => None,
    }
}

/// One name for each function, from `_operator.and_`, `torch.sym_max`, `math.trunc` or sympy's `FloorDiv`.
pub(super) fn function_name(name: &str) -> String {
    let bare = name.rsplit('.').next().unwrap_or(name).trim_matches('_').to_lowercase();
    let plain = match bare.strip_prefix("sym_").unwrap_or(&bare) {
        "integer" | "identity" => "pos",
        "sum" => "add",
        "cleandiv" => "floordiv",
        "pythonmod" => "mod",
        "powbynatural" => "pow",
        "inttruediv" | "floattruediv" | "rational" => "truediv",
        "tofloat" => "float",
        "trunctoint" => "trunc",
        "floortoint" => "floor",
        "ceiltoint" | "ceiling" => "ceil",
        "equality" => "eq",
        "unequality" => "ne",
        "lessthan" => "le",
        "greaterthan" => "ge",
        "strictlessthan" => "lt",
        "strictgreaterthan" => "gt",
        other => other,
    };
    plain.to_owned()
}
