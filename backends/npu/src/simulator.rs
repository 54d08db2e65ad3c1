//! Runs instructions as the NPU would, with integers alone. A real plugin hands them to its driver here.

use std::time::Instant;

use depute::ir::{DelegatedOp, Sizes, Storage, TensorMut, TensorRef};
use depute::runtime::{BackendError, Context, Executable, Prepared};

use crate::isa::{IMAGE_MEMORY, Image, Instruction, Step, Term, WEIGHT_MEMORY, Window};

/// A loaded delegate.
#[derive(Clone)]
pub struct Firmware {
    pub steps: Vec<Step>,
    pub dram: Storage,
    pub ops: Vec<DelegatedOp>,
}

struct Chip {
    firmware: Firmware,
    sram: Vec<i8>,
    weights: Vec<i8>,
}

impl Executable for Firmware {
    fn prepare(&self, _: &Sizes, _threads: usize) -> Result<Box<dyn Prepared>, BackendError> {
        Ok(Box::new(Chip { firmware: self.clone(), sram: vec![0; IMAGE_MEMORY], weights: vec![0; WEIGHT_MEMORY] }))
    }
}

impl Prepared for Chip {
    fn run(
        &mut self,
        inputs: &[TensorRef<'_>],
        outputs: &mut [TensorMut<'_>],
        mut context: Context<'_>,
    ) -> Result<(), BackendError> {
        let Chip { firmware, sram, weights } = self;
        for Step { instruction, op } in &firmware.steps {
            context.check_interrupt()?;
            let start = Instant::now();
            match instruction {
                Instruction::Load { input, to } => {
                    sram[to.address..][..to.bytes()].copy_from_slice(inputs[*input].as_slice())
                }
                Instruction::Store { from, output } => {
                    outputs[*output].as_mut_slice().copy_from_slice(&sram[from.address..][..from.bytes()]);
                }
                Instruction::Fetch { address, bytes } => {
                    let tile = firmware.dram.bytes()?[*address..][..*bytes].iter();
                    weights[..*bytes].iter_mut().zip(tile).for_each(|(weight, byte)| *weight = byte.cast_signed());
                }
                _ => compute(instruction, sram, weights),
            }
            if let Some((profile, op)) = context.profile.as_mut().zip(op.and_then(|at| firmware.ops.get(at))) {
                profile.record_op(op, start, start.elapsed());
            }
        }
        Ok(())
    }
}

/// For one pixel of the output, the address of each pixel under the window. Padding has none.
fn taps(input: &Image, window: &Window, output: &Image, pixel: usize) -> Vec<Option<usize>> {
    let position = [pixel % output.pixels() / output.size[1], pixel % output.size[1]];
    let along = |axis: usize, tap: usize| {
        let padded = position[axis] * window.stride[axis] + tap * window.dilation[axis];
        padded.checked_sub(window.padding[axis]).filter(|at| *at < input.size[axis])
    };
    let address = |tap: usize| {
        let within = along(0, tap / window.size[1])? * input.size[1] + along(1, tap % window.size[1])?;
        Some(input.address + (pixel / output.pixels() * input.pixels() + within) * input.channels)
    };
    (0..window.size[0] * window.size[1]).map(address).collect()
}

fn scaled(term: &Term, sram: &[i8], element: usize) -> i64 {
    term.multiplier.apply(i64::from(sram[term.image.address + element]) - i64::from(term.image.zero_point))
}

fn compute(instruction: &Instruction, sram: &mut [i8], weights: &[i8]) {
    match instruction {
        Instruction::Transpose { from, to, to_channels_last } => {
            let [rows, columns] =
                if *to_channels_last { [from.channels, from.pixels()] } else { [from.pixels(), from.channels] };
            for at in 0..from.bytes() {
                let within = at % (rows * columns);
                sram[to.address + at - within + within % columns * rows + within / columns] = sram[from.address + at];
            }
        }
        Instruction::Add { terms, output } => {
            for at in 0..output.image.bytes() {
                sram[output.image.address + at] = output.round(terms.iter().map(|term| scaled(term, sram, at)).sum());
            }
        }
        Instruction::Pool { input, window, takes_largest, output } => {
            for pixel in 0..output.image.batch * output.image.pixels() {
                let taps = taps(&input.image, window, &output.image, pixel);
                for channel in 0..output.image.channels {
                    let values = taps
                        .iter()
                        .flatten()
                        .map(|tap| i64::from(sram[tap + channel]) - i64::from(input.image.zero_point));
                    let pooled = if *takes_largest { values.max().unwrap_or(i32::MIN.into()) } else { values.sum() };
                    let at = output.image.address + pixel * output.image.channels + channel;
                    sram[at] = output.round(input.multiplier.apply(pooled));
                }
            }
        }
        Instruction::Convolve { input, window, groups, first, channels, residual, output } => {
            let depth = input.channels / groups;
            let mut patch: Vec<i16> = Vec::new();
            for pixel in 0..output.image.batch * output.image.pixels() {
                let taps = taps(input, window, &output.image, pixel);
                let mut gathered = None;
                for ((channel, (bias, multiplier)), filter) in
                    (*first..).zip(channels).zip(weights.chunks(taps.len() * depth))
                {
                    let group = channel / (output.image.channels / groups);
                    if gathered.replace(group) != Some(group) {
                        patch.clear();
                        for tap in &taps {
                            let values = tap.map_or(&[][..], |tap| &sram[tap + group * depth..][..depth]);
                            patch.extend(values.iter().map(|value| i16::from(*value) - input.zero_point as i16));
                            patch.resize(patch.len() + depth - values.len(), 0);
                        }
                    }
                    let sum: i32 =
                        patch.iter().zip(filter).map(|(value, weight)| i32::from(*value) * i32::from(*weight)).sum();
                    let at = pixel * output.image.channels + channel;
                    let added = residual.as_ref().map_or(0, |term| scaled(term, sram, at));
                    sram[output.image.address + at] = output.round(multiplier.apply(i64::from(sum) + bias) + added);
                }
            }
        }
        Instruction::Load { .. } | Instruction::Store { .. } | Instruction::Fetch { .. } => {}
    }
}
