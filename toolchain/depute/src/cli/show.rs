use std::collections::BTreeMap;
use std::io::Write;
use std::path::PathBuf;

use depute_ir::{Dim, Graph, NodeKind, NodeView, TensorType, Val};
use serde::Serialize;
use serde_json::{Value, json};

use super::methods::MethodChoice;
use super::print_json;
use crate::Result;

#[derive(clap::Args)]
pub(super) struct Show {
    /// A .pt2 archive or an artifact
    file: PathBuf,
    #[command(flatten)]
    method: MethodChoice,
    /// Print JSON instead of the text form
    #[arg(long)]
    json: bool,
    /// Add stack traces to the text form
    #[arg(long)]
    traces: bool,
}

impl Show {
    pub fn run(&self, out: &mut dyn Write) -> Result<()> {
        let (package, method) = self.method.load(&self.file)?;
        let program = package.method(&method)?;
        if !self.json {
            return Ok(if self.traces { write!(out, "{program:#}") } else { write!(out, "{program}") }?);
        }
        let mut subgraphs = BTreeMap::new();
        let nodes = nodes(program.graph(), &mut subgraphs);
        let delegates = program.graph().delegates().into_iter().map(|delegate| ShownDelegate {
            name: &delegate.name,
            backend: &delegate.backend,
            ops: delegate.ops.iter().map(|op| &*op.target).collect(),
        });
        print_json(out, &Shown { nodes, delegates: delegates.collect(), subgraphs })
    }
}

#[derive(Serialize)]
struct Shown<'a> {
    nodes: Vec<ShownNode<'a>>,
    delegates: Vec<ShownDelegate<'a>>,
    subgraphs: Subgraphs<'a>,
}

type Subgraphs<'a> = BTreeMap<String, ShownGraph<'a>>;

#[derive(Default, Serialize)]
struct ShownGraph<'a> {
    nodes: Vec<ShownNode<'a>>,
}

#[derive(Serialize)]
struct ShownDelegate<'a> {
    name: &'a str,
    backend: &'a str,
    ops: Vec<&'a str>,
}

#[derive(Default, Serialize)]
struct ShownNode<'a> {
    name: String,
    kind: &'static str,
    target: Option<&'a str>,
    inputs: Vec<&'a str>,
    val: Value,
    source_fn: Option<&'a str>,
    module: Option<&'a str>,
    stack_trace: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    index: Option<usize>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    subgraphs: Vec<String>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    write_backs: BTreeMap<&'a str, &'a str>,
}

fn nodes<'a>(graph: &'a Graph, subgraphs: &mut Subgraphs<'a>) -> Vec<ShownNode<'a>> {
    let mut shown: Vec<ShownNode<'a>> = graph.nodes().map(|node| shown_node(node, subgraphs)).collect();
    let name_of = |id| &*graph.node(id).node().name;
    let mut name = "output".to_owned();
    while shown.iter().any(|node| node.name == name) {
        name.push('_');
    }
    shown.push(ShownNode {
        name,
        kind: "output",
        inputs: graph.outputs().iter().copied().map(name_of).collect(),
        val: graph.outputs().iter().map(|id| val(&graph.node(*id).val)).collect(),
        write_backs: graph.write_backs().iter().map(|write| (name_of(write.target), name_of(write.value))).collect(),
        ..ShownNode::default()
    });
    shown
}

fn shown_node<'a>(view: NodeView<'a>, subgraphs: &mut Subgraphs<'a>) -> ShownNode<'a> {
    let node = view.node();
    let origin = view.node().origin.as_deref();
    let (kind, target) = match &node.kind {
        NodeKind::Input => ("input", None),
        NodeKind::Constant(weight) => ("constant", Some(&*weight.name)),
        NodeKind::State(weight) => ("state", Some(&*weight.name)),
        NodeKind::GetItem { .. } => ("getitem", None),
        NodeKind::CallDelegate { delegate, .. } => ("call_delegate", Some(&*delegate.name)),
        _ if view.is("higher_order.invoke_subgraph") => {
            ("call_module", view.args().and_then(|args| args.string("identifier")))
        }
        _ => ("call", view.op().map(|op| op.name())),
    };
    let parameters = view.op().into_iter().flat_map(|op| op.schema().parameters());
    let roles = parameters
        .filter(|parameter| parameter.kind() == "Graph")
        .map(|parameter| parameter.name().trim_end_matches("_fn"));
    let mut show_body = |(role, body): (&str, &'a std::sync::Arc<Graph>)| {
        let name = (0..)
            .map(|number| format!("{role}_graph_{number}"))
            .find(|name| !subgraphs.contains_key(name))
            .unwrap_or_default();
        subgraphs.insert(name.clone(), ShownGraph::default());
        let nodes = nodes(body, subgraphs);
        subgraphs.insert(name.clone(), ShownGraph { nodes });
        name
    };
    ShownNode {
        name: node.name.to_string(),
        kind,
        target,
        inputs: view.inputs().map(|input| &*input.node().name).collect(),
        val: val(&node.val),
        source_fn: origin.and_then(|origin| origin.source_fn.as_ref()).map(|source| &*source.kind),
        module: origin.and_then(|origin| origin.module()),
        stack_trace: origin.and_then(|origin| origin.stack_trace.as_deref()),
        index: if let NodeKind::GetItem { index, .. } = node.kind { Some(index) } else { None },
        subgraphs: roles.zip(node.bodies()).map(&mut show_body).collect(),
        write_backs: BTreeMap::new(),
    }
}

fn val(val: &Val) -> Value {
    let dim = |dim: &Dim| dim.as_const().map_or_else(|| json!(dim.to_string()), |size| json!(size));
    let tensor = |tensor: &TensorType| {
        let shape: Value = tensor.shape.iter().map(dim).collect();
        json!({"dtype": tensor.dtype.torch_name(), "shape": shape, "requires_grad": tensor.requires_grad})
    };
    match val {
        Val::Tensor(single) => tensor(single),
        Val::Size(size) => dim(size),
        other => other.tensors().iter().map(tensor).collect(),
    }
}
