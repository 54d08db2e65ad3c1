//! Runs a fused loop's expression on one block, an instruction at a time. The block stays in the first-level cache,
//! and the cost of interpreting is spread over it.

use depute_fusion::{Expression, Instruction};
use depute_ir::formula::{Binary, Step, Unary};
use depute_ir::{DType, Error, Result, Sizes, TensorMut, TensorRef};

use super::copy::Move;
use super::walk::{BLOCK, Grid};
use crate::simd::{Routine, Vector, math};

/// An expression for known sizes.
pub struct Code {
    pub(super) operations: Vec<Operation>,
    pub(super) result: usize,
}

#[derive(Clone, Copy)]
pub(super) enum Operation {
    Load(usize),
    /// The number in every lane of the widest vector.
    Number([f32; 16]),
    Unary(Unary, usize),
    Binary(Binary, usize, usize),
    Select(usize, usize, usize),
    Narrow(DType, usize),
}

/// Where an operation's values are. The position is masked, so that a number reads the same lanes throughout.
#[derive(Clone, Copy)]
struct Source {
    first: *const f32,
    mask: usize,
}

impl Code {
    /// `operands` is the number of grids that it will be given.
    pub fn new(expression: &Expression, operands: usize, sizes: &Sizes) -> Result<Code> {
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
        Ok(Code {
            operations: expression.instructions.iter().map(operation).collect::<Result<_>>()?,
            result: expression.result,
        })
    }

    /// The floats that a run needs: a register for each operation, and the table of sources.
    pub fn scratch(&self) -> usize {
        self.operations.len() * (BLOCK + size_of::<Source>() / size_of::<f32>())
    }

    pub(super) fn number(&self, operation: usize) -> Option<f32> {
        if let Operation::Number(lanes) = self.operations[operation] { Some(lanes[0]) } else { None }
    }
}

/// Every grid holds `rows` by `columns` elements, at most [`BLOCK`], and `scratch` holds [`Code::scratch`] floats. The
/// output may be one of the operands, and otherwise overlaps none.
pub struct Evaluate<'a> {
    pub code: &'a Code,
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

impl Routine for Evaluate<'_> {
    #[inline(always)]
    unsafe fn run<V: Vector>(&self) {
        let Evaluate { code, operands, output, rows, columns, scratch } = *self;
        let (count, writes_directly) = (rows * columns, output.dtype == DType::F32 && output.is_run(rows, columns));
        // SAFETY: a register holds a block, an operation refers only to earlier ones, and those have set their sources.
        unsafe {
            let sources = scratch.add(code.operations.len() * BLOCK).cast::<Source>();
            for (index, operation) in code.operations[..=code.result].iter().enumerate() {
                let target = if index == code.result && writes_directly {
                    output.first.cast()
                } else {
                    scratch.add(index * BLOCK)
                };
                let mut source = Source { first: target, mask: usize::MAX };
                match operation {
                    Operation::Number(lanes) => source = Source { first: lanes.as_ptr(), mask: 0 },
                    Operation::Load(operand) => {
                        source.first = self.load::<V>(operands[*operand], scratch.add(index * BLOCK))
                    }
                    Operation::Unary(function, x) => unary::<V>(*function, *sources.add(*x), target, count),
                    Operation::Binary(function, a, b) => {
                        binary::<V>(*function, *sources.add(*a), *sources.add(*b), target, count)
                    }
                    Operation::Narrow(dtype, x) => narrow::<V>(*dtype, *sources.add(*x), target, count),
                    Operation::Select(condition, a, b) => {
                        let (condition, a, b) = (*sources.add(*condition), *sources.add(*a), *sources.add(*b));
                        each_vector!(target[..count], [condition, a, b] => condition.if_equal(V::splat(0.0), b, a));
                    }
                }
                *sources.add(index) = source;
            }
            self.store::<V>(*sources.add(code.result));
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

    /// The operand as a run of floats: itself if it is one, and otherwise a copy in `register`.
    #[inline(always)]
    unsafe fn load<V: Vector>(&self, from: Grid, register: *mut f32) -> *const f32 {
        let (rows, columns) = (self.rows, self.columns);
        // SAFETY: the grid and the register both hold the block.
        unsafe {
            match from.dtype {
                DType::F32 if from.is_run(rows, columns) => return from.first.cast(),
                DType::F32 => Move { from, to: self.register(register, usize::MAX), rows, columns }.run::<V>(),
                _ => (0..rows).for_each(
                    #[inline(always)]
                    |row| widen::<V>(from.from(row, 0), register.add(row * columns), columns),
                ),
            }
        }
        register
    }

    #[inline(always)]
    unsafe fn store<V: Vector>(&self, result: Source) {
        let Evaluate { output, rows, columns, .. } = *self;
        // SAFETY: the result and the output both hold the block.
        unsafe {
            if output.dtype != DType::F32 {
                for row in 0..rows {
                    let first = result.first.add((row * columns) & result.mask);
                    convert(Source { first, ..result }, output.from(row, 0), columns);
                }
            } else if result.first != output.first.cast_const().cast() {
                Move { from: self.register(result.first, result.mask), to: output, rows, columns }.run::<V>();
            }
        }
    }
}

/// The bytes from a row's first element to its last.
fn extent(row: Grid, count: usize) -> usize {
    ((count - 1) * row.column_stride + 1) * row.dtype.size()
}

/// # Safety
/// The row holds `count` elements, at least one, and `to` has room for as many.
#[inline(always)]
pub unsafe fn widen<V: Vector>(row: Grid, to: *mut f32, count: usize) {
    let is_half = matches!(row.dtype, DType::F16 | DType::BF16);
    let whole = if is_half && row.column_stride == 1 { count - count % V::LANES } else { 0 };
    // SAFETY: no position reaches `count`.
    unsafe {
        for at in (0..whole).step_by(V::LANES) {
            let from = row.first.cast::<u16>().add(at);
            if row.dtype == DType::F16 { V::load_f16(from) } else { V::load_bf16(from) }.store(to.add(at));
        }
        let from = TensorRef {
            dtype: row.dtype,
            shape: &[],
            bytes: std::slice::from_raw_parts(row.first, extent(row, count)),
        };
        (whole..count).for_each(|at| *to.add(at) = from.get::<f64>(at * row.column_stride) as f32);
    }
}

unsafe fn convert(from: Source, row: Grid, count: usize) {
    // SAFETY: the caller says that both hold `count` elements.
    unsafe {
        for at in 0..count {
            let bytes = std::slice::from_raw_parts_mut(row.from(0, at).first, row.dtype.size());
            TensorMut { dtype: row.dtype, shape: &[], bytes }.set(0, f64::from(*from.first.add(at & from.mask)));
        }
    }
}

#[inline(always)]
unsafe fn narrow<V: Vector>(dtype: DType, x: Source, target: *mut f32, count: usize) {
    // SAFETY: the source and the target hold `count` values.
    unsafe {
        match dtype {
            DType::Bool => {
                each_vector!(target[..count], [x] => x.if_equal(V::splat(0.0), V::splat(0.0), V::splat(1.0)))
            }
            DType::BF16 => {
                (0..count).for_each(|at| *target.add(at) = half::bf16::from_f32(*x.first.add(at & x.mask)).to_f32())
            }
            _ => (0..count).for_each(|at| *target.add(at) = half::f16::from_f32(*x.first.add(at & x.mask)).to_f32()),
        }
    }
}

#[inline(always)]
unsafe fn unary<V: Vector>(function: Unary, x: Source, target: *mut f32, count: usize) {
    // SAFETY: the source and the target hold `count` values.
    unsafe {
        match function {
            Unary::Neg => each_vector!(target[..count], [x] => x * V::splat(-1.0)),
            Unary::Abs => each_vector!(target[..count], [x] => x.abs()),
            Unary::Floor => each_vector!(target[..count], [x] => x.floor()),
            Unary::Sqrt => each_vector!(target[..count], [x] => x.sqrt()),
            Unary::Exp => each_vector!(target[..count], [x] => math::exp(x)),
            Unary::Sigmoid => each_vector!(target[..count], [x] => math::sigmoid(x)),
            Unary::Tanh => each_vector!(target[..count], [x] => math::tanh(x)),
            Unary::Erf => each_vector!(target[..count], [x] => math::erf(x)),
            _ => {
                (0..count).for_each(|at| *target.add(at) = function.apply(f64::from(*x.first.add(at & x.mask))) as f32)
            }
        }
    }
}

#[inline(always)]
unsafe fn binary<V: Vector>(function: Binary, a: Source, b: Source, target: *mut f32, count: usize) {
    let (yes, no) = (V::splat(1.0), V::splat(0.0));
    // SAFETY: the sources and the target hold `count` values.
    unsafe {
        match function {
            Binary::Add => each_vector!(target[..count], [a, b] => a + b),
            Binary::Sub => each_vector!(target[..count], [a, b] => a - b),
            Binary::Mul => each_vector!(target[..count], [a, b] => a * b),
            Binary::Div => each_vector!(target[..count], [a, b] => a / b),
            Binary::Min => each_vector!(target[..count], [a, b] => b.if_equal(b, b.min(a), b)),
            Binary::Max => each_vector!(target[..count], [a, b] => b.if_equal(b, b.max(a), b)),
            Binary::Equal => each_vector!(target[..count], [a, b] => a.if_equal(b, yes, no)),
            Binary::NotEqual => each_vector!(target[..count], [a, b] => a.if_equal(b, no, yes)),
            Binary::Less => each_vector!(target[..count], [a, b] => a.if_less(b, yes, no)),
            Binary::LessEqual => each_vector!(target[..count], [a, b] => a.if_less_equal(b, yes, no)),
            _ => (0..count).for_each(|at| {
                *target.add(at) =
                    function.apply(f64::from(*a.first.add(at & a.mask)), f64::from(*b.first.add(at & b.mask))) as f32;
            }),
        }
    }
}
