//! Fused loops, alone and as the epilogue of a product.

pub mod activation;
pub mod code;
pub mod convert;
pub mod epilogue;
pub mod idioms;
pub mod pointwise;
pub mod quantize;
mod rare;
pub mod rotary;
