//! Depthwise convolution and pooling on images whose channels are dense. Taps in the padding are skipped.

use std::ops::Range;

use depute_ir::Result;
use depute_ir::ops::Window;

use super::depthwise::DepthwiseRow;
use crate::kernels::reduce::fold::Fold;
use crate::kernels::{CpuKernel, Epilogue, Machine, PlannedTensor, Sliding, Task};
use crate::simd::{Routine, Vector, math};

/// The pixels that share each load of a weight.
const ABREAST: usize = 4;

pub enum WindowReduction {
    Max,
    Mean {
        counts_padding: bool,
        divisor: Option<f32>,
    },
    /// The weight is `[tap, channel]` and the bias `[channel]`, both contiguous.
    Weighted {
        weight: PlannedTensor,
        bias: Option<PlannedTensor>,
    },
}

pub struct Windowed {
    combine: WindowReduction,
    /// `[batch, row, column, channel]`.
    input: PlannedTensor,
    /// `[pixel, channel]` and contiguous.
    output: PlannedTensor,
    epilogue: Epilogue,
    windows: [Window; 2],
    /// For each output row and for each output column, the taps that lie in the image.
    taps: [Vec<Range<usize>>; 2],
}

impl Windowed {
    pub fn new(
        combine: WindowReduction,
        input: PlannedTensor,
        windows: [Window; 2],
        counts: [usize; 2],
        output: PlannedTensor,
        epilogue: Epilogue,
    ) -> Windowed {
        let taps = [0, 1].map(|axis| {
            let window = windows[axis];
            let size = input.shape()[axis + 1];
            let inside = |at: usize| {
                let reach =
                    |edge: usize| edge.saturating_sub(at * window.stride).div_ceil(window.dilation).min(window.kernel);
                reach(window.padding)..reach(window.padding + size)
            };
            (0..counts[axis]).map(inside).collect()
        });
        Windowed { combine, input, output, epilogue, windows, taps }
    }
}

impl Sliding for Windowed {
    fn input(&self) -> &PlannedTensor {
        &self.input
    }

    fn output(&self) -> &PlannedTensor {
        &self.output
    }

    fn down(&self) -> (Window, usize) {
        (self.windows[0], self.taps[0].len())
    }

    unsafe fn run_lines(&self, task: Task<'_>, lines: Range<usize>) {
        let height = self.taps[0].len();
        let width = self.taps[1].len();
        let channels = self.input.shape()[3];
        let (weight, bias) = match &self.combine {
            WindowReduction::Weighted { weight, bias } => (Some(weight), bias.as_ref()),
            _ => (None, None),
        };
        let weight = task.memory.first_or_null(weight);
        let bias = task.memory.first_or_null(bias);
        for line in lines {
            let image = task.memory.first::<f32>(&self.input).wrapping_add(line / height * self.input.strides()[0]);
            let output = task.memory.first::<f32>(&self.output).wrapping_add(line * width * channels);
            let whole = WindowRow { kernel: self, row: line % height, image, weight, bias, output };
            // SAFETY: the pointers are the kernel's values, and the line is this task's alone.
            unsafe {
                match whole.as_depthwise() {
                    Some(sliding) => task.instructions.run(&sliding),
                    None => task.instructions.run(&whole),
                }
                self.epilogue.finish(task, &self.output, line * width..(line + 1) * width, 0..channels);
            }
        }
    }
}

impl CpuKernel for Windowed {
    fn scratch(&self) -> usize {
        self.epilogue.scratch()
    }

    unsafe fn run(&mut self, machine: &Machine<'_>) -> Result<()> {
        let lines = self.input.shape()[0] * self.taps[0].len();
        let cost = self.taps[1].len() * self.input.shape()[3] * self.windows[1].kernel;
        // SAFETY: the caller answers for the machine.
        machine.for_ranges(lines, cost, |task, lines| unsafe { self.run_lines(task, lines) });
        Ok(())
    }

    fn as_sliding(&self) -> Option<&dyn Sliding> {
        Some(self)
    }
}

/// One output row of one image.
struct WindowRow<'a> {
    kernel: &'a Windowed,
    row: usize,
    image: *const f32,
    weight: *const f32,
    bias: *const f32,
    output: *mut f32,
}

const MAX: u8 = 0;
const MEAN: u8 = 1;
const WEIGHTED: u8 = 2;

impl Routine for WindowRow<'_> {
    #[inline(always)]
    unsafe fn run<V: Vector>(&self) {
        // SAFETY: as for this routine.
        unsafe {
            match self.kernel.combine {
                WindowReduction::Max => self.columns::<V, MAX>(),
                WindowReduction::Mean { .. } => self.columns::<V, MEAN>(),
                WindowReduction::Weighted { .. } => self.columns::<V, WEIGHTED>(),
            }
        }
    }
}

impl<'a> WindowRow<'a> {
    fn clamp(&self) -> (f32, f32) {
        self.kernel.epilogue.clamp.unwrap_or((f32::NEG_INFINITY, f32::INFINITY))
    }

    fn as_depthwise(&self) -> Option<DepthwiseRow<'a>> {
        let Windowed { windows: [down, across], taps, input, .. } = self.kernel;
        let row_stride = self.kernel.input.strides()[1];
        let tap_rows = &taps[0][self.row];
        let top = (self.row * down.stride + tap_rows.start * down.dilation).saturating_sub(down.padding);
        (!self.weight.is_null() && DepthwiseRow::serves(*across)).then(|| DepthwiseRow {
            image: self.image.wrapping_add(top * row_stride),
            row_step: down.dilation * row_stride,
            pixel_stride: input.strides()[2],
            image_width: input.shape()[2],
            tap_rows,
            across: *across,
            channels: input.shape()[3],
            weight: self.weight,
            bias: self.bias,
            clamp: self.clamp(),
            output: self.output,
            width: taps[1].len(),
        })
    }
    #[inline(always)]
    unsafe fn columns<V: Vector, const MODE: u8>(&self) {
        let taps = &self.kernel.taps[1];
        let mut column = 0;
        while column < taps.len() {
            // Both ends of the range only move one way, so columns between two with equal taps have the same.
            let alike = |count: usize| taps.get(column + count - 1) == Some(&taps[column]);
            // SAFETY: the pixels lie in the row.
            column += unsafe {
                if alike(ABREAST) {
                    self.channels::<V, MODE, ABREAST, 2>(column)
                } else if alike(2) {
                    self.channels::<V, MODE, 2, 4>(column)
                } else {
                    self.channels::<V, MODE, 1, 4>(column)
                }
            };
        }
    }

    #[inline(always)]
    unsafe fn channels<V: Vector, const MODE: u8, const PIXELS: usize, const VECTORS: usize>(
        &self,
        column: usize,
    ) -> usize {
        let channels = self.kernel.input.shape()[3];
        let mut channel = 0;
        // SAFETY: each call stays within the channels.
        unsafe {
            while channel + VECTORS * V::LANES <= channels {
                self.block::<V, MODE, PIXELS, VECTORS>(column, channel, V::LANES);
                channel += VECTORS * V::LANES;
            }
            while channel < channels {
                self.block::<V, MODE, PIXELS, 1>(column, channel, channels - channel);
                channel += V::LANES;
            }
        }
        PIXELS
    }

    /// `PIXELS` adjacent pixels with the same taps, over `VECTORS` vectors of at most `lanes` channels each.
    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "plain indices unroll reliably")]
    unsafe fn block<V: Vector, const MODE: u8, const PIXELS: usize, const VECTORS: usize>(
        &self,
        column: usize,
        channel: usize,
        lanes: usize,
    ) {
        let Windowed { windows: [down, across], taps, input, .. } = self.kernel;
        let row_stride = input.strides()[1];
        let pixel_stride = input.strides()[2];
        let channels = input.shape()[3];
        let mut sums = [[V::splat(if MODE == MAX { f32::NEG_INFINITY } else { 0.0 }); VECTORS]; PIXELS];
        // SAFETY: only taps inside the image are read, and nothing past the last channel.
        unsafe {
            if MODE == WEIGHTED && !self.bias.is_null() {
                for vector in 0..VECTORS {
                    let bias = V::load_up_to(self.bias.add(channel + vector * V::LANES), lanes);
                    (0..PIXELS).for_each(|pixel| sums[pixel][vector] = bias);
                }
            }
            for tap_row in taps[0][self.row].clone() {
                let line = self.image.wrapping_add(
                    (self.row * down.stride + tap_row * down.dilation - down.padding) * row_stride + channel,
                );
                for tap in taps[1][column].clone() {
                    let first =
                        line.add((column * across.stride + tap * across.dilation - across.padding) * pixel_stride);
                    let weights = self.weight.wrapping_add((tap_row * across.kernel + tap) * channels + channel);
                    for vector in 0..VECTORS {
                        let weight = if MODE == WEIGHTED {
                            V::load_up_to(weights.add(vector * V::LANES), lanes)
                        } else {
                            V::splat(1.0)
                        };
                        for pixel in 0..PIXELS {
                            let sum = sums[pixel][vector];
                            let x = V::load_up_to(
                                first.add(pixel * across.stride * pixel_stride + vector * V::LANES),
                                lanes,
                            );
                            sums[pixel][vector] =
                                if MODE == MAX { Fold::Max.vectors(sum, x) } else { x.mul_add(weight, sum) };
                        }
                    }
                }
            }
            for pixel in 0..PIXELS {
                for vector in 0..VECTORS {
                    let result = match MODE {
                        MEAN => sums[pixel][vector] / V::splat(self.divisor(column + pixel)),
                        WEIGHTED => math::clamp(sums[pixel][vector], self.clamp().0, self.clamp().1),
                        _ => sums[pixel][vector],
                    };
                    result
                        .store_up_to(self.output.add((column + pixel) * channels + channel + vector * V::LANES), lanes);
                }
            }
        }
    }

    #[inline(always)]
    fn divisor(&self, column: usize) -> f32 {
        let Windowed { combine: WindowReduction::Mean { counts_padding, divisor }, windows, taps, input, .. } =
            self.kernel
        else {
            return 1.0;
        };
        let count = |axis: usize, at: usize| match counts_padding {
            true => windows[axis]
                .kernel
                .min((input.shape()[axis + 1] + 2 * windows[axis].padding).saturating_sub(at * windows[axis].stride)),
            false => taps[axis][at].len(),
        };
        divisor.unwrap_or_else(|| (count(0, self.row) * count(1, column)) as f32)
    }
}
