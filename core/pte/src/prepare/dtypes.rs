//! Gives each kernel its operands in the dtype in which PyTorch computes.

use depute_ir::{Arg, Builder, DType, NodeId, NodeView, Rewriter, Tensor, TensorType, Val, args};

use super::arguments;
use crate::Result;
use crate::kernels::{self, Kernel, Operands};

/// Numbers become tensors too, and the results are cast back.
pub fn fit_operands(rewriter: &mut Rewriter, node: NodeView<'_>) -> Result<Option<Vec<NodeId>>> {
    let Some((op, kernel)) = node.op().and_then(|op| Some((op, kernels::of(op)?))) else { return Ok(None) };
    let mut args = arguments(rewriter, node)?;
    let builder = rewriter.builder();
    let Some(dtype) = operand_dtype(builder, node, kernel, &args)? else { return Ok(None) };
    let widened = if node.is("aten.cat") { dtype } else { dtype.arithmetic() };
    for (parameter, arg) in op.schema().parameters().iter().zip(&mut args) {
        if parameter.name() == "dtype" {
            *arg = Arg::None;
        } else if kernels::is_operand(op, parameter.name(), parameter.kind()) {
            // PyTorch rounds a number to a 16-bit operand's dtype, unless it multiplies or divides.
            let scales = parameter.name() == "other" && (node.is("aten.mul") || node.is("aten.div"));
            let rounded = if scales { widened } else { dtype };
            *arg = arg.try_map_leaves(&mut |leaf| -> Result<Arg> {
                let Some(tensor) = as_tensor(builder, leaf, rounded)? else { return Ok(Arg::None) };
                Ok(builder.cast(tensor, widened)?.into())
            })?;
        }
    }
    let declared = node.val.tensors();
    let computed = |tensor: &TensorType| match tensor.dtype {
        own if own.is_float() => tensor.with_dtype(widened),
        _ => tensor.clone(),
    };
    let val = match node.tensor() {
        Some(only) => computed(only).into(),
        None => Val::Tuple(declared.iter().map(computed).collect()),
    };
    let call = builder.call_as(op, args, val, node.defines().to_vec());
    let results = builder.elements(call)?;
    let cast_back = results.as_slice().iter().zip(declared).map(|(result, tensor)| builder.cast(*result, tensor.dtype));
    Ok(Some(cast_back.collect::<Result<_, _>>()?))
}

fn operand_dtype(builder: &mut Builder, node: NodeView<'_>, kernel: &Kernel, args: &[Arg]) -> Result<Option<DType>> {
    let of_result = node.val.tensors().first().map(|tensor| tensor.dtype);
    Ok(match kernel.operands {
        Operands::AsTheyAre => of_result.filter(|_| node.is("aten.cat")),
        Operands::OfResult => of_result,
        Operands::Bools => Some(DType::Bool),
        Operands::Common if node.args().is_some_and(|args| args.has("other")) => {
            // A product has the common dtype of its operands. This one is never used.
            let product = builder.call("aten.mul.Tensor", args[..2].to_vec())?;
            builder.node(product).tensor().map(|tensor| tensor.dtype)
        }
        Operands::Common => node.inputs().next().and_then(|input| input.tensor()).map(|tensor| tensor.dtype),
    })
}

fn as_tensor(builder: &mut Builder, arg: &Arg, dtype: DType) -> Result<Option<NodeId>> {
    let constant = match arg {
        Arg::Value(id) | Arg::Number(id) => return Ok(Some(builder.cast(*id, dtype)?)),
        Arg::Int(size) => match size.as_const() {
            Some(value) => Tensor::from_values(dtype, &[], &[value])?,
            None => return Ok(Some(builder.call("aten.scalar_tensor", args![size, dtype])?)),
        },
        _ => match arg.as_f64() {
            Some(value) => Tensor::from_values(dtype, &[], &[value])?,
            None => return Ok(None),
        },
    };
    Ok(Some(builder.constant("number", constant)))
}
