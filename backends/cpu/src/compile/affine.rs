//! Folds the constant scales and shifts that follow a product, such as a bias or a batch norm, into its weights.

use depute_ir::{Arg, DType, Graph, NodeId, NodeView, TensorType};

use crate::options::Arithmetic;

/// Sums start from the shift, so a larger one would take the low bits of every term. It is added afterwards instead.
const LARGEST_SHIFT: f64 = 256.0;

/// For each node, the one call that reads it, if nothing else does.
pub fn only_readers(graph: &Graph) -> Vec<Option<NodeId>> {
    let counts = graph.use_counts();
    let mut readers = vec![None; graph.node_count()];
    for node in graph.nodes() {
        node.operands()
            .iter()
            .filter(|operand| counts[operand.index()] == 1)
            .for_each(|operand| readers[operand.index()] = Some(node.id()));
    }
    readers
}

/// `product * scale + shift` for each output channel, and the nodes that it stands for.
#[derive(Default)]
pub struct Affine {
    pub scale: Option<Vec<f64>>,
    pub shift: Option<Vec<f64>>,
    /// In order. The last gives the result.
    pub absorbed: Vec<NodeId>,
}

/// What may be absorbed after a product.
pub struct Channels {
    pub count: usize,
    /// Whether they are the last dim, so that a reshape of the others changes nothing. Otherwise they are the second.
    pub are_last: bool,
    pub can_scale: bool,
    /// Exact arithmetic takes the bias and no more, since folding a second constant into it skips a rounding.
    pub arithmetic: Arithmetic,
}

impl Affine {
    pub fn absorb(&mut self, product: NodeView<'_>, readers: &[Option<NodeId>], channels: &Channels) {
        let mut current = product;
        while let Some(next) = readers[current.id().index()].map(|id| product.sibling(id))
            && self.step(current, next, channels).is_some()
        {
            self.absorbed.push(next.id());
            current = next;
        }
    }

    fn step(&mut self, current: NodeView<'_>, next: NodeView<'_>, channels: &Channels) -> Option<()> {
        let from = current.tensor()?;
        let to = next.tensor()?;
        let args = next.args()?;
        if next.is("aten.view") {
            return (channels.are_last && from.shape.last() == to.shape.last()).then_some(());
        }
        let is_fast = channels.arithmetic == Arithmetic::Fast;
        let adds = next.is("aten.add") && args.get("alpha").as_f64() == Some(1.0) && (is_fast || self.shift.is_none());
        let multiplies = next.is("aten.mul") && channels.can_scale && is_fast;
        if !(adds || multiplies) || (from.dtype, to.dtype) != (DType::F32, DType::F32) || from.shape != to.shape {
            return None;
        }
        let other = args.get(if args.get("self").as_operand() == Some(current.id()) { "other" } else { "self" });
        let values =
            per_channel(next, other, to, channels).filter(|values| values.iter().all(|value| value.is_finite()))?;
        let combined = |own: &Option<Vec<f64>>, neutral: f64| -> Vec<f64> {
            let old = |channel: usize| own.as_ref().map_or(neutral, |own| own[channel]);
            let new = |(channel, value): (usize, &f64)| if adds { old(channel) + value } else { old(channel) * value };
            values.iter().enumerate().map(new).collect()
        };
        let shift = (adds || self.shift.is_some()).then(|| combined(&self.shift, 0.0));
        let is_small = |shift: &Option<Vec<f64>>| shift.iter().flatten().all(|value| value.abs() <= LARGEST_SHIFT);
        if !is_small(&self.shift) || !is_small(&shift) {
            return None;
        }
        self.shift = shift;
        if multiplies {
            self.scale = Some(combined(&self.scale, 1.0));
        }
        Some(())
    }
}

/// The value for each channel of a number, or of a constant that varies along the channels alone.
pub fn per_channel(user: NodeView<'_>, arg: &Arg, result: &TensorType, channels: &Channels) -> Option<Vec<f64>> {
    let Some(operand) = arg.as_operand() else { return Some(vec![arg.as_f64()?; channels.count]) };
    let constant = user.sibling(operand).node().as_constant()?;
    let from_end = if channels.are_last { 0 } else { result.rank() - 2 };
    match constant.layout().numel() {
        1 => Some(vec![*constant.to_vec().ok()?.first()?; channels.count]),
        count if count == channels.count && constant.shape().iter().rev().nth(from_end) == Some(&count) => {
            constant.to_vec().ok()
        }
        _ => None,
    }
}
