//! Finds [`Activation`]s in a loop by what they compute, since models spell each of them in many ways.

use depute_ir::formula::{Binary, Unary};

use super::activation::Activation;
use super::code::Operation;
use super::quantize::with_number;
use crate::options::Arithmetic;

/// The coefficients of `1`, `x`, `x^2` and `x^3`.
type Cubic = [f32; 4];

/// A value in terms of one earlier value, `x`.
#[derive(Clone, Copy)]
enum Idiom {
    Polynomial(Cubic),
    Gated(Gated),
}

/// `scale * gate(inner) + shift`, all of it times `x` if `times_x`.
#[derive(Clone, Copy)]
struct Gated {
    gate: Gate,
    inner: Cubic,
    scale: f32,
    shift: f32,
    times_x: bool,
}

#[derive(Clone, Copy)]
enum Gate {
    Clamp(f32, f32),
    Sigmoid,
    Erf,
}

/// Replaces each operation that ends an activation. Those that led up to it may then be unused.
///
/// That gathers constant factors and so rounds in other places. Exact arithmetic allows only a bare clamp.
pub fn recognize(operations: &mut [Operation], arithmetic: Arithmetic) {
    let is_allowed = |operation: &Operation| {
        arithmetic == Arithmetic::Fast
            || matches!(operation, Operation::Number(_) | Operation::Binary(Binary::Min | Binary::Max, ..))
    };
    let original = operations.to_vec();
    // The earliest `x` comes last, since it covers the most.
    for x in (0..original.len()).rev().filter(|x| !matches!(original[*x], Operation::Number(_))) {
        let mut forms: Vec<Option<Idiom>> = Vec::with_capacity(original.len());
        for (index, operation) in original.iter().enumerate() {
            let form = match index == x {
                true => Some(Idiom::Polynomial([0.0, 1.0, 0.0, 0.0])),
                false => form(operation, &forms).filter(|_| is_allowed(operation)),
            };
            if let Some(Idiom::Gated(gated)) = form
                && let Some(activation) = gated.as_activation()
            {
                operations[index] = Operation::Activate(activation, x);
            }
            forms.push(form);
        }
    }
    for (index, operation) in operations.iter_mut().enumerate() {
        *operation = leaky(&original, index).unwrap_or(*operation);
    }
}

/// `0 < x ? x : x * slope`, which rounds the same in one pass.
fn leaky(operations: &[Operation], at: usize) -> Option<Operation> {
    let Operation::Select(condition, x, otherwise) = operations[at] else { return None };
    let Operation::Binary(Binary::Less, bound, compared) = operations[condition] else { return None };
    let (scaled, slope) = with_number(operations, otherwise, Binary::Mul)?;
    let is_leaky = matches!(operations[bound], Operation::Number([0.0, ..])) && compared == x && scaled == x;
    is_leaky.then_some(Operation::Activate(Activation::Leaky { slope }, x))
}

fn form(operation: &Operation, earlier: &[Option<Idiom>]) -> Option<Idiom> {
    let gated = |gate, inner: Cubic, scale, shift| {
        (inner[1..] != [0.0; 3]).then_some(Idiom::Gated(Gated { gate, inner, scale, shift, times_x: false }))
    };
    match *operation {
        Operation::Number([number, ..]) => number.is_finite().then_some(Idiom::Polynomial([number, 0.0, 0.0, 0.0])),
        Operation::Unary(function, x) => match (function, earlier[x]?) {
            (Unary::Sigmoid, Idiom::Polynomial(inner)) => gated(Gate::Sigmoid, inner, 1.0, 0.0),
            (Unary::Tanh, Idiom::Polynomial(inner)) => gated(Gate::Sigmoid, inner.map(|c| 2.0 * c), 2.0, -1.0),
            (Unary::Erf, Idiom::Polynomial(inner)) => gated(Gate::Erf, inner, 1.0, 0.0),
            _ => None,
        },
        Operation::Binary(function, a, b) => match (function, earlier[a]?, earlier[b]?) {
            (Binary::Add, a, b) => sum(a, b).or_else(|| sum(b, a)),
            (Binary::Mul, a, b) => product(a, b).or_else(|| product(b, a)),
            (Binary::Div, a, b) => product(a, Idiom::Polynomial([b.number()?.recip(), 0.0, 0.0, 0.0])),
            (Binary::Max, Idiom::Polynomial(inner), low) => {
                gated(Gate::Clamp(low.number()?, f32::INFINITY), inner, 1.0, 0.0)
            }
            (Binary::Min, Idiom::Polynomial(inner), high) => {
                gated(Gate::Clamp(f32::NEG_INFINITY, high.number()?), inner, 1.0, 0.0)
            }
            (
                Binary::Min,
                Idiom::Gated(Gated { gate: Gate::Clamp(low, old), inner, scale: 1.0, shift: 0.0, times_x: false }),
                high,
            ) => gated(Gate::Clamp(low, old.min(high.number()?)), inner, 1.0, 0.0),
            _ => None,
        },
        _ => None,
    }
}

/// Terms never meet, so nothing cancels that would have rounded or overflowed.
fn sum(a: Idiom, b: Idiom) -> Option<Idiom> {
    match (a, b) {
        (Idiom::Polynomial(a), Idiom::Polynomial(b)) if (0..4).all(|power| a[power] == 0.0 || b[power] == 0.0) => {
            Some(Idiom::Polynomial(std::array::from_fn(|power| a[power] + b[power])))
        }
        // A shift that is large against the gate would round it, even if a later one cancels it.
        (Idiom::Gated(a), _) if !a.times_x && b.number()?.abs() <= a.scale.abs() => {
            Some(Idiom::Gated(Gated { shift: a.shift + b.number()?, ..a }))
        }
        _ => None,
    }
}

/// `b` must be a single term, of a size that keeps the coefficients far from overflow and underflow.
fn product(a: Idiom, b: Idiom) -> Option<Idiom> {
    let Idiom::Polynomial(b) = b else { return None };
    let power = b.iter().position(|c| *c != 0.0).filter(|power| b[power + 1..].iter().all(|c| *c == 0.0))?;
    let times = |c: f32| Some(c * b[power]).filter(|new| c == 0.0 && *new == 0.0 || (1e-4..1e4).contains(&new.abs()));
    match a {
        // Zero times an infinity is not zero.
        Idiom::Polynomial([0.0, 0.0, 0.0, 0.0]) => None,
        Idiom::Polynomial(a) if a[4 - power..].iter().all(|c| *c == 0.0) => {
            let mut shifted = [0.0; 4];
            for (to, from) in shifted[power..].iter_mut().zip(a) {
                *to = times(from)?;
            }
            Some(Idiom::Polynomial(shifted))
        }
        Idiom::Gated(a) if power + usize::from(a.times_x) <= 1 => {
            let scale = times(a.scale)?;
            let shift = times(a.shift)?;
            Some(Idiom::Gated(Gated { scale, shift, times_x: a.times_x || power == 1, ..a }))
        }
        _ => None,
    }
}

impl Idiom {
    fn number(self) -> Option<f32> {
        if let Idiom::Polynomial([number, 0.0, 0.0, 0.0]) = self { Some(number) } else { None }
    }
}

impl Gated {
    fn as_activation(self) -> Option<Activation> {
        Some(match (self.times_x, self.gate, self.inner, self.scale, self.shift) {
            (false, Gate::Clamp(low, high), [0.0, 1.0, 0.0, 0.0], 1.0, 0.0) => Activation::Clamp { low, high },
            (true, Gate::Clamp(low, high), [offset, slope, 0.0, 0.0], scale @ 0.0.., 0.0) => {
                let [slope, offset, low, high] = [slope, offset, low, high].map(|number| number * scale);
                Activation::HardSwish { slope, offset, low, high }
            }
            (true, Gate::Sigmoid, [0.0, slope, 0.0, 0.0], 1.0, 0.0) => Activation::Swish { slope },
            (true, Gate::Sigmoid, [0.0, slope, 0.0, cubic], 1.0, 0.0) => Activation::CubicSwish { slope, cubic },
            (true, Gate::Erf, [0.0, slope, 0.0, 0.0], 0.5, 0.5) => Activation::Gelu { slope },
            _ => return None,
        })
    }
}
