//! Reading and writing at indices, and writing through views.

use depute_ir::ops::{Args, Indexing};
use depute_ir::{DType, Dim, Error, Layout, NodeView, Result};

use super::kernel::{KernelText, Point, code, moved, point_of};
use super::ordered_writes::OrderedWrites;
use super::scalar::class;
use super::{CudaPlanner, SymbolicTensor};

/// The position that an element of `index` stands for in a dim of `size`. If it is out of range, the kernel does
/// `skip`.
pub fn position(
    kernel: &mut KernelText,
    index: &SymbolicTensor,
    at: &[String],
    size: &Dim,
    wraps: bool,
    skip: &str,
) -> String {
    let given = kernel.load(index, at);
    let size = kernel.size(size);
    let position = kernel.bind("I", &format!("checked((i64){given}, {size}, {wraps}, fault, site)"));
    code!(kernel, "if ({position} < 0) {skip};");
    position
}

/// `aten.gather` and `aten.index_select`.
pub fn gather(planner: &mut CudaPlanner<'_>, node: NodeView<'_>, args: &Args<'_>) -> Result<Vec<SymbolicTensor>> {
    let source = planner.operand(args, "self")?.with_a_dim();
    let index = planner.operand(args, "index")?.with_a_dim();
    let results = planner.results(node);
    let axis = args.axis("dim", source.rank())?;
    let result = results[0].with_a_dim();

    let (mut kernel, point) = KernelText::over(result.shape());
    let mut from = point.clone();
    let at = if node.is("aten.gather") { &point[..] } else { &point[axis..=axis] };
    if node.is("aten.gather") {
        covers(planner, &source, &index, Some(axis))?;
    }
    from[axis] = position(&mut kernel, &index, at, &source.shape()[axis], false, "return");
    let element = kernel.load(&source, &from);
    kernel.store(&result, &point, &element);
    planner.launch_over(kernel, result.shape());
    Ok(results)
}

/// Requires `index` to be no larger than `whole`, but along `free`.
fn covers(
    planner: &mut CudaPlanner<'_>,
    whole: &SymbolicTensor,
    index: &SymbolicTensor,
    free: Option<usize>,
) -> Result<()> {
    let message = format!("an index of shape {:?} does not fit the shape {:?}", index.shape(), whole.shape());
    if whole.rank() != index.rank() {
        return Err(Error::Invalid(message));
    }
    for axis in (0..whole.rank()).filter(|axis| Some(*axis) != free) {
        planner.require(
            index.shape()[axis].less_than(&whole.shape()[axis] + 1).at_least(Dim::product(index.shape()).equals(0)),
            &message,
        )?;
    }
    Ok(())
}

/// The place in `whole` for a position among those that `pattern` selects.
fn selected(
    planner: &CudaPlanner<'_>,
    kernel: &mut KernelText,
    pattern: &Indexing,
    whole: &SymbolicTensor,
    point: &[String],
    skip: &str,
) -> Point {
    let (before, rest) = point.split_at(pattern.before.len());
    let (among, after) = rest.split_at(pattern.shape.len());
    let mut place = vec![String::new(); whole.rank()];
    pattern
        .before
        .iter()
        .zip(before)
        .chain(pattern.after.iter().zip(after))
        .for_each(|(axis, at)| place[*axis] = at.clone());
    for (id, axes) in &pattern.indices {
        let index = planner.value(*id).broadcast_to(&pattern.shape);
        place[axes.start] = position(kernel, &index, among, &whole.shape()[axes.start], true, skip);
    }
    place
}

/// Where each selected position lies within a lane, or -1 if an index is out of range.
fn selected_offsets(planner: &mut CudaPlanner<'_>, pattern: &Indexing, whole: &SymbolicTensor) -> SymbolicTensor {
    let offsets = planner.buffer(DType::I64, &[Dim::product(&pattern.shape)], false);
    let (mut kernel, among) = KernelText::over(&pattern.shape);
    let own = point_of(["thread"]);
    kernel.store(&offsets, &own, "-1");
    let [before, after] = [&pattern.before, &pattern.after].map(|axes| vec!["0".to_owned(); axes.len()]);
    let place = selected(planner, &mut kernel, pattern, whole, &[before, among, after].concat(), "return");
    kernel.allow_for(&Dim::product(whole.shape()));
    let offset = kernel.offset(&Layout::contiguous(whole.shape()), &place);
    kernel.store(&offsets, &own, &offset);
    planner.launch_over(kernel, &pattern.shape);
    offsets
}

pub fn index(planner: &mut CudaPlanner<'_>, node: NodeView<'_>, args: &Args<'_>) -> Result<Vec<SymbolicTensor>> {
    let source = planner.operand(args, "self")?;
    let results = planner.results(node);
    let (mut kernel, point) = KernelText::over(results[0].shape());
    let from = selected(planner, &mut kernel, &Indexing::of(args)?, &source, &point, "return");
    let element = kernel.load(&source, &from);
    kernel.store(&results[0], &point, &element);
    planner.launch_over(kernel, results[0].shape());
    Ok(results)
}

/// What an update writes into: its first operand itself, or a copy.
fn target(planner: &mut CudaPlanner<'_>, node: NodeView<'_>, args: &Args<'_>) -> Result<SymbolicTensor> {
    let old = planner.operand(args, "self")?;
    Ok(if planner.in_place.contains(&node.id()) { old } else { planner.copy_of(&old) })
}

fn write(kernel: &mut KernelText, whole: &SymbolicTensor, place: &[String], new: &str, combine: Option<&str>) {
    let c_type = class(whole.dtype);
    let combined = combine.map_or(new.to_owned(), |combine| {
        format!("{combine}(({c_type}){}, ({c_type}){new})", kernel.load(whole, place))
    });
    kernel.store(whole, place, &combined);
}

pub fn index_put(planner: &mut CudaPlanner<'_>, node: NodeView<'_>, args: &Args<'_>) -> Result<Vec<SymbolicTensor>> {
    let pattern = Indexing::of(args)?;
    let whole = target(planner, node, args)?;
    let values = planner.operand(args, "values")?;
    let sizes = |axes: &[usize]| axes.iter().map(|axis| whole.shape()[*axis].clone()).collect::<Vec<_>>();
    let lanes = [sizes(&pattern.before), sizes(&pattern.after)].concat();
    let count = Dim::product(&pattern.shape);
    let shape = [sizes(&pattern.before), pattern.shape.clone(), sizes(&pattern.after)].concat();
    for (from_end, size) in values.shape().iter().rev().enumerate() {
        let fits =
            size.equals(1).at_least(shape.iter().rev().nth(from_end).map_or(0.into(), |wanted| size.equals(wanted)));
        planner.require(fits, &format!("the shape {:?} does not broadcast to {shape:?}", values.shape()))?;
    }
    let entries = [count.clone(), Dim::product(&lanes)];
    let journal = planner
        .in_place
        .contains(&node.id())
        .then(|| [DType::I64, whole.dtype].map(|dtype| planner.buffer(dtype, &entries, true)));

    let combine = args.flag("accumulate")?.then_some("plus");
    let write_one = |planner: &CudaPlanner<'_>, kernel: &mut KernelText, lane: &[String], number: &str| {
        let entry = point_of(["at", number]);
        journal.iter().for_each(|[places, _]| kernel.store(places, &entry, "-1"));
        let (before, after) = lane.split_at(pattern.before.len());
        let point = [before, &kernel.split("at", &pattern.shape), after].concat();
        let place = selected(planner, kernel, &pattern, &whole, &point, "continue");
        if let Some([places, saved]) = &journal {
            let offset = kernel.offset(&whole.layout, &place);
            let old = kernel.load(&whole, &place);
            kernel.store(places, &entry, &offset);
            kernel.store(saved, &entry, &old);
        }
        let new = kernel.load(&values.broadcast_to(&shape), &point);
        write(kernel, &whole, &place, &new, combine);
    };
    let writes = OrderedWrites { lanes: &lanes, count: count.clone() };
    writes.launch(planner, |planner| selected_offsets(planner, &pattern, &whole), write_one)?;

    if let Some([places, saved]) = &journal {
        let (mut kernel, _) = KernelText::over(&lanes);
        let entry = point_of(["at", "thread"]);
        code!(kernel, "for (I at = {} - 1; at >= 0; --at) {{", kernel.size(&count));
        let place = kernel.load(places, &entry);
        let old = kernel.load(saved, &entry);
        let pointer = kernel.pointer(&whole, true);
        code!(kernel, "if ({place} >= 0) {pointer}[{place}] = {old};\n    }}");
        planner.for_undoing(|planner| planner.launch_over(kernel, &lanes));
    }
    Ok(vec![whole])
}

pub fn scatter(planner: &mut CudaPlanner<'_>, node: NodeView<'_>, args: &Args<'_>) -> Result<Vec<SymbolicTensor>> {
    let index = planner.operand(args, "index")?.with_a_dim();
    let source = planner.operand(args, "src")?.with_a_dim();
    let result = target(planner, node, args)?;
    let whole = result.with_a_dim();
    let mut lanes = index.shape().to_vec();
    let axis = args.axis("dim", whole.rank())?;
    if Dim::product(&lanes) == 0 {
        return Ok(vec![result]);
    }
    covers(planner, &whole, &index, Some(axis))?;
    covers(planner, &source, &index, None)?;
    let combine = match args.string("reduce") {
        None => node.is("aten.scatter_add").then_some("plus"),
        Some("sum") => Some("plus"),
        Some("prod") => Some("times"),
        Some("amax") => Some("larger"),
        Some("amin") => Some("smaller"),
        Some(other) => return Err(Error::Invalid(format!("unknown reduction {other:?}"))),
    };
    let count = lanes.remove(axis);
    let write_one = |_: &CudaPlanner<'_>, kernel: &mut KernelText, lane: &[String], _: &str| {
        let point = [&lane[..axis], &point_of(["at"]), &lane[axis..]].concat();
        let new = kernel.load(&source, &point);
        let target = position(kernel, &index, &point, &whole.shape()[axis], false, "continue");
        write(kernel, &whole, &moved(&point, axis, &target), &new, combine);
    };
    let axis_last: Vec<usize> = (0..index.rank()).filter(|other| *other != axis).chain([axis]).collect();
    OrderedWrites { lanes: &lanes, count }.launch(planner, |_| index.permuted(&axis_last), write_one)?;
    Ok(vec![result])
}

pub fn scatter_through_view(
    planner: &mut CudaPlanner<'_>,
    node: NodeView<'_>,
    args: &Args<'_>,
) -> Result<Vec<SymbolicTensor>> {
    let whole = target(planner, node, args)?;
    let source = planner.operand(args, "src")?;
    let region = whole.with_layout(args.scatter_region()?);
    if planner.in_place.contains(&node.id()) {
        let saved = planner.buffer(region.dtype, region.shape(), true);
        planner.copy(&region, &saved);
        planner.for_undoing(|planner| planner.copy(&saved, &region));
    }
    planner.copy(&source, &region);
    Ok(vec![whole])
}
