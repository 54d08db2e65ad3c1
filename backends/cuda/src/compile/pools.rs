//! Every pool, with a thread for each result.

use depute_ir::ops::{Args, Window};
use depute_ir::{Layout, NodeView, Result};

use super::kernel::{KernelText, code};
use super::scalar::class;
use super::{CudaPlanner, SymbolicTensor};

pub fn pool(planner: &mut CudaPlanner<'_>, node: NodeView<'_>, args: &Args<'_>) -> Result<Vec<SymbolicTensor>> {
    let input = planner.operand(args, "self")?;
    let results = planner.results(node);
    let count = if args.op().family().contains("3d") { 3 } else { 2 };
    let windows = args.has("kernel_size").then(|| Window::of_pool(args, count)).transpose()?;
    let leading = input.rank() - count;
    let takes_maximum = results.len() == 2;
    let (mut kernel, point) = KernelText::over(results[0].shape());
    let c_type = class(input.dtype);
    code!(
        kernel,
        "{c_type} result = {};\n    I place = -1;",
        if takes_maximum && input.dtype.is_float() { "-INF" } else { "0" }
    );

    let mut at = point[..leading].to_vec();
    let mut loops = Vec::new();
    let mut divisors = Vec::new();
    for axis in leading..input.rank() {
        let own = &point[axis];
        let size = kernel.size(&input.shape()[axis]);
        let (start, end, step, padding) = match windows.as_ref().map(|windows| windows[axis - leading]) {
            Some(window @ Window { stride, padding, dilation, .. }) => {
                let start = kernel.bind("i64", &format!("(i64){own} * {stride} - {padding}"));
                (start.clone(), format!("{start} + {}", window.span()), dilation, padding)
            }
            None => {
                let total = kernel.size(&results[0].shape()[axis]);
                (
                    kernel.bind("i64", &format!("(i64){own} * {size} / {total}")),
                    format!("(({own} + 1LL) * {size} + {total} - 1) / {total}"),
                    1,
                    0,
                )
            }
        };
        let first =
            kernel.bind("I", &format!("{start} < 0 ? {start} + ({step} - 1 - {start}) / {step} * {step} : {start}"));
        let last = kernel.bind("I", &format!("smaller<i64>({end}, {size})"));
        divisors.push(match args.flag("count_include_pad")? {
            true => format!("(smaller<i64>({end}, {size} + {padding}) - {start})"),
            false => format!("({last} - {first})"),
        });
        at.push(format!("p{axis}"));
        loops.push(format!("for (I p{axis} = {first}; p{axis} < {last}; p{axis} += {step})"));
    }
    code!(kernel, "{} {{\n    const {c_type} x = {};", loops.join(" "), kernel.load(&input, &at));
    if takes_maximum {
        let place = kernel.offset(&Layout::contiguous(&input.shape()[leading..]), &at[leading..]);
        code!(kernel, "if (place < 0 || x > result || x != x) result = x, place = {place};\n    }}");
        kernel.store(&results[0], &point, "result");
        kernel.store(&results[1], &point, "place < 0 ? 0 : place");
    } else {
        let divisor = args.get("divisor_override").as_f64().map_or(divisors.join(" * "), |divisor| divisor.to_string());
        code!(kernel, "result += x;\n    }}");
        let through = if input.dtype.is_float() { c_type } else { "double" };
        kernel.store(&results[0], &point, &format!("({through})result / ({through})({divisor})"));
    }
    planner.launch_over(kernel, results[0].shape());
    Ok(results)
}
