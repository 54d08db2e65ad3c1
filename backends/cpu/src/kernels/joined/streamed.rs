//! A depthwise convolution with the product before it, the one after it, or both, a band of lines at a time.
//!
//! The images between them are the largest in a network. Here they never exist whole: each thread holds the lines that
//! it is working on in its scratch, and the members are told that the image starts where it would have to for that.

use std::ops::Range;

use depute_ir::Result;

use super::{Product, Sliding};
use crate::kernels::{BufferStart, CpuKernel, Machine, PlannedTensor, Task, share};

/// About this many bytes of the images between the members are made at a time.
const BAND_BYTES: usize = 192 << 10;

pub struct Streamed {
    /// Its output is all of the window's input, which is contiguous.
    before: Option<Box<dyn CpuKernel>>,
    window: Box<dyn CpuKernel>,
    /// It keeps to the rows of the window's output.
    after: Option<Box<dyn CpuKernel>>,
    /// The output lines in a band.
    band: usize,
    /// The floats of scratch for the members, for a band's input and for its output, which lie in that order.
    scratch_parts: [usize; 3],
}

/// The sizes of the two images.
#[derive(Clone, Copy)]
struct Lines<'a> {
    window: &'a dyn Sliding,
    /// The number of output lines.
    count: usize,
    input_bytes: usize,
    output_bytes: usize,
}

fn bytes(value: &PlannedTensor) -> usize {
    value.layout.numel() * value.dtype.size()
}

impl<'a> Lines<'a> {
    fn of(window: &'a dyn Sliding) -> Lines<'a> {
        let images = window.input().shape()[0];
        let count = images * window.down().1;
        let input_bytes = bytes(window.input()) / (images * window.input().shape()[1]);
        Lines { window, count, input_bytes, output_bytes: bytes(window.output()) / count }
    }

    /// The input lines under some output lines.
    fn under(&self, lines: Range<usize>) -> Range<usize> {
        let (window, height) = self.window.down();
        let input_height = self.window.input().shape()[1];
        let input_line = |line: usize, below: usize| {
            let row = (line % height * window.stride + below).saturating_sub(window.padding);
            line / height * input_height + row.min(input_height)
        };
        input_line(lines.start, 0)..input_line(lines.end - 1, window.span())
    }
}

impl Streamed {
    /// `window` must be a [`Sliding`] kernel with an input, and the others [`Product`]s.
    pub fn new(
        before: Option<Box<dyn CpuKernel>>,
        window: Box<dyn CpuKernel>,
        after: Option<Box<dyn CpuKernel>>,
    ) -> Streamed {
        let members = before.iter().chain([&window]).chain(&after).map(|member| member.scratch()).max().unwrap_or(0);
        let mut band = 1;
        let mut scratch_parts = [members, 0, 0];
        if let Some(lines) = window.as_sliding().map(Lines::of) {
            let input_bytes = if before.is_some() { lines.input_bytes } else { 0 };
            let output_bytes = if after.is_some() { lines.output_bytes } else { 0 };
            band =
                (BAND_BYTES / (input_bytes * lines.window.down().0.stride + output_bytes).max(1)).clamp(1, lines.count);
            let bands = (0..lines.count).map(|first| first..lines.count.min(first + band));
            let most_under = bands.map(|band| lines.under(band).len()).max().unwrap_or(0);
            scratch_parts[1] = (most_under * input_bytes).div_ceil(size_of::<f32>());
            scratch_parts[2] = (band * output_bytes).div_ceil(size_of::<f32>());
        }
        Streamed { before, window, after, band, scratch_parts: scratch_parts.map(|floats| floats.next_multiple_of(16)) }
    }
}

/// What a run's tasks share.
struct Stream<'a> {
    before: Option<&'a dyn Product>,
    lines: Lines<'a>,
    after: Option<&'a dyn Product>,
    band: usize,
    scratch_parts: [usize; 3],
}

impl Stream<'_> {
    /// # Safety
    /// The output lines are this task's alone, and it has the kernel's scratch.
    unsafe fn run(&self, mut task: Task<'_>, all: Range<usize>) {
        let Lines { window, input_bytes, output_bytes, count } = self.lines;
        let inputs = task.scratch.wrapping_add(self.scratch_parts[0]).cast::<u8>();
        let outputs = task.scratch.wrapping_add(self.scratch_parts[0] + self.scratch_parts[1]).cast::<u8>();
        let input_width = window.input().shape()[2];
        let output_width = window.output().shape()[0] / count;
        let mut held: Range<usize> = 0..0;
        for first in all.clone().step_by(self.band) {
            let lines = first..all.end.min(first + self.band);
            // SAFETY: the scratch holds the band and the lines under it, which are all that the members touch of them.
            unsafe {
                if let Some(product) = self.before {
                    let under = self.lines.under(lines.clone());
                    let kept = held.end.saturating_sub(under.start);
                    if kept > 0 {
                        inputs.add((under.start - held.start) * input_bytes).copy_to(inputs, kept * input_bytes);
                    }
                    let start = BufferStart(inputs.wrapping_sub(under.start * input_bytes));
                    task.memory.moved[0] = Some((product.output().buffer, start));
                    run_rows(product, task, (under.start + kept) * input_width..under.end * input_width);
                    held = under;
                }
                if self.after.is_some() {
                    let start = BufferStart(outputs.wrapping_sub(lines.start * output_bytes));
                    task.memory.moved[1] = Some((window.output().buffer, start));
                }
                window.run_lines(task, lines.clone());
                if let Some(product) = self.after {
                    run_rows(product, task, lines.start * output_width..lines.end * output_width);
                }
            }
        }
    }
}

/// # Safety
/// As for [`Product::run_part`].
unsafe fn run_rows(product: &dyn Product, task: Task<'_>, rows: Range<usize>) {
    // SAFETY: the caller answers for the rows.
    product.tasks().parts_of_rows(rows).for_each(|part| unsafe { product.run_part(task, part) });
}

impl CpuKernel for Streamed {
    fn scratch(&self) -> usize {
        self.scratch_parts.iter().sum()
    }

    unsafe fn run(&mut self, machine: &Machine<'_>) -> Result<()> {
        let Some(lines) = self.window.as_sliding().map(Lines::of) else { return Ok(()) };
        let stream = Stream {
            before: self.before.as_ref().and_then(|member| member.as_product()),
            lines,
            after: self.after.as_ref().and_then(|member| member.as_product()),
            band: self.band,
            scratch_parts: self.scratch_parts,
        };
        // Each task makes the lines at its edges again, so there are no more tasks than threads.
        let tasks = machine.workers.count().min(lines.count);
        // SAFETY: the caller answers for the machine, and each task has lines of its own.
        unsafe {
            stream.before.iter().chain(&stream.after).for_each(|product| product.start(machine.memory));
            machine.for_each(tasks, |task, index| stream.run(task, share(lines.count, tasks, index)));
        }
        Ok(())
    }
}
