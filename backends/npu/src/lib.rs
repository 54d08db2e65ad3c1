//! A plugin for a simulated int8 NPU, which runs whole layers, channels last, in 4 MiB. `docs/npu.md` walks through it.

mod compiler;
mod isa;
mod layer;
mod simulator;

use std::sync::Arc;

use depute::ir::{Compiled, Delegate, Graph, NodeView, Options, Storage};
use depute::lower::{Declined, PluginError};
use depute::partitioners::{CapabilityPartitioner, Restricted};
use depute::quantization::QuantizedOp;
use depute::runtime::{BackendError, Executable, Loader};
use depute::{Backend, Backends, Partitioner, Program};

const NAME: &str = "npu";

/// Both halves of the backend.
#[derive(Clone, Copy)]
pub struct Npu;

depute::export_plugin!(Npu, Npu);

/// The built-in backends and this one.
pub fn backends() -> Backends {
    Backends::default().with(Npu, Npu)
}

impl Backend for Npu {
    fn name(&self) -> &str {
        NAME
    }

    fn supports(&self, _: NodeView<'_>) -> Result<(), Declined> {
        Err(Declined::because("it runs only whole int8 layers"))
    }

    fn supports_quantized(&self, graph: &Graph, op: &QuantizedOp) -> Option<Result<(), Declined>> {
        Some(layer::Layer::of(graph, op).map(drop).map_err(Declined::because))
    }

    fn own_partitioner(&self, _: &Options) -> Option<Box<dyn Partitioner + '_>> {
        Some(Box::new(Restricted::new(CapabilityPartitioner::new(Arc::new(Npu))).max_weight_bytes(isa::DRAM)))
    }

    fn compile(&self, region: &Program, options: &Options) -> Result<Compiled, PluginError> {
        if let Some(name) = options.keys().find(|name| *name != "fault") {
            return Err(format!("there is no option `{name}`; there is `fault`").into());
        }
        let (steps, dram) = compiler::compile(region.graph(), options.get("fault").map(String::as_str))?;
        Ok(Compiled::new(serde_json::to_vec(&steps)?, vec![Storage::new(dram)]))
    }
}

impl Loader for Npu {
    fn name(&self) -> &str {
        NAME
    }

    fn load(&self, delegate: &Delegate) -> Result<Box<dyn Executable>, BackendError> {
        delegate.compiled.check_version(0)?;
        Ok(Box::new(simulator::Firmware {
            steps: serde_json::from_slice(&delegate.compiled.blob)?,
            dram: delegate.compiled.constants.first().ok_or("its weights are missing")?.clone(),
            ops: delegate.ops.clone(),
        }))
    }
}
