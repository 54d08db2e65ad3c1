//! Views, and the ops that make each element on its own.

use depute_fusion::Expression;
use depute_ir::ops::Args;
use depute_ir::{Arg, Dim, Error, Layout, NodeId, NodeView, Result};

use super::kernel::{KernelText, code};
use super::{CudaPlanner, SymbolicTensor, rows, scalar};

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
}

impl ElementSource {
    pub fn of(planner: &CudaPlanner<'_>, node: NodeView<'_>) -> Result<ElementSource> {
        match planner.values.get(node.id().index()).and_then(|values| values.first()) {
            Some(value) => Ok(ElementSource { operands: vec![value.clone()], expression: None }),
            None => ElementSource::computing(planner, node, &node.operands()),
        }
    }

    /// The body of `node` on these operands.
    pub fn computing(planner: &CudaPlanner<'_>, node: NodeView<'_>, operands: &[NodeId]) -> Result<ElementSource> {
        let shape = node.tensor().map_or(&[][..], |tensor| &tensor.shape);
        let operands = operands.iter().map(|id| planner.value(*id).broadcast_to(shape)).collect();
        let expression = node.bodies().next().map(|body| Expression::of(body)).transpose()?;
        Ok(ElementSource { operands, expression })
    }

    /// `leading` are the values of the body's first inputs, if those are not in memory.
    pub fn element(&self, kernel: &mut KernelText, point: &[String], leading: &[&str]) -> Result<String> {
        let mut elements: Vec<String> = leading.iter().map(|own| (*own).to_owned()).collect();
        elements.extend(self.operands.iter().map(|operand| kernel.load(operand, point)));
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
    let (mut kernel, point) = KernelText::over(results[0].shape());
    let element = source.element(&mut kernel, &point, &[])?;
    kernel.store(&results[0], &point, &element);
    planner.launch_over(kernel, results[0].shape());
    Ok(results)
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
