//! Reductions over dims that lie next to each other.

use depute_ir::ops::{Args, Kernel};
use depute_ir::{DType, Element, Flag, Result, Scalar};
use half::bf16;

use crate::simd::InstructionSet;

/// The values that are folded side by side.
const STRANDS: usize = 32;

/// The operand as planes of `length` rows, which are folded, and `inner` columns.
#[derive(Clone, Copy)]
struct Planes {
    length: usize,
    inner: usize,
    instructions: InstructionSet,
}

pub fn kernel(args: &Args<'_>, result: DType, instructions: InstructionSet) -> Result<Option<Kernel>> {
    let shape = args.shape("self")?;
    let axes = args.reduced_axes("dim", shape.len())?;
    let (Some(&first), Some(&last)) = (axes.first(), axes.last()) else { return Ok(None) };
    if last - first >= axes.len() {
        return Ok(None);
    }
    let planes = Planes {
        length: shape[first..=last].iter().product(),
        inner: shape[last + 1..].iter().product(),
        instructions,
    };
    let name = args.op().family();
    let dtype = args.tensor("self")?.dtype;
    Ok(match (name, dtype, result) {
        ("aten.sum", DType::Bool, DType::I64) if planes.length <= i32::MAX as usize => {
            Some(planes.sum::<Flag, i32, i64>())
        }
        ("aten.sum", DType::I32, DType::I64) => Some(planes.sum::<i32, i64, i64>()),
        ("aten.sum", DType::I64, DType::I64) => Some(planes.sum::<i64, i64, i64>()),
        ("aten.sum", DType::F64, DType::F64) => Some(planes.sum::<f64, f64, f64>()),
        // With f32 sums, as in PyTorch. Those of a very long row would lose more than rounding to bf16 does.
        ("aten.sum", DType::BF16, DType::BF16) if planes.length < 1 << 16 => Some(planes.sum::<bf16, f32, bf16>()),
        ("aten.prod", DType::F32, DType::F32) => Some(planes.folding::<f32, f32, f32>(1.0, |a, b| a * b)),
        ("aten.sum" | "aten.prod", ..) => None,
        (_, DType::I32, _) => Some(planes.extreme::<i32, i32>(name, [i32::MIN, i32::MAX])),
        (_, DType::I64, _) => Some(planes.extreme::<i64, i64>(name, [i64::MIN, i64::MAX])),
        (_, DType::BF16, _) => Some(planes.extreme::<bf16, f32>(name, [f32::NEG_INFINITY, f32::INFINITY])),
        (_, DType::F32, _) => Some(planes.extreme::<f32, f32>(name, [f32::NEG_INFINITY, f32::INFINITY])),
        (_, DType::F64, _) => Some(planes.extreme::<f64, f64>(name, [f64::NEG_INFINITY, f64::INFINITY])),
        _ => None,
    })
}

#[inline(always)]
fn converted<T: Element, U: Element>(element: T) -> U {
    U::narrow(element.widen())
}

#[inline(always)]
fn is_nan<T: Element>(element: T) -> bool {
    element.widen().is_nan()
}

#[inline(always)]
fn fold_run<T: Element, A: Element>(run: &[T], identity: A, combine: impl Fn(A, A) -> A) -> A {
    let (chunks, rest) = run.as_chunks::<STRANDS>();
    let total = rest.iter().fold(identity, |total, element| combine(total, converted(*element)));
    if chunks.is_empty() {
        return total;
    }
    let mut strands = [identity; STRANDS];
    for chunk in chunks {
        for (strand, element) in strands.iter_mut().zip(chunk) {
            *strand = combine(*strand, converted(*element));
        }
    }
    strands.into_iter().fold(total, combine)
}

impl Planes {
    /// Of elements `T`, in `A`, to results `U`.
    fn sum<T: Element, A: Element, U: Element>(self) -> Kernel {
        self.folding::<T, A, U>(
            A::zeroed(),
            #[inline(always)]
            |a, b| A::narrow(a.widen().plus(b.widen())),
        )
    }

    fn folding<T: Element, A: Element, U: Element>(
        self,
        identity: A,
        combine: impl Fn(A, A) -> A + Copy + Send + 'static,
    ) -> Kernel {
        let Planes { length, inner, instructions } = self;
        let mut totals = vec![identity; inner];
        Box::new(move |inputs, outputs| {
            let planes = inputs[0].as_slice::<T>().chunks_exact(length * inner);
            let results = outputs[0].as_mut_slice::<U>().chunks_exact_mut(inner);
            let totals = &mut totals[..];
            instructions.vectorized(
                #[inline(always)]
                move || {
                    for (plane, results) in planes.zip(results) {
                        if let [only] = results {
                            *only = converted(fold_run(plane, identity, combine));
                            continue;
                        }
                        totals.fill(identity);
                        for row in plane.chunks_exact(inner) {
                            totals
                                .iter_mut()
                                .zip(row)
                                .for_each(|(total, element)| *total = combine(*total, converted(*element)));
                        }
                        results.iter_mut().zip(&*totals).for_each(|(result, total)| *result = converted(*total));
                    }
                },
            );
            Ok(())
        })
    }

    /// Of elements `T`, which are compared as `A`.
    fn extreme<T: Element, A: Element>(self, op: &str, [least, greatest]: [A; 2]) -> Kernel {
        match op.ends_with("max") {
            true => self.preferring::<T, A>(
                op,
                least,
                #[inline(always)]
                |old, new| new > old,
            ),
            false => self.preferring::<T, A>(
                op,
                greatest,
                #[inline(always)]
                |old, new| new < old,
            ),
        }
    }

    fn preferring<T: Element, A: Element>(
        self,
        op: &str,
        worst: A,
        is_better: impl Fn(A, A) -> bool + Copy + Send + 'static,
    ) -> Kernel {
        let better = move |old: A, new: A| if is_better(old, new) | is_nan(new) { new } else { old };
        if !op.starts_with("aten.arg") {
            return self.folding::<T, A, T>(worst, better);
        }
        let Planes { length, inner, instructions } = self;
        let mut best = vec![worst; inner];
        Box::new(move |inputs, outputs| {
            let planes = inputs[0].as_slice::<T>().chunks_exact(length * inner);
            let results = outputs[0].as_mut_slice::<i64>().chunks_exact_mut(inner);
            let best = &mut best[..];
            instructions.vectorized(
                #[inline(always)]
                move || {
                    for (plane, indices) in planes.zip(results) {
                        if let [only] = indices {
                            *only = first_position(plane, fold_run(plane, worst, better)) as i64;
                            continue;
                        }
                        best.fill(worst);
                        indices.fill(0);
                        for (row, number) in plane.chunks_exact(inner).zip(0..) {
                            for ((old, index), element) in best.iter_mut().zip(&mut *indices).zip(row) {
                                let new = converted(*element);
                                let wins = is_better(*old, new) | (is_nan(new) & !is_nan(*old));
                                (*old, *index) = (if wins { new } else { *old }, if wins { number } else { *index });
                            }
                        }
                    }
                },
            );
            Ok(())
        })
    }
}

/// Where the extreme of a run first is. If there is a NaN, that is the extreme.
#[inline(always)]
fn first_position<T: Element, A: Element>(run: &[T], extreme: A) -> usize {
    let is_it = |element: &T| (converted::<T, A>(*element) == extreme) | is_nan(*element);
    let mut start = 0;
    for chunk in run.as_chunks::<STRANDS>().0 {
        if chunk.iter().fold(false, |found, element| found | is_it(element)) {
            break;
        }
        start += STRANDS;
    }
    start + run[start..].iter().position(is_it).unwrap_or(0)
}
