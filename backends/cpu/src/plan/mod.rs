//! From a compiled program and a set of sizes to a list of kernels.
//!
//! Every tensor is a [`PlannedTensor`](crate::kernels::PlannedTensor): strides over a buffer. A view makes a new one
//! and no work. A kernel says which layouts it can read, and a copy is made only where the one at hand is not among
//! them.

mod attention;
mod compact;
mod convolution;
mod general;
mod join;
mod packing;
mod planner;
mod products;
mod red_zones;
mod rows;
mod schedule;
mod window_rows;

use std::sync::Arc;

use depute_fusion::{AttentionOp, Expression, FusedOp, LoopOp, NormOp, updates_in_place};
use depute_ir::once::OnceBox;
use depute_ir::{
    Delegate, Error, Graph, NodeId, NodeKind, NodeView, Op, Overwrite, Program, Result, Sizes, Tensor, passes,
};
use depute_runtime::{BackendError, artifact};
use hashbrown::{HashMap, HashSet};

use crate::InstructionSet;
use crate::fused::{
    CompactConvolutionOp, CompactGroupedMatmulOp, CompactLookupOp, CompactMatmulOp, ConvolutionOp, DepthwiseOp,
    DynamicQuantizeOp, GroupedMatmulOp, IntegerDepthwiseOp, LookupOp, MatmulOp, PackOp, PoolOp, PrefixAttentionOp,
    RotaryOp, RowSumsOp, VarianceOp, is_tuned_dtype,
};
use crate::options::{Arithmetic, CpuOptions};
#[cfg(feature = "compile")]
pub use convolution::saved_by_winograd;
use planner::CpuPlanner;
pub use schedule::CpuSchedule;

/// What all the plans of one delegate share.
pub struct CpuProgram {
    program: Program,
    instructions: InstructionSet,
    arithmetic: Arithmetic,
    overwrites: Vec<Overwrite>,
    /// The updates that lead from an overwritten input to its output.
    in_place: HashSet<NodeId>,
    /// For each node, the last one that reads it; past them all for an output.
    last_readers: Vec<usize>,
    constants: HashMap<NodeId, Arc<Tensor>>,
    expressions: HashMap<NodeId, Expression>,
    kinds_of_views: HashMap<NodeId, usize>,
    /// Winograd's form of each constant that is a filter, made when a plan first wants it.
    transformed: HashMap<NodeId, OnceBox<Tensor>>,
}

fn malformed(what: &str) -> Error {
    Error::Invalid(format!("the compiled code is malformed: {what}"))
}

fn require(holds: bool, what: &str) -> Result<()> {
    if holds { Ok(()) } else { Err(malformed(what)) }
}

impl CpuProgram {
    pub fn load(delegate: &Delegate, instructions: InstructionSet) -> Result<CpuProgram, BackendError> {
        let program = without_composites(artifact::embedded::program_of(delegate)?)?;
        let graph = program.graph();
        let overwrites = delegate.compiled.overwrites.clone();
        let in_place = updates_in_place(graph, &overwrites);
        let mut constants = HashMap::new();
        let mut expressions = HashMap::new();
        for node in graph.nodes() {
            if let Some(tensor) = node.as_constant() {
                let is_aligned = tensor.storage().bytes()?.as_ptr().addr().is_multiple_of(tensor.dtype().size());
                constants.insert(node.id(), Arc::new(if is_aligned { tensor.clone() } else { tensor.contiguous()? }));
            }
            if let Some(pack) = PackOp::of(node)? {
                let columns = node.sibling(pack.columns).node().as_constant();
                let columns = columns.filter(|columns| is_packable(columns)).ok_or_else(|| malformed("a pack"))?;
                constants.insert(node.id(), packing::pack_once(columns.clone())?);
            }
            if let Some(body) = node.bodies().next() {
                expressions.insert(node.id(), Expression::of(body)?);
            }
        }
        let transformed = constants.keys().map(|id| (*id, OnceBox::new())).collect();
        let arithmetic = CpuOptions::of(&delegate.options)?.arithmetic;
        let last_readers = last_readers(graph);
        Ok(CpuProgram {
            kinds_of_views: general::kinds_of_views(graph),
            program,
            instructions,
            arithmetic,
            overwrites,
            in_place,
            last_readers,
            constants,
            expressions,
            transformed,
        })
    }
}

/// The compiler leaves none, but an op that was a primitive when a blob was written may be a composite now.
fn without_composites(program: Program) -> Result<Program> {
    if !program.graph().nodes().any(|node| node.op().is_some_and(Op::is_composite)) {
        return Ok(program);
    }
    Program::new(passes::decompose(program.graph(), |_| false)?)
}

fn is_packable(columns: &Tensor) -> bool {
    columns.shape().len() >= 3 && is_tuned_dtype(columns.dtype())
}

fn last_readers(graph: &Graph) -> Vec<usize> {
    let mut last = vec![0; graph.node_count()];
    for node in graph.nodes() {
        node.operands().iter().for_each(|operand| last[operand.index()] = node.id().index());
    }
    graph.outputs().iter().for_each(|output| last[output.index()] = usize::MAX);
    last
}

pub fn schedule(source: &Arc<CpuProgram>, sizes: &Sizes, threads: usize) -> Result<CpuSchedule> {
    let mut planner = CpuPlanner::new(source, sizes, threads);
    let mut inputs = 0..;
    for node in source.program.graph().nodes() {
        planner.current = node.id();
        let values = match &node.kind {
            NodeKind::Input => vec![planner.input(node, inputs.next().unwrap_or_default())?],
            _ if source.constants.contains_key(&node.id()) => vec![planner.constant(&source.constants[&node.id()])],
            NodeKind::GetItem { tuple, index } => {
                planner.values[tuple.index()].get(*index).cloned().into_iter().collect()
            }
            _ => call(&mut planner, node)
                .map_err(|error| if let Error::At { .. } = error { error } else { error.at(node) })?,
        };
        planner.record(values);
    }
    planner.finish(source.clone())
}

fn call(planner: &mut CpuPlanner<'_>, node: NodeView<'_>) -> Result<Vec<crate::kernels::PlannedTensor>> {
    let args = node.args().ok_or_else(|| malformed("a node is no call"))?;
    if !args.op().is_opaque() {
        return general::call(planner, node);
    }
    if let Some(op) = DynamicQuantizeOp::of(node)? {
        return compact::dynamic_quantize(planner, &op);
    }
    let result = node.tensor().ok_or_else(|| malformed("a fused op gives no tensor"))?;
    let shape = planner.sizes.shape(&result.shape)?;
    if shape.contains(&0) {
        return Ok(vec![planner.allocate(result.dtype, &shape)?]);
    }
    let value = match args.op().name() {
        LoopOp::NAME => general::fused_loop(planner, &LoopOp::decode(&args)?, result.dtype, &shape),
        MatmulOp::NAME => products::matmul(planner, &MatmulOp::decode(&args)?, &shape),
        ConvolutionOp::NAME => convolution::convolution(planner, &ConvolutionOp::decode(&args)?, &shape),
        DepthwiseOp::NAME => convolution::depthwise(planner, &DepthwiseOp::decode(&args)?, &shape),
        PoolOp::NAME => convolution::pool(planner, &PoolOp::decode(&args)?, &shape),
        AttentionOp::NAME => attention::masked(planner, &AttentionOp::decode(&args)?, &shape),
        PrefixAttentionOp::NAME => attention::over_prefixes(planner, &PrefixAttentionOp::decode(&args)?, &shape),
        GroupedMatmulOp::NAME => products::grouped_matmul(planner, &GroupedMatmulOp::decode(&args)?, &shape),
        CompactGroupedMatmulOp::NAME => {
            compact::grouped_matmul(planner, &CompactGroupedMatmulOp::decode(&args)?, &shape)
        }
        NormOp::NAME => rows::normalize(planner, &NormOp::decode(&args)?, &shape),
        VarianceOp::NAME => rows::variance(planner, &VarianceOp::decode(&args)?, &shape),
        RotaryOp::NAME => rows::rotary(planner, &RotaryOp::decode(&args)?, &shape),
        RowSumsOp::NAME => rows::sums(planner, &RowSumsOp::decode(&args)?, &shape),
        LookupOp::NAME => rows::lookup(planner, &LookupOp::decode(&args)?, &shape),
        CompactMatmulOp::NAME => compact::matmul(planner, &CompactMatmulOp::decode(&args)?, result.dtype, &shape),
        CompactConvolutionOp::NAME => {
            compact::convolution(planner, &CompactConvolutionOp::decode(&args)?, result.dtype, &shape)
        }
        IntegerDepthwiseOp::NAME => {
            compact::depthwise(planner, &IntegerDepthwiseOp::decode(&args)?, result.dtype, &shape)
        }
        CompactLookupOp::NAME => compact::lookup(planner, &CompactLookupOp::decode(&args)?, &shape),
        _ => Err(Error::Unsupported("this op is from a later release of the CPU backend".into())),
    };
    Ok(vec![value?])
}
