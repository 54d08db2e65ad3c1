use depute_ir::{Arg, NodeId};

use super::graph::GraphWriter;
use crate::Result;
use crate::error::unsupported;
use crate::schema::Argument::{self, *};
use crate::schema::{DTYPES, Device, Float, MEMORY_FORMATS, STRIDED, SymValue};

fn float(value: f64) -> Float {
    match value {
        f64::INFINITY => Float::Named("Infinity".into()),
        f64::NEG_INFINITY => Float::Named("-Infinity".into()),
        _ if value.is_nan() => Float::Named("NaN".into()),
        _ => Float::Finite(value),
    }
}

impl GraphWriter<'_> {
    /// `kind` is the parameter's type in its schema, which tells what a string or an empty list stands for.
    pub fn argument(&mut self, arg: &Arg, kind: &str) -> Result<Argument> {
        let unknown = || unsupported!("the argument {arg:?} cannot be written");
        Ok(match arg {
            Arg::None => AsNone(true),
            Arg::Bool(value) => AsBool(*value),
            Arg::Int(dim) => self.size(dim)?,
            Arg::Float(value) => AsFloat(float(*value)),
            Arg::Str(_) if kind.starts_with("Layout") => AsLayout(STRIDED),
            Arg::Str(_) if kind.starts_with("Device") => AsDevice(Device { kind: "cpu".into(), index: None }),
            Arg::Str(name) if kind.starts_with("MemoryFormat") => {
                AsMemoryFormat(MEMORY_FORMATS.iter().find(|(_, known)| *known == &**name).ok_or_else(unknown)?.0)
            }
            Arg::Str(text) => AsString(text.to_string()),
            Arg::DType(dtype) => AsScalarType(DTYPES.iter().find(|(_, known)| known == dtype).ok_or_else(unknown)?.0),
            Arg::Value(id) => AsTensor(self.named(*id)?),
            Arg::Number(id) => self.number(*id)?,
            Arg::List(items) => {
                let items = items.iter().map(|item| self.argument(item, "")).collect::<Result<Vec<_>>>()?;
                list(items, kind).ok_or_else(unknown)?
            }
            _ => return Err(unknown()),
        })
    }

    /// Takes the Python number out of a 0-dim tensor.
    fn number(&mut self, tensor: NodeId) -> Result<Argument> {
        let name = self.fresh_name("item");
        let is_float = self.graph.node(tensor).tensor().is_some_and(|tensor| tensor.dtype.is_float());
        let unbacked = self.symbols.fresh_number();
        let reference = Box::new(AsName(name.clone()));
        let (values, expr_str, number) = match is_float {
            true => {
                (&mut self.json.sym_float_values, format!("Symbol('zuf{unbacked}', real=True)"), AsSymFloat(reference))
            }
            false => (
                &mut self.json.sym_bool_values,
                format!("Equality(Symbol('u{unbacked}', integer=True), Integer(1))"),
                AsSymBool(reference),
            ),
        };
        values.insert(name.clone(), SymValue::AsExpr { expr_str, hint: None });
        let inputs = super::sizes::positional([("self", AsTensor(self.named(tensor)?))]);
        self.push(name, "torch.ops.aten._local_scalar_dense.default", inputs, vec![number.clone()]);
        Ok(number)
    }
}

fn list(items: Vec<Argument>, kind: &str) -> Option<Argument> {
    macro_rules! all {
        ($($pattern:pat => $value:expr),+) => {
            items.iter().map(|item| match item { $($pattern => Some($value),)+ _ => None }).collect::<Option<Vec<_>>>()
        };
    }
    let tensors = || all!(AsTensor(named) => named.clone()).map(AsTensors);
    let optional_tensors = || all!(same @ (AsTensor(_) | AsNone(_)) => same.clone()).map(AsOptionalTensors);
    if kind.starts_with("Tensor") {
        return tensors().or_else(optional_tensors);
    }
    let numbers = all!(AsInt(value) => *value).map(AsInts).or_else(|| all!(AsBool(value) => *value).map(AsBools));
    numbers
        .or_else(|| all!(AsFloat(value) => value.clone(), AsInt(value) => float(*value as f64)).map(AsFloats))
        .or_else(|| all!(AsSymInt(inner) => (**inner).clone(), same @ AsInt(_) => same.clone()).map(AsSymInts))
        .or_else(|| all!(AsString(text) => text.clone()).map(AsStrings))
        .or_else(tensors)
        .or_else(optional_tensors)
}
