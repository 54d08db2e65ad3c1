//! Other spellings of the calls that the runtime's kernels lack, refuse or get wrong.

use depute_ir::ops::Kind;
use depute_ir::{Arg, Builder, DType, NodeId, NodeView, Op, Rewriter, Tensor, TensorType, args};

use super::arguments;
use crate::{Result, kernels};

pub fn respell(rewriter: &mut Rewriter, node: NodeView<'_>) -> Result<Option<Vec<NodeId>>> {
    let (Some(op), [result, ..]) = (node.op(), node.val.tensors()) else { return Ok(None) };
    let args = arguments(rewriter, node)?;
    let builder = rewriter.builder();
    let first = node.inputs().find_map(NodeView::tensor);
    let is_empty = |tensor: &TensorType| tensor.numel() == 0;
    if node.val.tensors().iter().all(is_empty) && !op.is_opaque() && op.control().is_none() {
        return node.val.tensors().iter().map(|tensor| filled(builder, tensor, 0)).collect::<Result<_>>().map(Some);
    }
    let is_signed_integer = matches!(result.dtype, DType::I8 | DType::I16 | DType::I32 | DType::I64);
    let value = match op.family() {
        "aten.mm" | "aten.bmm" | "aten.sum" | "aten.any" if first.is_some_and(is_empty) => filled(builder, result, 0)?,
        "aten.prod" if first.is_some_and(is_empty) => filled(builder, result, 1)?,
        "aten.diagonal_scatter" => scatter_through(builder, "aten.diagonal", args, result)?,
        "aten.as_strided_scatter" => scatter_through(builder, "aten.as_strided", args, result)?,
        "aten.remainder" if is_signed_integer => remainder(builder, &args, result)?,
        "aten.pow" if is_signed_integer && args[1].as_operand().is_some() => power(builder, op, args, result)?,
        // It refuses `non_blocking`.
        "aten._to_copy" => builder.call_op(op, args![args[0].clone(), result.dtype])?,
        "aten.argmax" | "aten.argmin" if first.is_some_and(|input| input.dtype == DType::Bool) => {
            let bytes = builder.call("aten._to_copy", args![args[0].clone(), DType::U8])?;
            builder.call_op(op, [&[bytes.into()], &args[1..]].concat())?
        }
        "aten.gather" | "aten.scatter" | "aten.scatter_add" if has_narrow_index(node) => {
            let index = as_tensor(builder, &args[2], DType::I64)?;
            builder.call_op(op, [&args[..2], &[index.into()], &args[3..]].concat())?
        }
        _ if needs_a_dim(op) && node.inputs().any(|input| input.tensor().is_some_and(|own| own.rank() == 0)) => {
            return with_one_dim(builder, node, op, &args).map(Some);
        }
        _ => return Ok(None),
    };
    Ok(Some(vec![value]))
}

fn filled(builder: &mut Builder, tensor: &TensorType, value: i64) -> Result<NodeId> {
    Ok(match tensor.static_shape().filter(|shape| shape.contains(&0)) {
        Some(shape) => builder.constant("empty", Tensor::from_values::<i64>(tensor.dtype, &shape, &[])?),
        None => builder.call("aten.full", args![&tensor.shape[..], value, tensor.dtype])?,
    })
}

/// Writes the source to the positions that the view reads.
fn scatter_through(builder: &mut Builder, view: &str, mut args: Vec<Arg>, result: &TensorType) -> Result<NodeId> {
    let source = args.remove(1);
    let flat = builder.call("aten.view", args![args[0].clone(), [result.numel()]])?;
    let all_positions = builder.call("aten.arange.start_step", args![0, result.numel()])?;
    args[0] = builder.call("aten.view", args![all_positions, &result.shape[..]])?.into();
    let positions = builder.call(view, args)?;
    let written = builder.call("aten.index_put", args![flat, [positions], source])?;
    Ok(builder.call("aten.view", args![written, &result.shape[..]])?)
}

fn as_tensor(builder: &mut Builder, arg: &Arg, dtype: DType) -> Result<NodeId> {
    Ok(match arg {
        Arg::Value(id) => builder.cast(*id, dtype)?,
        number => builder.call("aten.scalar_tensor", args![number.clone(), dtype])?,
    })
}

/// The kernel gives integers the sign of the dividend, and PyTorch that of the divisor.
fn remainder(builder: &mut Builder, args: &[Arg], result: &TensorType) -> Result<NodeId> {
    let dividend = as_tensor(builder, &args[0], result.dtype)?;
    let divisor = as_tensor(builder, &args[1], result.dtype)?;
    let truncated = builder.call("aten.fmod.Tensor", args![dividend, divisor])?;
    let signs = [builder.call("aten.sign", args![truncated])?, builder.call("aten.sign", args![divisor])?];
    let agreement = builder.call("aten.mul.Tensor", args![signs[0], signs[1]])?;
    let is_opposed = builder.call("aten.lt.Scalar", args![agreement, 0])?;
    let moved = builder.call("aten.add.Tensor", args![truncated, divisor])?;
    Ok(builder.call("aten.where.self", args![is_opposed, moved, truncated])?)
}

/// The kernel makes an integer of infinity for zero to a negative power, where PyTorch gives zero.
fn power(builder: &mut Builder, op: &Op, args: Vec<Arg>, result: &TensorType) -> Result<NodeId> {
    let base = as_tensor(builder, &args[0], result.dtype)?;
    let is_zero = builder.call("aten.eq.Scalar", args![base, 0])?;
    let is_negative = builder.call("aten.lt.Scalar", args![args[1].clone(), 0])?;
    let is_undefined = builder.call("aten.logical_and", args![is_zero, is_negative])?;
    let computed = builder.call_op(op, args)?;
    Ok(builder.call("aten.masked_fill.Scalar", args![computed, is_undefined, 0])?)
}

fn has_narrow_index(node: NodeView<'_>) -> bool {
    node.args().is_some_and(|args| args.tensor("index").is_ok_and(|index| index.dtype != DType::I64))
}

/// PyTorch lets these name a dim of a tensor that has none.
fn needs_a_dim(op: &Op) -> bool {
    op.kind() != Kind::View && op.schema().position("dim").is_some() && kernels::of(op).is_some()
}

fn with_one_dim(builder: &mut Builder, node: NodeView<'_>, op: &Op, args: &[Arg]) -> Result<Vec<NodeId>> {
    let mut raise = |arg: &Arg| -> Result<Arg> {
        let has_no_dims = |id: &NodeId| builder.node(*id).tensor().is_some_and(|tensor| tensor.rank() == 0);
        Ok(match arg {
            Arg::Value(id) if has_no_dims(id) => builder.call("aten.view", args![*id, [1]])?.into(),
            other => other.clone(),
        })
    };
    let raised = args.iter().map(&mut raise).collect::<Result<_>>()?;
    let results = builder.emit(op, raised)?;
    let declared = results.as_slice().iter().zip(node.val.tensors());
    Ok(declared
        .map(|(id, tensor)| builder.call("aten.view", args![*id, &tensor.shape[..]]))
        .collect::<Result<_, _>>()?)
}
