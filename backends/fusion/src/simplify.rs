use std::fmt::Write;

use depute_ir::ops::Kind;
use depute_ir::{
    Arg, Buffer, Graph, NodeId, NodeKind, NodeView, Result, Rewriter, Sizes, Storage, Strided, Tensor, TensorMut, args,
    passes, rewrite,
};
use hashbrown::HashMap;

/// A folded result may be this much larger than its operands. A larger one is cheaper to compute than to store.
const MOST_GROWTH: usize = 4 << 20;

/// Folding an update copies the whole tensor, so of a longer chain of them the rest is left to run in place.
const MOST_FOLDED_UPDATES: usize = 32;

/// Computes what depends on constants alone, merges views of views, and keeps one of several equal calls.
///
/// A view of a constant becomes a strided constant, with no copy. Composite ops are left as they are, and a quantized
/// weight never becomes floats.
pub fn simplify(graph: &Graph) -> Result<Graph> {
    let mut earlier = HashMap::<String, NodeId>::new();
    let mut folded = HashMap::<NodeId, Vec<Tensor>>::new();
    let updates_behind = count_updates(graph);
    let simplified = rewrite(graph, |rewriter, node| {
        if let NodeKind::GetItem { tuple, index } = node.kind
            && let Some(elements) = folded.get(&rewriter.get(tuple)?)
        {
            let constant = rewriter.builder().constant(&node.name, elements[index].clone());
            rewriter.replace(node.id(), constant);
            return Ok(());
        }
        let copy = rewriter.keep(node)?;
        let mut new = shorten(rewriter, copy)?;
        if let Some(key) = key_of(rewriter.builder().node(new)) {
            new = match earlier.get(&key) {
                Some(equal) => *equal,
                None if updates_behind[node.id().index()] > MOST_FOLDED_UPDATES => *earlier.entry(key).or_insert(new),
                None => *earlier.entry(key).or_insert(fold(rewriter, new, &mut folded)),
            };
        }
        rewriter.replace(node.id(), new);
        Ok::<_, depute_ir::Error>(())
    })?;
    Ok(passes::remove_dead_nodes(simplified))
}

/// For each node, the number of updates on the way back through first operands.
fn count_updates(graph: &Graph) -> Vec<usize> {
    let mut counts: Vec<usize> = Vec::with_capacity(graph.node_count());
    for node in graph.nodes() {
        let before = node.operands().first().map_or(0, |first| counts[first.index()]);
        counts.push(before + usize::from(node.op().is_some_and(|op| op.is_update())));
    }
    counts
}

/// Skips a view that changes nothing, and a reshape that another one follows.
fn shorten(rewriter: &mut Rewriter, id: NodeId) -> Result<NodeId> {
    let builder = rewriter.builder();
    let node = builder.node(id);
    let Some(operand) = node.inputs().next() else { return Ok(id) };
    let Some(result) = node.tensor().cloned() else { return Ok(id) };
    let is_reshape = node.is("aten.view");
    let source =
        if is_reshape && operand.is("aten.view") { operand.inputs().next().unwrap_or(operand) } else { operand };
    let keeps_order = is_reshape || ["aten.expand", "aten.slice", "aten._to_copy"].iter().any(|op| node.is(op));
    match source.tensor() {
        Some(same) if keeps_order && (same.dtype, &same.shape) == (result.dtype, &result.shape) => Ok(source.id()),
        _ if source.id() != operand.id() => builder.call("aten.view", args![source.id(), &result.shape[..]]),
        _ => Ok(id),
    }
}

/// Equal for calls that give the same value.
fn key_of(node: NodeView<'_>) -> Option<String> {
    if let NodeKind::GetItem { tuple, index } = node.kind {
        return Some(format!("%{}[{index}]", tuple.index()));
    }
    let call = node
        .as_call()
        .filter(|call| call.defines.is_empty() && !matches!(call.op.kind(), Kind::Opaque | Kind::Control))?;
    let mut key = String::with_capacity(96);
    key.push_str(call.op.name());
    call.args.iter().try_for_each(|arg| write_arg(&mut key, arg)).ok()?;
    Some(key)
}

fn write_arg(key: &mut String, arg: &Arg) -> std::fmt::Result {
    match arg {
        Arg::Value(id) => write!(key, " %{}", id.index()),
        Arg::Int(dim) => write!(key, " {dim},"),
        Arg::List(items) => {
            write!(key, " [{}", items.len()).and_then(|()| items.iter().try_for_each(|item| write_arg(key, item)))
        }
        other => write!(key, " {other:?}"),
    }
}

/// The constant that the call comes to, or else the call. The elements of a folded tuple go into `tuples`.
fn fold(rewriter: &mut Rewriter, id: NodeId, tuples: &mut HashMap<NodeId, Vec<Tensor>>) -> NodeId {
    let node = rewriter.builder().node(id);
    match (evaluate(node), node.tensor().is_some(), node.name.clone()) {
        (Some(mut results), true, name) => rewriter.builder().constant(&name, results.remove(0)),
        (results, ..) => {
            tuples.extend(results.map(|results| (id, results)));
            id
        }
    }
}

/// Whether the call makes a wider tensor of all of a matrix of bytes, which would undo what quantizing it saved.
fn widens_quantized_weight(node: NodeView<'_>, operands: &[&Tensor]) -> bool {
    let Some(result) = node.tensor().filter(|result| result.dtype.size() > 1) else { return false };
    operands.iter().any(|operand| {
        let is_matrix = operand.shape().iter().filter(|size| **size > 1).count() > 1;
        operand.dtype().is_8_bit() && is_matrix && result.numel().typical() >= operand.layout().numel() as u64
    })
}

/// `None` also if the call fails, so that it does so when it is run, with its source line.
fn evaluate(node: NodeView<'_>) -> Option<Vec<Tensor>> {
    let operands: Vec<&Tensor> = node.inputs().map(|input| input.node().as_constant()).collect::<Option<_>>()?;
    let mut is_static = !node.op()?.is_composite() && !node.has_effect();
    node.for_each_symbol(&mut |_| is_static = false);
    let call = is_static.then(|| node.specialize(&Sizes::new()).ok())??;
    if let Some(viewed) = operands.first()
        && let Some(layout) = call.args().view_of(&viewed.layout().symbolic()).ok()?
    {
        return Some(vec![viewed.with_layout(layout.eval(&Sizes::new()).ok()?).ok()?]);
    }
    if widens_quantized_weight(node, &operands) {
        return None;
    }
    let shapes = call.shapes();
    let dtypes = node.val.tensors().iter().map(|tensor| tensor.dtype);
    let sizes: Vec<usize> = shapes
        .iter()
        .zip(dtypes.clone())
        .map(|(shape, dtype)| Strided::contiguous(shape).numel().saturating_mul(dtype.size()))
        .collect();
    let stored = |tensor: &&Tensor| (tensor.layout().numel() * tensor.dtype().size()).min(tensor.storage().size());
    let dense = operands.iter().map(|tensor| tensor.layout().numel() * tensor.dtype().size());
    let limit = operands.iter().map(stored).sum::<usize>() + MOST_GROWTH;
    if sizes.iter().copied().chain(dense).any(|bytes| bytes > limit) {
        return None;
    }
    let operands = operands.into_iter().map(Tensor::contiguous).collect::<Result<Vec<_>>>().ok()?;
    let inputs = operands.iter().map(Tensor::as_ref).collect::<Result<Vec<_>>>().ok()?;
    let mut buffers = sizes.into_iter().map(Buffer::zeroed).collect::<Result<Vec<_>>>().ok()?;
    let results = shapes.iter().zip(dtypes.clone()).zip(&mut buffers);
    call.kernel().ok()?(
        &inputs,
        &mut results.map(|((shape, dtype), bytes)| TensorMut { dtype, shape, bytes }).collect::<Vec<_>>(),
    )
    .ok()?;
    let results = shapes.iter().zip(dtypes).zip(buffers);
    results
        .map(|((shape, dtype), bytes)| Tensor::new(dtype, Strided::contiguous(shape), Storage::new(bytes)).ok())
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{graph, ops};

    fn simplified(body: &str) -> Vec<String> {
        ops(&simplify(&graph(body)).unwrap())
    }

    #[test]
    fn equal_calls_are_made_once_and_unequal_ones_stay() {
        let twice = |second: &str| format!("%a = aten.add.Tensor(%x, 1)  %b = {second}  return (%a, %b)");
        assert_eq!(simplified(&twice("aten.add.Tensor(%x, 1)")).len(), 1);
        assert_eq!(simplified(&twice("aten.add.Tensor(%x, 2)")).len(), 2);
    }

    #[test]
    fn a_matrix_of_bytes_is_not_widened_but_its_sums_are_folded() {
        let folded = |op: &str, rest: Vec<Arg>| {
            let mut builder = depute_ir::Builder::new();
            let bytes = builder.constant("w", Tensor::from_values(depute_ir::DType::I8, &[2, 2], &[1i64; 4]).unwrap());
            let result = builder.call(op, [args![bytes], rest].concat()).unwrap();
            ops(&simplify(&builder.finish(vec![result])).unwrap()).is_empty()
        };
        assert!(!folded("aten._to_copy", args![depute_ir::DType::F32]));
        assert!(!folded("aten.mul.Tensor", args![0.5]));
        assert!(folded("aten.sum.dim_IntList", args![[0]]));
    }

    #[test]
    fn a_reshape_there_and_back_is_nothing() {
        let body = "%a = aten.view.default(%x, [32])  %b = aten.view.default(%a, [4, 8])
            %c = aten.sin.default(%b)  return (%c)";
        assert_eq!(simplified(body), ["aten.sin"]);
    }
}
