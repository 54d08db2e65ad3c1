//! What the unit tests share.

use depute_ir::{Graph, Program};

/// A graph on the inputs `%x`, which is 4 by 8, and `%row`, which is 8 long.
pub fn graph(body: &str) -> Graph {
    let program: Program = format!("%x = input : f32[4, 8]  %row = input : f32[8]  {body}").parse().unwrap();
    program.graph().clone()
}

/// The op of each call, without its overload.
pub fn ops(graph: &Graph) -> Vec<String> {
    graph.nodes().filter_map(|node| node.op().map(|op| op.family().to_owned())).collect()
}
