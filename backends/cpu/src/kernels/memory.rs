use std::sync::Arc;

use depute_ir::{DType, Strided};

use super::Buffers;
use super::walk::Grid;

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
    /// Shared, since planning is mostly copies of these.
    pub layout: Arc<Strided>,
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
        PlannedTensor { layout: Arc::new(layout), ..*self }
    }

    pub fn permuted(&self, axes: &[usize]) -> PlannedTensor {
        self.with_layout(self.layout.permuted(axes))
    }

    pub fn broadcast_to(&self, shape: &[usize]) -> PlannedTensor {
        self.with_layout(self.layout.broadcast_to(shape))
    }

    /// The part of dim `axis` from `start` on that is `length` long.
    pub fn narrowed(&self, axis: usize, start: usize, length: usize) -> PlannedTensor {
        let mut part = Strided::clone(&self.layout);
        part.shape[axis] = length;
        part.offset += start * self.strides()[axis];
        self.with_layout(part)
    }

    /// Whether both fill the same stretch of one buffer, each in any order.
    pub fn has_same_elements(&self, other: &PlannedTensor) -> bool {
        let stretch = |value: &PlannedTensor| {
            let is_dense = value.permuted(&value.order()).layout.is_contiguous();
            is_dense.then_some((value.buffer, value.dtype, value.layout.offset, value.layout.numel()))
        };
        stretch(self).is_some_and(|own| Some(own) == stretch(other))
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
        let mut offsets = vec![0];
        for axis in axes.into_iter().filter(|axis| self.shape()[*axis] != 1) {
            let steps = (0..self.shape()[axis]).map(|step| step * self.strides()[axis]);
            let mut longer = Vec::with_capacity(offsets.len() * steps.len());
            offsets.iter().for_each(|outer| longer.extend(steps.clone().map(|step| outer + step)));
            offsets = longer;
        }
        offsets
    }
}

impl<'a> Buffers<'a> {
    pub fn new(starts: &'a [BufferStart]) -> Self {
        Buffers { starts, moved: [None; 2] }
    }

    /// The address of a value's first element.
    #[inline]
    pub fn first<T>(self, value: &PlannedTensor) -> *mut T {
        let moved = self.moved.iter().flatten().find(|(buffer, _)| *buffer == value.buffer);
        let start = moved.map_or(self.starts[value.buffer], |(_, start)| *start);
        start.0.wrapping_add(value.layout.offset * value.dtype.size()).cast()
    }

    /// `count` elements that lie back to back, from `start` elements after a value's first.
    /// # Safety
    /// They belong to the value, `T` is its dtype, and nothing writes to them meanwhile.
    #[inline]
    pub unsafe fn slice<T>(self, value: &PlannedTensor, start: usize, count: usize) -> &'a [T] {
        // SAFETY: the caller answers for all of it.
        unsafe { std::slice::from_raw_parts(self.first::<T>(value).wrapping_add(start), count) }
    }

    /// The rows and columns of a matrix.
    #[inline]
    pub fn grid(self, matrix: &PlannedTensor) -> Grid {
        let strides = matrix.strides();
        Grid { first: self.first(matrix), dtype: matrix.dtype, row_stride: strides[0], column_stride: strides[1] }
    }

    /// Like [`first`](Self::first), and null for no value.
    pub fn first_or_null(self, value: Option<&PlannedTensor>) -> *const f32 {
        value.map_or(std::ptr::null(), |value| self.first(value))
    }
}
