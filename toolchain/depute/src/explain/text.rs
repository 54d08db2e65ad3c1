use std::collections::{BTreeMap, HashSet};
use std::fmt;

use indicatif::DecimalBytes;

use super::{ExplainedNode, Explanation};

const MOST_DELEGATES: usize = 12;
const MOST_BLOCKERS: usize = 10;
const MOST_PLACES: usize = 3;

impl fmt::Display for Explanation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let left: Vec<&ExplainedNode> = self.nodes.iter().filter(|node| node.delegate.is_none()).collect();
        let all = self.nodes.len();
        let count = self.delegates.len();
        writeln!(f, "{} of {all} nodes in {count} delegate{}", all - left.len(), if count == 1 { "" } else { "s" })?;
        for delegate in self.delegates.iter().take(MOST_DELEGATES) {
            let ops =
                self.nodes.iter().filter(|node| node.delegate.as_ref() == Some(&delegate.name)).map(|node| &*node.name);
            let name = &delegate.name;
            let backend = &delegate.backend;
            let bytes = DecimalBytes(delegate.boundary_bytes);
            writeln!(f, "  {name} ({backend}), {bytes} in and out: {}", abridged(ops.collect(), 6))?;
        }
        if count > MOST_DELEGATES {
            writeln!(f, "  and {} more", count - MOST_DELEGATES)?;
        }
        for (heading, lines) in [
            ("left", left_lines(&left)),
            ("passed over", passed_over(self)),
            ("removed", removed(self)),
            ("in float", in_float(self)),
            ("blockers", blocker_lines(self, &Vec::from_iter(&self.nodes))),
            ("notes", self.notes.clone()),
        ] {
            if !lines.is_empty() {
                writeln!(f, "{heading}:\n  {}", lines.join("\n  "))?;
            }
        }
        Ok(())
    }
}

fn abridged(names: Vec<&str>, most: usize) -> String {
    let shown = names[..names.len().min(most)].join(", ");
    if names.len() > most { format!("{shown} and {} more", names.len() - most) } else { shown }
}

/// A group for each op and set of reasons, the largest first, with the source lines and modules that it comes from.
pub(super) fn left_lines(left: &[&ExplainedNode]) -> Vec<String> {
    let mut groups = BTreeMap::<_, Vec<&ExplainedNode>>::new();
    left.iter().for_each(|node| groups.entry((&node.op, &node.reasons)).or_default().push(node));
    let mut groups = Vec::from_iter(groups);
    groups.sort_by_key(|(_, nodes)| std::cmp::Reverse(nodes.len()));
    let mut lines = Vec::new();
    for ((op, reasons), nodes) in groups {
        let reasons: Vec<String> =
            reasons.iter().map(|reason| format!("{}: {}", reason.backend, reason.message)).collect();
        let why = if reasons.is_empty() { "its bodies hold delegates".into() } else { reasons.join("; ") };
        lines.push(format!("{} x {op} ({why})", nodes.len()));
        let mut places = BTreeMap::<_, Vec<&str>>::new();
        for node in nodes {
            places.entry(node.source.as_deref()).or_default().push(place_of(node));
        }
        for (source, mut modules) in places.into_iter().take(MOST_PLACES) {
            modules.dedup();
            lines.push(format!(
                "    {}{}",
                abridged(modules, 2),
                source.map(|line| format!(" at {line}")).unwrap_or_default()
            ));
        }
    }
    lines
}

/// The reasons for which nodes went to a later backend, the commonest first.
fn passed_over(explanation: &Explanation) -> Vec<String> {
    let mut groups = BTreeMap::<_, Vec<&str>>::new();
    for node in explanation.nodes.iter().filter(|node| node.delegate.is_some()) {
        node.reasons.iter().for_each(|reason| groups.entry(reason).or_default().push(&node.name));
    }
    let mut groups = Vec::from_iter(groups);
    groups.sort_by_key(|(_, nodes)| std::cmp::Reverse(nodes.len()));
    let lines = groups.into_iter().take(MOST_BLOCKERS);
    lines.map(|(reason, nodes)| format!("{} ({}: {})", abridged(nodes, 2), reason.backend, reason.message)).collect()
}

/// The ops of a quantized model that cannot be computed from integers, by op and reason.
fn in_float(explanation: &Explanation) -> Vec<String> {
    let mut groups = BTreeMap::<_, Vec<&str>>::new();
    for node in &explanation.nodes {
        if let Some(reason) = node.in_float {
            groups.entry((&node.op, reason)).or_default().push(place_of(node));
        }
    }
    let lines = groups.into_iter();
    lines.map(|((op, reason), places)| format!("{} x {op} ({reason}): {}", places.len(), abridged(places, 2))).collect()
}

/// Its module, or else its name.
fn place_of(node: &ExplainedNode) -> &str {
    node.module.as_deref().filter(|path| !path.is_empty()).unwrap_or(&node.name)
}

fn removed(explanation: &Explanation) -> Vec<String> {
    let names: Vec<&str> = explanation.identities.iter().map(String::as_str).collect();
    Vec::from_iter((!names.is_empty()).then(|| format!("{} x identity: {}", names.len(), abridged(names, 3))))
}

/// For each backend, its greatest blockers among the ops of `nodes`, whether or not a later backend got them.
pub(super) fn blocker_lines(explanation: &Explanation, nodes: &[&ExplainedNode]) -> Vec<String> {
    let ops: HashSet<&str> = nodes.iter().filter_map(|node| Some(node.op.rsplit_once('.')?.0)).collect();
    let by_backend = explanation.blockers.chunk_by(|a, b| a.backend == b.backend);
    let blockers =
        by_backend.flat_map(|all| all.iter().filter(|blocker| ops.contains(&*blocker.op)).take(MOST_BLOCKERS));
    let lines = blockers.map(|blocker| {
        let before = blocker.delegates_before;
        let after = blocker.delegates_after;
        let bytes = DecimalBytes(blocker.bytes_saved.unsigned_abs());
        let regions = match after.cmp(&before) {
            std::cmp::Ordering::Less => format!("merge {before} delegates into {after}"),
            std::cmp::Ordering::Equal => "leave the number of delegates as it is".to_owned(),
            std::cmp::Ordering::Greater => format!("raise the number of delegates from {before} to {after}"),
        };
        let verb = if blocker.bytes_saved < 0 { "add" } else { "save" };
        format!("{}: supporting {} would {regions} and {verb} {bytes} of boundary traffic", blocker.backend, blocker.op)
    });
    lines.collect()
}
