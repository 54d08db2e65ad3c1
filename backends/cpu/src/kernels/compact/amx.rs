//! A strip's product on AMX, whose registers take rows that are evenly spaced.
//!
//! The windows of an image are so only along each line. A register therefore also takes what lies between the end of one
//! line and the start of the next, and those sums are thrown away. Each of its places, used or not, is a *slot*.

use super::tile::{ColumnScaling, PANEL_ROW, STRIP, Strip};
use crate::fused::PANEL;
use crate::simd::{
    ByteDot, CacheLevel, DotRoutine, Factors, InstructionSet, REGISTER_ROWS, TileRegisters, Vector, prefetch,
};

/// With fewer rows in a register, or fewer words in a step, vectors are as fast.
const LEAST_ROWS: usize = 4;
const LEAST_WORDS: usize = 4;

/// The words of scratch for the sums of two registers down and a strip across.
pub const SUMS_SCRATCH: usize = 2 * REGISTER_ROWS * STRIP;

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
        // SAFETY: the caller answers for the pointers.
        unsafe { self.registers.run(&AmxProduct { slots: self, strip, scaling, top: &mut top, room, sums }) };
        top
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

/// The work of [`Slots::multiply`], two registers of rows at a time.
struct AmxProduct<'a, 'b> {
    slots: &'a Slots<'a>,
    strip: *mut Strip<'b>,
    scaling: &'a ColumnScaling,
    top: *mut usize,
    room: usize,
    sums: *mut i32,
}

impl DotRoutine for AmxProduct<'_, '_> {
    #[inline(always)]
    unsafe fn run<D: ByteDot>(&self) {
        // SAFETY: each call is given as many registers and panels as are left, and the output has room for their rows.
        unsafe {
            let strip = &mut *self.strip;
            let top = &mut *self.top;
            let end = *top + self.room;
            let mut output = strip.output;
            while *top < self.slots.rows.len() && *top + 2 * REGISTER_ROWS <= end {
                let upper = self.slots.load_from(*top);
                let loads = [upper, self.slots.load_from(*top + upper.row_count())];
                for panel in (0..strip.panels).step_by(2) {
                    match (loads[1].used != 0, panel + 1 < strip.panels) {
                        (true, true) => self.multiply::<2, 2>(strip, loads, panel),
                        (true, false) => self.multiply::<2, 1>(strip, loads, panel),
                        (false, true) => self.multiply::<1, 2>(strip, loads, panel),
                        (false, false) => self.multiply::<1, 1>(strip, loads, panel),
                    }
                }
                let used = loads[0].used | loads[1].used << REGISTER_ROWS;
                for panel in (0..strip.panels).step_by(2) {
                    match panel + 1 < strip.panels {
                        true => self.scale::<D, 2>(used, panel, output, strip.panels * PANEL),
                        false => self.scale::<D, 1>(used, panel, output, strip.panels * PANEL),
                    }
                }
                *top += used.count_ones() as usize;
                output = output.add(used.count_ones() as usize * strip.panels * PANEL);
            }
        }
    }
}

impl AmxProduct<'_, '_> {
    /// Leaves the sums of every slot in scratch.
    #[inline(always)]
    unsafe fn multiply<const DOWN: usize, const ACROSS: usize>(
        &self,
        strip: &mut Strip<'_>,
        loads: [Load; 2],
        panel: usize,
    ) {
        let Slots { registers, spacing: Spacing { stride, words }, .. } = self.slots;
        let Strip { left, segments, depth, panel_bytes, mut ahead, ahead_step, .. } = *strip;
        let mut right = strip.right.wrapping_add(panel * panel_bytes);
        registers.clear_sums();
        // SAFETY: every slot lies between two rows of the task, and the steps divide each segment.
        unsafe {
            for segment in segments {
                for word in (0..depth).step_by(*words) {
                    let rows = loads.map(|load| left.wrapping_add(load.start + segment + 4 * word));
                    registers.step::<DOWN, ACROSS>(rows, *stride, [right, right.wrapping_add(panel_bytes)]);
                    right = right.wrapping_add(words * PANEL_ROW);
                    for _ in 0..ahead_step / PANEL_ROW {
                        prefetch(ahead, CacheLevel::Second);
                        ahead = ahead.wrapping_add(PANEL_ROW);
                    }
                }
            }
            let upper = self.sums.add(panel * PANEL);
            registers.store_sums::<DOWN, ACROSS>([upper, upper.add(REGISTER_ROWS * STRIP)], STRIP * size_of::<i32>());
        }
        strip.ahead = ahead;
    }

    /// Turns the sums of the slots that are `used` into consecutive rows of floats. A vector spans a panel.
    #[inline(always)]
    unsafe fn scale<D: ByteDot, const ACROSS: usize>(
        &self,
        mut used: u32,
        panel: usize,
        mut output: *mut f32,
        stride: usize,
    ) {
        let ColumnScaling { starts, scales, biases } = self.scaling;
        let is_bf16 = self.slots.registers.is_bf16();
        // SAFETY: the scaling and the sums span a whole strip, and the output has a row for each slot that is used.
        unsafe {
            let mut terms = [(D::splat(0), D::Floats::splat(0.0), D::Floats::splat(0.0)); ACROSS];
            for (index, terms) in terms.iter_mut().enumerate() {
                let column = (panel + index) * PANEL;
                *terms = (
                    D::load(starts.as_ptr().add(column)),
                    D::Floats::load(scales.as_ptr().add(column)),
                    D::Floats::load(biases.as_ptr().add(column)),
                );
            }
            while used != 0 {
                let sums = self.sums.add(used.trailing_zeros() as usize * STRIP);
                for (index, (start, scale, bias)) in terms.iter().enumerate() {
                    let column = (panel + index) * PANEL;
                    let sum = match is_bf16 {
                        true => D::Floats::load(sums.add(column).cast()),
                        false => D::to_floats(D::add(D::load(sums.add(column)), *start)),
                    };
                    sum.mul_add(*scale, *bias).store(output.add(column));
                }
                used &= used - 1;
                output = output.wrapping_add(stride);
            }
        }
    }
}
