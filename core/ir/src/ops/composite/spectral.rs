//! The Fourier ops that take and give real tensors.

use super::join::roll;
use super::{CompositeCall, Table, Term};

pub(super) fn register(table: &mut Table) {
    table.composite("aten.fft_fftshift.default(Tensor self, int[1]? dim=None) -> Tensor", |c| shift(c, 0));
    table.composite("aten.fft_ifftshift.default(Tensor self, int[1]? dim=None) -> Tensor", |c| shift(c, 1));
}

fn shift(c: CompositeCall<'_>, rounding: i64) -> Term<'_> {
    let axes = if c.has("dim") { c.ints("dim") } else { c.input().all_axes() };
    axes.into_iter().fold(c.input(), |x, axis| roll(x, axis, &(x.size(axis) + rounding).floor_div(2)))
}
