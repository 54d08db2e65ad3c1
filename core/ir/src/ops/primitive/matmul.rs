use super::{Args, Kernel, Table, kernel};
use crate::error::ensure;
use crate::graph::val::shapes_may_equal;
use crate::ops::axes;
use crate::{DType, Dim, Result, Scalar, TensorType, Val};

pub(super) fn register(table: &mut Table) {
    for (schema, rank) in [
        ("aten.mm.default(Tensor self, Tensor mat2) -> Tensor", 2),
        ("aten.bmm.default(Tensor self, Tensor mat2) -> Tensor", 3),
    ] {
        table
            .contraction(
                schema,
                move |args| shape(args, rank),
                depth,
                |args| match args.tensor("self")?.dtype {
                    DType::F32 => single_precision(args),
                    dtype => by_class!(dtype, any_precision(args)),
                },
            )
            .axes(axes::matmul);
    }
}

fn depth(args: &Args<'_>) -> Result<Dim> {
    Ok(args.tensor("self")?.shape.last().cloned().unwrap_or(1.into()))
}

fn shape(args: &Args<'_>, rank: usize) -> Result<Val> {
    let a = args.tensor("self")?;
    let b = args.tensor("mat2")?;
    let fits = a.rank() == rank
        && b.rank() == rank
        && a.dtype == b.dtype
        && shapes_may_equal(&a.shape[..rank - 2], &b.shape[..rank - 2])
        && a.shape[rank - 1].may_equal(&b.shape[rank - 2]);
    ensure!(fits, "{a} cannot be multiplied by {b}");
    Ok(TensorType::new(a.dtype, a.shape[..rank - 1].iter().chain([&b.shape[rank - 1]])).into())
}

/// Rows, depth and columns of each product.
fn extents(args: &Args<'_>) -> Result<(usize, usize, usize)> {
    let a = args.shape("self")?;
    let b = args.shape("mat2")?;
    Ok((a[a.len() - 2], a[a.len() - 1], b[b.len() - 1]))
}

fn any_precision<S: Scalar>(args: &Args<'_>) -> Result<Kernel> {
    let (m, k, n) = extents(args)?;
    let mut sums = vec![S::default(); n];
    kernel(move |inputs, outputs| {
        for row in 0..outputs[0].numel() / n {
            sums.fill(S::default());
            for term in 0..k {
                let factor = inputs[0].get::<S>(row * k + term);
                let start = (row / m * k + term) * n;
                sums.iter_mut().zip(start..).for_each(|(sum, at)| *sum = sum.plus(factor.times(inputs[1].get(at))));
            }
            sums.iter().zip(row * n..).for_each(|(sum, at)| outputs[0].set(at, *sum));
        }
        Ok(())
    })
}

/// The same sums over typed slices, which the compiler vectorizes. It keeps whole undelegated models usable.
fn single_precision(args: &Args<'_>) -> Result<Kernel> {
    let (m, k, n) = extents(args)?;
    let mut sums = vec![0.0; n];
    kernel(move |inputs, outputs| {
        let a = inputs[0].as_slice::<f32>();
        let b = inputs[1].as_slice::<f32>();
        for (row, target) in outputs[0].as_mut_slice::<f32>().chunks_exact_mut(n).enumerate() {
            sums.fill(0.0);
            for (factor, b_row) in a[row * k..][..k].iter().zip(b[row / m * k * n..].chunks_exact(n)) {
                sums.iter_mut().zip(b_row).for_each(|(sum, value)| *sum += f64::from(*factor) * f64::from(*value));
            }
            target.iter_mut().zip(&sums).for_each(|(value, sum)| *value = *sum as f32);
        }
        Ok(())
    })
}
