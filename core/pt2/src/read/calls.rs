//! Calls of tensor ops.

use depute_ir::{Arg, DType, Dim, Invocation, NodeId, NodeKind, Op, Symbol, Val, args};

use super::scope::{Binding, Reader, Scope};
use crate::error::unsupported;
use crate::schema::{Argument, Node, TensorMeta};
use crate::{Error, Result};

/// Ops that give a view when the strides allow one, and a copy otherwise.
const RESHAPES: [&str; 4] = ["aten.reshape", "aten.reshape_as", "aten.flatten", "aten.ravel"];
/// Ops that give their operand itself when there is nothing to convert.
const CONVERSIONS: [&str; 3] = ["aten.to", "aten.contiguous", "aten.type_as"];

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
        let results = if let Some(name) = target.strip_prefix("higher_order.") {
            self.higher_order(scope, node, name)?
        } else if let Some(results) = self.scalar_op(scope, node, target)? {
            results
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
            args.push((input.name.as_str(), self.arg(scope, &input.arg)?));
        }
        if target.starts_with("aten.as_strided") {
            self.index_memory(scope, node, &mut args)?;
        }
        let mut invocation = Invocation::new(target, args);
        (invocation.recorded, invocation.defines) = self.recorded(scope, node)?;
        self.autocast(scope, node, &mut invocation)?;
        (invocation.copied, invocation.trusts_dtypes) = (self.copied(scope, node, target), !self.dtypes_are_stale);
        let has_spare_dim = |recorded: &Val| recorded.tensors().iter().any(|state| state.rank() == 4);
        self.shapes_are_stale |= target == "aten.lstm.input" && invocation.recorded.as_ref().is_some_and(has_spare_dim);
        invocation.trusts_shapes = !self.shapes_are_stale;
        let first_new = self.graph.builder().node_count();
        let variables = self.graph.call(invocation)?;
        for (variable, name) in variables.iter().zip(node.result_names()) {
            let value = self.graph.read(*variable)?;
            self.name(value, name, node, first_new);
        }
        Ok(variables.into_iter().map(Binding::Tensor).collect())
    }

    /// Casts the operands as the open autocast block of the result's device would.
    fn autocast(&mut self, scope: &Scope<'_>, node: &Node, invocation: &mut Invocation<'_>) -> Result<()> {
        let Some(result) = node.outputs.first().and_then(Argument::name).and_then(|name| scope.meta(name).ok()) else {
            return Ok(());
        };
        let block = self.autocasts.iter().find(|block| block.device == result.device.kind);
        let Some(wanted) = block.and_then(|block| block.dtype_for(invocation.target)) else { return Ok(()) };
        let mut cast = |leaf: &Arg| match leaf {
            Arg::Value(variable) if matches!(self.dtype_of(*variable)?, DType::F32 | DType::F16 | DType::BF16) => {
                self.dtypes_are_stale |= super::symbols::dtype(result.dtype)? != wanted;
                let value = self.graph.read(*variable)?;
                Ok::<_, Error>(Arg::Value(self.graph.cast(value, wanted)?))
            }
            other => Ok(other.clone()),
        };
        for (_, arg) in &mut invocation.args {
            *arg = arg.try_map_leaves(&mut cast)?;
        }
        Ok(())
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

    /// Whether an op that may give a view made a copy, which its recorded strides tell.
    fn copied(&mut self, scope: &Scope<'_>, node: &Node, target: &str) -> bool {
        let family = target.rsplit_once('.').map_or(target, |(family, _)| family);
        if !RESHAPES.contains(&family) && !CONVERSIONS.contains(&family) {
            return false;
        }
        let meta = |argument: Option<&Argument>| scope.meta(argument?.name()?).ok();
        let (Some(from), Some(to)) = (meta(node.inputs.first().map(|input| &input.arg)), meta(node.outputs.first()))
        else {
            return true;
        };
        let (Some(source), Some(result)) = (self.symbols.layout(from), self.symbols.layout(to)) else { return true };
        if RESHAPES.contains(&family) {
            return source.reshaped(&result.shape).is_none() || family == "aten.ravel" && !source.is_contiguous();
        }
        let forced =
            node.inputs.iter().any(|input| input.name == "copy" && matches!(input.arg, Argument::AsBool(true)));
        forced || from.dtype != to.dtype || from.device != to.device || source.strides != result.strides
    }

    /// `as_strided` counts in PyTorch's memory, so it is given its operand with the dims in that memory's order.
    fn index_memory(&mut self, scope: &Scope<'_>, node: &Node, args: &mut Vec<(&str, Arg)>) -> Result<()> {
        let operand = node.inputs.first().and_then(|input| input.arg.name()).unwrap_or_default();
        let refusal = || unsupported!("`as_strided` on a tensor with gaps or repeats in its memory is not supported");
        let layout = self.symbols.layout(scope.meta(operand)?).ok_or_else(refusal)?;
        if let Some((_, Arg::Int(offset))) = args.iter_mut().find(|(name, _)| *name == "storage_offset") {
            *offset = &*offset - &layout.offset;
        }
        if layout.is_contiguous() {
            return Ok(());
        }
        let mut axes: Vec<usize> = (0..layout.shape.len()).collect();
        axes.sort_by_key(|axis| std::cmp::Reverse(layout.strides[*axis].typical()));
        let pick = |values: &[Dim]| axes.iter().map(|axis| values[*axis].clone()).collect();
        let ordered =
            depute_ir::Layout { shape: pick(&layout.shape), strides: pick(&layout.strides), offset: 0.into() };
        if !ordered.is_contiguous()
            || Op::find(node.target.trim_start_matches("torch.ops.")).is_some_and(|op| op.is("aten.as_strided_scatter"))
        {
            return Err(refusal());
        }
        let permute = ["self", "dims"].into_iter().zip(args![scope.tensor(operand)?, axes]).collect();
        args[0].1 = self.graph.call(Invocation::new("aten.permute.default", permute))?[0].into();
        Ok(())
    }
}
