//! Branches, loops and checks, which are all made of the runtime's one jump.

use depute_ir::ops::{Args, Control};
use depute_ir::{DType, Graph, NodeView, TensorType};
use hashbrown::HashSet;

use super::values::Value;
use super::{Emitter, Results};
use crate::schema::{DYNAMIC_BOUND, InstructionArguments, JumpFalseCall};
use crate::{Error, Result};

/// The position of a jump that has no destination yet.
struct Jump(usize);

impl Emitter<'_> {
    /// `condition` is a bool, or a tensor of them that counts as false if any is.
    fn jump_unless(&mut self, condition: Value) -> Jump {
        let jump = JumpFalseCall { cond_value_index: condition, destination_instruction: 0 };
        self.push(InstructionArguments::JumpFalseCall(jump));
        Jump(self.instructions.len() - 1)
    }

    fn jump(&mut self) -> Jump {
        let never = self.values.bool(false);
        self.jump_unless(never)
    }

    fn aim(&mut self, jump: Jump, destination: usize) {
        if let InstructionArguments::JumpFalseCall(call) = &mut self.instructions[jump.0] {
            call.destination_instruction = destination as i32;
        }
    }

    fn land(&mut self, jump: Jump) {
        self.aim(jump, self.instructions.len());
    }

    /// The runtime has no assertion, so a check that does not hold selects a row of an empty tensor.
    pub(super) fn require(&mut self, condition: Value, node: NodeView<'_>) -> Result<()> {
        let to_failure = self.jump_unless(condition);
        let past_failure = self.jump();
        self.land(to_failure);
        let nothing = self.temporary(&TensorType::new(DType::F32, [0]), node)?;
        let zero = self.values.int(0);
        self.out_kernel("aten::select_copy.int_out", vec![nothing, zero, zero], &[nothing]);
        self.land(past_failure);
        Ok(())
    }

    /// The body's outputs. The sizes that it has computed are forgotten, since it may not run.
    fn body(&mut self, body: &Graph, inputs: &[Value]) -> Result<Vec<Value>> {
        let before = self.sizes.computed.clone();
        let results = self.nodes(body, inputs)?;
        self.sizes.computed = before;
        Ok(body.outputs().iter().map(|id| results[id.index()][0]).collect())
    }

    pub(super) fn control(
        &mut self,
        control: Control,
        node: NodeView<'_>,
        args: &Args<'_>,
        results: &Results,
    ) -> Result<Vec<Value>> {
        let list =
            |name| args.list(name).iter().filter_map(|arg| Some(results[arg.as_operand()?.index()][0])).collect();
        let [carried, rows, operands]: [Vec<Value>; 3] = ["carried", "xs", "operands"].map(list);
        match control {
            Control::Call if node.defines().is_empty() => self.body(args.body("subgraph")?, &operands),
            Control::Cond => self.branch(node, args, results[args.operand("pred")?.index()][0], &operands),
            Control::While => self.while_loop(node, args, &carried, &operands),
            Control::Scan => self.scan(node, args.body("body_fn")?, [&carried, &rows, &operands]),
            _ => Err(Error::Unsupported(node.describe())),
        }
    }

    fn branch(
        &mut self,
        node: NodeView<'_>,
        args: &Args<'_>,
        predicate: Value,
        operands: &[Value],
    ) -> Result<Vec<Value>> {
        let branches = [args.body("true_fn")?, args.body("false_fn")?];
        self.limit_by_branches(node, branches.map(|body| &**body))?;
        let outputs = self.result_tensors(node)?;
        let run = |emitter: &mut Self, body| -> Result<()> {
            let results = emitter.body(body, operands)?;
            results.into_iter().zip(&outputs).for_each(|(result, output)| emitter.copy(result, *output));
            Ok(())
        };
        let predicate = self.as_bools(predicate, node.sibling(args.operand("pred")?))?;
        let to_otherwise = self.jump_unless(predicate);
        run(self, branches[0])?;
        let to_end = self.jump();
        self.land(to_otherwise);
        run(self, branches[1])?;
        self.land(to_end);
        self.bind_results(node, &outputs)?;
        Ok(outputs)
    }

    /// A size on which the branches differ is at most the larger.
    fn limit_by_branches(&mut self, node: NodeView<'_>, branches: [&Graph; 2]) -> Result<()> {
        for (position, tensor) in node.val.tensors().iter().enumerate() {
            for (axis, size) in tensor.shape.iter().enumerate() {
                let Some(symbol) = size.as_symbol().filter(|symbol| node.defines().contains(symbol)) else { continue };
                let results = branches.iter().filter_map(|body| body.node(body.outputs()[position]).tensor());
                let bounds = results.map(|result| self.sizes.upper_bound(&result.shape[axis], node));
                if let Ok(bounds) = bounds.collect::<Result<Vec<_>>>() {
                    self.sizes.limit(symbol, bounds.into_iter().max().unwrap_or(0));
                }
            }
        }
        Ok(())
    }

    /// Copies what a pass gives into what the loop carries. A result that is one of those is first put aside.
    fn carry(&mut self, body: &Graph, results: &[Value], carried: &[Value]) -> Result<()> {
        let mut taken: HashSet<usize> = carried.iter().filter_map(|value| self.memory.block(*value)).collect();
        let nodes = body.outputs().iter().map(|id| body.node(*id));
        let next =
            results.iter().zip(nodes).take(carried.len()).map(|(value, node)| self.apart(*value, node, &mut taken));
        let next = next.collect::<Result<Vec<_>>>()?;
        next.into_iter().zip(carried).for_each(|(value, place)| self.copy(value, *place));
        Ok(())
    }

    fn repeat_from(&mut self, start: usize, exit: Jump) {
        let back = self.jump();
        self.aim(back, start);
        self.land(exit);
        self.memory.close_loop(start, self.instructions.len());
    }

    fn while_loop(
        &mut self,
        node: NodeView<'_>,
        args: &Args<'_>,
        first: &[Value],
        operands: &[Value],
    ) -> Result<Vec<Value>> {
        let carried = self.result_tensors(node)?;
        first.iter().zip(&carried).for_each(|(value, place)| self.copy(*value, *place));
        let inputs = [&carried, operands].concat();
        let [condition, body] = [args.body("cond_fn")?, args.body("body_fn")?];

        let start = self.instructions.len();
        let goes_on = self.body(condition, &inputs)?[0];
        let goes_on = self.as_bools(goes_on, condition.node(condition.outputs()[0]))?;
        let exit = self.jump_unless(goes_on);
        let results = self.body(body, &inputs)?;
        self.carry(body, &results, &carried)?;
        self.repeat_from(start, exit);
        Ok(carried)
    }

    fn scan(&mut self, node: NodeView<'_>, body: &Graph, [first, xs, operands]: [&[Value]; 3]) -> Result<Vec<Value>> {
        let outputs = self.result_tensors(node)?;
        let (carried, stacked) = outputs.split_at(first.len());
        first.iter().zip(carried).for_each(|(value, place)| self.copy(*value, *place));
        for (stack, tensor) in stacked.iter().zip(&node.val.tensors()[first.len()..]) {
            // The kernel that adds a row resizes the stack, and there may be no rows.
            self.values.tensor(*stack).into_iter().for_each(|own| own.shape_dynamism = DYNAMIC_BOUND);
            let args = vec![self.shape(&tensor.shape)?, self.values.null()];
            self.out_kernel("aten::empty.out", args, &[*stack]);
        }
        let length = self.measure(xs[0], 0);
        let [zero, one] = [0, 1].map(|number| self.values.int(number));
        let position = self.arithmetic("add", [zero, zero]);

        let start = self.instructions.len();
        let has_row = self.arithmetic("lt", [position, length]);
        let exit = self.jump_unless(has_row);
        let mut inputs = carried.to_vec();
        for (x, row) in xs.iter().zip(body.inputs().skip(first.len())) {
            inputs.extend(self.result_tensors(row)?);
            self.out_kernel("aten::select_copy.int_out", vec![*x, zero, position], &inputs[inputs.len() - 1..]);
        }
        inputs.extend(operands);
        let results = self.body(body, &inputs)?;
        for (stack, row) in stacked.iter().zip(&results[first.len()..]) {
            self.kernel("executorch_prim::et_copy_index.tensor", vec![*stack, *row, position]);
        }
        self.carry(body, &results, carried)?;
        self.kernel("executorch_prim::add.Scalar", vec![position, one, position]);
        self.repeat_from(start, exit);
        Ok(outputs)
    }
}
