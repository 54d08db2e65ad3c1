//! Folds the constant scales and shifts that follow a product, such as a bias or a batch norm, into its weights.

use depute_ir::{Arg, DType, Graph, NodeId, NodeKind, NodeView, TensorType};

const BATCH_NORMS: [&str; 3] =
    ["aten.batch_norm", "aten._native_batch_norm_legit_no_training", "aten.native_batch_norm"];

/// Sums start from the shift, so a larger one would take the low bits of every term. It is added afterwards instead.
const LARGEST_SHIFT: f64 = 256.0;

/// For each node, the one node that reads it, if nothing else does. Unused getitems do not count.
pub fn only_readers(graph: &Graph) -> Vec<Option<NodeId>> {
    let mut counts = graph.use_counts();
    let mut readers = vec![None; graph.node_count()];
    for node in graph.nodes() {
        match node.kind {
            NodeKind::GetItem { tuple, .. } if counts[node.id().index()] == 0 => counts[tuple.index()] -= 1,
            _ => node.operands().iter().for_each(|operand| readers[operand.index()] = Some(node.id())),
        }
    }
    readers.into_iter().zip(counts).map(|(reader, count)| reader.filter(|_| count == 1)).collect()
}

/// `product * scale + shift` for each output channel, and the nodes that it stands for.
#[derive(Default)]
pub struct Affine {
    /// `None` stands for ones.
    pub scale: Option<Vec<f64>>,
    /// `None` stands for zeros.
    pub shift: Option<Vec<f64>>,
    /// In order. The last gives the result.
    pub absorbed: Vec<NodeId>,
}

/// What may be absorbed after a product.
pub struct Channels {
    /// How many there are.
    pub count: usize,
    /// Whether they are the last dim. Otherwise they are the second.
    pub are_last: bool,
    /// Whether a reshape that leaves them last may be absorbed.
    pub can_reshape: bool,
    /// Whether the weights may be scaled.
    pub can_scale: bool,
    /// Exact arithmetic takes the bias and no more, since folding a second constant into it skips a rounding.
    pub is_exact: bool,
}

impl Affine {
    /// Takes in the constant steps that follow `product`. `readers` are its graph's [`only_readers`].
    pub fn absorb(&mut self, product: NodeView<'_>, readers: &[Option<NodeId>], channels: &Channels) {
        let only_reader = |node: NodeView<'_>| readers[node.id().index()].map(|id| product.sibling(id));
        let mut current = product;
        while let Some(call) = only_reader(current) {
            let first_element =
                || only_reader(call).filter(|item| matches!(item.kind, NodeKind::GetItem { index: 0, .. }));
            let Some(value) = call.tensor().map(|_| call).or_else(first_element) else { return };
            let Some(step) = Affine::of_step(current, call, value, channels) else { return };
            if !self.append(&step, channels) {
                return;
            }
            self.absorbed.push(call.id());
            self.absorbed.extend((value.id() != call.id()).then_some(value.id()));
            current = value;
        }
    }

    /// What `call` does to `current` to give `value`, if that is affine.
    fn of_step(current: NodeView<'_>, call: NodeView<'_>, value: NodeView<'_>, channels: &Channels) -> Option<Affine> {
        let from = current.tensor()?;
        let to = value.tensor()?;
        let args = call.args()?;
        if call.is("aten.view") {
            let keeps_channels = channels.can_reshape && channels.are_last && from.shape.last() == to.shape.last();
            return keeps_channels.then(Affine::default);
        }
        if (from.dtype, to.dtype) != (DType::F32, DType::F32) || from.shape != to.shape {
            return None;
        }
        if BATCH_NORMS.iter().any(|op| call.is(op)) {
            let are_second = !channels.are_last || to.rank() == 2;
            let is_input = args.get("input").as_operand() == Some(current.id());
            return Affine::of_batch_norm(call, channels.count).filter(|_| are_second && is_input);
        }
        let other = args.get(if args.get("self").as_operand() == Some(current.id()) { "other" } else { "self" });
        let values = || per_channel(call, other, to, channels);
        if call.is("aten.add") && args.get("alpha").as_f64() == Some(1.0) {
            return Some(Affine { shift: Some(values()?), ..Affine::default() });
        }
        Some(Affine { scale: Some(call.is("aten.mul").then(values)??), ..Affine::default() })
    }

    fn of_batch_norm(call: NodeView<'_>, count: usize) -> Option<Affine> {
        let args = call.args().filter(|args| matches!(args.flag("training"), Ok(false)))?;
        let values = |name: &str, default: Option<f64>| match args.get(name).as_operand() {
            Some(id) => call.sibling(id).as_constant()?.to_vec::<f64>().ok().filter(|values| values.len() == count),
            None => Some(vec![default?; count]),
        };
        let mean = values("running_mean", None)?;
        let variance = values("running_var", None)?;
        let weight = values("weight", Some(1.0))?;
        let bias = values("bias", Some(0.0))?;
        let eps = args.float("eps").ok()?;
        let scale: Vec<f64> = (0..count).map(|at| weight[at] / (variance[at] + eps).sqrt()).collect();
        let shift = (0..count).map(|at| bias[at] - mean[at] * scale[at]).collect();
        Some(Affine { scale: Some(scale), shift: Some(shift), absorbed: Vec::new() })
    }

    /// Applies `step` after this, if that is allowed.
    fn append(&mut self, step: &Affine, channels: &Channels) -> bool {
        if step.scale.is_none() && step.shift.is_none() {
            return true;
        }
        let may_scale = step.scale.is_none() || channels.can_scale && !channels.is_exact;
        let may_shift = !channels.is_exact || self.shift.is_none();
        let is_finite = step.scale.iter().chain(&step.shift).flatten().all(|value| value.is_finite());
        let at = |values: &Option<Vec<f64>>, channel: usize, neutral: f64| {
            values.as_ref().map_or(neutral, |all| all[channel])
        };
        let new_shift =
            |channel| at(&self.shift, channel, 0.0) * at(&step.scale, channel, 1.0) + at(&step.shift, channel, 0.0);
        let new_scale = |channel| at(&self.scale, channel, 1.0) * at(&step.scale, channel, 1.0);
        let shift =
            (self.shift.is_some() || step.shift.is_some()).then(|| (0..channels.count).map(new_shift).collect());
        let scale =
            (self.scale.is_some() || step.scale.is_some()).then(|| (0..channels.count).map(new_scale).collect());
        let is_small = self.shift.iter().chain(&shift).flatten().all(|value| value.abs() <= LARGEST_SHIFT);
        let is_allowed = may_scale && may_shift && is_finite && is_small;
        if is_allowed {
            self.shift = shift;
            self.scale = scale;
        }
        is_allowed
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
