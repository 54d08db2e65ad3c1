use super::{Args, Kernel, Table, kernel};
use crate::error::ensure;
use crate::{Element, Result, Scalar, TensorType, Val, by_element};

const BILINEAR: i64 = 0;
const NEAREST: i64 = 1;
const BICUBIC: i64 = 2;
const ZEROS: i64 = 0;
const REFLECTION: i64 = 2;

pub(super) fn register(table: &mut Table) {
    table.primitive(
        "aten.grid_sampler_2d.default(Tensor input, Tensor grid, int interpolation_mode, int padding_mode, bool align_corners) -> Tensor",
        |args| shape(args, 2),
        |args| by_element!(args.tensor("input")?.dtype, sample(args)),
    );
    table.primitive(
        "aten.grid_sampler_3d.default(Tensor input, Tensor grid, int interpolation_mode, int padding_mode, bool align_corners) -> Tensor",
        |args| shape(args, 3),
        |args| by_element!(args.tensor("input")?.dtype, sample(args)),
    );
}

fn shape(args: &Args<'_>, count: usize) -> Result<Val> {
    let input = args.tensor("input")?;
    let grid = args.tensor("grid")?;
    let fits = input.rank() == count + 2
        && grid.rank() == count + 2
        && grid.shape[count + 1] == count as i64
        && grid.shape[0].may_equal(&input.shape[0])
        && input.shape[2..].iter().all(|size| *size != 0);
    ensure!(fits, "the grid {grid} does not fit {input}");
    let modes = [args.int("interpolation_mode")?, args.int("padding_mode")?];
    ensure!(modes.iter().all(|mode| (0..=2).contains(mode)), "unknown modes {modes:?}");
    Ok(TensorType::new(input.dtype, input.shape[..2].iter().chain(&grid.shape[1..=count])).into())
}

#[derive(Clone, Copy)]
struct Sampler {
    mode: i64,
    padding: i64,
    aligned: bool,
}

/// Positions along one dim with their weights. Unused and outside taps are `None`.
type Taps = [Option<(usize, f64)>; 4];

impl Sampler {
    fn taps(self, coordinate: f64, size: usize) -> Taps {
        let extent = size as f64;
        let x = if self.aligned {
            (coordinate + 1.0) / 2.0 * (extent - 1.0)
        } else {
            ((coordinate + 1.0) * extent - 1.0) / 2.0
        };
        let tap = |at: f64, weight: f64| (0.0..extent).contains(&at).then_some((at as usize, weight));
        let inside = self.bring_inside(x, extent);
        match self.mode {
            NEAREST => [tap(inside.round_ties_even(), 1.0), None, None, None],
            BILINEAR => [
                tap(inside.floor(), 1.0 - (inside - inside.floor())),
                tap(inside.floor() + 1.0, inside - inside.floor()),
                None,
                None,
            ],
            _ => [-1.0, 0.0, 1.0, 2.0]
                .map(|step| tap(self.bring_inside(x.floor() + step, extent), cubic(x - x.floor() - step))),
        }
    }

    fn bring_inside(self, mut x: f64, extent: f64) -> f64 {
        if self.padding == REFLECTION {
            let (low, span) = if self.aligned { (0.0, extent - 1.0) } else { (-0.5, extent) };
            let folded = if span > 0.0 { (x - low).abs() % (2.0 * span) } else { 0.0 };
            x = low + folded.min(2.0 * span - folded);
        }
        if self.padding == ZEROS { x } else { x.clamp(0.0, extent - 1.0) }
    }
}

/// Keys' cubic convolution kernel, with PyTorch's coefficient.
fn cubic(distance: f64) -> f64 {
    const A: f64 = -0.75;
    match distance.abs() {
        d if d <= 1.0 => ((A + 2.0) * d - (A + 3.0)) * d * d + 1.0,
        d => ((A * d - 5.0 * A) * d + 8.0 * A) * d - 4.0 * A,
    }
}

/// The taps of some points, to be applied to each channel in turn.
struct Samples {
    sampler: Sampler,
    /// So many for each point: a position in a plane, past its end if the tap is outside, and a weight.
    per_point: usize,
    taps: Vec<(usize, f64)>,
}

type Apply<T> = fn(&Samples, &[T], &mut [T]);

impl Samples {
    fn add_point(&mut self, grid: crate::TensorRef<'_>, point: usize, sizes: &[usize]) {
        // The grid lists x first, which is the last dim.
        let [x, y, z] = [0, 1, 2].map(|axis| match sizes.iter().rev().nth(axis) {
            Some(&size) => (self.sampler.taps(grid.get(point * sizes.len() + axis), size), size),
            None => ([Some((0, 1.0)), None, None, None], 1),
        });
        let end = self.taps.len() + self.per_point;
        for deep in z.0.iter().flatten() {
            for tall in y.0.iter().flatten() {
                let row = (deep.0 * y.1 + tall.0) * x.1;
                self.taps.extend(x.0.iter().flatten().map(|wide| (row + wide.0, deep.1 * tall.1 * wide.1)));
            }
        }
        self.taps.resize(end, (usize::MAX, 0.0));
    }

    fn apply<T: Element, const TAPS: usize>(&self, plane: &[T], targets: &mut [T]) {
        let term = |(at, weight): &(usize, f64)| plane.get(*at).map_or(0.0, |value| weight * value.widen().to_f64());
        for (taps, target) in self.taps.as_chunks::<TAPS>().0.iter().zip(targets) {
            *target = T::narrow(taps[1..].iter().fold(term(&taps[0]), |sum, tap| sum + term(tap)));
        }
    }
}

fn sample<T: Element>(args: &Args<'_>) -> Result<Kernel> {
    const POINTS_AT_ONCE: usize = 256;
    let mode = args.int("interpolation_mode")?;
    let padding = args.int("padding_mode")?;
    let sampler = Sampler { mode, padding, aligned: args.flag("align_corners")? };
    let is_image = args.tensor("input")?.rank() == 4;
    ensure!(mode != BICUBIC || is_image, "bicubic sampling takes images only");
    let (per_point, apply): (usize, Apply<T>) = match mode {
        NEAREST => (1, Samples::apply::<T, 1>),
        BICUBIC => (16, Samples::apply::<T, 16>),
        _ if is_image => (4, Samples::apply::<T, 4>),
        _ => (8, Samples::apply::<T, 8>),
    };
    let mut samples = Samples { sampler, per_point, taps: Vec::with_capacity(POINTS_AT_ONCE * per_point) };
    kernel(move |inputs, outputs| {
        let (channels, sizes) = (inputs[0].shape[1], &inputs[0].shape[2..]);
        let plane = sizes.iter().product::<usize>();
        let points = outputs[0].shape[2..].iter().product::<usize>();
        let images = inputs[0].as_slice::<T>().chunks_exact(channels * plane);
        let results = outputs[0].as_mut_slice::<T>().chunks_exact_mut(channels * points);
        for (number, (image, result)) in images.zip(results).enumerate() {
            for start in (0..points).step_by(POINTS_AT_ONCE) {
                samples.taps.clear();
                (start..points.min(start + POINTS_AT_ONCE))
                    .for_each(|point| samples.add_point(inputs[1], number * points + point, sizes));
                for (plane, targets) in image.chunks_exact(plane).zip(result.chunks_exact_mut(points)) {
                    apply(&samples, plane, &mut targets[start..]);
                }
            }
        }
        Ok(())
    })
}
