//! Attention, a band of queries at a time, so that the scores never leave the cache.

use std::ops::Range;
use std::ptr::null;

use depute_ir::{DType, Result};

use super::{Attention, share_of};
use crate::fused::PANEL;
use crate::kernels::gemm::block::{Block, Right};
use crate::kernels::gemm::pack::{Pack, Widen};
use crate::kernels::walk::Grid;
use crate::kernels::{Buffers, CpuKernel, ExtremesLog, Machine, PlannedTensor, Task, share};
use crate::simd::{Routine, Vector};

/// The most queries in a band. Narrow bands skip more of a causal mask.
const BAND: usize = 24;
/// Each band reads all the keys and values, so from this many on bands are twice as wide.
const MANY_KEYS: usize = 512;

pub struct BandedAttention {
    attention: Attention,
    query_rows: Vec<usize>,
    /// One for each query of a band.
    score_rows: Vec<usize>,
    /// A task takes this many heads that share their keys and values, and one of `splits` parts of their queries.
    sharing: usize,
    splits: usize,
    log: Option<ExtremesLog>,
}

/// The parts of a task's scratch.
#[derive(Clone, Copy)]
struct Scratch {
    /// In panels, each of some keys.
    keys: *mut f32,
    /// In panels, each of some of their columns.
    values: *mut f32,
    scores: *mut f32,
    /// A panel's worth of 16-bit keys or values on their way.
    widened: *mut f32,
}

impl BandedAttention {
    pub fn new(attention: Attention, threads: usize) -> BandedAttention {
        let query = &attention.query.value;
        let query_rows = query.offsets([query.rank() - 2]);
        let keys = attention.key.rows();
        let band = if keys >= MANY_KEYS { 2 * BAND } else { BAND };
        let score_rows = (0..band).map(|row| row * (keys.next_multiple_of(PANEL) + PANEL)).collect();
        let sharing = attention.sharing();
        let groups = attention.head_count() / sharing;
        let evens_out = |splits: &usize| (groups * splits).is_multiple_of(threads) || groups * splits >= 8 * threads;
        let splits = (1..).find(evens_out).unwrap_or(1).min(query_rows.len().div_ceil(band));
        BandedAttention { attention, query_rows, score_rows, sharing, splits, log: None }
    }

    /// The floats of each part of a [`Scratch`].
    fn scratch_sizes(&self) -> [usize; 4] {
        let Attention { key, value, .. } = &self.attention;
        [
            key.rows().next_multiple_of(PANEL) * key.columns(),
            key.rows() * value.columns().next_multiple_of(PANEL),
            self.score_rows.len() * self.score_rows[1],
            if key.value.dtype == DType::F32 { 0 } else { PANEL * key.columns().max(value.columns()) },
        ]
    }

    fn key_stride(&self) -> usize {
        self.attention.key.columns() * PANEL
    }

    fn value_stride(&self) -> usize {
        self.attention.key.rows() * PANEL
    }

    unsafe fn run_task(&self, task: Task<'_>, index: usize) {
        let first_head = index / self.splits * self.sharing;
        let count = self.query_rows.len();
        // Bands are dealt out in turn, since under a causal mask the later ones cost more.
        let bands = count.div_ceil(self.score_rows.len());
        let bands = (index % self.splits..bands).step_by(self.splits).map(|band| share(count, bands, band));
        let [key_floats, value_floats, score_floats, _] = self.scratch_sizes();
        let scratch = Scratch {
            keys: task.scratch,
            values: task.scratch.wrapping_add(key_floats),
            scores: task.scratch.wrapping_add(key_floats + value_floats),
            widened: task.scratch.wrapping_add(key_floats + value_floats + score_floats),
        };
        let mut packed = 0;
        for head in first_head..first_head + self.sharing {
            for queries in bands.clone() {
                // SAFETY: the scratch holds all the keys, all the values and a band's scores, and the band is this
                // task's.
                unsafe {
                    let visible = self.attention.visible(task.memory, head, queries.clone());
                    while packed < visible {
                        let end = self.attention.key.rows().min(packed + PANEL);
                        self.pack(task, head, packed..end, scratch);
                        packed = end;
                    }
                    self.band(task, head, queries, visible, scratch);
                }
            }
        }
    }

    /// Packs the keys of one panel, and their values.
    unsafe fn pack(&self, task: Task<'_>, head: usize, keys: Range<usize>, scratch: Scratch) {
        let Attention { key, value, .. } = &self.attention;
        let count = keys.len();
        let floats = |from: Grid, columns: usize| {
            if from.dtype == DType::F32 || columns == 0 {
                return from;
            }
            for row in 0..count {
                let to = scratch.widened.wrapping_add(row * columns);
                // SAFETY: the matrix has these rows, and the scratch has room for a panel of them.
                unsafe { task.instructions.run(&Widen { from: from.from(row, 0), to, count: columns }) };
            }
            Grid { first: scratch.widened.cast(), dtype: DType::F32, row_stride: columns, column_stride: 1 }
        };
        // SAFETY: the keys lie in the matrices, and the scratch has room for all of them.
        unsafe {
            let rows = floats(key.matrix(task.memory, head).from(keys.start, 0), key.columns());
            task.instructions.run(&Pack {
                from: Grid { row_stride: rows.column_stride, column_stride: rows.row_stride, ..rows },
                rows: key.columns(),
                columns: count,
                to: scratch.keys.add(keys.start / PANEL * self.key_stride()),
                panel_stride: self.key_stride(),
            });
            task.instructions.run(&Pack {
                from: floats(value.matrix(task.memory, head).from(keys.start, 0), value.columns()),
                rows: count,
                columns: value.columns(),
                to: scratch.values.add(keys.start * PANEL),
                panel_stride: self.value_stride(),
            });
        }
    }

    unsafe fn band(&self, task: Task<'_>, head: usize, queries: Range<usize>, visible: usize, scratch: Scratch) {
        let attention = &self.attention;
        let panels =
            |first: *mut f32, panel_stride| Right::Packed { first: first.cast(), dtype: DType::F32, panel_stride };
        let output = attention.output.matrix(task.memory, head).from(queries.start, 0);
        let scores = scratch.scores;
        let products = Block {
            left: attention.query.matrix(task.memory, head).first.cast(),
            rows: &self.query_rows[queries.clone()],
            segments: &[0],
            length: attention.key.columns(),
            right: panels(scratch.keys, self.key_stride()),
            // Whole panels are cheaper than a ragged edge, and the scores have room for them.
            columns: 0..visible.next_multiple_of(PANEL),
            following: 0,
            output: (scores, self.score_rows[1]),
            bias: null(),
            residual: (null(), 0),
            clamp: None,
        };
        let mut totals = [0.0; 2 * BAND];
        let rows = &self.score_rows[..queries.len()];
        let columns = attention.value.columns();
        // SAFETY: the scores hold the band, the first `visible` keys and values are packed, and the rows are the
        // task's.
        unsafe {
            products.multiply(task.instructions, scores);
            task.instructions.run(&Weigh {
                attention,
                memory: task.memory,
                head,
                first_query: queries.start,
                visible,
                scores,
                rows,
                totals: totals.as_mut_ptr(),
            });
            Block {
                left: scores,
                rows,
                length: visible,
                right: panels(scratch.values, self.value_stride()),
                columns: 0..columns,
                output: (output.first.cast(), output.row_stride),
                ..products
            }
            .multiply(task.instructions, scores);
            task.instructions.run(&Rescale { output, totals: &totals[..rows.len()], columns });
            self.log.iter().for_each(|log| log.note(task, output.first.cast(), output.row_stride, rows.len(), columns));
        }
    }
}

impl CpuKernel for BandedAttention {
    fn scratch(&self) -> usize {
        self.scratch_sizes().iter().sum()
    }

    unsafe fn run(&mut self, machine: &Machine<'_>) -> Result<()> {
        let tasks = self.attention.head_count() / self.sharing * self.splits;
        // SAFETY: the caller answers for the machine.
        unsafe {
            self.log.iter().for_each(|log| log.clear(machine.memory));
            machine.for_each(tasks, |task, index| self.run_task(task, index));
        }
        Ok(())
    }

    fn log_extremes(&mut self, result: &PlannedTensor, log: &ExtremesLog) -> bool {
        let agrees = self.log.is_none() && self.attention.output.value.has_same_elements(result);
        agrees.then(|| self.log = Some(log.clone())).is_some()
    }
}

/// [Weighs](Attention::weigh) each row of a band's scores. Each has room for whole panels, and a place in `totals`.
struct Weigh<'a> {
    attention: &'a Attention,
    memory: Buffers<'a>,
    head: usize,
    first_query: usize,
    visible: usize,
    scores: *mut f32,
    rows: &'a [usize],
    totals: *mut f32,
}

impl Routine for Weigh<'_> {
    #[inline(always)]
    unsafe fn run<V: Vector>(&self) {
        for (index, start) in self.rows.iter().enumerate() {
            let query = [self.head, self.first_query + index];
            // SAFETY: as the type documents.
            unsafe {
                let softmax =
                    self.attention.weigh::<V>(self.memory, query, &(0..self.visible), self.scores.add(*start));
                *self.totals.add(index) = softmax.total;
            }
        }
    }
}

/// Divides each dense row of `output` by its total.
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
            let factor = V::splat(share_of(*total));
            for at in (0..self.columns).step_by(V::LANES) {
                // SAFETY: the row has `columns` values.
                unsafe {
                    (V::load_up_to(row.add(at), self.columns - at) * factor).store_up_to(row.add(at), self.columns - at)
                }
            }
        }
    }
}
