//! Element-wise ops that reduce to the pointwise ones.

use std::f64::consts::{FRAC_1_SQRT_2, LN_2, PI};

use super::{CompositeCall, Table, Term};
use crate::{DType, args};

pub(super) fn register(table: &mut Table) {
    synonyms(table);
    combinations(table);
    special_functions(table);
    predicates(table);
}

fn synonyms(table: &mut Table) {
    for (schema, op) in [
        ("aten.absolute.default(Tensor self) -> Tensor", "abs"),
        ("aten.arccos.default(Tensor self) -> Tensor", "acos"),
        ("aten.arcsin.default(Tensor self) -> Tensor", "asin"),
        ("aten.arctan.default(Tensor self) -> Tensor", "atan"),
        ("aten.arctan2.default(Tensor self, Tensor other) -> Tensor", "atan2"),
        ("aten.arccosh.default(Tensor self) -> Tensor", "acosh"),
        ("aten.arcsinh.default(Tensor self) -> Tensor", "asinh"),
        ("aten.arctanh.default(Tensor self) -> Tensor", "atanh"),
        ("aten.clamp_max.default(Tensor self, Scalar max) -> Tensor", "clamp"),
        ("aten.clamp_max.Tensor(Tensor self, Tensor max) -> Tensor", "clamp.Tensor"),
        ("aten.clamp_min.default(Tensor self, Scalar min) -> Tensor", "clamp"),
        ("aten.clamp_min.Tensor(Tensor self, Tensor min) -> Tensor", "clamp.Tensor"),
        ("aten.clip.default(Tensor self, Scalar? min=None, Scalar? max=None) -> Tensor", "clamp"),
        ("aten.clip.Tensor(Tensor self, Tensor? min=None, Tensor? max=None) -> Tensor", "clamp.Tensor"),
        ("aten.divide.Tensor_mode(Tensor self, Tensor other, *, str? rounding_mode) -> Tensor", "div.Tensor_mode"),
        ("aten.divide.Scalar_mode(Tensor self, Scalar other, *, str? rounding_mode) -> Tensor", "div.Scalar_mode"),
        ("aten.fix.default(Tensor self) -> Tensor", "trunc"),
        ("aten.max.other(Tensor self, Tensor other) -> Tensor", "maximum"),
        ("aten.min.other(Tensor self, Tensor other) -> Tensor", "minimum"),
        ("aten.negative.default(Tensor self) -> Tensor", "neg"),
        ("aten.sgn.default(Tensor self) -> Tensor", "sign"),
        ("aten.special_erf.default(Tensor self) -> Tensor", "erf"),
        ("aten.special_erfc.default(Tensor self) -> Tensor", "erfc"),
        ("aten.special_expit.default(Tensor self) -> Tensor", "sigmoid"),
        ("aten.special_expm1.default(Tensor self) -> Tensor", "expm1"),
        ("aten.special_gammaln.default(Tensor self) -> Tensor", "lgamma"),
        ("aten.special_log1p.default(Tensor self) -> Tensor", "log1p"),
        ("aten.subtract.Tensor(Tensor self, Tensor other, *, Scalar alpha=1) -> Tensor", "sub.Tensor"),
        ("aten.subtract.Scalar(Tensor self, Scalar other, Scalar alpha=1) -> Tensor", "sub.Scalar"),
        ("aten.__lshift__.Tensor(Tensor self, Tensor other) -> Tensor", "bitwise_left_shift.Tensor"),
        ("aten.__lshift__.Scalar(Tensor self, Scalar other) -> Tensor", "bitwise_left_shift.Tensor_Scalar"),
        ("aten.__rshift__.Tensor(Tensor self, Tensor other) -> Tensor", "bitwise_right_shift.Tensor"),
        ("aten.__rshift__.Scalar(Tensor self, Scalar other) -> Tensor", "bitwise_right_shift.Tensor_Scalar"),
    ] {
        table.synonym(schema, op);
    }
    let operators = [("__and__", "bitwise_and"), ("__or__", "bitwise_or"), ("__xor__", "bitwise_xor")];
    let words = [("multiply", "mul"), ("divide", "div"), ("true_divide", "div"), ("not_equal", "ne")];
    let comparisons = [("greater", "gt"), ("greater_equal", "ge"), ("less", "lt"), ("less_equal", "le")];
    for (name, op) in operators.into_iter().chain(words).chain(comparisons) {
        for overload in ["Tensor", "Scalar"] {
            let schema = format!("aten.{name}.{overload}(Tensor self, {overload} other) -> Tensor");
            let op = format!("{op}.{overload}");
            table.composite(&schema, move |c| c.input().apply(&op, args![c.arg("other")]));
        }
    }
}

fn combinations(table: &mut Table) {
    table.composites(
        &[
            "aten.rsub.Tensor(Tensor self, Tensor other, *, Scalar alpha=1) -> Tensor",
            "aten.rsub.Scalar(Tensor self, Scalar other, Scalar alpha=1) -> Tensor",
        ],
        |c| {
            let [x, other] = c.promoted(["self", "other"]);
            other.apply("sub.Tensor", args![x, c.arg("alpha")])
        },
    );
    table.composites(
        &[
            "aten.floor_divide.default(Tensor self, Tensor other) -> Tensor",
            "aten.floor_divide.Scalar(Tensor self, Scalar other) -> Tensor",
        ],
        |c| c.input().floor_div(c.arg("other")),
    );
    table.composite("aten.square.default(Tensor self) -> Tensor", |c| c.input().pow(2));
    table.composites(
        &[
            "aten.float_power.Tensor_Tensor(Tensor self, Tensor exponent) -> Tensor",
            "aten.float_power.Tensor_Scalar(Tensor self, Scalar exponent) -> Tensor",
            "aten.float_power.Scalar(Scalar self, Tensor exponent) -> Tensor",
        ],
        |c| c.tensor_as("self", DType::F64).pow(c.tensor_as("exponent", DType::F64)),
    );
    table.rounding_once(
        &["aten.addcmul.default(Tensor self, Tensor tensor1, Tensor tensor2, *, Scalar value=1) -> Tensor"],
        |c| c.input() + c.tensor("tensor1") * c.tensor("tensor2") * c.arg("value"),
    );
    table.rounding_once(
        &["aten.addcdiv.default(Tensor self, Tensor tensor1, Tensor tensor2, *, Scalar value=1) -> Tensor"],
        |c| c.input() + c.tensor("tensor1") * c.arg("value") / c.tensor("tensor2"),
    );
    table.rounding_once(
        &[
            "aten.lerp.Scalar(Tensor self, Tensor end, Scalar weight) -> Tensor",
            "aten.lerp.Tensor(Tensor self, Tensor end, Tensor weight) -> Tensor",
        ],
        |c| {
            let [start, end, weight] = c.promoted(["self", "end", "weight"]);
            weight.abs().lt(0.5).pick(start + weight * (end - start), end - (end - start) * weight.complement())
        },
    );
    table.composite("aten.frac.default(Tensor self) -> Tensor", |c| c.input() - c.input().apply("trunc", args![]));
    table.rounding_once(&["aten.round.decimals(Tensor self, *, int decimals) -> Tensor"], |c| {
        let decimals = c.int("decimals");
        let round = |x: Term<'_>| x.apply("round", args![]).id();
        let scale = 10f64.powf((decimals as f64).abs());
        if decimals < 0 { c.term(round(c.input() / scale)) * scale } else { c.term(round(c.input() * scale)) / scale }
    });
    table.composite("aten.deg2rad.default(Tensor self) -> Tensor", |c| c.input() * (PI / 180.0));
    table.composite("aten.rad2deg.default(Tensor self) -> Tensor", |c| c.input() * (180.0 / PI));
    table.rounding_once(&["aten.hypot.default(Tensor self, Tensor other) -> Tensor"], |c| {
        let [a, b] = c.floats(["self", "other"]);
        let longer = a.abs().at_least(b.abs());
        let shorter = a.abs().at_most(b.abs());
        let length = longer.eq(0).pick(0, longer * ((shorter / longer).pow(2) + 1).sqrt());
        // An infinite side decides, even if the other is NaN.
        a.apply("isinf", args![]).or(b.apply("isinf", args![])).pick(f64::INFINITY, length)
    });
    table.composite("aten.fmax.default(Tensor self, Tensor other) -> Tensor", |c| ignoring_nan(c, "maximum"));
    table.composite("aten.fmin.default(Tensor self, Tensor other) -> Tensor", |c| ignoring_nan(c, "minimum"));
    table.composite("aten.heaviside.default(Tensor self, Tensor values) -> Tensor", |c| {
        let [x, at_zero] = c.promoted(["self", "values"]);
        x.eq(0).pick(at_zero, x.gt(0).to(x.dtype()))
    });
    table.composite(
        "aten.nan_to_num.default(Tensor self, float? nan=None, float? posinf=None, float? neginf=None) -> Tensor",
        nan_to_num,
    );
    table.composites(
        &[
            "aten.where.ScalarSelf(Tensor condition, Scalar self, Tensor other) -> Tensor",
            "aten.where.ScalarOther(Tensor condition, Tensor self, Scalar other) -> Tensor",
            "aten.where.Scalar(Tensor condition, Scalar self, Scalar other) -> Tensor",
        ],
        |c| {
            let [then, otherwise] = c.promoted(["self", "other"]);
            c.input().pick(then, otherwise)
        },
    );
    table.composites(
        &[
            "aten.masked_fill.Scalar(Tensor self, Tensor mask, Scalar value) -> Tensor",
            "aten.masked_fill.Tensor(Tensor self, Tensor mask, Tensor value) -> Tensor",
        ],
        |c| c.tensor("mask").pick(c.tensor_as("value", c.input().dtype()), c.input()),
    );
}

fn ignoring_nan<'c>(c: CompositeCall<'c>, op: &str) -> Term<'c> {
    let [a, b] = c.promoted(["self", "other"]);
    a.isnan().pick(b, b.isnan().pick(a, a.apply(op, args![b])))
}

/// Comparing each element with each candidate takes their product in time and memory, so more than a few are sorted.
fn is_among(c: CompositeCall<'_>) -> Term<'_> {
    const MOST_COMPARED: i64 = 32;
    let [elements, candidates] = c.promoted(["elements", "test_elements"]);
    let candidates = candidates.flat();
    if candidates.numel().surely_at_most(MOST_COMPARED) {
        return candidates.along(0, elements.rank() + 1).eq(elements).apply("any.dim", args![0]);
    }
    let [sorted, _] = c.call_n("sort", args![candidates]);
    let [first, end] = [false, true].map(|right| sorted.apply("searchsorted.Tensor", args![elements, false, right]));
    first.lt(end).and(elements.eq(elements))
}

fn nan_to_num(c: CompositeCall<'_>) -> Term<'_> {
    let x = c.input();
    let largest = match x.dtype() {
        DType::F16 => half::f16::MAX.into(),
        DType::BF16 => half::bf16::MAX.into(),
        DType::F32 => f32::MAX.into(),
        DType::F64 => f64::MAX,
        _ => return x,
    };
    let below = x.eq(f64::NEG_INFINITY).pick(c.arg_or("neginf", -largest), x);
    x.isnan().pick(c.arg_or("nan", 0.0), x.eq(f64::INFINITY).pick(c.arg_or("posinf", largest), below))
}

fn float_input(c: CompositeCall<'_>) -> Term<'_> {
    c.floats(["self"])[0]
}

/// `x * log_y`, which is zero where `x` is, unless `y` is NaN.
pub(super) fn times_log<'c>(x: Term<'c>, y: Term<'c>, log_y: Term<'c>) -> Term<'c> {
    y.isnan().pick(f64::NAN, x.eq(0).pick(0, x * log_y))
}

fn log_add_exp<'c>(a: Term<'c>, b: Term<'c>) -> Term<'c> {
    a.eq(b).and(a.apply("isinf", args![])).pick(a, a.at_least(b) + (-(a - b).abs()).exp().log1p())
}

fn special_functions(table: &mut Table) {
    table.composites(
        &["aten.exp2.default(Tensor self) -> Tensor", "aten.special_exp2.default(Tensor self) -> Tensor"],
        |c| c.call("pow.Scalar", args![2.0, float_input(c)]),
    );
    table.rounding_once(
        &["aten.sinc.default(Tensor self) -> Tensor", "aten.special_sinc.default(Tensor self) -> Tensor"],
        |c| {
            let angle = float_input(c) * PI;
            angle.eq(0).pick(1, angle.apply("sin", args![]) / angle)
        },
    );
    table.composites(
        &[
            "aten.logit.default(Tensor self, float? eps=None) -> Tensor",
            "aten.special_logit.default(Tensor self, float? eps=None) -> Tensor",
        ],
        |c| {
            let mut x = float_input(c);
            if c.has("eps") {
                let low = c.float("eps");
                let high = 1.0 - c.float("eps");
                x = x.lt(low).pick(low, x.gt(high).pick(high, x));
            }
            (x / x.complement()).log()
        },
    );
    table.composite("aten.special_entr.default(Tensor self) -> Tensor", |c| {
        let x = float_input(c);
        x.lt(0).pick(f64::NEG_INFINITY, -times_log(x, x, x.log()))
    });
    table.composite("aten.special_ndtr.default(Tensor self) -> Tensor", |c| {
        ((float_input(c) * FRAC_1_SQRT_2).apply("erf", args![]) + 1) * 0.5
    });
    table.composites(
        &[
            "aten.xlogy.Tensor(Tensor self, Tensor other) -> Tensor",
            "aten.xlogy.Scalar_Self(Scalar self, Tensor other) -> Tensor",
            "aten.xlogy.Scalar_Other(Tensor self, Scalar other) -> Tensor",
            "aten.special_xlogy.default(Tensor self, Tensor other) -> Tensor",
        ],
        |c| {
            let [x, y] = c.floats(["self", "other"]);
            times_log(x, y, y.log())
        },
    );
    table.composites(
        &[
            "aten.special_xlog1py.default(Tensor self, Tensor other) -> Tensor",
            "aten.special_xlog1py.self_scalar(Scalar self, Tensor other) -> Tensor",
            "aten.special_xlog1py.other_scalar(Tensor self, Scalar other) -> Tensor",
        ],
        |c| {
            let [x, y] = c.floats(["self", "other"]);
            times_log(x, y, y.log1p())
        },
    );
    table.rounding_once(&["aten.logaddexp.default(Tensor self, Tensor other) -> Tensor"], |c| {
        let [a, b] = c.floats(["self", "other"]);
        log_add_exp(a, b)
    });
    table.rounding_once(&["aten.logaddexp2.default(Tensor self, Tensor other) -> Tensor"], |c| {
        let [a, b] = c.floats(["self", "other"]);
        log_add_exp(a * LN_2, b * LN_2) / LN_2
    });
}

fn is_finite(x: Term<'_>) -> Term<'_> {
    x.to(x.dtype().or_float()).abs().lt(f64::INFINITY)
}

fn predicates(table: &mut Table) {
    table.composite("aten.isfinite.default(Tensor self) -> Tensor", |c| is_finite(c.input()));
    table.composite("aten.isposinf.default(Tensor self) -> Tensor", |c| c.input().eq(f64::INFINITY));
    table.composite("aten.isneginf.default(Tensor self) -> Tensor", |c| c.input().eq(f64::NEG_INFINITY));
    table.composite("aten.isreal.default(Tensor self) -> Tensor", |c| c.full(&c.input().shape(), true, DType::Bool));
    table.composite("aten.signbit.default(Tensor self) -> Tensor", |c| {
        c.scalar(1, DType::F32).apply("copysign.Tensor", args![c.input()]).lt(0)
    });
    table.composite(
        "aten.isclose.default(Tensor self, Tensor other, float rtol=1.0000000000000001e-05, float atol=1e-08, bool equal_nan=False) -> Tensor",
        |c| {
            let [a, b] = c.floats(["self", "other"]);
            let same = c.input().eq(c.tensor("other"));
            let error = (a - b).abs();
            let close = same.or(is_finite(error).and(error.le((b * c.arg("rtol")).abs() + c.arg("atol"))));
            if c.flag("equal_nan") { close.or(a.isnan().and(b.isnan())) } else { close }
        },
    );
    table.composite(
        "aten.isin.Tensor_Tensor(Tensor elements, Tensor test_elements, *, bool assume_unique=False, bool invert=False) -> Tensor",
        |c| {
            let found = is_among(c);
            if c.flag("invert") { found.logical_not() } else { found }
        },
    );
}
