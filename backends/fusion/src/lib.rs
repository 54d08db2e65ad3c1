//! The parts of a compiling backend that do not depend on its target.
//!
//! - [`simplify()`] folds constants and views, and shares repeated work.
//! - [`fold_constants`], [`fold_batch_norms`], [`convert_dtype`] and [`FusedLayer`] are in `depute::kit`.
//! - [`with_fused_ops`] finds attention and norms, and [`to_primitives`] decomposes the rest.
//! - [`overwrites`] finds the outputs that can be updated in place.
//! - [`attach_epilogues`] moves loops into the products that feed them.
//! - [`fuse_loops`] gathers chains of pointwise ops into single nodes.
//! - [`Expression`] is what such a node computes for each element.
//!
//! The passes need the feature `compile`, which is on by default. A loader needs only the rest.

mod expression;
mod fused_op;
mod in_place;
mod ops;

#[cfg(feature = "compile")]
mod affine;
#[cfg(feature = "compile")]
mod constants;
#[cfg(feature = "compile")]
mod dtypes;
#[cfg(feature = "compile")]
mod epilogues;
#[cfg(feature = "compile")]
mod layer;
#[cfg(feature = "compile")]
mod loops;
#[cfg(feature = "compile")]
mod pipeline;
#[cfg(feature = "compile")]
mod prefix;
#[cfg(feature = "compile")]
mod quantized;
#[cfg(feature = "compile")]
mod recognize;
#[cfg(feature = "compile")]
mod simplify;
#[cfg(test)]
mod testing;

pub use expression::{Expression, Instruction};
pub use in_place::{overwrites, updates_in_place};
pub use ops::{ATTENTION, LOOP, MOST_OPERANDS, NORMALIZE};
#[cfg(feature = "compile")]
pub use {
    constants::fold_constants,
    dtypes::convert_dtype,
    epilogues::attach_epilogues,
    layer::{FusedLayer, fold_batch_norms},
    loops::fuse_loops,
    recognize::{first_result_of, to_primitives, with_fused_ops},
    simplify::simplify,
};

// For depute's own backends.
#[doc(hidden)]
#[cfg(feature = "compile")]
pub use {
    affine::{Affine, Channels, only_readers, per_channel},
    pipeline::{KernelSet, optimize},
};
#[doc(hidden)]
pub use {
    fused_op::{Argument, Field, FusedCall, FusedOp, Windows, check_parameters},
    ops::{AttentionOp, EpilogueLoop, LoopOp, NormMode, NormOp, ReducedDims},
};
