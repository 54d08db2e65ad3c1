//! What `lower` prints: where the nodes and the arithmetic went.

use std::collections::BTreeMap;
use std::io::{Result, Write};

use depute_ir::Program;
use depute_lower::LeftNode;

/// Longer lists are cut, with a line that counts the rest.
const MOST_ROWS: usize = 8;

#[derive(Clone, Copy, Default)]
struct WorkShare {
    nodes: usize,
    flops: f64,
}

impl std::iter::Sum for WorkShare {
    fn sum<I: Iterator<Item = WorkShare>>(parts: I) -> WorkShare {
        parts.fold(WorkShare::default(), |sum, part| WorkShare {
            nodes: sum.nodes + part.nodes,
            flops: sum.flops + part.flops,
        })
    }
}

pub(super) fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

pub(super) fn print(out: &mut dyn Write, program: &Program, left: &[LeftNode]) -> Result<()> {
    let delegates = program.graph().delegates();
    let mut rows: Vec<(String, WorkShare)> = delegates
        .iter()
        .map(|delegate| {
            (
                format!("{} ({})", delegate.name, delegate.backend),
                WorkShare { nodes: delegate.ops.len(), flops: delegate.flops as f64 },
            )
        })
        .collect();
    if rows.len() > MOST_ROWS {
        rows.sort_by(|a, b| b.1.flops.total_cmp(&a.1.flops));
        let rest = rows.split_off(MOST_ROWS - 1);
        rows.push((format!("{} more", rest.len()), rest.into_iter().map(|(_, work)| work).sum()));
    }
    let mut undelegated = Vec::new();
    program.graph().walk(&mut |node| {
        let flops = |op: &depute_ir::Op| if op.control().is_some() { 0.0 } else { node.flops() as f64 };
        undelegated.extend(node.op().map(|op| WorkShare { nodes: 1, flops: flops(op) }));
    });
    rows.push(("not delegated".into(), undelegated.into_iter().sum()));

    writeln!(out, "{}", counted(delegates.len(), "delegate"))?;
    let total: WorkShare = rows.iter().map(|(_, work)| *work).sum();
    let width = rows.iter().map(|(label, _)| label.len()).max().unwrap_or(0);
    for (label, work) in rows {
        let of_nodes = 100.0 * work.nodes as f64 / total.nodes.max(1) as f64;
        let of_flops = 100.0 * work.flops / total.flops.max(1.0);
        writeln!(
            out,
            "  {label:width$} {:>12} {of_nodes:5.1}%  {of_flops:5.1}% of FLOPs",
            counted(work.nodes, "node")
        )?;
    }
    print_left(out, left)
}

fn print_left(out: &mut dyn Write, left: &[LeftNode]) -> Result<()> {
    let mut by_op: BTreeMap<&str, Vec<&LeftNode>> = BTreeMap::new();
    left.iter().for_each(|node| by_op.entry(node.op.name()).or_default().push(node));
    let mut groups: Vec<_> = by_op.into_iter().collect();
    groups.sort_by_key(|(_, nodes)| std::cmp::Reverse(nodes.len()));
    for (op, nodes) in groups.iter().take(MOST_ROWS) {
        let others = if nodes.iter().any(|node| node.reason != nodes[0].reason) { ", among other reasons" } else { "" };
        writeln!(out, "    {} x {op}: {}{others}", nodes.len(), nodes[0].reason)?;
    }
    match groups.len().saturating_sub(MOST_ROWS) {
        0 => Ok(()),
        more => writeln!(out, "    and {}", counted(more, "more op")),
    }
}
