//! A stable merge sort, with a thread for each element in every pass.
//!
//! An element finds its place by counting those that come before it: one by one within its first short run, and then
//! by a binary search in each run that its own is merged with. For a `topk`, only the first `k` of a run go on.

use depute_ir::ops::Args;
use depute_ir::{DType, Dim, NodeView, Result};

use super::kernel::{KernelText, Point, code, moved};
use super::scalar::class;
use super::{CudaPlanner, SymbolicTensor};

const FIRST_RUN: i64 = 128;
/// How many runs a pass makes into one.
const MERGED: i64 = 16;
const LONGEST: i64 = 1 << 31;

/// Values, and the positions that they came from.
pub type Sorted = [SymbolicTensor; 2];

/// `aten.sort` and `aten.topk`.
pub fn sort(planner: &mut CudaPlanner<'_>, node: NodeView<'_>, args: &Args<'_>) -> Result<Vec<SymbolicTensor>> {
    let input = planner.operand(args, "self")?.with_a_dim();
    let results = planner.results(node);
    let axis = args.axis("dim", input.rank())?;
    let descends = args.flag("descending")? || args.flag("largest")?;
    let kept = [0, 1].map(|at| results[at].with_a_dim());
    Sort { axis, descends, kept: kept[0].shape()[axis].clone() }.launch(planner, &input, &kept)?;
    Ok(results)
}

/// In ascending order along the last dim.
pub fn sorted(planner: &mut CudaPlanner<'_>, input: &SymbolicTensor) -> Result<Sorted> {
    let axis = input.rank() - 1;
    let results = room_for(planner, input);
    Sort { axis, descends: false, kept: input.shape()[axis].clone() }.launch(planner, input, &results)?;
    Ok(results)
}

fn room_for(planner: &mut CudaPlanner<'_>, input: &SymbolicTensor) -> Sorted {
    [input.dtype, DType::I64].map(|dtype| planner.buffer(dtype, input.shape(), false))
}

struct Sort {
    axis: usize,
    descends: bool,
    kept: Dim,
}

impl Sort {
    fn launch(&self, planner: &mut CudaPlanner<'_>, input: &SymbolicTensor, results: &Sorted) -> Result<()> {
        let length = &input.shape()[self.axis];
        planner.require(length.less_than(LONGEST + 1), "a sort is too long for CUDA")?;
        let target = |planner: &mut CudaPlanner<'_>, run: i64| {
            let is_last = length.surely_at_most(run) || run >= LONGEST;
            (if is_last { results.clone() } else { room_for(planner, input) }, is_last)
        };
        let mut run = FIRST_RUN;
        let (mut runs, mut is_last) = target(planner, run);
        self.sort_runs(planner, input, &runs);
        while !is_last {
            let merged;
            (merged, is_last) = target(planner, run * MERGED);
            self.merge_runs(planner, &runs, run, &merged);
            runs = merged;
            run *= MERGED;
        }
        Ok(())
    }

    /// A kernel that has declared its element's position `at`, `length`, `kept`, and `precedes(other, own)`.
    fn start(&self, values: &SymbolicTensor) -> (KernelText, Point) {
        let (mut kernel, point) = KernelText::over(values.shape());
        let c_type = class(values.dtype);
        let length = kernel.size(&values.shape()[self.axis]);
        code!(kernel, "const I at = {}, length = {length}, kept = {};", point[self.axis], kernel.size(&self.kept));
        kernel.function("precedes", &format!("(I other, {c_type} own)"), |kernel| {
            let element = kernel.load(values, &moved(&point, self.axis, "other"));
            let other = kernel.bind(c_type, &element);
            let [first, second] = if self.descends { ["own", &other] } else { [&other, "own"] };
            format!("other < at ? !sorts_before({second}, {first}) : sorts_before({first}, {second})")
        });
        (kernel, point)
    }

    /// Ends a kernel that has found the `rank` of its element `own`, in the run that begins at `start`.
    fn place(&self, kernel: &mut KernelText, point: &[String], origin: &str, targets: &Sorted) {
        code!(kernel, "if (rank >= kept) return;");
        let place = moved(point, self.axis, "(start + rank)");
        kernel.store(&targets[0], &place, "own");
        kernel.store(&targets[1], &place, origin);
    }

    fn sort_runs(&self, planner: &mut CudaPlanner<'_>, input: &SymbolicTensor, targets: &Sorted) {
        let (mut kernel, point) = self.start(input);
        code!(kernel, "const {} own = {};", class(input.dtype), kernel.load(input, &point));
        code!(kernel, "const I start = at - at % {FIRST_RUN}, end = smaller<I>(start + {FIRST_RUN}, length);");
        code!(kernel, "I rank = 0;");
        code!(kernel, "for (I other = start; other < end && rank < kept; ++other) rank += precedes(other, own);");
        self.place(&mut kernel, &point, "at", targets);
        planner.launch_over(kernel, input.shape());
    }

    fn merge_runs(&self, planner: &mut CudaPlanner<'_>, [values, origins]: &Sorted, run: i64, targets: &Sorted) {
        let (mut kernel, point) = self.start(values);
        let [run, merged] = [run, run * MERGED].map(|length| kernel.size(&length.into()));
        code!(kernel, "I rank = at % {run};\n    if (rank >= kept) return;");
        code!(kernel, "const {} own = {};", class(values.dtype), kernel.load(values, &point));
        code!(kernel, "const I start = at - at % {merged}, end = smaller<I>(start + {merged}, length);");
        code!(kernel, "for (I first = start; first < end && rank < kept; first += {run}) {{");
        code!(kernel, "const I count = first == at - at % {run} ? 0 : smaller(smaller({run}, kept), end - first);");
        code!(kernel, "rank += count_passing(count, [&](I other) {{ return precedes(first + other, own); }});\n    }}");
        let origin = kernel.load(origins, &point);
        self.place(&mut kernel, &point, &origin, targets);
        planner.launch_over(kernel, values.shape());
    }
}
