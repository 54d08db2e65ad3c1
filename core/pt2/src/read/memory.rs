//! Calls whose meaning depends on how PyTorch had laid their operand out in memory, which the archive records.

use std::cmp::Reverse;

use depute_ir::{Arg, Dim, Invocation, Layout, NodeId, args};

use super::scope::{Reader, Scope};
use crate::Result;
use crate::error::unsupported;
use crate::schema::{Argument, Node};

/// Ops that give a view when the strides allow one, and a copy otherwise.
const RESHAPES: [&str; 4] = ["aten.reshape", "aten.reshape_as", "aten.flatten", "aten.ravel"];
/// Ops that give their operand itself when there is nothing to convert.
const CONVERSIONS: [&str; 3] = ["aten.to", "aten.contiguous", "aten.type_as"];

type NamedArgs<'a> = Vec<(&'a str, Arg)>;

/// The dims from the one with the largest stride to the one with the smallest, if that order leaves no gap or repeat.
fn dense_order(layout: &Layout) -> Option<Vec<usize>> {
    let mut axes: Vec<usize> = (0..layout.shape.len()).collect();
    if !layout.is_contiguous() {
        axes.sort_by_key(|axis| Reverse(layout.strides[*axis].typical()));
    }
    is_dense_in(layout, &axes).then_some(axes)
}

fn is_dense_in(layout: &Layout, axes: &[usize]) -> bool {
    let pick = |values: &[Dim]| axes.iter().map(|axis| values[*axis].clone()).collect();
    Layout { shape: pick(&layout.shape), strides: pick(&layout.strides), offset: 0.into() }.is_contiguous()
}

fn argument<'a>(args: &'a mut NamedArgs<'_>, wanted: &str) -> Option<&'a mut Arg> {
    args.iter_mut().find(|(name, _)| *name == wanted).map(|(_, arg)| arg)
}

impl Reader<'_> {
    fn layout_of(&mut self, scope: &Scope<'_>, argument: Option<&Argument>) -> Option<Layout> {
        self.symbols.layout(scope.meta(argument?.name()?).ok()?)
    }

    fn first_operand_layout(&mut self, scope: &Scope<'_>, node: &Node) -> Option<Layout> {
        self.layout_of(scope, node.inputs.first().map(|input| &input.arg))
    }

    /// Whether an op that may give a view made a copy, which its recorded strides tell.
    pub fn copied(&mut self, scope: &Scope<'_>, node: &Node, target: &str) -> bool {
        let family = target.rsplit_once('.').map_or(target, |(family, _)| family);
        if !RESHAPES.contains(&family) && !CONVERSIONS.contains(&family) {
            return false;
        }
        let meta = |argument: Option<&Argument>| scope.meta(argument?.name()?).ok();
        let Some(from) = meta(node.inputs.first().map(|input| &input.arg)) else {
            return true;
        };
        let Some(to) = meta(node.outputs.first()) else {
            return true;
        };
        let Some(source) = self.symbols.layout(from) else { return true };
        let Some(result) = self.symbols.layout(to) else { return true };
        if RESHAPES.contains(&family) {
            return source.reshaped(&result.shape).is_none() || family == "aten.ravel" && !source.is_contiguous();
        }
        let forced =
            node.inputs.iter().any(|input| input.name == "copy" && matches!(input.arg, Argument::AsBool(true)));
        forced || from.dtype != to.dtype || from.device != to.device || source.strides != result.strides
    }

    /// The `as_strided` ops count in the memory of their operand's base. This gives the call that memory as its
    /// operand, and an offset within it. The result is the old operand's layout over the new one.
    pub fn index_memory(&mut self, scope: &Scope<'_>, node: &Node, args: &mut NamedArgs<'_>) -> Result<Layout> {
        let refusal = || unsupported!("`as_strided` on a tensor with gaps or repeats in its memory is not supported");
        let mut layout = self.first_operand_layout(scope, node).ok_or_else(refusal)?;
        let operand = args.first().and_then(|(_, arg)| arg.as_operand()).ok_or_else(refusal)?;
        let base = self.graph.base_of(operand);
        let is_alike = self.dtype_of(base)? == self.dtype_of(operand)?;
        let base_layout = scope.meta_of(base).filter(|_| is_alike).and_then(|meta| self.symbols.layout(meta));
        let candidates = base_layout.map(|whole| (base, whole)).into_iter().chain([(operand, layout.clone())]);
        let mut dense = candidates.filter_map(|(memory, whole)| Some((memory, dense_order(&whole)?, whole.offset)));
        let (memory, order, start) = dense.next().ok_or_else(refusal)?;

        args[0].1 = if order.is_sorted() {
            memory
        } else {
            self.view("aten.permute.default", &["dims"], memory, args![order])?
        }
        .into();
        layout.offset = &layout.offset - &start;
        match argument(args, "storage_offset") {
            Some(Arg::Int(offset)) => *offset = &*offset - &start,
            Some(offset) => *offset = Arg::from(&layout.offset),
            None => args.push(("storage_offset", Arg::from(&layout.offset))),
        }
        Ok(layout)
    }

    /// Takes `layout` from a variable that is contiguous memory.
    pub fn strided_view(&mut self, memory: NodeId, layout: Layout) -> Result<NodeId> {
        let geometry = args![layout.shape, layout.strides, layout.offset];
        self.view("aten.as_strided.default", &["size", "stride", "storage_offset"], memory, geometry)
    }

    fn view(&mut self, target: &str, names: &[&str], operand: NodeId, args: Vec<Arg>) -> Result<NodeId> {
        let named = [("self", operand.into())].into_iter().chain(names.iter().copied().zip(args)).collect();
        Ok(self.graph.call(Invocation::new(target, named))?[0])
    }

    /// PyTorch's kernel for nearest resizing of channels-last images ignores a scale that leaves a size as it is or
    /// doubles it. A scale of exactly 1 or 2 says the same in any layout.
    pub fn settle_nearest_scales(&mut self, scope: &Scope<'_>, node: &Node, args: &mut NamedArgs<'_>) {
        let Some(source) = self.first_operand_layout(scope, node).filter(|source| source.shape.len() > 3) else {
            return;
        };
        let channels_last: Vec<usize> = [0].into_iter().chain(2..source.shape.len()).chain([1]).collect();
        if !is_dense_in(&source, &channels_last) || source.shape[1].surely_at_most(3) {
            return;
        }
        let Some(Arg::List(scales)) = argument(args, "scale_factors") else { return };
        for (scale, size) in scales.iter_mut().zip(&source.shape[2..]) {
            let Some((factor, size)) = scale.as_f64().zip(size.as_const()) else { continue };
            let ratio = (size as f64 * factor).floor() / size as f64;
            if ratio == 1.0 || ratio == 2.0 {
                *scale = ratio.into();
            }
        }
    }
}
