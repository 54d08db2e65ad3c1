//! Which dims of a call go together, as in `mk,kn->mn`. That says how the call can be done in independent parts.
//!
//! These are the rules. An op names its own in its entry in the table.

use super::Args;
use crate::ops::formula::{Binary, Step, Unary};
use crate::{Dim, NodeView, Result};

/// A label for each dim of a tensor. A dim with none is always needed whole.
pub type Labels = Vec<Option<usize>>;

/// Cutting every dim of one label into the same number of parts cuts the call. An operand that lacks the label is
/// needed whole by each part. If the result lacks it, the parts' results have to be added up.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct AxisMap {
    /// In the order of [`Node::operands`](crate::Node::operands).
    pub operands: Vec<Labels>,
    /// Of every result.
    pub result: Labels,
    /// Sets of operands in which the call is linear: if those are sums of parts, so is its result.
    pub linear: Vec<Vec<usize>>,
}

impl NodeView<'_> {
    /// `None` for an op that can only be done whole. A composite op has one only if expanding it would hide one.
    #[doc(hidden)]
    pub fn axis_map(self) -> Option<AxisMap> {
        let args = self.args()?;
        let result = &self.val.tensors().first()?.shape;
        let operands: Vec<&[Dim]> = self.inputs().map(|input| Some(&*input.tensor()?.shape)).collect::<Option<_>>()?;
        let rule = args.op().0.axis_rule?;
        let map = rule(&CallShapes { args, operands: &operands, result }).ok()??;
        (map.operands.len() == operands.len()).then_some(map)
    }
}

/// Gives a call's axis map, or `None` if this call can only be done whole.
pub(super) type AxisRule = fn(&CallShapes<'_>) -> Result<Option<AxisMap>>;

/// A call, with the shapes of its operands and of its first result.
pub(super) struct CallShapes<'a> {
    args: Args<'a>,
    operands: &'a [&'a [Dim]],
    result: &'a [Dim],
}

fn labelled(labels: impl IntoIterator<Item = usize>) -> Labels {
    labels.into_iter().map(Some).collect()
}

pub(super) fn pointwise(call: &CallShapes<'_>) -> Result<Option<AxisMap>> {
    Ok(Some(AxisMap { linear: call.linear_operands()?, ..call.all_but(&[]) }))
}

pub(super) fn broadcast(call: &CallShapes<'_>) -> Result<Option<AxisMap>> {
    Ok(Some(AxisMap { linear: call.all_operands(), ..call.all_but(&[]) }))
}

/// Among dims that merge or split, only the outermost can be cut.
pub(super) fn reshape(call: &CallShapes<'_>) -> Result<Option<AxisMap>> {
    let from = call.first();
    let to = call.result;
    let mut operand = vec![None; from.len()];
    let mut result = vec![None; to.len()];
    for axis in (0..from.len()).filter(|axis| from[*axis] != 1) {
        let starts_alike =
            |other: &usize| to[*other] != 1 && Dim::product(&to[..*other]) == Dim::product(&from[..axis]);
        if let Some(other) = (0..to.len()).find(starts_alike) {
            operand[axis] = Some(axis);
            result[other] = Some(axis);
        }
    }
    Ok(Some(AxisMap { operands: vec![operand], result, linear: call.all_operands() }))
}

pub(super) fn permutation(call: &CallShapes<'_>) -> Result<Option<AxisMap>> {
    let rank = call.rank();
    let order = call.args.ints("dims")?.into_iter().map(|axis| axis.rem_euclid(rank.max(1) as i64) as usize);
    Ok(Some(AxisMap { operands: vec![labelled(0..rank)], result: labelled(order), linear: call.all_operands() }))
}

/// An op that moves elements along its `dim`, and computes nothing.
pub(super) fn moves_along_dim(call: &CallShapes<'_>) -> Result<Option<AxisMap>> {
    let dim = call.args.axis("dim", call.rank())?;
    Ok(Some(AxisMap { linear: call.all_operands(), ..call.all_but(&[dim]) }))
}

/// An op whose every result depends on all the elements along its `dim`.
pub(super) fn mixes_along_dim(call: &CallShapes<'_>) -> Result<Option<AxisMap>> {
    let dim = call.args.axis("dim", call.rank())?;
    Ok(Some(call.all_but(&[dim])))
}

pub(super) fn layer_norm(call: &CallShapes<'_>) -> Result<Option<AxisMap>> {
    Ok(Some(call.all_but_last(call.args.list("normalized_shape").len())))
}

/// A pool over the last `count` dims, which are two or three.
pub(super) fn pool(count: usize) -> AxisRule {
    if count == 2 { |call| Ok(Some(call.all_but_last(2))) } else { |call| Ok(Some(call.all_but_last(3))) }
}

pub(super) fn matmul(call: &CallShapes<'_>) -> Result<Option<AxisMap>> {
    let rank = call.rank();
    let rows = rank - 2;
    let columns = rank - 1;
    let depth = rank;
    let batched = |matrix: [usize; 2]| labelled((0..rows).chain(matrix));
    let operands = vec![batched([rows, depth]), batched([depth, columns])];
    Ok(Some(AxisMap { operands, result: labelled(0..rank), linear: vec![vec![0], vec![1]] }))
}

/// Only a plain sum can be cut along the dims that it reduces.
pub(super) fn reduction(call: &CallShapes<'_>) -> Result<Option<AxisMap>> {
    let args = &call.args;
    let rank = call.first().len();
    let reduced = args.reduced_axes("dim", rank)?;
    let keeps_dims = args.flag("keepdim")?;
    let adds = args.op().is("aten.sum") && !args.has("dtype");
    let is_kept = |axis: &usize| !reduced.contains(axis);
    let result = (0..rank).filter(|axis| keeps_dims || is_kept(axis)).map(|axis| Some(axis).filter(is_kept));
    let operand = (0..rank).map(|axis| Some(axis).filter(|axis| adds || is_kept(axis)));
    let linear = if adds { call.all_operands() } else { Vec::new() };
    Ok(Some(AxisMap { operands: vec![operand.collect()], result: result.collect(), linear }))
}

pub(super) fn lookup(call: &CallShapes<'_>) -> Result<Option<AxisMap>> {
    let rank = call.rank();
    if rank == 0 {
        return Ok(None);
    }
    let axis = call.args.axis("dim", rank)?;
    let mut table = labelled(0..rank);
    table[axis] = None;
    let indices = vec![Some(axis); call.operands[1].len()];
    Ok(Some(AxisMap { operands: vec![table, indices], result: labelled(0..rank), linear: vec![vec![0]] }))
}

/// Keys may have fewer heads than queries, and share their label all the same.
pub(super) fn attention(call: &CallShapes<'_>) -> Result<Option<AxisMap>> {
    let rank = call.rank();
    if rank <= 2 || call.operands[..3].iter().any(|shape| shape.len() != rank) {
        return Ok(None);
    }
    let mut map = call.all_but_last(if call.args.flag("is_causal")? { 2 } else { 1 });
    for keys_or_values in &mut map.operands[1..3] {
        keys_or_values[rank - 2] = None;
    }
    Ok(Some(map))
}

pub(super) fn convolution(call: &CallShapes<'_>) -> Result<Option<AxisMap>> {
    // With groups, or transposed, the weight's dims mean other things.
    let is_plain = call.args.int("groups")? == 1 && !call.args.flag("transposed")?;
    let batch = Some(0);
    let outputs = is_plain.then_some(1);
    let leading = |labels: &[Option<usize>], rank| (0..rank).map(|axis| labels.get(axis).copied().flatten()).collect();
    let operands = call.operands.iter().zip([batch, outputs, outputs]);
    let operands = operands.map(|(shape, label)| leading(&[label], shape.len())).collect();
    Ok(Some(AxisMap { operands, result: leading(&[batch, outputs], call.rank()), linear: Vec::new() }))
}

impl CallShapes<'_> {
    fn rank(&self) -> usize {
        self.result.len()
    }

    fn first(&self) -> &[Dim] {
        self.operands.first().copied().unwrap_or_default()
    }

    /// For a call that is linear in all its operands together.
    fn all_operands(&self) -> Vec<Vec<usize>> {
        vec![(0..self.operands.len()).collect()]
    }

    /// Each operand's dims take the result's labels from the end, but for those that are broadcast.
    fn aligned(&self, result: &Labels) -> Vec<Labels> {
        let label = |size: &Dim, from_end: usize| {
            let axis = self.result.len().checked_sub(from_end)?;
            result[axis].filter(|_| *size != 1 || self.result[axis] == 1)
        };
        self.operands
            .iter()
            .map(|shape| shape.iter().enumerate().map(|(axis, size)| label(size, shape.len() - axis)).collect())
            .collect()
    }

    /// Every dim of the result can be cut, except those that are needed `whole`.
    fn all_but(&self, whole: &[usize]) -> AxisMap {
        let result = (0..self.rank()).map(|axis| Some(axis).filter(|axis| !whole.contains(axis))).collect();
        AxisMap { operands: self.aligned(&result), result, linear: Vec::new() }
    }

    fn all_but_last(&self, count: usize) -> AxisMap {
        self.all_but(&Vec::from_iter(self.rank().saturating_sub(count)..self.rank()))
    }

    /// Follows the formula, to see whether it is linear in each operand alone or in all together.
    fn linear_operands(&self) -> Result<Vec<Vec<usize>>> {
        let Some(formula) =
            self.args.formula()?.filter(|formula| formula.result.is_float() && formula.compute.is_float())
        else {
            return Ok(Vec::new());
        };
        let nodes = self.args.operands();
        let is_linear = |set: &Vec<usize>| {
            // The degree of each step in the set, if it is 0 or exactly 1.
            let mut degrees: Vec<Option<u8>> = Vec::new();
            for step in &formula.steps {
                degrees.push(match *step {
                    Step::Operand(operand) => {
                        Some(u8::from(set.iter().any(|at| nodes[*at] == formula.operands[operand])))
                    }
                    Step::Unary(Unary::Neg, x) | Step::Narrow(x) => degrees[x],
                    Step::Binary(Binary::Add | Binary::Sub, a, b) => degrees[a].filter(|_| degrees[a] == degrees[b]),
                    Step::Binary(Binary::Mul, a, b) => {
                        degrees[a].zip(degrees[b]).map(|(a, b)| a + b).filter(|sum| *sum <= 1)
                    }
                    Step::Binary(Binary::Div, a, b) => degrees[a].filter(|_| degrees[b] == Some(0)),
                    Step::Unary(_, x) => degrees[x].filter(|degree| *degree == 0),
                    Step::Binary(_, a, b) => (degrees[a] == Some(0) && degrees[b] == Some(0)).then_some(0),
                    Step::Select(..) => None,
                    _ => Some(0),
                });
            }
            degrees.last() == Some(&Some(1))
        };
        let mut sets: Vec<Vec<usize>> = (0..nodes.len()).map(|at| vec![at]).collect();
        sets.retain(|set| nodes.iter().filter(|node| **node == nodes[set[0]]).count() == 1);
        sets.extend((nodes.len() > 1).then(|| (0..nodes.len()).collect()));
        Ok(sets.into_iter().filter(is_linear).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Program;

    /// The map of the last node, as in `ab,bc->ac`, with `_` for a dim that is needed whole.
    fn map_of(text: &str) -> Option<String> {
        let program: Program = format!("{text}  return (%y)").parse().unwrap();
        let map = program.graph().nodes().next_back()?.axis_map()?;
        let letter = |label: &Option<usize>| label.map_or('_', |label| (b'a' + label as u8) as char);
        let letters = |labels: &Labels| labels.iter().map(letter).collect::<String>();
        Some(format!("{}->{}", map.operands.iter().map(letters).collect::<Vec<_>>().join(","), letters(&map.result)))
    }

    #[test]
    fn each_op_has_the_rule_of_its_entry() {
        let of = |call: &str| map_of(&format!("%x = input : f32[4, 6]  %w = input : f32[6, 6]  %y = aten.{call}"));
        assert_eq!(of("mm.default(%x, %w)").unwrap(), "ac,cb->ab");
        assert_eq!(of("sin.default(%x)").unwrap(), "ab->ab");
        assert_eq!(of("permute.default(%x, [1, 0])").unwrap(), "ab->ba");
        assert_eq!(of("view.default(%x, [4, 2, 3])").unwrap(), "ab->ab_");
        assert_eq!(of("sum.dim_IntList(%x, [1])").unwrap(), "ab->a");
        assert_eq!(of("amax.default(%x, [1])").unwrap(), "a_->a");
        assert_eq!(of("_softmax.default(%x, 0, False)").unwrap(), "_b->_b");
        assert_eq!(of("flip.default(%x, [0])"), None);
    }
}
