//! Conversions between floats and quantized integers, and the choice of their scales.
//!
//! Each expansion takes the steps of PyTorch's own definition in the same order and dtypes, so it rounds alike.

mod affine;
mod decomposed;
mod fake;

use super::{CompositeCall, Table, Term};
use crate::{Arg, DType, args};

pub(super) fn register(table: &mut Table) {
    affine::register(table);
    decomposed::register(table);
    table.composite("aten._int_mm.default(Tensor self, Tensor mat2) -> Tensor", |c| {
        let factors = [c.input(), c.tensor("mat2")];
        c.require(factors.iter().all(|factor| factor.dtype().is_8_bit()), "both matrices must be 8-bit integers");
        c.call("mm", factors.map(|factor| factor.to(DType::I32).into()).into())
    });
    fake::register(table);
}

/// Halves go to the even neighbour.
fn round(x: Term<'_>) -> Term<'_> {
    x.apply("round", args![])
}

/// One value for each channel, shaped to broadcast along the input's `axis`.
fn along_axis<'c>(c: CompositeCall<'c>, values: Term<'c>) -> Term<'c> {
    let rank = c.input().rank();
    let axis = c.axis("axis", rank);
    c.require(values.numel().may_equal(&c.input().size(axis)), "there must be one scale for each channel");
    values.along(axis as usize, rank)
}

fn integer_dtype(c: CompositeCall<'_>, name: &str) -> DType {
    let dtype = c.read(|args| Ok(args.dtype(name))).filter(|dtype| dtype.integer_range().is_some());
    c.require(dtype.is_some(), "quantized values must be integers");
    dtype.unwrap_or(DType::I8)
}

fn float_dtype(c: CompositeCall<'_>, name: &str) -> DType {
    let dtype = c.read(|args| Ok(args.dtype(name))).unwrap_or(DType::F32);
    c.require(dtype.is_float(), "dequantized values must be floats");
    dtype
}

/// The least and the greatest value along `axes`, widened to hold zero.
struct Extremes<'c> {
    low: Term<'c>,
    high: Term<'c>,
}

impl<'c> Extremes<'c> {
    fn of(x: Term<'c>, axes: &[i64], keep: bool) -> Self {
        x.c.require(x.dtype().is_float(), "only floats can be quantized");
        Extremes { low: x.amin(axes, keep).at_most(0), high: x.amax(axes, keep).at_least(0) }
    }

    fn symmetric_scale(&self, steps: f64) -> Term<'c> {
        (-self.low).at_least(self.high) / (steps / 2.0)
    }

    fn asymmetric_scale(&self, steps: f64) -> Term<'c> {
        (self.high - self.low) / steps
    }

    fn zero_point(&self, scale: Term<'c>, least: i64, greatest: i64) -> Term<'c> {
        (-round(self.low / scale) + least).clamp(least, greatest)
    }
}

/// A number as f32 holds it, which is how PyTorch's kernels take it.
fn as_f32(number: f64) -> Arg {
    f64::from(number as f32).into()
}
