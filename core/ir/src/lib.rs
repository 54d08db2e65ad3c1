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

mod arg;
mod autocast;
mod builder;
mod delegate;
mod dim;
mod draft;
mod dtype;
mod effect;
mod error;
#[doc(hidden)]
pub mod formula;
mod functionalize;
mod graph;
mod layout;
mod mapping;
mod nested_updates;
mod node;
#[doc(hidden)]
pub mod once;
pub mod ops;
mod origin;
pub mod passes;
mod program;
mod rewrite;
mod storage;
mod tensor;
mod text;
mod val;
mod verify;
mod view;

pub use arg::Arg;
pub use builder::{Builder, Values};
pub use delegate::{Compiled, Delegate, DelegatedOp, Options, Overwrite};
pub use dim::{Dim, Sizes, Symbol};
pub use dtype::DType;
pub use error::{Error, Result};
pub use graph::{Graph, WriteBack};
pub use layout::{Layout, Strided};
pub use node::{Call, Node, NodeId, NodeKind, NodeView, Sharing, Weight, WeightKind};
pub use ops::Op;
pub use origin::{ModuleCall, Origin, SourceFn};
pub use program::{Guard, Interface, Program, Slot};
pub use rewrite::{Rewriter, rewrite};
pub use storage::{Buffer, Recipe, Storage};
pub use tensor::Tensor;
pub use val::{TensorType, Val};
pub use view::{Scalar, TensorMut, TensorRef};

// For depute's own crates.
#[doc(hidden)]
pub use {
    autocast::{Cast, CastRule},
    dim::Form,
    draft::Draft,
    error::guarded,
    functionalize::{Functionalizer, Invocation},
    mapping::MappedFiles,
    storage::LARGE_PAGE,
};
