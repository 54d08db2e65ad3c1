//! Matrix products and convolutions. Both are one tiled product, which differ in how they find their elements.

use depute_fusion::{EpilogueLoop, FusedCall, FusedOp, Windows, fused_op};
use depute_ir::ops::{Args, Convolution};
use depute_ir::{Arg, DType, Dim, Graph, Layout, NodeId, NodeView, Result, passes, rewrite};

use super::kernel::{KernelText, THREADS, code};
use super::pointwise::ElementSource;
use super::scalar::{class, converted};
use super::{CudaPlanner, SymbolicTensor};
use crate::plan::{BlasOp, MatrixLayout};

fused_op! {
    /// `left @ right + addend`, which is what cuBLASLt does in one call.
    pub struct GemmOp = "cuda.matmul.default" {
        pub left: NodeId,
        pub right: NodeId,
        pub addend: Option<NodeId>,
    }
}

fused_op! {
    /// `aten.convolution`, with a loop on its result.
    pub struct ImplicitGemmOp = "cuda.convolution.default" {
        pub input: NodeId,
        pub weight: NodeId,
        pub bias: Option<NodeId>,
        pub windows: Windows,
        pub transposed: bool,
        pub groups: usize,
        pub epilogue: EpilogueLoop,
    }
}

/// The primitives that [`select`] always replaces.
pub const SELECTED: [&str; 3] = ["aten.mm", "aten.bmm", "aten.convolution"];

/// Fewer blocks than this leave most of a GPU idle.
const ENOUGH_BLOCKS: u64 = 128;

/// Moves each addition into the matrix product that feeds it, and readies convolutions for an epilogue.
pub fn select(graph: &Graph) -> Result<Graph> {
    let use_counts = graph.use_counts();
    let selected = rewrite(graph, |rewriter, node| {
        let Some(mut call) = product_for(node, &use_counts)? else { return rewriter.keep(node).map(drop) };
        call.args = call.args.iter().map(|arg| rewriter.arg(arg)).collect::<Result<_>>()?;
        let fused = call.emit(rewriter.builder(), node.val.clone());
        rewriter.replace(node.id(), fused);
        Ok(())
    })?;
    Ok(passes::remove_dead_nodes(selected))
}

fn product_for(node: NodeView<'_>, use_counts: &[u32]) -> Result<Option<FusedCall>> {
    let Some(args) = node.args() else { return Ok(None) };
    let gemm = |product: NodeView<'_>, addend: Option<NodeId>| {
        let &[.., left, right] = &product.operands()[..] else { return None };
        Some(GemmOp { left, right, addend }.to_call())
    };
    Ok(match args.op().family() {
        "aten.mm" | "aten.bmm" => gemm(node, None),
        "aten.addmm" => gemm(node, Some(args.operand("self")?)),
        "aten.convolution" => Some(implicit_gemm(&args)?.to_call()),
        _ => added_to_product(node, use_counts).and_then(|(product, addend)| gemm(product, Some(addend))),
    })
}

fn implicit_gemm(args: &Args<'_>) -> Result<ImplicitGemmOp> {
    let Convolution { windows, groups, transposed, .. } = Convolution::of(args)?;
    Ok(ImplicitGemmOp {
        input: args.operand("input")?,
        weight: args.operand("weight")?,
        bias: args.get("bias").as_operand(),
        windows: Windows(windows),
        transposed,
        groups,
        epilogue: EpilogueLoop::default(),
    })
}

fn added_to_product<'a>(sum: NodeView<'a>, use_counts: &[u32]) -> Option<(NodeView<'a>, NodeId)> {
    let args = sum.args().filter(|args| sum.is("aten.add.Tensor") && args.get("alpha").as_f64() == Some(1.0))?;
    let &Arg::Value(a) = args.get("self") else {
        return None;
    };
    let &Arg::Value(b) = args.get("other") else {
        return None;
    };
    let result = sum.tensor()?;
    [(a, b), (b, a)].into_iter().map(|(product, addend)| (sum.sibling(product), addend)).find(|(product, addend)| {
        let is_alike =
            |node: NodeView<'_>| node.tensor().is_some_and(|own| own.dtype == result.dtype && own.rank() > 0);
        let has_its_shape = product.tensor().is_some_and(|own| own.shape == result.shape);
        let is_product = (product.is("aten.mm") || product.is("aten.bmm")) && use_counts[product.id().index()] == 1;
        is_product && has_its_shape && is_alike(*product) && is_alike(sum.sibling(*addend))
    })
}

/// Launches a kernel that has declared `left`, `right` and `store`. `along` says of each side whether it is
/// contiguous along the depth.
fn multiply(planner: &mut CudaPlanner<'_>, mut kernel: KernelText, dtype: DType, shape: [Dim; 4], along: [bool; 2]) {
    let [batches, rows, depth, columns] = &shape;
    let sum = class(dtype);
    let height = kernel.size(rows);
    let length = kernel.size(depth);
    let width = kernel.size(columns);
    if rows.surely_at_most(4) && depth.surely_at_most(256) {
        // A tile would be mostly empty, as it is for a depthwise convolution.
        let results = [batches.clone(), rows.clone(), columns.clone()];
        kernel.only_threads_below(&Dim::product(&results));
        let at = kernel.split("thread", &results);
        let term = format!("times(left({0}, {1}, at), right({0}, at, {2}))", at[0], at[1], at[2]);
        code!(
            kernel,
            "store({}, fold<1>({length}, {sum}(0), [&](I at) {{ return {term}; }}, BY(plus)));",
            at.join(", ")
        );
        return planner.launch_over(kernel, &results);
    }
    let blocks = |span: usize| batches * rows.ceil_div(16 * span) * columns.ceil_div(16 * span);
    let span = [4, 2].into_iter().find(|span| blocks(*span).typical() >= ENOUGH_BLOCKS).unwrap_or(1);
    code!(
        kernel,
        "multiply_tile<{sum}, {span}, {}, {}>({height}, {length}, {width}, left, right, store);",
        along[0],
        along[1]
    );
    planner.launch(kernel, blocks(span), THREADS);
}

fn names<const N: usize>(names: [&str; N]) -> Vec<String> {
    names.map(str::to_owned).into()
}

fn matrix_layout(batched: &SymbolicTensor) -> MatrixLayout {
    let Layout { offset, strides, .. } = &batched.layout;
    [offset, &strides[0], &strides[1], &strides[2]].map(Dim::clone)
}

pub fn matmul(planner: &mut CudaPlanner<'_>, node: NodeView<'_>, args: &Args<'_>) -> Result<Vec<SymbolicTensor>> {
    let batched =
        |value: SymbolicTensor| value.broadcast_to(&[&[1.into()][..3 - value.rank()], value.shape()].concat());
    let op = GemmOp::decode(args)?;
    let left = batched(planner.value(op.left));
    let right = batched(planner.value(op.right));
    let results = planner.results(node);
    let result = batched(results[0].clone());
    let addend = op.addend.map(|addend| planner.value(addend).broadcast_to(result.shape()));
    let shape = [&left.shape()[0], &left.shape()[1], &left.shape()[2], &right.shape()[2]].map(Dim::clone);

    if result.dtype.is_float() {
        planner.step(&BlasOp {
            left: left.buffer,
            left_layout: matrix_layout(&left),
            right: right.buffer,
            right_layout: matrix_layout(&right),
            addend: addend.as_ref().map(|addend| addend.buffer),
            addend_layout: addend.as_ref().map(matrix_layout),
            result: result.buffer,
            shape: shape.clone(),
            allows_tf32: planner.allows_tf32,
        });
    }
    let mut kernel = KernelText::default();
    let sum = class(result.dtype);
    let signature = format!("(I batch, I row, I column) -> {sum}");
    let at = names(["batch", "row", "column"]);
    kernel.function("left", &signature, |kernel| kernel.load(&left, &at));
    kernel.function("right", &signature, |kernel| kernel.load(&right, &at));
    kernel.function("store", &format!("(I batch, I row, I column, {sum} sum)"), |kernel| {
        let total = addend.map_or("sum".into(), |addend| format!("plus(sum, ({sum}){})", kernel.load(&addend, &at)));
        kernel.store(&result, &at, &total);
        String::new()
    });
    multiply(planner, kernel, result.dtype, shape, [left.layout.strides[2] == 1, right.layout.strides[1] == 1]);
    Ok(results)
}

/// For each group, the filters times the image's windows, which are never stored.
pub fn convolution(planner: &mut CudaPlanner<'_>, node: NodeView<'_>, args: &Args<'_>) -> Result<Vec<SymbolicTensor>> {
    let op = ImplicitGemmOp::decode(args)?;
    let ImplicitGemmOp { windows: Windows(ref windows), groups, transposed, .. } = op;
    let input = planner.value(op.input);
    let weight = planner.value(op.weight);
    let results = planner.results(node);
    let result = &results[0];
    let mut kernel = KernelText::default();
    let taken = input.shape()[1].floor_div(groups);
    let given = result.shape()[1].floor_div(groups);
    let window = [std::slice::from_ref(&taken), &weight.shape()[2..]].concat();
    let pixels = [&result.shape()[..1], &result.shape()[2..]].concat();
    let sum = class(result.dtype);
    let per_input = kernel.size(&taken);
    let per_output = kernel.size(&given);
    let channel = format!("(group * {per_output} + row)");

    kernel.function("left", &format!("(I group, I row, I term) -> {sum}"), |kernel| {
        let tap = kernel.split("term", &window);
        let channels = if transposed {
            [format!("(group * {per_input} + {})", tap[0]), "row".into()]
        } else {
            [channel.clone(), tap[0].clone()]
        };
        kernel.load(&weight, &[&channels, &tap[1..]].concat())
    });
    kernel.function("right", &format!("(I group, I term, I pixel) -> {sum}"), |kernel| {
        let tap = kernel.split("term", &window);
        let pixel = kernel.split("pixel", &pixels);
        let mut at = vec![pixel[0].clone(), format!("(group * {per_input} + {})", tap[0])];
        for (axis, window) in windows.iter().enumerate() {
            let [stride, padding, dilation] =
                [window.stride, window.padding, window.dilation].map(|number| kernel.size(&number.into()));
            let own = &pixel[axis + 1];
            let tap = &tap[axis + 1];
            let position = if transposed {
                let spread = kernel.bind("I", &format!("{own} + {padding} - {tap} * {dilation}"));
                format!("{spread} % {stride} == 0 ? {spread} / {stride} : -1")
            } else {
                format!("{own} * {stride} + {tap} * {dilation} - {padding}")
            };
            at.push(kernel.bind("I", &position));
            code!(kernel, "if ({0} < 0 || {0} >= {1}) return 0;", at[axis + 2], kernel.size(&input.shape()[axis + 2]));
        }
        kernel.load(&input, &at)
    });
    let epilogue = ElementSource::computing(planner, node, &op.epilogue.extras)?;
    let mut outcome = Ok(());
    let bias = op.bias.map(|bias| planner.value(bias));
    let bias = bias.map(|bias| if bias.rank() == 1 { bias } else { flattened(planner, &bias) });
    kernel.function("store", &format!("(I group, I row, I pixel, {sum} sum)"), |kernel| {
        let mut at = kernel.split("pixel", &pixels);
        at.insert(1, channel.clone());
        let total = bias.map_or("sum".into(), |bias| format!("plus(sum, ({sum}){})", kernel.load(&bias, &at[1..2])));
        outcome = epilogue
            .element(kernel, &at, &[&converted(result.dtype, &total)])
            .map(|element| kernel.store(result, &at, &element));
        String::new()
    });
    outcome?;
    multiply(
        planner,
        kernel,
        result.dtype,
        [groups.into(), given, Dim::product(&window), Dim::product(&pixels)],
        [true, false],
    );
    Ok(results)
}

fn flattened(planner: &mut CudaPlanner<'_>, value: &SymbolicTensor) -> SymbolicTensor {
    planner.copy_of(value).with_layout(Layout::contiguous(&[Dim::product(value.shape())]))
}

#[cfg(test)]
mod tests {
    use depute_ir::Program;

    use super::*;

    /// Whether each product has an addend, once `rest` has followed `%p`, the product of two inputs.
    fn addends(rest: &str) -> Vec<bool> {
        let start = "%x = input : f32[1, 8]  %w = input : f32[8, 8]  %p = aten.mm.default(%x, %w)";
        let program: Program = format!("{start}  {rest}").parse().unwrap();
        let selected = select(program.graph()).unwrap();
        selected.nodes().filter_map(|node| GemmOp::of(node).unwrap()).map(|gemm| gemm.addend.is_some()).collect()
    }

    #[test]
    fn an_addition_moves_into_the_product_that_only_it_reads() {
        assert_eq!(addends("%y = aten.add.Tensor(%x, %p)  return (%y)"), [true]);
        assert_eq!(addends("%y = aten.add.Tensor(%x, %p)  return (%y, %p)"), [false]);
    }

    #[test]
    fn an_addition_that_scales_or_broadcasts_the_product_stays() {
        assert_eq!(addends("%y = aten.add.Tensor(%x, %p, 2)  return (%y)"), [false]);
        assert_eq!(addends("%y = aten.add.Tensor(%w, %p)  return (%y)"), [false]);
    }
}
