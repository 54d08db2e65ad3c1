//! Ops that read or write along one dim at given indices.

use super::{Args, Kernel, Lanes, Table, checked_index, kernel, like_self};
use crate::error::{ensure, invalid};
use crate::ops::axes;
use crate::{DType, Result, Scalar, Strided, TensorType, Val};

pub(super) fn register(table: &mut Table) {
    table
        .primitive(
            "aten.index_select.default(Tensor self, int dim, Tensor index) -> Tensor",
            index_select_shape,
            index_select,
        )
        .axes(axes::lookup);
    table.primitive(
        "aten.gather.default(Tensor self, int dim, Tensor index, *, bool sparse_grad=False) -> Tensor",
        |args| Ok(index_type(args)?.with_dtype(args.tensor("self")?.dtype).into()),
        gather,
    );
    for (schema, reduce) in [
        ("aten.scatter.src(Tensor self, int dim, Tensor index, Tensor src) -> Tensor", "last"),
        ("aten.scatter_add.default(Tensor self, int dim, Tensor index, Tensor src) -> Tensor", "sum"),
        (
            "aten.scatter_reduce.two(Tensor self, int dim, Tensor index, Tensor src, str reduce, *, bool include_self=True) -> Tensor",
            "",
        ),
    ] {
        table.primitive(schema, scatter_shape, move |args| {
            let combine = Combine::named(args.string("reduce").unwrap_or(reduce))?;
            by_class!(args.tensor("self")?.dtype, scatter(args, combine))
        });
    }
}

fn index_type<'a>(args: &Args<'a>) -> Result<&'a TensorType> {
    let index = args.tensor("index")?;
    args.axis("dim", args.tensor("self")?.rank())?;
    ensure!(matches!(index.dtype, DType::I32 | DType::I64) || index.numel() == 0, "indices cannot be {}", index.dtype);
    Ok(index)
}

fn index_select_shape(args: &Args<'_>) -> Result<Val> {
    let source = args.tensor("self")?;
    let index = index_type(args)?;
    ensure!(index.rank() <= 1 && (source.rank() > 0 || index.numel() == 1), "{index} cannot select from {source}");
    let mut shape = source.shape.to_vec();
    if let Some(size) = shape.get_mut(args.axis("dim", source.rank())?) {
        *size = index.numel();
    }
    Ok(TensorType::new(source.dtype, shape).into())
}

fn index_select(args: &Args<'_>) -> Result<Kernel> {
    let Lanes { length, step, .. } = Lanes::of(args)?;
    kernel(move |inputs, outputs| {
        let source = inputs[0];
        let index = inputs[1];
        let run = step * inputs[0].dtype.size();
        for (at, target) in outputs[0].bytes.chunks_exact_mut(run).enumerate() {
            let row = at / index.numel() * length + checked_index(index.get(at % index.numel()), length, false)?;
            target.copy_from_slice(&source.bytes[row * run..][..run]);
        }
        Ok(())
    })
}

/// The part of the tensor `name` that the index's shape covers, staying put along `free_axis`.
fn covered(args: &Args<'_>, name: &str, free_axis: Option<usize>) -> Result<Strided> {
    let at_least_one_dim = |shape: Vec<usize>| if shape.is_empty() { vec![1] } else { shape };
    let whole = at_least_one_dim(args.shape(name)?);
    let index = at_least_one_dim(args.shape("index")?);
    if index.contains(&0) {
        return Ok(Strided::contiguous(&[0]));
    }
    let fits = whole.len() == index.len()
        && (0..whole.len()).all(|axis| Some(axis) == free_axis || index[axis] <= whole[axis]);
    ensure!(fits, "an index of shape {index:?} does not fit `{name}` of shape {whole:?}");
    let mut layout = Strided { shape: index, ..Strided::contiguous(&whole) };
    free_axis.into_iter().for_each(|axis| layout.strides[axis] = 0);
    Ok(layout)
}

fn indexed(args: &Args<'_>) -> Result<(Strided, Lanes)> {
    Ok((covered(args, "self", Some(args.axis("dim", args.tensor("self")?.rank())?))?, Lanes::of(args)?))
}

fn gather(args: &Args<'_>) -> Result<Kernel> {
    let (starts, Lanes { length, step, .. }) = indexed(args)?;
    kernel(move |inputs, outputs| {
        for (at, start) in starts.positions().enumerate() {
            let from = start + checked_index(inputs[1].get(at), length, false)? * step;
            outputs[0].copy_run(at, inputs[0], from, 1);
        }
        Ok(())
    })
}

fn scatter_shape(args: &Args<'_>) -> Result<Val> {
    index_type(args)?;
    ensure!(args.tensor("src")?.dtype == args.tensor("self")?.dtype, "`src` and `self` differ in dtype");
    like_self(args)
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Combine {
    Last,
    Sum,
    Mean,
    Product,
    Max,
    Min,
}

impl Combine {
    fn named(name: &str) -> Result<Combine> {
        Ok(match name {
            "last" => Combine::Last,
            "sum" => Combine::Sum,
            "mean" => Combine::Mean,
            "prod" => Combine::Product,
            "amax" => Combine::Max,
            "amin" => Combine::Min,
            other => return Err(invalid!("unknown reduction {other:?}")),
        })
    }

    /// Whether `new` takes the place of `old` as the extreme so far. The first NaN wins.
    pub fn prefers<S: Scalar>(self, old: S, new: S) -> bool {
        !old.is_nan() && (new.is_nan() || if self == Combine::Max { new > old } else { new < old })
    }

    pub fn apply<S: Scalar>(self, old: S, new: S) -> S {
        match self {
            Combine::Sum | Combine::Mean => old.plus(new),
            Combine::Product => old.times(new),
            Combine::Max | Combine::Min if !self.prefers(old, new) => old,
            _ => new,
        }
    }
}

fn scatter<S: Scalar>(args: &Args<'_>, combine: Combine) -> Result<Kernel> {
    let (starts, Lanes { length, step, .. }) = indexed(args)?;
    let sources = covered(args, "src", None)?;
    let own_count = i64::from(!args.has("include_self") || args.flag("include_self")?);
    let needs_counts = own_count == 0 || combine == Combine::Mean;
    let mut counts = vec![0; if needs_counts { args.shape("self")?.iter().product() } else { 0 }];
    kernel(move |inputs, outputs| {
        let output = &mut outputs[0];
        output.bytes.copy_from_slice(inputs[0].bytes);
        counts.fill(own_count);
        for (at, (start, from)) in starts.positions().zip(sources.positions()).enumerate() {
            let to = start + checked_index(inputs[1].get(at), length, false)? * step;
            let new = inputs[2].get::<S>(from);
            let is_first = counts.get(to) == Some(&0);
            output.set(to, if is_first { new } else { combine.apply(output.as_ref().get(to), new) });
            counts.get_mut(to).into_iter().for_each(|count| *count += 1);
        }
        for (at, &count) in counts.iter().enumerate().filter(|(_, count)| combine == Combine::Mean && **count > 1) {
            let mean = output.as_ref().get::<f64>(at) / count as f64;
            output.set(at, if output.dtype.is_float() { mean } else { mean.floor() });
        }
        Ok(())
    })
}
