//! A depthwise convolution of bytes, with i32 sums.
//!
//! A dot product takes four bytes from one lane, and a lane is one channel. So the image rows under each four rows of
//! the filter are first interleaved into a *plane* of words. Each column of the filter is then one dot product.

use std::ops::Range;

use depute_ir::Result;
use depute_ir::ops::Window;

use super::product::RowScheme;
use super::requantize::{FloatBlock, Requantizer};
use crate::fused::PANEL;
use crate::kernels::{CpuKernel, Machine, PlannedTensor, Sliding, Task};
use crate::simd::{ByteDot, DotRoutine, Vector};

/// About this many outputs are made at a time, so that they and their planes stay in the first-level cache.
const PIECE: usize = 3072;
/// The pixels that share each load of a weight.
const ABREAST: usize = 7;

/// All contiguous, with the channels rounded up to whole panels. `fused::IntegerDepthwiseOp` says what they hold.
pub struct DepthwiseFilter {
    pub words: PlannedTensor,
    pub scales: PlannedTensor,
    pub sums: PlannedTensor,
    pub bias: Option<PlannedTensor>,
}

pub struct IntegerDepthwise {
    /// `[batch, row, column, channel]`, and each of its rows is dense.
    input: PlannedTensor,
    scheme: RowScheme,
    filter: DepthwiseFilter,
    windows: [Window; 2],
    result_size: [usize; 2],
    requantizer: Requantizer,
    /// The most pixels in a piece of an output row.
    piece_width: usize,
    /// Where each word of the filter finds its input, counted from that of the first.
    tap_offsets: Vec<usize>,
}

impl IntegerDepthwise {
    pub fn new(
        input: PlannedTensor,
        scheme: RowScheme,
        filter: DepthwiseFilter,
        windows: [Window; 2],
        result_size: [usize; 2],
        requantizer: Requantizer,
    ) -> IntegerDepthwise {
        let channels = input.shape()[3];
        let piece_width = (PIECE / channels / windows[1].stride).max(1).next_multiple_of(ABREAST).min(result_size[1]);
        let tap_offsets = Vec::new();
        let mut kernel =
            IntegerDepthwise { input, scheme, filter, windows, result_size, requantizer, piece_width, tap_offsets };
        let [down, across] = windows;
        for plane in 0..down.kernel.div_ceil(4) {
            let start = plane * kernel.plane_words();
            kernel.tap_offsets.extend((0..across.kernel).map(|tap| start + tap * across.dilation * channels));
        }
        kernel
    }

    fn channels(&self) -> usize {
        self.input.shape()[3]
    }

    fn padded_channels(&self) -> usize {
        self.channels().next_multiple_of(PANEL)
    }

    /// The input columns under this many outputs.
    fn span(&self, pixels: usize) -> usize {
        (pixels - 1) * self.windows[1].stride + self.windows[1].span()
    }

    /// With room to read a whole vector at the last channel.
    fn plane_words(&self) -> usize {
        (self.span(self.piece_width) * self.channels() + PANEL).next_multiple_of(PANEL)
    }

    /// The floats of scratch for the channels' scaling, the planes and the outputs, which lie in that order.
    fn scratch_parts(&self) -> [usize; 3] {
        let planes = self.windows[0].kernel.div_ceil(4);
        [3 * self.padded_channels(), planes * self.plane_words(), self.piece_width * self.padded_channels()]
    }

    /// Writes each channel's first sum, scale and bias to the scratch, as three runs. Gives the input's zero point.
    unsafe fn write_scaling(&self, task: Task<'_>) -> u8 {
        let count = self.padded_channels();
        let memory = task.memory;
        // SAFETY: the scratch starts with room for the three runs, and the filter has a value for each channel.
        unsafe {
            let (input_scale, zero_point) = self.scheme.of_row(memory, 0);
            let starts = std::slice::from_raw_parts_mut(task.scratch.cast::<i32>(), count);
            let (scales, biases) =
                std::slice::from_raw_parts_mut(task.scratch.add(count), 2 * count).split_at_mut(count);
            for (start, sum) in starts.iter_mut().zip(memory.slice::<i32>(&self.filter.sums, 0, count)) {
                *start = sum.wrapping_mul(-i32::from(zero_point));
            }
            for (product, scale) in scales.iter_mut().zip(memory.slice::<f32>(&self.filter.scales, 0, count)) {
                *product = scale * input_scale;
            }
            biases.fill(0.0);
            if let Some(bias) = &self.filter.bias {
                biases[..self.channels()].copy_from_slice(memory.slice(bias, 0, self.channels()));
            }
            zero_point
        }
    }
}

impl Sliding for IntegerDepthwise {
    fn input(&self) -> &PlannedTensor {
        &self.input
    }

    fn output(&self) -> &PlannedTensor {
        self.requantizer.output()
    }

    fn down(&self) -> (Window, usize) {
        (self.windows[0], self.result_size[0])
    }

    unsafe fn run_lines(&self, task: Task<'_>, lines: Range<usize>) {
        let [height, width] = self.result_size;
        let [scaling_size, planes_size, outputs_size] = self.scratch_parts();
        let planes = task.scratch.wrapping_add(scaling_size);
        let outputs = planes.wrapping_add(planes_size);
        let rest = Task { scratch: outputs.wrapping_add(outputs_size), ..task };
        // SAFETY: the scratch is as large as was asked for, and the output's rows are this task's alone.
        unsafe {
            let zero_point = self.write_scaling(task);
            for row in lines {
                let image = task.memory.first::<u8>(&self.input).wrapping_add(row / height * self.input.strides()[0]);
                for first in (0..width).step_by(self.piece_width) {
                    let columns = first..width.min(first + self.piece_width);
                    let piece = Piece {
                        kernel: self,
                        image,
                        zero_point,
                        row: row % height,
                        columns: columns.clone(),
                        words: task.memory.first(&self.filter.words),
                        scaling: task.scratch,
                        planes: planes.cast(),
                        outputs,
                    };
                    task.instructions.run_dots(&piece);
                    let pixels = row * width + columns.start..row * width + columns.end;
                    let stride = self.padded_channels();
                    let block = FloatBlock { values: outputs, stride, rows: pixels, columns: 0..self.channels() };
                    self.requantizer.finish(rest, &block);
                }
            }
        }
    }
}

impl CpuKernel for IntegerDepthwise {
    fn scratch(&self) -> usize {
        self.scratch_parts().iter().sum::<usize>() + self.requantizer.scratch()
    }

    unsafe fn run(&mut self, machine: &Machine<'_>) -> Result<()> {
        let [height, width] = self.result_size;
        // SAFETY: the caller answers for the machine.
        machine.for_ranges(self.input.shape()[0] * height, width * self.channels(), |task, rows| unsafe {
            self.run_lines(task, rows)
        });
        Ok(())
    }

    fn as_sliding(&self) -> Option<&dyn Sliding> {
        Some(self)
    }
}

/// Some columns of one output row. The pointers are to the kernel's values and to the parts of its scratch.
#[derive(Clone)]
struct Piece<'a> {
    kernel: &'a IntegerDepthwise,
    image: *const u8,
    zero_point: u8,
    row: usize,
    columns: Range<usize>,
    words: *const i32,
    scaling: *const f32,
    planes: *mut i32,
    outputs: *mut f32,
}

impl DotRoutine for Piece<'_> {
    #[inline(always)]
    unsafe fn run<D: ByteDot>(&self) {
        let piece = self.clone();
        // SAFETY: as the type documents. Each call is given a number of pixels that the piece still has.
        unsafe {
            for plane in 0..piece.kernel.windows[0].kernel.div_ceil(4) {
                piece.interleave::<D>(plane);
            }
            let mut done = 0;
            while done < piece.columns.len() {
                done += match piece.columns.len() - done {
                    ABREAST.. => piece.pixels::<D, ABREAST>(done),
                    3.. => piece.pixels::<D, 3>(done),
                    _ => piece.pixels::<D, 1>(done),
                };
            }
        }
    }
}

impl Piece<'_> {
    /// Padding is the zero point. So is each byte past the filter's last row, whose weight is zero.
    #[inline(always)]
    unsafe fn interleave<D: ByteDot>(&self, plane: usize) {
        let kernel = self.kernel;
        let [down, across] = kernel.windows;
        let &[_, height, width, channels] = kernel.input.shape() else { return };
        let span = kernel.span(self.columns.len());
        let start = self.columns.start * across.stride;
        let before = across.padding.saturating_sub(start).min(span);
        let inside = (across.padding + width).saturating_sub(start).min(span) - before;
        let first = (start + before).saturating_sub(across.padding) * channels;
        let padding = i32::from_le_bytes([self.zero_point; 4]);

        let mut lines = [None; 4];
        for (line, tap) in lines.iter_mut().zip(4 * plane..down.kernel) {
            let row = (self.row * down.stride + tap * down.dilation).wrapping_sub(down.padding);
            *line = (row < height).then(|| self.image.wrapping_add(row * kernel.input.strides()[1] + first));
        }
        // SAFETY: a plane has room for the span, and each line holds the columns that lie inside the image.
        unsafe {
            let words = std::slice::from_raw_parts_mut(self.planes.add(plane * kernel.plane_words()), span * channels);
            let (left, rest) = words.split_at_mut(before * channels);
            let (middle, right) = rest.split_at_mut(inside * channels);
            left.fill(padding);
            right.fill(padding);
            interleave_lines::<D>(lines, self.zero_point, middle);
        }
    }

    /// Makes all the channels of `PIXELS` outputs from the piece's `first` on, and gives their number.
    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "plain indices unroll reliably")]
    unsafe fn pixels<D: ByteDot, const PIXELS: usize>(&self, first: usize) -> usize {
        let channels = self.kernel.channels();
        let padded = self.kernel.padded_channels();
        let pixel_step = self.kernel.windows[1].stride * channels;
        let tap_offsets = &self.kernel.tap_offsets[..];
        // SAFETY: the planes, the filter, the scaling and the outputs all have room for whole vectors of channels.
        unsafe {
            for channel in (0..channels).step_by(D::Floats::LANES) {
                let input = self.planes.add(first * pixel_step + channel);
                let mut sums = [D::load(self.scaling.cast::<i32>().add(channel)); PIXELS];
                let mut of_zeros = D::splat(0);
                for (tap, offset) in tap_offsets.iter().enumerate() {
                    let weights = D::signed(D::load(self.words.add(tap * padded + channel)));
                    if D::IS_CENTERED {
                        of_zeros = D::dot(of_zeros, D::unsigned(D::splat(0)), weights);
                    }
                    for pixel in 0..PIXELS {
                        let bytes = D::unsigned(D::load(input.add(offset + pixel * pixel_step)));
                        sums[pixel] = D::dot(sums[pixel], bytes, weights);
                    }
                }
                let scale = D::Floats::load(self.scaling.add(padded + channel));
                let bias = D::Floats::load(self.scaling.add(2 * padded + channel));
                for pixel in 0..PIXELS {
                    let value = D::to_floats(D::uncenter(sums[pixel], of_zeros)).mul_add(scale, bias);
                    value.store(self.outputs.add((first + pixel) * padded + channel));
                }
            }
        }
        PIXELS
    }
}

/// A missing line is `zero_point` throughout.
/// # Safety
/// Each line holds as many bytes as there are words.
#[inline(always)]
unsafe fn interleave_lines<D: ByteDot>(lines: [Option<*const u8>; 4], zero_point: u8, words: &mut [i32]) {
    let lanes = D::Floats::LANES;
    // SAFETY: no position reaches the number of words.
    unsafe {
        let Some(last) = words.len().checked_sub(4 * lanes) else {
            for (at, word) in words.iter_mut().enumerate() {
                *word = i32::from_le_bytes(lines.map(|line| line.map_or(zero_point, |line| *line.add(at))));
            }
            return;
        };
        for start in (0..words.len()).step_by(4 * lanes) {
            // The last piece overlaps the one before it, so that it is whole.
            let start = start.min(last);
            let mut runs = [D::splat(i32::from_le_bytes([zero_point; 4])); 4];
            unrolled!(index in [0 1 2 3] {
                if let Some(line) = lines[index] {
                    runs[index] = D::load(line.add(start).cast());
                }
            });
            for (index, interleaved) in D::interleave(runs).into_iter().enumerate() {
                D::store(interleaved, words.as_mut_ptr().add(start + index * lanes));
            }
        }
    }
}
