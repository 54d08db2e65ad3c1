//! Finds the functional op for a call in the training IR, and what the call writes.

use super::Invocation;
use crate::error::{invalid, unsupported};
use crate::{Arg, NodeId, Op, Result};

pub(super) struct Resolved {
    pub op: Op,
    pub args: Vec<Arg>,
    /// The variables that take the op's results, and that the call returns.
    pub written: Vec<NodeId>,
    /// Variables that take the result at some position, although the call does not return them.
    pub hidden_writes: Vec<(NodeId, usize)>,
    /// The variable whose shape and strides an op such as `t_` changes. The export reads the result from then on.
    pub restrided: Option<NodeId>,
}

/// Ops that update running statistics with nothing in their name to show it: the flag that turns the update on, and
/// the op that gives the new statistics as its results 3 and 4.
const HIDDEN_WRITERS: &[(&str, &str, &str)] = &[
    ("aten.batch_norm.default", "training", "aten._native_batch_norm_legit_functional"),
    ("aten.native_batch_norm.default", "training", "aten._native_batch_norm_legit_functional"),
    ("aten._native_batch_norm_legit.default", "training", "aten._native_batch_norm_legit_functional"),
    ("aten.instance_norm.default", "use_input_stats", "depute.instance_norm_functional"),
];

pub(super) fn resolve(call: &mut Invocation<'_>) -> Result<Resolved> {
    let mut named = std::mem::take(&mut call.args);
    if let Some(resolved) = hidden_writer(call.target, &named)? {
        return Ok(resolved);
    }
    if let Some(op) = Op::find(call.target) {
        let args = op.schema().bind(named)?;
        return Ok(Resolved { op: op.clone(), args, written: Vec::new(), hidden_writes: Vec::new(), restrided: None });
    }
    let (family, overload) = call.target.rsplit_once('.').unwrap_or((call.target, "default"));
    let mut written = Vec::new();
    let functional = functional_family(family);
    if let Some(position) = named.iter().position(|(name, _)| *name == "out").filter(|_| family.starts_with("aten.")) {
        named.remove(position).1.for_each_leaf(&mut |leaf| written.extend(leaf.as_operand()));
    } else if functional.is_some() {
        written.extend(named.first().and_then(|(_, arg)| arg.as_operand()));
    }
    let family = functional.as_deref().unwrap_or(family);
    let same_overload = format!("{family}.{overload}");
    // `dropout_` calls its operand `self`, and `dropout` calls it `input`.
    let takes_input = Op::find(&same_overload).is_some_and(|op| op.schema().position("input") == Some(0));
    if let Some((name, _)) = named.first_mut().filter(|(name, _)| takes_input && *name == "self") {
        *name = "input";
    }
    let mut candidates = Op::find(&same_overload).into_iter().chain(Op::all().iter().filter(|op| op.is(family)));
    let op = match candidates.find(|op| !written.is_empty() && op.schema().accepts(&named)) {
        Some(op) => op.clone(),
        None if written.is_empty() && call.recorded.as_ref().is_some_and(|val| val.tensors().is_empty()) => {
            return Err(unsupported!(
                "{} is unknown and returns nothing, so it must write in place; export a functional form of it",
                call.target
            ));
        }
        None if call.recorded.is_none() => return Err(invalid!("unknown op {}", call.target)),
        None => Op::opaque(&same_overload, named.iter().map(|(name, _)| *name), None),
    };
    let changes_only_strides = functional.is_some() && op.schema().returns_view();
    let restrided = written.pop_if(|_| changes_only_strides);
    let args = op.schema().bind(named)?;
    Ok(Resolved { op, args, written, hidden_writes: Vec::new(), restrided })
}

/// `aten.add` for `aten.add_`, and `aten.__and__` for `aten.__iand__`.
fn functional_family(family: &str) -> Option<String> {
    match family.strip_suffix("__") {
        Some(_) => family.strip_prefix("aten.__i").map(|rest| format!("aten.__{rest}")),
        None => family.strip_suffix('_').map(str::to_owned),
    }
}

fn hidden_writer(target: &str, named: &[(&str, Arg)]) -> Result<Option<Resolved>> {
    let Some((_, flag, functional)) = HIDDEN_WRITERS.iter().find(|(name, ..)| *name == target) else { return Ok(None) };
    let given = |wanted: &str| named.iter().find(|(name, _)| *name == wanted).map(|(_, arg)| arg);
    let Some(Arg::Bool(true)) = given(flag) else {
        return Ok(None);
    };
    let Some(Arg::Value(mean)) = given("running_mean") else {
        return Ok(None);
    };
    let Some(Arg::Value(variance)) = given("running_var") else {
        return Ok(None);
    };
    let op = Op::find(functional).ok_or_else(|| invalid!("unknown op {functional}"))?.clone();
    let taken = named.iter().filter(|(name, _)| op.schema().position(name).is_some());
    let args = op.schema().bind(taken.cloned().collect())?;
    Ok(Some(Resolved {
        op,
        args,
        written: Vec::new(),
        hidden_writes: vec![(*mean, 3), (*variance, 4)],
        restrided: None,
    }))
}
