//! The passes that run ahead of time.

mod affine;
mod products;
mod recognize;
mod storage;
mod transposed;

use depute_fusion::{FusedCall, FusedOp, KernelSet, optimize, overwrites};
use depute_ir::{Builder, Compiled, DType, Graph, NodeId, NodeView, Op, Options, Program, Result, Tensor, TensorType};
use depute_lower::{Backend, Declined, DeviceProfile, PluginError, Work};
use depute_runtime::artifact;

use crate::fused::{BLOB_VERSION, ConvolutionOp, DepthwiseOp, MatmulOp, is_tuned_dtype};
use crate::options::Arithmetic;
use crate::{NAME, plan};
use storage::WeightUses;

/// Compiles regions for the CPU.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct CpuBackend;

impl Backend for CpuBackend {
    fn name(&self) -> &str {
        NAME
    }

    fn supports(&self, node: NodeView<'_>) -> Result<(), Declined> {
        match node.op() {
            Some(op) if op.control().is_some() => {
                Err(Declined::because("control flow runs outside delegates; its bodies are offered"))
            }
            Some(op) if !op.is_opaque() => Ok(()),
            op => Err(Declined::because(op.and_then(|op| op.why_opaque()).unwrap_or("unknown op"))),
        }
    }

    fn compile(&self, region: &Program, options: &Options) -> Result<Compiled, PluginError> {
        let kernels = CpuKernelSet { region: region.graph(), arithmetic: Arithmetic::of(options)? };
        let program = Program::new(optimize(region.graph(), &kernels)?)?;
        log::debug!("compiled for the CPU:\n{program}");
        let mut compiled = artifact::embedded::write(&program)?;
        compiled.version = BLOB_VERSION;
        compiled.overwrites = overwrites(program.graph());
        Ok(compiled)
    }

    fn profile(&self) -> Option<DeviceProfile> {
        DeviceProfile::from_json(include_str!("../../profile.json")).ok()
    }

    fn work(&self, node: NodeView<'_>) -> Work {
        let mut work = Work::of(node);
        node.for_each_part(&mut |part| work.flops -= plan::saved_by_winograd(part).unwrap_or(0.0));
        work
    }
}

struct CpuKernelSet<'a> {
    /// The region as it came, which says who else reads its weights.
    region: &'a Graph,
    arithmetic: Arithmetic,
}

impl KernelSet for CpuKernelSet<'_> {
    fn has_fused_kernel(node: NodeView<'_>) -> bool {
        is_tuned(node)
    }

    fn recognize(&self, graph: Graph) -> Result<Graph> {
        recognize::kernels(&graph, self.arithmetic)
    }

    fn select_products(&self, graph: &Graph) -> Result<Graph> {
        products::select(graph, WeightUses::of(self.region, graph), self.arithmetic)
    }

    fn ops_with_epilogue() -> Vec<&'static Op> {
        vec![MatmulOp::op(), ConvolutionOp::op(), DepthwiseOp::op()]
    }
}

/// Whether the tuned kernels serve this tensor.
fn is_tuned(node: NodeView<'_>) -> bool {
    node.val.tensors().first().is_some_and(|tensor| is_tuned_dtype(tensor.dtype))
}

fn is_finite_constant(node: NodeView<'_>) -> bool {
    let Some(Ok(dense)) = node.as_constant().map(Tensor::contiguous) else { return false };
    dense.as_ref().is_ok_and(|values| (0..values.numel()).all(|at| values.get::<f64>(at).is_finite()))
}

/// Calls a fused op that computes in f32, and converts its result to `result`'s dtype.
fn call_fused(builder: &mut Builder, call: FusedCall, result: &TensorType) -> Result<NodeId> {
    let fused = call.emit(builder, result.with_dtype(DType::F32).into());
    builder.cast(fused, result.dtype)
}
