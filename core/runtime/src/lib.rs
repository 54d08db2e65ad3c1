//! Stores and runs programs. It links no compiler, so a deployed application needs only this and its backends' loaders.
//!
//! A [`Runtime`] turns a program into a [`Module`], which threads share. Each makes a [`Session`], which owns the memory
//! and the model's state. What is not delegated runs on the reference kernels.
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

pub mod artifact;
mod backend;
mod control;
mod device;
mod error;
#[doc(hidden)]
pub mod fork;
mod frame;
mod inputs;
mod interrupt;
mod module;
mod plan;
mod profile;
mod session;
mod session_cell;
mod slots;
mod step;
mod workers;

pub use backend::{BackendError, Context, Executable, Loader, Prepared};
pub use device::{Address, Device, DeviceCall, Queue};
pub use error::Error;
use error::Result;
pub use inputs::arrange;
pub use module::{Module, Runtime};
pub use profile::{Event, Profile};
pub use session::{Outputs, Session};
pub use workers::Workers;

// For depute's own crates.
#[doc(hidden)]
pub use {
    frame::recycle,
    session::Owned,
    session_cell::SessionCell,
    slots::{Lifetime, Slots},
};
