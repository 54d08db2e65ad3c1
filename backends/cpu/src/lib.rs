//! The CPU backend: a compiler for whole regions, with kernels for AVX-512, AVX2 and any other processor.
//!
//! - `compile` works ahead of time and on symbolic sizes. It folds constants, packs weights and fuses ops. What it
//!   makes is a program again, with fused ops in it, and runs on any CPU.
//! - `plan` works once for each set of sizes. It chooses layouts, turns views into strides and places values in memory.
//! - `kernels` know nothing of graphs.

mod compile;
mod fused;
mod kernels;
mod options;
mod plan;
mod simd;

use std::sync::Arc;

use depute_ir::{Compiled, Delegate, NodeView, Options, Program, Sizes};
use depute_lower::{Backend, Declined, DeviceProfile, PluginError, Work};
use depute_runtime::{BackendError, Executable, Loader, Prepared};

pub use simd::InstructionSet;

const NAME: &str = "cpu";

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
        compile::region(region, options::Arithmetic::of(options)?)
    }

    fn profile(&self) -> Option<DeviceProfile> {
        DeviceProfile::from_json(include_str!("../profile.json")).ok()
    }

    fn work(&self, node: NodeView<'_>) -> Work {
        let mut work = Work::of(node);
        node.for_each_part(&mut |part| work.flops -= plan::saved_by_winograd(part).unwrap_or(0.0));
        work
    }
}

/// Runs what [`CpuBackend`] compiled. The default uses the best instruction set that this processor has.
#[derive(Clone, Copy, Debug)]
pub struct CpuLoader {
    instructions: InstructionSet,
}

impl CpuLoader {
    /// A loader that keeps to one of the [available](InstructionSet::available) instruction sets.
    pub fn with_instructions(instructions: InstructionSet) -> CpuLoader {
        CpuLoader { instructions }
    }
}

impl Default for CpuLoader {
    fn default() -> CpuLoader {
        CpuLoader::with_instructions(InstructionSet::best())
    }
}

impl Loader for CpuLoader {
    fn name(&self) -> &str {
        NAME
    }

    fn load(&self, delegate: &Delegate) -> Result<Box<dyn Executable>, BackendError> {
        Ok(Box::new(Loaded(Arc::new(plan::Source::load(delegate, self.instructions)?))))
    }

    fn probe(&self) -> Result<String, BackendError> {
        Ok(format!("{} instructions", self.instructions.name()))
    }
}

struct Loaded(Arc<plan::Source>);

impl Executable for Loaded {
    fn prepare(&self, sizes: &Sizes, threads: usize) -> Result<Box<dyn Prepared>, BackendError> {
        Ok(Box::new(plan::schedule(&self.0, sizes, threads)?))
    }
}
