//! The ops whose weights are compact: int8, int4 or bf16, several to each 32-bit word.

use depute_fusion::{Argument, EpilogueLoop, Field, Windows, fused_op, mode};
use depute_ir::ops::Args;
use depute_ir::{Arg, Dim, NodeId, Result};

mode! {
    /// How a word holds consecutive values of one column. Its bytes are little-endian.
    pub enum WeightFormat {
        /// Four signed bytes.
        Int8 = "int8",
        /// Eight signed nibbles: the first four in the lower halves of the bytes, and the next four in the upper.
        Int4 = "int4",
        Bf16 = "bf16",
    }
}

impl WeightFormat {
    pub fn per_word(self) -> usize {
        match self {
            WeightFormat::Int8 => 4,
            WeightFormat::Int4 => 8,
            WeightFormat::Bf16 => 2,
        }
    }

    /// The value at a position in a word.
    #[inline]
    pub fn unpack(self, word: u32, position: usize) -> f32 {
        match self {
            WeightFormat::Int8 => f32::from(word.to_le_bytes()[position] as i8),
            WeightFormat::Int4 => f32::from((word.to_le_bytes()[position % 4] << (4 - position / 4 * 4)) as i8 >> 4),
            WeightFormat::Bf16 => f32::from_bits(word >> (16 * position) << 16),
        }
    }
}

/// A weight in panels. A *batch* is one of a convolution's groups, and a *group* is a stretch of the depth.
#[derive(Clone, Debug)]
pub struct CompactWeight {
    pub format: WeightFormat,
    /// `[batch, panel, word, PANEL]` in i32. The channels of each tap are padded with zeros to whole words.
    pub panels: NodeId,
    /// `[batch, panel, group, PANEL]` in f32. bf16 has none.
    pub scales: Option<NodeId>,
    /// Likewise. `None` stands for zeros.
    pub zero_points: Option<NodeId>,
    /// For a quantized input, `[batch, panel, 1, PANEL]`: the sum of each column. It is that of the integers, in i32,
    /// if the input has one scale and the weight one group and no zero points. Otherwise it is dequantized, in f32.
    pub sums: Option<NodeId>,
}

impl Field for CompactWeight {
    fn parameters(_: &'static str) -> Vec<&'static str> {
        vec!["format", "panels", "scales", "zero_points", "sums"]
    }

    fn encode(&self) -> Vec<Arg> {
        let optional = [self.scales, self.zero_points, self.sums].map(|part| part.to_arg());
        [self.format.to_arg(), self.panels.to_arg()].into_iter().chain(optional).collect()
    }

    fn decode(args: &Args<'_>, _: &str) -> Result<CompactWeight> {
        Ok(CompactWeight {
            format: Field::decode(args, "format")?,
            panels: Field::decode(args, "panels")?,
            scales: Field::decode(args, "scales")?,
            zero_points: Field::decode(args, "zero_points")?,
            sums: Field::decode(args, "sums")?,
        })
    }
}

/// The scales, in f32, and the zero points, in u8, of an input in u8. There is one of each, or one for each row.
#[derive(Clone, Copy, Debug)]
pub struct InputScheme {
    pub scales: NodeId,
    pub zero_points: NodeId,
}

impl Argument for InputScheme {
    fn to_arg(&self) -> Arg {
        [self.scales, self.zero_points].to_arg()
    }

    fn from_arg(arg: &Arg) -> Option<InputScheme> {
        <[NodeId; 2]>::from_arg(arg).map(|[scales, zero_points]| InputScheme { scales, zero_points })
    }
}

fused_op! {
    /// `input @ weight + bias` along the input's last dim. Here and below, the epilogue may give any dtype.
    pub struct CompactMatmulOp = "cpu.compact_matmul.default" {
        /// u8 if there is a scheme. Otherwise it is f32, or bf16 beside a weight in bf16.
        pub input: NodeId,
        pub scheme: Option<InputScheme>,
        pub weight: CompactWeight,
        pub bias: Option<NodeId>,
        pub epilogue: EpilogueLoop,
    }
}

fused_op! {
    /// As [`GroupedMatmulOp`](super::GroupedMatmulOp), with a batch of the weight for each group of rows.
    pub struct CompactGroupedMatmulOp = "cpu.compact_grouped_matmul.default" {
        pub input: NodeId,
        pub weight: CompactWeight,
        pub ends: NodeId,
    }
}

fused_op! {
    /// The product of each window of an image with the weight, which has one group.
    pub struct CompactConvolutionOp = "cpu.compact_convolution.default" {
        pub input: NodeId,
        pub scheme: Option<InputScheme>,
        pub weight: CompactWeight,
        pub bias: Option<NodeId>,
        pub windows: Windows,
        pub epilogue: EpilogueLoop,
    }
}

fused_op! {
    /// A convolution of each channel of an image in u8 with an int8 filter of its own.
    pub struct IntegerDepthwiseOp = "cpu.integer_depthwise.default" {
        pub input: NodeId,
        pub scheme: InputScheme,
        /// `[four rows, column, channel]` in i32. Here and below, the channels are padded to whole panels.
        pub words: NodeId,
        pub scales: NodeId,
        /// The sum of each channel's taps, in i32.
        pub sums: NodeId,
        pub bias: Option<NodeId>,
        pub windows: Windows,
        pub epilogue: EpilogueLoop,
    }
}

fused_op! {
    /// Some columns of a compact weight, as rows of f32.
    pub struct CompactLookupOp = "cpu.compact_lookup.default" {
        pub weight: CompactWeight,
        pub index: NodeId,
        /// How many columns the weight has.
        pub count: Dim,
    }
}

fused_op! {
    /// Quantizes f32 by its own extremes. It gives the u8 values, and then the two parts of their [`InputScheme`].
    pub struct DynamicQuantizeOp = "cpu.dynamic_quantize.default" {
        pub input: NodeId,
        /// Whether each row along the last dim has a scale of its own.
        pub by_rows: bool,
        pub is_symmetric: bool,
        /// The least and the greatest result.
        pub range: [usize; 2],
        /// The least scale.
        pub eps: f64,
    }
}
