//! One output row of a depthwise convolution of a common width and stride. Each input is loaded once for all its taps.

use std::ops::Range;

use depute_ir::ops::Window;

use crate::simd::{Routine, Vector, math};

/// The pixels that are summed together. With the widest filter's row they just fill 16 registers.
const ABREAST: usize = 7;

/// The image holds the rows that `tap_rows` reach, and the output `width` dense pixels.
#[derive(Clone, Copy)]
pub struct DepthwiseRow<'a> {
    /// The start of the row under the first of `tap_rows`, and the steps to the next such row and to the next pixel.
    pub image: *const f32,
    pub row_step: usize,
    pub pixel_stride: usize,
    pub image_width: usize,
    pub tap_rows: &'a Range<usize>,
    pub across: Window,
    pub channels: usize,
    /// `[tap, channel]`.
    pub weight: *const f32,
    /// Null for none.
    pub bias: *const f32,
    pub clamp: (f32, f32),
    pub output: *mut f32,
    pub width: usize,
}

impl DepthwiseRow<'_> {
    pub fn serves(across: Window) -> bool {
        across.dilation == 1 && matches!((across.kernel, across.stride), (3 | 5, 1 | 2) | (7, 1))
    }
}

impl Routine for DepthwiseRow<'_> {
    #[inline(always)]
    unsafe fn run<V: Vector>(&self) {
        // SAFETY: each arm is given the window's own width and stride.
        unsafe {
            match (self.across.kernel, self.across.stride) {
                (3, 1) => V::call(&FixedRow::<3, 1>(*self)),
                (3, 2) => V::call(&FixedRow::<3, 2>(*self)),
                (5, 1) => V::call(&FixedRow::<5, 1>(*self)),
                (5, 2) => V::call(&FixedRow::<5, 2>(*self)),
                (7, 1) => V::call(&FixedRow::<7, 1>(*self)),
                _ => unreachable!("the window is one that is served"),
            }
        }
    }
}

/// A row whose window is known to the compiler.
struct FixedRow<'a, const TAPS: usize, const STRIDE: usize>(DepthwiseRow<'a>);

impl<const TAPS: usize, const STRIDE: usize> Routine for FixedRow<'_, TAPS, STRIDE> {
    #[inline(always)]
    unsafe fn run<V: Vector>(&self) {
        // SAFETY: the caller answers for the row, and for its window being this one.
        unsafe { self.0.row::<V, TAPS, STRIDE>() }
    }
}

impl DepthwiseRow<'_> {
    #[inline(always)]
    unsafe fn row<V: Vector, const TAPS: usize, const STRIDE: usize>(self) {
        let span = (ABREAST - 1) * STRIDE + TAPS;
        let whole = self.channels - self.channels % V::LANES;
        for column in (0..self.width).step_by(ABREAST) {
            let reach = |edge: usize| edge.saturating_sub(column * STRIDE).min(span);
            let inside = (1 << reach(self.across.padding + self.image_width)) - (1 << reach(self.across.padding));
            // SAFETY: `inside` has a bit for each input that lies in the image, and each call stays within the
            // channels.
            unsafe {
                if inside == (1 << span) - 1 {
                    for channel in (0..whole).step_by(V::LANES) {
                        self.block::<V, TAPS, STRIDE>(column, u32::MAX, channel, V::LANES);
                    }
                } else {
                    for channel in (0..whole).step_by(V::LANES) {
                        self.block::<V, TAPS, STRIDE>(column, inside, channel, V::LANES);
                    }
                }
                if whole < self.channels {
                    self.block::<V, TAPS, STRIDE>(column, inside, whole, self.channels - whole);
                }
            }
        }
    }

    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "plain indices unroll reliably")]
    unsafe fn block<V: Vector, const TAPS: usize, const STRIDE: usize>(
        self,
        column: usize,
        inside: u32,
        channel: usize,
        lanes: usize,
    ) {
        let first = (column * STRIDE).wrapping_sub(self.across.padding).wrapping_mul(self.pixel_stride);
        let mut line = self.image.wrapping_add(first).wrapping_add(channel);
        // SAFETY: only inputs inside the image are read, and nothing past the last channel or pixel is touched.
        unsafe {
            let bias = if self.bias.is_null() { V::splat(0.0) } else { V::load_up_to(self.bias.add(channel), lanes) };
            let mut sums = [bias; ABREAST];
            let mut weights = [bias; TAPS];
            for tap_row in self.tap_rows.clone() {
                for tap in 0..TAPS {
                    weights[tap] =
                        V::load_up_to(self.weight.add((tap_row * TAPS + tap) * self.channels + channel), lanes);
                }
                unrolled!(input in [0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16] {
                    if input < (ABREAST - 1) * STRIDE + TAPS && inside >> input & 1 == 1 {
                        let x = V::load_up_to(line.wrapping_add(input * self.pixel_stride), lanes);
                        for pixel in 0..ABREAST {
                            if let Some(weight) = weights.get(input.wrapping_sub(pixel * STRIDE)) {
                                sums[pixel] = x.mul_add(*weight, sums[pixel]);
                            }
                        }
                    }
                });
                line = line.wrapping_add(self.row_step);
            }
            for pixel in 0..ABREAST {
                if column + pixel < self.width {
                    let to = self.output.add((column + pixel) * self.channels + channel);
                    math::clamp(sums[pixel], self.clamp.0, self.clamp.1).store_up_to(to, lanes);
                }
            }
        }
    }
}
