//! `aten._foreach_*`, which apply an op to each tensor of a list.

use super::Invocation;
use crate::error::{ensure, unsupported};
use crate::{Arg, Op, Result};

/// A call for one position of the lists.
pub(super) struct ElementCall {
    pub target: String,
    pub args: Vec<(&'static str, Arg)>,
}

/// The calls that `call` comes to, or `None` if it is no such op or the table lacks the op that it applies.
///
/// PyTorch runs them in order, so each sees what the earlier ones wrote.
pub(super) fn element_calls(call: &Invocation<'_>) -> Result<Option<Vec<ElementCall>>> {
    let Some(name) = call.target.strip_prefix("aten._foreach_").and_then(|rest| rest.split('.').next()) else {
        return Ok(None);
    };
    let functional = name.strip_suffix('_').unwrap_or(name);
    let family = format!("aten.{}", if functional == "norm" { "linalg_vector_norm" } else { functional });
    let overloads: Vec<&Op> = Op::all().iter().filter(|op| op.family() == family).collect();
    let count = call.args.iter().find_map(|(_, arg)| if let Arg::List(items) = arg { Some(items.len()) } else { None });
    let Some(count) = count.filter(|_| !overloads.is_empty()) else { return Ok(None) };

    let mut calls = Vec::with_capacity(count);
    for position in 0..count {
        let given = arguments_at(call, position, count)?;
        let found = overloads.iter().find_map(|op| Some((*op, named_for(op, &given)?)));
        let (op, args) = found.ok_or_else(|| unsupported!("{} is not supported with these arguments", call.target))?;
        let target =
            if name == functional { op.name().into() } else { op.name().replace(&family, &format!("{family}_")) };
        calls.push(ElementCall { target, args });
    }
    Ok(Some(calls))
}

fn arguments_at<'a>(call: &Invocation<'a>, position: usize, count: usize) -> Result<Vec<(&'a str, Arg)>> {
    let element = |(name, arg): &(&'a str, Arg)| {
        let Arg::List(items) = arg else { return Ok((*name, arg.clone())) };
        ensure!(items.len() == count, "the lists differ in length");
        Ok((*name, items[position].clone()))
    };
    call.args.iter().map(element).collect()
}

/// The arguments under `op`'s names for them, if it takes them. One that it names otherwise goes by position.
fn named_for(op: &'static Op, given: &[(&str, Arg)]) -> Option<Vec<(&'static str, Arg)>> {
    let schema = op.schema();
    let rename = |(position, (name, arg)): (usize, &(&str, Arg))| {
        let parameter = schema.parameters().get(schema.position(name).unwrap_or(position))?;
        Some((parameter.name(), arg.clone()))
    };
    let named: Vec<_> = given.iter().enumerate().map(rename).collect::<Option<_>>()?;
    schema.accepts(&named).then_some(named)
}
