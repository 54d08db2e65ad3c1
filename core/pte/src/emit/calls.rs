//! Calls of ops.

use depute_ir::ops::Args;
use depute_ir::{Arg, DType, NodeView, TensorType};

use super::values::Value;
use super::{Emitter, Results};
use crate::schema::{DoubleList, KernelTypes, OptionalTensorList, TensorList};
use crate::{Error, Result, kernels};

/// Stands for `None` in a list of tensors.
const NO_TENSOR: Value = -1;

impl Emitter<'_> {
    pub(super) fn call(&mut self, node: NodeView<'_>, results: &Results) -> Result<Vec<Value>> {
        let args = node.args().ok_or_else(|| Error::Unsupported(node.describe()))?;
        let first = node.operands().first().map(|id| results[id.index()][0]);
        if let Some(control) = args.op().control() {
            return self.control(control, node, &args, results);
        }
        match (args.op().family(), first) {
            ("aten._assert_scalar" | "aten._assert_async", Some(tensor)) => {
                let holds = self.as_bools(tensor, node.inputs().next().unwrap_or(node))?;
                self.require(holds, node)?;
            }
            ("aten._assert_scalar", None) => {
                let holds = match args.get("self") {
                    Arg::Int(condition) => self.truth(condition)?,
                    fixed => self.literal(fixed, "bool")?,
                };
                self.require(holds, node)?;
            }
            ("aten._local_scalar_dense", Some(tensor)) => {
                let integer = self.cast(tensor, node.inputs().next().unwrap_or(node), DType::I64)?;
                let number = self.item(integer);
                node.defines().iter().try_for_each(|symbol| self.bind(symbol, number, node))?;
            }
            ("aten.view", Some(operand)) => return self.view(operand, node, &args, results),
            _ => return self.kernel_call(node, &args, results),
        }
        Ok(Vec::new())
    }

    /// It copies nothing. If its shape is fixed, it is no instruction at all.
    fn view(&mut self, operand: Value, node: NodeView<'_>, args: &Args<'_>, results: &Results) -> Result<Vec<Value>> {
        let Some(tensor) = node.tensor() else { return Ok(Vec::new()) };
        let Some(alias) = self.alias(operand, tensor, node)? else { return self.kernel_call(node, args, results) };
        if tensor.static_shape().is_none() {
            let shape = self.shape(&tensor.shape)?;
            self.kernel("executorch_prim::et_view.default", vec![operand, shape, alias]);
        }
        Ok(vec![alias])
    }

    fn kernel_call(&mut self, node: NodeView<'_>, args: &Args<'_>, results: &Results) -> Result<Vec<Value>> {
        let op = args.op();
        let kernel = kernels::of(op).ok_or_else(|| Error::MissingKernels(vec![node.describe()]))?;
        let mut values = Vec::new();
        for (parameter, arg) in op.schema().parameters().iter().zip(args.values()) {
            if kernels::takes(op, parameter.name()) {
                values.push(self.argument(arg, parameter.kind(), results)?);
            }
        }
        if let ([count], Ok(operand)) = (node.defines(), args.tensor("self")) {
            let elements = self.sizes.upper_bound(&operand.numel(), node)?;
            self.sizes.limit(count, elements);
        }
        let outputs = self.result_tensors(node)?;
        self.out_kernel(&kernel.name, values, &outputs);
        self.bind_results(node, &outputs)?;
        Ok(outputs)
    }

    /// Reads the sizes that a node has defined from its results.
    pub(super) fn bind_results(&mut self, node: NodeView<'_>, outputs: &[Value]) -> Result<()> {
        let mut typed = outputs.iter().zip(node.val.tensors()).filter(|_| !node.defines().is_empty());
        typed.try_for_each(|(value, tensor)| self.bind_symbols(*value, tensor, node))
    }

    fn argument(&mut self, arg: &Arg, kind: &str, results: &Results) -> Result<Value> {
        let tensor = |arg: &Arg| arg.as_operand().map_or(NO_TENSOR, |id| results[id.index()][0]);
        let items = match arg {
            Arg::Value(_) => return Ok(tensor(arg)),
            Arg::Number(_) => return Ok(self.item(tensor(arg))),
            Arg::List(items) => &items[..],
            Arg::Int(_) if kind.contains('[') => std::slice::from_ref(arg),
            _ => return self.literal(arg, kind),
        };
        let tensors = || items.iter().map(tensor).collect();
        let list = match kind.split('[').next() {
            Some("Tensor") => KernelTypes::TensorList(TensorList { items: tensors() }),
            Some("Tensor?") => KernelTypes::OptionalTensorList(OptionalTensorList { items: tensors() }),
            Some("float") => {
                KernelTypes::DoubleList(DoubleList { items: items.iter().filter_map(Arg::as_f64).collect() })
            }
            _ => {
                let integers = items.iter().map(|item| self.argument(item, "int", results)).collect::<Result<_>>()?;
                return Ok(self.values.int_list(integers));
            }
        };
        Ok(self.values.add(list))
    }

    /// The value of `node` as a tensor that a jump can test.
    pub(super) fn as_bools(&mut self, value: Value, node: NodeView<'_>) -> Result<Value> {
        self.cast(value, node, DType::Bool)
    }

    fn cast(&mut self, value: Value, node: NodeView<'_>, dtype: DType) -> Result<Value> {
        let Some(tensor) = node.tensor().filter(|tensor| tensor.dtype != dtype) else { return Ok(value) };
        let converted = self.temporary(&TensorType::with_dtype(tensor, dtype), node)?;
        let args = vec![value, self.values.bool(false), self.values.null()];
        self.out_kernel("aten::_to_copy.out", args, &[converted]);
        Ok(converted)
    }
}
