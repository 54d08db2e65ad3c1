//! Finds the experts of a mixture where a model gathers a weight for each row, which would copy them all.

use depute_ir::{Builder, DType, NodeId, NodeView, Result, Tensor, args};

/// `bmm(weights[ids], rows[..., None])` or `bmm(rows[:, None], weights[ids])`.
struct Gathered {
    weights: NodeId,
    ids: NodeId,
    rows: NodeId,
    /// Whether the weights are on the left, and so `[expert, output, input]`.
    are_on_left: bool,
    expert_count: usize,
    /// Whether a negative id counts from the end.
    wraps: bool,
}

fn find(product: NodeView<'_>) -> Option<Gathered> {
    let [left, right] = product.inputs().collect::<Vec<_>>()[..] else { return None };
    let gathered = |gather: NodeView<'_>, rows: NodeView<'_>, are_on_left: bool| {
        let [weights, ids] = gather.inputs().collect::<Vec<_>>()[..] else { return None };
        let args = gather.args()?;
        let takes_first_dim = match args.op().name() {
            "aten.index.Tensor" => args.list("indices").first()?.as_operand().is_some(),
            "aten.index_select.default" => args.axis("dim", 3).ok()? == 0,
            _ => false,
        };
        let is_list = ids.tensor().is_some_and(|ids| ids.rank() == 1 && matches!(ids.dtype, DType::I64 | DType::I32));
        let is_one_row = rows.tensor()?.shape[if are_on_left { 2 } else { 1 }] == 1;
        let &[expert_count, _, _] = weights.node().as_constant()?.shape() else { return None };
        let wraps = gather.is("aten.index");
        let found =
            Gathered { weights: weights.id(), ids: ids.id(), rows: rows.id(), are_on_left, expert_count, wraps };
        (takes_first_dim && is_list && is_one_row).then_some(found)
    };
    gathered(left, right, true).or_else(|| gathered(right, left, false))
}

/// The `aten.bmm` as a grouped product of its rows, sorted by their expert, or else the call as it is.
pub fn as_grouped(builder: &mut Builder, product: NodeId) -> Result<NodeId> {
    let Some(found) = find(builder.node(product)) else { return Ok(product) };
    let Gathered { weights, ids, rows, are_on_left, expert_count, wraps } = found;
    let numbers: Vec<i64> = (0..expert_count as i64).collect();
    let numbers = builder.constant("experts", Tensor::from_values(DType::I64, &[expert_count], &numbers)?);
    // Gathering the experts' own numbers checks the ids as the model did.
    let ids = match wraps {
        true => builder.call("aten.index.Tensor", args![numbers, [ids]])?,
        false => builder.call("aten.index_select", args![numbers, 0, ids])?,
    };
    let (sorted_ids, order) = sort(builder, ids)?;
    let (_, places) = sort(builder, order)?;
    let ends = builder.call("aten.searchsorted.Tensor", args![sorted_ids, numbers, false, true])?;

    let single_dim = if are_on_left { 2 } else { 1 };
    let matrix = builder.call("aten.squeeze.dim", args![rows, single_dim])?;
    let sorted_rows = builder.call("aten.index_select", args![matrix, 0, order])?;
    let weights = if are_on_left { builder.call("aten.permute", args![weights, [0, 2, 1]])? } else { weights };
    let products = builder.call("aten._grouped_mm", args![sorted_rows, weights, ends])?;
    let unsorted = builder.call("aten.index_select", args![products, 0, places])?;
    builder.call("aten.unsqueeze", args![unsorted, single_dim])
}

/// The sorted values, and where each came from.
fn sort(builder: &mut Builder, values: NodeId) -> Result<(NodeId, NodeId)> {
    let pair = builder.call("aten.sort", args![values])?;
    Ok((builder.get_item(pair, 0)?, builder.get_item(pair, 1)?))
}
