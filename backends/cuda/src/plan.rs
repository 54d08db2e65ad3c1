//! The launch plan. It is a program whose tensors are buffers and whose calls fill them, so it is stored and verified
//! as any other. Artifacts store these ops, so a change to one needs a new [`BLOB_VERSION`].
//!
//! Its last node is the CUDA C. A call of an op of the table is never run: its shape rule is, once sizes are known,
//! to settle what was assumed of them.

use std::sync::Arc;

use depute_fusion::{Windows, fused_op};
use depute_ir::{Dim, NodeId, Program};

use crate::Result;
use crate::error::malformed;

/// 0 is release 1's. 1 adds the ops for cuDNN.
pub const BLOB_VERSION: u32 = 1;

fused_op! {
    /// Memory that holds leftovers.
    pub struct BufferOp = "cuda.buffer.default" {
        /// Whether it lasts until the delegate's next run.
        pub kept: bool,
    }
}

fused_op! {
    /// Starts `kernel(buffers..., sizes..., fault, site)`.
    pub struct LaunchOp = "cuda.launch.default" {
        pub kernel: Arc<str>,
        pub buffers: Vec<NodeId>,
        pub sizes: Vec<Dim>,
        pub blocks: Dim,
        pub threads: usize,
        /// Where in the model the kernel is, if it can fault.
        pub site: Option<Arc<str>>,
        /// Whether it is started only to undo a run.
        pub undoes: bool,
    }
}

/// An offset, and then the strides of batches, rows and columns.
pub type MatrixLayout = [Dim; 4];

fused_op! {
    /// What cuBLASLt may do in place of the next launch: `result = left @ right + addend`.
    pub struct BlasOp = "cuda.product.default" {
        pub left: NodeId,
        pub left_layout: MatrixLayout,
        pub right: NodeId,
        pub right_layout: MatrixLayout,
        pub addend: Option<NodeId>,
        pub addend_layout: Option<MatrixLayout>,
        pub result: NodeId,
        /// `[batches, rows, depth, columns]`.
        pub shape: [Dim; 4],
        pub allows_tf32: bool,
    }
}

fused_op! {
    /// What cuDNN may do in place of the next launch.
    pub struct DnnAttentionOp = "cuda.dnn_attention.default" {
        /// The query, the key, the value and the result.
        pub buffers: Vec<NodeId>,
        /// For each in turn: its offset, its sizes and its strides.
        pub layouts: Vec<Dim>,
        pub scale: f64,
        /// Zero for the sizes with which nothing is to be done.
        pub condition: Dim,
    }
}

fused_op! {
    /// Likewise. With `has_finish`, the next launch completes cuDNN's work, and the two replace the launch after that.
    pub struct DnnConvolutionOp = "cuda.dnn_convolution.default" {
        /// The image, the filters and the result.
        pub buffers: Vec<NodeId>,
        pub layouts: Vec<Dim>,
        pub windows: Windows,
        pub allows_tf32: bool,
        pub has_finish: bool,
    }
}

/// What a kernel can report. The prelude has the same numbers.
pub const BAD_INDEX: i64 = 1;
pub const DIVISION_BY_ZERO: i64 = 2;

/// A copy, since the bytes may lie in a file that changes after they were checked to be text.
pub fn source(plan: &Program) -> Result<String> {
    let last = plan.graph().nodes().next_back();
    let text = last.and_then(|node| node.node().as_constant()).ok_or_else(|| malformed("it has no code"))?;
    String::from_utf8(text.storage().bytes()?.to_vec()).map_err(|_| malformed("its code is no text"))
}
