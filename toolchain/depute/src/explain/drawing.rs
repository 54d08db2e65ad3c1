//! The data flow and the modules of a lowered program, with its delegates opened again, for the page to draw.

use std::collections::HashMap;
use std::sync::Arc;

use depute_ir::{Delegate, Graph, ModuleCall, NodeKind, NodeView, Origin, Program};
use depute_lower::Report;
use serde::Serialize;

#[derive(Clone, Debug, Default, Serialize)]
pub(super) struct Drawing {
    vertices: Vec<Vertex>,
    edges: Vec<Edge>,
    /// Each call of a module, after the one that it runs in.
    modules: Vec<ModuleBox>,
}

/// A call, an input, a piece of state or an output.
#[derive(Clone, Debug, Serialize)]
struct Vertex {
    kind: &'static str,
    /// For a call, its name in the explanation.
    name: String,
    /// Its dtype and shape.
    result: String,
    module: Option<usize>,
    weight_bytes: u64,
}

#[derive(Clone, Debug, Serialize)]
struct Edge {
    from: usize,
    to: usize,
    bytes: u64,
}

#[derive(Clone, Debug, Serialize)]
struct ModuleBox {
    path: String,
    class: String,
    parent: Option<usize>,
}

/// The vertex behind each of a node's results. A constant has none.
type Sources = Vec<Option<usize>>;

struct Tracer<'a> {
    drawing: Drawing,
    regions: HashMap<&'a str, &'a Graph>,
    modules: HashMap<(Option<usize>, ModuleCall), usize>,
}

/// Where a graph's nodes are.
#[derive(Clone, Copy)]
struct Scope<'a> {
    path: &'a str,
    /// The module of a node that names none.
    module: Option<usize>,
}

fn bytes(node: NodeView<'_>) -> u64 {
    node.tensor().map_or(0, |tensor| tensor.bytes().typical())
}

impl Drawing {
    pub fn of(program: &Program, reports: &[Report]) -> Drawing {
        let regions = reports.iter().flat_map(|report| &report.regions);
        let regions = regions.map(|region| (region.name.as_str(), region.program.graph())).collect();
        let mut tracer = Tracer { drawing: Drawing::default(), regions, modules: HashMap::new() };
        let graph = program.graph();
        let inputs = graph.inputs().map(|input| Some(tracer.leaf("input", &input.name, input))).collect();
        let results = tracer.graph(graph, Scope { path: "", module: None }, inputs);
        let written = graph.write_backs().iter().map(|write| format!("next {}", graph.node(write.target).name));
        let names = (0..graph.outputs().len()).map(|position| format!("output {position}")).chain(written);
        for ((id, from), name) in graph.results().zip(results).zip(names) {
            let output = tracer.leaf("output", &name, graph.node(id));
            tracer.connect(from, output, bytes(graph.node(id)));
        }
        tracer.drawing
    }
}

impl Tracer<'_> {
    fn add(&mut self, vertex: Vertex) -> usize {
        self.drawing.vertices.push(vertex);
        self.drawing.vertices.len() - 1
    }

    fn leaf(&mut self, kind: &'static str, name: &str, node: NodeView<'_>) -> usize {
        self.add(Vertex { kind, name: name.to_owned(), result: node.val.to_string(), module: None, weight_bytes: 0 })
    }

    fn connect(&mut self, from: Option<usize>, to: usize, bytes: u64) {
        self.drawing.edges.extend(from.map(|from| Edge { from, to, bytes }));
    }

    /// The model itself is the page, and gets no box.
    fn module_of(&mut self, origin: Option<&Arc<Origin>>, scope: Scope<'_>) -> Option<usize> {
        let frames = origin.iter().flat_map(|origin| origin.module_stack.iter());
        let mut module = scope.module;
        for frame in frames.filter(|frame| !frame.path.is_empty()) {
            let boxes = &mut self.drawing.modules;
            module = Some(*self.modules.entry((module, frame.clone())).or_insert_with(|| {
                boxes.push(ModuleBox { path: frame.path.to_string(), class: frame.class.to_string(), parent: module });
                boxes.len() - 1
            }));
        }
        module
    }

    /// Gives the sources of the graph's results.
    fn graph(&mut self, graph: &Graph, scope: Scope<'_>, inputs: Sources) -> Sources {
        let mut inputs = inputs.into_iter();
        let mut sources: Vec<Sources> = Vec::with_capacity(graph.node_count());
        let first = |sources: &[Sources], node: NodeView<'_>| sources[node.id().index()].first().copied().flatten();
        for node in graph.nodes() {
            let operands: Sources = node.inputs().map(|input| first(&sources, input)).collect();
            sources.push(match &node.kind {
                NodeKind::Input => vec![inputs.next().flatten()],
                NodeKind::State(_) => vec![Some(self.leaf("state", &node.name, node))],
                NodeKind::GetItem { tuple, index } => vec![sources[tuple.index()].get(*index).copied().flatten()],
                NodeKind::CallDelegate { delegate, .. } => self.delegate(delegate, scope, operands),
                NodeKind::Call(_) => self.call(node, scope, operands),
                _ => Vec::new(),
            });
        }
        graph.results().map(|id| first(&sources, graph.node(id))).collect()
    }

    fn call(&mut self, node: NodeView<'_>, scope: Scope<'_>, operands: Sources) -> Sources {
        let name = format!("{}{}", scope.path, node.name);
        let module = self.module_of(node.origin.as_ref(), scope);
        let weights = node.inputs().filter(|input| input.as_constant().is_some());
        let weight_bytes = weights.map(bytes).fold(0, u64::saturating_add);
        let mut incoming: Vec<(Option<usize>, u64)> = operands.iter().copied().zip(node.inputs().map(bytes)).collect();
        for (position, body) in node.bodies().enumerate() {
            let path = format!("{name}/{position}/");
            self.drawing.modules.push(ModuleBox {
                path: format!("{name}/{position}"),
                class: "body".into(),
                parent: module,
            });
            let scope = Scope { path: &path, module: Some(self.drawing.modules.len() - 1) };
            // A control-flow op's last operands are its bodies' inputs.
            let passed = operands[operands.len().saturating_sub(body.inputs().count())..].to_vec();
            let results = self.graph(body, scope, passed);
            incoming.extend(results.into_iter().zip(body.results().map(|id| bytes(body.node(id)))));
        }
        let vertex = self.add(Vertex { kind: "call", name, result: node.val.to_string(), module, weight_bytes });
        incoming.sort_unstable();
        incoming.dedup();
        incoming.into_iter().for_each(|(from, bytes)| self.connect(from, vertex, bytes));
        vec![Some(vertex); node.val.tensors().len()]
    }

    /// An artifact keeps a delegate's ops and not their data flow, so there they are drawn as a chain.
    fn delegate(&mut self, delegate: &Delegate, scope: Scope<'_>, operands: Sources) -> Sources {
        if let Some(region) = self.regions.get(delegate.name.as_str()) {
            return self.graph(region, scope, operands);
        }
        let input_bytes = delegate.inputs.iter().map(|tensor| tensor.bytes().typical());
        let mut incoming: Vec<(Option<usize>, u64)> = operands.into_iter().zip(input_bytes).collect();
        let mut last = None;
        for op in &delegate.ops {
            let name = format!("{}{}", scope.path, op.name);
            let module = self.module_of(op.origin.as_ref(), scope);
            let vertex = self.add(Vertex { kind: "call", name, result: String::new(), module, weight_bytes: 0 });
            incoming.into_iter().for_each(|(from, bytes)| self.connect(from, vertex, bytes));
            last = Some(vertex);
            incoming = vec![(last, 0)];
        }
        vec![last; delegate.outputs.len()]
    }
}
