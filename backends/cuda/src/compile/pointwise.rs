//! Views, and the ops that make each element on its own.

use depute_fusion::Expression;
use depute_ir::ops::Args;
use depute_ir::{Arg, DType, Dim, Error, Layout, NodeId, NodeView, Result};

use super::kernel::{KernelText, code, moved};
use super::{CudaPlanner, SymbolicTensor, rows, scalar};

/// The elements that a thread of a loop loads at once. A loop with few gains more from having many threads.
const PACK: usize = 4;
const FEWEST_FOR_PACKS: usize = 2048;

pub fn view(planner: &mut CudaPlanner<'_>, _: NodeView<'_>, args: &Args<'_>) -> Result<Vec<SymbolicTensor>> {
    let mut operand = planner.operand(args, "self")?;
    if args.view_of(&operand.layout)?.is_none() {
        operand = planner.copy_of(&operand);
    }
    let layout = args.view_of(&operand.layout)?.ok_or_else(|| Error::Invalid("is no view".into()))?;
    Ok(vec![operand.with_layout(layout)])
}

/// A tensor's elements as a kernel reads them: from memory, or by doing the loop that was left to it.
pub struct ElementSource {
    operands: Vec<SymbolicTensor>,
    expression: Option<Expression>,
    /// The dtype in which the first two operands are added up, if they are.
    biased_as: Option<DType>,
}

impl ElementSource {
    pub fn of(planner: &CudaPlanner<'_>, node: NodeView<'_>) -> Result<ElementSource> {
        match planner.values.get(node.id().index()).and_then(|values| values.first()) {
            Some(value) => Ok(ElementSource { operands: vec![value.clone()], expression: None, biased_as: None }),
            None => ElementSource::computing(planner, node, &node.operands()),
        }
    }

    /// The body of `node` on these operands.
    pub fn computing(planner: &CudaPlanner<'_>, node: NodeView<'_>, operands: &[NodeId]) -> Result<ElementSource> {
        let shape = node.tensor().map_or(&[][..], |tensor| &tensor.shape);
        let operands = operands.iter().map(|id| planner.value(*id).broadcast_to(shape)).collect();
        let expression = node.bodies().next().map(|body| Expression::of(body)).transpose()?;
        Ok(ElementSource { operands, expression, biased_as: None })
    }

    /// `leading` are the values of the body's first inputs, if those are not in memory.
    pub fn element(&self, kernel: &mut KernelText, point: &[String], leading: &[&str]) -> Result<String> {
        let mut elements: Vec<String> = leading.iter().map(|own| (*own).to_owned()).collect();
        elements.extend(self.operands.iter().map(|operand| kernel.load(operand, point)));
        self.compute(kernel, elements)
    }

    /// With a tensor for the body's first input. A `bias` is added to that before the body sees it.
    pub fn led_by(mut self, first: SymbolicTensor, bias: Option<SymbolicTensor>) -> ElementSource {
        self.biased_as = bias.is_some().then_some(first.dtype);
        self.operands.splice(0..0, [first].into_iter().chain(bias));
        self
    }

    fn compute(&self, kernel: &mut KernelText, mut elements: Vec<String>) -> Result<String> {
        if let Some(dtype) = self.biased_as {
            let bias = elements.remove(1);
            elements[0] =
                scalar::converted(dtype, &format!("({0}){1} + ({0}){bias}", scalar::class(dtype), elements[0]));
        }
        match &self.expression {
            Some(expression) => scalar::expression(kernel, expression, &elements),
            None => Ok(elements.swap_remove(0)),
        }
    }

    /// Whether neighbours along `axis` are neighbours in memory.
    pub fn is_dense_along(&self, axis: usize) -> bool {
        self.operands.iter().any(|operand| operand.layout.strides[axis] == 1)
    }
}

pub fn fused_loop(planner: &mut CudaPlanner<'_>, node: NodeView<'_>, _: &Args<'_>) -> Result<Vec<SymbolicTensor>> {
    let next =
        (node.id().index() + 1 < planner.graph.node_count()).then(|| node.sibling(NodeId::new(node.id().index() + 1)));
    let feeds_next = next.is_some_and(|next| rows::reads_once(next) && next.operands()[..] == [node.id()]);
    if feeds_next && planner.use_counts[node.id().index()] == 1 {
        return Ok(Vec::new());
    }
    let source = ElementSource::of(planner, node)?;
    let results = planner.results(node);
    launch_loop(planner, source, &results[0])?;
    Ok(results)
}

/// Fills a contiguous result.
pub fn launch_loop(planner: &mut CudaPlanner<'_>, mut source: ElementSource, result: &SymbolicTensor) -> Result<()> {
    let count = Dim::product(result.shape());
    let is_repeated = |value: &SymbolicTensor| value.layout.strides.iter().all(|stride| *stride == 0);
    let mut result = result.clone();
    if source.operands.iter().all(|operand| operand.layout.is_contiguous() || is_repeated(operand)) {
        for value in source.operands.iter_mut().chain([&mut result]) {
            let stride = Dim::from(i64::from(!is_repeated(value)));
            value.layout = Layout { shape: vec![count.clone()], strides: vec![stride], ..value.layout.clone() };
        }
    }
    if result.has_packs_of(PACK) && !count.surely_at_most(FEWEST_FOR_PACKS - 1) {
        return launch_loop_of_packs(planner, &source, &result);
    }
    let (mut kernel, point) = KernelText::over(result.shape());
    let element = source.element(&mut kernel, &point, &[])?;
    kernel.store(&result, &point, &element);
    planner.launch_over(kernel, result.shape());
    Ok(())
}

/// A thread makes one pack, and loads a pack of each operand whose layout allows.
fn launch_loop_of_packs(planner: &mut CudaPlanner<'_>, source: &ElementSource, result: &SymbolicTensor) -> Result<()> {
    let last = result.rank() - 1;
    let mut packs = result.shape().to_vec();
    packs[last] = packs[last].floor_div(PACK);
    let (mut kernel, point) = KernelText::over(&packs);
    let first = moved(&point, last, &kernel.bind("I", &format!("{} * {PACK}", point[last])));
    let own = moved(&point, last, &format!("({} + lane)", first[last]));
    let mut elements = Vec::new();
    for operand in &source.operands {
        elements.push(if operand.has_packs_of(PACK) {
            let pack = kernel.pack(operand, &first, PACK, false);
            format!("{}.at[lane]", kernel.bind("auto", &pack))
        } else {
            kernel.load(operand, &own)
        });
    }
    code!(kernel, "Pack<{}, {PACK}> made;", scalar::storage_type(result.dtype));
    code!(kernel, "#pragma unroll\n    for (int lane = 0; lane < {PACK}; ++lane) {{");
    let element = source.compute(&mut kernel, elements)?;
    code!(kernel, "made.at[lane] = {};\n    }}", scalar::converted(result.dtype, &element));
    code!(kernel, "{} = made;", kernel.pack(result, &first, PACK, true));
    planner.launch_over(kernel, &packs);
    Ok(())
}

/// A pointwise op on integers or doubles, which no fused loop holds.
pub fn typed(planner: &mut CudaPlanner<'_>, node: NodeView<'_>, args: &Args<'_>) -> Result<Vec<SymbolicTensor>> {
    let formula = args.formula()?.ok_or_else(|| Error::Invalid("is not pointwise".into()))?;
    let results = planner.results(node);
    let (mut kernel, point) = KernelText::over(results[0].shape());
    let operands = formula.operands.iter().map(|id| planner.value(*id));
    let elements: Vec<_> = operands
        .map(|operand| (kernel.load(&operand.broadcast_to(results[0].shape()), &point), operand.rank() == 0))
        .collect();
    let element = scalar::formula(&mut kernel, &formula, &elements)?;
    kernel.store(&results[0], &point, &element);
    planner.launch_over(kernel, results[0].shape());
    Ok(results)
}

pub fn cat(planner: &mut CudaPlanner<'_>, node: NodeView<'_>, args: &Args<'_>) -> Result<Vec<SymbolicTensor>> {
    /// Parts that one launch joins. More would make each thread search too long.
    const TOGETHER: usize = 8;
    let whole = planner.results(node).remove(0);
    let mut parts: Vec<SymbolicTensor> = node.operands().iter().map(|id| planner.value(*id)).collect();
    parts.retain(|part| Dim::product(part.shape()) != 0);
    let axis = args.axis("dim", whole.rank()).unwrap_or(0);
    let mut start = Dim::from(0);
    for together in parts.chunks(TOGETHER) {
        let mut layout = Layout { offset: &start * &whole.layout.strides[axis], ..whole.layout.clone() };
        layout.shape[axis] = together.iter().fold(Dim::from(0), |length, part| length + &part.shape()[axis]);
        let (mut kernel, point) = KernelText::over(&layout.shape);
        let mut before = Dim::from(0);
        for part in together {
            let mut within = point.clone();
            let skipped = kernel.size(&before);
            within[axis] = kernel.bind("I", &format!("{} - {skipped}", point[axis]));
            code!(kernel, "if ({} < {}) {{", within[axis], kernel.size(&part.shape()[axis]));
            let element = kernel.load(part, &within);
            kernel.store(&whole.with_layout(layout.clone()), &point, &element);
            code!(kernel, "return;\n    }}");
            before = before + &part.shape()[axis];
        }
        planner.launch_over(kernel, &layout.shape);
        start = start + before;
    }
    Ok(vec![whole])
}

pub fn arange(planner: &mut CudaPlanner<'_>, node: NodeView<'_>, args: &Args<'_>) -> Result<Vec<SymbolicTensor>> {
    let results = planner.results(node);
    let (mut kernel, point) = KernelText::over(results[0].shape());
    let mut number = |name| match args.get(name) {
        Arg::Int(dim) => Ok(format!("(i64){}", kernel.size(dim))),
        _ => args.float(name).map(scalar::float),
    };
    let element = format!("{} + {} * {}", number("start")?, number("step")?, point[0]);
    kernel.store(&results[0], &point, &element);
    planner.launch_over(kernel, results[0].shape());
    Ok(results)
}

pub fn assertion(planner: &mut CudaPlanner<'_>, node: NodeView<'_>, args: &Args<'_>) -> Result<Vec<SymbolicTensor>> {
    let Some(condition) = planner.optional(args, "self") else {
        planner.keep_as_check(node);
        return Ok(Vec::new());
    };
    planner.explain_fault(&format!(
        "an assertion in the model failed: {}",
        args.string("assert_msg").unwrap_or("no message")
    ));
    let (mut kernel, point) = KernelText::over(condition.shape());
    code!(kernel, "if ({} == 0) report(fault, FAILED_ASSERTION, site, 0, 0);", kernel.load(&condition, &point));
    planner.launch_over(kernel, condition.shape());
    Ok(Vec::new())
}
