//! torchao's quantized weights, which PyTorch stores as pickles. They are read as data, and nothing is executed.
//!
//! Such a weight is a tensor subclass that wraps a few plain tensors. Its entry in the archive is a `torch.save` file:
//! a zip of `data.pkl`, which describes those tensors, and of their bytes.

mod globals;
mod parser;
mod saved_file;
mod subclass;

pub(crate) use saved_file::{Fingerprint, SavedWeight};
