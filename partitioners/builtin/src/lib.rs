//! The partitioners that come with depute. They use nothing that a plugin could not.
//!
//! - [`CapabilityPartitioner`] claims whatever its backend supports.
//! - [`SourceFnPartitioner`] claims whole calls of modules or functions, such as every `torch.nn.Linear`.
//! - [`Restricted`] narrows any partitioner by op, module and region size.

mod capability;
mod near;
mod restricted;
mod selector;
mod source_fn;

pub use capability::CapabilityPartitioner;
pub use restricted::Restricted;
pub use source_fn::{SourceCall, SourceFnPartitioner, source_calls};
