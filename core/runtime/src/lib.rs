//! Stores and runs programs. It links no compiler, so a deployed application needs only this and its backends' loaders.
//!
//! A [`Runtime`] turns a program into a [`Module`], which threads share. Each makes a [`Session`], which owns the
//! memory and the model's state. What is not delegated runs on the reference kernels.
//!
//! ```
//! use depute_ir::{DType, Program, Tensor};
//! use depute_runtime::Runtime;
//!
//! let program: Program = "%x = input : f32[2]  %y = aten.mul.Tensor(%x, 3)  return (%y)".parse()?;
//! let mut session = Runtime::new().load(&program)?.session()?;
//! let x = Tensor::from_values(DType::F32, &[2], &[1.0, 2.0])?;
//! assert_eq!(session.run(&[x.as_ref()?])?.to_tensors()?[0].to_vec::<f64>()?, [3.0, 6.0]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! | Folder | What it holds |
//! |---|---|
//! | `artifact` | the file format |
//! | `package` | several programs on shared weights and state |
//! | `plugin` | the traits that a backend implements |
//! | `plan` | a graph's steps and where its values live, for any sizes |
//! | `exec` | modules, sessions and the loop that runs a plan |

pub mod artifact;
mod error;
mod exec;
mod package;
mod plan;
mod plugin;

pub use error::Error;
use error::Result;
pub use exec::inputs::arrange;
pub use exec::module::{Module, Runtime};
pub use exec::session::{Outputs, Session};
pub use exec::workers::Workers;
pub use package::Package;
pub use plan::slots::{Arena, Lifetime};
pub use plugin::backend::{BackendError, Context, Executable, Loader, Prepared};
pub use plugin::device::{Address, Device, DeviceCall, Queue};
pub use plugin::profile::{Event, Profile};

// For depute's own crates.
#[doc(hidden)]
pub use {
    exec::fork, exec::frame::recycle, exec::random::is_random, exec::session::Owned, exec::session_cell::SessionCell,
    exec::standalone::Standalone, plan::slots::Slots, plugin::exchange::Exchange,
};
