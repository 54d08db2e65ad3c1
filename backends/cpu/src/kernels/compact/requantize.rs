//! Applies an epilogue to a block of floats in scratch, and stores the result in its own dtype.

use std::ops::Range;

use depute_ir::DType;
use depute_ir::formula::Binary;

use crate::kernels::elementwise::activation::{Activate, Activation};
use crate::kernels::elementwise::code::Operation;
use crate::kernels::elementwise::epilogue::evaluate_block;
use crate::kernels::elementwise::quantize::{Dequantize, Quantize};
use crate::kernels::walk::Grid;
use crate::kernels::{Buffers, ExtremesLog, LoopCode, PlannedTensor, Task};
use crate::simd::{Routine, Vector, math};

/// Some rows and columns of a result, as floats in scratch. Each row there has room for whole vectors.
pub struct FloatBlock {
    pub values: *mut f32,
    pub stride: usize,
    pub rows: Range<usize>,
    pub columns: Range<usize>,
}

pub struct Requantizer {
    /// A matrix with dense columns.
    output: PlannedTensor,
    form: Form,
    log: Option<ExtremesLog>,
}

enum Form {
    Staged(Stages),
    /// The code's first operand is the block, and these matrices are its others.
    General(LoopCode, Vec<PlannedTensor>),
}

/// `quantize(activation(round_trip(x) + residual))`, where any stage may be missing.
#[derive(Default)]
struct Stages {
    /// A quantized model rounds a product's result even where only one op reads it.
    round_trip: Option<(Quantize, Dequantize)>,
    /// f32, or u8 with its scheme.
    residual: Option<(PlannedTensor, Option<Dequantize>)>,
    activation: Option<Activation>,
    /// Without it the result is f32.
    quantize: Option<Quantize>,
}

impl Stages {
    fn of(code: &LoopCode, extras: &[PlannedTensor], result: DType) -> Option<Stages> {
        let operations = &code.operations;
        let mut stages = Stages::default();
        let mut current = *operations.last()?;
        if let (Operation::Quantize(quantize, x), true) = (current, result.is_8_bit()) {
            stages.quantize = Some(quantize);
            current = operations[x];
        } else if result != DType::F32 {
            return None;
        }
        if let Operation::Activate(activation, x) = current {
            stages.activation = Some(activation);
            current = operations[x];
        }
        let residual = |x: usize| {
            let (load, scheme, dtype) = match operations[x] {
                Operation::Dequantize(scheme, bytes) => (operations[bytes], Some(scheme), DType::U8),
                load => (load, None, DType::F32),
            };
            let Operation::Load(operand @ 1..) = load else { return None };
            let extra = extras.get(operand - 1).filter(|extra| extra.dtype == dtype && extra.is_dense_along(1))?;
            Some((extra.clone(), scheme))
        };
        if let Operation::Binary(Binary::Add, a, b) = current {
            let (found, other) = residual(b).map(|found| (found, a)).or_else(|| Some((residual(a)?, b)))?;
            stages.residual = Some(found);
            current = operations[other];
        }
        if let Operation::Dequantize(dequantize, steps) = current
            && let Operation::Quantize(quantize, x) = operations[steps]
        {
            stages.round_trip = Some((quantize, dequantize));
            current = operations[x];
        }
        matches!(current, Operation::Load(0)).then_some(stages)
    }
}

impl Requantizer {
    /// `extras` are matrices of the output's shape. Without code, the output is f32.
    pub fn new(code: Option<LoopCode>, extras: Vec<PlannedTensor>, output: PlannedTensor) -> Requantizer {
        let form = match code {
            None => Form::Staged(Stages::default()),
            Some(code) => Stages::of(&code, &extras, output.dtype).map_or(Form::General(code, extras), Form::Staged),
        };
        Requantizer { output, form, log: None }
    }

    pub fn output(&self) -> &PlannedTensor {
        &self.output
    }

    pub fn scratch(&self) -> usize {
        if let Form::General(code, _) = &self.form { code.scratch() } else { 0 }
    }

    /// As [`CpuKernel::log_extremes`](crate::kernels::CpuKernel::log_extremes).
    pub fn log_extremes(&mut self, result: &PlannedTensor, log: &ExtremesLog) -> bool {
        let agrees = self.log.is_none() && self.output.has_same_elements(result);
        agrees.then(|| self.log = Some(log.clone())).is_some()
    }

    /// # Safety
    /// The buffers are those of this run, and no task is running.
    pub unsafe fn start(&self, memory: Buffers<'_>) {
        // SAFETY: the caller answers for both.
        self.log.iter().for_each(|log| unsafe { log.clear(memory) });
    }

    /// # Safety
    /// The block lies in the output and is this task's alone, and the task has [`scratch`](Self::scratch) floats.
    pub unsafe fn finish(&self, task: Task<'_>, block: &FloatBlock) {
        // SAFETY: the caller answers for the block. A result whose extremes are asked for is f32.
        unsafe {
            self.store(task, block);
            if let Some(log) = &self.log {
                let stored = task.memory.grid(&self.output).from(block.rows.start, block.columns.start);
                log.note(task, stored.first.cast(), stored.row_stride, block.rows.len(), block.columns.len());
            }
        }
    }

    unsafe fn store(&self, task: Task<'_>, block: &FloatBlock) {
        let FloatBlock { values, stride, ref rows, ref columns } = *block;
        let corner = |matrix: &PlannedTensor| task.memory.grid(matrix).from(rows.start, columns.start);
        let floats = Grid { first: values.cast(), dtype: DType::F32, row_stride: stride, column_stride: 1 };
        let output = corner(&self.output);
        let stages = match &self.form {
            Form::Staged(stages) => stages,
            Form::General(code, extras) => {
                let operands = [floats].into_iter().chain(extras.iter().map(corner));
                // SAFETY: every operand holds the block.
                return unsafe { evaluate_block(task, code, operands, output, rows.len(), columns.len()) };
            }
        };
        let mut pass = Pass {
            from: values,
            stride,
            rows: rows.len(),
            columns: columns.len(),
            round_trip: stages.round_trip,
            residual: stages.residual.as_ref().map(|(matrix, scheme)| (corner(matrix), *scheme)),
            clamp: None,
            quantize: stages.quantize,
            to: output,
        };
        // SAFETY: the block lies in the scratch, the residual and the output.
        unsafe {
            match stages.activation {
                None => {}
                Some(Activation::Clamp { low, high }) => pass.clamp = Some((low, high)),
                Some(activation) => {
                    if pass.round_trip.is_some() || pass.residual.is_some() {
                        task.instructions.run(&Pass { quantize: None, to: floats, ..pass });
                        pass = Pass { round_trip: None, residual: None, ..pass };
                    }
                    let Pass { rows, columns, .. } = pass;
                    task.instructions.run(&Activate { activation, from: values, to: values, stride, rows, columns });
                }
            }
            task.instructions.run(&pass);
        }
    }
}

/// The stages that fit in one loop. `to` may be the block itself.
#[derive(Clone, Copy)]
struct Pass {
    from: *const f32,
    stride: usize,
    rows: usize,
    columns: usize,
    round_trip: Option<(Quantize, Dequantize)>,
    residual: Option<(Grid, Option<Dequantize>)>,
    /// It is ignored if there is a quantize, whose bounds have taken it in.
    clamp: Option<(f32, f32)>,
    quantize: Option<Quantize>,
    to: Grid,
}

const NO_RESIDUAL: u8 = 0;
const FLOAT_RESIDUAL: u8 = 1;
const BYTE_RESIDUAL: u8 = 2;

impl Routine for Pass {
    #[inline(always)]
    unsafe fn run<V: Vector>(&self) {
        let mut pass = *self;
        if let Some(((low, high), quantize)) = pass.clamp.zip(pass.quantize) {
            pass.quantize = Some(quantize.after_clamp(low, high));
        }
        // Rows that lie back to back everywhere make one long row, which has one ragged end.
        let is_run = |grid: Grid| grid.row_stride == pass.columns;
        if pass.stride == pass.columns && is_run(pass.to) && pass.residual.is_none_or(|(grid, _)| is_run(grid)) {
            pass.columns *= pass.rows;
            pass.rows = 1;
        }
        // SAFETY: as for this routine.
        unsafe {
            match (pass.round_trip.is_some(), pass.residual) {
                (false, None) => pass.storing::<V, false, NO_RESIDUAL>(),
                (false, Some((_, None))) => pass.storing::<V, false, FLOAT_RESIDUAL>(),
                (false, Some(_)) => pass.storing::<V, false, BYTE_RESIDUAL>(),
                (true, None) => pass.storing::<V, true, NO_RESIDUAL>(),
                (true, Some((_, None))) => pass.storing::<V, true, FLOAT_RESIDUAL>(),
                (true, Some(_)) => pass.storing::<V, true, BYTE_RESIDUAL>(),
            }
        }
    }
}

impl Pass {
    #[inline(always)]
    unsafe fn storing<V: Vector, const ROUNDS: bool, const RESIDUAL: u8>(&self) {
        // SAFETY: as for the routine.
        unsafe {
            match self.quantize {
                Some(_) => self.rows::<V, ROUNDS, RESIDUAL, true>(),
                None => self.rows::<V, ROUNDS, RESIDUAL, false>(),
            }
        }
    }

    #[inline(always)]
    unsafe fn rows<V: Vector, const ROUNDS: bool, const RESIDUAL: u8, const BYTES: bool>(&self) {
        let (there, back) = self.round_trip.unwrap_or_default();
        let (residual, residual_scheme) = self.residual.unwrap_or((Grid::UNUSED, None));
        let residual_scheme = residual_scheme.unwrap_or_default();
        let (low, high) = self.clamp.unwrap_or((f32::NEG_INFINITY, f32::INFINITY));
        let quantize = self.quantize.unwrap_or_default();
        let whole = self.columns - self.columns % V::LANES;
        let residual_bytes = residual.row_stride * if RESIDUAL == FLOAT_RESIDUAL { size_of::<f32>() } else { 1 };
        let output_bytes = self.to.row_stride * if BYTES { 1 } else { size_of::<f32>() };
        for row in 0..self.rows {
            let from = self.from.wrapping_add(row * self.stride);
            let extra = residual.first.wrapping_add(row * residual_bytes);
            let to = self.to.first.wrapping_add(row * output_bytes);
            macro_rules! vector {
                ($at:expr, $count:expr) => {{
                    let mut x = V::load(from.add($at));
                    if ROUNDS {
                        x = back.apply(there.apply(x));
                    }
                    if RESIDUAL == FLOAT_RESIDUAL {
                        x = x + V::load_up_to(extra.cast::<f32>().add($at), $count);
                    } else if RESIDUAL == BYTE_RESIDUAL {
                        x = x + residual_scheme.apply(V::load_u8_up_to(extra.add($at), $count));
                    }
                    if BYTES {
                        quantize.store(x, to.add($at), $count);
                    } else {
                        math::clamp(x, low, high).store_up_to(to.cast::<f32>().add($at), $count);
                    }
                }};
            }
            // SAFETY: only the scratch, whose rows have room for whole vectors, is read past `columns`.
            unsafe {
                let mut at = 0;
                while at + 4 * V::LANES <= whole {
                    unrolled!(next in [0 1 2 3] { vector!(at + next * V::LANES, V::LANES) });
                    at += 4 * V::LANES;
                }
                while at < whole {
                    vector!(at, V::LANES);
                    at += V::LANES;
                }
                if whole < self.columns {
                    vector!(whole, self.columns - whole);
                }
            }
        }
    }
}
