//! The product of a mixture of experts: consecutive groups of rows, each times a matrix of its own.

use super::{Args, Kernel, Table, kernel};
use crate::error::{ensure, invalid, unsupported};
use crate::{Dim, Result, TensorType, Val};

pub(super) fn register(table: &mut Table) {
    table.contraction(
        "aten._grouped_mm.default(Tensor self, Tensor mat2, Tensor? offs=None, Tensor? bias=None, ScalarType? out_dtype=None) -> Tensor",
        shape,
        depth,
        multiply,
    );
    table.composite(
        "transformers.grouped_mm_fallback.default(Tensor input, Tensor weight, Tensor offs) -> Tensor",
        |c| c.call("_grouped_mm", crate::args![c.input(), c.tensor("weight"), c.tensor("offs")]),
    );
}

fn depth(args: &Args<'_>) -> Result<Dim> {
    Ok(args.tensor("self")?.shape.last().cloned().unwrap_or(1.into()))
}

/// Without `offs`, each group has its own matrix on the left too.
fn shape(args: &Args<'_>) -> Result<Val> {
    let rows = args.tensor("self")?;
    let matrices = args.tensor("mat2")?;
    if matrices.rank() != 3 || args.has("bias") {
        return Err(unsupported!("only groups of rows are supported, with no bias"));
    }
    let groups = if args.has("offs") { args.tensor("offs")? } else { rows };
    let has_groups = match args.has("offs") {
        true => rows.rank() == 2 && groups.rank() == 1 && !groups.dtype.is_float(),
        false => rows.rank() == 3,
    };
    let fits = has_groups
        && rows.dtype == matrices.dtype
        && rows.dtype.is_float()
        && groups.shape[0].may_equal(&matrices.shape[0])
        && rows.shape[rows.rank() - 1].may_equal(&matrices.shape[1]);
    ensure!(fits, "{rows} cannot be multiplied by {matrices} in groups");
    Ok(TensorType::new(rows.dtype, rows.shape[..rows.rank() - 1].iter().chain([&matrices.shape[2]])).into())
}

/// The end of a group that begins at `start`, if it lies among the rows.
#[doc(hidden)]
pub fn group_end(end: i64, start: usize, rows: usize) -> Result<usize> {
    let inside = usize::try_from(end).ok().filter(|end| (start..=rows).contains(end));
    inside.ok_or_else(|| invalid!("a group cannot end at {end}: it starts at {start}, and there are {rows} rows"))
}

/// The rows after the last group give zeros.
fn multiply(args: &Args<'_>) -> Result<Kernel> {
    let [groups, depth, columns] = args.shape("mat2")?[..] else { return Err(invalid!("the matrices have no groups")) };
    let mut sums = vec![0.0; columns];
    kernel(move |inputs, outputs| {
        let output = &mut outputs[0];
        let rows = output.numel().checked_div(columns).unwrap_or(0);
        output.bytes.fill(0);
        let mut start = 0;
        for group in (0..groups).filter(|_| columns > 0) {
            let end = match inputs.get(2) {
                Some(ends) => group_end(ends.get(group), start, rows)?,
                None => start + rows / groups,
            };
            for row in start..end {
                sums.fill(0.0);
                for term in 0..depth {
                    let factor = inputs[0].get::<f64>(row * depth + term);
                    let first = (group * depth + term) * columns;
                    sums.iter_mut().zip(first..).for_each(|(sum, at)| *sum += factor * inputs[1].get::<f64>(at));
                }
                sums.iter().zip(row * columns..).for_each(|(sum, at)| output.set(at, *sum));
            }
            start = end;
        }
        Ok(())
    })
}
