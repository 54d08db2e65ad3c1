//! Turns a prepared graph into a table of values and a list of instructions on them.

mod calls;
mod control;
mod memory;
mod signature;
mod sizes;
mod values;

use depute_ir::{Graph, Interface, NodeKind, NodeView};
use hashbrown::HashMap;

use crate::schema::*;
use crate::segments::Segments;
use crate::{Error, Payload, Result};
use memory::Memory;
pub use memory::SharedState;
use sizes::KnownSizes;
use values::{Value, Values};

struct Emitter<'a> {
    segments: &'a mut Segments,
    state: &'a mut SharedState,
    values: Values,
    memory: Memory,
    sizes: KnownSizes,
    instructions: Vec<InstructionArguments>,
    operators: Vec<Operator>,
    operator_positions: HashMap<String, i32>,
    delegates: Vec<BackendDelegate>,
}

/// The values that each node of one graph has given so far.
type Results = Vec<Vec<Value>>;

pub fn method(
    name: &str,
    graph: &Graph,
    interface: &Interface,
    segments: &mut Segments,
    state: &mut SharedState,
) -> Result<ExecutionPlan> {
    let mut emitter = Emitter {
        segments,
        state,
        values: Values::default(),
        memory: Memory::default(),
        sizes: KnownSizes::default(),
        instructions: Vec::new(),
        operators: Vec::new(),
        operator_positions: HashMap::new(),
        delegates: Vec::new(),
    };
    let (inputs, tensors) = emitter.inputs(graph, interface)?;
    let results = emitter.nodes(graph, &tensors)?;
    let outputs = emitter.outputs(graph, interface, &results)?;
    let Emitter { mut values, memory, instructions, operators, delegates, .. } = emitter;
    let arena_bytes = memory.plan(&mut values)?;
    let instructions = instructions.into_iter().map(|instr_args| Instruction { instr_args }).collect();
    Ok(ExecutionPlan {
        name: name.to_owned(),
        container_meta_type: ContainerMetadata {
            encoded_inp_str: interface.input_tree.clone().unwrap_or_default(),
            encoded_out_str: interface.output_tree.clone().unwrap_or_default(),
        },
        values: values.finish(),
        chains: vec![Chain { inputs: inputs.clone(), outputs: outputs.clone(), instructions }],
        inputs,
        outputs,
        operators,
        delegates,
        // The first stands for the constants, and is never read.
        non_const_buffer_sizes: vec![0, arena_bytes],
    })
}

impl Emitter<'_> {
    fn nodes(&mut self, graph: &Graph, inputs: &[Value]) -> Result<Results> {
        let mut inputs = inputs.iter().copied();
        let mut results = Results::with_capacity(graph.node_count());
        for node in graph.nodes() {
            let own = match &node.kind {
                NodeKind::Input => Vec::from_iter(inputs.next()),
                NodeKind::Constant(weight) => vec![self.constant(&weight.tensor, node)?],
                NodeKind::State(weight) => vec![self.state_tensor(weight, node)?],
                NodeKind::GetItem { tuple, index } => vec![results[tuple.index()][*index]],
                NodeKind::CallDelegate { .. } => self.delegate(node, &results)?,
                _ => self.call(node, &results)?,
            };
            results.push(own);
        }
        Ok(results)
    }

    fn delegate(&mut self, node: NodeView<'_>, results: &Results) -> Result<Vec<Value>> {
        let Some(delegate) = node.as_delegate() else { return Ok(Vec::new()) };
        let payload = Payload::of(&delegate.compiled).filter(|_| delegate.compiled.overwrites.is_empty());
        let payload = payload.ok_or_else(|| Error::ForeignDelegate {
            delegate: delegate.name.clone(),
            backend: delegate.backend.clone(),
        })?;
        let processed = BackendDelegateDataReference { location: IN_SEGMENT, index: self.segments.payload(&payload)? };
        let compile_specs = payload.compile_specs.into_iter().map(|(key, value)| CompileSpec { key, value }).collect();
        let delegate_index = self.delegates.len() as i32;
        self.delegates.push(BackendDelegate { id: payload.backend_id, processed, compile_specs });

        let outputs = self.result_tensors(node)?;
        let args = node.operands().iter().map(|id| results[id.index()][0]).chain(outputs.iter().copied()).collect();
        self.push(InstructionArguments::DelegateCall(DelegateCall { delegate_index, args }));
        Ok(outputs)
    }

    /// `name` is such as `aten::add.out`. `args` has the results too.
    fn kernel(&mut self, name: &str, args: Vec<Value>) {
        let op_index = *self.operator_positions.entry_ref(name).or_insert_with(|| {
            let (name, overload) = name.split_once('.').unwrap_or((name, ""));
            self.operators.push(Operator { name: name.into(), overload: overload.into() });
            self.operators.len() as i32 - 1
        });
        self.push(InstructionArguments::KernelCall(KernelCall { op_index, args }));
    }

    /// An `out` variant is given its results once as parameters, and again as what it returns.
    fn out_kernel(&mut self, name: &str, mut args: Vec<Value>, outputs: &[Value]) {
        args.extend(outputs);
        args.push(match outputs {
            [only] => *only,
            several => self.values.add(KernelTypes::TensorList(TensorList { items: several.to_vec() })),
        });
        self.kernel(name, args);
    }

    /// Gives `to` the shape and the elements of `from`.
    fn copy(&mut self, from: Value, to: Value) {
        let memory_format = self.values.null();
        self.out_kernel("aten::clone.out", vec![from, memory_format], &[to]);
    }

    fn push(&mut self, instruction: InstructionArguments) {
        let args = match &instruction {
            InstructionArguments::KernelCall(call) => &call.args[..],
            InstructionArguments::DelegateCall(call) => &call.args[..],
            InstructionArguments::JumpFalseCall(jump) => &[jump.cond_value_index],
        };
        for value in args.iter().flat_map(|arg| [arg].into_iter().chain(self.values.members(*arg))) {
            self.memory.touch(*value, self.instructions.len());
        }
        self.instructions.push(instruction);
    }
}
