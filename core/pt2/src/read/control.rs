//! Higher-order ops. Those that run their body exactly once are inlined; the others keep closed bodies.

use depute_ir::{DType, Functionalizer, Graph, NodeId, TensorType, args};

use super::autocast::Autocast;
use super::scope::{Binding, Reader, Scope};
use crate::Result;
use crate::error::{damaged, unsupported};
use crate::schema::{self, Argument, Node};

const INLINED: [&str; 7] = [
    "wrap_with_set_grad_enabled",
    "wrap_with_autocast",
    "invoke_subgraph",
    "tag_activation_checkpoint",
    "strict_mode",
    "wrap",
    "hints_wrapper",
];

/// What a body's placeholder gets.
#[derive(Clone)]
enum Passed {
    /// An input of the body.
    Input(TensorType),
    /// A size or literal, which the body can name for itself.
    Known(Binding),
}

/// The operands of one list argument, as tensors, and what the bodies get for them.
#[derive(Default)]
struct Operands {
    values: Vec<NodeId>,
    passed: Vec<Passed>,
}

impl Reader<'_> {
    pub fn higher_order(&mut self, scope: &Scope<'_>, node: &Node, name: &str) -> Result<Vec<Binding>> {
        let arguments: Vec<&Argument> = node.inputs.iter().map(|input| &input.arg).collect();
        // The pieces that splitting made stay pieces.
        let is_piece =
            matches!(arguments[..], [_, Argument::AsString(identifier), ..] if identifier.starts_with("submod_"));
        if INLINED.contains(&name) && !(name == "invoke_subgraph" && is_piece) {
            return self.inline(scope, name, &arguments);
        }
        let args = match (name, &arguments[..]) {
            ("cond", [predicate, then, otherwise, operands, ..]) => {
                let predicate = self.operands(scope, predicate, true)?;
                let operands = self.operands(scope, operands, false)?;
                let then = self.body(then, &[&operands])?;
                let otherwise = self.body(otherwise, &[&operands])?;
                args![predicate.values.first().copied(), then, otherwise, operands.values]
            }
            ("while_loop", [condition, body, carried, operands, ..]) => {
                let carried = self.operands(scope, carried, true)?;
                let operands = self.operands(scope, operands, false)?;
                args![
                    self.body(condition, &[&carried, &operands])?,
                    self.body(body, &[&carried, &operands])?,
                    carried.values,
                    operands.values
                ]
            }
            ("scan", [body, carried, xs, operands, ..]) => {
                let carried = self.operands(scope, carried, true)?;
                let xs = self.rows(scope, xs)?;
                let operands = self.operands(scope, operands, false)?;
                args![self.body(body, &[&carried, &xs, &operands])?, carried.values, xs.values, operands.values]
            }
            ("map_impl", [body, xs, operands, ..]) => {
                let xs = self.rows(scope, xs)?;
                let operands = self.operands(scope, operands, false)?;
                args![self.body(body, &[&xs, &operands])?, xs.values, operands.values]
            }
            ("invoke_subgraph", [body, Argument::AsString(identifier), rest @ ..]) => {
                let each =
                    rest.iter().map(|operand| self.operands(scope, operand, false)).collect::<Result<Vec<_>>>()?;
                let values: Vec<NodeId> = each.iter().flat_map(|operand| operand.values.clone()).collect();
                args![self.body(body, &Vec::from_iter(&each))?, &**identifier, values]
            }
            _ => return Err(unsupported!("this higher-order op is not supported")),
        };
        let first_new = self.graph.builder().node_count();
        let call = self.graph.builder().call(&format!("higher_order.{name}"), args)?;
        let elements = self.graph.builder().elements(call)?;
        let mut results = Vec::new();
        for (position, (&element, name)) in elements.as_slice().iter().zip(node.result_names()).enumerate() {
            self.name(element, name, node, first_new);
            let is_tensor = name.is_none_or(|name| scope.meta(name).is_ok());
            results.push(if is_tensor {
                Binding::Tensor(element)
            } else {
                self.item(scope, node.outputs.get(position), element)?
            });
        }
        Ok(results)
    }

    fn inline(&mut self, scope: &Scope<'_>, name: &str, arguments: &[&Argument]) -> Result<Vec<Binding>> {
        let position = arguments.iter().position(|argument| matches!(argument, Argument::AsGraph(_)));
        let (settings, rest) = arguments.split_at(position.ok_or_else(|| damaged!("the body is missing"))?);
        let mut inner = self.open_scope(graph_of(rest[0])?);
        let mut operands = Vec::new();
        for argument in rest.iter().skip(if name == "invoke_subgraph" { 2 } else { 1 }) {
            match argument.name() {
                Some(name) => operands.push(scope.get(name)?.clone()),
                None if matches!(argument, Argument::AsStringToArgument(_)) => {}
                None => self.arg(scope, argument)?.for_each_leaf(&mut |leaf| operands.push(leaf.clone().into())),
            }
        }
        for (placeholder, operand) in inner.json.inputs.iter().zip(operands) {
            placeholder.name().into_iter().for_each(|name| inner.bind(name, operand.clone()));
        }
        let outer_autocasts = self.autocasts.clone();
        if let ("wrap_with_autocast", [Argument::AsString(device), dtype, enabled, ..]) = (name, settings) {
            self.autocasts.retain(|open| open.device != *device);
            let dtype = match self.arg(scope, dtype)? {
                depute_ir::Arg::DType(dtype) => dtype,
                _ if device == "cpu" => DType::BF16,
                _ => DType::F16,
            };
            let block = Autocast { device: device.clone(), dtype };
            self.autocasts.extend(matches!(enabled, Argument::AsBool(true)).then_some(block));
        }
        self.nodes(&mut inner)?;
        self.autocasts = outer_autocasts;
        let result = |output: &Argument| match output.name() {
            Some(name) => inner.get(name).cloned(),
            None => self.arg(&inner, output).map(Binding::from),
        };
        inner.json.outputs.iter().map(result).collect()
    }

    /// With `varying`, numbers become tensors too, since they change from one pass of a loop to the next.
    fn operands(&mut self, scope: &Scope<'_>, argument: &Argument, varying: bool) -> Result<Operands> {
        let mut leaves = Vec::new();
        self.arg(scope, argument)?.for_each_leaf(&mut |leaf| leaves.push(leaf.clone()));
        let mut operands = Operands::default();
        for leaf in leaves {
            if !varying && leaf.as_operand().is_none() {
                operands.passed.push(Passed::Known(leaf.into()));
                continue;
            }
            let variable = self.as_tensor(leaf, DType::F64)?;
            let value = self.graph.read(variable)?;
            operands.passed.extend(self.graph.node(value).tensor().cloned().map(Passed::Input));
            operands.values.push(value);
        }
        Ok(operands)
    }

    fn rows(&mut self, scope: &Scope<'_>, argument: &Argument) -> Result<Operands> {
        let mut operands = self.operands(scope, argument, true)?;
        for passed in &mut operands.passed {
            if let Passed::Input(whole) = passed {
                *whole = TensorType::new(whole.dtype, whole.shape.iter().skip(1)).with_grad(whole.requires_grad);
            }
        }
        Ok(operands)
    }

    fn body(&mut self, argument: &Argument, lists: &[&Operands]) -> Result<Graph> {
        let mut scope = self.open_scope(graph_of(argument)?);
        let inner = Functionalizer::new(self.graph.builder().for_body());
        let outer = std::mem::replace(&mut self.graph, inner);
        let outer_symbols = self.symbols.names();
        for (placeholder, passed) in scope.json.inputs.iter().zip(lists.iter().flat_map(|list| &list.passed)) {
            let binding = match passed {
                Passed::Known(binding) => binding.clone(),
                Passed::Input(tensor) => {
                    let input = self.graph.builder().input(placeholder.name().unwrap_or("unused"), tensor.clone());
                    if let Argument::AsTensor(_) = placeholder {
                        Binding::Tensor(input)
                    } else {
                        self.item(&scope, None, input)?
                    }
                }
            };
            placeholder.name().into_iter().for_each(|name| scope.bind(name, binding.clone()));
        }
        self.nodes(&mut scope)?;
        let mut outputs = Vec::new();
        for output in &scope.json.outputs {
            let value = self.arg(&scope, output)?;
            let variable = self.as_tensor(value, DType::F64)?;
            outputs.push(self.graph.read(variable)?);
        }
        self.symbols.retain(|name| outer_symbols.iter().any(|outer| outer == name));
        let body = std::mem::replace(&mut self.graph, outer).finish(outputs);
        match body.write_backs().first() {
            Some(write) => Err(unsupported!(
                "the body writes to its operand `{}`, which is not supported",
                body.node(write.target).name
            )),
            None => Ok(body),
        }
    }
}

fn graph_of(argument: &Argument) -> Result<&schema::Graph> {
    if let Argument::AsGraph(body) = argument { Ok(&body.graph) } else { Err(damaged!("a body is missing")) }
}
