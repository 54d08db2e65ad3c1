use std::sync::Arc;

use hashbrown::HashMap;

use crate::error::invalid;
use crate::ops::KeepWhole;
use crate::{Arg, Builder, Call, Error, Graph, Node, NodeId, NodeKind, NodeView, Result, Val, Values};

/// Builds a new graph from an old one. Every pass is written with it.
#[derive(Default)]
pub struct Rewriter {
    builder: Builder,
    replacements: HashMap<NodeId, Values>,
}

/// Calls `visit` on each node in order, with the origin set to that node's. `graph` itself is left as it is.
pub fn rewrite<'a, E: From<Error>>(
    graph: &'a Graph,
    mut visit: impl FnMut(&mut Rewriter, NodeView<'a>) -> Result<(), E>,
) -> Result<Graph, E> {
    let mut rewriter = Rewriter::new();
    rewriter.replacements.reserve(graph.node_count());
    for node in graph.nodes() {
        rewriter.builder.set_origin(node.origin.clone());
        visit(&mut rewriter, node)?;
    }
    Ok(rewriter.finish(graph)?)
}

impl Rewriter {
    /// A rewriter to drive by hand, for a pass that takes a part of a graph or changes its order.
    pub fn new() -> Rewriter {
        Rewriter::default()
    }

    /// The new graph so far.
    pub fn builder(&mut self) -> &mut Builder {
        &mut self.builder
    }

    /// Whether the old node has a counterpart yet.
    pub fn has(&self, old: NodeId) -> bool {
        self.replacements.contains_key(&old)
    }

    /// The counterpart of an old node.
    pub fn get(&self, old: NodeId) -> Result<NodeId> {
        match self.replacements.get(&old) {
            Some(Values::One(new)) => Ok(*new),
            _ => Err(invalid!("a pass needs node {} before it has made it", old.index())),
        }
    }

    /// An old argument in terms of the new graph.
    pub fn arg(&self, old: &Arg) -> Result<Arg> {
        let mut missing = None;
        let new = old.map_operands(&mut |id| self.get(id).unwrap_or_else(|error| missing.insert((error, id)).1));
        missing.map_or(Ok(new), |(error, _)| Err(error))
    }

    /// Makes `new` the counterpart of `old`.
    pub fn replace(&mut self, old: NodeId, new: NodeId) {
        self.replacements.insert(old, Values::One(new));
    }

    /// Copies a node, with its metadata.
    pub fn keep(&mut self, node: NodeView<'_>) -> Result<NodeId> {
        self.keep_with_bodies(node, |body| Ok::<_, Error>(body.clone()))
    }

    /// Copies a node once more. The copy becomes its counterpart, and takes no other node's name.
    #[doc(hidden)]
    pub fn duplicate(&mut self, node: NodeView<'_>) -> Result<NodeId> {
        let copy = self.keep(node)?;
        self.builder.named[copy.index()] = false;
        Ok(copy)
    }

    /// Copies a node, and passes its control-flow bodies through `map_body`.
    pub fn keep_with_bodies<E: From<Error>>(
        &mut self,
        node: NodeView<'_>,
        mut map_body: impl FnMut(&Arc<Graph>) -> Result<Arc<Graph>, E>,
    ) -> Result<NodeId, E> {
        let kind = match &node.kind {
            NodeKind::GetItem { tuple, index } => match self.replacements.get(tuple) {
                Some(Values::Many(elements)) => {
                    let element = *elements.get(*index).ok_or_else(|| invalid!("no element {index}").at(node))?;
                    self.replace(node.id(), element);
                    return Ok(element);
                }
                _ => NodeKind::GetItem { tuple: self.get(*tuple)?, index: *index },
            },
            NodeKind::Call(call) => {
                let args = call.args.iter().map(|arg| match arg {
                    Arg::Graph(body) => map_body(body).map(Arg::Graph),
                    other => Ok(self.arg(other)?),
                });
                let args = args.collect::<Result<_, E>>()?;
                NodeKind::Call(Call { op: call.op.clone(), args, defines: call.defines.clone() })
            }
            NodeKind::CallDelegate { delegate, operands } => {
                let operands = operands.iter().map(|id| self.get(*id)).collect::<Result<_>>()?;
                NodeKind::CallDelegate { delegate: delegate.clone(), operands }
            }
            leaf => leaf.clone(),
        };
        let copy = Node { name: node.name.clone(), kind, val: node.val.clone(), origin: node.origin.clone() };
        let new = self.builder.push(copy, true);
        self.replace(node.id(), new);
        Ok(new)
    }

    /// Replaces a composite op by its expansion, and so on for each part that `keep_whole` refuses.
    #[deprecated = "use `passes::decompose`"]
    pub fn expand(&mut self, node: NodeView<'_>, keep_whole: &KeepWhole) -> Result<()> {
        self.expand_call(node, keep_whole)
    }

    /// Replaces a composite op by its expansion, and so on for each part that `keep_whole` refuses.
    #[doc(hidden)]
    pub fn expand_call(&mut self, node: NodeView<'_>, keep_whole: &KeepWhole) -> Result<()> {
        let call = node.node().as_call().ok_or_else(|| invalid!("only a call can be expanded").at(node))?;
        let args = call.args.iter().map(|arg| self.arg(arg)).collect::<Result<Vec<_>>>()?;
        let first_new = self.builder.node_count();
        self.builder.set_origin(node.origin.clone());
        self.builder.offer_symbols(&call.defines);
        self.builder.keep_whole = Some(keep_whole.clone());
        let values = self.builder.expand(&call.op, &args);
        self.builder.keep_whole = None;
        let values = values.map_err(|error| error.at(node))?;
        for (&new, tensor) in values.as_slice().iter().zip(node.val.tensors()) {
            if new.index() >= first_new {
                self.builder.refine(new, Val::Tensor(tensor.clone())).map_err(|error| error.at(node))?;
            }
        }
        self.replacements.insert(node.id(), values);
        Ok(())
    }

    /// Ends the new graph with the counterparts of the outputs and write-backs of `old`.
    pub fn finish(self, old: &Graph) -> Result<Graph> {
        self.finish_mapping(old, |_, _, new| Ok(new))
    }

    /// Like [`finish`](Self::finish), with each result passed through `map(builder, old, counterpart)`.
    #[doc(hidden)]
    pub fn finish_mapping(
        mut self,
        old: &Graph,
        mut map: impl FnMut(&mut Builder, NodeId, NodeId) -> Result<NodeId>,
    ) -> Result<Graph> {
        let mut results = Vec::new();
        for id in old.results() {
            let counterpart = self.get(id)?;
            results.push(map(&mut self.builder, id, counterpart)?);
        }
        for (write, value) in old.write_backs().iter().zip(results.split_off(old.outputs().len())) {
            self.builder.write_back(self.get(write.target)?, value);
        }
        Ok(self.builder.finish(results))
    }

    /// Ends the new graph with the counterparts of some old nodes as its outputs.
    pub fn finish_with(self, outputs: &[NodeId]) -> Result<Graph> {
        let outputs = outputs.iter().map(|id| self.get(*id)).collect::<Result<_>>()?;
        Ok(self.builder.finish(outputs))
    }
}
