//! Ops that work along some dims: reductions, norms and running totals.

use depute_fusion::{FusedOp, NormMode, NormOp};
use depute_ir::ops::Args;
use depute_ir::{DType, Dim, Layout, NodeView, Result};

use super::kernel::{KernelText, Point, THREADS, code, moved};
use super::pointwise::ElementSource;
use super::scalar::{class, float};
use super::{CudaPlanner, SymbolicTensor};

/// Whether this is a reduction that reads each element once, and so may compute it too.
pub fn reads_once(node: NodeView<'_>) -> bool {
    ["aten.sum", "aten.prod", "aten.amax", "aten.amin"].iter().any(|op| node.is(op))
}

/// A kernel in which `threads` threads share each row of a shape. A row runs over the `inner` dims.
struct RowKernel {
    kernel: KernelText,
    threads: usize,
    inner: Vec<usize>,
    inner_shape: Vec<Dim>,
    /// The row's first position.
    point: Point,
    count: Dim,
    /// The C expression of a row's length.
    length: String,
}

impl RowKernel {
    /// If rows are `interleaved` in memory and there are many, a thread for each reads best.
    fn new(shape: &[Dim], inner: Vec<usize>, interleaved: bool) -> RowKernel {
        let outer: Vec<Dim> =
            (0..shape.len()).map(|axis| if inner.contains(&axis) { 1.into() } else { shape[axis].clone() }).collect();
        let count = Dim::product(&outer);
        let inner_shape: Vec<Dim> = inner.iter().map(|axis| shape[*axis].clone()).collect();
        let length = Dim::product(&inner_shape);
        let threads = match length.as_const() {
            Some(..=8) => 1,
            Some(..=4096) if interleaved && count.typical() >= 4096 => 1,
            Some(..=256) => 32,
            Some(16384..) => 1024,
            _ => THREADS,
        };
        let mut kernel = KernelText::default();
        if threads == 1 {
            kernel.only_threads_below(&count);
        }
        let point = kernel.split(if threads == 1 { "thread" } else { "(I)blockIdx.x" }, &outer);
        RowKernel { length: kernel.size(&length), kernel, threads, inner, inner_shape, point, count }
    }

    /// Declares `name(at)`, for the `at`th position of the row. `body` also gets that position within the row alone.
    fn function(
        &mut self,
        name: &str,
        returns: &str,
        body: impl FnOnce(&mut KernelText, &[String], &[String]) -> Result<String>,
    ) -> Result<()> {
        let mut outcome = Ok(());
        self.kernel.function(name, &format!("(I at) -> {returns}"), |kernel| {
            let mut point = self.point.clone();
            let within = kernel.split("at", &self.inner_shape);
            self.inner.iter().zip(&within).for_each(|(axis, at)| point[*axis] = at.clone());
            body(kernel, &point, &within).map_err(|error| outcome = Err(error)).unwrap_or_default()
        });
        outcome
    }

    fn fold(&mut self, c_type: &str, identity: &str, term: &str, combine: &str) -> String {
        let threads = self.threads;
        let length = &self.length;
        let element = format!("[&](I at) -> {c_type} {{ return {term}; }}");
        let call = format!("fold<{threads}>({length}, ({c_type})({identity}), {element}, BY({combine}))");
        self.kernel.bind(c_type, &call)
    }

    fn launch(self, planner: &mut CudaPlanner<'_>) {
        if self.threads == 1 {
            planner.launch_over(self.kernel, &[self.count])
        } else {
            planner.launch(self.kernel, self.count, self.threads)
        }
    }
}

pub fn reduce(planner: &mut CudaPlanner<'_>, node: NodeView<'_>, args: &Args<'_>) -> Result<Vec<SymbolicTensor>> {
    let input = args.tensor("self")?;
    let source = ElementSource::of(planner, node.sibling(args.operand("self")?))?;
    let inner = args.reduced_axes("dim", input.rank())?;
    let results = planner.results(node);
    let kept: Vec<Dim> = (0..input.rank())
        .map(|axis| if inner.contains(&axis) { 1.into() } else { input.shape[axis].clone() })
        .collect();
    let interleaved = !inner.iter().any(|axis| source.is_dense_along(*axis));
    let mut rows = RowKernel::new(&input.shape, inner, interleaved);
    let name = args.op().family();
    let dtype = if matches!(name, "aten.sum" | "aten.prod") { results[0].dtype } else { input.dtype };
    let (identity, combine) = match (name, dtype.is_float()) {
        ("aten.sum", _) => ("0", "plus"),
        ("aten.prod", _) => ("1", "times"),
        ("aten.amax" | "aten.argmax", true) => ("-INF", "larger"),
        ("aten.amax" | "aten.argmax", false) => ("1ULL << 63", "larger"),
        (_, true) => ("INF", "smaller"),
        (_, false) => ("~0ULL >> 1", "smaller"),
    };
    rows.function("x", class(dtype), |kernel, point, _| source.element(kernel, point, &[]))?;
    let mut result = rows.fold(class(dtype), identity, "x(at)", combine);
    if !reads_once(node) {
        let length = rows.length.clone();
        result = rows.fold("I", &length, &format!("x(at) == {result} || x(at) != x(at) ? at : {length}"), "smaller");
    }
    if rows.threads > 1 {
        code!(rows.kernel, "if (threadIdx.x != 0) return;");
    }
    rows.kernel.store(&results[0].with_layout(Layout::contiguous(&kept)), &rows.point, &result);
    rows.launch(planner);
    Ok(results)
}

/// The code for `x(at)` less the row's mean. A second pass takes out what rounding left in the mean, so that equal
/// values deviate by exactly zero.
fn centred(rows: &mut RowKernel) -> String {
    let length = rows.length.clone();
    let mut distance = "x(at)".to_owned();
    for _ in 0..2 {
        let total = rows.fold("float", "0", &distance, "plus");
        distance = format!("({distance} - {})", rows.kernel.bind("float", &format!("{total} / {length}")));
    }
    distance
}

/// The code for `element` over the root of its mean square in the row.
fn over_root_mean_square(rows: &mut RowKernel, element: &str, eps: f64) -> String {
    let squares = rows.fold("float", "0", &format!("{element} * {element}"), "plus");
    let factor = format!("1 / sqrtf({squares} / {} + (float){})", rows.length, float(eps));
    format!("{element} * {}", rows.kernel.bind("float", &factor))
}

pub fn normalize(planner: &mut CudaPlanner<'_>, node: NodeView<'_>, args: &Args<'_>) -> Result<Vec<SymbolicTensor>> {
    let op = NormOp::decode(args)?;
    let input = planner.value(op.input);
    let results = planner.results(node);
    let mut rows = RowKernel::new(input.shape(), op.dim.positions(input.rank())?, false);
    rows.function("x", "float", |kernel, point, _| Ok(kernel.load(&input, point)))?;
    let length = rows.length.clone();
    let normalized = match op.mode {
        NormMode::Softmax => {
            let greatest = rows.fold("float", "-INF", "x(at)", "larger");
            let power = format!("expf(x(at) - {greatest})");
            format!("{power} / {}", rows.fold("float", "0", &power, "plus"))
        }
        NormMode::Rms => over_root_mean_square(&mut rows, "x(at)", op.eps),
        NormMode::Layer => {
            let distance = centred(&mut rows);
            over_root_mean_square(&mut rows, &distance, op.eps)
        }
    };
    let weight = op.weight.map(|weight| planner.value(weight));
    let bias = op.bias.map(|bias| planner.value(bias));
    rows.function("finish", "void", |kernel, point, within| {
        let scaled = weight.iter().fold(normalized, |x, weight| format!("{x} * {}", kernel.load(weight, within)));
        let shifted = bias.iter().fold(scaled, |x, bias| format!("{x} + {}", kernel.load(bias, within)));
        kernel.store(&results[0], point, &shifted);
        Ok(String::new())
    })?;
    let first = if rows.threads == 1 { "0" } else { "threadIdx.x" };
    code!(rows.kernel, "for (I at = {first}; at < {length}; at += {}) finish(at);", rows.threads);
    rows.launch(planner);
    Ok(results)
}

/// A block for each lane if those are long and few, and otherwise a thread.
pub fn accumulate(planner: &mut CudaPlanner<'_>, node: NodeView<'_>, args: &Args<'_>) -> Result<Vec<SymbolicTensor>> {
    let input = planner.operand(args, "self")?.with_a_dim();
    let results = planner.results(node);
    let axis = args.axis("dim", input.rank())?;
    let mut lanes = input.shape().to_vec();
    let length = std::mem::replace(&mut lanes[axis], 1.into());
    let is_shared = !length.surely_at_most(THREADS) && Dim::product(&lanes).typical() < 4096;
    let mut kernel = KernelText::default();
    if !is_shared {
        kernel.only_threads_below(&Dim::product(&lanes));
    }
    let point = moved(&kernel.split(if is_shared { "(I)blockIdx.x" } else { "thread" }, &lanes), axis, "at");
    let total = class(if results[0].dtype.is_float() { DType::F64 } else { DType::I64 });
    let (identity, combine) = if node.is("aten.cumsum") { (0, "plus") } else { (1, "times") };
    kernel.function("term", &format!("(I at) -> {total}"), |kernel| kernel.load(&input, &point));
    kernel.function("store", &format!("(I at, {total} total)"), |kernel| {
        kernel.store(&results[0].with_a_dim(), &point, "total");
        String::new()
    });
    let length = kernel.size(&length);
    if is_shared {
        code!(kernel, "scan<{THREADS}>({length}, ({total}){identity}, term, BY({combine}), store);");
        planner.launch(kernel, Dim::product(&lanes), THREADS);
    } else {
        code!(kernel, "{total} total = {identity};");
        code!(kernel, "for (I at = 0; at < {length}; ++at) store(at, total = {combine}(total, term(at)));");
        planner.launch_over(kernel, &lanes);
    }
    Ok(results)
}
