//! Delegation: a [`Partitioner`] tags nodes, and [`to_backend()`] fuses them into calls of what its [`Backend`]
//! compiles.
//!
//! ```text
//! canonicalize -> backend's passes -> partition -> form regions -> review -> outline and compile -> export pass
//! ```
//!
//! A delegate call and its getitems have no source_fn, module stack or stack trace. They are also never offered to a
//! partitioner, and tagging one is an error. So no later call can take an earlier delegate, whatever it claims.

mod blockers;
mod claims;
mod components;
mod copies;
mod cost;
mod error;
mod identities;
mod late;
mod limits;
mod matches;
mod outline;
mod partition;
mod passes;
mod plugin;
mod regions;
mod report;
mod sharing;
mod split;
mod tags;
mod ties;
mod to_backend;
mod turn;
mod units;
mod view;

pub use cost::{DeviceProfile, Link, Work};
pub use error::Error;
use error::Result;
#[allow(deprecated, reason = "release 1 exported it")]
pub use outline::isolate;
pub use plugin::{Backend, Declined, Matcher, Partitioner, PluginError, Settings, Tolerance};
pub use report::{Blocker, FloatNode, LeftNode, Reason, RegionReport, Report};
pub use split::{split_module, with_regions_as_pieces};
pub use tags::Tags;
pub use to_backend::{Lowered, Mode, to_backend, to_backends};
pub use view::{GraphView, RegionView};

// For depute's own crates.
#[doc(hidden)]
pub use {
    claims::Capability,
    outline::{Excerpt, excerpt},
    regions::levels,
    to_backend::draft,
    units::{CompileUnit, Groups},
};
