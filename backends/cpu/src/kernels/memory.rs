use depute_ir::{DType, Strided};

use super::Buffers;

/// The bytes of one buffer, for the length of a run.
#[derive(Clone, Copy)]
pub struct BufferStart(pub *mut u8);

// SAFETY: it is only an address. The tasks that share it write to disjoint elements.
unsafe impl Send for BufferStart {}
// SAFETY: as above.
unsafe impl Sync for BufferStart {}

impl BufferStart {
    pub fn start<T>(&self) -> *mut T {
        self.0.cast()
    }
}

/// A tensor in one of a plan's buffers.
#[derive(Clone, Debug, PartialEq)]
pub struct PlannedTensor {
    pub buffer: usize,
    pub dtype: DType,
    pub layout: Strided,
}

impl PlannedTensor {
    pub fn shape(&self) -> &[usize] {
        &self.layout.shape
    }

    pub fn strides(&self) -> &[usize] {
        &self.layout.strides
    }

    pub fn rank(&self) -> usize {
        self.layout.shape.len()
    }

    pub fn with_layout(&self, layout: Strided) -> PlannedTensor {
        PlannedTensor { layout, ..*self }
    }

    pub fn permuted(&self, axes: &[usize]) -> PlannedTensor {
        self.with_layout(self.layout.permuted(axes))
    }

    pub fn broadcast_to(&self, shape: &[usize]) -> PlannedTensor {
        self.with_layout(self.layout.broadcast_to(shape))
    }

    /// The part of dim `axis` from `start` on that is `length` long.
    pub fn narrowed(&self, axis: usize, start: usize, length: usize) -> PlannedTensor {
        let mut part = self.clone();
        part.layout.shape[axis] = length;
        part.layout.offset += start * self.strides()[axis];
        part
    }

    /// Whether neighbours along `axis` are neighbours in memory.
    pub fn is_dense_along(&self, axis: usize) -> bool {
        self.shape()[axis] == 1 || self.strides()[axis] == 1
    }

    /// The dims from the one with the largest stride to the one with the smallest. Those that repeat keep their place.
    pub fn order(&self) -> Vec<usize> {
        let moves = |axis: &usize| self.shape()[*axis] > 1 && self.strides()[*axis] > 0;
        let mut sorted: Vec<usize> = (0..self.rank()).filter(moves).collect();
        sorted.sort_by_key(|axis| std::cmp::Reverse(self.strides()[*axis]));
        let mut sorted = sorted.into_iter();
        (0..self.rank()).map(|axis| if moves(&axis) { sorted.next().unwrap_or(axis) } else { axis }).collect()
    }

    /// The offset from the first element of every position in some dims, in row-major order.
    pub fn offsets(&self, axes: impl IntoIterator<Item = usize>) -> Vec<usize> {
        Strided { offset: 0, ..self.layout.permuted(&axes.into_iter().collect::<Vec<_>>()) }.positions().collect()
    }
}

impl Buffers<'_> {
    /// The address of a value's first element.
    pub fn first<T>(self, value: &PlannedTensor) -> *mut T {
        self.0[value.buffer].0.wrapping_add(value.layout.offset * value.dtype.size()).cast()
    }

    /// Like [`first`](Self::first), and null for no value.
    pub fn first_or_null(self, value: Option<&PlannedTensor>) -> *const f32 {
        value.map_or(std::ptr::null(), |value| self.first(value))
    }
}
