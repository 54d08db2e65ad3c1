use super::Args;
use crate::error::ensure;
use crate::{Arg, Dim, Result, args};

/// How a convolution or a pool slides along one dim.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Window {
    /// The number of taps.
    pub kernel: usize,
    /// The step between windows.
    pub stride: usize,
    /// The positions added at each end.
    pub padding: usize,
    /// The step between taps.
    pub dilation: usize,
}

impl Window {
    /// The windows of a pooling call over `count` dims.
    pub fn of_pool(args: &Args<'_>, count: usize) -> Result<Vec<Window>> {
        let windows = Window::listed(args, count)?;
        ensure!(
            windows.iter().all(|window| window.padding <= window.span() / 2),
            "the padding is over half the window"
        );
        Ok(windows)
    }

    /// The windows of a call that lists `kernel_size`, `stride`, `padding` and `dilation` for `count` dims.
    pub fn listed(args: &Args<'_>, count: usize) -> Result<Vec<Window>> {
        let kernels = per_axis(args, "kernel_size", count, 1, &[])?;
        Window::all(args, &kernels, &kernels)
    }

    /// The four arguments that [`listed`](Self::listed) reads.
    pub fn to_args(windows: &[Window]) -> Vec<Arg> {
        let each = |field: fn(&Window) -> usize| windows.iter().map(field).collect::<Vec<_>>();
        args![each(|w| w.kernel), each(|w| w.stride), each(|w| w.padding), each(|w| w.dilation)]
    }

    pub(super) fn all(args: &Args<'_>, kernels: &[usize], default_strides: &[usize]) -> Result<Vec<Window>> {
        let count = kernels.len();
        ensure!(!kernels.contains(&0), "the kernel is empty");
        let strides = per_axis(args, "stride", count, 1, default_strides)?;
        let paddings = per_axis(args, "padding", count, 0, &vec![0; count])?;
        let dilations = per_axis(args, "dilation", count, 1, &vec![1; count])?;
        let window = |at: usize| Window {
            kernel: kernels[at],
            stride: strides[at],
            padding: paddings[at],
            dilation: dilations[at],
        };
        Ok((0..count).map(window).collect())
    }

    /// The distance from the first tap to just past the last.
    pub fn span(self) -> usize {
        (self.kernel - 1).saturating_mul(self.dilation).saturating_add(1)
    }

    /// The input position under a tap of a window, or `None` in the padding around `size` positions.
    pub fn tap(self, window: usize, tap: usize, size: usize) -> Option<usize> {
        (window * self.stride + tap * self.dilation).checked_sub(self.padding).filter(|position| *position < size)
    }

    /// The number of windows. With `ceil` a last partial one counts, provided that it starts before the padding.
    pub(super) fn count(self, size: &Dim, ceil: bool) -> Result<Dim> {
        let room = size + 2 * self.padding - self.span();
        let count = match ceil {
            true => (room.ceil_div(self.stride) + 1).at_most((size + self.padding).ceil_div(self.stride)),
            false => room.floor_div(self.stride) + 1,
        };
        ensure!(!count.surely_at_most(0), "a window of {} does not fit in a dim of size {size}", self.span());
        Ok(count)
    }
}

/// One value for each of `count` dims, from a list that may hold one for all or be empty.
pub(super) fn per_axis(args: &Args<'_>, name: &str, count: usize, least: i64, default: &[usize]) -> Result<Vec<usize>> {
    let given = args.ints(name)?;
    ensure!(given.iter().all(|value| (least..=i64::from(i32::MAX)).contains(value)), "`{name}` cannot be {given:?}");
    let values = match given[..] {
        [] => default.to_vec(),
        [all] => vec![all as usize; count],
        _ => given.iter().map(|value| *value as usize).collect(),
    };
    ensure!(values.len() == count, "`{name}` must hold {count} values");
    Ok(values)
}
