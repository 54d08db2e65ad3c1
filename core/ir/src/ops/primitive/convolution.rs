use super::window::per_axis;
use super::{Args, Kernel, Table, Window, kernel};
use crate::error::{ensure, unsupported};
use crate::ops::axes;
use crate::{Dim, Result, Scalar, Sizes, Strided, TensorType, Val};

pub(super) fn register(table: &mut Table) {
    table
        .contraction(
            "aten.convolution.default(Tensor input, Tensor weight, Tensor? bias, SymInt[] stride, SymInt[] padding, SymInt[] dilation, bool transposed, SymInt[] output_padding, SymInt groups) -> Tensor",
            shape,
            depth,
            |args| by_class!(args.tensor("input")?.dtype, convolve(args)),
        )
        .axes(axes::convolution);
}

/// The arguments of `aten.convolution`, checked and with one entry for each spatial dim.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Convolution {
    /// How the kernel slides.
    pub windows: Vec<Window>,
    /// The number of independent groups of channels.
    pub groups: usize,
    /// Whether each input is spread over a window of the output, rather than the reverse.
    pub transposed: bool,
    output_padding: Vec<usize>,
}

impl Convolution {
    /// Reads the arguments of a call.
    pub fn of(args: &Args<'_>) -> Result<Convolution> {
        let weight = args.tensor("weight")?;
        ensure!(weight.rank() >= 3, "{weight} is no convolution kernel");
        let kernels = Sizes::new().shape(&weight.shape[2..]).map_err(|_| unsupported!("the kernel's size varies"))?;
        let count = kernels.len();
        let groups = args.size("groups")?.as_const();
        let groups = groups.ok_or_else(|| unsupported!("the number of groups varies"))?;
        ensure!(groups > 0, "there must be at least one group");
        Ok(Convolution {
            windows: Window::all(args, &kernels, &vec![1; count])?,
            groups: groups as usize,
            transposed: args.flag("transposed")?,
            output_padding: per_axis(args, "output_padding", count, 0, &vec![0; count])?,
        })
    }
}

fn shape(args: &Args<'_>) -> Result<Val> {
    let input = args.tensor("input")?;
    let weight = args.tensor("weight")?;
    let convolution = Convolution::of(args)?;
    let first = weight.shape[0].clone();
    let second = &weight.shape[1] * convolution.groups;
    let divides = first.modulo(convolution.groups).may_equal(&0.into());
    let (taken, given) = if convolution.transposed { (first, second) } else { (second, first) };
    let fits =
        input.rank() == weight.rank() && input.dtype == weight.dtype && input.shape[1].may_equal(&taken) && divides;
    ensure!(fits, "{input} cannot be convolved with {weight} in {} groups", convolution.groups);
    ensure!(
        !args.has("bias") || args.tensor("bias")?.numel().may_equal(&given),
        "the bias does not fit {given} channels"
    );
    let mut shape = vec![input.shape[0].clone(), given];
    for ((size, window), extra) in input.shape[2..].iter().zip(&convolution.windows).zip(&convolution.output_padding) {
        shape.push(match convolution.transposed {
            true => (size - 1) * window.stride + window.span() + *extra - 2 * window.padding,
            false => window.count(size, false)?,
        });
    }
    Ok(TensorType::new(input.dtype, shape).into())
}

fn depth(args: &Args<'_>) -> Result<Dim> {
    let weight = args.tensor("weight")?;
    let convolution = Convolution::of(args)?;
    if !convolution.transposed {
        return Ok(Dim::product(&weight.shape[1..]));
    }
    let spread =
        convolution.windows.iter().fold(Dim::from(convolution.groups), |product, window| product * window.stride);
    Ok((&weight.shape[0] * Dim::product(&weight.shape[2..])).ceil_div(spread))
}

/// Consecutive windows along the last dim, and the positions that one tap of theirs touches.
struct WindowRun {
    first_window: usize,
    first_position: usize,
    length: usize,
}

/// For each tap, in row-major order, the runs that lie inside the padding.
fn runs_by_tap(windows: &[Window], counts: &[usize], sizes: &[usize]) -> Vec<Vec<WindowRun>> {
    let mut by_tap = vec![vec![WindowRun { first_window: 0, first_position: 0, length: 1 }]];
    for (axis, window) in windows.iter().enumerate() {
        let count = counts[axis];
        let size = sizes[axis];
        let is_last = axis + 1 == windows.len();
        let extend = |outer: &[WindowRun], tap: usize| {
            let inside: Vec<_> = (0..count).filter_map(|at| Some((at, window.tap(at, tap, size)?))).collect();
            let starts = &inside[..if is_last { inside.len().min(1) } else { inside.len() }];
            let pairs = outer.iter().flat_map(|run| starts.iter().map(move |start| (run, start)));
            let run = |(run, (at, position)): (&WindowRun, &(usize, usize))| WindowRun {
                first_window: run.first_window * count + at,
                first_position: run.first_position * size + position,
                length: inside.len(),
            };
            pairs.map(run).collect()
        };
        by_tap = by_tap.iter().flat_map(|outer| (0..window.kernel).map(|tap| extend(outer, tap))).collect();
    }
    by_tap
}

fn convolve<S: Scalar>(args: &Args<'_>) -> Result<Kernel> {
    let Convolution { windows, groups, transposed, .. } = Convolution::of(args)?;
    let input = args.shape("input")?;
    let output = shape(args)?.tensors()[0].static_shape().unwrap_or_default();
    let (counts, sizes) = if transposed { (&input, &output) } else { (&output, &input) };
    let taps = runs_by_tap(&windows, &counts[2..], &sizes[2..]);
    let stride = windows[windows.len() - 1].stride;
    let plane = |shape: &[usize]| Strided::contiguous(&shape[2..]).numel();
    let taken = input[1] / groups;
    let given = output[1] / groups;
    let in_plane = plane(&input);
    let mut sample = vec![S::default(); input[1] * in_plane];
    let mut sums = vec![S::default(); plane(&output)];
    kernel(move |inputs, outputs| {
        for (batch, channel) in (0..output[0]).flat_map(|batch| (0..output[1]).map(move |channel| (batch, channel))) {
            if channel == 0 {
                let start = batch * sample.len();
                sample.iter_mut().zip(start..).for_each(|(value, at)| *value = inputs[0].get(at));
            }
            sums.fill(inputs.get(2).map_or(S::default(), |bias| bias.get(channel)));
            for source in 0..taken {
                let absolute = channel / given * taken + source;
                let filter = if transposed { absolute * given + channel % given } else { channel * taken + source };
                for (tap, runs) in taps.iter().enumerate() {
                    let weight = inputs[1].get::<S>(filter * taps.len() + tap);
                    add_tap(&mut sums, &sample[absolute * in_plane..], weight, runs, stride, transposed);
                }
            }
            sums.iter()
                .zip((batch * output[1] + channel) * sums.len()..)
                .for_each(|(sum, at)| outputs[0].set(at, *sum));
        }
        Ok(())
    })
}

fn add_tap<S: Scalar>(sums: &mut [S], plane: &[S], weight: S, runs: &[WindowRun], stride: usize, transposed: bool) {
    let add = |(sum, value): (&mut S, &S)| *sum = sum.plus(weight.times(*value));
    for &WindowRun { first_window, first_position, length } in runs {
        if transposed {
            sums[first_position..].iter_mut().step_by(stride).zip(&plane[first_window..][..length]).for_each(add);
        } else if stride == 1 {
            sums[first_window..][..length].iter_mut().zip(&plane[first_position..]).for_each(add);
        } else {
            sums[first_window..][..length].iter_mut().zip(plane[first_position..].iter().step_by(stride)).for_each(add);
        }
    }
}
