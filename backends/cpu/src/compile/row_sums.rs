//! Finds rows that are looked up only to be added up, so that they are never stored.

use depute_ir::{Arg, DType, NodeView};

use crate::fused::RowSumsOp;

/// `node` is an `index_put`.
pub fn find(node: NodeView<'_>) -> Option<RowSumsOp> {
    let args = node.args()?;
    let [Arg::Value(targets)] = args.list("indices") else { return None };
    let rows = node.sibling(args.operand("values").ok()?);
    let lookup = rows.args().filter(|lookup| lookup.op().is("aten.index_select"))?;
    let table = lookup.tensor("self").ok()?;
    let is_of_rows = table.dtype == DType::F32 && table.rank() == 2 && lookup.axis("dim", 2).ok()? == 0;
    let target_type = node.sibling(*targets).tensor()?;
    let result = node.tensor()?;
    let fits = is_of_rows
        && result.dtype == DType::F32
        && result.rank() == 2
        && result.shape[1] == table.shape[1]
        && matches!(target_type.dtype, DType::I32 | DType::I64)
        && target_type.shape[..] == rows.tensor()?.shape[..1];
    let starts_from_zero = is_zeros(node.sibling(args.operand("self").ok()?));
    (fits && starts_from_zero && args.flag("accumulate").ok()?).then_some(RowSumsOp {
        table: lookup.operand("self").ok()?,
        sources: lookup.operand("index").ok()?,
        targets: *targets,
    })
}

fn is_zeros(node: NodeView<'_>) -> bool {
    if let Some(constant) = node.as_constant() {
        let Ok(dense) = constant.contiguous() else { return false };
        return dense.as_ref().is_ok_and(|values| values.bytes.iter().all(|byte| *byte == 0));
    }
    match node.args() {
        Some(args) if args.op().is("aten.expand") => node.inputs().all(is_zeros),
        Some(args) if args.op().is("aten.scalar_tensor") => args.get("s").as_f64() == Some(0.0),
        _ => false,
    }
}
