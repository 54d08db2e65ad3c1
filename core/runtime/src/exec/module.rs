use std::collections::BTreeMap;
use std::sync::Arc;

use depute_ir::ops::Args;
use depute_ir::{Graph, NodeView, Op, Program, TensorMut, TensorRef, passes};
use hashbrown::HashMap;

use super::state::StateTable;
use super::{inputs, random};
use crate::plan::GraphPlan;
use crate::{BackendError, Device, DeviceCall, Error, Loader, Package, Result, Session};

type KernelFunction = dyn Fn(&Args<'_>, &[TensorRef<'_>], &mut [TensorMut<'_>], Option<DeviceCall<'_>>) -> Result<(), BackendError>
    + Send
    + Sync;

pub(crate) struct CustomKernel {
    /// Where it wants its tensors, if not on the host.
    pub device: Option<Arc<dyn Device>>,
    pub run: Box<KernelFunction>,
}

/// The backends and extra kernels that programs may use. There is no global registry.
#[derive(Clone, Default)]
pub struct Runtime {
    loaders: Vec<Arc<dyn Loader>>,
    kernels: HashMap<String, Arc<CustomKernel>>,
}

/// A loaded program or package: its weights, its delegates and its memory plans. Clones share them, also between
/// threads.
#[derive(Clone)]
pub struct Module {
    pub(crate) package: Package,
    /// One for each method.
    pub(crate) plans: Vec<Arc<GraphPlan>>,
    pub(crate) state: Arc<StateTable>,
    pub(crate) devices: Vec<Arc<dyn Device>>,
}

impl Runtime {
    /// A runtime with the reference kernels alone.
    pub fn new() -> Runtime {
        Runtime::default()
    }

    /// Adds a backend, in place of any earlier one of the same name.
    pub fn with_backend(mut self, loader: impl Loader + 'static) -> Runtime {
        self.loaders.insert(0, Arc::new(loader));
        self
    }

    /// Adds a kernel for an op that is carried as opaque. A name without an overload stands for every overload.
    ///
    /// The kernel gets the call's arguments, its tensors in order, and outputs of the recorded types to fill.
    pub fn with_kernel(
        self,
        op: &str,
        kernel: impl Fn(&Args<'_>, &[TensorRef<'_>], &mut [TensorMut<'_>]) -> Result<(), BackendError>
        + Send
        + Sync
        + 'static,
    ) -> Runtime {
        self.with_kernel_on(None, op, Box::new(move |args, inputs, outputs, _| kernel(args, inputs, outputs)))
    }

    /// The same, for a kernel that may take its tensors on a device, as a delegate does.
    #[doc(hidden)]
    pub fn with_kernel_on(mut self, device: Option<Arc<dyn Device>>, op: &str, run: Box<KernelFunction>) -> Runtime {
        self.kernels.insert(op.replace("::", "."), Arc::new(CustomKernel { device, run }));
        self
    }

    /// Fails, listing them all, if the program holds ops that nothing here can run.
    pub fn check_ops(&self, program: &Program) -> Result<()> {
        let mut unknown: BTreeMap<&str, (NodeView<'_>, usize)> = BTreeMap::new();
        program.graph().walk(&mut |node| {
            // A kernel fills outputs that exist already, so it cannot be the one to decide their size.
            let has_kernel = |op: &Op| self.kernel(op).is_some() || random::is_random(op);
            if let Some(op) = node.op().filter(|op| op.is_opaque() && (!has_kernel(op) || !node.defines().is_empty())) {
                unknown.entry(op.name()).or_insert((node, 0)).1 += 1;
            }
        });
        let describe = |(name, (node, count)): (&str, (NodeView<'_>, usize))| {
            let place =
                node.origin.as_ref().and_then(|origin| origin.source_line()).unwrap_or(format!("node `{}`", node.name));
            let more = if count > 1 { format!(" and {} more", count - 1) } else { String::new() };
            let varies = (!node.defines().is_empty()).then_some("the size of its result depends on data");
            let why = node.op().and_then(|op| op.why_opaque()).or(varies).map(|why| format!(": {why}"));
            format!("{name}, at {place}{more}{}", why.unwrap_or_default())
        };
        if unknown.is_empty() { Ok(()) } else { Err(Error::UnknownOps(unknown.into_iter().map(describe).collect())) }
    }

    /// Loads a program's delegates and plans its memory.
    pub fn load(&self, program: &Program) -> Result<Module> {
        self.load_package(&program.clone().into())
    }

    /// Loads every method of a package.
    pub fn load_package(&self, package: &Package) -> Result<Module> {
        package.mapped_files().reading(|| {
            let mut devices = Vec::new();
            let plans = package.methods().map(|(_, program)| self.plan(program, &mut devices));
            let plans = plans.collect::<Result<Vec<_>>>()?;
            let state = Arc::new(StateTable::new(&plans)?);
            Ok(Module { package: package.clone(), plans, state, devices })
        })
    }

    fn plan(&self, program: &Program, devices: &mut Vec<Arc<dyn Device>>) -> Result<Arc<GraphPlan>> {
        self.check_ops(program)?;
        inputs::check_bindable(program.graph())?;
        let decomposed = passes::decompose(program.graph(), |_| false)?;
        let primitive: Graph = passes::remove_dead_nodes(passes::merge_nested_updates(decomposed)?);
        Ok(Arc::new(GraphPlan::new(Arc::new(primitive), self, devices)?))
    }

    /// The loader of this name.
    pub fn loader(&self, backend: &str) -> Option<&dyn Loader> {
        self.loaders.iter().map(|loader| &**loader).find(|loader| loader.name() == backend)
    }

    pub(crate) fn kernel(&self, op: &Op) -> Option<&Arc<CustomKernel>> {
        self.kernels.get(op.name()).or_else(|| self.kernels.get(op.family()))
    }
}

impl Module {
    /// The program that was loaded, or a package's [default method](Package::default_method).
    pub fn program(&self) -> &Program {
        self.package.default_method().1
    }

    /// All its methods.
    pub fn package(&self) -> &Package {
        &self.package
    }

    /// The names of the devices that its delegates run on.
    #[doc(hidden)]
    pub fn device_names(&self) -> impl Iterator<Item = &str> {
        self.devices.iter().map(|device| device.name())
    }

    /// A session that runs on the calling thread alone, with the model's state as it was exported.
    pub fn session(&self) -> Result<Session> {
        self.session_with_threads(1)
    }

    /// A session whose delegates may use `threads` threads, the calling one included.
    pub fn session_with_threads(&self, threads: usize) -> Result<Session> {
        Session::new(self.clone(), threads)
    }
}
