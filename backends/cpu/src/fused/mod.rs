//! The ops that the compiler makes and the planner reads.
//!
//! Artifacts store them with these names and parameters. A change to one, or to [`PANEL`], needs a new
//! [`BLOB_VERSION`], and the loader must go on reading the old. Unless it says otherwise, each takes and gives f32.

mod compact;

use depute_fusion::{EpilogueLoop, ReducedDims, Windows, fused_op, mode};
use depute_ir::{DType, Dim, NodeId};

pub use compact::{
    CompactConvolutionOp, CompactGroupedMatmulOp, CompactLookupOp, CompactMatmulOp, CompactWeight, DynamicQuantizeOp,
    InputScheme, IntegerDepthwiseOp, WeightFormat,
};

/// 0 is release 1's. 1 adds [`PackOp`]. 2 adds compact weights, pools of bytes, loops that give bytes, [`RotaryOp`],
/// [`GroupedMatmulOp`], [`PrefixAttentionOp`], [`RowSumsOp`] and attention over 16-bit keys and values.
pub const BLOB_VERSION: u32 = 2;

/// The columns of a matrix are packed in panels this wide, whatever the instruction set.
pub const PANEL: usize = 16;

/// Whether the tuned kernels read this dtype, in panels or elsewhere. They compute in f32.
pub fn is_tuned_dtype(dtype: DType) -> bool {
    matches!(dtype, DType::F32 | DType::F16 | DType::BF16)
}

fused_op! {
    /// `input @ weight + bias`, for each batch if there are batches.
    pub struct MatmulOp = "cpu.matmul.default" {
        pub input: NodeId,
        pub weight: NodeId,
        /// Whether the weight is `[batch, panel, depth, PANEL]`, in any tuned dtype.
        pub packed: bool,
        pub bias: Option<NodeId>,
        pub epilogue: EpilogueLoop,
    }
}

fused_op! {
    /// Consecutive groups of rows, each times a weight of its own, as the experts of a mixture are.
    pub struct GroupedMatmulOp = "cpu.grouped_matmul.default" {
        pub input: NodeId,
        /// `[group, panel, depth, PANEL]`, in any tuned dtype.
        pub weight: NodeId,
        /// The row at which each group ends, in i64. The rows after the last give zeros.
        pub ends: NodeId,
    }
}

fused_op! {
    /// Attention in which each query sees the keys up to some position, as with a cache that is partly filled.
    pub struct PrefixAttentionOp = "cpu.prefix_attention.default" {
        pub query: NodeId,
        /// Both are of one tuned dtype, and may have fewer heads than the query.
        pub key: NodeId,
        pub value: NodeId,
        /// How many keys each query sees, in i64. It is broadcast to `[..., heads, queries, 1]`.
        pub ends: NodeId,
        pub scale: Option<f64>,
    }
}

fused_op! {
    /// The product of each window of an image with the weight.
    pub struct ConvolutionOp = "cpu.convolution.default" {
        pub input: NodeId,
        /// `[group, tap * channel, output]`, unless it is packed.
        pub weight: NodeId,
        pub packed: bool,
        pub bias: Option<NodeId>,
        /// Here and below, the padding is that at the start. The result's size implies that at the end.
        pub windows: Windows,
        pub epilogue: EpilogueLoop,
    }
}

fused_op! {
    /// A convolution of each channel of an image with a filter of its own.
    pub struct DepthwiseOp = "cpu.depthwise.default" {
        pub input: NodeId,
        /// `[tap, channel]`.
        pub weight: NodeId,
        pub bias: Option<NodeId>,
        pub windows: Windows,
        pub epilogue: EpilogueLoop,
    }
}

mode! {
    pub enum PoolMode {
        Max = "max",
        Mean = "mean",
    }
}

fused_op! {
    /// The maximum or the mean of each window of an image. A batch of images may be u8, and its maxima are so too. The
    /// padding then never counts, and there is no dilation.
    pub struct PoolOp = "cpu.pool.default" {
        pub input: NodeId,
        pub mode: PoolMode,
        pub windows: Windows,
        /// As in `aten.avg_pool2d`. A maximum has neither.
        pub count_include_pad: Option<bool>,
        pub divisor_override: Option<i64>,
    }
}

fused_op! {
    /// The variance, or with `takes_root` the standard deviation.
    pub struct VarianceOp = "cpu.variance.default" {
        pub input: NodeId,
        pub dim: ReducedDims,
        pub correction: f64,
        pub takes_root: bool,
    }
}

fused_op! {
    /// `input * cos + cat(-input[half:], input[:half]) * sin` along the last dim.
    pub struct RotaryOp = "cpu.rotary.default" {
        pub input: NodeId,
        /// Both are broadcast to the input's shape.
        pub cos: NodeId,
        pub sin: NodeId,
    }
}

fused_op! {
    /// The panels of a constant, made when the delegate is loaded.
    pub struct PackOp = "cpu.pack.default" {
        /// `[group, column, depth...]`.
        pub columns: NodeId,
    }
}

fused_op! {
    /// Some columns of a packed weight, as rows. It lets an embedding share the weights of a tied head.
    pub struct LookupOp = "cpu.lookup.default" {
        pub weight: NodeId,
        pub index: NodeId,
        /// How many columns the weight has.
        pub count: Dim,
    }
}

fused_op! {
    /// Zeros, to whose rows `targets` the rows `sources` of a table are added. It pools embeddings into bags, and
    /// passes a graph network's messages.
    pub struct RowSumsOp = "cpu.row_sums.default" {
        pub table: NodeId,
        /// Both are vectors of one length. A negative target counts from the end.
        pub sources: NodeId,
        pub targets: NodeId,
    }
}
