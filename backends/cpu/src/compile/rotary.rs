//! Finds rotary position embeddings, which would otherwise take a negation, two copies and a loop.

use depute_ir::{DType, Dim, NodeView};

use crate::fused::RotaryOp;

/// Both ways to tell the two tensors of a binary op apart.
fn either_order<'a>(node: NodeView<'a>, op: &str) -> Vec<[NodeView<'a>; 2]> {
    match node.inputs().collect::<Vec<_>>()[..] {
        [a, b] if node.is(op) => vec![[a, b], [b, a]],
        _ => Vec::new(),
    }
}

/// `x * cos + rotate_half(x) * sin` in f32, where the factors vary along the rows.
pub fn find(sum: NodeView<'_>) -> Option<RotaryOp> {
    let result = sum.tensor().filter(|result| sum.is("aten.add.Tensor") && result.dtype == DType::F32)?;
    let is_factor = |factor: NodeView<'_>| {
        factor.tensor().is_some_and(|own| own.dtype == DType::F32 && own.shape.last() == result.shape.last())
    };
    if sum.args()?.get("alpha").as_f64() != Some(1.0) {
        return None;
    }
    for [straight, turned] in either_order(sum, "aten.add.Tensor") {
        for [rotated, sin] in either_order(turned, "aten.mul.Tensor") {
            for [x, cos] in either_order(straight, "aten.mul.Tensor") {
                let is_whole = x.tensor().is_some_and(|own| own.dtype == DType::F32 && own.shape == result.shape);
                if is_whole && is_rotated_half(rotated, x).is_some() && is_factor(cos) && is_factor(sin) {
                    return Some(RotaryOp { input: x.id(), cos: cos.id(), sin: sin.id() });
                }
            }
        }
    }
    None
}

/// Whether `rotated` is `cat(-x[..., half:], x[..., :half])`.
fn is_rotated_half(rotated: NodeView<'_>, x: NodeView<'_>) -> Option<()> {
    let shape = &x.tensor()?.shape;
    let half = shape.last()?.as_const().filter(|length| length % 2 == 0)? / 2;
    let is_along_rows =
        |node: NodeView<'_>| node.args().and_then(|args| args.axis("dim", shape.len()).ok()) == Some(shape.len() - 1);
    let is_half_from = |node: NodeView<'_>, start: i64| {
        let args = node.args().filter(|_| node.is("aten.slice.Tensor") && is_along_rows(node))?;
        let own_start = if args.has("start") { args.int("start").ok()? } else { 0 };
        let is_half = node.tensor()?.shape.last() == Some(&Dim::from(half)) && args.int("step").ok()? == 1;
        (is_half && own_start == start && args.operand("self").ok()? == x.id()).then_some(())
    };
    let [negated, low] = rotated.inputs().collect::<Vec<_>>()[..] else { return None };
    let high = negated
        .inputs()
        .next()
        .filter(|_| negated.is("aten.neg") && rotated.is("aten.cat") && is_along_rows(rotated))?;
    is_half_from(high, half).and(is_half_from(low, 0))
}
