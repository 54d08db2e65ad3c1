//! Functions of complex numbers, on their real and imaginary parts.

use crate::args;
use crate::ops::term::Term;

/// The two parts have one dtype, and shapes that broadcast.
#[derive(Clone, Copy)]
pub(super) struct Complex<'c> {
    pub re: Term<'c>,
    pub im: Term<'c>,
}

pub(super) type Function = for<'c> fn(Complex<'c>) -> Complex<'c>;

const FUNCTIONS: [(&str, Function); 19] = [
    ("exp", |z| z.exp()),
    ("exp2", |z| z.scaled(std::f64::consts::LN_2).exp()),
    ("expm1", |z| z.expm1()),
    ("log", |z| z.log()),
    ("log2", |z| z.log().scaled(std::f64::consts::LOG2_E)),
    ("log10", |z| z.log().scaled(std::f64::consts::LOG10_E)),
    ("log1p", |z| z.log1p()),
    ("sqrt", |z| z.sqrt()),
    ("rsqrt", |z| z.sqrt().reciprocal()),
    ("reciprocal", |z| z.reciprocal()),
    ("sinh", |z| z.sinh()),
    ("cosh", |z| z.cosh()),
    ("tanh", |z| z.tanh()),
    ("sin", |z| z.swapped().sinh().swapped()),
    ("cos", |z| z.swapped().cosh().conjugate()),
    ("tan", |z| z.swapped().tanh().swapped()),
    ("sigmoid", |z| z.scaled(-1.0).exp().plus(1.0).reciprocal()),
    ("sgn", |z| z.sign()),
    ("square", |z| z.times(z)),
];

/// The function of one operand that has this name in PyTorch.
pub(super) fn function(name: &str) -> Option<Function> {
    FUNCTIONS.iter().find(|(known, _)| *known == name).map(|(_, function)| *function)
}

fn of<'c>(function: &str, x: Term<'c>) -> Term<'c> {
    x.apply(function, args![])
}

/// A product in which a zero on the right wins over an infinity, so that a real number stays one.
fn scaling<'c>(size: Term<'c>, direction: Term<'c>) -> Term<'c> {
    direction.eq(0).pick(direction, size * direction)
}

impl<'c> Complex<'c> {
    /// With the parts along a new last dim.
    pub fn pairs(self) -> Term<'c> {
        let shape = self.re.c.broadcast(&self.re.shape(), &self.im.shape());
        self.re.c.stack(vec![self.re.expand(&shape), self.im.expand(&shape)], -1)
    }

    fn swapped(self) -> Self {
        Complex { re: self.im, im: self.re }
    }

    fn conjugate(self) -> Self {
        Complex { im: -self.im, ..self }
    }

    fn scaled(self, factor: f64) -> Self {
        Complex { re: self.re * factor, im: self.im * factor }
    }

    fn plus(self, addend: f64) -> Self {
        Complex { re: self.re + addend, ..self }
    }

    pub fn abs(self) -> Term<'c> {
        self.re.apply("hypot", args![self.im])
    }

    pub fn is_zero(self) -> Term<'c> {
        self.re.eq(0).and(self.im.eq(0))
    }

    pub fn times(self, other: Self) -> Self {
        Complex { re: self.re * other.re - self.im * other.im, im: self.re * other.im + self.im * other.re }
    }

    /// The divisor is scaled first, so that its square cannot overflow.
    pub fn over(self, other: Self) -> Self {
        let scale = other.re.abs().at_least(other.im.abs());
        let unit = Complex { re: other.re / scale, im: other.im / scale };
        let product = self.times(unit.conjugate());
        let norm = unit.re * unit.re + unit.im * unit.im;
        let divide = |part: Term<'c>, own: Term<'c>| scale.eq(0).pick(own, part / norm) / scale;
        Complex { re: divide(product.re, self.re), im: divide(product.im, self.im) }
    }

    fn reciprocal(self) -> Self {
        let [re, im] = [1, 0].map(|number| self.re.c.scalar(number, self.re.dtype()));
        Complex { re, im }.over(self)
    }

    fn sign(self) -> Self {
        let size = self.is_zero().pick(1, self.abs());
        Complex { re: self.re / size, im: self.im / size }
    }

    fn exp(self) -> Self {
        let size = self.re.exp();
        Complex { re: size * of("cos", self.im), im: scaling(size, of("sin", self.im)) }
    }

    fn expm1(self) -> Self {
        let half_sine = of("sin", self.im * 0.5);
        Complex { re: of("expm1", self.re) * of("cos", self.im) - half_sine * half_sine * 2, ..self.exp() }
    }

    pub fn angle(self) -> Term<'c> {
        self.im.apply("atan2", args![self.re])
    }

    fn log(self) -> Self {
        Complex { re: self.abs().log(), im: self.angle() }
    }

    fn log1p(self) -> Self {
        let plain = self.plus(1.0).log();
        let near_zero = (self.re * (self.re + 2) + self.im * self.im).log1p() * 0.5;
        Complex { re: self.abs().lt(0.5).pick(near_zero, plain.re), ..plain }
    }

    /// The larger part comes from a sum, and the other from that, so that nothing cancels.
    fn sqrt(self) -> Self {
        let larger = (self.abs() * 0.5 + self.re.abs() * 0.5).sqrt();
        let smaller = larger.eq(0).pick(0, self.im.abs() / (larger * 2));
        let is_right = self.re.ge(0);
        Complex {
            re: is_right.pick(larger, smaller),
            im: is_right.pick(smaller, larger).apply("copysign.Tensor", args![self.im]),
        }
    }

    fn sinh(self) -> Self {
        Complex { re: of("sinh", self.re) * of("cos", self.im), im: scaling(of("cosh", self.re), of("sin", self.im)) }
    }

    fn cosh(self) -> Self {
        Complex { re: of("cosh", self.re) * of("cos", self.im), im: scaling(of("sinh", self.re), of("sin", self.im)) }
    }

    /// By the formula for a sum, whose terms are all bounded.
    fn tanh(self) -> Self {
        let [sine, cosine] = [of("sin", self.im), of("cos", self.im)];
        let real = self.re.tanh();
        let secant = of("cosh", self.re).reciprocal();
        let norm = cosine * cosine + real * real * sine * sine;
        Complex { re: real / norm, im: sine * cosine * secant * secant / norm }
    }

    /// As PyTorch does, this takes the more exact way for the exponents that have one.
    pub fn pow_by_shortcut(self, exponent: f64) -> Option<Self> {
        let root = match exponent.abs() {
            0.5 => self.sqrt(),
            1.0 => self,
            2.0 => self.times(self),
            3.0 => self.times(self).times(self),
            _ => return None,
        };
        Some(if exponent < 0.0 { root.reciprocal() } else { root })
    }

    pub fn pow(self, exponent: Self) -> Self {
        let general = self.log().times(exponent).exp();
        let vanishes = self.is_zero().and(exponent.re.gt(0));
        let part = |own: Term<'c>, of_one: i64| exponent.is_zero().pick(of_one, vanishes.pick(0, own));
        Complex { re: part(general.re, 1), im: part(general.im, 0) }
    }
}
