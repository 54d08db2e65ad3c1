//! A delegate whose kernels and weights are on the GPU.

use std::ffi::CString;
use std::sync::Arc;

use depute_ir::{Delegate, NodeId, Overwrite, Program, Sizes};
use depute_runtime::{BackendError, Device, Executable, Prepared};
use hashbrown::HashMap;

use super::Gpu;
use super::gpu::{Module, Weight};
use super::schedule::Schedule;
use super::stream::Stream;
use crate::Result;
use crate::api::Handle;
use crate::error::malformed;
use crate::plan::{self, LAUNCH};

pub struct Loaded {
    pub plan: Program,
    pub overwrites: Vec<Overwrite>,
    pub functions: HashMap<String, Handle>,
    pub weights: HashMap<NodeId, Arc<Weight>>,
    /// What the functions lie in.
    _module: Arc<Module>,
    pub gpu: Arc<Gpu>,
}

pub fn load(gpu: &Arc<Gpu>, delegate: &Delegate) -> Result<impl Executable + use<>> {
    let plan = plan::read(delegate)?;
    let module = gpu.module(plan::source(&plan)?)?;
    let stream = Stream::new(&gpu.driver)?;
    let mut functions = HashMap::new();
    let mut weights = HashMap::new();
    let use_counts = plan.graph().use_counts();
    for node in plan.graph().nodes() {
        if let Some(weight) = node.as_constant().filter(|_| use_counts[node.id().index()] > 0) {
            weights.insert(node.id(), gpu.weight(weight.storage(), &stream)?);
        }
        let kernel = node.args().filter(|_| node.is(LAUNCH.name())).and_then(|args| args.string("kernel"));
        if let Some(kernel) = kernel.filter(|kernel| !functions.contains_key(*kernel)) {
            let name = CString::new(kernel).map_err(|_| malformed("a kernel's name"))?;
            functions.insert(kernel.to_owned(), gpu.driver.enter()?.function(module.handle, &name)?);
        }
    }
    let overwrites = delegate.compiled.overwrites.clone();
    Ok(Shared(Arc::new(Loaded { plan, overwrites, functions, weights, _module: module, gpu: gpu.clone() })))
}

struct Shared(Arc<Loaded>);

impl Executable for Shared {
    fn prepare(&self, sizes: &Sizes, _: usize) -> Result<Box<dyn Prepared>, BackendError> {
        crate::api::check_not_forked()?;
        Ok(Box::new(Schedule::new(&self.0, sizes)?))
    }

    fn device(&self) -> Option<Arc<dyn Device>> {
        Some(self.0.gpu.clone())
    }
}
