//! The windows of convolutions and pools. One over a single dim is one of height 1.

use depute_ir::ops::Args;
use depute_ir::{DType, Dim, NodeId, NodeView};

use crate::operation::{Refusal, require};

/// Each has the height first, and then the width.
#[derive(Clone, Copy)]
pub struct Window {
    pub kernel: [u32; 2],
    pub stride: [u32; 2],
    pub dilation: [u32; 2],
    pub before: [u32; 2],
    pub after: [u32; 2],
}

pub struct Convolution {
    pub input: NodeId,
    pub weight: NodeId,
    pub bias: Option<NodeId>,
    pub window: Window,
    pub groups: usize,
    /// For a transposed one, what is added to the size of its result.
    pub adjustment: Option<[u32; 2]>,
}

const NOT_FIXED: Refusal = "its window must have fixed sizes";

/// An argument with a number for each of `dims`, or one for all. A missing height gets `neutral`.
fn pair(args: &Args<'_>, name: &str, dims: usize, neutral: u32) -> Result<[u32; 2], Refusal> {
    let given = args.ints(name).map_err(|_| NOT_FIXED)?;
    let given: Vec<u32> = given.into_iter().map(u32::try_from).collect::<Result<_, _>>().map_err(|_| NOT_FIXED)?;
    Ok(match given[..] {
        [] => [neutral; 2],
        [width] if dims == 1 => [neutral, width],
        [both] => [both; 2],
        [height, width, ..] => [height, width],
    })
}

impl Convolution {
    pub fn of(node: NodeView<'_>, args: &Args<'_>) -> Result<Convolution, Refusal> {
        let operand = |name| args.get(name).as_operand();
        let (input, weight) = operand("input").zip(operand("weight")).ok_or(NOT_FIXED)?;
        let shape = args.shape("weight").map_err(|_| NOT_FIXED)?;
        let kernel = match shape[..] {
            [_, _, width] => [1, width as u32],
            [_, _, height, width] => [height as u32, width as u32],
            _ => return Err("it has no convolution in three dims"),
        };
        require(node.tensor().is_some_and(|result| result.rank() == shape.len()), "its input must have a batch dim")?;
        require(args.string("padding").is_none(), "its padding must be given as numbers")?;
        let dims = shape.len() - 2;
        let padding = pair(args, "padding", dims, 0)?;
        let stride = pair(args, "stride", dims, 1)?;
        let window =
            Window { kernel, stride, dilation: pair(args, "dilation", dims, 1)?, before: padding, after: padding };
        let is_transposed = args.op().family().contains("transpose") || args.flag("transposed").unwrap_or(false);
        let adjustment = is_transposed.then(|| pair(args, "output_padding", dims, 0)).transpose()?;
        let fits = adjustment.is_none_or(|added| added[0] < stride[0] && added[1] < stride[1]);
        require(fits, "the output padding must be less than the stride")?;
        let is_f32 = node.tensor().is_some_and(|result| result.dtype == DType::F32);
        require(is_f32 || !is_transposed, "its transposed convolution has only f32")?;
        let groups = args.int("groups").map_err(|_| NOT_FIXED)? as usize;
        Ok(Convolution { input, weight, bias: operand("bias"), window, groups, adjustment })
    }
}

impl Window {
    pub fn of_pool(node: NodeView<'_>, args: &Args<'_>) -> Result<Window, Refusal> {
        let input = args.tensor("self").ok().filter(|input| input.rank() == 4).ok_or("it pools batches of images")?;
        let kernel = pair(args, "kernel_size", 2, 1)?;
        let has_stride = args.ints("stride").is_ok_and(|stride| !stride.is_empty());
        let stride = if has_stride { pair(args, "stride", 2, 1)? } else { kernel };
        let dilation = if args.has("dilation") { pair(args, "dilation", 2, 1)? } else { [1; 2] };
        let before = pair(args, "padding", 2, 0)?;
        require(kernel[0] * kernel[1] > 1, "its window must have more than one element")?;
        require(stride[0] <= kernel[0] && stride[1] <= kernel[1], "its stride must not exceed its window")?;
        let mut after = before;
        if args.flag("ceil_mode").unwrap_or(false) {
            let result = &node.val.tensors()[0];
            for axis in 0..2 {
                let sizes = [input, result].map(|tensor| Dim::as_const(&tensor.shape[2 + axis]));
                let [Some(size), Some(count)] = sizes else { return Err("`ceil_mode` needs images of a fixed size") };
                let reach = (count - 1) * i64::from(stride[axis]) + i64::from((kernel[axis] - 1) * dilation[axis] + 1);
                after[axis] = (reach - size - i64::from(before[axis])).max(before[axis].into()) as u32;
            }
        }
        Ok(Window { kernel, stride, dilation, before, after })
    }

    pub fn is_padded(&self) -> bool {
        self.before != [0; 2] || self.after != [0; 2]
    }
}
