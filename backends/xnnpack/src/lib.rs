//! The `xnnpack` backend: it writes the graphs that ExecuTorch's XNNPACK delegate loads, for a `.pte` file.
//!
//! It uses only what any plugin can. `operation` reads a call as one of XNNPACK's nodes or says why it is none, and
//! `integers` does so for a quantized op. Both `supports` and `compile` ask them, so what is claimed compiles.

mod attention;
mod constants;
mod emit;
mod integers;
mod operation;
mod schema;
mod unsigned;
mod windows;

use depute_fusion::fold_batch_norms;
use depute_ir::passes::remove_identities;
use depute_ir::quantization::{QuantizedOp, canonicalize};
use depute_ir::{Compiled, Delegate, Graph, NodeView, Options, Program};
use depute_lower::{Backend, Declined, PluginError};
use depute_runtime::{BackendError, Executable, Loader};

use integers::IntegerOp;
use operation::Operation;
#[doc(hidden)]
pub use schema::declarations;

const NAME: &str = "xnnpack";
const RUNS_ELSEWHERE: &str = "it runs only in ExecuTorch's runtime, from a .pte file";

/// Both halves of the backend. The loader only says where its delegates run.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Xnnpack;

impl Backend for Xnnpack {
    fn name(&self) -> &str {
        NAME
    }

    fn supports(&self, node: NodeView<'_>) -> Result<(), Declined> {
        Operation::of(node, false).map(drop).map_err(Declined::because)
    }

    /// Any op but a product can also be computed in floats, between conversions.
    fn supports_quantized(&self, graph: &Graph, op: &QuantizedOp) -> Option<Result<(), Declined>> {
        match IntegerOp::of(graph, op) {
            Ok(_) => Some(Ok(())),
            Err(why) => integers::has_weight(graph, op).then(|| Err(Declined::because(why))),
        }
    }

    fn run_passes(&self, graph: &Graph, options: &Options) -> Result<Option<Graph>, PluginError> {
        if let Some(name) = options.keys().next() {
            return Err(format!("there is no option `{name}`, nor any other").into());
        }
        let plain = attention::with_plain_softmax(&remove_identities(graph)?)?;
        let signed = unsigned::to_signed(&plain)?;
        Ok(Some(fold_batch_norms(&constants::fold(&signed)?)?))
    }

    fn compile(&self, region: &Program, _: &Options) -> Result<Compiled, PluginError> {
        // Ops that were taken apart after the passes may have parts that read only weights.
        let folded = constants::fold(region.graph())?;
        let canonical = canonicalize(&folded)?.unwrap_or(folded);
        Ok(emit::payload(&canonical)?.to_compiled())
    }
}

impl Loader for Xnnpack {
    fn name(&self) -> &str {
        NAME
    }

    fn load(&self, _: &Delegate) -> Result<Box<dyn Executable>, BackendError> {
        Err(RUNS_ELSEWHERE.into())
    }

    fn probe(&self) -> Result<String, BackendError> {
        Err(RUNS_ELSEWHERE.into())
    }
}
