//! Kernels that run several others as one, so that what those share or pass on stays in the cache.

pub mod grouped;
pub mod siblings;
pub mod streamed;

use std::ops::Range;

use depute_ir::ops::Window;

use super::gemm::tasks::{Part, Tasks};
use super::{Buffers, Left, PlannedTensor, Task};

/// A product with a constant weight, whose result can be made a part at a time.
pub trait Product: Sync {
    fn left(&self) -> &Left;

    /// Whether each row of the result is made from that row of the left value, which is a contiguous matrix.
    fn keeps_to_rows(&self) -> bool;

    /// A contiguous matrix.
    fn output(&self) -> &PlannedTensor;

    fn tasks(&self) -> &Tasks;

    /// What comes before the first part of each run.
    /// # Safety
    /// The buffers are those of this run, and no task is running.
    unsafe fn start(&self, _memory: Buffers<'_>) {}

    /// # Safety
    /// The part is this task's alone, and the task has the kernel's scratch.
    unsafe fn run_part(&self, task: Task<'_>, part: Part);
}

/// A window that slides over images, whose result can be made a *line* at a time: one row of one image.
pub trait Sliding: Sync {
    /// `[batch, row, column, channel]`.
    fn input(&self) -> &PlannedTensor;

    /// `[pixel, channel]` and contiguous.
    fn output(&self) -> &PlannedTensor;

    /// The vertical window, and the result's height.
    fn down(&self) -> (Window, usize);

    /// # Safety
    /// The lines are this task's alone, and the task has the kernel's scratch.
    unsafe fn run_lines(&self, task: Task<'_>, lines: Range<usize>);
}
