//! Where each tensor lies: among the constants, in the method's arena, or in the arena of state.

use depute_ir::{NodeView, Tensor, TensorType, Weight, share_slots};
use hashbrown::HashMap;

use super::Emitter;
use super::values::{Value, Values};
use crate::schema::{self, AllocationDetails, DYNAMIC_BOUND, ExecutionPlan, ExtraTensorInfo, KernelTypes};
use crate::{Error, Result};

const TEMPORARIES: u32 = 1;
/// The one that ExecuTorch's `Module` shares among methods when it is asked to.
const STATE: u32 = 2;
const ALIGNMENT: usize = 64;
/// XNNPACK reads a little past the end of an input.
const PADDING: usize = 128;
const MOST_DIMS: usize = 16;

/// The blocks of a method's arena. A view lies in its operand's block.
#[derive(Default)]
pub struct Memory {
    blocks: Vec<Block>,
    block_of: HashMap<Value, usize>,
}

struct Block {
    bytes: usize,
    /// The first and the last instruction that touch it.
    live: Option<[usize; 2]>,
    tensors: Vec<Value>,
}

impl Memory {
    pub fn touch(&mut self, value: Value, step: usize) {
        if let Some(block) = self.block_of.get(&value) {
            let [first, last] = self.blocks[*block].live.get_or_insert([step; 2]);
            *first = step.min(*first);
            *last = step.max(*last);
        }
    }

    /// What a loop reads from before it is needed on every pass.
    pub fn close_loop(&mut self, start: usize, end: usize) {
        for [first, last] in self.blocks.iter_mut().filter_map(|block| block.live.as_mut()) {
            if *first < start && *last >= start {
                *last = end.max(*last);
            }
        }
    }

    /// `None` for a constant and for state.
    pub fn block(&self, value: Value) -> Option<usize> {
        self.block_of.get(&value).copied()
    }

    /// Gives every tensor its offset, and returns the size of the arena.
    pub fn plan(self, values: &mut Values) -> Result<i64> {
        let lifetime = |block: &Block| (block.bytes, block.live.map_or(0..=0, |[first, last]| first..=last));
        let (slots, sizes) = share_slots(self.blocks.iter().map(lifetime).collect());
        let mut starts = Vec::new();
        let mut end = 0usize;
        for size in sizes {
            starts.push(end);
            end = end.saturating_add(size.max(1).next_multiple_of(ALIGNMENT));
        }
        for (block, slot) in self.blocks.iter().zip(slots) {
            for value in &block.tensors {
                values.tensor(*value).into_iter().for_each(|own| own.allocation_info = at(TEMPORARIES, starts[slot]));
            }
        }
        i64::try_from(end.saturating_add(PADDING)).map_err(|_| Error::Unsupported("so much memory".into()))
    }
}

fn at(memory_id: u32, offset: usize) -> Option<AllocationDetails> {
    let offset = offset as u64;
    Some(AllocationDetails { memory_id, memory_offset_low: offset as u32, memory_offset_high: (offset >> 32) as u32 })
}

/// Buffers of one name have one place in all the methods' arenas of state.
#[derive(Default)]
pub struct SharedState {
    offsets: HashMap<String, usize>,
    bytes: usize,
    shared_name: Option<String>,
}

impl SharedState {
    fn place(&mut self, name: &str, bytes: usize) -> usize {
        if let Some(offset) = self.offsets.get(name) {
            self.shared_name.get_or_insert_with(|| name.to_owned());
            return *offset;
        }
        let offset = self.bytes;
        self.offsets.insert(name.to_owned(), offset);
        self.bytes += bytes.max(1).next_multiple_of(ALIGNMENT);
        offset
    }

    pub fn finish(self, methods: &mut [ExecutionPlan]) {
        for method in methods.iter_mut().filter(|_| self.bytes > 0) {
            method.non_const_buffer_sizes.push((self.bytes + PADDING) as i64);
        }
        if let Some(name) = self.shared_name {
            log::warn!("the methods share `{name}` only in an ExecuTorch `Module` that has `share_memory_arenas` set");
        }
    }
}

impl Emitter<'_> {
    /// A tensor with no place yet, and its bytes. A size that varies is stored as its upper bound.
    fn describe(&self, tensor: &TensorType, node: NodeView<'_>) -> Result<(schema::Tensor, usize)> {
        let refuse = |what: &str| Error::Unsupported(format!("{tensor}, which {what}, at {}", node.describe()));
        let bounds = tensor.shape.iter().map(|size| self.sizes.upper_bound(size, node)).collect::<Result<Vec<_>>>()?;
        let sizes = bounds.iter().map(|bound| i32::try_from(*bound).ok()).collect::<Option<Vec<_>>>();
        let bytes = bounds.iter().try_fold(tensor.dtype.size(), |bytes, bound| bytes.checked_mul(*bound as usize));
        let bytes = bytes.filter(|bytes| *bytes < 1 << 48 && tensor.rank() <= MOST_DIMS);
        let (sizes, bytes) = sizes.zip(bytes).ok_or_else(|| refuse("may be too large"))?;
        let described = schema::Tensor {
            scalar_type: schema::scalar_type(tensor.dtype)
                .ok_or_else(|| refuse("has a dtype that its kernels lack"))?,
            storage_offset: (),
            sizes,
            dim_order: (0..tensor.rank() as u8).collect(),
            requires_grad: (),
            data_buffer_idx: 0,
            allocation_info: None,
            layout: (),
            shape_dynamism: if tensor.static_shape().is_some() { 0 } else { DYNAMIC_BOUND },
            extra_tensor_info: None,
        };
        Ok((described, bytes))
    }

    /// One in a block of its own. `node` is named if it cannot be.
    pub(super) fn temporary(&mut self, tensor: &TensorType, node: NodeView<'_>) -> Result<Value> {
        let (described, bytes) = self.describe(tensor, node)?;
        let value = self.values.add(KernelTypes::Tensor(described));
        self.memory.block_of.insert(value, self.memory.blocks.len());
        self.memory.blocks.push(Block { bytes, live: None, tensors: vec![value] });
        Ok(value)
    }

    pub(super) fn result_tensors(&mut self, node: NodeView<'_>) -> Result<Vec<Value>> {
        node.val.tensors().iter().map(|tensor| self.temporary(tensor, node)).collect()
    }

    pub(super) fn constant(&mut self, tensor: &Tensor, node: NodeView<'_>) -> Result<Value> {
        let (mut described, bytes) = self.describe(&tensor.tensor_type(), node)?;
        if bytes == 0 {
            return self.temporary(&tensor.tensor_type(), node);
        }
        described.data_buffer_idx = self.segments.constant(&tensor.to_storage()?)?;
        Ok(self.values.add(KernelTypes::Tensor(described)))
    }

    pub(super) fn state_tensor(&mut self, weight: &Weight, node: NodeView<'_>) -> Result<Value> {
        let (mut described, bytes) = self.describe(&weight.tensor.tensor_type(), node)?;
        described.allocation_info = at(STATE, self.state.place(&weight.name, bytes));
        described.data_buffer_idx = self.segments.first_value(&weight.tensor.to_storage()?)?;
        let fully_qualified_name = weight.name.clone();
        described.extra_tensor_info = Some(ExtraTensorInfo { mutable_data_segments_idx: (), fully_qualified_name });
        Ok(self.values.add(KernelTypes::Tensor(described)))
    }

    /// The memory of `operand` with another shape. `None` if that would be a constant whose shape varies.
    pub(super) fn alias(&mut self, operand: Value, tensor: &TensorType, node: NodeView<'_>) -> Result<Option<Value>> {
        let (mut described, _) = self.describe(tensor, node)?;
        let block = self.memory.block(operand);
        match self.values.tensor(operand) {
            _ if block.is_some() => {}
            Some(state) if state.allocation_info.is_some() => described.allocation_info = state.allocation_info.clone(),
            Some(constant) if described.shape_dynamism == 0 => described.data_buffer_idx = constant.data_buffer_idx,
            _ => return Ok(None),
        }
        let value = self.values.add(KernelTypes::Tensor(described));
        if let Some(block) = block {
            self.memory.block_of.insert(value, block);
            self.memory.blocks[block].tensors.push(value);
        }
        Ok(Some(value))
    }
}
