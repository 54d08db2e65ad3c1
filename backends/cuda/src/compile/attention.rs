//! Attention, on the prelude's tiled `attend`.

use depute_fusion::{AttentionOp, FusedOp};
use depute_ir::ops::Args;
use depute_ir::{Dim, NodeView, Result};

use super::kernel::{KernelText, code};
use super::scalar::float;
use super::{CudaPlanner, SymbolicTensor};

/// The queries of one block, and its threads.
const BAND: usize = 16;
const THREADS: usize = 128;
/// Wider heads would not fit a block's shared memory.
const WIDEST: i64 = 128;

/// False for attention that has to be taken apart.
pub fn fits(node: NodeView<'_>) -> bool {
    let is_narrow = |operand: NodeView<'_>| {
        operand
            .tensor()
            .and_then(|tensor| tensor.shape.last()?.as_const())
            .is_some_and(|width| (1..=WIDEST).contains(&width))
    };
    !node.is("aten.scaled_dot_product_attention") || node.inputs().take(3).all(is_narrow)
}

pub fn attention(planner: &mut CudaPlanner<'_>, node: NodeView<'_>, args: &Args<'_>) -> Result<Vec<SymbolicTensor>> {
    let op = AttentionOp::decode(args)?;
    let query = planner.value(op.query);
    let key = planner.value(op.key);
    let value = planner.value(op.value);
    let result = &node.val.tensors()[0];
    let rank = result.rank();
    let from_end = |value: &SymbolicTensor, back: usize| value.shape()[value.rank() - back].clone();
    let heads = &result.shape[..rank - 2];
    let queries = &result.shape[rank - 2];
    let keys = from_end(&key, 2);
    // The heads of one query lie side by side, so that joining them afterwards is a view.
    let mut order: Vec<usize> = (0..rank).collect();
    if rank > 3 {
        order.swap(rank - 3, rank - 2);
    }
    let stored: Vec<Dim> = order.iter().map(|axis| result.shape[*axis].clone()).collect();
    let output = planner.buffer(result.dtype, &stored, false).permuted(&order);

    let mut kernel = KernelText::default();
    let bands = queries.ceil_div(BAND);
    let mut head = kernel.split("(I)blockIdx.x", &[heads, std::slice::from_ref(&bands)].concat());
    let band = head.pop().unwrap_or_default();
    let at = |head: &[String]| [head, &["row".to_owned(), "column".to_owned()]].concat();
    for (name, matrix) in [("query", &query), ("key", &key), ("value", &value)] {
        let mut shape = [heads, &[from_end(matrix, 2), from_end(matrix, 1)]].concat();
        let mut own = head.clone();
        // If there are fewer, each serves several heads in a row.
        if matrix.rank() > 2 && from_end(matrix, 3) != shape[rank - 3] {
            let sharing =
                std::mem::replace(&mut shape[rank - 3], from_end(matrix, 3)).floor_div(from_end(matrix, 3).at_least(1));
            own[rank - 3] = format!("({} / {})", own[rank - 3], kernel.size(&sharing.at_least(1)));
        }
        kernel.function(name, "(I row, I column) -> float", |kernel| {
            kernel.load(&matrix.broadcast_to(&shape), &at(&own))
        });
    }
    let scores = [&result.shape[..rank - 1], std::slice::from_ref(&keys)].concat();
    let mask = op.mask.map(|mask| planner.value(mask).broadcast_to(&scores));
    kernel.function("mask", "(I row, I column) -> float", |kernel| {
        mask.map_or("0".into(), |mask| kernel.load(&mask, &at(&head)))
    });
    kernel.function("store", "(I row, I column, float sum)", |kernel| {
        kernel.store(&output, &at(&head), "sum");
        String::new()
    });
    let depth = from_end(&query, 1);
    let width = from_end(&value, 1);
    let scale = float(op.scale.unwrap_or((depth.typical() as f64).sqrt().recip()));
    let is_causal = op.is_causal;
    let queries = kernel.size(queries);
    let keys = kernel.size(&keys);
    let arguments = format!("I({band} * {BAND}), {queries}, {keys}, {scale}, query, key, value, mask, store");
    code!(kernel, "attend<{depth}, {width}, {is_causal}>({arguments});");
    planner.launch(kernel, Dim::product(heads) * bands, THREADS);
    Ok(vec![output])
}
