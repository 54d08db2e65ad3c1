use std::sync::Arc;

use depute_ir::{Delegate, DelegatedOp, Draft, Graph, NodeId, NodeView, Program, Rewriter};
use hashbrown::HashSet;

use crate::outline::{Replacer, extract, outline};
use crate::partition::partition;
use crate::plugin::guarded;
use crate::view::Region;
use crate::{Error, GraphView, LeftNode, Partitioner, Reason, Report, Result};

/// What [`to_backend`] gives.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Lowered {
    /// The program with the new delegates in it. It can be lowered again.
    pub program: Program,
    /// What went where, and why.
    pub report: Report,
}

/// Delegates what `partitioner` claims, in control-flow bodies too, and leaves earlier delegates as they are.
pub fn to_backend(program: &Program, partitioner: &dyn Partitioner) -> Result<Lowered> {
    let (draft, report) = draft(program, partitioner)?;
    Ok(Lowered { program: draft.export()?, report })
}

/// [`to_backend`] without its last step, the export pass. It shows the new nodes as outlining leaves them.
pub fn draft(program: &Program, partitioner: &dyn Partitioner) -> Result<(Draft, Report)> {
    let backend = partitioner.backend().name().to_owned();
    let warnings = guarded(|| Ok(partitioner.warnings(program)))
        .map_err(|cause| Error::Partitioner { backend: backend.clone(), cause })?;
    let names = program.graph().delegates().into_iter().map(|delegate| delegate.name.clone()).collect();
    let mut lowering = Lowering { partitioner, names, report: Report { backend, warnings, ..Report::default() } };
    let graph = lowering.graph(GraphView { graph: program.graph(), enclosing: &[] })?;
    Ok((Draft::new(graph, program), lowering.report))
}

struct Lowering<'a> {
    partitioner: &'a dyn Partitioner,
    names: HashSet<String>,
    report: Report,
}

/// The lowering of one graph, once its regions are known.
struct Outlining<'a, 'l> {
    lowering: &'a mut Lowering<'l>,
    enclosing: &'a [NodeView<'a>],
    reasons: Vec<Option<Reason>>,
}

impl Lowering<'_> {
    fn graph(&mut self, view: GraphView<'_>) -> Result<Graph> {
        let found = partition(view, self.partitioner)?;
        log::debug!(
            "{}: {} regions in a graph of {} nodes",
            self.report.backend,
            found.regions.len(),
            view.graph.node_count()
        );
        let mut outlining = Outlining { lowering: self, enclosing: view.enclosing, reasons: found.reasons };
        outline(view.graph, &found.edges, &found.regions, &mut outlining)
    }

    fn new_name(&mut self) -> String {
        let mut candidates = (self.names.len()..).map(|number| format!("lowered_module_{number}"));
        let name = candidates.find(|name| !self.names.contains(name)).unwrap_or_default();
        self.names.insert(name.clone());
        self.report.delegates.push(name.clone());
        name
    }
}

impl Replacer for Outlining<'_, '_> {
    fn delegate(&mut self, graph: &Graph, region: &Region) -> Result<Delegate> {
        let (backend, program) = (self.lowering.partitioner.backend(), Program::new(extract(graph, region)?)?);
        let types = |ids: &[NodeId]| ids.iter().filter_map(|id| graph.node(*id).tensor().cloned()).collect();
        let mut delegate = Delegate::new(
            self.lowering.new_name(),
            backend.name().to_owned(),
            types(&region.inputs),
            types(&region.outputs),
        );
        delegate.symbols = program.graph().free_symbols().to_vec();
        program.graph().walk(&mut |node| {
            let op = node.op().map(|op| DelegatedOp {
                name: node.name.clone(),
                target: op.name().into(),
                origin: node.origin.clone(),
            });
            delegate.ops.extend(op);
        });
        delegate.flops = program.graph().nodes().map(NodeView::flops).fold(0, u64::saturating_add);
        delegate.compiled = guarded(|| backend.compile(&program)).map_err(|cause| {
            let region = format!("{}, which starts with {}", delegate.name, graph.node(region.nodes[0]).describe());
            Error::Compile { backend: delegate.backend.clone(), region, cause }
        })?;
        Ok(delegate)
    }

    fn keep(&mut self, rewriter: &mut Rewriter, node: NodeView<'_>) -> Result<()> {
        let reason = self.reasons[node.id().index()].take().unwrap_or(Reason::NotSelected(String::new()));
        self.lowering.report.left.extend(LeftNode::new(node, reason));
        rewriter.keep_with_bodies(node, |body| {
            let enclosing = [self.enclosing, &[node]].concat();
            self.lowering.graph(GraphView { graph: body, enclosing: &enclosing }).map(Arc::new)
        })?;
        Ok(())
    }
}
