//! The ways in which a node can run on a mesh, from its op's axis map.

use depute_ir::ops::{AxisMap, Labels};
use depute_ir::{Arg, Builder, Dim, NodeId, NodeView, TensorType};
use depute_lower::Work;

use crate::Placement::{Partial, Replicated, Sharded};
use crate::{Mesh, Placement, Placements, Request, Result};

/// What a node needs its operands to be, and what it then gives.
#[derive(Clone, Debug, PartialEq)]
pub struct Strategy {
    /// What was picked along each mesh dim, so that a search can vary one at a time.
    pub picks: [usize; 3],
    pub operands: Vec<Placements>,
    pub result: Placements,
    pub seconds: f64,
}

/// Every placement that a leaf can be stored in.
pub fn of_leaf(shape: &[Dim], mesh: &Mesh) -> Vec<Strategy> {
    let placement = |pick: usize| pick.checked_sub(1).map_or(Replicated, |axis| Sharded(axis as u8));
    let all = mesh.combinations(1 + shape.len().min(8)).into_iter();
    let all = all.map(|picks| Strategy {
        picks,
        operands: Vec::new(),
        result: Placements(picks.map(placement)),
        seconds: 0.0,
    });
    all.filter(|strategy| mesh.allows(shape, strategy.result)).collect()
}

/// Along one mesh dim: the placement of each operand, and last that of the result. All replicated comes first.
fn options(map: &AxisMap, is_float: bool) -> Vec<Vec<Placement>> {
    let mut labels: Vec<usize> = map.operands.iter().chain([&map.result]).flatten().flatten().copied().collect();
    labels.sort();
    labels.dedup();
    let sharded =
        |labels: &Labels, label| labels.iter().position(|own| *own == Some(label)).map(|axis| Sharded(axis as u8));
    let cut = |label| {
        let result = sharded(&map.result, label).or(is_float.then_some(Partial))?;
        Some(map.operands.iter().map(|operand| sharded(operand, label).unwrap_or(Replicated)).chain([result]).collect())
    };
    let summed = |set: &Vec<usize>| {
        (0..map.operands.len())
            .map(|at| if set.contains(&at) { Partial } else { Replicated })
            .chain([Partial])
            .collect()
    };
    let partial = map.linear.iter().filter(|_| is_float).map(summed);
    [vec![Replicated; map.operands.len() + 1]]
        .into_iter()
        .chain(labels.into_iter().filter_map(cut))
        .chain(partial)
        .collect()
}

/// An op with no axis map has one strategy: every rank does all of it.
pub fn of_call(node: NodeView<'_>, request: &Request) -> Result<Vec<Strategy>> {
    let mesh = &request.mesh;
    let count = node.operands().len();
    let Some((map, result)) = node.axis_map().zip(node.val.tensors().first()) else {
        let seconds = request.profile.seconds(Work::of(node));
        return Ok(vec![Strategy {
            picks: [0; 3],
            operands: vec![Placements::default(); count],
            result: Placements::default(),
            seconds,
        }]);
    };
    let shapes: Vec<&[Dim]> =
        node.inputs().filter_map(NodeView::tensor).chain([result]).map(|tensor| &*tensor.shape).collect();
    let options = options(&map, result.dtype.is_float());
    let labels: Vec<&Labels> = map.operands.iter().chain([&map.result]).collect();
    // Dims of one label but of different sizes are cut at matching places only if all are cut evenly.
    let differs = |label: usize, size: &Dim| {
        labels
            .iter()
            .zip(&shapes)
            .any(|(own, shape)| own.iter().zip(*shape).any(|(own, other)| *own == Some(label) && other != size))
    };
    let mut strategies = Vec::new();
    for picks in mesh.combinations(options.len()) {
        let mut all: Vec<Placements> =
            (0..=count).map(|tensor| Placements(picks.map(|pick| options[pick][tensor]))).collect();
        let is_legal = (0..=count).all(|tensor| {
            let lines_up = |(axis, label): (usize, &Option<usize>)| {
                mesh.is_even(shapes[tensor], all[tensor], axis)
                    || label.is_none_or(|label| !differs(label, &shapes[tensor][axis]))
            };
            mesh.allows(shapes[tensor], all[tensor]) && labels[tensor].iter().enumerate().all(lines_up)
        });
        if is_legal {
            let mut strategy = Strategy { picks, result: all.pop().unwrap_or_default(), operands: all, seconds: 0.0 };
            let (scratch, call) = alone(node, &strategy, mesh)?;
            strategy.seconds = request.profile.seconds(Work::of(scratch.node(call)));
            strategies.push(strategy);
        }
    }
    Ok(strategies)
}

/// The call as the busiest rank does it, on stand-ins that have the local shape of every operand.
pub fn alone(node: NodeView<'_>, strategy: &Strategy, mesh: &Mesh) -> Result<(Builder, NodeId)> {
    let mut builder = Builder::new();
    let operands = node.inputs().filter_map(NodeView::tensor).zip(&strategy.operands);
    let operands = operands
        .map(|(tensor, placed)| {
            builder.input("operand", TensorType::new(tensor.dtype, mesh.local_shape(&tensor.shape, *placed, 0)))
        })
        .collect();
    local_call(&mut builder, node, strategy, operands, mesh, 0).map(|call| (builder, call))
}

/// Adds one rank's part of a call. Its `val` is inferred from the local `operands`.
pub fn local_call(
    builder: &mut Builder,
    node: NodeView<'_>,
    strategy: &Strategy,
    operands: Vec<NodeId>,
    mesh: &Mesh,
    rank: usize,
) -> Result<NodeId> {
    let call = node.as_call().ok_or_else(|| depute_ir::Error::Invalid("only a call has a strategy".into()))?;
    let mut operands = operands.into_iter();
    let mut args: Vec<Arg> =
        call.args.iter().map(|arg| arg.map_operands(&mut |old| operands.next().unwrap_or(old))).collect();
    if strategy.picks == [0; 3] {
        return Ok(builder.call_as(&call.op, args, node.val.clone(), call.defines.clone()));
    }
    if let Some(result) = node.tensor().filter(|_| node.is("aten.view.default") || node.is("aten.expand")) {
        args[1] = mesh.local_shape(&result.shape, strategy.result, rank).into();
    }
    Ok(builder.call_op(&call.op, args).map_err(|error| error.at(node))?)
}
