//! The ops that the compiler makes and the planner reads. They are stored in artifacts, so they may only be added to.
//!
//! Unless it says otherwise, each takes and gives f32. An `epilogue` is a loop's body whose first input is the op's own
//! result and whose others are the `extras`.

use depute_ir::Op;
use depute_ir::once::Lazy;

/// The columns of a matrix are packed in panels this wide, whatever the instruction set.
pub const PANEL: usize = 16;

macro_rules! fused {
    ($($(#[$doc:meta])+ $item:ident = $name:literal [$($parameter:ident),*];)*) => {$(
        $(#[$doc])+
        pub static $item: Lazy<Op> = Lazy::new(|| Op::opaque(concat!("cpu.", $name, ".default"), [$(stringify!($parameter)),*], None));
    )*};
}

fused! {
    /// `input @ weight + bias`, per batch if there are batches. A `packed` weight is `[batch, panel, row, PANEL]`, of any float.
    MATMUL = "matmul" [input, weight, packed, bias, epilogue, extras];
    /// A product of each window with `weight`, which is `[group, tap * channel, output]` unless it is `packed`.
    /// In every window op, `padding` is that at the start. The result's size implies that at the end.
    CONVOLUTION = "convolution" [input, weight, packed, bias, kernel_size, stride, padding, dilation, epilogue, extras];
    /// A convolution of each channel of an image with its own column of `weight`, which is `[tap, channel]`.
    DEPTHWISE = "depthwise" [input, weight, bias, kernel_size, stride, padding, dilation, epilogue, extras];
    /// The `mode` "max" or "mean" of each window of an image.
    POOL = "pool" [input, mode, kernel_size, stride, padding, dilation, count_include_pad, divisor_override];
    /// The variance over the dims `dim`, or its root.
    VARIANCE = "variance" [input, dim, correction, takes_root];
    /// The panels of a constant that is `[group, column, terms...]`, made when the delegate is loaded.
    PACK = "pack" [columns];
    /// The columns of a packed `weight` at `index`, as rows. It lets an embedding share the weights of a tied head.
    LOOKUP = "lookup" [weight, index, count];
}
