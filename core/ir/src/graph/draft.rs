use std::fmt;
use std::sync::Arc;

use crate::error::invalid;
use crate::{Arg, Graph, NodeKind, Program, Result, Val};

/// A graph fresh from outlining, whose new `call_delegate` and getitem nodes have no metadata at all.
///
/// The export pass, [`export`](Draft::export), is the only way from here to a [`Program`].
#[derive(Clone, Debug)]
pub struct Draft {
    graph: Graph,
    source: Program,
}

impl Draft {
    /// A draft that will stand in for `source`.
    pub fn new(graph: Graph, source: &Program) -> Draft {
        Draft { graph, source: source.clone() }
    }

    /// The graph, with [`Val::Unset`] on the new nodes.
    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    /// The export pass: restores every `val` from the delegates' signatures and verifies the result.
    pub fn export(mut self) -> Result<Program> {
        self.graph = restore_vals(self.graph)?;
        let source = self.source.graph();
        if !source
            .results()
            .map(|id| source.node(id).node())
            .zip(self.graph.results())
            .all(|(old, new)| old.val.may_equal(&self.graph.node(new).val))
        {
            return Err(invalid!("the export pass did not reproduce the types of the program's results"));
        }
        self.source.with_graph(self.graph)
    }
}

pub(crate) fn restore_vals(mut graph: Graph) -> Result<Graph> {
    for index in 0..graph.nodes.len() {
        let (earlier, rest) = graph.nodes.split_at_mut(index);
        let node = &mut rest[0];
        match &mut node.kind {
            NodeKind::CallDelegate { delegate, .. } => node.val = Val::Tuple(delegate.outputs.as_slice().into()),
            NodeKind::GetItem { tuple, index } if node.val == Val::Unset => {
                let element = earlier.get(tuple.index()).and_then(|tuple| tuple.val.tensors().get(*index));
                node.val = element
                    .ok_or_else(|| invalid!("`{}` takes an element that is not there", node.name))?
                    .clone()
                    .into();
            }
            NodeKind::Call(call) => {
                for arg in &mut call.args {
                    if let Arg::Graph(body) = arg {
                        *body = Arc::new(restore_vals(Graph::clone(body))?);
                    }
                }
            }
            _ => {}
        }
    }
    Ok(Graph::new(graph.nodes, graph.outputs, graph.write_backs))
}

impl fmt::Display for Draft {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        crate::text::print(f, &self.graph, self.source.interface())
    }
}
