use std::collections::HashSet;
use std::sync::Arc;

use depute_ir::quantization::is_dequantize;
use depute_ir::{Builder, DType, Delegate, Draft, NodeId, Options, Program, Rewriter, Sizes, Tensor, TensorRef, Val};
use depute_lower::{Backend, CompileUnit, excerpt};
use depute_runtime::{Module, Runtime};

use super::noise::{Liberties, is_layer, snr_db};
use super::rounding::{ReferenceValues, zero_of};
use super::{Layer, difference, differences};
use crate::Result;

/// One region, with what is needed to run it and its parts on both sides.
pub(super) struct RegionCheck {
    region: Program,
    reference: Module,
    backend: Arc<dyn Backend>,
    options: Options,
    /// The least ratio of each layer, if the options are lossy.
    pub promised_db: Option<f64>,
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
}

impl Trial {
    /// That of its worst result.
    fn snr_db(&self, expected: &[Tensor], zero: f64) -> f64 {
        let Some(actual) = &self.actual else { return f64::NEG_INFINITY };
        let ratios = actual.iter().zip(expected).map(|(actual, expected)| snr_db(actual, expected, zero));
        ratios.fold(f64::INFINITY, f64::min)
    }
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

fn borrowed(tensors: &[Tensor]) -> Result<Vec<TensorRef<'_>>> {
    Ok(tensors.iter().map(Tensor::as_ref).collect::<Result<_, _>>()?)
}

impl RegionCheck {
    pub fn new(region: &Program, backend: Arc<dyn Backend>, options: &Options, runtime: &Runtime) -> Result<Self> {
        let reference = runtime.load(&standalone(region, region.graph().outputs())?)?;
        Ok(RegionCheck {
            region: region.clone(),
            reference,
            promised_db: backend.least_snr_db(options),
            backend,
            options: options.clone(),
            runtime: runtime.clone(),
        })
    }

    pub fn reference(&self, sizes: &Sizes, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        run(&self.reference, &self.region, sizes, inputs)
    }

    /// Tries each op alone on the reference's values, and if all are right, ever longer beginnings of the region.
    /// If the whole region is right, only its quantized or lossy layers are tried, for their ratios.
    pub fn compare(&self, sizes: &Sizes, inputs: &[Tensor], expected: &[Tensor]) -> Result<Findings> {
        let graph = self.region.graph();
        let call = RegionCall { program: &self.region, sizes, inputs, expected };
        let whole = self.trial(call, &|actual| self.within_noise(call, actual));
        let mut findings = Findings { snr_db: whole.snr_db(expected, 0.0), ..Findings::default() };
        let units = CompileUnit::all(graph);
        let is_listed = |unit: &CompileUnit| {
            unit.quantized.is_some() || self.promised_db.is_some() && is_layer(graph.node(unit.op))
        };
        if whole.is_close && !units.iter().any(is_listed) {
            return Ok(findings);
        }
        let reference = self.all_values(&units, sizes, inputs)?;
        for unit in &units {
            if !is_listed(unit) && (whole.is_close || findings.mismatch.is_some()) {
                continue;
            }
            let (problem, snr_db) = self.try_unit(unit, &reference, sizes)?;
            let node = graph.node(unit.op);
            findings.mismatch = findings.mismatch.or(problem.map(|problem| format!("{}: {problem}", node.describe())));
            if is_listed(unit) {
                findings.layers.push(Layer::new(node, snr_db));
            }
        }
        if findings.mismatch.is_none() && whole.problem.is_some() {
            findings.mismatch = self.first_wrong_beginning(&units, &reference, sizes)?.or(whole.problem);
        }
        Ok(findings)
    }

    /// A quantized op's dequantized operands are left out, since no unit starts from those and weights are large.
    fn all_values(&self, units: &[CompileUnit], sizes: &Sizes, inputs: &[Tensor]) -> Result<ReferenceValues<'_>> {
        let graph = self.region.graph();
        let in_ops = units.iter().filter_map(|unit| unit.quantized.as_ref()).flat_map(|op| &op.nodes);
        let inner: HashSet<NodeId> = in_ops.copied().filter(|id| is_dequantize(graph.node(*id))).collect();
        let computed: Vec<NodeId> = graph
            .nodes()
            .filter(|node| node.tensor().is_some() && node.as_constant().is_none() && !inner.contains(&node.id()))
            .map(|node| node.id())
            .collect();
        let values = run(&self.runtime.load(&standalone(&self.region, &computed)?)?, &self.region, sizes, inputs)?;
        Ok(ReferenceValues { graph, values: computed.into_iter().zip(values).collect() })
    }

    /// What is wrong with one unit alone, and its ratio.
    fn try_unit(
        &self,
        unit: &CompileUnit,
        reference: &ReferenceValues<'_>,
        sizes: &Sizes,
    ) -> Result<(Option<String>, f64)> {
        let excerpt = unit.excerpt(&self.region)?;
        let inputs = &values_of(reference, &excerpt.inputs);
        let expected = &values_of(reference, &excerpt.outputs);
        let zero = zero_of(unit);
        let is_allowed = |(actual, expected): (&Tensor, &Tensor)| {
            let keeps_promise = self.promised_db.is_some_and(|least| snr_db(actual, expected, zero) >= least);
            keeps_promise || reference.allows(unit, actual, expected)
        };
        let call = RegionCall { program: &excerpt.program, sizes, inputs, expected };
        let trial = self.trial(call, &|actual| Ok(actual.iter().zip(expected).map(is_allowed).collect()));
        let snr_db = trial.snr_db(expected, zero);
        let problem = trial.problem.map(|problem| match self.promised_db {
            Some(least) if snr_db < least => format!("its ratio is {snr_db:.1} dB, and {least:.1} dB were promised"),
            _ => problem,
        });
        Ok((problem, snr_db))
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
            if let Some(problem) = self.trial(call, &|actual| self.within_noise(call, actual)).problem {
                let node = self.region.graph().node(unit.op).describe();
                return Ok(Some(format!("{node}, when compiled with the ops before it: {problem}")));
            }
        }
        Ok(None)
    }

    /// For each result, whether it is no noisier than a right backend's may be.
    fn within_noise(&self, call: RegionCall<'_>, actual: &[Tensor]) -> Result<Vec<bool>> {
        let liberties = Liberties::of(call.program.graph(), self.promised_db);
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
        let failed = |problem: String| Trial { actual: None, is_close: false, problem: Some(problem) };
        match std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| self.unguarded_trial(call, excuses))) {
            Ok(Ok(trial)) => trial,
            Ok(Err(error)) => failed(error.to_string()),
            Err(_) => failed("the backend panicked".into()),
        }
    }

    fn unguarded_trial(&self, call: RegionCall<'_>, excuses: &Excuses<'_>) -> Result<Trial> {
        let RegionCall { program, sizes, inputs, .. } = call;
        let actual = run(&self.compiled(program)?, program, sizes, inputs)?;
        let mut judged = borrowed(&actual)?;
        let expected = borrowed(call.expected)?;
        let mut is_close = true;
        if judged.iter().zip(&expected).any(|(actual, expected)| difference(*actual, *expected).is_some()) {
            for (position, _) in excuses(&actual)?.into_iter().enumerate().filter(|(_, is_excused)| *is_excused) {
                judged[position] = expected[position];
                is_close = false;
            }
        }
        let found =
            differences(&borrowed(inputs)?, &judged, &expected, |nearby| self.interpret(program, sizes, nearby).ok());
        let problem =
            found.into_iter().enumerate().find_map(|(position, how)| Some(format!("result {position} {}", how?)));
        Ok(Trial { is_close: is_close && problem.is_none(), actual: Some(actual), problem })
    }

    /// A program that is one call of `part`, compiled.
    fn compiled(&self, part: &Program) -> Result<Module> {
        let graph = part.graph();
        let mut builder = Builder::new();
        let types = |ids: Vec<NodeId>| ids.into_iter().filter_map(|id| graph.node(id).tensor().cloned()).collect();
        let inputs = types(graph.inputs().map(|input| input.id()).collect());
        let outputs = types(graph.outputs().to_vec());
        let mut delegate = Delegate::new("the delegate".into(), self.backend.name().to_owned(), inputs, outputs);
        delegate.symbols = graph.free_symbols().to_vec();
        delegate.options = self.options.clone();
        delegate.compiled = self
            .backend
            .compile(part, &self.options)
            .map_err(|cause| crate::Error::Check(format!("failed to compile: {cause}")))?;
        declare_sizes(&mut builder, part);
        let operands = graph.inputs().map(|input| builder.input(&input.name, input.val.clone())).collect();
        let call = builder.call_delegate(Arc::new(delegate), operands);
        let results =
            (0..graph.outputs().len()).map(|index| builder.get_item(call, index)).collect::<Result<_, _>>()?;
        Ok(self.runtime.load(&Draft::new(builder.finish(results), part).export()?)?)
    }
}
