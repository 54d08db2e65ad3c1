//! Makes an `aten.linear` of each spelling of a product with a quantized matrix.

use super::dissolved::{Recomposer, range_of, with_shape};
use super::is_dequantize;
use super::matching::{
    converted, is_reshape, is_unscaled, operand_of, operands_of, reshaped_from, transposed, with_number,
    without_copies, without_reshapes, without_widening,
};
use crate::{Builder, DType, Dim, NodeId, NodeView, Result, Tensor, args};

/// The linear that stands for `last`, if there is one. It takes over a linear that `last` follows only if `may_extend`.
pub fn as_linear(
    builder: &mut Builder,
    recomposer: &Recomposer,
    last: NodeId,
    may_extend: bool,
) -> Result<Option<NodeId>> {
    let node = builder.node(last);
    let Some(result) = node.tensor().filter(|result| result.dtype.is_float()).cloned() else { return Ok(None) };
    if let Some(linear) = plain_product(node).or_else(|| extended(node).filter(|_| may_extend)) {
        // Selectors must find it where the product was, even if the bias or the reshape is another module's.
        builder.set_origin(builder.node(linear.product).origin.clone());
        return builder.call("aten.linear", args![linear.input, linear.weight, linear.bias]).map(Some);
    }
    let Some(product) = scaled_product(node) else { return Ok(None) };
    let weight = product.weight.emit(builder, recomposer, result.dtype)?;
    let input = match product.input {
        Factor::Floats(input) => input,
        Factor::Integers(rows) => {
            let floats = rows.emit(builder, recomposer, result.dtype)?;
            with_shape(builder, floats, &[result.shape[0].clone(), product.depth])?
        }
    };
    builder.call("aten.linear", args![input, weight]).map(Some)
}

struct Linear {
    /// The node that multiplies.
    product: NodeId,
    input: NodeId,
    weight: NodeId,
    bias: Option<NodeId>,
}

fn is_vector_along_rows(node: NodeView<'_>, result: NodeView<'_>) -> bool {
    let types = node.tensor().zip(result.tensor());
    types.is_some_and(|(own, result)| {
        own.rank() == 1 && own.shape.last() == result.shape.last() && own.dtype == result.dtype
    })
}

/// `mm` or `addmm` with the transpose of a dequantized matrix.
fn plain_product(node: NodeView<'_>) -> Option<Linear> {
    let args = node.args().filter(|_| node.is("aten.mm") || node.is("aten.addmm"))?;
    let weight = transposed(node.sibling(args.operand("mat2").ok()?)).filter(|weight| is_dequantize(*weight))?.id();
    let first = args.operand("self").ok()?;
    if node.is("aten.mm") {
        return Some(Linear { product: node.id(), input: first, weight, bias: None });
    }
    let is_plain = is_unscaled(node, "alpha") && is_unscaled(node, "beta");
    let linear = Linear { product: node.id(), input: args.operand("mat1").ok()?, weight, bias: Some(first) };
    (is_plain && is_vector_along_rows(node.sibling(first), node)).then_some(linear)
}

/// A linear with a quantized weight, followed by its bias, a copy, or the reshape that gives its input's dims back.
fn extended(node: NodeView<'_>) -> Option<Linear> {
    let earlier = node.inputs().next().filter(|earlier| earlier.is("aten.linear"))?;
    let args = earlier.args()?;
    let weight = node.sibling(args.operand("weight").ok()?);
    let mut linear = Linear {
        product: earlier.id(),
        input: args.operand("input").ok()?,
        weight: weight.id(),
        bias: args.get("bias").as_operand(),
    };
    if !is_dequantize(weight) || weight.tensor()?.rank() != 2 {
        return None;
    }
    if let Some([_, bias]) = operands_of(node, "aten.add.Tensor") {
        let is_bias = linear.bias.is_none() && bias.is_leaf() && is_vector_along_rows(bias, earlier);
        return is_bias.then_some(Linear { bias: Some(bias.id()), ..linear });
    }
    if !is_reshape(node) {
        return (without_copies(node).id() == earlier.id()).then_some(linear);
    }
    let (columns, leading) = node.tensor()?.shape.split_last()?;
    let depth = &weight.tensor()?.shape[1];
    let has_the_dims =
        |input: &NodeView<'_>| input.tensor().is_some_and(|tensor| tensor.shape.split_last() == Some((depth, leading)));
    let input = reshaped_from(node.sibling(linear.input)).find(has_the_dims)?;
    linear.input = without_copies(input).id();
    (Some(columns) == earlier.tensor()?.shape.last()).then_some(linear)
}

/// Integers with a scale for each row along their last dim, or one for all.
struct ScaledRows {
    integers: NodeId,
    scales: NodeId,
    zero_points: Option<NodeId>,
}

impl ScaledRows {
    fn emit(&self, builder: &mut Builder, recomposer: &Recomposer, dtype: DType) -> Result<NodeId> {
        let scales = match narrowed_constant(builder.node(self.scales)) {
            Some(narrowed) => builder.constant("scales", narrowed),
            None => recomposer.current(self.scales),
        };
        let integers = builder.node(self.integers);
        let zero_points = self.zero_points.map(|id| recomposer.current(id));
        let (mut block, stored) =
            integers.tensor().map_or((Vec::new(), DType::I8), |tensor| (tensor.shape.to_vec(), tensor.dtype));
        if builder.node(scales).tensor().is_some_and(|scales| scales.numel() != 1) {
            block.iter_mut().rev().skip(1).for_each(|extent| *extent = 1.into());
        }
        let [least, greatest] = range_of(integers).map_or([None; 2], |range| range.map(Some));
        let args = args![self.integers, block, scales, zero_points, stored, least, greatest, dtype];
        builder.call("torchao.dequantize_affine", args)
    }
}

/// The values of a constant that is converted to a narrower float, as a bf16 model's f32 scales are.
fn narrowed_constant(node: NodeView<'_>) -> Option<Tensor> {
    let stored = without_reshapes(made_float(node)?).node().as_constant()?;
    Tensor::from_values(node.tensor()?.dtype, stored.shape(), &stored.to_vec::<f64>().ok()?).ok()
}

enum Factor {
    Floats(NodeId),
    Integers(ScaledRows),
}

struct ScaledProduct {
    input: Factor,
    weight: ScaledRows,
    depth: Dim,
}

/// A product of the integers themselves, whose columns are then scaled. torchao's `Int8Tensor` computes so.
fn scaled_product(node: NodeView<'_>) -> Option<ScaledProduct> {
    let [product, scales] = operands_of(node, "aten.mul.Tensor")?;
    let result = node.tensor().filter(|result| result.rank() == 2)?;
    let scale_type = scales.tensor()?;
    let scales_columns = scale_type.rank() == 1 && (scale_type.shape[0] == 1 || scale_type.shape[0] == result.shape[1]);
    if !scales_columns || product.tensor()?.shape != result.shape {
        return None;
    }
    let (input, matrix) = match operands_of(without_copies(product), "aten.mm") {
        Some([input, floats]) if input.tensor()?.dtype == result.dtype => {
            (Factor::Floats(input.id()), transposed(converted(floats)?)?)
        }
        _ => integer_product(product)?,
    };
    let stored = matrix.tensor().filter(|stored| stored.dtype.is_8_bit())?;
    let weight = ScaledRows { integers: matrix.id(), scales: without_widening(scales).id(), zero_points: None };
    let has_float_scales = without_widening(scales).tensor()?.dtype.is_float();
    has_float_scales.then(|| ScaledProduct { input, weight, depth: stored.shape[1].clone() })
}

fn without_float_conversion(node: NodeView<'_>) -> NodeView<'_> {
    let is_float = |source: &NodeView<'_>| source.tensor().is_some_and(|tensor| tensor.dtype.is_float());
    made_float(node).filter(is_float).unwrap_or(without_copies(node))
}

/// The integers that `node` holds as floats.
fn made_float(node: NodeView<'_>) -> Option<NodeView<'_>> {
    converted(node).filter(|_| node.tensor().is_some_and(|tensor| tensor.dtype.is_float()))
}

/// `float(_int_mm(q, w.t())) * row_scales`, less the zero points' share if there are any. Gives `q` and `w`.
fn integer_product(product: NodeView<'_>) -> Option<(Factor, NodeView<'_>)> {
    let (scaled, correction) = match operands_of(without_copies(product), "aten.sub.Tensor") {
        Some([scaled, correction]) => (scaled, Some(correction)),
        None => (product, None),
    };
    let [sums, row_scales] = operands_of(without_float_conversion(scaled), "aten.mul.Tensor")?;
    let (rows, matrix) = integer_sums(made_float(sums)?)?;
    let scales = without_widening(row_scales);
    let integers = without_reshapes(rows);
    let fits = matches!(&row_scales.tensor()?.shape[..], [_, one] if *one == 1)
        && scales.tensor()?.dtype.is_float()
        && integers.tensor()?.shape.last() == rows.tensor()?.shape.last();
    let zero_points = match correction {
        Some(correction) => Some(corrected_zero_points(correction, scales, matrix)?),
        None => None,
    };
    let input = ScaledRows { integers: integers.id(), scales: scales.id(), zero_points };
    fits.then_some((Factor::Integers(input), matrix))
}

/// The zero points in `(zero_points * scales) * matrix.sum(-1)`.
fn corrected_zero_points(correction: NodeView<'_>, scales: NodeView<'_>, matrix: NodeView<'_>) -> Option<NodeId> {
    let [offsets, sums] = operands_of(without_float_conversion(correction), "aten.mul.Tensor")?;
    let [zero_points, own_scales] = operands_of(offsets, "aten.mul.Tensor")?;
    let sums = made_float(sums)?;
    let sums_rows = operand_of(sums, "aten.sum.dim_IntList")?.id() == matrix.id()
        && sums.args()?.reduced_axes("dim", 2).ok()? == [1]
        && sums.tensor()?.rank() == 1
        && matches!(sums.tensor()?.dtype, DType::I32 | DType::I64);
    let is_alike = without_widening(own_scales).id() == scales.id()
        && zero_points.tensor()?.shape == own_scales.tensor()?.shape
        && matches!(&zero_points.tensor()?.shape[..], [_, one] if *one == 1);
    (sums_rows && is_alike).then(|| without_widening(zero_points).id())
}

/// The two factors of `_int_mm(q, w.t())`, or of `_int_mm(q + 128, w.t()) - 128 * w.t().sum(0)`, which is the same.
fn integer_sums(sums: NodeView<'_>) -> Option<(NodeView<'_>, NodeView<'_>)> {
    let Some([product, excess]) = operands_of(sums, "aten.sub.Tensor") else {
        let [rows, columns] = operands_of(sums, "aten._int_mm")?;
        return Some((rows, transposed(columns)?));
    };
    let [unsigned, columns] = operands_of(product, "aten._int_mm")?;
    let (widened, shift) = with_number(converted(unsigned)?, "aten.add.Tensor", "other")?;
    let (column_sums, factor) = with_number(excess, "aten.mul.Tensor", "other")?;
    let rows = converted(widened)?;
    let matrix = transposed(columns)?;
    let undoes_shift = [shift, factor] == [128.0; 2]
        && [rows.tensor()?.dtype, widened.tensor()?.dtype, unsigned.tensor()?.dtype]
            == [DType::I8, DType::I32, DType::U8]
        && transposed(operand_of(column_sums, "aten.sum.dim_IntList")?)?.id() == matrix.id()
        && column_sums.args()?.reduced_axes("dim", 2).ok()? == [0]
        && column_sums.tensor()?.dtype == DType::I32;
    undoes_shift.then_some((rows, matrix))
}
