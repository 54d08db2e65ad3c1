//! Writes programs as `.pte` files, which ExecuTorch's own runtime runs.
//!
//! ```text
//! decompose what the runtime lacks -> fit operands to its kernels -> emit instructions -> plan memory -> lay out
//! ```
//!
//! A delegate can be written if its backend compiled a [`Payload`].

mod emit;
mod error;
mod file;
mod kernels;
mod payload;
mod prepare;
mod schema;
mod segments;
pub mod tables;

pub use error::Error;
use error::Result;
pub use file::Pte;
pub use payload::Payload;
#[doc(hidden)]
pub use schema::declarations;
