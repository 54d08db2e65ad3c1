//! What the symbols' ranges prove about a dim, by interval arithmetic.

use super::{Atom, Dim, Operator};

/// `i64::MIN` and `i64::MAX` stand for the infinities.
#[derive(Clone, Copy)]
pub(super) struct Interval {
    pub low: i64,
    pub high: i64,
}

const EVERYTHING: Interval = Interval { low: i64::MIN, high: i64::MAX };

fn is_infinite(bound: i64) -> bool {
    bound == i64::MIN || bound == i64::MAX
}

impl Interval {
    fn point(value: i64) -> Self {
        Interval { low: value, high: value }
    }

    fn plus(self, other: Self) -> Self {
        let add =
            |a: i64, b: i64, infinity| if a == infinity || b == infinity { infinity } else { a.saturating_add(b) };
        Interval { low: add(self.low, other.low, i64::MIN), high: add(self.high, other.high, i64::MAX) }
    }

    fn times(self, other: Self) -> Self {
        self.corners(other, |a, b| match a.signum() * b.signum() {
            1 if is_infinite(a) || is_infinite(b) => i64::MAX,
            -1 if is_infinite(a) || is_infinite(b) => i64::MIN,
            _ => a.saturating_mul(b),
        })
    }

    fn floor_div(self, divisor: Self) -> Self {
        if divisor.low < 0 || divisor.high < 1 {
            return EVERYTHING;
        }
        // Division by zero fails when it is evaluated, so zero need not be covered.
        let divisor = Interval { low: divisor.low.max(1), ..divisor };
        self.corners(divisor, |a, b| if is_infinite(a) { a } else { a.div_euclid(b) })
    }

    fn corners(self, other: Self, apply: impl Fn(i64, i64) -> i64) -> Self {
        let pairs = [(self.low, other.low), (self.low, other.high), (self.high, other.low), (self.high, other.high)];
        let [a, b, c, d] = pairs.map(|(x, y)| apply(x, y));
        Interval { low: a.min(b).min(c).min(d), high: a.max(b).max(c).max(d) }
    }
}

impl Atom {
    fn bounds(&self) -> Interval {
        match self {
            Atom::Symbol(symbol) => Interval { low: *symbol.range().start(), high: *symbol.range().end() },
            Atom::Binary(kind, left, right) => {
                let a = left.bounds();
                let b = right.bounds();
                match kind {
                    Operator::FloorDiv => a.floor_div(b),
                    Operator::Min => Interval { low: a.low.min(b.low), high: a.high.min(b.high) },
                    Operator::Max => Interval { low: a.low.max(b.low), high: a.high.max(b.high) },
                }
            }
        }
    }
}

impl Dim {
    /// A number that it never exceeds, if the ranges of its symbols give one.
    pub fn upper_bound(&self) -> Option<i64> {
        Some(self.bounds().high).filter(|high| *high != i64::MAX)
    }

    pub(super) fn bounds(&self) -> Interval {
        if let Some(value) = self.as_const() {
            return Interval::point(value);
        }
        self.polynomial().iter().fold(Interval::point(0), |sum, term| {
            let start = Interval::point(term.coefficient);
            sum.plus(term.factors.iter().fold(start, |product, atom| product.times(atom.bounds())))
        })
    }

    /// Whether `self <= other` whatever the symbols are. False means unproven.
    pub fn surely_at_most(&self, other: impl Into<Dim>) -> bool {
        let other = other.into();
        if let (Some(a), Some(b)) = (self.as_const(), other.as_const()) {
            return a <= b;
        }
        let high = self.bounds().high;
        other == i64::MAX || (high != i64::MAX && high <= other.bounds().low) || (other - self).bounds().low >= 0
    }

    /// Whether the two could be equal. Shape rules settle for this, and run again once sizes are known.
    pub fn may_equal(&self, other: &Dim) -> bool {
        if let (Some(a), Some(b)) = (self.as_const(), other.as_const()) {
            return a == b;
        }
        self == other || {
            let difference = (self - other).bounds();
            difference.low <= 0 && 0 <= difference.high
        }
    }
}
