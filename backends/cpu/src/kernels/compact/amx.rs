//! A strip's product on AMX, whose registers take rows that are evenly spaced.
//!
//! The windows of an image are so only along each line. A register therefore also takes what lies between the end of
//! one line and the start of the next, and those sums are thrown away. Each of its places, used or not, is a *slot*.

use super::last_pass::{BYTE_RESIDUAL, BytePass, NO_RESIDUAL, RowSink};
use super::tile::{ColumnScaling, PANEL_ROW, STRIP, STRIP_PANELS, Strip};
use crate::fused::PANEL;
use crate::simd::{
    ByteDot, CacheLevel, DotRoutine, Factors, InstructionSet, REGISTER_ROWS, TileExtent, TileRegisters, Vector,
    prefetch,
};

/// With fewer rows in a register, or fewer words in a step, vectors are as fast.
const LEAST_ROWS: usize = 4;
const LEAST_WORDS: usize = 4;

/// The words of scratch for the sums of two registers down and a strip across, twice.
pub const SUMS_SCRATCH: usize = 2 * 2 * REGISTER_ROWS * STRIP;

/// How a product's left matrix goes into the registers.
#[derive(Clone, Copy)]
pub struct Spacing {
    /// The bytes between slots, which is the least distance between two rows.
    stride: usize,
    /// The words of a row that each step takes. They divide a segment.
    words: usize,
}

impl Spacing {
    /// `None` if AMX would be no faster. `rows` are the offsets in bytes.
    pub fn of(rows: &[usize], segment_words: usize) -> Option<Spacing> {
        let stride = rows.windows(2).map(|pair| pair[1].saturating_sub(pair[0])).min().filter(|stride| *stride > 0)?;
        let words = (LEAST_WORDS..=REGISTER_ROWS).rfind(|words| segment_words.is_multiple_of(*words))?;
        let runs = 1 + rows.windows(2).filter(|pair| pair[1] - pair[0] != stride).count();
        (rows.len() >= LEAST_ROWS * runs).then_some(Spacing { stride, words })
    }
}

/// The rows of one task, with the registers set up for them. No slot lies before the first row or after the last.
pub struct Slots<'a> {
    registers: TileRegisters,
    spacing: Spacing,
    rows: &'a [usize],
    /// The slots in a register.
    height: usize,
}

/// The rows that one register takes.
#[derive(Clone, Copy, Default)]
struct Load {
    /// The offset of its first slot.
    start: usize,
    /// A bit for each slot that holds one of the rows.
    used: u32,
}

impl Load {
    fn row_count(self) -> usize {
        self.used.count_ones() as usize
    }
}

impl<'a> Slots<'a> {
    pub fn new(
        instructions: InstructionSet,
        factors: Factors,
        spacing: Spacing,
        rows: &'a [usize],
    ) -> Option<Slots<'a>> {
        (instructions.has_tile_products(factors) && rows.len() >= LEAST_ROWS).then(|| {
            let height = rows.len().min(REGISTER_ROWS);
            Slots { registers: TileRegisters::new(instructions, factors, height, spacing.words), spacing, rows, height }
        })
    }

    /// The bytes that each step must fetch for all the rows to fetch a strip between them.
    pub fn ahead_step(&self) -> usize {
        (2 * self.spacing.words).div_ceil(self.rows.len().div_ceil(2 * self.height)) * PANEL_ROW
    }

    /// Multiplies the rows from `top` on, as many as fit in `room` rows of the strip's output, and gives their end. The
    /// strip's own `rows` are not used, and its `ahead` moves past what has been fetched.
    /// # Safety
    /// The strip holds these rows, `room` is at least two registers' rows, and `sums` has [`SUMS_SCRATCH`] words.
    pub unsafe fn multiply(
        &self,
        strip: &mut Strip<'_>,
        scaling: &ColumnScaling,
        mut top: usize,
        room: usize,
        sums: *mut i32,
    ) -> usize {
        let sink = ToFloats { first: strip.output, panels: strip.panels };
        // SAFETY: the caller answers for the pointers.
        unsafe { self.registers.run(&AmxProduct { slots: self, strip, scaling, top: &mut top, room, sums, sink }) };
        top
    }

    /// Multiplies all the rows by a whole strip, and takes them through `pass` with no block of floats between.
    /// # Safety
    /// As for [`multiply`](Self::multiply), and `pass` holds the rows and the strip's columns.
    pub unsafe fn multiply_to_bytes(
        &self,
        strip: &mut Strip<'_>,
        scaling: &ColumnScaling,
        sums: *mut i32,
        pass: BytePass,
    ) {
        // SAFETY: the caller answers for the pointers.
        unsafe {
            self.registers.run(&AmxProduct {
                slots: self,
                strip,
                scaling,
                top: &mut 0,
                room: usize::MAX,
                sums,
                sink: pass,
            })
        }
    }

    /// The register that starts with the row `top`, or as little before it as keeps its last slot among the rows.
    #[inline(always)]
    fn load_from(&self, top: usize) -> Load {
        let stride = self.spacing.stride;
        let Some(&first) = self.rows.get(top) else { return Load::default() };
        let span = (self.height - 1) * stride;
        if self.rows.get(top + self.height - 1) == Some(&(first + span)) {
            return Load { start: first, used: (1 << self.height) - 1 };
        }
        let excess = (first + span).saturating_sub(self.rows[self.rows.len() - 1]);
        let start = first - excess.next_multiple_of(stride);
        let mut used = 0;
        let mut row = top;
        for slot in 0..self.height {
            if self.rows.get(row) == Some(&(start + slot * stride)) {
                used |= 1 << slot;
                row += 1;
            }
        }
        Load { start, used }
    }
}

/// Rows of `panels * PANEL` floats, back to back.
#[derive(Clone, Copy)]
struct ToFloats {
    first: *mut f32,
    panels: usize,
}

impl<V: Vector> RowSink<V> for ToFloats {
    #[inline(always)]
    unsafe fn put(&self, row: usize, values: [V; STRIP_PANELS]) {
        unrolled!(panel in [0 1 2 3] {
            if panel < self.panels {
                // SAFETY: the caller answers for the row.
                unsafe { values[panel].store(self.first.add((row * self.panels + panel) * PANEL)) }
            }
        });
    }
}

/// The rows from `*top` on, two registers at a time, while `room` rows of the sink hold them.
struct AmxProduct<'a, 'b, S> {
    slots: &'a Slots<'a>,
    strip: *mut Strip<'b>,
    scaling: &'a ColumnScaling,
    top: *mut usize,
    room: usize,
    sums: *mut i32,
    sink: S,
}

impl DotRoutine for AmxProduct<'_, '_, ToFloats> {
    #[inline(always)]
    unsafe fn run<D: ByteDot>(&self) {
        // SAFETY: as for this routine.
        unsafe { self.pour_into::<D>(self.sink) }
    }
}

impl DotRoutine for AmxProduct<'_, '_, BytePass> {
    #[inline(always)]
    unsafe fn run<D: ByteDot>(&self) {
        // SAFETY: as for this routine.
        unsafe {
            match (self.sink.has_round_trip(), self.sink.has_residual()) {
                (false, false) => self.pour_into::<D>(self.sink.rows::<_, false, NO_RESIDUAL>()),
                (false, true) => self.pour_into::<D>(self.sink.rows::<_, false, BYTE_RESIDUAL>()),
                (true, false) => self.pour_into::<D>(self.sink.rows::<_, true, NO_RESIDUAL>()),
                (true, true) => self.pour_into::<D>(self.sink.rows::<_, true, BYTE_RESIDUAL>()),
            }
        }
    }
}

impl<S> AmxProduct<'_, '_, S> {
    /// AMX works beside the vector units, so one pair of registers' rows go to the sink between the next pair's steps.
    #[inline(always)]
    unsafe fn pour_into<D: ByteDot>(&self, sink: impl RowSink<D::Floats>) {
        let Slots { registers, spacing: Spacing { stride, words }, rows, .. } = self.slots;
        // SAFETY: every slot lies between two rows of the task, the steps divide each segment, and the scratch holds
        // the sums of two pairs.
        unsafe {
            let Strip { left, segments, depth, right, panel_bytes, panels, mut ahead, ahead_step, .. } = *self.strip;
            let rows_per_step = (2 * REGISTER_ROWS * words).div_ceil(panels.div_ceil(2) * segments.len() * depth);
            let mut waiting = Waiting::<D>::new(self.scaling, registers.is_bf16());
            let mut halves = [self.sums, self.sums.add(SUMS_SCRATCH / 2)];
            let mut top = *self.top;
            while top < rows.len() && top - *self.top + 2 * REGISTER_ROWS <= self.room {
                let upper = self.slots.load_from(top);
                let lower = self.slots.load_from(top + upper.row_count());
                for panel in (0..panels).step_by(2) {
                    let extent = TileExtent { is_tall: lower.used != 0, is_wide: panel + 1 < panels };
                    let mut right = right.wrapping_add(panel * panel_bytes);
                    registers.clear_sums();
                    for segment in segments {
                        let mut word = 0;
                        while word < depth {
                            let starts = [upper, lower].map(|load| left.wrapping_add(load.start + segment + 4 * word));
                            registers.step(extent, starts, *stride, [right, right.wrapping_add(panel_bytes)]);
                            right = right.wrapping_add(words * PANEL_ROW);
                            word += words;
                            for _ in 0..ahead_step / PANEL_ROW {
                                prefetch(ahead, CacheLevel::Second);
                                ahead = ahead.wrapping_add(PANEL_ROW);
                            }
                            waiting.pour(rows_per_step, &sink);
                        }
                    }
                    let sums = halves[0].add(panel * PANEL);
                    registers.store_sums(extent, [sums, sums.add(REGISTER_ROWS * STRIP)], STRIP * size_of::<i32>());
                }
                waiting.used = upper.used | lower.used << REGISTER_ROWS;
                waiting.sums = halves[0];
                halves.swap(0, 1);
                top += upper.row_count() + lower.row_count();
            }
            waiting.pour(2 * REGISTER_ROWS, &sink);
            *self.top = top;
            (*self.strip).ahead = ahead;
        }
    }
}

/// Sums in scratch that have yet to go to the sink. A vector spans a panel.
struct Waiting<D: ByteDot> {
    /// A row of [`STRIP`] sums for each slot of two registers.
    sums: *const i32,
    /// A bit for each slot that is left.
    used: u32,
    /// The sink's row for the first of those.
    row: usize,
    are_floats: bool,
    starts: [D::Words; STRIP_PANELS],
    scales: [D::Floats; STRIP_PANELS],
    biases: [D::Floats; STRIP_PANELS],
}

impl<D: ByteDot> Waiting<D> {
    #[inline(always)]
    fn new(scaling: &ColumnScaling, are_floats: bool) -> Waiting<D> {
        let mut starts = [D::splat(0); STRIP_PANELS];
        let mut scales = [D::Floats::splat(0.0); STRIP_PANELS];
        let mut biases = scales;
        unrolled!(panel in [0 1 2 3] {
            // SAFETY: the scaling spans a whole strip.
            unsafe {
                starts[panel] = D::load(scaling.starts.as_ptr().add(panel * PANEL));
                scales[panel] = D::Floats::load(scaling.scales.as_ptr().add(panel * PANEL));
                biases[panel] = D::Floats::load(scaling.biases.as_ptr().add(panel * PANEL));
            }
        });
        Waiting { sums: std::ptr::null(), used: 0, row: 0, are_floats, starts, scales, biases }
    }

    /// Scales up to `count` rows and hands them on.
    #[inline(always)]
    unsafe fn pour(&mut self, mut count: usize, sink: &impl RowSink<D::Floats>) {
        while count > 0 && self.used != 0 {
            let mut values = self.scales;
            // SAFETY: each slot has a whole strip of sums, and the sink has a row for each that is used.
            unsafe {
                let sums = self.sums.add(self.used.trailing_zeros() as usize * STRIP);
                unrolled!(panel in [0 1 2 3] {
                    let sum = match self.are_floats {
                        true => D::Floats::load(sums.add(panel * PANEL).cast()),
                        false => D::to_floats(D::add(D::load(sums.add(panel * PANEL)), self.starts[panel])),
                    };
                    values[panel] = sum.mul_add(self.scales[panel], self.biases[panel]);
                });
                sink.put(self.row, values);
            }
            self.used &= self.used - 1;
            self.row += 1;
            count -= 1;
        }
    }
}
