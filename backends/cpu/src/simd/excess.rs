//! Makes AVX2's product of bytes exact.
//!
//! That instruction adds two products in an i16, and saturates if the two weights sum to more than 128 either way. Few
//! pairs do. So in a copy of the panel the second weight of each such pair is zero, and it is multiplied in a step of
//! its own. Widening every byte to i16 is exact too, but only two thirds as fast.

/// The vectors of eight columns in a row of a panel.
pub const PANEL_HALVES: usize = 2;

/// One more step of a tile, for eight columns.
#[repr(C)]
pub struct Excess {
    /// The weights that were taken out of one row of a panel. The others are zero.
    pub weights: [u8; 32],
    /// The byte of each left row at which the values that they meet start.
    pub offset: usize,
}

/// `from` and `to` have `depth` rows of a panel for each of `segments`, which are the offsets in a left row that those
/// meet. Each of `excess` has room for one more step than there are rows.
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code, reason = "only x86 saturates"))]
pub struct PanelSplit<'a> {
    pub from: *const u8,
    pub to: *mut u8,
    pub segments: &'a [usize],
    pub depth: usize,
    pub excess: [*mut Excess; PANEL_HALVES],
}

#[cfg(target_arch = "x86_64")]
impl PanelSplit<'_> {
    /// Gives the number of steps that each half got.
    /// # Safety
    /// The processor must have AVX2, and the pointers must be valid.
    #[target_feature(enable = "avx2")]
    pub(super) unsafe fn with_avx2(&self) -> [usize; PANEL_HALVES] {
        use std::arch::x86_64::*;

        let PanelSplit { from, to, segments, depth, excess } = *self;
        let mut from = from.cast::<__m256i>();
        let mut to = to.cast::<__m256i>();
        let mut counts = [0; PANEL_HALVES];
        for segment in segments {
            for row in 0..depth {
                for half in 0..PANEL_HALVES {
                    // SAFETY: the caller answers for the rows, and a count never passes the number of rows so far.
                    unsafe {
                        let weights = _mm256_loadu_si256(from);
                        let sizes = _mm256_abs_epi16(_mm256_maddubs_epi16(_mm256_set1_epi8(1), weights));
                        let seconds = _mm256_slli_epi16::<8>(_mm256_cmpgt_epi16(sizes, _mm256_set1_epi16(128)));
                        _mm256_storeu_si256(to, _mm256_andnot_si256(seconds, weights));
                        // The step is always written and only sometimes kept, since a branch could not be predicted.
                        let step = excess[half].add(counts[half]);
                        _mm256_storeu_si256((&raw mut (*step).weights).cast(), _mm256_and_si256(seconds, weights));
                        (*step).offset = segment + 4 * row;
                        counts[half] += usize::from(_mm256_movemask_epi8(seconds) != 0);
                        from = from.add(1);
                        to = to.add(1);
                    }
                }
            }
        }
        counts
    }
}
