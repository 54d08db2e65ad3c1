//! Matrix products and convolutions. Both are one tiled product, which differ in how they find their elements.

use depute_ir::once::Lazy;
use depute_ir::ops::{Args, Convolution};
use depute_ir::{Arg, DType, Dim, Graph, Layout, NodeId, NodeView, Op, Result, args, passes, rewrite};

use super::kernel::{Kernel, THREADS, code};
use super::pointwise::Source;
use super::scalar::{class, converted};
use super::{Planner, Value};
use crate::plan::{PRODUCT, ops};

ops! {
    /// `self @ mat2 + addend`, which is what cuBLASLt does in one call.
    MATMUL = "matmul" [self, mat2, addend];
    /// `aten.convolution`, with a loop on its result.
    CONVOLUTION = "convolution" [input, weight, bias, stride, padding, dilation, transposed, output_padding, groups, epilogue, extras];
}

/// Fewer blocks than this leave most of a GPU idle.
const ENOUGH_BLOCKS: u64 = 128;

/// Moves each addition into the matrix product that feeds it, and readies convolutions for an epilogue.
pub fn select(graph: &Graph) -> Result<Graph> {
    let use_counts = graph.use_counts();
    let selected = rewrite(graph, |rewriter, node| {
        let (op, args) = match (node.as_call(), added_to_product(node, &use_counts)) {
            (_, Some((product, addend))) => {
                (&MATMUL, product.operands().into_iter().chain([addend]).map(Arg::from).collect())
            }
            (Some(call), _) if node.is("aten.addmm") => (&MATMUL, [&call.args[1..3], &call.args[..1]].concat()),
            (Some(call), _) if node.is("aten.convolution") => {
                (&CONVOLUTION, [&call.args[..], &[Arg::None, Arg::List(Vec::new())]].concat())
            }
            _ => return rewriter.keep(node).map(drop),
        };
        let args = args.iter().map(|arg: &Arg| rewriter.arg(arg)).collect::<Result<_>>()?;
        let fused = rewriter.builder().call_as(op, args, node.val.clone(), Vec::new());
        rewriter.replace(node.id(), fused);
        Ok(())
    })?;
    Ok(passes::remove_dead_nodes(selected))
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

/// Launches a kernel that has declared `left`, `right` and `store`. `along` says of each side whether its terms are
/// neighbours in memory.
fn multiply(planner: &mut Planner<'_>, mut kernel: Kernel, dtype: DType, shape: [Dim; 4], along: [bool; 2]) {
    let [batches, rows, terms, columns] = &shape;
    let sum = class(dtype);
    let height = kernel.size(rows);
    let length = kernel.size(terms);
    let width = kernel.size(columns);
    if rows.surely_at_most(4) && terms.surely_at_most(256) {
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

pub fn matmul(planner: &mut Planner<'_>, node: NodeView<'_>, args: &Args<'_>) -> Result<Vec<Value>> {
    let batched = |value: Value| value.broadcast_to(&[&[1.into()][..3 - value.rank()], value.shape()].concat());
    let left = batched(planner.operand(args, "self")?);
    let right = batched(planner.operand(args, "mat2")?);
    let results = planner.results(node);
    let result = batched(results[0].clone());
    let addend = planner.optional(args, "addend").map(|addend| addend.broadcast_to(result.shape()));
    let shape = [&left.shape()[0], &left.shape()[1], &left.shape()[2], &right.shape()[2]].map(Dim::clone);

    if result.dtype.is_float() {
        let placed = |value: Option<&Value>| {
            args![
                value.map(|value| value.buffer),
                value.map(|value| [std::slice::from_ref(&value.layout.offset), &value.layout.strides].concat())
            ]
        };
        let rest = args![result.buffer, shape.clone(), planner.allows_tf32];
        planner.step(&PRODUCT, [placed(Some(&left)), placed(Some(&right)), placed(addend.as_ref()), rest].concat());
    }
    let mut kernel = Kernel::default();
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
pub fn convolution(planner: &mut Planner<'_>, node: NodeView<'_>, args: &Args<'_>) -> Result<Vec<Value>> {
    let Convolution { windows, groups, transposed, .. } = Convolution::of(args)?;
    let input = planner.operand(args, "input")?;
    let weight = planner.operand(args, "weight")?;
    let results = planner.results(node);
    let result = &results[0];
    let mut kernel = Kernel::default();
    let taken = input.shape()[1].floor_div(groups);
    let given = result.shape()[1].floor_div(groups);
    let terms = [std::slice::from_ref(&taken), &weight.shape()[2..]].concat();
    let pixels = [&result.shape()[..1], &result.shape()[2..]].concat();
    let sum = class(result.dtype);
    let per_input = kernel.size(&taken);
    let per_output = kernel.size(&given);
    let channel = format!("(group * {per_output} + row)");

    kernel.function("left", &format!("(I group, I row, I term) -> {sum}"), |kernel| {
        let tap = kernel.split("term", &terms);
        let channels = if transposed {
            [format!("(group * {per_input} + {})", tap[0]), "row".into()]
        } else {
            [channel.clone(), tap[0].clone()]
        };
        kernel.load(&weight, &[&channels, &tap[1..]].concat())
    });
    kernel.function("right", &format!("(I group, I term, I pixel) -> {sum}"), |kernel| {
        let tap = kernel.split("term", &terms);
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
    let extras: Vec<NodeId> = args.list("extras").iter().filter_map(Arg::as_operand).collect();
    let epilogue = Source::computing(planner, node, &extras)?;
    let mut outcome = Ok(());
    let bias =
        planner.optional(args, "bias").map(|bias| if bias.rank() == 1 { bias } else { flattened(planner, &bias) });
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
        [groups.into(), given, Dim::product(&terms), Dim::product(&pixels)],
        [true, false],
    );
    Ok(results)
}

fn flattened(planner: &mut Planner<'_>, value: &Value) -> Value {
    planner.copy_of(value).with_layout(Layout::contiguous(&[Dim::product(value.shape())]))
}
