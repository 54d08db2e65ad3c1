//! Builds the launch plan and gathers the kernels' text.

use std::sync::Arc;

use depute_fusion::{FusedOp, updates_in_place};
use depute_ir::ops::Args;
use depute_ir::{
    Arg, Builder, DType, Dim, Error, Graph, Layout, NodeId, NodeView, Overwrite, Program, Result, Storage, Strided,
    Tensor, TensorType, Val, args,
};
use hashbrown::{HashMap, HashSet};

use super::SymbolicTensor;
use super::kernel::{KernelText, THREADS};
use crate::plan::{BufferOp, LaunchOp};

const PRELUDE: [&str; 4] = [
    include_str!("prelude/basics.cu"),
    include_str!("prelude/words.cu"),
    include_str!("prelude/products.cu"),
    include_str!("prelude/attention.cu"),
];

pub struct CudaPlanner<'a> {
    pub graph: &'a Graph,
    pub allows_tf32: bool,
    pub use_counts: Vec<u32>,
    /// What each node so far gives. A loop that is left to its reader gives nothing.
    pub values: Vec<Vec<SymbolicTensor>>,
    pub in_place: HashSet<NodeId>,
    /// Whether the launches that follow only serve to undo a run.
    undoing: bool,
    /// One for the sizes with which the launches that follow are started, and otherwise zero.
    pub condition: Dim,
    overwrites: &'a [Overwrite],
    plan: Builder,
    site: String,
    source: String,
    /// The names of the kernels and the keys of the checks so far.
    known: HashSet<String>,
    constants: HashMap<(String, DType), NodeId>,
}

impl<'a> CudaPlanner<'a> {
    pub fn new(graph: &'a Graph, overwrites: &'a [Overwrite], allows_tf32: bool) -> Self {
        CudaPlanner {
            graph,
            allows_tf32,
            use_counts: graph.use_counts(),
            values: Vec::new(),
            in_place: updates_in_place(graph, overwrites),
            undoing: false,
            condition: 1.into(),
            overwrites,
            plan: Builder::default(),
            site: String::new(),
            source: PRELUDE.join("\n"),
            known: HashSet::new(),
            constants: HashMap::new(),
        }
    }

    /// Has the shape rule of a call with symbolic sizes run again when they are known.
    pub fn check_later(&mut self, node: NodeView<'_>) {
        let mut is_symbolic = false;
        node.inputs().chain([node]).for_each(|own| own.for_each_symbol(&mut |_| is_symbolic = true));
        if is_symbolic {
            self.keep_as_check(node);
        }
    }

    pub fn keep_as_check(&mut self, node: NodeView<'_>) {
        let Some(call) = node.as_call() else { return };
        let mut typed = |leaf: &Arg| {
            Ok::<_, Error>(leaf.as_operand().map_or(leaf.clone(), |id| (*node.sibling(id).val.to_string()).into()))
        };
        let key: Vec<_> = call.args.iter().map(|arg| arg.try_map_leaves(&mut typed).ok()).collect();
        if self.known.insert(format!("{:?}{key:?}{}", call.op, node.val)) {
            self.plan.set_origin(node.origin.clone());
            let mut stand_in = |id| BufferOp { kept: false }.emit(&mut self.plan, node.sibling(id).val.clone());
            let args = call.args.iter().map(|arg| arg.map_operands(&mut stand_in)).collect();
            let check = self.plan.call_as(&call.op, args, node.val.clone(), Vec::new());
            self.plan.rename(check, node.name.clone());
        }
    }

    /// Has a run fail with `message` unless `condition` holds.
    pub fn require(&mut self, condition: Dim, message: &str) -> Result<()> {
        if condition != 1 {
            self.plan.call("aten._assert_scalar", args![condition, message])?;
        }
        Ok(())
    }

    /// What `launches` launches runs only if the steps so far have to be undone.
    pub fn for_undoing(&mut self, launches: impl FnOnce(&mut Self)) {
        self.undoing = true;
        launches(self);
        self.undoing = false;
    }

    /// What `launches` launches runs only for the sizes that make `condition` one.
    pub fn when(&mut self, condition: &Dim, launches: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let outer = self.condition.clone();
        self.condition = &outer * condition;
        let outcome = if self.condition == 0 { Ok(()) } else { launches(self) };
        self.condition = outer;
        outcome
    }

    /// The prelude's name for how tensor cores take a dtype, if they may.
    pub fn word_format(&self, dtype: DType) -> Option<&'static str> {
        match dtype {
            DType::F16 => Some("TWO_F16"),
            DType::BF16 => Some("TWO_BF16"),
            DType::F32 if self.allows_tf32 => Some("TF32"),
            _ => None,
        }
    }

    pub fn begin(&mut self, node: NodeView<'_>) {
        self.plan.set_origin(None);
        self.site = node.describe();
    }

    /// Adds to what is said of the current node if it faults.
    pub fn explain_fault(&mut self, message: &str) {
        self.site = format!("{}: {message}", self.site);
    }

    /// A constant is its whole storage, so that every view of it shares one upload.
    pub fn leaf(&mut self, node: NodeView<'_>) -> Result<SymbolicTensor> {
        let tensor = node.tensor().ok_or_else(|| Error::Unsupported("an input is no tensor".into()))?;
        let Some(constant) = node.as_constant() else {
            let buffer = self.plan.input(&node.name, tensor.clone());
            return Ok(SymbolicTensor { buffer, dtype: tensor.dtype, layout: Layout::contiguous(&tensor.shape) });
        };
        let storage = constant.storage();
        let dtype = constant.dtype();
        let whole = constant.with_layout(Strided::contiguous(&[storage.size() / dtype.size()]))?;
        let buffer =
            *self.constants.entry((storage.key(), dtype)).or_insert_with(|| self.plan.constant(&node.name, whole));
        Ok(SymbolicTensor { buffer, dtype, layout: constant.layout().symbolic() })
    }

    pub fn value(&self, id: NodeId) -> SymbolicTensor {
        self.values[id.index()][0].clone()
    }

    pub fn operand(&self, args: &Args<'_>, name: &str) -> Result<SymbolicTensor> {
        Ok(self.value(args.operand(name)?))
    }

    pub fn optional(&self, args: &Args<'_>, name: &str) -> Option<SymbolicTensor> {
        args.get(name).as_operand().map(|id| self.value(id))
    }

    /// A new contiguous value. One that is `kept` outlasts the run.
    pub fn buffer(&mut self, dtype: DType, shape: &[Dim], kept: bool) -> SymbolicTensor {
        let buffer = BufferOp { kept }.emit(&mut self.plan, TensorType::new(dtype, shape).into());
        SymbolicTensor { buffer, dtype, layout: Layout::contiguous(shape) }
    }

    /// A new contiguous value for each of a node's results.
    pub fn results(&mut self, node: NodeView<'_>) -> Vec<SymbolicTensor> {
        node.val.tensors().iter().map(|tensor| self.buffer(tensor.dtype, &tensor.shape, false)).collect()
    }

    pub fn step(&mut self, op: &impl FusedOp) {
        op.emit(&mut self.plan, Val::Tuple(Arc::new([])));
    }

    pub fn launch(&mut self, mut kernel: KernelText, blocks: Dim, threads: usize) {
        if blocks == 0 {
            return;
        }
        let buffers: Vec<NodeId> = kernel.buffers.iter().map(|(buffer, ..)| *buffer).collect();
        buffers
            .iter()
            .filter_map(|buffer| self.plan.node(*buffer).tensor())
            .for_each(|whole| kernel.allow_for(&whole.numel()));
        let (name, text) = kernel.finish(threads);
        if self.known.insert(name.clone()) {
            self.source.push_str(&text);
        }
        let site = kernel.can_fault().then(|| self.site.as_str().into());
        let sizes = kernel.sizes;
        let blocks = blocks * &self.condition;
        self.step(&LaunchOp { kernel: name.into(), buffers, sizes, blocks, threads, site, undoes: self.undoing });
    }

    /// Launches a kernel that has a thread for each position in `shape`.
    pub fn launch_over(&mut self, kernel: KernelText, shape: &[Dim]) {
        self.launch(kernel, Dim::product(shape).ceil_div(THREADS), THREADS);
    }

    /// `from` is broadcast and converted.
    pub fn copy(&mut self, from: &SymbolicTensor, to: &SymbolicTensor) {
        let (mut kernel, point) = KernelText::over(to.shape());
        let element = kernel.load(&from.broadcast_to(to.shape()), &point);
        kernel.store(to, &point, &element);
        self.launch_over(kernel, to.shape());
    }

    /// A contiguous copy.
    pub fn copy_of(&mut self, value: &SymbolicTensor) -> SymbolicTensor {
        let copy = self.buffer(value.dtype, value.shape(), false);
        self.copy(value, &copy);
        copy
    }

    /// Each output is a whole buffer of its own, or the input that it overwrites.
    pub fn finish(mut self) -> Result<Program> {
        let mut outputs = Vec::new();
        for (position, id) in self.graph.outputs().iter().enumerate() {
            let value = self.value(*id);
            let buffer = self.plan.node(value.buffer);
            let is_whole = value.layout.is_contiguous()
                && value.layout.offset == 0
                && buffer.tensor().is_some_and(|whole| whole.numel() == Dim::product(value.shape()));
            let is_own = is_whole && buffer.is(BufferOp::NAME) && !outputs.contains(&value.buffer);
            let is_overwritten = self.overwrites.iter().any(|pair| pair.output == position);
            outputs.push(if is_own || is_overwritten { value.buffer } else { self.copy_of(&value).buffer });
        }
        let text = Tensor::new(DType::U8, Strided::contiguous(&[self.source.len()]), Storage::new(self.source))?;
        self.plan.constant("source", text);
        Program::new(self.plan.finish(outputs))
    }
}
