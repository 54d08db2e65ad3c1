//! A pointwise call that is computed in integers or in f64, and a loop on bools alone.

use std::sync::atomic::{AtomicBool, Ordering};

use depute_fusion::{Expression, Instruction};
use depute_ir::formula::{Binary, Formula, Step};
use depute_ir::{Buffer, DType, Error, Result, Sizes, TensorMut};

use super::passes::{self, Pass, Run};
use crate::kernels::movement::copy::Move;
use crate::kernels::walk::{BLOCK, Grid, Walk};
use crate::kernels::{CpuKernel, Machine, PlannedTensor, Task};

const REGISTER_BYTES: usize = BLOCK * size_of::<f64>() * 2;
const MOST_STEPS: usize = 64;

/// How a step gets its values.
enum Source {
    /// An operand, with its conversion if it needs one.
    Load(usize, Option<Pass>),
    /// A block that is filled with it.
    Number(Buffer),
    Computed(Pass, [usize; 3]),
}

/// Runs the steps on one block at a time, which stays in the cache.
pub struct TypedLoop {
    /// The last gives the result.
    steps: Vec<(Step, Source)>,
    /// The dtype in which they are computed.
    lanes: DType,
    to_result: Option<Pass>,
    walk: Walk,
}

impl TypedLoop {
    /// `values` are the formula's operands, broadcast, and then its result. `None` if there are no loops for it.
    pub fn of_formula(formula: &Formula, values: Vec<PlannedTensor>) -> Option<TypedLoop> {
        let is_conversion = formula.steps.len() == 1 && values[0].dtype == formula.compute;
        let has_lanes = is_conversion || !matches!(formula.compute, DType::F32 | DType::Bool);
        TypedLoop::new(formula.steps.clone(), formula.compute, values).filter(|_| has_lanes)
    }

    /// `None` unless all the values are bools, and so is each step between them.
    pub fn of_bools(expression: &Expression, values: &[PlannedTensor]) -> Option<TypedLoop> {
        use Binary::{Equal, Less, LessEqual, Max, Min, Mul, NotEqual};
        let as_bytes = |value: &PlannedTensor| {
            (value.dtype == DType::Bool).then(|| PlannedTensor { dtype: DType::U8, ..value.clone() })
        };
        let values: Vec<_> = values.iter().map(as_bytes).collect::<Option<_>>()?;
        let step = |instruction: &Instruction| match instruction {
            Instruction::Narrow(DType::Bool, x) => Some(Step::Binary(Min, *x, *x)),
            Instruction::Step(Step::Int(dim)) if *dim == 0 || *dim == 1 => Some(Step::Int(dim.clone())),
            Instruction::Step(
                step @ (Step::Operand(_)
                | Step::Float(0.0 | 1.0)
                | Step::Select(..)
                | Step::Binary(Min | Max | Mul | Equal | NotEqual | Less | LessEqual, ..)),
            ) => Some(step.clone()),
            _ => None,
        };
        let last = match expression.instructions[expression.result] {
            Instruction::Narrow(DType::Bool, x) => x,
            _ => expression.result,
        };
        let steps = expression.instructions[..=last].iter().map(step).collect::<Option<_>>()?;
        TypedLoop::new(steps, DType::U8, values)
    }

    fn new(steps: Vec<Step>, lanes: DType, values: Vec<PlannedTensor>) -> Option<TypedLoop> {
        let (result, operands) = values.split_last().filter(|_| steps.len() <= MOST_STEPS)?;
        let conversion =
            |from: DType, to: DType| if from == to { Some(None) } else { passes::conversion(from, to).map(Some) };
        let widest = values.iter().map(|value| value.dtype.size()).fold(lanes.size(), usize::max);
        let block = REGISTER_BYTES / widest;
        let filled = |fill: &dyn Fn(&mut TensorMut<'_>)| {
            let mut bytes = Buffer::zeroed(block.min(result.layout.numel()) * lanes.size()).ok()?;
            bytes
                .chunks_exact_mut(lanes.size())
                .for_each(|bytes| fill(&mut TensorMut { dtype: lanes, shape: &[], bytes }));
            Some(Source::Number(bytes))
        };
        let source = |step: &Step| match *step {
            Step::Operand(operand) => Some(Source::Load(operand, conversion(operands.get(operand)?.dtype, lanes)?)),
            Step::Float(number) => filled(&|cell| cell.set(0, number)),
            Step::Int(ref dim) => Sizes::new().eval(dim).ok().and_then(|number| filled(&|cell| cell.set(0, number))),
            Step::Unary(_, x) => Some(Source::Computed(passes::of_step(step, lanes)?, [x; 3])),
            Step::Binary(_, a, b) => Some(Source::Computed(passes::of_step(step, lanes)?, [a, b, b])),
            Step::Select(condition, a, b) => Some(Source::Computed(passes::of_step(step, lanes)?, [condition, a, b])),
            _ => None,
        };
        let steps = steps.into_iter().map(|step| source(&step).map(|source| (step, source))).collect::<Option<_>>()?;
        let to_result = conversion(lanes, result.dtype)?;
        let walk = Walk::new(values);
        Some(TypedLoop {
            steps,
            lanes,
            to_result,
            walk: if walk.has_dense_rows() { walk.with_blocks_of(block) } else { walk },
        })
    }

    /// False for a division by zero.
    /// # Safety
    /// The grids are a block of the walk, and the task has this kernel's scratch.
    unsafe fn run_block(&self, task: Task<'_>, grids: &[Grid], rows: usize, columns: usize) -> bool {
        let register = |index: usize| task.scratch.cast::<u8>().wrapping_add(index * REGISTER_BYTES);
        let dense =
            |first: *const u8, dtype| Grid { first: first.cast_mut(), dtype, row_stride: columns, column_stride: 1 };
        // SAFETY: a register has room for a block of any of the dtypes, and no step writes to one that it reads.
        let copy = |from: Grid, to: Grid| unsafe { task.instructions.run(&Move { from, to, rows, columns }) };
        let apply = |pass: Pass, step, sources, target| {
            // SAFETY: likewise, and each pass was chosen for its step and dtypes.
            unsafe { pass(&Run { instructions: task.instructions, step, sources, target, count: rows * columns }) }
        };
        let output = grids[grids.len() - 1];
        let spare = register(self.steps.len());
        let finished = if output.is_run(rows, columns) { output.first } else { spare };
        let mut values = [std::ptr::null(); MOST_STEPS];
        for (index, (step, source)) in self.steps.iter().enumerate() {
            let target =
                if index + 1 == self.steps.len() && self.to_result.is_none() { finished } else { register(index) };
            values[index] = target.cast_const();
            match source {
                Source::Number(block) => values[index] = block.as_ptr(),
                Source::Computed(pass, sources) => {
                    if !apply(*pass, step, sources.map(|source| values[source]), target) {
                        return false;
                    }
                }
                Source::Load(operand, conversion) => {
                    let mut from = grids[*operand];
                    if !from.is_run(rows, columns) {
                        let gathered = dense(
                            if conversion.is_some() { register(self.steps.len() + 1) } else { target },
                            from.dtype,
                        );
                        copy(std::mem::replace(&mut from, gathered), gathered);
                    }
                    match conversion {
                        Some(pass) => _ = apply(*pass, step, [from.first.cast_const(); 3], target),
                        None => values[index] = from.first,
                    }
                }
            }
        }
        let (last, mut result) = (&self.steps[self.steps.len() - 1].0, dense(values[self.steps.len() - 1], self.lanes));
        if let Some(pass) = self.to_result {
            apply(pass, last, [result.first.cast_const(); 3], finished);
            result = dense(finished, output.dtype);
        }
        if result.first != output.first {
            copy(result, output);
        }
        true
    }
}

impl CpuKernel for TypedLoop {
    fn scratch(&self) -> usize {
        (self.steps.len() + 2) * REGISTER_BYTES / size_of::<f32>()
    }

    unsafe fn run(&mut self, machine: &Machine<'_>) -> Result<()> {
        let divided_by_zero = AtomicBool::new(false);
        machine.for_ranges(self.walk.block_count(), BLOCK, |task, blocks| {
            self.walk.visit(task.memory, blocks, |grids, rows, columns| {
                // SAFETY: the walk gives blocks that lie in the values, and the scratch is as large as was asked for.
                if !unsafe { self.run_block(task, grids, rows, columns) } {
                    divided_by_zero.store(true, Ordering::Relaxed);
                }
            });
        });
        if divided_by_zero.into_inner() { Err(Error::Invalid("integer division by zero".into())) } else { Ok(()) }
    }
}
