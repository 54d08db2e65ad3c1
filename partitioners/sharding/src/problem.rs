//! A program as a cost problem: a variable for each node, or for each set of counterparts in repeated layers.

use std::collections::BTreeMap;
use std::sync::Arc;

use depute_ir::{Graph, NodeId, NodeKind, NodeView, Program, TensorType};
use hashbrown::HashMap;
use wildmatch::WildMatch;

use crate::solve::{Factor, Problem, Variable};
use crate::strategy::{self, Strategy};
use crate::{Error, Placements, Request, Result, layers, redistribute};

pub struct Model {
    pub problem: Problem,
    /// For each node. A getitem has its producer's.
    pub variable_of: Vec<usize>,
    /// For each variable.
    pub strategies: Vec<Arc<Vec<Strategy>>>,
    /// For each of the graph's outputs.
    pub outputs: Vec<Wanted>,
    /// The bytes of all weights, and those of them that no variable holds.
    pub weight_bytes: (f64, f64),
}

#[derive(Clone, Copy)]
pub enum Wanted {
    Given(Placements),
    /// As this parameter is.
    Like(NodeId),
}

/// The name that pins and plans use.
pub fn name_of(node: NodeView<'_>) -> &str {
    match &node.node().kind {
        NodeKind::Constant(weight) | NodeKind::State(weight) => &weight.name,
        _ => &node.node().name,
    }
}

/// The last pin that names a tensor holds.
fn pin(request: &Request, name: &str, tensor: Option<&TensorType>) -> Result<Option<Placements>> {
    let Some((pinned, tensor)) =
        request.pins.iter().rfind(|(pattern, _)| WildMatch::new(pattern).matches(name)).map(|pin| pin.1).zip(tensor)
    else {
        return Ok(None);
    };
    if request.mesh.allows(&tensor.shape, pinned) {
        return Ok(Some(pinned));
    }
    let mesh = &request.mesh;
    let shape = &tensor.shape;
    Err(Error::Impossible(format!(
        "`{name}`, of the shape {shape:?}, cannot be {} on the mesh {mesh}: a sharded dim must exist, \
         have a fixed size and give every rank a part, and one that is sharded twice must divide evenly",
        mesh.show(pinned).join(",")
    )))
}

fn bytes(tensor: &TensorType, placements: Placements, request: &Request) -> f64 {
    TensorType::new(tensor.dtype, request.mesh.local_shape(&tensor.shape, placements, 0)).bytes().typical() as f64
}

/// What the model writes to stays whole.
fn of_leaf(graph: &Graph, node: NodeView<'_>, pinned: Option<Placements>, request: &Request) -> Result<Vec<Strategy>> {
    let is_written =
        matches!(node.kind, NodeKind::State(_)) || graph.write_backs().iter().any(|write| write.target == node.id());
    let mut all =
        strategy::of_leaf(node.tensor().filter(|_| !is_written).map_or(&[], |tensor| &tensor.shape), &request.mesh);
    all.retain(|strategy| pinned.is_none_or(|pinned| strategy.result == pinned));
    if all.is_empty() {
        Err(Error::Impossible(format!("the model writes to `{}`, so it cannot be sharded", name_of(node))))
    } else {
        Ok(all)
    }
}

impl Model {
    pub fn new(program: &Program, request: &Request) -> Result<Model> {
        let graph = program.graph();
        let names = graph.nodes().filter(|node| node.is_leaf()).map(|node| name_of(node).to_owned());
        let names: Vec<String> = names.chain(program.output_positions().iter().map(usize::to_string)).collect();
        if let Some((pattern, _)) =
            request.pins.iter().find(|(pattern, _)| !names.iter().any(|name| WildMatch::new(pattern).matches(name)))
        {
            return Err(Error::Impossible(format!("the pin `{pattern}` names no input, weight or output")));
        }
        let mut model = Model {
            problem: Default::default(),
            variable_of: Default::default(),
            strategies: Default::default(),
            outputs: Default::default(),
            weight_bytes: Default::default(),
        };
        model.add_variables(graph, request)?;
        for (position, (id, number)) in graph.outputs().iter().zip(program.output_positions()).enumerate() {
            let parameter = program.interface().gradients.iter().find(|(output, _)| *output == position);
            let parameter =
                parameter.and_then(|(_, name)| graph.nodes().find(|node| node.is_leaf() && name_of(*node) == name));
            model.outputs.push(match (pin(request, &number.to_string(), graph.node(*id).tensor())?, parameter) {
                (None, Some(parameter)) => Wanted::Like(parameter.id()),
                (pinned, _) => Wanted::Given(pinned.unwrap_or_default()),
            });
        }
        model.add_edges(graph, request);

        let (all, fixed) = model.weight_bytes;
        let least = model.problem.least_memory();
        model.problem.budget = request.max_weight_share * all * (1.0 + 1e-12) - fixed;
        if least > model.problem.budget {
            let share = ((least + fixed) / all * 1e4).ceil() / 1e4;
            let with = if request.pins.is_empty() { "" } else { " with these pins" };
            return Err(Error::Impossible(format!(
                "no rank can keep to a weight share of {} on the mesh {}{with}; the least that fits is {share}",
                request.max_weight_share, request.mesh
            )));
        }
        Ok(model)
    }

    fn add_variables(&mut self, graph: &Graph, request: &Request) -> Result<()> {
        let signatures: Vec<String> = graph.nodes().map(layers::signature).collect();
        let mut tied = HashMap::new();
        let mut costed = HashMap::<&str, Arc<Vec<Strategy>>>::new();
        for (node, key) in graph.nodes().zip(layers::counterparts(graph, &signatures)) {
            if node.producer().id() != node.id() {
                self.variable_of.push(self.variable_of[node.producer().id().index()]);
                continue;
            }
            let pinned = if node.is_leaf() { pin(request, name_of(node), node.tensor())? } else { None };
            let variable =
                key.map_or(self.strategies.len(), |key| *tied.entry((key, pinned)).or_insert(self.strategies.len()));
            if variable == self.strategies.len() {
                let signature = &*signatures[node.id().index()];
                let strategies = match costed.get(signature) {
                    _ if node.is_leaf() => Arc::new(of_leaf(graph, node, pinned, request)?),
                    Some(known) => known.clone(),
                    None => costed.entry(signature).or_insert(Arc::new(strategy::of_call(node, request)?)).clone(),
                };
                self.problem.variables.push(Variable::new(strategies.iter().map(|strategy| strategy.picks).collect()));
                self.strategies.push(strategies);
            }
            self.variable_of.push(variable);
            let weight = node.tensor().filter(|_| matches!(node.kind, NodeKind::Constant(_) | NodeKind::State(_)));
            for (index, strategy) in self.strategies[variable].iter().enumerate() {
                self.problem.variables[variable].seconds[index] += strategy.seconds;
                self.problem.variables[variable].memory[index] +=
                    weight.map_or(0.0, |weight| bytes(weight, strategy.result, request));
            }
            let mut in_bodies = 0.0;
            let whole =
                |node: NodeView<'_>| node.tensor().map_or(0.0, |tensor| bytes(tensor, Placements::default(), request));
            node.bodies().for_each(|body| {
                body.walk(&mut |inner| in_bodies += inner.as_constant().map_or(0.0, |_| whole(inner)))
            });
            self.weight_bytes = (
                self.weight_bytes.0 + weight.map_or(0.0, |_| whole(node)) + in_bodies,
                self.weight_bytes.1 + in_bodies,
            );
        }
        Ok(())
    }

    /// Each use of a value pays for its own redistribution.
    fn add_edges(&mut self, graph: &Graph, request: &Request) {
        #[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
        enum Consumer {
            Operand(usize, usize),
            Like(usize),
            Given(Placements),
        }
        let variable = |id: NodeId| self.variable_of[id.index()];
        let calls = graph.nodes().filter(|node| node.as_call().is_some());
        let operands = calls.flat_map(|node| {
            node.operands().into_iter().zip(0..).map(move |(id, at)| (id, Consumer::Operand(variable(node.id()), at)))
        });
        let outputs = graph.outputs().iter().zip(&self.outputs).map(|(id, wanted)| match wanted {
            Wanted::Given(placements) => (*id, Consumer::Given(*placements)),
            Wanted::Like(parameter) => (*id, Consumer::Like(variable(*parameter))),
        });
        let written = graph.write_backs().iter().map(|write| (write.value, Consumer::Given(Placements::default())));
        let mut uses = BTreeMap::new();
        for (id, reader) in operands.chain(outputs).chain(written) {
            uses.entry((variable(id), reader)).or_insert((id, 0.0)).1 += 1.0;
        }
        let mut priced = HashMap::new();
        for ((maker, reader), (id, count)) in uses {
            let Some(tensor) = graph.node(id).tensor() else { continue };
            let (reader, wanted): (_, Vec<Placements>) = match reader {
                Consumer::Operand(reader, at) => {
                    (Some(reader), self.strategies[reader].iter().map(|own| own.operands[at]).collect())
                }
                Consumer::Like(reader) => {
                    (Some(reader), self.strategies[reader].iter().map(|own| own.result).collect())
                }
                Consumer::Given(placements) => (None, vec![placements]),
            };
            let known: &mut HashMap<_, f64> = priced.entry(tensor).or_default();
            let pairs =
                self.strategies[maker].iter().flat_map(|made| wanted.iter().map(|wanted| (made.result, *wanted)));
            let mut costs: Vec<f64> = pairs
                .map(|(from, to)| {
                    count * *known.entry((from, to)).or_insert_with(|| redistribute::seconds(tensor, from, to, request))
                })
                .collect();
            if reader == Some(maker) {
                costs = costs.into_iter().step_by(wanted.len() + 1).collect();
            }
            let scope = [maker].into_iter().chain(reader.filter(|reader| *reader != maker)).collect();
            self.problem.factors.push(Factor { scope, costs });
        }
    }
}
