//! Convolutions that are not plain matrix products, and pools.

pub mod depthwise;
pub mod window;
pub mod winograd;
