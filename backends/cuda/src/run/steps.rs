//! What a launch plan comes to for one set of sizes: which kernels start, and what the libraries take over.

use depute_fusion::FusedOp;
use depute_ir::{DType, Dim, NodeId, NodeView, Sizes};
use depute_runtime::Address;

use super::loaded::CudaProgram;
use crate::Result;
use crate::api::{Answer, BlasProduct, Current, DnnOperation, DnnPlan, DnnTensor, Handle, Matrix, ProductShape};
use crate::error::malformed;
use crate::plan::{BlasOp, BufferOp, DnnAttentionOp, DnnConvolutionOp, LaunchOp, MatrixLayout};

pub enum Step {
    Kernel(Kernel),
    /// A kernel that is started only to undo the steps before it.
    Undo(Kernel),
    Library(Box<LibraryStep>),
    Nothing,
}

pub struct Kernel {
    pub node: NodeId,
    pub buffers: Vec<NodeId>,
    pub function: Handle,
    pub blocks: u32,
    pub threads: u32,
    pub sizes: Vec<u64>,
}

pub struct LibraryStep {
    pub buffers: Vec<NodeId>,
    pub call: LibraryCall,
    /// What takes its place if the library refuses after all.
    pub fallback: Step,
    /// Whether the next step only completes the library's work.
    pub has_finish: bool,
}

pub enum LibraryCall {
    Blas(Box<BlasProduct>),
    Dnn(DnnPlan),
}

impl LibraryCall {
    pub fn workspace_bytes(&self) -> usize {
        match self {
            LibraryCall::Blas(product) => product.workspace_bytes(),
            LibraryCall::Dnn(plan) => plan.workspace_bytes,
        }
    }

    pub fn launch(
        &self,
        buffers: &[Address],
        workspace: Address,
        stream: Handle,
        current: &Current<'_>,
    ) -> Result<Answer> {
        match self {
            LibraryCall::Blas(product) => product.launch(buffers, workspace, stream, current),
            LibraryCall::Dnn(plan) => plan.launch(buffers, workspace, stream, current),
        }
    }
}

impl Step {
    /// All that it may touch.
    pub fn buffers(&self) -> Vec<NodeId> {
        match self {
            Step::Kernel(kernel) | Step::Undo(kernel) => kernel.buffers.clone(),
            Step::Library(step) => [step.buffers.clone(), step.fallback.buffers()].concat(),
            Step::Nothing => Vec::new(),
        }
    }
}

/// What a library was asked, and its call if it is installed and has an algorithm.
struct Offer {
    buffers: Vec<NodeId>,
    call: Option<LibraryCall>,
    has_finish: bool,
}

struct StepMaker<'a> {
    loaded: &'a CudaProgram,
    sizes: &'a Sizes,
}

pub fn steps(loaded: &CudaProgram, sizes: &Sizes) -> Result<Vec<Step>> {
    let maker = StepMaker { loaded, sizes };
    let mut steps = Vec::new();
    let mut calls = loaded.plan.graph().nodes().filter(|node| node.op().is_some() && !node.is(BufferOp::NAME));
    while let Some(node) = calls.next() {
        if let Some(offer) = maker.offer(node)? {
            let mut next_launch = || maker.launch(calls.next().ok_or_else(|| malformed("a launch is missing"))?);
            let finish = offer.has_finish.then(&mut next_launch).transpose()?;
            let fallback = next_launch()?;
            let Offer { buffers, call, has_finish } = offer;
            match call {
                Some(call) => {
                    steps.push(Step::Library(Box::new(LibraryStep { buffers, call, fallback, has_finish })));
                    steps.extend(finish);
                }
                None => steps.push(fallback),
            }
        } else if node.op().is_some_and(|op| op.is_opaque()) {
            steps.push(maker.launch(node)?);
        } else {
            let call = node.specialize(sizes)?;
            if node.is("aten._assert_scalar") && node.operands().is_empty() {
                call.kernel()?(&[], &mut []).map_err(|error| error.at(node))?;
            }
        }
    }
    Ok(steps)
}

impl StepMaker<'_> {
    fn launch(&self, node: NodeView<'_>) -> Result<Step> {
        let unsupported = |why: String| Err(depute_ir::Error::Unsupported(why).into());
        let Some(op) = LaunchOp::of(node)? else {
            return unsupported(format!("{} is from a later release of the CUDA backend", node.describe()));
        };
        let function = *self.loaded.functions.get(&op.kernel).ok_or_else(|| malformed("a kernel"))?;
        let threads = u32::try_from(op.threads).map_err(|_| malformed("threads"))?;
        let blocks = match self.sizes.count(&op.blocks)? {
            0 => return Ok(Step::Nothing),
            blocks @ ..0x8000_0000 => blocks as u32,
            blocks => {
                return unsupported(format!("a kernel would need {blocks} blocks, which is more than CUDA starts"));
            }
        };
        let sizes = op.sizes.iter().map(|size| Ok(self.sizes.eval(size)? as u64)).collect::<Result<_>>()?;
        let kernel = Kernel { node: node.id(), buffers: op.buffers, function, blocks, threads, sizes };
        Ok(if op.undoes { Step::Undo(kernel) } else { Step::Kernel(kernel) })
    }

    fn offer(&self, node: NodeView<'_>) -> Result<Option<Offer>> {
        if let Some(op) = BlasOp::of(node)? {
            let buffers = [op.left, op.right, op.result].into_iter().chain(op.addend).collect();
            return Ok(Some(Offer { buffers, call: self.product(&op)?, has_finish: false }));
        }
        if let Some(DnnAttentionOp { buffers, layouts, scale, condition }) = DnnAttentionOp::of(node)? {
            let is_due = self.sizes.count(&condition)? > 0;
            let attention = DnnOperation::Attention { scale: scale as f32 };
            let call = if is_due { self.by_cudnn(&attention, &buffers, &layouts)? } else { None };
            return Ok(Some(Offer { buffers, call, has_finish: false }));
        }
        let Some(op) = DnnConvolutionOp::of(node)? else { return Ok(None) };
        let convolution = DnnOperation::Convolution { windows: op.windows.0, allows_tf32: op.allows_tf32 };
        let call = self.by_cudnn(&convolution, &op.buffers, &op.layouts)?;
        Ok(Some(Offer { buffers: op.buffers, call, has_finish: op.has_finish }))
    }

    fn dtype_of(&self, buffer: Option<&NodeId>) -> Result<DType> {
        let tensor = buffer.and_then(|buffer| self.loaded.plan.graph().node(*buffer).tensor());
        Ok(tensor.ok_or_else(|| malformed("a library's result"))?.dtype)
    }

    fn numbers(&self, dims: &[Dim; 4]) -> Result<[usize; 4]> {
        let mut numbers = [0; 4];
        for (number, dim) in numbers.iter_mut().zip(dims) {
            *number = self.sizes.count(dim)?;
        }
        Ok(numbers)
    }

    fn product(&self, op: &BlasOp) -> Result<Option<LibraryCall>> {
        let Some(blas) = &self.loaded.gpu.blas else { return Ok(None) };
        if op.addend.is_some() != op.addend_layout.is_some() {
            return Err(malformed("a product's addend"));
        }
        let matrix = |layout: &MatrixLayout| {
            self.numbers(layout).map(|[offset, batch, row, column]| Matrix { offset, strides: [batch, row, column] })
        };
        let shape = ProductShape {
            dtype: self.dtype_of(Some(&op.result))?,
            allows_tf32: op.allows_tf32,
            sizes: self.numbers(&op.shape)?,
            left: matrix(&op.left_layout)?,
            right: matrix(&op.right_layout)?,
            addend: op.addend_layout.as_ref().map(matrix).transpose()?,
        };
        let product = BlasProduct::plan(blas, shape, &self.loaded.gpu.driver.enter()?)?;
        Ok(product.map(Box::new).map(LibraryCall::Blas))
    }

    fn by_cudnn(&self, operation: &DnnOperation, buffers: &[NodeId], layouts: &[Dim]) -> Result<Option<LibraryCall>> {
        let dtype = self.dtype_of(buffers.last())?;
        let numbers = layouts.iter().map(|dim| Ok(self.sizes.count(dim)? as i64)).collect::<Result<Vec<_>>>()?;
        let length = numbers.len() / buffers.len();
        if length.is_multiple_of(2) || length * buffers.len() != numbers.len() {
            return Err(malformed("the layouts for cuDNN"));
        }
        let describe = |own: &[i64]| {
            let (sizes, strides) = own[1..].split_at(length / 2);
            DnnTensor {
                offset: own[0] as usize,
                sizes: sizes.into(),
                strides: strides.iter().map(|own| *own.max(&1)).collect(),
            }
        };
        let tensors: Vec<DnnTensor> = numbers.chunks(length).map(describe).collect();
        if tensors.iter().any(|tensor| tensor.sizes.contains(&0)) {
            return Ok(None);
        }
        let Ok(dnn) = self.loaded.gpu.dnn() else { return Ok(None) };
        let plan = DnnPlan::new(dnn, operation, dtype, &tensors, &self.loaded.gpu.driver.enter()?);
        Ok(plan.inspect_err(|error| log::debug!("not by cuDNN: {error}")).ok().map(LibraryCall::Dnn))
    }
}
