//! A launch plan for one set of sizes. From its second run on the same buffers, kernels in a row replay as a graph.
//!
//! Graphs are built node by node, and calls of libraries go between them. To capture those would make
//! `torch.cuda.synchronize()` fail on any other thread meanwhile, since the context is PyTorch's too.

use std::ops::Range;
use std::sync::Arc;

use depute_fusion::FusedOp;
use depute_ir::{NodeId, NodeKind, Sizes, TensorMut, TensorRef};
use depute_runtime::{Address, Arena, BackendError, Context, DeviceCall, Lifetime, Prepared};

use super::gpu::DeviceMemory;
use super::loaded::CudaProgram;
use super::steps::{Kernel, Step, steps};
use super::stream::{Stream, StreamQueue};
use crate::Result;
use crate::api::{Answer, Current, Handle, KernelCall};
use crate::error::malformed;
use crate::plan::BufferOp;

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

pub struct CudaSchedule {
    steps: Vec<Step>,
    arguments: Arguments,
    scratch_bytes: usize,
    journals: Vec<DeviceMemory>,
    attached: Option<Attachment>,
    /// The inputs, outputs and scratch of the latest run, and the graphs for those with the steps that each stands for.
    addresses: Vec<Address>,
    replays: Option<Vec<(Range<usize>, Handle)>>,
    /// How many steps the latest run queued.
    queued: usize,
    loaded: Arc<CudaProgram>,
}

/// The stream that a schedule runs on, and its first site there.
#[derive(Clone)]
struct Attachment {
    stream: Arc<Stream>,
    first_site: u64,
}

/// What the launches of one run share.
struct Run<'a, 'b> {
    call: &'a DeviceCall<'b>,
    attached: &'a Attachment,
    current: &'a Current<'a>,
}

struct Arguments {
    /// For each node of the plan.
    homes: Vec<DeviceHome>,
    words: Vec<u64>,
    pointers: Vec<Handle>,
}

impl Arguments {
    fn locate(&mut self, buffers: &[NodeId], call: &DeviceCall<'_>) -> &[Address] {
        self.words.clear();
        self.words.extend(buffers.iter().map(|buffer| match self.homes[buffer.index()] {
            DeviceHome::Input(position) => call.inputs[position],
            DeviceHome::Output(position) => call.outputs[position],
            DeviceHome::Fixed(address) => address,
            DeviceHome::Scratch(offset) => call.scratch + offset as Address,
        }));
        &self.words
    }

    /// They are as many as the kernel takes, since an artifact's CUDA C and its plan are trusted to agree.
    fn of(&mut self, kernel: &Kernel, run: &Run<'_, '_>) -> KernelCall<'_> {
        self.locate(&kernel.buffers, run.call);
        self.words.extend(&kernel.sizes);
        self.words.push(run.attached.stream.fault.address());
        self.words.push(run.attached.first_site + kernel.node.index() as u64);
        let Kernel { function, blocks, threads, .. } = *kernel;
        KernelCall { function, blocks, threads, words: &mut self.words, pointers: &mut self.pointers }
    }

    fn launch(&mut self, kernel: &Kernel, run: &Run<'_, '_>) -> Result<()> {
        // SAFETY: the function's module is loaded, and these are its arguments.
        unsafe { run.current.launch(self.of(kernel, run), run.attached.stream.handle) }
    }
}

impl CudaSchedule {
    pub fn new(loaded: &Arc<CudaProgram>, sizes: &Sizes) -> Result<CudaSchedule> {
        let plan = loaded.plan.graph();
        let steps = steps(loaded, sizes)?;
        let mut spans: Vec<Option<(usize, usize)>> = vec![None; plan.node_count()];
        for (index, step) in steps.iter().enumerate() {
            step.buffers().iter().for_each(|buffer| spans[buffer.index()].get_or_insert((index, index)).1 = index);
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
        // The libraries' workspace comes first.
        let workspace_of = |step: &Step| if let Step::Library(step) = step { step.call.workspace_bytes() } else { 0 };
        let workspace_bytes = steps.iter().map(workspace_of).max().unwrap_or(0).next_multiple_of(ALIGNMENT);
        for ((id, _), offset) in temporaries.iter().zip(arena.offsets) {
            homes[id.index()] = DeviceHome::Scratch(workspace_bytes + offset);
        }
        let scratch_bytes = workspace_bytes + arena.bytes;
        Ok(CudaSchedule {
            steps,
            arguments: Arguments { homes, words: Vec::new(), pointers: Vec::new() },
            scratch_bytes,
            journals,
            attached: None,
            addresses: Vec::new(),
            replays: None,
            queued: 0,
            loaded: loaded.clone(),
        })
    }

    fn attach(&mut self, call: &mut DeviceCall<'_>) -> Result<Attachment> {
        let queue = StreamQueue::of(call.queue)?;
        let attach = || Attachment { stream: queue.stream.clone(), first_site: queue.first_site(&self.loaded) };
        Ok(self.attached.get_or_insert_with(attach).clone())
    }

    fn launch(&mut self, index: usize, run: &Run<'_, '_>) -> Result<()> {
        let library = match &mut self.steps[index] {
            Step::Kernel(kernel) => return self.arguments.launch(kernel, run),
            Step::Undo(_) | Step::Nothing => return Ok(()),
            Step::Library(library) => library,
        };
        let buffers = self.arguments.locate(&library.buffers, run.call);
        if library.call.launch(buffers, run.call.scratch, run.attached.stream.handle, run.current)? == Answer::Queued {
            return Ok(());
        }
        let has_finish = library.has_finish;
        self.steps[index] = std::mem::replace(&mut library.fallback, Step::Nothing);
        if has_finish {
            self.steps[index + 1] = Step::Nothing;
        }
        self.forget_replays();
        self.launch(index, run)
    }

    fn launch_all(&mut self, run: &Run<'_, '_>) -> Result<()> {
        while self.queued < self.steps.len() {
            let replays = self.replays.as_deref().unwrap_or_default();
            // What undoes a launch follows it, and is due as soon as that launch is queued.
            self.queued = match replays.binary_search_by_key(&self.queued, |(steps, _)| steps.start) {
                Ok(found) => {
                    run.current.replay(replays[found].1, run.attached.stream.handle).map(|()| replays[found].0.end)?
                }
                Err(_) => self.launch(self.queued, run).map(|()| self.queued + 1)?,
            };
        }
        Ok(())
    }

    /// A graph that cannot be made costs only speed.
    fn build_replays(&mut self, run: &Run<'_, '_>) -> Vec<(Range<usize>, Handle)> {
        let mut replays = Vec::new();
        let mut start = 0;
        for stretch in self.steps.split(|step| matches!(step, Step::Library(_))) {
            let kernels: Vec<&Kernel> = stretch
                .iter()
                .filter_map(|step| if let Step::Kernel(kernel) = step { Some(kernel) } else { None })
                .collect();
            if kernels.len() > 1 {
                let replay = build_graph(&kernels, &mut self.arguments, run);
                let replay = replay.inspect_err(|error| log::debug!("no CUDA graph: {error}"));
                replays.extend(replay.map(|replay| (start..start + stretch.len(), replay)));
            }
            start += stretch.len() + 1;
        }
        replays
    }

    fn forget_replays(&mut self) {
        for (_, replay) in self.replays.take().into_iter().flatten() {
            // SAFETY: it was just taken from its only owner. The driver lets a launch in flight finish.
            self.loaded.gpu.driver.clean_up(|current| unsafe { current.destroy_replay(replay) });
        }
    }
}

fn build_graph(kernels: &[&Kernel], arguments: &mut Arguments, run: &Run<'_, '_>) -> Result<Handle> {
    let graph = run.current.create_graph()?;
    // SAFETY: each function's module is loaded, and these are its arguments.
    let add = |latest, kernel: &&Kernel| unsafe {
        run.current.add_kernel(arguments.of(kernel, run), graph, latest).map(Some)
    };
    let replay = kernels.iter().try_fold(None, add).and_then(|_| run.current.instantiate(graph));
    // SAFETY: the graph was made above, and its instance does not need it.
    run.attached.stream.driver.clean_up(|current| unsafe { current.destroy_graph(graph) });
    replay
}

impl Prepared for CudaSchedule {
    fn scratch_bytes(&self) -> usize {
        self.scratch_bytes
    }

    fn run(&mut self, _: &[TensorRef<'_>], _: &mut [TensorMut<'_>], context: Context<'_>) -> Result<(), BackendError> {
        self.queued = 0;
        let mut call = context.device.ok_or("the delegate was not given its device")?;
        let attached = self.attach(&mut call)?;
        let run = Run { call: &call, attached: &attached, current: &attached.stream.driver.enter()? };
        let addresses = call.inputs.iter().chain(call.outputs).chain([&call.scratch]);
        if !addresses.clone().eq(&self.addresses) {
            self.forget_replays();
            self.addresses.clear();
            self.addresses.extend(addresses);
        } else if self.replays.is_none() {
            self.replays = Some(self.build_replays(&run));
        }
        Ok(self.launch_all(&run)?)
    }

    fn undo(&mut self, _: &mut [TensorMut<'_>], context: Context<'_>) {
        let Some((call, attached)) = context.device.zip(self.attached.as_ref()) else { return };
        let queued = &self.steps[..std::mem::take(&mut self.queued)];
        attached.stream.driver.clean_up(|current| {
            let run = Run { call: &call, attached, current };
            let mut due =
                queued.iter().rev().filter_map(|step| if let Step::Undo(kernel) = step { Some(kernel) } else { None });
            due.try_for_each(|kernel| self.arguments.launch(kernel, &run))
        });
    }
}

impl Drop for CudaSchedule {
    fn drop(&mut self) {
        self.forget_replays();
        // Queued work may need the journals, or what cuDNN keeps for its plans.
        let owns_memory = !self.journals.is_empty() || self.steps.iter().any(|step| matches!(step, Step::Library(_)));
        self.attached.iter().filter(|_| owns_memory).for_each(|attached| attached.stream.settle());
    }
}
