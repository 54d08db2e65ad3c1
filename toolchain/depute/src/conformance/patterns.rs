//! Programs that match a backend's own patterns. Each call is drawn from its op's schema until it matches.

use std::collections::HashMap;

use depute_ir::ops::Parameter;
use depute_ir::{Arg, Builder, DType, NodeId, Op, Rewriter, TensorType, passes};
use depute_partitioners::{Pattern, Sketch};

use super::samples::{Dice, Draw, SHAPES, runs};
use crate::Program;

const SAMPLES: usize = 24;
const DRAWS_OF_A_PROGRAM: usize = 400;
const DRAWS_OF_A_CALL: usize = 60;
/// Beside the shapes of one-op samples, these suit layers.
const LARGER_SHAPES: [&[usize]; 5] = [&[1, 8, 9, 7], &[2, 16, 6, 6], &[1, 3, 12, 12], &[2, 8, 11], &[4, 32]];
const DTYPES: [DType; 6] = [DType::F32, DType::F32, DType::F32, DType::F32, DType::F16, DType::I8];

pub fn samples_of(pattern: &Pattern) -> Vec<Program> {
    let mut dice = Dice::seeded_by(&[&pattern.to_string()]);
    let shapes: Vec<&[usize]> = SHAPES.into_iter().chain(LARGER_SHAPES).chain(LARGER_SHAPES).collect();
    let draw = |_| {
        let shape = dice.pick(&shapes);
        let dtype = dice.pick(&DTYPES);
        PatternDraw { dice: &mut dice, builder: Builder::new(), dtype, shape, drawn: HashMap::new() }.program(pattern)
    };
    (0..DRAWS_OF_A_PROGRAM).filter_map(draw).filter(runs).take(SAMPLES).collect()
}

struct PatternDraw<'a> {
    dice: &'a mut Dice,
    builder: Builder,
    dtype: DType,
    /// That of the first input.
    shape: &'a [usize],
    /// A pattern that occurs twice stands for one value.
    drawn: HashMap<usize, NodeId>,
}

impl PatternDraw<'_> {
    fn program(mut self, pattern: &Pattern) -> Option<Program> {
        let result = self.value(pattern, None, "input")?;
        let graph = passes::remove_dead_nodes(self.builder.finish(vec![result]));
        // Draws that failed have left inputs behind.
        let use_counts = graph.use_counts();
        let mut rewriter = Rewriter::new();
        for node in graph.nodes().filter(|node| !node.is_leaf() || use_counts[node.id().index()] > 0) {
            rewriter.keep(node).ok()?;
        }
        Program::new(rewriter.finish(&graph).ok()?).ok()
    }

    /// `first` is the first tensor of the call that will read it as the parameter `name`.
    fn value(&mut self, pattern: &Pattern, first: Option<&TensorType>, name: &str) -> Option<NodeId> {
        if let Some(earlier) = self.drawn.get(&pattern.address()) {
            return Some(*earlier);
        }
        let value = match pattern.sketch() {
            Sketch::Value { is_constant } => self.leaf(first, name, is_constant)?,
            Sketch::OneOf(alternatives) => {
                let chosen = self.dice.pick(alternatives);
                self.value(&chosen, first, name)?
            }
            Sketch::Call { overloads, operands } if !overloads.is_empty() => {
                (0..DRAWS_OF_A_CALL).find_map(|_| self.matching_call(pattern, &overloads, operands))?
            }
            Sketch::Call { .. } => return None,
        };
        self.drawn.insert(pattern.address(), value);
        Some(value)
    }

    /// A failed draw keeps the calls that it made of its operands, and forgets its own leaves.
    fn matching_call(&mut self, pattern: &Pattern, overloads: &[&Op], operands: &[Pattern]) -> Option<NodeId> {
        let op = self.dice.pick(overloads);
        let is_new_leaf = |operand: &&Pattern| {
            matches!(operand.sketch(), Sketch::Value { .. }) && !self.drawn.contains_key(&operand.address())
        };
        let new_leaves: Vec<usize> = operands.iter().filter(is_new_leaf).map(Pattern::address).collect();
        let value = self.call(op, operands).filter(|value| pattern.match_at(self.builder.node(*value)).is_some());
        if value.is_none() {
            new_leaves.iter().for_each(|leaf| _ = self.drawn.remove(leaf));
        }
        value
    }

    fn call(&mut self, op: &Op, operands: &[Pattern]) -> Option<NodeId> {
        let mut operands = operands.iter();
        let mut first: Option<TensorType> = None;
        let mut args = Vec::new();
        for parameter in op.schema().parameters() {
            let name = parameter.name();
            let is_tensor = parameter.kind().starts_with("Tensor");
            let arg = match parameter.kind() {
                _ if !is_tensor => self.number(parameter, first.as_ref())?,
                kind if kind.contains('[') => {
                    let items = operands.by_ref().map(|item| self.value(item, None, name).map(Arg::from));
                    Arg::List(items.collect::<Option<_>>()?)
                }
                kind => match operands.next() {
                    Some(operand) => self.value(operand, first.as_ref(), name)?.into(),
                    None if kind.ends_with('?') && !name.starts_with("running") && self.dice.pick(&[true, false]) => {
                        Arg::None
                    }
                    None => self.leaf(first.as_ref(), name, first.is_some() && name != "other")?.into(),
                },
            };
            first = first.or_else(|| self.builder.node(arg.as_operand()?).tensor().cloned());
            args.push(arg);
        }
        let call = self.builder.call_op(op, args).ok()?;
        self.builder.elements(call).ok()?.as_slice().first().copied()
    }

    fn number(&mut self, parameter: &Parameter, first: Option<&TensorType>) -> Option<Arg> {
        // A layer is for inference.
        if ["training", "train", "transposed"].contains(&parameter.name()) {
            return Some(false.into());
        }
        let shape = first.and_then(TensorType::static_shape).unwrap_or_default();
        Draw { dice: self.dice, builder: &mut self.builder, dtype: self.dtype, shape: &shape }.arg(parameter)
    }

    fn leaf(&mut self, first: Option<&TensorType>, name: &str, is_constant: bool) -> Option<NodeId> {
        let shape = match first {
            Some(first) => self.related_shape(&first.static_shape()?, name),
            None => self.shape.to_vec(),
        };
        let dtype = match name {
            "index" | "indices" => DType::I64,
            "mask" | "condition" => DType::Bool,
            _ => first.map_or(self.dtype, |first| first.dtype),
        };
        if !is_constant {
            return Some(self.builder.input(name, TensorType::new(dtype, shape)));
        }
        let range = if name == "running_var" || !dtype.is_float() { 0.5..=2.0 } else { -1.0..=1.0 };
        Some(self.builder.constant(name, self.dice.floats(dtype, &shape, range).ok()?))
    }

    /// Filters and matrices keep the number of channels, so that a bias and a residual fit.
    fn related_shape(&mut self, first: &[usize], name: &str) -> Vec<usize> {
        let channels = first.get(1).copied().unwrap_or(1);
        let last = first.last().copied().unwrap_or(1);
        let window = vec![self.dice.pick(&[1, 3]); first.len().saturating_sub(2)];
        let filter = [&[channels, channels], &window[..]].concat();
        match name {
            "running_mean" | "running_var" => vec![channels],
            "bias" => self.dice.pick(&[vec![channels], vec![last]]),
            "weight" => self.dice.pick(&[filter, vec![last, last], vec![channels], vec![last]]),
            _ => self.dice.pick(&[first.to_vec(), first.to_vec(), vec![last], vec![last, last]]),
        }
    }
}
