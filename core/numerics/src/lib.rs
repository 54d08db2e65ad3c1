//! Fourier transforms and matrix factorizations, on plain slices.
//!
//! Nothing here is generic, so the large libraries behind it are compiled once, and not with each crate that calls it.

pub mod fourier;
pub mod matrix;
