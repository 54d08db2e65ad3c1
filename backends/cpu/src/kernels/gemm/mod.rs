//! Matrix products, from the outside in.
//!
//! `product` is cut into `tasks` for the threads, `block` cuts a task to fit the caches, and a `tile` keeps its sums in
//! registers for one `step` after another.
//! `pack` brings the right-hand matrix into the form that a tile reads.

pub mod block;
pub mod pack;
pub mod product;
pub mod step;
pub mod tasks;
pub mod tile;
