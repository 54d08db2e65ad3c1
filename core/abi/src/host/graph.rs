//! A graph as a plugin reads it.

use std::cell::{OnceCell, RefCell};
use std::collections::BTreeMap;
use std::ptr::null;

use depute_ir::quantization::QuantizedOp;
use depute_ir::{Arg, Compiled, Graph, NodeId, NodeKind, NodeView, Program, Storage, Tensor, guarded};
use depute_runtime::BackendError;
use depute_runtime::artifact::{FORMAT_VERSION, embedded};

use super::quantized;
use crate::convert::{Arena, code_of};
use crate::types::*;

/// What a `DeputeGraph` is.
pub struct LentGraph<'a> {
    pub graph: &'a Graph,
    pub arena: Arena,
    nodes: Vec<OnceCell<*const DeputeNode>>,
    quantized_ops: OnceCell<Vec<QuantizedOp>>,
    /// The weights that have been handed out, by the address of their bytes.
    storages: RefCell<BTreeMap<usize, Storage>>,
    /// The first failure of a function that the plugin called.
    failure: OnceCell<String>,
}

impl<'a> LentGraph<'a> {
    /// Runs a hook on a graph. A failure of depute's own is the cause of whatever the hook made of it.
    pub fn lend<T>(
        graph: &'a Graph,
        hook: impl FnOnce(&LentGraph<'a>) -> Result<T, BackendError>,
    ) -> Result<T, BackendError> {
        let lent = LentGraph {
            graph,
            arena: Arena::default(),
            nodes: vec![OnceCell::new(); graph.node_count()],
            quantized_ops: OnceCell::new(),
            storages: RefCell::default(),
            failure: OnceCell::new(),
        };
        let outcome = hook(&lent);
        lent.failure.into_inner().map_or(outcome, |failure| Err(failure.into()))
    }

    pub fn handle(&self) -> *const DeputeGraph {
        std::ptr::from_ref(self).cast()
    }

    /// Keeps an error or a panic from crossing into the plugin.
    pub fn attempt<T>(&self, work: impl FnOnce() -> Result<Option<T>, BackendError>) -> Option<T> {
        guarded(work).map_err(|error| self.failure.set(error.to_string())).ok().flatten()
    }

    pub fn view(&self, node: u32) -> Option<NodeView<'a>> {
        let index = node as usize;
        (index < self.graph.node_count()).then(|| self.graph.node(NodeId::new(index)))
    }

    pub fn node(&self, number: u32) -> Option<*const DeputeNode> {
        let node = self.view(number)?;
        Some(*self.nodes[node.id().index()].get_or_init(|| self.arena.one(self.describe(node))))
    }

    fn describe(&self, node: NodeView<'_>) -> DeputeNode {
        let arena = &self.arena;
        let origin = node.origin.as_deref();
        let source_fn = origin.and_then(|origin| origin.source_fn.as_ref());
        let operands = node.operands();
        let results = node.val.tensors();
        DeputeNode {
            name: arena.text(&node.name),
            kind: match node.kind {
                NodeKind::Input => DeputeNodeKind::Input,
                NodeKind::Constant(_) => DeputeNodeKind::Constant,
                NodeKind::State(_) => DeputeNodeKind::State,
                NodeKind::GetItem { .. } => DeputeNodeKind::GetItem,
                NodeKind::CallDelegate { .. } => DeputeNodeKind::Delegate,
                _ => DeputeNodeKind::Call,
            },
            op: arena.text(node.op().map_or("", |op| op.name())),
            source_fn: arena.text(source_fn.map_or("", |call| &call.kind)),
            source_fn_instance: source_fn.map_or(0, |call| call.instance),
            module: arena.text(origin.and_then(|origin| origin.module()).unwrap_or_default()),
            operands: arena.list(operands.iter().copied().map(number_of)),
            operand_count: operands.len(),
            results: arena.list(results.iter().map(|tensor| arena.tensor_type(&node.name, tensor))),
            result_count: results.len(),
            item: if let NodeKind::GetItem { index, .. } = node.kind { index } else { 0 },
        }
    }

    pub fn argument(&self, node: u32, name: &str) -> Option<*const DeputeArgument> {
        let call = self.view(node)?.node().as_call()?;
        let argument = call.args.get(call.op.schema().position(name)?)?;
        Some(self.arena.one(self.describe_argument(argument)))
    }

    fn describe_argument(&self, argument: &Arg) -> DeputeArgument {
        let of_kind = |kind| DeputeArgument {
            kind,
            integer: 0,
            number: argument.as_f64().unwrap_or(0.0),
            text: c"".as_ptr(),
            node: argument.as_operand().map_or(DEPUTE_NO_NODE, number_of),
            items: null(),
            item_count: 0,
        };
        let with_integer = |kind, integer| DeputeArgument { integer, ..of_kind(kind) };
        let with_text = |kind, text: &str| DeputeArgument { text: self.arena.text(text), ..of_kind(kind) };
        match argument {
            Arg::None => of_kind(DeputeArgumentKind::None),
            Arg::Bool(value) => with_integer(DeputeArgumentKind::Bool, i64::from(*value)),
            Arg::Int(size) => match size.as_const() {
                Some(value) => with_integer(DeputeArgumentKind::Int, value),
                None => with_text(DeputeArgumentKind::Size, &size.to_string()),
            },
            Arg::Float(_) => of_kind(DeputeArgumentKind::Float),
            Arg::Str(text) => with_text(DeputeArgumentKind::String, text),
            Arg::DType(dtype) => with_integer(DeputeArgumentKind::Dtype, code_of(*dtype).into()),
            Arg::Value(_) | Arg::Number(_) => of_kind(DeputeArgumentKind::Node),
            Arg::List(items) => DeputeArgument {
                items: self.arena.list(items.iter().map(|item| self.describe_argument(item))),
                item_count: items.len(),
                ..of_kind(DeputeArgumentKind::List)
            },
            _ => of_kind(DeputeArgumentKind::Other),
        }
    }

    /// A dense form of it, which is kept.
    pub fn tensor(&self, tensor: &Tensor) -> Result<*const DeputeTensor, BackendError> {
        let dense = Box::new(tensor.contiguous()?);
        let described = self.arena.one(DeputeTensor::from(Tensor::as_ref(&dense)?));
        self.remember(dense.storage())?;
        self.arena.one(dense);
        Ok(described)
    }

    pub fn quantized_op(&self, position: usize) -> Result<Option<*const DeputeQuantizedOp>, BackendError> {
        let ops = self.quantized_ops.get_or_init(|| QuantizedOp::all(self.graph));
        ops.get(position).map(|op| Ok(self.arena.one(quantized::describe(self, op)?))).transpose()
    }

    pub fn encode(&self, format: u32) -> Result<*const DeputeCompiled, BackendError> {
        if format != FORMAT_VERSION {
            return Err(format!("it reads format version {format}, and this depute writes {FORMAT_VERSION}").into());
        }
        let encoded = embedded::write(&Program::new(self.graph.clone())?)?;
        encoded.constants.iter().try_for_each(|constant| self.remember(constant))?;
        lend_compiled(&encoded, &self.arena)
    }

    fn remember(&self, storage: &Storage) -> Result<(), BackendError> {
        if !storage.is_absent() {
            self.storages.borrow_mut().insert(storage.bytes()?.as_ptr().addr(), storage.clone());
        }
        Ok(())
    }

    /// These bytes without a copy, if they lie in a weight that the plugin was given.
    pub fn storage_of(&self, bytes: &[u8]) -> Option<Storage> {
        let address = bytes.as_ptr().addr();
        let storages = self.storages.borrow();
        let (start, storage) = storages.range(..=address).next_back()?;
        let part = address - start..address - start + bytes.len();
        if part == (0..storage.size()) { Some(storage.clone()) } else { storage.slice(part) }
    }
}

pub fn number_of(node: NodeId) -> u32 {
    node.index() as u32
}

/// The arena keeps all that it points to.
pub fn lend_compiled(compiled: &Compiled, arena: &Arena) -> Result<*const DeputeCompiled, BackendError> {
    let lend = |storage: &Storage| {
        let data = if storage.is_absent() { null() } else { storage.bytes()?.as_ptr().cast() };
        Ok(DeputeBytes { data, size: storage.size(), owner: arena.one(storage.clone()).cast() })
    };
    let constants = compiled.constants.iter().map(lend).collect::<Result<Vec<_>, BackendError>>()?;
    Ok(arena.one(DeputeCompiled {
        version: compiled.version,
        blob: arena.list(compiled.blob.iter().copied()),
        blob_size: compiled.blob.len(),
        constant_count: constants.len(),
        constants: arena.list(constants),
    }))
}
