//! Visits and replaces the bytes that a graph holds.

use std::sync::Arc;

use crate::{Arg, Graph, NodeKind, Result, Storage, Tensor};

/// Calls `visit` with the storage of each weight and each delegate's constants, and with the node that holds it.
pub fn for_each_storage(graph: &Graph, mut visit: impl FnMut(&NodeKind, &Storage)) {
    graph.walk(&mut |node| match &node.kind {
        NodeKind::Constant(weight) | NodeKind::State(weight) => visit(&node.kind, weight.tensor.storage()),
        NodeKind::CallDelegate { delegate, .. } => {
            delegate.compiled.constants.iter().for_each(|constant| visit(&node.kind, constant))
        }
        _ => {}
    });
}

/// The graph with each storage replaced by one of the same bytes.
pub fn map_storages(graph: &Graph, map: &mut dyn FnMut(&NodeKind, &Storage) -> Storage) -> Result<Graph> {
    let mut mapped = graph.clone();
    for (new, old) in mapped.nodes.iter_mut().zip(&graph.nodes) {
        match &mut new.kind {
            NodeKind::Constant(weight) | NodeKind::State(weight) => {
                let tensor = &mut Arc::make_mut(weight).tensor;
                *tensor = Tensor::new(tensor.dtype(), tensor.layout().clone(), map(&old.kind, tensor.storage()))?;
            }
            NodeKind::CallDelegate { delegate, .. } => {
                for constant in &mut Arc::make_mut(delegate).compiled.constants {
                    *constant = map(&old.kind, constant);
                }
            }
            NodeKind::Call(call) => {
                for arg in &mut call.args {
                    if let Arg::Graph(body) = arg {
                        *body = Arc::new(map_storages(body, map)?);
                    }
                }
            }
            NodeKind::Input | NodeKind::GetItem { .. } => {}
        }
    }
    Ok(mapped)
}
