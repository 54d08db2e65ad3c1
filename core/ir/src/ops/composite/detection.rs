//! torchvision's ops that others can express.

use super::{CompositeCall, Table, Term};
use crate::{Dim, args};

pub(super) fn register(table: &mut Table) {
    table.composite("torchvision.nms.default(Tensor dets, Tensor scores, float iou_threshold) -> Tensor", |c| {
        let [_, order] = c.call_n("sort", args![c.tensor("scores"), 0, true]);
        let is_kept = c.input().index_select(0, order).apply("depute.unsuppressed", args![c.arg("iou_threshold")]);
        order.index_select(0, is_kept.apply("nonzero", args![]).flat())
    });
    table.rounding_once(
        &["torchvision.deform_conv2d.default(Tensor input, Tensor weight, Tensor offset, Tensor mask, Tensor bias, SymInt stride_h, SymInt stride_w, SymInt pad_h, SymInt pad_w, SymInt dilation_h, SymInt dilation_w, SymInt groups, SymInt offset_groups, bool use_mask) -> Tensor"],
        deformable_convolution,
    );
}

/// Samples the image under each moved tap, and multiplies those by the weight.
fn deformable_convolution(c: CompositeCall<'_>) -> Term<'_> {
    let [image, weight, offset] = ["input", "weight", "offset"].map(|name| c.tensor(name));
    let [batch, channels] = [0, 1].map(|axis| image.size(axis));
    let [groups, offset_groups] = ["groups", "offset_groups"].map(|name| c.size(name));
    let taps = weight.size(2) * weight.size(3);
    let pixels = offset.size(2) * offset.size(3);
    let images = &batch * &offset_groups;
    let shifts =
        offset.view(&[images.clone(), weight.size(2), weight.size(3), 2.into(), offset.size(2), offset.size(3)]);

    let coordinate = |axis: i64, suffix: &str| {
        let setting = |name: &str| c.size(&format!("{name}_{suffix}"));
        let of_tap = c.arange(weight.size(2 + axis)).along(axis as usize, 4) * setting("dilation");
        let of_pixel = c.arange(offset.size(2 + axis)).along(2 + axis as usize, 4) * setting("stride") - setting("pad");
        let position = shifts.select(3, axis) + (of_tap + of_pixel).to(image.dtype());
        (position * 2 + 1) / image.size(2 + axis) - 1
    };
    let grid = c.stack(vec![coordinate(1, "w"), coordinate(0, "h")], -1).view(&[
        images.clone(),
        taps.clone(),
        pixels.clone(),
        2.into(),
    ]);
    let planes = image.view(&[images.clone(), channels.floor_div(&offset_groups), image.size(2), image.size(3)]);
    let mut samples = planes.apply("grid_sampler_2d", args![grid, 0, 0, false]);
    if c.flag("use_mask") {
        samples = samples * c.tensor("mask").view(&[images, 1.into(), taps.clone(), pixels.clone()]);
    }

    let depth: Dim = weight.size(1) * taps;
    let filters = weight.view(&[groups.clone(), weight.size(0).floor_div(&groups), depth.clone()]);
    let products = filters.matmul(samples.view(&[batch.clone(), groups, depth, pixels]));
    products.view(&[batch, weight.size(0), offset.size(2), offset.size(3)]) + c.tensor("bias").along(0, 3)
}
