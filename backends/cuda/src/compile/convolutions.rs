//! Convolutions: by cuDNN, or as a tiled product that finds its elements in the image's windows.

use depute_fusion::{EpilogueLoop, FusedOp, Windows, fused_op};
use depute_ir::ops::{Args, Convolution, Window};
use depute_ir::{Dim, Layout, NodeId, NodeView, Result};

use super::kernel::{KernelText, code};
use super::pointwise::{ElementSource, launch_loop};
use super::products::{is_thin, multiply};
use super::scalar::{class, converted};
use super::{CudaPlanner, SymbolicTensor};
use crate::plan::DnnConvolutionOp;

fused_op! {
    /// `aten.convolution`, with a loop on its result.
    pub struct ImplicitGemmOp = "cuda.convolution.default" {
        pub input: NodeId,
        pub weight: NodeId,
        pub bias: Option<NodeId>,
        pub windows: Windows,
        pub transposed: bool,
        pub groups: usize,
        pub epilogue: EpilogueLoop,
    }
}

impl ImplicitGemmOp {
    pub fn for_call(args: &Args<'_>) -> Result<ImplicitGemmOp> {
        let Convolution { windows, groups, transposed, .. } = Convolution::of(args)?;
        Ok(ImplicitGemmOp {
            input: args.operand("input")?,
            weight: args.operand("weight")?,
            bias: args.get("bias").as_operand(),
            windows: Windows(windows),
            transposed,
            groups,
            epilogue: EpilogueLoop::default(),
        })
    }
}

/// For each group, the filters times the image's windows, which are never stored.
pub fn convolution(planner: &mut CudaPlanner<'_>, node: NodeView<'_>, args: &Args<'_>) -> Result<Vec<SymbolicTensor>> {
    let op = ImplicitGemmOp::decode(args)?;
    let ImplicitGemmOp { windows: Windows(ref windows), groups, transposed, .. } = op;
    let input = planner.value(op.input);
    let weight = planner.value(op.weight);
    let results = planner.results(node);
    let result = &results[0];
    let mut kernel = KernelText::default();
    let taken = input.shape()[1].floor_div(groups);
    let given = result.shape()[1].floor_div(groups);
    let window = [std::slice::from_ref(&taken), &weight.shape()[2..]].concat();
    let pixels = [&result.shape()[..1], &result.shape()[2..]].concat();
    let sum = class(result.dtype);
    let per_input = kernel.size(&taken);
    let per_output = kernel.size(&given);
    let channel = format!("(group * {per_output} + row)");

    kernel.function("left", &format!("(I group, I row, I term) -> {sum}"), |kernel| {
        let tap = kernel.split("term", &window);
        let channels = if transposed {
            [format!("(group * {per_input} + {})", tap[0]), "row".into()]
        } else {
            [channel.clone(), tap[0].clone()]
        };
        kernel.load(&weight, &[&channels, &tap[1..]].concat())
    });
    kernel.function("right", &format!("(I group, I term, I pixel) -> {sum}"), |kernel| {
        let tap = kernel.split("term", &window);
        let pixel = kernel.split("pixel", &pixels);
        let mut at = vec![pixel[0].clone(), format!("(group * {per_input} + {})", tap[0])];
        for (axis, window) in windows.iter().enumerate() {
            let [stride, padding, dilation] =
                [window.stride, window.padding, window.dilation].map(|number| kernel.size(&number.into()));
            let own = &pixel[axis + 1];
            let tap = &tap[axis + 1];
            let position = if transposed {
                let spread = kernel.bind("I", &format!("{own} + {padding} - {tap} * {dilation}"));
                format!("{spread} % {stride} == 0 ? {spread} / {stride} : -1")
            } else {
                format!("{own} * {stride} + {tap} * {dilation} - {padding}")
            };
            at.push(kernel.bind("I", &position));
            code!(kernel, "if ({0} < 0 || {0} >= {1}) return 0;", at[axis + 2], kernel.size(&input.shape()[axis + 2]));
        }
        kernel.load(&input, &at)
    });
    let epilogue = ElementSource::computing(planner, node, &op.epilogue.extras)?;
    let mut outcome = Ok(());
    let bias = op.bias.map(|bias| planner.value(bias));
    let bias = bias.map(|bias| if bias.rank() == 1 { bias } else { flattened(planner, &bias) });
    kernel.function("store", &format!("(I group, I row, I pixel, {sum} sum)"), |kernel| {
        let mut at = kernel.split("pixel", &pixels);
        at.insert(1, channel.clone());
        let total =
            bias.as_ref().map_or("sum".into(), |bias| format!("plus(sum, ({sum}){})", kernel.load(bias, &at[1..2])));
        outcome = epilogue
            .element(kernel, &at, &[&converted(result.dtype, &total)])
            .map(|element| kernel.store(result, &at, &element));
        String::new()
    });
    outcome?;
    let depth = Dim::product(&window);
    if !transposed && input.dtype.is_float() && !is_thin(&given, &depth) {
        offer_to_cudnn(planner, &op, [input, weight], bias, epilogue, result)?;
    }
    multiply(planner, kernel, result.dtype, [groups.into(), given, depth, Dim::product(&pixels)], [true, false]);
    Ok(results)
}

fn flattened(planner: &mut CudaPlanner<'_>, value: &SymbolicTensor) -> SymbolicTensor {
    planner.copy_of(value).with_layout(Layout::contiguous(&[Dim::product(value.shape())]))
}

/// cuDNN gives the bare sums, and a loop then does the bias and the epilogue.
fn offer_to_cudnn(
    planner: &mut CudaPlanner<'_>,
    op: &ImplicitGemmOp,
    [input, weight]: [SymbolicTensor; 2],
    bias: Option<SymbolicTensor>,
    epilogue: ElementSource,
    result: &SymbolicTensor,
) -> Result<()> {
    if !input.layout.is_contiguous() || !weight.layout.is_contiguous() || result.rank() > 5 {
        return Ok(());
    }
    let has_finish = bias.is_some() || op.epilogue.body.is_some();
    let sums = if has_finish { planner.buffer(input.dtype, result.shape(), false) } else { result.clone() };
    // It has no convolution of one dim, so that gets a second.
    let is_line = result.rank() == 3;
    let mut windows = op.windows.0.clone();
    windows.extend(is_line.then_some(Window { kernel: 1, stride: 1, padding: 0, dilation: 1 }));
    let describe = |own: &SymbolicTensor| {
        let shape: Vec<Dim> = own.shape().iter().cloned().chain(is_line.then_some(1.into())).collect();
        own.with_layout(Layout { offset: own.layout.offset.clone(), ..Layout::contiguous(&shape) }).description()
    };
    let tensors = [&input, &weight, &sums];
    planner.step(&DnnConvolutionOp {
        buffers: tensors.map(|own| own.buffer).into(),
        layouts: tensors.map(describe).concat(),
        windows: Windows(windows),
        allows_tf32: planner.allows_tf32,
        has_finish,
    });
    if has_finish {
        let per_channel = bias.map(|bias| {
            let mut strides = vec![Dim::from(0); result.rank()];
            strides[1] = bias.layout.strides[0].clone();
            bias.with_layout(Layout { shape: result.shape().to_vec(), strides, offset: bias.layout.offset.clone() })
        });
        launch_loop(planner, epilogue.led_by(sums, per_channel), result)?;
    }
    Ok(())
}
