//! A transposed convolution as an ordinary one.
//!
//! With stride `s`, output `q*s + r` is the sum over `t` of input `q - t` times tap `r + t*s`. So each remainder `r` is
//! a plain convolution with every `s`th tap, reversed. They run as one, with `s` times the channels, and are interleaved.

use depute_ir::ops::{Convolution, Window};
use depute_ir::{Arg, Builder, Dim, NodeId, Result, args};

/// The filter with zeros between its taps along `axis`, in place of a dilation.
fn spread_out(builder: &mut Builder, filter: NodeId, axis: usize, window: Window) -> Result<NodeId> {
    let mut shape = builder.node(filter).tensor().map_or(Vec::new(), |filter| filter.shape.to_vec());
    shape[axis] = window.span().into();
    let zeros = builder.call("aten.new_zeros", args![filter, shape])?;
    builder.call("aten.slice_scatter", args![zeros, filter, axis, 0, Arg::None, window.dilation])
}

/// `None` if `call` is an ordinary convolution already.
pub fn as_direct(builder: &mut Builder, call: NodeId) -> Result<Option<NodeId>> {
    let node = builder.node(call);
    let (Some(args), Some(result)) = (node.args(), node.tensor().cloned()) else { return Ok(None) };
    let Convolution { mut windows, groups, transposed, .. } = Convolution::of(&args)?;
    if !transposed {
        return Ok(None);
    }
    let (input, mut weight, bias) = (args.operand("input")?, args.operand("weight")?, args.get("bias").as_operand());
    let (from, filter) = (args.tensor("input")?.shape.clone(), args.tensor("weight")?.shape.clone());
    for (axis, window) in windows.iter_mut().enumerate().filter(|(_, window)| window.stride > 1 && window.dilation > 1)
    {
        weight = spread_out(builder, weight, axis + 2, *window)?;
        *window = Window { kernel: window.span(), dilation: 1, ..*window };
    }
    let (count, groups, taken, given) =
        (windows.len(), Dim::from(groups), filter[0].floor_div(groups), filter[1].clone());
    let taps: Vec<Dim> = windows.iter().map(|window| window.kernel.div_ceil(window.stride).into()).collect();
    let strides: Vec<Dim> = windows.iter().map(|window| window.stride.into()).collect();
    let paired = |sizes: &[Dim]| {
        sizes.iter().zip(&strides).flat_map(|(size, stride)| [size.clone(), stride.clone()]).collect::<Vec<_>>()
    };
    let every_other = |first: usize| (0..count).map(move |axis| first + 2 * axis);

    let filling: Vec<Dim> =
        (0..count).rev().flat_map(|axis| [0.into(), &taps[axis] * &strides[axis] - windows[axis].kernel]).collect();
    let weight = builder.call("aten.constant_pad_nd", args![weight, filling])?;
    let weight = builder.call(
        "aten.view",
        args![weight, [&[groups.clone(), taken.clone(), given.clone()], &paired(&taps)[..]].concat()],
    )?;
    let weight = builder.call("aten.flip", args![weight, every_other(3).collect::<Vec<_>>()])?;
    let order: Vec<usize> = [0].into_iter().chain(every_other(4)).chain([2, 1]).chain(every_other(3)).collect();
    let weight = builder.call("aten.permute", args![weight, order])?;
    let weight = builder
        .call("aten.view", args![weight, [&[&groups * Dim::product(&strides) * &given, taken], &taps[..]].concat()])?;

    let dilations: Vec<usize> = windows.iter().map(|window| window.dilation).collect();
    let padding: Vec<Dim> = taps.iter().zip(&dilations).map(|(taps, dilation)| (taps - 1) * *dilation).collect();
    let phases = builder
        .call("aten.convolution", args![input, weight, Arg::None, [1], &padding[..], dilations, false, [0], &groups])?;
    let steps: Vec<Dim> = from[2..].iter().zip(&padding).map(|(size, more)| size + more).collect();
    let phases = builder
        .call("aten.view", args![phases, [&[from[0].clone(), groups], &strides[..], &[given], &steps].concat()])?;
    // Interleaved with the channels last, which is how the next convolution wants them.
    let order: Vec<usize> =
        [0].into_iter().chain((0..count).flat_map(|axis| [count + 3 + axis, 2 + axis])).chain([1, count + 2]).collect();
    let full: Vec<Dim> = steps.iter().zip(&strides).map(|(steps, stride)| steps * stride).collect();
    let image = builder.call("aten.permute", args![phases, order])?;
    let image = builder.call("aten.view", args![image, [&from[..1], &full, &result.shape[1..2]].concat()])?;
    let image =
        builder.call("aten.permute", args![image, [0, count + 1].into_iter().chain(1..=count).collect::<Vec<_>>()])?;
    let crop = |axis: usize| {
        [Dim::from(windows[axis].padding) * -1, &result.shape[axis + 2] + windows[axis].padding - &full[axis]]
    };
    let mut image =
        builder.call("aten.constant_pad_nd", args![image, (0..count).rev().flat_map(crop).collect::<Vec<_>>()])?;
    if let Some(bias) = bias {
        let bias = builder.call("aten.view", args![bias, [vec![-1], vec![1; count]].concat()])?;
        image = builder.call("aten.add.Tensor", args![image, bias])?;
    }
    builder.refine(image, result.into()).map(|()| Some(image))
}
