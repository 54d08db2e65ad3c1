//! The kernels. Each is made for fixed layouts, and touches only the elements of the [`PlannedTensor`]s that it was
//! made with.
//!
//! The planner checks that every value lies inside its buffer, and gives a kernel's result memory that none of its
//! operands uses. Those two facts are what the `unsafe` blocks here rely on.

/// Repeats the body for each listed number, which the compiler cannot be relied on to do for a long loop.
macro_rules! unrolled {
    ($index:ident in [$($number:literal)*] $body:block) => {$({
        let $index: usize = $number;
        $body
    })*};
}

mod attention;
mod compact;
mod conv;
mod elementwise;
mod gemm;
mod joined;
mod memory;
mod movement;
mod reduce;
mod reference;
pub mod typed;
mod walk;

pub use attention::{Attention, BandedAttention, ChunkedAttention, Heads};
pub use compact::depthwise::{DepthwiseFilter, IntegerDepthwise};
pub use compact::dynamic::{Chooser, DynamicQuantize, EXTREMES_STRIDE, ExtremesLog};
pub use compact::lookup::CompactLookup;
pub use compact::pool::BytePool;
pub use compact::product::{CompactPanels, CompactProduct, RowScheme};
pub use compact::requantize::Requantizer;
pub use conv::window::{WindowReduction, Windowed};
pub use conv::winograd;
pub use elementwise::code::LoopCode;
pub use elementwise::epilogue::Epilogue;
pub use elementwise::pointwise::Pointwise;
pub use elementwise::rotary::Rotary;
pub use gemm::pack::pack_panel;
pub use gemm::product::{Left, Matmul, RightMatrix};
pub use joined::grouped::{Grouped, RowGroups};
pub use joined::siblings::{MOST_SIBLINGS, Siblings};
pub use joined::streamed::Streamed;
pub use joined::{Product, Sliding};
pub use memory::{BufferStart, PlannedTensor};
pub use movement::copy::Copy;
pub use movement::gather::{Gather, Indices, Lookup};
pub use movement::row_sums::RowSums;
pub use reduce::fold::{Fold, Reduce};
pub use reduce::normalize::Normalize;
pub use reduce::variance::Variance;
pub use reference::{Journal, Reference, Update};

use depute_ir::Result;
use depute_runtime::Workers;

use crate::simd::InstructionSet;

/// Less work than this, in elements touched, is not worth handing to another thread.
const GRAIN: usize = 1 << 13;

pub trait CpuKernel: Send {
    /// The number of floats that each thread needs for itself.
    fn scratch(&self) -> usize {
        0
    }

    /// # Safety
    /// `machine` must hold the buffers that the kernel's values were checked against, and its scratch.
    unsafe fn run(&mut self, machine: &Machine<'_>) -> Result<()>;

    /// Itself, if it is a product that can be joined with its neighbours.
    fn as_product(&self) -> Option<&dyn Product> {
        None
    }

    /// Likewise for a sliding window.
    fn as_sliding(&self) -> Option<&dyn Sliding> {
        None
    }

    /// Asks it to note the extremes of all that it writes to `result`, and says whether it will.
    fn log_extremes(&mut self, _result: &PlannedTensor, _log: &ExtremesLog) -> bool {
        false
    }

    /// Puts back what the latest run overwrote in an input.
    /// # Safety
    /// As for [`run`](Self::run), but only the outputs' buffers need be there.
    unsafe fn undo(&mut self, _memory: Buffers<'_>) {}
}

/// The buffers of one run.
#[derive(Clone, std::marker::Copy)]
pub struct Buffers<'a> {
    starts: &'a [BufferStart],
    /// Those that a [`Streamed`] kernel has moved into a task's scratch, where only some of their lines are. Such a
    /// start may lie outside all memory, so kernels that can be joined reach their lines with `wrapping_add`.
    moved: [Option<(usize, BufferStart)>; 2],
}

/// What a kernel runs on.
pub struct Machine<'a> {
    pub memory: Buffers<'a>,
    pub instructions: InstructionSet,
    pub workers: &'a Workers,
    /// The threads' scratch, one stretch of `scratch_stride` floats for each.
    pub scratch: BufferStart,
    pub scratch_stride: usize,
}

/// What one task of a kernel runs on.
#[derive(Clone, std::marker::Copy)]
pub struct Task<'a> {
    pub memory: Buffers<'a>,
    pub instructions: InstructionSet,
    /// On a 64-byte boundary, and this task's alone.
    pub scratch: *mut f32,
    /// No other task that is running has the same.
    pub thread: usize,
}

impl Machine<'_> {
    /// Runs `job` for each index below `count`, on all the threads.
    fn for_each(&self, count: usize, job: impl Fn(Task<'_>, usize) + Sync) {
        let memory = self.memory;
        let instructions = self.instructions;
        let scratch = &self.scratch;
        let stride = self.scratch_stride;
        self.workers.for_each(count, &|index, thread| {
            let scratch = scratch.start::<f32>().wrapping_add(thread * stride);
            job(Task { memory, instructions, scratch, thread }, index);
        });
    }

    /// Splits `count` items, each of `cost` elements, into ranges for the threads.
    fn for_ranges(&self, count: usize, cost: usize, job: impl Fn(Task<'_>, std::ops::Range<usize>) + Sync) {
        let most = if self.workers.count() == 1 { 1 } else { 4 * self.workers.count() };
        let tasks = (count.saturating_mul(cost) / GRAIN).clamp(1, most).min(count);
        self.for_each(tasks, |task, index| job(task, share(count, tasks, index)));
    }
}

/// The `index`th of `parts` nearly equal pieces of `0..total`.
#[inline]
fn share(total: usize, parts: usize, index: usize) -> std::ops::Range<usize> {
    total * index / parts..total * (index + 1) / parts
}
