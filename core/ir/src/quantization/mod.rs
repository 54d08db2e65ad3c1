//! One description of a quantized op, whichever of PyTorch's flows made it.
//!
//! An exported graph still computes in floats: it dequantizes, calls a float op and quantizes again, and each flow
//! spells that in its own way. [`canonicalize`] brings the spellings to one form, which is what partitioners and
//! backends are given. [`QuantizedOp::all`] then reads that form.
//!
//! ```
//! use depute_ir::quantization::{Granularity, QuantizedOp};
//!
//! let program: depute_ir::Program = "
//!     %q = input : i8[4, 8]
//!     %x = quantized_decomposed.dequantize_per_tensor.default(%q, 0.5, 3, -128, 127, i8)
//!     %sum = aten.add.Tensor(%x, %x)
//!     %positive = aten.relu.default(%sum)
//!     %y = quantized_decomposed.quantize_per_tensor.default(%positive, 0.25, -128, -128, 127, i8)
//!     return (%y)"
//!     .parse()?;
//! let [add] = &QuantizedOp::all(program.graph())[..] else { panic!("there is one") };
//!
//! let scheme = add.operands[0].scheme.as_ref().unwrap();
//! assert_eq!(scheme.granularity, Granularity::Tensor);
//! assert_eq!(scheme.per_tensor(), Some((0.5, 3)));
//! assert_eq!(add.activation.as_ref().unwrap().clamp, Some(0.0..=f64::INFINITY));
//! assert_eq!(add.output.as_ref().unwrap().per_tensor(), Some((0.25, -128)));
//! assert_eq!(add.nodes.len(), 4);
//! # Ok::<(), depute_ir::Error>(())
//! ```

mod canonical;
mod dissolved;
mod linears;
mod matching;
mod op;
mod scheme;

pub use canonical::canonicalize;
pub use op::{Activation, Operand, QuantizedOp};
#[doc(hidden)]
pub use op::{activation, is_product};
pub use scheme::{Choice, Granularity, Parameters, Scheme, is_choose, is_dequantize, is_quantize};

use crate::{Graph, Op};

/// Whether this op stays whole in Core ATen, so that backends can still see what is quantized.
pub(crate) fn outlasts_decomposition(op: &Op) -> bool {
    op.name().starts_with("quantized_decomposed.") || op.name().starts_with("torchao.") || op.is("aten._int_mm")
}

/// A quick test that spares float models every other.
fn may_be_quantized(graph: &Graph) -> bool {
    graph.nodes().any(|node| node.tensor().is_some_and(|tensor| tensor.dtype.is_8_bit()) || is_dequantize(node))
}
