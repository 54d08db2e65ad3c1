//! Which dims of a call go together, as in `mk,kn->mn`. That says how the call can be done in independent parts.

use super::{Args, Kind};
use crate::formula::{Binary, Step, Unary};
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
        Rules { args, operands: &operands, result }.map().ok()?.filter(|map| map.operands.len() == operands.len())
    }
}

struct Rules<'a> {
    args: Args<'a>,
    operands: &'a [&'a [Dim]],
    result: &'a [Dim],
}

fn labelled(labels: impl IntoIterator<Item = usize>) -> Labels {
    labels.into_iter().map(Some).collect()
}

impl Rules<'_> {
    fn map(&self) -> Result<Option<AxisMap>> {
        let args = &self.args;
        let rank = self.result.len();
        let first = self.operands.first().copied().unwrap_or_default();
        let own = || labelled(0..rank);
        let all_at_once = vec![(0..self.operands.len()).collect()];
        let (operands, result, linear) = match args.op().family() {
            _ if args.op().kind() == Kind::Pointwise => (self.aligned(&own()), own(), self.linear_operands()?),
            "aten.expand" => (self.aligned(&own()), own(), all_at_once),
            "aten.view" if args.op().kind() == Kind::View => return Ok(Some(self.reshape(first))),
            "aten.permute" => {
                let order = args.ints("dims")?.into_iter().map(|axis| axis.rem_euclid(rank.max(1) as i64) as usize);
                (vec![own()], labelled(order), all_at_once)
            }
            "aten.slice" | "aten.cat" | "aten.slice_scatter" => self.except(&[args.axis("dim", rank)?], all_at_once),
            "aten._softmax" | "aten._log_softmax" | "aten.cumsum" | "aten.cumprod" | "aten.sort" | "aten.topk" => {
                self.except(&[args.axis("dim", rank)?], Vec::new())
            }
            "aten.native_layer_norm" => {
                self.except(&Vec::from_iter(rank.saturating_sub(args.list("normalized_shape").len())..rank), Vec::new())
            }
            "aten.mm" | "aten.bmm" => {
                let side = |matrix: [usize; 2]| labelled((0..rank - 2).chain(matrix));
                (vec![side([rank - 2, rank]), side([rank, rank - 1])], own(), vec![vec![0], vec![1]])
            }
            "aten.sum" | "aten.amax" | "aten.amin" | "aten.argmax" | "aten.argmin" => {
                let reduced = args.reduced_axes("dim", first.len())?;
                let keeps = args.flag("keepdim")?;
                let adds = args.op().is("aten.sum") && !args.has("dtype");
                let kept = |axis: &usize| !reduced.contains(axis);
                let result = (0..first.len()).filter(|axis| keeps || kept(axis)).map(|axis| Some(axis).filter(kept));
                let operand = (0..first.len()).map(|axis| Some(axis).filter(|axis| adds || kept(axis)));
                (vec![operand.collect()], result.collect(), if adds { all_at_once } else { Vec::new() })
            }
            "aten.index_select" if rank > 0 => {
                let axis = args.axis("dim", rank)?;
                let mut table = own();
                table[axis] = None;
                (vec![table, vec![Some(axis); self.operands[1].len()]], own(), vec![vec![0]])
            }
            "aten.scaled_dot_product_attention"
                if rank > 2 && self.operands[..3].iter().all(|own| own.len() == rank) =>
            {
                self.attention()?
            }
            "aten.convolution" => {
                // With groups, or transposed, the weight's dims mean other things.
                let outputs = Some(1).filter(|_| {
                    args.int("groups").is_ok_and(|groups| groups == 1) && !args.flag("transposed").unwrap_or(true)
                });
                let padded = |labels: &[Option<usize>], rank| {
                    (0..rank).map(|axis| labels.get(axis).copied().flatten()).collect()
                };
                let operands = self
                    .operands
                    .iter()
                    .zip([Some(0), outputs, outputs])
                    .map(|(own, label)| padded(&[label], own.len()));
                (operands.collect(), padded(&[Some(0), outputs], rank), Vec::new())
            }
            "aten.max_pool2d_with_indices" | "aten.avg_pool2d" | "aten._adaptive_avg_pool2d" => {
                self.except(&[rank - 2, rank - 1], Vec::new())
            }
            _ => return Ok(None),
        };
        Ok(Some(AxisMap { operands, result, linear }))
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

    fn except(&self, whole: &[usize], linear: Vec<Vec<usize>>) -> (Vec<Labels>, Labels, Vec<Vec<usize>>) {
        let result = (0..self.result.len()).map(|axis| Some(axis).filter(|axis| !whole.contains(axis))).collect();
        (self.aligned(&result), result, linear)
    }

    /// Among dims that merge or split, only the outermost can be cut.
    fn reshape(&self, from: &[Dim]) -> AxisMap {
        let mut map = AxisMap {
            operands: vec![vec![None; from.len()]],
            result: vec![None; self.result.len()],
            linear: vec![vec![0]],
        };
        for axis in (0..from.len()).filter(|axis| from[*axis] != 1) {
            let starts_alike = |other: &usize| {
                self.result[*other] != 1 && Dim::product(&self.result[..*other]) == Dim::product(&from[..axis])
            };
            if let Some(other) = (0..self.result.len()).find(starts_alike) {
                (map.operands[0][axis], map.result[other]) = (Some(axis), Some(axis));
            }
        }
        map
    }

    /// Keys may have fewer heads than queries, and share their label all the same.
    fn attention(&self) -> Result<(Vec<Labels>, Labels, Vec<Vec<usize>>)> {
        let rank = self.result.len();
        let is_causal = self.args.flag("is_causal")?;
        let (mut operands, result, linear) =
            self.except(&[rank - 1, if is_causal { rank - 2 } else { rank - 1 }], Vec::new());
        operands[1..3].iter_mut().for_each(|keys| keys[rank - 2] = None);
        Ok((operands, result, linear))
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
