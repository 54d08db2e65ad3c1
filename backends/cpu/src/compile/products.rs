//! Turns matrix products and convolutions into fused ops with packed weights.

use depute_ir::ops::{Args, Convolution, Window};
use depute_ir::{
    Arg, Builder, DType, Dim, Graph, NodeId, NodeView, Result, Rewriter, Strided, Tensor, TensorType, args, passes,
    rewrite,
};

use super::affine::{Affine, Channels, only_readers, per_channel};
use super::storage::{Freedom, WeightUses, constant_argument, right_matrix};
use super::{call_fused, is_finite_constant, is_tuned, pack, single};
use crate::fused::{CONVOLUTION, DEPTHWISE, LOOKUP, MATMUL, PACK};
use crate::options::Arithmetic;

struct Selection {
    readers: Vec<Option<NodeId>>,
    weights: WeightUses,
    arithmetic: Arithmetic,
}

pub fn select(graph: &Graph, weights: WeightUses, arithmetic: Arithmetic) -> Result<Graph> {
    let selection = Selection { readers: only_readers(graph), weights, arithmetic };
    let selected = rewrite(graph, |rewriter, node| match (node.args(), node.tensor()) {
        _ if rewriter.has(node.id()) => Ok(()),
        (Some(args), Some(result)) if is_tuned(node) && result.numel() != 0 => match args.op().name() {
            "aten.mm.default" | "aten.bmm.default" => selection.matmul(rewriter, node, &args),
            "aten.addmm.default" => selection.addmm(rewriter, node, &args, result),
            "aten.convolution.default" if !args.flag("transposed")? => selection.convolution(rewriter, node, &args),
            "aten.index_select.default" => selection.lookup(rewriter, node, &args, result),
            _ => rewriter.keep(node).map(drop),
        },
        _ => rewriter.keep(node).map(drop),
    })?;
    Ok(passes::remove_dead_nodes(selected))
}

/// A matrix whose rows are output channels, as the one group that [`pack::packed`] takes.
fn as_one_group(rows: &Tensor) -> Result<Tensor> {
    rows.with_layout(rows.layout().broadcast_to(&[&[1], rows.shape()].concat()))
}

fn vector(builder: &mut Builder, values: Option<Vec<f64>>) -> Result<Option<NodeId>> {
    values
        .map(|values| Ok(builder.constant("bias", Tensor::from_values(DType::F32, &[values.len()], &values)?)))
        .transpose()
}

fn operand(rewriter: &mut Rewriter, args: &Args<'_>, name: &str) -> Result<Arg> {
    let new = rewriter.arg(args.get(name))?;
    single(rewriter.builder(), &new)
}

impl Selection {
    fn channels(&self, weight: Option<&Tensor>, count: usize, are_last: bool) -> Channels {
        let can_scale = weight.is_some_and(|weight| {
            weight.dtype() == DType::F32 && self.weights.freedom(weight) == Freedom::PackAndScale
        });
        Channels { count, are_last, can_scale, arithmetic: self.arithmetic }
    }

    /// The panels of `columns`, which is a view of a weight as [`pack::packed`] takes it.
    fn panels(&self, builder: &mut Builder, columns: Tensor, scale: Option<Vec<f64>>) -> Result<NodeId> {
        let packed = pack::packed(columns.clone(), scale)?;
        if self.weights.freedom(&columns) != Freedom::None {
            return Ok(builder.constant("packed", packed));
        }
        let shared = builder.constant("shared", columns);
        Ok(builder.call_as(&PACK, args![shared], packed.tensor_type().into(), Vec::new()))
    }

    /// The arguments of a [`MATMUL`], up to its bias.
    fn matmul_arguments(
        &self,
        rewriter: &mut Rewriter,
        node: NodeView<'_>,
        args: &Args<'_>,
        affine: &mut Affine,
    ) -> Result<Vec<Arg>> {
        let matrix = right_matrix(node);
        let weight = match matrix {
            Some(matrix) => {
                let columns = as_one_group(&matrix.with_layout(matrix.layout().permuted(&[1, 0]))?)?;
                self.panels(rewriter.builder(), columns, affine.scale.take())?.into()
            }
            None => operand(rewriter, args, "mat2")?,
        };
        let input = operand(rewriter, args, if args.has("mat1") { "mat1" } else { "self" })?;
        let bias = vector(rewriter.builder(), affine.shift.take())?;
        Ok(args![input, weight, matrix.is_some(), bias])
    }

    fn matmul(&self, rewriter: &mut Rewriter, node: NodeView<'_>, args: &Args<'_>) -> Result<()> {
        let mut affine = Affine::default();
        if let Some(count) = args.tensor("mat2")?.shape.last().and_then(Dim::as_const) {
            affine.absorb(node, &self.readers, &self.channels(right_matrix(node), count as usize, true));
        }
        let arguments = self.matmul_arguments(rewriter, node, args, &mut affine)?;
        finish(rewriter, node, &affine, &MATMUL, arguments)
    }

    /// One of 16-bit floats, which is rounded only once its addend is in.
    fn addmm(&self, rewriter: &mut Rewriter, node: NodeView<'_>, args: &Args<'_>, result: &TensorType) -> Result<()> {
        let channels = result.shape[1].as_const().map(|count| self.channels(None, count as usize, true));
        let bias = channels.and_then(|channels| per_channel(node, args.get("self"), result, &channels));
        let addend = if bias.is_some() { None } else { Some(operand(rewriter, args, "self")?) };
        let arguments =
            self.matmul_arguments(rewriter, node, args, &mut Affine { shift: bias, ..Affine::default() })?;
        let builder = rewriter.builder();
        let mut sum = call_fused(builder, &MATMUL, without_epilogue(arguments), &result.with_dtype(DType::F32))?;
        if let Some(addend) = addend {
            sum = builder.call("aten.add.Tensor", args![sum, addend])?;
        }
        let rounded = builder.cast(sum, result.dtype)?;
        rewriter.replace(node.id(), rounded);
        Ok(())
    }

    fn convolution(&self, rewriter: &mut Rewriter, node: NodeView<'_>, args: &Args<'_>) -> Result<()> {
        let Convolution { mut windows, groups, .. } = Convolution::of(args)?;
        let filter = args.tensor("weight")?;
        let constant = constant_argument(node, "weight");
        let mut affine = Affine::default();
        let Some(shape) = filter.static_shape() else { return rewriter.keep(node).map(drop) };
        let bias = match constant_argument(node, "bias") {
            None if args.has("bias") => operand(rewriter, args, "bias")?,
            known => {
                affine.shift = known.map(Tensor::to_vec).transpose()?;
                affine.absorb(node, &self.readers, &self.channels(constant, shape[0], false));
                vector(rewriter.builder(), affine.shift.take())?.into()
            }
        };
        let mut image = node.sibling(args.operand("input")?);
        while let Some((inner, axis, before)) = inside_zeros(image) {
            (image, windows[axis].padding) = (inner, windows[axis].padding + before);
        }
        let geometry = Window::to_args(&windows);
        let input = rewriter.get(image.id())?;
        let input = rewriter.builder().cast(input, DType::F32)?;
        // That kernel skips the taps in the padding, where a weight that is not finite should give NaN.
        let is_depthwise = shape[..2] == [groups, 1]
            && groups > 1
            && windows.len() <= 2
            && is_finite_constant(node.sibling(args.operand("weight")?));
        if let Some(constant) = constant.filter(|_| is_depthwise) {
            let weight = rewriter.builder().constant("taps", taps_first(constant, affine.scale.take())?);
            return finish(rewriter, node, &affine, &DEPTHWISE, [args![input, weight, bias], geometry].concat());
        }
        // Terms run over the taps and then over the channels, which is their order in a channels-last image.
        let grouped = [&[groups, shape[0] / groups], &shape[1..]].concat();
        let rank = shape.len() + 1;
        let weight = match constant {
            Some(constant) => {
                let strides = &constant.layout().strides;
                let split = Strided {
                    strides: [&[strides[0] * grouped[1]], &strides[..]].concat(),
                    shape: grouped,
                    ..*constant.layout()
                };
                let columns = constant
                    .with_layout(split.permuted(&[0, 1].into_iter().chain(3..rank).chain([2]).collect::<Vec<_>>()))?;
                self.panels(rewriter.builder(), columns, affine.scale.take())?
            }
            None => {
                let weight = operand(rewriter, args, "weight")?;
                let matrices = [groups, shape[1..].iter().product(), grouped[1]];
                let builder = rewriter.builder();
                let split = builder.call("aten.view", args![weight, grouped])?;
                let ordered = builder.call(
                    "aten.permute",
                    args![split, [0].into_iter().chain(3..rank).chain([2, 1]).collect::<Vec<_>>()],
                )?;
                builder.call("aten.view", args![ordered, matrices])?
            }
        };
        finish(
            rewriter,
            node,
            &affine,
            &CONVOLUTION,
            [args![input, weight, constant.is_some(), bias], geometry].concat(),
        )
    }

    fn lookup(&self, rewriter: &mut Rewriter, node: NodeView<'_>, args: &Args<'_>, result: &TensorType) -> Result<()> {
        let table = self.weights.tied_table(node).filter(|table| self.weights.freedom(table) != Freedom::None);
        let Some(table) = table else { return rewriter.keep(node).map(drop) };
        let index = rewriter.arg(args.get("index"))?;
        let builder = rewriter.builder();
        let weight = builder.constant("packed", pack::packed(as_one_group(table)?, None)?);
        let rows = builder.call_as(&LOOKUP, args![weight, index, table.shape()[0]], result.clone().into(), Vec::new());
        rewriter.replace(node.id(), rows);
        Ok(())
    }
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

fn without_epilogue(args: Vec<Arg>) -> Vec<Arg> {
    [args, vec![Arg::None, Arg::List(Vec::new())]].concat()
}

/// Emits the fused op, with no epilogue yet, in place of the product and of what it absorbed.
fn finish(
    rewriter: &mut Rewriter,
    product: NodeView<'_>,
    affine: &Affine,
    op: &depute_ir::Op,
    args: Vec<Arg>,
) -> Result<()> {
    let last = product.sibling(affine.absorbed.last().copied().unwrap_or(product.id()));
    let Some(result) = last.tensor() else { return rewriter.keep(product).map(drop) };
    let fused = call_fused(rewriter.builder(), op, without_epilogue(args), result)?;
    affine.absorbed.iter().chain([&product.id()]).for_each(|old| rewriter.replace(*old, fused));
    Ok(())
}
