//! Plugins in shared libraries. Only C types cross, so any compiler can have built either side.
//!
//! | Folder | What it holds |
//! |---|---|
//! | `types` | the C types, from which `depute.h` is generated |
//! | `host` | depute's side: a library as a backend and a loader |
//! | `guest` | a Rust plugin's side: a backend and a loader as a table of functions |
//!
//! What is promised is the header, and not this crate's Rust.

mod convert;
#[cfg(feature = "compile")]
pub mod guest;
mod host;
pub mod types;

pub use convert::{Arena, items, text};
pub use host::{Error, Plugin};
