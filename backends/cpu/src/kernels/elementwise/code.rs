//! Runs a fused loop's expression on one block, an instruction at a time. The block stays in the first-level cache,
//! and the cost of interpreting is spread over it.

use depute_fusion::{Expression, Instruction};
use depute_ir::formula::{Binary, Step, Unary};
use depute_ir::{DType, Error, Result, Sizes};

use super::activation::{Activate, Activation};
use super::convert::{narrow, rounded, widen, wrapped};
use super::quantize::{Dequantize, Quantize};
use super::rare::{RareBinary, RareUnary};
use super::{idioms, quantize};
use crate::kernels::PlannedTensor;
use crate::kernels::movement::copy::Move;
use crate::kernels::walk::{BLOCK, Grid};
use crate::options::Arithmetic;
use crate::simd::{Routine, Vector, math};

/// An expression for known sizes.
pub struct LoopCode {
    /// The last gives the result.
    pub(in crate::kernels) operations: Vec<Operation>,
}

#[derive(Clone, Copy)]
pub(in crate::kernels) enum Operation {
    Load(usize),
    /// The number in every lane of the widest vector.
    Number([f32; 16]),
    Unary(Unary, usize),
    Binary(Binary, usize, usize),
    Select(usize, usize, usize),
    /// A comparison of the first two, which selects between the last two.
    SelectIf(Comparison, [usize; 4]),
    Narrow(DType, usize),
    Activate(Activation, usize),
    Quantize(Quantize, usize),
    Dequantize(Dequantize, usize),
}

#[derive(Clone, Copy)]
pub(in crate::kernels) enum Comparison {
    Equal,
    Less,
    LessEqual,
}

impl Operation {
    fn for_each_source(&mut self, mut visit: impl FnMut(&mut usize)) {
        match self {
            Operation::Load(_) | Operation::Number(_) => {}
            Operation::Unary(_, x) | Operation::Narrow(_, x) | Operation::Activate(_, x) => visit(x),
            Operation::Quantize(_, x) | Operation::Dequantize(_, x) => visit(x),
            Operation::Binary(_, a, b) => [a, b].into_iter().for_each(visit),
            Operation::Select(condition, a, b) => [condition, a, b].into_iter().for_each(visit),
            Operation::SelectIf(_, sources) => sources.iter_mut().for_each(visit),
        }
    }
}

/// Has each select do its own comparison, which saves a pass over the block.
fn merge_comparisons(operations: &mut [Operation]) {
    for index in 0..operations.len() {
        let Operation::Select(condition, then, otherwise) = operations[index] else { continue };
        let Operation::Binary(function, a, b) = operations[condition] else { continue };
        operations[index] = match function {
            Binary::Equal => Operation::SelectIf(Comparison::Equal, [a, b, then, otherwise]),
            Binary::NotEqual => Operation::SelectIf(Comparison::Equal, [a, b, otherwise, then]),
            Binary::Less => Operation::SelectIf(Comparison::Less, [a, b, then, otherwise]),
            Binary::LessEqual => Operation::SelectIf(Comparison::LessEqual, [a, b, then, otherwise]),
            _ => continue,
        };
    }
}

/// The operations that the last one needs, renumbered.
fn without_unused(mut operations: Vec<Operation>) -> Vec<Operation> {
    let mut is_used = vec![false; operations.len()];
    is_used[operations.len() - 1] = true;
    for (index, operation) in operations.iter_mut().enumerate().rev() {
        if is_used[index] {
            operation.for_each_source(|source| is_used[*source] = true);
        }
    }
    let mut kept = Vec::new();
    let mut positions = Vec::new();
    for (mut operation, is_used) in operations.into_iter().zip(is_used) {
        operation.for_each_source(|source| *source = positions[*source]);
        positions.push(kept.len());
        kept.extend(is_used.then_some(operation));
    }
    kept
}

/// Where an operation's values are. The position is masked, so that a number reads the same lanes throughout.
#[derive(Clone, Copy)]
pub(super) struct Register {
    pub first: *const f32,
    pub mask: usize,
}

impl LoopCode {
    /// `operands` is the number of grids that it will be given.
    pub fn new(expression: &Expression, operands: usize, sizes: &Sizes, arithmetic: Arithmetic) -> Result<LoopCode> {
        let operation = |instruction: &Instruction| match *instruction {
            Instruction::Step(Step::Operand(operand)) if operand < operands => Ok(Operation::Load(operand)),
            Instruction::Step(Step::Float(value)) => Ok(Operation::Number([value as f32; 16])),
            Instruction::Step(Step::Int(ref dim)) => Ok(Operation::Number([sizes.eval(dim)? as f32; 16])),
            Instruction::Step(Step::Unary(function, x)) => Ok(Operation::Unary(function, x)),
            Instruction::Step(Step::Binary(function, a, b)) => Ok(Operation::Binary(function, a, b)),
            Instruction::Step(Step::Select(condition, a, b)) => Ok(Operation::Select(condition, a, b)),
            Instruction::Narrow(dtype, x) => Ok(Operation::Narrow(dtype, x)),
            _ => Err(Error::Invalid("a fused loop is malformed".into())),
        };
        let mut operations =
            expression.instructions[..=expression.result].iter().map(operation).collect::<Result<Vec<_>>>()?;
        quantize::recognize(&mut operations);
        idioms::recognize(&mut operations, arithmetic);
        quantize::merge(&mut operations);
        merge_comparisons(&mut operations);
        Ok(LoopCode { operations: without_unused(operations) })
    }

    /// Leaves out a last rounding that storing the result as `dtype` does anyway.
    pub(super) fn stored_as(mut self, dtype: DType) -> LoopCode {
        let count = self.operations.len();
        self.operations.pop_if(
            |last| matches!(*last, Operation::Narrow(own, x) if own == dtype && !dtype.is_8_bit() && x + 2 == count),
        );
        self
    }

    /// Gives its one operand, which a loop then stores in another float dtype.
    pub fn conversion() -> LoopCode {
        LoopCode { operations: vec![Operation::Load(0)] }
    }

    /// Whether it goes straight from runs of its operands to a run of its output, and so takes blocks of any length.
    pub(super) fn needs_no_register(&self, operands: &[PlannedTensor], output: DType) -> bool {
        let reads_f32 = operands.iter().all(|operand| operand.dtype == DType::F32);
        let only_fetches = |operation: &Operation| matches!(operation, Operation::Load(_) | Operation::Number(_));
        match &self.operations[..] {
            [Operation::Load(_)] => reads_f32 || output == DType::F32,
            [] | [.., Operation::Number(_)] => false,
            [.., Operation::Binary(function, ..)] if RareBinary::copies_a_block(*function) => false,
            [earlier @ .., _] => reads_f32 && output == DType::F32 && earlier.iter().all(only_fetches),
        }
    }

    /// The floats that a run needs: a register for each operation, and the table of sources.
    pub fn scratch(&self) -> usize {
        self.operations.len() * (BLOCK + size_of::<Register>() / size_of::<f32>())
    }
}

/// Every grid holds `rows` by `columns` elements, at most [`BLOCK`] unless the code needs no register, and `scratch`
/// holds [`LoopCode::scratch`] floats. The output may be one of the operands, and otherwise overlaps none.
pub struct Evaluate<'a> {
    pub code: &'a LoopCode,
    pub operands: &'a [Grid],
    pub output: Grid,
    pub rows: usize,
    pub columns: usize,
    pub scratch: *mut f32,
}

/// Stores the expression for each vector of `$count` values, with the named sources loaded.
macro_rules! each_vector {
    ($target:ident[..$count:ident], [$($source:ident),+] => $value:expr) => {{
        let whole = $count - $count % V::LANES;
        let mut at = 0;
        while at < whole {
            $(let $source = V::load($source.first.add(at & $source.mask));)+
            V::store($value, $target.add(at));
            at += V::LANES;
        }
        if whole < $count {
            $(let $source = V::load_first($source.first.add(whole & $source.mask), $count - whole);)+
            V::store_first($value, $target.add(whole), $count - whole);
        }
    }};
}
pub(super) use each_vector;

/// The same, unrolled, for an expression that costs less than a turn of the loop.
macro_rules! each_cheap_vector {
    ($target:ident[..$count:ident], [$($source:ident),+] => $value:expr) => {{
        let mut target = $target;
        let mut rest = $count;
        $(let mut $source = $source;)+
        while rest >= 4 * V::LANES {
            unrolled!(turn in [0 1 2 3] {
                $(let $source = V::load($source.first.add(turn * (V::LANES & $source.mask)));)+
                V::store($value, target.add(turn * V::LANES));
            });
            $($source.first = $source.first.add((4 * V::LANES) & $source.mask);)+
            target = target.add(4 * V::LANES);
            rest -= 4 * V::LANES;
        }
        each_vector!(target[..rest], [$($source),+] => $value)
    }};
}

impl Routine for Evaluate<'_> {
    #[inline(always)]
    unsafe fn run<V: Vector>(&self) {
        let Evaluate { code, operands, output, rows, columns, scratch } = *self;
        let count = rows * columns;
        let writes_directly = output.dtype == DType::F32 && output.is_run(rows, columns);
        // SAFETY: a register holds a block, an operation refers only to earlier ones, and those have set their sources.
        unsafe {
            let sources = scratch.add(code.operations.len() * BLOCK).cast::<Register>();
            for (index, operation) in code.operations.iter().enumerate() {
                let target = if index + 1 == code.operations.len() && writes_directly {
                    output.first.cast()
                } else {
                    scratch.add(index * BLOCK)
                };
                let mut source = Register { first: target, mask: usize::MAX };
                match operation {
                    Operation::Number(lanes) => source = Register { first: lanes.as_ptr(), mask: 0 },
                    Operation::Load(operand) => source = self.load::<V>(operands[*operand], target),
                    Operation::Unary(function, x) => unary::<V>(*function, *sources.add(*x), target, count),
                    Operation::Binary(function, a, b) => {
                        binary::<V>(*function, *sources.add(*a), *sources.add(*b), target, count)
                    }
                    Operation::Narrow(dtype, x) => {
                        let x = *sources.add(*x);
                        match dtype {
                            DType::Bool => each_vector!(target[..count], [x] => rounded(x, DType::Bool)),
                            DType::F16 => each_vector!(target[..count], [x] => rounded(x, DType::F16)),
                            DType::BF16 => each_vector!(target[..count], [x] => rounded(x, DType::BF16)),
                            dtype if x.mask == 0 => {
                                (0..count).for_each(|at| *target.add(at) = wrapped(*x.first, *dtype))
                            }
                            DType::U8 => {
                                (0..count).for_each(|at| *target.add(at) = wrapped(*x.first.add(at), DType::U8))
                            }
                            _ => (0..count).for_each(|at| *target.add(at) = wrapped(*x.first.add(at), DType::I8)),
                        }
                    }
                    Operation::Quantize(quantize, x) => {
                        let quantize = *quantize;
                        let x = *sources.add(*x);
                        let ends_in_bytes = index + 1 == code.operations.len() && output.dtype.is_8_bit();
                        if ends_in_bytes && x.mask != 0 && output.is_run(rows, columns) {
                            return quantize.store_run::<V>(x.first, output.first, count);
                        }
                        each_vector!(target[..count], [x] => quantize.apply(x));
                    }
                    Operation::Dequantize(dequantize, x) => {
                        let dequantize = *dequantize;
                        let x = *sources.add(*x);
                        each_vector!(target[..count], [x] => dequantize.apply(x));
                    }
                    Operation::Activate(activation, x) => {
                        let activation = *activation;
                        let x = *sources.add(*x);
                        let mut from = x.first;
                        if x.mask == 0 {
                            each_vector!(target[..count], [x] => x);
                            from = target;
                        }
                        V::call(&Activate { activation, from, to: target, stride: count, rows: 1, columns: count })
                    }
                    Operation::Select(condition, a, b) => {
                        let condition = *sources.add(*condition);
                        let a = *sources.add(*a);
                        let b = *sources.add(*b);
                        each_cheap_vector!(target[..count], [condition, a, b] => {
                            condition.if_equal(V::splat(0.0), b, a)
                        });
                    }
                    Operation::SelectIf(comparison, positions) => {
                        select_if::<V>(*comparison, positions.map(|position| *sources.add(position)), target, count)
                    }
                }
                *sources.add(index) = source;
            }
            self.store::<V>(*sources.add(code.operations.len() - 1));
        }
    }
}

impl Evaluate<'_> {
    fn register(&self, first: *const f32, mask: usize) -> Grid {
        Grid {
            first: first.cast_mut().cast(),
            dtype: DType::F32,
            row_stride: self.columns & mask,
            column_stride: 1 & mask,
        }
    }

    /// The operand as a run of floats: itself if it is one, and otherwise a copy in `register`. If it has one value in
    /// the whole block, a single vector of that is enough.
    #[inline(always)]
    unsafe fn load<V: Vector>(&self, from: Grid, register: *mut f32) -> Register {
        let rows = self.rows;
        let columns = self.columns;
        // SAFETY: the grid and the register both hold the block.
        unsafe {
            match from.dtype {
                DType::F32 if from.is_run(rows, columns) => {
                    return Register { first: from.first.cast(), mask: usize::MAX };
                }
                // A loop that only loads may have the output itself for its register, and must fill it.
                DType::F32 if from.is_uniform(rows) && self.code.operations.len() > 1 => {
                    V::splat(*from.first.cast()).store(register);
                    return Register { first: register, mask: 0 };
                }
                DType::F32 => V::call(&Move { from, to: self.register(register, usize::MAX), rows, columns }),
                _ => {
                    let (rows, columns) =
                        if from.is_run(rows, columns) { (1, rows * columns) } else { (rows, columns) };
                    let from = if columns == self.columns { from } else { Grid { column_stride: 1, ..from } };
                    for row in 0..rows {
                        widen::<V>(from.from(row, 0), register.add(row * columns), columns);
                    }
                }
            }
        }
        Register { first: register, mask: usize::MAX }
    }

    #[inline(always)]
    unsafe fn store<V: Vector>(&self, result: Register) {
        let Evaluate { output, rows, columns, .. } = *self;
        // SAFETY: the result and the output both hold the block.
        unsafe {
            if output.dtype != DType::F32 && result.mask != 0 && output.is_run(rows, columns) {
                narrow::<V>(result.first, Grid { column_stride: 1, ..output }, rows * columns);
            } else if output.dtype != DType::F32 {
                let columns = if result.mask == 0 { 1 } else { columns };
                for (row, column) in
                    (0..rows).flat_map(|row| (0..self.columns).step_by(columns).map(move |at| (row, at)))
                {
                    narrow::<V>(result.first.add((row * columns) & result.mask), output.from(row, column), columns);
                }
            } else if result.first != output.first.cast_const().cast() {
                V::call(&Move { from: self.register(result.first, result.mask), to: output, rows, columns });
            }
        }
    }
}

/// Whether every value is a number in `low..=high`.
#[inline(always)]
pub(super) unsafe fn lies_in<V: Vector>(x: Register, count: usize, low: f32, high: f32) -> bool {
    let mut outside = V::splat(0.0);
    let whole = count - count % V::LANES;
    // SAFETY: the source holds `count` values.
    unsafe {
        for at in (0..whole).step_by(V::LANES) {
            let value = V::load(x.first.add(at & x.mask));
            outside = outside + math::clamp(value, low, high).if_equal(value, V::splat(0.0), V::splat(1.0));
        }
        outside.sum() == 0.0 && (whole..count).all(|at| (low..=high).contains(&*x.first.add(at & x.mask)))
    }
}

#[inline(always)]
unsafe fn unary<V: Vector>(function: Unary, x: Register, target: *mut f32, count: usize) {
    // SAFETY: the source and the target hold `count` values.
    unsafe {
        match function {
            Unary::Neg => each_cheap_vector!(target[..count], [x] => x * V::splat(-1.0)),
            Unary::Abs => each_cheap_vector!(target[..count], [x] => x.abs()),
            Unary::Floor => each_vector!(target[..count], [x] => x.floor()),
            Unary::Round => each_vector!(target[..count], [x] => x.round()),
            Unary::Ceil => each_vector!(target[..count], [x] => (x * V::splat(-1.0)).floor() * V::splat(-1.0)),
            Unary::Log => each_vector!(target[..count], [x] => math::log(x)),
            Unary::Log2 => each_vector!(target[..count], [x] => math::log2(x)),
            Unary::Log1p => each_vector!(target[..count], [x] => math::log1p(x)),
            Unary::Expm1 => each_vector!(target[..count], [x] => math::expm1(x)),
            Unary::Sin | Unary::Cos if lies_in::<V>(x, count, -math::LARGEST_ANGLE, math::LARGEST_ANGLE) => {
                let quarters = if function == Unary::Cos { 1.0 } else { 0.0 };
                each_vector!(target[..count], [x] => math::sin_after(quarters, x))
            }
            Unary::Sqrt => each_vector!(target[..count], [x] => x.sqrt()),
            Unary::Exp => each_vector!(target[..count], [x] => math::exp(x)),
            Unary::Sigmoid => each_vector!(target[..count], [x] => math::sigmoid(x)),
            Unary::Tanh => each_vector!(target[..count], [x] => math::tanh(x)),
            Unary::Erf => each_vector!(target[..count], [x] => math::erf(x)),
            _ => V::call(&RareUnary { function, x, target, count }),
        }
    }
}

#[inline(always)]
unsafe fn binary<V: Vector>(function: Binary, a: Register, b: Register, target: *mut f32, count: usize) {
    let yes = V::splat(1.0);
    let no = V::splat(0.0);
    // SAFETY: the sources and the target hold `count` values.
    unsafe {
        match function {
            Binary::Add => each_cheap_vector!(target[..count], [a, b] => a + b),
            Binary::Sub => each_cheap_vector!(target[..count], [a, b] => a - b),
            Binary::Mul => each_cheap_vector!(target[..count], [a, b] => a * b),
            Binary::Div => each_vector!(target[..count], [a, b] => a / b),
            Binary::Min => each_cheap_vector!(target[..count], [a, b] => b.if_equal(b, b.min(a), b)),
            Binary::Max => each_cheap_vector!(target[..count], [a, b] => b.if_equal(b, b.max(a), b)),
            Binary::Equal => each_cheap_vector!(target[..count], [a, b] => a.if_equal(b, yes, no)),
            Binary::NotEqual => each_cheap_vector!(target[..count], [a, b] => a.if_equal(b, no, yes)),
            Binary::Less => each_cheap_vector!(target[..count], [a, b] => a.if_less(b, yes, no)),
            Binary::LessEqual => each_cheap_vector!(target[..count], [a, b] => a.if_less_equal(b, yes, no)),
            _ => V::call(&RareBinary { function, a, b, target, count }),
        }
    }
}

#[inline(always)]
unsafe fn select_if<V: Vector>(comparison: Comparison, sources: [Register; 4], target: *mut f32, count: usize) {
    let [a, b, then, otherwise] = sources;
    // SAFETY: the sources and the target hold `count` values.
    unsafe {
        match comparison {
            Comparison::Equal => {
                each_vector!(target[..count], [a, b, then, otherwise] => a.if_equal(b, then, otherwise))
            }
            Comparison::Less => {
                each_vector!(target[..count], [a, b, then, otherwise] => a.if_less(b, then, otherwise))
            }
            Comparison::LessEqual => {
                each_vector!(target[..count], [a, b, then, otherwise] => a.if_less_equal(b, then, otherwise))
            }
        }
    }
}
