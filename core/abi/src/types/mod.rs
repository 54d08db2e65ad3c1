//! The C types. A later release may add fields at the end of a struct that is only ever reached through a pointer of
//! depute's, and functions at the end of either table.

mod graph;
mod plugin;
mod tensor;

pub use graph::*;
pub use plugin::*;
pub use tensor::*;
