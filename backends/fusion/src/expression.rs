use depute_ir::formula::{Binary, Formula, Step};
use depute_ir::{DType, Error, Graph, NodeKind, NodeView, Result};

/// What a fused loop computes for each element, in f32. A bool is 0 or 1.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Expression {
    /// Each refers to earlier ones by position. An operand is one of the loop's, converted to f32.
    pub instructions: Vec<Instruction>,
    /// The position of the result.
    pub result: usize,
}

/// One value in an [`Expression`].
#[derive(Clone, Debug, PartialEq)]
pub enum Instruction {
    /// A step of an op's formula.
    Step(Step),
    /// An earlier value after a round trip through a narrower dtype, as it would have in PyTorch's memory. The dtype is
    /// bool, a 16-bit float or an 8-bit integer.
    Narrow(DType, usize),
}

fn fits_f32(dtype: DType) -> bool {
    matches!(dtype, DType::F32 | DType::F16 | DType::BF16 | DType::Bool)
}

impl Expression {
    /// Whether f32 gives this node's result. Integer arithmetic and doubles need more.
    pub fn admits(node: NodeView<'_>) -> bool {
        let Some(Ok(Some(formula))) = node.args().map(|args| args.formula()) else { return false };
        let only_converts =
            formula.steps.len() == 1 && (formula.compute != DType::F64 || formula.result != DType::Bool);
        let quantizes = only_converts && formula.result.is_8_bit() && formula.compute.arithmetic() == DType::F32;
        quantizes || fits_f32(formula.result) && (fits_f32(formula.compute) || only_converts)
    }

    /// The expression of a loop's body.
    pub fn of(body: &Graph) -> Result<Expression> {
        let malformed = || Error::Invalid("a fused loop holds something that is not pointwise".into());
        let mut expression = Expression { instructions: Vec::new(), result: 0 };
        let mut positions = Vec::new();
        let mut inputs = 0..;
        for node in body.nodes() {
            let position = match (&node.kind, node.as_constant(), node.args()) {
                (NodeKind::Input, ..) => expression.step(Step::Operand(inputs.next().unwrap_or_default())),
                (_, Some(number), _) => {
                    expression.step(Step::Float(*number.to_vec().unwrap_or_default().first().ok_or_else(malformed)?))
                }
                (.., Some(args)) => {
                    expression.append(node, args.formula()?.ok_or_else(malformed)?, &positions).ok_or_else(malformed)?
                }
                _ => return Err(malformed()),
            };
            positions.push(position);
        }
        expression.result = positions[body.outputs().first().ok_or_else(malformed)?.index()];
        Ok(expression)
    }

    fn step(&mut self, step: Step) -> usize {
        self.push(Instruction::Step(step))
    }

    fn push(&mut self, instruction: Instruction) -> usize {
        self.instructions.push(instruction);
        self.instructions.len() - 1
    }

    fn append(&mut self, node: NodeView<'_>, formula: Formula, of_node: &[usize]) -> Option<usize> {
        // As in PyTorch, a comparison rounds a number to the other side's dtype. Other ops say so if they do.
        let rounds_numbers = matches!(formula.compute, DType::F16 | DType::BF16) && formula.result == DType::Bool;
        let mut own = Vec::new();
        let mut is_flag = false;
        for step in formula.steps {
            let is_number = match step {
                Step::Operand(operand) => node.sibling(formula.operands[operand]).tensor()?.dtype != formula.compute,
                _ => matches!(step, Step::Float(_) | Step::Int(_)),
            };
            is_flag =
                matches!(step, Step::Binary(Binary::Equal | Binary::NotEqual | Binary::Less | Binary::LessEqual, ..));
            let position = match step {
                Step::Operand(operand) => of_node[formula.operands[operand].index()],
                Step::Float(_) | Step::Int(_) => self.step(step),
                Step::Unary(function, x) => self.step(Step::Unary(function, own[x])),
                Step::Binary(function, a, b) => self.step(Step::Binary(function, own[a], own[b])),
                Step::Select(condition, a, b) => self.step(Step::Select(own[condition], own[a], own[b])),
                Step::Narrow(x) => self.push(Instruction::Narrow(formula.compute, own[x])),
                _ => return None,
            };
            own.push(if is_number && rounds_numbers {
                self.push(Instruction::Narrow(formula.compute, position))
            } else {
                position
            });
        }
        let last = *own.last()?;
        Some(if formula.result == DType::F32 || is_flag {
            last
        } else {
            self.push(Instruction::Narrow(formula.result, last))
        })
    }
}
