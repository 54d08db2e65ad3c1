//! Brings a graph to calls that the runtime's kernels take as they are.

mod dtypes;
mod embeddings;
mod respell;

use std::collections::BTreeMap;
use std::sync::Arc;

use depute_ir::ops::Args;
use depute_ir::{Arg, Graph, NodeId, NodeKind, NodeView, Rewriter, passes, rewrite};

use crate::{Error, Result, kernels};
use dtypes::fit_operands;
use embeddings::look_up_before_dequantizing;
use respell::respell;

pub fn graph(graph: &Graph) -> Result<Graph> {
    let looked_up = each_call(graph, &look_up_before_dequantizing)?;
    let stays_whole = |args: &Args<'_>| kernels::of(args.op()).is_some() && kernels::objection(args).is_none();
    let decomposed = passes::decompose(&looked_up, stays_whole)?;
    // A call may need two changes, as a gather of one element by an i32 does.
    let respelled = each_call(&each_call(&decomposed, &respell)?, &respell)?;
    let primitive = passes::decompose(&respelled, stays_whole)?;
    check_kernels(&primitive)?;
    Ok(passes::remove_dead_nodes(each_call(&primitive, &fit_operands)?))
}

/// A step may give the calls that replace a call's results, or leave it.
type Step = dyn Fn(&mut Rewriter, NodeView<'_>) -> Result<Option<Vec<NodeId>>>;

fn each_call(graph: &Graph, step: &Step) -> Result<Graph> {
    let mut replaced: Vec<Option<Vec<NodeId>>> = Vec::with_capacity(graph.node_count());
    rewrite(graph, |rewriter, node| {
        let results = if node.op().is_some() { step(rewriter, node)? } else { None };
        match (&node.kind, &results) {
            (NodeKind::GetItem { tuple, index }, _) if replaced[tuple.index()].is_some() => {
                replaced[tuple.index()].iter().for_each(|elements| rewriter.replace(node.id(), elements[*index]));
            }
            (_, Some(results)) if node.tensor().is_some() => rewriter.replace(node.id(), results[0]),
            (_, Some(_)) => {}
            (_, None) => _ = rewriter.keep_with_bodies(node, |body| each_call(body, step).map(Arc::new))?,
        }
        replaced.push(results);
        Ok(())
    })
}

fn arguments(rewriter: &Rewriter, node: NodeView<'_>) -> Result<Vec<Arg>> {
    let old = node.args().map_or(&[][..], |args| args.values());
    Ok(old.iter().map(|arg| rewriter.arg(arg)).collect::<Result<_, _>>()?)
}

/// These are written as jumps and operations on integers.
fn needs_no_kernel(node: NodeView<'_>) -> bool {
    let is_check = ["aten._assert_scalar", "aten._assert_async"].iter().any(|op| node.is(op));
    is_check || node.is("aten._local_scalar_dense") || node.op().is_some_and(|op| op.control().is_some())
}

fn check_kernels(graph: &Graph) -> Result<()> {
    let mut missing: BTreeMap<&str, String> = BTreeMap::new();
    graph.walk(&mut |node| {
        let Some(args) = node.args().filter(|_| !needs_no_kernel(node)) else { return };
        let objection = kernels::objection(&args);
        if objection.is_some() || kernels::of(args.op()).is_none() {
            let place = node.origin.as_ref().and_then(|origin| origin.source_line());
            let place = place.unwrap_or_else(|| format!("node `{}`", node.name));
            let why = objection.map(|why| format!(": {why}")).unwrap_or_default();
            missing.entry(args.op().name()).or_insert(format!("{}, at {place}{why}", args.op().name()));
        }
    });
    if missing.is_empty() { Ok(()) } else { Err(Error::MissingKernels(missing.into_values().collect())) }
}
