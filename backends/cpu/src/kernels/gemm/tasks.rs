//! Cuts a matrix product into tasks for the threads.

use std::ops::Range;

use super::tile::TILE_ROWS;
use crate::fused::PANEL;
use crate::kernels::share;

/// The most rows and columns in a task, so that its part of the left matrix and of the result stay in the second-level
/// cache.
const TASK_ROWS: usize = 200;
const TASK_COLUMNS: usize = 256;
/// Fewer multiplications than this are not worth handing to another thread.
const TASK_WORK: usize = 1 << 17;

/// With this many rows for itself, a thread is not held up by reading all the weights.
const THREAD_ROWS: usize = 48;

/// The size of a product.
#[derive(Clone, Copy, PartialEq)]
pub struct Extents {
    pub batches: usize,
    /// Those of each batch.
    pub rows: usize,
    pub columns: usize,
    pub depth: usize,
    /// Whether the batches are groups of columns, as those of a convolution are, rather than of rows.
    pub side_by_side: bool,
}

#[derive(PartialEq)]
pub struct Tasks {
    extents: Extents,
    row_tasks: usize,
    column_tasks: usize,
    /// Whether consecutive tasks, which one thread takes, share their rows rather than their columns.
    by_rows: bool,
}

/// One task's part of one batch.
pub struct Part {
    pub batch: usize,
    /// It is another only where the weight is chosen at run time.
    pub weight_batch: usize,
    pub rows: Range<usize>,
    pub columns: Range<usize>,
    /// The row and the column of the output at which the batch starts.
    pub top: usize,
    pub side: usize,
}

impl Tasks {
    pub fn new(extents: Extents, threads: usize) -> Tasks {
        let Extents { batches, rows, columns, depth, side_by_side } = extents;
        let mut row_tasks = rows.div_ceil(TASK_ROWS);
        let mut column_tasks = columns.div_ceil(TASK_COLUMNS);
        let work = (batches * rows.max(TILE_ROWS) * columns).saturating_mul(depth);
        let wanted = if threads == 1 { 1 } else { (work / TASK_WORK).min(2 * threads) };
        // A thread that keeps to its own rows, layer after layer, finds them in its own cache.
        let by_rows = rows > columns || threads > 1 && rows >= threads * THREAD_ROWS;
        if by_rows && wanted > 1 && (batches == 1 || side_by_side) {
            row_tasks = row_tasks.next_multiple_of(threads).min(rows.div_ceil(TILE_ROWS));
        }
        // Each cut makes the other matrix be read once more, so the longer side is cut.
        while batches * row_tasks * column_tasks < wanted
            || wanted > 1 && !(batches * row_tasks * column_tasks).is_multiple_of(threads)
        {
            let height = rows / row_tasks;
            let width = columns / column_tasks;
            match (height >= 4 * TILE_ROWS, width >= 2 * 4 * PANEL) {
                (_, true) if 2 * width >= height => column_tasks += 1,
                (true, _) => row_tasks += 1,
                _ => break,
            }
        }
        Tasks { extents, row_tasks, column_tasks, by_rows }
    }

    pub fn count(&self) -> usize {
        self.extents.batches * self.row_tasks * self.column_tasks
    }

    /// Parts that cover these rows of the output, if the batches lie side by side or there is one.
    pub fn parts_of_rows(&self, rows: Range<usize>) -> impl Iterator<Item = Part> {
        let Extents { batches, columns, .. } = self.extents;
        let Range { start, end } = rows;
        let count = rows.len().div_ceil(2 * TASK_ROWS);
        let pieces = (0..count).map(move |index| share(end - start, count, index));
        let pieces = pieces.map(move |piece| start + piece.start..start + piece.end);
        pieces.flat_map(move |rows| {
            (0..batches).map(move |batch| Part {
                batch,
                weight_batch: batch,
                rows: rows.clone(),
                columns: 0..columns,
                top: 0,
                side: batch * columns,
            })
        })
    }

    /// The part's columns start at a multiple of `unit`.
    pub fn part(&self, index: usize, unit: usize) -> Part {
        let Extents { batches, rows, columns, side_by_side, .. } = self.extents;
        let across = self.column_tasks;
        let down = self.row_tasks;
        let (batch, row_task, column_task) = match (self.by_rows, side_by_side) {
            (true, true) => (index / across % batches, index / across / batches, index % across),
            (true, false) => (index / across / down, index / across % down, index % across),
            (false, _) => (index / down / across, index % down, index / down % across),
        };
        let units = share(columns.div_ceil(unit), across, column_task);
        Part {
            batch,
            weight_batch: batch,
            rows: share(rows, down, row_task),
            columns: units.start * unit..columns.min(units.end * unit),
            top: if side_by_side { 0 } else { batch * rows },
            side: if side_by_side { batch * columns } else { 0 },
        }
    }
}
