//! Reductions and running reductions.

use super::gather::Combine;
use super::{Args, Kernel, Lanes, Table, kernel};
use crate::error::ensure;
use crate::ops::axes;
use crate::{DType, Dim, Element, Result, Scalar, Strided, TensorType, Val, by_element};

pub(super) fn register(table: &mut Table) {
    let totals = [
        (
            "aten.sum.dim_IntList(Tensor self, int[1]? dim, bool keepdim=False, *, ScalarType? dtype=None) -> Tensor",
            Combine::Sum,
        ),
        ("aten.prod.default(Tensor self, *, ScalarType? dtype=None) -> Tensor", Combine::Product),
        (
            "aten.prod.dim_int(Tensor self, int dim, bool keepdim=False, *, ScalarType? dtype=None) -> Tensor",
            Combine::Product,
        ),
    ];
    for (schema, combine) in totals {
        table
            .primitive(
                schema,
                |args| reduced(args, total_dtype(args)?),
                move |args| by_class!(total_dtype(args)?, reduce(args, combine)),
            )
            .axes(axes::reduction);
    }
    for (values, indices, combine) in [
        (
            "aten.amax.default(Tensor self, int[1] dim=[], bool keepdim=False) -> Tensor",
            "aten.argmax.default(Tensor self, int? dim=None, bool keepdim=False) -> Tensor",
            Combine::Max,
        ),
        (
            "aten.amin.default(Tensor self, int[1] dim=[], bool keepdim=False) -> Tensor",
            "aten.argmin.default(Tensor self, int? dim=None, bool keepdim=False) -> Tensor",
            Combine::Min,
        ),
    ] {
        table
            .primitive(
                values,
                |args| extreme_shape(args, args.tensor("self")?.dtype),
                move |args| by_class!(args.tensor("self")?.dtype, reduce(args, combine)),
            )
            .axes(axes::reduction);
        table
            .primitive(
                indices,
                |args| extreme_shape(args, DType::I64),
                move |args| by_class!(args.tensor("self")?.dtype, locate(args, combine)),
            )
            .axes(axes::reduction);
    }
    for (schema, combine) in [
        ("aten.cumsum.default(Tensor self, int dim, *, ScalarType? dtype=None) -> Tensor", Combine::Sum),
        ("aten.cumprod.default(Tensor self, int dim, *, ScalarType? dtype=None) -> Tensor", Combine::Product),
    ] {
        table
            .primitive(
                schema,
                |args| Ok(running_type(args, total_dtype(args)?)?.into()),
                move |args| match (args.tensor("self")?.dtype, total_dtype(args)?) {
                    (DType::F32, DType::F32) => accumulate_elements::<f32, f32>(args, combine),
                    (DType::I64, DType::I64) => accumulate_elements::<i64, i64>(args, combine),
                    (DType::Bool, DType::I64) => accumulate_elements::<crate::Flag, i64>(args, combine),
                    (_, total) => by_class!(total, accumulate(args, combine)),
                },
            )
            .axes(axes::mixes_along_dim);
    }
    for (schema, combine) in [
        ("aten.cummax.default(Tensor self, int dim) -> (Tensor values, Tensor indices)", Combine::Max),
        ("aten.cummin.default(Tensor self, int dim) -> (Tensor values, Tensor indices)", Combine::Min),
    ] {
        let shape = |args: &Args<'_>| {
            Ok([running_type(args, args.tensor("self")?.dtype)?, running_type(args, DType::I64)?].into())
        };
        table.primitive(schema, shape, move |args| {
            by_element!(args.tensor("self")?.dtype, running_extreme(args, combine))
        });
    }
}

fn total_dtype(args: &Args<'_>) -> Result<DType> {
    Ok(args.dtype("dtype").unwrap_or(args.tensor("self")?.dtype.summed()))
}

fn reduced(args: &Args<'_>, dtype: DType) -> Result<Val> {
    let source = args.tensor("self")?;
    let axes = args.reduced_axes("dim", source.rank())?;
    let keeps = args.flag("keepdim")?;
    let size = |(axis, size): (usize, &Dim)| {
        if axes.contains(&axis) { keeps.then(|| Dim::from(1)) } else { Some(size.clone()) }
    };
    Ok(TensorType::new(dtype, source.shape.iter().enumerate().filter_map(size)).into())
}

fn extreme_shape(args: &Args<'_>, dtype: DType) -> Result<Val> {
    let source = args.tensor("self")?;
    let axes = args.reduced_axes("dim", source.rank())?;
    ensure!(axes.iter().all(|&axis| source.shape[axis] != 0), "an empty dim has no extreme");
    reduced(args, dtype)
}

fn running_type(args: &Args<'_>, dtype: DType) -> Result<TensorType> {
    let source = args.tensor("self")?;
    args.axis("dim", source.rank())?;
    Ok(source.with_dtype(dtype))
}

/// Where each group starts, and the offsets within a group.
fn groups(args: &Args<'_>) -> Result<(Strided, Strided)> {
    let source = Strided::contiguous(&args.shape("self")?);
    let axes = args.reduced_axes("dim", source.shape.len())?;
    let kept: Vec<usize> = (0..source.shape.len()).filter(|axis| !axes.contains(axis)).collect();
    Ok((source.permuted(&kept), source.permuted(&axes)))
}

fn reduce<S: Scalar>(args: &Args<'_>, combine: Combine) -> Result<Kernel> {
    let (starts, group) = groups(args)?;
    let of_nothing = S::from_i64(i64::from(combine == Combine::Product));
    kernel(move |inputs, outputs| {
        for (at, start) in starts.positions().enumerate() {
            let values = group.positions().map(|offset| inputs[0].get::<S>(start + offset));
            outputs[0].set(at, values.reduce(|old, new| combine.apply(old, new)).unwrap_or(of_nothing));
        }
        Ok(())
    })
}

fn locate<S: Scalar>(args: &Args<'_>, combine: Combine) -> Result<Kernel> {
    let (starts, group) = groups(args)?;
    kernel(move |inputs, outputs| {
        for (at, start) in starts.positions().enumerate() {
            let values = group.positions().map(|offset| inputs[0].get::<S>(start + offset)).enumerate();
            let best = values.reduce(|old, new| if combine.prefers(old.1, new.1) { new } else { old });
            outputs[0].set(at, best.map_or(0, |(index, _)| index as i64));
        }
        Ok(())
    })
}

fn accumulate<S: Scalar>(args: &Args<'_>, combine: Combine) -> Result<Kernel> {
    let lanes = Lanes::of(args)?;
    kernel(move |inputs, outputs| {
        for start in lanes.starts.positions() {
            let mut total = S::from_i64(i64::from(combine == Combine::Product));
            for at in lanes.lane(start) {
                total = combine.apply(total, inputs[0].get(at));
                outputs[0].set(at, total);
            }
        }
        Ok(())
    })
}

/// [`accumulate`], for the usual dtypes.
fn accumulate_elements<T: Element, Total: Element<Wide = T::Wide>>(
    args: &Args<'_>,
    combine: Combine,
) -> Result<Kernel> {
    let Lanes { length, step, .. } = Lanes::of(args)?;
    let identity = T::Wide::from_i64(i64::from(combine == Combine::Product));
    let mut totals = vec![identity; step];
    kernel(move |inputs, outputs| {
        let advance = |total: &mut T::Wide, (element, target): (&T, &mut Total)| {
            *total = if combine == Combine::Sum { total.plus(element.widen()) } else { total.times(element.widen()) };
            *target = Total::narrow(*total);
        };
        let planes = inputs[0].as_slice::<T>().chunks_exact(length * step);
        for (plane, targets) in planes.zip(outputs[0].as_mut_slice::<Total>().chunks_exact_mut(length * step)) {
            if step == 1 {
                let mut total = identity;
                plane.iter().zip(targets).for_each(|pair| advance(&mut total, pair));
                continue;
            }
            totals.fill(identity);
            for (row, targets) in plane.chunks_exact(step).zip(targets.chunks_exact_mut(step)) {
                totals.iter_mut().zip(row.iter().zip(targets)).for_each(|(total, pair)| advance(total, pair));
            }
        }
        Ok(())
    })
}

fn running_extreme<T: Element>(args: &Args<'_>, combine: Combine) -> Result<Kernel> {
    let lanes = Lanes::of(args)?;
    kernel(move |inputs, outputs| {
        let [values, indices] = outputs else { unreachable!("it has two results") };
        let (source, values, indices) =
            (inputs[0].as_slice::<T>(), values.as_mut_slice::<T>(), indices.as_mut_slice::<i64>());
        for start in lanes.starts.positions() {
            let mut best = (source[start], 0);
            for (at, index) in lanes.lane(start).zip(0..) {
                let value = source[at];
                // Here, unlike in `argmax`, PyTorch takes the last of equals.
                if if combine == Combine::Max { value >= best.0 } else { value <= best.0 } || value.widen().is_nan() {
                    best = (value, index);
                }
                (values[at], indices[at]) = best;
            }
        }
        Ok(())
    })
}
