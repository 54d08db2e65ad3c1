//! Turns matrix products and convolutions into fused ops with packed weights.

use depute_fusion::{Affine, Channels, EpilogueLoop, FusedCall, FusedOp, Windows, only_readers, per_channel};
use depute_ir::ops::{Args, Convolution};
use depute_ir::{
    Builder, DType, Dim, Graph, NodeId, NodeView, Result, Rewriter, Strided, Tensor, TensorType, args, passes, rewrite,
};

use super::compact::CompactWeights;
use super::storage::{Freedom, WeightUses, constant_argument, expert_matrices, looked_up_table, right_matrix};
use super::{call_fused, is_finite_constant, is_tuned};
use crate::fused::{
    CompactConvolutionOp, CompactGroupedMatmulOp, CompactLookupOp, CompactMatmulOp, CompactWeight, ConvolutionOp,
    DepthwiseOp, GroupedMatmulOp, LookupOp, MatmulOp, PackOp, WeightFormat,
};
use crate::options::{Arithmetic, CpuOptions};
use crate::{panels, plan};

/// A table with fewer rows, such as one of positions, is little to store and much to lose, so it keeps eight bits.
const FEWEST_INT4_ROWS: usize = 4096;

struct ProductSelector {
    readers: Vec<Option<NodeId>>,
    weights: WeightUses,
    options: CpuOptions,
    compact: CompactWeights,
}

pub fn select(graph: &Graph, weights: WeightUses, options: CpuOptions) -> Result<Graph> {
    let mut selection =
        ProductSelector { readers: only_readers(graph), weights, options, compact: CompactWeights::default() };
    let selected = rewrite(graph, |rewriter, node| match (node.args(), node.tensor()) {
        _ if rewriter.has(node.id()) => Ok(()),
        (Some(args), Some(result)) if is_tuned(node) && result.numel() != 0 => match args.op().name() {
            "aten.mm.default" | "aten.bmm.default" if !is_dot_products(node, &args)? => {
                selection.matmul(rewriter, node, &args)
            }
            "aten._grouped_mm.default" => selection.grouped_matmul(rewriter, node, &args),
            "aten.addmm.default" => selection.addmm(rewriter, node, &args, result),
            "aten.convolution.default" if !args.flag("transposed")? => selection.convolution(rewriter, node, &args),
            "aten.index_select.default" => selection.lookup(rewriter, node, &args, result),
            _ => rewriter.keep(node).map(drop),
        },
        _ => rewriter.keep(node).map(drop),
    })?;
    Ok(passes::remove_dead_nodes(selected))
}

/// A product with one long column that is no weight. A tile would use one lane of each vector, so it stays as it is.
fn is_dot_products(node: NodeView<'_>, args: &Args<'_>) -> Result<bool> {
    let right = args.tensor("mat2")?;
    let [.., depth, columns] = &right.shape[..] else { return Ok(false) };
    Ok(right.dtype == DType::F32 && *columns == 1 && !depth.surely_at_most(63) && right_matrix(node).is_none())
}

/// A matrix whose rows are output channels, as the one group that [`panels::packed`] takes.
pub fn as_one_group(rows: &Tensor) -> Result<Tensor> {
    rows.with_layout(rows.layout().broadcast_to(&[&[1], rows.shape()].concat()))
}

fn vector(builder: &mut Builder, values: Option<Vec<f64>>) -> Result<Option<NodeId>> {
    values
        .map(|values| Ok(builder.constant("bias", Tensor::from_values(DType::F32, &[values.len()], &values)?)))
        .transpose()
}

/// A tensor argument in the new graph, converted to f32.
fn f32_operand(rewriter: &mut Rewriter, args: &Args<'_>, name: &str) -> Result<NodeId> {
    let operand = rewriter.get(args.operand(name)?)?;
    rewriter.builder().cast(operand, DType::F32)
}

impl ProductSelector {
    fn channels(&self, weight: Option<&Tensor>, count: usize, are_last: bool) -> Channels {
        let can_scale = weight.is_some_and(|weight| {
            weight.dtype() == DType::F32 && self.weights.freedom(weight) == Freedom::PackAndScale
        });
        let is_exact = self.options.arithmetic == Arithmetic::Exact;
        Channels { count, are_last, can_reshape: true, can_scale, is_exact }
    }

    /// The panels of `columns`, which is a view of a weight as [`panels::packed`] takes it.
    fn panels(&self, builder: &mut Builder, columns: Tensor, scale: Option<Vec<f64>>) -> Result<NodeId> {
        let packed = panels::packed(columns.clone(), scale)?;
        if self.weights.freedom(&columns) != Freedom::None {
            return Ok(builder.constant("packed", packed));
        }
        let shared = builder.constant("shared", columns);
        Ok(PackOp { columns: shared }.emit(builder, packed.tensor_type().into()))
    }

    /// The compact form of a weight that the options round, or that is bf16 already and may be stored in any form.
    fn compact(&mut self, builder: &mut Builder, columns: &Tensor, affine: &Affine) -> Result<Option<CompactWeight>> {
        let is_bf16 = columns.dtype() == DType::BF16
            && self.options.arithmetic == Arithmetic::Fast
            && self.weights.freedom(columns) != Freedom::None;
        match self.options.lossy_weights.or(is_bf16.then_some(WeightFormat::Bf16)) {
            Some(format) if columns.layout().numel() > 0 => {
                self.compact.of_floats(builder, columns, affine.scale.as_deref(), format)
            }
            _ => Ok(None),
        }
    }

    /// Takes the scale and the shift out of `affine`, into the weight and the bias.
    fn matmul_op(
        &mut self,
        rewriter: &mut Rewriter,
        node: NodeView<'_>,
        args: &Args<'_>,
        affine: &mut Affine,
    ) -> Result<FusedCall> {
        let as_columns = |matrix: &Tensor| as_one_group(&matrix.with_layout(matrix.layout().permuted(&[1, 0]))?);
        let columns = right_matrix(node).map(as_columns).transpose()?;
        let input = rewriter.get(args.operand(if args.has("mat1") { "mat1" } else { "self" })?)?;
        let bias = vector(rewriter.builder(), affine.shift.take())?;
        let epilogue = EpilogueLoop::default();
        if let Some(columns) = &columns
            && let Some(weight) = self.compact(rewriter.builder(), columns, affine)?
        {
            let input = compact_input(rewriter.builder(), input, &weight)?;
            return Ok(CompactMatmulOp { input, scheme: None, weight, bias, epilogue }.to_call());
        }
        let packed = columns.is_some();
        let weight = match columns {
            Some(columns) => self.panels(rewriter.builder(), columns, affine.scale.take())?,
            None => f32_operand(rewriter, args, "mat2")?,
        };
        let input = rewriter.builder().cast(input, DType::F32)?;
        Ok(MatmulOp { input, weight, packed, bias, epilogue }.to_call())
    }

    fn matmul(&mut self, rewriter: &mut Rewriter, node: NodeView<'_>, args: &Args<'_>) -> Result<()> {
        let mut affine = Affine::default();
        if let Some(count) = args.tensor("mat2")?.shape.last().and_then(Dim::as_const) {
            affine.absorb(node, &self.readers, &self.channels(right_matrix(node), count as usize, true));
        }
        let matmul = self.matmul_op(rewriter, node, args, &mut affine)?;
        finish(rewriter, node, &affine, matmul)
    }

    fn grouped_matmul(&mut self, rewriter: &mut Rewriter, node: NodeView<'_>, args: &Args<'_>) -> Result<()> {
        let Some(matrices) = expert_matrices(node) else { return rewriter.keep(node).map(drop) };
        let columns = matrices.with_layout(matrices.layout().permuted(&[0, 2, 1]))?;
        let input = rewriter.get(args.operand("self")?)?;
        let ends = rewriter.get(args.operand("offs")?)?;
        let builder = rewriter.builder();
        let ends = builder.cast(ends, DType::I64)?;
        let call = match self.compact(builder, &columns, &Affine::default())? {
            Some(weight) => {
                CompactGroupedMatmulOp { input: compact_input(builder, input, &weight)?, weight, ends }.to_call()
            }
            None => {
                let weight = self.panels(builder, columns, None)?;
                GroupedMatmulOp { input: builder.cast(input, DType::F32)?, weight, ends }.to_call()
            }
        };
        finish(rewriter, node, &Affine::default(), call)
    }

    /// One of 16-bit floats, which is rounded only once its addend is in.
    fn addmm(
        &mut self,
        rewriter: &mut Rewriter,
        node: NodeView<'_>,
        args: &Args<'_>,
        result: &TensorType,
    ) -> Result<()> {
        let channels = result.shape[1].as_const().map(|count| self.channels(None, count as usize, true));
        let bias = channels.and_then(|channels| per_channel(node, args.get("self"), result, &channels));
        let addend = if bias.is_some() { None } else { Some(f32_operand(rewriter, args, "self")?) };
        let matmul = self.matmul_op(rewriter, node, args, &mut Affine { shift: bias, ..Affine::default() })?;
        let builder = rewriter.builder();
        let mut sum = call_fused(builder, matmul, &result.with_dtype(DType::F32))?;
        if let Some(addend) = addend {
            sum = builder.call("aten.add.Tensor", args![sum, addend])?;
        }
        let rounded = builder.cast(sum, result.dtype)?;
        rewriter.replace(node.id(), rounded);
        Ok(())
    }

    fn convolution(&mut self, rewriter: &mut Rewriter, node: NodeView<'_>, args: &Args<'_>) -> Result<()> {
        let Convolution { mut windows, groups, .. } = Convolution::of(args)?;
        let filter = args.tensor("weight")?;
        let constant = constant_argument(node, "weight");
        let mut affine = Affine::default();
        let Some(shape) = filter.static_shape() else { return rewriter.keep(node).map(drop) };
        let bias = match constant_argument(node, "bias") {
            None if args.has("bias") => Some(f32_operand(rewriter, args, "bias")?),
            known => {
                affine.shift = known.map(Tensor::to_vec).transpose()?;
                affine.absorb(node, &self.readers, &self.channels(constant, shape[0], false));
                vector(rewriter.builder(), affine.shift.take())?
            }
        };
        let mut image = node.sibling(args.operand("input")?);
        while let Some((inner, axis, before)) = inside_zeros(image) {
            image = inner;
            windows[axis].padding += before;
        }
        let image = rewriter.get(image.id())?;
        let input = rewriter.builder().cast(image, DType::F32)?;
        // That kernel skips the taps in the padding, where a weight that is not finite should give NaN.
        let is_depthwise = shape[..2] == [groups, 1]
            && groups > 1
            && windows.len() <= 2
            && is_finite_constant(node.sibling(args.operand("weight")?));
        let windows = Windows(windows);
        let epilogue = EpilogueLoop::default();
        if let Some(constant) = constant.filter(|_| is_depthwise) {
            let weight = rewriter.builder().constant("taps", taps_first(constant, affine.scale.take())?);
            return finish(rewriter, node, &affine, DepthwiseOp { input, weight, bias, windows, epilogue }.to_call());
        }
        // Winograd's transforms save more arithmetic than bf16 does.
        let keeps_f32 =
            self.options.lossy_weights == Some(WeightFormat::Bf16) && plan::saved_by_winograd(node).is_some();
        if let Some(filter) = constant.filter(|_| !keeps_f32)
            && let Some(weight) = self.compact(rewriter.builder(), &filter_columns(filter, groups)?, &affine)?
        {
            let input = compact_input(rewriter.builder(), image, &weight)?;
            let convolution = CompactConvolutionOp { input, scheme: None, weight, bias, windows, epilogue };
            return finish(rewriter, node, &affine, convolution.to_call());
        }
        let weight = match constant {
            Some(filter) => self.panels(rewriter.builder(), filter_columns(filter, groups)?, affine.scale.take())?,
            None => {
                let filter = f32_operand(rewriter, args, "weight")?;
                filter_matrices(rewriter.builder(), filter, &shape, groups)?
            }
        };
        let convolution = ConvolutionOp { input, weight, packed: constant.is_some(), bias, windows, epilogue };
        finish(rewriter, node, &affine, convolution.to_call())
    }

    fn lookup(
        &mut self,
        rewriter: &mut Rewriter,
        node: NodeView<'_>,
        args: &Args<'_>,
        result: &TensorType,
    ) -> Result<()> {
        let index = rewriter.get(args.operand("index")?)?;
        if let Some((weight, count)) = self.compact_table(rewriter.builder(), node)? {
            let rows = call_fused(rewriter.builder(), CompactLookupOp { weight, index, count }.to_call(), result)?;
            rewriter.replace(node.id(), rows);
            return Ok(());
        }
        let table = self.weights.tied_table(node).filter(|table| self.weights.freedom(table) != Freedom::None);
        let Some(table) = table else { return rewriter.keep(node).map(drop) };
        let builder = rewriter.builder();
        let weight = builder.constant("packed", panels::packed(as_one_group(table)?, None)?);
        let rows = LookupOp { weight, index, count: table.shape()[0].into() }.emit(builder, result.clone().into());
        rewriter.replace(node.id(), rows);
        Ok(())
    }

    /// The compact form of a lookup's table, and its number of rows. A table that is tied to a head has the head's.
    fn compact_table(&mut self, builder: &mut Builder, lookup: NodeView<'_>) -> Result<Option<(CompactWeight, Dim)>> {
        let Some(table) = looked_up_table(lookup).filter(|table| table.layout().numel() > 0) else { return Ok(None) };
        let columns = as_one_group(table)?;
        let count = table.shape()[0];
        let weight = match self.options.lossy_weights {
            _ if self.weights.tied_table(lookup).is_some() => self.compact(builder, &columns, &Affine::default())?,
            None | Some(WeightFormat::Bf16) => None,
            Some(_) if count < FEWEST_INT4_ROWS => {
                self.compact.of_floats(builder, &columns, None, WeightFormat::Int8)?
            }
            Some(format) => self.compact.of_floats(builder, &columns, None, format)?,
        };
        Ok(weight.map(|weight| (weight, count.into())))
    }
}

/// The input of a compact product in f32, unless both are bf16.
fn compact_input(builder: &mut Builder, input: NodeId, weight: &CompactWeight) -> Result<NodeId> {
    let is_bf16 = builder.node(input).tensor().is_some_and(|tensor| tensor.dtype == DType::BF16);
    if is_bf16 && weight.format == WeightFormat::Bf16 { Ok(input) } else { builder.cast(input, DType::F32) }
}

/// A filter's shape as `[group, output, channel, taps...]`.
fn grouped(filter: &[usize], groups: usize) -> Vec<usize> {
    [&[groups, filter[0] / groups], &filter[1..]].concat()
}

/// A constant filter as `[group, output, taps..., channel]`. Taps before channels is a channels-last image's order.
pub fn filter_columns(filter: &Tensor, groups: usize) -> Result<Tensor> {
    let layout = filter.layout();
    let shape = grouped(&layout.shape, groups);
    let strides = [&[layout.strides[0] * shape[1]], &layout.strides[..]].concat();
    let order: Vec<usize> = [0, 1].into_iter().chain(3..shape.len()).chain([2]).collect();
    filter.with_layout(Strided { shape, strides, offset: layout.offset }.permuted(&order))
}

/// A computed filter as `[group, tap * channel, output]`.
fn filter_matrices(builder: &mut Builder, filter: NodeId, shape: &[usize], groups: usize) -> Result<NodeId> {
    let order: Vec<usize> = [0].into_iter().chain(3..=shape.len()).chain([2, 1]).collect();
    let matrices = [groups, shape[1..].iter().product(), shape[0] / groups];
    let split = builder.call("aten.view", args![filter, grouped(shape, groups)])?;
    let ordered = builder.call("aten.permute", args![split, order])?;
    builder.call("aten.view", args![ordered, matrices])
}

/// If `image` is another between zeros along a spatial axis, as padding leaves it: that one, the axis, and how many
/// zeros come first.
fn inside_zeros(image: NodeView<'_>) -> Option<(NodeView<'_>, usize, usize)> {
    let axis = image.args().filter(|_| image.is("aten.cat"))?.axis("dim", image.tensor()?.rank()).ok()?;
    let is_zeros = |part: &NodeView<'_>| {
        let number = if part.is("aten.expand") { part.inputs().next().unwrap_or(*part) } else { *part };
        let bytes = number.node().as_constant().and_then(|number| number.storage().bytes().ok());
        bytes.is_some_and(|bytes| bytes.iter().all(|byte| *byte == 0))
    };
    let parts: Vec<NodeView<'_>> = image.inputs().collect();
    let position = parts.iter().position(|part| !is_zeros(part))?;
    let length = |part: &NodeView<'_>| usize::try_from(part.tensor()?.shape.get(axis)?.as_const()?).ok();
    let before = parts[..position].iter().map(length).sum::<Option<usize>>()?;
    let is_alike =
        parts[position].tensor().zip(image.tensor()).is_some_and(|(a, b)| (a.dtype, a.rank()) == (b.dtype, b.rank()));
    (is_alike && parts[position + 1..].iter().all(is_zeros)).then_some((parts[position], axis.checked_sub(2)?, before))
}

/// A depthwise filter as `[tap, channel]` in f32.
fn taps_first(filter: &Tensor, scale: Option<Vec<f64>>) -> Result<Tensor> {
    let values = filter.to_vec::<f64>()?;
    let channels = filter.shape()[0];
    let taps = values.len() / channels;
    let value = |at: usize| {
        values[at % channels * taps + at / channels] * scale.as_ref().map_or(1.0, |scale| scale[at % channels])
    };
    Tensor::from_values(DType::F32, &[taps, channels], &(0..values.len()).map(value).collect::<Vec<_>>())
}

/// Emits the fused op in place of the product and of what it absorbed.
fn finish(rewriter: &mut Rewriter, product: NodeView<'_>, affine: &Affine, call: FusedCall) -> Result<()> {
    let last = product.sibling(affine.absorbed.last().copied().unwrap_or(product.id()));
    let Some(result) = last.tensor() else { return rewriter.keep(product).map(drop) };
    let fused = call_fused(rewriter.builder(), call, result)?;
    affine.absorbed.iter().chain([&product.id()]).for_each(|old| rewriter.replace(*old, fused));
    Ok(())
}
