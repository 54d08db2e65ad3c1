use std::fmt::{self, Formatter, Write};

use super::{WEIGHT_KINDS, is_word_char};
use crate::graph::program::all_symbols;
use crate::{Arg, Graph, Interface, NodeKind, NodeView, Origin, Program, Weight};

/// Larger weights are printed without their values.
const MOST_VALUES: usize = 4;

/// The alternate form, `{:#}`, adds stack traces.
impl fmt::Display for Program {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        print(f, self.graph(), self.interface())
    }
}

impl fmt::Display for Graph {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        print(f, self, &Interface::default())
    }
}

pub(crate) fn print(f: &mut Formatter<'_>, graph: &Graph, interface: &Interface) -> fmt::Result {
    for symbol in all_symbols(graph) {
        let (min, max) = symbol.range().into_inner();
        let bound = |value: i64, infinity: i64| if value == infinity { String::new() } else { value.to_string() };
        writeln!(f, "size {symbol} [{}, {}]", bound(min, i64::MIN), bound(max, i64::MAX))?;
    }
    for guard in &interface.guards {
        writeln!(f, "guard {} {}", Quoted(&guard.rule), guard.condition)?;
    }
    Printer { f, depth: 0 }.graph(graph)
}

struct Printer<'a, 'f> {
    f: &'a mut Formatter<'f>,
    depth: usize,
}

impl Printer<'_, '_> {
    fn graph(&mut self, graph: &Graph) -> fmt::Result {
        let indent = "  ".repeat(self.depth);
        for node in graph.nodes() {
            write!(self.f, "{indent}{} = ", Name(node))?;
            self.kind(node)?;
            for symbol in node.defines() {
                write!(self.f, " defines {symbol}")?;
            }
            write!(self.f, " : {}", node.val)?;
            node.origin.iter().try_for_each(|origin| self.origin(origin))?;
            writeln!(self.f)?;
        }
        for write in graph.write_backs() {
            writeln!(self.f, "{indent}write {} <- {}", Name(graph.node(write.target)), Name(graph.node(write.value)))?;
        }
        write!(self.f, "{indent}return ")?;
        self.list("()", graph.outputs(), |this, id| write!(this.f, "{}", Name(graph.node(*id))))?;
        writeln!(self.f)
    }

    fn kind(&mut self, node: NodeView<'_>) -> fmt::Result {
        match &node.kind {
            NodeKind::Input => self.f.write_str("input"),
            NodeKind::Constant(weight) => self.weight("", weight),
            NodeKind::State(weight) => self.weight("state ", weight),
            NodeKind::GetItem { index, .. } => write!(self.f, "getitem({}, {index})", Name(node.producer())),
            NodeKind::Call(call) if call.op.is_opaque() => {
                write!(self.f, "opaque {}", Quoted(call.op.name()))?;
                self.list("()", call.op.schema().parameters().iter().zip(&call.args), |this, (parameter, arg)| {
                    write!(this.f, "{} = ", Quoted(parameter.name()))?;
                    this.arg(node, arg)
                })
            }
            NodeKind::Call(call) => {
                self.f.write_str(call.op.name())?;
                self.list("()", &call.args, |this, arg| this.arg(node, arg))
            }
            NodeKind::CallDelegate { delegate, .. } => {
                write!(self.f, "call_delegate {} {} ", Quoted(&delegate.name), Quoted(&delegate.backend))?;
                self.list("[]", &delegate.ops, |this, op| write!(this.f, "{}", Quoted(&op.target)))?;
                self.list("()", node.inputs(), |this, operand| write!(this.f, "{}", Name(operand)))
            }
        }
    }

    fn weight(&mut self, prefix: &str, weight: &Weight) -> fmt::Result {
        let kind = WEIGHT_KINDS.iter().find(|(_, kind)| *kind == weight.kind).map_or("constant", |(word, _)| word);
        write!(self.f, "{prefix}{kind} {}", Quoted(&weight.name))?;
        let tensor = &weight.tensor;
        if tensor.layout().numel() > MOST_VALUES {
            return Ok(());
        }
        match (tensor.to_vec::<f64>(), tensor.to_vec::<i64>()) {
            (Ok(floats), _) if tensor.dtype().is_float() => write!(self.f, " {floats:?}"),
            (_, Ok(integers)) => write!(self.f, " {integers:?}"),
            _ => Ok(()),
        }
    }

    fn arg(&mut self, node: NodeView<'_>, arg: &Arg) -> fmt::Result {
        match arg {
            Arg::None => self.f.write_str("None"),
            Arg::Bool(value) => self.f.write_str(if *value { "True" } else { "False" }),
            Arg::Int(dim) => write!(self.f, "{dim}"),
            Arg::Float(value) => write!(self.f, "{value:?}"),
            Arg::Str(text) => write!(self.f, "{}", Quoted(text)),
            Arg::DType(dtype) => write!(self.f, "{dtype}"),
            Arg::Value(id) => write!(self.f, "{}", Name(node.sibling(*id))),
            Arg::Number(id) => write!(self.f, "number({})", Name(node.sibling(*id))),
            Arg::List(items) => self.list("[]", items, |this, item| this.arg(node, item)),
            Arg::Graph(body) => {
                writeln!(self.f, "{{")?;
                Printer { f: self.f, depth: self.depth + 1 }.graph(body)?;
                write!(self.f, "{}}}", "  ".repeat(self.depth))
            }
        }
    }

    fn origin(&mut self, origin: &Origin) -> fmt::Result {
        if let Some(source) = &origin.source_fn {
            write!(self.f, " source_fn({}, {})", Quoted(&source.kind), source.instance)?;
        }
        for frame in origin.module_stack.iter() {
            write!(self.f, " module({}, {}, {})", Quoted(&frame.path), Quoted(&frame.class), frame.call)?;
        }
        match &origin.stack_trace {
            Some(trace) if self.f.alternate() => write!(self.f, " trace({})", Quoted(trace)),
            _ => Ok(()),
        }
    }

    fn list<T>(
        &mut self,
        brackets: &str,
        items: impl IntoIterator<Item = T>,
        mut print: impl FnMut(&mut Self, T) -> fmt::Result,
    ) -> fmt::Result {
        self.f.write_str(&brackets[..1])?;
        for (position, item) in items.into_iter().enumerate() {
            self.f.write_str(if position == 0 { "" } else { ", " })?;
            print(self, item)?;
        }
        self.f.write_str(&brackets[1..])
    }
}

struct Name<'a>(NodeView<'a>);

impl fmt::Display for Name<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let name = &*self.0.name;
        let is_word =
            name.chars().all(is_word_char) && name.starts_with(|first: char| first.is_alphabetic() || first == '_');
        if is_word { write!(f, "%{name}") } else { write!(f, "%{}", Quoted(name)) }
    }
}

/// Control characters are escaped, since names come from the model and end up on terminals.
struct Quoted<'a>(&'a str);

impl fmt::Display for Quoted<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_char('"')?;
        for character in self.0.chars() {
            match character {
                '"' | '\\' => write!(f, "\\{character}")?,
                '\n' => f.write_str("\\n")?,
                control if control.is_control() => write!(f, "\\x{:02x}", u32::from(control))?,
                plain => f.write_char(plain)?,
            }
        }
        f.write_char('"')
    }
}
