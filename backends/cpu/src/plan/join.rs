//! Joins neighbouring kernels once all are known.

use std::collections::VecDeque;

use super::schedule::{Home, PlannedBuffer, PlannedKernel};
use crate::kernels::{MOST_SIBLINGS, PlannedTensor, Product, Siblings, Streamed};

/// An image of which each thread makes less than this stays in the second-level cache by itself.
const FEWEST_STREAMED_BYTES: usize = 300 << 10;

struct Joiner<'a> {
    buffers: &'a [PlannedBuffer],
    /// For each buffer, how many values of kernels lie in it.
    uses: Vec<usize>,
    threads: usize,
    pending: VecDeque<PlannedKernel>,
}

/// A joined kernel has the node of its first member. It does not touch the images that it streams.
pub fn join(kernels: Vec<PlannedKernel>, buffers: &[PlannedBuffer], threads: usize) -> Vec<PlannedKernel> {
    let mut uses = vec![0; buffers.len()];
    kernels.iter().flat_map(|kernel| &kernel.touched).for_each(|value| uses[value.buffer] += 1);
    let mut joiner = Joiner { buffers, uses, threads, pending: kernels.into() };
    std::iter::from_fn(|| joiner.streamed().or_else(|| joiner.siblings()).or_else(|| joiner.pending.pop_front()))
        .collect()
}

impl Joiner<'_> {
    fn product(&self, position: usize) -> Option<&dyn Product> {
        self.pending.get(position)?.kernel.as_product()
    }

    /// Whether `made` and `read` are the same large temporary, in the same order, and nothing else touches it.
    fn can_stream(&self, made: &PlannedTensor, read: &PlannedTensor) -> bool {
        let buffer = &self.buffers[made.buffer];
        matches!(buffer.home, Home::Scratch(_))
            && buffer.bytes / self.threads >= FEWEST_STREAMED_BYTES
            && self.uses[made.buffer] == 2
            && read.layout.is_contiguous()
            && read.has_same_elements(made)
    }

    fn streamed(&mut self) -> Option<PlannedKernel> {
        let position = usize::from(self.product(0).is_some());
        let window = self.pending.get(position)?.kernel.as_sliding()?;
        let mut streamed_buffers = Vec::new();
        if position > 0 {
            let made = self.product(0)?.output();
            let has_its_pixels = made.shape()[1] == window.input().shape()[3];
            streamed_buffers.push((has_its_pixels && self.can_stream(made, window.input())).then_some(made.buffer)?);
        }
        let made = window.output();
        let has_after = self.product(position + 1).is_some_and(|after| {
            after.keeps_to_rows()
                && after.left().length == made.shape()[1]
                && self.can_stream(made, &after.left().value)
        });
        streamed_buffers.extend(has_after.then_some(made.buffer));
        if streamed_buffers.is_empty() {
            return None;
        }

        let node = self.pending[0].node;
        let mut touched = Vec::new();
        let mut take = |is_member: bool| {
            let member = is_member.then(|| self.pending.pop_front())??;
            touched.extend(member.touched.into_iter().filter(|value| !streamed_buffers.contains(&value.buffer)));
            Some(member.kernel)
        };
        let kernel = Streamed::new(take(position > 0), take(true)?, take(has_after));
        Some(PlannedKernel { node, kernel: Box::new(kernel), touched })
    }

    /// Whether the kernel at `position` multiplies the same rows as those before it, and can run along with them.
    fn is_sibling(&self, position: usize) -> bool {
        let Some(later) = self.product(position) else { return false };
        (0..position).filter_map(|earlier| self.product(earlier)).all(|earlier| {
            let result = earlier.output();
            let mut reads = self.pending[position].touched.iter().filter(|value| value.buffer == result.buffer);
            earlier.left() == later.left() && reads.all(|read| read == result && earlier.tasks() == later.tasks())
        })
    }

    fn siblings(&mut self) -> Option<PlannedKernel> {
        let count = (0..MOST_SIBLINGS).take_while(|position| self.is_sibling(*position)).count();
        let node = self.pending.front().filter(|_| count > 1)?.node;
        let mut touched = Vec::new();
        let mut members = Vec::new();
        for member in self.pending.drain(..count) {
            touched.extend(member.touched);
            members.push(member.kernel);
        }
        Some(PlannedKernel { node, kernel: Box::new(Siblings(members)), touched })
    }
}
