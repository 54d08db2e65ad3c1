use std::sync::Arc;

use depute_ir::quantization::QuantizedOp;
use depute_ir::{
    Builder, Compiled, Delegate, DelegatedOp, Draft, Graph, NodeId, NodeView, Program, Rewriter, Weight, WeightKind,
};
use hashbrown::HashSet;

use crate::late::{self, Settled};
use crate::outline::{Replacer, extract, outline};
use crate::partition::Partition;
use crate::passes::{self, Offered};
use crate::sharing::SharedWeights;
use crate::turn::Turn;
use crate::view::Region;
use crate::{
    CompileUnit, Error, FloatNode, GraphView, Groups, LeftNode, Partitioner, PluginError, Reason, RegionReport,
    RegionView, Report, Result, blockers, copies,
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
    /// Goes on without an op or a group that its backend claimed but cannot compile, where that would be an error.
    pub skip_uncompilable: bool,
}

impl Mode {
    /// The default with [`dry_run`](Self::dry_run) set.
    pub const DRY_RUN: Mode = Mode { dry_run: true, skip_uncompilable: false };
}

/// Delegates what `partitioner` claims, in control-flow bodies too, and leaves earlier delegates as they are.
///
/// The partitioner and the backend see quantized ops in their [canonical](depute_ir::quantization::canonicalize)
/// form, and each as one group. The backend's own passes, patterns and partitioner apply whatever `partitioner` is.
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

/// [`to_backend`] without its last step, the export pass. It shows the new nodes as outlining leaves them.
pub fn draft(program: &Program, partitioner: &dyn Partitioner) -> Result<(Draft, Report)> {
    attempt(program, partitioner, &[], Mode::default())
}

fn attempt(
    program: &Program,
    partitioner: &dyn Partitioner,
    later: &[&dyn Partitioner],
    mode: Mode,
) -> Result<(Draft, Report)> {
    let mut turn = Turn::new(partitioner)?;
    let later = later.iter().map(|partitioner| Turn::new(*partitioner)).collect::<Result<Vec<_>>>()?;
    let blank_report = Report {
        backend: partitioner.backend().name().to_owned(),
        options: turn.settings.options.clone(),
        warnings: turn.warnings(program)?,
        notes: if mode.dry_run { turn.notes(program)? } else { Vec::new() },
        ..Report::default()
    };
    loop {
        let mut lowering = Lowering {
            turn: &turn,
            later: &later,
            mode,
            names: program.graph().delegates().into_iter().map(|delegate| delegate.name.clone()).collect(),
            report: blank_report.clone(),
            planned: 0,
            ran_passes: false,
            culprits: Vec::new(),
        };
        let graph = lowering.graph(GraphView { graph: program.graph(), enclosing: &[], path: "" })?;
        let Lowering { mut report, culprits, ran_passes, .. } = lowering;
        if culprits.is_empty() {
            blockers::merge(&mut report);
            report.before_passes = ran_passes.then(|| program.clone());
            return Ok((Draft::new(graph, program), report));
        }
        turn.uncompilable.extend(culprits);
    }
}

struct Lowering<'a> {
    turn: &'a Turn<'a>,
    later: &'a [Turn<'a>],
    mode: Mode,
    names: HashSet<String>,
    report: Report,
    /// The regions of the graphs that have been partitioned so far.
    planned: usize,
    ran_passes: bool,
    /// The paths of the nodes that did not compile, with the backend's words.
    culprits: Vec<(String, String)>,
}

/// The lowering of one graph, once its regions are known.
struct Outlining<'a, 'l> {
    lowering: &'a mut Lowering<'l>,
    view: GraphView<'a>,
    reasons: Vec<Option<Reason>>,
    groups: Groups,
    shared: SharedWeights,
}

impl Lowering<'_> {
    fn graph(&mut self, original: GraphView<'_>) -> Result<Graph> {
        let allowed = self.turn.settings.max_regions.map(|most| most.saturating_sub(self.planned));
        let Offered { graph: prepared, ran_passes } = passes::offered(original.graph, self.turn)?;
        let offered = GraphView { graph: prepared.as_ref().unwrap_or(original.graph), ..original };
        for (id, reason) in QuantizedOp::left_in_float(offered.graph) {
            self.report.in_float.push(FloatNode { name: offered.path_of(offered.graph.node(id)), reason });
        }
        let Settled { graph, partition, expanded, identities } = late::settle(offered, self.turn, self.later, allowed)?;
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
        if prepared.is_some() && partition.regions.is_empty() {
            // That form is for this backend. Later ones and the reference kernels gain nothing by it.
            return self.outline(original, partition.without_regions(view.graph, original.graph));
        }
        self.ran_passes |= ran_passes;
        self.report.identities.extend(identities);
        match self.turn.ask(|| Ok(copies::of_shared_quantizes(view.graph, &partition, self.turn.backend())))?? {
            Some((graph, partition)) => self.outline(GraphView { graph: &graph, ..original }, partition),
            None => self.outline(view, partition),
        }
    }

    fn outline(&mut self, view: GraphView<'_>, partition: Partition) -> Result<Graph> {
        let shared = SharedWeights::of(view.graph, &partition.regions);
        let mut outlining =
            Outlining { lowering: self, view, reasons: partition.reasons, groups: partition.groups, shared };
        outline(view.graph, &partition.edges, &partition.regions, &mut outlining)
    }

    fn new_name(&mut self) -> String {
        let mut candidates = (self.names.len()..).map(|number| format!("lowered_module_{number}"));
        let name = candidates.find(|name| !self.names.contains(name)).unwrap_or_default();
        self.names.insert(name.clone());
        name
    }

    fn compile(&self, region: &Program) -> Result<Compiled, PluginError> {
        guarded(|| self.turn.backend().compile(region, &self.turn.settings.options))
    }
}

impl Outlining<'_, '_> {
    /// Narrows a failure to the ops or groups that fail on their own. It is an error unless they are to be skipped.
    fn blame(&mut self, region: &Program, name: &str, cause: PluginError) -> Result<Compiled> {
        let graph = region.graph();
        let first_error = cause.to_string();
        let skips = self.lowering.mode.skip_uncompilable;
        let compile = |part: &Program| self.lowering.compile(part).map(drop);
        let mut culprits = Vec::new();
        for culprit in CompileUnit::culprits(region, &self.groups, &first_error, &compile) {
            let is_enough = culprit.explains_region && !skips;
            culprits.push(culprit);
            if is_enough {
                break;
            }
        }
        if culprits.iter().any(|culprit| culprit.explains_region) {
            culprits.retain(|culprit| culprit.explains_region);
        }
        let region = match culprits.first() {
            Some(_) if skips => {
                for culprit in culprits {
                    self.lowering.culprits.push((self.view.path_of(graph.node(culprit.unit.op)), culprit.message));
                }
                return Ok(Compiled::default());
            }
            Some(culprit) if culprit.explains_region => format!("{} in {name}", culprit.unit.describe(graph)),
            Some(culprit) => {
                format!("{name} (on its own, {} fails otherwise: {})", culprit.unit.describe(graph), culprit.message)
            }
            None => format!("{name}, although each of its ops compiles on its own"),
        };
        Err(Error::Compile { backend: self.lowering.report.backend.clone(), region, cause })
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
        delegate.options = self.lowering.turn.settings.options.clone();
        delegate.ops = DelegatedOp::all(program.graph());
        delegate.flops = program.graph().nodes().map(NodeView::flops).fold(0, u64::saturating_add);
        let is_buffer = |weight: &Weight| weight.kind != WeightKind::Parameter && weight.is_named_by_model();
        let buffers = depute_ir::passes::constants_read(program.graph(), &is_buffer);
        delegate.buffers = buffers.into_iter().map(|(_, weight)| weight.name.clone()).collect();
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
            groups: self.groups.clone(),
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
