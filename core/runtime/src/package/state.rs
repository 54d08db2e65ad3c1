//! Makes the buffers of one name one piece of state.

use depute_ir::{NodeKind, Program, Weight, passes, rewrite};
use hashbrown::{HashMap, HashSet};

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
    for (method, program) in &mut *methods {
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
            check_types(written[weight.name.as_str()], Held { method, weight })?;
        }
        if !read.is_empty() {
            *program = program.with_graph(passes::constants_to_state(program.graph(), &is_written)?)?;
        }
    }
    settle_first_values(methods, &written)
}

/// By name, the first of each.
fn written_state(methods: &[(String, Program)]) -> Result<HashMap<&str, Held<'_>>> {
    let mut written = HashMap::new();
    for (method, program) in methods {
        for weight in state_of(program) {
            let held = Held { method, weight };
            check_types(*written.entry(weight.name.as_str()).or_insert(held), held)?;
        }
    }
    Ok(written)
}

fn state_of(program: &Program) -> impl Iterator<Item = &Weight> {
    program.graph().nodes().filter_map(|node| match &node.node().kind {
        NodeKind::State(weight) => Some(&**weight),
        _ => None,
    })
}

/// Fails if first values differ, unless no method reads them: tracing moves the counters of transformers' caches, which
/// every call sets first. Those then get the first method's.
fn settle_first_values(methods: &mut [(String, Program)], written: &HashMap<&str, Held<'_>>) -> Result<()> {
    let mut clashes = Vec::new();
    for (method, program) in &*methods {
        for weight in state_of(program) {
            let first = written[weight.name.as_str()];
            if first.method != method {
                clashes.extend(check_first_values(first, Held { method, weight }).err().map(|error| (first, error)));
            }
        }
    }
    if clashes.is_empty() {
        return Ok(());
    }
    let read = names_read(methods)?;
    if let Some((_, error)) = clashes.into_iter().find(|(first, _)| read.contains(&first.weight.name)) {
        return Err(error);
    }
    for (_, program) in methods {
        let graph = rewrite(program.graph(), |rewriter, node| {
            let NodeKind::State(weight) = &node.kind else { return rewriter.keep(node).map(drop) };
            let first = rewriter.builder().weight(&node.name, written[weight.name.as_str()].weight.clone());
            rewriter.builder().rename(first, node.name.clone());
            rewriter.replace(node.id(), first);
            Ok(())
        })?;
        *program = program.with_graph(graph)?;
    }
    Ok(())
}

/// The state whose old value some method needs.
fn names_read(methods: &[(String, Program)]) -> Result<HashSet<String>> {
    let mut names = HashSet::new();
    for (_, program) in methods {
        let graph = passes::decompose(program.graph(), |_| false)?;
        let use_counts = graph.use_counts();
        for node in graph.nodes().filter(|node| use_counts[node.id().index()] > 0) {
            if let NodeKind::State(weight) = &node.kind {
                names.insert(weight.name.clone());
            }
        }
    }
    Ok(names)
}

fn check_types(first: Held<'_>, second: Held<'_>) -> Result<()> {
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
    Ok(())
}

fn check_first_values(first: Held<'_>, second: Held<'_>) -> Result<()> {
    let name = &first.weight.name;
    let [ours, theirs] = [&first.weight.tensor, &second.weight.tensor];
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
