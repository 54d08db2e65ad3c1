//! Kernels for the dtypes and ops that the vectors of f32 do not serve. They are plain loops, compiled for each dtype.

mod formula;
mod passes;
mod product;
mod reduce;

pub use formula::TypedLoop;

use depute_ir::ops::{Args, Kernel};
use depute_ir::{DType, Result};

use crate::simd::InstructionSet;

/// A faster stand-in for the reference kernel of a call that has no empty operand, if there is one.
pub fn kernel(args: &Args<'_>, result: DType, instructions: InstructionSet) -> Result<Option<Kernel>> {
    match args.op().family() {
        "aten.mm" | "aten.bmm" => product::kernel(args, instructions),
        "aten.sum" | "aten.prod" | "aten.amax" | "aten.amin" | "aten.argmax" | "aten.argmin" => {
            reduce::kernel(args, result, instructions)
        }
        _ => Ok(None),
    }
}
