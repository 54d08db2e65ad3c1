//! Ops with a shape rule and a reference kernel. The kernels are plainly right for every dtype. Those that vectors
//! would not speed up are fast as well, and the CPU backend has none of its own for them.

/// Instantiates a kernel for `f64` or for `i64`, whichever holds the dtype.
macro_rules! by_class {
    ($dtype:expr, $function:ident($($arg:expr),*)) => {
        if $dtype.is_float() { $function::<f64>($($arg),*) } else { $function::<i64>($($arg),*) }
    };
}

mod assemble;
mod bitcast;
mod boxes;
mod convolution;
mod factorize;
mod fourier;
mod gather;
mod grid_sample;
mod grouped;
mod histogram;
mod index;
mod matmul;
mod order;
mod pool;
mod recurrence;
mod reduce;
mod sizes;
mod window;

pub use convolution::Convolution;
pub use grouped::group_end;
pub use index::Indexing;
pub use recurrence::Cell;
pub use window::Window;

use super::table::Table;
use super::{Args, Kernel};
use crate::error::invalid;
use crate::{Result, Strided, TensorMut, TensorRef, Val};

pub(super) fn register(table: &mut Table) {
    assemble::register(table);
    bitcast::register(table);
    boxes::register(table);
    convolution::register(table);
    factorize::register(table);
    fourier::register(table);
    gather::register(table);
    grid_sample::register(table);
    grouped::register(table);
    histogram::register(table);
    index::register(table);
    matmul::register(table);
    order::register(table);
    pool::register(table);
    recurrence::register(table);
    reduce::register(table);
    sizes::register(table);
}

fn kernel(run: impl FnMut(&[TensorRef<'_>], &mut [TensorMut<'_>]) -> Result<()> + Send + 'static) -> Result<Kernel> {
    Ok(Box::new(run))
}

fn like_self(args: &Args<'_>) -> Result<Val> {
    Ok(args.tensor("self")?.clone().into())
}

/// An index as a position in a dim of `size`. Negative ones count from the end if `wraps`.
#[inline(always)]
fn checked_index(index: i64, size: usize, wraps: bool) -> Result<usize> {
    let position = if wraps && index < 0 { index.saturating_add(size as i64) } else { index };
    let inside = usize::try_from(position).ok().filter(|position| *position < size);
    inside.ok_or_else(move || out_of_range(index, size))
}

#[cold]
fn out_of_range(index: i64, size: usize) -> crate::Error {
    invalid!("index {index} is out of range for a dim of size {size}")
}

/// Where each row of a layout starts, and the length and stride that they all have.
fn rows_of(mut layout: Strided) -> (Strided, usize, usize) {
    let length = layout.shape.pop().unwrap_or(1);
    let stride = layout.strides.pop().unwrap_or(0);
    (layout, length, stride)
}

/// The elements of an integer tensor, which are copied to `spare` unless they are i64.
fn as_i64<'a>(tensor: TensorRef<'a>, spare: &'a mut Vec<i64>) -> &'a [i64] {
    if tensor.dtype == crate::DType::I64 {
        return tensor.as_slice();
    }
    spare.clear();
    spare.extend((0..tensor.numel()).map(|at| tensor.get::<i64>(at)));
    spare
}

/// The one-dimensional slices of a tensor along one dim.
struct Lanes {
    starts: Strided,
    length: usize,
    step: usize,
}

impl Lanes {
    fn new(shape: &[usize], axis: usize) -> Lanes {
        let mut starts = Strided::contiguous(if shape.is_empty() { &[1] } else { shape });
        let length = std::mem::replace(&mut starts.shape[axis], 1);
        Lanes { step: starts.strides[axis], starts, length }
    }

    /// The lanes of `self` along `dim`.
    fn of(args: &Args<'_>) -> Result<Lanes> {
        let shape = args.shape("self")?;
        Ok(Lanes::new(&shape, args.axis("dim", shape.len())?))
    }

    fn lane(&self, start: usize) -> impl Iterator<Item = usize> + '_ {
        (0..self.length).map(move |index| start + index * self.step)
    }
}
