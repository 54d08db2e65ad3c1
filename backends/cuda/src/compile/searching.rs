//! A binary search, with a thread for each value that is sought.

use depute_ir::ops::Args;
use depute_ir::{DType, NodeView, Result};

use super::kernel::{KernelText, code};
use super::scalar::class;
use super::{CudaPlanner, SymbolicTensor};

/// `aten.searchsorted`.
pub fn search(planner: &mut CudaPlanner<'_>, node: NodeView<'_>, args: &Args<'_>) -> Result<Vec<SymbolicTensor>> {
    let sorted = planner.operand(args, "sorted_sequence")?;
    let values = planner.operand(args, "self")?.with_a_dim();
    let results = planner.results(node);
    let result = results[0].with_a_dim();
    let axis = sorted.rank() - 1;
    for (own, other) in sorted.shape()[..axis].iter().zip(values.shape()) {
        planner.require(own.equals(other), "searchsorted needs a sorted row for each row of values")?;
    }
    let takes_right = args.flag("right")? || args.string("side") == Some("right");
    let common = class(if sorted.dtype.is_float() || values.dtype.is_float() { DType::F64 } else { DType::I64 });

    let (mut kernel, point) = KernelText::over(result.shape());
    code!(kernel, "const {common} value = ({}){};", class(values.dtype), kernel.load(&values, &point));
    kernel.function("is_past", "(I at)", |kernel| {
        let place = [&point[..axis], &["at".to_owned()]].concat();
        code!(kernel, "const {common} bound = ({}){};", class(sorted.dtype), kernel.load(&sorted, &place));
        if takes_right { "!sorts_before(value, bound)" } else { "sorts_before(bound, value)" }.to_owned()
    });
    let length = kernel.size(&sorted.shape()[axis]);
    kernel.store(&result, &point, &format!("count_passing<I>({length}, is_past)"));
    planner.launch_over(kernel, result.shape());
    Ok(results)
}
