//! Runs the bodies of control-flow ops.

use std::sync::Arc;

use depute_ir::ops::Control;
use depute_ir::{Buffer, NodeView, TensorRef, TensorType};

use super::frame::{Frame, recycle};
use super::memory::byte_count;
use super::step::{Resources, mismatch};
use crate::Result;
use crate::plan::GraphPlan;

/// Changed weights may keep a loop from ever ending, so it checks their files this often.
const PASSES_PER_FILE_CHECK: usize = 256;

/// A session's frames for the bodies of one control-flow node.
pub(crate) struct Bodies {
    control: Control,
    frames: Vec<Frame>,
    /// The shape of each result in the current call.
    pub shapes: Vec<Vec<usize>>,
    /// Where a loop puts the next carried values while it still reads the current ones.
    next: Vec<Buffer>,
    arguments: Vec<TensorRef<'static>>,
}

fn store(buffer: &mut Buffer, bytes: &[u8]) -> Result<()> {
    buffer.reserve(bytes.len())?;
    buffer[..bytes.len()].copy_from_slice(bytes);
    Ok(())
}

fn is_true(tensor: TensorRef<'_>) -> bool {
    tensor.numel() > 0 && tensor.get::<f64>(0) != 0.0
}

impl Bodies {
    pub fn new(control: Control, bodies: &[Arc<GraphPlan>]) -> Bodies {
        Bodies {
            control,
            frames: bodies.iter().cloned().map(Frame::new).collect(),
            shapes: Default::default(),
            next: Default::default(),
            arguments: Default::default(),
        }
    }

    pub fn run(
        &mut self,
        node: NodeView<'_>,
        operands: &[TensorRef<'_>],
        results: &mut [Buffer],
        resources: &mut Resources,
    ) -> Result<()> {
        self.shapes.resize(results.len(), Vec::new());
        if matches!(self.control, Control::Cond | Control::Call) {
            return self.branch(node, operands, results, resources);
        }
        let count = |name| node.args().map_or(0, |args| args.list(name).len());
        let (carried, rest) = operands.split_at(count("carried"));
        let (xs, passed) = rest.split_at(count("xs"));
        for ((shape, declared), result) in self.shapes.iter_mut().zip(node.val.tensors()).zip(&mut *results) {
            shape.clear();
            for dim in declared.shape.iter() {
                shape.push(resources.sizes.count(dim)?);
            }
            result.reserve(byte_count(declared.dtype, shape))?;
        }
        self.next.resize_with(carried.len(), Buffer::default);
        let (current, stacked) = results.split_at_mut(carried.len());
        for ((buffer, initial), declared) in current.iter_mut().zip(carried).zip(node.val.tensors()) {
            check(declared, initial.shape, node, resources)?;
            store(buffer, initial.bytes)?;
        }
        let rows = xs.first().map(|first| first.shape[0]);
        if let Some(ragged) = xs.iter().find(|x| Some(x.shape[0]) != rows) {
            return Err(mismatch(&TensorType::new(ragged.dtype, rows), ragged.shape, node));
        }
        for row in 0..rows.unwrap_or(usize::MAX) {
            resources.interrupt.check()?;
            if (row + 1).is_multiple_of(PASSES_PER_FILE_CHECK) {
                resources.files.check()?;
            }
            let mut arguments = recycle(std::mem::take(&mut self.arguments));
            arguments.extend(
                carried.iter().zip(&*current).map(|(like, now)| TensorRef { bytes: &now[..like.bytes.len()], ..*like }),
            );
            arguments.extend(xs.iter().map(|x| {
                let shape = &x.shape[1..];
                let length = x.bytes.len() / x.shape[0];
                TensorRef { dtype: x.dtype, shape, bytes: &x.bytes[row * length..][..length] }
            }));
            arguments.extend_from_slice(passed);
            let goes_on = self.pass(node, row, &arguments, stacked, resources);
            self.arguments = recycle(arguments);
            if !goes_on? {
                break;
            }
            // Copied rather than swapped, since a buffer must keep the room that other values have reserved in it.
            carried
                .iter()
                .zip(&mut *current)
                .zip(&self.next)
                .try_for_each(|((like, now), next)| store(now, &next[..like.bytes.len()]))?;
        }
        Ok(())
    }

    fn branch(
        &mut self,
        node: NodeView<'_>,
        operands: &[TensorRef<'_>],
        results: &mut [Buffer],
        resources: &mut Resources,
    ) -> Result<()> {
        let (frame, passed) = match self.control {
            Control::Cond => (&mut self.frames[usize::from(!is_true(operands[0]))], &operands[1..]),
            _ => (&mut self.frames[0], operands),
        };
        frame.run(passed, resources)?;
        for (position, declared) in node.val.tensors().iter().enumerate() {
            let output = frame.output(position, passed);
            for (dim, size) in declared.shape.iter().zip(output.shape) {
                if let Some(symbol) = dim.as_symbol().filter(|symbol| node.defines().contains(symbol)) {
                    resources.define(symbol, *size as i64, node)?;
                }
            }
            check(declared, output.shape, node, resources)?;
            output.shape.clone_into(&mut self.shapes[position]);
            store(&mut results[position], output.bytes)?;
        }
        Ok(())
    }

    /// One pass of a loop. It gives false, and does nothing, if the loop's condition has ended it.
    fn pass(
        &mut self,
        node: NodeView<'_>,
        row: usize,
        arguments: &[TensorRef<'_>],
        stacked: &mut [Buffer],
        resources: &mut Resources,
    ) -> Result<bool> {
        let Some((body, conditions)) = self.frames.split_last_mut() else { return Ok(false) };
        for condition in conditions {
            condition.run(arguments, resources)?;
            if !is_true(condition.output(0, arguments)) {
                return Ok(false);
            }
        }
        body.run(arguments, resources)?;
        for (position, declared) in node.val.tensors().iter().enumerate() {
            let output = body.output(position, arguments);
            let stack = position.checked_sub(self.next.len());
            if output.shape != &self.shapes[position][usize::from(stack.is_some())..] {
                return Err(mismatch(declared, output.shape, node));
            }
            match stack {
                Some(stack) => {
                    stacked[stack][row * output.bytes.len()..][..output.bytes.len()].copy_from_slice(output.bytes)
                }
                None => store(&mut self.next[position], output.bytes)?,
            }
        }
        Ok(true)
    }
}

fn check(declared: &TensorType, shape: &[usize], node: NodeView<'_>, resources: &Resources) -> Result<()> {
    if resources.fits(&declared.shape, shape) { Ok(()) } else { Err(mismatch(declared, shape, node)) }
}
