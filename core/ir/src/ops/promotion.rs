//! PyTorch's rules for combining the types of several operands.

use super::Args;
use crate::error::{ensure, invalid};
use crate::{Arg, DType, Dim, Result};

/// `torch.result_type`: tensors outrank 0-dim tensors, which outrank numbers, unless the lower has a higher category.
pub(crate) fn common_dtype(args: &Args<'_>, names: &[&str]) -> Result<DType> {
    let mut by_rank: [Option<DType>; 3] = [None; 3];
    for arg in names.iter().flat_map(|name| args.list(name)) {
        let (rank, dtype) = match arg {
            Arg::Value(id) => args.type_of(*id).map(|tensor| (usize::from(tensor.rank() == 0), tensor.dtype))?,
            Arg::Number(id) => {
                (2, [DType::Bool, DType::I64, DType::F32][usize::from(args.type_of(*id)?.dtype.category())])
            }
            Arg::Bool(_) => (2, DType::Bool),
            Arg::Int(_) => (2, DType::I64),
            Arg::Float(_) => (2, DType::F32),
            _ => return Err(invalid!("expected a tensor or a number")),
        };
        by_rank[rank] = Some(by_rank[rank].map_or(dtype, |earlier| earlier.promote(dtype)));
    }
    let combine = |higher: DType, lower: DType| if lower.category() > higher.category() { lower } else { higher };
    by_rank.into_iter().flatten().reduce(combine).ok_or_else(|| invalid!("expected a tensor or a number"))
}

pub(crate) fn broadcast(a: &[Dim], b: &[Dim]) -> Result<Vec<Dim>> {
    let (longer, shorter) = if a.len() >= b.len() { (a, b) } else { (b, a) };
    let mut shape = longer.to_vec();
    for (size, other) in shape.iter_mut().rev().zip(shorter.iter().rev()).filter(|(_, other)| **other != 1) {
        ensure!(*size == 1 || size.may_equal(other), "the shapes {a:?} and {b:?} do not broadcast");
        if *size == 1 || other.as_const().is_some() {
            *size = other.clone();
        }
    }
    Ok(shape)
}
