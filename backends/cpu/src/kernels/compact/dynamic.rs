//! Dynamic quantization: a scale and a zero point from the extremes of the values, and then their bytes.

use depute_ir::Result;

use crate::kernels::elementwise::quantize::Quantize;
use crate::kernels::{Buffers, CpuKernel, Machine, PlannedTensor, Task};
use crate::simd::{Routine, Vector};

/// How the scale and the zero point follow from the extremes. The range is that of the unsigned result.
#[derive(Clone, Copy)]
pub struct Chooser {
    pub is_symmetric: bool,
    pub low: f32,
    pub high: f32,
    pub eps: f32,
}

/// The least and the greatest of some values and zero. A value that is not finite makes both NaN.
#[derive(Clone, Copy, Default)]
pub struct Extremes {
    least: f32,
    greatest: f32,
}

impl Extremes {
    pub fn join(self, other: Extremes) -> Extremes {
        if self.least.is_nan() || other.least.is_nan() {
            return Extremes { least: f32::NAN, greatest: f32::NAN };
        }
        Extremes { least: self.least.min(other.least), greatest: self.greatest.max(other.greatest) }
    }
}

impl Chooser {
    /// The scale, and the quantize with it. A scale that is NaN makes the product's result NaN.
    fn choose(self, Extremes { least, greatest }: Extremes) -> (f32, Quantize) {
        let Chooser { is_symmetric, low, high, eps } = self;
        let steps = high - low;
        let spread = if is_symmetric { greatest.max(-least) / (steps / 2.0) } else { (greatest - least) / steps };
        let scale = if spread < eps { eps } else { spread };
        let zero_point =
            if is_symmetric { ((low + high + 1.0) / 2.0).floor() } else { low - (least / scale).round_ties_even() };
        (scale, Quantize { inverse_scale: scale.recip(), zero_point: zero_point.max(low).min(high), low, high })
    }
}

/// Every value is contiguous.
pub struct DynamicQuantize {
    chooser: Chooser,
    /// f32, with a row for each scale.
    input: PlannedTensor,
    /// u8 of the same shape, then the scales in f32 and the zero points in u8.
    outputs: [PlannedTensor; 3],
    /// It is used if there is one scale.
    log: ExtremesLog,
    /// Whether the kernel that made the input has filled that in.
    is_logged: bool,
}

/// The floats between two threads' extremes, which keeps them on different cache lines.
pub const EXTREMES_STRIDE: usize = 32;

/// Where a kernel notes the extremes of its result while that is in the cache, for the [`DynamicQuantize`] after it.
#[derive(Clone)]
pub struct ExtremesLog(pub PlannedTensor);

impl ExtremesLog {
    fn of_thread(&self, memory: Buffers<'_>, thread: usize) -> *mut Extremes {
        memory.first::<f32>(&self.0).wrapping_add(thread * EXTREMES_STRIDE).cast()
    }

    fn threads(&self) -> std::ops::Range<usize> {
        0..self.0.shape()[0] / EXTREMES_STRIDE
    }

    /// # Safety
    /// The buffers are those of this run, and no task is running.
    pub unsafe fn clear(&self, memory: Buffers<'_>) {
        // SAFETY: the log has a place for each thread.
        self.threads().for_each(|thread| unsafe { self.of_thread(memory, thread).write(Extremes::default()) });
    }

    /// # Safety
    /// `first` holds `rows` runs of `columns` floats, `stride` apart.
    pub unsafe fn note(&self, task: Task<'_>, first: *const f32, stride: usize, rows: usize, columns: usize) {
        let so_far = self.of_thread(task.memory, task.thread);
        // SAFETY: the caller answers for the block, and the place in the log is this thread's alone.
        unsafe { task.instructions.run(&Observe { first, stride, rows, columns, so_far }) }
    }

    unsafe fn total(&self, memory: Buffers<'_>) -> Extremes {
        // SAFETY: the log has a place for each thread.
        self.threads()
            .map(|thread| unsafe { *self.of_thread(memory, thread) })
            .fold(Extremes::default(), Extremes::join)
    }
}

impl DynamicQuantize {
    pub fn new(
        chooser: Chooser,
        input: PlannedTensor,
        outputs: [PlannedTensor; 3],
        log: ExtremesLog,
        is_logged: bool,
    ) -> DynamicQuantize {
        DynamicQuantize { chooser, input, outputs, log, is_logged }
    }

    unsafe fn choose(&self, memory: Buffers<'_>, row: usize, extremes: Extremes) -> Quantize {
        let [_, scales, zero_points] = &self.outputs;
        let (scale, quantize) = self.chooser.choose(extremes);
        // SAFETY: both have a place for the row.
        unsafe {
            *memory.first::<f32>(scales).add(row) = scale;
            *memory.first::<u8>(zero_points).add(row) = quantize.zero_point as u8;
        }
        quantize
    }

    fn run_of(&self, memory: Buffers<'_>, quantize: Quantize, run: std::ops::Range<usize>) -> QuantizeRun {
        let from = memory.first::<f32>(&self.input).wrapping_add(run.start);
        let to = memory.first::<u8>(&self.outputs[0]).wrapping_add(run.start);
        QuantizeRun { quantize, from, to, count: run.len() }
    }
}

impl CpuKernel for DynamicQuantize {
    unsafe fn run(&mut self, machine: &Machine<'_>) -> Result<()> {
        let &[rows, length] = self.input.shape() else { return Ok(()) };
        let input = |memory: Buffers<'_>, at: usize| memory.first::<f32>(&self.input).wrapping_add(at).cast_const();
        if rows > 1 {
            machine.for_ranges(rows, length, |task, rows| {
                for row in rows {
                    let mut extremes = Extremes::default();
                    let first = input(task.memory, row * length);
                    // SAFETY: the row lies in the input and the outputs, and is this task's alone.
                    unsafe {
                        task.instructions.run(&Observe {
                            first,
                            stride: 0,
                            rows: 1,
                            columns: length,
                            so_far: &mut extremes,
                        });
                        let quantize = self.choose(task.memory, row, extremes);
                        task.instructions.run(&self.run_of(task.memory, quantize, row * length..(row + 1) * length));
                    }
                }
            });
            return Ok(());
        }
        // SAFETY: the runs lie in the input and the output, and each is one task's alone.
        unsafe {
            if !self.is_logged {
                self.log.clear(machine.memory);
                machine.for_ranges(length, 1, |task, run| {
                    self.log.note(task, input(task.memory, run.start), 0, 1, run.len())
                });
            }
            let quantize = self.choose(machine.memory, 0, self.log.total(machine.memory));
            machine.for_ranges(length, 1, |task, run| task.instructions.run(&self.run_of(task.memory, quantize, run)));
        }
        Ok(())
    }
}

/// Joins the extremes of `rows` runs of `columns` floats, `stride` apart, to `so_far`.
struct Observe {
    first: *const f32,
    stride: usize,
    rows: usize,
    columns: usize,
    so_far: *mut Extremes,
}

impl Routine for Observe {
    #[inline(always)]
    unsafe fn run<V: Vector>(&self) {
        const STRANDS: usize = 4;
        let zero = V::splat(0.0);
        let mut least = [zero; STRANDS];
        let mut greatest = [zero; STRANDS];
        // `min` and `max` pass over a NaN, which a sum keeps.
        let mut poison = [zero; STRANDS];
        let (rows, columns) =
            if self.stride == self.columns { (1, self.rows * self.columns) } else { (self.rows, self.columns) };
        // SAFETY: no position in a row reaches `columns`. Lanes past it are zero, which is among the extremes anyway.
        unsafe {
            for row in 0..rows {
                let from = self.first.add(row * self.stride);
                let mut at = 0;
                macro_rules! observe {
                    ($strand:expr, $x:expr) => {{
                        let x = $x;
                        least[$strand] = x.min(least[$strand]);
                        greatest[$strand] = x.max(greatest[$strand]);
                        poison[$strand] = x.mul_add(zero, poison[$strand]);
                        at += V::LANES;
                    }};
                }
                while at + STRANDS * V::LANES <= columns {
                    for strand in 0..STRANDS {
                        observe!(strand, V::load(from.add(at)));
                    }
                }
                while at < columns {
                    observe!(0, V::load_up_to(from.add(at), columns - at));
                }
            }
            let poison = (poison[0] + poison[1] + poison[2] + poison[3]).sum();
            let least = least[0].min(least[1]).min(least[2].min(least[3]));
            let greatest = greatest[0].max(greatest[1]).max(greatest[2].max(greatest[3]));
            let found = Extremes { least: poison - (zero - least).greatest(), greatest: greatest.greatest() };
            *self.so_far = found.join(*self.so_far);
        }
    }
}

/// Both sides hold `count` values.
struct QuantizeRun {
    quantize: Quantize,
    from: *const f32,
    to: *mut u8,
    count: usize,
}

impl Routine for QuantizeRun {
    #[inline(always)]
    unsafe fn run<V: Vector>(&self) {
        // SAFETY: as the type documents.
        unsafe { self.quantize.store_run::<V>(self.from, self.to, self.count) }
    }
}
