//! Checks a call's inputs and gives the symbols their values.

use depute_ir::{DType, Dim, Graph, NodeView, Program, Sizes, Symbol, TensorRef, Val};

use crate::{Error, Result};

macro_rules! refuse {
    ($($message:tt)*) => { return Err(Error::Input(format!($($message)*))) };
}

/// A size that the caller provides: a dim of a tensor, or the value of an integer input.
#[derive(Clone, Copy)]
struct Given<'a> {
    node: NodeView<'a>,
    axis: Option<usize>,
    declared: &'a Dim,
}

impl std::fmt::Display for Given<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.axis {
            Some(axis) => write!(f, "dim {axis} of input `{}`", self.node.name),
            None => write!(f, "input `{}`", self.node.name),
        }
    }
}

fn sizes_of(node: NodeView<'_>) -> impl Iterator<Item = Given<'_>> {
    let own =
        if let Val::Size(declared) = &node.node().val { Some(Given { node, axis: None, declared }) } else { None };
    let dims = node.tensor().into_iter().flat_map(|tensor| tensor.shape.iter().enumerate());
    dims.map(move |(axis, declared)| Given { node, axis: Some(axis), declared }).chain(own)
}

/// The first size from which a symbol gets its value.
fn source_of<'a>(graph: &'a Graph, symbol: &Symbol) -> Option<Given<'a>> {
    graph.inputs().flat_map(sizes_of).find(|given| given.declared.as_linear().is_some_and(|(own, ..)| own == symbol))
}

pub(crate) fn check_bindable(graph: &Graph) -> Result<()> {
    match graph.free_symbols().iter().find(|symbol| source_of(graph, symbol).is_none()) {
        Some(symbol) => refuse!("no input gives the size {symbol} its value"),
        None => Ok(()),
    }
}

/// `nodes` holds the program's input nodes. Nothing is allocated unless the call is refused.
pub(crate) fn bind(
    program: &Program,
    nodes: &[depute_ir::NodeId],
    inputs: &[TensorRef<'_>],
    is_on_device: impl Fn(usize) -> bool,
    sizes: &mut Sizes,
) -> Result<()> {
    let graph = program.graph();
    if nodes.len() != inputs.len() {
        refuse!("the program takes {} inputs, not {}", nodes.len(), inputs.len());
    }
    let pairs = || nodes.iter().map(|id| graph.node(*id)).zip(inputs);
    for (position, (node, input)) in pairs().enumerate() {
        check_type(node, input)?;
        if !is_on_device(position) {
            check_bytes(node, input)?;
        }
    }
    let value = |given: &Given<'_>, input: &TensorRef<'_>| {
        given.axis.map_or_else(|| input.get(0), |axis| input.shape[axis] as i64)
    };
    let all = || pairs().flat_map(|(node, input)| sizes_of(node).map(move |given| (given, value(&given, input))));
    sizes.clear();
    all().try_for_each(|(given, value)| solve(given, value, sizes))?;
    for (given, value) in all() {
        let expected = sizes.eval(given.declared)?;
        if value != expected {
            refuse!("{given} is {value}, but must be {expected}{}", because(graph, given.declared, sizes));
        }
    }
    for guard in &program.interface().guards {
        if !sizes.eval(&guard.condition).is_ok_and(|holds| holds != 0) {
            refuse!("the export requires {}{}", guard.rule, sources(graph, &guard.condition, sizes, ", but "));
        }
    }
    Ok(())
}

fn check_type(node: NodeView<'_>, input: &TensorRef<'_>) -> Result<()> {
    let name = &node.name;
    let given = input.dtype.torch_name();
    let (dtype, shape) = node.tensor().map_or((DType::I64, &[][..]), |tensor| (tensor.dtype, &tensor.shape));
    if input.dtype != dtype {
        refuse!("input `{name}` has the dtype {given}, but must be {}", dtype.torch_name());
    }
    if input.shape.len() != shape.len() {
        refuse!("input `{name}` has the shape {:?}, but must have {} dims: {shape:?}", input.shape, shape.len());
    }
    Ok(())
}

fn check_bytes(node: NodeView<'_>, input: &TensorRef<'_>) -> Result<()> {
    let name = &node.name;
    let dtype = input.dtype;
    let given = dtype.torch_name();
    let bytes = input.shape.iter().try_fold(dtype.size(), |bytes, size| bytes.checked_mul(*size));
    if bytes != Some(input.bytes.len())
        || !input.bytes.is_empty() && !input.bytes.as_ptr().addr().is_multiple_of(dtype.size())
    {
        refuse!("the bytes of input `{name}` are not an aligned {given} tensor of the shape {:?}", input.shape);
    }
    Ok(())
}

/// Binds the symbol of a size `scale*symbol + offset`, unless an earlier size has.
fn solve(given: Given<'_>, value: i64, sizes: &mut Sizes) -> Result<()> {
    let Some((symbol, scale, offset)) = given.declared.as_linear().filter(|(symbol, ..)| sizes.get(symbol).is_none())
    else {
        return Ok(());
    };
    let shifted = value.saturating_sub(offset);
    if shifted.checked_rem(scale) != Some(0) {
        let remainder = if offset == 0 { String::new() } else { format!(" plus {offset}") };
        refuse!("{given} is {value}, but must be a multiple of {scale}{remainder}");
    }
    let solved = shifted / scale;
    let (min, max) = symbol.range().into_inner();
    if !symbol.range().contains(&solved) {
        let limit = (if solved < min { min } else { max }).saturating_mul(scale).saturating_add(offset);
        refuse!("{given} is {value}, but must be at {} {limit}", if value < limit { "least" } else { "most" });
    }
    sizes.bind(symbol, solved);
    Ok(())
}

fn because(graph: &Graph, declared: &Dim, sizes: &Sizes) -> String {
    match declared.as_symbol().and_then(|symbol| source_of(graph, symbol)) {
        Some(source) if source.declared == declared => format!(" to equal {source}"),
        _ if declared.as_const().is_some() => ", the size it was exported with".to_owned(),
        _ => format!(", which is {declared}{}", sources(graph, declared, sizes, ", since ")),
    }
}

/// Says which inputs gave the symbols in `dim` their values.
fn sources(graph: &Graph, dim: &Dim, sizes: &Sizes, lead: &str) -> String {
    let mut facts = Vec::new();
    dim.for_each_symbol(&mut |symbol| {
        let fact = source_of(graph, symbol)
            .and_then(|given| Some(format!("{given} ({}) is {}", given.declared, sizes.eval(given.declared).ok()?)));
        facts.extend(fact.filter(|fact| !facts.contains(fact)));
    });
    if facts.is_empty() { String::new() } else { format!("{lead}{}", facts.join(" and ")) }
}

/// Puts inputs that are given by placeholder name into the order that [`Session::run`](crate::Session::run) takes.
pub fn arrange<'a>(program: &Program, named: &[(&str, TensorRef<'a>)]) -> Result<Vec<TensorRef<'a>>> {
    let expected: Vec<&str> = program.graph().inputs().map(|node| &*node.node().name).collect();
    let find = |name: &str| named.iter().find(|(given, _)| *given == name).map(|(_, tensor)| *tensor);
    let missing = expected.iter().filter(|name| find(name).is_none()).map(|name| format!("input `{name}` is missing"));
    let extra =
        named.iter().filter(|(name, _)| !expected.contains(name)).map(|(name, _)| format!("`{name}` is not an input"));
    match missing.chain(extra).collect::<Vec<_>>() {
        problems if problems.is_empty() => Ok(expected.into_iter().filter_map(find).collect()),
        problems => Err(Error::Input(format!("{}; the model takes {expected:?}", problems.join(", ")))),
    }
}
