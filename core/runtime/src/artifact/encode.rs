use std::sync::Arc;

use depute_ir::{
    Arg, Delegate, Dim, Graph, ModuleCall, NodeId, NodeKind, NodeView, Op, Origin, Program, Slot, Storage, Symbol,
    TensorType, Val, Weight, WeightKind,
};
use hashbrown::{HashMap, HashSet};

use super::description::Description;
use super::wire;
use crate::{Package, Result};

/// The program, and the segments that it refers to by position. Storage that is used twice is one segment.
pub(super) fn program(program: &Program) -> Result<(Description, Vec<Storage>)> {
    let mut segments = Segments::default();
    let description = describe(program, &mut segments)?;
    Ok((description, segments.storages))
}

/// Like [`program`], for all the methods of a package.
pub(super) fn package(package: &Package) -> Result<(Description, Vec<Storage>)> {
    let mut segments = Segments::default();
    let mut first = None;
    let mut methods = Vec::new();
    for (name, program) in package.methods() {
        let description = describe(program, &mut segments)?;
        let sections = if first.is_some() { description.to_bytes()? } else { Vec::new() };
        first.get_or_insert(description);
        methods.push(wire::Method { name: name.to_owned(), sections });
    }
    if matches!(&methods[..], [lone] if lone.name == Package::FORWARD) {
        methods.clear();
    }
    Ok((Description { methods, ..first.unwrap_or_default() }, segments.storages))
}

fn describe(program: &Program, segments: &mut Segments) -> Result<Description> {
    let mut encoder = Encoder { symbols: program.symbols(), segments: std::mem::take(segments), ..Encoder::default() };
    let interface = program.interface();
    interface.guards.iter().for_each(|guard| guard.condition.for_each_symbol(&mut |symbol| _ = encoder.symbol(symbol)));
    encoder.wire.interface = wire::Interface {
        guards: interface
            .guards
            .iter()
            .map(|guard| (encoder.dim(&guard.condition), encoder.text(&guard.rule)))
            .collect(),
        inputs: interface.inputs.iter().map(|slot| encoder.slot(slot)).collect::<Result<_>>()?,
        outputs: interface.outputs.iter().map(|slot| encoder.slot(slot)).collect::<Result<_>>()?,
        input_tree: interface.input_tree.as_deref().map(|tree| encoder.text(tree)),
        output_tree: interface.output_tree.as_deref().map(|tree| encoder.text(tree)),
        argument_names: interface.argument_names.iter().map(|name| encoder.text(name)).collect(),
        gradients: interface.gradients.iter().map(|(output, name)| (*output as u32, encoder.text(name))).collect(),
        rank: interface.rank,
    };
    encoder.graph(program.graph())?;
    for symbol in std::mem::take(&mut encoder.symbols) {
        let name = encoder.text(symbol.name());
        encoder.wire.symbols.push((name, *symbol.range().start(), *symbol.range().end()));
    }
    *segments = encoder.segments;
    let Encoder { wire, signatures, blob_versions, delegate_buffers, .. } = encoder;
    Ok(Description { program: wire, signatures, blob_versions, delegate_buffers, ..Description::default() })
}

#[derive(Default)]
struct Segments {
    storages: Vec<Storage>,
    /// By key.
    positions: HashMap<String, u32>,
}

#[derive(Default)]
struct Encoder {
    wire: wire::Program,
    signatures: Vec<wire::Signature>,
    /// The ops that are in `signatures`.
    known_ops: HashSet<wire::Text>,
    blob_versions: Vec<wire::BlobVersion>,
    delegate_buffers: Vec<wire::DelegateBuffers>,
    segments: Segments,
    symbols: Vec<Symbol>,
    texts: HashMap<String, u32>,
    stacks: HashMap<Arc<[ModuleCall]>, u32>,
}

fn push<T>(table: &mut Vec<T>, item: T) -> u32 {
    table.push(item);
    (table.len() - 1) as u32
}

fn ids(ids: &[NodeId]) -> Vec<u32> {
    ids.iter().map(|id| id.index() as u32).collect()
}

fn unknown(what: &str) -> crate::Error {
    depute_ir::Error::Unsupported(format!("an artifact cannot hold this {what}")).into()
}

impl Encoder {
    fn text(&mut self, text: &str) -> wire::Text {
        *self.texts.entry_ref(text).or_insert_with(|| push(&mut self.wire.strings, text.to_owned()))
    }

    fn symbol(&mut self, symbol: &Symbol) -> u32 {
        let known = self.symbols.iter().position(|known| known == symbol);
        known.map_or_else(|| push(&mut self.symbols, symbol.clone()), |position| position as u32)
    }

    fn segment(&mut self, storage: &Storage) -> u32 {
        let Segments { storages, positions } = &mut self.segments;
        *positions.entry(storage.key()).or_insert_with(|| push(storages, storage.clone()))
    }

    fn dim(&mut self, dim: &Dim) -> wire::Dim {
        dim.as_const().map_or_else(|| wire::Dim::Expression(self.text(&dim.to_string())), wire::Dim::Const)
    }

    fn tensor_type(&mut self, tensor: &TensorType) -> wire::TensorType {
        let shape = tensor.shape.iter().map(|dim| self.dim(dim)).collect();
        wire::TensorType { dtype: self.text(tensor.dtype.name()), shape, requires_grad: tensor.requires_grad }
    }

    fn slot(&mut self, slot: &Slot) -> Result<wire::Slot> {
        Ok(match slot {
            Slot::Tensor => wire::Slot::Tensor,
            Slot::Number => wire::Slot::Number,
            Slot::Complex => wire::Slot::Complex,
            Slot::Fixed { name, value } => wire::Slot::Fixed(self.text(name), self.args(std::slice::from_ref(value))?),
            _ => return Err(unknown("interface")),
        })
    }

    fn origin(&mut self, origin: &Origin) -> u32 {
        let module_stack = self.stacks.get(&origin.module_stack).copied().unwrap_or_else(|| {
            let frames = origin
                .module_stack
                .iter()
                .map(|frame| (self.text(&frame.path), self.text(&frame.class), frame.call))
                .collect();
            *self.stacks.entry(origin.module_stack.clone()).or_insert(push(&mut self.wire.module_stacks, frames))
        });
        let source_fn = origin.source_fn.as_ref().map(|source| (self.text(&source.kind), source.instance));
        let stack_trace = origin.stack_trace.as_ref().map(|trace| self.text(trace));
        push(&mut self.wire.origins, wire::Origin { source_fn, module_stack, stack_trace })
    }

    fn graph(&mut self, graph: &Graph) -> Result<u32> {
        let nodes = graph.nodes().map(|node| self.node(node)).collect::<Result<_>>()?;
        let write_backs =
            graph.write_backs().iter().map(|write| (write.target.index() as u32, write.value.index() as u32)).collect();
        Ok(push(&mut self.wire.graphs, wire::Graph { nodes, outputs: ids(graph.outputs()), write_backs }))
    }

    fn node(&mut self, node: NodeView<'_>) -> Result<wire::Node> {
        let kind = match &node.kind {
            NodeKind::Input => wire::Kind::Input,
            NodeKind::Constant(weight) | NodeKind::State(weight) => wire::Kind::Weight(self.weight(weight)),
            NodeKind::Call(call) => {
                let defines = call.defines.iter().map(|symbol| self.symbol(symbol)).collect();
                wire::Kind::Call { op: self.op(&call.op), args: self.args(&call.args)?, defines }
            }
            NodeKind::GetItem { tuple, index } => {
                wire::Kind::GetItem { tuple: tuple.index() as u32, index: *index as u32 }
            }
            NodeKind::CallDelegate { delegate, operands } => {
                wire::Kind::CallDelegate { delegate: Box::new(self.delegate(delegate)), operands: ids(operands) }
            }
            _ => return Err(unknown("node")),
        };
        let val = match &node.val {
            Val::Tensor(tensor) => wire::Val::Tensor(self.tensor_type(tensor)),
            Val::Tuple(elements) => wire::Val::Tuple(elements.iter().map(|tensor| self.tensor_type(tensor)).collect()),
            Val::Size(size) => wire::Val::Size(self.dim(size)),
            _ => return Err(unknown("val")),
        };
        Ok(wire::Node {
            name: self.text(&node.name),
            kind,
            val,
            origin: node.origin.as_ref().map(|origin| self.origin(origin)),
        })
    }

    fn op(&mut self, op: &Op) -> wire::Op {
        let name = self.text(op.name());
        if !op.is_opaque() {
            if self.known_ops.insert(name) {
                let parameters = op.schema().parameters().iter().map(|parameter| parameter.name().to_owned());
                self.signatures.push(wire::Signature { op: op.name().to_owned(), parameters: parameters.collect() });
            }
            return wire::Op::Known(name);
        }
        let parameters = op.schema().parameters().iter().map(|parameter| self.text(parameter.name())).collect();
        wire::Op::Opaque { name, parameters, why: op.why_opaque().map(|why| self.text(why)) }
    }

    fn weight(&mut self, weight: &Weight) -> wire::Weight {
        let layout = weight.tensor.layout();
        let storage = weight.tensor.storage();
        let kind = match weight.kind {
            WeightKind::Parameter => wire::WeightKind::Parameter,
            WeightKind::Buffer => wire::WeightKind::Buffer,
            WeightKind::TransientBuffer => wire::WeightKind::TransientBuffer,
            _ => wire::WeightKind::Constant,
        };
        wire::Weight {
            name: self.text(&weight.name),
            kind,
            segment: (!storage.is_absent()).then(|| self.segment(storage)),
            strides: layout.strides.iter().map(|stride| *stride as u64).collect(),
            offset: layout.offset as u64,
        }
    }

    fn delegate(&mut self, delegate: &Delegate) -> wire::Delegate {
        let compiled = &delegate.compiled;
        let name = self.text(&delegate.name);
        if compiled.version != 0 {
            self.blob_versions.push(wire::BlobVersion { delegate: name, version: compiled.version });
        }
        if !delegate.buffers.is_empty() {
            let names = delegate.buffers.iter().map(|buffer| self.text(buffer)).collect();
            self.delegate_buffers.push(wire::DelegateBuffers { delegate: name, names });
        }
        wire::Delegate {
            name,
            backend: self.text(&delegate.backend),
            inputs: delegate.inputs.iter().map(|tensor| self.tensor_type(tensor)).collect(),
            symbols: delegate.symbols.iter().map(|symbol| self.symbol(symbol)).collect(),
            options: delegate.options.iter().map(|(name, value)| (self.text(name), self.text(value))).collect(),
            blob: compiled.blob.clone(),
            constants: compiled.constants.iter().map(|storage| self.segment(storage)).collect(),
            overwrites: compiled.overwrites.iter().map(|pair| (pair.input as u32, pair.output as u32)).collect(),
            ops: delegate
                .ops
                .iter()
                .map(|op| {
                    (self.text(&op.name), self.text(&op.target), op.origin.as_ref().map(|origin| self.origin(origin)))
                })
                .collect(),
            flops: delegate.flops,
        }
    }

    fn args(&mut self, args: &[Arg]) -> Result<Vec<wire::Arg>> {
        let mut flat = Vec::with_capacity(args.len());
        for arg in args {
            flat.push(match arg {
                Arg::None => wire::Arg::None,
                Arg::Bool(value) => wire::Arg::Bool(*value),
                Arg::Int(dim) => wire::Arg::Int(self.dim(dim)),
                Arg::Float(value) => wire::Arg::Float(*value),
                Arg::Str(text) => wire::Arg::Str(self.text(text)),
                Arg::DType(dtype) => wire::Arg::DType(self.text(dtype.name())),
                Arg::Value(id) => wire::Arg::Value(id.index() as u32),
                Arg::Number(id) => wire::Arg::Number(id.index() as u32),
                Arg::List(items) => wire::Arg::List(items.len() as u32),
                Arg::Graph(body) => wire::Arg::Graph(self.graph(body)?),
                _ => return Err(unknown("argument")),
            });
            if let Arg::List(items) = arg {
                flat.extend(self.args(items)?);
            }
        }
        Ok(flat)
    }
}
