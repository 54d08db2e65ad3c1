//! The parts of a compiling backend that do not depend on its target.
//!
//! - [`simplify`] folds constants and views, and shares repeated work.
//! - [`fuse_loops`] gathers chains of pointwise ops into single nodes.
//! - [`Expression`] is what such a node computes for each element.

mod expression;
mod loops;
mod simplify;

pub use expression::{Expression, Instruction};
pub use loops::{LOOP, MOST_OPERANDS, fuse_loops};
pub use simplify::simplify;
