//! Attention, a band of queries at a time, so that the scores never leave the cache.

use std::ops::Range;
use std::ptr::null;

use depute_ir::{DType, Result};

use super::block::{Block, Right};
use super::pack::Pack;
use crate::fused::PANEL;
use crate::kernels::reduce::normalize::exponentiate;
use crate::kernels::walk::Grid;
use crate::kernels::{CpuKernel, ExtremesLog, Machine, PlannedTensor, Task, share};
use crate::simd::{Routine, Vector};

/// The most queries in a band. Narrow bands skip more of a causal mask.
const BAND: usize = 24;
/// Each band reads all the keys and values, so from this many on bands are twice as wide.
const MANY_KEYS: usize = 512;

/// A matrix for each head.
struct Heads {
    value: PlannedTensor,
    starts: Vec<usize>,
}

impl Heads {
    fn new(value: PlannedTensor) -> Heads {
        Heads { starts: value.offsets(0..value.rank() - 2), value }
    }

    fn size(&self, from_end: usize) -> usize {
        self.value.shape()[self.value.rank() - from_end]
    }

    fn matrix(&self, task: Task<'_>, head: usize) -> Grid {
        let first = task.memory.first::<f32>(&self.value).wrapping_add(self.starts[head]);
        let strides = self.value.strides();
        Grid {
            first: first.cast(),
            dtype: DType::F32,
            row_stride: strides[strides.len() - 2],
            column_stride: strides[strides.len() - 1],
        }
    }
}

pub struct Attention {
    query: Heads,
    key: Heads,
    value: Heads,
    mask: Option<Heads>,
    output: Heads,
    is_causal: bool,
    /// Whether the keys that a whole band cannot see are left unread, so that a NaN among them does not spread.
    pub skips_hidden_keys: bool,
    scale: f32,
    query_rows: Vec<usize>,
    /// One for each query of a band.
    score_rows: Vec<usize>,
    /// A task takes this many heads that share their keys and values, and one of `splits` parts of their queries.
    sharing: usize,
    splits: usize,
    log: Option<ExtremesLog>,
}

impl Attention {
    /// All have the same leading dims and at least one key. The rows of the query, the mask and the output are dense.
    pub fn new(
        [query, key, value, output]: [PlannedTensor; 4],
        mask: Option<PlannedTensor>,
        is_causal: bool,
        scale: f32,
        threads: usize,
    ) -> Attention {
        let query_rows = query.offsets([query.rank() - 2]);
        let [query, key, value, output] = [query, key, value, output].map(Heads::new);
        let band = if key.size(2) >= MANY_KEYS { 2 * BAND } else { BAND };
        let score_rows = (0..band).map(|row| row * (key.size(2).next_multiple_of(PANEL) + PANEL)).collect();
        let heads = query.starts.len();
        let shares = |count: &usize| {
            [&key, &value]
                .iter()
                .all(|all| all.starts.chunks(*count).all(|run| run.iter().all(|start| *start == run[0])))
        };
        let sharing = (2..=heads.min(16)).rev().find(|count| heads % count == 0 && shares(count)).unwrap_or(1);
        let evens_out = |splits: &usize| {
            (heads / sharing * splits).is_multiple_of(threads) || heads / sharing * splits >= 8 * threads
        };
        let splits = (1..).find(evens_out).unwrap_or(1).min(query_rows.len().div_ceil(band));
        Attention {
            query,
            key,
            value,
            mask: mask.map(Heads::new),
            output,
            is_causal,
            skips_hidden_keys: true,
            scale,
            query_rows,
            score_rows,
            sharing,
            splits,
            log: None,
        }
    }

    /// The floats of the packed keys and of the packed values.
    fn packed_sizes(&self) -> (usize, usize) {
        let keys = self.key.size(2);
        (keys.next_multiple_of(PANEL) * self.key.size(1), keys * self.value.size(1).next_multiple_of(PANEL))
    }

    /// How many keys from the first on any of these queries can see.
    unsafe fn visible(&self, task: Task<'_>, head: usize, queries: Range<usize>) -> usize {
        if !self.skips_hidden_keys {
            return self.key.size(2);
        }
        let keys = if self.is_causal { self.key.size(2).min(queries.end) } else { self.key.size(2) };
        let Some(mask) = self.mask.as_ref().map(|mask| mask.matrix(task, head)) else { return keys };
        queries.rev().take(if mask.row_stride == 0 { 1 } else { usize::MAX }).fold(0, |seen, query| {
            // SAFETY: the mask has a dense row of at least `keys` values for each query.
            let row = unsafe { std::slice::from_raw_parts(mask.from(query, 0).first.cast::<f32>(), keys) };
            row[seen..].iter().rposition(|bias| *bias != f32::NEG_INFINITY).map_or(seen, |last| seen + last + 1)
        })
    }

    unsafe fn run_task(&self, task: Task<'_>, index: usize) {
        let first_head = index / self.splits * self.sharing;
        let count = self.query_rows.len();
        // Bands are dealt out in turn, since under a causal mask the later ones cost more.
        let bands = count.div_ceil(self.score_rows.len());
        let (key_floats, value_floats) = self.packed_sizes();
        let bands = (index % self.splits..bands).step_by(self.splits).map(|band| share(count, bands, band));
        let work =
            (first_head..first_head + self.sharing).flat_map(|head| bands.clone().map(move |queries| (head, queries)));
        let keys = task.scratch;
        let values = task.scratch.wrapping_add(key_floats);
        let scores = task.scratch.wrapping_add(key_floats + value_floats);
        let key_stride = self.key.size(1) * PANEL;
        let value_stride = self.key.size(2) * PANEL;
        let mut packed = 0;
        for (head, queries) in work {
            // SAFETY: the scratch holds all the keys, all the values and a band's scores, and the band is this task's.
            unsafe {
                let visible = self.visible(task, head, queries.clone());
                if visible > packed {
                    let key = self.key.matrix(task, head).from(packed, 0);
                    let value = self.value.matrix(task, head).from(packed, 0);
                    let more = visible.next_multiple_of(PANEL).min(self.key.size(2)) - packed;
                    let from = Grid { row_stride: key.column_stride, column_stride: key.row_stride, ..key };
                    let to = keys.add(packed / PANEL * key_stride);
                    task.instructions.run(&Pack {
                        from,
                        rows: self.key.size(1),
                        columns: more,
                        to,
                        panel_stride: key_stride,
                    });
                    let to = values.add(packed * PANEL);
                    task.instructions.run(&Pack {
                        from: value,
                        rows: more,
                        columns: self.value.size(1),
                        to,
                        panel_stride: value_stride,
                    });
                    packed += more;
                }
                let panels = |first: *mut f32, panel_stride| Right::Packed {
                    first: first.cast(),
                    dtype: DType::F32,
                    panel_stride,
                };
                self.band(
                    task,
                    head,
                    queries,
                    visible,
                    [panels(keys, key_stride), panels(values, value_stride)],
                    scores,
                );
            }
        }
    }

    unsafe fn band(
        &self,
        task: Task<'_>,
        head: usize,
        queries: Range<usize>,
        visible: usize,
        [keys, values]: [Right; 2],
        scores: *mut f32,
    ) {
        let output = self.output.matrix(task, head).from(queries.start, 0);
        let stride = self.score_rows[1];
        let products = Block {
            left: self.query.matrix(task, head).first.cast(),
            rows: &self.query_rows[queries.clone()],
            segments: &[0],
            length: self.key.size(1),
            right: keys,
            // Whole panels are cheaper than a ragged edge, and the scores have room for them.
            columns: 0..visible.next_multiple_of(PANEL),
            following: 0,
            output: (scores, stride),
            bias: null(),
            residual: (null(), 0),
            clamp: None,
        };
        let mask = self.mask.as_ref().map(|mask| mask.matrix(task, head).from(queries.start, 0));
        let causal_from = self.is_causal.then_some(queries.start);
        let mut totals = [0.0; 2 * BAND];
        let rows = &self.score_rows[..queries.len()];
        let columns = self.value.size(1);
        // SAFETY: the scores hold the band, the first `visible` keys and values are packed, and the rows are the
        // task's.
        unsafe {
            products.multiply(task.instructions, scores);
            task.instructions.run(&Weigh {
                scores,
                rows,
                visible,
                scale: self.scale,
                mask,
                causal_from,
                totals: totals.as_mut_ptr(),
            });
            let output_rows = (output.first.cast(), output.row_stride);
            Block {
                left: scores,
                rows,
                length: visible,
                right: values,
                columns: 0..columns,
                output: output_rows,
                ..products
            }
            .multiply(task.instructions, scores);
            task.instructions.run(&Rescale { output, totals: &totals[..rows.len()], columns });
            self.log.iter().for_each(|log| log.note(task, output.first.cast(), output.row_stride, rows.len(), columns));
        }
    }
}

impl CpuKernel for Attention {
    fn scratch(&self) -> usize {
        self.packed_sizes().0 + self.packed_sizes().1 + self.score_rows.len() * self.score_rows[1]
    }

    unsafe fn run(&mut self, machine: &Machine<'_>) -> Result<()> {
        let tasks = self.query.starts.len() / self.sharing * self.splits;
        // SAFETY: the caller answers for the machine.
        unsafe {
            self.log.iter().for_each(|log| log.clear(machine.memory));
            machine.for_each(tasks, |task, index| self.run_task(task, index));
        }
        Ok(())
    }

    fn log_extremes(&mut self, result: &PlannedTensor, log: &ExtremesLog) -> bool {
        let agrees = self.log.is_none() && self.output.value.has_same_elements(result);
        agrees.then(|| self.log = Some(log.clone())).is_some()
    }
}

/// Turns each row of scores into weights that still have to be divided by its total.
///
/// Each row has room for whole panels, the mask has `visible` values for it, and `totals` has a place for it.
struct Weigh<'a> {
    scores: *mut f32,
    rows: &'a [usize],
    visible: usize,
    scale: f32,
    mask: Option<Grid>,
    /// The position of the first row among the queries, if later keys are hidden.
    causal_from: Option<usize>,
    totals: *mut f32,
}

impl Routine for Weigh<'_> {
    #[inline(always)]
    unsafe fn run<V: Vector>(&self) {
        let padded = self.visible.next_multiple_of(V::LANES);
        let scale = V::splat(self.scale);
        for (index, start) in self.rows.iter().enumerate() {
            let seen = self.causal_from.map_or(self.visible, |first| self.visible.min(first + index + 1));
            // SAFETY: the scores are touched up to `padded`, and the mask up to `visible`.
            unsafe {
                let row = self.scores.add(*start);
                let mut greatest = V::splat(f32::NEG_INFINITY);
                let mask = self.mask.map(|mask| mask.from(index, 0).first.cast::<f32>());
                for at in (0..padded).step_by(V::LANES) {
                    let mut score = match mask {
                        Some(mask) => {
                            V::load(row.add(at)).mul_add(scale, V::load_up_to(mask.add(at), self.visible - at))
                        }
                        None => V::load(row.add(at)) * scale,
                    };
                    if at + V::LANES > seen {
                        score = V::load(LANE_NUMBERS.as_ptr()).if_less(
                            V::splat(seen.saturating_sub(at) as f32),
                            score,
                            V::splat(f32::NEG_INFINITY),
                        );
                    }
                    score.store(row.add(at));
                    greatest = score.max(greatest);
                }
                *self.totals.add(index) = exponentiate::<V>(row, row, padded, greatest.greatest());
            }
        }
    }
}

static LANE_NUMBERS: [f32; 16] = [0.0, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0, 9.0, 10.0, 11.0, 12.0, 13.0, 14.0, 15.0];

/// Divides each dense row of `output` by its total. As in PyTorch, a row that saw no key stays zero.
struct Rescale<'a> {
    output: Grid,
    totals: &'a [f32],
    columns: usize,
}

impl Routine for Rescale<'_> {
    #[inline(always)]
    unsafe fn run<V: Vector>(&self) {
        for (index, total) in self.totals.iter().enumerate() {
            let row = self.output.from(index, 0).first.cast::<f32>();
            let factor = V::splat(if *total == 0.0 { 0.0 } else { total.recip() });
            for at in (0..self.columns).step_by(V::LANES) {
                // SAFETY: the row has `columns` values.
                unsafe {
                    (V::load_up_to(row.add(at), self.columns - at) * factor).store_up_to(row.add(at), self.columns - at)
                }
            }
        }
    }
}
