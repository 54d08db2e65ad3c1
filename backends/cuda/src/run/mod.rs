//! Loads delegates onto the GPU and runs them.

mod compiler;
mod gpu;
mod loaded;
mod schedule;
mod stream;

pub use compiler::Compiler;
pub use gpu::Gpu;
pub use loaded::load;
