//! Resizing in which each output is a weighted sum over a window of the input: with antialiasing, and of bytes.

use super::axis::ResampledAxis;
use crate::ops::term::Term;
use crate::{DType, Dim, args};

/// Weights of bytes are 16-bit fixed-point numbers, with as many fraction bits as fit, up to this.
const MOST_FRACTION_BITS: i64 = 22;

/// Its tensors are `[tap, output]`.
pub(super) struct FilterWindows<'a, 'c> {
    along: &'a ResampledAxis<'c>,
    positions: Term<'c>,
    /// Zero outside the window.
    weights: Term<'c>,
    /// Whether a tap lies in its window, since windows differ in length.
    is_inside: Term<'c>,
    /// The largest weight that PyTorch meets while it computes them.
    largest_weight: Term<'c>,
}

impl<'a, 'c> FilterWindows<'a, 'c> {
    pub fn new(along: &'a ResampledAxis<'c>) -> Self {
        if along.mode.is_antialiased() { FilterWindows::antialiased(along) } else { FilterWindows::plain(along) }
    }

    /// The filter is stretched by the step, and cut off at the input's edges.
    fn antialiased(along: &'a ResampledAxis<'c>) -> Self {
        let step = along.step(along.precision());
        let stretch = step.at_least(1);
        let reach = stretch * along.mode.radius();
        let centres = (along.outputs() + 0.5) * step;
        let starts = (centres - reach + 0.5).floor().at_least(0);
        let ends = (centres + reach + 0.5).floor().at_most(along.input_size());

        let positions = taps(along, widest_reach(along) * 2 + 1) + starts;
        let is_inside = positions.lt(ends);
        let filtered = is_inside.pick(along.mode.filter((positions - centres + 0.5) * stretch.reciprocal()), 0);
        let totals = filtered.sum(&[0], true);
        let weights = totals.eq(0).pick(filtered, filtered / totals);
        FilterWindows { along, positions, weights, is_inside, largest_weight: weights.amax(&[0, 1], false) }
    }

    /// The taps that fall outside the input add their weights to the one at its edge.
    fn plain(along: &'a ResampledAxis<'c>) -> Self {
        let radius = along.mode.radius();
        let last = along.input_size() - 1;
        let sources = if radius == 1 { along.sources().at_least(0) } else { along.sources() };
        let below = sources.floor().at_most(&last);
        let offsets = taps(along, (2 * radius).into()) + (1 - radius);
        let filtered = along.mode.filter(offsets - (sources - below).clamp(0, 1));

        let positions = taps(along, (2 * radius).into()) + (below + (1 - radius)).at_least(0);
        let lands_at = (below + offsets).clamp(0, &last).unsqueeze(1).eq(positions);
        let running_totals = lands_at.pick(filtered.unsqueeze(1), 0).apply("cumsum", args![0]);
        let weights = running_totals.select(0, -1);
        let largest_weight = running_totals.amax(&[0, 1, 2], false);
        FilterWindows { along, positions, weights, is_inside: positions.le(last), largest_weight }
    }

    pub fn of_floats(&self) -> Term<'c> {
        // A tap outside its window must not spread an infinity or a NaN.
        let products = self.spread(self.is_inside).pick(self.gathered() * self.spread(self.weights), 0);
        products.sum(&[self.along.axis], false)
    }

    pub fn of_bytes(&self) -> Term<'c> {
        let c = self.weights.c;
        let power_of_two = |exponent: Term<'c>| c.scalar(2, DType::F64).pow(exponent.to(DType::F64));
        let candidates = power_of_two(c.arange(MOST_FRACTION_BITS) + 1);
        let fits = (candidates * self.largest_weight + 0.5).lt(1 << 15);
        let one = power_of_two(fits.sum(&[0], false));
        let scaled = self.weights * one;
        let fixed_point = scaled.lt(0).pick(scaled - 0.5, scaled + 0.5).to(DType::I32);

        let sums = (self.gathered() * self.spread(fixed_point)).sum(&[self.along.axis], false);
        (sums + (one / 2).to(DType::I64)).floor_div(one.to(DType::I64)).clamp(0, 255).to(DType::U8)
    }

    /// The input, with its dim replaced by those of the taps and the outputs.
    fn gathered(&self) -> Term<'c> {
        self.along.take(self.positions.flat()).unflatten(self.along.axis, &self.positions.shape())
    }

    /// Shaped to broadcast against [`gathered`](Self::gathered).
    fn spread(&self, matrix: Term<'c>) -> Term<'c> {
        let trailing = self.along.x.rank().saturating_sub(self.along.axis as usize + 1);
        matrix.view(&[matrix.shape().to_vec(), vec![1.into(); trailing]].concat())
    }
}

/// `0, 1, ...` as a column.
fn taps<'c>(along: &ResampledAxis<'c>, count: Dim) -> Term<'c> {
    along.x.c.arange(count).to(along.precision()).unsqueeze(1)
}

/// A whole number that is at least the reach of an antialiasing filter from its centre.
fn widest_reach(along: &ResampledAxis<'_>) -> Dim {
    let radius = along.mode.radius();
    let reach = match along.factor {
        _ if along.x.c.flag("align_corners") => {
            ((along.input_size() - 1) * radius).ceil_div((&along.size - 1).at_least(1))
        }
        Some(factor) => Dim::from((radius as f64 / factor).ceil() as i64).at_most(along.input_size()),
        None => (along.input_size() * radius).ceil_div(&along.size),
    };
    reach.at_least(radius)
}
