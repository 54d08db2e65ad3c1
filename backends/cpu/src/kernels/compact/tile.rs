//! Some rows times a few panels of compact weights, scaled to f32.

use super::split::ExcessSteps;
use crate::fused::PANEL;
use crate::kernels::gemm::step::{MOST_VECTORS, step};
use crate::simd::{CacheLevel, MicroKernel, PANEL_HALVES, ProductRoutine, Vector, prefetch};

/// The most panels that are multiplied together.
pub const STRIP_PANELS: usize = 4;
pub const STRIP: usize = STRIP_PANELS * PANEL;
/// The bytes in a row of a panel.
pub const PANEL_ROW: usize = 4 * PANEL;
/// The left bytes of one step.
const ZEROS: &[u8; 4] = &[0; 4];

/// The pointers hold what their comments say for all the rows, and for `panels` whole panels.
#[derive(Clone, Copy)]
pub struct Strip<'a> {
    /// Row `r` starts at the byte `left + rows[r] + segment` for each of `segments`.
    pub left: *const u8,
    pub rows: &'a [usize],
    pub segments: &'a [usize],
    /// How many rows of a panel each segment meets, or each group if there are groups.
    pub depth: usize,
    pub right: *const u8,
    pub panel_bytes: usize,
    pub panels: usize,
    /// What was taken out of the weights for a kernel that would saturate.
    pub excess: Option<&'a ExcessSteps<'a>>,
    /// It has a row of `panels * PANEL` floats for each row.
    pub output: *mut f32,
    /// Each row of a panel that a tile reads also fetches a line from here on, this many bytes after the one before.
    pub ahead: *const u8,
    pub ahead_step: usize,
}

/// A strip, and how its sums become floats.
pub struct StripProduct<'a, S>(pub Strip<'a>, pub S);

/// The output is `(start + sum) * scale + bias`.
#[repr(align(64))]
pub struct ColumnScaling {
    /// Zero unless the sums are integers.
    pub starts: [i32; STRIP],
    pub scales: [f32; STRIP],
    pub biases: [f32; STRIP],
}

/// The one segment is cut into groups, and the output is the total of each group's sum times its scale.
#[derive(Clone, Copy)]
pub struct GroupScaling {
    pub count: usize,
    /// `[panel, group, PANEL]`.
    pub scales: *const f32,
}

/// The floats of a tile, a vector at a time.
type TileValues<K, const ROWS: usize> = [[<K as MicroKernel>::Floats; MOST_VECTORS]; ROWS];

/// The loops over rows and vectors have constant bounds, so they unroll and the sums stay in registers.
pub trait Scaling: Copy {
    /// # Safety
    /// The tile's `ROWS` rows and `WIDTH` columns lie in its strip.
    unsafe fn multiply<K: MicroKernel, const ROWS: usize, const WIDTH: usize>(
        self,
        tile: &mut Tile<'_>,
    ) -> TileValues<K, ROWS>;
}

#[allow(clippy::needless_range_loop, reason = "plain indices unroll reliably")]
impl Scaling for &ColumnScaling {
    #[inline(always)]
    unsafe fn multiply<K: MicroKernel, const ROWS: usize, const WIDTH: usize>(
        self,
        tile: &mut Tile<'_>,
    ) -> TileValues<K, ROWS> {
        let lanes = K::Floats::LANES;
        let column = tile.panel * PANEL;
        let mut right = tile.first_weights();
        let mut sums = [[K::zeros(); MOST_VECTORS]; ROWS];
        let mut values = [[K::Floats::splat(0.0); MOST_VECTORS]; ROWS];
        // SAFETY: the caller answers for the tile, and the scaling spans a whole strip.
        unsafe {
            for vector in 0..WIDTH / lanes {
                let start = K::load_sums(self.starts.as_ptr().add(column + vector * lanes));
                for row in 0..ROWS {
                    sums[row][vector] = start;
                }
            }
            for segment in tile.strip.segments {
                tile.accumulate::<K, ROWS, WIDTH>(&mut sums, *segment, &mut right);
            }
            if K::SATURATES {
                tile.add_excess::<K, ROWS, WIDTH>(&mut sums);
            }
            for vector in 0..WIDTH / lanes {
                let scale = K::Floats::load(self.scales.as_ptr().add(column + vector * lanes));
                let bias = K::Floats::load(self.biases.as_ptr().add(column + vector * lanes));
                for row in 0..ROWS {
                    values[row][vector] = K::to_floats(sums[row][vector]).mul_add(scale, bias);
                }
            }
        }
        values
    }
}

#[allow(clippy::needless_range_loop, reason = "plain indices unroll reliably")]
impl Scaling for GroupScaling {
    #[inline(always)]
    unsafe fn multiply<K: MicroKernel, const ROWS: usize, const WIDTH: usize>(
        self,
        tile: &mut Tile<'_>,
    ) -> TileValues<K, ROWS> {
        let lanes = K::Floats::LANES;
        let mut right = tile.first_weights();
        let mut totals = [[K::Floats::splat(0.0); MOST_VECTORS]; ROWS];
        // SAFETY: the caller answers for the tile, and there is a scale for each of its groups and columns.
        unsafe {
            for group in 0..self.count {
                let mut sums = [[K::zeros(); MOST_VECTORS]; ROWS];
                tile.accumulate::<K, ROWS, WIDTH>(&mut sums, group * tile.strip.depth * 4 * K::PHASES, &mut right);
                for vector in 0..WIDTH / lanes {
                    let panel = tile.panel + vector * lanes / PANEL;
                    let from = self.scales.add((panel * self.count + group) * PANEL + vector * lanes % PANEL);
                    if (vector * lanes).is_multiple_of(PANEL) {
                        prefetch(from.wrapping_add(STRIP * self.count).cast(), CacheLevel::Second);
                    }
                    let scale = K::Floats::load(from);
                    for row in 0..ROWS {
                        totals[row][vector] = K::to_floats(sums[row][vector]).mul_add(scale, totals[row][vector]);
                    }
                }
            }
        }
        totals
    }
}

impl<S: Scaling> ProductRoutine for StripProduct<'_, S> {
    #[inline(always)]
    unsafe fn run<K: MicroKernel>(&self) {
        // A copy of its own tells the compiler that no store to the output changes the strip.
        let StripProduct(strip, scaling) = *self;
        let mut tile = Tile { strip, top: 0, panel: 0 };
        // SAFETY: each call is given a width that the remaining panels fill.
        unsafe {
            if K::Floats::TILE_PANELS == STRIP_PANELS {
                return match strip.panels {
                    4 => tile.down::<K, S, { 4 * PANEL }>(scaling, 4 * PANEL),
                    3 => tile.down::<K, S, { 3 * PANEL }>(scaling, 3 * PANEL),
                    2 => tile.down::<K, S, { 2 * PANEL }>(scaling, 2 * PANEL),
                    _ => tile.down::<K, S, PANEL>(scaling, PANEL),
                };
            }
            // A single row is bound by reading the weights, which goes faster from several places at once.
            if strip.rows.len() == 1 && strip.panels == STRIP_PANELS {
                if K::Floats::LANES > 4 {
                    return tile.fill::<K, S, 1, STRIP>(scaling, STRIP);
                }
                // Narrow vectors have registers for half a strip.
                for panel in [0, STRIP_PANELS / 2] {
                    tile.panel = panel;
                    tile.top = 0;
                    tile.fill::<K, S, 1, { STRIP / 2 }>(scaling, STRIP);
                }
                return;
            }
            for panel in 0..strip.panels {
                tile.panel = panel;
                tile.top = 0;
                tile.down::<K, S, PANEL>(scaling, strip.panels * PANEL);
            }
        }
    }
}

/// The rows from `top` on and the panels from `panel` on.
pub struct Tile<'a> {
    strip: Strip<'a>,
    top: usize,
    panel: usize,
}

#[allow(clippy::needless_range_loop, reason = "plain indices unroll reliably")]
impl Tile<'_> {
    /// Does `WIDTH` columns of all the rows. `stride` is that of the output.
    #[inline(always)]
    unsafe fn down<K: MicroKernel, S: Scaling, const WIDTH: usize>(&mut self, scaling: S, stride: usize) {
        let rows = self.strip.rows.len();
        // SAFETY: each call is given a height that the remaining rows reach.
        unsafe {
            while K::TILE_ROWS >= 6 && rows - self.top >= 6 {
                self.fill::<K, S, 6, WIDTH>(scaling, stride);
            }
            while rows - self.top >= 4 {
                self.fill::<K, S, 4, WIDTH>(scaling, stride);
            }
            if rows - self.top >= 2 {
                self.fill::<K, S, 2, WIDTH>(scaling, stride);
            }
            if rows > self.top {
                self.fill::<K, S, 1, WIDTH>(scaling, stride);
            }
        }
    }

    /// Does the next `ROWS` rows.
    #[inline(always)]
    unsafe fn fill<K: MicroKernel, S: Scaling, const ROWS: usize, const WIDTH: usize>(
        &mut self,
        scaling: S,
        stride: usize,
    ) {
        // SAFETY: the tile's rows and panels are the strip's own.
        unsafe {
            let values = scaling.multiply::<K, ROWS, WIDTH>(self);
            let output = self.strip.output.add(self.top * stride + self.panel * PANEL);
            for row in 0..ROWS {
                for vector in 0..WIDTH / K::Floats::LANES {
                    values[row][vector].store(output.add(row * stride + vector * K::Floats::LANES));
                }
            }
        }
        self.top += ROWS;
    }

    #[inline(always)]
    fn first_weights(&self) -> *const u8 {
        self.strip.right.wrapping_add(self.panel * self.strip.panel_bytes)
    }

    #[inline(always)]
    unsafe fn add_excess<K: MicroKernel, const ROWS: usize, const WIDTH: usize>(
        &self,
        sums: &mut [[K::Sums; MOST_VECTORS]; ROWS],
    ) {
        let Some(excess) = self.strip.excess else { return };
        for vector in 0..WIDTH / K::Floats::LANES {
            for step in excess[self.panel * PANEL_HALVES + vector] {
                // SAFETY: the offset is that of a word in one of the strip's segments.
                unsafe {
                    let weights = K::right(step.weights.as_ptr(), 0);
                    for row in 0..ROWS {
                        let left =
                            self.strip.left.wrapping_add(self.strip.rows.get_unchecked(self.top + row) + step.offset);
                        sums[row][vector] = K::multiply_add(K::left(left), weights, sums[row][vector]);
                    }
                }
            }
        }
    }

    /// Adds the products of one segment or group, which starts `offset` bytes into each row.
    #[inline(always)]
    unsafe fn accumulate<K: MicroKernel, const ROWS: usize, const WIDTH: usize>(
        &mut self,
        sums: &mut [[K::Sums; MOST_VECTORS]; ROWS],
        offset: usize,
        right: &mut *const u8,
    ) {
        let depth = self.strip.depth;
        // SAFETY: the caller answers for the segment, and each stretch lies in it.
        unsafe {
            let Some(most) = K::NARROW_ROWS else {
                return self.accumulate_stretch::<K, ROWS, WIDTH>(sums, offset, 0..depth, right);
            };
            let mut start = 0;
            while start < depth {
                let mut narrow = [[K::zeros(); MOST_VECTORS]; ROWS];
                self.accumulate_stretch::<K, ROWS, WIDTH>(&mut narrow, offset, start..depth.min(start + most), right);
                for row in 0..ROWS {
                    for vector in 0..WIDTH / K::Floats::LANES {
                        sums[row][vector] = K::widen(narrow[row][vector], sums[row][vector]);
                    }
                }
                start += most;
            }
        }
    }

    /// Likewise, for some of the rows of a panel that the segment meets.
    #[inline(always)]
    unsafe fn accumulate_stretch<K: MicroKernel, const ROWS: usize, const WIDTH: usize>(
        &mut self,
        sums: &mut [[K::Sums; MOST_VECTORS]; ROWS],
        offset: usize,
        depths: std::ops::Range<usize>,
        right: &mut *const u8,
    ) {
        let strip = &mut self.strip;
        let mut left = [strip.left; ROWS];
        let mut of_zeros = [[K::zeros(); MOST_VECTORS]];
        // SAFETY: the segment lies in each row, and `right` is at the matching row of the first panel.
        unsafe {
            for row in 0..ROWS {
                left[row] = strip.left.wrapping_add(strip.rows.get_unchecked(self.top + row) + offset);
            }
            for depth in depths {
                if ROWS == 1 {
                    for panel in 0..WIDTH / PANEL {
                        prefetch(right.wrapping_add((panel + STRIP_PANELS) * strip.panel_bytes), CacheLevel::Second);
                    }
                } else {
                    prefetch(strip.ahead, CacheLevel::Second);
                    strip.ahead = strip.ahead.wrapping_add(strip.ahead_step);
                }
                unrolled!(phase in [0 1 2 3 4 5 6 7] {
                    if phase < K::PHASES {
                        let at = 4 * (depth * K::PHASES + phase);
                        step::<K, ROWS, WIDTH>(sums, &left, at, *right, strip.panel_bytes, phase);
                        if K::IS_CENTERED {
                            step::<K, 1, WIDTH>(&mut of_zeros, &[ZEROS.as_ptr()], 0, *right, strip.panel_bytes, phase);
                        }
                    }
                });
                *right = right.add(PANEL_ROW);
            }
        }
        for row in (0..ROWS).filter(|_| K::IS_CENTERED) {
            for vector in 0..WIDTH / K::Floats::LANES {
                sums[row][vector] = K::uncenter(sums[row][vector], of_zeros[0][vector]);
            }
        }
    }
}
