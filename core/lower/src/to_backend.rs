use std::sync::Arc;

use depute_ir::quantization::{QuantizedOp, canonicalize};
use depute_ir::{Builder, Compiled, Delegate, DelegatedOp, Draft, Graph, NodeId, NodeView, Program, Rewriter};
use hashbrown::{HashMap, HashSet};

use crate::late::{self, Settled};
use crate::outline::{Replacer, extract, outline};
use crate::partition::{Partition, Turn, failure};
use crate::sharing::SharedWeights;
use crate::view::Region;
use crate::{
    CompileUnit, Error, FloatNode, GraphView, LeftNode, Partitioner, PluginError, Reason, RegionReport, RegionView,
    Report, Result, blockers, copies,
};
use depute_ir::guarded;

/// What [`to_backend`] gives.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Lowered {
    /// The program with the new delegates in it. It can be lowered again.
    pub program: Program,
    /// What went where, and why.
    pub report: Report,
}

/// How [`to_backends`] goes about its work.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Mode {
    /// Compiles nothing, so it needs no weights, and gives delegates that cannot run. It also ranks the blockers.
    pub dry_run: bool,
    /// Goes on without an op that its backend claimed but cannot compile, where that would be an error.
    pub skip_uncompilable: bool,
}

impl Mode {
    /// The default with [`dry_run`](Self::dry_run) set.
    pub const DRY_RUN: Mode = Mode { dry_run: true, skip_uncompilable: false };
}

/// Delegates what `partitioner` claims, in control-flow bodies too, and leaves earlier delegates as they are.
///
/// The partitioner and the backend see quantized ops in their [canonical](canonicalize) form, and each as one group.
///
/// If the backend declines a composite op, it is offered that op's parts. The op stays whole unless one is taken.
pub fn to_backend(program: &Program, partitioner: &dyn Partitioner) -> Result<Lowered> {
    let (draft, report) = draft(program, partitioner)?;
    Ok(Lowered { program: draft.export()?, report })
}

/// [`to_backend`] for each partitioner in turn, with a report for each. An op that a later one takes whole is not
/// taken apart for an earlier one.
pub fn to_backends(program: &Program, partitioners: &[&dyn Partitioner], mode: Mode) -> Result<(Program, Vec<Report>)> {
    let mut program = program.clone();
    let mut reports = Vec::new();
    for (position, partitioner) in partitioners.iter().enumerate() {
        let (draft, report) = attempt(&program, *partitioner, &partitioners[position + 1..], mode)?;
        program = draft.export()?;
        reports.push(report);
    }
    Ok((program, reports))
}

/// [`to_backend`] without its last unit, the export pass. It shows the new nodes as outlining leaves them.
pub fn draft(program: &Program, partitioner: &dyn Partitioner) -> Result<(Draft, Report)> {
    attempt(program, partitioner, &[], Mode::default())
}

fn attempt(
    program: &Program,
    partitioner: &dyn Partitioner,
    later: &[&dyn Partitioner],
    mode: Mode,
) -> Result<(Draft, Report)> {
    let backend = partitioner.backend().name().to_owned();
    let notes = || if mode.dry_run { partitioner.notes(program) } else { Vec::new() };
    let asked = guarded(|| Ok((partitioner.warnings(program), notes(), partitioner.settings())));
    let (warnings, notes, settings) = asked.map_err(|cause| failure(partitioner, cause))?;
    let mut request = Turn { partitioner, later, settings, uncompilable: HashMap::new() };
    loop {
        let names = program.graph().delegates().into_iter().map(|delegate| delegate.name.clone()).collect();
        let backend = backend.clone();
        let warnings = warnings.clone();
        let options = request.settings.options.clone();
        let report = Report { backend, warnings, notes: notes.clone(), options, ..Report::default() };
        let mut lowering = Lowering { request: &request, mode, names, report, planned: 0, culprits: Vec::new() };
        let graph = lowering.graph(GraphView { graph: program.graph(), enclosing: &[], path: "" })?;
        let Lowering { mut report, culprits, .. } = lowering;
        if culprits.is_empty() {
            blockers::merge(&mut report);
            return Ok((Draft::new(graph, program), report));
        }
        request.uncompilable.extend(culprits);
    }
}

struct Lowering<'a> {
    request: &'a Turn<'a>,
    mode: Mode,
    names: HashSet<String>,
    report: Report,
    /// The regions of the graphs that have been partitioned so far.
    planned: usize,
    /// The paths of the nodes that did not compile, with the backend's words.
    culprits: Vec<(String, String)>,
}

/// The lowering of one graph, once its regions are known.
struct Outlining<'a, 'l> {
    lowering: &'a mut Lowering<'l>,
    view: GraphView<'a>,
    reasons: Vec<Option<Reason>>,
    shared: SharedWeights,
}

impl Lowering<'_> {
    fn graph(&mut self, original: GraphView<'_>) -> Result<Graph> {
        let allowed = self.request.settings.max_regions.map(|most| most.saturating_sub(self.planned));
        let canonical = canonicalize(original.graph)?;
        let offered = GraphView { graph: canonical.as_ref().unwrap_or(original.graph), ..original };
        for (id, reason) in QuantizedOp::left_in_float(offered.graph) {
            self.report.in_float.push(FloatNode { name: offered.path_of(offered.graph.node(id)), reason });
        }
        let Settled { graph, partition, expanded } = late::settle(offered, self.request, allowed)?;
        let view = GraphView { graph: graph.as_ref().unwrap_or(offered.graph), ..original };
        log::debug!(
            "{}: {} regions in a graph of {} nodes",
            self.report.backend,
            partition.regions.len(),
            view.graph.node_count()
        );
        self.planned += partition.regions.len();
        self.report.expanded.extend(expanded);
        if self.mode.dry_run {
            self.report.blockers.extend(blockers::of(view.graph, &partition));
        }
        if canonical.is_some() && partition.regions.is_empty() {
            // The canonical form is for backends. The reference kernels gain nothing by it.
            return self.outline(original, partition.without_regions(view.graph, original.graph));
        }
        let partitioner = self.request.partitioner;
        let copied = guarded(|| Ok(copies::of_shared_quantizes(view.graph, &partition, partitioner.backend())));
        match copied.map_err(|cause| failure(partitioner, cause))?? {
            Some((graph, partition)) => self.outline(GraphView { graph: &graph, ..original }, partition),
            None => self.outline(view, partition),
        }
    }

    fn outline(&mut self, view: GraphView<'_>, partition: Partition) -> Result<Graph> {
        let shared = SharedWeights::of(view.graph, &partition.regions);
        let mut outlining = Outlining { lowering: self, view, reasons: partition.reasons, shared };
        outline(view.graph, &partition.edges, &partition.regions, &mut outlining)
    }

    fn new_name(&mut self) -> String {
        let mut candidates = (self.names.len()..).map(|number| format!("lowered_module_{number}"));
        let name = candidates.find(|name| !self.names.contains(name)).unwrap_or_default();
        self.names.insert(name.clone());
        name
    }

    fn compile(&self, region: &Program) -> Result<Compiled, PluginError> {
        guarded(|| self.request.partitioner.backend().compile(region, &self.request.settings.options))
    }
}

impl Outlining<'_, '_> {
    /// Narrows a failure to the ops that fail on their own. It is an error unless they are to be skipped.
    fn blame(&mut self, region: &Program, name: &str, cause: PluginError) -> Result<Compiled> {
        let lowering = &mut *self.lowering;
        let view = self.view;
        let mut failing = CompileUnit::all(region.graph()).into_iter().filter_map(|unit| {
            let cause = lowering.compile(&unit.excerpt(region).ok()?.program).err()?;
            Some((region.graph().node(unit.op), cause))
        });
        let found: Vec<_> =
            if lowering.mode.skip_uncompilable { failing.collect() } else { failing.next().into_iter().collect() };
        let backend = lowering.report.backend.clone();
        if lowering.mode.skip_uncompilable && !found.is_empty() {
            lowering.culprits.extend(found.into_iter().map(|(node, cause)| (view.path_of(node), cause.to_string())));
            return Ok(Compiled::default());
        }
        Err(match found.into_iter().next() {
            Some((node, cause)) => Error::Compile { backend, region: format!("{} in {name}", node.describe()), cause },
            None => Error::Compile {
                backend,
                region: format!("{name}, although each of its ops compiles on its own"),
                cause,
            },
        })
    }
}

impl Replacer for Outlining<'_, '_> {
    fn call(&mut self, builder: &mut Builder, graph: &Graph, region: &Region, operands: Vec<NodeId>) -> Result<NodeId> {
        let program = Program::new(extract(graph, region, Some(&self.shared))?)?;
        let name = self.lowering.new_name();
        let types = |ids: &[NodeId]| ids.iter().filter_map(|id| graph.node(*id).tensor().cloned()).collect();
        let mut delegate = Delegate::new(
            name.clone(),
            self.lowering.report.backend.clone(),
            types(&region.inputs),
            types(&region.outputs),
        );
        delegate.symbols = program.graph().free_symbols().to_vec();
        delegate.options = self.lowering.request.settings.options.clone();
        program.graph().walk(&mut |node| {
            let op = node.op().map(|op| DelegatedOp::new(node.name.clone(), op.name().into(), node.origin.clone()));
            delegate.ops.extend(op);
        });
        delegate.flops = program.graph().nodes().map(NodeView::flops).fold(0, u64::saturating_add);
        if !self.lowering.mode.dry_run {
            delegate.compiled = self.lowering.compile(&program).or_else(|cause| self.blame(&program, &name, cause))?;
        }
        let view = RegionView { graph, region };
        let nodes = view.calls().map(|node| self.view.path_of(node)).collect();
        let boundary_bytes = view.boundary_bytes();
        let weight_bytes = view.weight_bytes();
        self.lowering.report.regions.push(RegionReport {
            name,
            nodes,
            flops: delegate.flops,
            boundary_bytes,
            weight_bytes,
            program,
        });
        Ok(builder.call_delegate(Arc::new(delegate), operands))
    }

    fn keep(&mut self, rewriter: &mut Rewriter, node: NodeView<'_>) -> Result<()> {
        if let Some(op) = node.op() {
            let reason = self.reasons[node.id().index()].take().unwrap_or(Reason::NotSelected(String::new()));
            self.lowering.report.left.push(LeftNode {
                name: self.view.path_of(node),
                op: op.clone(),
                origin: node.origin.clone(),
                reason,
            });
        }
        let mut positions = 0..;
        rewriter.keep_with_bodies(node, |body| {
            let enclosing = [self.view.enclosing, &[node]].concat();
            let path = self.view.path_of_body(node, positions.next().unwrap_or(0));
            self.lowering.graph(GraphView { graph: body, enclosing: &enclosing, path: &path }).map(Arc::new)
        })?;
        Ok(())
    }
}
