//! Quantized embeddings.

use depute_ir::quantization::{Granularity, Parameters, Scheme, is_dequantize};
use depute_ir::{Builder, DType, Dim, NodeId, NodeView, Rewriter, Tensor, args};

use crate::Result;

/// Makes floats of the rows that a quantized embedding is asked for, and not of its whole table.
pub fn look_up_before_dequantizing(rewriter: &mut Rewriter, node: NodeView<'_>) -> Result<Option<Vec<NodeId>>> {
    let operands: Vec<NodeView<'_>> = node.inputs().collect();
    let (&[table, indices], Some(result)) = (&operands[..], node.tensor()) else { return Ok(None) };
    let scheme = Scheme::of(table).filter(|_| node.is("aten.embedding") && is_dequantize(table));
    let shape = table.tensor().and_then(|tensor| tensor.static_shape());
    let (Some(scheme), Some(&[rows, width])) = (scheme, shape.as_deref()) else { return Ok(None) };
    let Parameters::Static { scales, zero_points, .. } = &scheme.parameters else { return Ok(None) };
    let group = match scheme.granularity {
        Granularity::Channel { axis: 0 } => width,
        Granularity::Group { size } => size,
        _ => return Ok(None),
    };
    if rows * width == 0 || result.dtype != DType::F32 {
        return Ok(None);
    }
    let integers = rewriter.get(table.operands()[0])?;
    let indices = rewriter.get(indices.id())?;
    let builder = rewriter.builder();
    let count = Dim::product(&result.shape[..result.rank() - 1]);
    let look_up = |builder: &mut Builder, table: NodeId, length: usize| -> Result<NodeId> {
        let found = builder.call("aten.embedding", args![table, indices])?;
        let grouped =
            builder.call("aten.view", args![found, [count.clone(), (width / group).into(), length.into()]])?;
        Ok(builder.cast(grouped, DType::F32)?)
    };
    let look_up_parameters = |builder: &mut Builder, values: &Tensor| {
        let dense = values.contiguous()?;
        let stored = builder.constant("parameters", dense);
        let table = builder.call("aten.view", args![stored, [rows, width / group]])?;
        look_up(builder, table, 1)
    };
    let mut steps = look_up(builder, integers, group)?;
    if let Some(zero_points) =
        zero_points.as_ref().filter(|own| own.to_vec::<f64>().map_or(true, |all| all.iter().any(|x| *x != 0.0)))
    {
        let zero_points = look_up_parameters(builder, zero_points)?;
        steps = builder.call("aten.sub.Tensor", args![steps, zero_points])?;
    }
    let scales = look_up_parameters(builder, scales)?;
    let floats = builder.call("aten.mul.Tensor", args![steps, scales])?;
    Ok(Some(vec![builder.call("aten.view", args![floats, &result.shape[..]])?]))
}
