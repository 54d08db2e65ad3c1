//! The ops that mean something of their own for complex numbers, and the list of those that do not.

use super::functions::{Complex, function};
use super::lift::lift;
use super::{ComplexCall, Value};
use crate::ops::term::Term;
use crate::{Arg, args};

/// Composite ops whose expansion for real numbers holds for complex ones too, as that of every view does.
const ALIKE: &str = "_unsafe_view addbmm addcdiv addcmul addmm addmv addr alias_copy baddbmm bilinear block_diag \
    chain_matmul clone column_stack concat concatenate constant_pad_nd conv1d conv2d conv3d conv_transpose1d \
    conv_transpose2d conv_transpose3d copy cross diag diag_embed diagflat diagonal_copy diff divide dot dstack einsum \
    embedding empty empty_like empty_permuted empty_strided expand_copy eye fft_fftshift fft_ifftshift fill flip \
    fliplr flipud full full_like ger hstack index_add index_copy index_fill inner kron lerp lift_fresh_copy \
    linalg_cross linalg_matmul linalg_multi_dot linear masked_fill matmul mean multiply mv narrow_copy negative \
    new_empty new_full new_ones new_zeros not_equal ones ones_like outer pad permute_copy pixel_shuffle \
    pixel_unshuffle reflection_pad1d reflection_pad2d reflection_pad3d repeat replication_pad1d replication_pad2d \
    replication_pad3d roll rot90 row_stack rsub scatter select_copy select_scatter slice_copy split_copy \
    split_with_sizes_copy squeeze_copy stack subtract sum t_copy take take_along_dim tensordot tile trace \
    transpose_copy tril triu true_divide unbind_copy unfold_copy unsqueeze_copy view_copy vstack where zero zeros \
    zeros_like";

/// Ops that see only the magnitudes of their operands.
const OF_MAGNITUDES: &str = "all any count_nonzero frobenius_norm linalg_vector_norm logical_and logical_not \
    logical_or logical_xor nonzero norm";

fn is_listed(list: &str, name: &str) -> bool {
    list.split_whitespace().any(|listed| listed == name)
}

pub(super) fn apply(call: ComplexCall<'_>) -> Vec<Value<'_>> {
    if let Some(value) = own_meaning(call) {
        return vec![value];
    }
    let op = call.c.op();
    let conjugates_first = matches!(call.name(), "vdot" | "linalg_vecdot" | "mH" | "adjoint" | "matrix_H");
    let is_alike = !op.is_composite() || op.schema().returns_view() || is_listed(ALIKE, call.name());
    let counts_in_memory = call.name().starts_with("as_strided");
    if op.is_opaque() || counts_in_memory || !is_alike && !conjugates_first {
        return call.refuse();
    }
    lift(call, conjugates_first)
}

fn own_meaning(call: ComplexCall<'_>) -> Option<Value<'_>> {
    let c = call.c;
    let parts = || call.input().to(call.result.dtype).parts();
    Some(match call.name() {
        "view_as_real" | "view_as_real_copy" => Value::Real(c.input()),
        "view_as_complex" | "view_as_complex_copy" => Value::Pairs(c.input()),
        "view" if c.has("dtype") => reinterpreted(call),
        "real" => Value::Real(call.input().real()),
        "imag" => Value::Real(call.input().imag()),
        "conj" | "_conj" | "conj_physical" | "_conj_physical" | "_conj_copy" => call.input().conjugate(),
        "_neg_view" => Value::Pairs(-c.input()),
        "complex" => Value::Parts(Complex { re: c.tensor("real"), im: c.tensor("imag") }),
        "polar" => {
            let along = |function| c.tensor("abs") * c.tensor("angle").apply(function, args![]);
            Value::Parts(Complex { re: along("cos"), im: along("sin") })
        }
        "angle" => Value::Real(parts().angle()),
        "absolute" => Value::Real(parts().abs()),
        "isreal" => Value::Real(call.input().imag().eq(0)),
        "isfinite" => Value::Real(c.input().apply("isfinite", args![]).apply("all.dim", args![-1])),
        // The indices never reach the last dim.
        "index" | "_unsafe_index" => Value::Pairs(c.forward("index.Tensor", Vec::new())[0]),
        "var" => Value::Real(variance(call)),
        "std" => Value::Real(variance(call).sqrt()),
        "linalg_norm" | "linalg_matrix_norm" if is_norm_of_elements(call) => of_magnitudes(call),
        name if is_listed(OF_MAGNITUDES, name) => of_magnitudes(call),
        name => Value::Parts(function(name).filter(|_| c.op().is_composite())?(parts())),
    })
}

/// `view(dtype)`, by way of the parts in one row.
fn reinterpreted(call: ComplexCall<'_>) -> Value<'_> {
    let source = call.c.input();
    let rank = source.rank();
    let row = if call.input().is_complex() { source.flatten(rank.saturating_sub(2), rank) } else { source };
    let row = row.apply("view.dtype", args![call.result.dtype]);
    match call.result.is_complex {
        true => Value::Pairs(row.unflatten(-1, &[row.size(-1).floor_div(2), 2.into()])),
        false => Value::Real(row),
    }
}

fn variance(call: ComplexCall<'_>) -> Term<'_> {
    let op = call.c.op().name().replace("aten.std", "aten.var");
    let of = |part: Term<'_>| call.c.forward(&op, vec![("self", part.into())])[0];
    of(call.input().real()) + of(call.input().imag())
}

/// As opposed to one of singular values.
fn is_norm_of_elements(call: ComplexCall<'_>) -> bool {
    let c = call.c;
    let is_of_vectors = if c.has("dim") { c.ints("dim").len() == 1 } else { call.input().real().rank() == 1 };
    is_of_vectors || c.string("ord") != "nuc" && c.arg("ord").as_f64().is_none_or(|order| order.abs() != 2.0)
}

fn of_magnitudes(call: ComplexCall<'_>) -> Value<'_> {
    let c = call.c;
    let mut magnitude = |id| match call.value_of(c.term(id)) {
        Value::Real(real) => real.id(),
        complex => complex.parts().abs().id(),
    };
    let args: Vec<Arg> = c.values().iter().map(|arg| arg.map_operands(&mut magnitude)).collect();
    Value::Real(c.call(c.op().name(), args))
}
