//! From one graph to another. Every pass is written on the one rewriter.

pub(crate) mod autocast;
pub(crate) mod functionalize;
mod identities;
pub(crate) mod nested_updates;
pub mod passes;
pub(crate) mod rewrite;
pub(crate) mod state;
pub(crate) mod storages;
pub(crate) mod vectorize;
