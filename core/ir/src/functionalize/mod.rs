//! The way from PyTorch's training IR, which writes in place and through views, to a functional graph.

mod resolve;

use std::sync::Arc;

use hashbrown::HashMap;

use crate::error::{invalid, unsupported};
use crate::{Arg, Builder, DType, Error, Graph, NodeId, Op, Result, Symbol, Val, Values, passes};
use resolve::Resolved;

/// Takes calls as PyTorch runs them eagerly, and builds the functional graph that gives the same values.
///
/// A tensor is a *variable*, named by the node that first gave it. A write gives the variable's base a new value, and a
/// view is taken again from the new base when it is next read. Written inputs and weights become write-backs.
#[derive(Default)]
pub struct Functionalizer {
    builder: Builder,
    views: HashMap<NodeId, View>,
    /// The latest value of each base that has been written.
    written: HashMap<NodeId, NodeId>,
}

#[derive(Clone)]
struct View {
    op: Op,
    args: Vec<Arg>,
    element: usize,
    parent: NodeId,
    base: NodeId,
    /// The view's value, which holds for as long as the base's is `base_value`.
    value: NodeId,
    base_value: NodeId,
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
    pub fn call(&mut self, mut invocation: Invocation<'_>) -> Result<Vec<NodeId>> {
        let Resolved { op, args, written, hidden_writes } = resolve::resolve(&mut invocation)?;
        let viewed = args.first().and_then(Arg::as_operand);
        let mut values = Vec::with_capacity(args.len());
        for arg in &args {
            values.push(self.read_arg(arg)?);
        }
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
        if op.schema().returns_view()
            && !invocation.copied
            && !self.builder.node(node).op().is_some_and(Op::is_opaque)
            && let Some(parent) = viewed
        {
            let base = self.views.get(&parent).map_or(parent, |view| view.base);
            let base_value = self.read(base)?;
            for (element, &value) in results.iter().enumerate() {
                let (op, args) = (op.clone(), args.clone());
                self.views.insert(value, View { op, args, element, parent, base, value, base_value });
            }
        }
        Ok(results)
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
        let dtype = self.dtype(variable)?;
        let own_value = self.cast(value, dtype)?;
        let (mut current, mut value) = (variable, own_value);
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
        // An op may stand in for one with fewer results, and an in-place one keeps its target's dtype.
        let inferred = self.builder.node(node).val.clone();
        let mut known = recorded.tensors().iter();
        let refined = inferred.map_tensors(|own| {
            Ok::<_, Error>(match known.next() {
                Some(known) if in_place || !call.trusts_dtypes => {
                    known.with_dtype(own.dtype).with_grad(known.requires_grad)
                }
                known => known.unwrap_or(own).clone(),
            })
        })?;
        self.builder.refine(node, refined)?;
        Ok(node)
    }

    fn take_view(&mut self, variable: NodeId, parent_value: NodeId) -> Result<NodeId> {
        let View { op, mut args, element, .. } = self.views[&variable].clone();
        args[0] = parent_value.into();
        let values: Values = self.builder.emit(&op, args)?;
        values.as_slice().get(element).copied().ok_or_else(|| invalid!("a view has lost an element"))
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
            let (call, source) =
                node.as_call().cloned().zip(node.operands().first().copied()).ok_or_else(|| {
                    unsupported!("a write through {} is not supported", self.views[&variable].op.name())
                })?;
            value = self.builder.undo_view(&call.op, &call.args, value)?;
            step = source;
        }
        Ok(value)
    }

    fn remember(&mut self, variable: NodeId, value: NodeId) {
        if let Some(view) = self.views.get_mut(&variable) {
            (view.value, view.base_value) = (value, self.written.get(&view.base).copied().unwrap_or(view.base));
        }
    }

    fn dtype(&self, id: NodeId) -> Result<DType> {
        self.builder.node(id).tensor().map(|tensor| tensor.dtype).ok_or_else(|| invalid!("expected a tensor"))
    }

    /// The node `value` in another dtype; itself if it has that one.
    pub fn cast(&mut self, value: NodeId, dtype: DType) -> Result<NodeId> {
        self.builder.cast(value, dtype)
    }
}
