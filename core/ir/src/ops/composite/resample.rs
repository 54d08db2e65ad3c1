//! Interpolation, one dim at a time. Indices and weights depend on sizes alone, so a backend folds them.

use super::{Call, Table, Term};
use crate::{Arg, DType, Dim, args};

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Nearest,
    NearestExact,
    Linear,
    Cubic,
    LinearAntialiased,
    CubicAntialiased,
}

const SCALE_NAMES: [&[&str]; 3] = [&["scales"], &["scales_h", "scales_w"], &["scales_d", "scales_h", "scales_w"]];

pub(super) fn register(table: &mut Table) {
    let mut add = |name: &str, count: usize, mode: Mode| {
        let align = if matches!(mode, Mode::Nearest | Mode::NearestExact) { "" } else { " bool align_corners," };
        let scales: Vec<String> = SCALE_NAMES[count - 1].iter().map(|name| format!("float? {name}=None")).collect();
        let by_size = format!("default(Tensor self, SymInt[{count}] output_size,{align} {})", scales.join(", "));
        let by_either = format!("vec(Tensor input, SymInt[]? output_size,{align} float[]? scale_factors)");
        for overload in [by_size, by_either] {
            table.composite(&format!("aten.{name}{count}d.{overload} -> Tensor"), move |c| resample(c, count, mode));
        }
    };
    for (count, linear) in [(1, "upsample_linear"), (2, "upsample_bilinear"), (3, "upsample_trilinear")] {
        add("upsample_nearest", count, Mode::Nearest);
        add("_upsample_nearest_exact", count, Mode::NearestExact);
        add(linear, count, Mode::Linear);
    }
    add("upsample_bicubic", 2, Mode::Cubic);
    table.composites(&["aten._upsample_bilinear2d_aa.default(Tensor self, SymInt[2] output_size, bool align_corners, float? scales_h=None, float? scales_w=None) -> Tensor", "aten._upsample_bilinear2d_aa.vec(Tensor input, SymInt[]? output_size, bool align_corners, float[]? scale_factors) -> Tensor"], |c| resample(c, 2, Mode::LinearAntialiased));
    table.composites(&["aten._upsample_bicubic2d_aa.default(Tensor self, SymInt[2] output_size, bool align_corners, float? scales_h=None, float? scales_w=None) -> Tensor", "aten._upsample_bicubic2d_aa.vec(Tensor input, SymInt[]? output_size, bool align_corners, float[]? scale_factors) -> Tensor"], |c| resample(c, 2, Mode::CubicAntialiased));
    table.composite("aten.grid_sampler.default(Tensor input, Tensor grid, int interpolation_mode, int padding_mode, bool align_corners) -> Tensor", |c| {
        c.forward(if c.input().rank() == 5 { "grid_sampler_3d" } else { "grid_sampler_2d" }, Vec::new())[0]
    });
    table.composite(
        "aten.affine_grid_generator.default(Tensor theta, SymInt[] size, bool align_corners) -> Tensor",
        affine_grid,
    );
}

fn resample(c: Call<'_>, count: usize, mode: Mode) -> Term<'_> {
    let input = c.input();
    let interpolates = !matches!(mode, Mode::Nearest | Mode::NearestExact);
    if interpolates && !input.dtype().is_float() {
        return c.unsupported("interpolation of integers");
    }
    let factors: Vec<Option<f64>> = match c.arg("scale_factors") {
        Arg::List(factors) => factors.iter().map(Arg::as_f64).collect(),
        _ => SCALE_NAMES[count - 1].iter().map(|name| c.arg(name).as_f64()).collect(),
    };
    c.require(input.rank() == count + 2, "the input has the wrong number of dims");
    let (sizes, start) =
        (c.sizes("output_size"), if interpolates { input.to(input.dtype().arithmetic()) } else { input });
    let resampled = (0..count).rev().fold(start, |x, position| {
        let (axis, factor) =
            (position as i64 + 2, factors.get(position).copied().flatten().filter(|factor| *factor > 0.0));
        match sizes.get(position).cloned().or_else(|| factor.map(|factor| scaled_size(c, &x.size(axis), factor))) {
            Some(size) => Axis { x, axis, size, factor }.resample(mode),
            None => c.invalid("there is neither a size nor a scale"),
        }
    });
    resampled.to(input.dtype())
}

/// `floor(size * factor)` in double precision, which integer arithmetic reproduces only for binary fractions.
fn scaled_size(c: Call<'_>, size: &Dim, factor: f64) -> Dim {
    const DENOMINATOR: i64 = 1 << 10;
    match (size.as_const(), factor * DENOMINATOR as f64) {
        (Some(size), _) => Dim::from((size as f64 * factor) as i64),
        (None, numerator) if numerator.fract() == 0.0 => (size * numerator as i64).floor_div(DENOMINATOR),
        _ => c.item((c.scalar(size, DType::F64) * factor).to(DType::I64)).at_least(0),
    }
}

struct Axis<'c> {
    x: Term<'c>,
    axis: i64,
    size: Dim,
    factor: Option<f64>,
}

impl<'c> Axis<'c> {
    fn resample(&self, mode: Mode) -> Term<'c> {
        let (c, from) = (self.x.c, self.x.size(self.axis));
        let outputs = c.arange(&self.size).to(self.precision());
        match mode {
            // PyTorch copies along a dim that keeps its size, whatever the scale.
            _ if from == self.size && (self.factor.is_none() || mode != Mode::Cubic) => self.x,
            Mode::Nearest if self.size == &from * 2 => super::join::interleave(self.x, self.axis, &2.into()),
            Mode::Nearest => self.take((outputs * self.step()).floor()),
            Mode::NearestExact => self.take(((outputs + 0.5) * self.step()).floor()),
            Mode::Linear => {
                let source = self.source(outputs).at_least(0);
                let (below, weight) = (source.floor(), self.weights(source - source.floor()));
                self.take(below) * weight.complement() + self.take(below + 1) * weight
            }
            Mode::Cubic => {
                let source = self.source(outputs);
                let tap = |step: i64| {
                    self.take(source.floor() + step) * self.weights(cubic(source - source.floor() - step, -0.75))
                };
                tap(-1) + tap(0) + tap(1) + tap(2)
            }
            Mode::LinearAntialiased | Mode::CubicAntialiased => {
                let centres = ((outputs + 0.5) * self.step()).unsqueeze(0);
                let distance =
                    (c.arange(from).to(self.precision()).unsqueeze(1) + 0.5 - centres) / self.step().at_least(1);
                let weights = if mode == Mode::CubicAntialiased {
                    cubic(distance, -0.5)
                } else {
                    distance.abs().complement().relu()
                };
                self.x.move_axis(self.axis, -1).matmul(weights / weights.sum(&[0], true)).move_axis(-1, self.axis)
            }
        }
    }

    fn precision(&self) -> DType {
        if self.x.dtype() == DType::F64 { DType::F64 } else { DType::F32 }
    }

    /// How far the source moves for each output position.
    fn step(&self) -> Term<'c> {
        let (c, from) = (self.x.c, self.x.size(self.axis));
        match self.factor {
            _ if c.flag("align_corners") => {
                c.scalar((from - 1) * (&self.size - 1).at_most(1), self.precision()) / (&self.size - 1).at_least(1)
            }
            Some(factor) => c.scalar(1.0 / factor, self.precision()),
            None => c.scalar(from, self.precision()) / &self.size,
        }
    }

    fn source(&self, outputs: Term<'c>) -> Term<'c> {
        if self.x.c.flag("align_corners") { outputs * self.step() } else { (outputs + 0.5) * self.step() - 0.5 }
    }

    fn take(&self, positions: Term<'c>) -> Term<'c> {
        self.x.index_select(self.axis, positions.to(DType::I64).clamp(0, self.x.size(self.axis) - 1))
    }

    fn weights(&self, vector: Term<'c>) -> Term<'c> {
        vector.along(self.axis as usize, self.x.rank())
    }
}

/// Keys' cubic convolution kernel with the coefficient `a`.
fn cubic(distance: Term<'_>, a: f64) -> Term<'_> {
    let d = distance.abs().at_most(2);
    d.le(1).pick((d * (a + 2.0) - (a + 3.0)) * d * d + 1, (((d - 5) * d + 8) * d - 4) * a)
}

fn affine_grid(c: Call<'_>) -> Term<'_> {
    let (theta, sizes) = (c.input(), c.sizes("size").into_iter().skip(2).collect::<Vec<_>>());
    let coordinates = sizes.iter().enumerate().rev().map(|(axis, size)| {
        let span = if c.flag("align_corners") { (size - 1).at_least(1) } else { size.clone() };
        ((c.arange(size) * 2 - (size - 1)).to(theta.dtype()) / span).along(axis, sizes.len()).expand(&sizes)
    });
    let points = c.stack(coordinates.chain([c.full(&sizes, 1, theta.dtype())]).collect(), -1).flatten(0, sizes.len());
    c.call("matmul", args![points, theta.transpose(1, 2)]).unflatten(1, &sizes)
}
