use std::collections::HashMap;
use std::sync::Arc;

use depute_ir::{Builder, DType, Delegate, Draft, NodeId, Options, Program, Rewriter, Sizes, Tensor, TensorRef, Val};
use depute_lower::{Backend, excerpt};
use depute_runtime::{Module, Runtime};

use super::differences;
use crate::Result;

/// One region, with what is needed to run it and its parts on both sides.
pub(super) struct RegionCheck {
    region: Program,
    reference: Module,
    backend: Arc<dyn Backend>,
    options: Options,
    runtime: Runtime,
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
            backend,
            options: options.clone(),
            runtime: runtime.clone(),
        })
    }

    pub fn reference(&self, sizes: &Sizes, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        run(&self.reference, &self.region, sizes, inputs)
    }

    /// Tries each op alone on the reference's values, and if all are right, ever longer beginnings of the region.
    pub fn mismatch(&self, sizes: &Sizes, inputs: &[Tensor], expected: &[Tensor]) -> Result<Option<String>> {
        let Some(problem) = self.problem(&self.region, sizes, inputs, expected) else { return Ok(None) };
        let graph = self.region.graph();
        let computed: Vec<NodeId> = graph
            .nodes()
            .filter(|node| node.tensor().is_some() && node.as_constant().is_none())
            .map(|node| node.id())
            .collect();
        let everything = run(&self.runtime.load(&standalone(&self.region, &computed)?)?, &self.region, sizes, inputs)?;
        let values: HashMap<NodeId, Tensor> = computed.into_iter().zip(everything).collect();
        let calls: Vec<NodeId> = graph.nodes().filter(|node| node.as_call().is_some()).map(|node| node.id()).collect();
        let alone = calls.chunks(1).map(|call| (call, ""));
        for (part, how) in
            alone.chain((2..=calls.len()).map(|end| (&calls[..end], ", when compiled with the ops before it")))
        {
            let excerpt = excerpt(&self.region, part)?;
            let values_of = |ids: &[NodeId]| ids.iter().filter_map(|id| values.get(id).cloned()).collect::<Vec<_>>();
            let inputs = values_of(&excerpt.inputs);
            let expected = values_of(&excerpt.outputs);
            if let Some(problem) = self.problem(&excerpt.program, sizes, &inputs, &expected) {
                return Ok(Some(format!("{}{how}: {problem}", graph.node(part[part.len() - 1]).describe())));
            }
        }
        Ok(Some(problem))
    }

    /// A backend's failure or panic is a finding like any other.
    fn problem(&self, part: &Program, sizes: &Sizes, inputs: &[Tensor], expected: &[Tensor]) -> Option<String> {
        let compare = || {
            let actual = run(&self.compiled(part)?, part, sizes, inputs)?;
            let reference = |nearby: &[Tensor]| {
                let module = self.runtime.load(&standalone(part, part.graph().outputs()).ok()?).ok()?;
                run(&module, part, sizes, nearby).ok()
            };
            Result::<_>::Ok(differences(&borrowed(inputs)?, &borrowed(&actual)?, &borrowed(expected)?, reference))
        };
        match std::panic::catch_unwind(std::panic::AssertUnwindSafe(compare)) {
            Ok(Ok(found)) => {
                found.into_iter().enumerate().find_map(|(position, how)| Some(format!("result {position} {}", how?)))
            }
            Ok(Err(error)) => Some(error.to_string()),
            Err(_) => Some("the backend panicked".into()),
        }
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
