//! The passes and views that most backends need. `docs/backend-kit.md` shows each at work.
//!
//! | Need | Item |
//! |---|---|
//! | constant folding | [`fold_constants`], [`remove_identities`] |
//! | batch norms and biases in the weights | [`fold_batch_norms`] |
//! | a layer's op, bias, residual and activation | [`FusedLayer`], or [`QuantizedOp`](crate::quantization::QuantizedOp) |
//! | channels last with the fewest transposes | [`Layouts`] |
//! | a device's memory | [`Arena`] |
//! | another dtype inside than at the boundary | [`convert_dtype`] |
//! | a device's timings by source line | [`Profile::record_op`](crate::runtime::Profile::record_op) |

pub use depute_fusion::{FusedLayer, convert_dtype, fold_batch_norms, fold_constants};
pub use depute_ir::passes::remove_identities;
pub use depute_partitioners::{ChannelOrder, Layouts};
pub use depute_runtime::{Arena, Lifetime};
