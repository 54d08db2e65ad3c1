use std::fmt;
use std::sync::Arc;

use depute_ir::{NodeId, NodeView, Op};
use depute_lower::{Backend, GraphView, Matcher, Partitioner, PluginError, Tags};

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
    alternatives: Vec<Pattern>,
    is_constant: bool,
}

/// A pattern's outermost step, for those that draw samples from it.
#[doc(hidden)]
pub enum Sketch<'a> {
    Value { is_constant: bool },
    Call { overloads: Vec<&'static Op>, operands: &'a [Pattern] },
    OneOf(&'a [Pattern]),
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
        Pattern(Arc::new(Shape { is_constant: true, ..Shape::default() }))
    }

    /// A call of `op`, or an element of its results, whose first tensor operands match `operands`.
    pub fn op(op: &str, operands: impl IntoIterator<Item = Pattern>) -> Pattern {
        Pattern(Arc::new(Shape {
            op: Some(OpName::new(op)),
            operands: operands.into_iter().collect(),
            ..Shape::default()
        }))
    }

    /// The first of `alternatives` that matches.
    pub fn one_of(alternatives: impl IntoIterator<Item = Pattern>) -> Pattern {
        let alternatives: Vec<Pattern> = alternatives.into_iter().collect();
        if alternatives.is_empty() {
            return Pattern::any().when(|_| false);
        }
        Pattern(Arc::new(Shape { alternatives, ..Shape::default() }))
    }

    /// This pattern as the first operand of one of `ops`, or else alone: a layer with an optional activation, say.
    pub fn optionally_then<'a>(self, ops: impl IntoIterator<Item = &'a str>) -> Pattern {
        let longer: Vec<Pattern> = ops.into_iter().map(|op| Pattern::op(op, [self.clone()])).collect();
        Pattern::one_of(longer.into_iter().chain([self]))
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
        self.matches_at(node).into_iter().next()
    }

    #[doc(hidden)]
    pub fn sketch(&self) -> Sketch<'_> {
        match &self.0.op {
            Some(name) => {
                let overloads = Op::all().iter().filter(|op| name.matches(op.name())).collect();
                Sketch::Call { overloads, operands: &self.0.operands }
            }
            None if self.0.alternatives.is_empty() => Sketch::Value { is_constant: self.0.is_constant },
            None => Sketch::OneOf(&self.0.alternatives),
        }
    }

    /// Equal for clones of one pattern.
    #[doc(hidden)]
    pub fn address(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }

    /// Every way in which `bindings` can be extended so that this pattern matches `node`.
    fn extend<'a>(&'a self, node: NodeView<'_>, mut bindings: Bindings<'a>) -> Vec<Bindings<'a>> {
        let Shape { op, operands, predicates, commutes, alternatives, is_constant } = &*self.0;
        let node = if op.is_some() { node.producer() } else { node };
        if let Some((_, bound)) = bindings.iter().find(|(pattern, _)| Arc::ptr_eq(&pattern.0, &self.0)) {
            return Vec::from_iter((*bound == node.id()).then_some(bindings));
        }
        let inputs: Vec<NodeView<'_>> = node.inputs().take(operands.len()).collect();
        let is_op = op.as_ref().is_none_or(|name| node.op().is_some_and(|own| name.matches(own.name())));
        let is_kind = is_op && inputs.len() == operands.len() && (!is_constant || node.as_constant().is_some());
        if !is_kind || !predicates.iter().all(|holds| holds(node)) {
            return Vec::new();
        }
        bindings.push((self, node.id()));
        if !alternatives.is_empty() {
            return alternatives.iter().flat_map(|pattern| pattern.extend(node, bindings.clone())).collect();
        }
        let swapped = commutes.then(|| inputs.iter().rev().copied().collect());
        let ways = |inputs: Vec<NodeView<'_>>| {
            operands.iter().zip(inputs).fold(vec![bindings.clone()], |ways, (pattern, input)| {
                ways.into_iter().flat_map(|bindings| pattern.extend(input, bindings)).collect()
            })
        };
        [inputs].into_iter().chain(swapped).flat_map(ways).collect()
    }
}

impl Matcher for Pattern {
    fn matches_at(&self, node: NodeView<'_>) -> Vec<Vec<NodeId>> {
        let calls = |bindings: Bindings<'_>| {
            bindings.into_iter().filter(|(pattern, _)| pattern.0.op.is_some()).map(|(_, id)| id).collect()
        };
        self.extend(node, Vec::new()).into_iter().map(calls).collect()
    }
}

/// Such as `aten.relu(aten.linear(_, constant))`.
impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let joined = |patterns: &[Pattern], by: &str| Vec::from_iter(patterns.iter().map(Pattern::to_string)).join(by);
        match &self.0.op {
            Some(op) => write!(f, "{}({})", op.typed, joined(&self.0.operands, ", ")),
            None if self.0.alternatives.is_empty() => f.write_str(if self.0.is_constant { "constant" } else { "_" }),
            None => f.write_str(&joined(&self.0.alternatives, " | ")),
        }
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
