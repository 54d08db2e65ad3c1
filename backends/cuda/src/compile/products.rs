//! Matrix products.

use depute_fusion::{FusedCall, FusedOp, fused_op};
use depute_ir::ops::Args;
use depute_ir::{Arg, DType, Dim, Graph, Layout, NodeId, NodeView, Result, passes, rewrite};

use super::convolutions::ImplicitGemmOp;
use super::kernel::{KernelText, THREADS, code, point_of};
use super::scalar::class;
use super::weights::DequantizeOp;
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
    /// The same, where the right side is the transpose of what a [`DequantizeOp`] with these fields gives.
    pub struct QuantizedGemmOp = "cuda.quantized_matmul.default" {
        pub left: NodeId,
        pub integers: NodeId,
        pub is_packed: bool,
        pub scales: NodeId,
        pub zero_points: Option<NodeId>,
        pub run: usize,
        pub addend: Option<NodeId>,
    }
}

/// The primitives that [`select`] always replaces.
pub const SELECTED: [&str; 3] = ["aten.mm", "aten.bmm", "aten.convolution"];

/// Fewer blocks than this leave most of a GPU idle.
const ENOUGH_BLOCKS: u64 = 128;
/// Up to this many rows, a product is bound by reading its weight.
const FEW_ROWS: i64 = 4;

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
    Ok(match args.op().family() {
        "aten.mm" | "aten.bmm" => gemm(node, None),
        "aten.addmm" => gemm(node, Some(args.operand("self")?)),
        "aten.convolution" => Some(ImplicitGemmOp::for_call(&args)?.to_call()),
        _ => added_to_product(node, use_counts).and_then(|(product, addend)| gemm(product, Some(addend))),
    })
}

fn gemm(product: NodeView<'_>, addend: Option<NodeId>) -> Option<FusedCall> {
    let &[.., left, right] = &product.operands()[..] else { return None };
    Some(match transposed_weight(product.sibling(right)) {
        Some(DequantizeOp { integers, is_packed, scales, zero_points, run, .. }) => {
            QuantizedGemmOp { left, integers, is_packed, scales, zero_points, run, addend }.to_call()
        }
        None => GemmOp { left, right, addend }.to_call(),
    })
}

fn transposed_weight(right: NodeView<'_>) -> Option<DequantizeOp> {
    let dims = right.args().filter(|_| right.is("aten.permute"))?.ints("dims").ok()?;
    DequantizeOp::of(right.inputs().next()?).ok()?.filter(|weight| weight.rows.is_none() && dims == [1, 0])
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

/// Whether a tile would be mostly empty, as it is for a depthwise convolution.
pub fn is_thin(rows: &Dim, depth: &Dim) -> bool {
    rows.surely_at_most(FEW_ROWS) && depth.surely_at_most(256)
}

/// Launches a kernel that has declared `left`, `right` and `store`. `along` says of each side whether it is
/// contiguous along the depth.
pub fn multiply(
    planner: &mut CudaPlanner<'_>,
    mut kernel: KernelText,
    dtype: DType,
    shape: [Dim; 4],
    along: [bool; 2],
) {
    let [batches, rows, depth, columns] = &shape;
    let sum = class(dtype);
    let height = kernel.size(rows);
    let length = kernel.size(depth);
    let width = kernel.size(columns);
    if is_thin(rows, depth) {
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
    let (routine, span) = match planner.word_format(dtype) {
        Some(format) => (format!("multiply_tile_of_words<{format}, {}", 16 * span.max(2)), span.max(2)),
        None => (format!("multiply_tile<{sum}, {span}"), span),
    };
    code!(kernel, "{routine}, {}, {}>({height}, {length}, {width}, left, right, store);", along[0], along[1]);
    planner.launch(kernel, blocks(span), THREADS);
}

fn matrix_layout(batched: &SymbolicTensor) -> MatrixLayout {
    let Layout { offset, strides, .. } = &batched.layout;
    [offset, &strides[0], &strides[1], &strides[2]].map(Dim::clone)
}

fn batched(value: &SymbolicTensor) -> SymbolicTensor {
    value.broadcast_to(&[&[1.into()][..3 - value.rank()], value.shape()].concat())
}

/// All of a product but its right side, each with a dim for batches.
struct Product {
    left: SymbolicTensor,
    addend: Option<SymbolicTensor>,
    result: SymbolicTensor,
}

pub fn matmul(planner: &mut CudaPlanner<'_>, node: NodeView<'_>, args: &Args<'_>) -> Result<Vec<SymbolicTensor>> {
    let op = GemmOp::decode(args)?;
    let results = planner.results(node);
    let product = Product::new(planner, op.left, op.addend, &results[0]);
    let right = batched(&planner.value(op.right));
    let columns = right.permuted(&[0, 2, 1]);
    let has_few_rows = product.has_few_rows() * i64::from(columns.has_packs_of(8));
    planner.when(&has_few_rows, |planner| {
        product.launch_for_few_rows(planner, |_, kernel| {
            format!("widened({})", kernel.pack(&columns, &point_of(["0", "column", "first"]), 8, false))
        })
    })?;
    planner.when(&(Dim::from(1) - has_few_rows), |planner| product.launch(planner, &right))?;
    Ok(results)
}

pub fn quantized_matmul(
    planner: &mut CudaPlanner<'_>,
    node: NodeView<'_>,
    args: &Args<'_>,
) -> Result<Vec<SymbolicTensor>> {
    let QuantizedGemmOp { left, integers, is_packed, scales, zero_points, run, addend } =
        QuantizedGemmOp::decode(args)?;
    let weight = DequantizeOp { integers, is_packed, scales, zero_points, run, rows: None, row_count: 0 };
    let results = planner.results(node);
    let product = Product::new(planner, left, addend, &results[0]);
    let dtype = product.result.dtype;
    let [_, _, depth, columns] = product.shape();
    let has_few_rows = product.has_few_rows() * i64::from(weight.has_packs(planner));
    planner.when(&has_few_rows, |planner| {
        product.launch_for_few_rows(planner, |planner, kernel| {
            let element = format!("(column * {} + first)", kernel.size(&depth));
            weight.eight_floats(planner, kernel, &element, dtype)
        })
    })?;
    planner.when(&(Dim::from(1) - has_few_rows), |planner| {
        let floats = planner.buffer(dtype, &[columns, depth], false);
        weight.launch(planner, &floats);
        product.launch(planner, &batched(&floats.permuted(&[1, 0])))
    })?;
    Ok(results)
}

impl Product {
    fn new(planner: &CudaPlanner<'_>, left: NodeId, addend: Option<NodeId>, result: &SymbolicTensor) -> Product {
        let result = batched(result);
        let addend = addend.map(|addend| planner.value(addend).broadcast_to(result.shape()));
        Product { left: batched(&planner.value(left)), addend, result }
    }

    /// Batches, rows, depth and columns.
    fn shape(&self) -> [Dim; 4] {
        let left = self.left.shape();
        [&left[0], &left[1], &left[2], &self.result.shape()[2]].map(Dim::clone)
    }

    fn has_few_rows(&self) -> Dim {
        let [batches, rows, depth, _] = self.shape();
        let is_suited = batches == 1 && depth.modulo(8) == 0 && self.result.dtype.arithmetic() == DType::F32;
        rows.less_than(FEW_ROWS + 1) * i64::from(is_suited)
    }

    fn declare_store(&self, kernel: &mut KernelText) {
        let sum = class(self.result.dtype);
        let at = point_of(["batch", "row", "column"]);
        kernel.function("store", &format!("(I batch, I row, I column, {sum} sum)"), |kernel| {
            let addend = self.addend.as_ref().map(|addend| kernel.load(addend, &at));
            kernel.store(
                &self.result,
                &at,
                &addend.map_or("sum".into(), |addend| format!("plus(sum, ({sum}){addend})")),
            );
            String::new()
        });
    }

    /// `right` gives the eight weights of a `column` from the term `first` on.
    fn launch_for_few_rows(
        &self,
        planner: &mut CudaPlanner<'_>,
        right: impl FnOnce(&CudaPlanner<'_>, &mut KernelText) -> String,
    ) -> Result<()> {
        const WARPS: usize = 4;
        let [_, rows, depth, columns] = self.shape();
        let left = if self.left.has_packs_of(8) { self.left.clone() } else { planner.copy_of(&self.left) };
        let mut kernel = KernelText::default();
        kernel.function("left", "(I row, I first)", |kernel| {
            format!("widened({})", kernel.pack(&left, &point_of(["0", "row", "first"]), 8, false))
        });
        kernel.function("right", "(I column, I first)", |kernel| right(planner, kernel));
        self.declare_store(&mut kernel);
        // A warp with several columns reads the left side less often, if there are enough to keep the GPU busy.
        let per_warp = if columns.typical() >= 4096 { 4 } else { 1 };
        let most_rows = rows.as_const().unwrap_or(FEW_ROWS).max(1);
        let sizes = [&rows, &depth, &columns].map(|size| kernel.size(size)).join(", ");
        code!(kernel, "multiply_few_rows<{most_rows}, {per_warp}>({sizes}, left, right, store);");
        planner.launch(kernel, columns.ceil_div(WARPS * per_warp), WARPS * 32);
        Ok(())
    }

    fn launch(&self, planner: &mut CudaPlanner<'_>, right: &SymbolicTensor) -> Result<()> {
        let Product { left, addend, result } = self;
        if result.dtype.is_float() && !is_thin(&left.shape()[1], &left.shape()[2]) {
            // cuBLASLt is not asked for a product of no batches.
            let mut shape = self.shape();
            shape[0] = &shape[0] * &planner.condition;
            planner.step(&BlasOp {
                left: left.buffer,
                left_layout: matrix_layout(left),
                right: right.buffer,
                right_layout: matrix_layout(right),
                addend: addend.as_ref().map(|addend| addend.buffer),
                addend_layout: addend.as_ref().map(matrix_layout),
                result: result.buffer,
                shape,
                allows_tf32: planner.allows_tf32,
            });
        }
        let mut kernel = KernelText::default();
        let signature = format!("(I batch, I row, I column) -> {}", class(result.dtype));
        let at = point_of(["batch", "row", "column"]);
        kernel.function("left", &signature, |kernel| kernel.load(left, &at));
        kernel.function("right", &signature, |kernel| kernel.load(right, &at));
        self.declare_store(&mut kernel);
        let along = [left.layout.strides[2] == 1, right.layout.strides[1] == 1];
        multiply(planner, kernel, result.dtype, self.shape(), along);
        Ok(())
    }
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
