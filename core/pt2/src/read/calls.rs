//! Calls of tensor ops.

use depute_ir::{Arg, CastRule, Invocation, NodeId, NodeKind, Op, Symbol, Val};

use super::autocast::Autocast;
use super::scope::{Binding, Reader, Scope};
use super::{complex, subclasses, vmap};
use crate::error::unsupported;
use crate::schema::{Argument, Node, TensorMeta};
use crate::{Error, Result};

impl Reader<'_> {
    pub fn nodes(&mut self, scope: &mut Scope<'_>) -> Result<()> {
        for node in &scope.json.nodes {
            let origin = self.provenance.origin(&node.metadata, scope.id);
            self.graph.builder().set_origin(origin.clone());
            let target = node.target.strip_prefix("torch.ops.").unwrap_or(&node.target);
            self.node(scope, node, target).map_err(|cause| match cause {
                located @ Error::At { .. } => located,
                cause => {
                    let name =
                        node.name.as_deref().or(node.result_names().first().copied().flatten()).unwrap_or_default();
                    let line = origin.and_then(|origin| origin.source_line()).map(|line| format!(" at {line}"));
                    Error::At {
                        node: format!("node `{name}` ({target}){}", line.unwrap_or_default()),
                        cause: Box::new(cause),
                    }
                }
            })?;
        }
        Ok(())
    }

    fn node<'g>(&mut self, scope: &mut Scope<'g>, node: &'g Node, target: &str) -> Result<()> {
        let results = if target == "higher_order.with_effects" {
            let (call, target) = without_token(node)?;
            [vec![Binding::Other(Arg::None)], self.tensor_op(scope, &call, target)?].concat()
        } else if let Some(name) = target.strip_prefix("higher_order.") {
            self.higher_order(scope, node, name)?
        } else if target == subclasses::ACCESS {
            vec![self.inner_tensor(scope, node)?]
        } else if let Some(name) = target.strip_prefix(vmap::NAMESPACE) {
            self.vmap_op(scope, node, name)?
        } else if let Some(results) = self.scalar_op(scope, node, target)? {
            results
        } else if complex::is_involved(scope, node, target) {
            self.complex_op(scope, node, target)?
        } else {
            self.tensor_op(scope, node, target)?
        };
        for (name, result) in node.result_names().into_iter().zip(results) {
            let Some(name) = name else { continue };
            if let (Binding::Tensor(variable), Ok(meta)) = (&result, scope.meta(name)) {
                self.learn_sizes(*variable, meta);
            }
            scope.bind(name, result);
        }
        Ok(())
    }

    fn tensor_op(&mut self, scope: &Scope<'_>, node: &Node, target: &str) -> Result<Vec<Binding>> {
        let mut args = Vec::with_capacity(node.inputs.len());
        for input in &node.inputs {
            let arg = match scope.subclass(&input.arg) {
                Some(table) if target == "aten.embedding.default" => self.dequantize_table(scope, node, table)?.into(),
                _ => self.arg(scope, &input.arg)?,
            };
            args.push((input.name.as_str(), arg));
        }
        let mut operand_in_memory = None;
        if target.starts_with("aten.as_strided") {
            operand_in_memory = Some(self.index_memory(scope, node, &mut args)?);
        } else if target.starts_with("aten.upsample_nearest") {
            self.settle_nearest_scales(scope, node, &mut args);
        }
        // This op now gives all of that memory, from which its result is then taken.
        let scattered_part = operand_in_memory.filter(|_| target.starts_with("aten.as_strided_scatter"));
        let mut invocation = Invocation::new(target, args);
        (invocation.recorded, invocation.defines) = self.recorded(scope, node)?;
        invocation.copied = self.copied(scope, node, target);
        // Its meta kernel says f64 and i64, where PyTorch really gives the input's dtype.
        self.dtypes_are_stale |= target == "quantized_decomposed.choose_qparams_per_token.default";
        invocation.trusts_dtypes = !self.dtypes_are_stale;
        let has_spare_dim = |recorded: &Val| recorded.tensors().iter().any(|state| state.rank() == 4);
        self.shapes_are_stale |= target == "aten.lstm.input" && invocation.recorded.as_ref().is_some_and(has_spare_dim);
        invocation.trusts_shapes = !self.shapes_are_stale && scattered_part.is_none();
        let result = node.outputs.first().and_then(Argument::name).and_then(|name| scope.meta(name).ok());
        let rule = result.and_then(|result| self.autocast_rule(result));
        let first_new = self.graph.builder().node_count();
        let mut variables = self.graph.call_with_casts(invocation, rule.as_ref())?;
        if let (Some(result), Some(variable)) = (result.filter(|_| rule.is_some()), variables.first()) {
            self.dtypes_are_stale |= super::symbols::dtype(result.dtype)? != self.dtype_of(*variable)?;
        }
        if let Some(part) = scattered_part {
            variables[0] = self.strided_view(variables[0], part)?;
        }
        self.named_results(variables, node, first_new)
    }

    pub fn named_results(&mut self, variables: Vec<NodeId>, node: &Node, first_new: usize) -> Result<Vec<Binding>> {
        for (variable, name) in variables.iter().zip(node.result_names()) {
            let value = self.graph.read(*variable)?;
            self.name(value, name, node, first_new);
        }
        Ok(variables.into_iter().map(Binding::Tensor).collect())
    }

    /// The rule of the open autocast block of a result's device.
    fn autocast_rule(&self, result: &TensorMeta) -> Option<CastRule> {
        self.autocasts.iter().find(|block| block.device == result.device.kind).map(Autocast::rule)
    }

    /// Gives a new node, and the tuple that it is part of, their names in the archive.
    pub fn name(&mut self, value: NodeId, name: Option<&str>, node: &Node, first_new: usize) {
        let Some(name) = name.filter(|_| value.index() >= first_new) else { return };
        self.graph.builder().rename(value, name);
        if let (NodeKind::GetItem { tuple, .. }, Some(own)) = (self.graph.node(value).kind.clone(), &node.name) {
            self.graph.builder().rename(tuple, own.as_str());
        }
    }

    /// The recorded result, if it can be stated, and the symbols that first appear in it.
    pub fn recorded(&mut self, scope: &Scope<'_>, node: &Node) -> Result<(Option<Val>, Vec<Symbol>)> {
        let names: Vec<&str> = node.result_names().into_iter().map_while(|name| name).collect();
        let Some(metas) = names.iter().map(|name| scope.json.tensor_values.get(*name)).collect::<Option<Vec<_>>>()
        else {
            return Err(unsupported!("an op that gives a Python number is not supported"));
        };
        let mut defines = Vec::new();
        for size in metas.iter().flat_map(|meta| &meta.sizes) {
            if let Some(symbol) = self.symbols.new_in(size) {
                self.symbols.define(&symbol, symbol.clone().into());
                defines.push(symbol);
            }
        }
        let types = metas.iter().map(|meta| self.symbols.tensor_type(meta)).collect::<Result<Option<Vec<_>>>>()?;
        // They are known for good only once the call has shown what they stand for.
        if !defines.is_empty() {
            self.symbols.retain(|name| defines.iter().all(|symbol| symbol.name() != name));
        }
        let val = types.map(|mut types| match node.outputs[..] {
            [Argument::AsTensor(_)] if node.is_hop_single_tensor_return != Some(false) => Val::Tensor(types.remove(0)),
            _ => Val::Tuple(types.into()),
        });
        Ok((val, defines))
    }

    /// Takes each symbol that first appears in a result's recorded shape to mean the size that was inferred there.
    fn learn_sizes(&mut self, variable: NodeId, meta: &TensorMeta) {
        // Where a view starts in memory is ours to choose, and is only ever compared with itself or with its bounds.
        if let Some(offset) = self.symbols.new_in(&meta.storage_offset) {
            self.symbols.define(&offset, 0.into());
        }
        for (axis, size) in meta.sizes.iter().enumerate() {
            if let Some(symbol) = self.symbols.new_in(size)
                && let Some(inferred) = self.graph.node(variable).tensor().and_then(|tensor| tensor.shape.get(axis))
            {
                self.symbols.define(&symbol, inferred.clone());
            }
        }
    }
}

/// The call that `with_effects` wraps, and its op. The token only keeps it from being dropped, as our own effects do.
fn without_token(node: &Node) -> Result<(Node, &str)> {
    let Some(Argument::AsOperator(target)) = node.inputs.get(1).map(|input| &input.arg) else {
        return Err(unsupported!("only an op can be called with effects"));
    };
    let op = Op::find(target.strip_prefix("torch.ops.").unwrap_or(target));
    let op = op.ok_or_else(|| unsupported!("{target} has effects that are not known"))?;
    let mut call = node.clone();
    call.inputs.drain(..2);
    call.outputs =
        node.outputs.iter().skip(1).filter(|output| !matches!(output, Argument::AsNone(_))).cloned().collect();
    for (input, parameter) in call.inputs.iter_mut().zip(op.schema().parameters()) {
        if input.name.is_empty() {
            input.name = parameter.name().to_owned();
        }
    }
    Ok((call, op.name()))
}
