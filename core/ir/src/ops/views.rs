//! The primitive views, and the ops that write through them.

use super::args::wrap_axis;
use super::expansion::Expansion;
use super::table::Table;
use super::term::Term;
use super::{Args, Kernel};
use crate::error::{ensure, invalid};
use crate::graph::val::shapes_may_equal;
use crate::ops::axes;
use crate::{Dim, Layout, Result, Sizes, Val};

pub(super) fn register(table: &mut Table) {
    table
        .view("aten.view.default(Tensor(a) self, SymInt[] size) -> Tensor(a)", view, |c, new| {
            new.view(&c.input().shape())
        })
        .axes(axes::reshape);
    table
        .view("aten.permute.default(Tensor(a) self, int[] dims) -> Tensor(a)", permute, |c, new| {
            let axes: Vec<usize> = c.ints("dims").into_iter().map(|axis| new.axis(axis)).collect();
            let mut inverse: Vec<usize> = (0..axes.len()).collect();
            inverse.sort_by_key(|position| axes[*position]);
            new.permute(&inverse)
        })
        .axes(axes::permutation);
    table
        .view(
            "aten.expand.default(Tensor(a) self, SymInt[] size, *, bool implicit=False) -> Tensor(a)",
            expand,
            |c, new| match c.input() {
                x if x.numel() == new.numel() => new.view(&x.shape()),
                _ => c.unsupported("a write through an expanded view"),
            },
        )
        .axes(axes::broadcast);
    table
        .view(
            "aten.slice.Tensor(Tensor(a) self, int dim=0, SymInt? start=None, SymInt? end=None, SymInt step=1) -> Tensor(a)",
            slice,
            |c, new| scattered(c, "slice_scatter", new),
        )
        .axes(axes::moves_along_dim);
    table.view(
        "aten.diagonal.default(Tensor(a) self, int offset=0, int dim1=0, int dim2=1) -> Tensor(a)",
        diagonal,
        |c, new| scattered(c, "diagonal_scatter", new),
    );
    table.view(
        "aten.as_strided.default(Tensor(a) self, SymInt[] size, SymInt[] stride, SymInt? storage_offset=None) -> Tensor(a)",
        as_strided,
        |c, new| scattered(c, "as_strided_scatter", new),
    );
    table.view(
        "aten.unfold.default(Tensor(a) self, int dimension, int size, int step) -> Tensor(a)",
        unfold,
        |c, new| {
            let layout = c.read(|args| args.contiguous_view().map(Some));
            let Some(Layout { shape, strides, offset }) = layout else { return c.failed() };
            c.input().apply("as_strided_scatter", crate::args![new, shape, strides, offset])
        },
    );
    table
        .update(
            "aten.slice_scatter.default(Tensor self, Tensor src, int dim=0, SymInt? start=None, SymInt? end=None, SymInt step=1) -> Tensor",
            scatter_shape,
            scatter_written,
            scatter_kernel,
        )
        .axes(axes::moves_along_dim);
    for schema in [
        "aten.diagonal_scatter.default(Tensor self, Tensor src, int offset=0, int dim1=0, int dim2=1) -> Tensor",
        "aten.as_strided_scatter.default(Tensor self, Tensor src, SymInt[] size, SymInt[] stride, SymInt? storage_offset=None) -> Tensor",
    ] {
        table.update(schema, scatter_shape, scatter_written, scatter_kernel);
    }
}

fn scattered<'c>(c: &'c Expansion<'c>, op: &str, new: Term<'c>) -> Term<'c> {
    c.forward(op, vec![("src", new.into())])[0]
}

impl Args<'_> {
    /// For an op that writes through a view, such as `aten.slice_scatter`, where `src` goes in a contiguous `self`.
    #[doc(hidden)]
    pub fn scatter_region(&self) -> Result<Layout> {
        let whole = Layout::contiguous(&self.tensor("self")?.shape);
        self.scatter_region_in(&whole)?.ok_or_else(|| invalid!("does not write through a view"))
    }

    /// Where `src` goes in a `self` that is laid out as `whole`, if strides can express that.
    pub(crate) fn scatter_region_in(&self, whole: &Layout) -> Result<Option<Layout>> {
        match self.op().family() {
            "aten.slice_scatter" => slice(self, whole),
            "aten.diagonal_scatter" => diagonal(self, whole),
            "aten.as_strided_scatter" => as_strided(self, whole),
            _ => Ok(None),
        }
    }
}

fn scatter_written(args: &Args<'_>) -> Result<super::Written> {
    let region = args.scatter_region()?.eval(&Sizes::new())?;
    if region.numel() == 0 {
        return Ok(Box::new(|_, _| Ok(())));
    }
    Ok(Box::new(move |_, visit| {
        let (starts, length) = region.runs(1);
        starts.for_each(|start| visit(start..start + length));
        Ok(())
    }))
}

fn scatter_shape(args: &Args<'_>) -> Result<Val> {
    let source = args.tensor("src")?;
    let region = args.scatter_region()?;
    ensure!(shapes_may_equal(&source.shape, &region.shape), "{source} does not fill the region {:?}", region.shape);
    Ok(args.tensor("self")?.clone().into())
}

fn scatter_kernel(args: &Args<'_>) -> Result<Kernel> {
    let region = args.scatter_region()?.eval(&Sizes::new())?;
    Ok(Box::new(move |inputs, outputs| {
        let source = inputs[1];
        let output = &mut outputs[0];
        if !inputs[0].bytes.is_empty() {
            output.bytes.copy_from_slice(inputs[0].bytes);
        }
        if source.dtype == output.dtype {
            region.scatter(source.dtype.size(), source.bytes, output.bytes);
        } else {
            region.positions().enumerate().for_each(|(from, to)| output.set(to, source.get::<f64>(from)));
        }
        Ok(())
    }))
}

/// Resolves a `-1` in `wanted`, so that it has as many elements as `shape`.
pub(super) fn infer_shape(shape: &[Dim], mut wanted: Vec<Dim>) -> Result<Vec<Dim>> {
    if let Some(free) = wanted.iter().position(|size| *size == -1) {
        // Cancelling whole dims first keeps a size such as `s//2 + 1` out of a division by itself.
        let mut dividend = shape.to_vec();
        let mut divisor = Dim::from(1);
        for size in wanted.iter().filter(|size| **size != -1) {
            match dividend.iter().position(|own| own == size) {
                Some(position) if *size != 0 => drop(dividend.remove(position)),
                _ => divisor = divisor * size,
            }
        }
        ensure!(divisor != 0, "the size -1 in {wanted:?} is ambiguous");
        wanted[free] = Dim::product(&dividend).floor_div(divisor);
    }
    let fits =
        Dim::product(&wanted).may_equal(&Dim::product(shape)) && !wanted.iter().any(|size| size.surely_at_most(-1));
    ensure!(fits, "the shape {shape:?} cannot be viewed as {wanted:?}");
    Ok(wanted)
}

fn view(args: &Args<'_>, layout: &Layout) -> Result<Option<Layout>> {
    Ok(layout.reshaped(&infer_shape(&layout.shape, args.sizes("size")?)?))
}

fn permute(args: &Args<'_>, layout: &Layout) -> Result<Option<Layout>> {
    let rank = layout.shape.len();
    let axes = args.ints("dims")?.into_iter().map(|axis| wrap_axis(axis, rank)).collect::<Result<Vec<_>>>()?;
    ensure!(
        axes.len() == rank && (0..rank).all(|axis| axes.contains(&axis)),
        "{axes:?} is no permutation of {rank} dims"
    );
    let pick = |values: &[Dim]| axes.iter().map(|&axis| values[axis].clone()).collect();
    Ok(Some(Layout { shape: pick(&layout.shape), strides: pick(&layout.strides), offset: layout.offset.clone() }))
}

fn expand(args: &Args<'_>, layout: &Layout) -> Result<Option<Layout>> {
    let mut shape = args.sizes("size")?;
    let mismatch = invalid!("the shape {:?} cannot be expanded to {shape:?}", layout.shape);
    let Some(added) = shape.len().checked_sub(layout.shape.len()) else { return Err(mismatch) };
    let mut strides = vec![Dim::from(0); shape.len()];
    for (axis, own) in layout.shape.iter().enumerate() {
        let wanted = &mut shape[added + axis];
        if *wanted == -1 {
            *wanted = own.clone();
        }
        if *own != 1 {
            if !own.may_equal(wanted) {
                return Err(mismatch);
            }
            strides[added + axis] = layout.strides[axis].clone();
        }
    }
    Ok(Some(Layout { shape, strides, offset: layout.offset.clone() }))
}

/// A Python index that counts from the end if it is negative.
pub(super) fn from_end(index: &Dim, size: &Dim) -> Dim {
    index + index.less_than(0) * size
}

fn slice(args: &Args<'_>, layout: &Layout) -> Result<Option<Layout>> {
    ensure!(!layout.shape.is_empty(), "a 0-dim tensor cannot be sliced");
    let axis = args.axis("dim", layout.shape.len())?;
    let step = args.size("step")?;
    ensure!(!step.surely_at_most(0), "the step must be positive");
    let size = &layout.shape[axis];
    let bound = |name, default: Dim| {
        Ok::<_, crate::Error>(if args.has(name) {
            from_end(&args.size(name)?, size).at_least(0).at_most(size)
        } else {
            default
        })
    };
    let start = bound("start", 0.into())?;
    let end = bound("end", size.clone())?;
    let mut sliced = layout.clone();
    sliced.shape[axis] = (end - &start).at_least(0).ceil_div(&step);
    sliced.offset = &layout.offset + start * &layout.strides[axis];
    sliced.strides[axis] = &layout.strides[axis] * step;
    Ok(Some(sliced))
}

fn diagonal(args: &Args<'_>, layout: &Layout) -> Result<Option<Layout>> {
    let rank = layout.shape.len();
    let rows = args.axis("dim1", rank)?;
    let columns = args.axis("dim2", rank)?;
    let offset = args.size("offset")?;
    ensure!(rows != columns, "a diagonal needs two different dims");
    let down = (&offset * -1).at_least(0);
    let right = offset.at_least(0);
    let others = |values: &[Dim], last: Dim| {
        (0..rank)
            .filter(|axis| ![rows, columns].contains(axis))
            .map(|axis| values[axis].clone())
            .chain([last])
            .collect()
    };
    let length = (&layout.shape[rows] - &down).at_most(&layout.shape[columns] - &right).at_least(0);
    Ok(Some(Layout {
        shape: others(&layout.shape, length),
        strides: others(&layout.strides, &layout.strides[rows] + &layout.strides[columns]),
        offset: &layout.offset + down * &layout.strides[rows] + right * &layout.strides[columns],
    }))
}

fn unfold(args: &Args<'_>, layout: &Layout) -> Result<Option<Layout>> {
    let axis = args.axis("dimension", layout.shape.len())?;
    let window = args.size("size")?;
    let step = args.size("step")?;
    let size = layout.shape.get(axis).cloned().unwrap_or(1.into());
    ensure!(!step.surely_at_most(0) && !(&size + 1).surely_at_most(&window), "no window of {window} fits in {size}");
    let mut windows = layout.clone();
    if !layout.shape.is_empty() {
        windows.shape[axis] = (size - &window).floor_div(&step) + 1;
        windows.strides[axis] = &layout.strides[axis] * step;
    }
    windows.shape.push(window);
    windows.strides.push(layout.strides.get(axis).cloned().unwrap_or(1.into()));
    Ok(Some(windows))
}

/// The strides count elements of the operand in row-major order, since a tensor here has no other memory.
fn as_strided(args: &Args<'_>, layout: &Layout) -> Result<Option<Layout>> {
    let offset = if args.has("storage_offset") { args.size("storage_offset")? } else { 0.into() };
    let own = Layout { shape: args.sizes("size")?, strides: args.sizes("stride")?, offset };
    ensure!(own.shape.len() == own.strides.len(), "there must be one stride for each size");
    if let (Ok(known), Some(available)) = (own.eval(&Sizes::new()), Dim::product(&layout.shape).as_const()) {
        ensure!(known.end() as u64 <= available as u64, "the strides reach outside the tensor");
    }
    Ok(layout.is_contiguous().then(|| Layout { offset: &layout.offset + &own.offset, ..own }))
}
