//! Turns a write through several views into one update of the base.
//!
//! `grid[i][j] = v` arrives as "copy row `i`, set element `j` of the copy, put the row back". As one strided update it
//! costs what `v` costs, and can be done in place.

use hashbrown::HashMap;

use crate::{Graph, Layout, NodeId, NodeView, Result, args, passes, rewrite};

const SCATTERS: [&str; 3] = ["aten.slice_scatter", "aten.diagonal_scatter", "aten.as_strided_scatter"];

/// A value as a view of `root`, perhaps after one write to `root`.
#[derive(Clone)]
struct Alias {
    root: NodeId,
    /// Over a contiguous `root`, as is the write's region.
    layout: Layout,
    write: Option<Write>,
}

#[derive(Clone)]
struct Write {
    region: Layout,
    value: NodeId,
}

type Aliases = HashMap<NodeId, Alias>;

fn is_scatter(node: NodeView<'_>) -> bool {
    SCATTERS.iter().any(|op| node.is(op))
}

/// Merges nested scatters in a decomposed graph. Control-flow bodies are left as they are.
pub fn merge_nested_updates(graph: Graph) -> Result<Graph> {
    if !graph.nodes().any(is_scatter) {
        return Ok(graph);
    }
    // What is a plain view of some root, and what is a view of one that has been written to.
    let mut views = Aliases::new();
    let mut written = Aliases::new();
    let merged = rewrite(&graph, |rewriter, node| {
        let Some(args) = node.args() else {
            return rewriter.keep(node).map(drop);
        };
        let Some(operand) = node.inputs().next() else {
            return rewriter.keep(node).map(drop);
        };
        let Some(viewed) = views.get(&operand.id()).cloned().or_else(|| whole(operand)) else {
            return rewriter.keep(node).map(drop);
        };
        if is_scatter(node)
            && let Some(region) = args.scatter_region_in(&viewed.layout)?
        {
            let source = args.operand("src")?;
            let inner = written.get(&source).filter(|inner| inner.root == viewed.root && inner.layout.equals(&region));
            let inner = inner.and_then(|inner| inner.write.clone());
            if let Some(Write { region, value }) = inner.as_ref().filter(|_| is_whole(&viewed, node)) {
                let operands = args![rewriter.get(viewed.root)?, rewriter.get(*value)?];
                let geometry = args![&region.shape[..], &region.strides[..], &region.offset];
                let update = rewriter.builder().call("aten.as_strided_scatter", [operands, geometry].concat())?;
                rewriter.replace(node.id(), update);
                return Ok(());
            }
            // A scatter converts its source, and a merged one would skip the conversion in between.
            if args.tensor("src")?.dtype == args.tensor("self")?.dtype {
                let write = inner.or(Some(Write { region, value: source }));
                written.insert(node.id(), Alias { write, ..viewed });
            }
        } else if let Some(layout) = args.view_of(&viewed.layout)? {
            if let Some(before) = written.get(&operand.id()).filter(|_| node.is("aten.view") || node.is("aten.permute"))
                && let Some(layout) = args.view_of(&before.layout)?
            {
                written.insert(node.id(), Alias { layout, ..before.clone() });
            }
            let view = Alias { layout, ..viewed };
            if is_whole(&view, node) {
                rewriter.replace(node.id(), rewriter.get(view.root)?);
                views.insert(node.id(), view);
                return Ok(());
            }
            views.insert(node.id(), view);
        }
        rewriter.keep(node).map(drop)
    })?;
    Ok(passes::remove_dead_calls(merged))
}

fn whole(node: NodeView<'_>) -> Option<Alias> {
    Some(Alias { root: node.id(), layout: Layout::contiguous(&node.tensor()?.shape), write: None })
}

/// Whether the alias is its root itself. `sibling` is any node of the graph.
fn is_whole(alias: &Alias, sibling: NodeView<'_>) -> bool {
    whole(sibling.sibling(alias.root)).is_some_and(|root| root.layout.equals(&alias.layout))
}
