//! Ops that read or write along one dim at given indices.

use super::{Args, Kernel, Lanes, Table, as_i64, checked_index, kernel, like_self, rows_of};
use crate::error::{ensure, invalid};
use crate::ops::axes;
use crate::{DType, Element, Result, Scalar, Strided, TensorType, Val, by_element};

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
        |args| by_element!(args.tensor("self")?.dtype, gather(args)),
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
            by_element!(args.tensor("self")?.dtype, scatter(args, combine))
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

fn gather<T: Element>(args: &Args<'_>) -> Result<Kernel> {
    let (starts, Lanes { length, step, .. }) = indexed(args)?;
    let (rows, columns, stride) = rows_of(starts);
    let mut spare = Vec::new();
    kernel(move |inputs, outputs| {
        let source = inputs[0].as_slice::<T>();
        let indices = as_i64(inputs[1], &mut spare).chunks_exact(columns);
        let targets = outputs[0].as_mut_slice::<T>().chunks_exact_mut(columns);
        for ((start, indices), targets) in rows.positions().zip(indices).zip(targets) {
            if (stride, step) == (0, 1) {
                let lane = &source[start..][..length];
                for (index, target) in indices.iter().zip(targets) {
                    *target = lane[checked_index(*index, lane.len(), false)?];
                }
                continue;
            }
            for (column, (index, target)) in indices.iter().zip(targets).enumerate() {
                *target = source[start + column * stride + checked_index(*index, length, false)? * step];
            }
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
    #[inline(always)]
    pub fn prefers<S: Scalar>(self, old: S, new: S) -> bool {
        !old.is_nan() & (new.is_nan() | if self == Combine::Max { new > old } else { new < old })
    }

    #[inline(always)]
    pub fn apply<S: Scalar>(self, old: S, new: S) -> S {
        match self {
            Combine::Sum | Combine::Mean => old.plus(new),
            Combine::Product => old.times(new),
            Combine::Max | Combine::Min if !self.prefers(old, new) => old,
            _ => new,
        }
    }
}

/// Where the elements of a scatter come from and go to.
struct Routes {
    lanes: Lanes,
    targets: (Strided, usize, usize),
    source_rows: Strided,
}

impl Routes {
    /// Visits each element of `source` that the indices cover, with the element of `targets` that it goes to.
    #[inline(never)]
    fn for_each<T: Copy, U>(
        &self,
        indices: &[i64],
        source: &[T],
        targets: &mut [U],
        visit: impl Fn(&mut U, T),
    ) -> Result<()> {
        let Lanes { length, step, .. } = self.lanes;
        let (ref rows, columns, stride) = self.targets;
        let starts = rows.positions().zip(self.source_rows.positions());
        for (indices, (start, from)) in indices.chunks_exact(columns.max(1)).zip(starts) {
            let pairs = indices.iter().zip(&source[from..]);
            if (stride, step) == (0, 1) {
                let lane = &mut targets[start..][..length];
                for (index, value) in pairs {
                    visit(&mut lane[checked_index(*index, length, false)?], *value);
                }
                continue;
            }
            for (column, (index, value)) in pairs.enumerate() {
                visit(&mut targets[start + column * stride + checked_index(*index, length, false)? * step], *value);
            }
        }
        Ok(())
    }
}

fn scatter<T: Element>(args: &Args<'_>, combine: Combine) -> Result<Kernel> {
    let (starts, lanes) = indexed(args)?;
    let routes = Routes { lanes, targets: rows_of(starts), source_rows: rows_of(covered(args, "src", None)?).0 };
    let own_count = u32::from(!args.has("include_self") || args.flag("include_self")?);
    let mut counts = vec![0; if combine == Combine::Mean { args.shape("self")?.iter().product() } else { 0 }];
    let mut spare = Vec::new();
    kernel(move |inputs, outputs| {
        let is_float = outputs[0].dtype.is_float();
        let output = outputs[0].as_mut_slice::<T>();
        output.copy_from_slice(inputs[0].as_slice());
        let indices = as_i64(inputs[1], &mut spare);
        let source = inputs[2].as_slice::<T>();
        // Without the old element, a sum starts from zero, a product from one, and an extreme from any of the new ones.
        let is_total = matches!(combine, Combine::Sum | Combine::Mean | Combine::Product);
        if own_count == 0 && is_total {
            let identity = T::narrow(i64::from(combine == Combine::Product));
            routes.for_each(indices, source, output, |old, _| *old = identity)?;
        } else if own_count == 0 || combine == Combine::Last {
            routes.for_each(indices, source, output, |old, new| *old = new)?;
        }
        match combine {
            Combine::Last => Ok(()),
            Combine::Sum | Combine::Mean => {
                routes.for_each(indices, source, output, |old, new| *old = T::narrow(old.widen().plus(new.widen())))
            }
            _ => routes.for_each(indices, source, output, |old, new| {
                *old = T::narrow(combine.apply(old.widen(), new.widen()))
            }),
        }?;
        if combine == Combine::Mean {
            counts.fill(own_count);
            routes.for_each(indices, source, &mut counts, |count, _| *count += 1)?;
            for (sum, count) in output.iter_mut().zip(&counts).filter(|(_, count)| **count > 1) {
                let mean = sum.widen().to_f64() / f64::from(*count);
                *sum = T::narrow(if is_float { mean } else { mean.floor() });
            }
        }
        Ok(())
    })
}
