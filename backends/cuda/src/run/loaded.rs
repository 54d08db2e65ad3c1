//! A delegate whose kernels and weights are on the GPU.

use std::ffi::CString;
use std::sync::Arc;

use depute_fusion::FusedOp;
use depute_ir::{Delegate, NodeId, Overwrite, Program, Sizes};
use depute_runtime::{BackendError, Device, Executable, Prepared, artifact};
use hashbrown::HashMap;

use super::Gpu;
use super::gpu::{DeviceWeight, KernelModule};
use super::schedule::CudaSchedule;
use super::stream::Stream;
use crate::Result;
use crate::api::Handle;
use crate::error::malformed;
use crate::plan::{self, LaunchOp};

pub struct CudaProgram {
    pub plan: Program,
    pub overwrites: Vec<Overwrite>,
    pub functions: HashMap<Arc<str>, Handle>,
    pub weights: HashMap<NodeId, Arc<DeviceWeight>>,
    /// What the functions lie in.
    _module: Arc<KernelModule>,
    pub gpu: Arc<Gpu>,
}

pub fn load(gpu: &Arc<Gpu>, delegate: &Delegate) -> Result<impl Executable + use<>> {
    let plan = artifact::embedded::program_of(delegate)?;
    let module = gpu.module(&plan::source(&plan)?)?;
    let stream = Stream::new(&gpu.driver)?;
    let mut functions = HashMap::new();
    let mut weights = HashMap::new();
    let use_counts = plan.graph().use_counts();
    for node in plan.graph().nodes() {
        if let Some(weight) = node.as_constant().filter(|_| use_counts[node.id().index()] > 0) {
            weights.insert(node.id(), gpu.weight(weight.storage(), &stream)?);
        }
        if let Some(launch) = LaunchOp::of(node)?.filter(|launch| !functions.contains_key(&launch.kernel)) {
            let name = CString::new(&*launch.kernel).map_err(|_| malformed("a kernel's name"))?;
            functions.insert(launch.kernel, gpu.driver.enter()?.function(module.handle, &name)?);
        }
    }
    let overwrites = delegate.compiled.overwrites.clone();
    Ok(CudaExecutable(Arc::new(CudaProgram {
        plan,
        overwrites,
        functions,
        weights,
        _module: module,
        gpu: gpu.clone(),
    })))
}

struct CudaExecutable(Arc<CudaProgram>);

impl Executable for CudaExecutable {
    fn prepare(&self, sizes: &Sizes, _: usize) -> Result<Box<dyn Prepared>, BackendError> {
        crate::api::check_not_forked()?;
        Ok(Box::new(CudaSchedule::new(&self.0, sizes)?))
    }

    fn device(&self) -> Option<Arc<dyn Device>> {
        Some(self.0.gpu.clone())
    }
}
