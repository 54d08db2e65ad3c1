//! Kernels for compact weights, which hold several values in each 32-bit word: int8, int4 or bf16.
//!
//! A product has the geometry of one in f32, with words in place of floats. Its `tile` leaves f32 in a small block of
//! scratch, and the `requantize` step applies the epilogue from there and stores bytes or floats.

mod amx;
pub mod depthwise;
pub mod dynamic;
mod groups;
mod last_pass;
pub mod lookup;
pub mod pool;
pub mod product;
pub mod requantize;
mod split;
mod tile;
