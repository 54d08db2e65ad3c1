//! Some rows times a few panels of compact weights, scaled to f32.

use crate::fused::PANEL;
use crate::kernels::gemm::step::{MOST_VECTORS, step};
use crate::simd::{CacheLevel, MicroKernel, ProductRoutine, Vector, prefetch};

/// The most panels that are multiplied together.
pub const STRIP_PANELS: usize = 4;
pub const STRIP: usize = STRIP_PANELS * PANEL;
/// The bytes in a row of a panel.
pub const PANEL_ROW: usize = 4 * PANEL;

/// The pointers hold what their comments say for all the rows, and for `panels` whole panels.
#[derive(Clone, Copy)]
pub struct StripProduct<'a> {
    /// Row `r` starts at the byte `left + rows[r] + segment` for each of `segments`.
    pub left: *const u8,
    pub rows: &'a [usize],
    pub segments: &'a [usize],
    /// How many rows of a panel each segment meets, or each group if there are groups.
    pub depth: usize,
    pub right: *const u8,
    pub panel_bytes: usize,
    pub panels: usize,
    pub scaling: Scaling<'a>,
    /// It has a row of `panels * PANEL` floats for each row.
    pub output: *mut f32,
    /// Each row of a panel that a tile reads also fetches a line from here on, this many bytes after the one before.
    pub ahead: *const u8,
    pub ahead_step: usize,
}

/// How sums become floats.
#[derive(Clone, Copy)]
pub enum Scaling<'a> {
    ByColumn(&'a ColumnScaling),
    ByGroup(GroupScaling),
}

/// The output is `(start + sum) * scale + bias`.
#[repr(align(64))]
pub struct ColumnScaling {
    /// Zero unless the sums are integers.
    pub starts: [i32; STRIP],
    pub scales: [f32; STRIP],
    pub biases: [f32; STRIP],
}

/// Each group of the one segment adds `(sum - zero_point * left_sum) * scale * row_scale` to what the output holds.
#[derive(Clone, Copy)]
pub struct GroupScaling {
    pub count: usize,
    /// `[panel, group, PANEL]`.
    pub scales: *const f32,
    /// Likewise, or null for zeros.
    pub zero_points: *const f32,
    /// `[row, group]`. It is read only if there are zero points.
    pub left_sums: *const f32,
    /// One for each row.
    pub row_scales: *const f32,
}

impl ProductRoutine for StripProduct<'_> {
    #[inline(always)]
    unsafe fn run<K: MicroKernel>(&self) {
        // A copy of its own tells the compiler that no store to the output changes the strip.
        let strip = *self;
        let mut tile = Tile { strip: &strip, top: 0, panel: 0, ahead: strip.ahead };
        while tile.top < strip.rows.len() {
            // SAFETY: each call is given a height that the remaining rows reach.
            tile.top += unsafe {
                match strip.rows.len() - tile.top {
                    6.. if K::TILE_ROWS >= 6 => tile.across::<K, 6>(),
                    4.. => tile.across::<K, 4>(),
                    2.. => tile.across::<K, 2>(),
                    _ => tile.across::<K, 1>(),
                }
            };
        }
    }
}

struct Tile<'a> {
    strip: &'a StripProduct<'a>,
    top: usize,
    panel: usize,
    ahead: *const u8,
}

#[allow(clippy::needless_range_loop, reason = "plain indices unroll reliably")]
impl Tile<'_> {
    /// Does the next `ROWS` rows in all the panels, and gives their number.
    #[inline(always)]
    unsafe fn across<K: MicroKernel, const ROWS: usize>(&mut self) -> usize {
        let is_wide = K::Floats::TILE_PANELS == STRIP_PANELS;
        self.panel = 0;
        while self.panel < self.strip.panels {
            // SAFETY: each call is given a width that the remaining panels fill.
            self.panel += unsafe {
                match self.strip.panels - self.panel {
                    4.. if is_wide || ROWS == 1 && K::Floats::LANES > 4 => self.multiply::<K, ROWS, { 4 * PANEL }>(),
                    2.. if is_wide || ROWS <= 2 && K::Floats::LANES > 4 => self.multiply::<K, ROWS, { 2 * PANEL }>(),
                    _ => self.multiply::<K, ROWS, PANEL>(),
                }
            };
        }
        ROWS
    }

    /// Does the next `WIDTH` columns, and gives the number of their panels.
    #[inline(always)]
    unsafe fn multiply<K: MicroKernel, const ROWS: usize, const WIDTH: usize>(&mut self) -> usize {
        let strip = self.strip;
        let lanes = K::Floats::LANES;
        let column = self.panel * PANEL;
        let stride = strip.panels * PANEL;
        // SAFETY: the tile's rows and panels are the strip's own.
        unsafe {
            let mut right = strip.right.add(self.panel * strip.panel_bytes);
            let output = strip.output.add(self.top * stride + column);
            let mut sums = [[K::zeros(); MOST_VECTORS]; ROWS];
            match strip.scaling {
                Scaling::ByColumn(scaling) => {
                    for vector in 0..WIDTH / lanes {
                        let start = K::load_sums(scaling.starts.as_ptr().add(column + vector * lanes));
                        (0..ROWS).for_each(|row| sums[row][vector] = start);
                    }
                    for segment in strip.segments {
                        self.accumulate::<K, ROWS, WIDTH>(&mut sums, *segment, &mut right);
                    }
                    for vector in 0..WIDTH / lanes {
                        let scale = K::Floats::load(scaling.scales.as_ptr().add(column + vector * lanes));
                        let bias = K::Floats::load(scaling.biases.as_ptr().add(column + vector * lanes));
                        for row in 0..ROWS {
                            let value = K::to_floats(sums[row][vector]).mul_add(scale, bias);
                            value.store(output.add(row * stride + vector * lanes));
                        }
                    }
                }
                Scaling::ByGroup(scaling) => {
                    for group in 0..scaling.count {
                        sums = [[K::zeros(); MOST_VECTORS]; ROWS];
                        self.accumulate::<K, ROWS, WIDTH>(&mut sums, group * strip.depth * 4 * K::PHASES, &mut right);
                        self.add_group::<K, ROWS, WIDTH>(&sums, scaling, group, output);
                    }
                }
            }
        }
        WIDTH / PANEL
    }

    /// Adds the products of one segment or group, which starts `offset` bytes into each row.
    #[inline(always)]
    unsafe fn accumulate<K: MicroKernel, const ROWS: usize, const WIDTH: usize>(
        &mut self,
        sums: &mut [[K::Sums; MOST_VECTORS]; ROWS],
        offset: usize,
        right: &mut *const u8,
    ) {
        let strip = self.strip;
        let mut left = [strip.left; ROWS];
        // SAFETY: the segment lies in each row, and `right` is at the matching row of the first panel.
        unsafe {
            for row in 0..ROWS {
                left[row] = strip.left.add(strip.rows.get_unchecked(self.top + row) + offset);
            }
            for depth in 0..strip.depth {
                prefetch(self.ahead, CacheLevel::Second);
                self.ahead = self.ahead.wrapping_add(strip.ahead_step);
                for phase in 0..K::PHASES {
                    let at = 4 * (depth * K::PHASES + phase);
                    step::<K, ROWS, WIDTH>(sums, &left, at, *right, strip.panel_bytes, phase);
                }
                *right = right.add(PANEL_ROW);
            }
        }
    }

    #[inline(always)]
    unsafe fn add_group<K: MicroKernel, const ROWS: usize, const WIDTH: usize>(
        &self,
        sums: &[[K::Sums; MOST_VECTORS]; ROWS],
        scaling: GroupScaling,
        group: usize,
        output: *mut f32,
    ) {
        let lanes = K::Floats::LANES;
        let stride = self.strip.panels * PANEL;
        let gain = K::GAIN as f32;
        for vector in 0..WIDTH / lanes {
            let column = vector * lanes;
            let at = ((self.panel + column / PANEL) * scaling.count + group) * PANEL + column % PANEL;
            // SAFETY: the scaling holds this group for the tile's rows and panels.
            unsafe {
                let scale = K::Floats::load(scaling.scales.add(at)) * K::Floats::splat(gain.recip());
                for row in 0..ROWS {
                    let mut sum = K::to_floats(sums[row][vector]);
                    if !scaling.zero_points.is_null() {
                        let left_sum = *scaling.left_sums.add((self.top + row) * scaling.count + group);
                        let zero_point = K::Floats::load(scaling.zero_points.add(at));
                        sum = zero_point.mul_add(K::Floats::splat(-gain * left_sum), sum);
                    }
                    let factor = scale * K::Floats::splat(*scaling.row_scales.add(self.top + row));
                    let total = output.add(row * stride + column);
                    sum.mul_add(factor, K::Floats::load(total)).store(total);
                }
            }
        }
    }
}
