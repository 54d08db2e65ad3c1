//! Kernels hold a u64 in an i64, so the ops that would read its top bit as a sign are refused.

use super::Args;
use super::formula::{Binary, Step, Unary};
use crate::error::unsupported;
use crate::{DType, Result};

const ORDERING: [&str; 10] =
    ["amax", "amin", "argmax", "argmin", "cummax", "cummin", "scatter_reduce", "searchsorted", "sort", "topk"];

pub(super) fn check_signless(args: &Args<'_>) -> Result<()> {
    use Binary::*;

    if !args.operands().iter().any(|id| args.type_of(*id).is_ok_and(|operand| operand.dtype == DType::U64)) {
        return Ok(());
    }
    let reads_sign = |step: &Step| {
        matches!(
            step,
            Step::Unary(Unary::Abs, _)
                | Step::Binary(Div | FloorDiv | Fmod | Remainder | Pow | Min | Max | Less | LessEqual | ShiftRight, ..)
        )
    };
    let is_signed = match args.formula()? {
        Some(formula) => !formula.compute.is_float() && formula.steps.iter().any(reads_sign),
        None => ORDERING.contains(&&**args.op().stem()),
    };
    if is_signed { Err(unsupported!("ordering and dividing uint64 are not supported")) } else { Ok(()) }
}
