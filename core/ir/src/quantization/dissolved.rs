//! Finds torchao's ops again in the arithmetic that `run_decompositions()` leaves of them.

use hashbrown::HashMap;

use super::matching::{converted, operand_of, operands_of, with_number, without_reshapes};
use crate::{Arg, Builder, DType, Dim, NodeId, NodeView, Result, args};

#[derive(Default)]
pub struct Recomposer {
    /// For a dissolved scale or zero point, the result of the choose op that stands for it.
    chosen: HashMap<NodeId, NodeId>,
}

/// A quantize or a dequantize.
struct Conversion {
    input: NodeId,
    shape: Vec<Dim>,
    block: Vec<Dim>,
    scale: NodeId,
    zero_point: Option<NodeId>,
    /// The dtype of the integers, and their range if it is stated.
    dtype: DType,
    range: Option<[i64; 2]>,
}

impl Recomposer {
    /// The whole op that `last` ends the parts of, if there is one.
    pub fn recompose(&mut self, builder: &mut Builder, last: NodeId) -> Result<Option<NodeId>> {
        let node = builder.node(last);
        let Some(dtype) = node.tensor().map(|tensor| tensor.dtype) else { return Ok(None) };
        if let Some(found) = dequantize(node) {
            let mut args = self.arguments(builder, &found)?;
            args.push(dtype.into());
            return builder.call("torchao.dequantize_affine", args).map(Some);
        }
        let Some(found) = quantize(node) else { return Ok(None) };
        if !self.chosen.contains_key(&found.scale)
            && let Some(args) = choose(builder, &found)
        {
            let choose = builder.call("torchao.choose_qparams_affine", args)?;
            let results = builder.elements(choose)?;
            let dissolved = [found.scale].into_iter().chain(found.zero_point);
            self.chosen.extend(dissolved.zip(results.as_slice().iter().copied()));
        }
        let args = self.arguments(builder, &found)?;
        builder.call("torchao.quantize_affine", args).map(Some)
    }

    /// The node that holds the values of a scale or a zero point now.
    pub fn current(&self, parameter: NodeId) -> NodeId {
        self.chosen.get(&parameter).copied().unwrap_or(parameter)
    }

    fn arguments(&self, builder: &mut Builder, found: &Conversion) -> Result<Vec<Arg>> {
        let input = with_shape(builder, found.input, &found.shape)?;
        let zero_point = found.zero_point.map(|id| self.current(id));
        // A dequantize does not clamp, so its range is that of what made its integers.
        let range = found.range.or_else(|| range_of(builder.node(found.input)));
        let [least, greatest] = range.map_or([None; 2], |range| range.map(Some));
        Ok(args![input, &found.block[..], self.current(found.scale), zero_point, found.dtype, least, greatest])
    }
}

pub fn with_shape(builder: &mut Builder, value: NodeId, shape: &[Dim]) -> Result<NodeId> {
    match builder.node(value).tensor() {
        Some(tensor) if *tensor.shape == *shape => Ok(value),
        _ => builder.call("aten.view", args![value, shape]),
    }
}

/// The range of a quantize's results, or int4's for a constant that keeps to it.
pub fn range_of(integers: NodeView<'_>) -> Option<[i64; 2]> {
    if let Some(args) = integers.args().filter(|_| super::is_quantize(integers)) {
        return Some([args.int("quant_min").ok()?, args.int("quant_max").ok()?]);
    }
    let dense = integers.as_constant().filter(|constant| constant.dtype() == DType::I8)?.contiguous().ok()?;
    let fits_4_bits = |run: &[i8]| run.iter().fold(0, |seen, value| seen | value.wrapping_add(8) as u8) < 16;
    dense.as_ref().ok()?.as_slice::<i8>().chunks(4096).all(fits_4_bits).then_some([-8, 7])
}

/// torchao views a tensor of `shape` as `split`, and its scales as `reduced`. This gives the size of a block back.
fn block_size(shape: &[Dim], split: &[Dim], reduced: &[Dim]) -> Option<Vec<Dim>> {
    let mut dims = split.iter().zip(reduced).filter(|_| split.len() == reduced.len());
    let mut block = Vec::new();
    for size in shape {
        let (outer, scales) = dims.next()?;
        block.push(if outer != size {
            let (inner, one) = dims.next()?;
            (outer * inner == *size && scales == outer && *one == 1).then(|| inner.clone())?
        } else if scales == size {
            1.into()
        } else {
            (*scales == 1).then(|| size.clone())?
        });
    }
    dims.next().is_none().then_some(block)
}

/// `view((float(q) - float(zero_point)) * scale)`, perhaps narrowed afterwards.
fn dequantize(last: NodeView<'_>) -> Option<Conversion> {
    let result = last.tensor()?;
    let viewed = if last.is("aten._to_copy") { converted(last)? } else { last };
    let [steps, scale] = operands_of(operand_of(viewed, "aten.view.default")?, "aten.mul.Tensor")?;
    let (floats, zero_point) = match operands_of(steps, "aten.sub.Tensor") {
        Some([floats, zero_point]) => (floats, Some(zero_point)),
        None => (steps, None),
    };
    let integers = converted(floats)?;
    let dtype = integers.tensor()?.dtype;
    let reduced = &scale.tensor()?.shape;
    let is_alike = |zero_point: NodeView<'_>| {
        zero_point.tensor().is_some_and(|own| own.shape == *reduced && own.dtype == result.dtype)
    };
    let fits = dtype.is_8_bit()
        && result.dtype.is_float()
        && floats.tensor()?.dtype == result.dtype
        && integers.tensor()?.shape == steps.tensor()?.shape
        && zero_point.is_none_or(is_alike);
    Some(Conversion {
        input: without_reshapes(integers).id(),
        shape: result.shape.to_vec(),
        block: block_size(&result.shape, &integers.tensor()?.shape, reduced).filter(|_| fits)?,
        scale: without_reshapes(scale).id(),
        zero_point: zero_point.map(|zero_point| as_stored(zero_point).id()),
        dtype,
        range: None,
    })
}

/// A zero point without its conversion to floats, which the whole op does itself.
fn as_stored(zero_point: NodeView<'_>) -> NodeView<'_> {
    let floats = without_reshapes(zero_point);
    converted(floats).map_or(floats, without_reshapes)
}

/// The tensor and the bounds of a clamp between two whole numbers.
fn clamped(node: NodeView<'_>) -> Option<(NodeView<'_>, [i64; 2])> {
    let args = node.args()?;
    Some((operand_of(node, "aten.clamp.default")?, [args.int("min").ok()?, args.int("max").ok()?]))
}

/// `int(view(clamp(round(view(x) * (1 / scale)) + zero_point)))`.
fn quantize(last: NodeView<'_>) -> Option<Conversion> {
    let result = last.tensor().filter(|result| result.dtype.is_8_bit())?;
    let (sum, range) = clamped(operand_of(operand_of(last, "aten._to_copy")?, "aten.view.default")?)?;
    let [rounded, zero_point] = operands_of(sum, "aten.add.Tensor")?;
    let [split, inverse] = operands_of(operand_of(rounded, "aten.round.default")?, "aten.mul.Tensor")?;
    let (reciprocal, _) = with_number(inverse, "aten.mul.Tensor", "other").filter(|(_, factor)| *factor == 1.0)?;
    let scale = operand_of(reciprocal, "aten.reciprocal")?;
    let reduced = &scale.tensor()?.shape;
    let fits = split.tensor()?.dtype.is_float() && zero_point.tensor()?.shape == *reduced;
    Some(Conversion {
        input: operand_of(split, "aten.view.default").filter(|_| fits)?.id(),
        shape: result.shape.to_vec(),
        block: block_size(&result.shape, &split.tensor()?.shape, reduced)?,
        scale: without_reshapes(scale).id(),
        zero_point: Some(without_reshapes(zero_point).id()),
        dtype: result.dtype,
        range: Some(range),
    })
}

/// The number that fills a tensor.
fn filling(node: NodeView<'_>) -> Option<f64> {
    with_number(without_reshapes(node), "aten.full_like", "fill_value").map(|(_, number)| number)
}

/// Whether `node` is `bound(reduce(x), 0)` over each block of the quantize's input `x`.
fn is_extreme(node: NodeView<'_>, bound: &str, reduce: &str, quantize: &Conversion) -> bool {
    let block_of_reduction = || {
        let [extreme, zeros] = operands_of(node, bound)?;
        let split = operand_of(extreme, reduce).filter(|_| filling(zeros) == Some(0.0))?;
        let split_shape = &split.tensor()?.shape;
        let mut reduced = split_shape.to_vec();
        for axis in extreme.args()?.reduced_axes("dim", reduced.len()).ok()? {
            reduced[axis] = 1.into();
        }
        let source = operand_of(split, "aten.view.default").filter(|source| source.id() == quantize.input)?;
        block_size(&source.tensor()?.shape, split_shape, &reduced)
    };
    block_of_reduction().is_some_and(|block| block == quantize.block)
}

/// The arguments of the choose op that the parameters of a quantize are the parts of.
fn choose(builder: &Builder, quantize: &Conversion) -> Option<Vec<Arg>> {
    let [least, greatest] = quantize.range?;
    let steps = greatest as f64 - least as f64;
    let stored_scale = builder.node(quantize.scale);
    let stored_zero_point = builder.node(quantize.zero_point?);
    let scale = converted(stored_scale).map_or(stored_scale, without_reshapes);
    let zero_point = converted(stored_zero_point).map_or(stored_zero_point, without_reshapes);
    let (quotient, eps) = with_number(scale, "aten.clamp.default", "min").filter(|_| has_no_upper_bound(scale))?;
    let (span, divisor) = with_number(quotient, "aten.div.Tensor", "other")?;

    let (mapping, low, high) = if let Some([high, low]) = operands_of(span, "aten.sub.Tensor") {
        let (unclamped, range) = clamped(zero_point)?;
        let (rounded, start) = with_number(unclamped, "aten.sub.Tensor", "self")?;
        let ratio = operands_of(operand_of(rounded, "aten.round.default")?, "aten.div.Tensor")?;
        let agrees = divisor == steps && range == [least, greatest] && start == least as f64;
        (agrees && ratio.map(NodeView::id) == [low.id(), scale.id()]).then_some(("ASYMMETRIC", low, high))?
    } else {
        let [negated, high] = operands_of(span, "aten.maximum")?;
        let middle = ((least + greatest + 1) / 2) as f64;
        let agrees = divisor == steps / 2.0 && filling(zero_point) == Some(middle);
        agrees.then_some(("SYMMETRIC", operand_of(negated, "aten.neg")?, high))?
    };
    let are_extremes = is_extreme(low, "aten.minimum", "aten.amin", quantize)
        && is_extreme(high, "aten.maximum", "aten.amax", quantize)
        && *builder.node(quantize.input).tensor()?.shape == *quantize.shape;
    let [scale_dtype, zero_point_dtype] = [stored_scale.tensor()?.dtype, stored_zero_point.tensor()?.dtype];
    let (input, block, dtype) = (quantize.input, &quantize.block[..], quantize.dtype);
    are_extremes.then(|| args![input, mapping, block, dtype, least, greatest, eps, scale_dtype, zero_point_dtype])
}

fn has_no_upper_bound(clamp: NodeView<'_>) -> bool {
    clamp.args().is_some_and(|args| !args.has("max"))
}
