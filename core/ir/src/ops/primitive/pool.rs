//! Pooling over the last two or three dims.

use super::{Args, Kernel, Table, Window, kernel, like_self};
use crate::error::{ensure, invalid};
use crate::ops::axes;
use crate::{DType, Dim, Element, Result, Scalar, Sizes, TensorType, Val, by_element};

pub(super) fn register(table: &mut Table) {
    let maxima = [
        (
            "aten.max_pool2d_with_indices.default(Tensor self, int[2] kernel_size, int[2] stride=[], int[2] padding=0, int[2] dilation=1, bool ceil_mode=False) -> (Tensor, Tensor)",
            2,
        ),
        (
            "aten.max_pool3d_with_indices.default(Tensor self, int[3] kernel_size, int[3] stride=[], int[3] padding=0, int[3] dilation=1, bool ceil_mode=False) -> (Tensor, Tensor)",
            3,
        ),
        ("aten.adaptive_max_pool2d.default(Tensor self, int[2] output_size) -> (Tensor, Tensor)", 2),
        ("aten.adaptive_max_pool3d.default(Tensor self, int[3] output_size) -> (Tensor, Tensor)", 3),
    ];
    for (schema, count) in maxima {
        let shape = move |args: &Args<'_>| {
            pooled(args, count).map(|values| [values.clone(), values.with_dtype(DType::I64)].into())
        };
        table
            .primitive(schema, shape, move |args| {
                by_element!(args.tensor("self")?.dtype, maximum(Patches::new(args, count)?))
            })
            .axes(axes::pool(count));
    }
    for (schema, count) in [
        (
            "aten.avg_pool2d.default(Tensor self, int[2] kernel_size, int[2] stride=[], int[2] padding=0, bool ceil_mode=False, bool count_include_pad=True, int? divisor_override=None) -> Tensor",
            2,
        ),
        (
            "aten.avg_pool3d.default(Tensor self, int[3] kernel_size, int[3] stride=[], int[3] padding=0, bool ceil_mode=False, bool count_include_pad=True, int? divisor_override=None) -> Tensor",
            3,
        ),
        ("aten._adaptive_avg_pool2d.default(Tensor self, SymInt[2] output_size) -> Tensor", 2),
        ("aten._adaptive_avg_pool3d.default(Tensor self, SymInt[3] output_size) -> Tensor", 3),
    ] {
        table
            .primitive(
                schema,
                move |args| pooled(args, count).map(Val::from),
                move |args| by_element!(args.tensor("self")?.dtype, average(Patches::new(args, count)?)),
            )
            .axes(axes::pool(count));
    }
    for schema in [
        "aten.avg_pool2d_backward.default(Tensor grad_output, Tensor self, int[2] kernel_size, int[2] stride, int[2] padding, bool ceil_mode, bool count_include_pad, int? divisor_override) -> Tensor",
        "aten._adaptive_avg_pool2d_backward.default(Tensor grad_output, Tensor self) -> Tensor",
    ] {
        let shape = |args: &Args<'_>| {
            ensure!(pooled(args, 2)?.may_equal(args.tensor("grad_output")?), "the gradient does not fit the pool");
            like_self(args)
        };
        table.primitive(schema, shape, |args| spread(Patches::new(args, 2)?));
    }
}

fn pooled(args: &Args<'_>, count: usize) -> Result<TensorType> {
    let source = args.tensor("self")?;
    let leading = source.rank().checked_sub(count).filter(|leading| matches!(leading, 1 | 2));
    let (planes, sizes) =
        source.shape.split_at(leading.ok_or_else(|| invalid!("{source} cannot be pooled over {count} dims"))?);
    let last_of = |shape: &[Dim]| shape[shape.len().saturating_sub(count)..].to_vec();
    let counts = if args.has("kernel_size") {
        let windows = Window::of_pool(args, count)?;
        let ceil = args.flag("ceil_mode")?;
        windows.iter().zip(sizes).map(|(window, size)| window.count(size, ceil)).collect::<Result<_>>()?
    } else if args.has("grad_output") {
        last_of(&args.tensor("grad_output")?.shape)
    } else {
        args.sizes("output_size")?
    };
    ensure!(counts.len() == count && sizes.iter().all(|size| *size != 0), "{source} cannot be pooled to {counts:?}");
    Ok(TensorType::new(source.dtype, planes.iter().chain(&counts)))
}

/// What one output position covers along one dim.
struct Coverage {
    positions: Vec<usize>,
    divisor: usize,
}

/// What each output position of a plane covers, always over three dims.
struct Patches {
    spans: [Vec<Coverage>; 3],
    sizes: [usize; 3],
    divisor: Option<f64>,
}

impl Patches {
    fn new(args: &Args<'_>, count: usize) -> Result<Patches> {
        let input = args.shape("self")?;
        let output = Sizes::new().shape(&pooled(args, count)?.shape)?;
        let windows = args.has("kernel_size").then(|| Window::of_pool(args, count)).transpose()?;
        let counts_padding = args.flag("count_include_pad")?;
        let divisor = args.has("divisor_override").then(|| args.float("divisor_override")).transpose()?;
        let mut patches = Patches {
            spans: [0; 3].map(|_| vec![Coverage { positions: vec![0], divisor: 1 }]),
            sizes: [1; 3],
            divisor,
        };
        for axis in 0..count {
            let size = input[input.len() - count + axis];
            let total = output[output.len() - count + axis];
            let span = |at: usize| {
                let window = windows.as_ref().map(|windows| windows[axis]);
                let positions: Vec<usize> = match window {
                    Some(window) => (0..window.kernel).filter_map(|tap| window.tap(at, tap, size)).collect(),
                    None => (at * size / total..((at + 1) * size).div_ceil(total)).collect(),
                };
                let padded = window.map(|window| window.kernel.min(size + 2 * window.padding - at * window.stride));
                Coverage { divisor: padded.filter(|_| counts_padding).unwrap_or(positions.len()), positions }
            };
            patches.spans[3 - count + axis] = (0..total).map(span).collect();
            patches.sizes[3 - count + axis] = size;
        }
        Ok(patches)
    }

    fn plane(&self) -> usize {
        self.sizes.iter().product()
    }

    /// Calls `visit` for each output in order, with its position and what it covers.
    #[inline(always)]
    fn for_each(&self, input_count: usize, mut visit: impl FnMut(usize, Patch<'_>)) {
        let [deep, tall, wide] = &self.spans;
        let mut at = 0;
        for start in (0..input_count).step_by(self.plane()) {
            for (deep, tall) in deep.iter().flat_map(|deep| tall.iter().map(move |tall| (deep, tall))) {
                for wide in wide {
                    visit(at, Patch { start, spans: [deep, tall, wide], of: self });
                    at += 1;
                }
            }
        }
    }
}

struct Patch<'a> {
    /// Where its plane starts in the input.
    start: usize,
    spans: [&'a Coverage; 3],
    of: &'a Patches,
}

impl Patch<'_> {
    /// Calls `visit` on each of its positions in the plane.
    #[inline(always)]
    fn for_each(&self, mut visit: impl FnMut(usize)) {
        let [deep, tall, wide] = self.spans;
        let [_, height, width] = self.of.sizes;
        for z in &deep.positions {
            for y in &tall.positions {
                wide.positions.iter().for_each(|x| visit((z * height + y) * width + x));
            }
        }
    }

    #[inline(always)]
    fn first(&self) -> Option<usize> {
        let [deep, tall, wide] = self.spans.map(|span| span.positions.first());
        Some((deep? * self.of.sizes[1] + tall?) * self.of.sizes[2] + wide?)
    }

    #[inline(always)]
    fn divisor(&self) -> f64 {
        self.of.divisor.unwrap_or(self.spans.iter().map(|span| span.divisor).product::<usize>() as f64)
    }
}

fn maximum<T: Element>(patches: Patches) -> Result<Kernel> {
    kernel(move |inputs, outputs| {
        let [values, indices] = outputs else { unreachable!("it has two results") };
        let (input, values, indices) =
            (inputs[0].as_slice::<T>(), values.as_mut_slice::<T>(), indices.as_mut_slice::<i64>());
        patches.for_each(input.len(), |at, patch| {
            let plane = &input[patch.start..];
            let mut best = patch.first().map_or((T::narrow(f64::NEG_INFINITY), 0), |first| (plane[first], first));
            patch.for_each(|position| {
                let value = plane[position];
                if value > best.0 || value.widen().is_nan() {
                    best = (value, position);
                }
            });
            (values[at], indices[at]) = (best.0, best.1 as i64);
        });
        Ok(())
    })
}

fn average<T: Element>(patches: Patches) -> Result<Kernel> {
    kernel(move |inputs, outputs| {
        let (input, output) = (inputs[0].as_slice::<T>(), outputs[0].as_mut_slice::<T>());
        patches.for_each(input.len(), |at, patch| {
            let plane = &input[patch.start..];
            let mut sum = 0.0;
            patch.for_each(|position| sum += plane[position].widen().to_f64());
            output[at] = T::narrow(sum / patch.divisor());
        });
        Ok(())
    })
}

fn spread(patches: Patches) -> Result<Kernel> {
    kernel(move |inputs, outputs| {
        let output = &mut outputs[0];
        output.bytes.fill(0);
        patches.for_each(output.numel(), |at, patch| {
            let share = inputs[0].get::<f64>(at) / patch.divisor();
            patch.for_each(|position| {
                output.set(patch.start + position, output.as_ref().get::<f64>(patch.start + position) + share)
            });
        });
        Ok(())
    })
}
