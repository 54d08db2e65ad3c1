//! Distinct values and their counts, whose number depends on the data.

use super::{CompositeCall, Table, Term};
use crate::{Arg, DType, Dim, args};

const RETURNS: &str = "bool return_inverse=False, bool return_counts=False";
const THREE: &str = "(Tensor, Tensor, Tensor)";

pub(super) fn register(table: &mut Table) {
    for (signature, sorts) in [
        (format!("_unique2.default(Tensor self, bool sorted=True, {RETURNS})"), true),
        (format!("unique_dim.default(Tensor self, int dim, bool sorted=True, {RETURNS})"), true),
        (format!("unique_consecutive.default(Tensor self, {RETURNS}, int? dim=None)"), false),
        (format!("unique_dim_consecutive.default(Tensor self, int dim, {RETURNS})"), false),
    ] {
        table.composite_many(&format!("aten.{signature} -> {THREE}"), move |c| unique(c, sorts).into());
    }
    table.composite_many(
        "aten._unique.default(Tensor self, bool sorted=True, bool return_inverse=False) -> (Tensor, Tensor)",
        |c| unique(c, true)[..2].into(),
    );
    table.composite("aten.bincount.default(Tensor self, Tensor? weights=None, SymInt minlength=0) -> Tensor", bincount);
    for (name, is_lower) in [("tril", true), ("triu", false)] {
        table.composite(
            &format!("aten.{name}_indices.default(int row, int col, int offset=0, *, ScalarType? dtype=None, Layout? layout=None, Device? device=None, bool? pin_memory=None) -> Tensor"),
            move |c| triangle(c, is_lower),
        );
    }
    table.composite(
        "aten.nonzero_static.default(Tensor self, *, SymInt size, int fill_value=-1) -> Tensor",
        first_nonzero,
    );
}

/// The values, the place of each element among them, and their counts. PyTorch leaves those that are not asked for
/// empty, unless there is a `dim`.
fn unique(c: CompositeCall<'_>, sorts: bool) -> [Term<'_>; 3] {
    let source = if c.has("dim") { c.input().move_axis(c.int("dim"), 0) } else { c.input().flat() };
    let count = source.size(0);
    let rows = source.view(&[count.clone(), Dim::product(&source.sizes(1, usize::MAX))]);
    let order = sorts.then(|| lexical_order(rows));
    let ordered = order.map_or(rows, |order| rows.apply("index.Tensor", args![[order]]));
    let differs = match ordered.slice(0, 1, i64::MAX).ne(ordered.slice(0, 0, -1)) {
        elements if rows.size(1) == 1 => elements.flat(),
        elements => elements.apply("any.dim", args![1]),
    };
    let first = c.full(&[count.at_most(1)], true, DType::Bool);
    let starts_run = c.cat(vec![first, differs], 0).view(std::slice::from_ref(&count));
    let starts = starts_run.apply("nonzero", args![]).flat();
    let values = ordered.apply("index.Tensor", args![[starts]]).view(&source.shape_with(0, &[starts.size(0)]));

    let inverse = || {
        let runs = starts_run.apply("cumsum", args![0]) - 1;
        order.map_or(runs, |order| runs.apply("scatter.src", args![0, order, runs]))
    };
    let counts = || {
        let end = c.full(&[1.into()], &count, DType::I64);
        c.cat(vec![starts, end], 0).slice(0, 1, i64::MAX).view(&starts.shape()) - starts
    };
    if c.has("dim") {
        return [values.move_axis(0, c.int("dim")), inverse(), counts()];
    }
    let nothing = || c.full(&[0.into()], 0, DType::I64);
    let inverse = if c.flag("return_inverse") { inverse().view(&c.input().shape()) } else { nothing() };
    let counts = if c.flag("return_counts") { counts() } else { nothing() };
    [values, inverse, counts]
}

/// Sorting is stable, so it goes by each column in turn, the last first.
fn lexical_order(rows: Term<'_>) -> Term<'_> {
    let c = rows.c;
    let columns = c.count(&rows.size(1), "a length of rows to tell apart");
    let order_of = |keys: Term<'_>| c.call_n::<2>("sort", args![keys])[1];
    let by_last = if columns == 0 { c.arange(rows.size(0)) } else { order_of(rows.select(1, -1)) };
    (0..columns - 1)
        .rev()
        .fold(by_last, |order, column| order.index_select(0, order_of(rows.select(1, column).index_select(0, order))))
}

fn bincount(c: CompositeCall<'_>) -> Term<'_> {
    let labels = c.input().to(DType::I64);
    let least_last = c.full(&[1.into()], c.size("minlength") - 1, DType::I64);
    let count = c.item(c.cat(vec![labels, least_last], 0).amax(&[0], false) + 1).at_least(0);
    let weights = match c.optional("weights") {
        Some(weights) if weights.dtype() == DType::F32 => weights,
        Some(weights) => weights.to(DType::F64),
        None => c.full(&labels.shape(), 1, DType::I64),
    };
    c.full(&[count], 0, weights.dtype()).apply("scatter_add", args![0, labels, weights])
}

fn triangle(c: CompositeCall<'_>, is_lower: bool) -> Term<'_> {
    let [rows, columns, offset] = ["row", "col", "offset"].map(|name| c.size(name));
    let distance = c.arange(&columns) - c.arange(&rows).unsqueeze(1);
    let is_inside = if is_lower { distance.le(&offset) } else { distance.ge(&offset) };
    let positions = match (rows.as_const(), columns.as_const(), offset.as_const()) {
        (Some(rows @ 0..0x100_0000), Some(columns @ 0..0x100_0000), Some(offset)) => {
            let before = |row: i64| row.saturating_add(offset).saturating_add(is_lower.into()).clamp(0, columns);
            let count: i64 = (0..rows).map(|row| if is_lower { before(row) } else { columns - before(row) }).sum();
            is_inside.apply("nonzero_static", args![count])
        }
        _ => is_inside.apply("nonzero", args![]),
    };
    positions.transpose(0, 1).to(c.dtype().unwrap_or(DType::I64))
}

/// The nth such element is where the running count first reaches n.
fn first_nonzero(c: CompositeCall<'_>) -> Term<'_> {
    let source = c.input();
    let running = source.ne(0).flat().apply("cumsum", args![0]);
    let flat = running.apply("searchsorted.Tensor", args![c.arange(c.size("size")) + 1]);
    let coordinate = |axis: usize| {
        let stride = Dim::product(&source.sizes(axis + 1, usize::MAX)).at_least(1);
        flat.floor_div(stride).apply("remainder.Scalar", args![source.size(axis as i64).at_least(1)])
    };
    let coordinates = match source.rank() {
        0 => c.full(&[c.size("size"), 0.into()], 0, DType::I64),
        rank => c.stack((0..rank).map(coordinate).collect(), 1),
    };
    flat.lt(source.numel()).unsqueeze(1).pick(coordinates, Arg::from(c.int("fill_value")))
}
