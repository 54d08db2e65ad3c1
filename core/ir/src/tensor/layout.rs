//! Where a tensor's elements lie in memory. A view op is a function from one layout to another.

use smallvec::{SmallVec, smallvec};

use crate::{Dim, Result, Sizes};

/// A shape with strides and an offset, counted in elements and possibly symbolic.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    /// The size of each dim.
    pub shape: Vec<Dim>,
    /// The step between neighbours along each dim.
    pub strides: Vec<Dim>,
    /// The position of the first element.
    pub offset: Dim,
}

impl Layout {
    /// Row-major order.
    pub fn contiguous(shape: &[Dim]) -> Layout {
        let mut strides = vec![Dim::from(1); shape.len()];
        for axis in (1..shape.len()).rev() {
            strides[axis - 1] = &strides[axis] * &shape[axis];
        }
        Layout { shape: shape.to_vec(), strides, offset: 0.into() }
    }

    /// Whether the elements provably follow each other in row-major order.
    pub fn is_contiguous(&self) -> bool {
        let dense = Layout::contiguous(&self.shape).strides;
        self.shape.iter().any(|size| *size == 0)
            || (0..dense.len()).all(|axis| self.shape[axis] == 1 || self.strides[axis] == dense[axis])
    }

    /// Whether it provably takes every element of a contiguous tensor of the shape `whole`, in order.
    pub(crate) fn is_reshape_of(&self, whole: &[Dim]) -> bool {
        self.offset == 0 && self.is_contiguous() && Dim::product(&self.shape) == Dim::product(whole)
    }

    /// Whether the two provably put the same elements in the same places. The stride of a dim of size one is moot.
    pub(crate) fn equals(&self, other: &Layout) -> bool {
        let steps_alike = |axis: usize| self.shape[axis] == 1 || self.strides[axis] == other.strides[axis];
        self.shape == other.shape && self.offset == other.offset && (0..self.shape.len()).all(steps_alike)
    }

    /// The same elements in the same order under another shape, if strides can express that.
    pub fn reshaped(&self, shape: &[Dim]) -> Option<Layout> {
        if self.is_contiguous() {
            return Some(Layout { offset: self.offset.clone(), ..Layout::contiguous(shape) });
        }
        // Innermost first: runs of dims that step evenly through memory, as (elements, stride).
        let mut runs: Vec<(Dim, Dim)> = Vec::new();
        for (size, stride) in self.shape.iter().zip(&self.strides).rev().filter(|(size, _)| **size != 1) {
            match runs.last_mut() {
                Some((elements, inner)) if &*elements * &*inner == *stride => *elements = &*elements * size,
                _ => runs.push((size.clone(), stride.clone())),
            }
        }
        let mut strides = vec![Dim::from(1); shape.len()];
        let mut run = 0;
        let mut covered = Dim::from(1);
        for (size, stride) in shape.iter().zip(&mut strides).rev().filter(|(size, _)| **size != 1) {
            let (elements, inner) = runs.get(run)?;
            *stride = &covered * inner;
            covered = covered * size;
            if covered == *elements {
                run += 1;
                covered = Dim::from(1);
            }
        }
        (run == runs.len()).then(|| Layout { shape: shape.to_vec(), strides, offset: self.offset.clone() })
    }

    /// This layout for known sizes.
    pub fn eval(&self, sizes: &Sizes) -> Result<Strided> {
        let shape = sizes.shape(&self.shape)?;
        let strides = sizes.shape(&self.strides)?;
        Ok(Strided { shape, strides, offset: sizes.count(&self.offset)? })
    }
}

/// A [`Layout`] whose sizes are known.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Strided {
    /// The size of each dim.
    pub shape: Vec<usize>,
    /// The step between neighbours along each dim.
    pub strides: Vec<usize>,
    /// The position of the first element.
    pub offset: usize,
}

impl Strided {
    /// Row-major order.
    pub fn contiguous(shape: &[usize]) -> Strided {
        let mut strides = vec![1usize; shape.len()];
        for axis in (1..shape.len()).rev() {
            strides[axis - 1] = strides[axis].saturating_mul(shape[axis]);
        }
        Strided { shape: shape.to_vec(), strides, offset: 0 }
    }

    /// The number of elements.
    pub fn numel(&self) -> usize {
        self.shape.iter().fold(1, |product: usize, size| product.saturating_mul(*size))
    }

    /// Whether the elements follow each other in row-major order.
    pub fn is_contiguous(&self) -> bool {
        let mut dense = 1usize;
        self.numel() == 0
            || self.shape.iter().zip(&self.strides).rev().all(|(&size, &stride)| {
                let expected = dense;
                dense = dense.saturating_mul(size);
                size == 1 || stride == expected
            })
    }

    /// One past the furthest position that an element takes. It saturates rather than overflows.
    pub fn end(&self) -> usize {
        if self.numel() == 0 {
            return 0;
        }
        let reaches = self.shape.iter().zip(&self.strides).map(|(size, stride)| (size - 1).saturating_mul(*stride));
        reaches.fold(self.offset.saturating_add(1), usize::saturating_add)
    }

    /// This layout repeated to fill `shape`, by PyTorch's broadcasting rule.
    pub fn broadcast_to(&self, shape: &[usize]) -> Strided {
        let mut strides = vec![0; shape.len()];
        for (stride, (&size, &own)) in strides.iter_mut().rev().zip(self.shape.iter().zip(&self.strides).rev()) {
            *stride = if size == 1 { 0 } else { own };
        }
        Strided { shape: shape.to_vec(), strides, offset: self.offset }
    }

    /// The given dims, in the given order.
    pub fn permuted(&self, axes: &[usize]) -> Strided {
        let pick = |values: &[usize]| axes.iter().map(|&axis| values[axis]).collect();
        Strided { shape: pick(&self.shape), strides: pick(&self.strides), offset: self.offset }
    }

    /// The same elements in the same order under another shape, if strides can express that.
    pub fn reshaped(&self, shape: &[usize]) -> Option<Strided> {
        if self.is_contiguous() {
            return Some(Strided { offset: self.offset, ..Strided::contiguous(shape) });
        }
        let shape: Vec<Dim> = shape.iter().map(|&size| size.into()).collect();
        self.symbolic().reshaped(&shape)?.eval(&Sizes::new()).ok()
    }

    /// The same layout in terms of [`Dim`].
    pub fn symbolic(&self) -> Layout {
        let dims = |values: &[usize]| values.iter().map(|&value| value.into()).collect();
        Layout { shape: dims(&self.shape), strides: dims(&self.strides), offset: self.offset.into() }
    }

    /// The position of each element, in row-major order.
    #[inline]
    pub fn positions(&self) -> impl Iterator<Item = usize> + '_ {
        positions(&self.shape, &self.strides, self.offset)
    }

    /// The position of the element that comes `index`th in row-major order.
    pub fn position(&self, mut index: usize) -> usize {
        self.shape.iter().zip(&self.strides).rev().fold(self.offset, |position, (size, stride)| {
            let coordinate = index % size;
            index /= size;
            position + coordinate * stride
        })
    }

    /// Copies the elements, each `width` bytes, from `source` into row-major order.
    pub(crate) fn gather(&self, width: usize, source: &[u8], target: &mut [u8]) {
        let (starts, run) = self.runs(width);
        for (start, chunk) in starts.zip(target.chunks_exact_mut(run)) {
            let from = &source[start * width..];
            // A copy of a known length is one instruction, and any other is a call.
            match run {
                4 => chunk[..4].copy_from_slice(&from[..4]),
                8 => chunk[..8].copy_from_slice(&from[..8]),
                _ => chunk.copy_from_slice(&from[..run]),
            }
        }
    }

    /// The inverse of [`gather`](Self::gather).
    pub(crate) fn scatter(&self, width: usize, source: &[u8], target: &mut [u8]) {
        let (starts, run) = self.runs(width);
        for (start, chunk) in starts.zip(source.chunks_exact(run)) {
            target[start * width..][..run].copy_from_slice(chunk);
        }
    }

    /// Where each run of adjacent elements starts, and its length in bytes.
    pub(crate) fn runs(&self, width: usize) -> (impl Iterator<Item = usize> + '_, usize) {
        let mut outer = self.shape.len();
        let mut run = 1;
        while outer > 0 && (self.shape[outer - 1] == 1 || self.strides[outer - 1] == run) {
            outer -= 1;
            run *= self.shape[outer];
        }
        (positions(&self.shape[..outer], &self.strides[..outer], self.offset), (run * width).max(1))
    }
}

#[inline]
fn positions<'a>(shape: &'a [usize], strides: &'a [usize], offset: usize) -> impl Iterator<Item = usize> + 'a {
    // The innermost dim that moves is counted in registers, and the others only when it runs out.
    let inner = shape.iter().rposition(|size| *size != 1);
    let (length, step) = inner.map_or((1, 0), |axis| (shape[axis], strides[axis]));
    let mut index: SmallVec<[usize; 16]> = smallvec![0; inner.unwrap_or(0)];
    let mut start = offset;
    let mut along = 0;
    (0..shape.iter().product::<usize>()).map(move |_| {
        if along == length {
            along = 0;
            for (axis, index) in index.iter_mut().enumerate().rev() {
                *index += 1;
                if *index < shape[axis] {
                    start += strides[axis];
                    break;
                }
                start -= strides[axis] * (shape[axis] - 1);
                *index = 0;
            }
        }
        along += 1;
        start + (along - 1) * step
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reshape_keeps_the_order_of_the_elements_or_is_refused() {
        let transposed = Strided::contiguous(&[4, 6]).permuted(&[1, 0]);
        let split = transposed.reshaped(&[2, 3, 4]).unwrap();
        assert!(split.positions().eq(transposed.positions()));
        assert!(transposed.reshaped(&[24]).is_none());
    }

    #[test]
    fn a_broadcast_repeats_elements_and_reaches_no_further() {
        let rows = Strided::contiguous(&[3]).broadcast_to(&[2, 3]);
        assert!(rows.positions().eq([0, 1, 2, 0, 1, 2]));
        assert_eq!(rows.end(), 3);
    }
}
