//! The ops of torchao's `quantize_`, which give each block of a tensor a scale and a zero point.

use super::{CompositeCall, Extremes, Table, Term, float_dtype, integer_dtype, round};
use crate::{DType, Dim};

pub(super) fn register(table: &mut Table) {
    table.composite(
        "torchao.quantize_affine.default(Tensor input, SymInt[] block_size, Tensor scale, Tensor? zero_point, ScalarType output_dtype, Scalar? quant_min=None, Scalar? quant_max=None) -> Tensor",
        |c| {
            c.require(c.input().dtype().is_float(), "only floats can be quantized");
            let blocks = Blocks::of(c);
            let dtype = integer_dtype(c, "output_dtype");
            let (least, greatest) = range(c, dtype);
            let mut steps = round(c.input().view(&blocks.split) * c.tensor("scale").view(&blocks.reduced).reciprocal());
            if let Some(zero_point) = c.optional("zero_point") {
                steps = steps + zero_point.view(&blocks.reduced);
            }
            steps.clamp(least, greatest).to(dtype).view(&c.input().shape())
        },
    );
    table.composite(
        "torchao.dequantize_affine.default(Tensor input, SymInt[] block_size, Tensor scale, Tensor? zero_point, ScalarType input_dtype, Scalar? quant_min=None, Scalar? quant_max=None, ScalarType output_dtype=float32) -> Tensor",
        |c| {
            let blocks = Blocks::of(c);
            let dtype = float_dtype(c, "output_dtype");
            let mut steps = c.input().view(&blocks.split).to(dtype);
            if let Some(zero_point) = c.optional("zero_point") {
                steps = steps - zero_point.view(&blocks.reduced).to(dtype);
            }
            (steps * c.tensor("scale").view(&blocks.reduced)).to(dtype).view(&c.input().shape())
        },
    );
    table.composite_many(
        "torchao.choose_qparams_affine.default(Tensor? input, str mapping_type, SymInt[] block_size, ScalarType target_dtype, Scalar? quant_min=None, Scalar? quant_max=None, float? eps=None, ScalarType? scale_dtype=None, ScalarType? zero_point_dtype=None, bool keepdim=False) -> (Tensor, Tensor)",
        choose,
    );
}

/// The input's shape with each dim that is cut into blocks split in two.
#[derive(Default)]
struct Blocks {
    split: Vec<Dim>,
    /// The same with 1 for the dims that lie inside a block.
    reduced: Vec<Dim>,
    inner_axes: Vec<i64>,
    /// The number of blocks along each of the input's dims.
    counts: Vec<Dim>,
}

impl Blocks {
    fn of(c: CompositeCall<'_>) -> Blocks {
        let shape = c.input().shape();
        let block = c.sizes("block_size");
        let mut blocks = Blocks::default();
        let fits = block.len() == shape.len() && block.iter().all(|extent| !extent.surely_at_most(0));
        if !c.require(fits, "`block_size` must have a positive size for each dim") {
            return blocks;
        }
        for (size, extent) in shape.iter().zip(block) {
            let count = if extent == *size { 1.into() } else { size.floor_div(&extent) };
            if extent == 1 || extent != *size {
                blocks.split.push(count.clone());
                blocks.reduced.push(count.clone());
            }
            if extent != 1 {
                blocks.inner_axes.push(blocks.split.len() as i64);
                blocks.split.push(extent);
                blocks.reduced.push(1.into());
            }
            blocks.counts.push(count);
        }
        blocks
    }
}

fn range(c: CompositeCall<'_>, dtype: DType) -> (i64, i64) {
    let whole = dtype.integer_range().unwrap_or(0..=0);
    let bound = |name, default: &i64| if c.has(name) { c.int(name) } else { *default };
    (bound("quant_min", whole.start()), bound("quant_max", whole.end()))
}

fn choose<'c>(c: CompositeCall<'c>) -> Vec<Term<'c>> {
    let x = c.input();
    let blocks = Blocks::of(c);
    let (least, greatest) = range(c, integer_dtype(c, "target_dtype"));
    let steps = greatest as f64 - least as f64;
    let eps = if c.has("eps") { c.float("eps") } else { x.dtype().smallest_normal() };
    let split = x.view(&blocks.split);
    // PyTorch reduces over every dim when it is given none.
    let axes = if blocks.inner_axes.is_empty() { split.all_axes() } else { blocks.inner_axes };
    let extremes = Extremes::of(split, &axes, false);

    let mapping = c.string("mapping_type");
    let scale = match mapping.as_str() {
        "ASYMMETRIC" => extremes.asymmetric_scale(steps),
        "SYMMETRIC" => extremes.symmetric_scale(steps),
        "SYMMETRIC_NO_CLIPPING_ERR" => (extremes.low / least as f64).at_least(extremes.high / greatest as f64),
        other => c.unsupported(&format!("the mapping {other:?}")),
    };
    let scale = scale.at_least(eps);
    let dtype_of = |name| c.read(|args| Ok(args.dtype(name)));
    let zero_point = if mapping == "ASYMMETRIC" {
        extremes.zero_point(scale, least, greatest).to(dtype_of("zero_point_dtype").unwrap_or(DType::I32))
    } else {
        let middle = ((least as f64 + greatest as f64 + 1.0) / 2.0) as i64;
        c.full(&scale.shape(), middle, dtype_of("zero_point_dtype").unwrap_or(x.dtype()))
    };
    let results = [scale.to(dtype_of("scale_dtype").unwrap_or(x.dtype())), zero_point];
    results.map(|result| if c.flag("keepdim") { result.view(&blocks.counts) } else { result }).into()
}
