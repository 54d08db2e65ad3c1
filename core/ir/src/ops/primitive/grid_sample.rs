use super::{Args, Kernel, Table, kernel};
use crate::error::ensure;
use crate::{Result, TensorType, Val};

const BILINEAR: i64 = 0;
const NEAREST: i64 = 1;
const BICUBIC: i64 = 2;
const ZEROS: i64 = 0;
const REFLECTION: i64 = 2;

pub(super) fn register(table: &mut Table) {
    table.primitive(
        "aten.grid_sampler_2d.default(Tensor input, Tensor grid, int interpolation_mode, int padding_mode, bool align_corners) -> Tensor",
        |args| shape(args, 2),
        sample,
    );
    table.primitive(
        "aten.grid_sampler_3d.default(Tensor input, Tensor grid, int interpolation_mode, int padding_mode, bool align_corners) -> Tensor",
        |args| shape(args, 3),
        sample,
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
                tap(inside.floor(), 1.0 - inside.rem_euclid(1.0)),
                tap(inside.floor() + 1.0, inside.rem_euclid(1.0)),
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

fn sample(args: &Args<'_>) -> Result<Kernel> {
    let mode = args.int("interpolation_mode")?;
    let padding = args.int("padding_mode")?;
    let sampler = Sampler { mode, padding, aligned: args.flag("align_corners")? };
    ensure!(mode != BICUBIC || args.tensor("input")?.rank() == 4, "bicubic sampling takes images only");
    let mut taps = Vec::with_capacity(16);
    kernel(move |inputs, outputs| {
        let input = inputs[0];
        let grid = inputs[1];
        let channels = input.shape[1];
        let sizes = &input.shape[2..];
        let plane = sizes.iter().product::<usize>();
        let points = outputs[0].shape[2..].iter().product::<usize>();
        for point in 0..grid.numel() / sizes.len() {
            // The grid lists x first, which is the last dim.
            let [x, y, z] = [0, 1, 2].map(|axis| match sizes.iter().rev().nth(axis) {
                Some(&size) => (sampler.taps(grid.get(point * sizes.len() + axis), size), size),
                None => ([Some((0, 1.0)), None, None, None], 1),
            });
            taps.clear();
            for (deep, tall) in z.0.iter().flatten().flat_map(|deep| y.0.iter().flatten().map(move |tall| (deep, tall)))
            {
                let row = (deep.0 * y.1 + tall.0) * x.1;
                taps.extend(x.0.iter().flatten().map(|wide| (row + wide.0, deep.1 * tall.1 * wide.1)));
            }
            let first_channel = point / points * channels;
            let within = point % points;
            for channel in first_channel..first_channel + channels {
                let terms = taps.iter().map(|(at, weight)| weight * input.get::<f64>(channel * plane + at));
                outputs[0].set(channel * points + within, terms.fold(0.0, |sum, term| sum + term));
            }
        }
        Ok(())
    })
}
