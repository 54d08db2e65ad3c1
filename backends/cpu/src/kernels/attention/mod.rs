//! Scaled dot-product attention. Many queries go a band at a time, and a few go a chunk of keys at a time.

mod bands;
mod chunks;

use std::ops::Range;

use super::reduce::normalize::exponentiate;
use super::walk::Grid;
use super::{Buffers, PlannedTensor};
use crate::simd::Vector;
pub use bands::BandedAttention;
pub use chunks::ChunkedAttention;

/// The most heads that are done together because they share their keys and values.
const MOST_SHARING: usize = 16;

/// A matrix for each head.
pub struct Heads {
    value: PlannedTensor,
    starts: Vec<usize>,
}

impl Heads {
    pub fn new(value: PlannedTensor) -> Heads {
        Heads { starts: value.offsets(0..value.rank() - 2), value }
    }

    fn rows(&self) -> usize {
        self.value.shape()[self.value.rank() - 2]
    }

    fn columns(&self) -> usize {
        self.value.shape()[self.value.rank() - 1]
    }

    fn matrix(&self, memory: Buffers<'_>, head: usize) -> Grid {
        let dtype = self.value.dtype;
        let first = memory.first::<u8>(&self.value).wrapping_add(self.starts[head] * dtype.size());
        let strides = self.value.strides();
        Grid { first, dtype, row_stride: strides[strides.len() - 2], column_stride: strides[strides.len() - 1] }
    }
}

/// All have the same leading dims, and there is at least one key.
pub struct Attention {
    /// f32 with dense rows, like the mask and the output.
    pub query: Heads,
    /// Both are of one float dtype of at most 32 bits.
    pub key: Heads,
    pub value: Heads,
    pub mask: Option<Heads>,
    /// For each query, a row of one i64: how many keys from the first on it sees.
    pub ends: Option<Heads>,
    pub output: Heads,
    pub is_causal: bool,
    /// Whether the last keys, which none of some queries can see, are left unread. A NaN among them does not spread.
    pub skips_hidden_keys: bool,
    pub scale: f32,
}

/// What the exponentials of a row of scores were taken from, and their sum.
#[derive(Clone, Copy)]
#[repr(C)]
struct Softmax {
    greatest: f32,
    total: f32,
}

static LANE_NUMBERS: [f32; 16] = [0.0, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0, 9.0, 10.0, 11.0, 12.0, 13.0, 14.0, 15.0];

impl Attention {
    /// Every value that it reads or writes.
    pub fn touched(&self) -> Vec<PlannedTensor> {
        let always = [&self.query, &self.key, &self.value, &self.output];
        always.into_iter().chain(&self.mask).chain(&self.ends).map(|heads| heads.value.clone()).collect()
    }

    fn head_count(&self) -> usize {
        self.query.starts.len()
    }

    /// How many heads in a row share their keys and values.
    fn sharing(&self) -> usize {
        let heads = self.head_count();
        let are_shared = |all: &Heads, count| all.starts.chunks(count).all(|run| run.iter().all(|own| *own == run[0]));
        let share = |count: &usize| are_shared(&self.key, *count) && are_shared(&self.value, *count);
        (2..=heads.min(MOST_SHARING)).rev().find(|count| heads.is_multiple_of(*count) && share(count)).unwrap_or(1)
    }

    /// How many keys from the first on a query can see, if the mask lets it.
    /// # Safety
    /// The buffers are those of this run.
    #[inline]
    unsafe fn seen(&self, memory: Buffers<'_>, head: usize, query: usize) -> usize {
        let keys = if self.is_causal { self.key.rows().min(query + 1) } else { self.key.rows() };
        let Some(ends) = &self.ends else { return keys };
        // SAFETY: there is one for each query of each head.
        let end = unsafe { *ends.matrix(memory, head).from(query, 0).first.cast::<i64>() };
        end.clamp(0, keys as i64) as usize
    }

    /// How many keys from the first on must be read for these queries.
    /// # Safety
    /// The buffers are those of this run.
    unsafe fn visible(&self, memory: Buffers<'_>, head: usize, queries: Range<usize>) -> usize {
        if !self.skips_hidden_keys {
            return self.key.rows();
        }
        // SAFETY: the caller answers for the buffers.
        let keys = queries.clone().map(|query| unsafe { self.seen(memory, head, query) }).max().unwrap_or(0);
        let Some(mask) = self.mask.as_ref().map(|mask| mask.matrix(memory, head)) else { return keys };
        queries.rev().take(if mask.row_stride == 0 { 1 } else { usize::MAX }).fold(0, |seen, query| {
            // SAFETY: the mask has a dense row of at least `keys` values for each query.
            let row = unsafe { std::slice::from_raw_parts(mask.from(query, 0).first.cast::<f32>(), keys) };
            row[seen..].iter().rposition(|bias| *bias != f32::NEG_INFINITY).map_or(seen, |last| seen + last + 1)
        })
    }

    /// Turns a query's scores for some keys into weights that still have to be divided by their total.
    /// # Safety
    /// The buffers are those of this run, and `scores` has room for whole vectors.
    #[inline(always)]
    unsafe fn weigh<V: Vector>(
        &self,
        memory: Buffers<'_>,
        [head, query]: [usize; 2],
        keys: &Range<usize>,
        scores: *mut f32,
    ) -> Softmax {
        let count = keys.len();
        let padded = count.next_multiple_of(V::LANES);
        let scale = V::splat(self.scale);
        let hidden = V::splat(f32::NEG_INFINITY);
        let mask = self.mask.as_ref().map(|mask| mask.matrix(memory, head).from(query, keys.start).first.cast::<f32>());
        // SAFETY: the scores are touched up to `padded`, and the mask up to `count`.
        unsafe {
            let seen = self.seen(memory, head, query).saturating_sub(keys.start).min(count);
            let mut greatest = hidden;
            for at in (0..padded).step_by(V::LANES) {
                let mut score = match mask {
                    Some(mask) => V::load(scores.add(at)).mul_add(scale, V::load_up_to(mask.add(at), count - at)),
                    None => V::load(scores.add(at)) * scale,
                };
                if at + V::LANES > seen {
                    let seen_lanes = V::splat(seen.saturating_sub(at) as f32);
                    score = V::load(LANE_NUMBERS.as_ptr()).if_less(seen_lanes, score, hidden);
                }
                score.store(scores.add(at));
                greatest = score.max(greatest);
            }
            let greatest = greatest.greatest();
            Softmax { greatest, total: exponentiate::<V>(scores, scores, padded, greatest) }
        }
    }
}

/// What the weighted sum of a row is multiplied by. As in PyTorch, a row that saw no key stays zero.
#[inline(always)]
fn share_of(total: f32) -> f32 {
    if total == 0.0 { 0.0 } else { total.recip() }
}
