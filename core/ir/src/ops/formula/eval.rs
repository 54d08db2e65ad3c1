//! The reference kernel of every pointwise op.

use super::{Binary, Formula, Step, Unary};
use crate::error::ensure;
use crate::ops::{Args, Kernel};
use crate::{DType, NodeId, Result, Scalar, Sizes, Strided, TensorRef};

/// Elements per pass, over which the cost of interpreting a step is spread.
const BLOCK: usize = 128;

impl Unary {
    /// The function in double precision.
    #[inline(always)]
    pub fn apply(self, x: f64) -> f64 {
        match self {
            Unary::Neg => -x,
            Unary::Abs => x.abs(),
            Unary::Floor => x.floor(),
            Unary::Ceil => x.ceil(),
            Unary::Trunc => x.trunc(),
            Unary::Round => x.round_ties_even(),
            Unary::Sqrt => x.sqrt(),
            Unary::Exp => x.exp(),
            Unary::Expm1 => x.exp_m1(),
            Unary::Log => x.ln(),
            Unary::Log2 => x.log2(),
            Unary::Log10 => x.log10(),
            Unary::Log1p => x.ln_1p(),
            Unary::Sin => x.sin(),
            Unary::Cos => x.cos(),
            Unary::Tan => x.tan(),
            Unary::Asin => x.asin(),
            Unary::Acos => x.acos(),
            Unary::Atan => x.atan(),
            Unary::Sinh => x.sinh(),
            Unary::Cosh => x.cosh(),
            Unary::Tanh => x.tanh(),
            Unary::Asinh => libm::asinh(x),
            Unary::Acosh => libm::acosh(x),
            Unary::Atanh => libm::atanh(x),
            Unary::Erf => libm::erf(x),
            Unary::Erfc => libm::erfc(x),
            Unary::Lgamma => libm::lgamma(x),
            Unary::Sigmoid => 1.0 / (1.0 + (-x).exp()),
        }
    }

    /// Of the others, only the roundings are computed in integers.
    #[inline(always)]
    pub fn apply_to_integer(self, x: i64) -> i64 {
        match self {
            Unary::Neg => x.wrapping_neg(),
            Unary::Abs => x.wrapping_abs(),
            _ => x,
        }
    }
}

impl Binary {
    /// The function in double precision. The bitwise ones, which no float formula holds, give NaN.
    #[inline(always)]
    pub fn apply(self, a: f64, b: f64) -> f64 {
        let signs_differ = |remainder: f64| remainder != 0.0 && (remainder < 0.0) != (b < 0.0);
        match self {
            Binary::Add => a + b,
            Binary::Sub => a - b,
            Binary::Mul => a * b,
            Binary::Div => a / b,
            Binary::FloorDiv if b == 0.0 => a / b,
            Binary::FloorDiv => ((a - a % b) / b).round() - f64::from(signs_differ(a % b)),
            Binary::Fmod => a % b,
            Binary::Remainder => a % b + if signs_differ(a % b) { b } else { 0.0 },
            Binary::Pow => a.powf(b),
            Binary::Atan2 => a.atan2(b),
            Binary::CopySign => a.copysign(b),
            Binary::Min | Binary::Max if a.is_nan() || b.is_nan() => f64::NAN,
            Binary::Min => a.min(b),
            Binary::Max => a.max(b),
            Binary::Equal => f64::from(a == b),
            Binary::NotEqual => f64::from(a != b),
            Binary::Less => f64::from(a < b),
            Binary::LessEqual => f64::from(a <= b),
            Binary::And | Binary::Or | Binary::Xor | Binary::ShiftLeft | Binary::ShiftRight => f64::NAN,
        }
    }

    /// Whether on integers its second operand must not be zero.
    #[inline(always)]
    pub fn divides(self) -> bool {
        matches!(self, Binary::Div | Binary::FloorDiv | Binary::Fmod | Binary::Remainder)
    }

    /// The function on integers, which wrap around. Those that no integer formula holds give zero.
    #[inline(always)]
    pub fn apply_to_integers(self, a: i64, b: i64) -> i64 {
        // Without a branch, since signs are hard to predict.
        let signs_differ = || (a.wrapping_rem(b) != 0) & ((a < 0) != (b < 0));
        match self {
            Binary::Add => a.wrapping_add(b),
            Binary::Sub => a.wrapping_sub(b),
            Binary::Mul => a.wrapping_mul(b),
            Binary::Div => a.wrapping_div(b),
            Binary::FloorDiv => a.wrapping_div(b) - i64::from(signs_differ()),
            Binary::Fmod => a.wrapping_rem(b),
            Binary::Remainder => a.wrapping_rem(b) + if signs_differ() { b } else { 0 },
            Binary::Pow if a == 1 || a == -1 => a.pow((b & 1) as u32),
            Binary::Pow => u32::try_from(b).map_or(0, |exponent| a.wrapping_pow(exponent)),
            Binary::Min => a.min(b),
            Binary::Max => a.max(b),
            Binary::Equal => i64::from(a == b),
            Binary::NotEqual => i64::from(a != b),
            Binary::Less => i64::from(a < b),
            Binary::LessEqual => i64::from(a <= b),
            Binary::And => a & b,
            Binary::Or => a | b,
            Binary::Xor => a ^ b,
            Binary::ShiftLeft => u32::try_from(b).ok().and_then(|by| a.checked_shl(by)).unwrap_or(0),
            Binary::ShiftRight => a >> if (0..64).contains(&b) { b } else { 63 },
            Binary::Atan2 | Binary::CopySign => 0,
        }
    }
}

trait Lane: Scalar {
    fn unary(function: Unary, x: Self) -> Self;
    fn binary(function: Binary, a: Self, b: Self) -> Result<Self>;
}

impl Lane for f64 {
    fn unary(function: Unary, x: f64) -> f64 {
        function.apply(x)
    }

    #[inline(always)]
    fn binary(function: Binary, a: f64, b: f64) -> Result<f64> {
        Ok(function.apply(a, b))
    }
}

impl Lane for i64 {
    fn unary(function: Unary, x: i64) -> i64 {
        function.apply_to_integer(x)
    }

    #[inline(always)]
    fn binary(function: Binary, a: i64, b: i64) -> Result<i64> {
        ensure!(!(function.divides() && b == 0), "integer division by zero");
        Ok(function.apply_to_integers(a, b))
    }
}

pub(crate) fn kernel(args: &Args<'_>, formula: Formula, shape: &[usize]) -> Result<Kernel> {
    let count = shape.iter().product();
    let layout = |id: &NodeId| {
        let own = Strided::contiguous(&args.shape_of(*id)?);
        // One long row is read faster than many short ones.
        Ok(match own.numel() {
            own_count if own_count == count => Strided::contiguous(&[count]),
            1 => Strided::contiguous(&[]).broadcast_to(&[count]),
            _ => own.broadcast_to(shape),
        })
    };
    let layouts = formula.operands.iter().map(layout).collect::<Result<Vec<_>>>()?;
    // An i64 would turn the upper half of u64 negative.
    let widens_u64 = formula.compute == DType::U64 && formula.result.is_float();
    if formula.compute.is_float() || widens_u64 {
        typed::<f64>(formula, layouts)
    } else {
        typed::<i64>(formula, layouts)
    }
}

fn typed<S: Lane>(formula: Formula, layouts: Vec<Strided>) -> Result<Kernel> {
    // Bools are computed as integers, so that `True + True` is still true.
    let arithmetic = if formula.compute == DType::Bool { DType::I64 } else { formula.compute.arithmetic() };
    let number_type = if formula.result == DType::Bool { formula.compute } else { arithmetic };
    let mut registers = vec![[S::default(); BLOCK]; formula.steps.len()];
    for (register, step) in registers.iter_mut().zip(&formula.steps) {
        match step {
            Step::Float(value) => register.fill(number_type.round(S::from_f64(*value))),
            Step::Int(dim) => register.fill(number_type.round(S::from_i64(Sizes::new().eval(dim)?))),
            _ => {}
        }
    }
    Ok(Box::new(move |inputs, outputs| {
        let output = &mut outputs[0];
        for start in (0..output.numel()).step_by(BLOCK) {
            let count = BLOCK.min(output.numel() - start);
            for (index, step) in formula.steps.iter().enumerate() {
                let (earlier, rest) = registers.split_at_mut(index);
                let target = &mut rest[0][..count];
                match *step {
                    Step::Operand(operand) => {
                        let input = inputs[formula.operands[operand].index()];
                        let dtype = if input.shape.is_empty() { number_type } else { formula.compute };
                        load(target, input, &layouts[operand], start, dtype);
                    }
                    Step::Narrow(x) => {
                        target.iter_mut().zip(earlier[x]).for_each(|(value, wide)| *value = formula.compute.round(wide))
                    }
                    _ => apply(target, step, earlier, arithmetic)?,
                }
            }
            let results = &registers[registers.len() - 1][..count];
            results.iter().enumerate().for_each(|(lane, value)| output.set(start + lane, *value));
        }
        Ok(())
    }))
}

fn load<S: Lane>(target: &mut [S], input: TensorRef<'_>, layout: &Strided, start: usize, dtype: DType) {
    let (row, stride) = layout.shape.last().zip(layout.strides.last()).map_or((1, 0), |(row, stride)| (*row, *stride));
    let mut done = 0;
    while done < target.len() {
        let first = layout.position(start + done);
        let run = (row - (start + done) % row).min(target.len() - done);
        for (step, value) in target[done..done + run].iter_mut().enumerate() {
            *value = input.get(first + step * stride);
        }
        done += run;
    }
    if input.dtype != dtype {
        target.iter_mut().for_each(|value| *value = dtype.round(*value));
    }
}

fn apply<S: Lane>(target: &mut [S], step: &Step, earlier: &[[S; BLOCK]], dtype: DType) -> Result<()> {
    let lanes = target.iter_mut().enumerate();
    match *step {
        Step::Unary(function, x) => lanes.for_each(|(lane, value)| *value = S::unary(function, earlier[x][lane])),
        Step::Binary(function, a, b) => {
            // A loop of its own for each cheap function, or choosing the function would cost more than applying it.
            macro_rules! with_loops_for {
                ($($cheap:ident)*) => {
                    match function {
                        $(Binary::$cheap => pairwise(target, Binary::$cheap, &earlier[a], &earlier[b])?,)*
                        _ => pairwise(target, function, &earlier[a], &earlier[b])?,
                    }
                };
            }
            with_loops_for!(Add Sub Mul Min Max Equal NotEqual Less LessEqual And Or);
        }
        Step::Select(condition, a, b) => {
            let chosen = |lane: usize| if earlier[condition][lane] == S::default() { b } else { a };
            lanes.for_each(|(lane, value)| *value = earlier[chosen(lane)][lane]);
            return Ok(());
        }
        _ => return Ok(()),
    }
    if dtype.size() < 8 {
        target.iter_mut().for_each(|value| *value = dtype.round(*value));
    }
    Ok(())
}

#[inline(always)]
fn pairwise<S: Lane>(target: &mut [S], function: Binary, a: &[S], b: &[S]) -> Result<()> {
    for ((value, a), b) in target.iter_mut().zip(a).zip(b) {
        *value = S::binary(function, *a, *b)?;
    }
    Ok(())
}
