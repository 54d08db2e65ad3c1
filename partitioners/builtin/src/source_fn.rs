use std::collections::BTreeSet;
use std::sync::Arc;

use depute_ir::{ModuleCall, NodeId, Origin, Program, SourceFn};
use depute_lower::{Backend, GraphView, Partitioner, PluginError, Tags};
use hashbrown::{HashMap, HashSet};

use crate::selector::{Origins, unmatched};

/// PyTorch puts this before the bare name of a module whose weight is computed, as those that torchao quantizes are.
const PARAMETRIZED: &str = "torch.nn.utils.parametrize.Parametrized";

/// Claims each call of the named modules or functions as one indivisible group.
///
/// A name is a class (`torch.nn.Linear`, `nn.Linear`, `LlamaMLP`) or a function (`torch.sin`, `operator.add`,
/// `F.gelu`, `linear`). A function also matches the `torch.nn` class that wraps it. Default, strict and decomposed
/// exports give the same matches.
#[derive(Clone)]
pub struct SourceFnPartitioner {
    backend: Arc<dyn Backend>,
    names: Vec<String>,
}

impl SourceFnPartitioner {
    /// A partitioner for the calls of `names`.
    pub fn new(backend: Arc<dyn Backend>, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        SourceFnPartitioner { backend, names: names.into_iter().map(Into::into).collect() }
    }
}

impl Partitioner for SourceFnPartitioner {
    fn backend(&self) -> &dyn Backend {
        &*self.backend
    }

    fn partition(&self, graph: GraphView<'_>, tags: &mut Tags) -> Result<(), PluginError> {
        let calls = self.names.iter().flat_map(|name| source_calls(graph, name));
        calls.for_each(|call| tags.claim_together(call.nodes));
        Ok(())
    }

    fn warnings(&self, program: &Program) -> Vec<String> {
        let origins = Origins::of(program);
        let mut known = BTreeSet::new();
        for origin in origins.offered.iter().filter_map(|(_, origin)| *origin) {
            known.extend(
                origin
                    .source_fn
                    .iter()
                    .map(|source| &*source.kind)
                    .chain(origin.module_stack.iter().map(|frame| &*frame.class)),
            );
        }
        let warning = |name: &String| {
            let mut matcher = SourceMatcher::new(name);
            unmatched("source_fn", name, &origins, &known, |_, origin| {
                origin.and_then(|origin| matcher.call_of(origin)).is_some()
            })
        };
        self.names.iter().filter_map(warning).collect()
    }
}

/// One call of a module or a function in the model.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct SourceCall {
    /// The ops that it was traced into, in order.
    pub nodes: Vec<NodeId>,
    /// The values that they take from outside, weights apart.
    pub inputs: Vec<NodeId>,
    /// The parameters, buffers and constants that they read.
    pub weights: Vec<NodeId>,
    /// The values that they give to the rest of the graph.
    pub outputs: Vec<NodeId>,
}

/// Every call of `name` among a graph's candidates. [`SourceFnPartitioner`] says what a name can be.
pub fn source_calls(view: GraphView<'_>, name: &str) -> Vec<SourceCall> {
    let graph = view.graph();
    let mut matcher = SourceMatcher::new(name);
    let mut calls = Vec::<SourceCall>::new();
    let mut numbers = HashMap::new();
    let mut owner = vec![None; graph.node_count()];
    for node in view.candidates() {
        let Some(key) = node.node().origin.as_deref().and_then(|origin| matcher.call_of(origin)) else { continue };
        let number = *numbers.entry(key).or_insert(calls.len());
        calls.resize_with(calls.len().max(number + 1), SourceCall::default);
        calls[number].nodes.push(node.id());
        owner[node.id().index()] = Some(number);
    }
    let owner_of = |id: NodeId| owner[graph.node(id).producer().id().index()];
    let uses =
        graph.nodes().flat_map(|node| node.operands().into_iter().map(move |operand| (operand, owner_of(node.id()))));
    let mut taken = HashSet::new();
    let mut given = HashSet::new();
    for (value, user) in
        uses.chain(graph.results().map(|id| (id, None))).filter(|(value, user)| owner_of(*value) != *user)
    {
        if let Some(call) = user.filter(|user| taken.insert((*user, value))).map(|user| &mut calls[user]) {
            let is_weight =
                graph.node(value).is_leaf() && !matches!(graph.node(value).kind, depute_ir::NodeKind::Input);
            if is_weight { &mut call.weights } else { &mut call.inputs }.push(value);
        }
        owner_of(value).into_iter().filter(|_| given.insert(value)).for_each(|maker| calls[maker].outputs.push(value));
    }
    calls
}

/// What the nodes of one call have in common.
#[derive(PartialEq, Eq, Hash)]
enum CallKey<'a> {
    Module(&'a [ModuleCall]),
    Source(&'a SourceFn),
}

struct SourceMatcher {
    name: String,
    is_class: bool,
    function: String,
    /// Whether each source_fn kind that has been met stands for the same function as the name.
    verdicts: HashMap<Arc<str>, bool>,
}

impl SourceMatcher {
    fn new(typed: &str) -> SourceMatcher {
        let last = typed.trim().rsplit('.').next().unwrap_or(typed);
        let is_stock = ["torch.nn.modules.", "nn."].iter().any(|prefix| typed.trim().starts_with(prefix));
        let name = if is_stock { format!("torch.nn.{last}") } else { typed.trim().to_owned() };
        let is_class = last.trim_start_matches('_').starts_with(char::is_uppercase);
        SourceMatcher { is_class, function: function_key(last), name, verdicts: HashMap::new() }
    }

    fn call_of<'a>(&mut self, origin: &'a Origin) -> Option<CallKey<'a>> {
        let is_named = |frame: &ModuleCall| {
            let is_own =
                frame.class.strip_suffix(&self.name).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'));
            is_own || frame.class.strip_prefix(PARAMETRIZED) == self.name.rsplit('.').next()
        };
        if let Some(depth) = origin.module_stack.iter().position(is_named) {
            return Some(CallKey::Module(&origin.module_stack[..=depth]));
        }
        // A default export's control-flow bodies have no module stack, so there a class goes by its function.
        let by_function = !self.is_class || origin.module_stack.is_empty();
        let source = origin.source_fn.as_ref().filter(|_| by_function)?;
        let same = self.verdicts.entry(source.kind.clone()).or_insert_with(|| {
            let own = function_key(source.kind.rsplit('.').next().unwrap_or(&source.kind));
            own == self.function
        });
        same.then_some(CallKey::Source(source))
    }
}

/// The same text for every spelling of a function: `BatchNorm2d` and `batch_norm`; `add`, `add_` and `__radd__`.
fn function_key(name: &str) -> String {
    let plain = name.replace('_', "").to_lowercase();
    let operators = ["add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor"];
    let reflected = plain.strip_prefix(['r', 'i']).filter(|rest| operators.contains(rest));
    let any_rank =
        ["1d", "2d", "3d"].iter().find_map(|rank| plain.strip_suffix(rank)).filter(|rest| rest.ends_with("norm"));
    let key = match reflected.or(any_rank).unwrap_or(&plain) {
        "truediv" | "truedivide" | "divide" => "div",
        "floordivide" => "floordiv",
        "multiply" => "mul",
        "subtract" => "sub",
        "remainder" => "mod",
        "upsample" => "interpolate",
        other => other,
    };
    key.to_owned()
}
