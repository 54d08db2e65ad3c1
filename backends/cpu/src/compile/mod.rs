//! The passes that run ahead of time.

mod attention;
mod compact;
mod experts;
mod products;
mod quantized;
mod recognize;
mod rotary;
mod row_sums;
mod storage;
mod transposed;

use depute_fusion::{FusedCall, FusedOp, KernelSet, optimize, overwrites};
use depute_ir::{Builder, Compiled, DType, Graph, NodeId, NodeView, Op, Options, Program, Result, Tensor, TensorType};
use depute_lower::{Backend, Declined, DeviceProfile, PluginError, Work};
use depute_runtime::artifact;

use crate::fused::{
    BLOB_VERSION, CompactConvolutionOp, CompactMatmulOp, ConvolutionOp, DepthwiseOp, IntegerDepthwiseOp, MatmulOp,
    WeightFormat, is_tuned_dtype,
};
use crate::options::{Arithmetic, CpuOptions};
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
        let kernels = CpuKernelSet { region: region.graph(), options: CpuOptions::of(options)? };
        let program = Program::new(optimize(region.graph(), &kernels)?)?;
        log::debug!("compiled for the CPU:\n{program}");
        let mut compiled = artifact::embedded::write(&program)?;
        compiled.version = BLOB_VERSION;
        compiled.overwrites = overwrites(program.graph());
        Ok(compiled)
    }

    /// Rounding normally distributed weights gives about 50 dB in bf16, 40 in int8 and 21 in int4. Outliers cost some.
    fn least_snr_db(&self, options: &Options) -> Option<f64> {
        Some(match CpuOptions::of(options).ok()?.lossy_weights? {
            WeightFormat::Bf16 => 35.0,
            WeightFormat::Int8 => 20.0,
            WeightFormat::Int4 => 10.0,
        })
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
    options: CpuOptions,
}

impl KernelSet for CpuKernelSet<'_> {
    fn has_fused_kernel(node: NodeView<'_>) -> bool {
        is_tuned(node)
    }

    fn select_quantized(&self, graph: Graph) -> Result<Graph> {
        // PyTorch multiplies the dequantized values, which rounds otherwise than integers do.
        if self.options.arithmetic == Arithmetic::Exact { Ok(graph) } else { quantized::select(&graph) }
    }

    fn recognize(&self, graph: Graph) -> Result<Graph> {
        recognize::kernels(&graph, self.options.arithmetic)
    }

    fn select_products(&self, graph: &Graph) -> Result<Graph> {
        products::select(graph, WeightUses::of(self.region, graph), self.options)
    }

    fn ops_with_epilogue() -> Vec<&'static Op> {
        vec![MatmulOp::op(), ConvolutionOp::op(), DepthwiseOp::op()]
    }

    fn ops_with_converting_epilogue() -> Vec<&'static Op> {
        vec![CompactMatmulOp::op(), CompactConvolutionOp::op(), IntegerDepthwiseOp::op()]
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
