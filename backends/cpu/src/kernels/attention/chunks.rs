//! Attention for the few queries of a decoding step, which is bound by reading the cache.
//!
//! Keys and values are read once, where they lie, for all the heads that share them. Each task takes a chunk of keys
//! and leaves a partial result, so threads have work however few the heads are, and their number changes no bit.

use std::marker::PhantomData;
use std::ops::Range;

use depute_ir::{DType, Result};
use half::{bf16, f16};

use super::{Attention, Softmax, share_of};
use crate::fused::PANEL;
use crate::kernels::walk::Grid;
use crate::kernels::{Buffers, CpuKernel, Machine, PlannedTensor};
use crate::simd::{CacheLevel, Routine, StoredWeight, Vector, prefetch};

const CHUNK: usize = 128;
/// With more, packing the keys and values for a matrix product pays.
const MOST_QUERIES: usize = 4;
/// The rows and the vectors whose sums stay in registers.
const TILE_ROWS: usize = 3;
const TILE_VECTORS: usize = 4;
/// How many keys ahead the cache is fetched.
const KEYS_AHEAD: usize = 16;
const LINE: usize = 64;

pub struct ChunkedAttention {
    attention: Attention,
    sharing: usize,
    /// `[head and query, chunk, PANEL + columns]`: a [`Softmax`] in a panel of its own, and the weighted sum.
    partials: PlannedTensor,
}

impl ChunkedAttention {
    /// The shape of the partial results, if this kernel suits.
    pub fn partials_for(attention: &Attention) -> Option<[usize; 3]> {
        let queries = attention.query.rows();
        let has_whole_vectors = [&attention.key, &attention.value]
            .iter()
            .all(|heads| heads.columns().is_multiple_of(PANEL) && heads.value.is_dense_along(heads.value.rank() - 1));
        let chunks = attention.key.rows().div_ceil(CHUNK);
        let shape = [attention.head_count() * queries, chunks, PANEL + attention.value.columns()];
        (queries <= MOST_QUERIES && has_whole_vectors).then_some(shape)
    }

    /// `partials` is contiguous f32, of the shape that [`partials_for`](Self::partials_for) gave.
    pub fn new(attention: Attention, partials: PlannedTensor) -> ChunkedAttention {
        ChunkedAttention { sharing: attention.sharing(), attention, partials }
    }

    /// The head and the query that a row stands for.
    #[inline(always)]
    fn query_of(&self, row: usize) -> [usize; 2] {
        let queries = self.attention.query.rows();
        [row / queries, row % queries]
    }

    #[inline(always)]
    fn partial(&self, memory: Buffers<'_>, row: usize, chunk: usize) -> *mut f32 {
        let strides = self.partials.strides();
        memory.first::<f32>(&self.partials).wrapping_add(row * strides[0] + chunk * strides[1])
    }

    /// Those of one group of heads.
    fn row_count(&self) -> usize {
        self.sharing * self.attention.query.rows()
    }
}

impl CpuKernel for ChunkedAttention {
    fn scratch(&self) -> usize {
        TILE_ROWS * CHUNK
    }

    unsafe fn run(&mut self, machine: &Machine<'_>) -> Result<()> {
        let kernel = &*self;
        let attention = &self.attention;
        let memory = machine.memory;
        let heads = attention.head_count();
        // SAFETY: the caller answers for the machine. Each task writes the partial results of its own chunk and rows.
        unsafe {
            let visible = (0..heads).map(|head| attention.visible(memory, head, 0..attention.query.rows())).max();
            let visible = visible.unwrap_or(0);
            let chunks = visible.div_ceil(CHUNK);
            machine.for_each(heads / self.sharing * chunks, |task, index| {
                let first_row = index / chunks * kernel.row_count();
                let first_key = index % chunks * CHUNK;
                let keys = first_key..visible.min(first_key + CHUNK);
                let rows = first_row..first_row + kernel.row_count();
                let chunk = Chunk { kernel, memory, rows, keys, scores: task.scratch };
                match attention.key.value.dtype {
                    DType::F16 => task.instructions.run(&ChunkOf::<f16>(chunk, PhantomData)),
                    DType::BF16 => task.instructions.run(&ChunkOf::<bf16>(chunk, PhantomData)),
                    _ => task.instructions.run(&ChunkOf::<f32>(chunk, PhantomData)),
                }
            });
            let cost = chunks * attention.value.columns();
            machine.for_ranges(self.partials.shape()[0], cost, |task, rows| {
                task.instructions.run(&Merge { kernel, memory, rows, chunks })
            });
        }
        Ok(())
    }
}

/// Some keys, for the rows of one group of heads. `scores` has room for [`CHUNK`] floats for each row of a tile.
struct Chunk<'a> {
    kernel: &'a ChunkedAttention,
    memory: Buffers<'a>,
    rows: Range<usize>,
    keys: Range<usize>,
    scores: *mut f32,
}

/// A chunk whose keys and values are stored as `W`.
struct ChunkOf<'a, W>(Chunk<'a>, PhantomData<W>);

impl<W: StoredWeight> Routine for ChunkOf<'_, W> {
    #[inline(always)]
    unsafe fn run<V: Vector>(&self) {
        let chunk = &self.0;
        for top in chunk.rows.clone().step_by(TILE_ROWS) {
            // SAFETY: each call is given a height that the remaining rows reach.
            unsafe {
                match chunk.rows.end - top {
                    1 => chunk.attend::<V, W, 1>(top),
                    2 => chunk.attend::<V, W, 2>(top),
                    _ => chunk.attend::<V, W, TILE_ROWS>(top),
                }
            }
        }
    }
}

#[allow(clippy::needless_range_loop, reason = "plain indices unroll reliably")]
impl Chunk<'_> {
    /// Leaves the partial results of `ROWS` rows from `top` on.
    #[inline(always)]
    unsafe fn attend<V: Vector, W: StoredWeight, const ROWS: usize>(&self, top: usize) {
        let Chunk { kernel, memory, .. } = *self;
        let attention = &kernel.attention;
        let [head, _] = kernel.query_of(top);
        let keys = attention.key.matrix(memory, head).from(self.keys.start, 0);
        let values = attention.value.matrix(memory, head).from(self.keys.start, 0);
        let mut queries = [std::ptr::null(); ROWS];
        let mut partials = [std::ptr::null_mut(); ROWS];
        for row in 0..ROWS {
            let [head, query] = kernel.query_of(top + row);
            queries[row] = attention.query.matrix(memory, head).from(query, 0).first.cast::<f32>().cast_const();
            partials[row] = kernel.partial(memory, top + row, self.keys.start / CHUNK);
        }
        // SAFETY: the keys lie in both matrices, whose rows are dense and fill whole vectors.
        unsafe {
            self.score::<V, W, ROWS>(queries, keys, values);
            for row in 0..ROWS {
                let scores = self.scores.add(row * CHUNK);
                let softmax = attention.weigh::<V>(memory, kernel.query_of(top + row), &self.keys, scores);
                partials[row].cast::<Softmax>().write(softmax);
            }
            let columns = attention.value.columns();
            let mut column = 0;
            while column + TILE_VECTORS * V::LANES <= columns {
                self.add_up::<V, W, ROWS, TILE_VECTORS>(values, keys, column, partials);
                column += TILE_VECTORS * V::LANES;
            }
            while column < columns {
                self.add_up::<V, W, ROWS, 1>(values, keys, column, partials);
                column += V::LANES;
            }
        }
    }

    /// Multiplies each query by each key, two keys at a time. Meanwhile it fetches the values.
    #[inline(always)]
    unsafe fn score<V: Vector, W: StoredWeight, const ROWS: usize>(
        &self,
        queries: [*const f32; ROWS],
        keys: Grid,
        values: Grid,
    ) {
        let depth = self.kernel.attention.key.columns();
        let value_bytes = self.kernel.attention.value.columns() * W::COLUMN_BYTES;
        let row_of = |matrix: Grid, key: usize| matrix.first.wrapping_add(key * matrix.row_stride * W::COLUMN_BYTES);
        let count = self.keys.len();
        for first in (0..count).step_by(2) {
            // An odd last key is done twice.
            let pair = [first, (first + 1).min(count - 1)];
            for key in pair {
                fetch(row_of(keys, key + KEYS_AHEAD), depth * W::COLUMN_BYTES);
                fetch(row_of(values, key), value_bytes);
            }
            let mut sums = [[V::splat(0.0); 2]; ROWS];
            // SAFETY: the queries and the keys have `depth` values, and the scores have a place for each key.
            unsafe {
                for at in (0..depth).step_by(V::LANES) {
                    let one: V = W::load(row_of(keys, pair[0]).add(at * W::COLUMN_BYTES), 0);
                    let other: V = W::load(row_of(keys, pair[1]).add(at * W::COLUMN_BYTES), 0);
                    for row in 0..ROWS {
                        let query = V::load(queries[row].add(at));
                        sums[row] = [query.mul_add(one, sums[row][0]), query.mul_add(other, sums[row][1])];
                    }
                }
                for row in 0..ROWS {
                    *self.scores.add(row * CHUNK + pair[0]) = sums[row][0].sum();
                    *self.scores.add(row * CHUNK + pair[1]) = sums[row][1].sum();
                }
            }
        }
    }

    /// Sums some columns of the values by their weights. Meanwhile it fetches those columns of the next chunk's keys.
    #[inline(always)]
    unsafe fn add_up<V: Vector, W: StoredWeight, const ROWS: usize, const VECTORS: usize>(
        &self,
        values: Grid,
        keys: Grid,
        column: usize,
        partials: [*mut f32; ROWS],
    ) {
        let mut sums = [[V::splat(0.0); VECTORS]; ROWS];
        let place =
            |matrix: Grid, key: usize| matrix.first.wrapping_add((key * matrix.row_stride + column) * W::COLUMN_BYTES);
        // SAFETY: the values and the partial results have these columns, and each key has its weights.
        unsafe {
            for key in 0..self.keys.len() {
                fetch(place(keys, CHUNK + key), VECTORS * V::LANES * W::COLUMN_BYTES);
                let mut weights = [V::splat(0.0); ROWS];
                for row in 0..ROWS {
                    weights[row] = V::splat(*self.scores.add(row * CHUNK + key));
                }
                for vector in 0..VECTORS {
                    let value: V = W::load(place(values, key).add(vector * V::LANES * W::COLUMN_BYTES), 0);
                    for row in 0..ROWS {
                        sums[row][vector] = weights[row].mul_add(value, sums[row][vector]);
                    }
                }
            }
            for row in 0..ROWS {
                for vector in 0..VECTORS {
                    sums[row][vector].store(partials[row].add(PANEL + column + vector * V::LANES));
                }
            }
        }
    }
}

#[inline(always)]
fn fetch(first: *const u8, bytes: usize) {
    for offset in (0..bytes).step_by(LINE) {
        prefetch(first.wrapping_add(offset), CacheLevel::Second);
    }
}

/// Brings the partial results of each of some rows to one scale, and adds them up into the output.
struct Merge<'a> {
    kernel: &'a ChunkedAttention,
    memory: Buffers<'a>,
    rows: Range<usize>,
    chunks: usize,
}

impl Routine for Merge<'_> {
    #[inline(always)]
    unsafe fn run<V: Vector>(&self) {
        let Merge { kernel, memory, chunks, .. } = *self;
        for row in self.rows.clone() {
            let partials = (0..chunks).map(|chunk| kernel.partial(memory, row, chunk));
            let [head, query] = kernel.query_of(row);
            let output = kernel.attention.output.matrix(memory, head).from(query, 0).first.cast::<f32>();
            // SAFETY: each of these chunks has left its partial result, and the output's row is dense.
            unsafe {
                let softmaxes = partials.clone().map(|partial| partial.cast::<Softmax>().read());
                let greatest = softmaxes.fold(f32::MIN, |greatest, softmax| greatest.max(softmax.greatest));
                let mut total = 0.0;
                for partial in partials.clone() {
                    let softmax = partial.cast::<Softmax>().read();
                    // The factor takes the place of what it came from.
                    *partial = (softmax.greatest - greatest).exp();
                    total += *partial * softmax.total;
                }
                for column in (0..kernel.attention.value.columns()).step_by(V::LANES) {
                    let mut sum = V::splat(0.0);
                    for partial in partials.clone() {
                        sum = V::splat(*partial).mul_add(V::load(partial.add(PANEL + column)), sum);
                    }
                    (sum * V::splat(share_of(total))).store(output.add(column));
                }
            }
        }
    }
}
