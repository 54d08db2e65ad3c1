//! One step of a formula on a run of elements.

use std::slice::{from_raw_parts, from_raw_parts_mut};

use depute_ir::formula::{Binary, Step, Unary};
use depute_ir::{DType, Element, Flag, Scalar};

use crate::simd::{InstructionSet, doubles};

/// Those of the sources that the step reads, and the target, hold `count` elements. The target overlaps none of them.
pub struct Run<'a> {
    pub instructions: InstructionSet,
    pub step: &'a Step,
    pub sources: [*const u8; 3],
    pub target: *mut u8,
    pub count: usize,
}

/// It gives false for a division of integers by zero.
pub type Pass = unsafe fn(&Run<'_>) -> bool;

impl Run<'_> {
    /// # Safety
    /// The step has that source, whose elements are `T`.
    #[inline(always)]
    unsafe fn source<T>(&self, position: usize) -> &[T] {
        // SAFETY: as above.
        unsafe { from_raw_parts(self.sources[position].cast(), self.count) }
    }

    /// # Safety
    /// The step has `N` sources of `T`, and a target of `U`.
    #[inline(always)]
    unsafe fn map<const N: usize, T: Copy, U>(&self, function: impl Fn([T; N]) -> U) -> bool {
        // SAFETY: as above.
        let (sources, target) = unsafe {
            (
                std::array::from_fn::<_, N, _>(|at| self.source::<T>(at)),
                from_raw_parts_mut(self.target.cast::<U>(), self.count),
            )
        };
        self.instructions.vectorized(
            #[inline(always)]
            move || {
                for (at, target) in target.iter_mut().enumerate() {
                    // SAFETY: each source is as long as the target.
                    *target = function(std::array::from_fn(|source| unsafe { *sources[source].get_unchecked(at) }));
                }
            },
        );
        true
    }

    /// # Safety
    /// As for [`source`](Self::source).
    #[inline(always)]
    unsafe fn all<T: Copy>(&self, position: usize, holds: impl Fn(T) -> bool) -> bool {
        // SAFETY: as above.
        let source = unsafe { self.source::<T>(position) };
        self.instructions.vectorized(
            #[inline(always)]
            || source.iter().fold(true, |all, value| all & holds(*value)),
        )
    }
}

/// A pass that applies a function to each element. That must be inlined, to be compiled with the loop's instructions.
macro_rules! pass {
    (|$($operand:ident),+: $type:ty| $value:expr) => {
        // SAFETY: the one who runs a pass gives it the sources of the step and the dtype that it was chosen for.
        |run: &Run<'_>| unsafe { run.map(#[inline(always)] |[$($operand),+]: [$type; _]| $value) }
    };
}

/// How to do a step on elements of `dtype`.
pub fn of_step(step: &Step, dtype: DType) -> Option<Pass> {
    match dtype {
        DType::U8 => on_integers::<u8>(step),
        DType::I8 => on_integers::<i8>(step),
        DType::I16 => on_integers::<i16>(step),
        DType::I32 => on_integers::<i32>(step),
        DType::I64 => on_integers::<i64>(step),
        DType::F64 => on_doubles(step),
        _ => None,
    }
}

fn select<T: Element>() -> Pass {
    pass!(|condition, then, otherwise: T| if condition == T::zeroed() { otherwise } else { then })
}

fn on_integers<T: Element<Wide = i64>>(step: &Step) -> Option<Pass> {
    macro_rules! with_loops_for {
        ($($function:ident)*) => {
            match *step {
                Step::Unary(Unary::Neg, _) => pass!(|x: T| T::narrow(Unary::Neg.apply_to_integer(x.widen()))),
                Step::Unary(Unary::Abs, _) => pass!(|x: T| T::narrow(Unary::Abs.apply_to_integer(x.widen()))),
                Step::Unary(..) => pass!(|x: T| x),
                $(Step::Binary(Binary::$function, ..) => |run: &Run<'_>| {
                    let apply: Pass =
                        pass!(|a, b: T| T::narrow(Binary::$function.apply_to_integers(a.widen(), b.widen())));
                    // SAFETY: the step has two sources of `T`.
                    unsafe {
                        (!Binary::$function.divides() || run.all(1, |divisor: T| divisor != T::zeroed())) && apply(run)
                    }
                },)*
                Step::Select(..) => select::<T>(),
                _ => return None,
            }
        };
    }
    Some(with_loops_for!(
        Add Sub Mul Div FloorDiv Fmod Remainder Pow Min Max Equal NotEqual Less LessEqual And Or Xor
        ShiftLeft ShiftRight
    ))
}

fn on_doubles(step: &Step) -> Option<Pass> {
    macro_rules! with_loops_for {
        ($($unary:ident)*, $($binary:ident)*) => {
            match *step {
                $(Step::Unary(Unary::$unary, _) => pass!(|x: f64| Unary::$unary.apply(x)),)*
                $(Step::Binary(Binary::$binary, ..) => pass!(|a, b: f64| Binary::$binary.apply(a, b)),)*
                Step::Unary(Unary::Exp, _) => pass!(|x: f64| doubles::exp(x)),
                Step::Unary(Unary::Log, _) => pass!(|x: f64| doubles::log(x)),
                Step::Unary(Unary::Tanh, _) => pass!(|x: f64| doubles::tanh(x)),
                Step::Unary(Unary::Sigmoid, _) => pass!(|x: f64| doubles::sigmoid(x)),
                Step::Unary(..) | Step::Binary(..) => any_on_doubles,
                Step::Select(..) => select::<f64>(),
                _ => return None,
            }
        };
    }
    Some(with_loops_for!(Neg Abs Floor Ceil Trunc Round Sqrt, Add Sub Mul Div Min Max Equal NotEqual Less LessEqual))
}

/// # Safety
/// The step's sources and its target are of f64.
unsafe fn any_on_doubles(run: &Run<'_>) -> bool {
    // SAFETY: as above.
    unsafe {
        match *run.step {
            Step::Unary(wave @ (Unary::Sin | Unary::Cos), _)
                if run.all(0, |x: f64| x.abs() < doubles::LARGEST_ANGLE) =>
            {
                let quarters = u64::from(wave == Unary::Cos);
                run.map(
                    #[inline(always)]
                    move |[x]: [f64; 1]| doubles::sin_after(quarters, x),
                )
            }
            Step::Unary(function, _) => run.map(|[x]: [f64; 1]| function.apply(x)),
            Step::Binary(function, ..) => run.map(|[a, b]: [f64; 2]| function.apply(a, b)),
            _ => true,
        }
    }
}

/// Instantiates a function for the dtypes that have conversions, and gives `None` for the others.
macro_rules! by_plain_element {
    ($dtype:expr, $function:ident$(::<$first:ty, _>)?($($arg:expr),*)) => {
        match $dtype {
            DType::Bool => $function::<$($first,)? Flag>($($arg),*),
            DType::U8 => $function::<$($first,)? u8>($($arg),*),
            DType::I8 => $function::<$($first,)? i8>($($arg),*),
            DType::I16 => $function::<$($first,)? i16>($($arg),*),
            DType::I32 => $function::<$($first,)? i32>($($arg),*),
            DType::I64 => $function::<$($first,)? i64>($($arg),*),
            DType::F32 => $function::<$($first,)? f32>($($arg),*),
            DType::F64 => $function::<$($first,)? f64>($($arg),*),
            _ => None,
        }
    };
}

pub fn conversion(from: DType, to: DType) -> Option<Pass> {
    fn from_element<T: Element>(to: DType) -> Option<Pass> {
        by_plain_element!(to, between::<T, _>())
    }
    fn between<T: Element, U: Element>() -> Option<Pass> {
        Some(pass!(|x: T| U::narrow(x.widen())))
    }
    match (from, to) {
        (DType::F32, DType::I32) => Some(truncated::<i32>),
        (DType::F32, DType::I64) => Some(truncated::<i64>),
        _ => by_plain_element!(from, from_element(to)),
    }
}

/// # Safety
/// The source is of f32, and the target of `U`.
unsafe fn truncated<U: Element>(run: &Run<'_>) -> bool {
    // SAFETY: as above. The conversion without a check, which alone vectorizes, is of values that lie within i32.
    unsafe {
        match run.all(0, |x: f32| x.abs() < i32::MAX as f32) {
            true => run.map(
                #[inline(always)]
                |[x]: [f32; 1]| U::narrow(i64::from(x.to_int_unchecked::<i32>())),
            ),
            false => run.map(|[x]: [f32; 1]| U::narrow(x.widen().to_i64())),
        }
    }
}
