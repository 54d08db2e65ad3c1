//! The partitioners that come with depute. They use nothing that a plugin could not.
//!
//! - [`CapabilityPartitioner`] claims whatever its backend supports.
//! - [`SourceFnPartitioner`] claims whole calls of modules or functions, such as every `torch.nn.Linear`.
//! - [`PatternPartitioner`] claims each match of some small graphs.
//! - [`CostPartitioner`] claims what makes the predicted time least, transfers included.
//! - [`Restricted`] narrows any partitioner by op, by module and by limits on its regions.

mod capability;
mod cost;
mod cuts;
mod layouts;
mod near;
mod pattern;
mod restricted;
mod selector;
mod source_fn;

pub use capability::CapabilityPartitioner;
pub use cost::{CostPartitioner, Prediction, Priced};
pub use cuts::Cuts;
pub use layouts::{ChannelOrder, Layouts};
pub use pattern::{Pattern, PatternPartitioner};
pub use restricted::Restricted;
pub use source_fn::{SourceCall, SourceFnPartitioner, source_calls};

// For depute's own crates.
#[doc(hidden)]
pub use pattern::Sketch;
