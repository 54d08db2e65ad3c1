//! Kernels that move elements and compute nothing.

pub mod copy;
pub mod gather;
pub mod row_sums;
