//! Counts of values.

use super::{Args, Kernel, Table, kernel};
use crate::error::ensure;
use crate::{DType, Result, TensorType, Val};

pub(super) fn register(table: &mut Table) {
    table.primitive(
        "aten.histc.default(Tensor self, int bins=100, Scalar min=0, Scalar max=0) -> Tensor",
        histc_shape,
        histc,
    );
}

fn histc_shape(args: &Args<'_>) -> Result<Val> {
    let bins = args.int("bins")?;
    ensure!(bins > 0, "there cannot be {bins} bins");
    Ok(TensorType::new(args.tensor("self")?.dtype, [bins]).into())
}

/// Equal bounds stand for the values' own. A value that lies outside them, or is NaN, is not counted.
fn histc(args: &Args<'_>) -> Result<Kernel> {
    let bounds = [args.float("min")?, args.float("max")?];
    // A value on an edge falls into the bin that PyTorch's rounding gives it.
    let rounded: fn(f64) -> f64 = match args.tensor("self")?.dtype.arithmetic() {
        DType::F32 => |value| f64::from(value as f32),
        _ => |value| value,
    };
    let mut counts = vec![0i64; args.int("bins")? as usize];
    kernel(move |inputs, outputs| {
        let values = (0..inputs[0].numel()).map(|at| inputs[0].get::<f64>(at));
        let [mut low, mut high] = bounds.map(rounded);
        if low == high && inputs[0].numel() > 0 {
            ensure!(values.clone().all(f64::is_finite), "the range of the values is not finite");
            low = values.clone().fold(f64::INFINITY, f64::min);
            high = values.clone().fold(f64::NEG_INFINITY, f64::max);
        }
        if low == high {
            low -= 1.0;
            high += 1.0;
        }
        ensure!(low.is_finite() && high.is_finite() && low < high, "[{low}, {high}] is no finite range");
        let bins = counts.len();
        counts.fill(0);
        for value in values.filter(|value| (low..=high).contains(value)) {
            let stretched = rounded(rounded(value - low) * bins as f64);
            let bin = rounded(stretched / rounded(high - low)) as usize;
            counts[bin.min(bins - 1)] += 1;
        }
        counts.iter().enumerate().for_each(|(bin, count)| outputs[0].set(bin, *count));
        Ok(())
    })
}
