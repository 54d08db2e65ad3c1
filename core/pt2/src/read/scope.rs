//! The reader's state, and the conversion of arguments.

use std::rc::Rc;

use depute_ir::{Arg, Builder, DType, Functionalizer, NodeId, args};
use hashbrown::HashMap;

use super::number::Number;
use super::provenance::Provenance;
use super::subclasses::Subclass;
use super::symbols::{Symbols, dtype};
use crate::Result;
use crate::error::{damaged, unsupported};
use crate::schema::{self, Argument, MEMORY_FORMATS, STRIDED, TensorMeta};

pub(super) struct Reader<'a> {
    /// The graph being built. A control-flow body swaps in its own.
    pub graph: Functionalizer,
    pub symbols: Symbols<'a>,
    pub provenance: Provenance,
    /// The autocast blocks that are open and enabled, one for each device.
    pub autocasts: Vec<super::autocast::Autocast>,
    /// Whether recorded dtypes have turned out wrong, as a strict export's are under autocast.
    pub dtypes_are_stale: bool,
    /// Whether recorded shapes have turned out wrong, as older releases' are from an LSTM's final states on.
    pub shapes_are_stale: bool,
    pub scopes_opened: usize,
    /// The levels of `vmap` that are open, the innermost last.
    pub vmaps: Vec<depute_ir::Vectorizer>,
}

/// The names of one of the archive's graphs.
pub(super) struct Scope<'g> {
    pub json: &'g schema::Graph,
    pub id: usize,
    bindings: HashMap<&'g str, Binding>,
    /// The first name of each variable.
    names: HashMap<NodeId, &'g str>,
}

/// What a name in the archive stands for.
#[derive(Clone)]
pub(super) enum Binding {
    /// A variable of the functionalizer.
    Tensor(NodeId),
    /// A number that follows from sizes alone.
    Exact(Number),
    /// A weight that wraps other tensors.
    Subclass(Rc<Subclass>),
    /// Any other argument: a literal, or a number that is computed at run time.
    Other(Arg),
}

impl<'g> Scope<'g> {
    pub fn new(json: &'g schema::Graph, id: usize) -> Self {
        Scope { json, id, bindings: HashMap::with_capacity(json.tensor_values.len()), names: HashMap::new() }
    }

    pub fn bind(&mut self, name: &'g str, binding: Binding) {
        if let Binding::Tensor(variable) = binding {
            self.names.entry(variable).or_insert(name);
        }
        self.bindings.insert(name, binding);
    }

    pub fn get(&self, name: &str) -> Result<&Binding> {
        self.bindings.get(name).ok_or_else(|| unsupported!("`{name}` is used, but no node that can be read gives it"))
    }

    pub fn tensor(&self, name: &str) -> Result<NodeId> {
        match self.get(name)? {
            Binding::Tensor(id) => Ok(*id),
            Binding::Subclass(subclass) => Err(subclass.used_whole()),
            _ => Err(damaged!("`{name}` is not a tensor")),
        }
    }

    /// The subclass that an argument names, if it names one.
    pub fn subclass(&self, argument: &Argument) -> Option<&Subclass> {
        if let Binding::Subclass(subclass) = self.bindings.get(argument.name()?)? { Some(subclass) } else { None }
    }

    /// What is recorded of a variable, if this graph names it.
    pub fn meta_of(&self, variable: NodeId) -> Option<&'g TensorMeta> {
        self.json.tensor_values.get(*self.names.get(&variable)?)
    }

    pub fn is_complex(&self, name: &str) -> bool {
        self.json.tensor_values.get(name).is_some_and(TensorMeta::is_complex)
    }

    pub fn meta(&self, name: &str) -> Result<&'g TensorMeta> {
        self.json.tensor_values.get(name).ok_or_else(|| damaged!("`{name}` has no recorded type"))
    }
}

impl From<Arg> for Binding {
    fn from(arg: Arg) -> Binding {
        match arg {
            Arg::Value(id) => Binding::Tensor(id),
            Arg::Int(dim) => Binding::Exact(Number::Int(dim)),
            other => Binding::Other(other),
        }
    }
}

impl<'a> Reader<'a> {
    pub fn new(builder: Builder, symbols: Symbols<'a>, provenance: Provenance) -> Self {
        Reader {
            graph: Functionalizer::new(builder),
            symbols,
            provenance,
            autocasts: Vec::new(),
            dtypes_are_stale: false,
            shapes_are_stale: false,
            scopes_opened: 0,
            vmaps: Vec::new(),
        }
    }

    pub fn open_scope<'g>(&mut self, json: &'g schema::Graph) -> Scope<'g> {
        self.scopes_opened += 1;
        Scope::new(json, self.scopes_opened)
    }

    pub fn arg(&mut self, scope: &Scope<'_>, argument: &Argument) -> Result<Arg> {
        use Argument::*;
        if let Some(name) = argument.name() {
            return self.binding_as_arg(scope.get(name)?);
        }
        let tensors =
            |list: &[schema::Named]| list.iter().map(|named| scope.tensor(&named.name)).collect::<Result<Vec<_>>>();
        let floats = |list: &[schema::Float]| list.iter().map(schema::Float::value).collect::<Vec<_>>();
        Ok(match argument {
            AsNone(_) => Arg::None,
            AsTensors(list) => tensors(list)?.into(),
            AsNestedTensors(lists) => lists.iter().map(|list| tensors(list)).collect::<Result<Vec<_>>>()?.into(),
            AsOptionalTensor(inner) | AsSymInt(inner) | AsSymBool(inner) | AsSymFloat(inner) => {
                self.arg(scope, inner)?
            }
            AsOptionalTensors(list) | AsSymInts(list) | AsSymBools(list) | AsSymFloats(list) => {
                Arg::List(list.iter().map(|item| self.arg(scope, item)).collect::<Result<_>>()?)
            }
            AsInt(value) => (*value).into(),
            AsInts(values) => values.clone().into(),
            AsIntLists(lists) => lists.clone().into(),
            AsFloat(value) => value.value().into(),
            AsFloats(values) => floats(values).into(),
            AsFloatLists(lists) => lists.iter().map(|list| floats(list)).collect::<Vec<_>>().into(),
            AsBool(value) => (*value).into(),
            AsBools(values) => values.clone().into(),
            AsString(text) | AsOperator(text) => text.as_str().into(),
            AsStrings(texts) => texts.iter().map(String::as_str).collect::<Vec<_>>().into(),
            AsScalarType(code) => dtype(*code)?.into(),
            AsMemoryFormat(code) => {
                MEMORY_FORMATS.iter().find(|(known, _)| known == code).map(|(_, name)| *name).into()
            }
            AsLayout(STRIDED) => "strided".into(),
            AsDevice(device) => device.kind.as_str().into(),
            AsLayout(_) => return Err(unsupported!("sparse and other special layouts are not supported")),
            AsComplex(_) => return Err(unsupported!("a complex Python number is supported only as an op's argument")),
            AsGraph(_) => return Err(unsupported!("this higher-order op is not supported")),
            _ => return Err(unsupported!("an argument is an object or a dictionary, which is not supported")),
        })
    }

    pub fn binding_as_arg(&mut self, binding: &Binding) -> Result<Arg> {
        Ok(match binding {
            Binding::Tensor(id) => Arg::Value(*id),
            Binding::Subclass(subclass) => return Err(subclass.used_whole()),
            Binding::Other(arg) => arg.clone(),
            Binding::Exact(Number::Int(dim)) => dim.into(),
            Binding::Exact(Number::Bool(dim)) => match dim.as_const() {
                Some(value) => Arg::Bool(value != 0),
                None => Arg::Number(self.scalar(dim.into(), DType::Bool)?),
            },
            Binding::Exact(float) => {
                let (numerator, denominator) = float.fraction();
                if let (Some(numerator), Some(denominator)) = (numerator.as_const(), denominator.as_const()) {
                    return Ok(Arg::Float(numerator as f64 / denominator as f64));
                }
                let numerator = self.scalar(numerator.into(), DType::F64)?;
                Arg::Number(self.graph.builder().call("aten.div.Tensor", args![numerator, denominator])?)
            }
        })
    }

    /// A tensor as it is, and a number as a 0-dim tensor, of `float` if it is one.
    pub fn as_tensor(&mut self, arg: Arg, float: DType) -> Result<NodeId> {
        let dtype = match &arg {
            Arg::Value(id) => return Ok(*id),
            Arg::Number(id) => self.dtype_of(*id)?,
            Arg::Bool(_) => DType::Bool,
            Arg::Int(_) => DType::I64,
            Arg::Float(_) => float,
            _ => return Err(unsupported!("expected a tensor or a number")),
        };
        self.scalar(arg, if dtype.is_float() { float } else { dtype })
    }

    pub fn dtype_of(&self, id: NodeId) -> Result<DType> {
        self.graph.node(id).tensor().map(|tensor| tensor.dtype).ok_or_else(|| damaged!("expected a tensor"))
    }

    fn scalar(&mut self, value: Arg, dtype: DType) -> Result<NodeId> {
        Ok(self.graph.builder().call("aten.scalar_tensor", args![value, dtype])?)
    }
}
