//! Loads delegates onto the GPU and runs them.

mod compiler;
mod exchange;
mod gpu;
mod loaded;
mod schedule;
mod staging;
mod steps;
mod stream;

pub use compiler::Compiler;
pub use exchange::{Caller, DeviceTensor};
pub use gpu::Gpu;
pub use loaded::load;
