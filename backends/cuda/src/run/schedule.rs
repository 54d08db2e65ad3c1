//! A launch plan for one set of sizes. Once it has run twice on the same buffers, it replays as a CUDA graph.

use std::any::Any;
use std::sync::Arc;

use depute_fusion::FusedOp;
use depute_ir::{Dim, NodeId, NodeKind, NodeView, Sizes, TensorMut, TensorRef};
use depute_runtime::{Address, Arena, BackendError, Context, DeviceCall, Lifetime, Prepared};

use super::gpu::DeviceMemory;
use super::loaded::CudaProgram;
use super::stream::{Stream, StreamQueue};
use crate::Result;
use crate::api::{BlasProduct, Current, Handle, Matrix, ProductShape, WORKSPACE_BYTES};
use crate::error::malformed;
use crate::plan::{BlasOp, BufferOp, LaunchOp, MatrixLayout};

/// What cuBLASLt expects of a buffer.
const ALIGNMENT: usize = 256;

#[derive(Clone, Copy)]
enum DeviceHome {
    Input(usize),
    Output(usize),
    Fixed(Address),
    /// At this offset.
    Scratch(usize),
}

struct Launch {
    node: NodeId,
    buffers: Vec<NodeId>,
    work: LaunchKind,
    undoes: bool,
}

enum LaunchKind {
    Kernel { function: Handle, grid: [u32; 2], sizes: Vec<u64> },
    Product(Box<BlasProduct>),
}

pub struct CudaSchedule {
    steps: Vec<Launch>,
    /// For each node of the plan.
    homes: Vec<DeviceHome>,
    scratch_bytes: usize,
    journals: Vec<DeviceMemory>,
    /// The stream that it runs on, and its first site there.
    attached: Option<(Arc<Stream>, u64)>,
    /// The inputs, outputs and scratch of the latest run, and the graph for those.
    addresses: Vec<Address>,
    replay: Option<Handle>,
    /// How many steps the latest run queued.
    queued: usize,
    arguments: (Vec<u64>, Vec<Handle>),
    loaded: Arc<CudaProgram>,
}

fn numbers(dims: &[Dim; 4], sizes: &Sizes) -> Result<[usize; 4]> {
    let mut numbers = [0; 4];
    for (number, dim) in numbers.iter_mut().zip(dims) {
        *number = sizes.count(dim)?;
    }
    Ok(numbers)
}

/// `None` if cuBLASLt is missing, or has no algorithm for it.
fn by_library(loaded: &CudaProgram, node: NodeView<'_>, op: &BlasOp, sizes: &Sizes) -> Result<Option<Launch>> {
    let Some(blas) = &loaded.gpu.blas else { return Ok(None) };
    if op.addend.is_some() != op.addend_layout.is_some() {
        return Err(malformed("a product's addend"));
    }
    let matrix = |layout: &MatrixLayout| {
        numbers(layout, sizes).map(|[offset, batch, row, column]| Matrix { offset, strides: [batch, row, column] })
    };
    let shape = ProductShape {
        dtype: node.sibling(op.result).tensor().ok_or_else(|| malformed("a product's result"))?.dtype,
        allows_tf32: op.allows_tf32,
        sizes: numbers(&op.shape, sizes)?,
        left: matrix(&op.left_layout)?,
        right: matrix(&op.right_layout)?,
        addend: op.addend_layout.as_ref().map(matrix).transpose()?,
    };
    let buffers = [op.left, op.right, op.result].into_iter().chain(op.addend).collect();
    let product = BlasProduct::plan(blas, shape, &loaded.gpu.driver.enter()?)?;
    Ok(product.map(|product| Launch {
        node: node.id(),
        buffers,
        work: LaunchKind::Product(Box::new(product)),
        undoes: false,
    }))
}

/// `None` if there is nothing to do for these sizes.
fn by_kernel(loaded: &CudaProgram, node: NodeId, op: LaunchOp, sizes: &Sizes) -> Result<Option<Launch>> {
    let function = *loaded.functions.get(&op.kernel).ok_or_else(|| malformed("a kernel"))?;
    let blocks = sizes.count(&op.blocks)?;
    let threads = u32::try_from(op.threads).map_err(|_| malformed("threads"))?;
    if i32::try_from(blocks).is_err() {
        let why = format!("a kernel would need {blocks} blocks, which is more than CUDA starts");
        return Err(depute_ir::Error::Unsupported(why).into());
    }
    let sizes = op.sizes.iter().map(|size| Ok(sizes.eval(size)? as u64)).collect::<Result<_>>()?;
    let work = LaunchKind::Kernel { function, grid: [blocks as u32, threads], sizes };
    Ok((blocks > 0).then_some(Launch { node, buffers: op.buffers, work, undoes: op.undoes }))
}

fn steps(loaded: &CudaProgram, sizes: &Sizes) -> Result<Vec<Launch>> {
    let mut steps = Vec::new();
    let mut is_replaced = false;
    for node in loaded.plan.graph().nodes() {
        let Some(args) = node.args() else { continue };
        match args.op().name() {
            BlasOp::NAME => {
                let step = by_library(loaded, node, &BlasOp::decode(&args)?, sizes)?;
                is_replaced = step.is_some();
                steps.extend(step);
            }
            LaunchOp::NAME if is_replaced => is_replaced = false,
            LaunchOp::NAME => steps.extend(by_kernel(loaded, node.id(), LaunchOp::decode(&args)?, sizes)?),
            BufferOp::NAME => {}
            _ if !args.op().is_opaque() => {
                let call = node.specialize(sizes)?;
                if node.is("aten._assert_scalar") && node.operands().is_empty() {
                    call.kernel()?(&[], &mut []).map_err(|error| error.at(node))?;
                }
            }
            unknown => {
                let why = format!("{unknown} is from a later release of the CUDA backend");
                return Err(depute_ir::Error::Unsupported(why).into());
            }
        }
    }
    Ok(steps)
}

impl CudaSchedule {
    pub fn new(loaded: &Arc<CudaProgram>, sizes: &Sizes) -> Result<CudaSchedule> {
        let plan = loaded.plan.graph();
        let steps = steps(loaded, sizes)?;
        let mut spans: Vec<Option<(usize, usize)>> = vec![None; plan.node_count()];
        for (index, step) in steps.iter().enumerate() {
            step.buffers.iter().for_each(|buffer| spans[buffer.index()].get_or_insert((index, index)).1 = index);
        }
        let mut homes = Vec::new();
        let mut inputs = 0..;
        let mut journals = Vec::new();
        let mut temporaries = Vec::new();
        for node in plan.nodes() {
            let bytes = || match node.tensor().map(|tensor| sizes.count(&tensor.bytes())).transpose()? {
                Some(bytes @ ..0x100_0000_0000) => Ok(bytes),
                _ => Err(malformed("a buffer is too large")),
            };
            let input = matches!(node.kind, NodeKind::Input).then(|| inputs.next().unwrap_or(0));
            let overwritten = loaded.overwrites.iter().find(|pair| Some(pair.input) == input).map(|pair| pair.output);
            let output = overwritten.or_else(|| plan.outputs().iter().position(|id| *id == node.id()));
            homes.push(match (output, input, loaded.weights.get(&node.id()), spans[node.id().index()]) {
                (Some(output), ..) => DeviceHome::Output(output),
                (_, Some(input), ..) => DeviceHome::Input(input),
                (_, _, Some(weight), _) => DeviceHome::Fixed(weight.memory.address),
                (.., Some(_)) if BufferOp::of(node)?.is_some_and(|buffer| buffer.kept) => {
                    journals.push(DeviceMemory::new(&loaded.gpu.driver, bytes()?)?);
                    DeviceHome::Fixed(journals[journals.len() - 1].address)
                }
                (.., span) => {
                    if let Some((first, last)) = span {
                        temporaries.push((node.id(), Lifetime { bytes: bytes()?, first, last }));
                    }
                    DeviceHome::Scratch(0)
                }
            });
        }
        let lifetimes: Vec<Lifetime> = temporaries.iter().map(|(_, lifetime)| *lifetime).collect();
        let arena = Arena::plan(&lifetimes, ALIGNMENT);
        // cuBLASLt's workspace comes first.
        let has_products = steps.iter().any(|step| matches!(step.work, LaunchKind::Product(_)));
        let workspace_bytes = if has_products { WORKSPACE_BYTES } else { 0 };
        for ((id, _), offset) in temporaries.iter().zip(arena.offsets) {
            homes[id.index()] = DeviceHome::Scratch(workspace_bytes + offset);
        }
        let scratch_bytes = workspace_bytes + arena.bytes;
        Ok(CudaSchedule {
            steps,
            homes,
            scratch_bytes,
            journals,
            attached: None,
            addresses: Vec::new(),
            replay: None,
            queued: 0,
            arguments: Default::default(),
            loaded: loaded.clone(),
        })
    }

    fn attach(&mut self, call: &mut DeviceCall<'_>) -> Result<(Arc<Stream>, u64)> {
        let queue =
            (&mut *call.queue as &mut dyn Any).downcast_mut::<StreamQueue>().ok_or_else(|| malformed("its queue"))?;
        Ok(self.attached.get_or_insert_with(|| (queue.stream.clone(), queue.first_site(&self.loaded))).clone())
    }

    fn launch(
        &mut self,
        index: usize,
        call: &DeviceCall<'_>,
        (stream, first_site): &(Arc<Stream>, u64),
        current: &Current<'_>,
    ) -> Result<()> {
        let step = &self.steps[index];
        let (words, pointers) = &mut self.arguments;
        words.clear();
        words.extend(step.buffers.iter().map(|buffer| match self.homes[buffer.index()] {
            DeviceHome::Input(position) => call.inputs[position],
            DeviceHome::Output(position) => call.outputs[position],
            DeviceHome::Fixed(address) => address,
            DeviceHome::Scratch(offset) => call.scratch + offset as Address,
        }));
        match &step.work {
            LaunchKind::Product(product) => product.launch(words, call.scratch, stream.handle, current),
            LaunchKind::Kernel { function, grid, sizes } => {
                words.extend(sizes);
                words.push(stream.fault.address());
                words.push(first_site + step.node.index() as u64);
                // SAFETY: the function is from the module that `loaded` keeps, and these are the arguments that the
                // plan gives it. An artifact's CUDA C and its plan are trusted to agree.
                unsafe { current.launch(*function, *grid, words, pointers, stream.handle) }
            }
        }
    }

    fn launch_all(
        &mut self,
        call: &DeviceCall<'_>,
        attached: &(Arc<Stream>, u64),
        current: &Current<'_>,
    ) -> Result<()> {
        for index in 0..self.steps.len() {
            if !self.steps[index].undoes {
                self.launch(index, call, attached, current)?;
            }
            // What undoes a launch follows it, and is due as soon as that launch is queued.
            self.queued = index + 1;
        }
        Ok(())
    }

    fn capture(
        &mut self,
        call: &DeviceCall<'_>,
        attached: &(Arc<Stream>, u64),
        current: &Current<'_>,
    ) -> Result<Handle> {
        current.begin_capture(attached.0.handle)?;
        let recorded = self.launch_all(call, attached, current);
        let graph = current.end_capture(attached.0.handle);
        self.queued = 0;
        let graph = graph?;
        let replay = recorded.and_then(|()| current.instantiate(graph));
        // SAFETY: the graph was made above, and its instance does not need it.
        self.loaded.gpu.driver.clean_up(|current| unsafe { current.destroy_graph(graph) });
        replay
    }

    fn forget_replay(&mut self) {
        if let Some(replay) = self.replay.take() {
            // SAFETY: it was just taken from its only owner. The driver lets a launch in flight finish.
            self.loaded.gpu.driver.clean_up(|current| unsafe { current.destroy_replay(replay) });
        }
    }
}

impl Prepared for CudaSchedule {
    fn scratch_bytes(&self) -> usize {
        self.scratch_bytes
    }

    fn run(&mut self, _: &[TensorRef<'_>], _: &mut [TensorMut<'_>], context: Context<'_>) -> Result<(), BackendError> {
        self.queued = 0;
        let mut call = context.device.ok_or("the delegate was not given its device")?;
        let attached = self.attach(&mut call)?;
        let current = attached.0.driver.enter()?;
        let addresses = call.inputs.iter().chain(call.outputs).chain([&call.scratch]);
        if !addresses.clone().eq(&self.addresses) {
            self.forget_replay();
            self.addresses.clear();
            self.addresses.extend(addresses);
        } else if self.replay.is_none() && self.steps.len() > 1 {
            self.replay = self
                .capture(&call, &attached, &current)
                .inspect_err(|error| log::debug!("no CUDA graph: {error}"))
                .ok();
        }
        let Some(replay) = self.replay else { return Ok(self.launch_all(&call, &attached, &current)?) };
        current.replay(replay, attached.0.handle)?;
        self.queued = self.steps.len();
        Ok(())
    }

    fn undo(&mut self, _: &mut [TensorMut<'_>], context: Context<'_>) {
        let Some(call) = context.device else { return };
        let Some(attached) = self.attached.clone() else { return };
        let due: Vec<usize> =
            (0..std::mem::take(&mut self.queued)).rev().filter(|index| self.steps[*index].undoes).collect();
        attached
            .0
            .driver
            .clean_up(|current| due.into_iter().try_for_each(|index| self.launch(index, &call, &attached, current)));
    }
}

impl Drop for CudaSchedule {
    fn drop(&mut self) {
        self.forget_replay();
        self.attached.iter().filter(|_| !self.journals.is_empty()).for_each(|(stream, _)| stream.settle());
    }
}
