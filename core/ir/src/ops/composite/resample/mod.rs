//! Interpolation, one dim at a time. Indices and weights depend on sizes alone, so a backend folds them.

mod axis;
mod window;

use super::{CompositeCall, Table, Term};
use crate::{Arg, DType, Dim, args};
use axis::ResampledAxis;

#[derive(Clone, Copy, PartialEq)]
enum Interpolation {
    Nearest,
    NearestExact,
    Linear,
    Cubic,
    LinearAntialiased,
    CubicAntialiased,
}

impl Interpolation {
    fn interpolates(self) -> bool {
        !matches!(self, Interpolation::Nearest | Interpolation::NearestExact)
    }

    fn is_antialiased(self) -> bool {
        matches!(self, Interpolation::LinearAntialiased | Interpolation::CubicAntialiased)
    }

    /// The distance at which the filter ends.
    fn radius(self) -> i64 {
        if matches!(self, Interpolation::Cubic | Interpolation::CubicAntialiased) { 2 } else { 1 }
    }

    /// The weight of a tap at this distance.
    fn filter(self, distance: Term<'_>) -> Term<'_> {
        match self {
            Interpolation::Cubic => cubic(distance, -0.75),
            Interpolation::CubicAntialiased => cubic(distance, -0.5),
            _ => distance.abs().complement().relu(),
        }
    }
}

/// PyTorch has a kernel of its own for results whose height and width add up to no more than this.
const SMALL_IMAGE: i64 = 128;

const SCALE_NAMES: [&[&str]; 3] = [&["scales"], &["scales_h", "scales_w"], &["scales_d", "scales_h", "scales_w"]];

pub(super) fn register(table: &mut Table) {
    let mut add = |name: &str, count: usize, mode: Interpolation| {
        let align = if mode.interpolates() { " bool align_corners," } else { "" };
        let scales: Vec<String> = SCALE_NAMES[count - 1].iter().map(|name| format!("float? {name}=None")).collect();
        let by_size = format!("default(Tensor self, SymInt[{count}] output_size,{align} {})", scales.join(", "));
        let by_either = format!("vec(Tensor input, SymInt[]? output_size,{align} float[]? scale_factors)");
        for overload in [by_size, by_either] {
            table.composite(&format!("aten.{name}{count}d.{overload} -> Tensor"), move |c| resample(c, count, mode));
        }
    };
    for (count, linear) in [(1, "upsample_linear"), (2, "upsample_bilinear"), (3, "upsample_trilinear")] {
        add("upsample_nearest", count, Interpolation::Nearest);
        add("_upsample_nearest_exact", count, Interpolation::NearestExact);
        add(linear, count, Interpolation::Linear);
    }
    add("upsample_bicubic", 2, Interpolation::Cubic);
    table.composites(
        &[
            "aten._upsample_bilinear2d_aa.default(Tensor self, SymInt[2] output_size, bool align_corners, float? scales_h=None, float? scales_w=None) -> Tensor",
            "aten._upsample_bilinear2d_aa.vec(Tensor input, SymInt[]? output_size, bool align_corners, float[]? scale_factors) -> Tensor",
        ],
        |c| resample(c, 2, Interpolation::LinearAntialiased),
    );
    table.composites(
        &[
            "aten._upsample_bicubic2d_aa.default(Tensor self, SymInt[2] output_size, bool align_corners, float? scales_h=None, float? scales_w=None) -> Tensor",
            "aten._upsample_bicubic2d_aa.vec(Tensor input, SymInt[]? output_size, bool align_corners, float[]? scale_factors) -> Tensor",
        ],
        |c| resample(c, 2, Interpolation::CubicAntialiased),
    );
    table.composite(
        "aten.grid_sampler.default(Tensor input, Tensor grid, int interpolation_mode, int padding_mode, bool align_corners) -> Tensor",
        |c| c.forward(if c.input().rank() == 5 { "grid_sampler_3d" } else { "grid_sampler_2d" }, Vec::new())[0],
    );
    table.composite(
        "aten.affine_grid_generator.default(Tensor theta, SymInt[] size, bool align_corners) -> Tensor",
        affine_grid,
    );
}

fn resample(c: CompositeCall<'_>, count: usize, mode: Interpolation) -> Term<'_> {
    let input = c.input();
    let is_image_of_bytes = input.dtype() == DType::U8 && count == 2;
    if mode.interpolates() && !input.dtype().is_float() && !is_image_of_bytes {
        return c.unsupported("interpolation of integers");
    }
    c.require(input.rank() == count + 2, "the input has the wrong number of dims");
    let factors = scale_factors(c, count);
    let given = c.sizes("output_size");
    let size_at = |position: usize| {
        let scaled = || Some(scaled_size(c, &input.size(position as i64 + 2), factors[position]?));
        given.get(position).cloned().or_else(scaled)
    };
    let Some(sizes) = (0..count).map(size_at).collect::<Option<Vec<Dim>>>() else {
        return c.invalid("there is neither a size nor a scale");
    };
    let is_small_image = match &sizes[..] {
        [height, width] => (height + width).less_than(SMALL_IMAGE + 1),
        _ => 0.into(),
    };
    let mut x = if mode.interpolates() { input.to(input.dtype().arithmetic()) } else { input };
    for (position, size) in sizes.into_iter().enumerate().rev() {
        let axis = position as i64 + 2;
        x = ResampledAxis { x, axis, size, factor: factors[position], mode, is_small_image: is_small_image.clone() }
            .resample();
    }
    x.to(input.dtype())
}

/// One for each resized dim.
fn scale_factors(c: CompositeCall<'_>, count: usize) -> Vec<Option<f64>> {
    let factor_at = |position: usize| match c.arg("scale_factors") {
        Arg::List(factors) => factors.get(position)?.as_f64(),
        _ => c.arg(SCALE_NAMES[count - 1][position]).as_f64(),
    };
    (0..count).map(|position| factor_at(position).filter(|factor| *factor > 0.0)).collect()
}

/// `floor(size * factor)` in double precision, which integer arithmetic reproduces only for binary fractions.
fn scaled_size(c: CompositeCall<'_>, size: &Dim, factor: f64) -> Dim {
    const DENOMINATOR: i64 = 1 << 10;
    match (size.as_const(), factor * DENOMINATOR as f64) {
        (Some(size), _) => Dim::from((size as f64 * factor) as i64),
        (None, numerator) if numerator.fract() == 0.0 => (size * numerator as i64).floor_div(DENOMINATOR),
        _ => c.item((c.scalar(size, DType::F64) * factor).to(DType::I64)).at_least(0),
    }
}

/// Keys' cubic convolution kernel with the coefficient `a`.
fn cubic(distance: Term<'_>, a: f64) -> Term<'_> {
    let d = distance.abs().at_most(2);
    d.le(1).pick((d * (a + 2.0) - (a + 3.0)) * d * d + 1, (((d - 5) * d + 8) * d - 4) * a)
}

fn affine_grid(c: CompositeCall<'_>) -> Term<'_> {
    let theta = c.input();
    let sizes = c.sizes("size").into_iter().skip(2).collect::<Vec<_>>();
    let coordinates = sizes.iter().enumerate().rev().map(|(axis, size)| {
        let span = if c.flag("align_corners") { (size - 1).at_least(1) } else { size.clone() };
        ((c.arange(size) * 2 - (size - 1)).to(theta.dtype()) / span).along(axis, sizes.len()).expand(&sizes)
    });
    let points = c.stack(coordinates.chain([c.full(&sizes, 1, theta.dtype())]).collect(), -1).flatten(0, sizes.len());
    c.call("matmul", args![points, theta.transpose(1, 2)]).unflatten(1, &sizes)
}
