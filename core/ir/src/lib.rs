//! The representation that every other part of depute works on.
//!
//! A [`Program`] is immutable and cheap to clone. It is made by a [`Builder`], by the reader of PyTorch's archives or
//! from its text form, and changed only by [`rewrite`]-ing it into a new one.
//!
//! ```
//! use depute_ir::{Builder, DType, Program, TensorType, args};
//!
//! let mut builder = Builder::new();
//! let x = builder.input("x", TensorType::new(DType::F32, [3, 8]));
//! let sum = builder.call("aten.add.Tensor", args![x, 1.5])?;
//! let program = Program::new(builder.finish(vec![sum]))?;
//!
//! let text = program.to_string();
//! assert!(text.contains("%add = aten.add.Tensor(%x, 1.5, 1) : f32[3, 8]"));
//! assert_eq!(text.parse::<Program>()?.to_string(), text);
//! # Ok::<(), depute_ir::Error>(())
//! ```
//!
//! | Folder | What it holds |
//! |---|---|
//! | `graph` | nodes, graphs, programs, the builder and the verifier |
//! | `tensor` | dtypes, layouts, and the memory behind values |
//! | `dim` | symbolic sizes |
//! | `ops` | the op table |
//! | `quantization` | one description of quantized ops, for every flow |
//! | `transform` | the rewriter and the passes |
//! | `text` | the text form |

mod dim;
mod error;
mod graph;
#[doc(hidden)]
pub mod once;
pub mod ops;
pub mod quantization;
mod slots;
mod tensor;
mod text;
mod transform;

pub use dim::{Dim, Sizes, Symbol};
pub use error::{Error, Result};
pub use graph::arg::Arg;
pub use graph::builder::{Builder, Values};
pub use graph::delegate::{Compiled, Delegate, DelegatedOp, Options, Overwrite};
pub use graph::node::{Call, Node, NodeId, NodeKind, NodeView, Sharing, Weight, WeightKind};
pub use graph::origin::{ModuleCall, Origin, SourceFn};
pub use graph::program::{Guard, Interface, Program, Slot};
pub use graph::val::{TensorType, Val};
pub use graph::{Graph, WriteBack};
pub use ops::Op;
pub use tensor::Tensor;
pub use tensor::borrowed::{TensorMut, TensorRef};
pub use tensor::buffer::Buffer;
pub use tensor::dtype::DType;
pub use tensor::layout::{Layout, Strided};
pub use tensor::scalar::Scalar;
pub use tensor::storage::{Recipe, Storage};
pub use transform::passes;
pub use transform::rewrite::{Rewriter, rewrite};

// For depute's own crates.
#[doc(hidden)]
pub use {
    dim::Form,
    error::guarded,
    graph::draft::Draft,
    ops::formula,
    slots::share_slots,
    tensor::buffer::LARGE_PAGE,
    tensor::element::{Element, Flag},
    tensor::mapping::MappedFiles,
    transform::autocast::{Cast, CastRule},
    transform::functionalize::{Functionalizer, Invocation},
    transform::vectorize::Vectorizer,
};
