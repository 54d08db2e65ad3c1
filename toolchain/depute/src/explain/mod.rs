//! Where each node went and why, as data. It prints as text, serializes as JSON and renders as a page.

mod drawing;
mod text;

use std::collections::HashMap;

use depute_ir::{Graph, Origin, Program};
use depute_lower::{Reason, Report};
use serde::Serialize;

use crate::{Error, Result};
use drawing::Drawing;

const SCRIPT: &str = concat!(
    include_str!("page/tree.js"),
    include_str!("page/layout.js"),
    include_str!("page/draw.js"),
    include_str!("page/panel.js"),
    include_str!("page/main.js"),
);

/// A lowered program with the reports of the calls that made it.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Explanation {
    /// Every delegate, earlier ones included.
    pub delegates: Vec<ExplainedDelegate>,
    /// Every call, in the order in which they run.
    pub nodes: Vec<ExplainedNode>,
    /// For each backend, the ops whose support would gain most first. Only a dry run gives these.
    pub blockers: Vec<ExplainedBlocker>,
    /// The partitioners' warnings.
    pub warnings: Vec<String>,
    /// The partitioners' notes, such as predicted times. Only a dry run gives these.
    pub notes: Vec<String>,
    /// The calls that did nothing, such as dropouts, and were removed rather than make a delegate or a boundary.
    pub identities: Vec<String>,
    #[serde(skip)]
    drawing: Drawing,
}

/// A delegate.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
#[allow(missing_docs, reason = "docs/command-line.md describes the fields")]
pub struct ExplainedDelegate {
    pub name: String,
    pub backend: String,
    pub nodes: usize,
    pub flops: u64,
    pub boundary_bytes: u64,
}

/// A call. `reasons` has an entry for each backend that was offered it and did not get it.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
#[allow(missing_docs, reason = "docs/command-line.md describes the fields")]
pub struct ExplainedNode {
    pub name: String,
    pub op: String,
    pub delegate: Option<String>,
    pub backend: Option<String>,
    pub source_fn: Option<String>,
    pub module: Option<String>,
    pub source: Option<String>,
    pub reasons: Vec<ExplainedReason>,
    pub in_float: Option<&'static str>,
}

/// Why one backend did not get a call.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[non_exhaustive]
#[allow(missing_docs, reason = "docs/command-line.md describes the fields")]
pub struct ExplainedReason {
    pub backend: String,
    pub kind: &'static str,
    pub message: String,
}

/// What a backend would gain by supporting one more op.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
#[allow(missing_docs, reason = "docs/command-line.md describes the fields")]
pub struct ExplainedBlocker {
    pub backend: String,
    pub op: String,
    pub nodes: usize,
    pub delegates_before: usize,
    pub delegates_after: usize,
    pub bytes_saved: i64,
}

type Reasons<'a> = HashMap<&'a str, Vec<ExplainedReason>>;

impl Explanation {
    /// Explains `program`, which the calls with these `reports` gave.
    pub fn new(program: &Program, reports: &[Report]) -> Explanation {
        let mut explanation = Explanation { drawing: Drawing::of(program, reports), ..Explanation::default() };
        let mut reasons = Reasons::new();
        for report in reports {
            for node in &report.left {
                let reason = ExplainedReason {
                    backend: report.backend.clone(),
                    kind: kind(&node.reason),
                    message: node.reason.to_string(),
                };
                reasons.entry(&node.name).or_default().push(reason);
            }
            explanation.blockers.extend(report.blockers.iter().map(|blocker| ExplainedBlocker {
                backend: report.backend.clone(),
                op: blocker.op.clone(),
                nodes: blocker.nodes,
                delegates_before: report.regions.len(),
                delegates_after: report.regions.len().saturating_add_signed(-blocker.regions_saved as isize),
                bytes_saved: blocker.bytes_saved,
            }));
            explanation.warnings.extend_from_slice(&report.warnings);
            explanation.notes.extend_from_slice(&report.notes);
            explanation.identities.extend_from_slice(&report.identities);
        }
        explanation.add(program.graph(), "", &mut reasons);
        // Only the first call saw the whole model.
        let in_float = reports.iter().take(1).flat_map(|report| &report.in_float);
        let in_float: HashMap<&str, _> = in_float.map(|node| (&*node.name, node.reason)).collect();
        explanation.nodes.iter_mut().for_each(|node| node.in_float = in_float.get(&*node.name).copied());
        explanation
    }

    fn add(&mut self, graph: &Graph, path: &str, reasons: &mut Reasons<'_>) {
        for node in graph.nodes() {
            let mut explained = |name: &str, op: &str, origin: Option<&Origin>| ExplainedNode {
                reasons: reasons.remove(&*format!("{path}{name}")).unwrap_or_default(),
                in_float: None,
                name: format!("{path}{name}"),
                op: op.to_owned(),
                delegate: node.as_delegate().map(|delegate| delegate.name.clone()),
                backend: node.as_delegate().map(|delegate| delegate.backend.clone()),
                source_fn: origin.and_then(|origin| origin.source_fn.as_ref()).map(|source| source.kind.to_string()),
                module: origin.and_then(Origin::module).map(str::to_owned),
                source: origin.and_then(Origin::source_line),
            };
            self.nodes.extend(node.op().map(|op| explained(&node.name, op.name(), node.origin.as_deref())));
            if let Some(delegate) = node.as_delegate() {
                self.nodes.extend(delegate.ops.iter().map(|op| explained(&op.name, &op.target, op.origin.as_deref())));
                let boundary_bytes = delegate
                    .inputs
                    .iter()
                    .chain(&delegate.outputs)
                    .map(|tensor| tensor.bytes().typical())
                    .fold(0, u64::saturating_add);
                let name = delegate.name.clone();
                let backend = delegate.backend.clone();
                self.delegates.push(ExplainedDelegate {
                    name,
                    backend,
                    nodes: delegate.ops.len(),
                    flops: delegate.flops,
                    boundary_bytes,
                });
            }
            for (position, body) in node.bodies().enumerate() {
                self.add(body, &format!("{path}{}/{position}/", node.name), reasons);
            }
        }
    }

    /// Fails, listing the blockers, if an op is in no delegate. A control-flow op does not count, but its bodies do.
    pub fn require_full(&self) -> Result<()> {
        let left: Vec<&ExplainedNode> =
            self.nodes.iter().filter(|node| node.delegate.is_none() && !node.op.starts_with("higher_order.")).collect();
        if left.is_empty() {
            return Ok(());
        }
        let lines = text::left_lines(&left).into_iter().chain(text::blocker_lines(self, &left));
        Err(Error::Check(listing(
            &format!("{} of {} nodes are not delegated", left.len(), self.nodes.len()),
            lines.collect(),
        )))
    }

    /// One self-contained page. Whatever came from the model is only ever shown as text.
    pub fn to_html(&self, title: &str) -> String {
        // With no `<` in it, the data cannot end its script element.
        let data = serde_json::json!({"title": title, "report": self, "drawing": self.drawing});
        let data = data.to_string().replace('<', "\\u003c");
        let page = include_str!("page/page.html").replacen("/*STYLE*/", include_str!("page/style.css"), 1);
        page.replacen("/*SCRIPT*/", SCRIPT, 1).replacen("/*DATA*/", &data, 1)
    }
}

fn kind(reason: &Reason) -> &'static str {
    match reason {
        Reason::NotSelected(_) => "not_selected",
        Reason::Declined(_) => "declined",
        Reason::Uncompilable(_) => "uncompilable",
        Reason::SizeDependsOnData => "size_depends_on_data",
        Reason::GroupBroken { .. } => "group_broken",
        Reason::Cycle(_) => "cycle",
        Reason::TooSmall { .. } => "too_small",
        _ => "vetoed",
    }
}

/// A headline and the first of some lines, for an error.
pub(crate) fn listing(headline: &str, mut lines: Vec<String>) -> String {
    const MOST: usize = 30;
    if lines.len() > MOST {
        let more = lines.split_off(MOST).len();
        lines.push(format!("and {more} more"));
    }
    format!("{headline}:\n  {}", lines.join("\n  "))
}
