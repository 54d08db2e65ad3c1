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
//!
//! Everything but running artifacts on the CPU is a Cargo feature, and all are on by default: `lower`, `cpu-compiler`,
//! `cuda`, `cuda-compiler`, `pt2`, `pte`, `sharding` and `cli`. Only `tokenizers`, for [`generate`], is off.

mod access;
mod backends;
mod destination;
mod error;
mod files;
pub mod generate;
mod pending_file;
mod plugin_library;
pub mod tensor_file;

#[cfg(feature = "lower")]
mod auto;
#[cfg(feature = "cli")]
pub mod cli;
#[cfg(feature = "lower")]
pub mod conformance;
#[cfg(feature = "lower")]
pub mod explain;
#[cfg(feature = "lower")]
pub mod kit;
#[cfg(feature = "pt2")]
mod npz;
#[cfg(feature = "lower")]
mod plan;
#[cfg(feature = "lower")]
mod target;
#[cfg(feature = "lower")]
mod text_file;
#[cfg(feature = "lower")]
pub mod verify;

pub use backends::Backends;
pub use depute_cpu as cpu;
pub use depute_ir::{self as ir, Program, Tensor, quantization};
pub use depute_runtime::{self as runtime, Package};
pub use error::Error;
use error::Result;
pub use files::{
    from_storage, load, load_package, package_from_storage, restore_state, save, save_package, save_state,
};

#[cfg(feature = "cuda")]
pub use depute_cuda as cuda;
#[cfg(feature = "sharding")]
pub use depute_sharding as sharding;
#[cfg(feature = "lower")]
pub use {
    auto::device_profile,
    depute_lower::{self as lower, Backend, Partitioner, split_module, to_backend},
    depute_partitioners as partitioners,
    plan::Plan,
    target::Target,
};
#[doc(hidden)]
pub use {depute_abi as abi, files::is_pte};
#[cfg(feature = "pt2")]
pub use {depute_pt2 as pt2, files::save_pt2};
#[cfg(feature = "pte")]
pub use {depute_pte as pte, depute_xnnpack as xnnpack, files::save_pte};
