//! Makes the windows of an image the rows of a matrix, without copying each.

use depute_ir::ops::Window;
use depute_ir::{Result, Strided};

use super::convolution::channels_last;
use super::planner::CpuPlanner;
use super::products::mismatch;
use super::require;
use crate::kernels::{Left, PlannedTensor};

pub struct WindowRows<'a> {
    /// `[batch, positions..., group, channel]`.
    image: PlannedTensor,
    windows: &'a [Window],
    /// The number of windows along each spatial dim.
    counts: &'a [usize],
}

impl<'a> WindowRows<'a> {
    /// `shape` is that of the convolution's result.
    pub fn new(input: &PlannedTensor, windows: &'a [Window], groups: usize, shape: &'a [usize]) -> Result<Self> {
        let count = windows.len();
        require(input.rank() == shape.len() && count > 0 && count + 2 == shape.len(), "a convolution's rank")?;
        if input.shape()[0] != shape[0] || input.shape()[1].checked_rem(groups) != Some(0) {
            return Err(mismatch(input, shape));
        }
        let channels = input.shape()[1] / groups;
        let mut layout = input.layout.permuted(&channels_last(shape.len()));
        layout.shape.splice(count + 1.., [groups, channels]);
        layout.strides.insert(count + 1, channels * input.strides()[1]);
        Ok(WindowRows { image: input.with_layout(layout), windows, counts: &shape[2..] })
    }

    /// The channels of each group are padded to a multiple of `unit`. `zero` is the one value that fills all padding.
    pub fn into_left(self, planner: &mut CpuPlanner<'_>, unit: usize, zero: PlannedTensor) -> Result<Left> {
        let WindowRows { image, windows, counts } = self;
        let count = windows.len();
        let mut padding = Padding { before: vec![0; image.rank()], shape: image.shape().to_vec(), fill: zero };
        for ((window, count), axis) in windows.iter().zip(counts).zip(1..) {
            let reach = (count - 1).saturating_mul(window.stride).saturating_add(window.span());
            padding.before[axis] = window.padding;
            padding.shape[axis] = (padding.shape[axis] + window.padding).max(reach);
        }
        let channels = image.shape()[count + 2].next_multiple_of(unit);
        padding.shape[count + 2] = channels;
        let image = padded(planner, image, &padding)?;

        let strides = image.strides();
        let spatial = |size: &dyn Fn(usize) -> usize, step: fn(&Window) -> usize| Strided {
            shape: (0..count).map(size).collect(),
            strides: (0..count).map(|axis| strides[axis + 1] * step(&windows[axis])).collect(),
            offset: 0,
        };
        let pixels = spatial(&|axis| counts[axis], |window| window.stride);
        let mut taps = spatial(&|axis| windows[axis].kernel, |window| window.dilation);
        let mut length = channels;
        // Taps that lie back to back make one longer segment.
        while taps.strides.pop_if(|stride| *stride == length || taps.shape.last() == Some(&1)).is_some() {
            length *= taps.shape.pop().unwrap_or(1);
        }
        let samples = 0..image.shape()[0];
        let rows =
            samples.flat_map(|sample| pixels.positions().map(move |pixel| sample * strides[0] + pixel)).collect();
        let batches = image.offsets([count + 1]);
        Ok(Left { batches, rows, segments: taps.positions().collect(), length, value: image.clone() })
    }
}

/// A larger shape, and where a value lies in it.
pub struct Padding {
    pub before: Vec<usize>,
    pub shape: Vec<usize>,
    /// One value of the same dtype.
    pub fill: PlannedTensor,
}

/// The value inside its padding, with dense rows.
pub fn padded(planner: &mut CpuPlanner<'_>, value: PlannedTensor, padding: &Padding) -> Result<PlannedTensor> {
    if padding.shape == value.shape() {
        return planner.with_dense_rows(value);
    }
    let whole = planner.allocate(value.dtype, &padding.shape)?;
    let mut inside = whole.clone();
    // A few values at the end of each row take longer to fill than all of it does.
    let has_short_margins = padding.shape.last() != value.shape().last();
    if has_short_margins {
        planner.copy(padding.fill.broadcast_to(whole.shape()), whole.clone())?;
    }
    for (axis, before) in padding.before.iter().enumerate() {
        let end = before + value.shape()[axis];
        let margins = [inside.narrowed(axis, 0, *before), inside.narrowed(axis, end, padding.shape[axis] - end)];
        for margin in margins.into_iter().filter(|_| !has_short_margins) {
            planner.copy(padding.fill.broadcast_to(margin.shape()), margin)?;
        }
        inside = inside.narrowed(axis, *before, value.shape()[axis]);
    }
    planner.copy(value, inside)?;
    Ok(whole)
}
