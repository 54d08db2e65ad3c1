//! Finds the masks that let each query see only some first keys, as with a cache that is partly filled.

use depute_ir::{Builder, DType, NodeId, NodeView, Result, args};

use crate::AttentionOp;

impl AttentionOp {
    /// How many keys each query sees, in i64, if that is all that its mask says.
    pub fn prefix_ends(&self, builder: &mut Builder) -> Result<Option<NodeId>> {
        let mask = self.mask.filter(|_| !self.is_causal);
        match mask.and_then(|mask| prefix_of(builder.node(mask), builder.node(self.key))) {
            Some(Prefix { bound, is_inclusive: true }) => after(builder, bound).map(Some),
            prefix => Ok(prefix.map(|prefix| prefix.bound)),
        }
    }
}

/// The next position, without overflow.
fn after(builder: &mut Builder, position: NodeId) -> Result<NodeId> {
    let bounded = builder.call("aten.clamp_max", args![position, i64::from(i32::MAX)])?;
    builder.call("aten.add.Tensor", args![bounded, 1])
}

/// The keys that come before a position, which each query has for itself.
struct Prefix {
    bound: NodeId,
    is_inclusive: bool,
}

/// The prefix, if the mask is `where(arange(keys) <= bound, 0, -inf)` or another spelling of that comparison.
fn prefix_of(mask: NodeView<'_>, keys: NodeView<'_>) -> Option<Prefix> {
    let choice = mask.args().filter(|_| mask.is("aten.where.Scalar"))?;
    if [choice.get("self").as_f64()?, choice.get("other").as_f64()?] != [0.0, f64::NEG_INFINITY] {
        return None;
    }
    let comparison = mask.inputs().next()?;
    let [left, right] = comparison.inputs().collect::<Vec<_>>()[..] else { return None };
    let (numbers, bound, is_inclusive) = match comparison.op()?.name() {
        "aten.le.Tensor" => (left, right, true),
        "aten.lt.Tensor" => (left, right, false),
        "aten.ge.Tensor" => (right, left, true),
        "aten.gt.Tensor" => (right, left, false),
        _ => return None,
    };
    let key_count = keys.tensor()?.shape.iter().nth_back(1)?.as_const()?;
    let numbers = numbers.node().as_constant().filter(|numbers| numbers.dtype() == DType::I64)?;
    let numbers_the_keys = numbers.shape().last() == Some(&(key_count as usize))
        && numbers.to_vec::<i64>().ok()?.into_iter().eq(0..key_count);
    let is_one_per_query = bound
        .tensor()
        .is_some_and(|bound| bound.dtype == DType::I64 && bound.shape.last().is_none_or(|length| *length == 1));
    (numbers_the_keys && is_one_per_query).then_some(Prefix { bound: bound.id(), is_inclusive })
}
