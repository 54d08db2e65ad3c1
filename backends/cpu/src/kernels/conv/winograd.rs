//! Winograd's F(4x4, 3x3) convolution, which needs a quarter of the multiplications of the direct one.
//!
//! Each 6 by 6 patch of the image and each filter is transformed. That leaves 36 independent matrix products over the
//! channels, whose results are transformed back into 4 by 4 pixels.

use std::ops::Range;
use std::ptr::null;

use depute_ir::{DType, Result};

use crate::fused::PANEL;
use crate::kernels::gemm::block::{Block, Right};
use crate::kernels::{CpuKernel, Epilogue, Machine, PlannedTensor, Task, share};
use crate::simd::{Routine, Vector, math};

const PATCH: usize = 6;
const PIXELS: usize = 4;
pub const POINTS: usize = PATCH * PATCH;
/// The most patches and output channels that a task works on at once, so that both sides stay in the cache.
const TASK_PATCHES: usize = 18;
const TASK_COLUMNS: usize = 64;
/// With fewer patches, reading four times the weights costs more than the multiplications that it saves.
const FEWEST_PATCHES: usize = 12;

pub struct Winograd {
    /// `[batch, row, column, channel]` with dense channels, not padded.
    input: PlannedTensor,
    /// `[point, panel, channel, PANEL]`, from [`transform_filters`].
    filters: PlannedTensor,
    bias: Option<PlannedTensor>,
    epilogue: Epilogue,
    /// `[pixel, channel]` and contiguous.
    output: PlannedTensor,
    size: [usize; 2],
    padding: [usize; 2],
    patch_tasks: usize,
    column_tasks: usize,
    /// Where each of a task's patches starts within one point's transformed inputs.
    rows: Vec<usize>,
}

/// Fills `to` from 3 by 3 filters that are packed as `[panel, tap, channel, PANEL]`.
pub fn transform_filters(from: &[[f32; PANEL]], channels: usize, to: &mut [[f32; PANEL]]) {
    const G: [[f32; 3]; PATCH] = [
        [1.0 / 4.0, 0.0, 0.0],
        [-1.0 / 6.0, -1.0 / 6.0, -1.0 / 6.0],
        [-1.0 / 6.0, 1.0 / 6.0, -1.0 / 6.0],
        [1.0 / 24.0, 1.0 / 12.0, 1.0 / 6.0],
        [1.0 / 24.0, -1.0 / 12.0, 1.0 / 6.0],
        [0.0, 0.0, 1.0],
    ];
    let mix = |g: [f32; 3], [a, b, c]: [[f32; PANEL]; 3]| {
        std::array::from_fn(|lane| g[0] * a[lane] + g[1] * b[lane] + g[2] * c[lane])
    };
    let per_point = to.len() / POINTS;
    for at in 0..per_point {
        let tap = |row: usize, column: usize| from[(at / channels * 9 + row * 3 + column) * channels + at % channels];
        for (row, down) in G.into_iter().enumerate() {
            let line = [0, 1, 2].map(|column| mix(down, [0, 1, 2].map(|row| tap(row, column))));
            G.into_iter()
                .enumerate()
                .for_each(|(column, across)| to[(row * PATCH + column) * per_point + at] = mix(across, line));
        }
    }
}

impl Winograd {
    /// Whether it beats the direct convolution for a result `[batch, channel, row, column]`.
    pub fn pays(channels: usize, shape: &[usize]) -> bool {
        let patches = shape[0] * shape[2].div_ceil(PIXELS) * shape[3].div_ceil(PIXELS);
        let is_mostly_used = 2 * shape[0] * shape[2] * shape[3] > patches * PIXELS * PIXELS;
        [channels, shape[1]].iter().all(|count| *count >= 2 * PANEL && count.is_multiple_of(PANEL))
            && patches >= FEWEST_PATCHES
            && is_mostly_used
    }

    /// The values are the input, the filters and the output, for sizes for which it [`pays`](Self::pays).
    pub fn new(
        [input, filters, output]: [PlannedTensor; 3],
        bias: Option<PlannedTensor>,
        epilogue: Epilogue,
        size: [usize; 2],
        padding: [usize; 2],
        threads: usize,
    ) -> Winograd {
        let patches = input.shape()[0] * size[0].div_ceil(PIXELS) * size[1].div_ceil(PIXELS);
        let fewest = patches.div_ceil(TASK_PATCHES);
        // Threads that share patches each transform them, so they do that only if there are too few to go round.
        let (patch_tasks, column_tasks) = match fewest < threads {
            true => (fewest, threads.div_ceil(fewest).min(output.shape()[1].div_ceil(TASK_COLUMNS))),
            false => (fewest.next_multiple_of(threads), 1),
        };
        let rows = (0..TASK_PATCHES).map(|patch| patch * (input.shape()[3] + PANEL)).collect();
        Winograd { input, filters, bias, epilogue, output, size, padding, patch_tasks, column_tasks, rows }
    }

    /// The floats between points, for the inputs and for the products. Odd numbers of lines spread them over the cache.
    fn point_strides(&self) -> (usize, usize) {
        (TASK_PATCHES * self.rows[1] + PANEL, TASK_PATCHES * TASK_COLUMNS + PANEL)
    }

    /// A patch's image, and the row and column of its first output pixel.
    fn locate(&self, patch: usize) -> (usize, usize, usize) {
        let [down, across] = self.size.map(|size| size.div_ceil(PIXELS));
        (patch / (down * across), patch / across % down * PIXELS, patch % across * PIXELS)
    }

    unsafe fn run_task(&self, task: Task<'_>, index: usize) {
        let total = self.input.shape()[0] * self.size[0].div_ceil(PIXELS) * self.size[1].div_ceil(PIXELS);
        let channels = self.input.shape()[3];
        let patches = share(total, self.patch_tasks, index / self.column_tasks);
        let width = self.output.shape()[1];
        let (input_stride, product_stride) = self.point_strides();
        let inputs = task.scratch;
        let products = task.scratch.wrapping_add(POINTS * input_stride);
        // SAFETY: the scratch holds both sides for a task's patches, and its pixels and channels are no other task's.
        unsafe {
            task.instructions.run(&Forward { kernel: self, task, patches: patches.clone(), to: inputs });
            for first in share(width.div_ceil(TASK_COLUMNS), self.column_tasks, index % self.column_tasks)
                .map(|block| block * TASK_COLUMNS)
            {
                let columns = first..width.min(first + TASK_COLUMNS);
                for point in 0..POINTS {
                    let filters = task.memory.first::<f32>(&self.filters).add((point * width + first) * channels);
                    let block = Block {
                        left: inputs.add(point * input_stride),
                        rows: &self.rows[..patches.len()],
                        segments: &[0],
                        length: channels,
                        right: Right::Packed {
                            first: filters.cast(),
                            dtype: DType::F32,
                            panel_stride: channels * PANEL,
                        },
                        columns: 0..columns.len(),
                        following: width,
                        output: (products.add(point * product_stride), TASK_COLUMNS),
                        bias: null(),
                        residual: (null(), 0),
                        clamp: None,
                    };
                    block.multiply(task.instructions, task.scratch);
                }
                task.instructions.run(&Backward {
                    kernel: self,
                    task,
                    patches: patches.clone(),
                    columns,
                    from: products,
                });
            }
        }
    }
}

impl CpuKernel for Winograd {
    fn scratch(&self) -> usize {
        self.epilogue.scratch().max(POINTS * (self.point_strides().0 + self.point_strides().1))
    }

    unsafe fn run(&mut self, machine: &Machine<'_>) -> Result<()> {
        let pixels = self.output.shape()[0];
        let width = self.output.shape()[1];
        // SAFETY: the caller answers for the machine.
        machine.for_each(self.patch_tasks * self.column_tasks, |task, index| unsafe { self.run_task(task, index) });
        if self.epilogue.needs_pass() {
            // SAFETY: the output is finished, and the rows are this task's alone.
            machine.for_ranges(pixels, width, |task, rows| unsafe {
                self.epilogue.finish(task, &self.output, rows, 0..width)
            });
        }
        Ok(())
    }
}

#[inline(always)]
fn forward<V: Vector>([a, b, c, d, e, f]: [V; PATCH]) -> [V; PATCH] {
    let two = V::splat(2.0);
    let four = V::splat(4.0);
    let less_four = V::splat(-4.0);
    let less_five = V::splat(-5.0);
    let even = c.mul_add(less_four, e);
    let odd = b.mul_add(less_four, d);
    let near = e - c;
    let far = (d - b) * two;
    [
        a.mul_add(four, c.mul_add(less_five, e)),
        even + odd,
        even - odd,
        near + far,
        near - far,
        b.mul_add(four, d.mul_add(less_five, f)),
    ]
}

#[inline(always)]
fn backward<V: Vector>([a, b, c, d, e, f]: [V; PATCH]) -> [V; PIXELS] {
    let sum = b + c;
    let difference = b - c;
    let far_sum = d + e;
    let far_difference = d - e;
    let last = far_difference.mul_add(V::splat(8.0), difference) + f;
    [a + sum + far_sum, far_difference.mul_add(V::splat(2.0), difference), far_sum.mul_add(V::splat(4.0), sum), last]
}

/// `to` has room for every point of the patches.
struct Forward<'a> {
    kernel: &'a Winograd,
    task: Task<'a>,
    patches: Range<usize>,
    to: *mut f32,
}

static ZEROS: [f32; PANEL] = [0.0; PANEL];

impl Routine for Forward<'_> {
    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "plain indices unroll reliably")]
    unsafe fn run<V: Vector>(&self) {
        let Winograd { input, padding, rows, .. } = self.kernel;
        let shape = input.shape();
        let strides = input.strides();
        let point_stride = self.kernel.point_strides().0;
        for (patch, start) in self.patches.clone().zip(rows) {
            let (image, top, left) = self.kernel.locate(patch);
            // A pixel in the padding has a mask of zero, and so reads the same zeros for every channel.
            let mut pixels = [[(ZEROS.as_ptr(), 0); PATCH]; PATCH];
            for at in 0..POINTS {
                let row = (top + at / PATCH).wrapping_sub(padding[0]);
                let column = (left + at % PATCH).wrapping_sub(padding[1]);
                if row < shape[1] && column < shape[2] {
                    let offset = image * strides[0] + row * strides[1] + column * strides[2];
                    pixels[at % PATCH][at / PATCH] =
                        (self.task.memory.first::<f32>(input).wrapping_add(offset).cast_const(), usize::MAX);
                }
            }
            for channel in (0..shape[3]).step_by(V::LANES) {
                let mut columns = [[V::splat(0.0); PATCH]; PATCH];
                // SAFETY: the channels are whole vectors, and each pixel is in the image or is the zeros.
                unsafe {
                    for column in 0..PATCH {
                        for row in 0..PATCH {
                            columns[column][row] = V::load(pixels[column][row].0.add(channel & pixels[column][row].1));
                        }
                        columns[column] = forward(columns[column]);
                    }
                    for row in 0..PATCH {
                        let line = forward([
                            columns[0][row],
                            columns[1][row],
                            columns[2][row],
                            columns[3][row],
                            columns[4][row],
                            columns[5][row],
                        ]);
                        for column in 0..PATCH {
                            line[column].store(self.to.add((row * PATCH + column) * point_stride + start + channel));
                        }
                    }
                }
            }
        }
    }
}

/// `from` holds every point's products for the patches and columns.
struct Backward<'a> {
    kernel: &'a Winograd,
    task: Task<'a>,
    patches: Range<usize>,
    columns: Range<usize>,
    from: *const f32,
}

impl Routine for Backward<'_> {
    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "plain indices unroll reliably")]
    unsafe fn run<V: Vector>(&self) {
        let Winograd { output, epilogue, size, .. } = self.kernel;
        let memory = self.task.memory;
        let bias = memory.first_or_null(self.kernel.bias.as_ref());
        let residual = memory.first_or_null(epilogue.residual.as_ref());
        let residual_stride = epilogue.residual.as_ref().map_or(0, |residual| residual.strides()[0]);
        let point_stride = self.kernel.point_strides().1;
        let (low, high) = epilogue.clamp.unwrap_or((f32::NEG_INFINITY, f32::INFINITY));
        let to = memory.first::<f32>(output);
        let width = output.shape()[1];
        for (position, patch) in self.patches.clone().enumerate() {
            let (image, top, left) = self.kernel.locate(patch);
            for channel in self.columns.clone().step_by(V::LANES) {
                let mut columns = [[V::splat(0.0); PIXELS]; PATCH];
                // SAFETY: the channels are whole vectors, and only pixels inside the output are touched.
                unsafe {
                    let from = self.from.add(position * TASK_COLUMNS + channel - self.columns.start);
                    for column in 0..PATCH {
                        let mut points = [V::splat(0.0); PATCH];
                        for row in 0..PATCH {
                            points[row] = V::load(from.add((row * PATCH + column) * point_stride));
                        }
                        columns[column] = backward(points);
                    }
                    let bias = if bias.is_null() { V::splat(0.0) } else { V::load(bias.add(channel)) };
                    for row in 0..PIXELS.min(size[0] - top) {
                        let line = backward([
                            columns[0][row],
                            columns[1][row],
                            columns[2][row],
                            columns[3][row],
                            columns[4][row],
                            columns[5][row],
                        ]);
                        for column in (0..PIXELS).filter(|column| left + column < size[1]) {
                            let pixel = (image * size[0] + top + row) * size[1] + left + column;
                            let sum = line[column] + bias;
                            let sum = if residual.is_null() {
                                sum
                            } else {
                                sum + V::load(residual.add(pixel * residual_stride + channel))
                            };
                            math::clamp(sum, low, high).store(to.add(pixel * width + channel));
                        }
                    }
                }
            }
        }
    }
}
