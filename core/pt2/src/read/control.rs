//! Higher-order ops. Those that run their body exactly once are inlined; the others keep closed bodies.

use std::collections::BTreeSet;

use depute_ir::{Arg, DType, Functionalizer, Graph, NodeId, Rewriter, TensorType, args};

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
    variables: Vec<NodeId>,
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
        if let ("associative_scan", [body, xs, operands, ..]) = (name, &arguments[..]) {
            return self.associative_scan(scope, body, xs, operands);
        }
        // The variables that take the last results.
        let mut written = Vec::new();
        let args = match (name, &arguments[..]) {
            ("cond", [predicate, then, otherwise, operands, ..]) => {
                let predicate = self.operands(scope, predicate, true)?;
                let operands = self.operands(scope, operands, false)?;
                let branches = [self.writing_body(then, &[&operands])?, self.writing_body(otherwise, &[&operands])?];
                let positions = written_inputs(&branches);
                written.extend(positions.iter().map(|position| operands.variables[*position]));
                let [then, otherwise] = branches.map(|branch| giving_inputs(&branch, &positions));
                let (then, otherwise) = (then?, otherwise?);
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
        for (variable, element) in written.into_iter().rev().zip(elements.as_slice().iter().rev()) {
            self.graph.write(variable, *element)?;
        }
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

    /// A scan from the first row on, which carries what it gives.
    fn associative_scan(
        &mut self,
        scope: &Scope<'_>,
        body: &Argument,
        xs: &Argument,
        operands: &Argument,
    ) -> Result<Vec<Binding>> {
        let xs = self.rows(scope, xs)?;
        let operands = self.operands(scope, operands, false)?;
        let combine = self.body(body, &[&xs, &xs, &operands])?;
        let step = copy_of(&combine)?.finish_with(&combine.outputs().repeat(2))?;
        let builder = self.graph.builder();
        let mut of_each = |op: &str, rest: Vec<Arg>| {
            let calls = xs.values.iter().map(|x| builder.call(op, [&[Arg::Value(*x)], &rest[..]].concat()));
            calls.collect::<Result<Vec<_>, _>>()
        };
        let heads = of_each("aten.slice.Tensor", args![0, 0, 1])?;
        let firsts = of_each("aten.select.int", args![0, 0])?;
        let tails = of_each("aten.slice.Tensor", args![0, 1])?;
        let scan = builder.call("higher_order.scan", args![step, firsts, tails, operands.values])?;
        let mut results = Vec::new();
        for (position, (head, x)) in heads.into_iter().zip(&xs.values).enumerate() {
            let tail = builder.get_item(scan, xs.values.len() + position)?;
            let whole = builder.call("aten.cat", args![[head, tail]])?;
            builder.refine(whole, builder.node(*x).val.clone())?;
            results.push(Binding::Tensor(whole));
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
                Arg::DType(dtype) => dtype,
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
            operands.variables.push(variable);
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
        let body = self.writing_body(argument, lists)?;
        match body.write_backs().first() {
            Some(write) => Err(unsupported!(
                "the body writes to its operand `{}`, which only a branch of a `cond` may",
                body.node(write.target).name
            )),
            None => Ok(body),
        }
    }

    fn writing_body(&mut self, argument: &Argument, lists: &[&Operands]) -> Result<Graph> {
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
        Ok(std::mem::replace(&mut self.graph, outer).finish(outputs))
    }
}

/// The positions of the inputs that any of the bodies writes to.
fn written_inputs(bodies: &[Graph]) -> Vec<usize> {
    let positions = bodies.iter().flat_map(|body| {
        body.write_backs().iter().filter_map(|write| body.inputs().position(|input| input.id() == write.target))
    });
    BTreeSet::from_iter(positions).into_iter().collect()
}

/// The body, which writes nothing and instead also gives what the inputs at `positions` hold at its end.
fn giving_inputs(body: &Graph, positions: &[usize]) -> Result<Graph> {
    let mut outputs = body.outputs().to_vec();
    for (_, input) in body.inputs().enumerate().filter(|(position, _)| positions.contains(position)) {
        let write = body.write_backs().iter().find(|write| write.target == input.id());
        outputs.push(write.map_or(input.id(), |write| write.value));
    }
    Ok(copy_of(body)?.finish_with(&outputs)?)
}

fn copy_of(body: &Graph) -> Result<Rewriter> {
    let mut copy = Rewriter::new();
    body.nodes().try_for_each(|node| copy.keep(node).map(drop))?;
    Ok(copy)
}

fn graph_of(argument: &Argument) -> Result<&schema::Graph> {
    if let Argument::AsGraph(body) = argument { Ok(&body.graph) } else { Err(damaged!("a body is missing")) }
}
