//! The JSON in an archive, as `torch/_export/serde/schema.py` lays it out (schema 8).

use std::collections::BTreeMap;

use depute_ir::DType;
use serde::{Deserialize, Serialize};

pub(crate) const SCHEMA_MAJOR: u32 = 8;
pub(crate) const STRIDED: u32 = 7;

pub(crate) const DTYPES: [(u32, DType); 13] = [
    (1, DType::U8),
    (2, DType::I8),
    (3, DType::I16),
    (4, DType::I32),
    (5, DType::I64),
    (6, DType::F16),
    (7, DType::F32),
    (8, DType::F64),
    (12, DType::Bool),
    (13, DType::BF16),
    (28, DType::U16),
    (34, DType::U32),
    (35, DType::U64),
];

/// Each complex dtype, with that of its parts.
pub(crate) const COMPLEX_DTYPES: [(u32, DType); 3] = [(9, DType::F16), (10, DType::F32), (11, DType::F64)];

pub(crate) const MEMORY_FORMATS: [(u32, &str); 4] =
    [(1, "contiguous_format"), (2, "channels_last"), (3, "channels_last_3d"), (4, "preserve_format")];

#[derive(Serialize, Deserialize)]
pub(crate) struct ExportedProgram {
    pub graph_module: GraphModule,
    pub opset_version: BTreeMap<String, u32>,
    pub range_constraints: BTreeMap<String, RangeConstraint>,
    pub schema_version: SchemaVersion,
    #[serde(default)]
    pub verifiers: Vec<String>,
    #[serde(default)]
    pub torch_version: String,
    #[serde(default)]
    pub guards_code: Vec<String>,
}

/// The part of a program that can be read whatever its version.
#[derive(Deserialize)]
pub(crate) struct Versions {
    pub schema_version: SchemaVersion,
    #[serde(default)]
    pub torch_version: String,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct SchemaVersion {
    pub major: u32,
    pub minor: u32,
}

/// Floats, because the bounds of a float symbol are, and those of an integer can lie outside i64.
#[derive(Serialize, Deserialize)]
pub(crate) struct RangeConstraint {
    pub min_val: Option<serde_json::Number>,
    pub max_val: Option<serde_json::Number>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct GraphModule {
    pub graph: Graph,
    pub signature: Signature,
    pub module_call_graph: Vec<ModuleCallEntry>,
    #[serde(default)]
    pub metadata: Metadata,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Graph {
    pub inputs: Vec<Argument>,
    pub outputs: Vec<Argument>,
    pub nodes: Vec<Node>,
    pub tensor_values: BTreeMap<String, TensorMeta>,
    pub sym_int_values: BTreeMap<String, SymValue>,
    pub sym_bool_values: BTreeMap<String, SymValue>,
    #[serde(default)]
    pub sym_float_values: BTreeMap<String, SymValue>,
    #[serde(default)]
    pub is_single_tensor_return: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Node {
    pub target: String,
    pub inputs: Vec<NamedArgument>,
    pub outputs: Vec<Argument>,
    pub metadata: Metadata,
    #[serde(default)]
    pub is_hop_single_tensor_return: Option<bool>,
    #[serde(default)]
    pub name: Option<String>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Metadata {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stack_trace: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub nn_module_stack: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub source_fn_stack: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub torch_fn: Option<String>,
    /// JSON, which PyTorch loads as `meta["custom"]`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub custom: Option<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct NamedArgument {
    pub name: String,
    pub arg: Argument,
    #[serde(default)]
    pub kind: Option<u8>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Named {
    pub name: String,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[allow(clippy::enum_variant_names, reason = "PyTorch's own names")]
pub(crate) enum Argument {
    AsNone(bool),
    AsTensor(Named),
    AsTensors(Vec<Named>),
    AsNestedTensors(Vec<Vec<Named>>),
    AsOptionalTensor(Box<Argument>),
    AsOptionalTensors(Vec<Argument>),
    AsInt(i64),
    AsInts(Vec<i64>),
    AsIntLists(Vec<Vec<i64>>),
    AsFloat(Float),
    AsFloats(Vec<Float>),
    AsFloatLists(Vec<Vec<Float>>),
    AsBool(bool),
    AsBools(Vec<bool>),
    AsString(String),
    AsStrings(Vec<String>),
    /// Only inside the symbolic arguments below, which hold this or a literal.
    AsName(String),
    AsSymInt(Box<Argument>),
    AsSymInts(Vec<Argument>),
    AsSymBool(Box<Argument>),
    AsSymBools(Vec<Argument>),
    AsSymFloat(Box<Argument>),
    AsSymFloats(Vec<Argument>),
    AsScalarType(u32),
    AsMemoryFormat(u32),
    AsLayout(u32),
    AsDevice(Device),
    AsGraph(Box<GraphArgument>),
    AsOperator(String),
    AsCustomObj(serde_json::Value),
    AsComplex(Complex),
    AsStringToArgument(serde_json::Value),
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Complex {
    pub real: Float,
    pub imag: Float,
}

impl TensorMeta {
    pub fn is_complex(&self) -> bool {
        COMPLEX_DTYPES.iter().any(|(code, _)| *code == self.dtype)
    }
}

/// JSON has no infinities and no NaN, so those are strings.
#[derive(Clone, Serialize, Deserialize)]
#[serde(untagged)]
pub(crate) enum Float {
    Finite(f64),
    Named(String),
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct GraphArgument {
    pub name: String,
    pub graph: Graph,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Device {
    #[serde(rename = "type")]
    pub kind: String,
    pub index: Option<u32>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct TensorMeta {
    pub dtype: u32,
    pub sizes: Vec<SymValue>,
    pub requires_grad: bool,
    pub device: Device,
    pub strides: Vec<SymValue>,
    pub storage_offset: SymValue,
    pub layout: u32,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[allow(clippy::enum_variant_names, reason = "PyTorch's own names")]
pub(crate) enum SymValue {
    AsInt(i64),
    AsBool(bool),
    AsFloat(Float),
    AsExpr { expr_str: String, hint: Option<Box<SymValue>> },
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Signature {
    pub input_specs: Vec<InputSpec>,
    pub output_specs: Vec<OutputSpec>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum InputSpec {
    UserInput { arg: Argument },
    ConstantInput { name: String, value: Argument },
    Parameter { arg: Named, parameter_name: String },
    Buffer { arg: Named, buffer_name: String, persistent: bool },
    TensorConstant { arg: Named, tensor_constant_name: String },
    CustomObj { custom_obj_name: String },
    Token { arg: Named },
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum OutputSpec {
    UserOutput { arg: Argument },
    LossOutput { arg: Named },
    GradientToParameter { arg: Named, parameter_name: String },
    GradientToUserInput { arg: Named, user_input_name: String },
    BufferMutation { arg: Named, buffer_name: String },
    ParameterMutation { arg: Named, parameter_name: String },
    UserInputMutation { arg: Named, user_input_name: String },
    Token { arg: Named },
}

#[derive(Serialize, Deserialize)]
pub(crate) struct ModuleCallEntry {
    pub fqn: String,
    pub signature: Option<ModuleCallSignature>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct ModuleCallSignature {
    pub inputs: Vec<Argument>,
    pub outputs: Vec<Argument>,
    pub in_spec: String,
    pub out_spec: String,
    #[serde(default)]
    pub forward_arg_names: Option<Vec<String>>,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct PayloadConfig {
    pub config: BTreeMap<String, Payload>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Payload {
    pub path_name: String,
    pub is_param: bool,
    pub use_pickle: bool,
    pub tensor_meta: Option<TensorMeta>,
}

impl Float {
    pub fn value(&self) -> f64 {
        match self {
            Float::Finite(value) => *value,
            Float::Named(name) => name.parse().unwrap_or(f64::NAN),
        }
    }
}

impl Argument {
    /// The name of the value that this argument refers to, if it refers to one.
    pub fn name(&self) -> Option<&str> {
        match self {
            Argument::AsTensor(Named { name }) | Argument::AsName(name) => Some(name),
            Argument::AsOptionalTensor(inner)
            | Argument::AsSymInt(inner)
            | Argument::AsSymBool(inner)
            | Argument::AsSymFloat(inner) => inner.name(),
            _ => None,
        }
    }

    /// The [`name`](Self::name) of each item of a list, or else of the argument itself.
    pub fn names(&self) -> Vec<Option<&str>> {
        match self {
            Argument::AsTensors(list) => list.iter().map(|named| Some(&*named.name)).collect(),
            Argument::AsOptionalTensors(list) | Argument::AsSymInts(list) => list.iter().map(Argument::name).collect(),
            single => vec![single.name()],
        }
    }
}

impl Node {
    /// The name of each result, with lists flattened; `None` for a result that is no value.
    pub fn result_names(&self) -> Vec<Option<&str>> {
        self.outputs.iter().flat_map(Argument::names).collect()
    }
}
