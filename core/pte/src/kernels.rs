//! The portable kernels of ExecuTorch's runtime that are called, and what each takes.
//!
//! They promote dtypes by rules of their own, and sum 16-bit floats in 16 bits. So each is given operands of the one
//! dtype in which PyTorch computes.

use depute_ir::ops::{Args, Kind};
use depute_ir::{Arg, DType, Op};
use hashbrown::HashMap;
use once_cell::sync::Lazy;

/// The dtype that a kernel's operands are brought to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Operands {
    /// It only moves elements.
    AsTheyAre,
    /// That of its first result, or f32 for 16-bit floats.
    OfResult,
    /// Their common one, likewise widened.
    Common,
    /// It takes them as truth values.
    Bools,
}

pub struct Kernel {
    /// Such as `aten::add.out`.
    pub name: String,
    pub operands: Operands,
}

/// A word is an op and its kernel, as in `add.Tensor=add.out`. A bare `abs` stands for `abs.default=abs.out`.
const KERNELS: [(Operands, &str); 4] = [
    (
        Operands::AsTheyAre,
        "_to_copy arange.start_step=arange.start_out as_strided.default=as_strided_copy.out cat constant_pad_nd
        diagonal.default=diagonal_copy.out embedding expand.default=expand_copy.out flip full gather
        index.Tensor=index.Tensor_out index_select nonzero permute.default=permute_copy.out scalar_tensor
        scatter.src=scatter.src_out select.int=select_copy.int_out slice.Tensor=slice_copy.Tensor_out slice_scatter
        unfold.default=unfold_copy.out view.default=view_copy.out index_put any.dim=any.out",
    ),
    (
        Operands::OfResult,
        "abs acos acosh asin asinh atan atan2 atanh bitwise_not ceil clamp clamp.Tensor=clamp.Tensor_out cos cosh elu
        erf exp expm1 floor gelu hardtanh leaky_relu log log10 log1p log2 maximum minimum neg reciprocal relu round
        rsqrt sigmoid sign sin sinh sqrt tan tanh trunc where.self=where.self_out
        add.Tensor=add.out add.Scalar=add.out sub.Tensor=sub.out sub.Scalar=sub.out
        mul.Tensor=mul.out mul.Scalar=mul.out
        div.Tensor=div.out div.Scalar=div.out div.Tensor_mode=div.out_mode div.Scalar_mode=div.out_mode
        fmod.Tensor=fmod.Tensor_out fmod.Scalar=fmod.Tensor_out remainder.Tensor=remainder.Tensor_out
        remainder.Scalar=remainder.Tensor_out remainder.Scalar_Tensor=remainder.Tensor_out
        pow.Tensor_Tensor=pow.Tensor_Tensor_out pow.Tensor_Scalar=pow.Tensor_Tensor_out pow.Scalar=pow.Tensor_Tensor_out
        bitwise_and.Tensor=bitwise_and.Tensor_out bitwise_and.Scalar=bitwise_and.Tensor_out
        bitwise_or.Tensor=bitwise_or.Tensor_out bitwise_or.Scalar=bitwise_or.Tensor_out
        bitwise_xor.Tensor=bitwise_xor.Tensor_out bitwise_xor.Scalar=bitwise_xor.Tensor_out
        bitwise_left_shift.Tensor=bitwise_left_shift.Tensor_out
        bitwise_left_shift.Tensor_Scalar=bitwise_left_shift.Tensor_out
        bitwise_left_shift.Scalar_Tensor=bitwise_left_shift.Tensor_out
        bitwise_right_shift.Tensor=bitwise_right_shift.Tensor_out
        bitwise_right_shift.Tensor_Scalar=bitwise_right_shift.Tensor_out
        bitwise_right_shift.Scalar_Tensor=bitwise_right_shift.Tensor_out
        _adaptive_avg_pool2d _log_softmax _softmax amax amin avg_pool2d bmm convolution cumsum grid_sampler_2d
        max_pool2d_with_indices mm native_layer_norm prod prod.dim_int=prod.int_out scatter_add
        sum.dim_IntList=sum.IntList_out topk.default=topk.values",
    ),
    (
        Operands::Common,
        "argmax argmin isinf isnan eq.Tensor=eq.Tensor_out eq.Scalar=eq.Tensor_out ne.Tensor=ne.Tensor_out
        ne.Scalar=ne.Tensor_out lt.Tensor=lt.Tensor_out lt.Scalar=lt.Tensor_out le.Tensor=le.Tensor_out
        le.Scalar=le.Tensor_out gt.Tensor=gt.Tensor_out gt.Scalar=gt.Tensor_out ge.Tensor=ge.Tensor_out
        ge.Scalar=ge.Tensor_out",
    ),
    (Operands::Bools, "logical_and logical_not logical_or logical_xor"),
];

static BY_OP: Lazy<HashMap<String, Kernel>> = Lazy::new(|| {
    let words = KERNELS.iter().flat_map(|(operands, words)| words.split_whitespace().map(|word| (*operands, word)));
    let entry = |(operands, word): (Operands, &str)| {
        let (op, name) = match word.split_once('=') {
            Some((op, kernel)) => (format!("aten.{op}"), format!("aten::{kernel}")),
            None => (format!("aten.{word}.default"), format!("aten::{word}.out")),
        };
        (op, Kernel { name, operands })
    };
    words.map(entry).collect()
});

pub fn of(op: &Op) -> Option<&'static Kernel> {
    BY_OP.get(op.name()).filter(|_| !op.is_opaque())
}

/// Whether a kernel's `out` variant has this parameter of the op. What makes a tensor leaves its type to `out`.
pub fn takes(op: &Op, parameter: &str) -> bool {
    let makes_tensor = op.schema().position("pin_memory").is_some();
    !makes_tensor || !["dtype", "layout", "device", "pin_memory"].contains(&parameter)
}

/// Whether a parameter is an operand that takes part in the op's arithmetic. It may be given as a number.
pub fn is_operand(op: &Op, name: &str, kind: &str) -> bool {
    let is_number = op.kind() == Kind::Pointwise && ["self", "other", "exponent"].contains(&name);
    is_number || kind.starts_with("Tensor") && !["condition", "index"].contains(&name)
}

/// Why the kernel cannot do this call, if it cannot.
pub fn objection(args: &Args<'_>) -> Option<&'static str> {
    let rank = |name| args.tensor(name).map_or(0, |tensor| tensor.rank());
    let is_empty = |name| args.tensor(name).is_ok_and(|tensor| tensor.numel() == 0);
    let is_float = |name| args.tensor(name).is_ok_and(|tensor| tensor.dtype.is_float());
    let first = args.values().first().and_then(Arg::as_operand).and_then(|id| args.type_of(id).ok());
    match args.op().family() {
        "aten.convolution" if rank("input") > 4 => Some("it has no convolution in three dims"),
        "aten._softmax" | "aten._log_softmax" if args.flag("half_to_float").is_ok_and(|widens| widens) => {
            Some("it widens")
        }
        "aten.native_layer_norm" if is_empty("input") || !is_float("input") => Some("it takes some floats"),
        "aten.embedding" if rank("weight") != 2 => Some("it takes a matrix"),
        "aten.any" if first.is_some_and(|tensor| tensor.dtype != DType::Bool) => Some("it takes bools"),
        _ => None,
    }
}
