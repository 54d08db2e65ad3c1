//! Applies an epilogue to a block of floats in scratch, and stores the result in its own dtype.

use std::ops::Range;

use depute_ir::DType;
use depute_ir::formula::Binary;

use super::last_pass::{BytePass, LastPass};
use crate::kernels::elementwise::activation::{Activate, Activation};
use crate::kernels::elementwise::code::Operation;
use crate::kernels::elementwise::epilogue::evaluate_block;
use crate::kernels::elementwise::quantize::{Dequantize, Quantize};
use crate::kernels::walk::Grid;
use crate::kernels::{Buffers, ExtremesLog, LoopCode, PlannedTensor, Task};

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
    /// With it the result is u8, and otherwise f32.
    quantize: Option<Quantize>,
}

impl Stages {
    fn of(code: &LoopCode, extras: &[PlannedTensor], result: DType) -> Option<Stages> {
        let operations = &code.operations;
        let mut stages = Stages::default();
        let mut current = *operations.last()?;
        if let (Operation::Quantize(quantize, x), true) = (current, result == DType::U8) {
            stages.quantize = Some(Some(quantize).filter(|own| (0.0..=255.0).contains(&own.zero_point))?);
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

    /// All of them but an activation that is no clamp.
    fn pass(&self, memory: Buffers<'_>, block: &FloatBlock, to: Grid) -> LastPass {
        let corner = |matrix: &PlannedTensor| memory.grid(matrix).from(block.rows.start, block.columns.start);
        LastPass {
            from: block.values,
            stride: block.stride,
            rows: block.rows.len(),
            columns: block.columns.len(),
            round_trip: self.round_trip,
            residual: self.residual.as_ref().map(|(matrix, scheme)| (corner(matrix), *scheme)),
            clamp: if let Some(Activation::Clamp { low, high }) = self.activation { Some((low, high)) } else { None },
            quantize: self.quantize,
            to,
        }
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

    /// What [`finish`](Self::finish) would do to a block, if that can be done to each row while it is in registers.
    pub fn byte_pass(&self, memory: Buffers<'_>, block: &FloatBlock) -> Option<BytePass> {
        let Form::Staged(stages) = &self.form else { return None };
        let output = memory.grid(&self.output).from(block.rows.start, block.columns.start);
        let only_clamps = matches!(stages.activation, None | Some(Activation::Clamp { .. }));
        BytePass::of(stages.pass(memory, block, output)).filter(|_| only_clamps)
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
        let mut pass = stages.pass(task.memory, block, output);
        // SAFETY: the block lies in the scratch, the residual and the output.
        unsafe {
            match stages.activation {
                None | Some(Activation::Clamp { .. }) => {}
                Some(activation) => {
                    if pass.round_trip.is_some() || pass.residual.is_some() {
                        task.instructions.run(&LastPass { quantize: None, to: floats, ..pass });
                        pass = LastPass { round_trip: None, residual: None, ..pass };
                    }
                    let LastPass { rows, columns, .. } = pass;
                    task.instructions.run(&Activate { activation, from: values, to: values, stride, rows, columns });
                }
            }
            task.instructions.run(&pass);
        }
    }
}
