//! The invariants of a [`Program`](crate::Program). Every violation is reported, not only the first.
//!
//! - An operand precedes its user, and names are unique within a graph.
//! - A tuple is used by getitem alone, and every other operand and every result is one tensor.
//! - Every `val` is set, and is what the op's shape rule, the weight, the tuple or the delegate gives.
//! - A delegate call and its getitems have no origin, and no two delegates share a name.
//! - A size that depends on data is defined once, before it is used.
//! - A write-back goes to state or an input, once, and keeps its type. Bodies have neither state nor write-backs.
//! - The interface has one slot for each input and output, or none at all.

use hashbrown::HashSet;

use crate::ops::FreshSizes;
use crate::{Error, Graph, Interface, NodeId, NodeKind, NodeView, Result, Slot, Val};

#[derive(Default)]
struct Verifier<'a> {
    violations: Vec<String>,
    delegate_names: HashSet<&'a str>,
}

pub(crate) fn verify(graph: &Graph, interface: &Interface) -> Result<()> {
    let mut verifier = Verifier::default();
    verifier.graph(graph, false);
    let sides =
        [("inputs", &interface.inputs, graph.inputs().count()), ("outputs", &interface.outputs, graph.outputs().len())];
    for (side, slots, expected) in sides {
        let held = slots.iter().filter(|slot| !matches!(slot, Slot::Fixed { .. })).count();
        if !slots.is_empty() && held != expected {
            verifier.violations.push(format!("the interface lists {held} {side}, but the graph has {expected}"));
        }
    }
    if verifier.violations.is_empty() { Ok(()) } else { Err(Error::Malformed(verifier.violations)) }
}

impl<'a> Verifier<'a> {
    fn graph(&mut self, graph: &'a Graph, is_body: bool) {
        let mut names = HashSet::with_capacity(graph.node_count());
        let mut defined = HashSet::new();
        for node in graph.nodes() {
            if !names.insert(&*node.node().name) {
                self.report(node, "has the name of an earlier node");
            }
            if is_body && matches!(node.kind, NodeKind::State(_)) {
                self.report(node, "is state inside a control-flow body");
            }
            for symbol in node.node().defines() {
                if !defined.insert(symbol) || graph.free_symbols().contains(symbol) {
                    self.report(node, &format!("defines {symbol}, which is in use already"));
                }
            }
            node.node().bodies().for_each(|body| self.graph(body, true));
            if let Err(problem) = self.node(node) {
                self.report(node, &problem);
            }
        }
        self.results(graph, is_body);
    }

    fn node(&mut self, node: NodeView<'a>) -> Result<(), String> {
        if node.operands().iter().any(|operand| *operand >= node.id()) {
            return Err("uses a node that does not precede it".into());
        }
        let is_getitem = matches!(node.kind, NodeKind::GetItem { .. });
        if let Some(operand) = node.inputs().find(|operand| !is_getitem && operand.tensor().is_none()) {
            return Err(format!("uses `{}`, which is not a tensor", operand.name));
        }
        if node.producer().as_delegate().is_some() && node.origin.is_some() {
            return Err("belongs to a delegate, yet has an origin".into());
        }
        let expected = self.expected_val(node)?;
        node.val.tensors().iter().try_for_each(crate::TensorType::check_limits).map_err(|error| error.to_string())?;
        if expected.may_equal(&node.val) { Ok(()) } else { Err(format!("has the val {}, not {expected}", node.val)) }
    }

    fn expected_val(&mut self, node: NodeView<'a>) -> Result<Val, String> {
        Ok(match &node.node().kind {
            NodeKind::Input if matches!(node.val, Val::Tensor(_) | Val::Size(_)) => node.val.clone(),
            NodeKind::Input => return Err("is an input that is neither a tensor nor a size".into()),
            NodeKind::Constant(weight) | NodeKind::State(weight) => weight.tensor.tensor_type().into(),
            NodeKind::Call(call) => {
                call.op.schema().check_count(call.args.len()).map_err(|error| error.to_string())?;
                match node.args().filter(|_| !call.op.is_opaque()) {
                    Some(args) => {
                        args.infer(&mut FreshSizes::offering(&call.defines)).map_err(|error| error.to_string())?
                    }
                    None => node.val.clone(),
                }
            }
            NodeKind::GetItem { tuple, index } => match &node.sibling(*tuple).val {
                Val::Tuple(elements) if *index < elements.len() => elements[*index].clone().into(),
                other => return Err(format!("takes element {index} of {other}")),
            },
            NodeKind::CallDelegate { delegate, operands } => {
                if !self.delegate_names.insert(&delegate.name) {
                    return Err(format!("calls a second delegate named {}", delegate.name));
                }
                let fits =
                    |(given, taken): (NodeView<'_>, _)| given.tensor().is_some_and(|given| given.may_equal(taken));
                if operands.len() != delegate.inputs.len() || !node.inputs().zip(&delegate.inputs).all(fits) {
                    return Err(format!("does not pass what {} takes", delegate.name));
                }
                self.overwrites(node, delegate);
                Val::Tuple(delegate.outputs.as_slice().into())
            }
        })
    }

    fn overwrites(&mut self, node: NodeView<'_>, delegate: &crate::Delegate) {
        let mut inputs = HashSet::new();
        let mut outputs = HashSet::new();
        for pair in &delegate.compiled.overwrites {
            let types = delegate.inputs.get(pair.input).zip(delegate.outputs.get(pair.output));
            let alike =
                types.is_some_and(|(input, output)| (input.dtype, &input.shape) == (output.dtype, &output.shape));
            if !(alike && inputs.insert(pair.input) && outputs.insert(pair.output)) {
                self.report(node, &format!("cannot overwrite input {} with output {}", pair.input, pair.output));
            }
        }
    }

    fn results(&mut self, graph: &Graph, is_body: bool) {
        let tensor = |id: NodeId| graph.nodes.get(id.index()).and_then(|node| node.val.as_tensor());
        if graph.results().any(|id| tensor(id).is_none()) {
            self.violations.push("a result of the graph is not a tensor".into());
        }
        let mut written = HashSet::new();
        for write in graph.write_backs() {
            let keeps_type = tensor(write.target).zip(tensor(write.value)).is_some_and(|(old, new)| old.may_equal(new));
            let writable = || matches!(graph.node(write.target).kind, NodeKind::Input | NodeKind::State(_));
            if is_body || !keeps_type || !writable() || !written.insert(write.target) {
                self.violations.push(format!("node {} cannot be written back", write.target.index()));
            }
        }
    }

    fn report(&mut self, node: NodeView<'_>, problem: &str) {
        self.violations.push(format!("{}: {problem}", node.describe()));
    }
}
