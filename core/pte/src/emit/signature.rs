//! A method's inputs and outputs, in the form that ExecuTorch's own export gives them.

use depute_ir::{Arg, Graph, Interface, NodeId, NodeKind, NodeView, Slot, WriteBack};
use hashbrown::HashSet;

use super::values::Value;
use super::{Emitter, Results};
use crate::{Error, Result};

/// One slot for each of the graph's own, if the interface has none.
fn slots(given: &[Slot], count: usize) -> Vec<Slot> {
    if given.is_empty() { vec![Slot::Tensor; count] } else { given.to_vec() }
}

impl Emitter<'_> {
    /// All that the caller passes, and those of them that are the graph's inputs.
    pub(super) fn inputs(&mut self, graph: &Graph, interface: &Interface) -> Result<(Vec<Value>, Vec<Value>)> {
        let mut nodes = graph.inputs();
        let mut passed = Vec::new();
        let mut tensors = Vec::new();
        for slot in slots(&interface.inputs, graph.inputs().count()) {
            if let Slot::Fixed { value, .. } = &slot {
                passed.push(self.literal(value, "")?);
                continue;
            }
            let Some(node) = nodes.next() else { break };
            let Some(tensor) = node.tensor().filter(|_| !matches!(slot, Slot::Number)) else {
                return Err(Error::Unsupported(format!(
                    "the input `{}`, a number that varies; pass a tensor",
                    node.name
                )));
            };
            let value = self.temporary(tensor, node)?;
            self.memory.touch(value, 0);
            passed.push(value);
            tensors.push(value);
        }
        self.check_inputs(graph, interface, &tensors)?;
        Ok((passed, tensors))
    }

    /// The runtime takes any shape that fits a dynamic input's memory, so the program checks the rest.
    fn check_inputs(&mut self, graph: &Graph, interface: &Interface, values: &[Value]) -> Result<()> {
        let typed = graph.inputs().zip(values).filter_map(|(node, value)| Some((node, *value, node.tensor()?)));
        let dynamic: Vec<_> = typed.filter(|(_, _, tensor)| tensor.static_shape().is_none()).collect();
        dynamic.iter().try_for_each(|(node, value, tensor)| self.bind_symbols(*value, tensor, *node))?;
        for (node, value, tensor) in &dynamic {
            for (axis, declared) in tensor.shape.iter().enumerate() {
                let sizes = [self.measure(*value, axis), self.size(declared)?];
                let is_equal = self.arithmetic("eq", sizes);
                self.require(is_equal, *node)?;
            }
        }
        for (guard, (node, ..)) in interface.guards.iter().zip(dynamic.first().into_iter().cycle()) {
            let holds = self.truth(&guard.condition)?;
            self.require(holds, *node)?;
        }
        Ok(())
    }

    /// Writes the state back. The new values of the inputs that the model writes to come before its own outputs.
    pub(super) fn outputs(&mut self, graph: &Graph, interface: &Interface, results: &Results) -> Result<Vec<Value>> {
        let value_of = |id: NodeId| results[id.index()][0];
        let mut taken: HashSet<usize> =
            graph.inputs().filter_map(|node| self.memory.block(value_of(node.id()))).collect();
        let (to_inputs, to_state): (Vec<&WriteBack>, Vec<_>) =
            graph.write_backs().iter().partition(|write| matches!(graph.node(write.target).kind, NodeKind::Input));
        let mut outputs = Vec::new();
        for write in to_inputs {
            outputs.push(self.apart(value_of(write.value), graph.node(write.value), &mut taken)?);
        }
        let mut own = graph.outputs().iter();
        for slot in slots(&interface.outputs, graph.outputs().len()) {
            if let Slot::Fixed { value, .. } = &slot {
                outputs.push(self.literal(value, "")?);
                continue;
            }
            let Some(id) = own.next() else { break };
            outputs.push(match slot {
                Slot::Number => self.item(value_of(*id)),
                _ => self.apart(value_of(*id), graph.node(*id), &mut taken)?,
            });
        }
        // A new value that is some state's old one is copied before any is written.
        let mut writes = Vec::new();
        for write in to_state {
            let value = self.apart(value_of(write.value), graph.node(write.value), &mut HashSet::new())?;
            writes.push((value, value_of(write.target)));
        }
        writes.into_iter().for_each(|(value, state)| self.copy(value, state));
        outputs.iter().for_each(|output| self.memory.touch(*output, usize::MAX));
        Ok(outputs)
    }

    /// The value in a block of the arena that is not `taken`, and that then is.
    pub(super) fn apart(&mut self, value: Value, node: NodeView<'_>, taken: &mut HashSet<usize>) -> Result<Value> {
        let is_apart = self.memory.block(value).is_some_and(|block| taken.insert(block));
        let Some(tensor) = node.tensor().filter(|_| !is_apart) else { return Ok(value) };
        let copy = self.temporary(tensor, node)?;
        self.copy(value, copy);
        Ok(copy)
    }

    /// The one element of a tensor, as a number.
    pub(super) fn item(&mut self, tensor: Value) -> Value {
        let number = self.values.variable();
        self.kernel("aten::_local_scalar_dense", vec![tensor, number]);
        number
    }

    /// An argument with no tensor in it, for a parameter of the type `kind`.
    pub(super) fn literal(&mut self, arg: &Arg, kind: &str) -> Result<Value> {
        use crate::schema::{KernelTypes, Text, scalar_type};
        Ok(match arg {
            Arg::None => self.values.null(),
            _ if kind.starts_with("MemoryFormat") => self.values.null(),
            _ if kind.starts_with("float") && arg.as_f64().is_some() => self.values.double(arg.as_f64().unwrap_or(0.0)),
            _ if kind.starts_with("bool") && arg.as_f64().is_some() => self.values.bool(arg.as_f64() != Some(0.0)),
            Arg::Bool(value) => self.values.bool(*value),
            Arg::Int(size) => self.size(size)?,
            Arg::Float(value) => self.values.double(*value),
            Arg::Str(text) => self.values.add(KernelTypes::String(Text { string_val: text.to_string() })),
            Arg::DType(dtype) if scalar_type(*dtype).is_some() => {
                self.values.int(scalar_type(*dtype).unwrap_or(0).into())
            }
            _ => return Err(Error::Unsupported(format!("the argument {arg:?}"))),
        })
    }
}
