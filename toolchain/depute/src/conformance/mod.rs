//! The conformance kit: whatever a backend claims of some thousand samples must compile, and give the reference
//! kernels' results.
//!
//! The samples are single ops drawn from the op table, common float layers, quantized ops and blocks, awkward
//! boundaries, and matches of the backend's own patterns. They are the same on every run. The backend's own passes,
//! patterns, partitioner and tolerance apply.

mod boundaries;
mod coverage;
mod layers;
mod patterns;
mod quantized;
mod samples;
mod values;

use std::any::Any;

use depute_ir::quantization::QuantizedOp;
use depute_ir::{Graph, guarded};
use depute_lower::{CompileUnit, Matcher, Mode, Partitioner, RegionReport, Report, to_backends};
use depute_partitioners::Pattern;

use crate::{Backends, Error, Program, Result, Target, Tensor, verify};
pub use coverage::Coverage;

/// A run of the kit.
///
/// ```no_run
/// let coverage = depute::conformance::Conformance::new("cpu:option=exact=true").run(&depute::Backends::default())?;
/// assert!(coverage.passed(), "{coverage}");
/// # Ok::<(), depute::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Conformance {
    target: String,
    uses_extreme_values: bool,
    own_samples: Vec<Program>,
}

struct Sample {
    program: Program,
    /// What it tests, if it is quantized.
    quantized_kind: Option<&'static str>,
}

impl From<Program> for Sample {
    fn from(program: Program) -> Sample {
        Sample { program, quantized_kind: None }
    }
}

/// The samples that every backend is offered.
#[doc(hidden)]
pub fn samples() -> Vec<Program> {
    common_samples().map(|sample| sample.program).collect()
}

fn common_samples() -> impl Iterator<Item = Sample> {
    let floats = boundaries::all().into_iter().chain(samples::all()).chain(layers::all()).map(Sample::from);
    floats.chain(quantized::all().into_iter().map(|(kind, program)| Sample { program, quantized_kind: Some(kind) }))
}

impl Conformance {
    /// For a backend's name, or a [`Target`] with its options.
    pub fn new(target: &str) -> Conformance {
        Conformance { target: target.to_owned(), uses_extreme_values: false, own_samples: Vec::new() }
    }

    /// Also runs each sample with large values, with infinities and with NaN among its inputs.
    pub fn with_extreme_values(self) -> Conformance {
        Conformance { uses_extreme_values: true, ..self }
    }

    /// Adds programs of your own, for layers that the kit cannot draw.
    pub fn with_samples(mut self, programs: impl IntoIterator<Item = Program>) -> Conformance {
        self.own_samples.extend(programs);
        self
    }

    /// It fails only if the target makes no sense. The backend's faults are in the result.
    pub fn run(&self, backends: &Backends) -> Result<Coverage> {
        let partitioner = Target::parse(&self.target)?.partitioner(backends)?;
        let ask = || {
            let patterns = partitioner.backend().patterns();
            let drawn = patterns.iter().filter_map(|matcher| as_pattern(&**matcher)).flat_map(patterns::samples_of);
            Ok::<_, String>((Vec::from_iter(drawn), patterns))
        };
        let (drawn, patterns) = guarded(ask).map_err(|cause| Error::Check(format!("its patterns failed: {cause}")))?;
        let untested = patterns.into_iter().enumerate().collect();
        let mut run = Run { kit: self, backends, partitioner: &*partitioner, untested, coverage: Coverage::default() };
        for sample in common_samples().chain(drawn.into_iter().chain(self.own_samples.clone()).map(Sample::from)) {
            run.coverage.samples += 1;
            if let Err(problem) = run.check(&sample) {
                run.coverage.failures.push(format!("{problem}, in\n{}", sample.program));
            }
        }
        let name = |(position, matcher): &(usize, Box<dyn Matcher>)| match as_pattern(&**matcher) {
            Some(pattern) => format!("{position} ({pattern})"),
            None => position.to_string(),
        };
        Ok(Coverage { untested_patterns: run.untested.iter().map(name).collect(), ..run.coverage })
    }
}

fn as_pattern(matcher: &dyn Matcher) -> Option<&Pattern> {
    (matcher as &dyn Any).downcast_ref()
}

struct Run<'a> {
    kit: &'a Conformance,
    backends: &'a Backends,
    partitioner: &'a dyn Partitioner,
    /// The patterns that no region has held yet, with their positions.
    untested: Vec<(usize, Box<dyn Matcher>)>,
    coverage: Coverage,
}

impl Run<'_> {
    fn check(&mut self, sample: &Sample) -> Result<()> {
        let (planned, reports) = to_backends(&sample.program, &[self.partitioner], Mode::DRY_RUN)?;
        let regions: Vec<&RegionReport> = reports.iter().flat_map(|report| &report.regions).collect();
        if regions.is_empty() {
            return Ok(());
        }
        self.coverage.claimed += 1;
        regions.into_iter().for_each(|region| self.note(region, sample));
        let inputs = verify::generated_inputs(&sample.program)?;
        if let Some(mismatch) = self.mismatch(&planned, &reports, &inputs)? {
            return Err(Error::Check(mismatch));
        }
        let extremes =
            if self.kit.uses_extreme_values { values::extreme(&sample.program, &inputs)? } else { Vec::new() };
        for (inputs, kind) in extremes.iter().zip(["large values", "infinities", "NaN"]) {
            // An op may refuse such values, as one that makes an index of them does.
            if let Ok(Some(mismatch)) = self.mismatch(&planned, &reports, inputs) {
                return Err(Error::Check(format!("with {kind}, {mismatch}")));
            }
        }
        Ok(())
    }

    fn mismatch(&self, planned: &Program, reports: &[Report], inputs: &[Tensor]) -> Result<Option<String>> {
        let inputs = inputs.iter().map(Tensor::as_ref).collect::<Result<Vec<_>, _>>()?;
        let verdicts = verify::delegates(planned, reports, self.backends, &inputs)?;
        Ok(verdicts.into_iter().find_map(|verdict| verdict.mismatch))
    }

    fn note(&mut self, region: &RegionReport, sample: &Sample) {
        let graph = region.program.graph();
        graph.walk(&mut |node| self.coverage.ops.extend(node.op().map(|op| op.name().to_owned())));
        if QuantizedOp::all(graph).is_empty() {
            let groups = CompileUnit::all(graph, &region.groups).into_iter().filter(|unit| unit.calls.len() > 1);
            self.coverage.layers.extend(groups.map(|unit| layer_name(graph, &unit)));
        } else {
            self.coverage.quantized.extend(sample.quantized_kind);
        }
        self.untested.retain(|(_, matcher)| graph.nodes().all(|node| matcher.matches_at(node).is_empty()));
    }
}

fn layer_name(graph: &Graph, unit: &CompileUnit) -> String {
    let ops = unit.calls.iter().filter_map(|id| graph.node(*id).op());
    Vec::from_iter(ops.map(|op| op.family().trim_start_matches("aten."))).join(" + ")
}
