//! Backend delegation and partitioning for models that PyTorch exported, with no Python and no libtorch.
//!
//! ```no_run
//! use depute::Target;
//!
//! let program = depute::load("model.pt2")?;
//! let linears = Target::parse("cpu:source_fn=torch.nn.Linear")?.partitioner(&depute::Backends::default())?;
//! let lowered = depute::to_backend(&program, &linears)?;
//! depute::save(&lowered.program, "model.dpt")?;
//!
//! let mut session = depute::Backends::default().runtime().load(&lowered.program)?.session()?;
//! let named = depute::tensor_file::read("input.safetensors")?;
//! let inputs = depute::runtime::arrange(&program, &depute::tensor_file::borrow(&named)?)?;
//! let outputs = session.run(&inputs)?.to_tensors()?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod access;
mod auto;
mod backends;
pub mod cli;
mod destination;
mod error;
pub mod explain;
mod files;
mod npz;
mod pending_file;
mod plan;
mod target;
pub mod tensor_file;
pub mod verify;

pub use auto::device_profile;
pub use backends::Backends;
pub use depute_cpu as cpu;
pub use depute_cuda as cuda;
pub use depute_ir::{self as ir, Program, Tensor};
pub use depute_lower::{self as lower, Backend, Partitioner, split_module, to_backend};
pub use depute_partitioners as partitioners;
pub use depute_pt2 as pt2;
pub use depute_runtime as runtime;
pub use depute_sharding as sharding;
pub use error::Error;
use error::Result;
pub use files::{from_storage, load, save, save_pt2};
pub use plan::Plan;
pub use target::Target;
