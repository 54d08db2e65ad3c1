//! The maximum or the mean of each window of an image of bytes. Taps in the padding are skipped.

use depute_ir::Result;
use depute_ir::ops::Window;

use crate::fused::PoolMode;
use crate::kernels::{CpuKernel, Machine, PlannedTensor};
use crate::simd::{Routine, Vector};

/// The channels that are done at once, as many as the widest vector holds.
const RUN: usize = 64;

pub struct BytePool {
    pub mode: PoolMode,
    /// `[batch, row, column, channel]` in u8, with dense channels.
    pub input: PlannedTensor,
    pub windows: [Window; 2],
    pub result_size: [usize; 2],
    /// In the same order, and contiguous. Maxima are u8, and means f32.
    pub output: PlannedTensor,
}

impl CpuKernel for BytePool {
    unsafe fn run(&mut self, machine: &Machine<'_>) -> Result<()> {
        let [height, width] = self.result_size;
        let row_size = width * self.input.shape()[3];
        machine.for_ranges(self.input.shape()[0] * height, row_size, |task, rows| {
            for row in rows {
                let image = task.memory.first::<u8>(&self.input).wrapping_add(row / height * self.input.strides()[0]);
                let output =
                    task.memory.first::<u8>(&self.output).wrapping_add(row * row_size * self.output.dtype.size());
                // SAFETY: the pointers are the kernel's values, and the row is this task's alone.
                unsafe { task.instructions.run(&PooledRow { kernel: self, row: row % height, image, output }) }
            }
        });
        Ok(())
    }
}

/// One output row of one image.
struct PooledRow<'a> {
    kernel: &'a BytePool,
    row: usize,
    image: *const u8,
    output: *mut u8,
}

impl Routine for PooledRow<'_> {
    #[inline(always)]
    unsafe fn run<V: Vector>(&self) {
        let channels = self.kernel.input.shape()[3];
        for column in 0..self.kernel.result_size[1] {
            let mut channel = 0;
            while channel < channels {
                // SAFETY: each call is given a number of channels that are left.
                channel += unsafe {
                    match channels - channel {
                        RUN.. => self.channels::<RUN>(column, channel),
                        8.. => self.channels::<8>(column, channel),
                        _ => self.channels::<1>(column, channel),
                    }
                };
            }
        }
    }
}

impl PooledRow<'_> {
    /// Does `COUNT` channels of one pixel, and gives their number.
    #[inline(always)]
    unsafe fn channels<const COUNT: usize>(&self, column: usize, channel: usize) -> usize {
        let BytePool { mode, input, windows: [down, across], .. } = self.kernel;
        let rows = taps_inside(*down, self.row, input.shape()[1]);
        let pixels = taps_inside(*across, column, input.shape()[2]);
        let row_stride = input.strides()[1];
        let pixel_stride = input.strides()[2];
        let at = column * input.shape()[3] + channel;
        // SAFETY: the taps lie in the image, and both it and the output have these channels.
        unsafe {
            let read = |row: usize, pixel: usize| {
                self.image.add(row * row_stride + pixel * pixel_stride + channel).cast::<[u8; COUNT]>().read()
            };
            if *mode == PoolMode::Max {
                let mut greatest = [0; COUNT];
                for row in rows {
                    for pixel in pixels.clone() {
                        let bytes = read(row, pixel);
                        (0..COUNT).for_each(|lane| greatest[lane] = bytes[lane].max(greatest[lane]));
                    }
                }
                self.output.add(at).cast::<[u8; COUNT]>().write(greatest);
            } else {
                let count = (rows.len() * pixels.len()) as f32;
                let mut sums = [0; COUNT];
                for row in rows {
                    for pixel in pixels.clone() {
                        let bytes = read(row, pixel);
                        (0..COUNT).for_each(|lane| sums[lane] += i32::from(bytes[lane]));
                    }
                }
                (0..COUNT).for_each(|lane| *self.output.cast::<f32>().add(at + lane) = sums[lane] as f32 / count);
            }
        }
        COUNT
    }
}

/// The positions in an image of this size that lie under a window, which has no dilation.
#[inline(always)]
fn taps_inside(window: Window, position: usize, size: usize) -> std::ops::Range<usize> {
    let start = position * window.stride;
    start.saturating_sub(window.padding)..(start + window.kernel).saturating_sub(window.padding).min(size)
}
