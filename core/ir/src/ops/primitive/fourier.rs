//! Fourier transforms along the last dim. A complex tensor has one more, for its real and imaginary parts.

use depute_numerics::fourier::{Transform, plan_f32, plan_f64};

use super::{Args, Kernel, Table, kernel};
use crate::error::ensure;
use crate::graph::val::shapes_may_equal;
use crate::{DType, Dim, Result, TensorType, Val};

pub(super) fn register(table: &mut Table) {
    for (name, transform) in [
        ("fft", Transform::Forward),
        ("ifft", Transform::Inverse),
        ("rfft", Transform::FromReal),
        ("irfft", Transform::ToReal),
    ] {
        table.primitive(
            &format!("depute.{name}.default(Tensor self, SymInt length) -> Tensor"),
            move |args| shape(args, transform),
            move |args| run(args, transform),
        );
    }
}

/// `length` is that of the signal. Nothing is normalized.
fn shape(args: &Args<'_>, transform: Transform) -> Result<Val> {
    let source = args.tensor("self")?;
    let length = args.size("length")?;
    let half: Vec<Dim> = vec![length.floor_div(2) + 1, 2.into()];
    let (taken, given) = match transform {
        Transform::Forward | Transform::Inverse => (vec![length.clone(), 2.into()], vec![length.clone(), 2.into()]),
        Transform::FromReal => (vec![length.clone()], half),
        Transform::ToReal => (half, vec![length.clone()]),
    };
    ensure!(!length.surely_at_most(0), "a Fourier transform needs at least one point, not {length}");
    let (batch, own) = source.shape.split_at(source.rank().saturating_sub(taken.len()));
    let fits = matches!(source.dtype, DType::F32 | DType::F64) && shapes_may_equal(own, &taken);
    ensure!(fits, "{source} is no operand for a transform of {length} points");
    Ok(TensorType::new(source.dtype, batch.iter().chain(&given)).into())
}

fn run(args: &Args<'_>, transform: Transform) -> Result<Kernel> {
    let plan = if args.tensor("self")?.dtype == DType::F32 { plan_f32 } else { plan_f64 };
    let mut transform_rows = plan(transform, args.int("length")? as usize);
    kernel(move |inputs, outputs| {
        transform_rows(inputs[0].bytes, outputs[0].bytes);
        Ok(())
    })
}
