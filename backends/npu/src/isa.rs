//! The NPU's instruction set. It computes on int8 images in its own SRAM, and fetches weights from DRAM in tiles.

use serde::{Deserialize, Serialize};

/// The SRAM that holds all the images of a delegate.
pub const IMAGE_MEMORY: usize = 4 << 20;
/// The SRAM that holds one tile of a layer's weights.
pub const WEIGHT_MEMORY: usize = 256 << 10;
/// The DRAM that holds all the weights of a delegate.
pub const DRAM: u64 = 32 << 20;
/// Each image starts on a multiple of this.
pub const ALIGNMENT: usize = 64;

/// A tensor in SRAM. A matrix is a batch of images of one pixel.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Image {
    pub address: usize,
    pub batch: usize,
    pub channels: usize,
    pub size: [usize; 2],
    pub zero_point: i32,
}

impl Image {
    pub fn pixels(&self) -> usize {
        self.size[0] * self.size[1]
    }

    pub fn bytes(&self) -> usize {
        self.batch * self.channels * self.pixels()
    }
}

/// How a filter or a pool slides over an image's height and width.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Window {
    pub size: [usize; 2],
    pub stride: [usize; 2],
    pub padding: [usize; 2],
    pub dilation: [usize; 2],
}

/// A factor in fixed point: `mantissa / 2^shift`.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Multiplier {
    mantissa: i64,
    shift: u32,
}

impl Multiplier {
    pub fn new(factor: f64) -> Multiplier {
        let shift = (30.0 - factor.abs().log2().floor()).clamp(1.0, 90.0) as u32;
        Multiplier { mantissa: (factor * 2f64.powi(shift as i32)).round() as i64, shift }
    }

    /// The product, in 65,536ths of a step, so that several can be added before they are rounded.
    pub fn apply(self, value: i64) -> i64 {
        (((i128::from(value) * i128::from(self.mantissa)) << 16) >> self.shift) as i64
    }
}

/// The last step of every layer: round, add the zero point, and clamp. The clamp is also the activation.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Output {
    pub image: Image,
    pub bounds: [i32; 2],
}

impl Output {
    /// Ties go to the even integer, as in PyTorch.
    pub fn round(&self, fixed: i64) -> i8 {
        let steps = (fixed + 0x7fff + ((fixed >> 16) & 1)) >> 16;
        (steps + i64::from(self.image.zero_point)).max(self.bounds[0].into()).min(self.bounds[1].into()) as i8
    }
}

/// An image that a layer adds, with the ratio of its scale to the output's.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Term {
    pub image: Image,
    pub multiplier: Multiplier,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Instruction {
    /// From the host's input at this position.
    Load { input: usize, to: Image },
    /// To the host's output at this position.
    Store { from: Image, output: usize },
    /// From channels first to channels last, or back.
    Transpose { from: Image, to: Image, to_channels_last: bool },
    /// From DRAM to the weight memory, where a channel's weights are `[row, column, input channel]`.
    Fetch { address: usize, bytes: usize },
    /// The output channels from `first` on whose weights were fetched, each with its i32 bias and its multiplier.
    Convolve {
        input: Image,
        window: Window,
        groups: usize,
        first: usize,
        channels: Vec<(i64, Multiplier)>,
        residual: Option<Term>,
        output: Output,
    },
    /// The largest or the sum of each window, times the input's multiplier.
    Pool { input: Term, window: Window, takes_largest: bool, output: Output },
    /// The sum of images that lie alike, in any order of channels. With one, it requantizes or clamps.
    Add { terms: Vec<Term>, output: Output },
}

/// An instruction, with the position among the delegate's ops of the op that it came from.
#[derive(Clone, Serialize, Deserialize)]
pub struct Step {
    pub instruction: Instruction,
    pub op: Option<usize>,
}
