//! A solved plan, and its summary as data.

use std::collections::{BTreeMap, BTreeSet};

use depute_ir::{NodeId, NodeKind, NodeView, Program};
use serde::Serialize;

use crate::problem::{Model, Wanted, name_of};
use crate::solve::Solution;
use crate::strategy::Strategy;
use crate::{Placements, Request, redistribute};

/// A placement for every value of a program.
pub struct Plan {
    /// The program as it was planned: decomposed, and still global.
    pub(crate) program: Program,
    pub(crate) request: Request,
    model: Model,
    solution: Solution,
}

/// What `plan.json` holds.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
#[allow(missing_docs, reason = "docs/distributed.md describes the fields")]
pub struct Summary {
    pub version: u32,
    pub mesh: Vec<usize>,
    pub predicted_ms: f64,
    pub lower_bound_ms: f64,
    pub weight_share: f64,
    pub collectives: BTreeMap<&'static str, usize>,
    pub inputs: Vec<Placed>,
    pub outputs: Vec<Placed>,
    pub weights: Vec<Placed>,
    pub values: Vec<Placed>,
}

/// A tensor with its whole shape, and its placement along each dim of the mesh.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the names say it all")]
pub struct Placed {
    pub name: String,
    pub shape: Vec<String>,
    pub placements: Vec<String>,
}

impl Plan {
    pub(crate) fn new(program: Program, request: Request, model: Model, solution: Solution) -> Plan {
        Plan { program, request, model, solution }
    }

    pub(crate) fn strategy(&self, node: NodeId) -> &Strategy {
        let variable = self.model.variable_of[node.index()];
        &self.model.strategies[variable][self.solution.values[variable]]
    }

    pub(crate) fn outputs(&self) -> impl Iterator<Item = (NodeId, Placements)> {
        self.program.graph().outputs().iter().zip(&self.model.outputs).map(|(id, wanted)| match wanted {
            Wanted::Given(placements) => (*id, *placements),
            Wanted::Like(parameter) => (*id, self.strategy(*parameter).result),
        })
    }

    /// The plan as data.
    pub fn summary(&self) -> Summary {
        let graph = self.program.graph();
        let mesh = &self.request.mesh;
        let placed = |name: &str, node: NodeView<'_>, placements| Placed {
            name: name.to_owned(),
            shape: node.tensor().iter().flat_map(|tensor| tensor.shape.iter()).map(ToString::to_string).collect(),
            placements: mesh.show(placements),
        };
        let all = |wanted: fn(NodeView<'_>) -> bool| {
            graph
                .nodes()
                .filter(|node| wanted(*node))
                .map(|node| placed(name_of(node), node, self.strategy(node.id()).result))
                .collect()
        };
        let calls = graph.nodes().filter(|node| node.as_call().is_some());
        let operands =
            calls.flat_map(|node| node.operands().into_iter().zip(self.strategy(node.id()).operands.iter().copied()));
        let uses = operands
            .chain(self.outputs())
            .chain(graph.write_backs().iter().map(|write| (write.value, Placements::default())));
        let mut made = BTreeSet::new();
        let mut collectives = BTreeMap::new();
        for (id, wanted) in uses {
            let steps = redistribute::steps(self.strategy(id).result, wanted).unwrap_or_default().into_iter();
            steps
                .filter(|step| made.insert((id, step.after())))
                .filter_map(|step| step.collective())
                .for_each(|name| *collectives.entry(name).or_default() += 1);
        }
        let (whole, fixed) = self.model.weight_bytes;
        let outputs = self.outputs().zip(self.program.output_positions());
        Summary {
            version: 1,
            mesh: mesh.dims().to_vec(),
            predicted_ms: self.solution.seconds * 1e3,
            lower_bound_ms: self.solution.lower_bound * 1e3,
            weight_share: (self.model.problem.memory(&self.solution.values) + fixed) / whole.max(1.0),
            collectives,
            inputs: all(|node| matches!(node.kind, NodeKind::Input)),
            outputs: outputs
                .map(|((id, placements), number)| placed(&number.to_string(), graph.node(id), placements))
                .collect(),
            weights: all(|node| matches!(node.kind, NodeKind::Constant(_) | NodeKind::State(_))),
            values: all(|node| !node.is_leaf() && node.tensor().is_some()),
        }
    }
}
