//! Special functions, windows and statistics that few models use.

use std::f64::consts::PI;

use super::{CompositeCall, Table, Term};
use crate::{DType, args};

const OPTIONS: &str = "*, ScalarType? dtype=None, Layout? layout=None, Device? device=None, bool? pin_memory=None";

/// From a position between -1 and 1, in f64.
type Window = for<'c> fn(Term<'c>) -> Term<'c>;

pub(super) fn register(table: &mut Table) {
    table.composite("aten._is_all_true.default(Tensor self) -> Tensor", |c| c.input().apply("all", args![]));
    table.composite("aten._is_any_true.default(Tensor self) -> Tensor", |c| c.input().apply("any", args![]));
    table.composite("aten._neg_view.default(Tensor self) -> Tensor", |c| -c.input());
    table.composite("aten.angle.default(Tensor self) -> Tensor", |c| {
        let [x] = c.floats(["self"]);
        x.isnan().pick(x, x.lt(0).to(x.dtype()) * PI)
    });
    table.composite("aten.ldexp.Tensor(Tensor self, Tensor other) -> Tensor", |c| {
        let [x, exponent] = c.floats(["self", "other"]);
        x * exponent.apply("exp2", args![])
    });
    table.composite(
        "aten.isin.Tensor_Scalar(Tensor elements, Scalar test_element, *, bool assume_unique=False, bool invert=False) -> Tensor",
        |c| if c.flag("invert") { c.input().ne(c.arg("test_element")) } else { c.input().eq(c.arg("test_element")) },
    );
    for (name, function) in [("erfinv", inverse_erf as Window), ("digamma", digamma), ("i0", bessel)] {
        for prefix in ["", "special_"] {
            table.composite(&format!("aten.{prefix}{name}.default(Tensor self) -> Tensor"), move |c| {
                c.input().to(c.input().dtype().or_float()).widened(function)
            });
        }
    }
    table.composite("aten.logcumsumexp.default(Tensor self, int dim) -> Tensor", log_cumulative_sum);
    table.composite_many(
        "aten.mode.default(Tensor self, int dim=-1, bool keepdim=False) -> (Tensor values, Tensor indices)",
        mode,
    );
    table.composite(
        "aten.cov.default(Tensor self, *, int correction=1, Tensor? fweights=None, Tensor? aweights=None) -> Tensor",
        |c| match c.has("fweights") || c.has("aweights") {
            true => c.unsupported("a covariance with weights"),
            false => covariance(c.input(), c.int("correction")).apply("squeeze", args![]),
        },
    );
    table.composite("aten.corrcoef.default(Tensor self) -> Tensor", |c| {
        let matrix = covariance(c.input(), 1);
        let deviations = matrix.apply("diagonal", args![]).sqrt();
        (matrix / deviations.unsqueeze(1) / deviations).clamp(-1, 1).apply("squeeze", args![])
    });
    table.composite("aten.vander.default(Tensor x, int? N=None, bool increasing=False) -> Tensor", |c| {
        if c.flag("increasing") { powers(c) } else { powers(c).apply("flip", args![[-1]]) }
    });
    table.composite("aten.linalg_vander.default(Tensor x, *, SymInt? N=None) -> Tensor", powers);
    register_windows(table);
}

fn register_windows(table: &mut Table) {
    let bartlett: Window = |x| x.abs().complement();
    let blackman: Window = |x| cos(x * PI) * 0.5 + cos(x * (2.0 * PI)) * 0.08 + 0.42;
    let kaiser: Window = |x| {
        let beta = x.c.scalar(x.c.arg_or("beta", 12.0), DType::F64);
        bessel((x * x).complement().at_least(0).sqrt() * beta) / bessel(beta)
    };
    let plain = [("default", ""), ("periodic", ", bool periodic")];
    let with_beta = [plain[0], plain[1], ("beta", ", bool periodic, float beta")];
    for (name, shape, overloads) in
        [("bartlett", bartlett, &plain[..]), ("blackman", blackman, &plain), ("kaiser", kaiser, &with_beta)]
    {
        for (overload, more) in overloads {
            let schema = format!("aten.{name}_window.{overload}(int window_length{more}, {OPTIONS}) -> Tensor");
            table.composite(&schema, move |c| {
                let length = c.size("window_length");
                let is_periodic = !c.has("periodic") || c.flag("periodic");
                let span = c.scalar(&length - i64::from(!is_periodic), DType::F64);
                let positions = c.arange(&length).to(DType::F64) * 2 / span - 1;
                c.scalar(length, DType::I64).eq(1).pick(1, shape(positions)).to(c.dtype().unwrap_or(DType::F32))
            });
        }
    }
}

fn cos(x: Term<'_>) -> Term<'_> {
    x.apply("cos", args![])
}

/// Giles's polynomials (2010), which are enough for f32. For f64 there follows Newton's method on the logarithm of
/// `erfc`, which stays accurate near one.
fn inverse_erf<'c>(y: Term<'c>) -> Term<'c> {
    const CENTRAL: [f64; 9] = [
        2.81022636e-8,
        3.43273939e-7,
        -3.5233877e-6,
        -4.39150654e-6,
        2.1858087e-4,
        -1.25372503e-3,
        -4.17768164e-3,
        0.246640727,
        1.50140941,
    ];
    const OUTER: [f64; 9] = [
        -2.00214257e-4,
        1.00950558e-4,
        1.34934322e-3,
        -3.67342844e-3,
        5.73950773e-3,
        -7.6224613e-3,
        9.43887047e-3,
        1.00167406,
        2.83297682,
    ];
    let polynomial = |x: Term<'c>, [first, rest @ ..]: [f64; 9]| {
        rest.into_iter().fold(y.c.scalar(first, y.dtype()), |sum, coefficient| sum * x + coefficient)
    };
    let size = y.abs();
    let spread = -(size.complement() * (size + 1)).log();
    let mut x =
        spread.lt(5).pick(polynomial(spread - 2.5, CENTRAL), polynomial(spread.sqrt().at_most(4) - 3, OUTER)) * size;
    let target = (-size).log1p();
    for _ in 0..if y.dtype() == DType::F64 { 6 } else { 0 } {
        let tail = x.apply("erfc", args![]);
        let log_tail = x.lt(0.5).pick((-x.apply("erf", args![])).log1p(), tail.log());
        x = x + (log_tail - target) * tail * (x * x).exp() * (PI.sqrt() / 2.0);
    }
    size.eq(1).pick(f64::INFINITY, x).apply("copysign.Tensor", args![y])
}

/// The asymptotic series, ten steps further on. A negative number is reflected.
fn digamma(x: Term<'_>) -> Term<'_> {
    const STEPS: i64 = 10;
    const SERIES: [f64; 6] = [-691.0 / 32760.0, 1.0 / 132.0, -1.0 / 240.0, 1.0 / 252.0, -1.0 / 120.0, 1.0 / 12.0];
    let is_negative = x.lt(0);
    let positive = is_negative.pick(x.complement(), x);
    let far = positive + STEPS;
    let inverse_square = (far * far).reciprocal();
    let series =
        SERIES.into_iter().fold(x.c.scalar(0, x.dtype()), |sum, coefficient| (sum + coefficient) * inverse_square);
    let at_far = far.log() - far.reciprocal() * 0.5 - series;
    let value = (1..STEPS).fold(at_far - positive.reciprocal(), |value, step| value - (positive + step).reciprocal());
    let fraction = x - x.floor();
    let reflected = value - (fraction * PI).apply("tan", args![]).reciprocal() * PI;
    is_negative.pick(fraction.eq(0).pick(f64::NAN, reflected), value)
}

/// The modified Bessel function of order zero: its power series up to 15, and its asymptotic series beyond.
fn bessel(x: Term<'_>) -> Term<'_> {
    let size = x.abs();
    let one = x.c.scalar(1, x.dtype());
    let (near_terms, far_terms) = if x.dtype() == DType::F64 { (32, 12) } else { (21, 5) };
    let quarter_square = size * size * 0.25;
    let near = (1..=near_terms).rev().fold(one, |sum, k| sum * quarter_square * (1.0 / f64::from(k * k)) + 1);
    let inverse = size.reciprocal();
    let series = (1..=far_terms)
        .rev()
        .fold(one, |sum, k| sum * inverse * (f64::from((2 * k - 1) * (2 * k - 1)) / f64::from(8 * k)) + 1);
    size.le(15).pick(near, series * size.exp() / (size * (2.0 * PI)).sqrt())
}

/// By doubling: after each round an element holds twice as many of those before it.
fn log_cumulative_sum(c: CompositeCall<'_>) -> Term<'_> {
    let axis = c.int("dim");
    let length = c.input().size(axis);
    let rounds = (0..40).map(|round| 1i64 << round).take_while(|reach| !length.surely_at_most(*reach));
    c.input().widened(|x| {
        rounds.fold(x, |sums, reach| {
            let start = length.at_most(reach);
            let joined =
                sums.slice(axis, &start, &length).apply("logaddexp", args![sums.slice(axis, 0, &length - &start)]);
            sums.apply("slice_scatter", args![joined, axis, start, &length])
        })
    })
}

/// The least of the commonest values, and the last place where it is.
fn mode(c: CompositeCall<'_>) -> Vec<Term<'_>> {
    let source = c.input();
    let axis = c.int("dim");
    let [sorted, order] = c.call_n("sort", args![source.with_rank(1).move_axis(axis, -1)]);
    let [before, after] = [false, true].map(|right| sorted.apply("searchsorted.Tensor", args![sorted, false, right]));
    let last = after.gather(-1, (after - before).apply("argmax", args![-1, true])) - 1;
    let keeps = c.flag("keepdim") && source.rank() > 0;
    let picked = [sorted, order].map(|all| all.gather(-1, last).move_axis(-1, axis));
    picked.map(|own| if keeps { own } else { own.squeeze(axis) }).into()
}

fn covariance(observations: Term<'_>, correction: i64) -> Term<'_> {
    let rows = observations.with_rank(2).to(observations.dtype().or_float());
    let centred = rows - rows.mean(&[1], true);
    centred.matmul(centred.transpose(0, 1)) / (rows.size(1) - correction).at_least(0)
}

fn powers(c: CompositeCall<'_>) -> Term<'_> {
    let x = c.input();
    let count = if c.has("N") { c.size("N") } else { x.size(-1) };
    x.to(x.dtype().summed()).unsqueeze(-1).pow(c.arange(count))
}
