use std::ffi::c_char;

use super::{DeputeTensor, DeputeTensorType};

/// Stands where there is no node. Nodes are numbered from zero, in an order in which they can run.
pub const DEPUTE_NO_NODE: u32 = 0xffff_ffff;

/// What a node does.
#[repr(C)]
pub enum DeputeNodeKind {
    /// A value that the caller passes.
    Input = 1,
    /// A weight.
    Constant = 2,
    /// A weight that the model writes to. A region gets it as an input.
    State = 3,
    /// An op.
    Call = 4,
    /// One result of its operand, which has several.
    GetItem = 5,
    /// A region that has been compiled.
    Delegate = 6,
}

/// A node of a graph. A string that does not apply is empty.
#[repr(C)]
pub struct DeputeNode {
    /// Unique within its graph.
    pub name: *const c_char,
    /// What it does.
    pub kind: DeputeNodeKind,
    /// Such as `aten.linear.default`.
    pub op: *const c_char,
    /// The class or function in the model that it is part of, such as `torch.nn.Linear`.
    pub source_fn: *const c_char,
    /// Which of the model's calls of that `source_fn` this is.
    pub source_fn_instance: u32,
    /// The path of its innermost module, such as `layers.0.mlp`.
    pub module: *const c_char,
    /// The nodes whose values it reads, in order and with repeats.
    pub operands: *const u32,
    /// How many there are.
    pub operand_count: usize,
    /// The types of its results. If it gives a tuple, they are read through getitems.
    pub results: *const DeputeTensorType,
    /// How many there are.
    pub result_count: usize,
    /// For a getitem, which result it takes.
    pub item: usize,
}

/// Which field of a `DeputeArgument` holds its value.
#[repr(C)]
pub enum DeputeArgumentKind {
    /// Python's `None`.
    None = 1,
    /// `integer`, which is 0 or 1.
    Bool = 2,
    /// `integer`.
    Int = 3,
    /// `number`.
    Float = 4,
    /// `text`.
    String = 5,
    /// `integer`, which is a `DeputeDtype`.
    Dtype = 6,
    /// `node`.
    Node = 7,
    /// `items`.
    List = 8,
    /// An integer that is known only at run time. `text` has its formula.
    Size = 9,
    /// The body of a control-flow op, or anything else that has no C form.
    Other = 10,
}

/// An argument of a call.
#[repr(C)]
#[allow(missing_docs, reason = "the kind's variants describe them")]
pub struct DeputeArgument {
    pub kind: DeputeArgumentKind,
    pub integer: i64,
    /// It is also set for a bool and an int.
    pub number: f64,
    pub text: *const c_char,
    pub node: u32,
    pub items: *const DeputeArgument,
    pub item_count: usize,
}

/// Which elements share a scale and a zero point.
#[repr(C)]
pub enum DeputeGranularity {
    /// All of them.
    Tensor = 1,
    /// Those with one position along `axis`.
    Channel = 2,
    /// Each row along the last dim.
    Token = 3,
    /// Each run of `group_size` elements along the last dim.
    Group = 4,
    /// A kind from a later release.
    Other = 5,
}

/// How integers stand for floats: `x = (q - zero_point) * scale`.
#[repr(C)]
pub struct DeputeScheme {
    /// The `DeputeDtype` that holds the integers. Four bits take a whole byte, and show only in the range.
    pub dtype: u32,
    /// The least integer that occurs.
    pub min: i64,
    /// The greatest.
    pub max: i64,
    /// Which elements share a scale and a zero point.
    pub granularity: DeputeGranularity,
    /// For channels.
    pub axis: usize,
    /// For groups.
    pub group_size: usize,
    /// As f64. Null if they are computed in each call.
    pub scales: *const DeputeTensor,
    /// As f64. Null if they are computed in each call, or are zeros.
    pub zero_points: *const DeputeTensor,
    /// The node that computes the scales, if they are not known.
    pub scales_node: u32,
    /// The node that computes the zero points, unless they are known or are zeros.
    pub zero_points_node: u32,
}

/// A tensor that a quantized op reads.
#[repr(C)]
pub struct DeputeOperand {
    /// The integers if there is a scheme, and otherwise the tensor as the op takes it.
    pub node: u32,
    /// Null if it is not quantized.
    pub scheme: *const DeputeScheme,
}

/// An op that can be computed from integers: `quantize(activation(op(operands) + bias + residual))`.
#[repr(C)]
pub struct DeputeQuantizedOp {
    /// The float op. Its arguments hold the strides, dims and so on.
    pub op: u32,
    /// Its tensors in order, without the bias.
    pub operands: *const DeputeOperand,
    /// How many there are.
    pub operand_count: usize,
    /// Or null.
    pub bias: *const DeputeOperand,
    /// Or null.
    pub residual: *const DeputeOperand,
    /// The activation's node, if there is one.
    pub activation: u32,
    /// Null if the result stays a float.
    pub output: *const DeputeScheme,
    /// The node that gives the result.
    pub result: u32,
    /// The calls that it stands for. Claim them all.
    pub nodes: *const u32,
    /// How many there are.
    pub node_count: usize,
}
