//! The types in an artifact's sections. They are frozen, except that an enum may gain variants at its end. Anything
//! else that is new goes in a section of its own.
//!
//! They are flat, because the decoder has no limit on depth. A `u32` is a position in one of the program's tables.

use serde::{Deserialize, Serialize};

/// A position in [`Program::strings`].
pub type Text = u32;

#[derive(Default, Serialize, Deserialize)]
pub struct Program {
    pub strings: Vec<String>,
    /// Name, least value and greatest value.
    pub symbols: Vec<(Text, i64, i64)>,
    /// Path, class and call of each frame.
    pub module_stacks: Vec<Vec<(Text, Text, u32)>>,
    pub origins: Vec<Origin>,
    /// A body comes before the graph that uses it, so the last is the program's own.
    pub graphs: Vec<Graph>,
    pub interface: Interface,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Interface {
    pub guards: Vec<(Dim, Text)>,
    pub inputs: Vec<Slot>,
    pub outputs: Vec<Slot>,
    pub input_tree: Option<Text>,
    pub output_tree: Option<Text>,
    pub argument_names: Vec<Text>,
    pub gradients: Vec<(u32, Text)>,
    pub rank: Option<u32>,
}

#[derive(Serialize, Deserialize)]
pub enum Slot {
    Tensor,
    Number,
    Fixed(Text, Vec<Arg>),
    Complex,
}

#[derive(Serialize, Deserialize)]
pub struct Origin {
    pub source_fn: Option<(Text, u32)>,
    pub module_stack: u32,
    pub stack_trace: Option<Text>,
}

#[derive(Serialize, Deserialize)]
pub struct Graph {
    pub nodes: Vec<Node>,
    pub outputs: Vec<u32>,
    /// Target and value.
    pub write_backs: Vec<(u32, u32)>,
}

#[derive(Serialize, Deserialize)]
pub struct Node {
    pub name: Text,
    pub kind: Kind,
    pub val: Val,
    pub origin: Option<u32>,
}

#[derive(Serialize, Deserialize)]
pub enum Kind {
    Input,
    /// State is a weight that has a write-back.
    Weight(Weight),
    Call {
        op: Op,
        args: Vec<Arg>,
        defines: Vec<u32>,
    },
    GetItem {
        tuple: u32,
        index: u32,
    },
    CallDelegate {
        delegate: Box<Delegate>,
        operands: Vec<u32>,
    },
}

#[derive(Serialize, Deserialize)]
pub enum Op {
    Known(Text),
    Opaque { name: Text, parameters: Vec<Text>, why: Option<Text> },
}

#[derive(Serialize, Deserialize)]
pub struct Weight {
    pub name: Text,
    pub kind: WeightKind,
    /// `None` for a weight that was saved without values.
    pub segment: Option<u32>,
    pub strides: Vec<u64>,
    pub offset: u64,
}

#[derive(Serialize, Deserialize)]
pub enum WeightKind {
    Parameter,
    Buffer,
    TransientBuffer,
    Constant,
}

#[derive(Serialize, Deserialize)]
pub struct Delegate {
    pub name: Text,
    pub backend: Text,
    pub inputs: Vec<TensorType>,
    pub symbols: Vec<u32>,
    /// Name and value.
    pub options: Vec<(Text, Text)>,
    pub blob: Vec<u8>,
    pub constants: Vec<u32>,
    /// Input and output.
    pub overwrites: Vec<(u32, u32)>,
    /// Name, target and origin.
    pub ops: Vec<(Text, Text, Option<u32>)>,
    pub flops: u64,
}

/// Arguments in prefix order: a list is followed by its items.
#[derive(Serialize, Deserialize)]
pub enum Arg {
    None,
    Bool(bool),
    Int(Dim),
    Float(f64),
    Str(Text),
    DType(Text),
    Value(u32),
    Number(u32),
    List(u32),
    Graph(u32),
}

#[derive(Serialize, Deserialize)]
pub enum Val {
    Tensor(TensorType),
    Tuple(Vec<TensorType>),
    Size(Dim),
}

#[derive(Serialize, Deserialize)]
pub struct TensorType {
    pub dtype: Text,
    pub shape: Vec<Dim>,
    pub requires_grad: bool,
}

#[derive(Serialize, Deserialize)]
pub enum Dim {
    Const(i64),
    /// As the text form writes it.
    Expression(Text),
}

/// The names of an op's parameters when the artifact was written, in the order of its calls' arguments.
#[derive(Serialize, Deserialize)]
pub struct Signature {
    pub op: String,
    pub parameters: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub struct BlobVersion {
    pub delegate: Text,
    pub version: u32,
}

#[derive(Serialize, Deserialize)]
pub struct DelegateBuffers {
    pub delegate: Text,
    pub names: Vec<Text>,
}

#[derive(Serialize, Deserialize)]
pub struct Method {
    pub name: String,
    /// The sections of its program, which refer to the file's segments. The first method's are the file's own.
    pub sections: Vec<u8>,
}
