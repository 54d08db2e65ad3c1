//! Makes the buffers of one name one piece of state.

use depute_ir::{NodeKind, Program, Weight, passes};
use hashbrown::HashMap;

use crate::{Error, Result};

/// A weight, and the method that holds it.
#[derive(Clone, Copy)]
struct Held<'a> {
    method: &'a str,
    weight: &'a Weight,
}

/// A method that only reads what another writes gets it as state, so that no compiler takes it for a constant.
pub(super) fn link(methods: &mut [(String, Program)]) -> Result<()> {
    let given = methods.to_vec();
    let written = written_state(&given)?;
    let is_written = |weight: &Weight| weight.is_named_by_model() && written.contains_key(weight.name.as_str());
    for (method, program) in methods {
        for delegate in program.graph().delegates() {
            if let Some(writer) = delegate.buffers.iter().find_map(|name| written.get(name.as_str())) {
                return Err(Error::Methods(format!(
                    "`{}` writes `{}`, but `{method}` was lowered with that as a constant; put the methods together \
                     before lowering them",
                    writer.method, writer.weight.name
                )));
            }
        }
        let read = passes::constants_read(program.graph(), &is_written);
        for (_, weight) in &read {
            check_alike(written[weight.name.as_str()], Held { method, weight })?;
        }
        if !read.is_empty() {
            *program = program.with_graph(passes::constants_to_state(program.graph(), &is_written)?)?;
        }
    }
    Ok(())
}

/// By name, the first of each.
fn written_state(methods: &[(String, Program)]) -> Result<HashMap<&str, Held<'_>>> {
    let mut written = HashMap::new();
    for (method, program) in methods {
        for node in program.graph().nodes() {
            if let NodeKind::State(weight) = &node.node().kind {
                let held = Held { method, weight };
                let first = *written.entry(weight.name.as_str()).or_insert(held);
                if first.method != method {
                    check_alike(first, held)?;
                }
            }
        }
    }
    Ok(written)
}

fn check_alike(first: Held<'_>, second: Held<'_>) -> Result<()> {
    let name = &first.weight.name;
    let [ours, theirs] = [&first.weight.tensor, &second.weight.tensor];
    if ours.tensor_type() != theirs.tensor_type() {
        return Err(Error::Methods(format!(
            "the buffer `{name}` is {} in `{}` but {} in `{}`; buffers of one name are one piece of state",
            ours.tensor_type(),
            first.method,
            theirs.tensor_type(),
            second.method
        )));
    }
    let are_known = !ours.storage().is_absent() && !theirs.storage().is_absent();
    if are_known && ours.contiguous()?.as_ref()?.bytes != theirs.contiguous()?.as_ref()?.bytes {
        return Err(Error::Methods(format!(
            "the buffer `{name}` starts with other values in `{}` than in `{}`; buffers of one name are one piece of \
             state, so export both before a call changes it",
            first.method, second.method
        )));
    }
    Ok(())
}
