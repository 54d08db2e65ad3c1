//! Respells uint8 activations as int8, since the delegate computes wrongly on those.

use depute_ir::quantization::{Scheme, is_dequantize, is_quantize};
use depute_ir::{DType, Error, Graph, NodeView, Result, args, rewrite};

const SHIFT: i64 = 128;

/// Moves the zero point of each static uint8 quantize that only dequantizes read, and theirs with it.
pub fn to_signed(graph: &Graph) -> Result<Graph> {
    let mut is_moved: Vec<bool> = graph.nodes().map(|node| is_quantize(node) && unsigned(node).is_some()).collect();
    graph.results().for_each(|id| is_moved[id.index()] = false);
    for reader in graph.nodes().filter(|node| !is_dequantize(*node) || unsigned(*node).is_none()) {
        reader.operands().iter().for_each(|id| is_moved[id.index()] = false);
    }
    rewrite(graph, |rewriter, node| {
        let first = node.operands().first().copied();
        let op = match first {
            _ if is_moved[node.id().index()] => Some("quantized_decomposed.quantize_per_tensor.default"),
            Some(integers) if is_moved[integers.index()] => Some("quantized_decomposed.dequantize_per_tensor.default"),
            _ => None,
        };
        let (Some(op), Some(first), Some((scale, [zero_point, least, most]))) =
            (op, first, op.and_then(|_| unsigned(node)))
        else {
            return rewriter.keep(node).map(drop);
        };
        let args = args![rewriter.get(first)?, scale, zero_point - SHIFT, least - SHIFT, most - SHIFT, DType::I8];
        let signed = rewriter.builder().call(op, args)?;
        rewriter.builder().rename(signed, node.name.clone());
        rewriter.replace(node.id(), signed);
        Ok::<_, Error>(())
    })
}

/// The scale, and the zero point with the range, of a conversion between f32 and uint8 in PT2E's spelling.
fn unsigned(node: NodeView<'_>) -> Option<(f64, [i64; 3])> {
    let is_pt2e = node.op()?.name().starts_with("quantized_decomposed.");
    let is_plain = is_pt2e && matches!(node.tensor()?.dtype, DType::F32 | DType::U8);
    let scheme = Scheme::of(node).filter(|scheme| is_plain && scheme.dtype == DType::U8)?;
    let (scale, zero_point) = scheme.per_tensor()?;
    Some((scale, [zero_point, *scheme.range.start(), *scheme.range.end()]))
}
