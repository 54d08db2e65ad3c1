//! Makes a graph compute in another dtype than the one that it takes and gives.

use depute_ir::ops::Kind;
use depute_ir::{Arg, Builder, DType, Error, Graph, NodeId, NodeView, Result, Rewriter, Tensor};
use hashbrown::HashMap;

/// The graph with `to` in place of `from`, as for a device that has f16 and no f32, or i32 and no i64.
///
/// Weights are converted now. Inputs are cast as they come and results as they leave, so its signature stays. An op
/// that cannot take `to`, such as a delegate or an op that wants i64 indices, gets casts around it. It is an error if
/// an integer weight does not fit.
pub fn convert_dtype(graph: &Graph, from: DType, to: DType) -> Result<Graph> {
    let mut conversion = Conversion { from, to, rewriter: Rewriter::new(), converted: HashMap::new() };
    for node in graph.nodes() {
        conversion.rewriter.builder().set_origin(node.origin.clone());
        conversion.node(node)?;
    }
    let mut rewriter = conversion.rewriter;
    rewriter.builder().set_origin(None);
    let converted = rewriter.finish_mapping(graph, |builder, old, new| as_it_was(builder, graph.node(old), new))?;
    Ok(depute_ir::passes::remove_dead_nodes(converted))
}

struct Conversion {
    from: DType,
    to: DType,
    /// A counterpart may still be in `from`. It is cast when a call first wants it in `to`.
    rewriter: Rewriter,
    /// For a counterpart, its value in `to`.
    converted: HashMap<NodeId, NodeId>,
}

fn as_it_was(builder: &mut Builder, old: NodeView<'_>, new: NodeId) -> Result<NodeId> {
    old.tensor().map_or(Ok(new), |tensor| builder.cast(new, tensor.dtype))
}

impl Conversion {
    fn node(&mut self, node: NodeView<'_>) -> Result<()> {
        if let Some(new) = self.converted_call(node)? {
            self.rewriter.builder().rename(new, node.name.clone());
            self.rewriter.replace(node.id(), new);
            return Ok(());
        }
        if node.producer().id() != node.id() {
            return self.element(node);
        }
        let mut counterparts = Vec::new();
        for operand in node.inputs() {
            counterparts.push((operand.id(), self.rewriter.get(operand.id())?));
        }
        for (old, new) in &counterparts {
            let restored = as_it_was(self.rewriter.builder(), node.sibling(*old), *new)?;
            self.rewriter.replace(*old, restored);
        }
        self.rewriter.keep(node)?;
        counterparts.into_iter().for_each(|(old, new)| self.rewriter.replace(old, new));
        Ok(())
    }

    /// A getitem has the dtype that its tuple's element has now.
    fn element(&mut self, node: NodeView<'_>) -> Result<()> {
        let depute_ir::NodeKind::GetItem { tuple, index } = node.kind else { return Ok(()) };
        let tuple = self.rewriter.get(tuple)?;
        let element = self.rewriter.builder().get_item(tuple, index)?;
        self.rewriter.replace(node.id(), element);
        Ok(())
    }

    fn converted_call(&mut self, node: NodeView<'_>) -> Result<Option<NodeId>> {
        let can_convert = |op: &&depute_ir::Op| !matches!(op.kind(), Kind::Opaque | Kind::Control);
        let Some((op, old)) = node.op().filter(can_convert).zip(node.args()) else { return Ok(None) };
        // A view of another dtype, or a check of one, would mean something else.
        if !node.defines().is_empty() || node.has_effect() || node.is("aten.view.dtype") {
            return Ok(None);
        }
        let mut convert = |leaf: &Arg| match leaf {
            Arg::DType(dtype) if *dtype == self.from => Ok(Arg::DType(self.to)),
            Arg::Value(id) => self.operand(node.sibling(*id)).map(Arg::Value),
            other => self.rewriter.arg(other),
        };
        let args = old.values().iter().map(|arg| arg.try_map_leaves(&mut convert)).collect::<Result<_>>()?;
        Ok(self.rewriter.builder().call_op(op, args).ok())
    }

    fn operand(&mut self, old: NodeView<'_>) -> Result<NodeId> {
        let new = self.rewriter.get(old.id())?;
        if let Some(converted) = self.converted.get(&new) {
            return Ok(*converted);
        }
        let builder = self.rewriter.builder();
        let converted = match old.node().as_constant() {
            _ if builder.node(new).tensor().is_none_or(|tensor| tensor.dtype != self.from) => new,
            Some(weight) if !weight.storage().is_absent() => {
                builder.constant(&old.name, converted(old, weight, self.to)?)
            }
            _ => builder.cast(new, self.to)?,
        };
        self.converted.insert(new, converted);
        Ok(converted)
    }
}

fn converted(node: NodeView<'_>, weight: &Tensor, to: DType) -> Result<Tensor> {
    let Some(range) = to.integer_range() else {
        return Tensor::from_values(to, weight.shape(), &weight.to_vec::<f64>()?);
    };
    let values = weight.to_vec::<i64>()?;
    match values.iter().find(|value| !range.contains(value)) {
        Some(value) => Err(Error::Invalid(format!("`{}` holds {value}, which does not fit in {to}", node.name))),
        None => Tensor::from_values(to, weight.shape(), &values),
    }
}
