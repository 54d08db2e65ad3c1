//! Sums, extremes, norms and variances along rows.

pub mod fold;
pub mod normalize;
pub mod variance;
