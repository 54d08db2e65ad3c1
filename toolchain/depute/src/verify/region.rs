use std::collections::HashSet;
use std::sync::Arc;

use depute_ir::quantization::{is_dequantize, is_quantize};
use depute_ir::{
    Builder, Compiled, DType, Delegate, DelegatedOp, Draft, NodeId, Options, Program, Rewriter, Sizes, Tensor,
    TensorRef, Val, guarded,
};
use depute_lower::{Backend, CompileUnit, Groups, PluginError, RegionReport, excerpt};
use depute_runtime::{Module, Runtime};

use super::compare::differences_beyond;
use super::noise::{Accuracy, Liberties, is_layer, snr_db};
use super::rounding::{ReferenceValues, zero_of};
use super::{Layer, difference};
use crate::Result;

/// One region, with what is needed to run it and its parts on both sides.
pub(super) struct RegionCheck {
    region: Program,
    reference: Module,
    backend: Arc<dyn Backend>,
    options: Options,
    groups: Groups,
    pub accuracy: Accuracy,
    runtime: Runtime,
}

/// How one call of a region compared.
#[derive(Default)]
pub(super) struct Findings {
    pub mismatch: Option<String>,
    pub snr_db: f64,
    pub layers: Vec<Layer>,
}

/// A region or a part of it, with the reference's values in one call.
#[derive(Clone, Copy)]
struct RegionCall<'a> {
    program: &'a Program,
    sizes: &'a Sizes,
    inputs: &'a [Tensor],
    expected: &'a [Tensor],
}

/// Says which of a backend's results may differ as they do.
type Excuses<'a> = dyn Fn(&[Tensor]) -> Result<Vec<bool>> + 'a;

/// What the backend made of a [`RegionCall`].
struct Trial {
    /// `None` if it failed.
    actual: Option<Vec<Tensor>>,
    /// Whether its results were right with no excuse.
    is_close: bool,
    problem: Option<String>,
    /// The backend's words, if it did not compile.
    compile_error: Option<String>,
}

impl Trial {
    fn failed(problem: String) -> Trial {
        Trial { actual: None, is_close: false, problem: Some(problem), compile_error: None }
    }

    /// A part of a region that compiled may fail to compile merely because it is alone.
    fn problem_of_part(self) -> Option<String> {
        self.problem.filter(|_| self.compile_error.is_none())
    }

    /// That of its worst result.
    fn snr_db(&self, expected: &[Tensor], zero: f64) -> f64 {
        let Some(actual) = &self.actual else { return f64::NEG_INFINITY };
        let ratios = actual.iter().zip(expected).map(|(actual, expected)| snr_db(actual, expected, zero));
        ratios.fold(f64::INFINITY, f64::min)
    }
}

/// The parts of a unit, or else the unit itself.
fn leaves(unit: &CompileUnit) -> &[CompileUnit] {
    if unit.parts.is_empty() { std::slice::from_ref(unit) } else { &unit.parts }
}

fn values_of(reference: &ReferenceValues<'_>, ids: &[NodeId]) -> Vec<Tensor> {
    ids.iter().filter_map(|id| reference.value(*id).cloned()).collect()
}

/// A region's symbols need not show in its inputs' shapes, so they are passed as inputs before them.
fn declare_sizes(builder: &mut Builder, region: &Program) {
    for symbol in region.graph().free_symbols() {
        builder.input(&format!("size_{symbol}"), Val::Size(symbol.clone().into()));
    }
}

fn standalone(region: &Program, outputs: &[NodeId]) -> Result<Program> {
    let mut rewriter = Rewriter::new();
    declare_sizes(rewriter.builder(), region);
    region.graph().nodes().try_for_each(|node| rewriter.keep(node).map(drop))?;
    Ok(Program::new(rewriter.finish_with(outputs)?)?)
}

fn run(module: &Module, region: &Program, sizes: &Sizes, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let size =
        |symbol: &depute_ir::Symbol| Tensor::from_values(DType::I64, &[], &[sizes.eval(&symbol.clone().into())?]);
    let sizes = region.graph().free_symbols().iter().map(size).collect::<Result<Vec<_>, _>>()?;
    let borrowed = sizes.iter().chain(inputs).map(Tensor::as_ref).collect::<Result<Vec<_>, _>>()?;
    Ok(module.session()?.run(&borrowed)?.to_tensors()?)
}

pub(super) fn borrowed(tensors: &[Tensor]) -> Result<Vec<TensorRef<'_>>> {
    Ok(tensors.iter().map(Tensor::as_ref).collect::<Result<_, _>>()?)
}

impl RegionCheck {
    pub fn new(report: &RegionReport, backend: Arc<dyn Backend>, options: &Options, runtime: &Runtime) -> Result<Self> {
        let region = &report.program;
        let reference = runtime.load(&standalone(region, region.graph().outputs())?)?;
        Ok(RegionCheck {
            region: region.clone(),
            reference,
            groups: report.groups.clone(),
            accuracy: Accuracy::of(&*backend, options),
            backend,
            options: options.clone(),
            runtime: runtime.clone(),
        })
    }

    pub fn reference(&self, sizes: &Sizes, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        run(&self.reference, &self.region, sizes, inputs)
    }

    /// Tries each op or group alone on the reference's values, and if all are right, ever longer beginnings of the
    /// region. If the whole region is right, only its quantized or lossy layers are tried, for their ratios.
    pub fn compare(&self, sizes: &Sizes, inputs: &[Tensor], expected: &[Tensor]) -> Result<Findings> {
        let graph = self.region.graph();
        let call = RegionCall { program: &self.region, sizes, inputs, expected };
        let whole = self.trial(call, &|actual| self.within_noise(call, actual));
        let mut findings = Findings { snr_db: whole.snr_db(expected, 0.0), ..Findings::default() };
        if let Some(first_error) = &whole.compile_error {
            findings.mismatch = Some(self.narrowed_compile_error(first_error));
            return Ok(findings);
        }
        let units = CompileUnit::all(graph, &self.groups);
        if whole.is_close && !units.iter().flat_map(leaves).any(|unit| self.is_listed(unit)) {
            return Ok(findings);
        }
        let reference = self.all_values(&units, sizes, inputs)?;
        for unit in &units {
            let is_suspect = !whole.is_close && findings.mismatch.is_none();
            let mismatch = self.examine(unit, is_suspect, &reference, sizes, &mut findings.layers)?;
            findings.mismatch = findings.mismatch.or(mismatch);
        }
        if findings.mismatch.is_none() && whole.problem.is_some() {
            findings.mismatch = self.first_wrong_beginning(&units, &reference, sizes)?.or(whole.problem);
        }
        Ok(findings)
    }

    fn narrowed_compile_error(&self, first_error: &str) -> String {
        let compile = |part: &Program| self.compile(part).map(drop);
        let mut culprits = CompileUnit::culprits(&self.region, &self.groups, first_error, &compile);
        match culprits.find(|culprit| culprit.explains_region) {
            Some(culprit) => {
                format!("{}: failed to compile: {first_error}", culprit.unit.describe(self.region.graph()))
            }
            None => format!("failed to compile: {first_error}"),
        }
    }

    /// Whether its ratio is reported.
    fn is_listed(&self, unit: &CompileUnit) -> bool {
        let graph = self.region.graph();
        let is_quantized = unit.quantized.is_some() || unit.calls.iter().any(|id| is_dequantize(graph.node(*id)));
        let is_product = is_layer(graph.node(unit.op));
        unit.parts.is_empty()
            && (unit.quantized.is_some() || is_product && (is_quantized || self.accuracy.promised_db.is_some()))
    }

    /// What is wrong with a unit. A group is blamed unless one of its parts compiles alone and is wrong.
    fn examine(
        &self,
        unit: &CompileUnit,
        is_suspect: bool,
        reference: &ReferenceValues<'_>,
        sizes: &Sizes,
        layers: &mut Vec<Layer>,
    ) -> Result<Option<String>> {
        let graph = self.region.graph();
        let mut mismatch = None;
        let mut parts_are_suspect = false;
        if is_suspect || self.is_listed(unit) {
            let (trial, snr_db) = self.try_unit(unit, reference, sizes)?;
            if self.is_listed(unit) && trial.compile_error.is_none() {
                layers.push(Layer::new(graph.node(unit.op), snr_db));
            }
            parts_are_suspect = !trial.is_close;
            mismatch = trial.problem_of_part().map(|problem| format!("{}: {problem}", unit.describe(graph)));
        }
        let mut of_part = None;
        for part in &unit.parts {
            let found = self.examine(part, parts_are_suspect && of_part.is_none(), reference, sizes, layers)?;
            of_part = of_part.or(found);
        }
        Ok(of_part.or(mismatch))
    }

    /// A quantized op's dequantized operands are left out, since no unit starts from those and weights are large.
    fn all_values(&self, units: &[CompileUnit], sizes: &Sizes, inputs: &[Tensor]) -> Result<ReferenceValues<'_>> {
        let graph = self.region.graph();
        let in_ops = units.iter().flat_map(leaves).filter_map(|unit| unit.quantized.as_ref()).flat_map(|op| &op.nodes);
        let inner: HashSet<NodeId> = in_ops.copied().filter(|id| is_dequantize(graph.node(*id))).collect();
        let computed: Vec<NodeId> = graph
            .nodes()
            .filter(|node| node.tensor().is_some() && node.as_constant().is_none() && !inner.contains(&node.id()))
            .map(|node| node.id())
            .collect();
        let values = run(&self.runtime.load(&standalone(&self.region, &computed)?)?, &self.region, sizes, inputs)?;
        Ok(ReferenceValues { graph, values: computed.into_iter().zip(values).collect() })
    }

    /// One unit alone, and its ratio.
    fn try_unit(&self, unit: &CompileUnit, reference: &ReferenceValues<'_>, sizes: &Sizes) -> Result<(Trial, f64)> {
        let excerpt = unit.excerpt(&self.region)?;
        let inputs = &values_of(reference, &excerpt.inputs);
        let expected = &values_of(reference, &excerpt.outputs);
        let call = RegionCall { program: &excerpt.program, sizes, inputs, expected };
        let zero = zero_of(unit);
        let Accuracy { promised_db, tolerance } = self.accuracy;
        let is_allowed = |(actual, expected): (&Tensor, &Tensor)| {
            let keeps_promise = promised_db.is_some_and(|least| snr_db(actual, expected, zero) >= least);
            keeps_promise || reference.allows(unit, actual, expected, tolerance.steps)
        };
        // One rounding moves the next, so only an op that rounds once can be judged value by value.
        let graph = self.region.graph();
        let rounds = unit.quantized.is_none() && unit.calls.iter().any(|id| is_quantize(graph.node(*id)));
        let is_chain = !unit.parts.is_empty() || rounds && unit.calls.len() > 1;
        let mut trial = self.trial(call, &|actual| match is_chain {
            true => self.within_noise(call, actual),
            false => Ok(actual.iter().zip(expected).map(is_allowed).collect()),
        });
        let snr_db = trial.snr_db(expected, zero);
        if let Some(least) = promised_db.filter(|least| snr_db < *least && trial.actual.is_some()) {
            trial.problem =
                trial.problem.map(|_| format!("its ratio is {snr_db:.1} dB, and {least:.1} dB were promised"));
        }
        Ok((trial, snr_db))
    }

    fn first_wrong_beginning(
        &self,
        units: &[CompileUnit],
        reference: &ReferenceValues<'_>,
        sizes: &Sizes,
    ) -> Result<Option<String>> {
        let mut calls = Vec::new();
        for (position, unit) in units.iter().enumerate() {
            calls.extend(&unit.calls);
            if position == 0 {
                continue;
            }
            let excerpt = excerpt(&self.region, &calls)?;
            let inputs = &values_of(reference, &excerpt.inputs);
            let expected = &values_of(reference, &excerpt.outputs);
            let call = RegionCall { program: &excerpt.program, sizes, inputs, expected };
            if let Some(problem) = self.trial(call, &|actual| self.within_noise(call, actual)).problem_of_part() {
                let node = unit.describe(self.region.graph());
                return Ok(Some(format!("{node}, when compiled with the ops before it: {problem}")));
            }
        }
        Ok(None)
    }

    /// For each result, whether it is no noisier than a right backend's may be.
    fn within_noise(&self, call: RegionCall<'_>, actual: &[Tensor]) -> Result<Vec<bool>> {
        let liberties = Liberties::of(call.program.graph(), self.accuracy);
        let least_db =
            liberties.least_db(call.program, call.expected, |noisy| self.interpret(noisy, call.sizes, call.inputs))?;
        let ratios = actual.iter().zip(call.expected).map(|(actual, expected)| snr_db(actual, expected, 0.0));
        Ok(ratios.zip(least_db).map(|(ratio, least)| least.is_some_and(|least| ratio >= least)).collect())
    }

    fn interpret(&self, part: &Program, sizes: &Sizes, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        run(&self.runtime.load(&standalone(part, part.graph().outputs())?)?, part, sizes, inputs)
    }

    /// A backend's failure or panic is a finding like any other.
    fn trial(&self, call: RegionCall<'_>, excuses: &Excuses<'_>) -> Trial {
        let compiled = match self.compile(call.program) {
            Ok(compiled) => compiled,
            Err(cause) => {
                let compile_error = Some(cause.to_string());
                return Trial { compile_error, ..Trial::failed(format!("failed to compile: {cause}")) };
            }
        };
        guarded(|| Ok::<_, PluginError>(self.unguarded_trial(call, compiled, excuses)?))
            .unwrap_or_else(|error| Trial::failed(error.to_string()))
    }

    fn compile(&self, part: &Program) -> Result<Compiled, PluginError> {
        guarded(|| self.backend.compile(part, &self.options))
    }

    fn unguarded_trial(&self, call: RegionCall<'_>, compiled: Compiled, excuses: &Excuses<'_>) -> Result<Trial> {
        let RegionCall { program, sizes, inputs, .. } = call;
        let actual = run(&self.loaded(program, compiled)?, program, sizes, inputs)?;
        let mut judged = borrowed(&actual)?;
        let expected = borrowed(call.expected)?;
        let mut is_close = true;
        if judged.iter().zip(&expected).any(|(actual, expected)| difference(*actual, *expected).is_some()) {
            for (position, _) in excuses(&actual)?.into_iter().enumerate().filter(|(_, is_excused)| *is_excused) {
                judged[position] = expected[position];
                is_close = false;
            }
        }
        let reference = |nearby: &[Tensor]| self.interpret(program, sizes, nearby).ok();
        let found =
            differences_beyond(self.accuracy.tolerance.relative, &borrowed(inputs)?, &judged, &expected, reference);
        let problem =
            found.into_iter().enumerate().find_map(|(position, how)| Some(format!("result {position} {}", how?)));
        Ok(Trial { is_close: is_close && problem.is_none(), actual: Some(actual), problem, compile_error: None })
    }

    /// A program that is one call of `part`, compiled.
    fn loaded(&self, part: &Program, compiled: Compiled) -> Result<Module> {
        let graph = part.graph();
        let mut builder = Builder::new();
        let types = |ids: Vec<NodeId>| ids.into_iter().filter_map(|id| graph.node(id).tensor().cloned()).collect();
        let inputs = types(graph.inputs().map(|input| input.id()).collect());
        let outputs = types(graph.outputs().to_vec());
        let mut delegate = Delegate::new("the delegate".into(), self.backend.name().to_owned(), inputs, outputs);
        delegate.symbols = graph.free_symbols().to_vec();
        delegate.options = self.options.clone();
        delegate.ops = DelegatedOp::all(graph);
        delegate.compiled = compiled;
        declare_sizes(&mut builder, part);
        let operands = graph.inputs().map(|input| builder.input(&input.name, input.val.clone())).collect();
        let call = builder.call_delegate(Arc::new(delegate), operands);
        let results =
            (0..graph.outputs().len()).map(|index| builder.get_item(call, index)).collect::<Result<_, _>>()?;
        Ok(self.runtime.load(&Draft::new(builder.finish(results), part).export()?)?)
    }
}
