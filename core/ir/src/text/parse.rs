//! Statements of the text form.

use std::str::FromStr;
use std::sync::Arc;

use hashbrown::HashMap;

use super::WEIGHT_KINDS;
use super::lexer::Lexer;
use crate::{
    Arg, Builder, Delegate, DelegatedOp, Error, Graph, Guard, Interface, ModuleCall, NodeId, Op, Origin, Program,
    Result, Sizes, SourceFn, Storage, Strided, Symbol, Tensor, Val, Weight, WeightKind,
};

pub(super) struct TextParser<'a> {
    pub lexer: Lexer<'a>,
    pub symbols: HashMap<String, Symbol>,
    builder: Builder,
    names: HashMap<String, NodeId>,
}

/// What stands between a node's `=` and its metadata.
enum NodeBody {
    Input,
    Weight { name: String, kind: WeightKind, values: Option<Arg> },
    GetItem(NodeId, usize),
    Call(Op, Vec<Arg>),
    Delegate(Box<Delegate>, Vec<NodeId>),
}

impl FromStr for Program {
    type Err = Error;

    fn from_str(text: &str) -> Result<Program> {
        let mut parser = TextParser::new(text, &[]);
        let mut interface = Interface::default();
        while parser.lexer.eat("size") {
            parser.symbol()?;
        }
        while parser.lexer.eat("guard") {
            interface.guards.push(Guard { rule: parser.lexer.string()?, condition: parser.dim()? });
        }
        let graph = parser.graph()?;
        parser.lexer.expect_end()?;
        Program::with_interface(graph, interface)
    }
}

impl<'a> TextParser<'a> {
    pub fn new(text: &'a str, symbols: &[Symbol]) -> Self {
        let symbols = symbols.iter().map(|symbol| (symbol.name().to_owned(), symbol.clone())).collect();
        TextParser { lexer: Lexer::new(text), symbols, builder: Builder::new(), names: HashMap::new() }
    }

    pub fn graph(&mut self) -> Result<Graph> {
        let inner = self.builder.for_body();
        let outer = (std::mem::replace(&mut self.builder, inner), std::mem::take(&mut self.names));
        while self.lexer.sees("%") {
            self.node()?;
        }
        while self.lexer.eat("write") {
            let target = self.operand()?;
            self.lexer.expect("<-")?;
            let value = self.operand()?;
            self.builder.write_back(target, value);
        }
        self.lexer.expect("return")?;
        let outputs = self.list("(", ")", Self::operand)?;
        self.names = outer.1;
        Ok(std::mem::replace(&mut self.builder, outer.0).finish(outputs))
    }

    pub fn operand(&mut self) -> Result<NodeId> {
        let name = self.name()?;
        self.names.get(&name).copied().ok_or_else(|| self.lexer.error(format!("%{name} is not defined")))
    }

    fn name(&mut self) -> Result<String> {
        self.lexer.expect("%")?;
        if self.lexer.sees("\"") { self.lexer.string() } else { self.lexer.word().map(str::to_owned) }
    }

    fn symbol(&mut self) -> Result<()> {
        let name = self.lexer.word()?;
        self.lexer.expect("[")?;
        let min = self.lexer.literal().unwrap_or(i64::MIN);
        self.lexer.expect(",")?;
        let max = self.lexer.literal().unwrap_or(i64::MAX);
        self.symbols.insert(name.to_owned(), Symbol::new(name, min, max));
        self.lexer.expect("]")
    }

    fn node(&mut self) -> Result<()> {
        let name = self.name()?;
        self.lexer.expect("=")?;
        let definition = self.definition()?;
        let mut defines = Vec::new();
        while self.lexer.eat("defines") {
            defines.push(self.known_symbol()?);
        }
        let val = if self.lexer.eat(":") { Some(self.val()?) } else { None };
        let origin = self.origin()?;
        let id = self.add(&name, definition, val, defines).map_err(|error| self.lexer.error(error))?;
        self.builder.nodes[id.index()].origin = origin;
        self.builder.rename(id, name.as_str());
        match self.names.insert(name, id) {
            Some(_) => Err(self.lexer.error("this name is defined already")),
            None => Ok(()),
        }
    }

    fn definition(&mut self) -> Result<NodeBody> {
        // State is told by its write-back; the word is there for the reader.
        self.lexer.eat("state");
        let word = self.lexer.word()?;
        if let Some(&(_, kind)) = WEIGHT_KINDS.iter().find(|(name, _)| *name == word) {
            let name = self.lexer.string()?;
            let values = if self.lexer.sees("[") { Some(self.arg()?) } else { None };
            return Ok(NodeBody::Weight { name, kind, values });
        }
        Ok(match word {
            "input" => NodeBody::Input,
            "getitem" => match self.list("(", ")", Self::arg)?.as_slice() {
                [Arg::Value(tuple), Arg::Int(index)] => NodeBody::GetItem(*tuple, Sizes::new().count(index)?),
                _ => return Err(self.lexer.error("getitem takes a tuple and a position")),
            },
            "opaque" => {
                let target = self.lexer.string()?;
                let named = self.list("(", ")", |this| {
                    let name = this.lexer.string()?;
                    this.lexer.expect("=")?;
                    Ok((name, this.arg()?))
                })?;
                let (names, args): (Vec<String>, _) = named.into_iter().unzip();
                NodeBody::Call(Op::opaque(&target, names.iter().map(String::as_str), None), args)
            }
            "call_delegate" => {
                let mut delegate = Delegate::new(self.lexer.string()?, self.lexer.string()?, Vec::new(), Vec::new());
                delegate.ops = self.list("[", "]", |this| {
                    Ok(DelegatedOp { name: "".into(), target: this.lexer.string()?.into(), origin: None })
                })?;
                NodeBody::Delegate(Box::new(delegate), self.list("(", ")", Self::operand)?)
            }
            op => {
                let op = Op::find(op).ok_or_else(|| self.lexer.error(format!("unknown op {op}")))?;
                NodeBody::Call(op.clone(), self.list("(", ")", Self::arg)?)
            }
        })
    }

    fn add(&mut self, name: &str, definition: NodeBody, val: Option<Val>, defines: Vec<Symbol>) -> Result<NodeId> {
        let stated = || val.clone().ok_or_else(|| Error::Invalid(format!("%{name} needs a type")));
        let id = match definition {
            NodeBody::Input => self.builder.input(name, stated()?),
            NodeBody::Weight { name: path, kind, values } => {
                self.builder.weight(name, Weight::new(path, kind, tensor(&stated()?, values)?))
            }
            NodeBody::GetItem(tuple, index) => self.builder.get_item(tuple, index)?,
            NodeBody::Call(op, args) if op.is_opaque() => self.builder.call_as(&op, args, stated()?, defines),
            NodeBody::Call(op, args) => {
                self.builder.offer_symbols(&defines);
                self.builder.call_op(&op, args)?
            }
            NodeBody::Delegate(mut delegate, operands) => {
                delegate.inputs = operands.iter().filter_map(|id| self.builder.node(*id).tensor().cloned()).collect();
                delegate.outputs = stated()?.tensors().to_vec();
                self.builder.call_delegate(delegate.into(), operands)
            }
        };
        val.map_or(Ok(()), |val| self.builder.refine(id, val))?;
        Ok(id)
    }

    fn origin(&mut self) -> Result<Option<Arc<Origin>>> {
        let mut origin = Origin::default();
        let mut modules = Vec::new();
        while let key @ ("source_fn" | "module" | "trace") = self.lexer.peek_word() {
            self.lexer.word()?;
            let count = |dim| Sizes::new().count(dim).map(|count| count as u32);
            match (key, self.list("(", ")", Self::arg)?.as_slice()) {
                ("source_fn", [Arg::Str(kind), Arg::Int(instance)]) => {
                    origin.source_fn = Some(SourceFn { kind: kind.clone(), instance: count(instance)? });
                }
                ("module", [Arg::Str(path), Arg::Str(class), Arg::Int(call)]) => {
                    modules.push(ModuleCall { path: path.clone(), class: class.clone(), call: count(call)? });
                }
                ("trace", [Arg::Str(trace)]) => origin.stack_trace = Some(trace.clone()),
                _ => return Err(self.lexer.error(format!("{key} is malformed"))),
            }
        }
        origin.module_stack = modules.into();
        Ok((origin != Origin::default()).then(|| Arc::new(origin)))
    }
}

fn tensor(val: &Val, values: Option<Arg>) -> Result<Tensor> {
    let typed = val.as_tensor().and_then(|tensor| Some((tensor.dtype, tensor.static_shape()?)));
    let (dtype, shape) = typed.ok_or_else(|| Error::Invalid("a weight is one tensor of fixed shape".into()))?;
    let Some(Arg::List(values)) = values else {
        return Tensor::new(dtype, Strided::contiguous(&shape), Storage::absent());
    };
    if values.len() != Strided::contiguous(&shape).numel() {
        return Err(Error::Invalid(format!("{} values do not fill the shape {shape:?}", values.len())));
    }
    Tensor::filled(dtype, &shape, |mut tensor| {
        for (index, value) in values.iter().enumerate() {
            match value {
                Arg::Int(dim) => tensor.set(index, Sizes::new().eval(dim)?),
                other => tensor.set(index, other.as_f64().ok_or_else(|| Error::Invalid("expected a number".into()))?),
            }
        }
        Ok(())
    })
}
