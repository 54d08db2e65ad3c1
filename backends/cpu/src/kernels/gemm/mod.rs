//! Matrix products, from the outside in.
//!
//! `product` cuts one into tasks for the threads, `block` cuts a task to fit the caches, and `tile` is the
//! micro-kernel.
//! `pack` brings the right-hand matrix into the form that a tile reads. `attention` is two products with a softmax.

pub mod attention;
pub mod block;
pub mod pack;
pub mod product;
pub mod tile;
