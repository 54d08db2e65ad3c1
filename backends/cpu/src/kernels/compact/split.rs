//! A strip of int8 weights in a task's scratch, split so that a product of bytes cannot saturate.

use super::tile::{PANEL_ROW, STRIP_PANELS, Strip};
use crate::simd::{Excess, InstructionSet, PANEL_HALVES, PanelSplit};

/// With fewer rows, copying the weights costs more than it saves.
const FEWEST_ROWS: usize = 16;
/// A deeper strip's copy would not stay in the second-level cache.
const MOST_PANEL_ROWS: usize = 1536;
/// With more extra steps than this, in percent, widening is faster.
const MOST_EXCESS: usize = 50;

/// The extra steps of each half of each panel.
pub type ExcessSteps<'a> = [&'a [Excess]; STRIP_PANELS * PANEL_HALVES];

pub fn pays(instructions: InstructionSet, rows: usize, panel_rows: usize) -> bool {
    instructions.saturates_bytes() && rows >= FEWEST_ROWS && panel_rows <= MOST_PANEL_ROWS
}

/// In floats, with room to align it.
pub fn scratch(panel_rows: usize) -> usize {
    let steps = PANEL_HALVES * (panel_rows + 1) * size_of::<Excess>();
    (STRIP_PANELS * (panel_rows * PANEL_ROW + steps) + PANEL_ROW) / size_of::<f32>()
}

/// The copy of the strip's weights and its extra steps, unless there are too many of those.
/// # Safety
/// Splitting [`pays`], the strip's weights are readable, and `scratch` is as large as [`scratch`] says for `'a`.
pub unsafe fn split<'a>(
    instructions: InstructionSet,
    strip: &Strip<'_>,
    scratch: *mut f32,
) -> Option<(*const u8, ExcessSteps<'a>)> {
    let panel_rows = strip.segments.len() * strip.depth;
    let copy = scratch.cast::<u8>().map_addr(|address| address.next_multiple_of(PANEL_ROW));
    let lists = copy.wrapping_add(STRIP_PANELS * strip.panel_bytes).cast::<Excess>();
    let mut steps: ExcessSteps<'a> = Default::default();
    let mut total = 0;
    for panel in 0..strip.panels {
        let excess = [0, 1].map(|half| lists.wrapping_add((PANEL_HALVES * panel + half) * (panel_rows + 1)));
        let from = strip.right.wrapping_add(panel * strip.panel_bytes);
        let to = copy.wrapping_add(panel * strip.panel_bytes);
        // SAFETY: the caller answers for the weights and the scratch, and each list is written up to its count.
        unsafe {
            let counts = instructions.split_panel(&PanelSplit {
                from,
                to,
                segments: strip.segments,
                depth: strip.depth,
                excess,
            });
            for half in 0..PANEL_HALVES {
                steps[PANEL_HALVES * panel + half] = std::slice::from_raw_parts(excess[half], counts[half]);
                total += counts[half];
            }
        }
        if 100 * total > MOST_EXCESS * PANEL_HALVES * panel_rows * (panel + 2).min(strip.panels) {
            return None;
        }
    }
    Some((copy, steps))
}
