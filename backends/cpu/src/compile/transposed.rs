//! A transposed convolution as ordinary ones.
//!
//! With stride `s` and dilation `d`, tap `t` carries input `i` to output `i*s + t*d`. So the outputs of one *phase*,
//! which is their remainder by `s`, are an ordinary convolution with the taps of that phase, reversed. Neighbouring
//! phases whose taps lie alike run as one convolution with more channels, and then all are interleaved. No filter is
//! padded with zeros, which would turn an infinity into NaN where it does not reach.

use depute_ir::ops::{Convolution, Window};
use depute_ir::{Arg, Builder, DType, Dim, NodeId, NodeView, Result, Tensor, TensorType, args};

use super::is_finite_constant;
use crate::options::Arithmetic;

/// Neighbouring phases along one axis that have equally many taps, at the same distances.
#[derive(Debug, PartialEq)]
struct PhaseGroup {
    phases: usize,
    /// How many inputs back each tap reads, the furthest first.
    lags: Vec<usize>,
    /// For each phase, its tap at each lag.
    taps: Vec<i64>,
}

impl PhaseGroup {
    fn all(window: Window) -> Vec<PhaseGroup> {
        let mut taps_of_phase = vec![Vec::new(); window.stride];
        for tap in (0..window.kernel).rev() {
            taps_of_phase[tap * window.dilation % window.stride].push(tap);
        }
        let mut groups: Vec<PhaseGroup> = Vec::new();
        for own in taps_of_phase {
            let lags: Vec<usize> = own.iter().map(|tap| tap * window.dilation / window.stride).collect();
            let taps = own.iter().map(|tap| *tap as i64);
            match groups.last_mut().filter(|group| group.lags == lags) {
                Some(group) => {
                    group.phases += 1;
                    group.taps.extend(taps);
                }
                None => groups.push(PhaseGroup { phases: 1, lags, taps: taps.collect() }),
            }
        }
        groups
    }

    fn dilation(&self) -> usize {
        if let [further, nearer, ..] = self.lags[..] { further - nearer } else { 1 }
    }
}

/// One spatial axis of the convolution.
struct SpatialAxis {
    window: Window,
    groups: Vec<PhaseGroup>,
    /// How many more outputs each phase has than there are inputs.
    overhang: Dim,
    /// The number of outputs in each phase.
    steps: Dim,
}

struct Transposed {
    input: NodeId,
    weight: NodeId,
    bias: Option<NodeId>,
    channel_groups: Dim,
    /// The channels that each of those groups takes and gives.
    taken: Dim,
    given: Dim,
    axes: Vec<SpatialAxis>,
    result: TensorType,
}

/// `None` if `call` is an ordinary convolution already, or must stay as it is.
pub fn as_direct(builder: &mut Builder, call: NodeId, arithmetic: Arithmetic) -> Result<Option<NodeId>> {
    let Some(transposed) = Transposed::of(builder.node(call), arithmetic)? else { return Ok(None) };
    let phases = transposed.phases(builder, &[])?;
    let image = transposed.interleaved(builder, phases)?;
    builder.refine(image, transposed.result.into())?;
    Ok(Some(image))
}

/// A stride beyond this is left to the reference kernel, since each phase costs some planning.
const MOST_PHASES: usize = 1 << 16;

impl Transposed {
    fn of(node: NodeView<'_>, arithmetic: Arithmetic) -> Result<Option<Transposed>> {
        let Some(args) = node.args() else { return Ok(None) };
        let Some(result) = node.tensor() else { return Ok(None) };
        let Convolution { windows, groups, transposed, .. } = Convolution::of(&args)?;
        if !transposed || windows.iter().any(|window| window.stride > MOST_PHASES) {
            return Ok(None);
        }
        // The zeros around the input meet the filter, which gives NaN if that is not finite.
        let weight = node.sibling(args.operand("weight")?);
        let must_be_known_finite = weight.as_constant().is_some() || arithmetic == Arithmetic::Exact;
        if must_be_known_finite && !is_finite_constant(weight) {
            return Ok(None);
        }
        let input = args.tensor("input")?;
        let extra_outputs = args.ints("output_padding")?.into_iter().max().unwrap_or(0);
        let axis = |(window, size): (Window, &Dim)| {
            let overhang = (Dim::from(window.span()) - 1 + extra_outputs).floor_div(window.stride);
            SpatialAxis { window, groups: PhaseGroup::all(window), steps: size + &overhang, overhang }
        };
        let filter = &args.tensor("weight")?.shape;
        Ok(Some(Transposed {
            input: args.operand("input")?,
            weight: weight.id(),
            bias: args.get("bias").as_operand(),
            channel_groups: groups.into(),
            taken: filter[0].floor_div(groups),
            given: filter[1].clone(),
            axes: windows.into_iter().zip(&input.shape[2..]).map(axis).collect(),
            result: result.clone(),
        }))
    }

    /// The outputs of the `chosen` groups along the first axes and of all phases along the others, as
    /// `[batch, steps..., channel group, phases..., channel]`.
    fn phases(&self, builder: &mut Builder, chosen: &[&PhaseGroup]) -> Result<NodeId> {
        let Some(axis) = self.axes.get(chosen.len()) else { return self.convolve(builder, chosen) };
        let parts = axis.groups.iter().map(|group| self.phases(builder, &[chosen, &[group]].concat()));
        match parts.collect::<Result<Vec<NodeId>>>()?[..] {
            [only] => Ok(only),
            ref parts => builder.call("aten.cat", args![parts, self.axes.len() + 2 + chosen.len()]),
        }
    }

    fn convolve(&self, builder: &mut Builder, chosen: &[&PhaseGroup]) -> Result<NodeId> {
        let count = self.axes.len();
        let phases: Vec<Dim> = chosen.iter().map(|group| group.phases.into()).collect();
        let channels =
            [std::slice::from_ref(&self.channel_groups), &phases[..], std::slice::from_ref(&self.given)].concat();
        let pixels = self.result.shape[..1].iter().chain(self.axes.iter().map(|axis| &axis.steps));
        let shape: Vec<Dim> = pixels.chain(&channels).cloned().collect();
        let bias = self.bias.map(|bias| self.bias_of_each_phase(builder, bias, &channels)).transpose()?;
        if chosen.iter().any(|group| group.lags.is_empty()) {
            let start = bias.map_or_else(|| builder.call("aten.scalar_tensor", args![0, self.result.dtype]), Ok)?;
            return builder.call("aten.expand", args![start, shape]);
        }

        let margins = |(axis, group): (&SpatialAxis, &&PhaseGroup)| {
            [Dim::from(group.lags[0]), &axis.overhang - group.lags[group.lags.len() - 1]]
        };
        let padding: Vec<Dim> = self.axes.iter().zip(chosen).rev().flat_map(margins).collect();
        let input = builder.call("aten.constant_pad_nd", args![self.input, padding])?;
        let filter = self.filter(builder, chosen)?;
        let bias = bias.map(|bias| builder.call("aten.view", args![bias, [-1]])).transpose()?;
        let dilations: Vec<usize> = chosen.iter().map(|group| group.dilation()).collect();
        let settings = args![[1], [0], dilations, false, [0], &self.channel_groups];
        let outputs = builder.call("aten.convolution", [args![input, filter, bias], settings].concat())?;
        let channels_last: Vec<usize> = [0].into_iter().chain(2..count + 2).chain([1]).collect();
        let outputs = builder.call("aten.permute", args![outputs, channels_last])?;
        builder.call("aten.view", args![outputs, shape])
    }

    fn bias_of_each_phase(&self, builder: &mut Builder, bias: NodeId, channels: &[Dim]) -> Result<NodeId> {
        let mut shape = channels.to_vec();
        shape[1..=self.axes.len()].fill(1.into());
        let bias = builder.call("aten.view", args![bias, shape])?;
        builder.call("aten.expand", args![bias, channels])
    }

    /// An ordinary filter whose output channels run over the channel groups, the phases and a group's channels.
    fn filter(&self, builder: &mut Builder, chosen: &[&PhaseGroup]) -> Result<NodeId> {
        let mut filter = self.weight;
        let mut split = vec![self.channel_groups.clone(), self.taken.clone(), self.given.clone()];
        let mut merged = vec![&self.channel_groups * &self.given, self.taken.clone()];
        for (axis, group) in chosen.iter().enumerate() {
            let taps = builder.constant("taps", Tensor::from_values(DType::I64, &[group.taps.len()], &group.taps)?);
            filter = builder.call("aten.index_select", args![filter, axis + 2, taps])?;
            split.extend([group.phases, group.lags.len()].map(Dim::from));
            merged[0] = &merged[0] * group.phases;
            merged.push(group.lags.len().into());
        }
        let every_other = |first: usize| (0..chosen.len()).map(move |axis| first + 2 * axis);
        let order: Vec<usize> = [0].into_iter().chain(every_other(3)).chain([2, 1]).chain(every_other(4)).collect();
        let filter = builder.call("aten.view", args![filter, split])?;
        let filter = builder.call("aten.permute", args![filter, order])?;
        builder.call("aten.view", args![filter, merged])
    }

    /// The result. Its channels stay last in memory, which is how the next convolution wants them.
    fn interleaved(&self, builder: &mut Builder, phases: NodeId) -> Result<NodeId> {
        let count = self.axes.len();
        let steps_and_phases = (0..count).flat_map(|axis| [1 + axis, count + 2 + axis]);
        let order: Vec<usize> = [0].into_iter().chain(steps_and_phases).chain([count + 1, 2 * count + 2]).collect();
        let uncropped: Vec<Dim> = self.axes.iter().map(|axis| &axis.steps * axis.window.stride).collect();
        let shape = [&self.result.shape[..1], &uncropped, &self.result.shape[1..2]].concat();
        let channels_second: Vec<usize> = [0, count + 1].into_iter().chain(1..=count).collect();

        let image = builder.call("aten.permute", args![phases, order])?;
        let image = builder.call("aten.view", args![image, shape])?;
        let mut image = builder.call("aten.permute", args![image, channels_second])?;
        for (dim, axis) in (2..).zip(&self.axes) {
            let crop: Vec<Arg> = args![image, dim, axis.window.padding, &self.result.shape[dim]];
            image = builder.call("aten.narrow", crop)?;
        }
        Ok(image)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_tap_belongs_to_one_phase_and_none_is_made_up() {
        let groups = |kernel, stride, dilation| PhaseGroup::all(Window { kernel, stride, padding: 0, dilation });
        let group = |phases, lags: &[usize], taps: &[i64]| PhaseGroup { phases, lags: lags.into(), taps: taps.into() };
        assert_eq!(groups(4, 2, 1), [group(2, &[1, 0], &[2, 0, 3, 1])]);
        assert_eq!(groups(3, 2, 1), [group(1, &[1, 0], &[2, 0]), group(1, &[0], &[1])]);
        assert_eq!(groups(3, 2, 2), [group(1, &[2, 1, 0], &[2, 1, 0]), group(1, &[], &[])]);
        assert_eq!(groups(3, 2, 3), [group(1, &[3, 0], &[2, 0]), group(1, &[1], &[1])]);
    }
}
