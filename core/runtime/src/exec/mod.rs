//! Runs plans: a module is what threads share, and a session is what one caller owns.

pub(crate) mod connection;
pub(crate) mod control;
pub(crate) mod crossing;
#[doc(hidden)]
pub mod fork;
pub(crate) mod frame;
pub(crate) mod inputs;
pub(crate) mod interrupt;
pub(crate) mod memory;
pub(crate) mod module;
pub(crate) mod random;
pub(crate) mod session;
pub(crate) mod session_cell;
pub(crate) mod standalone;
pub(crate) mod state;
pub(crate) mod step;
pub(crate) mod workers;
