//! The traits that a backend implements to run its delegates, and what they are given.

pub(crate) mod backend;
pub(crate) mod device;
pub(crate) mod exchange;
pub(crate) mod profile;
