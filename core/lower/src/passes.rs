//! The form in which a backend is offered a graph: canonical, and after its own passes.

use depute_ir::quantization::canonicalize;
use depute_ir::{Graph, Val, guarded};

use crate::turn::Turn;
use crate::{Error, Result};

pub(crate) struct Offered {
    /// `None` if the graph is offered as it is.
    pub graph: Option<Graph>,
    pub ran_passes: bool,
}

pub(crate) fn offered(original: &Graph, turn: &Turn<'_>) -> Result<Offered> {
    let canonical = canonicalize(original)?;
    let before = canonical.as_ref().unwrap_or(original);
    let run = || {
        let after = turn.backend().run_passes(before, &turn.settings.options)?;
        match after.as_ref().and_then(|after| difference(before, after)) {
            Some(what) => Err(format!("they changed {what}").into()),
            None => Ok(after),
        }
    };
    match guarded(run).map_err(|cause| Error::Passes { backend: turn.backend().name().to_owned(), cause })? {
        Some(after) => Ok(Offered { graph: canonicalize(&after)?.or(Some(after)), ran_passes: true }),
        None => Ok(Offered { graph: canonical, ran_passes: false }),
    }
}

fn difference(before: &Graph, after: &Graph) -> Option<&'static str> {
    let are_alike = |vals_of: fn(&Graph) -> Vec<&Val>| {
        let [old, new] = [before, after].map(vals_of);
        old.len() == new.len() && old.iter().zip(new).all(|(old, new)| old.may_equal(new))
    };
    let delegates = |graph: &Graph| {
        let mut names: Vec<String> = graph.delegates().iter().map(|delegate| delegate.name.clone()).collect();
        names.sort();
        names
    };
    let keeps_names = before.inputs().zip(after.inputs()).all(|(old, new)| old.name == new.name);
    if !keeps_names || !are_alike(|graph| graph.inputs().map(|input| &input.node().val).collect()) {
        Some("the graph's inputs")
    } else if !are_alike(|graph| graph.results().map(|id| &graph.node(id).node().val).collect()) {
        Some("the number or the types of the graph's results")
    } else if delegates(before) != delegates(after) {
        Some("the earlier delegates")
    } else {
        None
    }
}
