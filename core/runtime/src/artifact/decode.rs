use std::sync::Arc;

use depute_ir::{
    Arg, Builder, Compiled, DType, Delegate, DelegatedOp, Dim, Graph, Guard, Interface, ModuleCall, NodeId, Op, Origin,
    Overwrite, Program, Slot, SourceFn, Storage, Strided, Symbol, Tensor, TensorType, Val, Weight, WeightKind,
};
use hashbrown::HashMap;

use super::description::Description;
use super::{damaged, wire};
use crate::{Error, Package, Result};

/// Lists and bodies nest no deeper than this, so that decoding cannot overflow the stack.
const DEEPEST: usize = 64;

pub(super) fn package(mut description: Description, segments: &[Storage]) -> Result<Package> {
    let mut stored = std::mem::take(&mut description.methods).into_iter();
    let first_name = stored.next().map_or(Package::FORWARD.to_owned(), |first| first.name);
    let mut methods = vec![(first_name, program(description, segments)?)];
    for wire::Method { name, sections } in stored {
        methods.push((name, program(Description::from_bytes(&sections)?, segments)?));
    }
    Package::as_stored(methods).map_err(|error| damaged(&error.to_string()))
}

pub(super) fn program(description: Description, segments: &[Storage]) -> Result<Program> {
    let Description { program: wire, signatures, blob_versions, delegate_buffers, .. } = description;
    let mut decoder = Decoder {
        strings: wire.strings.into_iter().map(Arc::from).collect(),
        symbols: Vec::new(),
        origins: Vec::new(),
        dims: HashMap::new(),
        parameters: signatures.into_iter().map(|signature| (signature.op, signature.parameters)).collect(),
        blob_versions: blob_versions.into_iter().map(|blob| (blob.delegate, blob.version)).collect(),
        delegate_buffers: delegate_buffers.into_iter().map(|held| (held.delegate, held.names)).collect(),
        segments,
        graphs: wire.graphs.into_iter().map(Some).collect(),
    };
    decoder.symbols = all(wire.symbols, |(name, min, max)| Ok(Symbol::new(&*decoder.text(name)?, min, max)))?;
    let frame = |(path, class, call)| Ok(ModuleCall::new(decoder.text(path)?, decoder.text(class)?, call));
    let stacks: Vec<Arc<[ModuleCall]>> = all(wire.module_stacks, |frames| Ok(all(frames, frame)?.into()))?;
    decoder.origins = all(wire.origins, |origin| {
        let source_fn =
            origin.source_fn.map(|(kind, instance)| decoder.text(kind).map(|kind| SourceFn::new(kind, instance)));
        let trace = origin.stack_trace.map(|trace| decoder.text(trace));
        Ok(Arc::new(Origin::new(source_fn.transpose()?, entry(&stacks, origin.module_stack)?, trace.transpose()?)))
    })?;
    let interface = decoder.interface(wire.interface)?;
    let graph = decoder.graph(decoder.graphs.len().wrapping_sub(1) as u32, 0)?;
    Ok(Program::with_interface(graph, interface)?)
}

struct Decoder<'a> {
    strings: Vec<Arc<str>>,
    symbols: Vec<Symbol>,
    origins: Vec<Arc<Origin>>,
    dims: HashMap<wire::Text, Dim>,
    /// By op, as they were when the artifact was written.
    parameters: HashMap<String, Vec<String>>,
    /// By the delegate's name.
    blob_versions: HashMap<wire::Text, u32>,
    /// Likewise.
    delegate_buffers: HashMap<wire::Text, Vec<wire::Text>>,
    segments: &'a [Storage],
    /// Each is taken when it is used, so none can contain itself.
    graphs: Vec<Option<wire::Graph>>,
}

fn all<T, U>(items: Vec<T>, decode: impl FnMut(T) -> Result<U>) -> Result<Vec<U>> {
    items.into_iter().map(decode).collect()
}

fn entry<T: Clone>(table: &[T], position: u32) -> Result<T> {
    table.get(position as usize).cloned().ok_or_else(|| damaged("it refers to an entry that is not there"))
}

fn id(position: u32) -> NodeId {
    NodeId::new(position as usize)
}

impl Decoder<'_> {
    fn text(&self, text: wire::Text) -> Result<Arc<str>> {
        entry(&self.strings, text)
    }

    fn string(&self, text: wire::Text) -> Result<String> {
        self.text(text).map(|text| text.to_string())
    }

    fn dtype(&self, name: wire::Text) -> Result<DType> {
        DType::from_name(&self.text(name)?).ok_or_else(|| damaged("a dtype is unknown"))
    }

    fn origin(&self, position: Option<u32>) -> Result<Option<Arc<Origin>>> {
        position.map(|position| entry(&self.origins, position)).transpose()
    }

    fn dim(&mut self, dim: wire::Dim) -> Result<Dim> {
        match dim {
            wire::Dim::Const(value) => Ok(value.into()),
            wire::Dim::Expression(text) if self.dims.contains_key(&text) => Ok(self.dims[&text].clone()),
            wire::Dim::Expression(text) => {
                let parsed = Dim::parse(&self.text(text)?, &self.symbols)?;
                Ok(self.dims.entry(text).or_insert(parsed).clone())
            }
        }
    }

    fn tensor_type(&mut self, tensor: wire::TensorType) -> Result<TensorType> {
        Ok(TensorType::new(self.dtype(tensor.dtype)?, all(tensor.shape, |dim| self.dim(dim))?)
            .with_grad(tensor.requires_grad))
    }

    fn interface(&mut self, wire: wire::Interface) -> Result<Interface> {
        let mut interface = Interface::default();
        interface.guards =
            all(wire.guards, |(condition, rule)| Ok(Guard::new(self.dim(condition)?, self.string(rule)?)))?;
        interface.inputs = all(wire.inputs, |slot| self.slot(slot))?;
        interface.outputs = all(wire.outputs, |slot| self.slot(slot))?;
        interface.input_tree = wire.input_tree.map(|tree| self.string(tree)).transpose()?;
        interface.output_tree = wire.output_tree.map(|tree| self.string(tree)).transpose()?;
        interface.argument_names = all(wire.argument_names, |name| self.string(name))?;
        interface.gradients = all(wire.gradients, |(output, name)| Ok((output as usize, self.string(name)?)))?;
        interface.rank = wire.rank;
        Ok(interface)
    }

    fn slot(&mut self, slot: wire::Slot) -> Result<Slot> {
        Ok(match slot {
            wire::Slot::Tensor => Slot::Tensor,
            wire::Slot::Number => Slot::Number,
            wire::Slot::Complex => Slot::Complex,
            wire::Slot::Fixed(name, value) => {
                Slot::Fixed { name: self.string(name)?, value: self.arg(&mut value.into_iter(), 0)? }
            }
        })
    }

    fn graph(&mut self, position: u32, depth: usize) -> Result<Graph> {
        let graph = self
            .graphs
            .get_mut(position as usize)
            .and_then(Option::take)
            .ok_or_else(|| damaged("a graph is missing"))?;
        let mut builder = Builder::new();
        for node in graph.nodes {
            let name = self.text(node.name)?;
            builder.set_origin(self.origin(node.origin)?);
            let added = self.node(&mut builder, &name, node, depth)?;
            builder.rename(added, name);
        }
        graph.write_backs.into_iter().for_each(|(target, value)| builder.write_back(id(target), id(value)));
        Ok(builder.finish(graph.outputs.into_iter().map(id).collect()))
    }

    fn node(&mut self, builder: &mut Builder, name: &str, node: wire::Node, depth: usize) -> Result<NodeId> {
        let val = match node.val {
            wire::Val::Tensor(tensor) => Val::Tensor(self.tensor_type(tensor)?),
            wire::Val::Tuple(elements) => Val::Tuple(all(elements, |tensor| self.tensor_type(tensor))?.into()),
            wire::Val::Size(size) => Val::Size(self.dim(size)?),
        };
        let added = match node.kind {
            wire::Kind::Input => return Ok(builder.input(name, val)),
            wire::Kind::Call { op, args, defines } => {
                let mut flat = args.into_iter();
                let mut args = Vec::new();
                while flat.len() > 0 {
                    args.push(self.arg(&mut flat, depth)?);
                }
                let op = self.op(op)?;
                let args = self.in_todays_order(&op, args)?;
                let defines = all(defines, |symbol| entry(&self.symbols, symbol))?;
                return Ok(builder.call_as(&op, args, val, defines));
            }
            wire::Kind::Weight(weight) => builder.weight(name, self.weight(weight, &val)?),
            wire::Kind::GetItem { tuple, index } => builder.get_item(id(tuple), index as usize)?,
            wire::Kind::CallDelegate { delegate, operands } => {
                builder.call_delegate(Arc::new(self.delegate(*delegate, &val)?), operands.into_iter().map(id).collect())
            }
        };
        builder.refine(added, val)?;
        Ok(added)
    }

    fn op(&self, op: wire::Op) -> Result<Op> {
        match op {
            wire::Op::Known(name) => {
                let name = self.text(name)?;
                Op::find(&name).cloned().ok_or_else(|| Error::UnknownOps(vec![format!("{name}, from a later release")]))
            }
            wire::Op::Opaque { name, parameters, why } => {
                let parameters = all(parameters, |name| self.text(name))?;
                let why = why.map(|why| self.string(why)).transpose()?;
                Ok(Op::opaque(&self.text(name)?, parameters.iter().map(|name| &**name), why))
            }
        }
    }

    /// Matches stored arguments to parameters by name. One that the op has gained since takes its default.
    fn in_todays_order(&self, op: &Op, stored: Vec<Arg>) -> Result<Vec<Arg>> {
        if op.is_opaque() {
            return Ok(stored);
        }
        let names = self.parameters.get(op.name()).filter(|names| names.len() == stored.len());
        let names = names.ok_or_else(|| damaged("a call does not fit its op's signature"))?;
        if let Some(unknown) = names.iter().find(|name| op.schema().position(name).is_none()) {
            return Err(Error::NeedsUpgrade(format!("the parameter `{unknown}` of {}", op.name())));
        }
        Ok(op.schema().bind(names.iter().map(String::as_str).zip(stored).collect())?)
    }

    fn weight(&self, weight: wire::Weight, val: &Val) -> Result<Weight> {
        let typed = val.as_tensor().and_then(|tensor| Some((tensor.dtype, tensor.static_shape()?)));
        let (dtype, shape) = typed.ok_or_else(|| damaged("a weight has no fixed shape"))?;
        let count = |value: u64| usize::try_from(value).unwrap_or(usize::MAX);
        let layout =
            Strided { shape, strides: weight.strides.into_iter().map(count).collect(), offset: count(weight.offset) };
        let storage = weight.segment.map_or(Ok(Storage::absent()), |segment| entry(self.segments, segment))?;
        let kind = match weight.kind {
            wire::WeightKind::Parameter => WeightKind::Parameter,
            wire::WeightKind::Buffer => WeightKind::Buffer,
            wire::WeightKind::TransientBuffer => WeightKind::TransientBuffer,
            wire::WeightKind::Constant => WeightKind::Constant,
        };
        Ok(Weight::new(self.string(weight.name)?, kind, Tensor::new(dtype, layout, storage)?))
    }

    fn delegate(&mut self, wire: wire::Delegate, val: &Val) -> Result<Delegate> {
        let inputs = all(wire.inputs, |tensor| self.tensor_type(tensor))?;
        let mut delegate =
            Delegate::new(self.string(wire.name)?, self.string(wire.backend)?, inputs, val.tensors().to_vec());
        delegate.symbols = all(wire.symbols, |symbol| entry(&self.symbols, symbol))?;
        delegate.compiled = Compiled::new(wire.blob, all(wire.constants, |segment| entry(self.segments, segment))?);
        delegate.compiled.version = self.blob_versions.get(&wire.name).copied().unwrap_or(0);
        delegate.compiled.overwrites =
            all(wire.overwrites, |(input, output)| Ok(Overwrite { input: input as usize, output: output as usize }))?;
        delegate.ops = all(wire.ops, |(name, target, origin)| {
            Ok(DelegatedOp::new(self.text(name)?, self.text(target)?, self.origin(origin)?))
        })?;
        delegate.options.extend(all(wire.options, |(name, value)| Ok((self.string(name)?, self.string(value)?)))?);
        delegate.flops = wire.flops;
        delegate.buffers = all(self.delegate_buffers.remove(&wire.name).unwrap_or_default(), |name| self.string(name))?;
        Ok(delegate)
    }

    fn arg(&mut self, flat: &mut std::vec::IntoIter<wire::Arg>, depth: usize) -> Result<Arg> {
        let next = flat.next().filter(|_| depth < DEEPEST);
        let next = next.ok_or_else(|| damaged("an argument is cut short or nested too deeply"))?;
        Ok(match next {
            wire::Arg::None => Arg::None,
            wire::Arg::Bool(value) => Arg::Bool(value),
            wire::Arg::Int(dim) => Arg::Int(self.dim(dim)?),
            wire::Arg::Float(value) => Arg::Float(value),
            wire::Arg::Str(text) => Arg::Str(self.text(text)?),
            wire::Arg::DType(name) => Arg::DType(self.dtype(name)?),
            wire::Arg::Value(position) => Arg::Value(id(position)),
            wire::Arg::Number(position) => Arg::Number(id(position)),
            wire::Arg::List(count) => Arg::List((0..count).map(|_| self.arg(flat, depth + 1)).collect::<Result<_>>()?),
            wire::Arg::Graph(position) => self.graph(position, depth + 1)?.into(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::artifact::encode;

    /// The call `aten.sub(%x, 5, alpha=3)`, as a release with other parameters would have stored it.
    fn stored_with(change: impl FnOnce(&mut Vec<String>, &mut Vec<wire::Arg>)) -> Result<String> {
        let text = "%x = input : f32[2]  %y = aten.sub.Tensor(%x, 5, 3)  return (%y)";
        let (mut description, _) = encode::program(&text.parse().unwrap()).unwrap();
        let wire::Kind::Call { args, .. } = &mut description.program.graphs[0].nodes[1].kind else { panic!() };
        change(&mut description.signatures[0].parameters, args);
        Ok(program(description, &[])?.to_string())
    }

    #[test]
    fn a_parameter_that_an_op_has_gained_takes_its_default() {
        let read = stored_with(|names, args| {
            names.pop();
            args.pop();
        });
        assert!(read.unwrap().contains("aten.sub.Tensor(%x, 5, 1)"));
    }

    #[test]
    fn arguments_follow_their_names() {
        let read = stored_with(|names, _| names.swap(1, 2));
        assert!(read.unwrap().contains("aten.sub.Tensor(%x, 3, 5)"));
    }

    #[test]
    fn a_parameter_from_a_later_release_asks_for_an_upgrade() {
        let read = stored_with(|names, args| {
            names.push("saturates".into());
            args.push(wire::Arg::Bool(true));
        });
        assert!(matches!(read, Err(Error::NeedsUpgrade(what)) if what.contains("`saturates` of aten.sub.Tensor")));
    }
}
