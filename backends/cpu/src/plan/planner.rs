use std::sync::Arc;

use depute_ir::{DType, Error, NodeId, NodeView, Result, Sizes, Strided, Tensor};
use depute_runtime::{Arena, Lifetime};
use hashbrown::HashMap;

use super::join::join;
use super::red_zones::RED_ZONE;
use super::schedule::{CpuSchedule, Home, PlannedBuffer, PlannedKernel};
use super::{CpuProgram, malformed, require};
use crate::kernels::{self, CpuKernel, ExtremesLog, PlannedTensor};

/// Scratch is handed out in whole cache lines.
pub const LINE: usize = 64;

pub struct CpuPlanner<'a> {
    pub source: &'a CpuProgram,
    pub sizes: &'a Sizes,
    pub threads: usize,
    /// What each node so far gives.
    pub values: Vec<Vec<PlannedTensor>>,
    /// The node being planned.
    pub current: NodeId,
    /// What each kind of view has made of each operand.
    pub known_views: HashMap<(usize, DType, Arc<Strided>), Arc<Strided>>,
    /// One in scratch has no offset until the end.
    buffers: Vec<PlannedBuffer>,
    /// For each buffer, the nodes whose values have been in it.
    holders: Vec<Vec<NodeId>>,
    kernels: Vec<PlannedKernel>,
}

impl<'a> CpuPlanner<'a> {
    pub fn new(source: &'a CpuProgram, sizes: &'a Sizes, threads: usize) -> Self {
        CpuPlanner {
            source,
            sizes,
            threads,
            values: Vec::new(),
            current: NodeId::new(0),
            known_views: HashMap::new(),
            buffers: Vec::new(),
            holders: Vec::new(),
            kernels: Vec::new(),
        }
    }

    /// Notes what the current node gives.
    pub fn record(&mut self, values: Vec<PlannedTensor>) {
        values.iter().for_each(|value| self.holders[value.buffer].push(self.current));
        self.values.push(values);
    }

    /// Frees the buffer of an update's first operand to be overwritten, if that is cheaper than to copy it: what else
    /// is still needed from that buffer is copied out.
    pub fn vacate(&mut self, update: NodeView<'_>) -> Result<bool> {
        let operands = update.operands();
        let target = self.value(operands[0])?;
        if !self.is_temporary(&target) || !target.layout.is_contiguous() {
            return Ok(false);
        }
        let last_readers = &self.source.last_readers;
        let is_needed = |id: &NodeId| last_readers[id.index()] > update.id().index() || operands[1..].contains(id);
        self.holders[target.buffer].retain(|id| last_readers[id.index()] >= update.id().index());
        let needed: Vec<NodeId> = self.holders[target.buffer].iter().copied().filter(is_needed).collect();
        let in_buffer = needed.iter().flat_map(|id| &self.values[id.index()]).filter(|own| own.buffer == target.buffer);
        let moved: usize = in_buffer.map(|value| value.layout.numel()).fold(0, usize::saturating_add);
        if moved >= target.layout.numel() {
            return Ok(false);
        }
        for id in needed {
            for position in 0..self.values[id.index()].len() {
                let value = self.values[id.index()][position].clone();
                if value.buffer == target.buffer {
                    let copy = self.allocate(value.dtype, value.shape())?;
                    self.copy(value, copy.clone())?;
                    self.holders[copy.buffer].push(id);
                    self.values[id.index()][position] = copy;
                }
            }
        }
        self.holders[target.buffer].clear();
        Ok(true)
    }

    pub fn input(&mut self, node: NodeView<'_>, position: usize) -> Result<PlannedTensor> {
        let tensor = node.tensor().ok_or_else(|| malformed("an input is no tensor"))?;
        let overwritten = self.source.overwrites.iter().find(|pair| pair.input == position);
        self.dense(
            overwritten.map_or(Home::Input(position), |pair| Home::Output(pair.output)),
            tensor.dtype,
            &self.sizes.shape(&tensor.shape)?,
        )
    }

    pub fn constant(&mut self, tensor: &Tensor) -> PlannedTensor {
        let buffer = self.buffer(Home::Constant(tensor.storage().clone()), tensor.dtype(), tensor.storage().size());
        PlannedTensor { buffer, dtype: tensor.dtype(), layout: Arc::new(tensor.layout().clone()) }
    }

    /// A new contiguous value.
    pub fn allocate(&mut self, dtype: DType, shape: &[usize]) -> Result<PlannedTensor> {
        self.dense(Home::Scratch(0), dtype, shape)
    }

    /// A new value whose dims lie in memory in `order`, outermost first.
    pub fn allocate_in(&mut self, dtype: DType, shape: &[usize], order: &[usize]) -> Result<PlannedTensor> {
        if order.is_sorted() {
            return self.allocate(dtype, shape);
        }
        let dense = self.allocate(dtype, &order.iter().map(|axis| shape[*axis]).collect::<Vec<_>>())?;
        let mut back: Vec<usize> = (0..order.len()).collect();
        back.sort_by_key(|position| order[*position]);
        Ok(dense.permuted(&back))
    }

    fn dense(&mut self, home: Home, dtype: DType, shape: &[usize]) -> Result<PlannedTensor> {
        let bytes = shape
            .iter()
            .try_fold(dtype.size(), |bytes, size| bytes.checked_mul(*size))
            .filter(|bytes| *bytes < 1 << 40);
        let bytes = bytes.ok_or_else(|| Error::Invalid(format!("a tensor of the shape {shape:?} is too large")))?;
        Ok(PlannedTensor {
            buffer: self.buffer(home, dtype, bytes),
            dtype,
            layout: Arc::new(Strided::contiguous(shape)),
        })
    }

    fn buffer(&mut self, home: Home, dtype: DType, bytes: usize) -> usize {
        self.buffers.push(PlannedBuffer { home, bytes, alignment: dtype.size() });
        self.holders.push(Vec::new());
        self.buffers.len() - 1
    }

    pub fn is_temporary(&self, value: &PlannedTensor) -> bool {
        matches!(self.buffers[value.buffer].home, Home::Scratch(_))
    }

    pub fn is_output(&self, value: &PlannedTensor) -> bool {
        matches!(self.buffers[value.buffer].home, Home::Output(_))
    }

    pub fn value(&self, id: NodeId) -> Result<PlannedTensor> {
        self.values[id.index()].first().cloned().ok_or_else(|| malformed("an operand is no tensor"))
    }

    pub fn f32_value(&self, id: NodeId) -> Result<PlannedTensor> {
        let value = self.value(id)?;
        require(value.dtype == DType::F32, "an operand of a fused op is not f32")?;
        Ok(value)
    }

    /// A bias or the like, as `length` contiguous f32 values.
    pub fn vector(&mut self, id: NodeId, length: usize) -> Result<PlannedTensor> {
        let value = self.f32_value(id)?;
        require(value.layout.numel() == length, "a weight or a bias has the wrong length")?;
        self.contiguous(value)
    }

    pub fn optional_vector(&mut self, id: Option<NodeId>, length: usize) -> Result<Option<PlannedTensor>> {
        id.map(|id| self.vector(id, length)).transpose()
    }

    /// The value itself if it is contiguous, and otherwise a copy.
    pub fn contiguous(&mut self, value: PlannedTensor) -> Result<PlannedTensor> {
        if value.layout.is_contiguous() {
            return Ok(value.with_layout(Strided { offset: value.layout.offset, ..Strided::contiguous(value.shape()) }));
        }
        let copy = self.allocate(value.dtype, value.shape())?;
        self.copy(value, copy.clone()).map(|()| copy)
    }

    /// The value itself if its last dim is dense, and otherwise a contiguous copy.
    pub fn with_dense_rows(&mut self, value: PlannedTensor) -> Result<PlannedTensor> {
        if value.rank() == 0 || value.is_dense_along(value.rank() - 1) { Ok(value) } else { self.contiguous(value) }
    }

    /// The same elements under another shape, copied only if strides cannot express that.
    pub fn reshaped(&mut self, value: PlannedTensor, shape: &[usize]) -> Result<PlannedTensor> {
        require(value.layout.numel() == Strided::contiguous(shape).numel(), "a reshape")?;
        if let Some(layout) = value.layout.reshaped(shape) {
            return Ok(value.with_layout(layout));
        }
        Ok(self.contiguous(value)?.with_layout(Strided::contiguous(shape)))
    }

    /// The value repeated to fill `shape`. Sizes that were only assumed to fit are checked here.
    pub fn broadcast(&self, value: PlannedTensor, shape: &[usize]) -> Result<PlannedTensor> {
        let fits = value.rank() <= shape.len()
            && value.shape().iter().rev().zip(shape.iter().rev()).all(|(own, size)| own == size || *own == 1);
        if fits {
            Ok(value.broadcast_to(shape))
        } else {
            Err(Error::Invalid(format!("the shape {:?} does not broadcast to {shape:?}", value.shape())))
        }
    }

    pub fn copy(&mut self, from: PlannedTensor, to: PlannedTensor) -> Result<()> {
        require((from.dtype, from.shape()) == (to.dtype, to.shape()), "a copy")?;
        if to.layout.numel() == 0 {
            return Ok(());
        }
        self.push(kernels::Copy::new(from.clone(), to.clone()), [&from, &to])
    }

    /// Adds a kernel. `touched` must hold every value that it reads or writes: they are checked against their buffers,
    /// and kept apart in memory.
    pub fn push<'v>(
        &mut self,
        kernel: impl CpuKernel + 'static,
        touched: impl IntoIterator<Item = &'v PlannedTensor>,
    ) -> Result<()> {
        let touched: Vec<PlannedTensor> = touched.into_iter().cloned().collect();
        for value in &touched {
            let bytes = value.layout.end().saturating_mul(value.dtype.size());
            require(bytes <= self.buffers[value.buffer].bytes, "a tensor reaches outside its buffer")?;
        }
        self.kernels.push(PlannedKernel { node: self.current, kernel: Box::new(kernel), touched });
        Ok(())
    }

    /// Asks the latest kernel to note the extremes of `value`, and says whether it makes that value and will.
    pub fn have_extremes_logged(&mut self, value: &PlannedTensor, log: &ExtremesLog) -> bool {
        let Some(latest) = self.kernels.last_mut() else { return false };
        if !latest.kernel.log_extremes(value, log) {
            return false;
        }
        latest.touched.push(log.0.clone());
        true
    }

    /// Has each output made in the runtime's memory, or else copied there, and lays the rest out in scratch.
    pub fn finish(mut self, source: Arc<CpuProgram>) -> Result<CpuSchedule> {
        for (position, id) in source.program.graph().outputs().iter().enumerate() {
            let value = self.value(*id)?;
            let declared = source.program.graph().node(*id);
            let bytes = value.layout.numel() * value.dtype.size();
            let is_whole =
                value.layout.is_contiguous() && value.layout.offset == 0 && self.buffers[value.buffer].bytes == bytes;
            match self.buffers[value.buffer].home {
                Home::Output(own) if own == position && is_whole => {}
                Home::Scratch(_) if is_whole => self.buffers[value.buffer].home = Home::Output(position),
                _ => {
                    self.current = declared.id();
                    let output = self.dense(Home::Output(position), value.dtype, value.shape())?;
                    self.copy(value, output)?;
                }
            }
        }
        self.kernels = join(self.kernels, &self.buffers, self.threads);
        let value_bytes = self.lay_out_scratch();
        CpuSchedule::new(source, self.buffers, self.kernels, value_bytes, self.threads)
    }

    /// Gives each temporary its offset, and returns the bytes that they take together.
    fn lay_out_scratch(&mut self) -> usize {
        let mut of_buffer: Vec<Option<Lifetime>> = vec![None; self.buffers.len()];
        for (position, kernel) in self.kernels.iter().enumerate() {
            for value in kernel.touched.iter().filter(|value| self.is_temporary(value)) {
                let bytes = self.buffers[value.buffer].bytes + 2 * RED_ZONE;
                of_buffer[value.buffer].get_or_insert(Lifetime { bytes, first: position, last: 0 }).last = position;
            }
        }
        let temporaries: Vec<usize> = (0..self.buffers.len()).filter(|buffer| of_buffer[*buffer].is_some()).collect();
        let lifetimes: Vec<Lifetime> = of_buffer.into_iter().flatten().collect();
        let arena = Arena::plan(&lifetimes, LINE);
        for (value, buffer) in temporaries.into_iter().enumerate() {
            // Threads split a value evenly. With every value centred in its slot, each thread keeps writing to lines
            // that it wrote last, which matters where cores do not share a cache.
            let margin = (arena.rooms[value] - self.buffers[buffer].bytes) / 2 / LINE * LINE;
            self.buffers[buffer].home = Home::Scratch(arena.offsets[value] + margin);
        }
        arena.bytes
    }
}
