//! The parts of a compiling backend that do not depend on its target.
//!
//! - [`simplify`] folds constants and views, and shares repeated work.
//! - [`with_fused_ops`] finds attention and norms, and [`to_primitives`] decomposes the rest.
//! - [`overwrites`] finds the outputs that can be updated in place.
//! - [`attach_epilogues`] moves loops into the products that feed them.
//! - [`fuse_loops`] gathers chains of pointwise ops into single nodes.
//! - [`Expression`] is what such a node computes for each element.

mod epilogues;
mod expression;
mod in_place;
mod loops;
mod recognize;
mod simplify;

pub use epilogues::attach_epilogues;
pub use expression::{Expression, Instruction};
pub use in_place::{overwrites, updates_in_place};
pub use loops::{LOOP, MOST_OPERANDS, fuse_loops};
pub use recognize::{ATTENTION, NORMALIZE, first_result_of, to_primitives, with_fused_ops};
pub use simplify::simplify;
