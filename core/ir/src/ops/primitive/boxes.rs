//! torchvision's ops on boxes: suppression, and pooling over regions of interest.

use super::{Args, Kernel, Table, checked_index, kernel};
use crate::error::{ensure, invalid};
use crate::{DType, Element, Result, Scalar, TensorMut, TensorRef, TensorType, Val, by_element};

/// No bin is sampled more densely along a side, so that a wild box cannot take for ever.
const MOST_SAMPLES: f64 = 4096.0;

#[derive(Clone, Copy, PartialEq)]
enum Pooling {
    Align,
    Max,
    /// The position-sensitive ones read another channel for each bin.
    SensitiveAlign,
    SensitiveMean,
}

pub(super) fn register(table: &mut Table) {
    table.primitive(
        "depute.unsuppressed.default(Tensor boxes, float iou_threshold) -> Tensor",
        suppression_shape,
        suppress,
    );
    const COMMON: &str = "Tensor input, Tensor rois, float spatial_scale, SymInt pooled_height, SymInt pooled_width";
    for (name, rest, pooling) in [
        ("roi_align", ", int sampling_ratio, bool aligned) -> Tensor", Pooling::Align),
        ("roi_pool", ") -> (Tensor, Tensor)", Pooling::Max),
        ("ps_roi_align", ", int sampling_ratio) -> (Tensor, Tensor)", Pooling::SensitiveAlign),
        ("ps_roi_pool", ") -> (Tensor, Tensor)", Pooling::SensitiveMean),
    ] {
        let schema = format!("torchvision.{name}.default({COMMON}{rest}");
        table.primitive(&schema, move |args| pooled_shape(args, pooling), move |args| pool(args, pooling));
    }
}

/// Rounds as PyTorch's arithmetic on this tensor does. A threshold or an edge decides by the last bit.
fn rounding(tensor: &TensorType) -> fn(f64) -> f64 {
    if tensor.dtype == DType::F64 { |value| value } else { |value| f64::from(value as f32) }
}

/// For boxes in order of their scores, whether no earlier one that stays overlaps each too much.
fn suppression_shape(args: &Args<'_>) -> Result<Val> {
    let boxes = args.tensor("boxes")?;
    ensure!(boxes.rank() == 2 && boxes.shape[1].may_equal(&4.into()) && boxes.dtype.is_float(), "{boxes} are no boxes");
    Ok(TensorType::new(DType::Bool, &boxes.shape[..1]).into())
}

fn suppress(args: &Args<'_>) -> Result<Kernel> {
    let threshold = args.float("iou_threshold")?;
    let round = rounding(args.tensor("boxes")?);
    let mut kept: Vec<[f64; 4]> = Vec::with_capacity(args.shape("boxes")?[0]);
    kernel(move |inputs, outputs| {
        let area = |[left, top, right, bottom]: [f64; 4]| round(round(right - left) * round(bottom - top));
        kept.clear();
        for (position, is_kept) in outputs[0].bytes.iter_mut().enumerate() {
            let own: [f64; 4] = std::array::from_fn(|side| inputs[0].get(4 * position + side));
            let overlaps = |other: &[f64; 4]| {
                let extent = |axis: usize| own[axis + 2].min(other[axis + 2]) - own[axis].max(other[axis]);
                if threshold >= 0.0 && (extent(0) <= 0.0 || extent(1) <= 0.0) {
                    return false;
                }
                let shared = round(round(extent(0).max(0.0)) * round(extent(1).max(0.0)));
                round(shared / round(round(area(*other) + area(own)) - shared)) > threshold
            };
            *is_kept = u8::from(!kept.iter().any(overlaps));
            kept.extend((*is_kept != 0).then_some(own));
        }
        Ok(())
    })
}

fn pooled_shape(args: &Args<'_>, pooling: Pooling) -> Result<Val> {
    let image = args.tensor("input")?;
    let regions = args.tensor("rois")?;
    let fits = image.rank() == 4 && regions.rank() == 2 && regions.shape[1].may_equal(&5.into());
    ensure!(fits && image.dtype.is_float(), "{regions} are no regions of {image}");
    let [height, width] = [args.int("pooled_height")?, args.int("pooled_width")?];
    let bins =
        height.checked_mul(width).filter(|_| height > 0 && width > 0).ok_or_else(|| invalid!("there are no bins"))?;
    let mut channels = image.shape[1].clone();
    if matches!(pooling, Pooling::SensitiveAlign | Pooling::SensitiveMean) {
        ensure!(channels.modulo(bins).may_equal(&0.into()), "the channels of {image} do not divide among {bins} bins");
        channels = channels.floor_div(bins);
    }
    let pooled = TensorType::new(image.dtype, [regions.shape[0].clone(), channels, height.into(), width.into()]);
    Ok(if pooling == Pooling::Align { pooled.into() } else { [pooled.clone(), pooled.with_dtype(DType::I32)].into() })
}

/// A pixel along one side, and its share of a bin.
#[derive(Clone, Copy)]
struct Tap {
    pixel: usize,
    weight: f64,
}

/// Neighbouring points share pixels, and each is read once.
fn add_tap(taps: &mut Vec<Tap>, new: Tap) {
    match taps.iter_mut().rev().take(2).find(|tap| tap.pixel == new.pixel) {
        Some(tap) => tap.weight += new.weight,
        None => taps.push(new),
    }
}

/// How regions are cut into bins along one side of an image.
struct Side {
    pooling: Pooling,
    pixels: usize,
    bins: usize,
    scale: f64,
    /// Zero or less for about one to each pixel.
    samples: i64,
    /// Whether a pixel's centre lies half way across it.
    is_aligned: bool,
    round: fn(f64) -> f64,
    /// For each bin of the latest region.
    taps: Vec<Vec<Tap>>,
}

impl Side {
    fn cut(&mut self, start: f64, end: f64) -> Result<()> {
        ensure!(start.is_finite() && end.is_finite(), "a region is not finite");
        let [start, end] = [start, end].map(|edge| (self.round)(edge * self.scale));
        self.taps.iter_mut().for_each(Vec::clear);
        match self.pooling {
            Pooling::Align | Pooling::SensitiveAlign => return self.sample(start, end),
            Pooling::Max => self.cover(start.round(), end.round() + 1.0, self.pixels),
            Pooling::SensitiveMean => self.cover(start.round(), end.round(), self.pixels.saturating_sub(1)),
        }
        Ok(())
    }

    /// Whole pixels, up to `limit`.
    fn cover(&mut self, start: f64, end: f64, limit: usize) {
        let round = self.round;
        let step = round((end - start).max(1.0) / self.bins as f64);
        for (bin, taps) in self.taps.iter_mut().enumerate() {
            let first = (round(bin as f64 * step).floor() + start).clamp(0.0, limit as f64) as usize;
            let after = (round((bin + 1) as f64 * step).ceil() + start).clamp(0.0, limit as f64) as usize;
            taps.extend((first..after).map(|pixel| Tap { pixel, weight: 1.0 / (after - first) as f64 }));
        }
    }

    /// Evenly spaced points, each between two pixels.
    fn sample(&mut self, start: f64, end: f64) -> Result<()> {
        let round = self.round;
        let [start, end] = [start, end].map(|edge| if self.is_aligned { round(edge - 0.5) } else { edge });
        let length = if self.is_aligned { round(end - start) } else { round(end - start).max(1.0) };
        let step = round(length / self.bins as f64);
        let count = if self.samples > 0 { self.samples as f64 } else { step.ceil() };
        let is_moderate = count <= MOST_SAMPLES;
        ensure!(is_moderate, "a region would need {count} samples along each bin");
        let Some(last) = self.pixels.checked_sub(1) else { return Ok(()) };
        for (bin, taps) in self.taps.iter_mut().enumerate() {
            let first = round(start + round(bin as f64 * step));
            let points =
                (0..count as usize).map(|sample| round(first + round(round((sample as f64 + 0.5) * step) / count)));
            for point in points.filter(|point| (-1.0..=self.pixels as f64).contains(point)) {
                let point = point.clamp(0.0, last as f64);
                add_tap(taps, Tap { pixel: point as usize, weight: (1.0 - point.fract()) / count });
                add_tap(taps, Tap { pixel: last.min(point as usize + 1), weight: point.fract() / count });
            }
        }
        Ok(())
    }
}

fn pool(args: &Args<'_>, pooling: Pooling) -> Result<Kernel> {
    let shape = args.shape("input")?;
    let side = |axis: usize, name: &str| {
        let round = rounding(args.tensor("input")?);
        let bins = args.int(name)? as usize;
        Ok::<_, crate::Error>(Side {
            pooling,
            pixels: shape[axis],
            bins,
            scale: round(args.float("spatial_scale")?),
            samples: if args.has("sampling_ratio") { args.int("sampling_ratio")? } else { 0 },
            is_aligned: args.flag("aligned")? || pooling == Pooling::SensitiveAlign,
            round,
            taps: vec![Vec::new(); bins],
        })
    };
    let mut down = side(2, "pooled_height")?;
    let mut across = side(3, "pooled_width")?;
    let mut taps = Vec::new();
    kernel(move |inputs, outputs| {
        for region in 0..inputs[1].shape[0] {
            let [image, left, top, right, bottom] = std::array::from_fn(|at| inputs[1].get::<f64>(5 * region + at));
            let image = checked_index(image as i64, shape[0], false)?;
            down.cut(top, bottom)?;
            across.cut(left, right)?;
            by_element!(inputs[0].dtype, pool_region(inputs[0], image, [&down, &across], region, &mut taps, outputs));
        }
        Ok(())
    })
}

fn pool_region<T: Element>(
    images: TensorRef<'_>,
    image: usize,
    [down, across]: [&Side; 2],
    region: usize,
    taps: &mut Vec<Tap>,
    outputs: &mut [TensorMut<'_>],
) {
    let channels = outputs[0].shape[1];
    let bins = down.bins * across.bins;
    let plane_size = down.pixels * across.pixels;
    let planes = &images.as_slice::<T>()[image * images.shape[1] * plane_size..];
    let is_sensitive = matches!(down.pooling, Pooling::SensitiveAlign | Pooling::SensitiveMean);
    for bin in 0..bins {
        taps.clear();
        for row in &down.taps[bin / across.bins] {
            let in_row =
                |own: &Tap| Tap { pixel: row.pixel * across.pixels + own.pixel, weight: row.weight * own.weight };
            taps.extend(across.taps[bin % across.bins].iter().map(in_row));
        }
        for channel in 0..channels {
            let source = if is_sensitive { channel * bins + bin } else { channel };
            let plane = &planes[source * plane_size..][..plane_size];
            let read = |tap: &Tap| plane[tap.pixel].widen().to_f64();
            let (value, detail) = if down.pooling == Pooling::Max {
                let start = if taps.is_empty() { 0.0 } else { f32::MIN.into() };
                taps.iter().fold((start, -1), |best, tap| {
                    std::hint::select_unpredictable(read(tap) > best.0, (read(tap), tap.pixel as i64), best)
                })
            } else {
                (taps.iter().map(|tap| tap.weight * read(tap)).sum(), source as i64)
            };
            let at = (region * channels + channel) * bins + bin;
            outputs[0].set(at, value);
            if let Some(details) = outputs.get_mut(1) {
                details.set(at, detail);
            }
        }
    }
}
