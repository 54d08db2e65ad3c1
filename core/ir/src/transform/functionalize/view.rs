//! A view as the calls that take it from its parent.

use std::sync::Arc;

use crate::error::invalid;
use crate::ops::Args;
use crate::{Arg, Builder, Dim, Layout, NodeId, NodeView, Op, Result, TensorType, args};

#[derive(Clone)]
pub(super) struct RecordedView {
    pub parent: NodeId,
    /// Applied to the parent in order.
    pub calls: Arc<[ViewCall]>,
    pub base: NodeId,
    /// The number of parents up to the base.
    pub depth: usize,
    /// The view's value, which holds for as long as the base's is `base_value`.
    pub value: NodeId,
    pub base_value: NodeId,
}

/// A call with one result. Its first argument stands for whatever it is applied to.
#[derive(Clone)]
pub(super) struct ViewCall {
    pub op: Op,
    pub args: Vec<Arg>,
}

/// How one result of a call comes from one of the call's operands.
pub(super) struct Derivation {
    /// The position among the operands.
    pub operand: usize,
    pub calls: Arc<[ViewCall]>,
}

impl ViewCall {
    pub fn of(node: NodeView<'_>) -> Option<ViewCall> {
        node.as_call().map(|call| ViewCall { op: call.op.clone(), args: call.args.clone() })
    }

    /// The one call that takes `layout` from a contiguous tensor of the shape `whole`.
    pub fn taking(layout: &Layout, whole: &[Dim]) -> Result<ViewCall> {
        let (name, args) = if layout.is_reshape_of(whole) {
            ("aten.view", args![Arg::None, &layout.shape[..]])
        } else {
            ("aten.as_strided", args![Arg::None, &layout.shape[..], &layout.strides[..], &layout.offset])
        };
        let op = Op::find(name).ok_or_else(|| invalid!("unknown op {name}"))?;
        Ok(ViewCall { op: op.clone(), args })
    }

    pub fn apply(&self, builder: &mut Builder, operand: NodeId) -> Result<NodeId> {
        let mut args = self.args.clone();
        args[0] = operand.into();
        let results = builder.emit(&self.op, args)?;
        results.as_slice().first().copied().ok_or_else(|| invalid!("a view has no result"))
    }
}

/// For each result of a call that may share memory with an operand, how it does, or `None` if it is a copy.
pub(super) fn derivations(node: NodeView<'_>) -> Result<Vec<Option<Derivation>>> {
    let Some(args) = node.args() else { return Ok(Vec::new()) };
    if node.tensor().is_some() && !args.op().schema().returns_view_only_at_times() {
        let calls = ViewCall::of(node).into_iter().collect();
        return Ok(vec![Some(Derivation { operand: 0, calls })]);
    }
    // One of many results is kept as its primitive views, so that taking it again does not take all the others.
    let (expansion, results) = args.expand_apart_with(node.defines())?;
    Ok(results.as_slice().iter().map(|result| derivation(expansion.node(*result))).collect())
}

/// Follows primitive views back from a result of an expansion, whose first nodes stand for the operands.
fn derivation(mut node: NodeView<'_>) -> Option<Derivation> {
    let mut calls = Vec::new();
    while let Some(call) = ViewCall::of(node) {
        if !call.op.can_be_written_through() {
            return None;
        }
        calls.push(call);
        node = node.inputs().next()?;
    }
    calls.reverse();
    node.is_leaf().then(|| Derivation { operand: node.id().index(), calls: calls.into() })
}

/// The layout after `calls` of a `parent` that is laid out as `layout`, if strides can express it.
pub(super) fn layout_after(calls: &[ViewCall], parent: &TensorType, mut layout: Layout) -> Result<Option<Layout>> {
    let mut scratch = Builder::new();
    scratch.keep_whole = Some(Arc::new(|_: &Args<'_>| false));
    let mut value = scratch.input("parent", parent.clone());
    for call in calls {
        // Such as the other tensor of `view_as`, which the scratch graph lacks.
        if call.args[1..].iter().any(|arg| arg.as_operand().is_some()) {
            return Ok(None);
        }
        value = call.apply(&mut scratch, value)?;
    }
    for step in (0..scratch.node_count()).filter_map(|index| scratch.node(NodeId::new(index)).args()) {
        let Some(next) = step.view_of(&layout)? else { return Ok(None) };
        layout = next;
    }
    Ok(Some(layout))
}
