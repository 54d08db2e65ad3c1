//! The way from PyTorch's training IR, which writes in place and through views, to a functional graph.

mod complex;
mod foreach;
mod resolve;
mod view;

use std::sync::Arc;

use hashbrown::HashMap;

use crate::error::{invalid, unsupported};
use crate::ops::Args;
use crate::{
    Arg, Builder, Cast, CastRule, DType, Error, Graph, Layout, NodeId, Op, Result, Symbol, TensorType, Val, passes,
};
use resolve::Resolved;
use view::{RecordedView, ViewCall};

/// A write costs a step for each view up to the base, so a longer chain of views is replaced by one strided view.
const MOST_VIEW_DEPTH: usize = 8;

/// Takes calls as PyTorch runs them eagerly, and builds the functional graph that gives the same values.
///
/// A tensor is a *variable*, named by the node that first gave it. A write gives the variable's base a new value, and a
/// view is taken again from the new base when it is next read. Written inputs and weights become write-backs.
#[derive(Default)]
pub struct Functionalizer {
    builder: Builder,
    views: HashMap<NodeId, RecordedView>,
    /// The latest value of each base that has been written.
    written: HashMap<NodeId, NodeId>,
    /// The leaf that each variable is, after `t_` or a like op has changed that leaf's strides.
    restrided: HashMap<NodeId, NodeId>,
}

/// One call in the training IR.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Invocation<'a> {
    /// The op's full name, such as `aten.add_.Tensor`.
    pub target: &'a str,
    /// The arguments by name. Operands are variables.
    pub args: Vec<(&'a str, Arg)>,
    /// What PyTorch recorded as the result. It is checked, and lets an unknown op be carried as opaque.
    pub recorded: Option<Val>,
    /// The symbols in `recorded` that this call defines.
    pub defines: Vec<Symbol>,
    /// Whether an op that may or may not give a view, such as `reshape`, copied.
    pub copied: bool,
    /// Whether the dtypes in `recorded` are checked as well as its shapes.
    pub trusts_dtypes: bool,
    /// Whether `recorded` is checked at all.
    pub trusts_shapes: bool,
}

impl<'a> Invocation<'a> {
    /// A call of which nothing was recorded.
    pub fn new(target: &'a str, args: Vec<(&'a str, Arg)>) -> Self {
        Invocation {
            target,
            args,
            recorded: None,
            defines: Vec::new(),
            copied: false,
            trusts_dtypes: true,
            trusts_shapes: true,
        }
    }
}

impl Functionalizer {
    /// Starts from a builder, whose nodes are all variables that view nothing.
    pub fn new(builder: Builder) -> Self {
        Functionalizer { builder, ..Self::default() }
    }

    /// The graph so far. Each node added here is a new variable.
    pub fn builder(&mut self) -> &mut Builder {
        &mut self.builder
    }

    /// A node of the graph so far.
    pub fn node(&self, id: NodeId) -> crate::NodeView<'_> {
        self.builder.node(id)
    }

    /// The nodes so far.
    pub fn nodes(&self) -> impl Iterator<Item = crate::NodeView<'_>> {
        (0..self.builder.node_count()).map(|index| self.node(NodeId::new(index)))
    }

    /// Runs a call and gives the variables that it returns.
    pub fn call(&mut self, invocation: Invocation<'_>) -> Result<Vec<NodeId>> {
        self.call_with_casts(invocation, None)
    }

    /// Runs a call under the rule of the autocast block that it is in, if any.
    pub fn call_with_casts(&mut self, mut invocation: Invocation<'_>, rule: Option<&CastRule>) -> Result<Vec<NodeId>> {
        if let Some(calls) = foreach::element_calls(&invocation)? {
            let results = calls.into_iter().map(|call| self.call(Invocation::new(&call.target, call.args)));
            return Ok(results.collect::<Result<Vec<_>>>()?.concat());
        }
        let Resolved { op, args, written, hidden_writes, restrided } = resolve::resolve(&mut invocation)?;
        let mut values = Vec::with_capacity(args.len());
        for arg in &args {
            values.push(self.read_arg(arg)?);
        }
        // Autocast leaves the in-place and `out=` forms alone.
        let rule = rule.filter(|_| written.is_empty());
        let cast = rule.and_then(|rule| rule(&Args::new(&op, &values, &self.builder.nodes)));
        if let Some(rule) = rule.filter(|_| cast == Some(Cast::InParts)) {
            return Ok(self.builder.emit_with_casts(&op, values, rule)?.as_slice().to_vec());
        }
        let values = self.builder.cast_operands(values, cast)?;
        invocation.trusts_dtypes &= cast.is_none();
        let node = self.call_or_carry(&op, values, &invocation, !written.is_empty())?;
        let results = self.builder.elements(node)?.as_slice().to_vec();
        for (&variable, &result) in written.iter().zip(&results) {
            self.write(variable, result)?;
        }
        for (variable, element) in hidden_writes {
            self.write(variable, *results.get(element).ok_or_else(|| invalid!("a result is missing"))?)?;
        }
        if !written.is_empty() {
            return Ok(written);
        }
        if op.schema().returns_view() && !invocation.copied && !self.node(node).op().is_some_and(Op::is_opaque) {
            self.note_views(node, &args, &results)?;
        }
        if let (Some(before), &[after]) = (restrided, &results[..]) {
            let leaf = self.restrided.remove(&before).or(self.node(before).is_leaf().then_some(before));
            self.restrided.extend(leaf.map(|leaf| (after, leaf)));
        }
        Ok(results)
    }

    /// Records which of a call's `results` are views, and of which of the variables in `args`.
    fn note_views(&mut self, call: NodeId, args: &[Arg], results: &[NodeId]) -> Result<()> {
        let mut operands = Vec::new();
        args.iter().for_each(|arg| arg.for_each_leaf(&mut |leaf| operands.extend(leaf.as_operand())));
        for (&value, derivation) in results.iter().zip(view::derivations(self.node(call))?) {
            let Some(derivation) = derivation else { continue };
            self.note_view(value, operands[derivation.operand], derivation.calls)?;
        }
        Ok(())
    }

    /// Records that `calls` take the new variable `value` from `parent`.
    fn note_view(&mut self, value: NodeId, parent: NodeId, calls: Arc<[ViewCall]>) -> Result<()> {
        let base = self.base_of(parent);
        let depth = self.depth_of(parent) + 1;
        let base_value = self.read(base)?;
        self.views.insert(value, RecordedView { parent, calls, base, depth, value, base_value });
        if depth > MOST_VIEW_DEPTH { self.shorten_chain(value) } else { Ok(()) }
    }

    /// Makes a view the child of the furthest near ancestor over which strides can express it.
    fn shorten_chain(&mut self, variable: NodeId) -> Result<()> {
        let ancestry = std::iter::successors(Some(variable), |child| self.views.get(child).map(|view| view.parent));
        let mut chain: Vec<NodeId> = ancestry.take(MOST_VIEW_DEPTH + 1).collect();
        let Some(mut anchor) = chain.pop() else { return Ok(()) };
        let mut layout = Layout::contiguous(&self.type_of(anchor)?.shape);
        for child in chain.into_iter().rev() {
            let view = &self.views[&child];
            layout = match view::layout_after(&view.calls, self.type_of(view.parent)?, layout)? {
                Some(layout) => layout,
                None => {
                    anchor = child;
                    Layout::contiguous(&self.type_of(child)?.shape)
                }
            };
        }
        if anchor != variable {
            let calls = [ViewCall::taking(&layout, &self.type_of(anchor)?.shape)?].into();
            let depth = self.depth_of(anchor) + 1;
            let shortened = RecordedView { parent: anchor, calls, depth, ..self.views[&variable].clone() };
            self.views.insert(variable, shortened);
        }
        Ok(())
    }

    /// The variable whose memory this one views; itself if it is no view.
    pub fn base_of(&self, variable: NodeId) -> NodeId {
        self.views.get(&variable).map_or(variable, |view| view.base)
    }

    fn depth_of(&self, variable: NodeId) -> usize {
        self.views.get(&variable).map_or(0, |view| view.depth)
    }

    /// Has the next call see each weight as `t_` and like ops have left it. No variable may be read after this.
    pub fn keep_restrided_weights(&mut self) -> Result<()> {
        let mut restrided: Vec<(NodeId, NodeId)> = self.restrided.drain().collect();
        restrided.sort();
        for (variable, leaf) in restrided {
            if self.node(leaf).as_constant().is_none() {
                continue;
            }
            if self.type_of(variable)?.shape != self.type_of(leaf)?.shape {
                return Err(unsupported!(
                    "the model changes the shape of `{}` in place, so only its first call would be the exported one",
                    self.node(leaf).name
                ));
            }
            let value = self.read(variable)?;
            self.written.insert(leaf, value);
        }
        Ok(())
    }

    /// The node that holds a variable's value now.
    pub fn read(&mut self, variable: NodeId) -> Result<NodeId> {
        let mut stale = Vec::new();
        let mut current = variable;
        let mut value = loop {
            match self.views.get(&current) {
                None => break self.written.get(&current).copied().unwrap_or(current),
                Some(view) if self.written.get(&view.base).is_none_or(|now| *now == view.base_value) => {
                    break view.value;
                }
                Some(view) => stale.push(std::mem::replace(&mut current, view.parent)),
            }
        };
        for variable in stale.into_iter().rev() {
            value = self.take_view(variable, value)?;
            self.remember(variable, value);
        }
        Ok(value)
    }

    /// An argument with each variable in it replaced by its value now.
    pub fn read_arg(&mut self, arg: &Arg) -> Result<Arg> {
        arg.try_map_leaves(&mut |leaf| match leaf {
            Arg::Value(variable) => self.read(*variable).map(Arg::Value),
            other => Ok(other.clone()),
        })
    }

    /// Gives a variable, and everything that shares its memory, the value of the node `value`.
    pub fn write(&mut self, variable: NodeId, value: NodeId) -> Result<()> {
        let dtype = self.type_of(variable)?.dtype;
        let own_value = self.cast(value, dtype)?;
        let mut current = variable;
        let mut value = own_value;
        while let Some(parent) = self.views.get(&current).map(|view| view.parent) {
            value = self.write_through(current, parent, value)?;
            current = parent;
        }
        self.written.insert(current, value);
        self.remember(variable, own_value);
        Ok(())
    }

    /// Ends the graph with some values, which [`read`](Self::read) gives, as its outputs.
    ///
    /// Every written leaf gets a write-back, and calls that nothing needs are removed.
    pub fn finish(mut self, outputs: Vec<NodeId>) -> Graph {
        let mut written: Vec<(NodeId, NodeId)> = self.written.into_iter().collect();
        written.retain(|(base, value)| base != value && self.builder.node(*base).is_leaf());
        written.sort();
        written.into_iter().for_each(|(leaf, value)| self.builder.write_back(leaf, value));
        passes::remove_dead_calls(self.builder.finish(outputs))
    }

    fn call_or_carry(&mut self, op: &Op, args: Vec<Arg>, call: &Invocation<'_>, in_place: bool) -> Result<NodeId> {
        // The sizes that an expansion reads from data need not be those of its result.
        self.builder.offer_symbols(if op.is_composite() { &[] } else { &call.defines });
        let Some(recorded) = &call.recorded else { return self.builder.call_op(op, args) };
        if op.is_opaque() {
            return Ok(self.builder.call_as(op, args, recorded.clone(), call.defines.clone()));
        }

        let node = match self.builder.call_op(op, args.clone()) {
            Err(Error::Unsupported(why)) => {
                return Ok(self.builder.call_as(&op.as_opaque(why), args, recorded.clone(), call.defines.clone()));
            }
            other => other?,
        };
        // PyTorch makes a new symbol for some sizes that are known here. The recorded result is of no use then.
        if !call.defines.iter().all(|symbol| self.builder.node(node).defines().contains(symbol)) {
            return Ok(node);
        }
        if !call.trusts_shapes {
            return Ok(node);
        }
        // An op may stand in for one with fewer results, and an in-place one keeps its target's dtype. Of several
        // results only the first is held to its dtype, since a norm of mixed dtypes misrecords its statistics.
        let inferred = self.builder.node(node).val.clone();
        let mut known = recorded.tensors().iter().enumerate();
        let refined = inferred.map_tensors(|own| {
            Ok::<_, Error>(match known.next() {
                Some((position, known)) if in_place || !call.trusts_dtypes || position > 0 => {
                    known.with_dtype(own.dtype).with_grad(known.requires_grad)
                }
                known => known.map_or(own, |(_, known)| known).clone(),
            })
        })?;
        self.builder.refine(node, refined)?;
        Ok(node)
    }

    fn take_view(&mut self, variable: NodeId, parent_value: NodeId) -> Result<NodeId> {
        let calls = self.views[&variable].calls.clone();
        calls.iter().try_fold(parent_value, |value, call| call.apply(&mut self.builder, value))
    }

    /// The parent's value once its view `variable` holds `value`: each primitive step of the view is undone in turn.
    fn write_through(&mut self, variable: NodeId, parent: NodeId, mut value: NodeId) -> Result<NodeId> {
        let parent_value = self.read(parent)?;
        self.builder.keep_whole = Some(Arc::new(|_| false));
        let step = self.take_view(variable, parent_value);
        self.builder.keep_whole = None;
        let mut step = step?;
        while step != parent_value {
            let node = self.builder.node(step);
            let source = node.operands().first().copied();
            let (Some(call), Some(source)) = (node.as_call().cloned(), source) else {
                return Err(unsupported!("a write through this view is not supported"));
            };
            value = self.builder.undo_view(&call.op, &call.args, value)?;
            step = source;
        }
        Ok(value)
    }

    fn remember(&mut self, variable: NodeId, value: NodeId) {
        if let Some(view) = self.views.get_mut(&variable) {
            view.value = value;
            view.base_value = self.written.get(&view.base).copied().unwrap_or(view.base);
        }
    }

    fn type_of(&self, id: NodeId) -> Result<&TensorType> {
        self.builder.node(id).tensor().ok_or_else(|| invalid!("expected a tensor"))
    }

    /// The node `value` in another dtype; itself if it has that one.
    pub fn cast(&mut self, value: NodeId, dtype: DType) -> Result<NodeId> {
        self.builder.cast(value, dtype)
    }
}
