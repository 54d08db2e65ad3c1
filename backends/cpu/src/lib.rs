//! The CPU backend: a compiler for whole regions, with kernels for AVX-512, AVX2, NEON and any other processor.
//!
//! - `compile` works ahead of time and on symbolic sizes. It folds constants, packs weights and fuses ops. What it
//!   makes is a program again, with fused ops in it, and runs on any CPU.
//! - `plan` works once for each set of sizes. It chooses layouts, turns views into strides and places values in memory.
//! - `kernels` know nothing of graphs.
//!
//! Without the feature `compile`, which is on by default, the crate only runs artifacts.

#[cfg(feature = "compile")]
mod compile;
mod fused;
mod kernels;
mod options;
mod panels;
mod plan;
mod simd;

use std::sync::Arc;

use depute_ir::{Delegate, Sizes};
use depute_runtime::{BackendError, Executable, Loader, Prepared};

#[cfg(feature = "compile")]
pub use compile::CpuBackend;
pub use simd::InstructionSet;

const NAME: &str = "cpu";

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
        delegate.compiled.check_version(fused::BLOB_VERSION)?;
        Ok(Box::new(CpuExecutable(Arc::new(plan::CpuProgram::load(delegate, self.instructions)?))))
    }

    fn probe(&self) -> Result<String, BackendError> {
        Ok(format!("{} instructions", self.instructions.name()))
    }
}

struct CpuExecutable(Arc<plan::CpuProgram>);

impl Executable for CpuExecutable {
    fn prepare(&self, sizes: &Sizes, threads: usize) -> Result<Box<dyn Prepared>, BackendError> {
        Ok(Box::new(plan::schedule(&self.0, sizes, threads)?))
    }
}
