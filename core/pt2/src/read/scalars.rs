//! Nodes that give Python numbers. Whatever follows from sizes alone is folded into arguments and leaves no node.

use depute_ir::{Arg, DType, Dim, NodeId, Op, Val, args};

use super::number::{Number, function_name};
use super::scope::{Binding, Reader, Scope};
use crate::Result;
use crate::error::{damaged, unsupported};
use crate::schema::{Argument, Node};

impl Reader<'_> {
    /// The results of `node`, or `None` if it is an op on tensors.
    pub fn scalar_op(&mut self, scope: &Scope<'_>, node: &Node, target: &str) -> Result<Option<Vec<Binding>>> {
        let first = node.inputs.first().map(|input| &input.arg);
        let operand = first.and_then(Argument::name).unwrap_or_default();
        let result = match target {
            "aten.sym_size.int"
            | "aten.sym_stride.int"
            | "aten.sym_numel.default"
            | "aten.sym_storage_offset.default" => {
                Binding::Exact(Number::Int(self.size_query(scope, node, target, operand)?))
            }
            "aten.sym_is_contiguous.default" => Binding::Other(
                self.symbols.layout(scope.meta(operand)?).is_some_and(|layout| layout.is_contiguous()).into(),
            ),
            "aten.item.default" | "aten._local_scalar_dense.default" if scope.is_complex(operand) => {
                return Err(unsupported!("a complex Python number that depends on data is not supported"));
            }
            "aten.item.default" | "aten._local_scalar_dense.default" => {
                let value = self.graph.read(scope.tensor(operand)?)?;
                self.item(scope, node.outputs.first(), value)?
            }
            "aten._assert_tensor_metadata.default"
            | "aten.sym_constrain_range.default"
            | "aten.sym_constrain_range_for_size.default" => {
                return Ok(Some(Vec::new()));
            }
            "aten._assert_scalar.default" => {
                let Ok(Binding::Exact(Number::Bool(condition))) = scope.get(operand) else { return Ok(None) };
                if !Dim::from(1).surely_at_most(condition) {
                    let message = node.inputs.get(1).map_or(Ok("".into()), |input| self.arg(scope, &input.arg))?;
                    self.graph.builder().call(target, args![condition, message])?;
                }
                return Ok(Some(Vec::new()));
            }
            _ if node.target.starts_with("torch.ops.") || node.target.starts_with('#') => return Ok(None),
            _ => self.arithmetic(scope, node, &function_name(target))?,
        };
        Ok(Some(vec![result]))
    }

    fn size_query(&mut self, scope: &Scope<'_>, node: &Node, target: &str, operand: &str) -> Result<Dim> {
        let tensor =
            self.graph.node(scope.tensor(operand)?).tensor().cloned().ok_or_else(|| damaged!("expected a tensor"))?;
        let shape = &tensor.shape[..tensor.rank().saturating_sub(usize::from(scope.is_complex(operand)))];
        let axis = match node.inputs.get(1).map(|input| &input.arg) {
            Some(Argument::AsInt(axis)) => (if *axis < 0 { axis + shape.len() as i64 } else { *axis }) as usize,
            _ => usize::MAX,
        };
        let size = match target {
            "aten.sym_size.int" => shape.get(axis).cloned(),
            "aten.sym_numel.default" => Some(Dim::product(shape)),
            "aten.sym_stride.int" => {
                self.symbols.layout(scope.meta(operand)?).and_then(|layout| layout.strides.get(axis).cloned())
            }
            _ => self.symbols.layout(scope.meta(operand)?).map(|layout| layout.offset),
        };
        size.ok_or_else(|| damaged!("`{operand}` has no such size"))
    }

    /// The Python number in the one-element tensor `value`. An integer becomes a size, named as `output` records.
    pub fn item(&mut self, scope: &Scope<'_>, output: Option<&Argument>, value: NodeId) -> Result<Binding> {
        let dtype = self.dtype_of(value)?;
        let recorded = output.and_then(Argument::name).and_then(|name| scope.json.sym_int_values.get(name));
        let symbol = recorded.and_then(|size| self.symbols.new_in(size));
        let builder = self.graph.builder();
        if dtype.is_float() {
            let mut number = value;
            if builder.node(value).tensor().is_some_and(|tensor| tensor.rank() > 0) {
                number = builder.call("aten.view", args![number, Arg::List(Vec::new())])?;
            }
            if dtype != DType::F64 {
                number = builder.call("aten._to_copy", args![number, DType::F64])?;
            }
            return Ok(Binding::Other(Arg::Number(number)));
        }
        builder.offer_symbols(symbol.as_slice());
        let id = builder.call("aten._local_scalar_dense", args![value])?;
        let Val::Size(size) = builder.node(id).val.clone() else { return Err(damaged!("expected a size")) };
        symbol.iter().for_each(|symbol| self.symbols.define(symbol, size.clone()));
        Ok(Binding::Exact(if dtype == DType::Bool { Number::Bool(size) } else { Number::Int(size) }))
    }

    fn arithmetic(&mut self, scope: &Scope<'_>, node: &Node, function: &str) -> Result<Binding> {
        let mut operands = Vec::new();
        for input in &node.inputs {
            match (input.arg.name(), &input.arg) {
                (Some(name), _) => operands.push(scope.get(name)?.clone()),
                (None, literal) => {
                    self.arg(scope, literal)?.for_each_leaf(&mut |leaf| operands.push(leaf.clone().into()))
                }
            }
        }
        let exact = |operand: &Binding| match operand {
            Binding::Exact(number) => Some(number.clone()),
            Binding::Other(Arg::Float(value)) => Number::from_float(*value),
            Binding::Other(Arg::Bool(value)) => Some(Number::Bool(i64::from(*value).into())),
            _ => None,
        };
        let numbers = operands.iter().map(exact).collect::<Option<Vec<_>>>();
        match numbers.and_then(|numbers| Number::apply(function, &numbers)) {
            Some(number) => Ok(Binding::Exact(number)),
            None => self.arithmetic_at_run_time(scope, node, function, &operands),
        }
    }

    /// Python's floats are doubles, so ops on 0-dim f64 tensors give the same numbers.
    fn arithmetic_at_run_time(
        &mut self,
        scope: &Scope<'_>,
        node: &Node,
        function: &str,
        operands: &[Binding],
    ) -> Result<Binding> {
        let mut tensors = Vec::new();
        for operand in operands {
            let arg = self.binding_as_arg(operand)?;
            tensors.push(Arg::Value(self.as_tensor(arg, DType::F64)?));
        }
        let output = node.outputs.first();
        let builder = self.graph.builder();
        if matches!(output, Some(Argument::AsSymFloat(_))) && function != "ite" {
            let widen = |tensor: Arg| builder.call("aten._to_copy", args![tensor, DType::F64]).map(Arg::Value);
            tensors = tensors.into_iter().map(widen).collect::<Result<_, _>>()?;
        }
        let name = match function {
            "truediv" => "div",
            "floordiv" => "floor_divide",
            "mod" => "remainder",
            "pow" => "pow.Tensor_Tensor",
            "min" => "minimum",
            "max" => "maximum",
            "and" => "bitwise_and",
            "or" => "bitwise_or",
            "xor" => "bitwise_xor",
            "lshift" => "bitwise_left_shift",
            "rshift" => "bitwise_right_shift",
            "not" => "logical_not",
            "ite" => "where.self",
            "float" | "pos" => "alias",
            "int" => "trunc",
            same => same,
        };
        let op = Op::find(&format!("{name}.Tensor")).or(Op::find(name));
        let mut value =
            builder.call_op(op.ok_or_else(|| unsupported!("this function of numbers is not supported"))?, tensors)?;
        match output {
            Some(Argument::AsSymBool(_)) => return Ok(Binding::Other(Arg::Number(value))),
            Some(Argument::AsSymInt(_)) => value = builder.call("aten._to_copy", args![value, DType::I64])?,
            _ => {}
        }
        self.item(scope, output, value)
    }
}
