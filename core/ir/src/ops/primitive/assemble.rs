//! Ops that make a tensor from numbers or from pieces.

use super::{Args, Kernel, Table, kernel};
use crate::error::{ensure, invalid, unsupported};
use crate::ops::axes;
use crate::{Arg, DType, Dim, Result, Scalar, TensorType, Val};

pub(super) fn register(table: &mut Table) {
    table.primitive(
        "aten.arange.start_step(Scalar start, Scalar end, Scalar step=1, *, ScalarType? dtype=None, Layout? layout=None, Device? device=None, bool? pin_memory=None) -> Tensor",
        arange_shape,
        |args| {
            if is_integral(args) {
                arange(args.int("start")?, args.int("step")?)
            } else {
                arange(args.float("start")?, args.float("step")?)
            }
        },
    );
    table
        .primitive("aten.cat.default(Tensor[] tensors, int dim=0) -> Tensor", cat_shape, cat)
        .axes(axes::moves_along_dim);
}

fn is_integral(args: &Args<'_>) -> bool {
    ["start", "end", "step"].iter().all(|name| matches!(args.get(name), Arg::Int(_)))
}

fn arange_shape(args: &Args<'_>) -> Result<Val> {
    let dtype = args.dtype("dtype").unwrap_or(if is_integral(args) { DType::I64 } else { DType::F32 });
    // Whole floats, as in `arange(0.0, n, 1.0)`, still allow a symbolic length.
    let whole = |name| match args.get(name) {
        Arg::Int(dim) => Some(dim.clone()),
        Arg::Float(value) if value.fract() == 0.0 && value.abs() < 1e15 => Some(Dim::from(*value as i64)),
        _ => None,
    };
    ensure!(args.get("step").as_f64() != Some(0.0), "the step must not be zero");
    let length = match (whole("start"), whole("end"), whole("step")) {
        (Some(start), Some(end), Some(step)) => (end - start).ceil_div(step),
        _ if !dtype.is_float() => return Err(unsupported!("an integer range with fractional bounds is not supported")),
        _ => (((args.float("end")? - args.float("start")?) / args.float("step")?).ceil() as i64).into(),
    };
    Ok(TensorType::new(dtype, [length]).into())
}

fn arange<S: Scalar>(start: S, step: S) -> Result<Kernel> {
    kernel(move |_, outputs| {
        let mut output = crate::TensorMut { bytes: &mut *outputs[0].bytes, ..outputs[0] };
        (0..output.numel()).for_each(|index| output.set(index, start.plus(step.times(S::from_i64(index as i64)))));
        Ok(())
    })
}

/// PyTorch lets a tensor of shape `[0]` join any others.
fn is_placeholder(part: &TensorType) -> bool {
    matches!(&*part.shape, [size] if *size == 0)
}

fn cat_shape(args: &Args<'_>) -> Result<Val> {
    let all = args.tensors("tensors")?;
    let dtype =
        all.iter().map(|part| part.dtype).reduce(DType::promote).ok_or_else(|| invalid!("there is nothing to join"))?;
    let parts: Vec<_> = all.iter().filter(|part| !is_placeholder(part)).collect();
    let Some(first) = parts.first() else { return Ok(all[0].with_dtype(dtype).into()) };
    ensure!(first.rank() > 0, "0-dim tensors cannot be joined");
    let axis = args.axis("dim", first.rank())?;
    let mut shape = first.shape.to_vec();
    for part in &parts[1..] {
        let fits =
            part.rank() == shape.len() && (0..shape.len()).all(|at| at == axis || shape[at].may_equal(&part.shape[at]));
        ensure!(fits, "{part} cannot be joined to {first} along dim {axis}");
        shape[axis] = &shape[axis] + &part.shape[axis];
    }
    Ok(TensorType::new(dtype, shape).into())
}

fn cat(args: &Args<'_>) -> Result<Kernel> {
    let rank = args.tensors("tensors")?.iter().map(|part| part.rank()).max().unwrap_or(1);
    let axis = args.axis("dim", rank).unwrap_or(0);
    kernel(move |inputs, outputs| {
        let output = &mut outputs[0];
        let rows = output.shape[..axis].iter().product::<usize>();
        let width = output.dtype.size();
        let mut at = 0;
        for (row, part) in (0..rows).flat_map(|row| inputs.iter().map(move |part| (row, part))) {
            let count = part.numel() / rows;
            if part.dtype == output.dtype {
                output.bytes[at * width..][..count * width]
                    .copy_from_slice(&part.bytes[row * count * width..][..count * width]);
            } else {
                (0..count).for_each(|index| output.set(at + index, part.get::<f64>(row * count + index)));
            }
            at += count;
        }
        Ok(())
    })
}
