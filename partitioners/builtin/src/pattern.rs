use std::sync::Arc;

use depute_ir::{NodeId, NodeView};
use depute_lower::{Backend, GraphView, Partitioner, PluginError, Tags};

use crate::selector::OpName;

type Predicate = dyn Fn(NodeView<'_>) -> bool + Send + Sync;

/// A small graph of ops, written from its result back to its inputs. Clones of one pattern match the same node, which
/// is how a value is used twice.
///
/// ```
/// use depute_partitioners::Pattern;
///
/// let hidden = Pattern::op("aten.linear", [Pattern::any(), Pattern::constant()]);
/// let swish = Pattern::op("aten.mul", [hidden.clone(), Pattern::op("aten.sigmoid", [hidden])]).in_either_order();
/// # drop(swish);
/// ```
#[derive(Clone)]
pub struct Pattern(Arc<Shape>);

#[derive(Clone, Default)]
struct Shape {
    /// `None` for a value that comes from outside the match.
    op: Option<OpName>,
    operands: Vec<Pattern>,
    predicates: Vec<Arc<Predicate>>,
    commutes: bool,
}

/// The node that each pattern so far has matched.
type Bindings<'a> = Vec<(&'a Pattern, NodeId)>;

impl Pattern {
    /// Any value. It is not part of the match.
    pub fn any() -> Pattern {
        Pattern(Arc::default())
    }

    /// A constant, such as a parameter.
    pub fn constant() -> Pattern {
        Pattern::any().when(|node| node.as_constant().is_some())
    }

    /// A call of `op`, or an element of its results, whose first tensor operands match `operands`.
    pub fn op(op: &str, operands: impl IntoIterator<Item = Pattern>) -> Pattern {
        Pattern(Arc::new(Shape {
            op: Some(OpName::new(op)),
            operands: operands.into_iter().collect(),
            ..Shape::default()
        }))
    }

    /// This pattern, only where `predicate` holds for its node.
    pub fn when(mut self, predicate: impl Fn(NodeView<'_>) -> bool + Send + Sync + 'static) -> Pattern {
        Arc::make_mut(&mut self.0).predicates.push(Arc::new(predicate));
        self
    }

    /// This pattern, also with its two operands swapped.
    pub fn in_either_order(mut self) -> Pattern {
        Arc::make_mut(&mut self.0).commutes = true;
        self
    }

    /// The calls of the match whose result is `node`, if there is one.
    pub fn match_at(&self, node: NodeView<'_>) -> Option<Vec<NodeId>> {
        let bindings = self.extend(node, Vec::new()).into_iter().next()?;
        Some(bindings.into_iter().filter(|(pattern, _)| pattern.0.op.is_some()).map(|(_, id)| id).collect())
    }

    /// Every way in which `bindings` can be extended so that this pattern matches `node`.
    fn extend<'a>(&'a self, node: NodeView<'_>, mut bindings: Bindings<'a>) -> Vec<Bindings<'a>> {
        let Shape { op, operands, predicates, commutes } = &*self.0;
        let node = if op.is_some() { node.producer() } else { node };
        if let Some((_, bound)) = bindings.iter().find(|(pattern, _)| Arc::ptr_eq(&pattern.0, &self.0)) {
            return Vec::from_iter((*bound == node.id()).then_some(bindings));
        }
        let inputs: Vec<NodeView<'_>> = node.inputs().take(operands.len()).collect();
        let is_op = op.as_ref().is_none_or(|name| node.op().is_some_and(|own| name.matches(own.name())));
        if !is_op || inputs.len() < operands.len() || !predicates.iter().all(|holds| holds(node)) {
            return Vec::new();
        }
        bindings.push((self, node.id()));
        let swapped = commutes.then(|| inputs.iter().rev().copied().collect());
        let ways = |inputs: Vec<NodeView<'_>>| {
            operands.iter().zip(inputs).fold(vec![bindings.clone()], |ways, (pattern, input)| {
                ways.into_iter().flat_map(|bindings| pattern.extend(input, bindings)).collect()
            })
        };
        [inputs].into_iter().chain(swapped).flat_map(ways).collect()
    }
}

/// Claims each match of some patterns as an indivisible group. Matches that share a node go into one region.
#[derive(Clone)]
pub struct PatternPartitioner {
    backend: Arc<dyn Backend>,
    patterns: Vec<Pattern>,
}

impl PatternPartitioner {
    /// A partitioner for the matches of `patterns`.
    pub fn new(backend: Arc<dyn Backend>, patterns: impl IntoIterator<Item = Pattern>) -> Self {
        PatternPartitioner { backend, patterns: patterns.into_iter().collect() }
    }
}

impl Partitioner for PatternPartitioner {
    fn backend(&self) -> &dyn Backend {
        &*self.backend
    }

    fn partition(&self, graph: GraphView<'_>, tags: &mut Tags) -> Result<(), PluginError> {
        let matches =
            graph.candidates().flat_map(|node| self.patterns.iter().filter_map(move |pattern| pattern.match_at(node)));
        matches.for_each(|nodes| tags.claim_together(nodes));
        Ok(())
    }
}
